"""Networks as black boxes, evaluated without netident's own forward pass."""

import numpy as np


def black_box(network, dtype=np.float64):
    """A plain chain's function in `dtype`, with its answers returned as float64."""
    layers = [
        (layer.weights[index - 1].T.astype(dtype), layer.bias.astype(dtype), layer.activation.value)
        for index, layer in enumerate(network.layers)
    ]

    def function(rows):
        rows = rows.astype(dtype, copy=False)
        for weights, bias, activation in layers:
            rows = activation(rows @ weights + bias).astype(dtype, copy=False)
        return rows.astype(np.float64, copy=False)

    return function


def relative_error(found, function, points=None):
    """The largest difference over the outputs' spread, by default on standard normal points."""
    if points is None:
        points = np.random.default_rng(2**31).standard_normal((1000, found.n_inputs))
    expected = np.reshape(function(points), (len(points), -1))
    spread = expected.std(axis=0)
    return float((np.abs(found(points) - expected) / np.where(spread > 0, spread, 1)).max())


class Recorder:
    """Remembers every batch that a function was asked."""

    def __init__(self, function):
        self.function, self.batches = function, []

    def __call__(self, rows):
        self.batches.append(rows.copy())
        return self.function(rows)

    @property
    def rows(self):
        return np.concatenate(self.batches)


def misidentified(result, truth):
    """How many identified first-layer neurons lie over 0.1% from every true one."""

    def rows(network):
        layer = network.layers[0]
        whole = np.column_stack([layer.weights[-1], layer.bias])
        lengths = np.maximum(np.linalg.norm(whole, axis=1, keepdims=True), 1e-300)
        return whole / lengths if layer.activation.homogeneous else whole

    true = np.vstack([rows(truth), -rows(truth)])
    found = rows(result.network)[result.identified[0]] if result.identified else []
    return sum(np.linalg.norm(true - x, axis=1).min() > 1e-3 * np.linalg.norm(x) for x in found)
