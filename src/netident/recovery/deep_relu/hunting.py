"""Points at which a missed neuron is most likely to show.

A neuron is on in a half-space of the previous layer's activations. One that rarely switches cuts
off only a corner of the set that those activations reach, so the corners are the places to ask.
Random inputs seldom get there, but climbing on the candidate does, and costs no query.
"""

import numpy as np

from netident.arrays import Floats, row_batches
from netident.network import INPUT, Network
from netident.network.derivatives import backpropagate
from netident.recovery.deep_relu.atlas import Atlas
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.search import radii

POINTS_PER_LAYER = 1300
POINTS_PER_NEURON = 20
PAIRS_PER_NEURON = 4
TRIES_ALONE = 5
DAMPINGS = np.geomspace(1e-2, 1e-7, 6)
STEP_LENGTHS = np.geomspace(0.4, 0.02, 40)


def corner_points(view: View, network: Network) -> Floats:
    """Extreme points of the inputs and of each hidden layer's activations."""
    inputs = view.sample(POINTS_PER_LAYER // 2)
    depths = range(len(network.hidden))
    aimed = [aim(view, network, depth) for depth in depths for aim in (_climb, _isolate)]
    return np.vstack([np.sign(inputs) if view.bounded else inputs, *aimed])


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


def _climb(view: View, network: Network, depth: int) -> Floats:
    """Maximise random linear functions of one layer's activations."""
    layer, rng = network.layers[depth], view.rng
    count = POINTS_PER_LAYER + POINTS_PER_NEURON * layer.width
    # Activations are mostly positive, so it takes mostly negative weights to stay off.
    aims = rng.normal(size=(count, layer.width)) - rng.uniform(0, 1.5, (count, 1))
    points = view.sample(count)
    ceilings = np.where(rng.random(count) < 0.3, size(points), FAR)
    for length in STEP_LENGTHS:
        preactivations, _ = network.trace(points)
        seed = aims * layer.activation.derivative(preactivations[depth])
        ascent = backpropagate(network, preactivations, depth, seed)[INPUT]
        ascent *= (view.room(points) > 0) | (ascent * points < 0)
        points = points + ascent * (length * size(points) / (radii(ascent) + 1e-300))[:, None]
        if view.bounded:
            points = view.confine(points, 0.0)
        else:
            points /= np.maximum(size(points) / ceilings, 1.0)[:, None]
    return points


def _isolate(view: View, network: Network, depth: int) -> Floats:
    """Points where one neuron of a layer is on alone, or none is, by Gauss-Newton steps.

    These corners are the sharpest, and climbing misses them when the layer is ill-conditioned.
    """
    width = network.layers[depth].width
    signs = np.tile(2 * np.eye(width + 1, width) - 1, (TRIES_ALONE, 1))
    points = view.sample(len(signs))
    margins = size(points)[:, None] * np.where(signs > 0, 5.0, view.rng.uniform(0, 1, signs.shape))
    for batch in row_batches(len(signs), width * (width + view.dimension)):
        for damping in DAMPINGS:
            preactivations, _ = network.trace(points[batch])
            shortfall = margins[batch] - signs[batch] * preactivations[depth]
            # Neurons that are only just right are held where they are.
            seed = np.eye(width)[:, None, :] * (shortfall > -margins[batch].max(axis=1)[:, None])
            jacobians = backpropagate(network, preactivations, depth, seed)[INPUT].swapaxes(0, 1)
            gram = jacobians @ jacobians.mT + damping * np.eye(width)
            wanted = (np.maximum(shortfall, 0.0) * signs[batch])[..., None]
            moved = points[batch] + (jacobians.mT @ np.linalg.solve(gram, wanted))[..., 0]
            moved /= np.maximum(size(moved) / (10 * FAR), 1.0)[:, None]
            points[batch] = view.confine(moved, 0.0)
    return points
