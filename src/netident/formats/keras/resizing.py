"""A copy of a Keras file with narrower layers: new tensors, and the sizes that it describes."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netident.errors import InputError
from netident.formats.keras.description import Description, inputs_of, is_model, leaves, name_of
from netident.formats.keras.reader import WEIGHTS_MEMBER, ModelWalk, open_keras
from netident.formats.tracing import Tracer

_Place = tuple[str, ...]
"""A layer's name, after those of the models that it is nested in."""


def resize_keras(source: Path, destination: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """For a file that the reader has taken. An optimiser's state has the old shapes, and goes."""
    model, weights, contents = open_keras(source)
    contents.tensors |= arrays
    sizes = _Sizes(model, weights) if model is not None else None
    if not zipfile.is_zipfile(source):
        destination.write_bytes(_copied(source.read_bytes(), arrays, sizes))
        return
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
        for member in old.infolist():
            content: bytes | str = old.read(member)
            if member.filename == WEIGHTS_MEMBER:
                content = _copied(old.read(member), arrays, sizes)
            elif member.filename == "config.json" and sizes is not None:
                content = sizes.described(content)
            new.writestr(member, content)


def _copied(content: bytes, arrays: Mapping[str, np.ndarray], sizes: "_Sizes | None") -> bytes:
    """HDF5 never gives back the room of a dataset, so all goes into a new file."""
    import h5py

    def copy_attributes(old: Any, new: Any) -> None:
        for key, value in old.attrs.items():
            if key == "model_config" and sizes is not None:
                new.attrs[key] = sizes.described(value)
            else:
                new.attrs.create(key, value, dtype=old.attrs.get_id(key).dtype)

    def copy(name: str, item: Any) -> None:
        if name.startswith("optimizer"):
            return
        if isinstance(item, h5py.Dataset):
            array = np.ascontiguousarray(arrays.get(name.replace("\\", "/"), item[...]))
            numbers = array.view(item.dtype) if item.dtype.kind == "V" else array
            shape = numbers.shape if item.shape else ()
            made = target.create_dataset(
                name, shape, item.dtype, numbers, compression=item.compression
            )
        else:
            made = target.create_group(name)
        copy_attributes(item, made)

    stream = io.BytesIO()
    with h5py.File(io.BytesIO(content)) as original, h5py.File(stream, "w") as target:
        copy_attributes(original, target)
        original.visititems(copy)
    return stream.getvalue()


class _Sizes(ModelWalk):
    """The reader's walk through the layers, noting the shapes that each takes and gives."""

    def __init__(self, model: Description, weights: Any) -> None:
        shapes = [[2, *(x.shape or ())[1:]] for x in inputs_of(model)]
        tracer = Tracer(shapes, [[0]] * len(shapes))
        super().__init__(tracer)
        self._place: _Place = ()
        self._taken: dict[_Place, list[list[int | None]]] = {}
        self._given: dict[_Place, list[list[int | None]]] = {}
        self.model(model, weights, tracer.inputs, 0, None)

    def _conform(self, value: Any, declared: Any) -> Any:
        value = super()._conform(value, declared)
        if self._place and declared.shape and list(value.shape[1:]) != list(declared.shape[1:]):
            raise InputError("a nested model states the size of its input.")
        return value

    def _layer(self, layer: Description, weights: Any, call: Any, depth: int) -> Any:
        outer = self._place
        place = self._place = (*outer, name_of(layer))
        result = super()._layer(layer, weights, call, depth)
        self._place = outer
        self._taken[place], self._given[place] = _shapes(list(call)), _shapes(result)
        return result

    def described(self, description: str | bytes) -> str:
        model = json.loads(description)
        self._update(model, ())
        return json.dumps(model, separators=(",", ":"))

    def _update(self, model: Any, outer: _Place) -> None:
        config = model["config"]
        for layer in config if isinstance(config, list) else config["layers"]:
            place = (*outer, layer.get("name") or layer["config"].get("name"))
            if place not in self._taken:
                continue
            if is_model(layer):
                self._update(layer, place)
            if layer["class_name"] == "Dense":
                layer["config"]["units"] = self._given[place][0][-1]
            built, taken = layer.get("build_config") or {}, self._taken[place]
            if built.get("input_shape") and not is_model(layer):
                is_list = isinstance(built["input_shape"][0], list)
                built["input_shape"] = taken if is_list else taken[0]
            self._update_references(layer.get("inbound_nodes"), outer)

    def _update_references(self, item: Any, outer: _Place) -> None:
        """Keras 3 repeats the shape of each tensor that a layer is called with."""
        if isinstance(item, dict) and "keras_history" in item and "shape" in item:
            name, _, index = item["keras_history"]
            if (*outer, name) in self._given:
                item["shape"] = self._given[*outer, name][index]
        elif isinstance(item, dict | list):
            for part in item.values() if isinstance(item, dict) else item:
                self._update_references(part, outer)


def _shapes(values: Any) -> list[list[int | None]]:
    return [[None, *x.shape[1:]] for x in leaves(values) if hasattr(x, "shape")]
