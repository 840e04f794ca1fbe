"""The nearest complex pole of a function that is known on [-1, 1].

A simple pole at `p = (r + 1 / r) / 2` adds a multiple of `r**n` to the n-th Chebyshev coefficient.
The matrix pencil method finds the ratios `r` of such a sum, and the largest is the nearest pole's.
"""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from netident.arrays import Floats

Complex: TypeAlias = NDArray[np.complex128]

ORDERS = 32
"""The poles of weights up to 1 leave only noise in the last `_NOISE_ORDERS` of this many."""
_NOISE_ORDERS = 6
_MOST_TERMS = 13
"""More do not rise above the noise of float64."""
_ABOVE_NOISE = 20
"""Times a coefficient's noise: twice the greatest singular value that noise alone gives."""
_CLEAREST = 3e4
"""A term is known best, relative to its size, at the order where it is this far above the noise.
Before that the other poles blur it. Ten times more or less costs a factor of two."""
_LEAST_ORDER = 3.0
"""A term that is lost sooner tells nothing, and must not divide by zero."""


class Poles(NamedTuple):
    """One pole, above the real axis, for each step of each site. Shapes are (sites, steps).

    Attributes:
        errors: What the noise does to each place, up to a common factor. For ranking sites only.
    """

    places: Complex
    errors: Floats


def nearest_poles(coefficients: Floats) -> Poles:
    """From Chebyshev coefficients of shape (sites, steps, outputs, ORDERS).

    The steps of one site are taken to move its pole and keep the residue. That gives their
    differences ten times as precisely as the places themselves.
    """
    sites, steps = coefficients.shape[:2]
    noise = np.sqrt(np.mean(coefficients[..., -_NOISE_ORDERS:] ** 2, axis=(1, 2, 3))) + 1e-30
    windows = sliding_window_view(coefficients[..., 1:], _MOST_TERMS + 1, axis=-1)
    hankel = windows.reshape(sites, steps, -1, _MOST_TERMS + 1) / noise[:, None, None, None]
    left, strengths, right = np.linalg.svd(hankel[..., :-1], full_matrices=False)
    # One rank for all steps, so that what it leaves out changes smoothly.
    kept = strengths.min(axis=1, keepdims=True) > _ABOVE_NOISE
    inverse = kept / np.maximum(strengths, 1.0)
    pencil = left.swapaxes(2, 3) @ hankel[..., 1:] @ right.swapaxes(2, 3)
    pencil *= inverse[..., None] * kept[:, :, None]
    ratios, modes = (x.astype(np.complex128) for x in np.linalg.eig(pencil))
    usable = (ratios.imag < 0) & (np.abs(ratios) < 1)
    nearest = (np.abs(ratios) * usable).argmax(axis=2)
    at = (*np.indices(nearest.shape), nearest)
    ratio = np.where(usable[at], ratios[at], -0.5j)
    mode, dual = modes.swapaxes(2, 3)[at], np.linalg.pinv(modes)[at]

    first_rows = left[:, :, :: windows.shape[3]] * strengths[:, :, None]
    sizes = np.einsum("nsok,nsk->nso", first_rows, mode)
    sizes *= (np.sum(dual * right[..., 0], axis=2) / ratio)[..., None]
    places, roots = (1 / ratio + ratio) / 2, (1 / ratio - ratio) / 2
    residues, middle = sizes * roots[..., None], np.s_[:, steps // 2, None]
    shares = np.sum(residues * residues[middle].conj(), axis=2) + 1e-300
    height = np.linalg.norm(sizes[middle], axis=2) + 1e-300
    order = np.maximum(np.log(_CLEAREST / height) / np.log(np.abs(ratio[middle])), _LEAST_ORDER)
    # The move that would change the term at that order as much as its residue seemed to.
    places -= np.log(shares / shares[middle]) * roots / order
    errors = np.linalg.norm(dual * inverse, axis=2) * np.abs(roots / ratio)
    return Poles(places.astype(np.complex128), np.where(usable[at], errors, np.inf))
