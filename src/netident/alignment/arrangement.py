"""A network under rearrangement: the moves that change its weights and keep its function."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from netident.activations import Reflection
from netident.arrays import Bools, Floats, Ints
from netident.network import BIAS, INPUT, Network
from netident.network.moves import (
    PADDING,
    Connections,
    LayerTensors,
    in_order,
    tensors_of,
    with_tensors,
)


class Arrangement:
    """A network's weights, with hidden layers padded by zero neurons to given widths.

    Moves replace arrays and never write into them, so copies share what they have not changed.

    Attributes:
        origins: Per hidden layer, each neuron's index in the network, or `PADDING`.
        scales: Per hidden layer, the signed factor applied to each neuron's preactivation.
    """

    def __init__(self, network: Network, widths: Sequence[int]) -> None:
        self.network = network
        self.tensors = tensors_of(network)
        self.reflections = [layer.activation.reflection for layer in network.hidden]
        self.origins = [np.arange(width) for width in network.widths]
        self.scales = [np.ones(width) for width in network.widths]
        for layer, (own, wanted) in enumerate(zip(network.widths, widths, strict=True)):
            if wanted > own:
                self.reorder(layer, np.r_[np.arange(own), np.full(wanted - own, PADDING)])

    def copy(self) -> Arrangement:
        twin = copy.copy(self)
        twin.tensors = [dict(blocks) for blocks in self.tensors]
        twin.reflections = [*self.reflections]
        twin.origins, twin.scales = [*self.origins], [*self.scales]
        return twin

    def readers(self, layer: int) -> list[int]:
        return [index for index, blocks in enumerate(self.tensors) if layer in blocks]

    def squared_norms(self, layer: int) -> tuple[Floats, Floats]:
        """Of each neuron's incoming weights with its bias, and of its outgoing weights."""
        return inner_products(self, self, layer)

    def reorder(self, layer: int, order: Ints) -> None:
        """Put neuron `order[i]` at position `i`; `PADDING` puts a zero neuron there."""
        Connections.of(self.tensors, layer).reorder(order)
        self.origins[layer] = in_order(self.origins[layer], order, fill=PADDING)
        self.scales[layer] = in_order(self.scales[layer], order, fill=1)

    def rescale(self, layer: int, factors: Floats) -> None:
        """Multiply the preactivations of a homogeneous layer by positive factors."""
        Connections.of(self.tensors, layer).rescale(1 / factors)
        self.scales[layer] = self.scales[layer] * factors

    def flip(self, layer: int, chosen: Bools) -> None:
        """Reflect the chosen neurons. A linear remainder becomes a skip past the layer."""
        if (reflection := self.reflections[layer]) is not None:
            Connections.of(self.tensors, layer).flip(chosen, reflection)
            self.scales[layer] = np.where(chosen, -1, 1) * self.scales[layer]

    def is_odd(self, layer: int) -> bool:
        """Whether flips leave no linear remainder."""
        reflection = self.reflections[layer]
        return reflection is not None and reflection.sign < 0 and not reflection.slope

    def centre(self) -> None:
        """Measure odd activations from their centre, so that a flip only changes signs."""
        for layer, reflection in enumerate(self.reflections):
            if reflection is None or not self.is_odd(layer):
                continue
            present = self.origins[layer] != PADDING
            own = self.tensors[layer]
            own[BIAS] = own[BIAS] - present[:, None] * reflection.pivot / 2
            middle = np.full(len(present), reflection.offset / 2)
            Connections.of(self.tensors, layer).add_constants(np.arange(len(present)), middle)
            self.reflections[layer] = Reflection(sign=-1.0)

    def as_network(self) -> Network:
        return with_tensors(self.network, self.tensors)

    def present(self, source: int) -> Bools:
        """Which values of an input, hidden or output layer are not padding."""
        if source == BIAS:
            return np.ones(1, dtype=bool)
        if source == INPUT or source == len(self.origins):
            return np.ones(self.network.size_of(source), dtype=bool)
        return self.origins[source] != PADDING


def inner_products(a: Arrangement, b: Arrangement, layer: int) -> tuple[Floats, Floats]:
    """Between neurons at the same position: of incoming weights and bias, and of outgoing."""
    incoming = np.zeros(len(a.tensors[layer][BIAS]))
    for source in a.tensors[layer].keys() & b.tensors[layer].keys():
        incoming += np.einsum("ij,ij->i", a.tensors[layer][source], b.tensors[layer][source])
    outgoing = np.zeros(len(incoming))
    for reader in set(a.readers(layer)) & set(b.readers(layer)):
        outgoing += np.einsum("ij,ij->j", a.tensors[reader][layer], b.tensors[reader][layer])
    return incoming, outgoing


def differences(a: Arrangement, b: Arrangement, layer: int) -> LayerTensors:
    """One layer of `a` less that of `b`."""
    first, second = a.tensors[layer], b.tensors[layer]
    return {s: np.subtract(first.get(s, 0.0), second.get(s, 0.0)) for s in first.keys() | second}


def squared_distance(a: Arrangement, b: Arrangement) -> float:
    """Over all weights and biases."""
    blocks = (block for k in range(len(a.tensors)) for block in differences(a, b, k).values())
    return sum(float(np.vdot(block, block)) for block in blocks)


def relative_distance(a: Arrangement, b: Arrangement) -> float:
    """`|a - b| / sqrt(|a|^2 + |b|^2)`."""
    weights = [block for blocks in (*a.tensors, *b.tensors) for block in blocks.values()]
    total = sum(float(np.vdot(block, block)) for block in weights)
    return (squared_distance(a, b) / total) ** 0.5 if total else 0.0
