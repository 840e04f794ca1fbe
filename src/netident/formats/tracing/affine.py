"""Affine functions of a network's input and layers, with what rounding may have done to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netident.arrays import Floats, Ints
from netident.errors import InputError
from netident.formats.tracing.runtime_errors import RuntimeErrors
from netident.formats.tracing.table import AffineRows, Picks, Term, dense, is_range, only_selects
from netident.network import BIAS, FLOAT32, FLOAT64, Precision
from netident.network.arithmetic import (
    HEAVY_CANCELLATION,
    Arithmetic,
    Intermediate,
    ReadError,
    is_coarse,
)
from netident.network.rounding import Rounding, declared_precision, fits, shown_precision
from netident.network.storage import FLOAT16, LARGEST, PRECISIONS

_BEFORE, _COMPUTED = "stored as", "computed"


def as_floats(numbers: ArrayLike) -> Floats:
    if np.iscomplexobj(numbers):
        raise InputError("it has complex weights.")
    return np.asarray(numbers, dtype=np.float64)


def converted(constant: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Cast a constant. Its new type remembers a coarser one that the numbers were stored in."""
    before, after = declared_precision(constant), PRECISIONS.get(dtype.name)
    if before and after and before.relative > after.relative and dtype.kind == "f":
        dtype = np.dtype(dtype, metadata={_BEFORE: before})
    return constant.astype(dtype)


def computed(constant: NDArray[Any]) -> NDArray[Any]:
    """Mark numbers that were never stored, such as dequantised weights.

    With scales that are powers of two they lie on the grid of bfloat16, and would otherwise be
    granted its rounding.
    """
    if constant.dtype.kind != "f":
        return constant
    return constant.view(np.dtype(constant.dtype, metadata={_COMPUTED: True}))


def is_computed(numbers: Any) -> bool:
    return _COMPUTED in (getattr(getattr(numbers, "dtype", None), "metadata", None) or {})


@dataclass(frozen=True)
class Stored:
    """Numbers of the model, in float64, and how far storing them may have moved each."""

    numbers: Floats
    precision: Precision
    is_computed: bool = False

    @staticmethod
    def of(numbers: ArrayLike | Stored) -> Stored:
        if isinstance(numbers, Stored):
            return numbers
        floats, declared = as_floats(numbers), declared_precision(numbers)
        marks = getattr(getattr(numbers, "dtype", None), "metadata", None) or {}
        if _COMPUTED in marks:
            return Stored(floats, declared or FLOAT64, is_computed=True)
        if (before := marks.get(_BEFORE)) is not None and fits(floats, before):
            return Stored(floats, before)
        return Stored(floats, shown_precision([floats], declared) if declared else FLOAT64)

    @property
    def slack(self) -> Floats:
        return self.precision.rounding(self.numbers)


@dataclass(frozen=True)
class Affine:
    """A table of functions.

    Attributes:
        plain: For each source whose coefficients are stored numbers as they are, their precision.
            Most layers are like that, and need no table of slack.
        slack: Bounds on what storage and our float64 sums did to the other coefficients.
        offsets: The coarsest precision among the numbers in the offset, if there are any.
        is_folded: Whether the offset took arithmetic on stored numbers.
        precision: The coarsest among the numbers behind the coefficients in `slack`.
        casts: Bounds on what narrowing casts do to the values, over the sources' magnitudes.
        cast: The coarsest type of those casts.
        dtype: The type in which the model holds the values, if it says.
        held: The steps on the way here whose values may overflow.
        runtime: None as long as all was computed in float32 or wider.
        name: That of the last weight matrix applied.
    """

    table: AffineRows
    slack: AffineRows
    casts: AffineRows
    plain: Mapping[int, Precision] = field(default_factory=dict)
    offsets: Precision | None = None
    is_folded: bool = False
    precision: Precision = FLOAT64
    cast: Precision | None = None
    dtype: Precision | None = None
    held: tuple[tuple[AffineRows, Precision], ...] = ()
    runtime: RuntimeErrors | None = None
    name: str = ""

    @staticmethod
    def of_source(source: int, width: int, dtype: Precision | None = None) -> Affine:
        identity, zeros = Picks(np.arange(width), np.ones(width), width), AffineRows.zeros(width)
        return Affine(AffineRows({source: identity}, zeros.offset), zeros, zeros).typed(dtype)

    @staticmethod
    def of_constants(constants: Stored) -> Affine:
        numbers, zeros = constants.numbers, AffineRows.zeros(len(constants.numbers))
        if not constants.precision.absolute and not numbers.any():  # Padding.
            return Affine(zeros, zeros, zeros)
        slack = AffineRows({}, constants.slack)
        table, precision = AffineRows({}, numbers), constants.precision
        return Affine(table, slack, zeros, offsets=precision, is_folded=constants.is_computed)

    @staticmethod
    def stack(parts: Sequence[Affine]) -> Affine:
        if len(parts) == 1:
            return parts[0]
        kinds: dict[int, set[Precision | None]] = {}
        for part in parts:
            for source in part.table.terms:
                kinds.setdefault(source, set()).add(part.plain.get(source))
        mixed = [source for source, found in kinds.items() if len(found) > 1]
        parts = [part._spelled_out(mixed) for part in parts]
        tables = (AffineRows.stack([getattr(x, key) for x in parts]) for key in _TABLES)
        name = "+".join(dict.fromkeys(part.name for part in parts if part.name))[:200]
        joined = _joined(parts, *tables, name=name, is_folded=False)
        if not any(part.runtime for part in parts):
            return joined
        return replace(joined, runtime=RuntimeErrors.stack([(x.table, x._errors) for x in parts]))

    def __len__(self) -> int:
        return len(self.table)

    def whole_source(self) -> int | None:
        """The source whose values these are, unchanged and in order, if there is one."""
        return self.table.whole_source() if self.cast is None else None

    def take(self, rows: Ints) -> Affine:
        if is_range(rows, len(self)):
            return self
        tables = {key: getattr(self, key).take(rows) for key in _TABLES}
        return replace(self, **tables, runtime=self.runtime and self.runtime.take(rows))

    def scaled(self, gains: Stored) -> Affine:
        table, sizes = self.table.scaled(gains.numbers), np.abs(gains.numbers)
        if (sizes == 1).all():
            return replace(self, table=table)
        own = self._ahead_of(sizes)._spelled_out(self.plain)
        if not sizes.all() and any(step.whole_source() is None for step, _ in own.held):
            # Zero times an overflow is NaN. As matrices, the sources of those steps stay.
            table = replace(table, terms={k: dense(term) for k, term in table.terms.items()})
        # Exporters write 0.5 or 2 for the number itself, not for a rounded one.
        is_exact = np.isin(np.frexp(sizes)[0], (0, 0.5)).all()
        slack, precision = own.slack.scaled(sizes), FLOAT64 if is_exact else gains.precision
        if not is_exact:
            slack = slack.plus(abs(self.table).scaled(gains.slack + _sum_error(0) * sizes))
        result = own._after(table, slack, own.casts.scaled(sizes), precision)
        return replace(result, runtime=self.runtime and self.runtime.scaled(sizes)).as_result()

    def _ahead_of(self, factors: Floats) -> Affine:
        """Folding in these factors must not hide that the values have left float32's range."""
        if self.dtype != FLOAT32 or self.table.whole_source() is not None:
            return self
        sizes = self.table.row_sizes
        if sizes.max(initial=0.0) > _EXTREME:
            self = replace(self, held=(*self.held, (self.table, FLOAT32)))
        is_lost = (sizes > 0) & (sizes < _UNDERFLOW)
        # Faded neurons do underflow, and a norm then scales them by up to a thousand.
        least_gain = 1.0 if sizes.max(initial=0.0) < _UNDERFLOW else _EXTREME
        is_revived = is_lost.any() and np.abs(factors).max(initial=0.0) > least_gain
        return self.rounded_to(FLOAT32) if is_revived else self

    def plus(self, other: Affine) -> Affine:
        """Where a large term is taken away again, the digits that it cost stay lost."""
        result = self._plus(other)
        if result.dtype != FLOAT32 or not _may_cancel(self.table, other.table):
            return result
        if not _cancels(max(_size(self.table), _size(other.table)), result.table):
            return result
        return self.rounded_to(FLOAT32)._plus(other.rounded_to(FLOAT32))

    def _plus(self, other: Affine) -> Affine:
        shared = list(self.table.terms.keys() & other.table.terms.keys())
        parts = [self._spelled_out(shared), other._spelled_out(shared)]
        table, slack, casts = (getattr(parts[0], x).plus(getattr(parts[1], x)) for x in _TABLES)
        is_summed = self.table.offset.any() and other.table.offset.any()
        if shared or is_summed:
            summed = table.without([source for source in table.terms if source not in shared])
            slack = slack.plus(abs(summed).scaled(FLOAT64.relative))
        name = self.name or other.name
        result = _joined(parts, table, slack, casts, name=name, is_folded=bool(is_summed))
        if self.runtime or other.runtime:
            runtime = RuntimeErrors.add(*((x.table, x._errors) for x in (self, other)))
            result = replace(result, runtime=runtime)
        return result.as_result()

    def mapped(self, matrix: Stored, name: str) -> Affine:
        """`matrix @ self`. As in `plus`, large terms that cancel have cost digits."""
        result = self._mapped(matrix, name)
        if self.dtype != FLOAT32 or self.table.whole_source() is not None:
            return result
        term_sizes = np.abs(matrix.numbers) @ self.table.row_sizes
        if not _cancels(term_sizes.max(initial=0.0), result.table):
            return result
        return self.rounded_to(FLOAT32)._mapped(matrix, name)

    def _mapped(self, matrix: Stored, name: str) -> Affine:
        kept = [
            source
            for source, term in self.table.terms.items()
            if not (matrix.is_computed or source in self.slack.terms or source in self.plain)
            and only_selects(term)
        ]
        own = self._ahead_of(matrix.numbers)._spelled_out(self.plain)
        folded = abs(self.table.without(kept))
        slack = casts = AffineRows.zeros(len(matrix.numbers))
        if not (folded.is_zero and own.slack.is_zero and own.casts.is_zero):
            sizes = np.abs(matrix.numbers)
            errors = matrix.slack + _sum_error(len(self)) * sizes
            slack = own.slack.mapped(sizes).plus(folded.mapped(errors))
            casts = own.casts.mapped(sizes)
        result = own._after(self.table.mapped(matrix.numbers), slack, casts, matrix.precision)
        runtime = self.runtime and self.runtime.mapped(self.table, np.abs(matrix.numbers))
        plain = dict.fromkeys(kept, matrix.precision)
        return replace(result, plain=plain, runtime=runtime, name=name).as_result()

    def as_result(self) -> Affine:
        """As the result of an operator, which a runtime rounds to their type."""
        if self.dtype is None or not is_coarse(self.dtype):
            return self
        return replace(self, runtime=self._errors.rounded_to(self.dtype))

    def read_with(self, error: ReadError | None) -> Affine:
        """For the values of one source, as a runtime holds them."""
        if error is None:
            return self
        reads = dict.fromkeys(self.table.terms, error)
        return replace(self, runtime=replace(self._errors, reads=reads))

    def run_with(self, errors: AffineRows) -> Affine:
        """A runtime may be off by these weights on the sources' magnitudes as well."""
        if errors.is_zero:
            return self
        by_size = self._errors.by_size.plus(errors)
        return replace(self, runtime=replace(self._errors, by_size=by_size))

    def rounded_by_blocks(self) -> Affine:
        return replace(self, runtime=self._errors.rounded_by_blocks(self.table))

    @property
    def _errors(self) -> RuntimeErrors:
        return self.runtime or RuntimeErrors.none(len(self))

    def typed(self, dtype: Precision | None) -> Affine:
        """The same values, held in this type."""
        if dtype is None or dtype == FLOAT64:
            return replace(self, dtype=dtype)
        # Only float16 has so short a range that steps between a source and a layer are kept.
        is_watched = dtype == FLOAT16 or self.table.whole_source() is not None
        return replace(self, dtype=dtype, held=self.held + ((self.table, dtype),) * is_watched)

    def cast_to(self, dtype: Precision) -> Affine:
        """Likewise, without forgetting the range of the type that held them until now."""
        before = ((self.table, self.dtype),) if self.dtype else ()
        return replace(self, held=self.held + before).typed(dtype)

    def rounded_to(self, dtype: Precision, *, floor: float = 0.0) -> Affine:
        """After a narrowing cast, of values that are taken to be no smaller than `floor`."""
        sizes = abs(self.table).plus(self.casts)
        sizes = AffineRows(sizes.terms, sizes.offset + floor + dtype.absolute / dtype.relative)
        casts = self.casts.plus(sizes.scaled(dtype.relative))
        return replace(self, casts=casts, cast=_coarsest([self.cast, dtype]))

    def _spelled_out(self, sources: Iterable[int]) -> Affine:
        """With the rounding of these sources' coefficients moved into `slack`."""
        chosen = {source: self.plain[source] for source in sources if source in self.plain}
        if not chosen:
            return self
        terms = {
            source: precision.rounding(dense(self.table.terms[source]))
            for source, precision in chosen.items()
            if source in self.table.terms
        }
        return replace(
            self,
            slack=AffineRows({**self.slack.terms, **terms}, self.slack.offset),
            plain={source: x for source, x in self.plain.items() if source not in chosen},
            precision=Precision.coarsest(self.precision, *chosen.values()),
        )

    def _after(
        self, table: AffineRows, slack: AffineRows, casts: AffineRows, factors: Precision
    ) -> Affine:
        """The product with numbers of the precision `factors`."""
        has_offset = bool(self.table.offset.any())
        return replace(
            self,
            table=table,
            slack=slack,
            casts=casts,
            offsets=_coarsest([self.offsets, factors]) if has_offset else self.offsets,
            is_folded=has_offset,
            precision=Precision.coarsest(self.precision, *[factors] * bool(slack.terms)),
        ).typed(self.dtype)

    def rounding(self, places: Mapping[int, int]) -> dict[int, Rounding]:
        """That of the layer with these weights, whose sources are at `places`."""
        found = {}
        for source in self.table.terms:
            slack = dense(self.slack.terms[source]) if source in self.slack.terms else None
            found[places[source]] = (
                Rounding(self.plain.get(source, FLOAT64))
                if slack is None
                else Rounding(self.precision, slack)
            )
        slack = self.slack.offset[:, None] if self.is_folded else None
        return {**found, BIAS: Rounding(self.offsets or FLOAT64, slack)}

    def arithmetic(self, places: Mapping[int, int]) -> Arithmetic:
        reads: dict[int, Precision] = {}
        stages, sums = [], self.dtype
        for table, dtype in self.held:
            if (source := table.whole_source()) is not None and source in self.table.terms:
                known = reads.get(places[source], FLOAT64)
                reads[places[source]] = min(known, dtype, key=LARGEST.__getitem__)
            elif table is self.table:
                sums = min(sums or dtype, dtype, key=LARGEST.__getitem__)
            elif all(s in self.table.terms for s in table.terms):
                weights = {places[s]: _matrix(term) for s, term in table.terms.items()}
                stages.append(Intermediate(weights, table.offset, dtype))
        errors = {places[source]: dense(term) for source, term in self.casts.terms.items()}
        read = {source: places[source] for source in self.table.terms}
        return Arithmetic(
            sums=sums,
            reads=reads,
            stages=tuple(stages),
            cast=self.cast,
            cast_errors={**errors, BIAS: self.casts.offset[:, None]} if self.cast else {},
            runtime=self.runtime.of_layer(read) if self.runtime else None,
        )


_UNDERFLOW = float(np.finfo(np.float32).tiny)
"""Below this float32 loses digits, which a later factor cannot bring back."""
_EXTREME = 2.0**20
"""No trained weight is so large. A step with one is kept, so that its overflow can be seen."""
_TABLES = ("table", "slack", "casts")


def _joined(
    parts: Sequence[Affine],
    table: AffineRows,
    slack: AffineRows,
    casts: AffineRows,
    *,
    name: str,
    is_folded: bool,
) -> Affine:
    """The result of adding or stacking `parts`."""
    types = [part.dtype for part in parts if part.dtype]
    is_folded |= len({part.offsets for part in parts if part.table.offset.any()}) > 1
    with_offsets = [part for part in parts if part.table.offset.any()] or parts
    return Affine(
        table,
        slack,
        casts,
        plain={source: x for part in parts for source, x in part.plain.items()},
        offsets=_coarsest([part.offsets for part in with_offsets]),
        is_folded=is_folded or any(part.is_folded for part in parts),
        precision=Precision.coarsest(*(part.precision for part in parts)),
        cast=_coarsest([part.cast for part in parts]),
        held=tuple({(id(x[0]), x[1]): x for part in parts for x in part.held}.values()),
        name=name,
    ).typed(max(types, key=LARGEST.__getitem__, default=None))


def _may_cancel(a: AffineRows, b: AffineRows) -> bool:
    return bool(a.terms.keys() & b.terms.keys() or (a.offset.any() and b.offset.any()))


def _cancels(term_size: float, sums: AffineRows) -> bool:
    """Constants alone do not count, and nor does a value less itself: those are exact."""
    return term_size > HEAVY_CANCELLATION * _size(sums) and sums.largest > 0


def _size(table: AffineRows) -> float:
    return float(table.row_sizes.max(initial=0.0))


def _coarsest(precisions: Sequence[Precision | None]) -> Precision | None:
    return Precision.coarsest(*filter(None, precisions)) if any(precisions) else None


def _sum_error(count: int) -> float:
    """The error of a float64 sum of `count` products, relative to the sum of their sizes."""
    return (count + 2) * FLOAT64.relative


def _matrix(term: Term) -> Any:
    if not isinstance(term, Picks):
        return term
    from scipy.sparse import csr_array

    rows = np.arange(len(term.scale))
    return csr_array((term.scale, (rows, term.columns)), shape=(len(rows), term.width))
