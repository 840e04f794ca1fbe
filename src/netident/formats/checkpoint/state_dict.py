"""The tensors in a file from `torch.save`, read without PyTorch and without running its pickle."""

import io
import mmap
import shutil
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from netident.errors import InputError
from netident.formats.checkpoint.inert_pickle import PickledCall, read_pickle
from netident.formats.checkpoint.lazy_tensor import LazyTensor
from netident.formats.failures import first_bytes
from netident.formats.limits import (
    MAX_DESCRIPTION_BYTES,
    MAX_FILE_BYTES,
    MAX_NESTING,
    check_size,
    read_member,
)

_Storages: TypeAlias = Callable[[str], bytes | memoryview]

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_WRAPPERS = ("state_dict.", "model_state_dict.", "model_state.")
_DTYPES = {
    f"torch.{kind}Storage": np.dtype(dtype)
    for kind, dtype in {
        "Double": "<f8",
        "Float": "<f4",
        "Half": "<f2",
        "BFloat16": ml_dtypes.bfloat16,
        "Long": "<i8",
        "Int": "<i4",
        "Short": "<i2",
        "Char": "i1",
        "Byte": "u1",
        "Bool": "?",
    }.items()
}
_NOT_A_STATE_DICT = (
    "it holds a whole model, and rebuilding that would run code from the file. "
    "Save model.state_dict() instead, or export the model to ONNX."
)


def open_state_dict(
    path: Path, start: bytes, files: ExitStack
) -> tuple[dict[str, LazyTensor], dict[str, str | None]]:
    """The tensors, and the settings that were saved with them."""
    top, storages = (_open_archive if start.startswith(b"PK") else _open_legacy)(path, files)
    calls = dict(_tensor_calls(top, "", 0, set()))
    return _entries(calls, storages), dict(_settings(top, "", 0, {}, calls.keys()))


def _entries(calls: dict[str, PickledCall], storages: _Storages) -> dict[str, LazyTensor]:
    if not calls:
        raise InputError(_NOT_A_STATE_DICT)
    wrapper = next((x for x in _WRAPPERS if all(name.startswith(x) for name in calls)), "")
    return {x.removeprefix(wrapper): _entry(x, call, storages) for x, call in calls.items()}


def patch_state_dict(source: Path, destination: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Copy the file with new numbers in these tensors. The pickle stays as it is."""

    def overwrite(top: Any, storages: _Storages) -> None:
        entries = _entries(dict(_tensor_calls(top, "", 0, set())), storages)
        for name, array in arrays.items():
            entries[name].read()[...] = array

    with ExitStack() as files:
        if not first_bytes(source).startswith(b"PK"):
            shutil.copyfile(source, destination)
            overwrite(*_open_legacy(destination, files, is_writable=True))
            return
        top, read = _open_archive(source, files)
        changed: dict[str, Any] = {}
        overwrite(top, lambda key: changed.setdefault(f"data/{key}", bytearray(read(key))))
        old = files.enter_context(zipfile.ZipFile(source))
        file = files.enter_context(destination.open("wb"))
        new = files.enter_context(zipfile.ZipFile(file, "w"))
        for name in old.namelist():
            key = name.partition("/")[2]
            if key != ".format_version":  # With it, torch assumes the offsets of its own writer.
                with new.open(_aligned(name, file.tell()), "w", force_zip64=True) as member:
                    member.write(changed[key] if key in changed else old.read(name))


def _aligned(name: str, offset: int) -> zipfile.ZipInfo:
    """With the padding that torch writes, so that a mapped tensor starts on 64 bytes."""
    member = zipfile.ZipInfo(name)
    member.CRC, member.extra = 0, b"FB\0\0"
    padding = -(offset + len(member.FileHeader(zip64=True))) % 64
    member.extra = b"FB" + padding.to_bytes(2, "little") + bytes(padding)
    return member


def _open_archive(path: Path, files: ExitStack) -> tuple[Any, _Storages]:
    archive = files.enter_context(zipfile.ZipFile(path))
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if "constants.pkl" in members:  # TorchScript.
        raise InputError(_NOT_A_STATE_DICT)

    def read(name: str, limit: int) -> bytes:
        return read_member(archive, members[name], limit)

    if "byteorder" in members and read("byteorder", 16) != b"little":
        raise InputError("it was saved on a big-endian machine. Save it as safetensors.")
    top = read_pickle(io.BytesIO(read("data.pkl", MAX_DESCRIPTION_BYTES)))
    return top, lambda key: read(f"data/{key}", MAX_FILE_BYTES)


def _open_legacy(
    path: Path, files: ExitStack, *, is_writable: bool = False
) -> tuple[Any, _Storages]:
    """Before PyTorch 1.6: five pickles, then each storage after its number of entries."""
    file = files.enter_context(path.open("r+b" if is_writable else "rb"))
    access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
    data: Any = files.enter_context(mmap.mmap(file.fileno(), 0, access=access))
    if read_pickle(data) != _LEGACY_MAGIC:
        raise InputError("it is no file from torch.save.")
    read_pickle(data)
    if not read_pickle(data)["little_endian"]:
        raise InputError("it was saved on a big-endian machine. Save it as safetensors.")
    storages: list[PickledCall] = []
    top = read_pickle(data, storages)
    sizes = {
        x.arguments[2]: _DTYPES[x.arguments[1]].itemsize
        for x in storages
        if x.arguments[0] == "storage"
    }
    spans = {}
    for key in read_pickle(data):
        length = int.from_bytes(data.read(8), "little") * sizes[key]
        spans[key] = slice(data.tell(), data.tell() + length)
        data.seek(length, io.SEEK_CUR)
    return top, lambda key: (memoryview(data) if is_writable else data)[spans[key]]


def _tensor_calls(
    item: Any, name: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, PickledCall]]:
    """Tensors under their dotted names. An optimiser's state is no part of the model."""
    check_size([depth], MAX_NESTING, "the nesting of its dictionaries")
    if isinstance(item, PickledCall) and item.function.startswith(
        "torch._utils._rebuild_parameter"
    ):
        item = item.arguments[0]
    if _is_tensor(item):
        yield name, item
    elif isinstance(item, dict | list) and id(item) not in seen:
        seen.add(id(item))
        for key, child in _children(item, name):
            yield from _tensor_calls(child, key, depth + 1, seen)


def _settings(
    item: Any, name: str, depth: int, seen: dict[int, str], tensors: Container[str]
) -> Iterator[tuple[str, str | None]]:
    """All else under its dotted name, such as the hyperparameters in a Lightning checkpoint."""
    if name in tensors:
        return
    if _is_tensor(item) or depth > MAX_NESTING:  # It lies inside an object that we do not rebuild.
        yield name, None
    elif id(item) in seen:
        yield name, f"as {seen[id(item)]}"
    elif isinstance(item, PickledCall):
        seen[id(item)] = name
        yield name, item.function
        yield from _settings(item.arguments, f"{name}()", depth + 1, seen, tensors)
    elif isinstance(item, dict | list):
        seen[id(item)] = name
        for key, child in _children(item, name):
            yield from _settings(child, key, depth + 1, seen, tensors)
    else:
        yield name, repr(item)


def _is_tensor(item: Any) -> bool:
    return (
        isinstance(item, PickledCall)
        and item.function.startswith("torch._")
        and "rebuild" in item.function
    )


def is_optimiser_state(item: Any) -> bool:
    return isinstance(item, dict) and "param_groups" in item


def _children(item: dict | list, name: str) -> Iterator[tuple[str, Any]]:
    for key, child in item.items() if isinstance(item, dict) else enumerate(item):
        if not is_optimiser_state(child):
            yield f"{name}.{key}" if name else str(key), child


def _entry(name: str, call: PickledCall, storages: _Storages) -> LazyTensor:
    def refuse() -> np.ndarray:
        raise InputError(f'"{name}" is not a plain tensor of real numbers. Save it as one.')

    if call.function != "torch._utils._rebuild_tensor_v2":
        return LazyTensor((), refuse)
    storage, offset, shape, strides = call.arguments[:4]
    _, kind, key = storage.arguments[:3]
    shape = tuple(map(int, shape))
    # A seventh argument marks a view whose sign or conjugation has yet to be applied.
    if kind not in _DTYPES or any(call.arguments[6:]):
        return LazyTensor(shape, refuse)

    def read() -> np.ndarray:
        dtype = _DTYPES[kind]
        steps = [int(stride) * dtype.itemsize for stride in strides]
        # NumPy checks that the view stays inside the buffer, unless that is empty.
        if not (buffer := storages(key)):
            return np.empty(0, dtype).reshape(shape)
        return np.ndarray(shape, dtype, buffer, int(offset) * dtype.itemsize, steps)

    return LazyTensor(shape, read)
