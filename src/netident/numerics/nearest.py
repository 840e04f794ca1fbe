"""For each row of one matrix, the nearest row of another."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Floats, Ints, row_batches

_SORTED_ROWS = 128
"""Sorted rows that share one stretch of candidates: enough to make a matrix product pay."""
_NEIGHBOURS = 4
"""To either side in the order of one key. A match is that near unless many rows share its key."""
_UNMISTAKABLE = 1e-4
"""With few inputs, other neurons than the partner have keys within a coarse rounding."""
_FEW_PAIRS = 1 << 16
"""Up to here, comparing every pair is quicker than sorting."""
_MAX_PAIRS = 1 << 28
"""About a second's work."""


def nearest_rows(
    rows: Floats,
    others: Floats,
    *,
    flips: bool = False,
    scales: bool = False,
    among: Literal["all", "rest", "earlier"] = "all",
    reach: Floats | None = None,
    window: int | None = None,
) -> Ints:
    """For each row, the index of the nearest of `others`, by Euclidean distance.

    Args:
        flips: A row of `others` may be negated.
        scales: It may be multiplied by a positive number.
        among: Where `others` is `rows`, which rows may be chosen. A row with none gets itself.
        reach: For each row, a distance beyond which its partner may be missed.
        window: Sort by the first column, and look this many places to either side. Time then
            stays linear. Neither this nor `reach` goes with `scales`.
    """
    squares = np.einsum("ij,ij->i", others, others)
    found = np.zeros(len(rows), dtype=np.intp) if among == "all" else np.arange(len(rows))
    for own, candidates in _blocks(rows, others, flips, reach, window):
        if among == "earlier" and isinstance(candidates, slice):
            candidates = slice(own.max())
        numbers = np.arange(len(others))[candidates]
        if not len(numbers):
            continue
        scores = rows[own] @ others[candidates].T
        if flips:
            np.abs(scores, out=scores)
        if scales:
            scores /= np.sqrt(squares[candidates] + 1e-300)
        else:
            scores -= squares[candidates] / 2
        if among == "all":
            found[own] = numbers[scores.argmax(axis=1)]
            continue
        bars = np.equal if among == "rest" else np.greater_equal
        free = own.min() if isinstance(candidates, slice) else 0  # No row bars those before it.
        np.copyto(scores[:, free:], -np.inf, where=bars(numbers[free:], own[:, None]))
        best = numbers[scores.argmax(axis=1)]
        found[own] = np.where(bars(best, own), own, best)
    return found


def _blocks(
    rows: Floats, others: Floats, flips: bool, reach: Floats | None, window: int | None
) -> Iterator[tuple[Ints, Ints | slice]]:
    """Some rows at a time, each with the others that can be near them."""
    if window is not None and (len(others) <= 3 * window or len(rows) <= window):
        window = None
    if reach is None and window is None:
        # Long rows need a tall block, or the product is limited by reading `others`.
        elements = max(2 * CACHE_ELEMENTS, min(rows.shape[1], _SORTED_ROWS) * len(others))
        for batch in row_batches(len(rows), len(others), elements):
            yield np.arange(batch.start, batch.stop), slice(None)
        return
    # Rows are at least as far apart as their projections on a direction of length one.
    direction = np.eye(1, rows.shape[1])[0]
    if reach is not None:
        direction = np.random.default_rng(rows.shape[1]).uniform(-1, 1, rows.shape[1])
        direction /= np.linalg.norm(direction)
    keys, other_keys = (np.abs(x @ direction) if flips else x @ direction for x in (rows, others))
    order, other_order = np.argsort(keys), np.argsort(other_keys)
    other_keys = other_keys[other_order]
    for batch in row_batches(len(rows), 1, _SORTED_ROWS):
        own = order[batch]
        margin = 0.0 if reach is None else reach[own].max()
        start = int(np.searchsorted(other_keys, keys[own[0]] - margin)) - (window or 0)
        stop = int(np.searchsorted(other_keys, keys[own[-1]] + margin, "right")) + (window or 0)
        whole = start <= 0 and stop >= len(others)
        yield own, slice(None) if whole else other_order[max(0, start) : stop]


def nearest(queries: Floats, keys: Floats, close: float) -> Ints:
    """`nearest_rows` for short keys, where any key within `close` will do and most have one.

    Queries with no close key are compared with every key, up to a fixed number of pairs.
    """
    if len(queries) * len(keys) <= _FEW_PAIRS:
        return nearest_rows(queries, keys)
    order = np.argsort(keys[:, 0])
    places = np.searchsorted(keys[order, 0], queries[:, 0])[:, None]
    around = order[(places + np.arange(-_NEIGHBOURS, _NEIGHBOURS)).clip(0, len(keys) - 1)]
    offsets = keys[around] - queries[:, None]
    distances = np.einsum("ijk,ijk->ij", offsets, offsets)
    found = around[np.arange(len(queries)), distances.argmin(axis=1)]
    is_close = distances.min(axis=1) <= min(close, _UNMISTAKABLE) ** 2
    far = np.flatnonzero(~is_close)[: _MAX_PAIRS // len(keys)]
    found[far] = nearest_rows(queries[far], keys)
    return found
