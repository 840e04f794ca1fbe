"""Nearest neighbours among short keys, by sorting where that is enough."""

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Floats, Ints, row_batches

_WINDOW = 4
_UNMISTAKABLE = 1e-4
"""With few inputs, other neurons than the partner have keys within a coarse rounding."""
_FEW_PAIRS = 1 << 16
_MAX_PAIRS = 1 << 28


def nearest(queries: Floats, keys: Floats, close: float) -> Ints:
    """For each query, the index of a key within `close` of it, or else of the nearest one.

    Queries with no close key are compared with every key, up to a fixed number of pairs.
    """
    found = np.zeros(len(queries), dtype=np.intp)
    far = np.arange(len(queries))
    if len(queries) * len(keys) > _FEW_PAIRS:
        order = np.argsort(keys[:, 0])
        places = np.searchsorted(keys[order, 0], queries[:, 0])[:, None]
        around = order[(places + np.arange(-_WINDOW, _WINDOW)).clip(0, len(keys) - 1)]
        limit = min(close, _UNMISTAKABLE) ** 2
        offsets = keys[around] - queries[:, None]
        distances = np.einsum("ijk,ijk->ij", offsets, offsets)
        found = around[far, distances.argmin(axis=1)]
        far = np.flatnonzero(~(distances.min(axis=1) <= limit))[: _MAX_PAIRS // len(keys)]
    halves = np.einsum("ij,ij->i", keys, keys) / 2
    for batch in row_batches(len(far), len(keys), BLOCK_ELEMENTS):
        scores = queries[far[batch]] @ keys.T
        scores -= halves
        found[far[batch]] = scores.argmax(axis=1)
    return found
