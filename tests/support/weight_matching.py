"""Git Re-Basin's weight matching (Ainsworth, Hayase and Srinivasa), as a reference for `align`."""

import numpy as np
from scipy.optimize import linear_sum_assignment

from netident.network import Network


def weight_matching(a, b, rng=0, max_sweeps=100):
    """Chain `b` with its hidden neurons permuted by coordinate ascent on the inner product."""
    rng = np.random.default_rng(rng)
    ours = [layer.weights[index - 1] for index, layer in enumerate(a.layers)]
    theirs = [layer.weights[index - 1] for index, layer in enumerate(b.layers)]
    biases = [layer.bias for layer in b.layers]
    for _ in range(max_sweeps):
        improved = False
        for k in rng.permutation(len(a.hidden)):
            scores = ours[k] @ theirs[k].T + ours[k + 1].T @ theirs[k + 1]
            scores += np.outer(a.layers[k].bias, biases[k])
            rows, order = linear_sum_assignment(scores, maximize=True)
            improved |= scores[rows, order].sum() > scores.trace() + 1e-12
            theirs[k], biases[k] = theirs[k][order], biases[k][order]
            theirs[k + 1] = theirs[k + 1][:, order]
        if not improved:
            break
    return Network.from_layers(theirs, biases, [layer.activation for layer in b.layers])


def weight_distance(a, b):
    """The Euclidean distance between all weights and biases of two networks of one shape."""
    total = 0.0
    for ours, theirs in zip(a.layers, b.layers, strict=True):
        total += ((ours.bias - theirs.bias) ** 2).sum()
        total += sum(((block - theirs.weights[s]) ** 2).sum() for s, block in ours.weights.items())
    return total**0.5
