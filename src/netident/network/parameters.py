"""A network's weights and biases as one vector, and the derivatives with respect to it.

The vector runs layer by layer and, within a layer, neuron by neuron: the neuron's weights from
each source in turn, then its bias.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats
from netident.errors import InputError
from netident.network.derivatives import pull_back
from netident.network.network import INPUT, Layer, Network


def rows_of(layer: Layer) -> Floats:
    """The (width, fan-in + 1) weights and biases."""
    return np.column_stack([*layer.weights.values(), layer.bias])


def with_rows(layer: Layer, rows: Floats) -> Layer:
    """A layer that reads the same sources. Its width may differ."""
    edges = np.cumsum([block.shape[1] for block in layer.weights.values()], dtype=np.intp)
    *blocks, bias = np.split(rows, edges, axis=1)
    weights = dict(zip(layer.weights, blocks, strict=True))
    return Layer(layer.name, weights, bias[:, 0], layer.activation)


def features_of(layer: Layer, values: Mapping[int, Floats]) -> Floats:
    """What its rows multiply, from the values that `Network.trace` gives."""
    sources = [values[source] for source in layer.weights]
    return np.column_stack([*sources, np.ones(len(values[INPUT]))])


def flatten(network: Network) -> Floats:
    """The (n_parameters,) vector of all weights and biases."""
    return np.concatenate([rows_of(layer).ravel() for layer in network.layers])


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
    layers = map(with_rows, network.layers, split(network, parameters))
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
            read = features_of(network.layers[index], values)
            np.multiply(gradients[index].swapaxes(0, 1)[..., None], read[:, None, None], out=part)
    return jacobian
