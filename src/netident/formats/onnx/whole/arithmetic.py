"""Elementwise operators, reductions and products."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from netident.formats.onnx.whole.call import RULES, Call, rule
from netident.model import Builder, Value, indexing
from netident.model import elementwise as ew

_UNARY: dict[str, Callable[[Builder, Value], Value]] = {
    "Abs": ew.absolute,
    "Ceil": lambda b, x: -b.unit("floor", -x),
    "Cosh": lambda b, x: (b.unit("exp", x) + b.unit("exp", -x)) * 0.5,
    "HardSwish": ew.hard_swish,
    "IsNaN": ew.is_nan,
    "IsInf": ew.is_nan,
    "Mish": ew.mish,
    "Neg": lambda b, x: -x,
    "Not": ew.logical_not,
    "Reciprocal": lambda b, x: b.power(x, -1),
    "Relu": ew.relu,
    "Sigmoid": ew.sigmoid,
    "Sign": ew.sign,
    "Sinh": lambda b, x: (b.unit("exp", x) - b.unit("exp", -x)) * 0.5,
    "Softplus": ew.softplus,
    "Softsign": ew.softsign,
    "Sqrt": lambda b, x: b.power(x, 0.5),
    "Tan": lambda b, x: b.unit("sin", x) / b.unit("cos", x),
}
_BINARY: dict[str, Callable[[Builder, Value, Value], Value]] = {
    "Add": Builder.add,
    "And": ew.logical_and,
    "Equal": ew.equal,
    "Greater": ew.greater,
    "GreaterOrEqual": ew.greater_equal,
    "Less": lambda b, x, y: ew.greater(b, y, x),
    "LessOrEqual": lambda b, x, y: ew.greater_equal(b, y, x),
    "MatMul": Builder.matmul,
    "Max": ew.maximum,
    "Min": ew.minimum,
    "Mul": Builder.mul,
    "Or": ew.logical_or,
    "Sub": lambda b, x, y: x - y,
    "Sum": Builder.add,
    "Xor": ew.logical_xor,
}


@rule(*_UNARY)
def _unary(call: Call) -> Value:
    if call.operator in ("IsNaN", "IsInf"):
        call.require(call[0].varies)
    return _UNARY[call.operator](call.b, call[0])


@rule(*_BINARY)
def _binary(call: Call) -> Value:
    call.require("axis" not in call.attributes)  # Before opset 7, it aligned the shapes.
    return reduce(lambda x, y: _BINARY[call.operator](call.b, x, y), call.tensors)


@rule("Atan", "Cos", "Erf", "Exp", "Floor", "Log", "Round", "Sin", "Tanh")
def _unit(call: Call) -> Value:
    return call.b.unit(call.operator.lower().replace("atan", "arctan"), call[0])


@rule("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot")
def _bitwise(call: Call) -> Any:
    call.require(all(x.kind == "bool" for x in call.tensors))
    name = call.operator.removeprefix("Bitwise")
    return _UNARY[name](call.b, call[0]) if name == "Not" else _BINARY[name](call.b, *call.tensors)


@rule("Div")
def _div(call: Call) -> Value:
    call.require("axis" not in call.attributes)
    is_real = call[0].kind == "float"
    return call[0] / call[1] if is_real else ew.divide_whole(call.b, call[0], call[1], "trunc")


@rule("Pow")
def _pow(call: Call) -> Value:
    call.require(call[0].kind == "float")
    call.require(call.b.scalar(call[1]) is not None or not call[0].varies)
    return call.b.power(call[0], call[1])


@rule("Mod")
def _mod(call: Call) -> Value:
    call.require(call[0].kind != "float" or call[0].varies)
    return ew.remainder(call.b, call[0], call[1], "trunc" if call.get("fmod") else "floor")


@rule("Cast", "CastLike")
def _cast(call: Call) -> Any:
    dtype = target_type(call)
    call.require(dtype.kind in "biu" or dtype.name.removeprefix("b") in _REAL_TYPES)
    held = call.inputs[0]
    if isinstance(held, np.ndarray):
        return held.astype(dtype)
    return ew.cast(call.b, call[0], dtype.name)


_REAL_TYPES = ("float16", "float32", "float64")


def target_type(call: Call) -> np.dtype:
    if call.operator == "CastLike":
        return np.dtype(call.types[1])
    return helper.tensor_dtype_to_np_dtype(call.get("to"))


@rule("Clip")
def _clip(call: Call) -> Value:
    low, high = (call.get(name, call.optional(k)) for k, name in ((1, "min"), (2, "max")))
    return ew.clip(call.b, call[0], low, high)


@rule("PRelu")
def _prelu(call: Call) -> Value:
    x, slope = call.tensors
    if call.opset < 7 and slope.ndim == 1:
        slope = call.b.reshape(slope, (-1, *(1,) * (x.ndim - 2)))
    return ew.leaky_relu(call.b, x, slope)


RULES.update(
    LeakyRelu=lambda c: ew.leaky_relu(c.b, c[0], c.get("alpha", 0.01)),
    Elu=lambda c: ew.elu(c.b, c[0], c.get("alpha", 1.0)),
    Selu=lambda c: ew.elu(c.b, c[0], c.get("alpha", 1.67326319217), c.get("gamma", 1.05070102215)),
    Celu=lambda c: ew.elu(c.b, c[0], c.get("alpha", 1.0), inner=1 / c.get("alpha", 1.0)),
    HardSigmoid=lambda c: ew.hard_sigmoid(c.b, c[0], c.get("alpha", 0.2), c.get("beta", 0.5)),
    Gelu=lambda c: ew.gelu(c.b, c[0], tanh=c.get("approximate") == "tanh"),
    Swish=lambda c: c[0] * ew.sigmoid(c.b, c[0] * c.get("alpha", 1.0)),
    ThresholdedRelu=lambda c: c[0] * ew.greater(c.b, c[0], c.get("alpha", 1.0)),
    Mean=lambda c: reduce(c.b.add, c.tensors) * (1 / len(c.inputs)),
    Where=lambda c: c.b.where(*c.tensors),
    Einsum=lambda c: indexing.einsum(c.b, c.get("equation"), c.tensors),
)


@rule("Gemm")
def _gemm(call: Call) -> Value:
    call.require(call[0].ndim == call[1].ndim == 2)
    x, y = (
        call.b.transpose(call[k], (1, 0)) if call.get(f"trans{name}") else call[k]
        for k, name in enumerate("AB")
    )
    product = _scaled(x @ y, call.get("alpha", 1.0))
    return (
        product if call.optional(2) is None else product + _scaled(call[2], call.get("beta", 1.0))
    )


def _scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x * factor


@rule("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    b, x, log = call.b, call[0], call.operator == "LogSoftmax"
    if call.opset >= 13:
        return b.softmax(x, call.get("axis", -1), log=log)
    rows = b.reshape(x, (*x.shape[: call.get("axis", 1)], -1))
    return b.reshape(b.softmax(rows, log=log), x.shape)


_REDUCTIONS: dict[str, Callable[..., Value]] = {
    "Sum": Builder.sum,
    "Mean": Builder.mean,
    "Max": Builder.max,
    "Min": lambda b, x, *over: -b.max(-x, *over),
    "SumSquare": lambda b, x, *over: b.sum(x * x, *over),
    "L1": lambda b, x, *over: b.sum(ew.absolute(b, x), *over),
    "L2": lambda b, x, *over: b.power(b.sum(x * x, *over), 0.5),
    "LogSum": lambda b, x, *over: b.unit("log", b.sum(x, *over)),
    "LogSumExp": lambda b, x, *over: b.mean(x - _log_shares(b, x, over[0]), *over),
}


def _log_shares(b: Builder, x: Value, axes: Any) -> Value:
    return b.softmax(x, axes[0], log=True)


@rule(*(f"Reduce{name}" for name in _REDUCTIONS))
def _reduce(call: Call) -> Value:
    b, x, name = call.b, call[0], call.operator.removeprefix("Reduce")
    axes = call.reduced_axes()
    keepdims = bool(call.get("keepdims", 1))
    call.require(math.prod(x.shape) and (name != "LogSumExp" or len(axes) == 1))
    call.require(x.kind == "float" or name in ("Sum", "Max", "Min", "SumSquare", "L1"))
    if x.kind == "bool":
        return (ew.any_of if name == "Max" else ew.all_of)(b, x, axes, keepdims)
    return _REDUCTIONS[name](b, x, axes, keepdims)


@rule("ReduceProd")
def _product(call: Call) -> np.ndarray:
    held = call.inputs[0]
    call.require(isinstance(held, np.ndarray))
    over = tuple(call.reduced_axes())
    return np.asarray(np.prod(held, over, call.types[0], keepdims=bool(call.get("keepdims", 1))))  # type: ignore[arg-type]


@rule("ArgMax", "ArgMin")
def _argmax(call: Call) -> Value:
    call.require(not call.get("select_last_index"))
    axis = call.get("axis", 0) % call[0].ndim
    index = indexing.top_k(call.b, call[0], 1, axis, largest=call.operator == "ArgMax")[1]
    return index if call.get("keepdims", 1) else call.b.take(index, 0, axis)


@rule("TopK")
def _top_k(call: Call) -> tuple[Value, Value]:
    largest = bool(call.get("largest", 1))
    return indexing.top_k(
        call.b, call[0], call.integers(1, "k")[0], call.get("axis", -1), largest=largest
    )


@rule("CumSum")
def _cumsum(call: Call) -> Value:
    b, axis, step = call.b, call.integers(1)[0], -1 if call.get("reverse") else 1
    x = b.slice(call[0], axis, None, None, step)
    totals = b.cumsum(x, axis)
    return b.slice(totals - x if call.get("exclusive") else totals, axis, None, None, step)
