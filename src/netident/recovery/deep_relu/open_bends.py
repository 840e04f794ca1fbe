"""Values for open bends.

The surface was never seen beyond those neurons, so the neuron keeps one sign on and past each of
them. Its values there make no difference to what the network can compute, but a zero there would
be *spurious*: a kink that the function lacks.
"""

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints
from netident.network import Network
from netident.recovery.deep_relu.answers import SHARE_OF_TOLERANCE
from netident.recovery.deep_relu.brackets import HALF_LENGTH
from netident.recovery.deep_relu.evidence import Posterior
from netident.recovery.deep_relu.measuring import Segment, locate_kinks
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.surface import SurfacePoints, project, scatter
from netident.recovery.deep_relu.view import View, size

ROUNDS = 8
"""Each may triple a bend."""
STARTS = 400
"""For the search for zeros. Rarer ones are left to the final check."""
TRIES_PER_SIGN = 8
"""Points that vote, of which some lie beyond other open bends and abstain."""
SIGNIFICANT = 3.0
"""Standard deviations of a bend. Bends that pass by chance only cost a second fit."""
LARGE_BEND = 3.0
"""Few are larger, so an unknown one is taken not to be."""
OVERSHOOT, LEAST_PUSH = 1.5, 0.05
"""A bend is changed by more than the points found need, for those in between."""
LARGEST_BEND = 100.0
"""Times the prior. More would cost the neuron's readers their digits."""
MODEST_BEND = 5.0
"""Times the largest measured bend. Where the surface all but touches a neuron, no bend removes the
last zeros, so the limit is raised only each time that the function has shown one to matter."""
OFF_SURFACE = 1e-9
"""Over the size of the point: a value that is clearly not zero."""
ABSENCE_TESTS, ABSENCES = 8, 2
"""Brackets on a neuron's surface, and the empty ones that refute it. One may be a faint spot."""
ABSENCE_STEP = 1 / 30
"""In spacings: long enough for a faint kink, and for errors far from where it was traced."""
OFF_KINK = 1e-5
"""Of a linear piece's length, by which its ends are moved off the kinks."""
CONSTANT = 100.0
"""Times the noise. A piece that rises by less is constant, and there all kinks are hidden."""
LOCAL = 1e-3
"""Of the way to the end of a piece: a step that holds one kink of the model only."""
MINOR = 1e-3
"""Of the greatest effect. A wrong readout gives hidden kinks small effects of this kind."""


def spurious_zeros(fit: Posterior, bends: Floats, starts: Floats) -> SurfacePoints:
    spots, _ = project(fit.view, fit.base.hinges, fit.row(bends), starts)
    return spots.take(fit.beyond_open(spots.values))


def least_base(fit: Posterior, hints: Floats) -> int:
    """How many neurons of the base are needed: to bend the surface, or against spurious zeros."""
    bending = np.flatnonzero(~fit.open & (np.abs(fit.bends) > SIGNIFICANT * fit.doubts))
    count = int(bending.max(initial=-1)) + 1
    if fit.open[count:].any() and fit.base.hinges.levels[-1].start >= count:
        starts = np.vstack(
            [*fit.evidence.refuted, hints, scatter(fit.view, fit.evidence.points, STARTS)]
        )
        beyond = (fit.depths(spurious_zeros(fit, fit.bends, starts).values) > 0) & fit.open
        count = max(count, int(beyond.argmax(axis=1).max(initial=-1)) + 1)
    return count


def without_spurious_zeros(fit: Posterior, hints: Floats, start: Floats) -> Floats:
    """The bends, with the open ones just large enough that no spurious zero is found.

    Args:
        hints: Points near which spurious zeros have been seen.
        start: The values that the open bends have at first.
    """
    view, hinges, anchors = fit.view, fit.base.hinges, fit.evidence.points
    bends, signs = np.where(fit.open, start, fit.bends), np.zeros(hinges.count)
    measured = np.abs(fit.bends[fit.doubts < 1]).max(initial=1.0)
    modest = MODEST_BEND * measured * 2.0 ** len(fit.evidence.refuted)
    limits = np.minimum(LARGEST_BEND * fit.prior, modest)
    for _ in range(ROUNDS if fit.open.any() else 0):
        starts = np.vstack([*fit.evidence.refuted, hints, scatter(view, anchors, STARTS)])
        spurious = spurious_zeros(fit, bends, starts).points
        if not len(spurious):
            break
        hints = scatter(view, spurious, STARTS // 4)
        for _ in range(2):
            _add_signs(fit, bends, signs)
        points = view.confine(np.vstack([starts, spurious, hints]))
        values, features = hinges.evaluate(points)
        depths, heights = fit.depths(values), features @ fit.row(bends)
        # Each point is put right by the neuron that it lies furthest beyond.
        depths *= fit.open
        chosen, deepest = depths.argmax(axis=1), depths.max(axis=1)
        shortfalls = OFF_SURFACE * size(points) - signs[chosen] * heights
        wrong = (deepest > 0) & (shortfalls > 0) & (signs[chosen] != 0)
        pushes = np.zeros(hinges.count)
        np.maximum.at(
            pushes, chosen[wrong], OVERSHOOT * shortfalls[wrong] / deepest[wrong] + LEAST_PUSH
        )
        # A point may owe its sign to another bend, which this round puts right too.
        bends += signs * np.minimum(pushes, 1 + 2 * np.abs(bends))
        bends = np.where(fit.open, np.clip(bends, -limits, limits), bends)
    return bends


def predicts_absent_kinks(
    view: View, partial: PartialNetwork, neuron: TracedNeuron, starts: Floats | None = None
) -> bool:
    """Whether part of a neuron's surface is missing where the function is not constant.

    Args:
        starts: Where to look. By default, all over the surface.
    """
    if neuron.evidence.patchy:
        return False
    starts = scatter(view, neuron.evidence.points, STARTS // 10) if starts is None else starts
    spots, _ = project(view, partial.hinges, partial.row(neuron), starts)
    spots = spots.take(slice(-ABSENCE_TESTS, None))
    directions = view.ease(spots.points) * spots.normals
    directions /= norm(directions, axis=1, keepdims=True)
    walls = view.clearance(spots.points, directions)
    lengths = np.minimum(ABSENCE_STEP * view.spacing * size(spots.points), walls / HALF_LENGTH)
    kinks = locate_kinks(view, spots.points, lengths[:, None] * directions, np.ones(len(lengths)))
    return bool(kinks.absent.sum() >= ABSENCES)


def spurious_crossings(
    view: View, partial: PartialNetwork, errors: Floats, segment: Segment, rough: Network
) -> tuple[Ints, Floats]:
    """Neurons that switch within a linear piece of a segment, where that should show; and where.

    Args:
        errors: How far each neuron may be off, over the size of the point.
        rough: The neurons with a readout.
    """
    starts, ends = segment.corners[:-1].copy(), segment.corners[1:]
    margins = OFF_KINK * (ends - starts)
    # The segment's own start is no kink, and may lie in the thinnest of slivers.
    starts[1:], ends = (starts + margins)[1:], ends - margins
    before, after = partial.values(starts), partial.values(ends)
    leeway = view.sigmas * np.outer(size(starts), errors + view.slack)
    spurious = (before * after < 0) & (np.minimum(np.abs(before), np.abs(after)) > leeway)
    if len(at := np.flatnonzero(spurious.any(axis=1))):
        values, noises = view.ask(np.stack([starts[at], ends[at]]))
        spurious[at[norm(values[1] - values[0], axis=1) < CONSTANT * noises.max(axis=0)]] = False
    pieces, neurons = np.nonzero(spurious)
    shares = (before[spurious] / (before - after)[spurious])[:, None]
    places = starts[pieces] + shares * (ends - starts)[pieces]
    steps = LOCAL * (ends - starts)[pieces] * np.minimum(shares, 1 - shares)
    left, middle, right = (rough(places + x * steps) for x in (-1, 0, 1))
    effects = norm(left - 2 * middle + right, axis=1) / LOCAL / size(places)
    least = max(SHARE_OF_TOLERANCE * view.search.tolerance, MINOR * effects.max(initial=0))
    return neurons[effects > least], places[effects > least]


def _add_signs(fit: Posterior, bends: Floats, signs: Floats) -> None:
    """Read the neuron's sign on each open hinge, at points beyond no other of unknown sign."""
    view, hinges, unknown = fit.view, fit.base.hinges, fit.open & (signs == 0)
    if not unknown.any():
        return
    targets = np.repeat(np.flatnonzero(unknown), TRIES_PER_SIGN)
    anchors = fit.evidence.points
    distances = np.abs(hinges.evaluate(anchors)[0][:, targets]) / size(anchors)[:, None]
    starts = anchors[(distances * view.rng.exponential(size=distances.shape)).argmin(axis=0)]
    spots, kept = project(view, hinges, hinges.weights[targets], starts)
    heights = hinges.evaluate(spots.points)[1] @ fit.row(bends)
    depths = fit.depths(spots.values)
    # Beyond a hinge of known sign the neuron will have that sign. Elsewhere, an unknown bend
    # must not be able to change it.
    inherited = np.sign(depths @ signs)
    clear = LARGE_BEND * depths[:, unknown].sum(axis=1) < np.abs(heights)
    votes = np.where(inherited != 0, inherited, np.sign(heights) * clear)
    signs += np.sign(np.bincount(targets[kept], votes, hinges.count))
