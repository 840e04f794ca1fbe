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
