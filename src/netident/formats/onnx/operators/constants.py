"""Operators on types, shapes and constants."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from netident.errors import InputError
from netident.formats.onnx.operators.call import OPERATORS, DenseCall, handles
from netident.formats.tracing import Signal, Traced
from netident.formats.tracing.affine import converted
from netident.network import FLOAT64

ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name.lower()) for name in ("Sqrt", "Exp", "Log", "Reciprocal", "Abs")},
    **{name: getattr(np, name.lower()) for name in ("Floor", "Ceil", "Equal", "Greater", "Less")},
    "Not": np.logical_not,
    "Where": np.where,
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
}
"""Elementwise operators, for where none of their inputs depends on the data."""


@handles("Cast", "CastLike")
def _cast(call: DenseCall) -> Traced:
    if call.node.operator == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(call.get("to"))
    elif isinstance(like := call.values[1], Signal):
        dtype = np.dtype((like.table.dtype or FLOAT64).name)
    else:
        dtype = like.dtype
    if not isinstance(call.x, Signal):
        if dtype.name.startswith(("float8", "float6", "float4")) and dtype != call.x.dtype:
            raise InputError(f"it rounds constants to {dtype.name}. Store them in that type.")
        return converted(call.x, dtype)
    return call.tracer.cast(call.x, dtype)


OPERATORS["Shape"] = lambda call: np.array(call.x.shape, np.int64)[
    call.get("start") : call.get("end")
]
OPERATORS["Size"] = lambda call: np.int64(call.x.size)


@handles("Constant")
def _constant(call: DenseCall) -> Any:
    ((key, value),) = call.node.attributes.items()
    return np.float32(value) if key.startswith("value_float") else value


@handles("ConstantOfShape")
def _constant_of_shape(call: DenseCall) -> Traced:
    call.check_result(call.integers(0))
    return np.full(call.integers(0), call.get("value", np.zeros(1, np.float32)).ravel()[0])


@handles("Range")
def _range(call: DenseCall) -> Traced:
    start, stop, step = (call.constant(position).item() for position in range(3))
    call.check_result([(stop - start) // step])
    return np.arange(start, stop, step, dtype=call.constant(0).dtype)
