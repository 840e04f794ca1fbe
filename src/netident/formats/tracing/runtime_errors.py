"""What a runtime's coarse arithmetic can do to affine functions, carried along as they are folded.

Each operator is taken to compute in float32 or wider, and to round its result once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import numpy as np

from netident.arrays import Floats, Ints
from netident.formats.tracing.table import AffineRows, Picks, Term, dense, only_selects
from netident.network import BIAS, Precision
from netident.network.arithmetic import ReadError, RuntimeRounding

HALF_A_LEVEL = 0.5 / 127
"""Of a block's largest magnitude, when it is rounded to the 8-bit levels from -127 to 127."""


@dataclass(frozen=True)
class RuntimeErrors:
    """Each row is the function of inexact sources, and is off from that by the sum of three parts.

    Attributes:
        share: Its offset, times the row's own magnitude.
        by_size: Applied to the magnitudes of the sources' values.
        by_largest: One column for each source, times the largest of those magnitudes.
        reads: How inexact the sources are. All rows see the same errors, which can thus cancel.
    """

    share: AffineRows
    by_size: AffineRows
    by_largest: AffineRows
    reads: Mapping[int, ReadError] = field(default_factory=dict)

    @staticmethod
    def none(count: int) -> RuntimeErrors:
        zeros = AffineRows.zeros(count)
        return RuntimeErrors(zeros, zeros, zeros)

    @staticmethod
    def stack(parts: Sequence[tuple[AffineRows, RuntimeErrors]]) -> RuntimeErrors:
        return _joined(parts, AffineRows.stack)

    @staticmethod
    def add(*parts: tuple[AffineRows, RuntimeErrors]) -> RuntimeErrors:
        (a, ours), (b, theirs) = parts
        moved = [(a, ours._before_adding(a, b)), (b, theirs._before_adding(b, a))]
        return _joined(moved, lambda tables: tables[0].plus(tables[1]))

    @property
    def _tables(self) -> tuple[AffineRows, AffineRows, AffineRows]:
        return self.share, self.by_size, self.by_largest

    def _each(self, change: Callable[[AffineRows], AffineRows]) -> RuntimeErrors:
        share, by_size, by_largest = map(change, self._tables)
        return RuntimeErrors(share, by_size, by_largest, self.reads)

    def take(self, rows: Ints) -> RuntimeErrors:
        return self._each(lambda table: table.take(rows))

    def scaled(self, sizes: Floats) -> RuntimeErrors:
        return replace(self._each(lambda table: table.scaled(sizes)), share=self.share)

    def mapped(self, own: AffineRows, sizes: Floats) -> RuntimeErrors:
        return self._without_share(own)._each(lambda table: table.mapped(sizes))

    def _before_adding(self, own: AffineRows, addend: AffineRows) -> RuntimeErrors:
        if addend.terms:
            return self._without_share(own)
        return replace(self, by_size=self.by_size.plus(abs(addend).scaled(self.share.offset)))

    def _without_share(self, own: AffineRows) -> RuntimeErrors:
        if self.share.is_zero:
            return self
        by_size = self.by_size.plus(abs(own).scaled(self.share.offset))
        return replace(self, share=AffineRows.zeros(len(own)), by_size=by_size)

    def rounded_to(self, dtype: Precision) -> RuntimeErrors:
        grown = self._each(lambda table: table.scaled(1 + dtype.relative))
        return replace(
            grown,
            share=replace(grown.share, offset=grown.share.offset + dtype.relative),
            by_size=replace(grown.by_size, offset=grown.by_size.offset + dtype.absolute),
        )

    def rounded_by_blocks(self, own: AffineRows) -> RuntimeErrors:
        """After rounding to 8 bits, with a step for each block of rows, whatever the blocks."""
        is_exact = not self.reads and all(table.is_zero for table in self._tables)
        if is_exact and len(own.terms) == 1 and _is_reordering(*own.terms.values()):
            least = HALF_A_LEVEL * float(np.abs(own.offset).max())
            error = ReadError(least=least, of_largest=HALF_A_LEVEL)
            return replace(self, reads=dict.fromkeys(own.terms, error))
        sizes, levels = self._sizes(own), np.full(len(own), HALF_A_LEVEL)
        columns = {k: dense(term).max() * levels[:, None] for k, term in sizes.terms.items()}
        added = AffineRows(columns, sizes.offset.max() * levels)
        return replace(self, by_largest=self.by_largest.plus(added))

    def with_private_reads(self, own: AffineRows, shared: Set[int]) -> RuntimeErrors:
        """The same errors, for when other rows will see these sources in other blocks, or none."""
        private = {s: x for s, x in self.reads.items() if x.of_largest and s in shared}
        by_largest = self.by_largest
        for source in private.keys() & own.terms.keys():
            gains, error = dense(self._sizes(own).terms[source]), private[source]
            added = AffineRows({source: error.of_largest * gains}, error.least * gains[:, 0])
            by_largest = by_largest.plus(added)
        reads = {source: x for source, x in self.reads.items() if source not in private}
        return replace(self, by_largest=by_largest, reads=reads)

    def _sizes(self, own: AffineRows) -> AffineRows:
        """Bounds on the rows with their errors, over the largest magnitude of each source."""
        known = self._without_share(own)
        return _row_sums(abs(own)).plus(_row_sums(known.by_size)).plus(known.by_largest)

    def of_layer(self, places: Mapping[int, int]) -> RuntimeRounding:
        by_size, by_largest = (
            {places[source]: dense(term) for source, term in part.terms.items() if source in places}
            for part in (self.by_size, self.by_largest)
        )
        by_size[BIAS] = (self.by_size.offset + self.by_largest.offset)[:, None]
        reads = {places[source]: x for source, x in self.reads.items() if source in places}
        return RuntimeRounding(self.share.offset, by_size, by_largest, reads)


def _joined(
    parts: Sequence[tuple[AffineRows, RuntimeErrors]],
    join: Callable[[Sequence[AffineRows]], AffineRows],
) -> RuntimeErrors:
    readers = Counter(source for own, _ in parts for source in own.terms)
    shared = {source for source, count in readers.items() if count > 1}
    kept = [errors.with_private_reads(own, shared) for own, errors in parts]
    share, by_size, by_largest = map(join, zip(*(x._tables for x in kept), strict=True))
    reads = {source: error for x in kept for source, error in x.reads.items()}
    return RuntimeErrors(share, by_size, by_largest, reads)


def _is_reordering(term: Term) -> bool:
    return isinstance(term, Picks) and only_selects(term) and bool(term.scale.all())


def _row_sums(sizes: AffineRows) -> AffineRows:
    """From weights on magnitudes to one column on the largest of them."""
    terms = {
        source: (term.scale if isinstance(term, Picks) else term.sum(axis=1))[:, None]
        for source, term in sizes.terms.items()
    }
    return AffineRows(terms, sizes.offset)
