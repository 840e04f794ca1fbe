"""Functions that a Functional model applies outside any layer, as in `tf.nn.relu(x) + 1`.

Keras 2 saves each as a `TFOpLambda` layer. Keras 3 saves it under a class name of its own, which
may be that of a layer too: its `Average` averages along an axis, and the layer across tensors.
"""

import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.keras import activations
from netident.formats.keras.description import Description, LayerCall, name_of
from netident.formats.keras.layers import IDLE_AT_INFERENCE, average_pool
from netident.formats.tracing import MixedSamplesError, Signal, Traced, Tracer, operations
from netident.formats.tracing.signal import as_floats, concatenate, rearrange

_WRAPPERS = ("TFOpLambda", "SlicingOpLambda")
_MODULES = ("", "nn", "math", "linalg", "compat.v1", "__operators__")
"""Others, such as `keras.backend`, give the same names other arguments."""
_BINARY = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    **dict.fromkeys(("divide", "truediv", "truedivide"), operator.truediv),
}
_SYNONYMS = {
    "concat": "concatenate",
    "reducemean": "mean",
    "reducesum": "sum",
    "average": "mean",
    "absolute": "abs",
    "atan": "arctan",
    "clipbyvalue": "clip",
    "stopgradient": "identity",
}


def is_function(layer: Description) -> bool:
    """Layers say whether they are trainable, but for some dropouts. `.h5` gives no other sign."""
    kind, config = layer["class_name"], layer["config"]
    return kind in _WRAPPERS or (
        "name" in config
        and not {"trainable", "layers"} & config.keys()
        and kind not in IDLE_AT_INFERENCE
    )


def apply_function(layer: Description, call: LayerCall, tracer: Tracer) -> Traced | list[Traced]:
    options = {key: value for key, value in call.keywords.items() if value is not None}
    wrapped = layer["class_name"] in _WRAPPERS
    if wrapped:
        function = layer["config"]["function"]
    else:
        function, options = layer["class_name"], {**layer["config"], **options}
    module, _, key = function.rpartition(".")
    key, name = key.lower().replace("_", ""), name_of(layer)
    functions = {
        **activations.by_name(tracer, name, keras_ops=not wrapped),
        **_arithmetic(tracer, name),
        **_MOVES,
        "cast": lambda x: tracer.cast(x, options["dtype"]),
    }
    del functions["linear"], functions["swish"]  # Keras saves neither, so these are custom layers.
    known = {x.replace("_", ""): f for x, f in functions.items()}.get(_SYNONYMS.get(key, key))
    if known is None or module not in _MODULES:
        raise InputError(f"netident does not know the function {function}.")
    given = {k: x for k, x in options.items() if k not in ("name", "dtype")}
    return known(*call.arguments, **given)


def _arithmetic(tracer: Tracer, name: str) -> Mapping[str, Callable[..., Traced]]:
    """Under the argument names of both libraries. Any other argument is a `TypeError`."""

    def clip(
        x: Traced,
        x_min: Any = None,
        x_max: Any = None,
        clip_value_min: Any = None,
        clip_value_max: Any = None,
    ) -> Traced:
        low = next(bound for bound in (x_min, clip_value_min, -np.inf) if bound is not None)
        high = next(bound for bound in (x_max, clip_value_max, np.inf) if bound is not None)
        if not np.all(as_floats(low) <= as_floats(high)):
            raise InputError("its lower bound lies above its upper one.")
        return operations.clip(tracer, x, low, high, name)

    return {
        **{key: lambda x, y, f=f: f(_operand(x), _operand(y)) for key, f in _BINARY.items()},
        "negative": operator.neg,
        "abs": lambda x: tracer.activate(x, "leaky_relu(-1)", name),
        "arctan": lambda x: tracer.activate(x, "arctan", name),
        "clip": clip,
        "maximum": lambda x, y: operations.maximum(tracer, _operand(x), _operand(y), name),
        "minimum": lambda x, y: -operations.maximum(tracer, -_operand(x), -_operand(y), name),
        "matmul": lambda a, b: operations.matmul(_operand(a), _operand(b), name),
        "sum": lambda x, axis, keepdims=False: _total(x, axis, keepdims, mean=False),
        "mean": lambda x, axis, keepdims=False: _total(x, axis, keepdims, mean=True),
        "average_pool": average_pool,
    }


def _operand(value: Any) -> Traced:
    return value if isinstance(value, Signal) else as_floats(value)


def _total(x: Traced, axis: Any, keep: bool, *, mean: bool) -> Traced:
    return operations.total(x, np.ravel(axis).tolist(), keep=keep, mean=mean)


def _check_within_samples(x: Traced, axes: Iterable[int]) -> None:
    """A step that names positions or a size of the batch may suit the two samples traced."""
    if any(operations.runs_over_samples(x, axis) for axis in axes):
        raise MixedSamplesError


def _slice(x: Traced, slice_spec: Any) -> Traced:
    index = tuple(slice_spec) if isinstance(slice_spec, list) else (slice_spec,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in index):
        raise InputError("only slices and single positions can be read.")
    parts = [part for part in index if part is not None]
    if ... in parts:
        gap = parts.index(...)
        parts[gap : gap + 1] = [slice(None)] * (x.ndim + 1 - len(parts))
    whole = (slice(None), slice(0, None))
    _check_within_samples(x, (axis for axis, part in enumerate(parts) if part not in whole))
    return rearrange(x, lambda array: array[index])


def _reshape(x: Traced, shape: Any = None, newshape: Any = None) -> Traced:
    sizes = np.ravel(shape or newshape).tolist()
    result = operations.reshape(x, sizes)
    _check_within_samples(result, (axis for axis, size in enumerate(sizes) if size != -1))
    return result


def _split(
    x: Traced, axis: int = 0, indices_or_sections: Any = None, num_or_size_splits: Any = None
) -> list[Traced]:
    """Keras lists where to cut, and TensorFlow how long the parts are."""
    _check_within_samples(x, [axis])
    size, cuts = x.shape[axis], indices_or_sections or num_or_size_splits
    if isinstance(cuts, int):
        if size % cuts:
            raise InputError(f"{size} entries do not make {cuts} equal parts.")
        cuts = range(size // cuts, size, size // cuts)
    elif num_or_size_splits:
        cuts = np.cumsum([size - sum(cuts) - 1 if n == -1 else n for n in cuts])[:-1]
    return operations.split(x, cuts, axis)


def _transpose(x: Traced, axes: Any = None, perm: Any = None, conjugate: bool = False) -> Traced:
    return rearrange(x, lambda array: array.transpose(axes or perm))


def _expand_dims(x: Traced, axis: Any) -> Traced:
    return rearrange(x, lambda array: np.expand_dims(array, axis))


_MOVES: Mapping[str, Callable[..., Traced | list[Traced]]] = {
    "identity": lambda x: x,
    "getitem": _slice,
    "reshape": _reshape,
    "split": _split,
    "transpose": _transpose,
    "expand_dims": _expand_dims,
    "squeeze": lambda x, axis: rearrange(x, lambda array: array.squeeze(tuple(np.ravel(axis)))),
    "moveaxis": operations.move_axis,
    "swapaxes": lambda x, axis1, axis2: rearrange(x, lambda array: array.swapaxes(axis1, axis2)),
    "concatenate": lambda values, axis: concatenate(list(map(_operand, values)), axis),
    "stack": lambda values, axis=0: concatenate(
        [_expand_dims(_operand(x), axis) for x in values], axis
    ),
}
