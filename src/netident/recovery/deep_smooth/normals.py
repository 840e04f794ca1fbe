"""The directions of the first layer's neurons.

Far from the origin the first layer is saturated, so the function is constant between its
hyperplanes, however many layers follow. On one of them it depends on that neuron alone.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.recovery.circles import bisect_steps, crossing_angles, on_circle
from netident.recovery.search import Search, radii

DIRECTION_ERROR = 1e-4
"""A generous bound on the angle by which a measured normal is off."""

MAX_WIDTH = 512
"""The layers after a wider one could not be fitted in any case."""

# Far enough for steps to stand apart, and near enough to leave a step's edge nine digits.
_RADIUS = 2.0**21
_RESOLUTION = 2.0**-16
"""Radians. At `_RADIUS` that is 32 units, about the width of a step's edge."""
_GAUGE_SHARE = 0.08
"""Of a step's height: a polynomial of degree 6 inverts such a stretch to five digits."""
_SAME_NEURON = 3e-3
"""An angle of 30 times `DIRECTION_ERROR`, within which two readings are one neuron."""
_MAX_CIRCLES, _MAX_BISECTIONS = 6, 60
"""One circle shows nearly all steps, and float64 allows no more halvings."""
STEP_SIGMAS = 1e3
"""The least height of a step. Exact answers can afford so wide a margin on their noise."""


class Edges(NamedTuple):
    """For each of n lines, a short stretch `[low, high]` halfway up its step.

    Attributes:
        floors: The values before the step, and `heights` their change across it.
        shares: Shape (n, 2): how far up the step the ends of the stretch are.
    """

    low: Floats
    high: Floats
    floors: Floats
    heights: Floats
    shares: Floats

    def share_of(self, values: Floats) -> Floats:
        """How far up its line's step each of the (n, k, n_outputs) values is."""
        rise = np.einsum("nkp,np->nk", values - self.floors[:, None], self.heights)
        return rise / np.maximum(np.sum(self.heights**2, axis=1, keepdims=True), 1e-300)


def find_edges(search: Search, bases: Floats, tangents: Floats, share: float) -> Edges:
    """Bisect the lines `base + t * tangent`, each of which has one step for `|t| < 1`.

    Bisection ends when a stretch holds no more than `share` of its step.
    """
    count = len(bases)
    floors = search(bases - tangents)
    heights = search(bases + tangents) - floors
    edges = Edges(-np.ones(count), np.ones(count), floors, heights, np.tile([0.0, 1.0], (count, 1)))
    for _ in range(_MAX_BISECTIONS):
        pending = np.diff(edges.shares)[:, 0] > share
        if not pending.any():
            break
        middles, values = (edges.low + edges.high) / 2, floors.copy()
        values[pending] = search((bases + middles[:, None] * tangents)[pending])
        shares = edges.share_of(values[:, None])[:, 0]
        for side, (ends, moved) in enumerate(
            [(edges.low, shares < 0.5), (edges.high, shares >= 0.5)]
        ):
            ends[pending & moved] = middles[pending & moved]
            edges.shares[pending & moved, side] = shares[pending & moved]
    return edges


def find_normals(search: Search) -> Floats | None:
    """One row per neuron, whose length is near that of its weights; None without clean steps."""
    rows = np.zeros((0, search.n_inputs))
    for _ in range(_MAX_CIRCLES):
        plane = search.sample(2)
        angles = _unknown_steps(search, plane, rows)
        if angles is None or len(rows) + len(angles) > MAX_WIDTH:
            return None
        if not len(angles):
            return rows if len(rows) else None
        search.progress(f"Reading {len(angles)} steps of the first layer")
        found = _read_normals(search, plane, angles)
        if not len(rows) + len(found):
            return None
        # A step that turns up again was not where its first reading said.
        cosines = np.abs(unit_rows(rows) @ unit_rows(found).T)
        rows = np.vstack([rows[(cosines < 1 - _SAME_NEURON**2 / 2).all(axis=1)], found])
    return rows


def unit_rows(rows: Floats) -> Floats:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _unknown_steps(search: Search, plane: Floats, known: Floats) -> Floats | None:
    """The angles of the steps that lie on no known hyperplane; None if there are too many."""
    crossings = crossing_angles(plane, known)
    margins = DIRECTION_ERROR / np.linalg.norm(unit_rows(known) @ plane.T, axis=1)
    steps = bisect_steps(
        lambda angles: search(search.horizon * on_circle(plane, angles)),
        np.sort(np.r_[np.linspace(0, np.pi, 17), crossings - margins, crossings + margins]),
        tolerance=STEP_SIGMAS * search.noise,
        resolution=lambda _: _RESOLUTION,
        most=MAX_WIDTH,
        wanted=lambda angles: (np.abs(angles[:, None] - crossings) > margins).all(axis=1),
    )
    return None if steps is None else steps.angles


def _read_normals(search: Search, plane: Floats, angles: Floats) -> Floats:
    """The normals of the steps that turn out to be smooth edges with one direction."""
    bases = _RADIUS * on_circle(plane, angles)
    tangents = 4 * _RESOLUTION * _RADIUS * on_circle(plane, angles + np.pi / 2)
    edges = find_edges(search, bases, tangents, _GAUGE_SHARE)
    centres = bases + ((edges.low + edges.high) / 2)[:, None] * tangents
    tangents *= ((edges.high - edges.low) / 2)[:, None]
    rows = map(partial(_read_normal, search), centres, tangents, edges.heights)
    found = np.reshape([row for row in rows if row is not None], (-1, search.n_inputs))
    # An edge that the circle crosses at a shallow angle spreads over gaps, and is read in each.
    cosines = np.abs(unit_rows(found) @ unit_rows(found).T)
    return found[~np.tril(cosines > 1 - DIRECTION_ERROR**2 / 2, -1).any(axis=1)]


def _read_normal(search: Search, centre: Floats, tangent: Floats, height: Floats) -> Floats | None:
    """On an edge, a value tells the position along the tangent, which is linear in the input."""
    size, marks = search.n_inputs, np.sin(np.linspace(-np.pi / 2, np.pi / 2, 9))
    scouts = unit_rows(search.sample(3)) * np.linalg.norm(tangent) / 8
    levels = search(centre + np.vstack([marks[:, None] * tangent, scouts])) @ height
    levels, scouted = levels[: len(marks)], levels[len(marks) :]
    if not (np.diff(levels) > 0).all():
        return None
    position = np.polynomial.Chebyshev.fit(levels, marks, 6, full=True)[0]
    if np.abs(position(levels) - marks).max() > DIRECTION_ERROR / 10:
        return None
    # Steps along the inputs stay within the marks even if one input carries all the weight.
    gain = radii(scouted - levels[len(marks) // 2]) / np.ptp(levels) * 2
    length = np.linalg.norm(scouts[0]) * min(0.2, 1 / np.sqrt(size)) / max(gain, 1e-3)
    steps = (centre + length) - centre
    moved = search.stepped(centre[None], steps[None])[0] @ height
    normal = (position(moved) - position(levels[len(marks) // 2])) / steps
    if abs(normal @ tangent - 1) > 10 * DIRECTION_ERROR:
        return None
    return normal * np.ptp(levels) / (height @ height)
