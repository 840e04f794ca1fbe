"""Proving that neurons stay on one linear piece over a whole box.

Linear bounds come first. The neurons that they leave open, and that no search could move off
their piece, get a split box if it has few dimensions, and then an integer program each.
"""

import heapq
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats, Ints, row_batches
from netident.network import INPUT, Box, Network
from netident.network.ascent import ascend, neuron_heights
from netident.network.integer_program import IntegerProgram
from netident.network.intervals import Interval
from netident.network.relaxation.tightening import linear_bounds
from netident.parallel import Progress, spread

GRAZE = 2.0**-40
"""Bounds carry a margin for rounding, so one may cross a breakpoint by this share of its size."""

_SAMPLES = 512
"""Inputs, and as many corners. A neuron seen to switch at one needs no attempt at a proof."""
_ASCENT_STEPS = 24
"""With strides that shrink by 0.85, the last is a fortieth of the box's radius."""
_MAX_SPLIT_INPUTS = 12
"""Halving a box in every input takes 2**n parts, so with more it hardly tightens a bound."""
_MAX_SPLITS = 2048
"""That halves each of 11 inputs once, so in more dimensions splitting gains nothing."""


class ActivationPieces(NamedTuple):
    """For each neuron, a piece of its activation: its ends, and the line on it."""

    low: Floats
    high: Floats
    slope: Floats
    intercept: Floats

    @staticmethod
    def around(activation: Activation, points: Floats) -> "ActivationPieces":
        ends = np.array([-np.inf, *activation.breakpoints, np.inf])
        inner = ends[1:-2] / 2 + ends[2:-1] / 2
        slopes = activation.derivative(inner)
        lines = [activation.tails[0], *zip(slopes, activation(inner) - slopes * inner, strict=True)]
        piece = np.searchsorted(ends[1:-1], points)
        return ActivationPieces(
            ends[piece], ends[piece + 1], *np.array([*lines, activation.tails[1]])[piece].T
        )


class _BoundQuery(NamedTuple):
    """Does `sign` times this neuron's preactivation stay at or below `level`?"""

    layer: int
    position: int
    sign: float
    level: float

    def excess(self, bounds: Sequence[Interval]) -> float:
        low, high = (float(side[self.position]) for side in bounds[self.layer])
        return (high if self.sign > 0 else -low) - self.level - GRAZE * max(abs(low), abs(high))

    def is_open(self, bounds: Sequence[Interval]) -> bool:
        return not self.excess(bounds) <= 0


def prove_bounds(
    network: Network,
    box: Box,
    deadline: float,
    rng: np.random.Generator,
    executor: Executor | None,
    progress: Progress,
) -> tuple[list[Interval], int]:
    """Bounds on all preactivations, and how many neurons may be stable but were not shown to be."""
    bounds = linear_bounds(network, box)
    points = box.sample(_SAMPLES, rng)
    points = np.vstack([points, np.where(points > box.centre, box.high, box.low)])
    halfway = (time.monotonic() + deadline) / 2
    questions = [
        question
        for index, layer in enumerate(network.hidden)
        if layer.activation.piecewise_linear
        for question in _questions(network, box, index, bounds, points, halfway)
    ]
    if questions and np.count_nonzero(box.radius) <= _MAX_SPLIT_INPUTS:
        progress(f"Splitting the box for {len(questions)} neurons")
        bounds, questions = _split(
            network, box, bounds, questions, (time.monotonic() + deadline) / 2
        )
    switched = set()
    for index, layer in enumerate(network.hidden):
        questions = [question for question in questions if question.is_open(bounds)]
        asked = [question for question in questions if question.layer == index]
        if (
            asked
            and time.monotonic() < deadline
            and np.isfinite(np.hstack(bounds[: index + 1])).all()
        ):
            progress(f"{layer.name}: {len(asked)} integer programs")
            # Earlier layers are easier, and what they prove helps the later ones.
            later = sum(question.layer > index for question in questions) / 4
            jobs = (
                (question, (deadline - time.monotonic()) / (len(asked) - done + later))
                for done, question in enumerate(asked)
            )
            answers = spread(partial(_answer, IntegerProgram(network, box, bounds)), jobs, executor)
            tops = {1.0: bounds[index].high.copy(), -1.0: -bounds[index].low}
            for (_, position, sign, level), (value, top) in zip(asked, answers, strict=True):
                tops[sign][position] = min(top, tops[sign][position])
                if value > level:
                    switched.add((index, position))
            known = [*bounds[:index], Interval(-tops[-1.0], tops[1.0])]
            bounds = list(map(Interval.meet, linear_bounds(network, box, known), bounds))
        if not layer.activation.piecewise_linear:
            break
    return bounds, len(
        {question[:2] for question in questions if question.is_open(bounds)} - switched
    )


def _answer(program: IntegerProgram, job: tuple[_BoundQuery, float]) -> tuple[float, float]:
    """The largest value found, and an upper bound."""
    (layer, position, sign, level), seconds = job
    if seconds <= 0:
        return -np.inf, np.inf
    coefficients = sign * (np.arange(program.network.layers[layer].width) == position)
    extremum = program.maximise(layer, coefficients, seconds=seconds, level=level)
    return extremum.value, extremum.bound


def _questions(
    network: Network,
    box: Box,
    index: int,
    bounds: Sequence[Interval],
    points: Floats,
    deadline: float,
) -> Iterator[_BoundQuery]:
    """What the bounds leave open about the neurons that were never seen to change piece."""
    front = Network(network.n_inputs, network.layers[: index + 1])
    seen = front.trace(points)[0][index]
    pieces = ActivationPieces.around(front.output.activation, seen.mean(axis=0))
    quiet = (seen.min(axis=0) >= pieces.low) & (seen.max(axis=0) <= pieces.high)
    asked = []
    for sign, levels in ((1.0, pieces.high), (-1.0, -pieces.low)):
        candidates = (
            _BoundQuery(index, k, sign, levels[k]) for k in np.flatnonzero(quiet).tolist()
        )
        fresh = [question for question in candidates if question.is_open(bounds)]
        positions = np.array([question.position for question in fresh], dtype=np.intp)
        starts = points[(sign * seen[:, positions]).argmax(axis=0)]
        quiet[positions] = ~_cross(front, box, positions, sign, levels, starts, deadline)
        asked += fresh
    return (question for question in asked if quiet[question.position])


def _cross(
    network: Network,
    box: Box,
    positions: Ints,
    sign: float,
    levels: Floats,
    starts: Floats,
    deadline: float,
) -> Bools:
    """Which output neurons take `sign * preactivation` past its level, climbing from `starts`."""
    crossed, strides = np.zeros(len(positions), dtype=bool), 0.85 ** np.arange(_ASCENT_STEPS)
    for batch in row_batches(len(positions), network.n_outputs + network.n_inputs):
        if time.monotonic() > deadline:
            break
        neurons = positions[batch]
        heights, goals = (
            neuron_heights(network, neurons, np.full(len(neurons), sign)),
            levels[neurons],
        )
        _, found = ascend(heights, starts[batch], box, strides, enough=goals, deadline=deadline)
        crossed[batch] = found > goals
    return crossed


def _split(
    network: Network,
    box: Box,
    bounds: list[Interval],
    questions: list[_BoundQuery],
    deadline: float,
) -> tuple[list[Interval], list[_BoundQuery]]:
    """The hull of the bounds on parts of the box, halving the part with most open questions.

    Also returns the questions that the centre of no part has answered with a no.
    """
    reads = (x.weights[INPUT] for x in network.layers if INPUT in x.weights)
    pull = sum(np.abs(block).sum(axis=0) for block in reads)
    parts = [(-len(questions), 0, box, bounds)]
    for serial in range(1, _MAX_SPLITS):
        if not parts[0][0] or time.monotonic() > deadline:
            break
        _, _, whole, outer = heapq.heappop(parts)
        centre = whole.clip(whole.centre)
        seen = network.trace(centre[None])[0]
        switched = {q[:2] for q in questions if q.sign * seen[q.layer][0, q.position] > q.level}
        questions = [question for question in questions if question[:2] not in switched]
        if not any(question.is_open(outer) for question in questions):
            heapq.heappush(parts, (0, 2 * serial, whole, outer))
            continue
        cut = np.arange(network.n_inputs) == np.argmax(pull * whole.radius)
        halves = (
            Box(whole.low, np.where(cut, centre, whole.high)),
            Box(np.where(cut, centre, whole.low), whole.high),
        )
        for side, half in enumerate(halves):
            inner = list(map(Interval.meet, linear_bounds(network, half), outer))
            left = sum(question.is_open(inner) for question in questions)
            heapq.heappush(parts, (-left, 2 * serial + side, half, inner))
    hull = [
        Interval(np.min([x.low for x in layer], axis=0), np.max([x.high for x in layer], axis=0))
        for layer in zip(*(part[3] for part in parts), strict=True)
    ]
    return hull, questions
