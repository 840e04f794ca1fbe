"""Which files a model consists of, and whether a file is a model, without loading it."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from netident.errors import InputError
from netident.files import is_same_file
from netident.formats.checkpoint.tensors import IN_A_FOLDER, read_json
from netident.formats.dispatch import READABLE
from netident.formats.results import holds_a_result, start_of

_MODEL_SUFFIXES = {*READABLE, ".onnx_data", ".pkl", ".pickle", ".joblib", ".pt2"}
_RESULT_SUFFIXES = (".probes", ".png", ".svg", ".pdf", ".npy", ".csv", ".log")
_CHECKPOINT_KEYS = {"weight_map", "model_type", "architectures", "hidden_act"}


def files_of_model(path: Path, *, existing: bool = True) -> Iterator[Path]:
    """The files that reading the model at `path` may open, besides that one.

    Args:
        existing: False gives only the names under which a new file would be read in its place.
    """
    if os.path.isdir(path):
        yield from (path / name for name in IN_A_FOLDER)
        if existing:
            yield from path.rglob("*")
    elif existing and os.path.isfile(path):
        yield path.with_name("config.json")
        # A damaged file has no parts, and its reader will say what is wrong with it.
        with suppress(Exception):
            if path.suffix.lower() == ".json":
                yield from map(path.with_name, set(read_json(path)["weight_map"].values()))
            elif path.suffix.lower() == ".onnx":
                import onnx

                model = onnx.load(path, format="protobuf", load_external_data=False)
                yield from onnx_files(path, model) - {path}


def onnx_files(path: Path, model: Any) -> set[Path]:
    """The file that this `ModelProto` was read from, and those of its external data."""
    return {path, *(path.parent / name for name in _external_files(model))}


def check_not_part_of(output: Path, source: Path, parts: Iterable[Path] | None = None) -> None:
    """Refuse to write over a file that is read. By default, its parts are those of a model."""
    if is_same_file(output, source):
        raise InputError(f"{output} is an input, and would be overwritten. Use another name.")
    if parts is None:
        if os.path.isdir(source) and holds_a_result(output):
            return
        parts = files_of_model(source, existing=output.exists())
    if any(is_same_file(output, part) for part in parts):
        raise InputError(
            f"{output} belongs to the input {source}, which would be overwritten. Use another name."
        )


def _external_files(message: Any) -> Iterator[str]:
    """Tensors also lie in attributes, subgraphs, functions and sparse initializers."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_files(child)


def holds_a_model(path: Path) -> bool:
    """Whether an existing file may be a model or a part of one, under whatever name."""
    start, suffix = start_of(path), Path(os.path.realpath(path)).suffix.lower()
    if not start or holds_a_result(path):
        return False
    if suffix == ".json":
        with suppress(ValueError, TypeError):
            return not _CHECKPOINT_KEYS.isdisjoint(json.loads(path.read_bytes()))
        return False
    # Weights are binary, and a backup or ONNX external data can have any name.
    is_binary = any(byte < ord("\t") for byte in start)
    return suffix in _MODEL_SUFFIXES or (is_binary and suffix not in _RESULT_SUFFIXES)
