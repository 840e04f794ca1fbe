"""Jacobians give biases only by a long extrapolation, so these are fitted to values near by."""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons

_STEPS, _LEAST_GAIN = 10, 1.3
"""Gauss-Newton is quadratic here, so a step that gains less has reached the other errors."""
_SLACK = 30.0
"""An offset's prior, over its normal's error: it was extrapolated from steps that much shorter."""
_UNEXPLAINED = 10
"""One part in this many of the misfit is taken to be noise, which damps the first steps."""


def settle_offsets(
    search: Search, neurons: Neurons, rest: Floats, reach: float
) -> tuple[Neurons, Floats]:
    """Gauss-Newton on the offsets and the constant of `rest`, which were measured at `reach`."""
    count = 60 + 12 * len(neurons) // min(search.n_outputs, 60)
    points = search.sample(count)
    if search.box is None:
        points *= np.resize([1.0, 2.0, 4.0], count)[:, None]
    values = search(points)
    noise = float(np.median(search.noise_at(points, values)))
    values -= points @ rest[:, :-1].T
    heights, outgoing = points @ neurons.normals.T, neurons.outgoing
    priors, overlaps = _SLACK * reach * neurons.relative_errors + 1e-15, outgoing @ outgoing.T

    def left_by(offsets: Floats) -> tuple[Floats, Floats]:
        left = values - np.maximum(heights + offsets, 0) @ outgoing
        return left - left.mean(axis=0), left.mean(axis=0)

    offsets = neurons.offsets
    left, constant = left_by(offsets)
    for _ in range(_STEPS):
        active, misfit = heights + offsets > 0, float(radii(left.ravel()))
        centred = active - active.mean(axis=0)
        gram = (centred.T @ centred) * overlaps + np.diag(
            (max(noise, misfit / _UNEXPLAINED) / priors) ** 2
        )
        trial = offsets + np.linalg.solve(gram, np.sum(centred * (left @ outgoing.T), axis=0))
        after = left_by(trial)
        if (gain := misfit / max(float(radii(after[0].ravel())), 1e-300)) > 1:
            offsets, (left, constant) = trial, after
        if gain < _LEAST_GAIN:
            break
    return replace(neurons, offsets=offsets), np.c_[rest[:, :-1], constant]
