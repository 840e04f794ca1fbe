"""Rules for arithmetic, activations, comparisons and reductions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netident.formats.aten.call import RULES, AtenCall, rule
from netident.model import Builder, Op, Operand, Value, indexing
from netident.model import elementwise as e
from netident.model.builder import axes_of

_SEAMLESS = 15
"""From here on, softplus is the identity to float32's precision. PyTorch switches at 20."""


def _scaled(x: Any, factor: float) -> Any:
    return x if factor == 1 else x * factor


def _unit(name: str) -> Callable[[Builder, Value], Value]:
    return lambda b, x: b.unit(name, x)


_OF_THE_BUILDER: dict[str, Callable[..., Operand]] = {
    **{x: _unit(x) for x in ("tanh", "erf", "sin", "cos", "exp", "log", "floor", "trunc", "round")},
    **{x.__name__: x for x in (e.relu, e.sigmoid, e.silu, e.mish, e.maximum, e.minimum, e.sign)},
    **{x.__name__: x for x in (e.logical_not, e.logical_and, e.logical_or, e.logical_xor)},
    "atan": _unit("arctan"),
    "ceil": lambda b, x: -b.unit("floor", -x),
    "abs": e.absolute,
    "sgn": e.sign,
    "neg": lambda b, x: -x,
    "add": lambda b, x, y, alpha=1: x + _scaled(y, alpha),
    "sub": lambda b, x, y, alpha=1: x - _scaled(y, alpha),
    "rsub": lambda b, x, y, alpha=1: y - _scaled(x, alpha),
    "mul": lambda b, x, y: x * y,
    "div": lambda b, x, y, rounding_mode=None: (
        x / y if rounding_mode is None else e.divide_whole(b, x, y, rounding_mode)
    ),
    "floor_divide": e.divide_whole,
    "remainder": e.remainder,
    "fmod": lambda b, x, y: e.remainder(b, x, y, "trunc"),
    "addcmul": lambda b, x, y, z, value=1: x + _scaled(y * z, value),
    "addcdiv": lambda b, x, y, z, value=1: x + _scaled(y / z, value),
    "lerp": lambda b, x, y, weight: x + (y - x) * weight,
    "pow": lambda b, x, y: b.power(x, y),
    "sqrt": lambda b, x: b.power(x, 0.5),
    "rsqrt": lambda b, x: b.power(x, -0.5),
    "reciprocal": lambda b, x: b.power(x, -1),
    "expm1": lambda b, x: b.unit("exp", x) - 1,
    "exp2": lambda b, x: b.unit("exp", x * math.log(2)),
    "log1p": lambda b, x: b.unit("log", x + 1),
    "log2": lambda b, x: b.unit("log", x) * (1 / math.log(2)),
    "log10": lambda b, x: b.unit("log", x) * (1 / math.log(10)),
    "erfc": lambda b, x: 1 - b.unit("erf", x),
    "clamp": lambda b, x, low=None, high=None: e.clip(b, x, low, high),
    "clamp_min": lambda b, x, low: e.clip(b, x, low, None),
    "clamp_max": lambda b, x, high: e.clip(b, x, None, high),
    "hardtanh": lambda b, x, low=-1, high=1: e.clip(b, x, low, high),
    "leaky_relu": lambda b, x, slope=0.01: e.leaky_relu(b, x, slope),
    "_prelu_kernel": e.leaky_relu,
    "gelu": lambda b, x, approximate="none": e.gelu(b, x, tanh=approximate == "tanh"),
    "hardsigmoid": e.hard_sigmoid,
    "hardswish": e.hard_swish,
    "elu": e.elu,
    "celu": lambda b, x, alpha=1.0: e.elu(b, x, alpha, 1.0, 1 / alpha),
    "log_sigmoid_forward": lambda b, x: -e.softplus(b, -x),
    "threshold": lambda b, x, level, value: b.where(e.greater(b, x, level), x, value),
    "hardshrink": lambda b, x, level=0.5: b.where(e.greater(b, e.absolute(b, x), level), x, 0),
    "softshrink": lambda b, x, level=0.5: x - e.clip(b, x, -level, level),
    "gt": e.greater,
    "ge": e.greater_equal,
    "lt": lambda b, x, y: e.greater(b, y, x),
    "le": lambda b, x, y: e.greater_equal(b, y, x),
    "eq": e.equal,
    "ne": lambda b, x, y: e.logical_not(b, e.equal(b, x, y)),
    "where": Builder.where,
    "masked_fill": lambda b, x, mask, value: b.where(mask, value, x),
    "mm": Builder.matmul,
    "bmm": Builder.matmul,
    "mv": Builder.matmul,
    "dot": Builder.matmul,
}


def _with_builder(function: Callable[..., Operand]) -> Callable[..., Operand]:
    return lambda call, *arguments, **keywords: function(call.b, *arguments, **keywords)


RULES.update({name: _with_builder(function) for name, function in _OF_THE_BUILDER.items()})


@rule("bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor")
def _bitwise(call: AtenCall, *operands: Operand) -> Operand:
    if any(call.b.value(x).kind != "bool" for x in operands):
        raise NotImplementedError
    return _OF_THE_BUILDER[call.name.replace("bitwise", "logical")](call.b, *operands)


@rule("isnan", "isinf")
def _is_not_real(call: AtenCall, x: Value) -> Value:
    if call.results[0].any():  # It is no safeguard, but part of the function.
        raise NotImplementedError
    return e.is_nan(call.b, x)


@rule("addmm", "addmv", "baddbmm")
def _affine(
    _: AtenCall, bias: Value, x: Value, y: Value, beta: float = 1, alpha: float = 1
) -> Value:
    return _scaled(x @ y, alpha) + _scaled(bias, beta) if beta else _scaled(x @ y, alpha)


@rule("softplus")
def _softplus(call: AtenCall, x: Value, beta: float = 1, threshold: float = 20) -> Value:
    smooth = e.softplus(call.b, x, beta)
    if threshold >= _SEAMLESS:
        return smooth
    return call.b.where(e.greater(call.b, x * beta, threshold), x, smooth)


@rule("rrelu_with_noise")
def _random_relu(
    call: AtenCall, x: Value, _noise: Value, low: float = 1 / 8, high: float = 1 / 3
) -> Value:
    return e.leaky_relu(call.b, x, (low + high) / 2)


@rule("glu")
def _glu(call: AtenCall, x: Value, axis: int = -1) -> Value:
    b, half = call.b, x.shape[axis] // 2
    return b.slice(x, axis, 0, half) * e.sigmoid(b, b.slice(x, axis, half, None))


@rule("_softmax", "_log_softmax", "_safe_softmax")
def _softmax(call: AtenCall, x: Value, axis: int, *_types: Any) -> Value:
    shares = call.b.softmax(x, axis, log=call.name == "_log_softmax")
    if call.name != "_safe_softmax":
        return shares
    return zero_where_unattended(call, shares, call.arguments[0].isneginf().all(axis, True))


def zero_where_unattended(call: AtenCall, x: Value, is_unattended: Any) -> Value:
    """PyTorch gives zeros for a query that may see no key, where a softmax has no value.

    Which those are follows from the mask. Under a mask with others, the program gives NaN.
    """
    if not is_unattended.any():
        return x
    for index, node in enumerate(call.b.nodes):
        if node.op is Op.INPUT and node.kind != "float":
            call.b.guard(Value(call.b, index))
    return call.b.where(is_unattended.numpy(force=True), 0, x)


def _axes(axes: Any) -> Any:
    """To PyTorch's reductions, no axes means all of them."""
    return None if axes == [] else axes


@rule("sum", "mean")
def _sum(
    call: AtenCall, x: Value, axes: Any = None, keep: bool = False, dtype: Any = None
) -> Value:
    x = x if dtype is None else e.cast(call.b, x, dtype)
    return (call.b.sum if call.name == "sum" else call.b.mean)(x, _axes(axes), keep)


@rule("cumsum")
def _cumsum(call: AtenCall, x: Value, axis: int, dtype: Any = None) -> Value:
    return call.b.cumsum(x if dtype is None else e.cast(call.b, x, dtype), axis)


@rule("var", "std", "var_mean", "std_mean")
def _variance(
    call: AtenCall, x: Value, axes: Any = None, *, correction: Any = None, keepdim: bool = False
) -> list[Value]:
    b, over = call.b, axes_of(x, _axes(axes))
    mean = b.mean(x, over, keepdims=True)
    count = math.prod(x.shape[axis] for axis in over) - (1 if correction is None else correction)
    spread = b.sum((x - mean) * (x - mean), over, keepdim) / count
    spread = b.power(spread, 0.5) if call.name.startswith("std") else spread
    return [spread, b.reshape(mean, spread.shape)]


@rule("linalg_vector_norm", "norm")
def _norm(
    call: AtenCall,
    x: Value,
    order: Any = 2,
    axes: Any = None,
    keep: bool = False,
    dtype: Any = None,
) -> Value:
    b, order = call.b, 2 if order is None else order
    if order <= 0:
        raise NotImplementedError
    if order == math.inf:
        return b.max(e.absolute(b, x), _axes(axes), keep)
    powers = b.power(e.absolute(b, x) if order % 2 else x, order)
    return b.power(b.sum(powers, _axes(axes), keep), 1 / order)


@rule("logsumexp")
def _logsumexp(call: AtenCall, x: Value, axes: Any, keep: bool = False) -> Value:
    return call.b.unit("log", call.b.sum(call.b.unit("exp", x), _axes(axes), keep))


@rule("any", "all")
def _any(call: AtenCall, x: Value, axes: Any = None, keep: bool = False) -> Value:
    return (e.any_of if call.name == "any" else e.all_of)(call.b, x, axes, keep)


@rule("amax", "amin", "max", "min", "argmax", "argmin")
def _extreme(call: AtenCall, x: Value, axes: Any = None, keep: bool = False) -> list[Value]:
    b, is_largest = call.b, call.name.endswith("max")
    value = b.max(x, _axes(axes), keep) if is_largest else -b.max(-x, _axes(axes), keep)
    if len(call.results) == 1 and not call.name.startswith("arg"):
        return [value]
    x, axis = (b.reshape(x, (-1,)), 0) if axes is None else (x, axes)
    index = b.reshape(indexing.top_k(b, x, 1, axis, largest=is_largest)[1], call.shape)
    return [index] if call.name.startswith("arg") else [value, index]


@rule("topk")
def _topk(
    call: AtenCall, x: Value, k: int, axis: int = -1, largest: bool = True, ordered: bool = True
) -> tuple[Value, Value]:
    # Without `ordered` any order is right, and code that relies on one fails the check of the run.
    return indexing.top_k(call.b, x, k, axis, largest=largest)


@rule("sort")
def _sort(
    call: AtenCall, x: Value, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Value, Value]:
    return indexing.top_k(call.b, x, x.shape[dim], dim, largest=descending)


def polar(b: Builder, size: Value, angle: Value) -> Value:
    parts = [size * b.unit(name, angle) for name in ("cos", "sin")]
    return b.concat([b.reshape(part, (*part.shape, 1)) for part in parts], -1)


def complex_product(b: Builder, x: Value, y: Value) -> Value:
    """Of two tensors whose last axis holds the real and the imaginary part."""
    turned = b.slice(x, -1, None, None, -1) * np.array([-1, 1])
    return x * b.slice(y, -1, 0, 1) + turned * b.slice(y, -1, 1, 2)
