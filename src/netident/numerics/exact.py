"""Floats as exact numbers."""

from fractions import Fraction
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Floats

Fractions: TypeAlias = NDArray[np.object_]


def as_integers(values: Floats) -> Fractions:
    """Python integers that are `values` times one common power of two."""
    mantissas, exponents = np.frexp(values)
    shifts = exponents - exponents.min(initial=0)
    return np.ldexp(mantissas, 53).astype(np.int64).astype(object) << shifts.astype(object)


def as_fractions(values: Floats) -> Fractions:
    return np.asarray(np.frompyfunc(Fraction, 1, 1)(values))
