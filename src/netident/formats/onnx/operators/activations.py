"""Operators that become a layer or a head."""

import functools
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.onnx.nodes import ACTIVATION
from netident.formats.onnx.operators.call import OPERATORS, DenseCall, handles
from netident.formats.tracing import NotAffineError, Signal, Traced, operations
from netident.formats.tracing.signal import as_floats

_SOFTPLUS_THRESHOLD_IN_FLOAT64 = 34
"""From here on, softplus and the identity differ by less than half a step of float64."""
_PLAIN = {
    **{name: name.lower() for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")},
    "Atan": "arctan",
    "Abs": "leaky_relu(-1)",
}
OPERATORS.update(
    {name: functools.partial(DenseCall.activate, activation=x) for name, x in _PLAIN.items()}
)
OPERATORS.update(
    {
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
        "Celu": lambda call: operations.celu(
            call.tracer, call.x, call.get("alpha", 1.0), call.name
        ),
        "Swish": lambda call: operations.stretched(
            call.tracer, call.x, "silu", call.get("alpha", 1.0), call.name
        ),
        "HardSigmoid": lambda call: operations.clip(
            call.tracer, call.x * call.get("alpha", 0.2) + call.get("beta", 0.5), 0, 1, call.name
        ),
    }
)


def _bound(call: DenseCall, bound: Any) -> Any:
    """Exporters write the largest number of a type for "no bound", since nothing lies beyond it."""
    if isinstance(bound, Signal):
        return bound
    bound = np.asarray(bound)
    # A bound has the type of its operand, but for the attributes of a Clip before opset 11.
    double = call.double if call.node.attributes else bound.dtype == np.float64
    largest = np.finfo(np.float64 if double else np.float32).max
    beyond = np.abs(as_floats(bound)) >= largest
    return np.where(beyond, np.copysign(np.inf, as_floats(bound)), bound).astype(bound.dtype)


@handles("Clip")
def _clip(call: DenseCall) -> Traced:
    bounds = call.constant(1, "min", -np.inf), call.constant(2, "max", np.inf)
    low, high = (call.as_written(_bound(call, bound).item()) for bound in bounds)
    return operations.clip(call.tracer, call.x, low, high, call.name)


@handles("PRelu")
def _parametric_relu(call: DenseCall) -> Traced:
    slopes = call.constant(1)
    if call.opset < 7 and slopes.ndim == 1:
        slopes = operations.per_channel(slopes, call.x.ndim)
    return operations.parametric_relu(call.tracer, call.x, slopes, call.name)


@handles("Max", "Min")
def _extreme(call: DenseCall) -> Traced:
    sign = 1.0 if call.node.operator == "Max" else -1.0
    larger = functools.partial(operations.maximum, call.tracer, name=call.name)
    values = sorted(
        (_bound(call, x) for x in call.operands()), key=lambda value: not isinstance(value, Signal)
    )
    return functools.reduce(larger, [value * sign for value in values]) * sign


@handles("Greater")
def _greater(call: DenseCall) -> Traced:
    """Only of use as the switch in PyTorch's softplus, where it must not show in the result."""
    threshold = call.constant(1)
    if threshold.dtype == np.float64 and (threshold < _SOFTPLUS_THRESHOLD_IN_FLOAT64).any():
        raise InputError(
            "it makes the function jump. In float64 that includes a softplus with a threshold "
            f"below {_SOFTPLUS_THRESHOLD_IN_FLOAT64}."
        )
    raise NotAffineError("it compares computed values.")


@handles("Softmax", "LogSoftmax")
def _softmax(call: DenseCall) -> Traced:
    axis = range(call.x.ndim)[call.get("axis", -1 if call.opset >= 13 or call.x.ndim < 2 else 1)]
    axes = [axis] if call.opset >= 13 else list(range(axis, call.x.ndim))
    if call.node.operator == "Softmax":
        return call.tracer.softmax(call.x, axes, "softmax", call.name)
    return call.tracer.softmax(call.x, axes, "log_softmax", call.name)


OPERATORS["Log"] = lambda call: call.tracer.log_of_softmax(call.x)
