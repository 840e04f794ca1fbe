"""Bounding the gap between two networks on a box, by halving it and by integer programs."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.steps import CloneStep
from netident.comparison.checker.zonotopes import Enclosure, Zonotope, enclosure_size, weighted_sum
from netident.network import INPUT, Box, Head, Layer, Network
from netident.network.intervals import Interval, head_lipschitz

MAX_ENCLOSURE = 1 << 27
"""Numbers held for one box, which is 1 GB."""

_BATCH_ELEMENTS = 1 << 23
_MAX_BATCH = 512
_MAX_OPEN_ELEMENTS = 1 << 24
_MAX_PROGRAM_NEURONS = 400
_HEAD_ROUNDING = 2.0**-40


class Round(NamedTuple):
    """The bound over the whole box so far, and points at which the gap may be large.

    Attributes:
        by_solver: Whether the bound is an integer program's, which we cannot check.
    """

    bound: float
    suspects: Floats
    by_solver: bool = False


def can_enclose(first: Network, second: Network, box: Box) -> bool:
    return enclosure_size((first, second), int((box.radius > 0).sum())) <= MAX_ENCLOSURE


def tighten(
    first: Network,
    second: Network,
    steps: Sequence[CloneStep],
    box: Box,
    atol: float,
    deadline: float,
) -> Iterator[Round]:
    """Ever tighter bounds on the gap, until one is within `atol` or the time is up.

    Args:
        deadline: On the clock of `time.monotonic`. The first round is always run.
    """
    if not can_enclose(first, second, box):
        return
    size = enclosure_size((first, second), int((box.radius > 0).sum()))
    batch = int(np.clip(_BATCH_ELEMENTS // size, 1, _MAX_BATCH))
    # Halving settles few inputs fastest; with many, the integer program must get its turn early.
    share = 1.0 if not _suits_a_program(first, second) else 0.5 if first.n_inputs <= 8 else 0.05
    handover = deadline - (1 - share) * (deadline - time.monotonic())
    halving, bound = _halve(first, second, steps, box, atol, batch), np.inf
    for latest in halving:
        yield latest
        bound = latest.bound
        if time.monotonic() > handover:
            break
    if bound > atol and share < 1:
        yield from solve_programs(first, second, box, atol, bound, deadline)


def _halve(
    first: Network, second: Network, steps: Sequence[CloneStep], box: Box, atol: float, batch: int
) -> Iterator[Round]:
    lows, highs, bounds = box.low[None], box.high[None], np.array([np.inf])
    settled = 0.0
    while 0 < lows.size <= _MAX_OPEN_ELEMENTS:
        order = np.argsort(-bounds, kind="stable")
        now, later = order[:batch], order[batch:]
        boxes = Box(lows[now], highs[now])
        found, suspects, axes = _bound_boxes(first, second, steps, boxes)
        found = np.minimum(found, bounds[now])
        settled = max(settled, found.max(initial=0.0, where=found <= atol))
        rows = np.flatnonzero(found > atol)
        low, high, cuts = boxes.low[rows], boxes.high[rows], (np.arange(len(rows)), axes[rows])
        middles = boxes.centre[rows, axes[rows]].clip(low[cuts], high[cuts])
        is_stuck = ((middles == low[cuts]) | (middles == high[cuts])).any()
        upper_low, lower_high = low.copy(), high.copy()
        upper_low[cuts] = lower_high[cuts] = middles
        lows, highs = (
            np.vstack([lows[later], low, upper_low]),
            np.vstack([highs[later], lower_high, high]),
        )
        bounds = np.concatenate([bounds[later], found[rows], found[rows]])
        yield Round(
            float(bounds.max(initial=settled)), np.vstack([suspects[rows], boxes.centre[rows]])
        )
        if is_stuck:
            return


def _bound_boxes(
    first: Network, second: Network, steps: Sequence[CloneStep], boxes: Box
) -> tuple[Floats, Floats, np.ndarray]:
    """For each box: a bound on the gap, the corner that it leans to, and the input to halve."""
    with np.errstate(all="ignore"):
        enclosure = Enclosure(boxes)
        ours, theirs = enclosure.run(first), enclosure.run(second, steps)
        gap = weighted_sum([(1.0, theirs), (-1.0, ours)])
        bounds = _bound_gap(first, second, ours, theirs, gap)
        rows, varying = np.arange(len(bounds)), enclosure.varying
        worst = gap.interval.magnitude.argmax(axis=1)
        lean = np.zeros((len(rows), len(varying)))
        lean[:, : gap.symbols] = gap.generators[rows, worst, : len(varying)]
        directions, blame = np.zeros((2, *boxes.low.shape))
        directions[:, varying] = (
            np.sign(lean) * np.where(gap.centre[rows, worst] < 0, -1, 1)[:, None]
        )
        blame[:, varying] = np.nan_to_num(enclosure.blame) + 1e-9
    corners = boxes.clip(boxes.centre + np.nan_to_num(directions) * boxes.radius)
    return (
        np.where(np.isnan(bounds), np.inf, bounds),
        corners,
        (blame * (boxes.radius > 0)).argmax(axis=1),
    )


def _bound_gap(
    first: Network, second: Network, ours: Zonotope, theirs: Zonotope, gap: Zonotope
) -> Floats:
    direct = gap.interval.magnitude.max(axis=1)
    if first.head is None and second.head is None:
        return direct
    a, b = _through_head(ours, first.head), _through_head(theirs, second.head)
    apart = np.maximum(a.high - b.low, b.high - a.low).max(axis=1) * (1 + _HEAD_ROUNDING)
    if first.head != second.head:
        return apart
    less_first = weighted_sum([(1.0, gap), (-1.0, gap.take(slice(None), slice(1)))])
    shifted = less_first.interval.magnitude.max(axis=1)
    return np.fmin(apart, head_lipschitz(first) * np.minimum(direct, shifted))


def _through_head(logits: Zonotope, head: Head | None) -> Interval:
    low, high = logits.interval
    if head is None:
        return Interval(low, high)
    margin = _HEAD_ROUNDING * (np.abs(low) + np.abs(high) + 1).sum(axis=1, keepdims=True)
    # log p_i = z_i - logsumexp(z), and logsumexp grows with every logit.
    least = low - np.logaddexp.reduce(high, axis=1, keepdims=True) - margin
    most = np.minimum(high - np.logaddexp.reduce(low, axis=1, keepdims=True), 0.0) + margin
    return Interval(least, most) if head == "log_softmax" else Interval(np.exp(least), np.exp(most))


def is_piecewise_linear(network: Network) -> bool:
    return all(layer.activation.piecewise_linear for layer in network.layers)


def _suits_a_program(first: Network, second: Network) -> bool:
    return (
        first.head == second.head
        and not (first.cast or second.cast)
        and is_piecewise_linear(first)
        and is_piecewise_linear(second)
        and sum(first.widths + second.widths) + 2 * first.n_outputs <= _MAX_PROGRAM_NEURONS
    )


def side_by_side(first: Network, second: Network) -> Network:
    """The network that computes `second - first`, before their heads."""
    start, eye = len(first.layers), np.eye(first.n_outputs)
    moved = [
        Layer(
            layer.name,
            {s if s == INPUT else start + s: block for s, block in layer.weights.items()},
            layer.bias,
            layer.activation,
        )
        for layer in second.layers
    ]
    gap = Layer("gap", {start - 1: -eye, start + len(moved) - 1: eye}, np.zeros(len(eye)))
    return Network(first.n_inputs, (*first.layers, *moved, gap))


def solve_programs(
    first: Network, second: Network, box: Box, atol: float, bound: float, deadline: float
) -> Iterator[Round]:
    from netident.network.integer_program import IntegerProgram

    program = IntegerProgram(side_by_side(first, second), box)
    if not all(np.isfinite(interval).all() for interval in program.bounds):
        return
    objectives = np.eye(first.n_outputs)
    if first.head:
        objectives = objectives[1:] - objectives[0]
    level, proved = atol / head_lipschitz(first), 0.0
    for objective in (*objectives, *-objectives):
        if (seconds := deadline - time.monotonic()) <= 0:
            return
        found = program.maximise(-1, objective, seconds=seconds, level=level)
        proved = max(proved, found.bound)
        if found.point is not None:
            yield Round(bound, found.point[None])
    yield Round(
        min(bound, proved * head_lipschitz(first)), np.empty((0, first.n_inputs)), by_solver=True
    )
