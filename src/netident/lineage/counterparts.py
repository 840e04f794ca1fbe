"""Finding each unit's counterpart in a layer of the other model, and how far it stands out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, row_batches
from netident.numerics.nearest import nearest_rows

EXAMINED = 512
"""Units of a layer, drawn at random. They give a share to within 0.02, at any width."""
_SHORTLISTING = 48
"""Units of a layer that choose among the other model's layers."""
_MOST_CLONES = 4
"""Copies of one unit that a widened layer may hold."""
_RESOLUTION = 1e-6
"""Distances between units below this are the rounding of float32 weights."""
_WIDE = 1024
"""Wider layers are compared in float32, which takes half as long and resolves distances of 1e-3."""
_FEWEST_FOLLOWED = 6
"""Following fewer given values cannot single out enough units for a layer to count."""
_TRIED_FOR_TIES = 128
"""Units of a layer. They give a share to within 0.05."""
_DOMINANT = 1.5
"""Times the next largest. Of a dense unit's weights on 30 inputs, the largest is so once in 15."""
_SMOOTH = 0.02
"""Of a unit's deviation. A steep curve through 512 samples seems to scatter by about 0.005."""


class LayerMatch(NamedTuple):
    """How the examined units of the narrower of two layers relate to those of the other.

    Attributes:
        ratios: For each unit, its distance from the nearest unit of the other layer over that of
            the runner-up, taken from whichever of the two units gives more. 1 if they are not
            each other's nearest. It is no less than what separates the two once both are
            freed of a given value.
        controls: What the ratios would be by chance, among units that lie as densely.
        distance: The root mean square of the sine of the angle to that nearest unit.
        tied: The larger `tied_share` of the two layers.
    """

    ratios: Floats
    controls: Floats
    distance: float
    tied: float = 0.0


def resemblance(
    units: np.ndarray, layers: Sequence[np.ndarray], rng: np.random.Generator
) -> Floats:
    """For each layer, the mean correlation of some of these units with their nearest in it."""
    some = units[rng.permutation(len(units))[:_SHORTLISTING]]
    return np.array([np.abs(some @ layer.T).max(axis=1).mean() for layer in layers])


def match_layers(
    a: np.ndarray, b: np.ndarray, given: np.ndarray, rng: np.random.Generator
) -> LayerMatch:
    """
    Args:
        given: Values on the same samples that a unit can follow without any weights of A.
    """
    narrow, wide = (np.asarray(x, np.float64) for x in sorted((b, a), key=len))
    chosen = rng.permutation(len(narrow))[:EXAMINED]
    dtype = np.float32 if len(narrow) > _WIDE and a.itemsize == b.itemsize == 4 else np.float64
    light = _whitened(narrow.astype(dtype, copy=False), wide.astype(dtype, copy=False))
    clones = _MOST_CLONES if len(wide) > len(narrow) else 1
    partners, outward = _nearest(light[0][chosen], light[1], 2 * clones + 1)
    returns, inward = _nearest(light[1][partners], light[0], 2)
    gaps, ranks = outward[:, :-1] / outward[:, 1:], np.arange(1, clones + 1)
    backward = np.where(returns == chosen, inward[:, 0] / inward[:, 1], 1.0)
    # A unit that was split has several counterparts, and the gap comes after the last of them.
    ratios = np.maximum(gaps[:, :clones].min(axis=1), backward)
    # Among points strewn at random, the m-th gap to the power m has one distribution for all m.
    controls = np.maximum((gaps[:, clones:] ** (1 + clones / ranks)).min(axis=1), backward)
    cosines = np.einsum("ij,ij->i", narrow[chosen], wide[partners])
    residuals = narrow[chosen] - cosines[:, None] * wide[partners]
    distance = np.linalg.norm(residuals) / len(chosen) ** 0.5
    ratios = np.maximum(ratios, _beside_given(narrow[chosen], wide[partners], given))
    return LayerMatch(ratios, controls, float(distance))


def tied_share(units: np.ndarray, anchors: np.ndarray) -> float:
    """The share of units that each follow one of these values, which any run has, above all others.

    Skips and starts at the identity give such units. They find their counterparts by that value,
    and the task then makes the rest of them alike too.
    """
    if len(anchors) < _FEWEST_FOLLOWED or not len(units):
        return 0.0
    some = units[:: -(-len(units) // _TRIED_FOR_TIES)]
    # As in `_whitened`, what many units share must not hide what is each one's own.
    pulls = np.abs(np.linalg.inv(some @ some.T + np.eye(len(some))) @ (some @ anchors.T))
    runner_up, strongest = np.partition(pulls, -2, axis=1)[:, -2:].T
    return len(set(pulls.argmax(axis=1)[strongest > _DOMINANT * runner_up])) / len(some)


def _beside_given(units: Floats, partners: Floats, given: np.ndarray) -> Floats:
    """Each pair's distance over that of uncorrelated units, once both have lost any function of
    the given value that they follow most. 1 if nothing else is left of them.
    """
    if not len(given):
        return np.zeros(len(units))
    followed = nearest_rows(units.astype(given.dtype), given, flips=True)
    if len(set(followed)) < _FEWEST_FOLLOWED:
        return np.zeros(len(units))
    # Between samples at which that value is all but the same, no function of it changes.
    order = given[followed].argsort(axis=1)
    gaps, ours, theirs = (
        np.diff(np.take_along_axis(x, order, axis=1)) for x in (given[followed], units, partners)
    )
    is_close = gaps <= np.median(gaps, axis=1, keepdims=True)
    ours, theirs = ours * is_close, theirs * is_close
    sizes = np.linalg.norm([ours, theirs], axis=2)
    is_smooth = sizes.min(axis=0) < _SMOOTH
    cosines = np.einsum("ij,ij->i", ours, theirs) / np.where(is_smooth, np.inf, sizes.prod(axis=0))
    return _chord(np.abs(cosines)) / 2**0.5


def _chord(cosines: Floats) -> Floats:
    return np.sqrt(np.maximum(2 - 2 * cosines, _RESOLUTION**2))


def _whitened(narrow: Floats, wide: Floats) -> tuple[Floats, Floats]:
    """Rows whose products are the cosines between the two layers' units, once what many of them
    share is damped, so that what is each one's own decides.
    """
    units, cut = np.vstack([narrow, wide]), len(narrow)
    if len(units) <= units.shape[1]:
        # The same by the push-through identity, in the smaller space. The mean eigenvalue is 1.
        eye = np.eye(len(units))
        products = eye - np.linalg.inv(units @ units.T + eye)
        lengths = np.sqrt(products.diagonal())
        return products[:cut, cut:] / np.outer(lengths[:cut], lengths[cut:]), eye[cut:, cut:]
    gram = units.T @ units
    # The mean eigenvalue as a ridge leaves the weak directions, which noise fills, as they are.
    ridge = np.trace(gram) / len(gram)
    gram[np.diag_indices_from(gram)] += ridge
    units = units @ np.linalg.inv(np.linalg.cholesky(gram)).T
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    return units[:cut], units[cut:]


def _nearest(queries: Floats, keys: Floats, count: int) -> tuple[np.ndarray, Floats]:
    """Each query's nearest key, and its distances from the nearest few, up to sign and rising.

    Where the keys run out, the last distance repeats.
    """
    indices, cosines = np.empty((len(queries), count), np.intp), np.empty((len(queries), count))
    for batch in row_batches(len(queries), len(keys)):
        scores = np.abs(queries[batch] @ keys.T)
        rows = np.arange(len(scores))
        for rank in range(count):  # So few passes are quicker than a partition.
            best = indices[batch, rank] = scores.argmax(axis=1)
            cosines[batch, rank] = scores[rows, best]
            if rank + 1 < len(keys):
                scores[rows, best] = -1
    return indices[:, 0], _chord(cosines)
