"""Asking the function on a candidate's own hyperplanes.

Two nearly parallel neurons that were read as one differ from it in a thin wedge only, which
random points miss. The hyperplane runs down the middle of that wedge, or along its side if the two
have opposite signs. Two that were read too far apart are wrong halfway between their hyperplanes.

A wedge widens in one direction, so its depth at a random site is the size of a normal variable.
A few sites clear a hyperplane only if the depth is tiny at all of them. Otherwise more are asked.
"""

from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.network import INPUT, Network
from netident.recovery.heads import PLAIN
from netident.recovery.search import Search
from netident.recovery.shallow.neurons import Neurons, onto_planes

SIGMAS = 5.0
"""From a neuron's expected error to the bound that `identified` rests on."""
CLOSE = 0.05
"""Between hyperplanes at a wider angle, random points fall often enough."""

_STAGES = ((4, 0.04), (10, 0.17), (32, 0.35))
"""Sites on a hyperplane, and the share of the tolerance that no wedge may reach at any of them.
A wedge that passes the tolerance at 1 site in 1,000 gets through about 1 time in 100."""
_MARGINAL, _MARGINAL_SITES, _MARGIN = 0.3, 700, 0.9
"""With a gap of about a third of the tolerance among a few points, the worst of thousands could
pass it. So that many are asked, and must leave a margin for the next thousand."""
_PILOT_SITES = 32
"""These turn away a wide layer that is off everywhere, before each hyperplane is paid for."""
_LAST_BEND = 1.4
"""The bend across a wedge is one to two times its gap. A failure must also rest on the gap."""
_BEYOND = 1.2
"""Of that share, at the points either side: room for the noise."""
_NOISE_SIGMAS = 5.0
"""Of an answer's own noise, which no candidate can match."""
_SPREAD_POINTS = 256
"""These give each output's spread to about 5%."""
_WEDGE = 10.0
"""The gap in a wedge is half of the size times the angle to either wall, times a random length."""
_ON_PLANE = 1e-6
"""A point that the box lets reach its hyperplane gets far closer than this."""


class Audit(NamedTuple):
    """What the answers on the hyperplanes show.

    Attributes:
        bounds: On the relative error of each neuron.
        failures: For each hyperplane where the gap is too large, its worst point. Worst first.
        culprits: The neurons on whose hyperplanes they lie; all, if it is off everywhere.
        excess: The largest gap seen, over the tolerance.
    """

    bounds: Floats
    failures: Floats
    culprits: Ints
    excess: float


def audit(search: Search, neurons: Neurons, network: Network) -> Audit:
    if not len(neurons):
        return Audit(np.zeros(0), neurons.normals, np.zeros(0, dtype=np.intp), 0.0)
    planes, owners = _planes_and_bisectors(search, neurons)
    tolerances, view = _tolerances(search, network), search.residual(network, 0.0)
    bounds = SIGMAS * neurons.relative_errors
    # A stage whose level is lost in the noise could not clear any hyperplane.
    stages = [x for x in _STAGES[:-1] if x[1] * search.tolerance > 2 * search.noise]
    pending, largest = np.arange(len(planes)), 0.0

    def straddle(on: Ints, level: float) -> _Straddled:
        batches = (on[x] for x in row_batches(len(on), 3 * max(search.n_inputs, search.n_outputs)))
        seen = [
            _straddle(view, planes[x], neurons.outgoing[owners[x]], tolerances, level)
            for x in batches
        ]
        return _Straddled(*map(np.concatenate, zip(*seen, strict=True)))

    if len(planes) > 4 * _PILOT_SITES:
        on = search.rng.choice(len(planes), _PILOT_SITES, replace=False)
        if np.median((seen := straddle(on, 1.0)).excess) > 1:
            return Audit(bounds, seen.points[np.argsort(-seen.excess)], owners, seen.excess.max())
    for stage, (count, level) in enumerate([*stages, _STAGES[-1]]):
        seen = straddle(on := pending.repeat(count), level)
        if not stage:
            np.maximum.at(bounds, owners[on], _WEDGE * seen.displacements)
        failed, largest = seen.wedged | (seen.excess > 1), max(largest, seen.excess.max())
        pending = np.unique(on[failed])
        if not len(pending) or largest > 1:
            break
    if not len(pending) and largest > _MARGINAL:
        seen = straddle(on := search.rng.integers(len(planes), size=_MARGINAL_SITES), 1.0)
        failed = seen.excess > _MARGIN
    worst = np.flatnonzero(failed)[np.argsort(-seen.excess[failed])]
    worst = worst[np.sort(np.unique(on[worst], return_index=True)[1])]
    return Audit(bounds, seen.points[worst], owners[on[worst]], largest)


class _Straddled(NamedTuple):
    """For each triple of points across a hyperplane.

    Attributes:
        points, excess: The one with the largest gap, and that gap over the tolerance.
        wedged: Whether the gaps show a wedge as deep as the level asked for.
        displacements: How far the hyperplane could be off, given the gap on it.
    """

    points: Floats
    excess: Floats
    wedged: Bools
    displacements: Floats


def _straddle(
    view: Search, planes: Floats, outgoing: Floats, tolerances: Floats, level: float
) -> _Straddled:
    """Ask on each hyperplane, and either side where its neuron gives `level` of the tolerance."""
    feet, weights = points_on(view, planes), np.maximum(np.abs(outgoing), 1e-150)
    spans = np.hypot(1, planes[:, -1:]) if view.box is None else np.ones((len(planes), 1))
    middle = view(feet)
    noise = _NOISE_SIGMAS * view.noise_at(feet, middle)[:, None]
    reach = ((level * spans * tolerances + noise) / weights).min(axis=1)
    moves = np.minimum(_BEYOND * reach, spans[:, 0])[:, None] * planes[:, :-1]
    points = np.array([feet - moves, feet, feet + moves])
    points = points if view.box is None else view.box.clip(points)
    gaps = np.array([view(points[0]), middle, view(points[2])])
    # A wedge's gap is a multiple of the outgoing weights and bends, unlike other neurons' errors.
    along = np.sum(gaps * outgoing, axis=2) / np.sum(weights**2, axis=1)
    depths = np.abs(np.diff(along, 2, axis=0)[0])
    if level == _STAGES[-1][1]:
        depths = np.minimum(depths, _LAST_BEND * np.abs(along).max(axis=0))
    ratios = (np.abs(gaps) / (spans * tolerances + noise)).max(axis=2)
    return _Straddled(
        points[ratios.argmax(axis=0), np.arange(len(feet))],
        ratios.max(axis=0),
        depths > reach,
        _displacements(view, planes, feet, np.abs(along).max(axis=0) / spans[:, 0]),
    )


def audit_network(search: Search, network: Network) -> Floats:
    """The failures of any network of one ReLU or leaky ReLU layer."""
    layer = network.layers[0]
    rows, (left, right) = layer.weights[INPUT], layer.activation.tails
    feet = rows * (-layer.bias / np.maximum(np.sum(rows**2, axis=1), 1e-300))[:, None]
    outgoing = (right.slope - left.slope) * network.output.weights[0].T
    return audit(
        search, Neurons.through(feet, rows, outgoing, np.zeros(len(rows))), network
    ).failures


def points_on(search: Search, planes: Floats, wall: float = 1.0) -> Floats:
    """An ordinary point on each hyperplane, or as near to it as the `wall` of a box allows."""
    starts = search.sample(len(planes))
    if search.box is None:
        starts, wall = starts * np.hypot(1, planes[:, -1:]), np.inf
    return onto_planes(starts, planes[:, :-1], planes[:, -1], wall)


def _planes_and_bisectors(search: Search, neurons: Neurons) -> tuple[Floats, Ints]:
    """Each hyperplane, those halfway to its close neighbours, and the neuron that each is for."""
    planes, owners = np.c_[neurons.normals, neurons.offsets], np.arange(len(neurons))
    if len(neurons) < 2:
        return planes, owners
    # Two draws of a neighbour, since three in a row have two wedges between them.
    close = np.flatnonzero(neurons.nearest()[1] < CLOSE).repeat(2)
    neighbours = neurons[close].angles(neurons) < CLOSE
    neighbours[np.arange(len(close)), close] = False
    twins = np.argmax(neighbours + search.rng.random(neighbours.shape), 1)
    others = planes[twins] * np.sign(np.sum(planes[close] * planes[twins], axis=1))[:, None]
    return np.vstack([planes, (planes[close] + others) / 2]), np.append(owners, close)


def _tolerances(search: Search, network: Network) -> Floats:
    """The gap that the final check allows in each output, at an ordinary point."""
    if search.head is not PLAIN:
        return np.full(search.n_outputs, search.tolerance)
    spreads = network(search.sample(_SPREAD_POINTS)).std(axis=0)
    spreads = np.where(spreads > 2 * search.noise, spreads, 1.0)
    return search.tolerance_at(search.noise / spreads) * spreads


def _displacements(search: Search, planes: Floats, points: Floats, gaps: Floats) -> Floats:
    """How far each hyperplane could be off, given the gap on it over its neuron's size."""
    if search.box is None:
        return gaps
    # Across a small corner, a tilted hyperplane is off by only that much.
    depths = np.abs(planes[:, :-1]).sum(axis=1) - np.abs(planes[:, -1])
    # A hyperplane that leaves the box was not seen to be there.
    missed = np.abs(np.sum(planes[:, :-1] * points, axis=1) + planes[:, -1]) > _ON_PLANE
    return np.where(missed, np.inf, gaps / np.clip(depths, 1e-9, 1))
