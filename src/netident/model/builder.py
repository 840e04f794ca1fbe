"""The primitives, with NumPy's conventions for axes and broadcasting.

A few spellings of one function are brought to one form here, such as `1 / sqrt(x)` and `x**-0.5`.
Shapes that do not fit raise `ValueError`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from netident.model import functions
from netident.model.branches import as_activation
from netident.model.functions import FUNCTIONS, Function
from netident.model.kernels import Opaque, Window
from netident.model.program import Kind, Op
from netident.model.recorder import Operand, Recorder, Value

Axes = int | Sequence[int] | None

_LARGEST_PRODUCT = 4
"""Whole powers up to this are written as products. GELU's tanh form has a cube."""


class Builder(Recorder):
    """Builds a `Program`. `elementwise`, `layers` and `indexing` hold the compound operations."""

    def reshape(self, x: Operand, shape: Sequence[int]) -> Value:
        x = self.value(x)
        shape = np.broadcast_to(False, x.shape).reshape(tuple(shape)).shape
        if x.node.op is Op.RESHAPE and x.operands[0].kind == x.kind:
            x = x.operands[0]
        return x if shape == x.shape else self.emit(Op.RESHAPE, [x], None, shape, x.kind)

    def transpose(self, x: Operand, order: Sequence[int]) -> Value:
        x = self.value(x)
        order = normalize_axis_tuple(tuple(order), x.ndim)
        if len(order) != x.ndim:
            raise ValueError(f"{order} is no order of {x.ndim} axes")
        if x.node.op is Op.TRANSPOSE:
            x, order = x.operands[0], tuple(x.node.detail[axis] for axis in order)
        if order == tuple(range(x.ndim)):
            return x
        return self.emit(Op.TRANSPOSE, [x], order, [x.shape[axis] for axis in order], x.kind)

    def moveaxis(self, x: Operand, source: int, destination: int) -> Value:
        x = self.value(x)
        order = list(range(x.ndim))
        order.insert(normalize_axis_index(destination, x.ndim), order.pop(source))
        return self.transpose(x, order)

    def broadcast(self, x: Operand, shape: Sequence[int]) -> Value:
        """To the shape that it has in common with this one."""
        x = self.value(x)
        shape = np.broadcast_shapes(x.shape, tuple(shape))
        return x if shape == x.shape else self.emit(Op.BROADCAST, [x], None, shape, x.kind)

    def slice(
        self, x: Operand, axis: int, start: int | None, stop: int | None, step: int = 1
    ) -> Value:
        """As Python's `start:stop:step`."""
        x = self.value(x)
        axis = normalize_axis_index(axis, x.ndim)
        kept = range(x.shape[axis])[start:stop:step] or range(0)
        if kept == range(x.shape[axis]):
            return x
        if kept and kept.step == 1 and x.node.op is Op.CONCAT and x.node.detail == axis:
            # Writing in place joins parts that have nothing to do with each other.
            parts, at = [], 0
            for part in x.operands:
                ends = max(0, kept.start - at), max(0, kept.stop - at)
                parts.append(self.slice(part, axis, *ends))
                at += part.shape[axis]
            return self.as_kind(self.concat(parts, axis), x.kind)
        shape = *x.shape[:axis], len(kept), *x.shape[axis + 1 :]
        return self.emit(Op.SLICE, [x], (axis, kept), shape, x.kind)

    def take(self, x: Operand, index: Operand, axis: int = 0) -> Value:
        """As `np.take`. With an index that depends on an input, this is a lookup."""
        x, index = self.value(x), self.value(index)
        axis = normalize_axis_index(axis, x.ndim)
        if (known := self.known(index)) is None:
            table = self.moveaxis(x, axis, 0)
            shape, n = (*index.shape, *table.shape[1:]), index.ndim
            found = self.emit(Op.LOOKUP, [table, index], None, shape, x.kind)
            order = *range(n, n + axis), *range(n), *range(n + axis, found.ndim)
            return self.transpose(found, order)
        rows, size = np.rint(known).astype(np.intp), x.shape[axis]
        if rows.size and not -size <= rows.min() <= rows.max() < size:
            raise ValueError(f"an index is outside an axis of size {size}")
        shape = *x.shape[:axis], *rows.shape, *x.shape[axis + 1 :]
        return self.emit(Op.TAKE, [x], (axis, np.asarray(rows % max(1, size))), shape, x.kind)

    def windows(self, x: Operand, window: Window) -> Value:
        """Sliding windows over the last axes: (..., *how many fit, *window.size)."""
        x = self.value(x)
        shape = *x.shape[: -len(window.size)], *_counts(x, window), *window.size
        return self.emit(Op.WINDOWS, [x], window, shape, x.kind)

    def pad(self, x: Operand, widths: Sequence[tuple[int, int]], fill: float = 0.0) -> Value:
        """Widths before and after each of the last axes. Negative ones crop."""
        x = self.value(x)
        widths = [(0, 0)] * (x.ndim - len(widths)) + [(int(a), int(b)) for a, b in widths]
        added = tuple((max(0, before), max(0, after)) for before, after in widths)
        shape = tuple(n + sum(pair) for n, pair in zip(x.shape, added, strict=True))
        if shape != x.shape:
            x = self.emit(Op.PAD, [x], (added, float(fill)), shape, x.kind)
        for axis, (before, after) in enumerate(widths):
            if min(before, after) < 0:
                x = self.slice(x, axis, max(0, -before), max(0, shape[axis] + min(0, after)))
        return x

    def concat(self, parts: Sequence[Operand], axis: int) -> Value:
        xs = [self.value(part) for part in parts]
        xs = [x for x in xs if math.prod(x.shape)] or xs
        axis = normalize_axis_index(axis, xs[0].ndim)
        if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in xs}) > 1:
            raise ValueError(f"cannot join the shapes {[x.shape for x in xs]}")
        shape = *xs[0].shape[:axis], sum(x.shape[axis] for x in xs), *xs[0].shape[axis + 1 :]
        return xs[0] if len(xs) == 1 else self.emit(Op.CONCAT, xs, axis, shape, _widest(xs))

    def add(self, x: Operand, y: Operand) -> Value:
        xs = [self.value(x), self.value(y)]
        return self.emit(Op.ADD, xs, None, _common(xs), _widest(xs, "int"))

    def mul(self, x: Operand, y: Operand) -> Value:
        xs = [self.value(x), self.value(y)]
        return self.emit(Op.MUL, xs, None, _common(xs), _widest(xs))

    def div(self, x: Operand, y: Operand) -> Value:
        """True division."""
        x, y = self.value(x), self.value(y)
        total = y.operands[0] if y.node.op is Op.BROADCAST else y
        if x.node.op is Op.UNIT and x.node.detail.name == "exp" and total.node.op is Op.SUM:
            axes = total.node.detail
            if total.node.operands == (x.index,) and len(axes) == 1 and y.ndim == x.ndim:
                return self.broadcast(self.softmax(x.operands[0], axes[0]), y.shape)
        return x * self.power(y, -1)

    def matmul(self, x: Operand, y: Operand) -> Value:
        x, y = self.value(x), self.value(y)
        if y.ndim == 1:
            return self.reshape(x @ self.reshape(y, (-1, 1)), x.shape[:-1])
        if x.ndim == 1:
            return self.reshape(self.reshape(x, (1, -1)) @ y, (*y.shape[:-2], y.shape[-1]))
        if x.shape[-1] != y.shape[-2]:
            raise ValueError(f"cannot multiply the shapes {x.shape} and {y.shape}")
        shape = *np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]
        return self.emit(Op.MATMUL, [x, y], None, shape, _widest([x, y], "int"))

    def correlate(self, x: Operand, kernel: Operand, window: Window) -> Value:
        """(n, channels, ...) with (filters, channels / groups, ...), and no padding."""
        x, kernel = self.value(x), self.value(kernel)
        groups, rest = divmod(x.shape[1], kernel.shape[1])
        if x.ndim != kernel.ndim or rest or not groups or kernel.shape[0] % groups:
            raise ValueError(f"a kernel of shape {kernel.shape} does not fit {x.shape}")
        shape = x.shape[0], kernel.shape[0], *_counts(x, window)
        return self.emit(Op.CONV, [x, kernel], window, shape, "float")

    def sum(self, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
        x = self.value(x)
        over = axes_of(x, axes)
        shape = [1 if axis in over else n for axis, n in enumerate(x.shape)]
        total = self.emit(Op.SUM, [x], over, shape, _widest([x], "int"))
        return total if keepdims else self.reshape(total, _without(x.shape, over))

    def mean(self, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
        x = self.value(x)
        count = math.prod(x.shape[axis] for axis in axes_of(x, axes))
        return self.sum(x, axes, keepdims) * (1 / count if count else math.nan)

    def cumsum(self, x: Operand, axis: int) -> Value:
        x = self.value(x)
        axis = normalize_axis_index(axis, x.ndim)
        return self.emit(Op.CUMSUM, [x], axis, x.shape, _widest([x], "int"))

    def where(self, condition: Operand, x: Operand, y: Operand) -> Value:
        """The condition holds zeros and ones."""
        xs = [self.value(condition), self.value(x), self.value(y)]
        known = self.known(xs[0])
        if known is not None and (known.all() or not known.any()):
            return self.broadcast(xs[1] if known.all() else xs[2], _common(xs))
        if (plain := as_activation(*xs)) is not None:
            return self.broadcast(plain, _common(xs))
        return self.emit(Op.WHERE, xs, None, _common(xs), _widest(xs[1:]))

    def unit(self, function: str | Function, x: Operand) -> Value:
        """An elementwise function that is not a polynomial, such as one of `FUNCTIONS`."""
        x = self.value(x)
        function = FUNCTIONS[function] if isinstance(function, str) else function
        if x.node.op is Op.SOFTMAX and function.name == ("exp" if x.node.detail else "log"):
            return self.softmax(x.operands[0], log=not x.node.detail)
        if x.kind != "float" and function.name in ("floor", "round", "trunc"):
            return x
        if x.node.op is Op.UNIT and x.node.detail.name == function.name == "relu":
            return x
        kind: Kind = "bool" if function.is_test else x.kind if function.name == "relu" else "float"
        return self.emit(Op.UNIT, [x], function, x.shape, kind)

    def power(self, x: Operand, exponent: Operand) -> Value:
        x, exponent = self.value(x), self.value(exponent)
        if (p := self.scalar(exponent)) is None:
            if x.varies or exponent.varies:
                return self.unit("exp", exponent * self.unit("log", x))
            return self.constant(self.at_example(x) ** self.at_example(exponent))
        x = self.broadcast(x, exponent.shape)
        if p == 0:
            return self.broadcast(1.0, x.shape)
        inner = x.node.detail if x.node.op is Op.UNIT else None
        # A root's argument is not negative, so its powers combine.
        if inner is not None and inner.name.startswith("power") and inner.homogeneity % 1:
            return self.power(x.operands[0], p * inner.homogeneity)
        if p in range(1, _LARGEST_PRODUCT + 1):
            return x if p == 1 else self.power(x, p - 1) * x
        if x.node.op is Op.BROADCAST:
            return self.broadcast(self.power(x.operands[0], p), x.shape)
        return self.unit(functions.power(p), x)

    def softmax(self, x: Operand, axis: int = -1, *, log: bool = False) -> Value:
        last = self.moveaxis(x, axis, -1)
        return self.moveaxis(self.emit(Op.SOFTMAX, [last], log, last.shape, "float"), -1, axis)

    def max(self, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
        x = self.value(x)
        over = axes_of(x, axes)
        kept = _without(range(x.ndim), over)
        shape, count = _without(x.shape, over), math.prod(x.shape[axis] for axis in over)
        rows = self.reshape(self.transpose(x, (*kept, *over)), (*shape, count))
        largest = rows if count == 1 else self.emit(Op.MAX, [rows], None, shape, x.kind)
        ones = [1 if axis in over else n for axis, n in enumerate(x.shape)]
        return self.reshape(largest, ones if keepdims else shape)

    def argsort(self, x: Operand, axis: int = -1) -> Value:
        """Indices from the largest entry down. Of equal entries, the first comes first."""
        last = self.moveaxis(x, axis, -1)
        ranks = self.emit(Op.RANK, [last], None, last.shape, "int")
        return self.moveaxis(self.emit(Op.ARGSORT, [ranks], None, last.shape, "int"), -1, axis)

    def opaque(
        self,
        label: str,
        function: Callable[..., Any],
        operands: Sequence[Operand],
        shape: Sequence[int],
        kind: Kind = "float",
    ) -> Value:
        """One result of an operator that we cannot see into.

        Args:
            label: The operator, all its attributes, and which of its results this is.
            function: Takes the operands as float64 arrays, and returns an array of this shape.
        """
        xs = [self.value(x) for x in operands]
        return self.emit(Op.OPAQUE, xs, Opaque(label, function), shape, kind)

    def as_kind(self, x: Operand, kind: Kind) -> Value:
        """The same numbers, known to be of this kind. `elementwise.cast` converts them."""
        x = self.value(x)
        return x if x.kind == kind else self.emit(Op.RESHAPE, [x], None, x.shape, kind)


def axes_of(x: Value, axes: Axes) -> tuple[int, ...]:
    if axes is None or not x.ndim:
        return tuple(range(x.ndim))
    return tuple(sorted(normalize_axis_tuple(np.atleast_1d(axes).tolist(), x.ndim)))


def _without(items: Sequence[int], axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(item for axis, item in enumerate(items) if axis not in axes)


def _common(xs: Sequence[Value]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape for x in xs))


def _widest(xs: Sequence[Value], least: Kind = "bool") -> Kind:
    kinds: list[Kind] = [least, *(x.kind for x in xs)]
    return max(kinds, key=("bool", "int", "float").index)


def _counts(x: Value, window: Window) -> tuple[int, ...]:
    if min(counts := window.counts(x.shape)) < 1:
        raise ValueError(f"a window of size {window.size} does not fit the shape {x.shape}")
    return counts
