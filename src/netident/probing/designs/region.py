"""Where a network does something, judged from the neurons that read its input."""

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Box, Network

# Weight decay leaves columns near zero, which must not send their inputs towards infinity.
_MAX_STRETCH = 2.0**12
_RIDGE = 1e-2
"""Nearly parallel neurons meet far away, and must not pull the centre there."""


def power_of_two(sizes: Floats) -> Floats:
    """The least power of two above each size. Scaling by it rounds nothing."""
    return np.ldexp(1.0, np.frexp(sizes)[1])


def active_region(weights: Floats, biases: Floats) -> Box:
    """A box over which the preactivations `weights @ x + biases` vary by about one, around zero."""
    n_inputs = weights.shape[1]
    if not weights.any():
        return Box(-np.ones(n_inputs), np.ones(n_inputs))
    columns = np.abs(weights).max(axis=0)
    units = 1 / np.maximum(columns, np.median(columns[columns > 0]) / _MAX_STRETCH)
    reading = weights.any(axis=1)
    scaled, biases = weights[reading] * units, biases[reading]
    left, values, right = np.linalg.svd(scaled, full_matrices=False)
    centre = -(biases @ left * values / (values**2 + _RIDGE * np.mean(values**2))) @ right
    squares = scaled**2 + 1e-30
    needed = (1 + (scaled @ centre + biases) ** 2) / squares.sum(axis=1)
    radius = np.sqrt(3 * needed @ squares / squares.sum(axis=0))
    return Box((centre - radius) * units, (centre + radius) * units)


def input_layer(network: Network) -> tuple[Floats, Floats]:
    """The weights and biases of the first layer that reads the input."""
    for layer in network.layers:
        if INPUT in layer.weights:
            return layer.weights[INPUT], layer.bias
    return np.zeros((0, network.n_inputs)), np.zeros(0)
