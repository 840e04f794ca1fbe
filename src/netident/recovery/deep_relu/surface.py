"""Points on the surface where a modelled neuron is zero. Nothing here asks the oracle."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.sketch import Neuron, Sketch, hinges
from netident.recovery.deep_relu.view import FAR, View, size

NEWTON_STEPS = 8
PHANTOM_ROUNDS = 3
MAX_PUSH = 10.0


def _dot(a: Floats, b: Floats) -> Floats:
    return np.einsum("nd,nd->n", a, b)[:, None]


class Crossings(NamedTuple):
    """For each point, a neuron of the sketch and the value that it should take there."""

    neurons: Ints
    values: Floats


def project(
    view: View, sketch: Sketch, neuron: Neuron, starts: Floats, crossings: Crossings | None = None
) -> tuple[Floats, Ints]:
    """Move each start onto the surface, and onto its crossing too, by Newton's method.

    Returns:
        The points that arrived, and the indices of their starts.
    """
    points = view.confine(starts).copy()
    limits = 10 * np.maximum(size(points), FAR)
    arrived = np.zeros(len(points), dtype=bool)
    moving = np.arange(len(points))
    for _ in range(NEWTON_STEPS):
        at = points[moving]
        values = sketch.values(at)
        heights, normals = sketch.evaluate(neuron, at, values)
        misfit = np.abs(heights)
        # Coordinates near a wall move less.
        ease = view.room(at) if view.bounded else 1.0
        steepness = _dot(normals, ease * normals) + 1e-12
        step = -heights[:, None] * ease * normals / steepness
        if crossings is not None:
            chosen = np.eye(sketch.count)[crossings.neurons[moving]]
            excess = _dot(values, chosen) - crossings.values[moving, None]
            across = sketch.gradients(values, chosen)
            along = ease * (across - normals * _dot(across, ease * normals) / steepness)
            step -= along * (excess + _dot(across, step)) / (_dot(across, along) + 1e-12)
            misfit += np.abs(excess[:, 0])
        done = misfit < 1e-9 * size(at)
        points[moving] = view.confine(at + step)
        arrived[moving[done]] = True
        moving = moving[~done & (size(at) < limits[moving])]
        if not len(moving):
            break
    kept = np.flatnonzero(arrived & (size(points) < limits))
    return points[kept], kept


def without_phantoms(view: View, sketch: Sketch, evidence: Evidence) -> Neuron:
    """The fitted neuron, with its open hinges set so that it does not switch beyond them.

    The surface never reached those hinges, so the neuron keeps one sign on and past them. Its
    values there make no difference to what the network can compute, but a zero would add a kink.
    """
    neuron = evidence.fit(sketch).neuron
    for _ in range(PHANTOM_ROUNDS if evidence.open.any() else 0):
        starts = scatter(view, evidence.points, 1000)
        phantoms, _ = project(view, sketch, neuron, starts)
        phantoms = phantoms[evidence.beyond(sketch.values(phantoms)).any(axis=1)]
        if not len(phantoms):
            break
        points = view.confine(np.vstack([starts, phantoms, scatter(view, phantoms, 1000)]))
        values = sketch.values(points)
        depths = hinges(values, neuron.sides)[:, evidence.open]
        heights = sketch.evaluate(neuron, points, values)[0]
        # Just past a hinge the sign is still known. Hinges lie on both sides of the surface.
        shallow = np.where(depths > 0, depths / size(points)[:, None], np.inf)
        signs = np.sign(np.sign(heights)[np.argsort(shallow, axis=0)[:15]].sum(axis=0))
        bends = neuron.bends.copy()
        for sign in (1, -1):
            total = depths[:, signs == sign].sum(axis=1)
            ratios = sign * heights[total > 0] / total[total > 0]
            push = np.clip(-2 * ratios.min(initial=0), 0.0, MAX_PUSH)
            bends[evidence.open] += sign * push * (signs == sign)
        neuron = neuron._replace(bends=bends)
    return neuron


def scatter(view: View, anchors: Floats, count: int) -> Floats:
    """Starting points at all distances from the anchors, and a quarter from anywhere."""
    rng = view.rng
    near = anchors[rng.integers(len(anchors), size=count)]
    distances = 10 ** rng.uniform(-2.5, 0.3, count) * size(near)
    near = near + distances[:, None] * rng.normal(size=near.shape) / (3 if view.bounded else 1)
    if not view.bounded:
        # Far out a surface is nearly a cone, so rescaling stays close to it.
        rescaled = rng.random(count) < 0.4
        sizes = FAR ** (rng.random(count) ** 2) / size(near)
        near *= np.where(rescaled, sizes, 1.0)[:, None]
    return np.vstack([near, view.sample(count // 3)])
