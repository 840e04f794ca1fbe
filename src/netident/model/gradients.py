"""Reverse-mode derivatives of a program, for aiming an input at one unit."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netident.arrays import Floats, row_batches
from netident.model import kernels
from netident.model.interpreter import Interpreter
from netident.model.program import VIEWS, Node, Op, Shape

_STEP = 1e-6
"""For the slope of a unit. Aiming needs a few digits only."""


def summed_to(g: np.ndarray, shape: Shape) -> Floats:
    """Undo broadcasting."""
    g = g.sum(axis=tuple(range(1, g.ndim - len(shape))))
    return g.sum(axis=tuple(k + 1 for k, n in enumerate(shape) if n == 1), keepdims=True)


def moved_back(node: Node, g: Floats, shapes: Sequence[Shape], which: int = 0) -> Floats:
    """Send each entry of a rearranged tensor to where it came from in one operand, and add."""
    shape = shapes[which]
    match node.op:
        case Op.RESHAPE:
            return g.reshape(len(g), *shape)
        case Op.TRANSPOSE:
            return g.transpose(0, *(np.argsort(node.detail) + 1))
        case Op.BROADCAST:
            return summed_to(g, shape)
        case Op.SLICE:
            result = np.zeros((len(g), *shape), g.dtype)
            kernels.apply(node, [result])[...] = g
            return result
        case Op.PAD:
            inner = zip(node.detail[0], shape, strict=True)
            return g[:, *(slice(before, before + n) for (before, _), n in inner)]
        case Op.CONCAT:
            start = sum(each[node.detail] for each in shapes[:which])
            return g.take(range(start, start + shape[node.detail]), axis=node.detail + 1)
    size = math.prod(shape)
    source = kernels.apply(node, [np.arange(size).reshape(1, *shape)]).ravel()
    return np.array([np.bincount(source, each.ravel(), size).reshape(shape) for each in g])


def gradient(
    interpreter: Interpreter,
    values: Mapping[int, np.ndarray],
    end: int,
    seed: Floats,
    visit: Callable[[int, Floats], None] = lambda *_: None,
) -> dict[str, Floats]:
    """Of `sum(seed * values[end])`, by each real input. `values` has every ancestor.

    Args:
        visit: Is given each node on the way, and the gradient by it.
    """
    nodes, pending, found = interpreter.program.nodes, {end: seed}, {}
    with np.errstate(all="ignore"):
        for index in range(end, -1, -1):
            if (g := pending.pop(index, None)) is None:
                continue
            node = nodes[index]
            visit(index, g)
            if node.op is Op.INPUT:
                found[node.detail] = g
            xs = [interpreter.wide(x, values[x]) for x in node.operands]
            for which, operand in enumerate(node.operands):
                if nodes[operand].varies and nodes[operand].kind == "float":
                    back = _pull(node, g, xs, values[index], which)
                    if back is not None:
                        pending[operand] = pending.get(operand, 0) + np.nan_to_num(back)
    return found


def _pull(node: Node, g: Floats, xs: list[Floats], y: Floats, which: int) -> Floats | None:
    shapes, x, rank = [each.shape[1:] for each in xs], xs[0], len(node.shape)
    if node.op in VIEWS or node.op in (Op.PAD, Op.CONCAT):
        return moved_back(node, g, shapes, which)
    match node.op:
        case Op.ADD:
            return summed_to(g, shapes[which])
        case Op.MUL:
            return summed_to(g * kernels.aligned(xs[1 - which], rank), shapes[which])
        case Op.WHERE if which:
            return summed_to(g * ((kernels.aligned(x, rank) != 0) == (which == 1)), shapes[which])
        case Op.MATMUL:
            other = kernels.aligned(xs[1 - which], rank).swapaxes(-1, -2)
            return summed_to(other @ g if which else g @ other, shapes[which])
        case Op.CONV if not which and len(xs[1]) == 1:
            return _pull_convolution(g, xs[1][0], node.detail, shapes[0])
        case Op.SUM:
            return np.broadcast_to(g, (len(g), *shapes[0]))
        case Op.CUMSUM:
            return np.flip(np.flip(g, node.detail + 1).cumsum(node.detail + 1), node.detail + 1)
        case Op.UNIT:
            step = _STEP * np.maximum(np.abs(x), _STEP)
            return g * (node.detail.value(x + step) - node.detail.value(x - step)) / (2 * step)
        case Op.SOFTMAX if node.detail:
            return g - np.exp(y) * g.sum(axis=-1, keepdims=True)
        case Op.SOFTMAX:
            return y * (g - (g * y).sum(axis=-1, keepdims=True))
        case Op.MAX:
            return g[..., None] * (x == y[..., None])
    return None


def _pull_convolution(g: Floats, kernel: Floats, window: kernels.Window, shape: Shape) -> Floats:
    groups, counts = shape[1] // kernel.shape[1], g.shape[3:]
    grouped = g.reshape(*g.shape[:2], groups, len(kernel) // groups, -1)
    result = np.zeros((len(g), *shape))
    taps = list(np.ndindex(*window.size))
    by_tap = kernel.reshape(groups, -1, kernel.shape[1], len(taps)).transpose(0, 3, 2, 1)
    # Where there are few channels, one product for each tap would mostly wait for memory.
    for some in row_batches(len(taps), shape[1] * shape[0] * math.prod(counts)):
        matrix = by_tap[:, some].reshape(groups, -1, by_tap.shape[-1])
        for own, pulled in zip(result, grouped, strict=True):
            parts = (matrix @ pulled).reshape(shape[0], groups, len(taps[some]), -1)
            for tap, part in zip(taps[some], np.moveaxis(parts, 2, 0), strict=True):
                steps = zip(tap, window.dilations, window.strides, counts, strict=True)
                spans = (slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps)
                reached: Any = ..., *spans
                own[reached] += part.reshape(*shape[:2], *counts)
    return result
