"""The linear algebra of affine functions whose matrices may be mere selections."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Floats, Ints
from netident.formats.limits import MAX_UNROLLED, MAX_WEIGHTS, check_size


class Picks(NamedTuple):
    """A matrix of `width` columns whose row `i` holds only `scale[i]`, in column `columns[i]`."""

    columns: Ints
    scale: Floats
    width: int


Term: TypeAlias = Picks | Floats


def dense(term: Term) -> Floats:
    if not isinstance(term, Picks):
        return term
    shape = len(term.scale), term.width
    check_size(shape, MAX_UNROLLED, "a skip or an elementwise layer, as a matrix,")
    matrix = np.zeros(shape)
    matrix[np.arange(len(matrix)), term.columns] = term.scale
    return matrix


@dataclass(frozen=True)
class AffineRows:
    """The vector `sum of terms[source] @ values[source] + offset`."""

    terms: Mapping[int, Term]
    offset: Floats

    @staticmethod
    def zeros(count: int) -> AffineRows:
        return AffineRows({}, np.zeros(count))

    @staticmethod
    def stack(parts: Sequence[AffineRows]) -> AffineRows:
        sources = dict.fromkeys(source for part in parts for source in part.terms)
        terms = {source: _stack_terms(parts, source) for source in sources}
        return AffineRows(terms, np.concatenate([part.offset for part in parts]))

    def __len__(self) -> int:
        return len(self.offset)

    def __abs__(self) -> AffineRows:
        terms = {
            source: term._replace(scale=np.abs(term.scale))
            if isinstance(term, Picks)
            else np.abs(term)
            for source, term in self.terms.items()
        }
        return AffineRows(terms, np.abs(self.offset))

    @property
    def is_zero(self) -> bool:
        return not self.terms and not self.offset.any()

    @property
    def largest(self) -> float:
        """The magnitude of its largest coefficient, offsets apart."""
        numbers = (term.scale if isinstance(term, Picks) else term for term in self.terms.values())
        return max((float(np.abs(x).max(initial=0.0)) for x in numbers), default=0.0)

    @property
    def row_sizes(self) -> Floats:
        """The largest magnitude among each row's coefficients and its offset."""
        sizes = np.abs(self.offset)
        for term in self.terms.values():
            own = term.scale[:, None] if isinstance(term, Picks) else term
            sizes = np.maximum(sizes, np.abs(own).max(axis=1, initial=0.0))
        return sizes

    @property
    def n_columns(self) -> int:
        return sum(map(_width, self.terms.values()))

    def whole_source(self) -> int | None:
        """The source whose values these are, unchanged and in order, if there is one."""
        if len(self.terms) != 1 or self.offset.any():
            return None
        ((source, term),) = self.terms.items()
        return source if _is_identity(term) else None

    def without(self, sources: Sequence[int]) -> AffineRows:
        return AffineRows(
            {s: term for s, term in self.terms.items() if s not in sources}, self.offset
        )

    def take(self, rows: Ints) -> AffineRows:
        terms: dict[int, Term] = {}
        for source, term in self.terms.items():
            if not isinstance(term, Picks):
                check_size((len(rows), term.shape[1]), MAX_WEIGHTS, "a weight matrix")
                terms[source] = term[rows]
            elif term.scale[rows].any():
                terms[source] = Picks(term.columns[rows], term.scale[rows], term.width)
        return AffineRows(terms, self.offset[rows])

    def scaled(self, gains: Floats | float) -> AffineRows:
        terms = {
            source: term._replace(scale=term.scale * gains)
            if isinstance(term, Picks)
            else term * np.reshape(gains, (-1, 1))
            for source, term in self.terms.items()
        }
        return AffineRows(terms, self.offset * gains)

    def plus(self, other: AffineRows) -> AffineRows:
        terms = {**self.terms, **other.terms}
        for source in self.terms.keys() & other.terms.keys():
            terms[source] = _add_terms(self.terms[source], other.terms[source])
        return AffineRows(terms, self.offset + other.offset)

    def mapped(self, matrix: Floats) -> AffineRows:
        """`matrix @ self`."""
        terms: dict[int, Term] = {}
        for source, term in self.terms.items():
            check_size((len(matrix), _width(term)), MAX_WEIGHTS, "a weight matrix")
            if not isinstance(term, Picks):
                terms[source] = matrix @ term
            elif _is_identity(term):
                terms[source] = matrix
            else:
                used = np.flatnonzero(term.scale)
                columns, products = term.columns[used], matrix[:, used] * term.scale[used]
                terms[source] = block = np.zeros((len(matrix), term.width))
                if np.bincount(columns).max(initial=0) <= 1:
                    block[:, columns] = products
                else:
                    np.add.at(block.T, columns, products.T)
        return AffineRows(terms, matrix @ self.offset)


def only_selects(term: Term) -> bool:
    """Whether a matrix applied to it keeps its numbers, up to their places and signs."""
    if not isinstance(term, Picks):
        return False
    used = term.scale != 0
    is_distinct = np.bincount(term.columns[used]).max(initial=0) <= 1
    return bool(is_distinct and (np.abs(term.scale[used]) == 1).all())


def _width(term: Term) -> int:
    return term.width if isinstance(term, Picks) else term.shape[1]


def is_range(indices: Ints, count: int) -> bool:
    return len(indices) == count and bool((indices == np.arange(count)).all())


def _is_identity(term: Term) -> bool:
    return (
        isinstance(term, Picks)
        and is_range(term.columns, term.width)
        and bool((term.scale == 1).all())
    )


def _add_terms(a: Term, b: Term) -> Term:
    if isinstance(a, Picks) and isinstance(b, Picks):
        columns = np.where(a.scale != 0, a.columns, b.columns)
        if ((columns == b.columns) | (b.scale == 0)).all():
            return Picks(columns, a.scale + b.scale, a.width)
    return dense(a) + dense(b)


def _stack_terms(parts: Sequence[AffineRows], source: int) -> Term:
    width = next(_width(part.terms[source]) for part in parts if source in part.terms)
    terms = [
        part.terms.get(source, Picks(np.zeros(len(part), np.intp), np.zeros(len(part)), width))
        for part in parts
    ]
    picks = [term for term in terms if isinstance(term, Picks)]
    if len(picks) < len(terms):
        check_size((sum(map(len, parts)), width), MAX_WEIGHTS, "a weight matrix")
        return np.concatenate([dense(term) for term in terms])
    columns = np.concatenate([term.columns for term in picks])
    return Picks(columns, np.concatenate([term.scale for term in picks]), width)
