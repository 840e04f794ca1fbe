"""Points in wide cells, and the affine maps there."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.search import Search, radii
from netident.recovery.shallow.isolation import damped_inverse, isolate
from netident.recovery.shallow.neurons import Neurons

# Chosen for the widest cells in trained layers of 30 to 512 inputs.
_PUSHES, _HELD, _RELAXATION, _MOMENTUM = 40, 0.7, 0.7, 0.8
_WALL = 0.95
"""Leaves room in a box for a step towards either side."""
_DAMPING = 0.05
"""Hyperplanes within about the root of this angle are pushed away together."""
_ZOOM = 4.0
"""Hyperplanes whose distances are within this factor share one radius for their sites."""


class Sites(NamedTuple):
    """Attributes:
    maps: (n, n_outputs, n_inputs + 1): each Jacobian, with the map's value at zero beside it.
    errors: (n,) expected error of one output, one standard normal step away.
    """

    points: Floats
    maps: Floats
    errors: Floats

    @staticmethod
    def of(points: Floats, values: Floats, matrices: Floats, errors: Floats) -> Sites:
        intercepts = values[..., None] - matrices @ points[..., None]
        return Sites(points, np.concatenate([matrices, intercepts], axis=2), errors)

    def joined(self, other: Sites) -> Sites:
        return Sites(*map(np.concatenate, zip(self, other, strict=True)))


def clearances(neurons: Neurons, points: Floats) -> Floats:
    return np.abs(neurons.heights(points)).min(axis=1, initial=np.inf)


def wide_cells(search: Search, neurons: Neurons, count: int, radius: float) -> Floats:
    """Random points, pushed away from their nearest hyperplanes by least squares."""
    points = search.sample(count + count // 2) * (radius if search.box is None else _WALL)
    if not len(neurons):
        return points[:count]
    normals, lengths = neurons.normals, radii(points)
    inverse = damped_inverse(normals, _DAMPING)
    crowding = _RELAXATION * max(1.0, len(normals) / search.n_inputs)
    # A point can be held at a distance from about as many hyperplanes as it has coordinates.
    held = min(len(normals) - 1, max(1, int(_HELD * search.n_inputs)))
    best, widths = points.copy(), np.zeros(len(points))
    moves = np.zeros_like(points)
    for _ in range(_PUSHES):
        search.oracle.check_time()
        heights = neurons.heights(points)
        distances = np.abs(heights)
        better = distances.min(axis=1) > widths
        best[better], widths[better] = points[better], distances.min(axis=1)[better]
        goals = np.minimum(np.partition(distances, held, axis=1)[:, held], lengths)
        pushes = np.sign(heights) * np.maximum(goals[:, None] - distances, 0)
        moves = _MOMENTUM * moves + crowding * pushes @ inverse
        points = points + moves
        if search.box is None:
            points *= (lengths / radii(points))[:, None]
        else:
            points = points.clip(-_WALL, _WALL)
    return best[np.argsort(-widths / np.hypot(1, lengths))[:count]]


def straddling(search: Search, neurons: Neurons, chosen: Ints, radius: float) -> Floats:
    """A point on either side of each chosen hyperplane, and on one side of all others."""
    # The answers on a distant hyperplane are noisier, so its cells must be wider in proportion.
    distances = np.abs(neurons.offsets[chosen]) / radius if search.box is None else 0 * chosen
    zooms = _ZOOM ** np.floor(np.log(np.maximum(distances, 1)) / np.log(_ZOOM))
    return np.vstack(
        [_straddling(search, neurons, chosen[zooms == x], x * radius) for x in np.unique(zooms)]
    )


def _straddling(search: Search, neurons: Neurons, chosen: Ints, radius: float) -> Floats:
    points, margins = isolate(search, neurons.normals, neurons.offsets / radius, chosen)
    reach = np.minimum(margins / 2, np.maximum(radii(points), 1.0))
    across = np.maximum(reach, 1e-9)[:, None] * neurons.normals[chosen]
    sides = radius * np.vstack([points - across, points + across])
    return sides if search.box is None else search.box.clip(sides)


def measure_sites(search: Search, points: Floats, steps: Floats) -> Sites:
    """The steps are not checked: one that crosses a hyperplane shows in the fit."""
    steps = steps * search.rng.choice([-1.0, 1.0], points.shape)
    if search.box is not None:
        steps = steps.clip(-1, 1)
        steps = np.where(np.abs(points + steps) > 1, -steps, steps)
    values = search(points)
    matrices = ((search.stepped(points, steps) - values[:, None]) / steps[..., None]).swapaxes(1, 2)
    errors = search.noise_at(points, values) * np.sqrt(2 * np.sum(steps**-2.0, axis=1))
    return Sites.of(points, values, matrices, errors)
