"""Quantised values, followed as the real numbers that they stand for.

Each rounding becomes a layer whose activation is a quantiser.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx

from netident.activations import Grid, dynamic_quantiser
from netident.formats.onnx import levels
from netident.formats.onnx.compounds import WHOLE_SUMS
from netident.formats.onnx.integer_sums import END
from netident.formats.onnx.operators.call import DenseCall, handles
from netident.formats.tracing import NotAffineError, Signal, Traced
from netident.formats.tracing.affine import Stored, as_floats, computed
from netident.network import FLOAT64

_MOVES = {"Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Identity", "Slice", "Gather"}
_MOVES |= {"Split", "Expand", "Tile"}
_EXACT_ON_LEVELS = {"Pad", "Concat", "Relu", "Clip", "Max", "Min"}
"""They give whole numbers of the same type, and none of them wraps around."""


@dataclass(frozen=True, eq=False)
class Levels(Signal):
    """The whole numbers `signal / step + zero`, held in the type `dtype`."""

    step: float
    zero: int
    dtype: np.dtype


@dataclass(frozen=True, eq=False)
class Dynamic(Signal):
    """What comes of one `DynamicQuantizeLinear`, whose `step` and `zero` depend on the data.

    Both cancel where the model dequantises, so they never need a value.

    Attributes:
        form: The tensor is `signal / step + zero` for "levels", `signal / step` for "steps" and
            `signal * step` for "scale". For "zero", it is the zero point.
        origin: The same object for all that comes of one node.
    """

    form: Literal["levels", "steps", "scale", "zero"]
    origin: object


def _plain(x: Any) -> Any:
    return Signal(x.table, x.rows, x.samples) if isinstance(x, Signal) else x


def _like(coded: Any, x: Signal, **changes: Any) -> Signal:
    return replace(coded, table=x.table, rows=x.rows, samples=x.samples, **changes)


def _exact(numbers: Any) -> Stored:
    return Stored(as_floats(numbers), FLOAT64)


def as_numbers(x: Any) -> Any:
    """The numbers that the model holds in this tensor."""
    if isinstance(x, Dynamic):
        raise NotAffineError("it uses dynamically quantised values without dequantising them.")
    if not isinstance(x, Levels):
        return x
    return _plain(x) * _exact(1 / x.step) + _exact(x.zero) if x.zero else _plain(x) / _exact(x.step)


@handles("QuantizeLinear")
def _quantise(call: DenseCall) -> Traced:
    x, scale, zero = call.x, call.constant(1), call.constant(2)
    dtype = levels.output_type(call.node.attributes, np.uint8 if zero is None else zero.dtype)
    zero = 0 if zero is None else zero
    if not levels.is_whole(dtype) or call.get("precision"):
        raise NotAffineError(f"it rounds to {dtype.name}, or in a precision of its own.")
    if not isinstance(x, Signal):
        return levels.quantised(x, scale, zero, dtype, call.node.attributes)
    if scale.dtype != np.float32:
        raise NotAffineError(f"it divides in {scale.dtype.name}, which can miss the nearest step.")
    if np.ptp(as_floats(zero)) or not (np.isfinite(scale) & (scale > 0)).all():
        raise NotAffineError("its zero points differ, or a scale is not a positive number.")
    step, origin = float(scale.flat[0]), int(np.ravel(zero)[0])
    if np.ptp(scale):
        x, step = x / _exact(levels.spread(scale, x.shape, call.node.attributes)), 1.0
    low, high = levels.limits(dtype)
    y = call.tracer.quantise(x, Grid(step, low - origin, high - origin), call.name)
    return Levels(y.table, y.rows, y.samples, step, origin, dtype)


@handles("DequantizeLinear")
def _dequantise(call: DenseCall) -> Traced:
    x, attributes = call.x, call.node.attributes
    if isinstance(x, Dynamic):
        return _dequantise_dynamic(call, x)
    scale, zero = call.constant(1), call.constant(2, default=0)
    if not isinstance(x, Signal):
        return computed(levels.dequantised(x, scale, zero, attributes))
    if not isinstance(x, Levels):
        raise NotAffineError("its input was not quantised by the model.")
    steps, zeros = (as_floats(levels.spread(each, x.shape, attributes)) for each in (scale, zero))
    y = _plain(x) * _exact(steps / x.step)
    y = y + _exact((x.zero - zeros) * steps) if (zeros != x.zero).any() else y
    return call.tracer.cast(y, levels.output_type(attributes, scale.dtype))


@handles("DynamicQuantizeLinear")
def _quantise_dynamically(call: DenseCall) -> list[Signal]:
    x = Signal.of(call.x)
    call.tracer.of_one_sample(x)  # The range must be that of the same entries for every sample.
    y, one = call.tracer.activate(x, dynamic_quantiser(), call.name), Signal.of(1.0)
    parts: Any = zip((y, one, one), ("levels", "scale", "zero"), strict=True)
    return [Dynamic(each.table, each.rows, each.samples, form, y) for each, form in parts]


def _is(x: Any, form: str, like: Dynamic) -> bool:
    return isinstance(x, Dynamic) and x.form == form and x.origin is like.origin


def _dequantise_dynamic(call: DenseCall, x: Dynamic) -> Signal:
    scale, zero = call.values[1], call.values[2] if len(call.values) > 2 else None
    is_centred = _is(zero, "zero", x) if x.form == "levels" else x.form == "steps" and zero is None
    if not is_centred:
        return as_numbers(x)
    if _is(scale, "scale", x):
        return _plain(x) * levels.spread(_factor(scale), x.shape, call.node.attributes)
    steps = levels.spread(call.constant(1), x.shape, call.node.attributes)
    return _like(x, _plain(x) * steps, form="steps")


def _factor(scale: Dynamic) -> np.ndarray:
    """The stored numbers by which the model has multiplied a dynamic scale."""
    return computed(scale.table.table.offset[scale.rows].astype(np.float32))


@handles(WHOLE_SUMS)
def _whole_sums(call: DenseCall) -> Traced:
    if not isinstance(x := call.x, Signal):
        return x.astype(np.int32)
    return Levels(x.table, x.rows, x.samples, 1.0, 0, np.dtype(np.int32))


def takes_quantised(call: DenseCall) -> bool:
    """Whether an operator for real numbers is given quantised ones."""
    is_coded = any(isinstance(x, Levels | Dynamic) for x in call.values)
    return is_coded and call.node.operator not in ("DequantizeLinear", "Shape", "Size")


def on_quantised(call: DenseCall, evaluate: Callable[[DenseCall], Any]) -> Any:
    """Such an operator, where it keeps what the numbers stand for."""
    name, coded = call.node.operator, [x for x in call.values if isinstance(x, Levels | Dynamic)]
    first = coded[0]

    def plainly(values: Any = call.values) -> Any:
        return evaluate(replace(call, values=[*map(_plain, values)]))

    if name in _MOVES and coded == [call.x]:
        moved = plainly()
        return [_like(first, x) for x in moved] if name == "Split" else _like(first, moved)
    if isinstance(first, Dynamic) or isinstance(coded[-1], Dynamic):
        return _on_dynamic(call, coded, plainly)
    if name == "Cast":
        return plainly([as_numbers(first)])
    # Sums of 8-bit products come nowhere near the end of int32, but a bias may.
    is_sum = name == "Add" and first.dtype == np.int32
    if is_sum and any(
        isinstance(x, np.ndarray) and (abs(as_floats(x)) > END / 2).any() for x in call.values
    ):
        raise NotAffineError("its bias is so large that the sum may leave the range of int32.")
    if name in _EXACT_ON_LEVELS or is_sum:
        return _like(first, plainly(map(as_numbers, call.values)), step=1.0, zero=0)
    raise NotAffineError("it computes on quantised values without dequantising them.")


def _on_dynamic(call: DenseCall, coded: list[Any], plainly: Callable[..., Any]) -> Any:
    name, first = call.node.operator, coded[0]
    if not all(isinstance(x, Dynamic) and x.form in ("steps", "scale") for x in coded):
        raise NotAffineError("it uses dynamically quantised values without dequantising them.")
    if name == "Mul" and len(coded) == 2:
        scale, steps = sorted(coded, key=lambda x: x.form)
        if _is(scale, "scale", steps) and steps.form == "steps":
            return _plain(steps) * _factor(scale)
    elif name == WHOLE_SUMS or (name == "Cast" and call.get("to") == onnx.TensorProto.FLOAT):
        return first
    elif name in ("Mul", "MatMul", "Conv") and len(coded) == 1:
        others = [x for x in call.values if x is not None and x is not first]
        if len(others) == 1 and not isinstance(others[0], Signal):
            return _like(first, plainly())
    raise NotAffineError("it uses dynamically quantised values without dequantising them.")
