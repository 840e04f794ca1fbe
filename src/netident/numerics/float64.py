"""Bounds on the rounding of float64 sums."""

import numpy as np

from netident.arrays import Floats

UNIT = 2.0**-53
"""The largest relative error of one float64 operation."""
TINY = 2.0**-1000
"""More than everything that one sum can lose to underflow."""


def sum_error(size: Floats, terms: int) -> Floats:
    """The most that a sum of products is off by, in any order; `size` sums their magnitudes."""
    return (terms + 2) * (1 + 2.0**-20) * UNIT * size + TINY


def round_up(total: Floats, terms: int) -> Floats:
    """An upper bound on a computed sum of non-negative products. Zero stays zero."""
    return np.where(total == 0, 0.0, total + sum_error(total, terms + 2))
