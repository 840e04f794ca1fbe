"""A list of affine functions of a network's input and of its layers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Floats, Ints
from netident.formats.limits import MAX_UNROLLED, MAX_WEIGHTS, check_size
from netident.network import FLOAT64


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
class Affine:
    """The vector `sum of terms[source] @ values[source] + offset`.

    Attributes:
        slack: For each row, a bound on what float64 sums have added to any coefficient's error.
        factors: The most stored numbers that were multiplied to give one coefficient.
        name: That of the last weight matrix applied.
    """

    terms: Mapping[int, Term]
    offset: Floats
    slack: Floats
    factors: int = 0
    name: str = ""

    @staticmethod
    def of_source(source: int, width: int) -> Affine:
        identity = Picks(np.arange(width), np.ones(width), width)
        return Affine({source: identity}, np.zeros(width), np.zeros(width))

    @staticmethod
    def stack(parts: Sequence[Affine]) -> Affine:
        if len(parts) == 1:
            return parts[0]
        sources = dict.fromkeys(source for part in parts for source in part.terms)
        return Affine(
            {source: _stack_terms(parts, source) for source in sources},
            np.concatenate([part.offset for part in parts]),
            np.concatenate([part.slack for part in parts]),
            max(part.factors for part in parts),
            "+".join(dict.fromkeys(part.name for part in parts if part.name))[:200],
        )

    def __len__(self) -> int:
        return len(self.offset)

    def whole_source(self) -> int | None:
        """The source whose values these are, unchanged and in order, if there is one."""
        if len(self.terms) != 1 or self.offset.any():
            return None
        ((source, term),) = self.terms.items()
        return source if _is_identity(term) else None

    def take(self, rows: Ints) -> Affine:
        if _is_range(rows, len(self)):
            return self
        terms: dict[int, Term] = {}
        for source, term in self.terms.items():
            if not isinstance(term, Picks):
                check_size((len(rows), term.shape[1]), MAX_WEIGHTS, "a weight matrix")
                terms[source] = term[rows]
            elif term.scale[rows].any():
                terms[source] = Picks(term.columns[rows], term.scale[rows], term.width)
        return replace(self, terms=terms, offset=self.offset[rows], slack=self.slack[rows])

    def scaled(self, gains: Floats) -> Affine:
        terms = {
            source: term._replace(scale=term.scale * gains)
            if isinstance(term, Picks)
            else term * gains[:, None]
            for source, term in self.terms.items()
        }
        powers_of_two = np.isin(np.frexp(gains)[0], (-0.5, 0, 0.5)).all()
        factors = self.factors + (not powers_of_two)
        return Affine(terms, self.offset * gains, self.slack * np.abs(gains), factors, self.name)

    def plus(self, other: Affine) -> Affine:
        terms = {**self.terms, **other.terms}
        pairs: list[tuple[Term, Term]] = [(self.offset[:, None], other.offset[:, None])]
        for source in self.terms.keys() & other.terms.keys():
            pairs.append((self.terms[source], other.terms[source]))
            terms[source] = _add_terms(*pairs[-1])
        factors, slack = max(self.factors, other.factors), self.slack + other.slack
        for pair in pairs:
            a, b = map(_row_peaks, pair)
            slack += _sum_error(2, factors) * np.where((a > 0) & (b > 0), a + b, 0)
        return Affine(terms, self.offset + other.offset, slack, factors, self.name or other.name)

    def mapped(self, matrix: Floats, name: str) -> Affine:
        """`matrix @ self`."""
        terms: dict[int, Term] = {}
        summed: list[Term] = [self.offset[:, None]]
        for source, term in self.terms.items():
            check_size((len(matrix), _width(term)), MAX_WEIGHTS, "a weight matrix")
            if not isinstance(term, Picks):
                terms[source] = matrix @ term
                summed.append(term)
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
                    summed.append(term)
        peaks = np.max([_row_peaks(term) for term in summed], axis=0)
        slack = self.slack + _sum_error(len(self), self.factors) * peaks
        slack = np.abs(matrix) @ slack if slack.any() else np.zeros(len(matrix))
        return Affine(terms, matrix @ self.offset, slack, self.factors + 1, name)

    @property
    def n_columns(self) -> int:
        return sum(map(_width, self.terms.values()))


def _width(term: Term) -> int:
    return term.width if isinstance(term, Picks) else term.shape[1]


def _row_peaks(term: Term) -> Floats:
    return np.abs(term.scale) if isinstance(term, Picks) else np.abs(term).max(axis=1, initial=0)


def _sum_error(count: int, factors: int) -> float:
    """The error of a sum of `count` products, relative to the sum of their sizes."""
    return (count + 2 * factors + 1) * FLOAT64.relative


def _is_range(indices: Ints, count: int) -> bool:
    return len(indices) == count and bool((indices == np.arange(count)).all())


def _is_identity(term: Term) -> bool:
    return (
        isinstance(term, Picks)
        and _is_range(term.columns, term.width)
        and bool((term.scale == 1).all())
    )


def _add_terms(a: Term, b: Term) -> Term:
    if isinstance(a, Picks) and isinstance(b, Picks):
        columns = np.where(a.scale != 0, a.columns, b.columns)
        if ((columns == b.columns) | (b.scale == 0)).all():
            return Picks(columns, a.scale + b.scale, a.width)
    return dense(a) + dense(b)


def _stack_terms(parts: Sequence[Affine], source: int) -> Term:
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
