"""Values for open bends.

The surface was never seen beyond those neurons, so the neuron keeps one sign on and past each of
them. Its values there make no difference to what the network can compute, but a zero there would
be *spurious*: a kink that the function lacks.
"""

import numpy as np

from netident.arrays import Floats
from netident.recovery.deep_relu.evidence import Posterior
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.surface import SurfacePoints, project, scatter
from netident.recovery.deep_relu.view import View, size
from netident.recovery.hinges import Hinges

ROUNDS = 8
STARTS = 400
TRIES_PER_SIGN = 8


def spurious_zeros(fit: Posterior, bends: Floats, starts: Floats) -> SurfacePoints:
    spots, _ = project(fit.view, fit.base.hinges, fit.row(bends), starts)
    return spots.take(fit.beyond_open(spots.values))


def least_base(fit: Posterior, hints: Floats) -> int:
    """How many neurons of the base are needed: to bend the surface, or against spurious zeros."""
    bending = np.flatnonzero(~fit.open & (np.abs(fit.bends) > 3 * fit.doubts))
    count = int(bending.max(initial=-1)) + 1
    if fit.open[count:].any() and fit.base.hinges.levels[-1].start >= count:
        starts = np.vstack([hints, scatter(fit.view, fit.evidence.points, STARTS)])
        beyond = (fit.depths(spurious_zeros(fit, fit.bends, starts).values) > 0) & fit.open
        count = max(count, int(beyond.argmax(axis=1).max(initial=-1)) + 1)
    return count


def without_spurious_zeros(fit: Posterior, hints: Floats) -> Floats:
    """The bends, with the open ones just large enough that no spurious zero is found.

    Args:
        hints: Points near which spurious zeros have been seen.
    """
    view, hinges, anchors = fit.view, fit.base.hinges, fit.evidence.points
    bends, signs = fit.bends.copy(), np.zeros(hinges.count)
    for _ in range(ROUNDS if fit.open.any() else 0):
        starts = np.vstack([hints, scatter(view, anchors, STARTS)])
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
        shortfalls = 1e-9 * size(points) - signs[chosen] * heights
        wrong = (deepest > 0) & (shortfalls > 0) & (signs[chosen] != 0)
        pushes = np.zeros(hinges.count)
        np.maximum.at(pushes, chosen[wrong], 1.5 * shortfalls[wrong] / deepest[wrong] + 0.05)
        # A point may owe its sign to another bend, which this round puts right too.
        bends += signs * np.minimum(pushes, 1 + 2 * np.abs(bends))
        bends[fit.open] = np.clip(bends, -100 * fit.prior, 100 * fit.prior)[fit.open]
    return bends


def predicts_absent_kinks(view: View, hinges: Hinges, row: Floats, anchors: Floats) -> bool:
    """Whether much of a neuron's surface is still missing where the function is not constant."""
    spots, _ = project(view, hinges, row, scatter(view, anchors, STARTS // 10))
    spots = spots.take(slice(-8, None))
    directions = view.ease(spots.points) * spots.normals
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    walls = view.clearance(spots.points, directions)
    lengths = np.minimum(view.spacing / 30 * size(spots.points), walls / 3.01)
    kinks = locate_kinks(view, spots.points, lengths[:, None] * directions, np.ones(len(lengths)))
    return bool(kinks.absent.sum() >= 2)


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
    # Beyond a hinge of known sign the neuron will have that sign. Elsewhere, an unknown bend of
    # size 3 must not be able to change it.
    inherited = np.sign(depths @ signs)
    clear = 3 * depths[:, unknown].sum(axis=1) < np.abs(heights)
    votes = np.where(inherited != 0, inherited, np.sign(heights) * clear)
    signs += np.sign(np.bincount(targets[kept], votes, hinges.count))
