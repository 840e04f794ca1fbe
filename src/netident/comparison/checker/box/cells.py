"""Bounding a branch cell by cell. A *cell* holds the inputs that are rounded to the same levels.

The second network is constant on each. The first is bounded by its planes on the whole branch.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from netident.activations.quantisers import SHORT_OF_A_TIE
from netident.arrays import Floats
from netident.network import INPUT
from netident.network.intervals import LIBRARY_ROUNDING, Interval
from netident.network.relaxation.levels import QuantisedChain
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork

_MOST_WORK, _MOST_CELLS = 1 << 36, 1 << 19
"""For one batch: multiplications, and cells of a small network. Either takes about a second."""
_FIRST_CELLS, _CELLS_AT_ONCE = 1 << 8, 1 << 13
"""A few show that it is no use. After that, more at once save overhead."""
_NEARLY, _SHARE_IF_NEARLY = 1.25, 1 / 32
"""A bound within this factor of its goal may get there by a few cuts, which cost far less."""
_COST_OF_SPLITTING = 8
"""In cells, for one whose near ties are followed apart."""
_WORTHWHILE = 1 / 3
"""Of the bound that is known. In a deep network near ties add up, and cuts then gain more."""


class CellForms(NamedTuple):
    """Each case as the sum of two parts.

    Attributes:
        on_second: From bounds on the second network's outputs: its part, by cell and case.
    """

    on_first: LinearForms
    on_second: Callable[[Interval], Floats]


class CellBounder:
    """For the branches of one batch, which share a limit on the work."""

    def __init__(self, chain: QuantisedChain, goal: float) -> None:
        self.chain, self.goal = chain, goal
        self.room = self._whole_room = max(1, min(_MOST_CELLS, _MOST_WORK // chain.work))

    @property
    def used(self) -> float:
        """The share of the limit so far. The last branch may take it past 1."""
        return 1 - self.room / self._whole_room

    def bound(
        self, relaxed: RelaxedNetwork, forms: CellForms, known: Floats
    ) -> tuple[Floats, Floats] | None:
        """Bounds on the forms, and the inputs where they peak. None if that is too much work, or
        gains too little on `known`.

        Args:
            relaxed: Has the same branch for each of the forms.
        """
        cells = _Cells(relaxed)
        room = self.room if known.max() > _NEARLY * self.goal else self.room * _SHARE_IF_NEARLY
        if not 0 < cells.counts.min() <= cells.counts.prod() <= room:
            return None
        inputs, (tops, on_sums) = relaxed.values[INPUT], relaxed.maximum(forms.on_first)
        slopes = on_sums.get(INPUT, 0 * inputs.low[:, None])[:, 0]
        size = np.abs(tops[:, 0]) + np.abs(slopes) @ cells.size
        tops = tops[:, 0] + LIBRARY_ROUNDING * slopes.shape[1] * size

        bounds, peaks = np.full(len(known), -np.inf), inputs.low
        shares = 0.5 + SHORT_OF_A_TIE * np.sign(slopes)
        for levels, (starts, ends) in cells.in_batches():
            # The planes reach `tops` in a corner of the branch, and fall from there to each cell.
            planes = tops + highest(slopes, starts - inputs.low[0], ends - inputs.high[0])
            heights = planes + forms.on_second(self.chain.outputs(levels))
            worst = np.flatnonzero(heights.max(axis=1) > max(self.goal, bounds.max()))
            self.room -= len(levels) + _COST_OF_SPLITTING * len(worst)
            outputs = self.chain.outputs(levels[worst], splits_ties=True)
            heights[worst] = planes[worst] + forms.on_second(outputs)
            best, found = heights.argmax(axis=0), heights.max(axis=0)
            corners = starts[best] + shares * (ends[best] - starts[best])
            peaks = np.where((found > bounds)[:, None], corners, peaks)
            bounds = np.maximum(bounds, found)
            if not bounds.max() <= max(self.goal, _WORTHWHILE * known.max()):
                return None
        return np.minimum(bounds, known), peaks


def highest(slopes: Floats, low: Floats, high: Floats) -> Floats:
    """Of linear functions, by box and function."""
    return high @ np.maximum(slopes, 0.0).T + low @ np.minimum(slopes, 0.0).T


class _Cells:
    """Those of the first branch.

    Attributes:
        counts: Of each input's levels.
        size: Of the numbers from which their ends are computed.
    """

    def __init__(self, relaxed: RelaxedNetwork) -> None:
        index = relaxed.joint.outputs[0] + 1
        self.layer, self.noise = relaxed.joint.layers[index], relaxed.noise[index][0]
        assert self.layer.activation.grid is not None
        self.step, self.gains = self.layer.activation.grid.step, self.layer.weights[INPUT]
        self.least, most = np.rint(np.array(relaxed.values[index])[:, 0] / self.step)
        self.counts = np.where(self.gains > 0, most - self.least + 1, np.inf)
        self.box = Interval(*np.array(relaxed.values[INPUT])[:, 0])
        self.size = self.box.magnitude + (np.abs(self.layer.bias) + self.noise) / self.gains

    def in_batches(self) -> Iterator[tuple[Floats, Interval]]:
        """Rows of levels, and the inputs that can be rounded to them."""
        counts, (low, high) = self.counts.astype(np.intp), self.box
        places = np.arange(counts.max())[:, None]
        middles = (self.least + places) * self.step - self.layer.bias
        # The outermost cells take in all that saturates.
        starts = np.where(places == 0, low, (middles - self.noise) / self.gains).clip(low, high)
        ends = np.where(places == counts - 1, high, (middles + self.noise) / self.gains)
        ends, columns = ends.clip(low, high), np.arange(len(counts))
        strides, total = np.cumprod([1, *counts[:-1]]), int(counts.prod())
        stops = [*range(_FIRST_CELLS, total, _CELLS_AT_ONCE), total]
        for start, stop in zip([0, *stops], stops, strict=False):
            cells = np.arange(start, stop)[:, None] // strides % counts
            yield cells + self.least, Interval(starts[cells, columns], ends[cells, columns])
