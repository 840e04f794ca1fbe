"""What a tensor between two groups says about the order of one, given a soft order of the other.

Training gathers what it learns in a tensor's leading directions, and the rest is mostly the random
start. So wide tensors are cut to those directions once, and each use then costs next to nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats

_KEPT_SHARE, _FEWEST_KEPT = 1 / 8, 32
"""Directions for a group, by its width. More gave independent runs no lower loss barrier."""
_POWER_STEPS = 2
"""Of the search for those directions. After one, the barrier was a quarter higher."""


class Link(NamedTuple):
    """A's tensor and B's, with the axes (model, first group, all else, second group).

    Attributes:
        bases: For each group that was cut, each model's directions as orthonormal columns.
    """

    cores: Floats
    bases: tuple[Floats | None, Floats | None]

    @staticmethod
    def of(values: Sequence[Floats], first: Sequence[int], second: Sequence[int]) -> "Link":
        """`first` and `second` are the axes of the two groups."""
        shape = values[0].shape
        rest = [k for k in range(len(shape)) if k not in (*first, *second)]
        rows, columns = (math.prod(shape[k] for k in axes) for axes in (first, second))
        moved = [x.transpose(*first, *second, *rest) for x in values]
        stacked: np.ndarray = np.array(moved, np.float32)
        left, cores = _leading(stacked.reshape(2, rows, -1))
        rows = cores.shape[1]
        cores = cores.reshape(2, rows, columns, -1).swapaxes(1, 2)
        right, cores = _leading(cores.reshape(2, columns, -1))
        cores = np.ascontiguousarray(cores.swapaxes(1, 2))
        return Link(cores.reshape(2, rows, -1, cores.shape[-1]), (left, right))

    def scores(self, end: int, shares: Floats) -> Floats:
        """For the pairs of channels at this end, with B's at the other end mixed by `shares`."""
        if (bases := self.bases[1 - end]) is not None:
            shares = bases[0].T @ shares @ bases[1]
        ours, theirs = self.cores
        rows, _, columns = ours.shape
        if end == 0:
            mixed = theirs.reshape(-1, columns) @ shares.T
            scores = ours.reshape(rows, -1) @ mixed.reshape(rows, -1).T
        else:
            mixed = shares @ theirs.reshape(rows, -1)
            scores = ours.reshape(-1, columns).T @ mixed.reshape(-1, columns)
        return scores if (bases := self.bases[end]) is None else bases[0] @ scores @ bases[1].T


def _leading(matrices: Floats) -> tuple[Floats | None, Floats]:
    """Each matrix's leading left singular vectors, roughly, and the matrix in terms of them."""
    _, rows, columns = matrices.shape
    kept = min(columns, max(_FEWEST_KEPT, int(_KEPT_SHARE * rows)))
    if 2 * kept >= rows:
        return None, matrices
    cores = matrices[:, :: rows // kept][:, :kept]
    for _ in range(_POWER_STEPS):
        bases = np.linalg.qr(matrices @ cores.swapaxes(1, 2))[0]
        cores = bases.swapaxes(1, 2) @ matrices
    return bases, cores
