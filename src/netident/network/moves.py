"""The changes to a layer's weights that keep the function: reordering, rescaling, flipping and
merging its neurons. Each takes a matching change in the layers that read it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.activations import Reflection
from netident.arrays import Bools, Floats, Ints
from netident.network.network import Layer, Network
from netident.network.rounding import BIAS

PADDING = -1
"""In an order of neurons, a new one whose weights in and out are zero."""

_CANCELLED = 2.0**-44
"""What float64 rounding leaves of terms that cancel, with room for sums of 512."""

LayerTensors: TypeAlias = dict[int, Floats]
"""One layer's weights by source, and its bias as a column under `BIAS`."""


@dataclass(frozen=True, eq=False)
class Connections:
    """The weights into and out of one hidden layer.

    Moves put new arrays into the dictionaries and never write into an array, so a shallow copy
    of the dictionaries keeps the old weights.

    Attributes:
        index: The key under which the readers hold their weights from this layer.
    """

    index: int
    incoming: LayerTensors
    readers: Sequence[LayerTensors]

    @staticmethod
    def of(layers: Sequence[LayerTensors], index: int) -> Connections:
        return Connections(index, layers[index], [x for x in layers if index in x])

    def reorder(self, order: Ints) -> None:
        """Put neuron `order[i]` at position `i`. Neurons that it does not name are dropped."""
        for source, block in self.incoming.items():
            self.incoming[source] = in_order(block, order)
        for reader in self.readers:
            reader[self.index] = in_order(reader[self.index], order, axis=1)

    def rescale(self, divisors: Floats) -> None:
        """Divide the preactivations of a homogeneous layer by positive numbers."""
        self._scale(divisors, divisors)

    def negate(self, chosen: Bools, sign: float, pivot: float = 0.0) -> None:
        """Turn the chosen preactivations `z` into `pivot - z`, and multiply their outgoing weights
        by `sign`. This is `flip` without the affine term that the readers need.
        """
        self._scale(np.where(chosen, -1.0, 1.0), np.where(chosen, sign, 1.0))
        if pivot:
            self.incoming[BIAS] = self.incoming[BIAS] + pivot * chosen[:, None]

    def flip(self, chosen: Bools, reflection: Reflection) -> None:
        """Reflect the chosen neurons. A linear remainder becomes a skip past the layer."""
        if not chosen.any():
            return
        # g(z) = sign * (g(pivot - z) - slope * z - offset), because sign is 1 or -1.
        sign, slope, offset, pivot = reflection
        if offset:
            self.add_constants(np.flatnonzero(chosen), np.full(chosen.sum(), -sign * offset))
        for reader in self.readers if slope else ():
            outgoing = -sign * slope * reader[self.index][:, chosen]
            for source, block in self.incoming.items():
                added = outgoing @ block[chosen]
                reader[source] = reader.get(source, 0.0) + added
                if source != BIAS and _has_cancelled(reader[source], added):
                    del reader[source]
        self.negate(chosen, sign, pivot)

    def add_constants(self, positions: Ints, values: Floats) -> None:
        """Make the readers take some neurons' values as larger by `values`."""
        for reader in self.readers:
            reader[BIAS] = reader[BIAS] + reader[self.index][:, positions] @ values[:, None]

    def merge(self, copy: int, keeper: int, factor: float) -> None:
        """Read `factor` times the neuron `keeper` in place of `copy`, which stays, unread."""
        for reader in self.readers:
            block = reader[self.index] = reader[self.index].copy()
            block[:, keeper] += factor * block[:, copy]
            block[:, copy] = 0

    def _scale(self, divisors: Floats, outgoing: Floats) -> None:
        for source, block in self.incoming.items():
            self.incoming[source] = block / divisors[:, None]
        for reader in self.readers:
            reader[self.index] = reader[self.index] * outgoing


def in_order(array: NDArray, order: Ints, axis: int = 0, fill: float = 0) -> NDArray:
    """`array.take(order, axis)`, with `fill` where the order has `PADDING`."""
    if (order == PADDING).any():
        spare = [(0, int(each == axis)) for each in range(array.ndim)]
        array = np.pad(array, spare, constant_values=fill)
    return array.take(order, axis)


def tensors_of(network: Network) -> list[LayerTensors]:
    return [layer.tensors for layer in network.layers]


def with_tensors(network: Network, layers: Sequence[LayerTensors]) -> Network:
    """The network with these weights in its layers."""
    rebuilt = (
        Layer(x.name, {s: w for s, w in own.items() if s != BIAS}, own[BIAS][:, 0], x.activation)
        for x, own in zip(network.layers, layers, strict=True)
    )
    return replace(network, layers=tuple(rebuilt))


def _has_cancelled(total: Floats, added: Floats) -> bool:
    """Whether a sum is only float64 noise, beside both the rows and the columns of a term."""
    rows, columns = (np.abs(added).max(axis, keepdims=True, initial=0.0) for axis in (1, 0))
    return bool((np.abs(total) <= _CANCELLED * np.minimum(rows, columns)).all())
