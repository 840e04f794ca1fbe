"""Functions that a Functional model applies outside any layer, as in `tf.nn.relu(x) + 1`.

Keras 2 saves each as a `TFOpLambda` layer. Keras 3 saves it under a class name of its own, which
may be that of a layer too: its `Average` averages along an axis, and the layer across tensors.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.keras.description import Call, Config, name_of
from netident.formats.tracing import Signal, Tracer, Value, operations
from netident.formats.tracing.signal import as_floats, concatenate, rearrange

_WRAPPERS = ("TFOpLambda", "SlicingOpLambda")
_PLAIN = {
    **{name: name for name in ("relu", "tanh", "sigmoid", "softplus", "softsign", "silu")},
    "relu6": "clipped_relu(6)",
}
_BINARY = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    **dict.fromkeys(("divide", "truediv", "truedivide"), operator.truediv),
}
_SYNONYMS = {"concat": "concatenate", "reducemean": "mean", "reducesum": "sum", "average": "mean"}


def is_function(layer: Config) -> bool:
    """Every layer says whether it is trainable, and a `.h5` file gives no other sign."""
    config, built_in = layer["config"], layer.get("module", "keras.").startswith("keras.")
    return layer["class_name"] in _WRAPPERS or (
        built_in and "name" in config and "trainable" not in config
    )


def apply_function(layer: Config, call: Call, tracer: Tracer) -> Value:
    options = {key: value for key, value in call.keywords.items() if value is not None}
    if layer["class_name"] in _WRAPPERS:
        function = layer["config"]["function"]
    else:
        function, options = layer["class_name"], {**layer["config"], **options}
    module, _, key = function.rpartition(".")
    key = key.lower().replace("_", "")
    known = _functions(tracer, name_of(layer)).get(_SYNONYMS.get(key, key))
    # Other modules, such as `keras.backend`, give these names other arguments.
    if known is None or module not in ("", "nn", "math", "__operators__"):
        raise InputError(f"netident does not know the function {function}.")
    given = {k: x for k, x in options.items() if k not in ("name", "dtype")}
    return known(*call.arguments, **given)


def _functions(tracer: Tracer, name: str) -> Mapping[str, Callable[..., Value]]:
    """Under the argument names of both libraries. Any other argument is a `TypeError`."""

    def activate(x: Value, activation: str) -> Value:
        return tracer.activate(x, activation, name)

    return {
        **{key: lambda x, spec=spec: activate(x, spec) for key, spec in _PLAIN.items()},
        **{key: lambda x, y, f=f: f(_operand(x), _operand(y)) for key, f in _BINARY.items()},
        "negative": operator.neg,
        "gelu": lambda x, approximate=False: activate(x, "gelu_tanh" if approximate else "gelu"),
        "elu": lambda x, alpha=1.0: activate(x, f"elu({float(alpha)!r})"),
        "leakyrelu": lambda x, alpha=0.2, negative_slope=None: operations.parametric_relu(
            tracer, x, alpha if negative_slope is None else negative_slope, name
        ),
        "softmax": lambda x, axis=-1: tracer.softmax(x, [axis], "softmax", name),
        "logsoftmax": lambda x, axis=-1: tracer.softmax(x, [axis], "log_softmax", name),
        "concatenate": lambda values, axis: concatenate(list(map(_operand, values)), axis),
        "reshape": lambda x, shape=None, newshape=None: operations.reshape(x, shape or newshape),
        "getitem": _slice,
        "sum": lambda x, axis, keepdims=False: _total(x, axis, keepdims, mean=False),
        "mean": lambda x, axis, keepdims=False: _total(x, axis, keepdims, mean=True),
    }


def _operand(value: Any) -> Value:
    return value if isinstance(value, Signal) else as_floats(value)


def _slice(x: Value, slice_spec: Any) -> Value:
    index = tuple(slice_spec) if isinstance(slice_spec, list) else (slice_spec,)
    if not all(part in (None, ...) or isinstance(part, int | slice) for part in index):
        raise InputError("only slices and single positions can be read.")
    return rearrange(x, lambda array: array[index])


def _total(x: Value, axis: Any, keep: bool, *, mean: bool) -> Value:
    return operations.total(x, np.ravel(axis).tolist(), keep=keep, mean=mean)
