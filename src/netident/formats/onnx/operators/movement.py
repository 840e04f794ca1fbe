"""Operators that only move, copy or drop entries."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netident.errors import InputError
from netident.formats.onnx.arguments import RESHAPING
from netident.formats.onnx.operators.call import OPERATORS, DenseCall, handles
from netident.formats.tracing import Traced, operations
from netident.formats.tracing.signal import concatenate, rearrange


def _moves(name: str, move: Callable[[DenseCall, NDArray[Any]], Any]) -> None:
    OPERATORS[name] = lambda call: rearrange(call.x, lambda array: move(call, array))


def _slice(call: DenseCall, array: NDArray[Any]) -> NDArray[Any]:
    index = [slice(None)] * array.ndim
    for axis, start, end, step in call.slices():
        index[axis] = slice(start, end, step)
    return array[tuple(index)]


def _gather(call: DenseCall, array: NDArray[Any]) -> NDArray[Any]:
    axis, indices = call.get("axis", 0), call.constant(1)
    call.check_result([array.size // array.shape[axis], indices.size])
    return np.take(array, indices, axis)


def _expand(call: DenseCall, array: NDArray[Any]) -> NDArray[Any]:
    shape = np.broadcast_shapes(array.shape, call.integers(1))
    call.check_result(shape)
    return np.broadcast_to(array, shape)


def _tile(call: DenseCall, array: NDArray[Any]) -> NDArray[Any]:
    repeats = call.integers(1)
    call.check_result(size * count for size, count in zip(array.shape, repeats, strict=True))
    return np.tile(array, repeats)


def _extract(call: DenseCall, array: NDArray[Any]) -> NDArray[Any]:
    call.check_result([*array.shape[:-1], call.constant(1).size])
    return array[..., call.integers(1)]


for _name in RESHAPING:
    _moves(_name, lambda call, array: array.reshape(call.new_shape(call.node.operator)))
_moves("Slice", _slice)
_moves("Gather", _gather)
_moves("Expand", _expand)
_moves("Tile", _tile)
_moves("Transpose", lambda call, a: a.transpose(call.get("perm")))
_moves("ai.onnx.ml.ArrayFeatureExtractor", _extract)
OPERATORS["Identity"] = lambda call: call.x


@handles("Concat")
def _concat(call: DenseCall) -> Traced:
    call.check_result([sum(value.size for value in call.values)])
    return concatenate(call.values, call.get("axis", 1))


@handles("Split")
def _split(call: DenseCall) -> list[Traced]:
    cuts = np.cumsum(call.split_sizes(len(call.node.outputs)))[:-1]
    return operations.split(call.x, cuts.tolist(), call.get("axis", 0))


@handles("Pad")
def _pad(call: DenseCall) -> Traced:
    widths, mode = call.pad_widths(), call.get("mode", "constant")
    kept = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths)
    x = rearrange(call.x, lambda array: array[kept])
    widths = [(max(before, 0), max(after, 0)) for before, after in widths]
    call.check_result(size + sum(pair) for size, pair in zip(x.shape, widths, strict=True))
    if mode == "constant":
        padded = operations.pad(x, widths, np.ravel(call.constant(2, "value", 0))[0])
        return np.asarray(padded, x.dtype) if isinstance(x, np.ndarray) else padded
    if mode not in ("reflect", "edge", "wrap"):
        raise ValueError(f"there is no mode {mode}")
    return rearrange(x, lambda array: np.pad(array, widths, mode))


@handles("Dropout")
def _dropout(call: DenseCall) -> Traced:
    if call.constant(2, default=False) and call.constant(1, default=0.5):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    return call.x
