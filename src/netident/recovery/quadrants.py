"""Where two hyperplanes of a first layer meet in a box, and no query has been.

A later neuron is flat wherever the layer before it does not switch, and so passes for one of the
first layer. It bends where it meets a true one, which may be on a short piece of one edge only.
"""

import numpy as np

from netident.arrays import Floats, row_batches
from netident.network import INPUT, Layer
from netident.recovery.extremes import dots

RAREST_SIDES = 64
"""Of all hyperplanes, which are paired with every other side. Common sides meet in wide regions."""
MOST_QUADRANTS = 500
"""A twentieth of the check's points. Trained layers in their own box have far fewer unseen."""
BISECTIONS = 30
"""Enough to single out one input among thousands."""


def in_unseen_quadrants(layer: Layer, asked: Floats, rng: np.random.Generator) -> Floats:
    """For pairs of sides that no point asked lies on, the point of the cube deepest in both."""
    rows = np.column_stack([layer.weights[INPUT], layer.bias])
    sides = np.vstack([rows, -rows])
    depths = np.abs(sides[:, :-1]).sum(axis=1) + sides[:, -1]
    sides = sides[depths > 0] / depths[depths > 0, None]
    within = (asked @ sides[:, :-1].T + sides[:, -1] > 0).astype(np.float32)
    rare = np.argsort(within.sum(axis=0))[:RAREST_SIDES]
    first, second = np.nonzero(within[:, rare].T @ within == 0)
    pairs = np.unique(np.sort([rare[first], second], axis=0), axis=1)
    pairs = rng.permutation(pairs, axis=1)[:, :MOST_QUADRANTS]
    batches = row_batches(pairs.shape[1], sides.shape[1])
    return np.vstack([asked[:0], *(_deepest(*sides[pairs[:, x]]) for x in batches)])


def _deepest(first: Floats, second: Floats) -> Floats:
    """Where the lesser of two affine functions is greatest, for each pair that is positive there.

    That point also maximises one mixture of the two, so it lies between two corners that do.
    """

    def corners(shares: Floats) -> Floats:
        slopes = second + shares[:, None] * (first - second)
        slopes[:, -1] = 1.0
        return np.sign(slopes)

    low, high = np.zeros(len(first)), np.ones(len(first))
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        ahead = dots(first - second, corners(middle)) > 0
        low, high = np.where(ahead, low, middle), np.where(ahead, middle, high)
    start, end = corners(low), corners(high)
    before, after = dots(first - second, start), dots(first - second, end)
    points = start + np.clip(-before / (after - before + 1e-100), 0, 1)[:, None] * (end - start)
    return points[np.minimum(dots(first, points), dots(second, points)) > 0, :-1]
