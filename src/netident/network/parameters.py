"""A network's weights and biases as one vector, and the derivatives with respect to it.

The vector runs layer by layer and, within a layer, neuron by neuron: the neuron's weights from
each source in turn, then its bias.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats
from netident.errors import InputError
from netident.network.derivatives import pull_back
from netident.network.network import Layer, Network


def flatten(network: Network) -> Floats:
    """The (n_parameters,) vector of all weights and biases."""
    rows = (np.column_stack([*layer.weights.values(), layer.bias]) for layer in network.layers)
    return np.concatenate([row.ravel() for row in rows])


def split(network: Network, parameters: ArrayLike) -> list[Floats]:
    """Views of (..., n_parameters) as one (..., width, fan-in + 1) array for each layer."""
    vectors = np.asarray(parameters, dtype=np.float64)
    if vectors.shape[-1:] != (network.n_parameters,):
        raise InputError(
            f"The network has {network.n_parameters} parameters, but the shape is {vectors.shape}."
        )
    parts, start = [], 0
    for layer in network.layers:
        row = sum(map(network.size_of, layer.weights)) + 1
        stop = start + layer.width * row
        parts.append(vectors[..., start:stop].reshape(*vectors.shape[:-1], layer.width, row))
        start = stop
    return parts


def unflatten(network: Network, parameters: ArrayLike) -> Network:
    """A network shaped like `network` that holds `parameters`."""
    layers = []
    for layer, rows in zip(network.layers, split(network, parameters), strict=True):
        edges = np.cumsum([network.size_of(source) for source in layer.weights], dtype=np.intp)
        *blocks, bias = np.split(rows, edges, axis=1)
        weights = dict(zip(layer.weights, blocks, strict=True))
        layers.append(Layer(layer.name, weights, bias[:, 0], layer.activation))
    return replace(network, layers=tuple(layers))


def parameter_jacobian(network: Network, inputs: ArrayLike) -> Floats:
    """The (n, n_outputs, n_parameters) derivatives of the outputs, head included."""
    rows = network.check_rows(inputs)
    gradients, values = pull_back(
        network, rows, np.eye(network.n_outputs)[:, None, :], to_input=False
    )
    jacobian = np.zeros((len(rows), network.n_outputs, network.n_parameters))
    for index, part in enumerate(split(network, jacobian)):
        if index in gradients:
            sources = [values[source] for source in network.layers[index].weights]
            read = np.column_stack([*sources, np.ones(len(rows))])
            np.multiply(gradients[index].swapaxes(0, 1)[..., None], read[:, None, None], out=part)
    return jacobian
