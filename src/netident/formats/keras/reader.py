"""Reading `.h5` and `.keras` files: the model's description, run on signals."""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netident.activations import ActivationLike
from netident.display import listed
from netident.errors import InputError
from netident.formats.checkpoint.chain import read_chain
from netident.formats.failures import first_bytes, until_advice
from netident.formats.keras.description import (
    Description,
    Input,
    LayerCall,
    TensorReference,
    check_numbering,
    inputs_of,
    is_built_in,
    is_model,
    layers_of,
    leaves,
    match_inputs,
    name_of,
    parse,
    resolve,
    type_of,
    wiring,
)
from netident.formats.keras.functions import apply_function, is_function
from netident.formats.keras.hdf5 import Contents
from netident.formats.keras.layers import LayerUse, apply_layer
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
    in_proportion_to,
    read_member,
)
from netident.formats.tracing import Signal, Traced, Tracer, operations
from netident.network import Network
from netident.parallel import Progress
from netident.scope import Scope

WEIGHTS_MEMBER = "model.weights.h5"


def read_keras(
    path: Path,
    activation: ActivationLike | Sequence[ActivationLike] | None,
    layers: str | Sequence[str] | None,
    until: str | None,
    progress: Progress,
) -> Network:
    with in_proportion_to(path.stat().st_size):
        model, weights, contents = open_keras(path)
        if model is not None and weights is not None:
            return _trace(path, model, weights, until)
    tensors = loose_tensors(path, contents, whole=layers is None)
    return read_chain(tensors, activation, layers, progress)


class KerasFile(NamedTuple):
    """A file of weights only has neither a model, nor a way to find a layer's weights."""

    model: Description | None
    weights: Weights | None
    contents: Contents


def open_keras(path: Path) -> KerasFile:
    if first_bytes(path).startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            model = parse(read_member(archive, "config.json", MAX_DESCRIPTION_BYTES))
            contents = Contents(read_member(archive, WEIGHTS_MEMBER, MAX_FILE_BYTES))
        return KerasFile(model, NumberedWeights(contents), contents)
    check_size([path.stat().st_size], MAX_FILE_BYTES, "in bytes, the file")
    contents = Contents(path.read_bytes())
    if description := contents.attributes[""].get("model_config"):
        return KerasFile(parse(description), NamedWeights(contents), contents)
    return KerasFile(None, None, contents)


def _trace(path: Path, model: Description, weights: Weights, until: str | None) -> Network:
    if not is_model(model) or not layers_of(model):
        raise InputError(
            f"{model['class_name']} is a model whose steps are code, not data in the file. "
            "Export it to ONNX."
        )
    inputs = inputs_of(model)
    shapes = [x.shape for x in inputs if x.shape]
    if len(shapes) < len(inputs):
        _check_built_in(layers_of(model)[0])  # It may not have saved the shape that it was given.
        raise InputError("the model was saved before it was built. Call it once, then save it.")
    if any(not all(shape[1:]) for shape in shapes):
        raise InputError("an input has a size that is left open. Save the model with fixed sizes.")
    dtypes = [x.dtype or "float32" for x in inputs]
    tracer = Tracer(
        [[2, *filter(None, shape[1:])] for shape in shapes], [[0]] * len(shapes), dtypes
    )
    run = ModelWalk(tracer)
    network = tracer.finish(list(leaves(run.model(model, weights, tracer.inputs, 0, until))))
    if not run.left_out:
        return network
    return replace(network, scope=(Scope(str(path), f"as far as {until}", run.left_out),))


class ModelWalk:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._steps = tracer, 0
        self.left_out: tuple[str, ...] = ()

    def model(
        self,
        model: Description,
        weights: Weights,
        given: Any,
        depth: int,
        until: str | None,
    ) -> Any:
        """The model's outputs, in the lists and dictionaries that it returns them in."""
        check_size([depth], MAX_NESTING, "the nesting of its models")
        layers = layers_of(model)
        by_name = {
            name_of(x): (x, w) for x, w in zip(layers, weights.of_layers(layers), strict=True)
        }
        inputs, calls, outputs = wiring(model)
        ends = [x[:2] for x in leaves(outputs)]
        if until is not None:
            outputs = [TensorReference(name, call, None) for name, call in calls if name == until]
            if not outputs:
                raise InputError(
                    f'there is no layer "{until}". They are {listed(list(by_name), 40)}.'
                )

        results = self._enter(model, inputs, given)
        parents: dict[Any, list[Any]] = {}
        waiting = [x[:2] for x in leaves(outputs)]
        while waiting:
            if (key := waiting.pop()) not in parents and key not in results:
                parents[key] = [x[:2] for x in calls[key].references]
                waiting += parents[key]

        def look_up(x: TensorReference) -> Any:
            return results[x[:2]] if x.tensor is None else list(leaves(results[x[:2]]))[x.tensor]

        for key in TopologicalSorter(parents).static_order():
            if key not in results:
                try:
                    call = calls[key].resolved(look_up)
                    results[key] = self._layer(*by_name[key[0]], call, depth)
                except InputError as error:
                    # --until names a layer of the outer model, and reads every call of it.
                    names = [name for name, _ in calls]
                    done = [x[0] for x in parents[key] if x in parents and names.count(x[0]) == 1]
                    if depth or not done:
                        raise
                    raise InputError(f"{error}{until_advice(done[0])}") from error
        if until is not None:
            dropped = set(ends) - {x[:2] for x in outputs}
            unread = (key[0] for key in calls if key not in results or key in dropped)
            self.left_out = tuple(dict.fromkeys(unread))
        return resolve(outputs, look_up)

    def _enter(self, model: Description, inputs: Any, given: Any) -> dict[Any, Any]:
        declared = inputs_of(model)
        if model["class_name"] != "Sequential":
            values = list(map(self._conform, match_inputs(inputs, given), declared))
            return {x[:2]: value for x, value in zip(leaves(inputs), values, strict=True)}
        if not isinstance(given, dict) and len(values := list(leaves(given))) == 1:
            given = self._conform(values[0], declared[0])
        return {inputs[:2]: given}

    def _conform(self, value: Traced, declared: Input) -> Traced:
        """Keras adds or drops a last axis of size 1, to give a model the rank that it expects."""
        value = self._cast(value, declared.dtype)
        rank = len(declared.shape) if declared.shape else value.ndim
        if value.ndim == rank + 1 and value.shape[-1] == 1:
            return operations.reshape(value, value.shape[:-1])
        if declared.shape and value.ndim == rank - 1 and declared.shape[-1] == 1:
            return operations.reshape(value, (*value.shape, 1))
        return value

    def _cast(self, value: Traced, dtype: str | None) -> Traced:
        return self._tracer.cast(value, dtype) if dtype and isinstance(value, Signal) else value

    def _layer(self, layer: Description, weights: Weights, call: LayerCall, depth: int) -> Any:
        self._steps += 1
        check_size([self._steps], MAX_STEPS, "its list of layers")
        _check_built_in(layer)
        if call.keywords.get("training"):
            raise InputError(
                f'layer "{name_of(layer)}" is called with training=True, so the model is not fixed.'
            )
        try:
            if is_function(layer) and not weights.arrays():
                return apply_function(layer, call, self._tracer)
            given = _only_argument(call)
            if is_model(layer):
                check_numbering(layer)
                return self.model(layer, weights, given, depth + 1, None)
            values = [self._cast(x, type_of(layer["config"])) for x in leaves(given)]
            use = LayerUse(name_of(layer), layer["config"], weights.arrays(), values, self._tracer)
            return apply_layer(layer, use)
        except (ValueError, LookupError, TypeError) as error:
            reason = str(error) if isinstance(error, InputError) else f"{error!r}."
            raise InputError(
                f'layer "{name_of(layer)}" ({layer["class_name"]}) cannot be read: {reason}'
            ) from error


def _check_built_in(layer: Description) -> None:
    if not is_built_in(layer) or not (is_model(layer) or layer["config"].get("name")):
        raise InputError(
            f'layer "{name_of(layer)}" ({layer["class_name"]}) is a custom layer, whose steps are '
            "code and not in the file. Export the model to ONNX."
        )


def _only_argument(call: LayerCall) -> Any:
    """The tensors that a layer is applied to. Anything beside them must have no effect."""
    keywords = dict(call.keywords)
    given, *others = call.arguments or [keywords.pop("inputs" if "inputs" in keywords else "x")]
    for key, value in (*enumerate(others, 2), *keywords.items()):
        if any(x is not None and x is not False for x in leaves(value)):
            raise InputError(f"it is called with a further argument ({key}).")
    if not all(isinstance(x, Signal | np.ndarray) for x in leaves(given)):
        raise InputError("it takes a plain number in place of a tensor.")
    return given
