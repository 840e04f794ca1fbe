"""The JSON in which Keras describes a model: its inputs, and what each layer is applied to."""

import json
from collections.abc import Callable, Iterator, Mapping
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


class Call(NamedTuple):
    """What a layer is applied to. Tensors may stand at any depth of lists and dictionaries."""

    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def references(self) -> list[Reference]:
        return [x for x in leaves(list(self)) if isinstance(x, Reference)]

    def resolved(self, look_up: Callable[[Reference], Any]) -> "Call":
        def resolve(item: Any) -> Any:
            if isinstance(item, dict):
                return {key: resolve(part) for key, part in item.items()}
            if isinstance(item, list):
                return list(map(resolve, item))
            return look_up(item) if isinstance(item, Reference) else item

        return Call(*resolve(list(self)))


def leaves(item: Any) -> Iterator[Any]:
    if not isinstance(item, list | dict):
        yield item
        return
    for part in item.values() if isinstance(item, dict) else item:
        yield from leaves(part)


def parse(description: str | bytes) -> Config:
    def unwrap(item: dict[str, Any]) -> Any:
        match item:
            case {"class_name": "__tensor__" | "__numpy__", "config": {"value": value}}:
                return np.asarray(value, np.float64)
            case {"class_name": "__tuple__"}:
                items = item.get("items", item.get("config"))
                return items["value"] if isinstance(items, dict) else items
            case {"class_name": "__slice__", "config": bounds}:
                return bounds
            case {"class_name": "__ellipsis__"}:
                return ...
            case {"start": start, "stop": stop, "step": step}:
                return slice(start, stop, step)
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
        first = [by_name[x.layer] for x in _ends(model, "input")]
    built = model["config"].get("build_input_shape") if isinstance(model["config"], dict) else None
    shapes = [x.get("batch_shape") or x.get("batch_input_shape") or built for x in first]
    if None in shapes:
        raise InputError("the model was saved before it was built. Call it once, then save it.")
    if any("float" not in str(x.get("dtype") or "float") for x in first):
        raise InputError("an input does not hold real numbers. Save the part after it as a model.")
    return shapes


def _decode(item: Any) -> Any:
    """Find the tensors among arguments, as Keras 2 or Keras 3 writes them."""
    match item:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Reference(*history)
        case ["_CONSTANT_VALUE", _, value, *_]:
            return np.asarray(value, np.float64)
        case [str(layer), int(call), int(tensor), *_]:
            return Reference(layer, call, tensor)
        case dict():
            return {key: _decode(part) for key, part in item.items()}
        case list():
            return list(map(_decode, item))
    return item


def _call(node: Any) -> Call:
    match node:
        case {"args": arguments, "kwargs": keywords}:
            return Call(_decode(arguments), _decode(keywords))
    # Keras 2 gives the first argument alone, and repeats the others after each of its tensors.
    entry = node
    while not (isinstance(entry, list) and isinstance(entry[0], str)):
        entry = next(iter(entry.values() if isinstance(entry, dict) else entry))
    return Call([_decode(node)], _decode(entry[3]) if len(entry) > 3 else {})


def _ends(model: Config, side: str) -> list[Reference]:
    return list(leaves(_decode(model["config"][f"{side}_layers"])))


def wiring(model: Config) -> tuple[list[Reference], dict[tuple[str, int], Call], list[Reference]]:
    """The model's inputs, the arguments of each call of a layer, and the model's outputs."""
    layers = layers_of(model)
    if model["class_name"] == "Sequential":
        names = [name_of(layer) for layer in layers if layer["class_name"] != "InputLayer"]
        steps = [Reference(name, 0, 0) for name in ("", *names)]
        calls = {(name, 0): Call([step], {}) for name, step in zip(names, steps, strict=False)}
        if len(calls) < len(names):
            raise InputError("a Sequential model lists one layer twice. Save it as Functional.")
        return steps[:1], calls, steps[-1:]

    inputs, outputs = _ends(model, "input"), _ends(model, "output")
    uses = {name_of(x): list(map(_call, x["inbound_nodes"])) for x in layers}
    last_call: dict[str, int] = {}
    for x in (*outputs, *(x for calls in uses.values() for call in calls for x in call.references)):
        last_call[x.layer] = max(x.call, last_call.get(x.layer, 0))
    # Some versions count a nested model's own construction as its first call.
    calls = {
        (name, index): call
        for name, group in uses.items()
        for index, call in enumerate(group, max(0, last_call.get(name, 0) + 1 - len(group)))
    }
    return inputs, calls, outputs
