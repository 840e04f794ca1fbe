"""The primitives in NumPy. Every array has one more axis in front, for independent draws."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netident.arrays import BATCH_ELEMENTS, Floats, row_batches
from netident.model.program import Node, Op

Multiply: TypeAlias = Callable[[Floats, Floats], Floats]


class Window(NamedTuple):
    """A sliding window over the last axes."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((n - 1) * d + 1 for n, d in zip(self.size, self.dilations, strict=True))

    def counts(self, shape: Sequence[int]) -> tuple[int, ...]:
        """How many windows fit along each of the last axes."""
        axes = zip(shape[-len(self.size) :], self.spans, self.strides, strict=True)
        return tuple((n - span) // stride + 1 for n, span, stride in axes)

    def view(self, x: np.ndarray) -> np.ndarray:
        axes: Any = tuple(range(-len(self.size), 0))
        every = np.lib.stride_tricks.sliding_window_view(x, self.spans, axes)
        kept: Any = ..., *(slice(None, None, n) for n in (*self.strides, *self.dilations))
        return every[kept]


class Opaque(NamedTuple):
    """An operator that can be run but not seen into. Equal labels promise equal operators."""

    label: str
    function: Callable[..., np.ndarray]


def aligned(x: np.ndarray, rank: int) -> np.ndarray:
    """With axes of size one after the draws, so that it broadcasts against this rank."""
    return x.reshape(len(x), *(1,) * (rank + 1 - x.ndim), *x.shape[1:])


def log_softmax(x: Floats) -> Floats:
    shifted = x - x.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def softmax(x: Floats) -> Floats:
    shares = x - x.max(axis=-1, keepdims=True)
    np.exp(shares, out=shares)
    shares /= shares.sum(axis=-1, keepdims=True)
    return shares


def ranks(x: Floats) -> Floats:
    return np.argsort(np.argsort(-x, axis=-1, kind="stable"), axis=-1).astype(np.float64)


def row_numbers(index: Floats, n_rows: int) -> np.ndarray:
    """A negative index counts from the end. One out of range, as free values give, wraps too."""
    return np.rint(np.nan_to_num(index)).astype(np.int64) % n_rows


def lookup(table: np.ndarray, index: Floats) -> np.ndarray:
    draws = aligned(np.arange(len(table)), index.ndim - 1)
    return table[draws, row_numbers(index, table.shape[1])]


def convolve(x: Floats, kernel: Floats, window: Window, multiply: Multiply = np.matmul) -> Floats:
    """(draws, n, channels, ...) with (draws or 1, filters, channels / groups, ...)."""
    if len(kernel) > 1:
        pairs = zip(np.broadcast_to(x, (len(kernel), *x.shape[1:])), kernel, strict=True)
        return np.concatenate([convolve(a[None], k[None], window, multiply) for a, k in pairs])
    rank, groups = len(window.size), x.shape[2] // kernel.shape[2]
    matrix = kernel.reshape(groups, kernel.shape[1] // groups, -1)
    images, counts = x.reshape(-1, *x.shape[2:]), window.counts(x.shape)
    order = 0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)
    patches = window.view(images).transpose(order)
    result = np.empty((len(images), kernel.shape[1], *counts))
    per_line = groups * matrix.shape[2] * math.prod(counts[1:])
    for some in row_batches(len(images), per_line * counts[0]):
        for lines in row_batches(counts[0], per_line, 4 * BATCH_ELEMENTS):
            chosen: Any = some, ..., lines, *(slice(None),) * (rank - 1)
            part = patches[chosen]
            columns = part.reshape(len(part), groups, matrix.shape[2], -1)
            target = result[some, :, lines]
            target[...] = multiply(matrix, columns).reshape(target.shape)
    return result.reshape(*x.shape[:2], *result.shape[1:])


def _with_draws(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    draws = max(map(len, arrays))
    return [np.broadcast_to(x, (draws, *x.shape[1:])) for x in arrays]


def apply(node: Node, xs: Sequence[np.ndarray], multiply: Multiply = np.matmul) -> np.ndarray:
    """The node's value, from those of its operands."""
    detail, rank = node.detail, len(node.shape)
    x = xs[0] if xs else np.empty(0)
    match node.op:
        case Op.WEIGHT:
            return detail.read().reshape(1, *node.shape)
        case Op.CONSTANT:
            return detail[None]
        case Op.RESHAPE:
            return x.reshape(len(x), *node.shape)
        case Op.TRANSPOSE:
            return x.transpose(0, *(axis + 1 for axis in detail))
        case Op.BROADCAST:
            return np.broadcast_to(aligned(x, rank), (len(x), *node.shape))
        case Op.SLICE:
            axis, kept = detail
            stop = None if kept.stop < 0 else kept.stop
            return x[*(slice(None),) * (axis + 1), slice(kept.start, stop, kept.step)]
        case Op.TAKE:
            return x[*(slice(None),) * (detail[0] + 1), detail[1]]
        case Op.WINDOWS:
            return detail.view(x)
        case Op.PAD:
            widths, fill = detail
            padded = np.full((len(x), *node.shape), fill)
            inner = zip(widths, x.shape[1:], strict=True)
            padded[:, *(slice(before, before + n) for (before, _), n in inner)] = x
            return padded
        case Op.CONCAT:
            return np.concatenate(_with_draws(xs), axis=detail + 1)
        case Op.ADD:
            return aligned(x, rank) + aligned(xs[1], rank)
        case Op.MUL:
            return aligned(x, rank) * aligned(xs[1], rank)
        case Op.MATMUL:
            return multiply(aligned(x, rank), aligned(xs[1], rank))
        case Op.CONV:
            return convolve(x, xs[1], detail, multiply)
        case Op.SUM:
            return x.sum(axis=tuple(axis + 1 for axis in detail), keepdims=True)
        case Op.CUMSUM:
            return x.cumsum(axis=detail + 1)
        case Op.WHERE:
            return np.where(aligned(x, rank) != 0, aligned(xs[1], rank), aligned(xs[2], rank))
        case Op.LOOKUP:
            return lookup(x, xs[1])
        case Op.ARGSORT:
            return np.argsort(x, axis=-1, kind="stable").astype(np.float64)
        case Op.UNIT:
            return detail.value(x)
        case Op.SOFTMAX:
            return log_softmax(x) if detail else softmax(x)
        case Op.MAX:
            return x.max(axis=-1)
        case Op.RANK:
            return ranks(x)
        case Op.OPAQUE:
            draws = zip(*_with_draws(xs), strict=True) if xs else [()]
            results = [np.asarray(detail.function(*each)).astype(np.float64) for each in draws]
            return np.stack(results).reshape(len(results), *node.shape)
    raise AssertionError(f"{node.op} has no value of its own")
