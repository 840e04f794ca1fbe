"""Where a ratio of two piecewise-linear functions is largest. Nothing here asks the oracle.

Ratios treat near and far alike: `a / b > t` wherever the neuron `a - t * b` is on.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints, row_batches
from netident.recovery.hinges import Hinges
from netident.recovery.search import radii

STEP_LENGTHS = np.geomspace(0.5, 0.01, 20)
"""Over the size of the point. The last step of the way is left to `to_vertices`."""
MOMENTUM = 0.5
"""Cancels the part of the gradient that changes sign across a ridge."""
GENERATIONS = 60
"""Enough to follow a ridge into a wedge that one random input in a million falls in."""
FARTHEST = 1e4
"""The radius that stands for infinity: biases move a neuron's surface by 0.01% there."""
LEAST_COST = 1e-3
"""Below any true one. Rounding can cancel a cost altogether, in float32 or beside huge weights."""
CANCELLED = 1e-10
"""Of a unit vector: what rounding leaves of it after a dozen projections."""


def dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("ni,ni->n", a, b)


class Ratios(NamedTuple):
    """`gains . features / costs . features`, one for each row of gains.

    Costs are positive everywhere. One row of them may serve all ratios.
    """

    gains: Floats
    costs: Floats

    def at(self, features: Floats) -> Floats:
        """Each ratio at its own point."""
        return dots(self.gains, features) / np.maximum(dots(self.costs, features), LEAST_COST)

    def take(self, rows: Ints | slice) -> "Ratios":
        return Ratios(self.gains[rows], self.costs if len(self.costs) == 1 else self.costs[rows])

    def table(self, features: Floats) -> Floats:
        """Each ratio at every point."""
        costs = self.costs @ features.T
        np.maximum(costs, LEAST_COST, out=costs)
        if len(costs) == 1:
            return self.gains @ (features.T / costs)
        return np.divide(self.gains @ features.T, costs, out=costs)

    def ascent(self, hinges: Hinges, values: Floats, heights: Floats) -> Floats:
        """Affine functions that rise where the ratios rise above `heights`."""
        return hinges.gradients(values, self.gains - heights[:, None] * self.costs)


def climb(
    hinges: Hinges,
    ratios: Ratios,
    points: Floats,
    strides: Floats,
    allowed: Callable[[Floats], Bools],
    *,
    bounded: bool,
) -> Floats:
    """The best point on each path of subgradient ascent, among those with `allowed` values.

    `network.ascent` takes signed steps in a box, which serves for witnesses. A wedge may lie at
    any distance and is too thin for those, so these follow the gradient and grow with the point.

    Args:
        strides: For each path, a factor on the lengths of its steps.
    """
    best, record = points.copy(), np.full(len(points), -np.inf)
    heading = np.zeros_like(points)
    for length in STEP_LENGTHS:
        values, features = hinges.evaluate(points)
        heights = ratios.at(features)
        better = (heights > record) & allowed(values)
        best[better], record[better] = points[better], heights[better]
        ascent = ratios.ascent(hinges, values, heights)[:, :-1]
        ascent = ascent if hinges.axes is None else ascent @ hinges.axes
        if bounded:
            ascent *= (np.abs(points) < 1) | (ascent * points < 0)
        heading *= MOMENTUM
        heading += ascent * (1 / (radii(ascent) + 1e-300))[:, None]
        points = points + (length * strides * np.hypot(1, radii(points)))[:, None] * heading
        points = np.clip(points, -1, 1, out=points) if bounded else _within_reach(points)
    return best


def evolve(
    height: Callable[[Floats], Floats], points: Floats, rng: np.random.Generator, *, bounded: bool
) -> Floats:
    """Differential evolution of several populations, which follows ridges that stall a climb.

    Args:
        height: Of all points, population by population.
        points: (populations, members, dimension).
    """
    count, members, dimension = points.shape
    points = points.reshape(-1, dimension)
    # On the sphere of homogeneous coordinates, near and far points are steps of a like size apart.
    now = np.column_stack([points, np.ones(len(points))])
    now = now if bounded else _unit(now)
    record, own = height(points), np.repeat(np.arange(count) * members, members)
    for _ in range(GENERATIONS):
        a, b, c, d = own + rng.integers(members, size=(4, len(own)))
        leader = np.where(record[c] > record[d], c, d)
        pull, spread = rng.random((2, len(own), 1))
        trial = now + pull * (now[leader] - now) + (0.3 + 0.7 * spread) * (now[a] - now[b])
        if bounded:
            trial = np.clip(trial, -1, 1)
        else:
            trial = _unit(trial)
            trial[:, -1] = np.maximum(trial[:, -1], 1 / FARTHEST)
        heights = height(trial[:, :-1] / trial[:, -1:])
        better = heights > record
        now[better], record[better] = trial[better], heights[better]
    return now[:, :-1] / now[:, -1:]


def to_vertices(
    hinges: Hinges, ratios: Ratios, points: Floats, inset: Floats, *, bounded: bool
) -> Floats:
    """From each point, go uphill to a vertex of its linear region, which may lie at infinity.

    Args:
        inset: For each point, the share of the way that it stops short.
    """
    dimension = hinges.dimension
    # In homogeneous coordinates a region is a cone, and infinity is one more of its walls.
    walls = np.eye(1, dimension + 1, dimension)
    if bounded:
        walls = walls + np.vstack([sign * np.eye(dimension, dimension + 1) for sign in (1, -1)])
    found = np.empty_like(points)
    for batch in row_batches(len(points), (hinges.count + len(walls)) * dimension, 1 << 17):
        values, features = hinges.evaluate(points[batch])
        own = ratios.take(batch)
        faces = hinges.pieces(values) * np.where(values > 0, 1.0, -1.0)[..., None]
        faces = np.hstack([faces, np.broadcast_to(walls, (len(faces), *walls.shape))])
        start = features[:, : dimension + 1]
        vertex = _shoot(faces, start, own.ascent(hinges, values, own.at(features)))
        vertex += inset[batch, None] * (start - vertex)
        found[batch] = vertex[:, :-1] / np.maximum(vertex[:, -1:], 1e-100)
    return np.clip(found, -1, 1) if bounded else _within_reach(found)


def _shoot(faces: Floats, start: Floats, heading: Floats) -> Floats:
    """Move within the cones `faces @ y >= 0`, keeping to each face that is met."""
    rows, point = np.arange(len(start)), start.copy()
    slack = np.maximum((faces @ point[..., None])[..., 0], 0.0)
    # The faces add up to a function that is positive on the cone. Held fixed, it bounds the way.
    normal, held = np.ones(faces.shape[1]) @ faces, np.empty((*start.shape, start.shape[1]))
    for met in range(start.shape[1] - 1):
        before = held[:, :met]
        held[:, met] = normal = _unit(normal - (normal[:, None] @ before.mT @ before)[:, 0])
        heading = _unit(heading - dots(heading, normal)[:, None] * normal)
        closing = (faces @ -heading[..., None])[..., 0]
        # Faces already met have a rate of zero, up to rounding.
        urgency = closing / (slack + 1e-200) * (closing > 10 * CANCELLED)
        first = urgency.argmax(axis=1)
        soonest = urgency[rows, first, None]
        time = (soonest > 0) / np.maximum(soonest, 1e-200)
        point += time * heading
        slack, normal = np.maximum(slack - time * closing, 0.0), faces[rows, first]
    return point


def _unit(vectors: Floats) -> Floats:
    """Zero for a vector that is only what rounding left of a cancellation."""
    lengths = np.sqrt(dots(vectors, vectors))[:, None]
    return vectors / np.where(lengths > CANCELLED, lengths, np.inf)


def _within_reach(points: Floats) -> Floats:
    return points / np.maximum(radii(points) / FARTHEST, 1.0)[:, None]
