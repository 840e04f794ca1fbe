"""Where the two HDF5 layouts of Keras keep each layer's weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from netident.errors import InputError
from netident.formats.checkpoint.lazy_tensor import LazyTensor
from netident.formats.checkpoint.tensors import Checkpoint
from netident.formats.keras.description import MODELS
from netident.formats.keras.hdf5 import Contents

_NOT_IN_A_CHAIN = re.compile(r"(add|subtract|multiply|average|concatenate|rescaling|lambda)(_\d+)?")


class Weights(Protocol):
    """The weights of a model or of one of its layers."""

    def of_layers(self, layers: Sequence[Mapping[str, Any]]) -> list[Weights]: ...

    def arrays(self) -> list[np.ndarray]: ...


class NamedWeights:
    """`.h5`: one group per layer of the outer model, which lists the paths of its weights."""

    def __init__(self, contents: Contents, paths: list[str] | None = None) -> None:
        self._contents, self._paths = contents, paths

    def of_layers(self, layers: Sequence[Mapping[str, Any]]) -> list[Weights]:
        return [NamedWeights(self._contents, self._of(layer)) for layer in layers]

    def _of(self, layer: Mapping[str, Any]) -> list[str]:
        name = layer["config"].get("name") or layer["name"]
        if self._paths is not None:
            own = [path for path in self._paths if name in path.split("/")[2:-1]]
            # Keras 2 leaves the names of nested models out of the paths.
            return own or (self._paths if layer["class_name"] in MODELS else [])
        group = f"model_weights/{name}"
        if group not in self._contents.attributes:
            return []
        return [f"{group}/{x}" for x in self._contents.attributes[group]["weight_names"]]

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
        kinds = [layer["class_name"].lower() for layer in layers]
        # A layer shared with another model is saved only once, which shifts the numbers after it.
        groups = {
            kind: iter(by_class[kind])
            for kind, count in Counter(kinds).items()
            if len(by_class.get(kind, ())) == count
        }
        paths = (next(groups[kind]) if kind in groups else "none/" for kind in kinds)
        return [NumberedWeights(self._contents, path) for path in paths]

    def arrays(self) -> list[np.ndarray]:
        prefix = f"{self._group}vars/"
        return [self._contents.array(prefix + name) for name in self._contents.children(prefix)]


def loose_tensors(path: Path, contents: Contents, *, whole: bool) -> Checkpoint:
    """The tensors of a file without a model. `whole` says that all are to form one chain."""
    ordered = "layer_names" in contents.attributes[""]
    if ordered:
        layers = contents.attributes[""]["layer_names"]
        paths = [f"{x}/{name}" for x in layers for name in contents.attributes[x]["weight_names"]]
        names = {re.sub(r"^(.*?/)\1", r"\1", path): path for path in paths}
    else:
        layers = contents.children("layers/")
        names = {name.removeprefix("layers/"): name for name in contents.tensors}
    if whole and (odd := next(filter(_NOT_IN_A_CHAIN.fullmatch, layers), None)):
        raise InputError(
            f'it holds weights only, and does not say what its layer "{odd}" is applied to. '
            "Save the whole model with model.save."
        )
    entries = {
        name: LazyTensor(contents.tensors[inside].shape, partial(contents.array, inside))
        for name, inside in names.items()
    }
    return Checkpoint(path, entries, ordered=ordered)
