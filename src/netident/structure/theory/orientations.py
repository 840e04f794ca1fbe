"""Choosing which way each kink faces, so that little of a linear remainder is left.

Flipping kink `k` adds the matrix `outer(shifts[:, k], normals[k])` to the remainder.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netident.arrays import Bools, Floats
from netident.numerics.float64 import UNIT, sum_error
from netident.numerics.subset_sums import SubsetSearch, subset_sum

_MAX_EXPLICIT = 1 << 22
"""Entries of a subset-sum system that is written out: 32 MB."""
_SPARE_EQUATIONS = 16
"""Beyond one for each unknown, which keeps a random system well conditioned."""
_LEAST_PIVOT = 1e-5
"""The Gram matrix squares it, so below this under six digits of the solution would be left."""
_VANISHING = 16 * UNIT
"""Of the size of all terms. One this short may be only what a few roundings left of zero."""


@dataclass(frozen=True, eq=False)
class Flips:
    """Attributes:
    normals: Shape (n, d).
    shifts: Shape (p, n).
    remainder: Shape (p, d).
    tolerance: A remainder of this Frobenius norm counts as zero.
    """

    normals: Floats
    shifts: Floats
    remainder: Floats
    tolerance: float

    @cached_property
    def lengths(self) -> Floats:
        return np.linalg.norm(self.normals, axis=1) * np.linalg.norm(self.shifts, axis=0)

    @cached_property
    def size(self) -> float:
        """No remainder is larger than this."""
        return float(self.lengths.sum() + np.linalg.norm(self.remainder))

    @property
    def margin(self) -> float:
        """A remainder computed to be above this is truly above the tolerance."""
        terms = len(self.normals) + sum(self.remainder.shape)
        return self.tolerance + 4 * float(sum_error(np.array(self.size), terms))

    def left_by(self, flipped: Bools) -> Floats:
        return self.remainder + self.shifts[:, flipped] @ self.normals[flipped]

    def cancels(self, flipped: Bools) -> bool:
        return bool(np.linalg.norm(self.left_by(flipped)) <= self.tolerance)

    def modulo(self, basis: Floats) -> "Flips":
        """The problem in which the span of the orthonormal rows `basis` is free."""
        normals, remainder = (x - (x @ basis.T) @ basis for x in (self.normals, self.remainder))
        return Flips(normals, self.shifts, remainder, self.tolerance)

    def least_squares(self) -> tuple[Floats, Floats] | None:
        """Real amounts of each flip that leave least, and the factor of the terms' Gram matrix.

        None unless the terms are independent. The matrix of all terms is never formed.
        """
        from scipy.linalg import cho_solve

        if not 0 < len(self.normals) <= self.remainder.size:
            return None
        # Terms that vanish get an equation of their own, and stay as they are.
        live = self.lengths > _VANISHING * self.size
        scales = np.divide(1, self.lengths, out=np.zeros(len(live)), where=live)
        normals = self.normals * scales[:, None]
        gram = normals @ normals.T
        gram *= self.shifts.T @ self.shifts
        np.fill_diagonal(gram, 1.0)
        # SciPy's own threads would fight those that NumPy has just left spinning.
        try:
            factor = np.asarray(np.linalg.cholesky(gram).T, dtype=np.float64)
        except np.linalg.LinAlgError:
            return None
        if np.diag(factor).min() < _LEAST_PIVOT:
            return None
        pulls = np.einsum("ij,ij->i", self.shifts.T @ self.remainder, normals)
        return -scales * cho_solve((factor, False), pulls, check_finite=False), factor

    def are_independent(self) -> bool:
        """Whether the terms are linearly independent, by a margin beyond rounding."""
        from scipy.linalg.lapack import dtrtri

        if (fit := self.least_squares()) is None or self.lengths.min() <= _VANISHING * self.size:
            return False
        count = len(self.lengths)
        blur = count * sum_error(np.array(4.0), count + sum(self.remainder.shape))
        return bool(blur * np.sum(dtrtri(fit[1])[0] ** 2) < 1)

    def cancel(self, deadline: float, *, thorough: bool = True) -> SubsetSearch:
        """Find flips that leave no remainder."""
        if self.cancels(nothing := np.zeros(len(self.normals), dtype=bool)):
            return SubsetSearch(nothing)
        if (fit := self.least_squares()) is not None and (outcome := self._round(*fit)).settled:
            return outcome
        count, entries = len(self.normals), self.remainder.size
        if count * entries <= _MAX_EXPLICIT:
            terms = (self.shifts[:, None, :] * self.normals.T).reshape(entries, count)
            target = -self.remainder.ravel()
            return subset_sum(terms, target, self.tolerance, deadline, thorough=thorough)
        return self._cancel_sketch(deadline) if count**2 <= _MAX_EXPLICIT // 4 else SubsetSearch()

    def _round(self, amounts: Floats, factor: Floats) -> SubsetSearch:
        """Independent terms: a solution lies so near the real one that rounding finds it."""
        from scipy.linalg.lapack import dtrtri

        flipped = amounts > 0.5
        left = np.linalg.norm(self.left_by(flipped))
        if left <= self.tolerance:
            return SubsetSearch(flipped)
        if left <= self.margin:
            return SubsetSearch()
        leverage = np.linalg.norm(dtrtri(factor)[0], axis=1)
        solving = sum_error(np.array(self.size), len(amounts) + sum(self.remainder.shape))
        doubt = leverage * (
            self.margin + 8 * np.sqrt(len(amounts)) * np.linalg.norm(leverage) * solving
        )
        # A term too small to be placed can move the remainder by its own length at most.
        unplaced = self.lengths[4 * doubt >= self.lengths]
        return SubsetSearch(refuted=bool(left > self.margin + unplaced.sum()))

    def _cancel_sketch(self, deadline: float) -> SubsetSearch:
        """Solve a few random combinations of the equations."""
        rng = np.random.default_rng(0)
        count = len(self.normals) + _SPARE_EQUATIONS
        across, along = (rng.normal(size=(count, size)) for size in self.remainder.shape)
        terms = (across @ self.shifts) * (along @ self.normals.T) / np.sqrt(count)
        target = -np.einsum("ij,ij->i", across @ self.remainder, along) / np.sqrt(count)
        flipped = subset_sum(terms, target, 4 * self.tolerance, deadline).chosen
        return SubsetSearch(flipped if flipped is not None and self.cancels(flipped) else None)
