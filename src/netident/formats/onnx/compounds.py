"""Operators that are a few simpler ones in a row, written once for both readers.

The quantised ones all come to the same form: dequantise, compute in real numbers, quantise.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

MICROSOFT = "com.microsoft."
"""In front of the operators that onnxruntime adds to the standard ones."""
WHOLE_SUMS = "netident.WholeSums"
"""Says that real numbers are whole, and held as int32."""

_ONE = np.ones((), np.float32)
_WINDOW = ["auto_pad", "pads", "strides", "dilations", "kernel_shape"]
_WINDOW += ["group", "ceil_mode", "count_include_pad"]
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Clip": ["min", "max"]}


class UnsupportedError(Exception):
    """A rule does not cover this use of its operator."""


class Apply(Protocol):
    def __call__(self, operator: str, /, *inputs: Any, **attributes: Any) -> Any:
        """One operator, by the reader's own rule. It takes arrays, and None for no input."""


@dataclass(frozen=True)
class Compound:
    """A node, with inputs in the reader's own form. `c[k]` is input `k`, or None.

    Attributes:
        numbers: Those of an input that must not depend on the data.
    """

    inputs: Sequence[Any]
    attributes: Mapping[str, Any]
    op: Apply
    numbers: Callable[[int], Any]

    def __getitem__(self, place: int) -> Any:
        return self.inputs[place] if place < len(self.inputs) else None

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def passed(self, *names: str) -> dict[str, Any]:
        return {name: self.attributes[name] for name in names if name in self.attributes}

    def require(self, holds: object) -> None:
        if not holds:
            raise UnsupportedError

    def plus(self, x: Any, bias: Any) -> Any:
        return x if bias is None else self.op("Add", x, bias)

    def real(self, x: int, scale: int | None, zero: int, axis: int | None = None) -> Any:
        """The inputs at these places, dequantised. Only with `axis` may the scales be many."""
        steps = _ONE if scale is None else self[scale]
        for shape in (each.shape for each in (steps, self[zero]) if each is not None):
            self.require(np.prod(shape) == 1 or (axis is not None and len(shape) == 1))
        return self.op("DequantizeLinear", self[x], steps, self[zero], axis=axis or 0)

    def operand(self, place: int, axis: int | None = None) -> Any:
        """An input whose scale and zero point come straight after it, dequantised."""
        return self.real(place, place + 1, place + 2, axis)

    def rounded(self, x: Any, scale: int) -> Any:
        # With no zero point, the result has the type of an operand.
        self.require(self[scale + 1] is not None and np.prod(self[scale].shape) == 1)
        return self.op("QuantizeLinear", x, self[scale], self[scale + 1])

    def bias(self, place: int, first_scale: int, second_scale: int) -> Any:
        """A bias of whole numbers, in steps of the product of two scales."""
        if self[place] is None:
            return None
        step = self.op("Mul", self[first_scale], self[second_scale])
        return self.op("DequantizeLinear", self[place], step, axis=-1)


COMPOUNDS: dict[str, Callable[[Compound], Any]] = {}


def _compound(*names: str) -> Callable[[Callable[[Compound], Any]], Any]:
    return lambda function: COMPOUNDS.update(dict.fromkeys(names, function))


@_compound("QLinearMatMul")
def _linear_matmul(c: Compound) -> Any:
    return c.rounded(c.op("MatMul", c.operand(0), c.operand(3, axis=-1)), 6)


@_compound("QLinearConv", f"{MICROSOFT}QLinearConv")
def _linear_conv(c: Compound) -> Any:
    kernel, bias = c.operand(3, axis=0), c.bias(8, 1, 4)
    return c.rounded(_over_channels(c, "Conv", c.operand(0), kernel, bias), 6)


@_compound(f"{MICROSOFT}QGemm")
def _linear_gemm(c: Compound) -> Any:
    weights, alpha = c.operand(3, axis=0 if c.get("transB") else 1), c.get("alpha", 1.0)
    settings = {"alpha": alpha, "beta": alpha, **c.passed("transA", "transB")}
    y = c.op("Gemm", c.operand(0), weights, c.bias(6, 1, 4), **settings)
    return y if c[7] is None else c.rounded(y, 7)


def _linear_binary(operator: str, c: Compound) -> Any:
    return c.rounded(c.op(operator, c.operand(0), c.operand(3)), 6)


def _linear_unary(operator: str, c: Compound) -> Any:
    return c.rounded(c.op(operator, c.operand(0), **c.passed("alpha", "axes", "keepdims")), 3)


def _linear_pool(operator: str, c: Compound) -> Any:
    return c.rounded(_over_channels(c, operator, c.operand(0)), 3)


def _over_channels(c: Compound, operator: str, x: Any, *others: Any) -> Any:
    if not c.get("channels_last"):
        return c.op(operator, x, *others, **c.passed(*_WINDOW))
    last = len(x.shape) - 1
    x = c.op("Transpose", x, perm=[0, last, *range(1, last)])
    y = c.op(operator, x, *others, **c.passed(*_WINDOW))
    return c.op("Transpose", y, perm=[0, *range(2, last + 1), 1])


COMPOUNDS.update(
    (f"{MICROSOFT}QLinear{operator}", partial(rule, operator))
    for rule, operators in (
        (_linear_binary, ("Add", "Mul")),
        (_linear_unary, ("Sigmoid", "LeakyRelu", "ReduceMean")),
        (_linear_pool, ("AveragePool", "GlobalAveragePool")),
    )
    for operator in operators
)


@_compound(f"{MICROSOFT}QLinearSoftmax")
def _linear_softmax(c: Compound) -> Any:
    # onnxruntime multiplies by the scale's reciprocal rounded down. Its quantiser writes 1/256.
    c.require((1 / float(np.ravel(c.numbers(3))[0])).is_integer())
    last = len(c[0].shape) - 1
    axis = range(last + 1)[c.get("axis", -1)]
    c.require(axis == last or (c.get("opset", 13) >= 13))
    order = [axis if k == last else last if k == axis else k for k in range(last + 1)]
    shares = c.op("Softmax", c.op("Transpose", c.operand(0), perm=order), axis=last)
    return c.rounded(c.op("Transpose", shares, perm=order), 3)


@_compound(f"{MICROSOFT}QLinearConcat")
def _linear_concat(c: Compound) -> Any:
    parts = [c.operand(place) for place in range(2, len(c.inputs), 3)]
    return c.rounded(c.op("Concat", *parts, axis=c.get("axis")), 0)


@_compound(f"{MICROSOFT}QLinearWhere")
def _linear_where(c: Compound) -> Any:
    return c.rounded(c.op("Where", c[0], c.operand(1), c.operand(4)), 7)


@_compound("MatMulInteger")
def _whole_matmul(c: Compound) -> Any:
    return c.op(WHOLE_SUMS, c.op("MatMul", c.real(0, None, 2), c.real(1, None, 3, axis=-1)))


@_compound("ConvInteger")
def _whole_conv(c: Compound) -> Any:
    x, kernel = c.real(0, None, 2), c.real(1, None, 3, axis=0)
    return c.op(WHOLE_SUMS, _over_channels(c, "Conv", x, kernel))


@_compound(f"{MICROSOFT}MatMulIntegerToFloat")
def _matmul_to_float(c: Compound) -> Any:
    return c.plus(c.op("MatMul", c.real(0, 2, 4), c.real(1, 3, 5, axis=-1)), c[6])


@_compound(f"{MICROSOFT}DynamicQuantizeMatMul")
def _dynamic_matmul(c: Compound) -> Any:
    x = c.op("DequantizeLinear", *c.op("DynamicQuantizeLinear", c[0]))
    return c.plus(c.op("MatMul", x, c.real(1, 2, 3, axis=-1)), c[4])


@_compound(f"{MICROSOFT}QAttention")
def _linear_attention(c: Compound) -> Any:
    c.require(c[8] is None)
    x, weights = c.real(0, 3, 6), c.real(1, 4, 7, axis=-1)
    return c.op(f"{MICROSOFT}Attention", x, weights, c[2], c[5], **c.attributes)


@_compound(f"{MICROSOFT}QEmbedLayerNormalization")
def _linear_embedding(c: Compound) -> Any:
    tables = [None if c[k] is None else c.real(k, k + 6, k + 11) for k in range(2, 7)]
    return c.op(f"{MICROSOFT}EmbedLayerNormalization", c[0], c[1], *tables, c[7], **c.attributes)


def _standard(operator: str, c: Compound) -> Any:
    return c.op(operator, *c.inputs, **c.attributes)


COMPOUNDS.update(
    (MICROSOFT + operator, partial(_standard, operator))
    for operator in ("QuantizeLinear", "DequantizeLinear")
)


def activation_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Of the activation that onnxruntime has fused into an operator, under its own names."""
    names = _PARAMETERS.get(attributes.get("activation", ""), ())
    listed = dict(zip(names, attributes.get("activation_params", ()), strict=False))
    named = {
        k: x for k, x in attributes.items() if k.startswith("activation_") and "params" not in k
    }
    return listed | {key.removeprefix("activation_"): x for key, x in named.items()}


def _activated(c: Compound, x: Any) -> Any:
    name = c.get("activation")
    return c.op(name, x, **activation_settings(c.attributes)) if name else x


@_compound(f"{MICROSOFT}FusedGemm")
def _fused_gemm(c: Compound) -> Any:
    return _activated(c, c.op("Gemm", *c.inputs, **c.passed("alpha", "beta", "transA", "transB")))


@_compound(f"{MICROSOFT}FusedConv")
def _fused_conv(c: Compound) -> Any:
    return _activated(c, c.plus(_over_channels(c, "Conv", c[0], c[1], c[2]), c[3]))


@_compound(f"{MICROSOFT}FusedMatMul", f"{MICROSOFT}TransposeMatMul")
def _fused_matmul(c: Compound) -> Any:
    operands = []
    for x, name in zip(c.inputs, "AB", strict=True):
        order = list(range(len(x.shape)))
        if c.get(f"transBatch{name}"):
            order.insert(-1, order.pop(0))
        if c.get(f"trans{name}"):
            order[-2:] = order[:-3:-1]
        operands.append(c.op("Transpose", x, perm=order))
    return c.op("Mul", c.op("MatMul", *operands), np.asarray(c.get("alpha", 1.0), np.float32))


COMPOUNDS.update(
    {
        f"{MICROSOFT}Gelu": lambda c: c.op("Gelu", c[0]),
        f"{MICROSOFT}BiasGelu": lambda c: c.op("Gelu", c.plus(c[0], c[1])),
        f"{MICROSOFT}FastGelu": lambda c: c.op("Gelu", c.plus(c[0], c[1]), approximate="tanh"),
        f"{MICROSOFT}QuickGelu": lambda c: c.op("Swish", c[0], alpha=c.get("alpha", 1.702)),
    }
)
