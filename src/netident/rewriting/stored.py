"""Files of dense networks that hold no graph of operators: state dicts, and Keras files."""

import shutil
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from netident import formats
from netident.errors import InputError
from netident.files import atomic_path, check_destination
from netident.formats.checkpoint.editing import rewrite_tensors
from netident.formats.checkpoint.tensors import TORCH_SUFFIXES
from netident.formats.dispatch import KERAS_SUFFIXES
from netident.formats.stored_network import Activations, StoredNetwork, chain_wiring
from netident.model import Program, Weight
from netident.model.dense import DenseModel
from netident.network import Network
from netident.rewriting.editable import Editable, Edits, Rewritten
from netident.routing.sides import ReadNetwork, Side


def open_stored(
    side: Side, *, activation: Activations = None, layers: str | Sequence[str] | None = None
) -> "StoredFile | None":
    """None for what is written as a `Network` anyway: our own files, .nnet, and shards."""
    path = side.path
    if path is None or not path.is_file() or (suffix := path.suffix.lower()) == ".json":
        return None
    read = partial(formats.load, activation=activation, layers=layers)
    if suffix in KERAS_SUFFIXES:
        from netident.formats.keras.stored import stored_keras

        return StoredFile(side, stored_keras(path, side.network, activation, layers), read)
    if side.kind != "weights":
        return None
    with formats.open_tensors(path) as stored:
        if stored.description is not None:
            return None
        tensors = {name: np.array(stored.whole(name)) for name in stored}
        wiring = chain_wiring(stored, activation, layers)
    return StoredFile(side, StoredNetwork(side.network, side.name, tensors, wiring), read)


class DenseTensors(Editable):
    """The stored tensors of a dense network, all of which can be replaced."""

    @property
    def saved(self) -> Collection[Weight]:
        return self.model.weights

    def _unread(self, program: Program) -> dict[str, tuple[int, ...]]:
        """The reader refuses tensors that could belong to the layers, and leaves an optimiser's."""
        return {}


class StoredFile(DenseTensors):
    """`Rewritten.model` is a dictionary of all the file's tensors."""

    def __init__(self, side: Side, model: StoredNetwork, read: ReadNetwork) -> None:
        super().__init__(side, model, None)
        self._read = read

    def _rewritten(self, edits: Edits) -> Rewritten:
        write = partial(self._write, {weight.name: x for weight, x in edits.items()})

        def opened() -> nullcontext[DenseModel]:
            network = read_back(self.side.source, write, self._read)
            return nullcontext(DenseModel(network, "the rewritten model"))

        return Rewritten(self, partial(self._as_dictionary, edits), opened, write)

    def _as_dictionary(self, edits: Edits) -> dict[str, Any]:
        arrays = {x.name: edits[x] if x in edits else x.read() for x in self.model.weights}
        if self.side.source.suffix.lower() not in TORCH_SUFFIXES or find_spec("torch") is None:
            return arrays
        from netident.formats.live.torch_arrays import as_tensor, torch_type

        return {name: as_tensor(x, torch_type(x.dtype.name)) for name, x in arrays.items()}

    def _write(self, arrays: Mapping[str, np.ndarray], path: Path) -> None:
        rewrite = rewrite_tensors
        if self.side.source.suffix.lower() in KERAS_SUFFIXES:
            from netident.formats.keras.resizing import resize_keras
            from netident.formats.keras.stored import rewrite_keras

            shapes = {weight.name: weight.shape for weight in self.model.weights}
            is_resized = any(x.shape != shapes[name] for name, x in arrays.items())
            rewrite = resize_keras if is_resized else rewrite_keras
        with atomic_path(path) as scratch:
            rewrite(self.side.source, scratch, arrays)

    def _check_name(self, path: Path) -> None:
        own = self.side.source.suffix.lower()
        suffixes = TORCH_SUFFIXES if own in TORCH_SUFFIXES else (own,)
        if check_destination(path).suffix.lower() not in suffixes:
            raise InputError(
                f"Cannot write {path} in the format of {self.side.name}. Name a file ending in "
                f"{own}."
            )


def read_back(source: Path, write: Callable[[Path], None], read: ReadNetwork) -> Network:
    """What a file holds that is written in place of this one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if (config := source.with_name("config.json")).is_file():  # It may name the activation.
            shutil.copy(config, folder)
        write(path := Path(folder, source.name))
        return read(path)
