"""Operators that are affine in their computed inputs."""

import functools
import operator
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.onnx.operators.call import OPERATORS, DenseCall, handles
from netident.formats.tracing import Signal, Traced, operations
from netident.formats.tracing.signal import rearrange


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(a, Signal) and a.dtype.kind in "iu" and not isinstance(b, Signal):
        return ((a - np.fmod(a, b)) // b).astype(a.dtype)  # Rounds towards zero.
    return a / b


_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide}


@handles(*_BINARY)
def _binary(call: DenseCall) -> Traced:
    return _BINARY[call.node.operator](*call.operands())


@handles("Sum", "Mean")
def _sum(call: DenseCall) -> Traced:
    total = functools.reduce(operator.add, call.operands())
    return total / len(call.values) if call.node.operator == "Mean" else total


OPERATORS["Neg"] = lambda call: -call.x


@handles("MatMul")
def _matmul(call: DenseCall) -> Traced:
    a, b = call.values
    return operations.matmul(call.tracer.as_factor_of(a, b), b, call.layer_name)


@handles("Gemm")
def _gemm(call: DenseCall) -> Traced:
    a, b = call.values[:2]
    c = call.values[2] if len(call.values) > 2 else None
    if call.opset < 29:  # Only matrices were allowed, but early exporters had Caffe2 flatten more.
        a, b = (operations.reshape(x, (x.shape[0], -1)) if x.ndim > 2 else x for x in (a, b))
    if b.ndim != 2:
        raise ValueError(f"its second input is of shape {b.shape}, and no matrix")
    a = operations.move_axis(a, -1, -2) if call.get("transA") and a.ndim > 1 else a
    b = rearrange(b, np.transpose) if call.get("transB") else b
    if not (call.get("transA") or call.get("transB")):  # MatMulNBits cannot transpose.
        a = call.tracer.as_factor_of(a, b)
    result = operations.matmul(a, b, call.layer_name)
    if call.get("alpha", 1) != 1:
        result = result * call.get("alpha")
    if c is None or call.get("beta") == 0:
        return result
    if np.broadcast_shapes(c.shape, result.shape)[-result.ndim :] != result.shape:
        raise ValueError(f"an addend of shape {c.shape} does not fit a product of {result.shape}")
    return result + (c if call.get("beta", 1) == 1 else Signal.of(c) * call.get("beta"))


@handles("BatchNormalization")
def _batch_normalization(call: DenseCall) -> Traced:
    if call.get("training_mode") or any(call.node.outputs[1:]):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    x, statistics = call.x, [call.constant(position) for position in range(1, 5)]
    # Up to opset 8, each position of a channel could have statistics of its own.
    per_entry = call.opset < 9 and not call.get("spatial", 1)
    channels = (x.shape[1:] if per_entry else x.shape[1:2]) or (1,)
    if any(part.shape != channels for part in statistics):
        shapes = " and ".join(sorted({str(list(part.shape)) for part in statistics}))
        raise ValueError(f"statistics of shape {shapes} do not fit {list(channels)} channels")
    gain, bias, mean, variance = (operations.per_channel(part, x.ndim) for part in statistics)
    return operations.normalise(call.x, mean, variance, call.get("epsilon", 1e-5), gain, bias)


@handles("ai.onnx.ml.Scaler")
def _scaler(call: DenseCall) -> Traced:
    offset, scale = (
        np.asarray(call.get(*pair), np.float32) for pair in (("offset", 0), ("scale", 1))
    )
    features = call.x.shape[-1] if call.x.ndim <= 2 else 1
    if not {offset.size, scale.size} <= {1, features}:
        raise ValueError(f"{scale.size} scales do not fit values of shape {call.x.shape}")
    result = (call.x - offset) * scale
    return call.tracer.cast(result, "float32") if isinstance(result, Signal) else result


@handles("ReduceSum", "ReduceMean", "ReduceProd", "GlobalAveragePool")
def _reduce(call: DenseCall) -> Traced:
    name, keep = call.node.operator, bool(call.get("keepdims", 1))
    axes = list(range(2, call.x.ndim)) if name == "GlobalAveragePool" else call.reduced_axes()
    if not axes:
        return call.x
    if name == "ReduceProd":
        return np.prod(call.constant(0), tuple(axes), keepdims=keep)
    if name == "ReduceSum" and not isinstance(call.x, Signal):
        return np.sum(call.x, tuple(axes), keepdims=keep)
    return operations.total(call.x, axes, keep=keep, mean=name != "ReduceSum")
