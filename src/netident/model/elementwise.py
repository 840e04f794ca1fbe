"""Activations, comparisons and casts, reduced to a few units."""

import math
from typing import Any

import numpy as np

from netident.activations import Activation
from netident.model.builder import Axes, Builder
from netident.model.functions import WHOLE_IN_16_BITS, from_activation
from netident.model.program import UNITS, Op, kind_of
from netident.model.recorder import Operand, Value
from netident.network.storage import FLOAT16

_NO_LIMIT = 1e30
"""Exporters write the largest float32 for a side that is not clipped."""
_NO_LIMIT_IN_FLOAT16 = 64000.0
"""Models clip just short of its largest number, 65,504, only to keep from overflowing."""


def relu(b: Builder, x: Operand) -> Value:
    return clip(b, x, 0, None)


def leaky_relu(b: Builder, x: Value, slope: Operand) -> Value:
    """With a tensor of slopes, this is PReLU."""
    positive = b.unit("relu", x)
    return positive + (x - positive) * slope


def absolute(b: Builder, x: Value) -> Value:
    return 2 * b.unit("relu", x) - x


def maximum(b: Builder, x: Operand, y: Operand) -> Value:
    x, y = sorted((b.value(x), b.value(y)), key=lambda each: not each.varies)
    if not y.varies and not x.varies:
        return b.where(greater(b, x, y), x, y)
    if b.scalar(y) is not None:
        return b.broadcast(clip(b, x, y, None), y.shape)
    return x + b.unit("relu", y - x)


def minimum(b: Builder, x: Operand, y: Operand) -> Value:
    x, y = sorted((b.value(x), b.value(y)), key=lambda each: not each.varies)
    if not y.varies and not x.varies:
        return b.where(greater(b, x, y), y, x)
    if b.scalar(y) is not None:
        return b.broadcast(clip(b, x, None, y), y.shape)
    return x - b.unit("relu", x - y)


def clip(b: Builder, x: Operand, low: "Operand | None", high: "Operand | None") -> Value:
    x = b.value(x)
    least = -math.inf if low is None else b.scalar(low)
    most = math.inf if high is None else b.scalar(high)
    if least is None or most is None or least > most or not x.varies:
        x = x if low is None else maximum(b, x, low)
        return x if high is None else minimum(b, x, high)
    source, lower, upper = b.clips.get(x.index, (x, -math.inf, math.inf))
    if lower > most or upper < least:
        source, lower, upper = x, -math.inf, math.inf
    lower, upper = max(lower, least), min(upper, most)

    def bound(at: float) -> Operand:  # The caller's own, which has a kind and a precision.
        own = low if at == least else high if at == most else None
        return at if own is None else b.reshape(own, ())

    result, reach = source, _NO_LIMIT_IN_FLOAT16 if b.arithmetic == FLOAT16 else _NO_LIMIT
    if lower == 0:
        result = b.unit("relu", source)
    elif lower > -reach:  # A distant bound would swallow the digits of `l + relu(x - l)`.
        result = source + b.unit("relu", bound(lower) - source)
    if upper < reach:
        result = result - b.unit("relu", source - bound(upper))
    if result is not source:
        b.clips[result.index] = source, lower, upper
    return result


def sigmoid(b: Builder, x: Value) -> Value:
    return b.unit("tanh", x * 0.5) * 0.5 + 0.5


def silu(b: Builder, x: Value) -> Value:
    return x * sigmoid(b, x)


def gelu(b: Builder, x: Value, *, tanh: bool = False) -> Value:
    if tanh:
        gate = b.unit("tanh", (x + b.power(x, 3) * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = b.unit("erf", x * math.sqrt(0.5))
    return x * (gate * 0.5 + 0.5)


def hard_sigmoid(b: Builder, x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return clip(b, x * slope + offset, 0, 1)


def hard_swish(b: Builder, x: Value) -> Value:
    return x * hard_sigmoid(b, x)


def elu(b: Builder, x: Value, alpha: float = 1.0, scale: float = 1.0, inner: float = 1.0) -> Value:
    """SELU has a `scale`, and CELU has `inner = 1 / alpha`."""
    positive = b.unit("relu", x)
    return (positive + (b.unit("exp", (x - positive) * inner) - 1) * alpha) * scale


def softplus(b: Builder, x: Value, beta: float = 1.0) -> Value:
    return b.unit("softplus", x * beta) * (1 / beta)


def mish(b: Builder, x: Value) -> Value:
    return x * b.unit("tanh", softplus(b, x))


def softsign(b: Builder, x: Value) -> Value:
    return x / (absolute(b, x) + 1)


def activate(b: Builder, x: Value, activation: Activation) -> Value:
    """An entry of the activation catalogue."""
    given = [value for _, value in activation.parameters]
    if activation.piecewise_linear:
        left, corners = activation.tails[0], np.array(activation.breakpoints, dtype=float)
        if activation.name == "relu":
            return relu(b, x)
        inside = [*((corners[1:] + corners[:-1]) / 2), *(corners[-1:] + 1)]
        bends = np.diff([left.slope, *activation.derivative(np.array(inside))])
        kinks = (b.unit("relu", x - at) * bend for at, bend in zip(corners, bends, strict=True))
        return sum(kinks, x * left.slope + left.intercept)
    if (same := activation.rescaling) is not None:
        return activate(b, x * same.inner + same.shift, same.base) * same.outer + same.offset
    match activation.name:
        case "gelu" | "gelu_tanh":
            return gelu(b, x, tanh=activation.name == "gelu_tanh")
        case "silu" | "softsign" | "elu" | "softplus":
            spellings: dict[str, Any] = {x.__name__: x for x in (silu, softsign, elu, softplus)}
            return spellings[activation.name](b, x, *given)
    return b.unit(from_activation(activation), x)


def greater(b: Builder, x: Operand, y: Operand) -> Value:
    difference = b.value(x) - y
    if difference.kind == "float":
        return b.unit("positive", difference)
    return b.unit("above", difference - 0.5)


def greater_equal(b: Builder, x: Operand, y: Operand) -> Value:
    return logical_not(b, greater(b, y, x))


def equal(b: Builder, x: Operand, y: Operand) -> Value:
    x, y = b.value(x), b.value(y)
    if math.isinf(b.scalar(y) or 0) and x.varies and not _may_be_infinite(x):
        return b.broadcast(False, x.shape)
    return b.broadcast(True, x.shape) if x.index == y.index else b.unit("zero", x - y)


def _may_be_infinite(x: Value) -> bool:
    """Whether an infinity, such as a mask's, enters it other than through a unit."""
    stack, seen = [x], set()
    while stack:
        node = (own := stack.pop()).node
        fixed = (
            node.detail if node.op is Op.CONSTANT else node.detail[1] if node.op is Op.PAD else 0
        )
        if np.isinf(fixed).any():
            return True
        if own.index not in seen and node.op not in UNITS - {Op.MAX}:
            seen.add(own.index)
            stack.extend(own.operands)
    return False


def truth(b: Builder, x: Operand) -> Value:
    """Whether each entry is other than zero."""
    x = source = b.value(x)
    while source.node.op is Op.RESHAPE and source.kind != "bool":
        source = source.operands[0]
    if source.kind == "bool":
        return b.reshape(source, x.shape)
    return logical_not(b, b.unit("zero", x))


def logical_not(b: Builder, x: Operand) -> Value:
    return b.as_kind(1 - truth(b, x), "bool")


def logical_and(b: Builder, x: Operand, y: Operand) -> Value:
    return truth(b, x) * truth(b, y)


def logical_or(b: Builder, x: Operand, y: Operand) -> Value:
    return logical_not(b, logical_not(b, x) * logical_not(b, y))


def logical_xor(b: Builder, x: Operand, y: Operand) -> Value:
    return b.where(truth(b, x), logical_not(b, y), truth(b, y))


def any_of(b: Builder, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
    return greater(b, b.sum(truth(b, x), axes, keepdims), 0)


def all_of(b: Builder, x: Operand, axes: Axes = None, keepdims: bool = False) -> Value:
    return logical_not(b, any_of(b, logical_not(b, x), axes, keepdims))


def sign(b: Builder, x: Value) -> Value:
    return greater(b, x, 0) - greater(b, 0, x)


def is_nan(b: Builder, x: Value) -> Value:
    """Never, since verdicts are about real numbers. The same goes for an infinite result."""
    return b.broadcast(False, x.shape)


def divide_whole(b: Builder, x: Operand, y: Operand, rounding: str = "floor") -> Value:
    """The quotient, rounded by "floor" or "trunc"."""
    x, y = b.value(x), b.value(y)
    quotient = x / y
    if "float" in (x.kind, y.kind):
        return b.unit(rounding, quotient)
    # The reciprocal is rounded, and could leave an exact quotient on the wrong side.
    if rounding == "floor":
        nudged = quotient + b.power(y * y, -0.5) * 0.5
    else:
        nudged = quotient * (1 + 2.0**-50)
    return b.as_kind(b.unit(rounding, nudged), "int")


def remainder(b: Builder, x: Operand, y: Operand, rounding: str = "floor") -> Value:
    """Python's `%`, or with "trunc", C's."""
    return b.value(x) - divide_whole(b, x, y, rounding) * y


def cast(b: Builder, x: Operand, dtype: Any) -> Value:
    """To a type of NumPy or torch. Between real types it only notes the precision."""
    x, name = b.value(x), str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    b.computes_in(name)
    source = x.operands[0] if x.node.op is Op.RESHAPE and x.operands[0].shape == x.shape else x
    if name in WHOLE_IN_16_BITS and source.kind == "int":
        return b.unit(f"to {name}", source)  # Neighbouring positions or ids become one.
    if "float" in name:
        return x if x.kind == "float" else b.as_kind(x, "float")
    if kind_of(name) == "bool":
        return truth(b, x)
    whole = b.as_kind(b.unit("trunc", x), "int")
    limits = np.iinfo(name)
    if limits.bits >= 32 or x.kind == "bool":
        return whole
    return remainder(b, whole - int(limits.min), 1 << limits.bits) + int(limits.min)
