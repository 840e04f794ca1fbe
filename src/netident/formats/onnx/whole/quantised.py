"""Quantising and dequantising. The other quantised operators are compounds of these."""

from typing import Any

import numpy as np

from netident.activations import dynamic_quantiser
from netident.formats.onnx import levels
from netident.formats.onnx.compounds import WHOLE_SUMS
from netident.formats.onnx.whole.call import Call, Typed, rule
from netident.model import Value
from netident.model.quantisation import dynamic_levels, whole_steps

_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def _spread(call: Call, place: int) -> Value:
    """A scale or a zero point, so that it broadcasts against the first input."""
    found: Any = levels.layout(call[place].shape, call[0].shape, call.attributes)
    is_blocked = bool(found) and isinstance(found[0], np.ndarray)
    return call.b.take(call[place], *found) if is_blocked else call.b.reshape(call[place], found)


@rule("QuantizeLinear")
def _quantise(call: Call) -> Typed:
    b, x, zero = call.b, call[0], call.optional(2)
    dtype = levels.output_type(call.attributes, _UINT8 if zero is None else call.types[2])
    zeros, scales = np.zeros(1) if zero is None else b.known(zero), b.known(call[1])
    call.require(levels.is_whole(dtype) and not call.get("precision"))
    if (known := b.known(x)) is not None and scales is not None and zeros is not None:
        scales = scales.astype(call.types[1])
        return Typed(levels.quantised(known, scales, zeros, dtype, call.attributes), dtype)
    # A division in 16 bits can miss the nearest step, so it is left to the runtime.
    call.require(call.types[1] == _FLOAT32 and zeros is not None and not np.ptp(zeros))
    origin, (low, high) = int(np.ravel(zeros)[0]), levels.limits(dtype)  # type: ignore[arg-type]
    steps = whole_steps(b, x / _spread(call, 1), low - origin, high - origin)
    return Typed(b.as_kind(steps + origin if origin else steps, "int"), dtype)


@rule("DequantizeLinear")
def _dequantise(call: Call) -> Typed:
    dtype = levels.output_type(call.attributes, call.types[1])
    call.b.computes_in(dtype)
    zero = call.optional(2)
    is_centred = zero is None or ((known := call.b.known(zero)) is not None and not known.any())
    return Typed((call[0] if is_centred else call[0] - _spread(call, 2)) * _spread(call, 1), dtype)


@rule("DynamicQuantizeLinear")
def _quantise_dynamically(call: Call) -> tuple[Typed, ...]:
    b = call.b
    whole, step, zero = dynamic_levels(b, call[0], dynamic_quantiser().dynamic_steps)
    whole, zero = b.as_kind(whole, "int"), b.as_kind(zero, "int")
    return Typed(whole, _UINT8), Typed(step, _FLOAT32), Typed(zero, _UINT8)


@rule(WHOLE_SUMS)
def _whole_sums(call: Call) -> Typed:
    return Typed(call.b.as_kind(call[0], "int"), np.dtype(np.int32))
