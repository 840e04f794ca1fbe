"""Deep ReLU networks trained as people train them: controllers and classifiers, with Adam."""

import warnings

import numpy as np

import netident as ni
from benchmarks.harness import require

CONTROLLERS = [
    (2, 16, 16),
    (3, 32, 32),
    (4, 64, 32),
    (6, 24, 24, 24),
    (8, 64, 64),
    (4, 12, 12, 12, 12),
]
"""Inputs, then hidden widths."""
CLASSIFIERS = [
    ("digits", 32, 16),
    ("digits", 16, 16, 16, 16, 16, 16),
    ("breast_cancer", 24, 12),
    ("wine", 20, 20, 20),
]
COUNT = 2 * (len(CONTROLLERS) + len(CLASSIFIERS))
"""Each layout without weight decay, and with it."""


def trained(index, seed):
    """Network `index` of `COUNT`. The seed chooses the control law, the start and the batches."""
    kind, decay = divmod(index, 2)
    rng = np.random.default_rng([seed, index])
    if kind < len(CONTROLLERS):
        size, *widths = CONTROLLERS[kind]
        return train("MLPRegressor", *control_task(size, rng), widths, decay, rng)
    name, *widths = CLASSIFIERS[kind - len(CONTROLLERS)]
    X, y = getattr(require("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9)
    return train("MLPClassifier", X, y, widths, decay, rng)


def narrow_classifier(seed):
    """784-8x8-1, which tells odd digits from even ones."""
    rng = np.random.default_rng([seed, COUNT])
    X, y = large_digits(rng)
    return train("MLPClassifier", X, y % 2, (8,) * 8, 0, rng)


def large_digits(rng):
    """scikit-learn's digits, enlarged to 784 pixels, moved and speckled."""
    X, y = require("sklearn.datasets").load_digits(return_X_y=True)
    images = np.pad(np.kron(X.reshape(-1, 8, 8) / 16, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)])
    images = np.array([np.roll(x, rng.integers(-2, 3, 2), axis=(0, 1)) for x in images])
    return images.reshape(len(y), -1) + 0.1 * rng.normal(size=(len(y), 784)), y


def control_task(size, rng):
    """States, and a saturated feedback law with a gravity term, for one or two actuators."""
    X = rng.uniform(-2, 2, (2000, size))
    gains, gravity = rng.normal(size=(2, size, 1 + (size > 3))) / np.sqrt(size)
    return X, np.squeeze(np.tanh(2 * X @ gains) + np.sin(X) @ gravity / 2)


def train(kind, X, y, widths, decay, rng, epochs=100):
    # scikit-learn divides its penalty by the batch size, so this is a weight decay of 1e-4.
    model = getattr(require("sklearn.neural_network"), kind)(
        hidden_layer_sizes=widths,
        alpha=0.01 * decay,
        batch_size=100,
        learning_rate_init=3e-3,
        max_iter=epochs,
        n_iter_no_change=epochs,
        random_state=int(rng.integers(2**31)),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.fit(X, y)
    # Stored in float32, as models are.
    weights, biases = ([np.float32(x.T) for x in xs] for xs in (model.coefs_, model.intercepts_))
    return ni.Network.from_layers(weights, biases, "relu")
