"""The contents of an HDF5 file.

On damaged files the HDF5 library can crash or loop for ever, so another process reads them.
"""

import io
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from netident.errors import InputError
from netident.formats.checkpoint.layers import natural_order
from netident.formats.limits import MAX_UNPACKED, check_size, in_force
from netident.parsing import parsing_syntax

_SECONDS, _BYTES_PER_SECOND = 2, 2_000_000
"""HDF5 can loop on a damaged file. This allows for reading a sound one at a slow disk's pace."""
_WALL_CLOCK_FACTOR = 30
"""The reader limits its own CPU time where the system lets it. This is for where it does not."""


class Contents:
    """The attributes of each group and dataset, and each dataset of numbers, by path."""

    def __init__(self, content: bytes) -> None:
        stream = io.BytesIO(_unpack(content))
        index = json.loads(stream.readline())
        if "refusal" in index:
            raise InputError(index["refusal"])
        check_size([index["size"]], MAX_UNPACKED, "the model's weights")
        self.attributes: dict[str, dict[str, Any]] = {
            _path(name): attributes for name, attributes in index["attributes"].items()
        }
        with parsing_syntax():
            self.tensors = {
                _path(name): np.lib.format.read_array(stream) for name in index["tensors"]
            }

    def array(self, name: str) -> np.ndarray:
        array = self.tensors.get(name)
        if array is not None and self.attributes[name].get("dtype") == "bfloat16":
            return array.view(ml_dtypes.bfloat16)
        if array is None or array.dtype.kind == "V":
            raise InputError(f'the tensor "{name}" is missing or does not hold real numbers.')
        return array

    def children(self, group: str) -> list[str]:
        names = (name.removeprefix(group) for name in self.attributes if name.startswith(group))
        return sorted({name.partition("/")[0] for name in names}, key=natural_order)


def _unpack(content: bytes) -> bytes:
    seconds = _SECONDS + len(content) / _BYTES_PER_SECOND
    script = Path(__file__).with_name("unpack.py")
    done = subprocess.run(
        [sys.executable, "-P", str(script), str(in_force(MAX_UNPACKED)), str(seconds)],
        input=content,
        capture_output=True,
        timeout=_WALL_CLOCK_FACTOR * seconds,
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        last = lines[-1] if lines and done.returncode == 1 else "it stops the HDF5 library"
        raise ImportError(last) if last.startswith("ModuleNotFoundError") else ValueError(last)
    return done.stdout


def _path(name: str) -> str:
    """Keras 2 on Windows joined its paths with backslashes."""
    return name.replace("\\", "/")
