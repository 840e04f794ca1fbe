"""Gauss-Newton on the scales and biases, which distance measures worst."""

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.recovery.search import Search, radii
from netident.recovery.shallow.layer import one_layer

_MAX_STEPS = 12
"""Convergence is quadratic, so more would not help."""
_DISTANT = 2.5
"""Standard deviations from the origin, beyond which few ordinary points meet a bend."""
_LEAST_SWEEP = 0.25
"""Ordinary points that move a preactivation less than this see too little of any bend."""
_LEAST_GAIN, _WORTHWHILE = 0.7, 100
"""A step must cut the misfit to this share, and leave a second-order error of over a hundredth."""
_LONGEST_STEP = 0.5
"""In a bias or the logarithm of a scale: a bend is nearly linear over that."""
_EXACT_BIAS, _NOISY_BIAS = 0.01, 1.0
"""How far off a bias may be, when it was read from exact answers and from coarse ones."""
_MISFIT_OVER_NOISE = 100
"""The errors of the directions, which stay as they are, leave about this much."""


def settle(search: Search, network: Network) -> Network:
    """Fit each neuron's scale and bias, and the constant, on points near the origin.

    The shape far away stays as it is: a kink keeps its slopes and a step its height.
    """
    from scipy.linalg import cho_factor, cho_solve

    (hidden, output), g = network.layers, network.layers[0].activation
    rows, outgoing, linear = hidden.weights[INPUT], output.weights[0], output.weights.get(INPUT)
    points = _points(search, rows, hidden.bias, outgoing)
    values = search(points)
    if linear is not None:
        values -= points @ linear.T
    weights = 1 / np.maximum(radii(points), 1.0)[:, None]
    heights, power = points @ rows.T, float(g.is_kink)

    def centred(columns: Floats) -> Floats:
        return (columns - np.average(columns, axis=0, weights=weights[:, 0] ** 2)) * weights

    def misfit(scales: Floats, biases: Floats) -> Floats:
        return values - (g.value(heights * scales + biases) / scales**power) @ outgoing.T

    # How far off a bias may be, which holds in place those that the points say little about.
    prior = _EXACT_BIAS if search.exact else _NOISY_BIAS
    scales, biases = np.ones(hidden.width), hidden.bias
    residual = centred(misfit(scales, biases))
    overlaps = np.tile(outgoing.T @ outgoing, (2, 2))
    for _ in range(_MAX_STEPS if hidden.width else 0):
        z = heights * scales + biases
        slopes = g.derivative(z)
        by_scale = slopes * (z - biases) - power * g.value(z)
        columns = centred(np.hstack([by_scale, slopes]) / np.tile(scales**power, 2))
        gram = (columns.T @ columns) * overlaps
        gram[np.diag_indices_from(gram)] *= 1 + 1e-12
        gram[np.diag_indices_from(gram)] += (_MISFIT_OVER_NOISE * search.noise / prior) ** 2
        pulls = np.sum(columns * np.tile(residual @ outgoing, 2), axis=0)
        factor = cho_factor(gram.T, overwrite_a=True, check_finite=False)
        stretch, shift = np.split(
            np.clip(cho_solve(factor, pulls, check_finite=False), -_LONGEST_STEP, _LONGEST_STEP), 2
        )
        before = np.linalg.norm(residual)
        for share in (1.0, 0.3, 0.1):
            trial = scales * np.exp(share * stretch), biases + share * shift
            if np.linalg.norm(left := centred(misfit(*trial))) < before:
                (scales, biases), residual = trial, left
                break
        after = np.linalg.norm(residual)
        second_order = before * np.abs([stretch, shift]).max()
        if after > _LEAST_GAIN * before or _WORTHWHILE * second_order < after:
            break
    left = misfit(scales, biases)
    constant = left[0] + np.average(left - left[0], axis=0, weights=weights[:, 0] ** 2)
    return one_layer(rows * scales[:, None], biases, g, outgoing / scales**power, constant, linear)


def _points(search: Search, rows: Floats, biases: Floats, outgoing: Floats) -> Floats:
    """A few equations per unknown, and a look inside each bend that ordinary points miss."""
    strengths = np.linalg.eigvalsh(outgoing @ outgoing.T)
    outputs = max(1.0, strengths.sum() ** 2 / max(np.sum(strengths**2), 1e-300))
    count = 32 + int(6 * len(rows) / outputs)
    points = search.sample(count) * np.resize([0.5, 1.0, 1.0, 2.0, 4.0], count)[:, None]
    lengths = np.linalg.norm(rows, axis=1)
    unseen = np.maximum(np.abs(biases), _LEAST_SWEEP) > _DISTANT * lengths
    distant = np.repeat(np.flatnonzero(unseen), 3)
    extra, rows = search.sample(len(distant)), rows[distant]
    moves = (
        np.resize([-1.0, 0.2, 1.5], len(distant)) - biases[distant] - np.sum(extra * rows, axis=1)
    )
    return np.vstack([points, extra + rows * (moves / lengths[distant] ** 2)[:, None]])
