"""Inputs that are likely to show a difference: aimed at a token, a position, or a quiet unit."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.whole.domain import PATTERNS, AxisSizes, stacked
from netident.comparison.whole.judging import OUTPUT, UnmatchedUnits
from netident.comparison.whole.passes import Site
from netident.comparison.whole.sites import SKETCH
from netident.comparison.whole.trials import CHEAP, Pair, TrialResult, seconds
from netident.model import Interpreter, Op, Program, Tensors
from netident.model.gradients import gradient
from netident.model.interpreter import one_draw
from netident.network import Box
from netident.network.ascent import ascend

_SCALES = (1.0, 4.0, 1.0, 0.1, 30.0, 1.0, 0.003, 1000.0)
"""Of random inputs, in turn: often the usual one, and then further from it on either side."""
_RADII = (0.5, 2.0, 8.0, 32.0, 128.0, 1024.0)
"""Of the boxes that the ascent tries, in deviations of an input. Large inputs round worse."""
_STRIDES = (1.0, 0.5, 0.25)
"""In radii. The first goes to a corner, and the others follow the kinks that it crossed."""
_GENERATIONS, _OFFSPRING = 24, 32
"""Enough to try each place of a short sequence with dozens of tokens."""
_TARGETS = 24
"""Sets of quiet units to aim at: all that the three or four nearest layers give."""
_HEIGHTS = (0.0, 1e-3, 0.05, 1.0)
"""Aimed at in turn, as shares of a unit's usual size. A bump lies just past its first kink."""
_FURTHEST = 1e12
"""A longer Newton step comes from a slope that is only rounding."""


def special_tokens(*programs: Program) -> list[int]:
    """Whole numbers that the programs compare a computed value with, and their neighbours."""
    found: dict[int, None] = {}
    for program in programs:
        tests = (k for k, x in enumerate(program.nodes) if x.op is Op.UNIT and x.varies)
        stack = [program.nodes[k].operands[0] for k in tests if program.nodes[k].detail.is_test]
        while stack:
            node = program.nodes[stack.pop()]
            for index in node.operands if node.op is Op.ADD else ():
                if program.nodes[index].varies:
                    stack.append(index)
                elif np.prod(program.nodes[index].shape) <= 16:
                    numbers = np.abs(Interpreter(program).run({}, [index])[index]).ravel()
                    found |= dict.fromkeys(int(x) for x in numbers if x < 2**31 and x == int(x))
    return list(dict.fromkeys([*found, *(x + step for x in found for step in (1, -1))]))


def holding(
    pair: Pair, sizes: AxisSizes, tokens: Sequence[int], rng: np.random.Generator
) -> Iterator[Tensors]:
    """Inputs with each token once, then with runs of them."""
    for length in (1, 1, 2, 3, 4):
        for turn in range(len(tokens)):
            point = pair.domain.draw(sizes, rng)
            for x in pair.domain.variables:
                run = np.roll(tokens, -turn)[:length][:: rng.choice([1, -1])]
                fits = x.values.first <= min(run) and max(run) <= x.values.second
                if (
                    x.values.role == "whole"
                    and fits
                    and x.shape
                    and point[x.name].shape[-1] >= len(run)
                ):
                    at = rng.integers(point[x.name].shape[-1] - len(run) + 1)
                    point[x.name][..., at : at + len(run)] = run
            yield point


def at_random(
    pair: Pair, sizes: Sequence[AxisSizes], rng: np.random.Generator
) -> Iterator[Tensors]:
    for turn, scale, own in zip(count(), cycle(_SCALES), cycle(sizes)):
        yield pair.domain.draw(own, rng, PATTERNS[turn // 2 % 3], scale)


def towards_units(
    pair: Pair, outcome: TrialResult, failure: UnmatchedUnits, rng: np.random.Generator
) -> Iterator[Tensors]:
    """Inputs that switch on the units that failed, or quiet ones that those read."""
    approach = _climb if pair.domain.has("real") else _evolve
    side, run = failure.side, outcome.run
    own = run.passes[side]
    if failure.site.kind != OUTPUT:
        worst = np.argsort(-failure.site.mismatch[failure.rows], kind="stable")
        for row in failure.rows[worst][:2]:
            for sign in (1, -1):
                yield from approach(pair, outcome, side, failure.site, np.array([row]), sign, rng)
    upstream = own.program.ancestors([failure.site.node])
    earlier = [
        own.sites[k] for k in reversed(upstream) if k in own.sites and k != failure.site.node
    ]
    quiet = (
        (site, rows)
        for site in earlier
        if own.program.nodes[site.node].op is Op.UNIT
        for rows in _quiet_units(pair, outcome, side, site, rng)
    )
    for site, rows in islice(quiet, _TARGETS):
        yield from approach(pair, outcome, side, site, rows, 1, rng)


def _arguments(
    outcome: TrialResult, side: int, site: Site, feed: Tensors
) -> tuple[Interpreter, dict[int, Floats], int]:
    program = outcome.run.passes[side].program
    end, interpreter = program.nodes[site.node].operands[0], Interpreter(program)
    return interpreter, interpreter.run(feed, program.ancestors([end])), end


def _quiet_units(
    pair: Pair, outcome: TrialResult, side: int, site: Site, rng: np.random.Generator
) -> Iterator[Ints]:
    """Those whose arguments stay negative on an ordinary input: the furthest alone, then groups."""
    feed = one_draw(pair.domain.feed(side, pair.domain.draw(outcome.trial.sizes, rng)))
    _, values, end = _arguments(outcome, side, site, feed)
    rows = site.layout.rows(values[end])
    reach = rows.max(axis=1) / np.maximum(np.ptp(site.sketch, axis=1), np.finfo(float).tiny)
    quiet = np.flatnonzero((reach < 0) & ~site.constant)
    quiet = quiet[np.argsort(reach[quiet])]
    yield from (quiet[k : k + 1] for k in range(min(3, len(quiet))))
    if len(quiet) > 3:
        yield from np.array_split(quiet[3:], min(4, len(quiet) - 3))


class _Target:
    """Some units' arguments, as a function of a model's real inputs laid end to end."""

    def __init__(
        self,
        pair: Pair,
        outcome: TrialResult,
        side: int,
        site: Site,
        rows: Ints,
        sign: int,
        rng: np.random.Generator,
    ) -> None:
        self._domain, self._outcome, self._side = pair.domain, outcome, side
        self._site, self._rows, self._sign = site, rows, sign
        self._first = pair.domain.draw(outcome.trial.sizes, rng)
        self._reals = [x for x in pair.domain.variables if x.values.role == "real"]
        sizes = [self._first[x.name].size for x in self._reals]
        self._ends = np.cumsum(sizes)[:-1]
        self.start = np.concatenate([self._first[x.name].ravel() for x in self._reals])
        self.deviations = np.repeat([x.values.second for x in self._reals], sizes)

    def point(self, flat: Floats) -> Tensors:
        return self._first | {
            x.name: x.representable(part.reshape(self._first[x.name].shape))
            for x, part in zip(self._reals, np.split(flat, self._ends), strict=True)
        }

    def measure(self, flat: Floats, level: float | None = None) -> tuple[Floats, Floats]:
        """Each argument where it is highest, or nearest to `level`, and a gradient of their sum.

        While some are below zero, the gradient is of those alone.
        """
        side, site, rows, sign = self._side, self._site, self._rows, self._sign
        feed = one_draw(self._domain.feed(side, self.point(flat)))
        interpreter, values, end = _arguments(self._outcome, side, site, feed)
        arguments = sign * site.layout.rows(values[end])
        at = (arguments if level is None else -np.abs(arguments - level))[rows].argmax(axis=1)
        heights, seed = arguments[rows, at], np.zeros(arguments.shape)
        seed[rows, at] = sign * ((heights <= 0) | (heights > 0).all())
        shape = interpreter.program.nodes[end].shape
        slopes, parts = gradient(interpreter, values, end, site.layout.tensor(seed, shape)), []
        for x in self._reals:
            own = np.zeros(self._first[x.name].shape)
            if (port := x.ports[side]) is not None and port.name in slopes:
                own = slopes[port.name][0]
                own = own.transpose(np.argsort(x.order)) if side and x.order else own
            parts.append(own.ravel())
        return heights, np.concatenate(parts)

    def heights(self, points: Floats, _: Ints) -> tuple[Floats, Floats]:
        """For `ascend`, at one point. It is above zero once all the arguments are."""
        heights, slope = self.measure(points[0])
        height = heights.min() if (heights > 0).all() else np.minimum(heights, 0).sum()
        return np.array([height]), slope[None]


def _climb(
    pair: Pair,
    outcome: TrialResult,
    side: int,
    site: Site,
    rows: Ints,
    sign: int,
    rng: np.random.Generator,
) -> Iterator[Tensors]:
    """Take the units' arguments to zero by Newton's method, and past it by gradient ascent."""
    program = outcome.run.passes[side].program
    if (node := program.nodes[site.node]).op is not Op.UNIT:
        return
    target, is_cheap = _Target(pair, outcome, side, site, rows, sign, rng), seconds(program) < CHEAP
    flat = target.start
    for share in _HEIGHTS if len(rows) == 1 and is_cheap else ():
        level = share * float(site.size[rows[0]]) / max(1, site.length / SKETCH) ** 0.5
        # A sum of squares has a double root at a pole.
        order = 2 if node.detail.is_singular and not share else 1
        for _ in range(3):
            (height,), slope = target.measure(flat, level)
            norm = np.linalg.norm(slope)
            if abs(level - height) < _FURTHEST * norm < np.inf:
                flat = flat + order * (level - height) * slope / norm**2
        yield target.point(flat)
    fired = 0
    for radius in _RADII:
        reach = radius * target.deviations
        box = Box(target.start - reach, target.start + reach)
        strides = _STRIDES if is_cheap else _STRIDES[:1]
        (flat,), (height,) = ascend(target.heights, target.start[None], box, strides)
        yield target.point(flat)
        # A unit that is barely on may not show yet, so the ascent goes on a little.
        if (fired := fired + (height > 0)) == 2:
            return


def _evolve(
    pair: Pair,
    outcome: TrialResult,
    side: int,
    site: Site,
    rows: Ints,
    sign: int,
    rng: np.random.Generator,
) -> Iterator[Tensors]:
    """Tokens have no gradient: change a few at a time, and keep what raises the units most."""
    program, domain, sizes = outcome.run.passes[side].program, pair.domain, outcome.trial.sizes
    node = program.nodes[site.node]
    if node.op is not Op.UNIT or len(rows) > 1 or seconds(program) * _OFFSPRING > 10 * CHEAP:
        return
    best, highest = domain.draw(sizes, rng), -np.inf
    for _ in range(_GENERATIONS):
        offspring = [
            {
                name: np.where(rng.random(x.shape) < 1.5 / max(1, x.size), x, best[name])
                for name, x in domain.draw(sizes, rng).items()
            }
            for _ in range(_OFFSPRING)
        ]
        values = Interpreter(program).run(domain.feed(side, stacked(offspring)), node.operands)
        heights = (sign * site.layout.rows(values[node.operands[0]])[rows]).reshape(_OFFSPRING, -1)
        if heights.max() > highest:
            best, highest = offspring[heights.max(axis=1).argmax()], heights.max()
            if highest > 0:
                yield best
                return
