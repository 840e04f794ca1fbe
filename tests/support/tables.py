"""Tables sampled from known networks, and fits compared with them."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def sample_table(function, n_inputs, n_rows, noise=0.0, rng=0):
    rng = np.random.default_rng([rng, n_rows])
    inputs = rng.standard_normal((n_rows, n_inputs))
    targets = np.reshape(function(inputs), (n_rows, -1))
    return inputs, targets + noise * rng.standard_normal(targets.shape)


def standard_scores(result, truth):
    """Each parameter's distance from the truth in standard errors, for one tanh or ReLU layer."""
    (hidden, output), (true_hidden, true_output) = result.network.layers, truth.layers
    found = np.c_[hidden.weights[-1], hidden.bias]
    true, outgoing = np.c_[true_hidden.weights[-1], true_hidden.bias], true_output.weights[0]
    if hidden.activation.homogeneous:
        lengths = np.linalg.norm(true[:, :-1], axis=1)
        true, outgoing = true / lengths[:, None], outgoing * lengths
    distances = np.linalg.norm([found[:, None] - true, found[:, None] + true], axis=3)
    rows, order = linear_sum_assignment(distances.min(axis=0))
    signs = 1 - 2 * distances.argmin(axis=0)[rows, order]
    scores = [
        (found - signs[:, None] * true[order])
        / np.c_[result.weight_errors[0], result.bias_errors[0]],
        (output.weights[0] - signs * outgoing[:, order]) / result.weight_errors[1],
        (output.bias - true_output.bias) / result.bias_errors[1],
    ]
    return np.concatenate([part.ravel() for part in scores])
