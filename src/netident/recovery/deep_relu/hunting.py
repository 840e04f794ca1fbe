"""Points at which a missed neuron is most likely to show.

A neuron is on in a half-space of the previous layer's activations. One that rarely switches cuts
off only a corner of the set that those activations reach, so the corners are the places to ask.
Random inputs seldom get there, but climbing on the candidate does, and costs no query.
"""

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.network.derivatives import backpropagate
from netident.recovery.deep_relu.atlas import Atlas
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.view import FAR, View, size
from netident.recovery.search import radii

POINTS_PER_LAYER = 1400
POINTS_PER_NEURON = 20
PAIRS_PER_NEURON = 4
STEP_LENGTHS = np.geomspace(0.4, 0.02, 40)


def corner_points(view: View, network: Network) -> Floats:
    """Extreme points of the inputs and of each hidden layer's activations."""
    inputs = view.sample(POINTS_PER_LAYER // 2)
    climbed = [_climb(view, network, depth) for depth in range(len(network.hidden))]
    return np.vstack([np.sign(inputs) if view.bounded else inputs, *climbed])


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
