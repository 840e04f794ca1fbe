"""Named tensors, each read only when it is asked for."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from netident.errors import InputError
from netident.files import PathLike
from netident.formats.checkpoint.lazy_tensor import LazyTensor
from netident.formats.failures import first_bytes, reading
from netident.formats.limits import MAX_DESCRIPTION_BYTES, MAX_FILE_BYTES, MAX_WEIGHTS, check_size
from netident.formats.records import METADATA_KEY
from netident.parsing import parsing_syntax

TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar")
SUFFIXES = (".safetensors", ".npz", ".json", *TORCH_SUFFIXES)
IN_A_FOLDER = [
    f"{name}{index}"
    for name in ("model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
_MAX_ENTRIES = 2**32
"""Room for a table of 256,000 tokens by 16,384."""


class Checkpoint(Mapping[str, np.ndarray]):
    """Tensors by name, in the type in which they are stored.

    Attributes:
        shapes: Known without reading any tensor.
        ordered: Whether the names come in the order in which they were saved.
        description: What netident wrote about the network, if the file is ours.
        settings: What else the file holds, as text. None stands for what could not be read.
        files: Those that hold the tensors.
    """

    def __init__(
        self,
        path: Path,
        entries: Mapping[str, LazyTensor],
        *,
        ordered: bool = False,
        description: str | None = None,
        settings: Mapping[str, str | None] | None = None,
        files: Sequence[Path] = (),
    ) -> None:
        self.path, self.entries = path, entries
        self.shapes = {name: entry.shape for name, entry in entries.items()}
        self.ordered, self.description = ordered, description
        self.settings, self.files = settings or {}, files or [path]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.whole(name, MAX_WEIGHTS)

    def whole(self, name: str, limit: int = _MAX_ENTRIES) -> np.ndarray:
        """A tensor that may be too large for a `Network`."""
        entry = self.entries[name]
        with reading(self.path):
            check_size(entry.shape, limit, f'the tensor "{name}"')
            return entry.read()

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def __iter__(self) -> Iterator[str]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)


@contextmanager
def open_tensors(path: PathLike) -> Iterator[Checkpoint]:
    """Open a checkpoint: one file, the index of a sharded one, or the folder that holds either."""
    path = Path(path)
    with ExitStack() as files:
        with reading(path):
            tensors = _open(_in_folder(path) if path.is_dir() else path, files)
        yield tensors


def read_json(path: Path) -> dict:
    check_size([path.stat().st_size], MAX_DESCRIPTION_BYTES, f"in bytes, {path.name}")
    return json.loads(path.read_bytes())


def _in_folder(folder: Path) -> Path:
    for name in IN_A_FOLDER:
        if (folder / name).exists():
            return folder / name
    raise InputError(f"this folder holds none of {', '.join(IN_A_FOLDER)}. Name a model file.")


def _open(path: Path, files: ExitStack) -> Checkpoint:
    start, suffix = first_bytes(path), path.suffix.lower()
    if suffix == ".safetensors":
        return _open_safetensors(path, files)
    if suffix == ".npz":
        return _open_npz(path, files)
    if suffix == ".json":
        return _open_shards(path, files)
    if suffix in TORCH_SUFFIXES:
        from netident.formats.checkpoint.state_dict import open_state_dict

        entries, settings = open_state_dict(path, start, files)
        return Checkpoint(path, entries, ordered=True, settings=settings)
    raise InputError(f"only files ending in {', '.join(SUFFIXES)} hold named tensors.")


def _open_safetensors(path: Path, files: ExitStack) -> Checkpoint:
    import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
    from safetensors import safe_open

    file = files.enter_context(safe_open(path, framework="numpy"))
    entries = {
        name: LazyTensor(tuple(file.get_slice(name).get_shape()), partial(file.get_tensor, name))
        for name in file.keys()  # noqa: SIM118
    }
    settings = file.metadata() or {}
    return Checkpoint(path, entries, description=settings.get(METADATA_KEY), settings=settings)


@parsing_syntax()
def _open_npz(path: Path, files: ExitStack) -> Checkpoint:
    archive = files.enter_context(zipfile.ZipFile(path))

    @parsing_syntax()
    def read(member: str) -> np.ndarray:
        check_size([archive.getinfo(member).file_size], MAX_FILE_BYTES, f"in bytes, {member}")
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)

    entries = {}
    for member in archive.infolist():
        with archive.open(member) as file:
            first = np.lib.format.read_magic(file) == (1, 0)
            header = (
                np.lib.format.read_array_header_1_0
                if first
                else np.lib.format.read_array_header_2_0
            )
            shape, _, dtype = header(file)
        name = member.filename.removesuffix(".npy")
        if dtype.hasobject:
            raise InputError(
                f'"{name}" holds pickled objects, which could run code. Save each array by itself.'
            )
        check_size((*shape, dtype.itemsize), member.file_size, f'in bytes, the tensor "{name}"')
        entries[name] = LazyTensor(shape, partial(read, member.filename))
    description = None
    if METADATA_KEY in entries:
        size = archive.getinfo(f"{METADATA_KEY}.npy").file_size
        check_size([size], MAX_DESCRIPTION_BYTES, "in bytes, its description")
        description = entries.pop(METADATA_KEY).read().item()
    return Checkpoint(path, entries, ordered=True, description=description)


def _open_shards(index: Path, files: ExitStack) -> Checkpoint:
    homes = read_json(index).get("weight_map")
    if not homes:
        raise InputError("this is not the index of a sharded checkpoint. Name the model file.")
    shards = {}
    for name in dict.fromkeys(homes.values()):
        if Path(name).name != name or name.lower().endswith(".json"):
            raise InputError(f"the shard {name!r} is not a file of weights in the same folder.")
        with reading(index.with_name(name)):
            shards[name] = _open(index.with_name(name), files)
    # transformers loads whatever a shard holds, whether or not the index lists it.
    entries = {name: entry for shard in shards.values() for name, entry in shard.entries.items()}
    entries |= {name: shards[shard].entries[name] for name, shard in homes.items()}
    settings = {key: value for shard in shards.values() for key, value in shard.settings.items()}
    return Checkpoint(index, entries, settings=settings, files=[x.path for x in shards.values()])
