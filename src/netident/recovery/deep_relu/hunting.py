"""Points at which a missed neuron is most likely to show.

A neuron is on in a half-space of the previous layer's activations. One that rarely switches cuts
off only a corner of the set that those activations reach, so the corners are the places to ask:
where the whole layer is off, where one neuron is on alone, and so on. Random inputs seldom get
there, but the candidate can be solved for such points without a query.
"""

import numpy as np

from netident.arrays import Floats, row_batches
from netident.network import INPUT, Network
from netident.network.derivatives import backpropagate
from netident.recovery.deep_relu.view import View, size

POINTS_PER_NEURON = 20
NEWTON_STEPS = 8


def corner_points(view: View, network: Network) -> Floats:
    """Points with extreme patterns of activity in each hidden layer."""
    found = [np.empty((0, view.dimension))]
    for depth, layer in enumerate(network.hidden):
        patterns = _patterns(view.rng, layer.width)
        for batch in row_batches(len(patterns), layer.width * (layer.width + view.dimension)):
            found.append(_reach(view, network, depth, patterns[batch]))
    return np.vstack(found)


def _patterns(rng: np.random.Generator, width: int) -> Floats:
    """Rows of 1 for on, -1 for off and 0 for either."""
    alone = 2 * np.eye(width) - 1
    count = (POINTS_PER_NEURON - 10) * width
    mixed = np.where(rng.random((count, width)) < rng.random((count, 1)) ** 2, 1.0, -1.0)
    single = np.eye(width)
    return np.vstack([*[alone] * 5, -alone, single, -single, -np.ones((2 * width, width)), mixed])


def _reach(view: View, network: Network, depth: int, patterns: Floats) -> Floats:
    """Damped Gauss-Newton steps towards each pattern, from random starts of all sizes."""
    points = view.sample(len(patterns))
    width = patterns.shape[1]
    margins = size(points)[:, None] * np.where(patterns > 0, 2.0, 0.05 * view.rng.random(patterns.shape))
    ceiling = 10 * size(points)
    for step in range(NEWTON_STEPS):
        preactivations, _ = network.trace(points)
        shortfall = np.maximum(margins - patterns * preactivations[depth], 0.0) * patterns
        seed = np.eye(width)[:, None, :] * (shortfall != 0)
        jacobians = backpropagate(network, preactivations, depth, seed)[INPUT].swapaxes(0, 1)
        ease = np.minimum(view.room(points) + 0.01, 1.0)[:, None, :]
        damping = 0.1 * 0.3**step if depth == 0 else 0.1 * 0.6**step
        gram = (jacobians * ease) @ jacobians.mT + damping * np.eye(width)
        points = points + ((jacobians * ease).mT @ np.linalg.solve(gram, shortfall[..., None]))[..., 0]
        points = view.confine(points / np.maximum(size(points) / ceiling, 1.0)[:, None], 0.0)
    return points
