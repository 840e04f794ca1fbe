"""Points on both sides of each modelled surface."""

import numpy as np

from netident.arrays import Floats
from netident.recovery.deep_relu.atlas import Atlas
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.view import View, size

PAIRS_PER_NEURON = 4


def boundary_points(view: View, atlas: Atlas) -> Floats:
    """Pairs of points across each modelled surface, first of all where it was never located."""
    found = [np.empty((0, view.dimension))]
    for neuron, evidence in zip(atlas.neurons, atlas.evidence, strict=True):
        starts = scatter(view, evidence.points, 1000 if evidence.open.any() else 20)
        points, _ = project(view, atlas.sketch, neuron, starts)
        untested = evidence.beyond(atlas.sketch.values(points)).any(axis=1)
        points = np.vstack([points[untested][-5 * PAIRS_PER_NEURON :], points[-PAIRS_PER_NEURON:]])
        shifts = 0.01 * size(points)[:, None] * view.directions(len(points))
        found += [points - shifts, points + shifts]
    return view.confine(np.vstack(found), 0.0)
