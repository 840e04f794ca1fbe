"""Reading `.h5` and `.keras` files: the model's description, run on signals."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import h5py
import numpy as np

from netident.activations import ActivationLike
from netident.errors import InputError
from netident.formats.checkpoint.chain import read_chain
from netident.formats.failures import listed
from netident.formats.keras.layers import Use, apply_layer
from netident.formats.keras.weights import (
    Contents,
    NamedWeights,
    NumberedWeights,
    Weights,
    loose_tensors,
)
from netident.formats.limits import (
    MAX_DESCRIPTION_BYTES,
    MAX_NESTING,
    MAX_STEPS,
    MAX_WEIGHTS,
    check_size,
)
from netident.formats.tracing import Tracer, Value
from netident.network import Network

Config: TypeAlias = Mapping[str, Any]

_MODELS = ("Sequential", "Functional", "Model")


class _Reference(NamedTuple):
    """Output `tensor` of call number `call` of a layer."""

    layer: str
    call: int
    tensor: int


def read_keras(
    path: Path,
    activation: ActivationLike | Sequence[ActivationLike] | None,
    layers: str | Sequence[str] | None,
    until: str | None,
) -> Network:
    if not h5py.is_hdf5(path):
        with zipfile.ZipFile(path) as archive:
            model = json.loads(_member(archive, "config.json", MAX_DESCRIPTION_BYTES))
            stored = _member(archive, "model.weights.h5", 8 * MAX_WEIGHTS)
        with h5py.File(io.BytesIO(stored)) as file:
            return _trace(model, NumberedWeights(Contents(file)), until)
    with h5py.File(path, locking=False) as file:
        if "model_config" in file.attrs:
            model = json.loads(file.attrs["model_config"])
            return _trace(model, NamedWeights(Contents(file)), until)
        tensors = loose_tensors(path, Contents(file), whole=layers is None)
        return read_chain(tensors, activation, layers)


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    size = archive.getinfo(name).file_size
    check_size([size], limit, f"in bytes, its part {name}")
    with archive.open(name) as file:
        return file.read(size)


def _trace(model: Config, weights: Weights, until: str | None) -> Network:
    if model["class_name"] not in _MODELS or not _layers_of(model):
        raise InputError(
            f"{model['class_name']} is a model whose steps are code, not data in the file. "
            "Export it to ONNX."
        )
    shapes = _input_shapes(model)
    if any(None in shape[1:] for shape in shapes):
        raise InputError("an input has a size that is left open. Save the model with fixed sizes.")
    tracer = Tracer([[2, *shape[1:]] for shape in shapes], [[0]] * len(shapes))
    return tracer.finish(_Run(tracer).model(model, weights, tracer.inputs, 0, until))


def _layers_of(model: Config) -> list[Config]:
    config = model["config"]
    return config if isinstance(config, list) else config.get("layers", [])


def _name(layer: Config) -> str:
    return layer.get("name") or layer["config"]["name"]


def _input_shapes(model: Config) -> list[list[int | None]]:
    layers = _layers_of(model)
    if model["class_name"] == "Sequential":
        if layers[0]["class_name"] in _MODELS:
            return _input_shapes(layers[0])
        first = [layers[0]["config"]]
    else:
        by_name = {_name(layer): layer["config"] for layer in layers}
        first = [by_name[x.layer] for x in _arguments(model["config"]["input_layers"])]
    built = model["config"].get("build_input_shape") if isinstance(model["config"], dict) else None
    shapes = [x.get("batch_shape") or x.get("batch_input_shape") or built for x in first]
    if None in shapes:
        raise InputError("the model was saved before it was built. Call it once, then save it.")
    if any("float" not in str(x.get("dtype") or "float") for x in first):
        raise InputError("an input does not hold real numbers. Save the part after it as a model.")
    return shapes


def _arguments(item: Any) -> Iterator[Any]:
    """The references and constants in a call, as Keras 2 or Keras 3 writes it."""
    match item:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            yield _Reference(*history)
        case {"class_name": "__tensor__" | "__numpy__", "config": {"value": value}}:
            yield np.asarray(value, np.float64)
        case {"training": True}:
            raise InputError("a layer is called with training=True, so the model is not fixed.")
        case {"class_name": "__tuple__", "config": {"value": items}}:
            yield from _arguments(items)
        case ["_CONSTANT_VALUE", _, value, *keywords]:
            yield np.asarray(value, np.float64)
            yield from _arguments(keywords)
        case [str(layer), int(call), int(tensor), *keywords]:
            yield _Reference(layer, call, tensor)
            yield from _arguments(keywords)
        case {"y": [int() | float(), *_] as numbers}:
            yield np.asarray(numbers, np.float64)
        case dict():
            yield from _arguments(list(item.values()))
        case list():
            for part in item:
                yield from _arguments(part)
        case int() | float() if not isinstance(item, bool):
            yield np.asarray(item, np.float64)


def _wiring(model: Config) -> tuple[list[Any], dict[tuple[str, int], list[Any]], list[Any]]:
    """The model's inputs, the arguments of each call of a layer, and the model's outputs."""
    layers = _layers_of(model)
    if model["class_name"] == "Sequential":
        names = [_name(layer) for layer in layers if layer["class_name"] != "InputLayer"]
        steps = [_Reference(name, 0, 0) for name in ("", *names)]
        calls = {(name, 0): [step] for name, step in zip(names, steps, strict=False)}
        if len(calls) < len(names):
            raise InputError("a Sequential model lists one layer twice. Save it as Functional.")
        return steps[:1], calls, steps[-1:]

    inputs, outputs = (
        list(_arguments(model["config"][f"{x}_layers"])) for x in ("input", "output")
    )
    uses = {_name(x): [list(_arguments(call)) for call in x["inbound_nodes"]] for x in layers}
    last_call: dict[str, int] = {}
    for x in (*outputs, *(x for calls in uses.values() for call in calls for x in call)):
        if isinstance(x, _Reference):
            last_call[x.layer] = max(x.call, last_call.get(x.layer, 0))
    # Some versions count a nested model's own construction as its first call.
    calls = {
        (name, index): arguments
        for name, group in uses.items()
        for index, arguments in enumerate(group, max(0, last_call.get(name, 0) + 1 - len(group)))
    }
    return inputs, calls, outputs


class _Run:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._steps = tracer, 0

    def model(
        self,
        model: Config,
        weights: Weights,
        values: Sequence[Value],
        depth: int,
        until: str | None,
    ) -> list[Value]:
        check_size([depth], MAX_NESTING, "the nesting of its models")
        layers = _layers_of(model)
        by_name = {_name(x): (x, w) for x, w in zip(layers, weights.of_layers(layers), strict=True)}
        inputs, calls, outputs = _wiring(model)
        if until is not None:
            outputs = [_Reference(name, call, 0) for name, call in calls if name == until]
            if not outputs:
                raise InputError(
                    f'there is no layer "{until}". They are {listed(list(by_name), 40)}.'
                )

        results = {x[:2]: [value] for x, value in zip(inputs, values, strict=True)}
        parents: dict[Any, list[Any]] = {}
        waiting = [x[:2] for x in outputs]
        while waiting:
            if (key := waiting.pop()) not in parents and key not in results:
                parents[key] = [x[:2] for x in calls[key] if isinstance(x, _Reference)]
                waiting += parents[key]
        for key in TopologicalSorter(parents).static_order():
            if key not in results:
                arguments = [
                    results[x[:2]][x.tensor] if isinstance(x, _Reference) else x for x in calls[key]
                ]
                results[key] = self._layer(*by_name[key[0]], arguments, depth)
        return [results[x[:2]][x.tensor] for x in outputs]

    def _layer(
        self, layer: Config, weights: Weights, values: list[Value], depth: int
    ) -> list[Value]:
        self._steps += 1
        check_size([self._steps], MAX_STEPS, "its list of layers")
        if layer["class_name"] in _MODELS:
            return self.model(layer, weights, values, depth + 1, None)
        try:
            use = Use(_name(layer), layer["config"], weights.arrays(), values, self._tracer)
            return [apply_layer(layer, use)]
        except (ValueError, LookupError, TypeError) as error:
            reason = str(error) if isinstance(error, InputError) else f"{error!r}."
            raise InputError(
                f'layer "{_name(layer)}" ({layer["class_name"]}) cannot be read: {reason} '
                "Select an earlier layer with --until."
            ) from error
