"""The directions of the first layer's neurons.

Far from the origin the first layer is saturated, so the function is constant between its
hyperplanes, however many layers follow. On one of them it depends on that neuron alone.
"""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search, radii

DIRECTION_ERROR = 1e-4
"""A generous bound on the angle by which a measured normal is off."""

MAX_WIDTH = 512

# Far enough for steps to stand apart, and near enough to leave a step's edge nine digits.
_RADIUS = 2.0**21
_RESOLUTION = 2.0**-16
_EDGE_SHARE = 2e-3
_MAX_CIRCLES, _MAX_BISECTIONS = 6, 60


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


def find_edges(search: Search, bases: Floats, tangents: Floats) -> Edges:
    """Bisect the lines `base + t * tangent`, each of which has one step for `|t| < 1`."""
    count = len(bases)
    floors = search(bases - tangents)
    heights = search(bases + tangents) - floors
    edges = Edges(-np.ones(count), np.ones(count), floors, heights, np.tile([0.0, 1.0], (count, 1)))
    for _ in range(_MAX_BISECTIONS):
        pending = np.diff(edges.shares)[:, 0] > _EDGE_SHARE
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
        for row in found:
            cosines = np.abs(unit_rows(rows) @ row) / np.linalg.norm(row)
            if not (cosines > 1 - DIRECTION_ERROR**2).any():
                rows = np.vstack([rows, row])
    return rows


def unit_rows(rows: Floats) -> Floats:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def _on_circle(plane: Floats, angles: Floats) -> Floats:
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ plane


def _unknown_steps(search: Search, plane: Floats, known: Floats) -> Floats | None:
    """Bisect half a great circle at the horizon, which crosses each hyperplane once."""
    across = unit_rows(known) @ plane.T
    crossings = np.arctan2(-across[:, 0], across[:, 1]) % np.pi
    doubts = DIRECTION_ERROR / np.linalg.norm(across, axis=1)
    angles = np.sort(np.r_[np.linspace(0, np.pi, 17), crossings - doubts, crossings + doubts])
    values = search(search.horizon * _on_circle(plane, angles))
    while len(angles) < 30 * MAX_WIDTH:
        middles = (angles[1:] + angles[:-1]) / 2
        steps = radii(np.diff(values, axis=0)) > 1e3 * search.noise
        steps &= (np.abs(middles[:, None] - crossings) > doubts).all(axis=1)
        if steps.sum() > MAX_WIDTH:
            break
        wide = np.flatnonzero(steps & (np.diff(angles) > _RESOLUTION))
        if not len(wide):
            return middles[steps]
        found = search(search.horizon * _on_circle(plane, middles[wide]))
        values = np.insert(values, wide + 1, found, axis=0)
        angles = np.insert(angles, wide + 1, middles[wide])
    return None


def _read_normals(search: Search, plane: Floats, angles: Floats) -> Floats:
    """Near an edge, the value tells the position along the line, which is linear in the input."""
    bases = _RADIUS * _on_circle(plane, angles)
    tangents = 4 * _RESOLUTION * _RADIUS * _on_circle(plane, angles + np.pi / 2)
    edges = find_edges(search, bases, tangents)
    centres = bases + ((edges.low + edges.high) / 2)[:, None] * tangents
    tangents *= ((edges.high - edges.low) / 2)[:, None]
    middle = edges.share_of(search(centres)[:, None])
    before, after = np.hsplit(edges.shares - middle, 2)
    slope, bend = (after - before) / 2, (after + before) / 2
    smooth = ((np.abs(bend) < 0.02 * slope) & (slope < _EDGE_SHARE))[:, 0]
    edges = Edges(*(field[smooth] for field in edges))
    centres, tangents, middle, slope, bend = (
        field[smooth] for field in (centres, tangents, middle, slope, bend)
    )
    if not smooth.any():
        return centres
    # A step of this length along one input moves about as far as the whole tangent does.
    steps = (centres + np.linalg.norm(tangents, axis=1, keepdims=True)) - centres
    moves = (edges.share_of(search.stepped(centres, steps)) - middle) / slope
    normals = (moves - bend / slope * moves**2) / steps
    consistent = np.abs(np.einsum("ij,ij->i", normals, tangents) - 1) < 30 * DIRECTION_ERROR
    return (2 * slope * normals)[consistent]
