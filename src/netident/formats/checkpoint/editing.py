"""A copy of a file of named tensors with other numbers in some of them, and all else as it was."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from netident.errors import import_extra
from netident.formats.checkpoint.state_dict import patch_state_dict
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
            torch = import_extra("torch", "torch")
            from netident.formats.live.torch_arrays import as_tensor, torch_type

            state = ((name, tensor(name)) for name in stored)
            torch.save({k: as_tensor(x, torch_type(x.dtype.name)) for k, x in state}, destination)
