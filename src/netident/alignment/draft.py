"""A network under rearrangement: the moves that change its weights and keep its function."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netident.activations import Reflection
from netident.arrays import Bools, Floats, Ints
from netident.network import INPUT, Layer, Network

PADDING = -1


class Draft:
    """A network's weights, with hidden layers padded by zero neurons to given widths.

    Moves replace arrays and never write into them, so copies share what they have not changed.

    Attributes:
        origins: Per hidden layer, each neuron's index in the network, or `PADDING`.
        scales: Per hidden layer, the signed factor applied to each neuron's preactivation.
    """

    def __init__(self, network: Network, widths: Sequence[int]) -> None:
        self.network = network
        self.weights = [dict(layer.weights) for layer in network.layers]
        self.biases = [layer.bias for layer in network.layers]
        self.reflections = [layer.activation.reflection for layer in network.hidden]
        self.origins = [np.arange(width) for width in network.widths]
        self.scales = [np.ones(width) for width in network.widths]
        for layer, (own, wanted) in enumerate(zip(network.widths, widths, strict=True)):
            if wanted > own:
                self.reorder(layer, np.r_[np.arange(own), np.full(wanted - own, PADDING)])

    def copy(self) -> Draft:
        twin = copy.copy(self)
        twin.weights = [dict(blocks) for blocks in self.weights]
        twin.biases, twin.reflections = [*self.biases], [*self.reflections]
        twin.origins, twin.scales = [*self.origins], [*self.scales]
        return twin

    def readers(self, layer: int) -> list[int]:
        return [index for index, blocks in enumerate(self.weights) if layer in blocks]

    def squared_norms(self, layer: int) -> tuple[Floats, Floats]:
        """Of each neuron's incoming weights with its bias, and of its outgoing weights."""
        return inner_products(self, self, layer)

    def reorder(self, layer: int, order: Ints) -> None:
        """Put neuron `order[i]` at position `i`; `PADDING` puts a zero neuron there."""
        absent = order == PADDING

        def pick(array: np.ndarray, axis: int = 0, fill: float = 0) -> np.ndarray:
            if absent.any():
                spare = [(0, int(each == axis)) for each in range(array.ndim)]
                array = np.pad(array, spare, constant_values=fill)
            return array.take(order, axis)

        self.weights[layer] = {source: pick(w) for source, w in self.weights[layer].items()}
        self.biases[layer] = pick(self.biases[layer])
        self.origins[layer] = pick(self.origins[layer], fill=PADDING)
        self.scales[layer] = pick(self.scales[layer], fill=1)
        for reader in self.readers(layer):
            self.weights[reader][layer] = pick(self.weights[reader][layer], axis=1)

    def rescale(self, layer: int, factors: Floats) -> None:
        """Multiply the preactivations of a homogeneous layer by positive factors."""
        self._multiply(layer, factors, 1 / factors)

    def flip(self, layer: int, chosen: Bools) -> None:
        """Reflect the chosen neurons. A linear remainder becomes a skip past the layer."""
        reflection = self.reflections[layer]
        if reflection is None or not chosen.any():
            return
        # g(z) = sign * (g(pivot - z) - slope * z - offset), because sign is 1 or -1.
        sign, slope, offset, pivot = reflection
        for reader in self.readers(layer) if slope or offset else ():
            blocks = self.weights[reader]
            outgoing = -sign * blocks[layer][:, chosen]
            shift = outgoing @ (slope * self.biases[layer][chosen] + offset)
            self.biases[reader] = self.biases[reader] + shift
            for source, block in self.weights[layer].items() if slope else ():
                added = slope * outgoing @ block[chosen]
                blocks[source] = blocks.get(source, 0.0) + added
                if _has_cancelled(blocks[source], added):
                    del blocks[source]
        self._multiply(layer, np.where(chosen, -1.0, 1.0), np.where(chosen, sign, 1.0))
        self.biases[layer] = self.biases[layer] + pivot * chosen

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
            self.biases[layer] = self.biases[layer] - present * reflection.pivot / 2
            for reader in self.readers(layer):
                shift = self.weights[reader][layer].sum(axis=1) * reflection.offset / 2
                self.biases[reader] = self.biases[reader] + shift
            self.reflections[layer] = Reflection(sign=-1.0)

    def as_network(self) -> Network:
        layers = [
            Layer(layer.name, self.weights[index], self.biases[index], layer.activation)
            for index, layer in enumerate(self.network.layers)
        ]
        return replace(self.network, layers=tuple(layers))

    def present(self, source: int) -> Bools:
        """Which values of an input, hidden or output layer are not padding."""
        if source == INPUT or source == len(self.origins):
            return np.ones(self.network.size_of(source), dtype=bool)
        return self.origins[source] != PADDING

    def _multiply(self, layer: int, incoming: Floats, outgoing: Floats) -> None:
        column = incoming[:, None]
        self.weights[layer] = {source: w * column for source, w in self.weights[layer].items()}
        self.biases[layer] = self.biases[layer] * incoming
        self.scales[layer] = self.scales[layer] * incoming
        for reader in self.readers(layer):
            self.weights[reader][layer] = self.weights[reader][layer] * outgoing


def _has_cancelled(total: Floats, added: Floats) -> bool:
    """Whether a sum is only float64 noise, beside both the rows and the columns of a term."""
    rows, columns = (np.abs(added).max(axis, keepdims=True, initial=0.0) for axis in (1, 0))
    return bool((np.abs(total) <= 2.0**-44 * np.minimum(rows, columns)).all())


def inner_products(a: Draft, b: Draft, layer: int) -> tuple[Floats, Floats]:
    """Between neurons at the same position: of incoming weights and bias, and of outgoing."""
    incoming = a.biases[layer] * b.biases[layer]
    for source in a.weights[layer].keys() & b.weights[layer].keys():
        incoming += np.einsum("ij,ij->i", a.weights[layer][source], b.weights[layer][source])
    outgoing = np.zeros(len(incoming))
    for reader in set(a.readers(layer)) & set(b.readers(layer)):
        outgoing += np.einsum("ij,ij->j", a.weights[reader][layer], b.weights[reader][layer])
    return incoming, outgoing


def differences(a: Draft, b: Draft, layer: int) -> dict[int | None, Floats]:
    """One layer of `a` less that of `b`, by source. The bias is a column under the key None."""
    first, second = a.weights[layer], b.weights[layer]
    blocks: dict[int | None, Floats] = {None: (a.biases[layer] - b.biases[layer])[:, None]}
    for source in first.keys() | second.keys():
        blocks[source] = np.subtract(first.get(source, 0.0), second.get(source, 0.0))
    return blocks


def squared_distance(a: Draft, b: Draft) -> float:
    """Over all weights and biases."""
    blocks = (block for k in range(len(a.weights)) for block in differences(a, b, k).values())
    return sum(float(np.vdot(block, block)) for block in blocks)


def relative_distance(a: Draft, b: Draft) -> float:
    """`|a - b| / sqrt(|a|^2 + |b|^2)`."""
    weights = [block for blocks in (*a.weights, *b.weights) for block in blocks.values()]
    total = sum(float(np.vdot(block, block)) for block in (*weights, *a.biases, *b.biases))
    return (squared_distance(a, b) / total) ** 0.5 if total else 0.0
