"""Points on the surface where a modelled neuron is zero. Nothing here asks the oracle."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.extremes import dots
from netident.recovery.hinges import Hinges

NEWTON_STEPS = 8
"""One is enough within the right linear piece. Points that need more mostly cycle."""
HORIZON = 1e7
"""Near-parallel surfaces meet far out. Beyond this, they are too close for that to matter."""

ARRIVED = 1e-11
"""Over the size of the point. A step within the right piece leaves only rounding errors."""
FLAT = 1e-16
"""A squared gradient that is rounding only."""
LONGEST_STEP = 3, 30
"""Over the size of the point, since a nearly flat piece would throw it far past the zero. Two
surfaces meet further out than one is found."""
SCATTER_DIGITS = -2.5, 0.3
"""Starts move by ten to these powers of their size: from within a piece to across all."""
IN_BOX = 3
"""Shortens the moves, most of which would otherwise end on a wall."""
RESCALED = 0.4
"""The share of starts that move along their ray. Far out a surface is nearly a cone."""
RUNAWAY = 10
"""A point that has grown this much, and is past the horizon, is not going to arrive."""


class SurfacePoints(NamedTuple):
    """Points, with the base's preactivations and the modelled neuron's gradient at each."""

    points: Floats
    values: Floats
    normals: Floats

    def take(self, index: np.ndarray | slice) -> "SurfacePoints":
        return SurfacePoints(*(field[index] for field in self))


def project(
    view: View, base: Hinges, rows: Floats, starts: Floats, crossings: Floats | None = None
) -> tuple[SurfacePoints, Ints]:
    """Move each start to where a neuron is zero, by Newton's method.

    Args:
        rows: The neuron's weights on the features of `base`: one row, or one for each start.
        crossings: For each start, the weights of a second neuron that should be zero too.

    Returns:
        The points that arrived, and the indices of their starts.
    """
    points, moving = view.confine(starts), np.arange(len(starts))
    limits = np.maximum(RUNAWAY * size(points), HORIZON)
    rows = np.broadcast_to(rows, (len(points), rows.shape[-1]))
    arrivals, indices = [], []
    for _ in range(NEWTON_STEPS):
        values, features = base.evaluate(points)
        own = rows[moving] if rows.strides[0] else rows[: len(moving)]
        heights, normals = dots(own, features), base.gradients(values, own)[:, :-1]
        ease, sizes = view.ease(points), size(points)
        steepness = dots(normals, ease * normals) + 1e-30
        step, misfit = -(heights / steepness)[:, None] * ease * normals, np.abs(heights)
        if crossings is not None:
            excess = dots(crossings[moving], features)
            across = base.gradients(values, crossings[moving])[:, :-1]
            along = ease * (across - normals * (dots(across, ease * normals) / steepness)[:, None])
            step -= along * ((excess + dots(across, step)) / (dots(across, along) + 1e-30))[:, None]
            misfit += np.abs(excess)
        done = (misfit < ARRIVED * sizes) & (steepness > FLAT)
        arrivals.append(SurfacePoints(points[done], values[done], normals[done]))
        indices.append(moving[done])
        step /= np.maximum(size(step) / (LONGEST_STEP[crossings is not None] * sizes), 1.0)[:, None]
        points = view.confine(points + step)
        going = ~done & (steepness > FLAT) & (size(points) < limits[moving])
        points, moving = points[going], moving[going]
        if not len(moving):
            break
    order = np.argsort(arrived := np.concatenate(indices))
    return SurfacePoints(*map(np.concatenate, zip(*arrivals, strict=True))).take(order), arrived[
        order
    ]


def scatter(view: View, anchors: Floats, count: int) -> Floats:
    """Starting points at all distances from the anchors, and then a third as many from anywhere."""
    rng = view.rng
    near = anchors[rng.integers(len(anchors), size=count)]
    distances = 10 ** rng.uniform(*SCATTER_DIGITS, count) * size(near)
    near = near + distances[:, None] * rng.normal(size=near.shape) / (IN_BOX if view.bounded else 1)
    if not view.bounded:
        rescaled = rng.random(count) < RESCALED
        # Most go near the origin, and a few to where near-parallel surfaces meet.
        sizes = FAR ** (2 * rng.random(count) ** 4) / size(near)
        near *= np.where(rescaled, sizes, 1.0)[:, None]
    return np.vstack([near, view.sample(count // 3)])
