"""How each channel of one model correlates with each of another, summed up batch by batch."""

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError


class Correlations:
    """Values are taken from those of the first sample, so that a large mean cancels nothing."""

    def __init__(self) -> None:
        self._count = 0
        self._origins: list[Floats] = []
        self._sums: list[Floats] = []

    def add(self, ours: Floats, theirs: Floats) -> None:
        """One row for each channel, and one column for each sample."""
        if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
            raise InputError("Some activations are not finite on this data. Remove rows with NaN.")
        self._origins = self._origins or [x[:, :1].copy() for x in (ours, theirs)]
        a, b = ours - self._origins[0], theirs - self._origins[1]
        sums = [a.sum(1), b.sum(1), (a * a).sum(1), (b * b).sum(1), a @ b.T]
        self._sums = list(map(np.add, self._sums, sums)) if self._sums else sums
        self._count += a.shape[1]

    @property
    def matrix(self) -> Floats:
        """Two constant channels count as alike, so that the dead pair off among themselves."""
        a, b, aa, bb, ab = (x / self._count for x in self._sums)
        ours, theirs = (np.sqrt(np.maximum(0, xx - x * x)) for x, xx in ((a, aa), (b, bb)))
        sizes, alike = np.outer(ours, theirs), np.outer(ours == 0, theirs == 0).astype(np.float64)
        return np.divide(ab - np.outer(a, b), sizes, out=alike, where=sizes > 0)
