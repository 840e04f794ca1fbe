"""Which way each neuron of a layer faces, and the slope of the activation.

A leaky ReLU of `sign * z` is proportional to `|z| + tilt * z`, where `tilt` is
`sign * (1 + slope) / (1 - slope)`. The surfaces show how much of each `|z|` the next layer reads.
What it reads besides is linear, and the tilts must account for all of that.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.activations import Activation, get_activation
from netident.arrays import Floats
from netident.structure.subsets import subset_sum

NEGLIGIBLE = 1e-7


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


def beyond_span(columns: Floats, span: Floats) -> Floats:
    """The part of each column that the columns of `span` cannot make."""
    if not span.size:
        return columns
    basis, strengths, _ = np.linalg.svd(span, full_matrices=False)
    basis = basis[:, strengths > NEGLIGIBLE]
    return columns - basis @ (basis.T @ columns)


def _equations(readers: Readers) -> tuple[Floats, Floats]:
    """`matrix @ tilts = targets`."""
    preactivations, outgoing, remainders = readers
    # Neurons that are always on add terms of their own, which only mixtures of readers escape.
    mixtures = beyond_span(np.eye(outgoing.shape[1]), beyond_span(remainders, preactivations).T)
    basis, triangle = np.linalg.qr(preactivations)
    matrix = np.vstack([triangle * weights for weights in (outgoing @ mixtures).T])
    return matrix, (basis.T @ remainders @ mixtures).T.ravel()


def orient(groups: Sequence[Readers], activation: Activation | None) -> tuple[Floats, Activation]:
    """The signs, and the activation if it was not known. Both are a guess where nothing fits."""
    matrix, targets = map(np.concatenate, zip(*map(_equations, groups), strict=True))
    tilts, _, rank, _ = np.linalg.lstsq(matrix, targets, rcond=1e-9)
    activation = activation or _activation(np.abs(tilts))
    slope = activation.tails[0].slope
    terms = matrix * (1 + slope) / (1 - slope)
    if rank < len(tilts):
        tolerance = NEGLIGIBLE * float(norm(terms))
        goal = targets + terms.sum(axis=1)
        positive = subset_sum(2 * terms, goal, tolerance, np.inf, thorough=False).chosen
        if positive is not None:
            return np.where(positive, 1.0, -1.0), activation
    return np.where(tilts * (1 - slope**2) < 0, -1.0, 1.0), activation


def _activation(tilts: Floats) -> Activation:
    """The leaky ReLU on which most tilts agree, with the plainest slope they allow; else ReLU."""
    tilt = np.median(tilts)
    agreeing = tilts[np.abs(tilts - tilt) < NEGLIGIBLE]
    if tilt < NEGLIGIBLE or len(agreeing) <= max(1, len(tilts) / 2):
        return get_activation("relu")
    slope = float((tilt - 1) / (tilt + 1))
    doubt = 1e-12 + 3 * np.ptp(agreeing)
    plain = next(x for digits in range(14) if abs((x := round(slope, digits)) - slope) <= doubt)
    return get_activation(f"leaky_relu({plain!r})" if plain else "relu")
