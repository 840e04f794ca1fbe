"""The parameters that are left once rescaling a neuron, which changes nothing, is ruled out."""

import numpy as np

from netident.arrays import Bools
from netident.network import Network
from netident.network.parameters import split


def movable_parameters(network: Network) -> Bools:
    """All but the largest outgoing weight of each homogeneous neuron, in the order of `flatten`.

    A softmax ignores what all its arguments share, so its first argument is held still too.
    """
    movable = np.ones(network.n_parameters, dtype=bool)
    positions = split(network, np.arange(network.n_parameters))
    shift_free = network.head is not None and network.output.activation.is_identity
    if shift_free:
        movable[positions[-1][0].astype(np.intp)] = False
    for source, layer in enumerate(network.hidden):
        if not layer.activation.homogeneous:
            continue
        weights, places = [], []
        for reader, rows in zip(network.layers, positions, strict=True):
            if source in reader.weights:
                block = reader.weights[source]
                start = sum(network.size_of(other) for other in reader.weights if other < source)
                weights.append(
                    block - block[0] if shift_free and reader is network.output else block
                )
                places.append(rows[:, start : start + layer.width])
        if weights:
            largest = np.abs(np.vstack(weights)).argmax(axis=0)
            movable[np.vstack(places)[largest, np.arange(layer.width)].astype(np.intp)] = False
    return movable


def parameter_name(network: Network, index: int) -> str:
    """Such as `fc1.weight[3, 7]`; columns run over all that the layer reads."""
    for layer, rows in zip(
        network.layers, split(network, np.arange(network.n_parameters)), strict=True
    ):
        if index <= rows.max(initial=-1):
            neuron, column = divmod(index - int(rows[0, 0]), rows.shape[1])
            last = column == rows.shape[1] - 1
            return layer.name + (f".bias[{neuron}]" if last else f".weight[{neuron}, {column}]")
    raise IndexError(index)
