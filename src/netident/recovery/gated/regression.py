"""Least squares for factors that multiply known outgoing weights."""

import numpy as np

from netident.arrays import Floats

_REFINEMENTS = 3
"""Pairs of passes. Each pass wins back about half of the digits that are still lost."""
_RIDGE = 1e-14
"""Of the diagonal: just above the rounding of a Gram matrix, so that Cholesky succeeds."""
_SETTLED = 1e-7
"""After a correction this small, the next would be its square, which is rounding."""


def regress(features: Floats, outgoing: Floats, targets: Floats, damping: float = 0.0) -> Floats:
    """The `x` of shape (kinds, m, columns) that best gives each of n targets.

    Target j, of shape (n_outputs, columns), is `outgoing.T @ sum(features[j, i, :, None] * x[i])`.
    The normal equations are a product of two small Gram matrices, so the design is never formed.

    Args:
        features: (n, kinds, m).
        outgoing: (m, n_outputs).
        damping: A penalty on the square of `x`, for one step of an iteration.
    """
    from scipy.linalg import cho_solve

    count, kinds, width = features.shape
    flat = features.reshape(count, -1)
    gram = flat.T @ flat
    gram.reshape(kinds, width, kinds, width)[:] *= (outgoing @ outgoing.T)[:, None]
    gram[np.diag_indices_from(gram)] += _RIDGE * width**0.5 * gram.diagonal() + damping + 1e-200
    factor = np.linalg.cholesky(gram), True
    x, left, size = np.zeros((kinds, width, targets.shape[2])), targets, np.inf
    # Normal equations square the condition number, and further passes win the digits back.
    for _ in range(2 * _REFINEMENTS):
        pulls = np.einsum("nkm,mnc->kmc", features, np.tensordot(outgoing, left, (1, 1)))
        step = cho_solve(factor, pulls.reshape(kinds * width, -1), check_finite=False)
        x += step.reshape(x.shape)
        if damping:
            break
        before, size = size, float(np.abs(step).max(initial=0))
        if (
            size < _SETTLED * np.abs(x).max(initial=1e-300) and before < np.inf
        ) or size > before / 4:
            break
        left = targets - np.tensordot(
            np.einsum("nkm,kmc->nmc", features, x), outgoing, (1, 0)
        ).swapaxes(1, 2)
    return x
