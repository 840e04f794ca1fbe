"""Measuring how precisely the function answers."""

from collections.abc import Callable

import numpy as np

from netident.arrays import Floats
from netident.network import FLOAT32, FLOAT64

SITES = 4
"""One may hold a kink, and the other three still give the noise within a factor of two."""

# Uneven, so that the rounding errors of the samples do not fall into a pattern.
_OFFSETS = np.array([-1.0, -0.57, -0.23, 0.11, 0.62, 0.97])
_MISFIT = np.linalg.svd(np.vander(_OFFSETS, 3))[0][:, 3:].T
_OUTLIER = 1000.0
"""A site whose variance is this far above the next one's has a kink or a step in it."""
_LENGTHS = (2e-6, 2e-4, 2e-2)
"""Of a stretch. On the first, the cubic term of a smooth function is below float64 rounding."""
FEW_VALUES = 8
"""So few different numbers may all fit float32 because they are labels or constants."""


def rounding_of(values: Floats) -> float:
    """The unit roundoff of `values`, which may be float32 numbers in a float64 array."""
    with np.errstate(over="ignore"):
        single = (values.astype(np.float32) == values).all()
    # Whole numbers and the like fit float32 whatever computed them.
    return FLOAT32.relative if single and len(np.unique(values)) > FEW_VALUES else FLOAT64.relative


def deviations(values: Floats) -> Floats:
    """Of each output. The mean of equal values is rounded, which would give a constant some."""
    return np.asarray((values - values[0]).std(axis=0))


def decimal_step(values: Floats, rounding: float) -> float:
    """The last decimal place, if `values` have been rounded to a few; otherwise zero."""
    if len(np.unique(values)) <= FEW_VALUES:
        return 0.0
    # Within two digits of their own precision, any numbers would pass.
    for places in range(1, int(-np.log10(rounding)) - 1):
        if np.allclose(values.round(places), values, rtol=2 * rounding, atol=0):
            return 10.0**-places
    return 0.0


def measure_noise(
    function: Callable[[Floats], Floats], sites: Floats, directions: Floats
) -> Floats:
    """Each output's standard deviation about a parabola, on a tiny stretch at each site."""
    for length in _LENGTHS:
        points = sites[:, None] + length * _OFFSETS[:, None] * directions[:, None]
        values = function(points.reshape(-1, sites.shape[1])).reshape(*points.shape[:2], -1)
        # Coarsely rounded answers repeat along too short a stretch, and so look exact.
        if (np.diff(values, axis=1) != 0).all(axis=1).any():
            break
    else:
        return np.zeros(values.shape[2])
    scatter = np.mean((_MISFIT @ (values - values[:, :1])) ** 2, axis=1)
    usual = scatter <= _OUTLIER * np.sort(scatter, axis=0)[-2]
    # Where an output is flat it shows no noise, and a lone site on a slope is no outlier for that.
    sloping = (np.diff(values, axis=1) != 0).all(axis=1)
    usual |= sloping & (np.sum(np.ptp(values, axis=1) > 0, axis=0) == 1)
    return np.sqrt(np.sum(scatter * usual, axis=0) / usual.sum(axis=0))
