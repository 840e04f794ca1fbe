"""A tensor whose entries are affine functions of the input and of the layers found so far."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netident.arrays import Ints
from netident.errors import InputError
from netident.formats.limits import MAX_ENTRIES, MAX_UNROLLED, check_size
from netident.formats.tracing.affine import Affine, Stored
from netident.formats.tracing.affine import as_floats as as_floats

NO_SAMPLE = -1


class NotAffineError(InputError):
    """An operation on computed values is neither affine nor a known activation."""


class MixedSamplesError(InputError):
    def __init__(self) -> None:
        super().__init__(
            "it mixes the samples of a batch or treats them differently, and a network is a "
            "function of one sample."
        )


@dataclass(frozen=True, eq=False)
class Signal:
    """Entry `i` is function `rows[i]` of `table`, applied to sample `samples[i]` of the batch.

    Moving entries about touches only the two index arrays. The samples of a batch share their
    functions, so a batch costs no more weights than one sample, and mixing is seen when it happens.
    """

    table: Affine
    rows: Ints
    samples: Ints

    __array_ufunc__ = None  # Makes `array + signal` come here.

    @staticmethod
    def of(value: Traced | Stored | float) -> Signal:
        if isinstance(value, Signal):
            return value
        numbers, rows = _distinct_numbers(value)
        return Signal(Affine.of_constants(numbers), rows, np.full(rows.shape, NO_SAMPLE))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape

    @property
    def ndim(self) -> int:
        return self.rows.ndim

    @property
    def size(self) -> int:
        return self.rows.size

    def __add__(self, other: Traced | Stored | float) -> Signal:
        other = Signal.of(other)
        mine, theirs, rows = _distinct_pairs(self.rows, other.rows)
        samples = _common_sample(np.stack(np.broadcast_arrays(self.samples, other.samples), -1))
        return Signal(self.table.take(mine).plus(other.table.take(theirs)), rows, samples)

    def __mul__(self, other: Traced | Stored | float) -> Signal:
        if isinstance(other, Signal):
            raise NotAffineError("it multiplies two computed values.")
        gains, which = _distinct_numbers(other)
        mine, theirs, rows = _distinct_pairs(self.rows, which)
        table = self.table.take(mine).scaled(replace(gains, numbers=gains.numbers[theirs]))
        return Signal(table, rows, np.broadcast_to(self.samples, rows.shape))

    def __truediv__(self, other: Traced | Stored | float) -> Signal:
        if isinstance(other, Signal):
            raise NotAffineError("it divides by a computed value.")
        divisor = Stored.of(other)
        # The inverse of a number is as precise, relatively, as the number.
        precision = replace(divisor.precision, absolute=0.0)
        return self * Stored(1 / divisor.numbers, precision)

    def __rtruediv__(self, other: Traced | float) -> Signal:
        return Signal.of(other) / self

    def __neg__(self) -> Signal:
        return self * -1.0

    def __sub__(self, other: Traced | Stored | float) -> Signal:
        return self + -Signal.of(other)

    def __rsub__(self, other: Traced | float) -> Signal:
        return -self + other

    __radd__, __rmul__ = __add__, __mul__

    def linear(self, weights: ArrayLike | Stored, name: str = "") -> Signal:
        """Apply an (outputs, inputs) matrix along the last axis."""
        stored = Stored.of(weights)
        matrix = stored.numbers
        if matrix.ndim != 2 or matrix.shape[1:] != self.shape[-1:] or not matrix.size:
            raise ValueError(f"weights of shape {matrix.shape} do not fit values of {self.shape}")
        shape = (*self.shape[:-1], len(matrix))
        check_size(shape, MAX_ENTRIES, "its result")
        lines: dict[bytes, int] = {}
        which = [
            lines.setdefault(line.tobytes(), len(lines))
            for line in self.rows.reshape(-1, self.shape[-1])
        ]
        samples = _common_sample(self.samples)
        if len(lines) > 1:
            unrolled = len(lines), len(matrix), self.table.table.n_columns
            check_size(unrolled, MAX_UNROLLED, "unrolled into a dense layer, it")
        parts = [self.table.take(np.frombuffer(x, np.intp)).mapped(stored, name) for x in lines]
        rows = np.add.outer(np.array(which) * len(matrix), np.arange(len(matrix)))
        return Signal(
            Affine.stack(parts), rows.reshape(shape), np.broadcast_to(samples[..., None], shape)
        )

    def distinct(self) -> tuple[Affine, Ints]:
        """Each function that occurs, once and in order, and where each entry stands among them."""
        first, rows = _first_appearances(self.rows)
        return self.table.take(self.rows.ravel()[first]), rows


Traced: TypeAlias = Signal | NDArray[Any]


def rearrange(value: Traced, move: Callable[[NDArray[Any]], Any]) -> Traced:
    """Apply a NumPy function that only moves, copies or drops entries."""
    if not isinstance(value, Signal):
        return np.asarray(move(value))
    rows = np.asarray(move(value.rows))
    check_size(rows.shape, MAX_ENTRIES, "its result")
    return Signal(value.table, rows, np.asarray(move(value.samples)))


def concatenate(values: Sequence[Traced], axis: int) -> Traced:
    check_size([sum(value.size for value in values)], MAX_ENTRIES, "its result")
    constants = [value for value in values if not isinstance(value, Signal)]
    if len(constants) == len(values):
        return np.concatenate(constants, axis)
    signals = [Signal.of(value) for value in values]
    tables, rows = zip(*(signal.distinct() for signal in signals), strict=True)
    starts = np.cumsum([0, *map(len, tables)])
    return Signal(
        Affine.stack(tables),
        np.concatenate([part + start for part, start in zip(rows, starts, strict=False)], axis),
        np.concatenate([signal.samples for signal in signals], axis),
    )


def _common_sample(samples: Ints) -> Ints:
    """The sample to which each line along the last axis belongs."""
    sample = samples.max(axis=-1, keepdims=True)
    if ((samples != sample) & (samples != NO_SAMPLE)).any():
        raise MixedSamplesError
    return sample[..., 0]


def _distinct_numbers(value: ArrayLike | Stored) -> tuple[Stored, Ints]:
    stored = Stored.of(value)
    numbers, which = np.unique(stored.numbers, return_inverse=True)
    return replace(stored, numbers=numbers), which.reshape(stored.numbers.shape)


def _first_appearances(keys: Ints) -> tuple[Ints, Ints]:
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    order = np.argsort(first)
    return first[order], np.asarray(np.argsort(order)[which]).reshape(keys.shape)


def _distinct_pairs(a: Ints, b: Ints) -> tuple[Ints, Ints, Ints]:
    """The pairs that occur when `a` and `b` are broadcast, and which pair each entry has."""
    check_size(np.broadcast_shapes(a.shape, b.shape), MAX_ENTRIES, "its result")
    a, b = np.broadcast_arrays(a, b)
    first, which = _first_appearances(a * (b.max(initial=0) + 1) + b)
    return a.ravel()[first], b.ravel()[first], which
