"""One hidden ReLU layer, trained with Adam: near-parallel, faint and always-on neurons."""

import numpy as np

from benchmarks.harness import require
from benchmarks.training import control_task, train

CONTROLLERS = [(2, 32), (3, 64), (4, 200), (6, 48), (8, 128)]
"""Inputs and width."""
CLASSIFIERS = [("iris", 100), ("wine", 40), ("breast_cancer", 128), ("digits", 48), ("digits", 128)]
COUNT = 2 * (len(CONTROLLERS) + len(CLASSIFIERS))
"""Each layout without weight decay, and with it."""
TUNING_SEED, HELD_OUT_SEED = 1, 2


def trained_layer(index, seed):
    """Network `index` of `COUNT`. The seed chooses the control law, the start and the batches."""
    kind, decay = divmod(index, 2)
    rng = np.random.default_rng([seed, index])
    if kind < len(CONTROLLERS):
        size, width = CONTROLLERS[kind]
        return train("MLPRegressor", *control_task(size, rng), [width], decay, rng)
    name, width = CLASSIFIERS[kind - len(CONTROLLERS)]
    X, y = getattr(require("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9)
    return train("MLPClassifier", X, y, [width], decay, rng)
