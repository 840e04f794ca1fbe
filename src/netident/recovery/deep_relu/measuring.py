"""Local measurements: the kinks of a segment, Jacobians, and the exact place of one kink."""

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.recovery.deep_relu.view import View, size
from netident.recovery.extremes import dots
from netident.recovery.lines import find_kinks

MAX_SAMPLES_PER_LINE = 20_000
"""Enough for some 2,000 kinks."""
VARIED_OUTPUTS = 0.1
"""The sine between a kink's jump and the slope beside it, from which on the outputs count as moving
in several directions."""
BOUND_SIGMAS = 4.0
"""A line's bound on the error of a kink is six standard deviations or more. This leaves room."""
JACOBIAN_STEP = 0.03, 0.3
"""Of the way to the nearest kink of the line; other kinks are nearer. Coarse answers need long
steps, at the price of more tries."""
LONGEST_STEP = 0.1
"""For a Jacobian, over the size of the point. Next to no linear piece is wider."""
STEP_TRIES = 12
"""Each with a third of the step, which is a factor of a million in all."""
LOOK_AHEAD = 4
"""Steps that must be straight in one direction, for all directions to be likely so for one."""
INSIDE = 0.9
"""A kink must lie within this many steps of the middle, so that two queries are on each side."""
AS_PREDICTED = 1e-4, 5.0
"""Steps and standard deviations. Two kinks pass for one this close to the prediction about once in
ten thousand times."""
BESIDE = 0.3
"""The furthest from a kink, in steps, at which it is confirmed."""
CLEAR_SLOPE = 10.0
"""Times the least visible change. Beside a smaller one, even a strong kink would not show."""
SUM_ROUNDINGS = 3.0
"""The error of a steep function's sums, in roundings of its input."""
ROUGHEST_NORMAL = 0.03
"""Tracing can sharpen a normal that is this far off."""


class Segment(NamedTuple):
    """A straight stretch on which every kink was located.

    Attributes:
        corners: Its start, its kinks in order, and its end.
        errors: (kinks, dimension), the standard deviation of each kink along it.
        single: False for kinks that lie too close to tell apart.
    """

    corners: Floats
    errors: Floats
    single: Bools


def scan(view: View, origin: Floats, direction: Floats, low: float, high: float) -> Segment:
    """The stretch `origin + t * direction`, for `t` from `low` to `high`."""
    line = view.expand(origin[None]), view.expand(direction[None]), low, high
    (pieces,) = find_kinks(view.search, *line, max_samples=MAX_SAMPLES_PER_LINE)
    corners = origin + np.array([low, *pieces.kinks, high])[:, None] * direction
    return Segment(corners, np.outer(pieces.kink_errors / BOUND_SIGMAS, direction), pieces.single)


def measure_slopes(view: View, points: Floats, steps: Floats) -> tuple[Floats, Floats]:
    """Jacobians, from the longest steps up to `steps` that stay in each point's linear piece.

    Returns:
        Shape (n, dimension, n_outputs), and the standard deviation of each one's rows. That is
        infinite where no step was short enough.
    """
    centres, noises = view.ask(points)
    jacobians = np.zeros((len(points), view.dimension, centres.shape[1]))
    errors, steps = np.full(len(points), np.inf), np.clip(steps, 1e-15, LONGEST_STEP * size(points))

    def straight(at: Ints) -> Bools:
        """Four queries tell whether `dimension` more are likely to be wasted."""
        moves = LOOK_AHEAD * steps[at, None] * view.directions(len(at))
        moves = np.stack([view.inward(points[at], x) for x in (moves, -moves)])
        near, far = view(np.stack([points[at] + moves / 2, points[at] + moves]))
        bends = norm(centres[at] - 2 * near + far, axis=2).max(axis=0)
        return bends < view.sigmas * noises[at]

    def measure(at: Ints) -> None:
        moves = view.inward(points[at], np.tile(steps[at, None], view.dimension))
        rises = view(points[at, None] + moves[:, None] * np.eye(view.dimension)) - centres[at, None]
        slopes = rises / moves[..., None]
        blends = view.inward(points[at], steps[at, None] * view.directions(len(at)))
        gaps = view(points[at] + blends) - centres[at] - np.einsum("nd,ndp->np", blends, slopes)
        good = norm(gaps, axis=1) < view.sigmas * noises[at]
        jacobians[at[good]], errors[at[good]] = slopes[good], 2 * (noises / steps)[at[good]]

    for _ in range(STEP_TRIES):
        if not len(waiting := np.flatnonzero(np.isinf(errors))):
            break
        ready = waiting[straight(waiting)]
        for batch in row_batches(len(ready), view.dimension * view.search.n_inputs):
            measure(ready[batch])
        steps[waiting] /= 3
    return jacobians, errors


class Facet(NamedTuple):
    """A point on some neuron's surface, the unit normal there, and their standard deviations.

    Attributes:
        slopes: The gradients behind it and ahead of it, of the mixture of outputs that bends most.
    """

    point: Floats
    normal: Floats
    point_error: float
    normal_error: float
    slopes: Floats


def measure_facets(view: View, segment: Segment, kinks: Ints) -> list[Facet]:
    """The facets at some kinks, from the Jacobians of the pieces on their two sides."""
    pieces, places = np.unique([kinks, kinks + 1], return_inverse=True)
    starts, ends = segment.corners[pieces], segment.corners[pieces + 1]
    middles = starts + (ends - starts) * (size(starts) / (size(starts) + size(ends)))[:, None]
    reaches = norm([starts, ends] - middles, axis=2).min(axis=0)
    jacobians, errors = measure_slopes(view, middles, reaches * view.choose(JACOBIAN_STEP))
    facets = []
    for kink, (before, after) in zip(kinks, places.reshape(2, -1).T, strict=True):
        normals, strengths, mixtures = np.linalg.svd(jacobians[after] - jacobians[before], False)
        error, normal = float(np.hypot(errors[before], errors[after])), normals[:, 0]
        if error < ROUGHEST_NORMAL * strengths[0]:
            blur = abs(segment.errors[kink] @ normal) + 1e-16
            point = segment.corners[kink + 1]
            sides = [before, after] if (point - middles[before]) @ normal > 0 else [after, before]
            slopes = jacobians[sides] @ mixtures[0]
            facets.append(Facet(point, normal, blur, error / strengths[0], slopes))
    return facets


class LocatedKinks(NamedTuple):
    """What short segments held. One that is neither `found` nor `absent` shows nothing.

    Attributes:
        offsets, errors: The kink is at `point + offset * step`, give or take `error * step`.
        absent: The function is straight there, yet not constant. Where it is constant, a kink
            could be hidden by later neurons that are all off.
    """

    found: Bools
    absent: Bools
    offsets: Floats
    errors: Floats


def locate_kinks(view: View, points: Floats, steps: Floats, doubts: Floats) -> LocatedKinks:
    """Look for a single kink within one step of each point. Queries reach three steps out.

    Args:
        doubts: The standard deviation, in steps, of the prediction that it is at the point.
    """
    places = np.array([-3.0, -1.0, 1.0, 3.0])[:, None, None]
    (far_left, left, right, far_right), noises = view.ask(points + places * steps)
    noise = noises.max(axis=0)
    left_slope, right_slope = (left - far_left) / 2, (far_right - right) / 2
    # Where the function is steep, the rounding of its inputs and sums counts for more.
    slopes = np.maximum(norm(left_slope, axis=1), norm(right_slope, axis=1)) / norm(steps, axis=1)
    noise = np.hypot(noise, SUM_ROUNDINGS * view.search.rounding * slopes * size(points))
    jump = right_slope - left_slope
    gap = (left + left_slope) - (right - right_slope)
    strength = norm(jump, axis=1)
    bent = strength > view.sigmas * noise
    offsets = np.einsum("np,np->n", gap, jump) / np.where(bent, strength, 1.0) ** 2
    errors = 2 * noise / np.where(bent, strength, 1.0)
    found = bent & (np.abs(offsets) < INSIDE)
    # Two kinks can pass for one, but hardly for one at just the place that was predicted.
    near, sigmas = AS_PREDICTED
    unsure = found & (np.abs(offsets) > np.minimum(near, sigmas * np.hypot(doubts, errors)))
    if jump.shape[1] > 1:
        # Nor where outputs move in several directions: the two lines would then fail to meet.
        units = jump / np.where(bent, strength, 1.0)[:, None]
        apart, varied = (
            norm(x - dots(x, units)[:, None] * units, axis=1) for x in (gap, left_slope)
        )
        found &= ~unsure | (apart < 2 * view.sigmas * noise)
        unsure &= found & (varied < VARIED_OUTPUTS * norm(left_slope, axis=1) + view.sigmas * noise)
    if unsure.any():
        # Just left of a single kink the function is on the left line, and likewise on the right.
        margins = np.minimum(view.sigmas * errors[unsure], BESIDE)
        at = (offsets[unsure] + np.outer([-1, 1], margins))[..., None]
        beside = view(points[unsure] + at * steps[unsure])
        beside[0] -= left[unsure] + (at[0] + 1) * left_slope[unsure]
        beside[1] -= right[unsure] + (at[1] - 1) * right_slope[unsure]
        mismatch = norm(beside, axis=2).max(axis=0)
        found[unsure] = mismatch < view.sigmas * noise[unsure]
    sloping = norm(far_right - far_left, axis=1) > CLEAR_SLOPE * view.sigmas * noise
    return LocatedKinks(found, ~bent & sloping, offsets, errors)
