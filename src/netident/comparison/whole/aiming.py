"""Inputs that are likely to show a difference: aimed at a token, a position, or a quiet unit."""

from collections.abc import Iterator, Sequence
from itertools import count, cycle, islice

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.whole.domain import PATTERNS, Sizes
from netident.comparison.whole.judging import OUTPUT, Failure
from netident.comparison.whole.passes import Site
from netident.comparison.whole.trials import CHEAP, Outcome, Pair, seconds
from netident.model import Interpreter, Op, Program, Tensors
from netident.model.gradients import gradient
from netident.model.interpreter import one_draw

_SCALES = (1.0, 4.0, 1.0, 0.1, 30.0, 1.0, 0.003, 1000.0)
_STEPS = 24
_TARGETS = 24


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
    pair: Pair, outcome: Outcome, failure: Failure, rng: np.random.Generator
) -> Iterator[Tensors]:
    """Real inputs that switch on the units that failed, or quiet ones that those read."""
    if not pair.domain.has("real"):
        return
    side, run = failure.side, outcome.run
    own = run.passes[side]
    if failure.site.kind != OUTPUT:
        worst = np.argsort(-failure.site.mismatch[failure.rows], kind="stable")
        for row in failure.rows[worst][:2]:
            for sign in (1, -1):
                yield from _climb(pair, outcome, side, failure.site, np.array([row]), sign, rng)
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
        yield from _climb(pair, outcome, side, site, rows, 1, rng)


def _arguments(
    outcome: Outcome, side: int, site: Site, feed: Tensors
) -> tuple[Interpreter, dict[int, Floats], int]:
    program = outcome.run.passes[side].program
    end, interpreter = program.nodes[site.node].operands[0], Interpreter(program)
    return interpreter, interpreter.run(feed, program.ancestors([end])), end


def _quiet_units(
    pair: Pair, outcome: Outcome, side: int, site: Site, rng: np.random.Generator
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


def _climb(
    pair: Pair,
    outcome: Outcome,
    side: int,
    site: Site,
    rows: Ints,
    sign: int,
    rng: np.random.Generator,
) -> Iterator[Tensors]:
    """Push each unit's largest argument well past zero, with ever longer steps."""
    program, domain = outcome.run.passes[side].program, pair.domain
    if program.nodes[site.node].op is not Op.UNIT:
        return
    is_singular = program.nodes[site.node].detail.is_singular or site.kind == "zero"
    point = domain.draw(outcome.trial.sizes, rng)
    steps = _STEPS if seconds(program) < CHEAP else _STEPS // 3
    fired = 0
    for step in range(steps):
        interpreter, values, end = _arguments(
            outcome, side, site, one_draw(domain.feed(side, point))
        )
        arguments = sign * site.layout.rows(values[end])
        at = (-np.abs(arguments) if is_singular else arguments)[rows].argmax(axis=1)
        heights, seed = arguments[rows, at], np.zeros(arguments.shape)
        if step and (is_singular or (heights > 0).any()):
            yield point
            if (fired := fired + (not is_singular and (heights > 0).all())) == 3:
                return
        seed[rows, at] = sign * ((heights <= 0) | (heights > 0).all() | is_singular)
        slopes = gradient(
            interpreter, values, end, site.layout.tensor(seed, program.nodes[end].shape)
        )
        norm = np.sqrt(sum(np.square(g).sum() for g in slopes.values()))
        if not 0 < norm < np.inf:
            return
        point = dict(point)
        for x in domain.variables:
            port = x.ports[side]
            if x.values.role == "real" and port is not None and port.name in slopes:
                slope = slopes[port.name][0]
                slope = slope.transpose(np.argsort(x.order)) if side and x.order else slope
                length = x.values.second * 2 * 1.5 ** (step * _STEPS / steps / 2)
                if is_singular:  # Newton's step to a double root.
                    length = -(1 if site.kind == "zero" else 2) * heights[0] / norm
                point[x.name] = x.representable(point[x.name] + length * slope / norm)
