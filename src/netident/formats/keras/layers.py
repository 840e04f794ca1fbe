"""What each Keras layer does to signals. Channels come last unless a layer says otherwise."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.keras import activations
from netident.formats.keras.description import is_built_in, type_of
from netident.formats.keras.settings import foreign_trait
from netident.formats.precision import shortest_decimal
from netident.formats.tracing import Traced, Tracer, operations
from netident.formats.tracing.affine import converted
from netident.formats.tracing.signal import as_floats, concatenate, rearrange

IDLE_AT_INFERENCE = (
    *("Identity", "Dropout", "AlphaDropout", "GaussianDropout", "GaussianNoise"),
    *("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D", "ActivityRegularization"),
)
SMALLEST_DEVIATION = 1e-7
"""`keras.backend.epsilon()`, at which Normalization clips its divisor."""


@dataclass(frozen=True)
class LayerUse:
    """A layer's settings and weights, with the values to which it is applied."""

    name: str
    config: Mapping[str, Any]
    weights: Sequence[np.ndarray]
    values: Sequence[Traced]
    tracer: Tracer

    @property
    def x(self) -> Traced:
        (only,) = self.values
        return only

    @property
    def channels_first(self) -> bool:
        return self.config.get("data_format") == "channels_first"

    @property
    def space(self) -> range:
        """The axes that are neither the batch nor the channels."""
        return range(2, self.x.ndim) if self.channels_first else range(1, self.x.ndim - 1)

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
        return [next(stored) if x is None else x for x in defaults]

    def parameter(self, *keys: str) -> float:
        """A constant of an activation, which Keras 2 rounds to float32 before it saves it."""
        number = float(next(self.config[key] for key in keys if key in self.config))
        return number if "float64" in str(self.config.get("dtype")) else shortest_decimal(number)

    def along(self, numbers: Any) -> np.ndarray:
        """Shape statistics so that they run along the layer's axes."""
        axes = np.ravel(() if self.config["axis"] is None else self.config["axis"]) % self.x.ndim
        shape = [size if axis in axes else 1 for axis, size in enumerate(self.x.shape)]
        return np.asarray(numbers).reshape(shape if np.size(numbers) > 1 else ())


def apply_layer(layer: Mapping[str, Any], use: LayerUse) -> Traced:
    kind = layer["class_name"]
    if kind not in _LAYERS or not is_built_in(layer):
        raise InputError(
            "it is a custom layer, or no affine step or activation that netident knows."
        )
    if "module" not in layer and (trait := foreign_trait(kind, use.config)):
        raise InputError(
            f"{trait}, unlike Keras's {kind}, so it is a custom layer. Export the model to ONNX."
        )
    return _LAYERS[kind](use)


def _activate(use: LayerUse, x: Traced) -> Traced:
    activation: Any = use.config.get("activation") or "linear"
    if isinstance(activation, dict) and isinstance(activation.get("config"), dict):
        inner = replace(use, config=activation["config"], weights=(), values=[x])
        if activation["class_name"] == "PReLU":
            raise InputError("its activation has weights. Make that a layer of its own.")
        return apply_layer(activation, inner)
    module = ""
    if isinstance(activation, dict) and "config" in activation and is_built_in(activation):
        module, activation = activation.get("module", ""), activation["config"]
    known = activations.by_name(use.tracer, use.name, keras_ops=".ops" in module)
    # Keras 2 and 3 define hard_sigmoid differently, and each loads the other's files.
    if not isinstance(activation, str) or activation not in known or activation == "hard_sigmoid":
        raise InputError(f"netident does not know its activation {str(activation)[:80]}.")
    return known[activation](x)


def _kernel_and_bias(use: LayerUse) -> list[Any]:
    kernel, bias = use.take(None, None if use.config.get("use_bias", True) else 0.0)
    if isinstance(bias, np.ndarray) and bias.shape != kernel.shape[-1:]:
        raise InputError(f"it has {kernel.shape[-1]} units, and a bias of shape {bias.shape}.")
    if (dtype := type_of(use.config)) in ("float16", "bfloat16"):  # As in mixed precision.
        return [converted(np.asarray(x), np.dtype(dtype)) for x in (kernel, bias)]
    return [kernel, bias]


def _dense(use: LayerUse) -> Traced:
    kernel, bias = _kernel_and_bias(use)
    return _activate(use, operations.matmul(use.x, kernel, use.name) + bias)


def _convolution(use: LayerUse) -> Traced:
    kernel, bias = _kernel_and_bias(use)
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


def average_pool(
    x: Traced, pool_size: Any, strides: Any = None, padding: Any = "valid", data_format: Any = None
) -> Traced:
    first, rank = data_format == "channels_first", x.ndim - 2
    x = x if first else operations.move_axis(x, -1, 1)
    taps, steps = (np.broadcast_to(n, rank).tolist() for n in (pool_size, strides or pool_size))
    widths = {
        "valid": [(0, 0)] * rank,
        "same": operations.same_padding(x.shape[2:], taps, steps, [1] * rank),
    }[padding]
    result = operations.average_pool(x, taps, strides=steps, padding=widths)
    return result if first else operations.move_axis(result, 1, -1)


def _pooling(use: LayerUse) -> Traced:
    return average_pool(
        use.x, *map(use.config.get, ("pool_size", "strides", "padding", "data_format"))
    )


def _global_pooling(use: LayerUse) -> Traced:
    return operations.total(use.x, use.space, keep=use.config.get("keepdims", False), mean=True)


def _margins(use: LayerUse, key: str) -> list[tuple[int, int]]:
    """What a layer adds or takes away at the two ends of each axis."""
    pairs = dict(zip(use.space, np.reshape(use.config[key], (-1, 2)).tolist(), strict=True))
    return [tuple(pairs.get(axis, (0, 0))) for axis in range(use.x.ndim)]


def _cropping(use: LayerUse) -> Traced:
    kept = tuple(slice(before, -after or None) for before, after in _margins(use, "cropping"))
    return rearrange(use.x, lambda array: array[kept])


def _batch_normalization(use: LayerUse) -> Traced:
    scaled, centred = use.config.get("scale", True), use.config.get("center", True)
    stored = use.take(None if scaled else 1.0, None if centred else 0.0, None, None)
    channels = math.prod(use.x.shape[axis] for axis in np.ravel(use.config["axis"]))
    if wrong := [x.size for x in use.weights if x.size != channels]:
        raise InputError(f"it has statistics for {wrong[0]} channel(s), and is given {channels}.")
    gain, bias, mean, variance = map(use.along, stored)
    return operations.normalise(use.x, mean, variance, use.config["epsilon"], gain, bias)


def _normalization(use: LayerUse) -> Traced:
    adapted = use.config.get("mean") is None
    statistics = (
        use.take(None, None, None)[:2] if adapted else (use.config["mean"], use.config["variance"])
    )
    mean, variance = map(use.along, statistics)
    deviation = np.maximum(np.sqrt(variance), SMALLEST_DEVIATION)
    return use.x * deviation + mean if use.config.get("invert") else (use.x - mean) / deviation


def _relu(use: LayerUse) -> Traced:
    slope, cap = use.parameter("negative_slope"), use.config.get("max_value")
    return activations.relu(use.tracer, use.name, use.x, slope, cap, use.config.get("threshold"))


def _flatten(use: LayerUse) -> Traced:
    x = operations.move_axis(use.x, 1, -1) if use.channels_first else use.x
    return operations.reshape(x, (x.shape[0], -1))


def _merge(combine: Callable[[Any, Any], Any]) -> Callable[[LayerUse], Traced]:
    def merge(use: LayerUse) -> Traced:
        if len({value.ndim for value in use.values if not isinstance(value, np.ndarray)}) > 1:
            raise InputError("it merges tensors of different ranks.")
        return functools.reduce(combine, use.values)

    return merge


def _extreme(sign: float) -> Callable[[LayerUse], Traced]:
    def merge(use: LayerUse) -> Traced:
        larger = functools.partial(operations.maximum, use.tracer, name=use.name)
        return _merge(larger)(replace(use, values=[x * sign for x in use.values])) * sign

    return merge


def _in_each_rank(
    kind: str, apply: Callable[[LayerUse], Traced]
) -> dict[str, Callable[[LayerUse], Traced]]:
    return {f"{kind}{rank}D": apply for rank in (1, 2, 3)}


_LAYERS: dict[str, Callable[[LayerUse], Traced]] = {
    **dict.fromkeys(IDLE_AT_INFERENCE, lambda use: use.x),
    **_in_each_rank("Conv", _convolution),
    **_in_each_rank("AveragePooling", _pooling),
    **_in_each_rank("GlobalAveragePooling", _global_pooling),
    **_in_each_rank("ZeroPadding", lambda use: operations.pad(use.x, _margins(use, "padding"))),
    **_in_each_rank("Cropping", _cropping),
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
    "Maximum": _extreme(1.0),
    "Minimum": _extreme(-1.0),
    "Multiply": _merge(operator.mul),
    "Average": lambda use: _merge(operator.add)(use) / len(use.values),
}
