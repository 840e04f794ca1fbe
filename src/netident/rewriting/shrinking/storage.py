"""What a model's file takes on disk, and in which types. A reduced one keeps within both."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from netident import formats
from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.checkpoint.tensors import SUFFIXES
from netident.formats.footprint import files_of_model
from netident.formats.precision import fits_float32
from netident.network import Network

if TYPE_CHECKING:
    from netident.rewriting.editable import Editable, Rewritten


def files_with_data(path: Path) -> list[Path]:
    """The file, and its shards or external data. For a folder, all that it holds."""
    parts = {path, *files_of_model(path)} - {path.with_name("config.json")}
    return [x for x in parts if x.is_file()]


def bytes_of(path: Path) -> int:
    return sum(x.stat().st_size for x in files_with_data(path))


def widest_type(path: Path) -> int:
    """Bytes in the widest real number of its weights, or 0 for a file of text."""
    if path.suffix.lower() == ".onnx":
        from netident.formats.onnx.contents import read_proto, stored_types

        widths = {"double": 8, "float": 4, "float16": 2, "bfloat16": 2}
        return max((widths.get(x, 0) for x in stored_types(read_proto(path))), default=0)
    if path.suffix.lower() not in SUFFIXES:
        return 0
    with formats.open_tensors(path) as stored:
        matrices = (name for name, shape in stored.shapes.items() if len(shape) > 1)
        return max((stored.whole(name).itemsize for name in matrices), default=0)


def why_larger(network: Network, source: Path, *, in_bytes: bool) -> str | None:
    """Why this network's file cannot stand for the source: a wider type, or else more bytes."""
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "trial").with_suffix(source.suffix)
        try:
            formats.save(network, trial)
        except InputError:  # Writing it for good reports that.
            return None
        size, width = bytes_of(trial), widest_type(trial)
    dtype = "float32" if fits_float32(network) and width < 8 else "float64"
    advice = f"To write it all the same, add --dtype {dtype}."
    if width > (old_width := widest_type(source)):
        return f"its weights would have {8 * width} bits, and not {8 * old_width}. {advice}"
    if in_bytes and size > (old_size := bytes_of(source)):
        return f"it would take {size:,} bytes, where the original takes {old_size:,}. {advice}"
    return None


def unchanged(model: Editable) -> Rewritten:
    """Writing a file anew may spell it out at greater length, so a lone file is copied."""
    result, path = model.rewritten({}), model.side.path
    if path is None or files_with_data(path) != [path]:
        return result
    return replace(result, write=partial(copy_file, path))


def copy_file(source: Path, destination: Path) -> None:
    with atomic_path(destination) as scratch:
        shutil.copyfile(source, scratch)
