"""Local measurements: the kinks of a line, Jacobians, and the exact place of one kink."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.lines import find_kinks
from netident.recovery.search import radii

MAX_SAMPLES_PER_LINE = 8000
SIGNIFICANT = 30.0
"""A difference of this many standard deviations is not rounding."""


def kinks_between(view: View, start: Floats, end: Floats) -> Floats:
    """The corners of a segment: its start, its kinks in order, and its end."""
    return _corners(view, start, end - start, 0.0, 1.0)


def kinks_on_line(view: View, start: Floats, towards: Floats, *, reach: float) -> Floats:
    """The corners of a line, from wall to wall, or out to `reach` times the size of `start`."""
    direction = (towards - start) * size(start) / radii(towards - start)
    if not view.bounded:
        return _corners(view, start, direction, -reach, reach)
    walls = np.sort((np.array([[-1.0], [1.0]]) - start) / direction, axis=0)
    return _corners(view, start, direction, walls[0].max(), walls[1].min())


def _corners(view: View, origin: Floats, direction: Floats, low: float, high: float) -> Floats:
    line = view.expand(origin[None]), view.expand(direction[None]), low, high
    (pieces,) = find_kinks(view.search, *line, max_samples=MAX_SAMPLES_PER_LINE)
    return origin + np.array([low, *pieces.kinks, high])[:, None] * direction


class Slope(NamedTuple):
    """A (dimension, n_outputs) Jacobian, and the standard deviation of its rows."""

    jacobian: Floats
    error: float


def measure_slope(view: View, point: Floats, step: float) -> Slope | None:
    """The Jacobian, from the longest steps up to `step` that stay in the point's linear piece."""
    centre, noise = view.ask(point)
    step = min(step, view.room(point).min() / 5)
    for _ in range(8):
        # Four queries tell whether `dimension` more are likely to be wasted.
        trial = 5 * step * view.directions(2)
        ends = view(np.stack([point - trial, point + trial]))
        if norm(ends.sum(axis=0) - 2 * centre) < SIGNIFICANT * noise:
            rises = view(point + step * np.eye(view.dimension)) - centre
            blend = view.directions(1)[0]
            if norm(view(point + step * blend) - centre - blend @ rises) < SIGNIFICANT * noise:
                return Slope(rises / step, 2 * float(noise) / step)
        step /= 5
    return None


def restrict_to_span(view: View) -> View:
    """Drop the directions along which the function is constant.

    A first layer narrower than the input confines every gradient to the span of its rows.
    """
    rows = np.empty((0, view.dimension))
    rank = idle = 0
    while idle < 6 and rank < view.dimension:
        # Far out, each first-layer neuron is on at one of two opposite points.
        point = FAR * view.rng.normal(size=view.dimension)
        for slope in (measure_slope(view, side * point, 0.02 * FAR) for side in (1, -1)):
            if slope is not None:
                rows = np.vstack([rows, slope.jacobian.T / slope.error])
        _, strengths, basis = np.linalg.svd(rows, full_matrices=False)
        found = int(np.sum(strengths > SIGNIFICANT * np.sqrt(sum(rows.shape))))
        rank, idle = found, 0 if found > rank else idle + 1
    return replace(view, basis=basis[:rank]) if 0 < rank < view.dimension else view


class Kinks(NamedTuple):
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


def locate_kinks(view: View, points: Floats, steps: Floats) -> Kinks:
    """Look for a single kink within one step of each point. Queries reach three steps out."""
    places = np.array([-3.0, -1.0, 1.0, 3.0])[:, None, None]
    (far_left, left, right, far_right), noises = view.ask(points + places * steps)
    noise = noises.max(axis=0)
    left_slope, right_slope = (left - far_left) / 2, (far_right - right) / 2
    jump = right_slope - left_slope
    gap = (left + left_slope) - (right - right_slope)
    strength = norm(jump, axis=1)
    bent = strength > SIGNIFICANT * noise
    offsets = np.einsum("np,np->n", gap, jump) / np.where(bent, strength, 1.0) ** 2
    found = bent & (np.abs(offsets) < 0.9)
    if found.any():
        at = offsets[found, None]
        corners = view(points[found] + at * steps[found])
        from_left = left[found] + (at + 1) * left_slope[found]
        from_right = right[found] + (at - 1) * right_slope[found]
        mismatch = norm(corners - from_left, axis=1) + norm(corners - from_right, axis=1)
        found[found] = mismatch < SIGNIFICANT * noise[found]
    absent = ~bent & (norm(right - left, axis=1) > 100 * SIGNIFICANT * noise)
    return Kinks(found, absent, offsets, 2 * noise / np.where(bent, strength, 1.0))


class Facet(NamedTuple):
    """A point on some neuron's surface, the unit normal there, and their standard deviations."""

    point: Floats
    normal: Floats
    point_error: float
    normal_error: float


def measure_facet(view: View, point: Floats, before: Slope, after: Slope) -> Facet | None:
    """The facet at a kink, from the Jacobians of the pieces on its two sides."""
    normals, strengths, _ = np.linalg.svd(after.jacobian - before.jacobian, full_matrices=False)
    error = float(np.hypot(before.error, after.error))
    if error >= 1e-5 * strengths[0]:
        return None
    normal = normals[:, 0]
    step = min(1e-6 * float(size(point)), view.room(point).min() / 3)
    kink = locate_kinks(view, point[None], step * normal[None])
    if not kink.found[0]:
        return None
    exact = point + kink.offsets[0] * step * normal
    return Facet(exact, normal, kink.errors[0] * step, error / strengths[0])
