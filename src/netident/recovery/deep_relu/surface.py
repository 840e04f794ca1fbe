"""Points on the surface where a modelled neuron is zero. Nothing here asks the oracle."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.extremes import dots
from netident.recovery.hinges import Hinges

NEWTON_STEPS = 8
HORIZON = 1e7
"""Near-parallel surfaces meet far out. Beyond this, they are too close for that to matter."""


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
    limits = np.maximum(10 * size(points), HORIZON)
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
        done = (misfit < 1e-11 * sizes) & (steepness > 1e-16)
        arrivals.append(SurfacePoints(points[done], values[done], normals[done]))
        indices.append(moving[done])
        # A nearly flat piece would throw the point far past the piece that has the zero.
        step /= np.maximum(size(step) / ((3 if crossings is None else 30) * sizes), 1.0)[:, None]
        points = view.confine(points + step)
        going = ~done & (steepness > 1e-16) & (size(points) < limits[moving])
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
    distances = 10 ** rng.uniform(-2.5, 0.3, count) * size(near)
    near = near + distances[:, None] * rng.normal(size=near.shape) / (3 if view.bounded else 1)
    if not view.bounded:
        # Far out a surface is nearly a cone, so rescaling stays close to it.
        rescaled = rng.random(count) < 0.4
        sizes = FAR ** (2 * rng.random(count) ** 4) / size(near)
        near *= np.where(rescaled, sizes, 1.0)[:, None]
    return np.vstack([near, view.sample(count // 3)])
