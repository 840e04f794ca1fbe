"""What each Keras layer does to signals. Channels come last unless a layer says otherwise."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.precision import shortest_decimal
from netident.formats.tracing import Tracer, Value, operations
from netident.formats.tracing.signal import as_floats, concatenate, rearrange

_ACTIVATIONS = {
    **{name: name for name in ("linear", "relu", "elu", "gelu", "silu", "swish", "tanh")},
    **{name: name for name in ("sigmoid", "softplus", "softsign")},
    "relu6": "clipped_relu(6)",
    "leaky_relu": "leaky_relu(0.2)",
    "hard_tanh": "clipped_identity",
}
_IDLE_AT_INFERENCE = (
    *("Identity", "Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("SpatialDropout1D", "SpatialDropout2D", "ActivityRegularization"),
)
_SMALLEST_DEVIATION = 1e-7


@dataclass(frozen=True)
class Use:
    """A layer's settings and weights, with the values to which it is applied."""

    name: str
    config: Mapping[str, Any]
    weights: Sequence[np.ndarray]
    values: Sequence[Value]
    tracer: Tracer

    @property
    def x(self) -> Value:
        (only,) = self.values
        return only

    @property
    def channels_first(self) -> bool:
        return self.config.get("data_format") == "channels_first"

    def take(self, *defaults: Any) -> list[Any]:
        """The weights in order, one for each default that is None."""
        if not self.weights:
            raise InputError(
                "its weights are not where the file should keep them. If a layer is shared with "
                "a nested model, save the model as .h5."
            )
        if len(self.weights) != sum(default is None for default in defaults):
            raise InputError(
                f"it has {len(self.weights)} weight tensors, which is not what its settings call "
                "for. Quantised layers cannot be read, nor activations with weights inside a layer."
            )
        stored = iter(self.weights)
        return [self.tracer.stored(next(stored)) if x is None else x for x in defaults]

    def parameter(self, *keys: str) -> float:
        """A constant of an activation, which Keras 2 rounds to float32 before it saves it."""
        number = float(next(self.config[key] for key in keys if key in self.config))
        return number if "float64" in str(self.config.get("dtype")) else shortest_decimal(number)

    def along(self, numbers: Any) -> np.ndarray:
        """Shape statistics so that they run along the layer's axes."""
        axes = np.ravel(() if self.config["axis"] is None else self.config["axis"]) % self.x.ndim
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.x.shape)]
        return np.asarray(numbers).reshape(shape if np.size(numbers) > 1 else ())


def apply_layer(layer: Mapping[str, Any], use: Use) -> Value:
    kind = layer["class_name"]
    if kind not in _LAYERS or not layer.get("module", "keras").startswith(("keras", "tf_keras")):
        raise InputError("it is neither affine nor an activation that netident knows.")
    return _LAYERS[kind](use)


def _activate(use: Use, x: Value) -> Value:
    activation: Any = use.config.get("activation") or "linear"
    if isinstance(activation, dict) and isinstance(activation["config"], dict):
        return apply_layer(activation, replace(use, config=activation["config"], values=[x]))
    if isinstance(activation, dict) and str(activation.get("module")).startswith("keras"):
        activation = activation["config"]
    if activation in ("softmax", "log_softmax"):
        return use.tracer.softmax(x, [-1], activation, use.name)
    if activation == "selu":
        return operations.selu(use.tracer, x, use.name)
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise InputError(f"netident does not know its activation {str(activation)[:80]}.")
    return use.tracer.activate(x, _ACTIVATIONS[activation], use.name)


def _dense(use: Use) -> Value:
    kernel, bias = use.take(None, None if use.config.get("use_bias", True) else 0.0)
    return _activate(use, operations.matmul(use.x, kernel, use.name) + bias)


def _convolution(use: Use) -> Value:
    kernel, bias = use.take(None, None if use.config.get("use_bias", True) else 0.0)
    x = use.x if use.channels_first else operations.move_axis(use.x, -1, 1)
    taps, strides, dilations = kernel.shape[:-2], use.config["strides"], use.config["dilation_rate"]
    padding = {
        "valid": [(0, 0)] * len(taps),
        "same": operations.same_padding(x.shape[2:], taps, strides, dilations),
        "causal": [((taps[0] - 1) * dilations[0], 0)],
    }[use.config["padding"]]
    result = operations.convolve(
        x,
        np.moveaxis(kernel, (-1, -2), (0, 1)),
        use.name,
        strides=strides,
        dilations=dilations,
        padding=padding,
        groups=use.config.get("groups", 1),
    )
    result = result + operations.per_channel(bias, x.ndim)
    return _activate(use, result if use.channels_first else operations.move_axis(result, 1, -1))


def _batch_normalization(use: Use) -> Value:
    scaled, centred = use.config.get("scale", True), use.config.get("center", True)
    stored = use.take(None if scaled else 1.0, None if centred else 0.0, None, None)
    gain, bias, mean, variance = map(use.along, stored)
    return operations.normalise(use.x, mean, variance, use.config["epsilon"], gain, bias)


def _normalization(use: Use) -> Value:
    adapted = use.config.get("mean") is None
    statistics = (
        use.take(None, None, None)[:2] if adapted else (use.config["mean"], use.config["variance"])
    )
    mean, variance = map(use.along, statistics)
    deviation = np.maximum(np.sqrt(variance), _SMALLEST_DEVIATION)
    return use.x * deviation + mean if use.config.get("invert") else (use.x - mean) / deviation


def _relu(use: Use) -> Value:
    cap, slope = use.config.get("max_value"), use.parameter("negative_slope")
    if use.config.get("threshold") or (slope and cap is not None):
        raise InputError("a ReLU with a threshold, or with both a slope and a cap, is not known.")
    spec = f"leaky_relu({slope!r})" if cap is None else f"clipped_relu({float(cap)!r})"
    return use.tracer.activate(use.x, spec, use.name)


def _flatten(use: Use) -> Value:
    x = operations.move_axis(use.x, 1, -1) if use.channels_first else use.x
    return operations.reshape(x, (x.shape[0], -1))


def _merge(combine: Callable[[Any, Any], Any]) -> Callable[[Use], Value]:
    def merge(use: Use) -> Value:
        if len({value.ndim for value in use.values if not isinstance(value, np.ndarray)}) > 1:
            raise InputError("it merges tensors of different ranks.")
        return functools.reduce(combine, use.values)

    return merge


_LAYERS: dict[str, Callable[[Use], Value]] = {
    **dict.fromkeys(_IDLE_AT_INFERENCE, lambda use: use.x),
    **dict.fromkeys(("Conv1D", "Conv2D", "Conv3D"), _convolution),
    "Dense": _dense,
    "BatchNormalization": _batch_normalization,
    "Normalization": _normalization,
    "Rescaling": lambda use: (
        use.x * as_floats(use.config["scale"]) + as_floats(use.config["offset"])
    ),
    "Activation": lambda use: _activate(use, use.x),
    "ReLU": _relu,
    "LeakyReLU": lambda use: operations.parametric_relu(
        use.tracer, use.x, use.parameter("negative_slope", "alpha"), use.name
    ),
    "PReLU": lambda use: operations.parametric_relu(use.tracer, use.x, use.take(None)[0], use.name),
    "ELU": lambda use: use.tracer.activate(use.x, f"elu({use.parameter('alpha')!r})", use.name),
    "Softmax": lambda use: use.tracer.softmax(
        use.x, np.ravel(use.config.get("axis", -1)).tolist(), "softmax", use.name
    ),
    "Flatten": _flatten,
    "Reshape": lambda use: operations.reshape(use.x, (use.x.shape[0], *use.config["target_shape"])),
    "Permute": lambda use: rearrange(use.x, lambda array: array.transpose(0, *use.config["dims"])),
    "Concatenate": lambda use: concatenate(use.values, use.config["axis"]),
    "Add": _merge(operator.add),
    "Subtract": _merge(operator.sub),
    "Multiply": _merge(operator.mul),
    "Average": lambda use: _merge(operator.add)(use) / len(use.values),
}
