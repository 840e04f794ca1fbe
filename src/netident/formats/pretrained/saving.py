"""Writing an edited module as a copy of the folder that it came from: same files, same keys."""

import json
import re
import shutil
from collections.abc import Hashable
from pathlib import Path
from typing import Any

from netident.display import listed
from netident.errors import InputError
from netident.files import atomic_folder
from netident.formats.aten.editing import place_of
from netident.formats.checkpoint.config import Config, read_config
from netident.formats.checkpoint.editing import rewrite_tensors
from netident.formats.checkpoint.folder import other_files
from netident.formats.checkpoint.tensors import open_tensors, read_json
from netident.formats.live.torch_arrays import as_array
from netident.formats.pretrained.loading import load_pretrained

_DOCUMENTS = re.compile(r"(readme|licen[cs]e|notice)(\.txt|\.md)?", re.IGNORECASE)


def _as_in_files(module: Any, folder: Path) -> tuple[dict[str, Any], list[Any]]:
    """The module's tensors under the folder's own keys, and those that the folder lacks."""
    from transformers.core_model_loading import revert_weight_conversion

    with open_tensors(folder) as stored:
        keys = set(stored)
    prefix, found, missing = f"{module.base_model_prefix}.", {}, []
    for name, tensor in revert_weight_conversion(module, module.state_dict()).items():
        spellings = [x for x in (name, name.removeprefix(prefix), prefix + name) if x in keys]
        if spellings:
            found[spellings[0]] = tensor
        else:
            missing.append(tensor)
    return found, missing


def unsaved_places(module: Any, folder: Path) -> set[Hashable]:
    """Of the tensors that transformers computes on loading, such as some position tables."""
    found, missing = _as_in_files(module, folder)
    return set(map(place_of, missing)) - set(map(place_of, found.values()))


def save_like(module: Any, folder: Path, destination: Path, config: Config | None = None) -> None:
    """Copies of the weights for other runtimes are left behind, since they would be out of date.

    Args:
        config: To write in place of the folder's own.
    """
    arrays = {key: as_array(x) for key, x in _as_in_files(module, folder)[0].items()}
    with open_tensors(folder) as stored:
        index, shards = stored.path, stored.files
    documents = [x.name for x in folder.iterdir() if _DOCUMENTS.fullmatch(x.name) and x.is_file()]
    others = "config.json", *documents, *other_files(folder, [index, *shards])
    with atomic_folder(destination) as scratch:
        for name in others:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / name, scratch / name)
        if config is not None:
            (scratch / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        saved = 0
        for shard in shards:
            with open_tensors(shard) as stored:
                own = {key: arrays[key] for key in stored if key in arrays}
            rewrite_tensors(shard, scratch / shard.name, own)
            saved += shard.stat().st_size - (scratch / shard.name).stat().st_size
        if index not in shards:
            listing = read_json(index)
            if "total_size" in listing.get("metadata", ()):
                listing["metadata"]["total_size"] -= saved
            (scratch / index.name).write_text(json.dumps(listing, indent=2) + "\n")
        _check_loads_as(module, scratch)


def _check_loads_as(module: Any, folder: Path) -> None:
    """The module is what was compared with the original, so the files must give it back exactly."""
    loaded = load_pretrained(folder, read_config(folder / "config.json"))[0].state_dict()
    if wrong := [key for key, x in module.state_dict().items() if not _is_same(x, loaded[key])]:
        raise InputError(f"transformers would load other numbers for {listed(wrong)}.")


def _is_same(first: Any, second: Any) -> bool:
    return first.shape == second.shape and as_array(first).tobytes() == as_array(second).tobytes()
