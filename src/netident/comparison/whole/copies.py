"""Finding the tensors of one model among the other's, in any order, split, fused or transposed.

A row's fingerprint is a sum over its entries' magnitudes, so it survives a shuffle of the columns.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from operator import truediv
from typing import NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, row_batches
from netident.comparison.whole.noise import Storage, is_coarse, rounded
from netident.model import Weight
from netident.network.storage import BFLOAT16, FLOAT16, Precision

_MOSTLY = 0.9
"""Share of its lines that make a tensor a copy. One that was rescaled keeps hardly any."""
_MIXER = np.uint32(0x9E3779B1)
"""Odd, so that multiplying by it loses no bits: 2**32 over the golden ratio."""


class LineHashes(NamedTuple):
    """Of a tensor as a matrix. A vector has the bits of its entries for rows, and no columns."""

    rows: np.ndarray
    columns: np.ndarray


def fingerprints(
    weight: Weight, precision: Precision | None = None, *, signed: bool = False
) -> LineHashes:
    """After rounding to this precision, if one is given."""
    numbers = weight.read().squeeze()
    matrix = numbers.reshape(len(numbers) if numbers.ndim else 1, -1)
    if numbers.ndim == 3 and min(numbers.shape[1:]) > 7:  # Stacked matrices, and not a kernel.
        matrix = numbers.reshape(-1, numbers.shape[-1])
    rows, columns = np.empty(len(matrix), np.uint64), np.zeros(matrix.shape[1], np.uint64)
    for part in row_batches(*matrix.shape, 2 * CACHE_ELEMENTS):
        block = matrix[part] if precision is None else rounded(matrix[part], precision)
        bits = block.astype(np.float32).view(np.uint32)
        if not signed:
            bits &= np.uint32(0x7FFFFFFF)
        for _ in range(2 if numbers.ndim > 1 else 0):
            bits ^= bits >> 15
            bits *= _MIXER
        rows[part] = bits.sum(axis=1, dtype=np.uint64)
        columns += bits.sum(axis=0, dtype=np.uint64)
    return LineHashes(rows, columns if numbers.ndim > 1 else columns[:0])


class Inventory:
    """The fingerprints of one model's tensors."""

    def __init__(self, hashes: Sequence[LineHashes]) -> None:
        lines = [x for each in hashes if len(each.columns) for x in each]
        self._lines = np.unique(np.concatenate([np.ones(1, np.uint64), *lines]))
        self._vectors = [
            np.unique(x.rows, return_counts=True) for x in hashes if not len(x.columns)
        ]

    def missing(self, hashes: LineHashes) -> tuple[int, int]:
        """How many lines of a tensor are not here, and of how many."""
        if len(hashes.columns):
            lacking = [(int(np.count_nonzero(~_among(x, self._lines))), len(x)) for x in hashes]
            return min(lacking, key=lambda pair: pair[0] / pair[1])
        # Few numbers fit in 16 bits, so a vector's must all come from one tensor, or its parts.
        values, counts = np.unique(hashes.rows, return_counts=True)
        best, size = 0, len(hashes.rows)
        for others, their_counts in self._vectors:
            if (their_size := their_counts.sum()) == size or (their_size > size > 7):
                at = np.minimum(np.searchsorted(others, values), len(others) - 1)
                found = int(np.minimum(counts, their_counts[at])[others[at] == values].sum())
                best = max(best, found if their_size == size or found == size else 0)
        return size - best, size

    def resembles(self, hashes: LineHashes) -> bool:
        missing, count = self.missing(hashes)
        return missing <= (1 - _MOSTLY) * count or (missing == 1 and count > 3)

    def holds(self, hashes: LineHashes) -> bool:
        """Whether the tensor is here, apart from a few changes that rounding does not explain."""
        is_whole = len(hashes.columns) > 0 or not self.missing(hashes)[0]
        return self.resembles(hashes) and (is_whole or not self._is_rounded_apart(hashes.rows))

    def _is_rounded_apart(self, vector: np.ndarray) -> bool:
        """Whether the few entries in which a vector differs from one here are neighbours."""
        own = Counter(vector.tolist())
        for values, counts in self._vectors:
            if counts.sum() == len(vector):
                theirs = Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
                x, y = (
                    np.array(sorted(left.elements()), np.uint32).view(np.float32)
                    for left in (own - theirs, theirs - own)
                )
                # Some converters move what float16 cannot hold to 1e-7, and not to zero.
                if np.allclose(x, y, rtol=2 * BFLOAT16.relative, atol=4 * FLOAT16.absolute):
                    return True
        return False


def _among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    return ordered[np.minimum(np.searchsorted(ordered, values), len(ordered) - 1)] == values


class Copies:
    """Sets up both models' `Storage`."""

    def __init__(
        self, weights: Sequence[Sequence[Weight]], storages: Sequence[Storage], *, narrow: bool
    ) -> None:
        self._weights = [[x for x in own if math.prod(x.shape)] for own in weights]
        self._storages = storages
        if narrow and any(is_coarse(x.precision) for own in weights for x in own):
            hashes = [{x: fingerprints(x) for x in own} for own in self._weights]
            for side in (0, 1):
                self._narrow(hashes[side], hashes[1 - side], storages[side])
            for side, own in enumerate(hashes):
                others = Inventory(list(hashes[1 - side].values()))
                sizes = {math.prod(x.shape) for x in hashes[1 - side]}
                # Where lines were taken out, those that took them over were rounded anew.
                storages[side].copied.update(
                    x
                    for x, each in own.items()
                    if others.holds(each)
                    and (math.prod(x.shape) in sizes or not others.missing(each)[0])
                )

    @cached_property
    def missing(self) -> list[dict[Weight, float]]:
        """For each weight, the share of its lines that the other model lacks, signs included."""
        hashes = [
            {x: fingerprints(x, storage.narrowed.get(x), signed=True) for x in own}
            for own, storage in zip(self._weights, self._storages, strict=True)
        ]
        others = [Inventory(list(own.values())) for own in reversed(hashes)]
        return [
            {x: truediv(*inventory.missing(each)) for x, each in own.items()}
            for own, inventory in zip(hashes, others, strict=True)
        ]

    @staticmethod
    def _narrow(
        own: dict[Weight, LineHashes], others: dict[Weight, LineHashes], storage: Storage
    ) -> None:
        types = {x.precision for x in others if x.precision.name in ("float16", "bfloat16")}
        everything = Inventory(list(others.values()))
        for precision in sorted(types, key=lambda each: each.relative):
            narrow = Inventory([each for x, each in others.items() if is_coarse(x.precision)])
            for weight, hashes in own.items():
                if weight.precision != precision and not everything.resembles(hashes):
                    candidate = fingerprints(weight, precision)
                    if narrow.holds(candidate):
                        own[weight], storage.narrowed[weight] = candidate, precision
