"""The JSON in which Keras describes a model: its inputs, and what each layer is applied to."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from netident.errors import InputError

Description: TypeAlias = Mapping[str, Any]

MODELS = ("Sequential", "Functional", "Model")
_PACKAGES = ("keras", "tf_keras", "tensorflow")


class TensorReference(NamedTuple):
    """Output `tensor` of call number `call` of a layer, or for None all that the call returns."""

    layer: str
    call: int
    tensor: int | None


class LayerCall(NamedTuple):
    """What a layer is applied to. Tensors may stand at any depth of lists and dictionaries."""

    arguments: list[Any]
    keywords: dict[str, Any]

    @property
    def references(self) -> list[TensorReference]:
        return [x for x in leaves(list(self)) if isinstance(x, TensorReference)]

    def resolved(self, look_up: Callable[[TensorReference], Any]) -> "LayerCall":
        return LayerCall(*resolve(list(self), look_up))


def resolve(item: Any, look_up: Callable[[TensorReference], Any]) -> Any:
    """The same lists and dictionaries, with values in place of the references."""
    if isinstance(item, dict):
        return {key: resolve(part, look_up) for key, part in item.items()}
    if isinstance(item, list):
        return [resolve(part, look_up) for part in item]
    return look_up(item) if isinstance(item, TensorReference) else item


def leaves(item: Any) -> Iterator[Any]:
    """In the order by which Keras numbers tensors: a dictionary's goes by key, not by the file."""
    if not isinstance(item, list | dict):
        yield item
        return
    for part in map(item.get, sorted(item)) if isinstance(item, dict) else item:
        yield from leaves(part)


def match_inputs(expected: Any, given: Any) -> list[Any]:
    """The values for a model's inputs, in the order of `leaves(expected)`."""
    if isinstance(given, dict):
        if not isinstance(expected, dict):  # The keys are then the names of its input layers.
            pairs = [(x.layer, x) for x in leaves(expected)]
        else:
            pairs = sorted(expected.items())
        if missing := [key for key, _ in pairs if key not in given]:
            raise InputError(f'it is given nothing under the key "{missing[0]}".')
        return [value for key, part in pairs for value in match_inputs(part, given[key])]
    if isinstance(expected, list) and isinstance(given, list) and len(expected) == len(given):
        return [
            value for pair in zip(expected, given, strict=True) for value in match_inputs(*pair)
        ]
    values, count = list(leaves(given)), len(list(leaves(expected)))
    if len(values) != count:
        raise InputError(f"it is given {len(values)} tensor(s) for {count} input(s).")
    return values


def is_built_in(item: Description) -> bool:
    """Whether a class or function is Keras's own. A `.h5` file gives no module to tell by."""
    package = str(item.get("module", "keras")).partition(".")[0]
    return package in _PACKAGES or item["class_name"] == "Functional"  # That one is not public.


def is_model(layer: Description) -> bool:
    return layer["class_name"] in MODELS and is_built_in(layer)


def type_of(config: Description) -> str | None:
    """The type in which a layer computes, if it names one."""
    policy = config.get("dtype")
    name = policy.get("config", {}).get("name") if isinstance(policy, dict) else policy
    if not isinstance(name, str) or name == "_infer":
        return None
    return name.rpartition("_from_")[2].removeprefix("mixed_")


def parse(description: str | bytes) -> Description:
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


def layers_of(model: Description) -> list[Description]:
    config = model["config"]
    layers = config if isinstance(config, list) else config.get("layers", [])
    for position, layer in enumerate(layers):
        # A custom layer chooses what it saves, and may leave out its name.
        layer.setdefault("name", layer["config"].get("name") or f"{layer['class_name']}#{position}")
    return layers


def name_of(layer: Description) -> str:
    return layer["name"]


class Input(NamedTuple):
    """What a model declares about one of its inputs."""

    shape: list[int | None] | None
    dtype: str | None


def inputs_of(model: Description) -> list[Input]:
    layers = layers_of(model)
    if model["class_name"] != "Sequential":
        by_name = {name_of(layer): layer["config"] for layer in layers}
        first = [by_name[x.layer] for x in leaves(_ends(model, "input"))]
    elif is_model(layers[0]):
        return inputs_of(layers[0])
    else:
        first = [layers[0]["config"]]
    built = model["config"].get("build_input_shape") if isinstance(model["config"], dict) else None
    if any("float" not in (type_of(x) or "float") for x in first):
        raise InputError("an input does not hold real numbers. Save the part after it as a model.")
    return [
        Input(x.get("batch_shape") or x.get("batch_input_shape") or built, type_of(x))
        for x in first
    ]


def _decode(item: Any) -> Any:
    """Find the tensors among arguments, as Keras 2 or Keras 3 writes them."""
    match item:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return TensorReference(*history)
        case ["_CONSTANT_VALUE", _, value, *_]:
            return np.asarray(value, np.float64)
        case [str(layer), int(call), int(tensor), *_]:
            return TensorReference(layer, call, tensor)
        case dict():
            return {key: _decode(part) for key, part in item.items()}
        case list():
            return list(map(_decode, item))
    return item


def _call(node: Any) -> LayerCall:
    match node:
        case {"args": arguments, "kwargs": keywords}:
            return LayerCall(_decode(arguments), _decode(keywords))
    # Keras 2 gives the first argument alone, and repeats the others after each of its tensors.
    entry = node
    while not (isinstance(entry, list) and isinstance(entry[0], str)):
        entry = next(iter(entry.values() if isinstance(entry, dict) else entry))
    return LayerCall([_decode(node)], _decode(entry[3]) if len(entry) > 3 else {})


def _ends(model: Description, side: str) -> Any:
    return _decode(model["config"][f"{side}_layers"])


def check_numbering(model: Description) -> None:
    """Refuse a nested model that returned an `OrderedDict`.

    Its outputs were numbered in its order, yet it is saved as a plain dictionary, whose keys Keras
    sorts on loading. It shows in the list of layers, where last layers stand in the order numbered.
    """
    if model["class_name"] == "Sequential" or not isinstance(ends := _ends(model, "output"), dict):
        return
    read = {x.layer for call in wiring(model)[1].values() for x in call.references}
    listed = [name_of(layer) for layer in layers_of(model)]
    as_sorted, as_written = (
        list(dict.fromkeys(x.layer for x in leaves(order) if x.layer not in read))
        for order in (ends, list(ends.values()))
    )
    if as_sorted != as_written == sorted(as_written, key=listed.index):
        raise InputError(
            "it seems to return an OrderedDict, whose order Keras loses in the file. "
            "Return a plain dict or a list."
        )


def wiring(model: Description) -> tuple[Any, dict[tuple[str, int], LayerCall], Any]:
    """The model's inputs, the arguments of each call of a layer, and the model's outputs.

    Inputs and outputs are references, in the lists and dictionaries that the model has them in.
    """
    layers = layers_of(model)
    if model["class_name"] == "Sequential":
        names = [name_of(layer) for layer in layers if layer["class_name"] != "InputLayer"]
        steps = [TensorReference(name, 0, None) for name in ("", *names)]
        calls = {(name, 0): LayerCall([step], {}) for name, step in zip(names, steps, strict=False)}
        if len(calls) < len(names):
            raise InputError("a Sequential model lists one layer twice. Save it as Functional.")
        return steps[0], calls, steps[-1]

    inputs, outputs = _ends(model, "input"), _ends(model, "output")
    uses = {name_of(x): list(map(_call, x["inbound_nodes"])) for x in layers}
    last_call: dict[str, int] = {}
    read = (x for calls in uses.values() for call in calls for x in call.references)
    for x in (*leaves(outputs), *read):
        last_call[x.layer] = max(x.call, last_call.get(x.layer, 0))
    # Some versions count a nested model's own construction as its first call.
    calls = {
        (name, index): call
        for name, group in uses.items()
        for index, call in enumerate(group, max(0, last_call.get(name, 0) + 1 - len(group)))
    }
    return inputs, calls, outputs
