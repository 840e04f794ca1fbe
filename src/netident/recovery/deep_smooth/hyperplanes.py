"""The first layer's directions to the last digit, by bisection alone.

At the horizon a step has no width, so nearly parallel neurons stand apart, and no value has to be
read from an edge. It takes about 90 queries for each weight.
"""

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.circles import bisect_steps, on_circle
from netident.recovery.deep_smooth.normals import MAX_WIDTH, STEP_SIGMAS, unit_rows
from netident.recovery.search import Search, radii

_RESOLUTION = 2.0**-44
"""Radians: a few hundred roundings of an angle."""
_TILT = 1e-4
"""Of the room around a step, which a step met at a glancing angle multiplies."""
_WINDOW = 1e-5
"""Wider than a rough normal's error, and narrower than nearly every cell."""
_FLAT = 1e-14
"""Bisected unit points lie on one hyperplane to some dozens of roundings."""
_SAME = 1e-11
"""Two readings of one normal differ by far less, and two that differ by more show as two steps."""
_CIRCLES = 4
"""Each loses about one hyperplane in 300."""


def exact_normals(search: Search) -> Floats | None:
    """Unit rows for the steps that could be followed; None if there are none, or too many."""
    normals = np.zeros((0, search.n_inputs))
    for _ in range(_CIRCLES):
        if (followed := _follow_circle(search)) is None:
            return None
        count, found = followed
        known = np.r_[normals, -normals]
        new = [np.linalg.norm(known - x, axis=1).min(initial=np.inf) > _SAME for x in found]
        normals = np.r_[normals, found[np.flatnonzero(new)]]
        if len(normals) >= count:
            break
    return normals


def _follow_circle(search: Search) -> tuple[int, Floats] | None:
    """How many steps a random circle has, and the normals of those that could be followed."""
    size = search.n_inputs
    frame = np.linalg.qr(search.rng.standard_normal((size, size)))[0]
    steps = bisect_steps(
        lambda angles: search(search.horizon * on_circle(frame[:2], angles)),
        np.linspace(0, np.pi, 8 * MAX_WIDTH),
        tolerance=STEP_SIGMAS * search.noise,
        resolution=lambda _: _RESOLUTION,
        most=2 * MAX_WIDTH,
    )
    if steps is None or not len(angles := steps.angles):
        return None
    gaps = np.diff(np.r_[angles[-1] - np.pi, angles, angles[0] + np.pi])
    room = np.minimum(np.minimum(gaps[:-1], gaps[1:]), 1.0) / 3
    points, across = on_circle(frame[:2], angles), on_circle(frame[:2], angles + np.pi / 2)
    start, found = _locate(search, points, across, room)
    normals = across - start[:, None] * points
    for axis in frame[2:]:
        moved, seen = _locate(search, points + np.outer(_TILT * room, axis), across, room)
        normals -= np.outer((moved - start) / (_TILT * room), axis)
        found &= seen
    return len(angles), _sharpened(search, unit_rows(normals[found]))


def _sharpened(search: Search, normals: Floats) -> Floats:
    """Find each hyperplane again all around. Points to spare confirm that it is flat."""
    count, size = normals.shape
    along = np.repeat(normals, size + 4, axis=0)
    points = unit_rows(search.sample(len(along)))
    points -= np.sum(points * along, axis=1, keepdims=True) * along
    shifts, seen = _locate(search, points, along, np.full(len(points), _WINDOW))
    points = (points + shifts[:, None] * along).reshape(count, -1, size)
    rows = []
    for own, usable in zip(points, seen.reshape(count, -1), strict=True):
        # Another hyperplane can lie within a window. Then that point is left out.
        for left_out in range(-1, len(own)):
            chosen = own[usable & (np.arange(len(own)) != left_out)]
            if len(chosen) > size:
                _, strengths, axes = np.linalg.svd(chosen)
                if strengths[-1] < _FLAT:
                    rows.append(axes[-1])
                    break
    return np.reshape(rows, (-1, size))


def _locate(
    search: Search, points: Floats, directions: Floats, room: Floats
) -> tuple[Floats, Bools]:
    """The `t` within `room` of zero at which `point + t * direction` steps, and whether it does."""

    def values(t: Floats) -> Floats:
        return search(search.horizon * (points + t[:, None] * directions))

    low, high, tolerance = -room, room, STEP_SIGMAS * search.noise
    first = values(low)
    seen = radii(values(high) - first) > tolerance
    while (high - low).max(initial=0) > 2.0**-52:
        middle = (low + high) / 2
        past = radii(values(middle) - first) > tolerance
        low, high = np.where(past, low, middle), np.where(past, middle, high)
    return (low + high) / 2, seen
