"""Operators that only move, copy or drop entries."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netident.errors import InputError
from netident.formats.limits import MAX_ENTRIES, check_size
from netident.formats.onnx.operators.call import OPERATORS, Call, handles
from netident.formats.tracing import Value, operations
from netident.formats.tracing.signal import concatenate, rearrange


def _moves(name: str, move: Callable[[Call, NDArray[Any]], Any]) -> None:
    OPERATORS[name] = lambda call: rearrange(call.x, lambda array: move(call, array))


def _reshape(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    sizes = call.integers(1, "shape")
    if not call.get("allowzero"):
        sizes = [size or array.shape[axis] for axis, size in enumerate(sizes)]
    return array.reshape(sizes)


def _slice(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    starts, ends = call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = call.integers(3, "axes", range(len(starts))), call.integers(4) or [1] * len(ends)
    index = [slice(None)] * array.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return array[tuple(index)]


def _gather(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    axis, indices = call.get("axis", 0), call.constant(1)
    check_size([array.size // array.shape[axis], indices.size], MAX_ENTRIES, "its result")
    return np.take(array, indices, axis)


def _expand(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    shape = np.broadcast_shapes(array.shape, call.integers(1))
    check_size(shape, MAX_ENTRIES, "its result")
    return np.broadcast_to(array, shape)


def _tile(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    check_size([array.size, *call.integers(1)], MAX_ENTRIES, "its result")
    return np.tile(array, call.integers(1))


_moves("Reshape", _reshape)
_moves("Slice", _slice)
_moves("Gather", _gather)
_moves("Expand", _expand)
_moves("Tile", _tile)
_moves("Flatten", lambda call, a: a.reshape(math.prod(a.shape[: call.get("axis", 1)]), -1))
_moves("Transpose", lambda call, a: a.transpose(call.get("perm")))
_moves("Squeeze", lambda call, a: a.squeeze(tuple(call.integers(1, "axes")) or None))
_moves("Unsqueeze", lambda call, a: np.expand_dims(a, tuple(call.integers(1, "axes"))))
_moves("ai.onnx.ml.ArrayFeatureExtractor", lambda call, a: a[..., call.integers(1)])
OPERATORS["Concat"] = lambda call: concatenate(call.values, call.get("axis", 1))
OPERATORS["Identity"] = lambda call: call.x


@handles("Split")
def _split(call: Call) -> list[Value]:
    axis, count = call.get("axis", 0), len(call.node.outputs)
    sizes = call.integers(1, "split") or [-(-call.x.shape[axis] // count)] * count
    return operations.split(call.x, np.cumsum(sizes)[:-1].tolist(), axis)


@handles("Pad")
def _pad(call: Call) -> Value:
    pads, axes = call.integers(1, "pads"), call.integers(3) or range(call.x.ndim)
    if call.get("mode", "constant") != "constant" or min(pads) < 0:
        raise InputError("only padding with a constant can be read.")
    widths = [(0, 0)] * call.x.ndim
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = pair[0], pair[1]
    return operations.pad(call.x, widths, np.ravel(call.constant(2, "value", 0.0))[0])


@handles("Dropout")
def _dropout(call: Call) -> Value:
    if call.constant(2, default=False) and call.constant(1, default=0.5):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    return call.x
