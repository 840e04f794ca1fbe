"""Making and checking pairs of networks."""

from dataclasses import replace

import numpy as np

from netident.network import Layer
from netident.network.intervals import forward_error


def edited(network, index, **changes):
    """The network with the weights, bias or activation of one layer replaced."""
    old, layers = network.layers[index], list(network.layers)
    parts = {"weights": old.weights, "bias": old.bias, "activation": old.activation, **changes}
    layers[index] = Layer(old.name, **parts)
    return replace(network, layers=tuple(layers))


def certain_gaps(a, b, points):
    """At each point, a gap that the exact functions are sure to reach."""
    errors = forward_error(a, points) + forward_error(b, points)
    return (np.abs(a(points) - b(points)) - errors).max(axis=1)


def assert_bound_holds(a, b, bound):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(120, a.n_inputs))
    points[::2] = np.sign(points[::2])
    points *= 10.0 ** rng.integers(-2, 5, (120, 1))
    assert (certain_gaps(a, b, points) <= bound * np.abs(points).max(axis=1, initial=1)).all()


def quantised(network, bits=8):
    """Round each matrix to whole multiples of a step, as integer inference does."""
    for index, layer in enumerate(network.layers):
        steps = {s: np.abs(w).max() / (2 ** (bits - 1) - 1) for s, w in layer.weights.items()}
        weights = {s: np.round(w / steps[s]) * steps[s] for s, w in layer.weights.items()}
        network = edited(network, index, weights=weights)
    return network


def perturbed(network, size, rng=0):
    """Add noise to every weight, in proportion to the spread of its matrix."""
    rng = np.random.default_rng(rng)
    for index, layer in enumerate(network.layers):
        weights = {
            s: w + size * w.std() * rng.normal(size=w.shape) for s, w in layer.weights.items()
        }
        network = edited(network, index, weights=weights)
    return network
