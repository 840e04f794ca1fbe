"""What each ONNX operator does to signals and constants."""

import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from netident.errors import InputError
from netident.formats.limits import MAX_ENTRIES, check_size
from netident.formats.onnx.nodes import ACTIVATION, Node
from netident.formats.precision import shortest_decimal
from netident.formats.tracing import NotAffineError, Signal, Tracer, Value, operations
from netident.formats.tracing.signal import as_floats, concatenate, rearrange
from netident.network.storage import PRECISIONS

_WEIGHT_SUFFIX = re.compile(r"(\.weight(_from_\w+)?|/kernel(:\d+)?)$")
_NODE_SUFFIX = re.compile(r"[/_](Gemm|MatMul|Conv|Conv2D)$")


@dataclass(frozen=True)
class Call:
    """A node with the values of its inputs.

    Attributes:
        double: Whether the model's inputs are float64.
    """

    node: Node
    values: Sequence[Any]
    opset: int
    tracer: Tracer
    double: bool

    @property
    def x(self) -> Value:
        return self.values[0]

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0]

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.node.attributes.get(attribute, default)

    def constant(self, position: int, attribute: str = "", default: Any = None) -> Any:
        """An input that must not depend on the data. Early opsets have it as `attribute`."""
        value = self.values[position] if position < len(self.values) else None
        if isinstance(value, Signal):
            raise NotAffineError(f'its input "{self.node.inputs[position]}" is a computed value.')
        return self.get(attribute, default) if value is None else value

    def integers(self, position: int, attribute: str = "", default: Any = ()) -> list[int]:
        return [int(item) for item in np.ravel(self.constant(position, attribute, default))]

    def parameter(self, attribute: str, default: float) -> float:
        """A constant of an activation. ONNX rounds these to float32."""
        number = self.get(attribute, float(np.float32(default)))
        return number if self.double else shortest_decimal(number)

    def activate(self, activation: Any) -> Signal:
        return self.tracer.activate(self.x, activation, self.name)

    @property
    def layer_name(self) -> str:
        for name in self.node.inputs[:2]:
            if _WEIGHT_SUFFIX.search(name):
                return _WEIGHT_SUFFIX.sub("", name)
        return _NODE_SUFFIX.sub("", self.node.name).strip("/")


Operator: TypeAlias = Callable[[Call], Any]
OPERATORS: dict[str, Operator] = {}


def _handles(*names: str) -> Callable[[Operator], Operator]:
    def register(function: Operator) -> Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def _moves(name: str, move: Callable[[Call, NDArray[Any]], Any]) -> None:
    OPERATORS[name] = lambda call: rearrange(call.x, lambda array: move(call, array))


# Arithmetic


def _divide(a: Any, b: Any) -> Any:
    if not isinstance(a, Signal) and a.dtype.kind in "iu" and not isinstance(b, Signal):
        return np.trunc(a / b).astype(a.dtype)
    return a / b


_BINARY = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _divide}
_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{"Sqrt": np.sqrt, "Exp": np.exp, "Log": np.log, "Reciprocal": np.reciprocal},
    **{"Floor": np.floor, "Ceil": np.ceil, "Abs": np.abs, "Not": np.logical_not},
    **{"Equal": np.equal, "Greater": np.greater, "Less": np.less, "Where": np.where},
    "Pow": lambda a, b: np.power(a, b).astype(a.dtype),
    "Max": lambda *values: functools.reduce(np.maximum, values),
    "Min": lambda *values: functools.reduce(np.minimum, values),
}


def evaluate(call: Call) -> Any:
    """The node's result, or a list of them."""
    name = call.node.operator
    if name in _ON_CONSTANTS and not any(isinstance(value, Signal) for value in call.values):
        _check_broadcast(call.values)
        return _ON_CONSTANTS[name](*call.values)
    if name not in OPERATORS:
        raise NotAffineError("it is neither affine nor an activation that netident knows.")
    return OPERATORS[name](call)


def _check_broadcast(values: Sequence[Value]) -> None:
    limit = max(MAX_ENTRIES, *(value.size for value in values))
    check_size(np.broadcast_shapes(*(value.shape for value in values)), limit, "its result")


@_handles(*_BINARY)
def _binary(call: Call) -> Value:
    a, b = call.values
    if call.opset < 7 and call.get("broadcast") and call.get("axis") is not None:
        b = operations.reshape(b, b.shape + (1,) * (a.ndim - call.get("axis") % a.ndim - b.ndim))
    _check_broadcast([a, b])
    return _BINARY[call.node.operator](a, b)


@_handles("Sum", "Mean")
def _sum(call: Call) -> Value:
    _check_broadcast(call.values)
    total = functools.reduce(operator.add, call.values)
    return total / len(call.values) if call.node.operator == "Mean" else total


OPERATORS["Neg"] = lambda call: -call.x
OPERATORS["MatMul"] = lambda call: operations.matmul(call.x, call.values[1], call.layer_name)


@_handles("Gemm")
def _gemm(call: Call) -> Value:
    a, b, c = (*call.values, None)[:3]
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


@_handles("Conv")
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


@_handles("BatchNormalization")
def _batch_normalization(call: Call) -> Value:
    if call.get("training_mode") or any(call.node.outputs[1:]):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    gain, bias, mean, variance = (
        operations.per_channel(call.constant(position), call.x.ndim) for position in range(1, 5)
    )
    return operations.normalise(call.x, mean, variance, call.get("epsilon", 1e-5), gain, bias)


@_handles("ai.onnx.ml.Scaler")
def _scaler(call: Call) -> Value:
    offset, scale = (np.float32(call.get(*pair)) for pair in (("offset", 0), ("scale", 1)))
    return (call.x - call.tracer.stored(offset)) * scale


@_handles("ReduceSum", "ReduceMean", "ReduceProd", "GlobalAveragePool")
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


@_handles("DequantizeLinear")
def _dequantize(call: Call) -> Value:
    """Quantised weights are only constants. Quantised activations are refused."""
    levels, scale, zero = call.constant(0), call.constant(1), call.constant(2, default=0)
    if call.get("block_size"):
        raise InputError("it is quantised in blocks.")
    shape = [-1 if axis == call.get("axis", 1) % levels.ndim else 1 for axis in range(levels.ndim)]
    steps = as_floats(levels) - as_floats(zero).reshape(shape)
    return (steps * scale.reshape(shape)).astype(scale.dtype)


# Activations

for _name, _activation in {
    **{"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus"},
    **{"Softsign": "softsign", "Atan": "arctan", "Abs": "leaky_relu(-1)"},
    "com.microsoft.Gelu": "gelu",
}.items():
    OPERATORS[_name] = functools.partial(Call.activate, activation=_activation)

OPERATORS |= {
    ACTIVATION: lambda call: call.activate(call.get("activation")),
    "LeakyRelu": lambda call: call.activate(f"leaky_relu({call.parameter('alpha', 0.01)!r})"),
    "Elu": lambda call: call.activate(f"elu({call.parameter('alpha', 1)!r})"),
    "Gelu": lambda call: call.activate(
        {"none": "gelu", "tanh": "gelu_tanh"}[call.get("approximate", "none")]
    ),
    "Selu": lambda call: (
        call.activate(f"elu({call.parameter('alpha', operations.SELU_ALPHA)!r})")
        * call.get("gamma", operations.SELU_GAIN)
    ),
    "Celu": lambda call: operations.stretched(
        call.tracer, call.x, "elu", 1 / call.get("alpha", 1.0), call.name
    ),
    "Swish": lambda call: operations.stretched(
        call.tracer, call.x, "silu", call.get("alpha", 1.0), call.name
    ),
    "HardSigmoid": lambda call: operations.clip(
        call.tracer, call.x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1, call.name
    ),
    "Clip": lambda call: operations.clip(
        call.tracer,
        call.x,
        call.constant(1, "min", -np.inf),
        call.constant(2, "max", np.inf),
        call.name,
    ),
}


@_handles("PRelu")
def _parametric_relu(call: Call) -> Value:
    slopes = call.constant(1)
    if call.opset < 7 and slopes.ndim == 1:
        slopes = operations.per_channel(slopes, call.x.ndim)
    return operations.parametric_relu(call.tracer, call.x, slopes, call.name)


@_handles("Max", "Min")
def _extreme(call: Call) -> Value:
    sign = 1.0 if call.node.operator == "Max" else -1.0
    larger = functools.partial(operations.maximum, call.tracer, name=call.name)
    values = sorted(call.values, key=lambda value: not isinstance(value, Signal))
    return functools.reduce(larger, [value * sign for value in values]) * sign


@_handles("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Value:
    axis = range(call.x.ndim)[call.get("axis", -1 if call.opset >= 13 or call.x.ndim < 2 else 1)]
    axes = [axis] if call.opset >= 13 else list(range(axis, call.x.ndim))
    if call.node.operator == "Softmax":
        return call.tracer.softmax(call.x, axes, "softmax", call.name)
    return call.tracer.softmax(call.x, axes, "log_softmax", call.name)


OPERATORS["Log"] = lambda call: call.tracer.log_of_softmax(call.x)


# Moving entries


def _reshape(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    sizes = call.integers(1, "shape")
    if not call.get("allowzero"):
        sizes = [size or array.shape[axis] for axis, size in enumerate(sizes)]
    return array.reshape(sizes)


def _slice(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    starts, ends = call.integers(1, "starts"), call.integers(2, "ends")
    axes, steps = call.integers(3, "axes", range(len(starts))), call.integers(4) or [1] * len(ends)
    index = [slice(None)] * array.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(max(start, -array.shape[axis]), end, step)
    return array[tuple(index)]


def _gather(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    axis, indices = call.get("axis", 0), call.constant(1)
    check_size([array.size // array.shape[axis], indices.size], MAX_ENTRIES, "its result")
    return np.take(array, indices, axis)


def _expand(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    shape = np.broadcast_shapes(array.shape, call.integers(1))
    check_size(shape, MAX_ENTRIES, "its result")
    return np.broadcast_to(array, shape)


def _tile(call: Call, array: NDArray[Any]) -> NDArray[Any]:
    check_size([array.size, *call.integers(1)], MAX_ENTRIES, "its result")
    return np.tile(array, call.integers(1))


_moves("Reshape", _reshape)
_moves("Slice", _slice)
_moves("Gather", _gather)
_moves("Expand", _expand)
_moves("Tile", _tile)
_moves("Flatten", lambda call, a: a.reshape(math.prod(a.shape[: call.get("axis", 1)]), -1))
_moves("Transpose", lambda call, a: a.transpose(call.get("perm")))
_moves("Squeeze", lambda call, a: a.squeeze(tuple(call.integers(1, "axes")) or None))
_moves("Unsqueeze", lambda call, a: np.expand_dims(a, tuple(call.integers(1, "axes"))))
_moves("ai.onnx.ml.ArrayFeatureExtractor", lambda call, a: a[..., call.integers(1)])
OPERATORS["Concat"] = lambda call: concatenate(call.values, call.get("axis", 1))
OPERATORS["Identity"] = lambda call: call.x


@_handles("Split")
def _split(call: Call) -> list[Value]:
    axis, count = call.get("axis", 0), len(call.node.outputs)
    sizes = call.integers(1, "split") or [-(-call.x.shape[axis] // count)] * count
    return operations.split(call.x, np.cumsum(sizes)[:-1].tolist(), axis)


@_handles("Pad")
def _pad(call: Call) -> Value:
    pads, axes = call.integers(1, "pads"), call.integers(3) or range(call.x.ndim)
    if call.get("mode", "constant") != "constant" or min(pads) < 0:
        raise InputError("only padding with a constant can be read.")
    widths = [(0, 0)] * call.x.ndim
    for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        widths[axis] = pair[0], pair[1]
    return operations.pad(call.x, widths, np.ravel(call.constant(2, "value", 0.0))[0])


@_handles("Dropout")
def _dropout(call: Call) -> Value:
    if call.constant(2, default=False) and call.constant(1, default=0.5):
        raise InputError("it is in training mode. Export the model in evaluation mode.")
    return call.x


# Types, shapes and constants


@_handles("Cast", "CastLike")
def _cast(call: Call) -> Value:
    if call.node.operator == "Cast":
        dtype = onnx.helper.tensor_dtype_to_np_dtype(call.get("to"))
    elif isinstance(like := call.values[1], Signal):
        dtype = np.dtype(np.float64 if call.double else np.float32)
    else:
        dtype = like.dtype
    if not isinstance(call.x, Signal):
        return call.x.astype(dtype)
    if dtype.name not in PRECISIONS:
        raise NotAffineError(f"it rounds computed values to {dtype.name}.")
    return call.x


OPERATORS["Shape"] = lambda call: np.int64(call.x.shape[call.get("start") : call.get("end")])
OPERATORS["Size"] = lambda call: np.int64(call.x.size)


@_handles("Constant")
def _constant(call: Call) -> Any:
    ((key, value),) = call.node.attributes.items()
    return np.float32(value) if key.startswith("value_float") else value


@_handles("ConstantOfShape")
def _constant_of_shape(call: Call) -> Value:
    check_size(call.integers(0), MAX_ENTRIES, "its result")
    return np.full(call.integers(0), call.get("value", np.zeros(1, np.float32)).ravel()[0])


@_handles("Range")
def _range(call: Call) -> Value:
    start, stop, step = (call.constant(position).item() for position in range(3))
    check_size([(stop - start) // step], MAX_ENTRIES, "its result")
    return np.arange(start, stop, step, dtype=call.constant(0).dtype)
