"""The JSON in which Keras describes a model: its inputs, and what each layer is applied to."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netident.errors import InputError

Config: TypeAlias = Mapping[str, Any]

MODELS = ("Sequential", "Functional", "Model")


class Reference(NamedTuple):
    """Output `tensor` of call number `call` of a layer."""

    layer: str
    call: int
    tensor: int


def parse(description: str | bytes) -> Config:
    def unwrap(item: dict[str, Any]) -> Any:
        match item:
            case {"class_name": "__tensor__" | "__numpy__", "config": {"value": value}}:
                return np.asarray(value, np.float64)
            case {"class_name": "__tuple__"}:
                items = item.get("items", item.get("config"))
                return items["value"] if isinstance(items, dict) else items
        return item

    return json.loads(description, object_hook=unwrap)


def layers_of(model: Config) -> list[Config]:
    config = model["config"]
    return config if isinstance(config, list) else config.get("layers", [])


def name_of(layer: Config) -> str:
    return layer.get("name") or layer["config"]["name"]


def input_shapes(model: Config) -> list[Any]:
    layers = layers_of(model)
    if model["class_name"] == "Sequential":
        if layers[0]["class_name"] in MODELS:
            return input_shapes(layers[0])
        first = [layers[0]["config"]]
    else:
        by_name = {name_of(layer): layer["config"] for layer in layers}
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
            yield Reference(*history)
        case np.ndarray():
            yield item
        case {"training": True}:
            raise InputError("a layer is called with training=True, so the model is not fixed.")
        case ["_CONSTANT_VALUE", _, value, *keywords]:
            yield np.asarray(value, np.float64)
            yield from _arguments(keywords)
        case [str(layer), int(call), int(tensor), *keywords]:
            yield Reference(layer, call, tensor)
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


def wiring(model: Config) -> tuple[list[Any], dict[tuple[str, int], list[Any]], list[Any]]:
    """The model's inputs, the arguments of each call of a layer, and the model's outputs."""
    layers = layers_of(model)
    if model["class_name"] == "Sequential":
        names = [name_of(layer) for layer in layers if layer["class_name"] != "InputLayer"]
        steps = [Reference(name, 0, 0) for name in ("", *names)]
        calls = {(name, 0): [step] for name, step in zip(names, steps, strict=False)}
        if len(calls) < len(names):
            raise InputError("a Sequential model lists one layer twice. Save it as Functional.")
        return steps[:1], calls, steps[-1:]

    inputs, outputs = (
        list(_arguments(model["config"][f"{x}_layers"])) for x in ("input", "output")
    )
    uses = {name_of(x): [list(_arguments(call)) for call in x["inbound_nodes"]] for x in layers}
    last_call: dict[str, int] = {}
    for x in (*outputs, *(x for calls in uses.values() for call in calls for x in call)):
        if isinstance(x, Reference):
            last_call[x.layer] = max(x.call, last_call.get(x.layer, 0))
    # Some versions count a nested model's own construction as its first call.
    calls = {
        (name, index): arguments
        for name, group in uses.items()
        for index, arguments in enumerate(group, max(0, last_call.get(name, 0) + 1 - len(group)))
    }
    return inputs, calls, outputs
