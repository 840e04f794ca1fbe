"""Operators that are affine in their computed inputs."""

import functools
import operator
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.onnx.operators.call import OPERATORS, Call, check_broadcast, handles
from netident.formats.tracing import Signal, Value, operations
from netident.formats.tracing.signal import as_floats, rearrange


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(a, Signal) and a.dtype.kind in "iu" and not isinstance(b, Signal):
        return np.trunc(a / b).astype(a.dtype)
    return a / b


_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide}


@handles(*_BINARY)
def _binary(call: Call) -> Value:
    a, b = call.values
    if call.opset < 7 and call.get("broadcast") and call.get("axis") is not None:
        b = operations.reshape(b, b.shape + (1,) * (a.ndim - call.get("axis") % a.ndim - b.ndim))
    check_broadcast([a, b])
    return _BINARY[call.node.operator](a, b)


@handles("Sum", "Mean")
def _sum(call: Call) -> Value:
    check_broadcast(call.values)
    total = functools.reduce(operator.add, call.values)
    return total / len(call.values) if call.node.operator == "Mean" else total


OPERATORS["Neg"] = lambda call: -call.x
OPERATORS["MatMul"] = lambda call: operations.matmul(call.x, call.values[1], call.layer_name)


@handles("Gemm")
def _gemm(call: Call) -> Value:
    a, b = call.values[:2]
    c = call.values[2] if len(call.values) > 2 else None
    if a.ndim > 2:  # Early exporters relied on Caffe2, which flattens here.
        a = operations.reshape(a, (a.shape[0], -1))
    if b.ndim > 2:
        b = operations.reshape(b, (b.shape[0], -1))
    a = rearrange(a, np.transpose) if call.get("transA") else a
    b = rearrange(b, np.transpose) if call.get("transB") else b
    result = operations.matmul(a, b, call.layer_name)
    if call.get("alpha", 1) != 1:
        result = result * call.get("alpha")
    if c is None:
        return result
    return result + (c if call.get("beta", 1) == 1 else Signal.of(c) * call.get("beta"))


@handles("Conv")
def _conv(call: Call) -> Value:
    kernel, bias = call.constant(1), call.constant(2)
    rank = kernel.ndim - 2
    strides, dilations = call.get("strides", [1] * rank), call.get("dilations", [1] * rank)
    pads = call.get("pads", [0] * 2 * rank)
    padding = list(zip(pads[:rank], pads[rank:], strict=True))
    if (mode := call.get("auto_pad", "")).startswith("SAME"):
        padding = operations.same_padding(call.x.shape[2:], kernel.shape[2:], strides, dilations)
        padding = [(b, a) if mode == "SAME_LOWER" else (a, b) for a, b in padding]
    result = operations.convolve(
        call.x,
        kernel,
        call.layer_name,
        strides=strides,
        dilations=dilations,
        padding=padding,
        groups=call.get("group", 1),
    )
    return result if bias is None else result + operations.per_channel(bias, result.ndim)


@handles("BatchNormalization")
def _batch_normalization(call: Call) -> Value:
    if call.get("training_mode") or any(call.node.outputs[1:]):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    gain, bias, mean, variance = (
        operations.per_channel(call.constant(position), call.x.ndim) for position in range(1, 5)
    )
    return operations.normalise(call.x, mean, variance, call.get("epsilon", 1e-5), gain, bias)


@handles("ai.onnx.ml.Scaler")
def _scaler(call: Call) -> Value:
    offset, scale = (np.float32(call.get(*pair)) for pair in (("offset", 0), ("scale", 1)))
    return (call.x - call.tracer.stored(offset)) * scale


@handles("ReduceSum", "ReduceMean", "ReduceProd", "GlobalAveragePool")
def _reduce(call: Call) -> Value:
    name, keep = call.node.operator, bool(call.get("keepdims", 1))
    axes = call.integers(1, "axes")
    if not axes and call.get("noop_with_empty_axes"):
        return call.x
    axes = axes or list(range(2 if name == "GlobalAveragePool" else 0, call.x.ndim))
    if name == "ReduceProd":
        return np.prod(call.constant(0), tuple(axes), keepdims=keep)
    if name == "ReduceSum" and not isinstance(call.x, Signal):
        return np.sum(call.x, tuple(axes), keepdims=keep)
    return operations.total(call.x, axes, keep=keep, mean=name != "ReduceSum")


@handles("DequantizeLinear")
def _dequantize(call: Call) -> Value:
    """Quantised weights are only constants. Quantised activations are refused."""
    levels, scale, zero = call.constant(0), call.constant(1), call.constant(2, default=0)
    if call.get("block_size"):
        raise InputError("it is quantised in blocks.")
    shape = [-1 if axis == call.get("axis", 1) % levels.ndim else 1 for axis in range(levels.ndim)]
    steps = as_floats(levels) - as_floats(zero).reshape(shape)
    return (steps * scale.reshape(shape)).astype(scale.dtype)
