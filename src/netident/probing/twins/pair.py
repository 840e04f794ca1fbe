"""Xia and Xu's Theorem 2.2: two irreducible ReLU networks that no given points tell apart."""

import time
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Bools, Floats, row_batches
from netident.display import count, describe_point
from netident.errors import InputError
from netident.network import INPUT, Network
from netident.numerics.exact import Fractions, as_fractions
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.probing.designs.kinks import find_kinks
from netident.probing.designs.region import power_of_two
from netident.probing.twins.search import check_points

MAX_WIDTH = 100_000
"""Every neuron is checked in exact arithmetic, which is slow."""
_SURE, _UNDERFLOW = 1e-12, 1e-280
"""Far above what float64 loses in a sum of three products: a share of the terms, and a floor."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TwinPair:
    """Two irreducible networks of one width, exactly equal on the points and not at `witness`.

    Attributes:
        gap: The exact difference at `witness`.
        agreement: The largest difference on the points in float64, which is rounding alone.
            None if the time ran out first.
    """

    first: Network
    second: Network
    witness: Floats
    gap: Fraction
    agreement: float | None
    n_points: int

    def __str__(self) -> str:
        rounding = (
            "time ran out before they were run"
            if self.agreement is None
            else f"to {self.agreement:.0e}"
        )
        return (
            f"Two irreducible {self.first} networks agree on all {count(self.n_points, 'point')} "
            f"in exact arithmetic ({rounding} in float64), and differ by "
            f"{float(self.gap):.3g} at the witness.\nwitness  {describe_point(self.witness)}"
        )


def twin_pair(
    points: ArrayLike, width: int, *, timeout: float | None = None, progress: Progress = silent
) -> TwinPair:
    """Build two different irreducible networks of `width` ReLU neurons that agree on `points`.

    Each has two hyperplanes that open like scissors about a cut between the points, one pair
    twice as wide as the other. Outside the blades, the two neurons add up to the same function.

    Args:
        timeout: Seconds after which `agreement` is left out, the one part that grows with points
            times width. The exact check always runs to its end.
    """
    deadline = deadline_after(timeout)
    rows = check_points(points, None)
    if rows.shape[1] < 2 or not isinstance(width, int | np.integer) or not 2 <= width <= MAX_WIDTH:
        raise InputError(
            f"The pair needs at least 2 inputs and a width from 2 to {MAX_WIDTH:,}, not "
            f"{rows.shape[1]} and {width!r}."
        )
    axis, cut = _widest_cut(rows)
    spans = np.abs(rows).max(axis=0)
    across = int(np.where(np.arange(len(spans)) == axis, -1, spans).argmax())
    reach = float(spans[across]) or 1.0
    distances = np.abs(rows[:, axis] - cut)
    with np.errstate(over="ignore", divide="ignore"):
        opening = min((distances / np.abs(rows[:, across])).min(), distances.max() / reach, 1e100)
    # Powers of two keep every weight, and so the cancellation, exact.
    wide = float(power_of_two(np.array(opening))) / 4
    networks = []
    for tilt in (wide / 2, wide):
        weights, biases = np.zeros((width, rows.shape[1])), np.full(width, -cut)
        weights[:2, axis], weights[:2, across], weights[2:, across] = 1, (tilt, -tilt), 1
        biases[2:] = reach * np.linspace(-1, 1, width)[1:-1]
        networks.append(Network.from_layers([weights, np.ones((1, width))], [biases, None], "relu"))
    witness = np.zeros(rows.shape[1])
    witness[axis], witness[across] = cut, reach

    first, second = networks
    with Heartbeat(progress) as report:
        report("Checking the pair in exact arithmetic")
        differences = _exact_difference(first, second, np.vstack([witness, rows]))
        irreducible = all(_count_kinks(network) == width for network in networks)
        if not differences[0] or differences[1:].any() or not irreducible:
            raise InputError("float64 cannot hold the pair for points of such sizes. Rescale them.")
        report("Running the pair in float64")
        agreement = _agreement(first, second, rows, deadline)
    return TwinPair(
        first=first,
        second=second,
        witness=witness,
        gap=abs(differences[0]),
        agreement=agreement,
        n_points=len(rows),
    )


def _count_kinks(network: Network) -> int:
    """Inputs that no neuron reads would only cost time."""
    hidden, output = network.layers
    weights = hidden.weights[INPUT]
    narrow = replace(hidden, weights={INPUT: weights[:, weights.any(axis=0)]})
    return len(find_kinks(Network(narrow.weights[INPUT].shape[1], (narrow, output))) or ())


def _agreement(first: Network, second: Network, points: Floats, deadline: float) -> float | None:
    largest = 0.0
    for rows in row_batches(len(points), first.layers[0].width):
        if time.time() > deadline:
            return None
        largest = max(largest, float(np.abs(first(points[rows]) - second(points[rows])).max()))
    return largest


def _widest_cut(points: Floats) -> tuple[int, float]:
    """An input and a value of it that no point has: in the widest gap, relative to its range."""
    ordered = np.sort(points, axis=0)
    ranges = ordered[-1] - ordered[0]
    sizes = np.abs(points).max(axis=0)
    gaps = np.diff(ordered, axis=0)
    # A narrower gap leaves too few floats for the kinks that go into it.
    shares = np.where(gaps > 1e-9 * sizes, gaps / np.where(ranges > 0, ranges, 1), 0)
    if not shares.any():
        return 0, 2 * float(sizes[0]) + 1
    row, axis = np.unravel_index(shares.argmax(), shares.shape)
    return int(axis), float(ordered[row : row + 2, axis].mean())


def _exact_difference(first: Network, second: Network, points: Floats) -> Fractions:
    """`first - second` in rationals, for sums of ReLUs. Neurons that both share cancel."""
    mine, theirs = (
        np.column_stack([x.weights[INPUT], x.bias]) for x in (first.layers[0], second.layers[0])
    )
    differing = (mine != theirs).any(axis=1)
    used = (mine[differing] != 0).any(axis=0) | (theirs[differing] != 0).any(axis=0)
    inputs = np.column_stack([points, np.ones(len(points))])[:, used]
    mine, theirs = (rows[differing][:, used] for rows in (mine, theirs))
    is_open = ~_cancel_at(mine, theirs, inputs)
    left, right = (
        np.maximum(as_fractions(inputs[is_open]) @ as_fractions(rows).T, 0).sum(axis=1)
        for rows in (mine, theirs)
    )
    differences = np.full(len(points), Fraction(0))
    differences[is_open] = left - right
    return differences


def _cancel_at(mine: Floats, theirs: Floats, inputs: Floats) -> Bools:
    """Where neurons with equal sums are surely all on or all off. Rationals are slow."""
    rows = np.vstack([mine, theirs])
    values, margins = inputs @ rows.T, _SURE * np.abs(inputs) @ np.abs(rows).T + _UNDERFLOW
    is_even = np.array_equal(as_fractions(mine).sum(axis=0), as_fractions(theirs).sum(axis=0))
    return np.asarray(is_even & ((values > margins).all(axis=1) | (values < -margins).all(axis=1)))
