"""Sums of products in float64 that report their own error, and zero when they made none."""

from typing import Any

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Floats, Ints, row_batches
from netident.numerics.float64 import TINY, UNIT, sum_error

_SPLITTER = 2.0**27 + 1
"""Veltkamp's constant, which cuts a float64 into halves whose products are exact."""
_UNDERFLOW = 2.0**-960
"""Below this, the error of a product may itself be too small for float64 to hold exactly."""
_MAX_COMPENSATED_PRODUCTS = 1 << 21
"""Compensated products cannot use BLAS, and take about twenty operations each."""


def abs_product(matrix: Floats, vector: Floats) -> Floats:
    """`|matrix| @ vector`, in pieces that stay in the processor's cache."""
    if matrix.size <= CACHE_ELEMENTS:
        return np.abs(matrix) @ vector
    batches = row_batches(len(matrix), len(vector), CACHE_ELEMENTS)
    return np.concatenate([np.abs(matrix[batch]) @ vector for batch in batches])


def two_sum(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The rounded sum, and exactly what the rounding lost (Knuth)."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _halves(a: Floats) -> tuple[Floats, Floats]:
    scaled = _SPLITTER * a
    high = scaled - (scaled - a)
    return high, a - high


def two_product(a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """The rounded product, and exactly what the rounding lost, barring underflow (Dekker)."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    lost = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    return product, lost


def underflow(product: Floats, factor: Floats) -> Floats:
    """What `two_product` may miss in a tiny product of `factor` and a number other than zero."""
    return TINY * ((np.abs(product) < _UNDERFLOW) & (factor != 0))


class Accumulator:
    """An array of running sums, kept to twice the working precision."""

    def __init__(self, start: Floats) -> None:
        self._total = np.array(start, dtype=np.float64)
        self._carry = np.zeros_like(self._total)
        self._lost = np.zeros_like(self._total)

    def add(self, a: Floats, b: Floats, where: Ints | slice = slice(None)) -> None:
        """Add `a * b` to the distinct rows `where`."""
        product, low = two_product(a, b)
        self._total[where], spilled = two_sum(self._total[where], product)
        spilled, first = two_sum(spilled, low)
        self._carry[where], second = two_sum(self._carry[where], spilled)
        self._lost[where] += np.abs(first) + np.abs(second) + underflow(product, a) * (b != 0)

    def result(self) -> tuple[Floats, Floats]:
        """The sums, and a bound on the error of each."""
        total, lost = two_sum(self._total, self._carry)
        return total, (np.abs(lost) + self._lost) * (1 + 2**20 * UNIT)


def add_rows(base: Floats, targets: Ints, rows: Floats, factors: Floats) -> tuple[Floats, Floats]:
    """`base` with each `factors[k] * rows[k]` added to row `targets[k]`, and its error."""
    order = np.argsort(targets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    sums = Accumulator(base)
    # Each turn takes one row of every target that has any left.
    for now in np.split(
        order[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1]
    ):
        sums.add(rows[now], factors[now, None], targets[now])
    return sums.result()


def add_product(base: Floats, left: Floats, right: Floats) -> tuple[Floats, Floats]:
    """`base + left @ right` and its error. Large products get a bound that is never zero."""
    if base.size * len(right) > _MAX_COMPENSATED_PRODUCTS:
        size = np.abs(base) + np.abs(left) @ np.abs(right)
        return base + left @ right, sum_error(size, len(right) + 1)
    sums = Accumulator(base)
    for column, row in zip(left.T, right, strict=True):
        sums.add(column[:, None], row)
    return sums.result()


def common_factor(rows: Floats) -> Floats:
    """For each row, the greatest odd divisor of its entries, scaled by a power of two into [1, 2).

    Dividing by it is exact, and leaves proportional rows differing by a power of two.
    """
    mantissas = np.ldexp(np.frexp(rows)[0], 53).astype(np.int64)
    divisors = np.maximum(np.gcd.reduce(mantissas, axis=1), 1)
    return 2 * np.frexp(divisors.astype(np.float64))[0]


def exact_matrix(matrix: Floats) -> Any:
    """A matrix of FLINT rationals with exactly these entries."""
    from flint import fmpq, fmpq_mat

    entries = [fmpq(*entry.as_integer_ratio()) for entry in matrix.ravel().tolist()]
    return fmpq_mat(*matrix.shape, entries)
