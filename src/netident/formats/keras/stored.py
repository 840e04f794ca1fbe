"""A Keras file's dense layers over its own tensors, and a copy of the file with new numbers."""

import functools
import io
import math
import operator
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.keras.description import Description, inputs_of, is_model, leaves, name_of
from netident.formats.keras.layers import (
    IDLE_AT_INFERENCE,
    SMALLEST_DEVIATION,
    LayerUse,
    apply_layer,
)
from netident.formats.keras.reader import WEIGHTS_MEMBER, ModelWalk, open_keras
from netident.formats.keras.weights import loose_tensors
from netident.formats.stored_network import Activations, StoredNetwork, chain_wiring
from netident.formats.tracing import Tracer
from netident.model import Builder, Value, elementwise, layers
from netident.network import INPUT, Network

_MERGES = {"Add": operator.add, "Subtract": operator.sub, "Multiply": operator.mul}
_HEADS = "softmax", "log_softmax"


def stored_keras(
    path: Path, network: Network, activation: Activations, names: str | Sequence[str] | None
) -> StoredNetwork:
    """Tensors are named by their paths in the HDF5 file. The options are those of `load`."""
    model, weights, contents = open_keras(path)
    tensors = {name: contents.array(name) for name in contents.tensors}
    paths = {array.ctypes.data: name for name, array in tensors.items()}

    def wiring(b: Builder, rows: Value, stored: Callable[[str], Value]) -> Value:
        def of(array: np.ndarray) -> Value:
            return stored(paths[array.ctypes.data])

        if model is None or weights is None:
            loose = loose_tensors(path, contents, whole=False)
            return chain_wiring(loose, activation, names)(b, rows, lambda key: of(loose[key]))
        given, start = [], 0
        for declared in inputs_of(model):
            shape: Any = (declared.shape or ())[1:]
            part = b.slice(rows, 1, start, start := start + math.prod(shape))
            given.append(b.reshape(part, (-1, *shape)))
        outputs = leaves(_KerasLowering(b, of).model(model, weights, given, 0, None))
        return b.concat([b.reshape(x, (rows.shape[0], -1)) for x in outputs], 1)

    return StoredNetwork(network, str(path), tensors, wiring)


class _KerasLowering(ModelWalk):
    """The reader's walk through the layers, which it has checked, on values of a program."""

    def __init__(self, b: Builder, stored: Callable[[np.ndarray], Value]) -> None:
        super().__init__(Tracer([[1]]))
        self._b, self._stored = b, stored

    def _conform(self, value: Any, declared: Any) -> Any:
        return self._b.reshape(value, (-1, *declared.shape[1:])) if declared.shape else value

    def _layer(self, layer: Description, weights: Any, call: Any, depth: int) -> Any:
        given = call.arguments[0] if call.arguments else call.keywords.get("inputs")
        if is_model(layer):
            return self.model(layer, weights, given, depth + 1, None)
        b, kind, config = self._b, layer["class_name"], layer["config"]
        xs, own = list(leaves(given)), iter([self._stored(x) for x in weights.arrays()])
        x, b.name = xs[0], name_of(layer)

        def optional(key: str) -> Value | None:
            return next(own) if config.get(key, True) else None

        match kind:
            case "Dense":
                total = layers.affine(x @ next(own), None, optional("use_bias"))
                alone = {**layer, "module": "keras", "class_name": "Activation"}
                return self._activated(alone, total)
            case "BatchNormalization" if np.size(config["axis"]) == 1:
                axis = int(np.ravel(config["axis"])[0])
                stored = optional("scale"), optional("center"), next(own), next(own)
                y = layers.batch_norm(b, b.moveaxis(x, axis, 1), *stored, config["epsilon"])
                return b.moveaxis(y, 1, axis)
            case "Normalization" if not config.get("invert") and x.ndim == 2:
                is_adapted = config.get("mean") is None
                mean, variance = (
                    next(own) if is_adapted else np.ravel(config[k]) for k in ("mean", "variance")
                )
                return (x - mean) / elementwise.clip(
                    b, b.power(variance, 0.5), SMALLEST_DEVIATION, None
                )
            case "Rescaling":
                return x * np.asarray(config["scale"]) + np.asarray(config["offset"])
            case "Activation" | "ReLU" | "LeakyReLU" | "ELU":
                return self._activated(layer, x)
            case "PReLU":
                return elementwise.leaky_relu(b, x, next(own))
            case "Softmax":
                return b.softmax(x)
            case "Flatten" | "Reshape" if config.get("data_format") != "channels_first":
                return b.reshape(x, (x.shape[0], *config.get("target_shape", [-1])))
            case "Concatenate":
                return b.concat(xs, config["axis"])
            case "Average":
                return functools.reduce(operator.add, xs) * (1 / len(xs))
            case _ if kind in _MERGES:
                return functools.reduce(_MERGES[kind], xs)
            case _ if kind in IDLE_AT_INFERENCE:
                return x
        raise InputError(f'its layer "{name_of(layer)}" ({kind}) cannot be rewritten in place.')

    def _activated(self, layer: Description, x: Value) -> Value:
        """The reader knows every spelling, so it reads the activation of a single neuron."""
        if (name := layer["config"].get("activation")) in _HEADS:
            return self._b.softmax(x, log=name == "log_softmax")
        tracer = Tracer([[1]])
        use = LayerUse(name_of(layer), layer["config"], (), tracer.inputs, tracer)
        found = {INPUT: [x]}
        for index, step in enumerate(tracer.finish([apply_layer(layer, use)]).layers):
            found[index] = []
            for row, bias in enumerate(step.bias):
                terms = (
                    y * w
                    for k, W in step.weights.items()
                    for y, w in zip(found[k], W[row], strict=True)
                    if w
                )
                total = sum(terms, self._b.constant(bias))
                found[index].append(elementwise.activate(self._b, total, step.activation))
        return found[index][0]


def rewrite_keras(source: Path, destination: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """For a file that the reader has taken. Shapes stay, and the write is not atomic."""
    if not zipfile.is_zipfile(source):
        destination.write_bytes(_patched(source.read_bytes(), arrays))
        return
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for member in old.infolist():
            content = old.read(member)
            is_weights = member.filename == WEIGHTS_MEMBER
            new.writestr(member, _patched(content, arrays) if is_weights else content)


def _patched(content: bytes, arrays: Mapping[str, np.ndarray]) -> bytes:
    import h5py

    def overwrite(name: str, item: Any) -> None:
        if (array := arrays.get(name.replace("\\", "/"))) is not None:
            item[...] = array.view(item.dtype) if item.dtype.kind == "V" else array

    stream = io.BytesIO(content)
    with h5py.File(stream, "r+") as file:
        file.visititems(overwrite)
    return stream.getvalue()
