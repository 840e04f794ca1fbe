"""What two checkpoints hold besides their tensors, and that could change their functions."""

import filecmp
import json
from pathlib import Path

from netident.formats import Tensors
from netident.formats.checkpoint.tensors import read_json

_BOOKKEEPING = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "format"}
_LOADED_FILES = ("adapter_*", "*.py", "modules.json", "[0-9]*_*/*")
"""What PEFT, remote code and sentence-transformers take from a model's folder."""


def differing_settings(a: Tensors, b: Tensors) -> tuple[str, ...]:
    """Keys inside the two files, and in the `config.json` beside each."""
    keys = (a.settings.keys() | b.settings.keys()) - _BOOKKEEPING
    inside = [
        key for key in keys if a.settings.get(key) is None or a.settings[key] != b.settings.get(key)
    ]
    return (*_differing_config(a.path, b.path), *sorted(inside))


def differing_files(a: Path, b: Path) -> tuple[str, ...]:
    """The files in two folders that are loaded with the weights, and that are not the same."""
    names = {
        str(path.relative_to(folder))
        for folder in (a, b)
        for pattern in _LOADED_FILES
        for path in folder.glob(pattern)
        if path.is_file()
    }
    _, differing, missing = filecmp.cmpfiles(a, b, names, shallow=False)
    return tuple(sorted(differing + missing))


def _differing_config(a: Path, b: Path) -> list[str]:
    paths = [path.with_name("config.json") for path in (a, b)]
    present = [path.is_file() for path in paths]
    if not all(present):
        return [f"config.json, which only {'AB'[present[1]]} has"] if any(present) else []
    if filecmp.cmp(paths[0], paths[1], shallow=False):
        return []
    try:
        # As text, so that true is not 1, and null is not a missing key's default.
        ours, theirs = (
            {key: json.dumps(value, sort_keys=True) for key, value in read_json(path).items()}
            for path in paths
        )
    except (ValueError, RecursionError, AttributeError):
        return ["all of config.json, since one is not a JSON object"]
    keys = (ours.keys() | theirs.keys()) - _BOOKKEEPING
    return sorted(key for key in keys if ours.get(key) != theirs.get(key))
