"""Inputs that are likely to show a difference: aimed at a token, a position, or a quiet unit."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.whole.domain import PATTERNS, Sizes, stacked
from netident.comparison.whole.judging import OUTPUT, Failure
from netident.comparison.whole.passes import Site
from netident.comparison.whole.sites import SKETCH
from netident.comparison.whole.trials import CHEAP, Pair, TrialResult, seconds
from netident.model import Interpreter, Op, Program, Tensors
from netident.model.gradients import gradient
from netident.model.interpreter import one_draw

_SCALES = (1.0, 4.0, 1.0, 0.1, 30.0, 1.0, 0.003, 1000.0)
_STEPS = 24
_TARGETS = 24
_BROOD = 32
_HEIGHTS = (0.0, 1e-3, 0.05, 1.0)
"""Aimed at in turn, as shares of a unit's usual size. A bump lies just past its first kink."""
_FURTHEST = 1e12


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
    pair: Pair, sizes: Sizes, tokens: Sequence[int], rng: np.random.Generator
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


def at_random(pair: Pair, sizes: Sequence[Sizes], rng: np.random.Generator) -> Iterator[Tensors]:
    for turn, scale, own in zip(count(), cycle(_SCALES), cycle(sizes)):
        yield pair.domain.draw(own, rng, PATTERNS[turn // 2 % 3], scale)


def towards_units(
    pair: Pair, outcome: TrialResult, failure: Failure, rng: np.random.Generator
) -> Iterator[Tensors]:
    """Inputs that switch on the units that failed, or quiet ones that those read."""
    approach = _climb if pair.domain.has("real") else _breed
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


class _Slope(NamedTuple):
    """Of the sum of some units' arguments, each at its highest place."""

    heights: Floats
    norm: float
    direction: dict[str, Floats]


def _slope(
    pair: Pair,
    outcome: TrialResult,
    side: int,
    site: Site,
    point: Tensors,
    rows: Ints,
    sign: int,
    target: float | None,
) -> _Slope:
    """With a target, each unit is taken at the place where it is nearest to that."""
    feed = one_draw(pair.domain.feed(side, point))
    interpreter, values, end = _arguments(outcome, side, site, feed)
    arguments = sign * site.layout.rows(values[end])
    at = (arguments if target is None else -np.abs(arguments - target))[rows].argmax(axis=1)
    heights, seed = arguments[rows, at], np.zeros(arguments.shape)
    seed[rows, at] = sign * ((heights <= 0) | (heights > 0).all())
    shape = interpreter.program.nodes[end].shape
    slopes, direction = gradient(interpreter, values, end, site.layout.tensor(seed, shape)), {}
    for x in pair.domain.variables:
        if x.values.role == "real" and (port := x.ports[side]) is not None and port.name in slopes:
            own = slopes[port.name][0]
            direction[x.name] = own.transpose(np.argsort(x.order)) if side and x.order else own
    norm = float(np.sqrt(sum(np.square(g).sum() for g in direction.values())))
    return _Slope(heights, norm if np.isfinite(norm) else 0.0, direction)


def _moved(pair: Pair, point: Tensors, slope: _Slope, length: float) -> Tensors:
    ahead = {name: point[name] + length * g / slope.norm for name, g in slope.direction.items()}
    return {
        x.name: x.representable(ahead.get(x.name, point[x.name])) for x in pair.domain.variables
    }


def _climb(
    pair: Pair,
    outcome: TrialResult,
    side: int,
    site: Site,
    rows: Ints,
    sign: int,
    rng: np.random.Generator,
) -> Iterator[Tensors]:
    """Take the units' arguments to zero and past it: by Newton's method, then by longer steps."""
    program = outcome.run.passes[side].program
    if program.nodes[site.node].op is not Op.UNIT:
        return
    start, is_cheap = pair.domain.draw(outcome.trial.sizes, rng), seconds(program) < CHEAP
    # A sum of squares has a double root at a pole.
    order = 2 if program.nodes[site.node].detail.is_singular else 1
    point: Tensors = start
    for share in _HEIGHTS if len(rows) == 1 and is_cheap else ():
        target = share * float(site.size[rows[0]]) / max(1, site.length / SKETCH) ** 0.5
        for _ in range(3):
            slope = _slope(pair, outcome, side, site, point, rows, sign, target)
            if slope.norm and abs(length := (target - slope.heights[0]) / slope.norm) < _FURTHEST:
                point = _moved(pair, point, slope, length * (1 if share else order))
        yield point
    point, fired, steps = start, 0, _STEPS if is_cheap else _STEPS // 3
    spread = max(x.values.second for x in pair.domain.variables if x.values.role == "real")
    for step in range(steps):
        slope = _slope(pair, outcome, side, site, point, rows, sign, None)
        if step and (slope.heights > 0).any():
            yield point
        fired += bool((slope.heights > 0).all())
        if fired == 3 or not slope.norm:
            return
        point = _moved(pair, point, slope, 2 * spread * 1.5 ** (step * _STEPS / steps / 2))


def _breed(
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
    if node.op is not Op.UNIT or len(rows) > 1 or seconds(program) * _BROOD > 10 * CHEAP:
        return
    best, highest = domain.draw(sizes, rng), -np.inf
    for _ in range(_STEPS):
        brood = [
            {
                name: np.where(rng.random(x.shape) < 1.5 / max(1, x.size), x, best[name])
                for name, x in domain.draw(sizes, rng).items()
            }
            for _ in range(_BROOD)
        ]
        values = Interpreter(program).run(domain.feed(side, stacked(brood)), node.operands)
        heights = (sign * site.layout.rows(values[node.operands[0]])[rows]).reshape(_BROOD, -1)
        if heights.max() > highest:
            best, highest = brood[heights.max(axis=1).argmax()], heights.max()
            if highest > 0:
                yield best
                return
