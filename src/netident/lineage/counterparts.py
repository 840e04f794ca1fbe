"""Finding each unit's counterpart in a layer of the other model, and how far it stands out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, row_batches

EXAMINED = 512
"""Units of a layer, drawn at random. They give a share to within 0.02, at any width."""
_SHORTLISTING = 48
"""Units of a layer that choose among the other model's layers."""
_MOST_CLONES = 4
"""Copies of one unit that a widened layer may hold."""
_RESOLUTION = 1e-6
"""Distances between units below this are the rounding of float32 weights."""


class LayerMatch(NamedTuple):
    """How the examined units of the narrower of two layers relate to those of the other.

    Attributes:
        ratios: For each unit, its distance from the nearest unit of the other layer over that of
            the runner-up, taken from whichever of the two units gives more. 1 if they are not
            each other's nearest.
        controls: What the ratios would be by chance, among units that lie as densely.
        distance: The root mean square of the sine of the angle to that nearest unit.
    """

    ratios: Floats
    controls: Floats
    distance: float


def resemblance(
    units: np.ndarray, layers: Sequence[np.ndarray], rng: np.random.Generator
) -> Floats:
    """For each layer, the mean correlation of some of these units with their nearest in it."""
    some = units[rng.permutation(len(units))[:_SHORTLISTING]]
    return np.array([np.abs(some @ layer.T).max(axis=1).mean() for layer in layers])


def match_layers(a: np.ndarray, b: np.ndarray, rng: np.random.Generator) -> LayerMatch:
    narrow, wide = (np.asarray(x, np.float64) for x in sorted((b, a), key=len))
    chosen = rng.permutation(len(narrow))[:EXAMINED]
    light = _whitened(narrow, wide)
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
    return LayerMatch(ratios, controls, float(distance))


def _whitened(narrow: Floats, wide: Floats) -> tuple[Floats, Floats]:
    """The units with what many of them share damped, so that what is each one's own decides."""
    units = np.vstack([narrow, wide])
    if len(units) < units.shape[1]:  # The same angles, in fewer coordinates.
        units = np.asarray(np.linalg.qr(units.T, mode="r")).T
    gram = units.T @ units
    # The mean eigenvalue as a ridge leaves the weak directions, which noise fills, as they are.
    ridge = np.trace(gram) / len(gram)
    units = units @ np.linalg.inv(np.linalg.cholesky(gram + ridge * np.eye(len(gram)))).T
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    return units[: len(narrow)], units[len(narrow) :]


def _nearest(queries: Floats, keys: Floats, count: int) -> tuple[np.ndarray, Floats]:
    """Each query's nearest key, and its distances from the nearest few, up to sign and rising.

    Where the keys run out, the last distance repeats.
    """
    indices, cosines = [], []
    taken = min(count, len(keys))
    for batch in row_batches(len(queries), len(keys)):
        scores = np.abs(queries[batch] @ keys.T)
        indices.append(scores.argmax(axis=1))
        cosines.append(np.sort(np.partition(scores, -taken, axis=1)[:, -taken:])[:, ::-1])
    distances = np.sqrt(np.maximum(2 - 2 * np.vstack(cosines), _RESOLUTION**2))
    return np.concatenate(indices), np.pad(distances, ((0, 0), (0, count - taken)), "edge")
