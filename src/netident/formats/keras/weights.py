"""Where the two HDF5 layouts of Keras keep each layer's weights."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import h5py
import ml_dtypes
import numpy as np

from netident.errors import InputError
from netident.formats.checkpoint.blocks import natural_order
from netident.formats.checkpoint.tensors import Entry, Tensors
from netident.formats.limits import MAX_WEIGHTS, check_size

_NOT_IN_A_CHAIN = re.compile(r"(add|subtract|multiply|average|concatenate|rescaling|lambda)(_\d+)?")


class Contents:
    """An HDF5 file's own groups and datasets. Links to other files are not followed."""

    def __init__(self, file: h5py.File) -> None:
        self.items: dict[str, Any] = {"": file}
        file.visititems(self.items.__setitem__)
        # Keras 2 on Windows joined its paths with backslashes.
        self.items = {name.replace("\\", "/"): item for name, item in self.items.items()}
        self._numbers = 0

    def array(self, name: str) -> np.ndarray:
        dataset = self.items[name]
        if dataset.external or dataset.is_virtual:
            raise InputError(f'the tensor "{name}" refers to another file, which is not read.')
        self._numbers += dataset.size
        check_size([self._numbers], MAX_WEIGHTS, "the model's weights")
        if dataset.dtype == np.dtype("V2") and dataset.attrs.get("dtype") == "bfloat16":
            return dataset[...].view(ml_dtypes.bfloat16)
        if dataset.dtype.kind not in "fiu":
            raise InputError(f'the tensor "{name}" does not hold real numbers.')
        return dataset[...]

    def children(self, group: str) -> list[str]:
        names = (name.removeprefix(group) for name in self.items if name.startswith(group))
        return sorted({name.partition("/")[0] for name in names}, key=natural_order)

    def listed(self, group: str, attribute: str) -> list[str]:
        names = self.items[group.rstrip("/")].attrs[attribute]
        return [name.decode() if isinstance(name, bytes) else name for name in names]


class Weights(Protocol):
    """The weights of a model or of one of its layers."""

    def of_layers(self, layers: Sequence[Mapping[str, Any]]) -> list[Weights]: ...

    def arrays(self) -> list[np.ndarray]: ...


class NamedWeights:
    """`.h5`: one group per layer of the outer model, which lists the paths of its weights."""

    def __init__(self, contents: Contents, paths: list[str] | None = None) -> None:
        self._contents, self._paths = contents, paths

    def of_layers(self, layers: Sequence[Mapping[str, Any]]) -> list[Weights]:
        return [
            NamedWeights(self._contents, self._of(layer["config"].get("name"))) for layer in layers
        ]

    def _of(self, name: str) -> list[str]:
        if self._paths is not None:
            return [path for path in self._paths if name in path.split("/")[2:-1]]
        group = f"model_weights/{name}"
        if group not in self._contents.items:
            return []
        return [f"{group}/{x}" for x in self._contents.listed(group, "weight_names")]

    def arrays(self) -> list[np.ndarray]:
        return [self._contents.array(path) for path in self._paths or []]


class NumberedWeights:
    """`.keras`: groups are named after a layer's class, and numbered in the order of the layers."""

    def __init__(self, contents: Contents, group: str = "") -> None:
        self._contents, self._group = contents, group

    def of_layers(self, layers: Sequence[Mapping[str, Any]]) -> list[Weights]:
        by_class: dict[str, list[str]] = {}
        for container in ("layers", "_layer_checkpoint_dependencies"):
            prefix = f"{self._group}{container}/"
            for name in self._contents.children(prefix):
                kind = re.sub(r"_\d+$|_", "", name)
                by_class.setdefault(kind, []).append(f"{prefix}{name}/")
        groups = [by_class.get(layer["class_name"].lower()) or ["none/"] for layer in layers]
        return [NumberedWeights(self._contents, x.pop(0) if x else "none/") for x in groups]

    def arrays(self) -> list[np.ndarray]:
        prefix = f"{self._group}vars/"
        return [self._contents.array(prefix + name) for name in self._contents.children(prefix)]


def loose_tensors(path: Path, contents: Contents, *, whole: bool) -> Tensors:
    """The tensors of a file without a model. `whole` says that all are to form one chain."""
    ordered = "layer_names" in contents.items[""].attrs
    if ordered:
        layers = contents.listed("", "layer_names")
        paths = [f"{x}/{name}" for x in layers for name in contents.listed(x, "weight_names")]
        names = {re.sub(r"^(.*?/)\1", r"\1", path): path for path in paths}
    else:
        layers = contents.children("layers/")
        paths = [name for name, item in contents.items.items() if isinstance(item, h5py.Dataset)]
        names = {x.removeprefix("layers/"): x for x in paths if not x.startswith("optimizer")}
    if whole and (odd := next(filter(_NOT_IN_A_CHAIN.fullmatch, layers), None)):
        raise InputError(
            f'it holds weights only, and does not say what its layer "{odd}" is applied to. '
            "Save the whole model with model.save."
        )
    entries = {
        name: Entry(contents.items[inside].shape, partial(contents.array, inside))
        for name, inside in names.items()
    }
    return Tensors(path, entries, ordered=ordered)
