"""A copy of a file of named tensors with other numbers in some of them, and all else as it was."""

import copy
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from netident.errors import InputError, import_extra
from netident.formats.checkpoint.state_dict import is_optimiser_state, patch_state_dict
from netident.formats.checkpoint.tensors import open_tensors


def rewrite_tensors(source: Path, destination: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Each array is cast to the type of the tensor that it replaces. The write is not atomic."""
    with open_tensors(source) as stored:
        suffix = source.suffix.lower()

        def tensor(name: str) -> np.ndarray:
            old = stored.whole(name)
            return np.require(arrays.get(name, old), old.dtype, "C")

        if suffix == ".safetensors":
            from safetensors.numpy import save_file

            metadata = {key: str(text) for key, text in stored.settings.items()}
            save_file({name: tensor(name) for name in stored}, destination, metadata or None)
        elif suffix == ".npz":
            with zipfile.ZipFile(source) as old, zipfile.ZipFile(destination, "w") as new:
                for member in old.infolist():
                    array = tensor(member.filename.removesuffix(".npy"))
                    with new.open(member, "w", force_zip64=True) as file:
                        np.lib.format.write_array(file, array)
        elif all(stored.shapes[name] == array.shape for name, array in arrays.items()):
            patch_state_dict(source, destination, arrays)
        else:
            _resize_state_dict(source, destination, {name: tensor(name) for name in stored})


def _resize_state_dict(source: Path, destination: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """With its nesting, its ties and its other entries, and None for an optimiser's state."""
    torch = import_extra("torch", "torch")
    from netident.formats.live.torch_arrays import as_tensor, torch_type

    try:
        top = torch.load(source, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{source} holds objects that only its own code can rebuild. Save the state dict alone."
        ) from error
    tied: dict[object, Any] = {}
    copies: dict[int, Any] = {}

    def rebuilt(item: Any, name: str) -> Any:
        if isinstance(item, torch.Tensor) and name in arrays:
            tensor = as_tensor(arrays[name], torch_type(arrays[name].dtype.name))
            return tied.setdefault((item.data_ptr(), item.shape, item.stride()), tensor)
        if not isinstance(item, dict | list):
            return item
        if id(item) not in copies:
            new = copies[id(item)] = copy.copy(item)
            for key, child in list(item.items() if isinstance(item, dict) else enumerate(item)):
                place = f"{name}.{key}" if name else str(key)
                new[key] = None if is_optimiser_state(child) else rebuilt(child, place)
        return copies[id(item)]

    torch.save(rebuilt(top, ""), destination)
