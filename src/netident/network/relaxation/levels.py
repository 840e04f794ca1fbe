"""A quantised network's outputs at given levels of its inputs, with each rounding resolved.

Planes must take every rounding to go the worst way. But a network that rounds its inputs has only
so many outputs on a box, and with few inputs they can all be bounded, at microseconds each.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.activations import TIE_ROOM
from netident.arrays import Floats, Ints, row_batches
from netident.network.intervals import Interval
from netident.network.network import Layer, Network
from netident.network.relaxation.joint import JointNetwork
from netident.network.relaxation.tightening import relax, runtime_error
from netident.network.storage import FLOAT32

_Singles: TypeAlias = NDArray[np.float32]
_Entries: TypeAlias = tuple[NDArray[np.int32], NDArray[np.int32]]
"""For each row and neuron, the first and the last entry of a table that it may have."""

_MOST_ENTRIES = 1 << 20
"""Of one table: 8 bits for each of 4,096 neurons. Larger ones would not stay in the cache."""
_ENTRIES_AT_ONCE = 1 << 17
"""Of one layer, so that its few arrays stay in the cache too."""
_LARGEST = 2.0**40
"""With all numbers below this, float32 does not overflow, and what underflows does not count."""
_SMALL_PRODUCT = 1 << 13
"""Weights. A larger matrix passes doubts on by each row's largest weight, which halves the time."""
_GROWTH = 16
"""The rows that one may become on average, when ties are split. Most have only a tie or two."""
_COST_OF_A_NEURON = 128
"""In multiplications, which take as long as rounding it and looking it up."""
_OTHER_ROUNDINGS = 8
"""Beside those of a sum: of the table, the weights and the offset, and in joining them."""


class QuantisedChain:
    """Products that are each rounded to a grid, with elementwise layers between them.

    Attributes:
        work: For one row of levels, in multiplications.
    """

    def __init__(self, stages: Sequence[Sequence[Layer]]) -> None:
        self._tables = [_Table(stage) for stage in stages]
        self._products = [
            _Product(before, stage[0], after)
            for (before, after), stage in zip(pairwise(self._tables), stages[1:], strict=True)
        ]
        self.work = sum(x.weights.size for x in self._products)
        self.work += _COST_OF_A_NEURON * sum(len(table.size) for table in self._tables)

    @staticmethod
    def of(network: Network) -> QuantisedChain | None:
        """None unless the network is such a chain, and begins by rounding its inputs."""
        layers = network.layers
        if not (network.is_chain and layers[0].activation.grid) or network.head:
            return None
        if network.cast or network.runs_coarsely or any(x.activation.dynamic_steps for x in layers):
            return None
        is_elementwise = [layer.is_elementwise for layer in JointNetwork([network]).layers]
        starts = [0, *(k for k, is_so in enumerate(is_elementwise) if not is_so)]
        if not (is_elementwise[0] and all(_fits_a_table(layers[k]) for k in starts)):
            return None
        with np.errstate(all="ignore"):
            chain = QuantisedChain([layers[j:k] for j, k in pairwise([*starts, len(layers)])])
        sizes = [*(x.size for x in chain._tables), *(x.size for x in chain._products)]
        return chain if all((x < _LARGEST).all() for x in sizes) else None

    def outputs(self, levels: Floats, *, splits_ties: bool = False) -> Interval:
        """For each row of the inputs' levels.

        Args:
            splits_ties: Follow both sides of a near tie apart. That takes several times as long,
                but otherwise the doubt spreads to the roundings of the next layer.
        """
        last, widest = self._tables[-1], max(len(table.size) for table in self._tables)
        places = (levels - self._tables[0].grid.low).astype(np.float32)
        low, high = np.full((2, len(levels), len(last.size)), np.inf) * [[[1]], [[-1]]]
        for rows in row_batches(len(levels), widest * (1, _GROWTH)[splits_ties], _ENTRIES_AT_ONCE):
            owners, ends = np.arange(rows.start, rows.stop), (places[rows], places[rows])
            for table, product in zip(self._tables, self._products, strict=False):
                entries = table.entries(*ends)
                if splits_ties and product is not self._products[-1]:
                    owners, entries = _split(owners, entries, _GROWTH * (rows.stop - rows.start))
                ends = product.places(*table.values(*entries))
            least, most = last.values(*last.entries(*ends))
            if splits_ties:
                # Flat and in one type, these run several times as fast.
                places_in_rows = (owners[:, None] * low.shape[1] + np.arange(low.shape[1])).ravel()
                np.minimum.at(low.ravel(), places_in_rows, least.ravel().astype(np.float64))
                np.maximum.at(high.ravel(), places_in_rows, most.ravel().astype(np.float64))
            else:
                low[rows], high[rows] = least, most
        error = 2 * FLOAT32.rounding(last.size)  # Half of it is room for sums in float64.
        return Interval(low - error, high + error)


def _split(owners: Ints, entries: _Entries, room: int) -> tuple[Ints, _Entries]:
    """A row with a neuron in doubt becomes two: for its lowest entry, and for all the others."""
    first, last = entries
    while len(rows := np.flatnonzero((first < last).any(axis=1))[: room - len(owners)]):
        neurons = (first[rows] < last[rows]).argmax(axis=1)
        copies = np.concatenate([np.arange(len(owners)), rows])
        added = np.arange(len(owners), len(copies))
        owners, first, last = owners[copies], first[copies], last[copies]
        last[rows, neurons] = first[rows, neurons]
        first[added, neurons] += 1
    return owners, (first, last)


def _fits_a_table(layer: Layer) -> bool:
    grid = layer.activation.grid
    return grid is not None and (grid.high - grid.low + 1) * layer.width <= _MOST_ENTRIES


class _Table:
    """For each neuron of a quantiser and each of its levels, bounds on what the layers after it
    make of that. `low` also holds for all higher levels, and `high` for all lower ones.
    """

    def __init__(self, stage: Sequence[Layer]) -> None:
        grid, width = stage[0].activation.grid, stage[0].width
        assert grid is not None
        self.grid, levels = grid, grid.step * np.arange(grid.low, grid.high + 1)
        low = high = np.repeat(levels[:, None], width, axis=1)
        if rest := [
            Layer(x.name, {k - 1: next(iter(x.weights.values()))}, x.bias, x.activation)
            for k, x in enumerate(stage[1:])
        ]:
            joint = JointNetwork([Network(width, tuple(rest))], as_run=True)
            low, high = relax(joint, joint.unbounded(low, high), None).values[joint.outputs[0]]
        low, high = np.minimum.accumulate(low[::-1])[::-1], np.maximum.accumulate(high)
        self.low, self.high = (x.T.astype(np.float32, order="C") for x in (low, high))
        self.size = np.maximum(-low[0], high[-1])
        self._starts = np.arange(width, dtype=np.int32) * len(levels)

    def entries(self, low: _Singles, high: _Singles) -> _Entries:
        """From bounds on each neuron's place in the grid, which are rounded down."""
        first, last = (x.clip(0, self.low.shape[1] - 1).astype(np.int32) for x in (low, high))
        first += self._starts
        last += self._starts
        return first, last

    def values(
        self, first: NDArray[np.int32], last: NDArray[np.int32]
    ) -> tuple[_Singles, _Singles]:
        # They are in range, and this mode is the fastest.
        return self.low.take(first, mode="wrap"), self.high.take(last, mode="wrap")


class _Product:
    """From bounds on one table's values to places in the next one's grid."""

    def __init__(self, before: _Table, layer: Layer, after: _Table) -> None:
        (block,) = layer.weights.values()
        weights, bias = block.T / after.grid.step, layer.bias / after.grid.step
        share = (len(weights) + _OTHER_ROUNDINGS) * FLOAT32.relative
        sums = before.size @ np.abs(weights) + np.abs(bias)
        self.size = sums + abs(after.grid.low) + 1 + np.abs(weights).max(axis=0, initial=0.0)
        doubt = 1.01 * share * self.size + (TIE_ROOM - 1) / 2 + runtime_error(sums, len(weights))
        lengths = np.abs(weights) * (0.5 + share)
        self.is_small = weights.size <= _SMALL_PRODUCT
        self.weights, self.lengths, self.offset, self.doubt = (
            x.astype(np.float32, order="C")
            for x in (
                weights / 2,
                lengths if self.is_small else lengths.max(axis=0),
                bias - after.grid.low + 0.5,
                doubt,
            )
        )

    def places(self, low: _Singles, high: _Singles) -> tuple[_Singles, _Singles]:
        centre, widths = (low + high) @ self.weights, high - low
        centre += self.offset
        radius = widths @ self.lengths if self.is_small else np.outer(widths.sum(1), self.lengths)
        radius += self.doubt
        return centre - radius, np.add(centre, radius, out=centre)
