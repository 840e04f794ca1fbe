"""One layer of tanh, sigmoid or clipped ReLU. From far away these are steps, found by bisection."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.network import FLOAT32, INPUT, Network
from netident.recovery.candidate import Candidate
from netident.recovery.circles import bisect_steps, crossing_angles, on_circle
from netident.recovery.search import Search, radii
from netident.recovery.shallow.edges import Ridge, StepCrossings, read_steps
from netident.recovery.shallow.isolation import isolate
from netident.recovery.shallow.layer import one_layer
from netident.recovery.shallow.neurons import worth_measuring_again
from netident.recovery.shallow.settling import settle

_MAX_ROUNDS = 12
"""Each round leaves a small share of the steps that the one before left."""
_MAX_IDLE_ROUNDS = 4
"""Circles without a new step. Two steps can coincide on a few."""
_PILOTS = 3
"""If none of this many steps has the activation's shape, the others are not read."""
_MAX_STEPS = 20_000
"""The widest layer that is tried."""
_EXACT_SIGMAS, _NOISY_SIGMAS = 50.0, 10.0
"""The least height of a step. Exact answers can afford a wider margin on their noise."""
_QUERIES_PER_EDGE = 30
"""For a step's plateaus and shape, besides one for each input."""
_SHARED_GAP = 2.0**-11
"""Over the square of their number: two steps then share a gap on one circle in thousands."""
_MISPLACED_SIGMAS, _MISPLACED_ANGLE = 100, 1e-3
"""How far from its reading a known step may lie: in its errors, and in any case."""


def step_candidates(search: Search, g: Activation) -> Iterator[Candidate]:
    ridges: list[Ridge] = []
    idle, yielded = 0, False
    for attempt in range(_MAX_ROUNDS):
        crossings = _find_steps(search, ridges, grid=65 if attempt else 17)
        if crossings is None:
            search.reason = f"It has more than {_MAX_STEPS:,} steps."
            return
        search.progress(f"Reading {len(crossings.bases)} steps")
        found = _read_if_promising(search, crossings, g)
        if not found and not ridges and len(crossings.bases):
            search.reason = f"Its steps are not those of one layer of {g}."
            return
        idle = 0 if found else idle + 1
        ridges += found
        search.best = _assemble(search, ridges, g)
        # Near the origin, a step that is still unread would spoil every measurement.
        if len(found) == len(crossings.bases) and (search.exact or not found):
            ridges = _sharpen(search, ridges, g, strict=yielded)
            search.best = settle(search, _assemble(search, ridges, g))
            yielded = True
            yield Candidate(search.best, search.best.widths == (len(ridges),))
        if idle >= _MAX_IDLE_ROUNDS:
            break
    search.reason = "Its steps do not add up to one hidden layer: is it a deeper network?"


def residual_step_candidates(search: Search, g: Activation) -> Iterator[Candidate]:
    """The input plus a layer of steps."""
    if (skip := search.identity) is None or not search.adds_input():
        return
    # Far out the input drowns the steps. At the horizon of float32 it leaves them float32's digits.
    rounding = FLOAT32.relative
    inner = replace(
        search,
        minus=Network.from_layers([skip], None, []),
        noise=8 * rounding * float(skip.max()),
        noise_growth=0.0,
        rounding=rounding,
    )
    for found in step_candidates(inner, g):
        exact = replace(inner, noise=search.noise, rounding=search.rounding)
        hidden, output = settle(exact, found.network).layers
        blocks = hidden.weights[INPUT], hidden.bias, g, output.weights[0], output.bias
        search.best = one_layer(*blocks, skip)
        yield found._replace(network=search.best)
    search.reason = inner.reason


def _read_if_promising(search: Search, crossings: StepCrossings, g: Activation) -> list[Ridge]:
    """Try the tallest few steps first, so that a function of another kind costs little."""
    order = np.argsort(-radii(crossings.heights))
    found: list[Ridge] = []
    for part in np.split(order, [_PILOTS]):
        # On a tight budget, some of the steps are worth more than none.
        part = part[: max(1, search.affordable(search.n_inputs + _QUERIES_PER_EDGE))]
        if len(part):
            ridges = read_steps(search, StepCrossings(*(field[part] for field in crossings)), g)
            found += [ridge for ridge in ridges if ridge is not None]
        if not found:
            break
    return found


def _clearance(search: Search) -> float:
    """A distance at which a neuron of ordinary scale is saturated."""
    return -3 * float(np.log(search.noise))


def _find_steps(search: Search, known: list[Ridge], grid: int) -> StepCrossings | None:
    """A line across each step that the known ridges leave; None if there are too many."""
    plane = search.sample(2)
    normals = np.reshape([ridge.normal for ridge in known], (-1, search.n_inputs))
    heights = np.reshape([ridge.height for ridge in known], (-1, search.n_outputs))
    tolerance = (
        (_EXACT_SIGMAS if search.exact else _NOISY_SIGMAS) * search.noise * np.sqrt(1 + len(known))
    )

    def unexplained(angles: Floats) -> Floats:
        points = on_circle(plane, angles)
        return search(search.horizon * points) - (points @ normals.T > 0) @ heights

    def fine_enough(count: int) -> float:
        """So that no two steps are likely to share a gap."""
        return max(_SHARED_GAP / (4 + count + len(known)) ** 2, 30 * search.noise)

    start = np.linspace(0, np.pi, grid)
    steps = bisect_steps(
        unexplained, start, tolerance=tolerance, resolution=fine_enough, most=_MAX_STEPS
    )
    if steps is None:
        return None
    found, rises, resolution = steps
    everything = np.sort(np.append(found, crossing_angles(plane, normals)))
    gaps = np.diff(np.concatenate([everything[-1:] - np.pi, everything, everything[:1] + np.pi]))
    room = np.minimum(gaps[:-1], gaps[1:])[np.searchsorted(everything, found)].clip(max=1.0)
    clear = room > 2 * resolution
    # A known step that is slightly misplaced shows as two steps of its height, close by it.
    for ridge in known:
        near = np.abs(on_circle(plane, found) @ ridge.normal) / np.linalg.norm(ridge.normal)
        unlike = np.minimum(radii(rises - ridge.height), radii(rises + ridge.height))
        clear &= (unlike > 3 * tolerance) | (
            near > _MISPLACED_SIGMAS * ridge.error / radii(ridge.height) + _MISPLACED_ANGLE
        )
    found, length = found[clear], _clearance(search)
    bases = on_circle(plane, found) * (2 * length / room[clear])[:, None]
    return StepCrossings(
        bases, on_circle(plane, found + np.pi / 2), np.full(len(found), length), rises[clear]
    )


def _sharpen(search: Search, ridges: list[Ridge], g: Activation, *, strict: bool) -> list[Ridge]:
    """Read the worst ridges again, as near the origin as the others allow."""
    errors = np.array([ridge.error for ridge in ridges])
    if strict and ridges:
        errors[errors < np.median(errors)] = 0
    cost = search.n_inputs + _QUERIES_PER_EDGE
    chosen = np.flatnonzero(worth_measuring_again(search, errors, cost, strict=strict))
    if not len(chosen):
        return ridges
    search.progress(f"Measuring {len(chosen)} of {len(ridges)} steps again")
    normals = np.array([ridge.normal for ridge in ridges])
    lengths = np.linalg.norm(normals, axis=1)
    normals /= lengths[:, None]
    points, margins = isolate(search, normals, np.zeros(len(ridges)), chosen)
    saturated = (
        _clearance(search) / 4 / g.slopes[1] * (g.tails[1].intercept - g.tails[0].intercept) / 2
    )
    extents = [
        np.max((saturated + np.abs(shape.biases + shape.rates * offset)) / np.abs(shape.rates))
        for shape, _, offset, _ in ridges
    ] / lengths
    half_lengths = np.maximum(extents[chosen], np.quantile(extents, 0.9))
    bases = points * (1.5 * half_lengths / np.maximum(margins, 1e-12))[:, None]
    heights = np.array([ridges[k].height for k in chosen])
    again = read_steps(search, StepCrossings(bases, normals[chosen], half_lengths, heights), g)
    better = {
        int(k): new for k, new in zip(chosen, again, strict=True) if new and new.error < errors[k]
    }
    return [better.get(k, ridge) for k, ridge in enumerate(ridges)]


def _assemble(search: Search, ridges: list[Ridge], g: Activation) -> Network:
    rows = [np.outer(ridge.profile.rates, ridge.normal) for ridge in ridges]
    biases = [ridge.profile.biases + ridge.profile.rates * ridge.offset for ridge in ridges]
    outgoing = [ridge.profile.outgoing for ridge in ridges]
    return one_layer(
        np.vstack([np.zeros((0, search.n_inputs)), *rows]),
        np.concatenate([np.zeros(0), *biases]),
        g,
        np.vstack([np.zeros((0, search.n_outputs)), *outgoing]).T,
        np.zeros(search.n_outputs),
    )
