"""Finding neurons that compute the same thing, up to the symmetries of their activation.

A neuron is a row: its incoming weights, then its bias.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import BATCH_ELEMENTS, CACHE_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.numerics.error_free import common_factor, two_sum
from netident.numerics.float64 import UNIT

_DENSE_KEYS, _COLUMN_KEYS = 4, 12
"""Projections and single weights that sort out strangers before whole rows are compared."""
_CROWDED = 64
"""Rows in a window, from which sorting by every key costs less than sifting the pairs."""
_WIDEST_WINDOW = 256
"""In typical windows. One row that is mostly rounding noise must not widen every search."""


class Symmetry(NamedTuple):
    """The changes to a row that its outgoing weights can make up for. The default allows none.

    Attributes:
        scales: Multiplying it by a positive number.
        flips: Turning its preactivation `z` into `pivot - z`.
    """

    scales: bool = False
    flips: bool = False
    pivot: float = 0.0

    @staticmethod
    def of(activation: Activation, *, linear: bool = True) -> "Symmetry":
        """With `linear` false, leave out flips that leave a linear term behind, as ReLU's do."""
        reflection = activation.reflection
        if reflection is None or (reflection.slope and not linear):
            return Symmetry(activation.homogeneous)
        return Symmetry(activation.homogeneous, True, reflection.pivot)

    def centre(self, rows: Floats) -> Floats:
        """Shift the biases so that a flip is a change of sign."""
        if not self.pivot:
            return rows
        return np.column_stack([rows[:, :-1], rows[:, -1] - self.pivot / 2])


@dataclass(frozen=True, eq=False)
class CloneSets:
    """For each row: centred, it is `scale` times the centred row `keeper`.

    Attributes:
        keeper: The first row of its group, which is itself if it has no earlier clone.
        spread: How far from `scale` the ratio of the rows before rounding may lie.
        exact: Whether the rows are proportional in exact arithmetic. Then `scale` is their
            ratio, rounded.
    """

    keeper: Ints
    scale: Floats
    spread: Floats
    exact: Bools

    @property
    def copies(self) -> Ints:
        """The rows that have an earlier clone."""
        return np.flatnonzero(self.keeper != np.arange(len(self.keeper)))


def normalise(rows: Floats, symmetry: Symmetry) -> tuple[Floats, Floats]:
    """One representative of each centred row's class, and the scale that gives the row back.

    Scaled rows get length one, and flipped rows point into a fixed, generic half-space.
    """
    rows = symmetry.centre(rows)
    scales = np.ones(len(rows))
    if symmetry.scales:
        largest = _nonzero(np.abs(rows).max(axis=1))
        scales = largest * _nonzero(np.linalg.norm(rows / largest[:, None], axis=1))
    if symmetry.flips:
        scales = np.where(rows @ generic_directions(rows.shape[1])[:, 0] < 0, -scales, scales)
    return rows / scales[:, None], scales


def find_clones(rows: Floats, symmetry: Symmetry, slack: Floats | None = None) -> CloneSets:
    """Group rows that `symmetry` maps onto each other, by sorting instead of trying all pairs.

    Args:
        rows: Shape (n, inputs + 1).
        slack: How far each entry may be from its ideal value. Two rows are clones when some
            ideal values are. None demands equality in exact arithmetic.
    """
    count = len(rows)
    clones = CloneSets(
        np.arange(count), np.ones(count), np.zeros(count), np.ones(count, dtype=bool)
    )
    if count < 2:
        return clones
    parts = [
        _keys(symmetry.centre(rows[batch]), symmetry, None if slack is None else slack[batch])
        for batch in row_batches(count, rows.shape[1], 2 * CACHE_ELEMENTS)
    ]
    keys, radii = map(np.hstack, zip(*parts, strict=True))
    order, starts, sizes = _windows(keys[0], radii[0])
    if sizes.mean() > _CROWDED:  # A projection sums the slack of all weights, and a column has one.
        order, starts, sizes = min(map(_windows, keys, radii), key=lambda each: each[2].sum())
    waiting = np.flatnonzero(sizes > 1)
    while len(waiting):
        taken = max(1, int(np.searchsorted(np.cumsum(sizes[waiting]), BATCH_ELEMENTS // 8)))
        leaders, waiting = waiting[:taken], waiting[taken:]
        counts = sizes[leaders]
        first, ends = np.repeat(leaders, counts), np.cumsum(counts)
        steps = np.arange(len(first)) - np.repeat(ends - counts, counts)
        second = order[starts[first] + steps]
        open_pairs = (first < second) & (clones.keeper[second] == second)
        first, second = first[open_pairs], second[open_pairs]
        for key, radius in zip(keys[::-1], radii[::-1], strict=True):
            close = np.abs(key[first] - key[second]) <= radius[first] + radius[second]
            first, second = first[close], second[close]
        _settle(clones, first, second, rows, symmetry, slack)
        waiting = waiting[clones.keeper[waiting] == waiting]
    return clones


def _nonzero(values: Floats) -> Floats:
    return np.where(values == 0, 1.0, values)


@lru_cache(maxsize=16)
def generic_directions(size: int) -> Floats:
    return np.random.default_rng(size).uniform(-1, 1, (size, _DENSE_KEYS))


def _keys(rows: Floats, symmetry: Symmetry, slack: Floats | None) -> tuple[Floats, Floats]:
    """Numbers (keys, n) on which clones agree to within the sum of their radii."""
    size = rows.shape[1]
    columns = np.unique(np.linspace(0, size - 1, _COLUMN_KEYS).astype(int))
    keys = np.vstack([(rows @ generic_directions(size)).T, rows[:, columns].T])
    lengths = np.abs(rows).sum(axis=1)
    radii = np.tile(
        4 * (size + 2) * (UNIT * (lengths + symmetry.pivot) + 2.0**-1074), (len(keys), 1)
    )
    if slack is not None:
        shares = slack.sum(axis=1) / _nonzero(lengths)
        radii[0] += np.minimum(shares, _WIDEST_WINDOW * np.median(shares)) * lengths
        radii[1:_DENSE_KEYS] += slack.sum(axis=1)
        radii[_DENSE_KEYS:] += slack[:, columns].T
    if symmetry.scales:
        keys /= _nonzero(lengths)
        shortest = np.maximum(lengths - radii[0], lengths / 4)
        radii = (radii + np.abs(keys) * radii[0]) / _nonzero(shortest)
    return (np.abs(keys) if symmetry.flips else keys), radii


def _windows(key: Floats, radius: Floats) -> tuple[Ints, Ints, Ints]:
    """An order of the rows, and for each row the stretch of it that may hold its clones."""
    order = np.argsort(key - radius)
    low, high = (key - radius)[order], (key + radius)[order]
    starts, stops = np.empty((2, len(key)), dtype=np.intp)
    starts[order] = np.searchsorted(np.maximum.accumulate(high), low)
    stops[order] = np.searchsorted(low, high, "right")
    return order, starts, stops - starts


def _settle(
    clones: CloneSets,
    first: Ints,
    second: Ints,
    rows: Floats,
    symmetry: Symmetry,
    slack: Floats | None,
) -> None:
    """Give each `second` the earliest `first` that it matches and that has no keeper itself."""
    while len(first):
        undecided = np.zeros(len(rows), dtype=bool)
        undecided[second] = True
        ready = np.flatnonzero(~undecided[first])
        tried = ready[np.unique(second[ready], return_index=True)[1]]
        for batch in row_batches(len(tried), rows.shape[1], CACHE_ELEMENTS):
            keepers, copies = first[tried[batch]], second[tried[batch]]
            found = match_rows(rows, keepers, copies, symmetry, slack)
            hits = copies[found.matched]
            clones.keeper[hits] = keepers[found.matched]
            clones.scale[hits] = found.scale[found.matched]
            clones.spread[hits] = found.spread[found.matched]
            clones.exact[hits] = found.exact[found.matched]
        left = (clones.keeper[first] == first) & (clones.keeper[second] == second)
        left[tried] = False
        first, second = first[left], second[left]


class Matches(NamedTuple):
    """For each pair of rows, whether they are clones, then the fields of `CloneSets`."""

    matched: Bools
    scale: Floats
    spread: Floats
    exact: Bools


def match_rows(
    rows: Floats, keepers: Ints, copies: Ints, symmetry: Symmetry, slack: Floats | None
) -> Matches:
    """Test the given pairs of rows."""
    a, b = rows[keepers], rows[copies]
    scale, exact = _exact_ratio(a, b, symmetry)
    matched, spread = exact.copy(), np.zeros(len(a))
    if slack is not None and not exact.all():
        rest = np.flatnonzero(~exact)
        a, b = symmetry.centre(a[rest]), symmetry.centre(b[rest])
        matched[rest], scale[rest], spread[rest] = _rounded_ratio(
            a, b, slack[keepers[rest]], slack[copies[rest]], symmetry
        )
    return Matches(matched, scale, spread, exact)


def _is_moderate(scale: Floats) -> Bools:
    """Whether outgoing weights can be multiplied by this without overflow or underflow."""
    return (np.abs(scale) > 2.0**-500) & (np.abs(scale) < 2.0**500)


def _exact_ratio(a: Floats, b: Floats, symmetry: Symmetry) -> tuple[Floats, Bools]:
    if not symmetry.scales:
        same = (a == b).all(axis=1)
        total, lost = two_sum(a[:, -1], b[:, -1])
        opposite = (a[:, :-1] == -b[:, :-1]).all(axis=1) & (total == symmetry.pivot) & (lost == 0)
        return np.where(same, 1.0, -1.0), same | (opposite & symmetry.flips)
    largest = np.arange(len(a)), np.abs(a).argmax(axis=1)
    with np.errstate(all="ignore"):
        scale = np.where(a[largest] == 0, 1.0, b[largest] / a[largest])
        exact = (np.abs(b - scale[:, None] * a) <= 4 * UNIT * np.abs(b)).all(axis=1)
    exact &= _is_moderate(scale) & ((scale > 0) | symmetry.flips)
    likely = np.flatnonzero(exact)
    a, b = (side[likely] / common_factor(side[likely])[:, None] for side in (a, b))
    (a_digits, a_powers), (b_digits, b_powers) = np.frexp(a), np.frexp(b)
    shifts = b_powers - a_powers
    shift = shifts[np.arange(len(a)), largest[1][likely], None]
    signs = np.sign(scale[likely, None])
    exact[likely] = ((b_digits == signs * a_digits) & ((shifts == shift) | (a == 0))).all(axis=1)
    return scale, exact


def _rounded_ratio(
    a: Floats, b: Floats, a_slack: Floats, b_slack: Floats, symmetry: Symmetry
) -> tuple[Bools, Floats, Floats]:
    with np.errstate(all="ignore"):
        unit = a / _nonzero(np.abs(a).max(axis=1))[:, None]
        fitted = np.einsum("ij,ij->i", unit, b) / np.einsum("ij,ij->i", unit, a)
        sign = np.where((fitted < 0) & symmetry.flips, -1.0, 1.0)
        size, spread = np.ones(len(a)), np.zeros(len(a))
        if symmetry.scales:
            # Every entry confines the ratio to an interval.
            along, lengths = b * np.sign(a) * sign[:, None], np.abs(a)
            clear = lengths > a_slack
            low = np.where(clear, (along - b_slack) / (lengths + a_slack), 0.0).max(axis=1)
            high = np.where(clear, (along + b_slack) / (lengths - a_slack), np.inf).min(axis=1)
            size = np.clip(fitted * sign, low + (high - low) / 8, high - (high - low) / 8)
            spread = np.maximum(high - size, size - low)
        scale = (sign * size)[:, None]
        matched = (np.abs(b - scale * a) <= b_slack + np.abs(scale) * a_slack).all(axis=1)
    return matched & _is_moderate(size) & (spread < size), sign * size, spread
