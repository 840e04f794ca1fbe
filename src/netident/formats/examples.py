"""Example inputs: an array, or arrays nested in tuples, lists and dictionaries."""

import dataclasses
import zipfile
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from netident.display import listed
from netident.errors import InputError
from netident.files import PathLike, atomic_path, check_destination
from netident.formats.checkpoint.tensors import SUFFIXES, open_tensors, read_json
from netident.formats.failures import first_bytes, reading
from netident.parsing import parsing_syntax

Place: TypeAlias = tuple[str | int, ...]
"""The keys and positions that lead to an item."""

WRITABLE = (".npz", ".npy")
EXAMPLE_MARK = b"netident input"
"""The comment of an archive that holds no model, and so may be written over."""


def is_array(item: Any) -> bool:
    return hasattr(item, "shape") and hasattr(item, "dtype") and not isinstance(item, np.generic)


def mapped(function: Callable[[Place, Any], Any], tree: Any, place: Place = ()) -> Any:
    """The same nesting, with `function(place, array)` for each array. Other items stay."""
    if is_array(tree):
        return function(place, tree)
    if isinstance(tree, Mapping):
        return {key: mapped(function, item, (*place, key)) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [mapped(function, item, (*place, k)) for k, item in enumerate(tree)]
        return getattr(tree, "_make", type(tree))(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {x.name: getattr(tree, x.name) for x in dataclasses.fields(tree) if x.init}
        return dataclasses.replace(tree, **mapped(function, fields, place))
    return tree


def arrays_in(tree: Any) -> dict[Place, Any]:
    found: dict[Place, Any] = {}
    mapped(found.setdefault, tree)
    return found


def as_numpy(array: Any) -> np.ndarray:
    if not hasattr(array, "detach"):
        return np.asarray(array)
    from netident.formats.live.torch_arrays import as_array

    return as_array(array)


def tidied(example: Any) -> Any:
    """With arrays for lists of numbers, as a tokenizer returns them."""

    def tidy(item: Any) -> Any:
        first = item
        while isinstance(first, list) and first:
            first = first[0]
        return np.array(item) if isinstance(item, list) and isinstance(first, Number) else item

    try:
        if isinstance(example, Mapping):
            example = {key: tidy(item) for key, item in example.items()}
        example = tidy(example)
    except ValueError as error:
        raise InputError("The lists in the example are of unequal lengths. Pad them.") from error
    arrays = [as_numpy(array) for array in arrays_in(example).values()]
    if not arrays or any(x.dtype.kind in "OUSMmc" or not x.size for x in arrays):
        raise InputError(
            "An example is an array of real or whole numbers, a tuple of them, or a dictionary "
            "of them by input name. None of them may be empty."
        )
    return example


def by_input(example: Any, *names: Sequence[str]) -> dict[str, np.ndarray]:
    """The example's arrays in order, under the inputs' names in whichever model has them."""
    arrays = {".".join(map(str, place)): as_numpy(x) for place, x in arrays_in(example).items()}
    if isinstance(example, Mapping) and any(arrays.keys() <= set(some) for some in names):
        return arrays
    is_positional = not isinstance(example, Mapping) or len(arrays) == len(names[0]) == 1
    if not is_positional or len(arrays) > len(names[0]):
        given = f"{len(arrays)} arrays" if is_positional else listed(list(arrays))
        raise InputError(f"The example has {given}, but the inputs are {listed(names[0])}.")
    return dict(zip(names[0], arrays.values(), strict=False))


def in_form_of(example: Any, arrays: Sequence[np.ndarray]) -> Any:
    """New arrays in the example's places, and in its types wherever those hold them."""
    remaining = iter(arrays)

    def like(_: Place, old: Any) -> Any:
        new = np.asarray(next(remaining))
        with np.errstate(all="ignore"):
            cast = new.astype(as_numpy(old).dtype)
        is_exact = np.array_equal(cast.astype(new.dtype), new)
        if not hasattr(old, "detach"):
            return cast if is_exact else new
        from netident.formats.live.torch_arrays import as_tensor, torch_type

        return as_tensor(new, old.dtype if is_exact else torch_type(new.dtype.name), old.device)

    return mapped(like, example)


@parsing_syntax()
def read_example(path: PathLike) -> Any:
    """One array from .npy, or arrays by name from .npz, .safetensors, `torch.save` or JSON."""
    path = Path(path)
    with reading(path):
        first_bytes(path)
        if (suffix := path.suffix.lower()) == ".npy":
            return tidied(np.load(path, allow_pickle=False))
        if suffix == ".json":
            return tidied(read_json(path))
        if suffix not in SUFFIXES:
            raise InputError("an example is a .npy, .npz, .safetensors, .pt or .json file.")
        with open_tensors(path) as tensors:
            arrays = {name: np.array(array) for name, array in tensors.items()}
        for unnamed in ("arr_{}", "{}"):  # As np.savez and torch.save store a sequence.
            if arrays.keys() == set(order := [unnamed.format(k) for k in range(len(arrays))]):
                return tidied(tuple(arrays[name] for name in order))
        return tidied(arrays.get("", arrays))


def check_example_path(path: PathLike) -> None:
    if check_destination(path).suffix.lower() not in WRITABLE:
        raise InputError(f"Cannot write {path}: name a file ending in {' or '.join(WRITABLE)}.")


def save_example(example: Any, path: PathLike) -> None:
    """Write an input, such as a witness, so that `read_example` and NumPy can read it."""
    check_example_path(path)
    named: dict[str, Any] = {}
    for position, (place, array) in enumerate(arrays_in(example).items()):
        name = ".".join(map(str, place)) if isinstance(example, Mapping) else f"arr_{position}"
        array = as_numpy(array)
        named[name] = array if array.dtype.kind in "biuf" else array.astype(np.float32)
    is_archive = Path(path).suffix.lower() == ".npz"
    if not is_archive and len(named) > 1:
        raise InputError(f"A .npy file holds one array, and there are {len(named)}. Use .npz.")
    with atomic_path(path) as scratch:
        if not is_archive:
            with scratch.open("wb") as file:
                np.save(file, *named.values())
            return
        with zipfile.ZipFile(scratch, "w") as archive:
            archive.comment = EXAMPLE_MARK
            for name, array in named.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array)
