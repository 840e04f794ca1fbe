"""What two checkpoints hold besides their tensors, and that could change their functions."""

import filecmp
import json
import re
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from netident.formats import Checkpoint, open_tensors
from netident.formats.checkpoint.folder import other_files
from netident.formats.checkpoint.tensors import read_json
from netident.scope import Scope

_BOOKKEEPING = {"_name_or_path", "transformers_version", "torch_dtype", "dtype", "format"}
_AROUND_THE_MODEL = re.compile(
    r".*(token|vocab|merges|spiece|sentencepiece|processor|generation_config|chat_template"
    r"|normalizer|_config|config_)[^/]*\.(json|txt|model|jinja)"
)
"""What prepares a model's input tensors, or samples from its outputs."""


def differing_settings(a: Checkpoint, b: Checkpoint) -> tuple[str, ...]:
    """Keys inside the two files, and in the `config.json` beside each."""
    keys = (a.settings.keys() | b.settings.keys()) - _BOOKKEEPING
    inside = [
        key for key in keys if a.settings.get(key) is None or a.settings[key] != b.settings.get(key)
    ]
    return (*_differing_config(a.path, b.path), *sorted(inside))


def differing_files(a: Checkpoint, b: Checkpoint) -> tuple[str, ...]:
    """The other files in two checkpoints' folders that are not the same in both."""
    names = {name for x in (a, b) for name in other_files(x.path.parent, [x.path, *x.files])}
    _, differing, missing = filecmp.cmpfiles(a.path.parent, b.path.parent, names, shallow=False)
    return tuple(sorted(differing + missing))


def files_left_out(folders: Sequence[Path]) -> tuple[Scope, ...]:
    """What running the models of one or two folders says nothing about.

    Files that two folders share do the same to both. Beside a graph or a module, which takes
    tensors, a folder's tokenizer and the like are no part of the question.
    """
    with ExitStack() as files:
        opened = [files.enter_context(open_tensors(folder)) for folder in folders]
    differing = differing_files(*opened) if len(opened) == 2 else None

    def is_left_out(name: str) -> bool:
        return not _AROUND_THE_MODEL.fullmatch(name) if differing is None else name in differing

    scopes = []
    for folder, tensors in zip(folders, opened, strict=True):
        if names := tuple(filter(is_left_out, other_files(folder, [tensors.path, *tensors.files]))):
            scopes.append(Scope(str(folder), f"{tensors.path.name} and config.json", names))
    return tuple(scopes)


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
