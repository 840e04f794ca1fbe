"""Reading `.h5` and `.keras` files: the model's description, run on signals."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from netident.activations import ActivationLike
from netident.errors import InputError
from netident.formats.checkpoint.chain import read_chain
from netident.formats.failures import first_bytes, listed
from netident.formats.keras.description import (
    MODELS,
    Call,
    Config,
    Reference,
    input_shapes,
    layers_of,
    leaves,
    name_of,
    parse,
    wiring,
)
from netident.formats.keras.functions import apply_function, is_function
from netident.formats.keras.hdf5 import Contents
from netident.formats.keras.layers import Use, apply_layer
from netident.formats.keras.weights import (
    NamedWeights,
    NumberedWeights,
    Weights,
    loose_tensors,
)
from netident.formats.limits import (
    MAX_DESCRIPTION_BYTES,
    MAX_FILE_BYTES,
    MAX_NESTING,
    MAX_STEPS,
    check_size,
    read_member,
)
from netident.formats.tracing import Signal, Tracer, Value
from netident.network import Network
from netident.parallel import Progress
from netident.scope import Scope


def read_keras(
    path: Path,
    activation: ActivationLike | Sequence[ActivationLike] | None,
    layers: str | Sequence[str] | None,
    until: str | None,
    progress: Progress,
) -> Network:
    if first_bytes(path).startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            model = parse(read_member(archive, "config.json", MAX_DESCRIPTION_BYTES))
            contents = Contents(read_member(archive, "model.weights.h5", MAX_FILE_BYTES))
        return _trace(path, model, NumberedWeights(contents), until)
    check_size([path.stat().st_size], MAX_FILE_BYTES, "in bytes, the file")
    contents = Contents(path.read_bytes())
    if description := contents.attributes[""].get("model_config"):
        return _trace(path, parse(description), NamedWeights(contents), until)
    tensors = loose_tensors(path, contents, whole=layers is None)
    return read_chain(tensors, activation, layers, progress)


def _trace(path: Path, model: Config, weights: Weights, until: str | None) -> Network:
    if model["class_name"] not in MODELS or not layers_of(model):
        raise InputError(
            f"{model['class_name']} is a model whose steps are code, not data in the file. "
            "Export it to ONNX."
        )
    shapes = input_shapes(model)
    if any(None in shape[1:] for shape in shapes):
        raise InputError("an input has a size that is left open. Save the model with fixed sizes.")
    tracer = Tracer([[2, *shape[1:]] for shape in shapes], [[0]] * len(shapes))
    run = _Run(tracer)
    network = tracer.finish(run.model(model, weights, tracer.inputs, 0, until))
    if not run.left_out:
        return network
    return replace(network, scope=(Scope(str(path), f"as far as {until}", run.left_out),))


class _Run:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._steps = tracer, 0
        self.left_out: tuple[str, ...] = ()

    def model(
        self,
        model: Config,
        weights: Weights,
        values: Sequence[Value],
        depth: int,
        until: str | None,
    ) -> list[Value]:
        check_size([depth], MAX_NESTING, "the nesting of its models")
        layers = layers_of(model)
        by_name = {
            name_of(x): (x, w) for x, w in zip(layers, weights.of_layers(layers), strict=True)
        }
        inputs, calls, outputs = wiring(model)
        ends = [x[:2] for x in outputs]
        if until is not None:
            outputs = [Reference(name, call, 0) for name, call in calls if name == until]
            if not outputs:
                raise InputError(
                    f'there is no layer "{until}". They are {listed(list(by_name), 40)}.'
                )

        results = {x[:2]: [value] for x, value in zip(inputs, values, strict=True)}
        parents: dict[Any, list[Any]] = {}
        waiting = [x[:2] for x in outputs]
        while waiting:
            if (key := waiting.pop()) not in parents and key not in results:
                parents[key] = [x[:2] for x in calls[key].references]
                waiting += parents[key]

        def look_up(x: Reference) -> Value:
            return results[x[:2]][x.tensor]

        for key in TopologicalSorter(parents).static_order():
            if key not in results:
                results[key] = self._layer(*by_name[key[0]], calls[key].resolved(look_up), depth)
        if until is not None:
            dropped = set(ends) - {x[:2] for x in outputs}
            unread = (key[0] for key in calls if key not in results or key in dropped)
            self.left_out = tuple(dict.fromkeys(unread))
        return list(map(look_up, outputs))

    def _layer(self, layer: Config, weights: Weights, call: Call, depth: int) -> list[Value]:
        self._steps += 1
        check_size([self._steps], MAX_STEPS, "its list of layers")
        if call.keywords.get("training"):
            raise InputError(
                f'layer "{name_of(layer)}" is called with training=True, so the model is not fixed.'
            )
        values = [x for x in leaves(list(call)) if isinstance(x, Signal | np.ndarray)]
        if layer["class_name"] in MODELS:
            return self.model(layer, weights, values, depth + 1, None)
        try:
            if is_function(layer):
                return [apply_function(layer, call, self._tracer)]
            if any(type(x) in (int, float) for x in leaves(call.arguments)):
                raise InputError("it takes a plain number in place of a tensor.")
            use = Use(name_of(layer), layer["config"], weights.arrays(), values, self._tracer)
            return [apply_layer(layer, use)]
        except (ValueError, LookupError, TypeError) as error:
            reason = str(error) if isinstance(error, InputError) else f"{error!r}."
            raise InputError(
                f'layer "{name_of(layer)}" ({layer["class_name"]}) cannot be read: {reason} '
                "Select an earlier layer with --until."
            ) from error
