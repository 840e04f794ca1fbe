"""The activations of Keras, as a layer names them or as a Functional model calls them."""

from collections.abc import Callable
from functools import partial
from typing import Any

from netident.errors import InputError
from netident.formats.tracing import Traced, Tracer, operations

_PLAIN = {
    **{name: name for name in ("linear", "tanh", "sigmoid", "softplus", "softsign", "silu")},
    "swish": "silu",
    "relu6": "clipped_relu(6)",
    "hard_tanh": "clipped_identity",
}


def relu(
    tracer: Tracer,
    name: str,
    x: Traced,
    negative_slope: float = 0.0,
    max_value: Any = None,
    threshold: Any = 0.0,
) -> Traced:
    if threshold:
        raise InputError("a ReLU with a threshold jumps, and cannot be represented.")
    if max_value is None:
        return tracer.activate(x, f"leaky_relu({float(negative_slope)!r})", name)
    capped = tracer.activate(x, f"clipped_relu({float(max_value)!r})", name)
    return capped - tracer.activate(-x, "relu", name) * negative_slope if negative_slope else capped


def by_name(tracer: Tracer, name: str, *, keras_ops: bool) -> dict[str, Callable[..., Traced]]:
    """Under the argument names of Keras and of TensorFlow.

    Args:
        keras_ops: Whether the function is that of `keras.ops`, whose GELU is by default the
            approximate one.
    """

    def activate(x: Traced, activation: str) -> Traced:
        return tracer.activate(x, activation, name)

    return {
        **{key: partial(activate, activation=spec) for key, spec in _PLAIN.items()},
        "relu": partial(relu, tracer, name),
        "leaky_relu": lambda x, alpha=0.2, negative_slope=None: operations.parametric_relu(
            tracer, x, alpha if negative_slope is None else negative_slope, name
        ),
        "gelu": lambda x, approximate=keras_ops: activate(
            x, "gelu_tanh" if approximate else "gelu"
        ),
        "elu": lambda x, alpha=1.0: activate(x, f"elu({float(alpha)!r})"),
        "celu": lambda x, alpha=1.0: operations.celu(tracer, x, alpha, name),
        "selu": lambda x: operations.selu(tracer, x, name),
        "hard_sigmoid": lambda x: operations.clip(tracer, x / 6 + 0.5, 0, 1, name),
        "log_sigmoid": lambda x: -activate(-x, "softplus"),
        "softmax": lambda x, axis=-1: tracer.softmax(x, [axis], "softmax", name),
        "log_softmax": lambda x, axis=-1: tracer.softmax(x, [axis], "log_softmax", name),
    }
