"""Quantising and dequantising stored numbers, as the ONNX specification defines it."""

import re
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from onnx import helper

from netident.arrays import Ints


def rounds_values(operator: str) -> bool:
    return re.search("Quantize|QLinear|QGemm|QAttention|Integer", operator) is not None


def is_quantised_operator(operator: str) -> bool:
    return rounds_values(operator) or re.search("Dequantize|NBits|QEmbed", operator) is not None


def is_whole(dtype: np.dtype) -> bool:
    """NumPy's `kind` does not say so for the integers of two and four bits."""
    return "int" in dtype.name


def limits(dtype: np.dtype) -> tuple[int, int]:
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def output_type(attributes: Mapping[str, Any], otherwise: Any) -> np.dtype:
    chosen = attributes.get("output_dtype")
    return helper.tensor_dtype_to_np_dtype(chosen) if chosen else np.dtype(otherwise)


def layout(
    given: tuple[int, ...], shape: tuple[int, ...], attributes: Mapping[str, Any]
) -> tuple[int, ...] | tuple[Ints, int]:
    """How scales or zero points of the `given` shape apply to a tensor.

    For one per tensor or per slice, the shape in which they broadcast. For one per block, the
    arguments with which `np.take` repeats them.
    """
    if np.prod(given) == 1:
        return ()
    axis = range(len(shape))[attributes.get("axis", 1)]
    if block := attributes.get("block_size"):
        return np.arange(shape[axis]) // block, axis
    if given != shape[axis : axis + 1]:
        raise ValueError(f"scales of shape {given} do not fit axis {axis} of {shape}")
    return (*given, *(1,) * (len(shape) - 1 - axis))


def spread(numbers: Any, shape: tuple[int, ...], attributes: Mapping[str, Any]) -> np.ndarray:
    """Scales or zero points, so that they broadcast against a tensor of this shape."""
    numbers = np.asarray(numbers)
    found: Any = layout(numbers.shape, shape, attributes)
    is_blocked = bool(found) and isinstance(found[0], np.ndarray)
    return np.take(numbers, *found) if is_blocked else numbers.reshape(found)


def quantised(
    x: np.ndarray, scale: np.ndarray, zero: Any, dtype: np.dtype, attributes: Mapping[str, Any]
) -> np.ndarray:
    """The division is in the scale's type, as in a runtime, since that decides the near ties."""
    steps = np.rint((x.astype(scale.dtype) / spread(scale, x.shape, attributes)).astype(float))
    whole = steps + spread(zero, x.shape, attributes).astype(float)
    return np.clip(whole, *limits(dtype)).astype(dtype)


def dequantised(
    levels: np.ndarray, scale: np.ndarray, zero: Any, attributes: Mapping[str, Any]
) -> np.ndarray:
    steps, zeros = (spread(x, levels.shape, attributes).astype(float) for x in (scale, zero))
    real = np.broadcast_to((levels.astype(float) - zeros) * steps, levels.shape)
    return real.astype(output_type(attributes, scale.dtype))


def may_saturate(weights: np.ndarray) -> bool:
    """Without VNNI, x86 adds two products of uint8 and int8 in 16 bits: 2 * 255 * 64 just fits."""
    if weights.dtype != np.int8 or weights.ndim < 2:
        return False
    return bool(weights.max(initial=0) > 64 or weights.min(initial=0) < -64)
