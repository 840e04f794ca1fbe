"""Where a smooth neuron that is steep enough to imitate a kink or a step differs from one."""

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.recovery.extremes import dots

SHARP = 30.0
"""The length of a row. Over 1 in 20 ordinary points lie in the bend of a shorter one."""
ORDINARY = 3.0
"""The distance of a hyperplane up to which it counts. Further out, a greater error is allowed."""
HEIGHTS = np.array([-0.7, 0.7])
"""Preactivations at which every smooth activation is far from its kink or step."""


def in_sharp_bends(candidate: Network, rng: np.random.Generator) -> Floats:
    """Two points for each such neuron of the first layer."""
    layer = candidate.layers[0]
    rows, lengths = layer.weights[INPUT], np.linalg.norm(layer.weights[INPUT], axis=1)
    if not candidate.hidden or layer.activation.piecewise_linear:
        return rows[:0]
    chosen = np.flatnonzero((lengths > SHARP) & (np.abs(layer.bias) < ORDINARY * lengths))
    heights, chosen = np.tile(HEIGHTS, len(chosen)), chosen.repeat(len(HEIGHTS))
    points = rng.normal(size=(len(chosen), candidate.n_inputs))
    moves = (heights - layer.bias[chosen] - dots(points, rows[chosen])) / lengths[chosen] ** 2
    return points + moves[:, None] * rows[chosen]
