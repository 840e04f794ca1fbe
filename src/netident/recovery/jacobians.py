"""Jacobians by long steps, each checked against steps in other directions."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.search import Search

Straighten: TypeAlias = Callable[[Ints, Floats], Floats]
"""Given indices of points and (n, k, n_outputs) values near them, values that are linear."""

_CHECKS = 1
"""One step along all inputs at once shows a kink that any of the others crossed."""
_CHECK_LENGTH = 0.3
"""Of a step: the check must cross no kink itself."""
_ATTEMPTS = 4
"""Each with steps an eighth as long, which costs about a digit."""
_BENT, _WORTH_REPEATING = 5.0, 20.0
"""Sigmas of the check. Between the two, a kink costs fewer digits than shorter steps would."""


class Jacobians(NamedTuple):
    """The affine map around each of n points.

    Attributes:
        matrices: (n, n_outputs, n_inputs).
        errors: (n,) expected error of one output, one standard normal step away.
    """

    points: Floats
    values: Floats
    matrices: Floats
    errors: Floats


def measure_jacobians(
    search: Search,
    points: Floats,
    steps: Floats,
    *,
    straighten: Straighten | None = None,
    noise: Floats | None = None,
) -> Jacobians:
    """Measure around `points` with positive `steps` of shape (n, n_inputs) or (n, 1).

    Where the function turns out not to be linear over the steps, shorter ones are tried.

    Args:
        straighten: Applied to the values before differences are taken.
        noise: Of each point's straightened values.
    """
    count, size = points.shape
    everything = np.arange(count)
    straighten = straighten or (lambda _, values: values)
    values = search(points)
    noise = search.noise_at(points, values) if noise is None else noise
    values = straighten(everything, values[:, None])[:, 0]
    steps = steps * search.rng.choice([-1.0, 1.0], points.shape)
    if search.box is not None:
        steps = np.clip(steps, -1, 1)
        steps = np.where(np.abs(points + steps) > 1, -steps, steps)
    matrices = np.zeros((count, values.shape[1], size))
    errors = np.full(count, np.inf)

    pending = everything
    for _ in range(_ATTEMPTS):
        base, centre = points[pending], values[pending, None]
        step = (base + steps[pending]) - base
        step[step == 0] = np.spacing(base[step == 0])
        shares = search.rng.choice([-1.0, 1.0], (len(base), _CHECKS, size))
        shares *= _CHECK_LENGTH / np.sqrt(size)
        if search.box is not None:
            outside = np.abs(base[:, None] + shares * step[:, None]) > 1
            shares[outside] *= -1
        changes = straighten(pending, search.stepped(base, step)) - centre
        checks = search((base[:, None] + shares * step[:, None]).reshape(-1, size))
        checks = straighten(pending, checks.reshape(len(base), _CHECKS, -1)) - centre

        spread = np.hypot(1, 1 - shares.sum(axis=2))[..., None]
        mismatch = np.sqrt(np.mean(((checks - shares @ changes) / spread) ** 2, axis=(1, 2)))
        bent = ~(mismatch <= _BENT * noise[pending])
        blur = np.where(bent, np.nan_to_num(mismatch, nan=np.inf) / _CHECK_LENGTH, noise[pending])
        error = blur * np.sqrt(2 * np.sum(step**-2, axis=1))
        better = error < errors[pending]
        matrices[pending[better]] = (changes / step[..., None])[better].swapaxes(1, 2)
        errors[pending[better]] = error[better]
        pending = pending[
            bent & better & (mismatch > _WORTH_REPEATING * noise[pending]) | ~np.isfinite(error)
        ]
        if not 0 < len(pending) <= search.affordable(size + _CHECKS):
            break
        steps[pending] /= 8
    return Jacobians(points, values, matrices, errors)
