"""Which way each neuron of a layer faces, and the slope of the activation.

A leaky ReLU of `sign * z` is proportional to `|z| + tilt * z`, where `tilt` is
`sign * (1 + slope) / (1 - slope)`. The surfaces show how much of each `|z|` the next layer reads.
What it reads besides is linear, and the tilts must account for all of that.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.activations import Activation, get_activation
from netident.arrays import Bools, Floats
from netident.numerics.steady_svd import steady_svd
from netident.numerics.subset_sums import subset_sum

NEGLIGIBLE, MOST_NEGLIGIBLE = 1e3, 1e-3
"""Times the noise, and at most. Errors in the neurons add up, and there are many of them."""
TILT_MARGIN, MOST_TILT_ERROR = 100.0, 0.05
"""Times what is negligible, and at most: how far a tilt may be from its due value. A wrong one is
off by about one."""
FIRM = 0.1
"""Of what is negligible: the weakest equation used. A faint neuron's is weak, and is checked."""
DETERMINED = 1 - 1e-6
"""The share of a tilt that must lie in the span of the equations."""
MOSTLY = 0.7
"""The share of tilts that must be right. Where many are off, a few are right by chance."""
SAME_SLOPE = 10.0
"""Times what is negligible: the difference between tilts of one activation."""
SLOPE_SPREAD = 3.0
"""Times the range of those tilts: how far the slope may be rounded."""
SLOPE_ROUNDING = 1e-12
"""The least doubt about a slope, when its tilts happen to agree in every digit."""
SPARE_BITS = 10
"""Beyond one for each sign that is searched. Wrong signs then fit once in a thousand times."""
MOST_TRIED = 12
"""Neurons for which all signs are tried: 4,096 small matrices, in a twentieth of a second."""
RANK_GAP = 30.0
"""Times what is negligible: the strength that a wrong sign must add, to count as wrong."""


class Orientation(NamedTuple):
    """Signs for a layer, and which of them the readers leave in no doubt.

    Attributes:
        searched: Whether the equations left some open, so that sureness assumes unrelated neurons.
    """

    signs: Floats
    sure: Bools
    activation: Activation
    searched: bool = False


class Readers(NamedTuple):
    """Neurons of the next layer, at n points: `absolutes @ outgoing + remainders`, up to constants.

    Attributes:
        preactivations: (n, width), of the layer that is read, less whatever the readers may
            contain for free.
        outgoing: (width, readers).
        remainders: (n, readers), likewise reduced.
    """

    preactivations: Floats
    outgoing: Floats
    remainders: Floats


def beyond_span(columns: Floats, span: Floats, noise: float) -> Floats:
    """The part of each column that the columns of `span` cannot make."""
    if not span.size:
        return columns
    basis, strengths, _ = steady_svd(span)
    basis = basis[:, strengths > _negligible(noise)]
    return columns - basis @ (basis.T @ columns)


def _equations(readers: Readers, noise: float) -> tuple[Floats, Floats]:
    """`matrix @ tilts = targets`."""
    preactivations, outgoing, remainders = readers
    # Neurons that are always on add terms of their own, which only mixtures of readers escape.
    mixtures = beyond_span(
        np.eye(outgoing.shape[1]), beyond_span(remainders, preactivations, noise).T, noise
    )
    basis, triangle = np.linalg.qr(preactivations)
    matrix = np.vstack([triangle * weights for weights in (outgoing @ mixtures).T])
    return matrix, (basis.T @ remainders @ mixtures).T.ravel()


def orient(groups: Sequence[Readers], activation: Activation | None, noise: float) -> Orientation:
    """The signs, and the activation if it was not known. Both are a guess where nothing fits."""
    equations = (_equations(group, noise) for group in groups)
    matrix, targets = map(np.concatenate, zip(*equations, strict=True))
    left, strengths, right = steady_svd(matrix)
    firm = strengths > FIRM * _negligible(noise)
    tilts = right[firm].T @ (targets @ left[:, firm] / strengths[firm])
    determined = np.sum(right[firm] ** 2, axis=0) > DETERMINED
    activation = activation or _activation(np.abs(tilts[determined]), noise)
    slope = activation.tails[0].slope
    tilt = (1 + slope) / (1 - slope)
    signs = np.where(tilts * tilt < 0, -1.0, 1.0)
    sure = determined & (np.abs(tilts - signs * tilt) < _tilt_error(noise))
    sure &= sure.sum() > MOSTLY * determined.sum()
    # A reader of one neuron alone may be a second copy of it, which faces either way.
    sure &= sure.sum() >= min(2, len(sure))
    if not determined.all():
        terms = matrix[:, ~sure] * tilt
        goal = targets - matrix[:, sure] @ (signs[sure] * tilt) + terms.sum(axis=1)
        tolerance = _negligible(noise) * float(norm(matrix))
        positive = subset_sum(2 * terms, goal, tolerance, np.inf, thorough=False).chosen
        if positive is not None:
            signs[~sure] = np.where(positive, 1.0, -1.0)
            # No neuron, nor pair of them, can be turned around without the readers noticing.
            gram = matrix.T @ matrix * np.outer(signs, signs)
            pairs = np.add.outer(gram.diagonal(), gram.diagonal()) + 2 * gram
            alone = pairs.min(axis=1) > (TILT_MARGIN * tolerance) ** 2
            # Among many signs, a larger group can be turned unless the equations have more digits.
            bits = np.log2(np.maximum(np.linalg.svdvals(terms) / (tolerance + 1e-300), 1)).sum()
            sure = alone & (sure | (bits > np.sum(norm(terms, axis=0) > tolerance) + SPARE_BITS))
    return Orientation(signs, sure, activation, searched=not determined.all())


def by_least_rank(readers: Readers, known: Orientation, noise: float) -> Orientation:
    """With the signs added that leave the fewest neurons to be always on.

    Each of those adds one to the rank of what the tilts do not account for, and so does a wrong
    sign. `orient` cannot tell the two apart in a layer that is as wide as the one before.
    """
    preactivations, outgoing, remainders = readers
    unsure = np.flatnonzero(~known.sure)
    if not 0 < len(unsure) <= MOST_TRIED:
        return known
    slope = known.activation.tails[0].slope
    signs = np.tile(known.signs, (2 ** len(unsure), 1))
    signs[:, unsure] = list(product((1.0, -1.0), repeat=len(unsure)))
    both = np.linalg.qr(np.hstack([preactivations, remainders]), mode="r")
    preactivations, remainders = np.hsplit(both, [len(outgoing)])
    tilts = signs[:, None] * (1 + slope) / (1 - slope)
    strengths = np.linalg.svd(remainders - preactivations * tilts @ outgoing, compute_uv=False)
    rank = np.sum(strengths > _negligible(noise), axis=1).min()
    if rank == strengths.shape[1]:
        return known
    best = signs[strengths[:, rank].argmin()]
    agreed = (signs[strengths[:, rank] < RANK_GAP * _negligible(noise)] == best).all(axis=0)
    return Orientation(np.where(agreed, best, known.signs), agreed, known.activation)


def orient_planes(
    rows: Floats, slopes: Floats, activation: Activation | None, noise: float
) -> Orientation:
    """The signs of a first layer with independent rows, which need no knowledge of later layers.

    Args:
        slopes: (width, 2, dimension), gradients on the two sides of each neuron's plane.
    """
    width, gradients = len(rows), slopes.reshape(-1, slopes.shape[2]).T
    # A gradient is a sum of rows, and a neuron's share in it changes by the slope at its plane.
    shares, _, rank, _ = np.linalg.lstsq(rows.T, gradients, rcond=_negligible(noise))
    below, above = np.diagonal(shares.reshape(width, width, 2))
    tilts = (above + below) / (above - below + 1e-300)
    missed = norm(rows.T @ shares - gradients, axis=0).reshape(width, 2).max(axis=1)
    usable = (rank == width) & (missed < TILT_MARGIN * _negligible(noise) * np.abs(above - below))
    activation = activation or _activation(np.abs(tilts[usable]), noise)
    slope = activation.tails[0].slope
    tilts *= (1 - slope) / (1 + slope)
    sure = usable & (np.abs(np.abs(tilts) - 1) < _tilt_error(noise))
    return Orientation(np.where(tilts < 0, -1.0, 1.0), sure & (sure.mean() > MOSTLY), activation)


def _negligible(noise: float) -> float:
    return min(NEGLIGIBLE * noise, MOST_NEGLIGIBLE)


def _tilt_error(noise: float) -> float:
    return min(TILT_MARGIN * _negligible(noise), MOST_TILT_ERROR)


def _activation(tilts: Floats, noise: float) -> Activation:
    """The leaky ReLU on which most tilts agree, with the plainest slope they allow; else ReLU."""
    if not len(tilts):
        return get_activation("relu")
    tilt = np.median(tilts)
    agreeing = tilts[np.abs(tilts - tilt) < SAME_SLOPE * _negligible(noise)]
    if tilt < _negligible(noise) or len(agreeing) <= max(1, len(tilts) / 2):
        return get_activation("relu")
    slope = float((tilt - 1) / (tilt + 1))
    doubt = SLOPE_ROUNDING + SLOPE_SPREAD * np.ptp(agreeing)
    plain = next(x for digits in range(14) if abs((x := round(slope, digits)) - slope) <= doubt)
    return get_activation(f"leaky_relu({plain!r})" if plain else "relu")
