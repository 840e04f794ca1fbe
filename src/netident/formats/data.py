"""The user's own inputs, from arrays or files, a few rows at a time."""

import math
import os
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np

from netident.arrays import BATCH_ELEMENTS, row_batches
from netident.display import listed
from netident.errors import InputError
from netident.files import PathLike
from netident.formats import examples
from netident.formats.checkpoint.tensors import SUFFIXES, open_tensors
from netident.formats.failures import first_bytes, reading
from netident.formats.limits import MAX_FILE_BYTES, MAX_WEIGHTS, check_size
from netident.formats.tables import DecimalMark, read_batches
from netident.parsing import parsing_syntax

Rows: TypeAlias = dict[str, np.ndarray]
"""Arrays with one row for each input to the model."""
DataForm: TypeAlias = Literal["array", "tuple", "dictionary"]


@dataclass(frozen=True)
class DataFile:
    """A file of inputs, for where its path is not enough.

    Attributes:
        ignore: Columns or arrays that are no input, such as labels.
        decimal: The decimal mark of a text file, for when its numbers leave that open.
        header: Whether a text file has column names, for when those look like numbers.
    """

    path: PathLike
    ignore: Sequence[str] = ()
    decimal: DecimalMark | None = None
    header: bool | None = None


@dataclass(frozen=True)
class Data:
    """Inputs that can be gone through many times.

    Attributes:
        form: How the user gave them. Only in a dictionary do the arrays' names mean anything.
        first: The first row.
        pieces: Reads all rows in order, in parts of any bounded size.
        columns: For a table, which is one array, their names.
        text_columns: Those that were left out because they hold no numbers.
    """

    name: str
    form: DataForm
    first: Rows
    pieces: Callable[[], Iterable[Rows]]
    columns: tuple[str, ...] = ()
    text_columns: tuple[str, ...] = ()

    def batches(self, size: int) -> Iterator[Rows]:
        """Of exactly this many rows, but for the last."""
        held: list[Rows] = []
        room = size
        for piece in self.pieces():
            start, length = 0, count_rows(piece)
            while start < length:
                stop = min(start + room, length)
                held.append(take_rows(piece, slice(start, stop)))
                room, start = room - (stop - start), stop
                if not room:
                    yield join_rows(held)
                    held, room = [], size
        if held:
            yield join_rows(held)

    def in_form(self, rows: Rows) -> Any:
        """As the user would give these rows."""
        if self.form == "dictionary":
            return rows
        return tuple(rows.values()) if self.form == "tuple" else next(iter(rows.values()))


def count_rows(rows: Mapping[str, np.ndarray]) -> int:
    return len(next(iter(rows.values())))


def take_rows(rows: Mapping[str, np.ndarray], which: Any) -> Rows:
    return {name: array[which] for name, array in rows.items()}


def join_rows(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def open_data(source: Any) -> Data:
    """From an array, a tuple or dictionary of arrays, a data frame, a path or a `DataFile`."""
    if isinstance(source, Data):
        return source
    if isinstance(source, str | os.PathLike):
        source = DataFile(source)
    if not isinstance(source, DataFile):
        # An Arrow table's `columns` are the arrays themselves.
        names = list(getattr(source, "column_names", getattr(source, "columns", ())))
        return _of_frame(source, names) if names else _of_arrays("the data", _tidied(source))
    path, ignore = Path(source.path), source.ignore
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    suffix = path.suffix.lower()
    with reading(path):
        first_bytes(path)
        if suffix == ".npz":
            return _of_archive(path, ignore)
        if suffix == ".safetensors":
            return _of_safetensors(path, ignore)
        if suffix == ".npy":
            with path.open("rb") as file:
                if _header(file)[2].hasobject:
                    raise InputError(
                        "it holds Python objects, as rows of unequal length do. Pad the rows to "
                        "one length, and save them as numbers."
                    )
            with parsing_syntax():
                array = np.asarray(np.lib.format.open_memmap(path, mode="r"))
            if not (ignore or array.dtype.names):
                return _of_arrays(str(path), array)
        elif suffix in SUFFIXES:
            found = examples.read_example(path)
            if isinstance(found, dict) or ignore:
                named = found if isinstance(found, dict) else {}
                found = {name: named[name] for name in _kept(list(named), ignore)}
            return _of_arrays(str(path), found)
    return _of_table(source, ignore)


def _tidied(source: Any) -> Any:
    if isinstance(source, list) and source and examples.is_array(source[0]):
        raise InputError(
            "A list of arrays could be rows or inputs. Stack rows into one array, and give the "
            "inputs of a model that has several as a tuple or a dictionary."
        )
    try:
        return examples.tidied(source)
    except InputError as error:
        raise InputError(
            "The data is a path, an array of numbers with one row for each input, or a tuple or "
            "dictionary of such arrays. None may be empty, and all rows must be of one length."
        ) from error


def _kept(names: Sequence[str], ignore: Sequence[str]) -> list[str]:
    if unknown := [name for name in ignore if name not in names]:
        raise InputError(f"there is no array {listed(unknown)} to ignore among {listed(names)}.")
    return [name for name in names if name not in ignore]


def _row_count(shapes: Mapping[str, tuple[int, ...]], types: Mapping[str, np.dtype]) -> int:
    for name, dtype in types.items():
        if dtype.kind in "OUSMmc" or dtype.names:
            advice = f" Leave it out with --ignore {name}." * (len(types) > 1)
            raise InputError(f"the array {name!r} holds {dtype.name}, not real numbers.{advice}")
    lengths = {shape[0] if shape else 0 for shape in shapes.values()}
    if len(lengths) > 1:
        found = listed([f"{name} {list(shape)}" for name, shape in shapes.items()])
        raise InputError(
            f"the arrays differ in their numbers of rows: {found}. Leave out those that are no "
            "input; for a file, with --ignore."
        )
    if not shapes or any(not shape or 0 in shape for shape in shapes.values()):
        raise InputError("there are no rows of numbers.")
    return lengths.pop()


def _of_arrays(name: str, tree: Any, columns: tuple[str, ...] = ()) -> Data:
    found = examples.arrays_in(tree).items()
    arrays = {".".join(map(str, place)): examples.as_numpy(x) for place, x in found}
    _row_count({k: x.shape for k, x in arrays.items()}, {k: x.dtype for k, x in arrays.items()})
    is_named = isinstance(tree, Mapping)
    form: DataForm = "array" if examples.is_array(tree) else "dictionary" if is_named else "tuple"
    return Data(name, form, take_rows(arrays, slice(1)), lambda: [arrays], columns)


def _of_frame(frame: Any, names: Sequence[Any]) -> Data:
    """Column by column, since a frame of mixed types would become an array of objects."""
    if len(set(names)) < len(names):
        raise InputError("Some columns of the data have the same name. Rename them.")
    columns = {str(name): np.asarray(frame[name]) for name in names}
    kept = {name: x for name, x in columns.items() if x.dtype.kind in "biuf"}
    if not kept:
        raise InputError("The data has no column of numbers.")
    data = _of_arrays("the data", np.column_stack([*kept.values()]), tuple(kept))
    return replace(data, text_columns=tuple(name for name in columns if name not in kept))


def _of_table(file: DataFile, ignore: Sequence[str]) -> Data:
    tables = partial(read_batches, file.path, decimal=file.decimal, header=file.header)
    start = next(iter(tables()))
    unwanted = set(chain.from_iterable(map(start.find, ignore)))
    wanted = [k for k in range(len(start.names)) if k not in unwanted]
    kept = start.without_text(wanted)
    if sorted(by_name := start.numbered("x", len(kept))) == kept:
        kept = by_name
    if not kept:
        raise InputError(f"{file.path} has no column of numbers that is not ignored.")
    texts = tuple(start.names[k] for k in sorted({*wanted} - {*kept}))

    def pieces() -> Iterator[Rows]:
        return ({"": table.numbers(kept)} for table in tables())

    names = tuple(start.names[k] for k in kept)
    return Data(str(file.path), "array", {"": start.numbers(kept)[:1]}, pieces, names, texts)


@parsing_syntax()
def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(member) == (1, 0):
        return np.lib.format.read_array_header_1_0(member)
    return np.lib.format.read_array_header_2_0(member)


def _member_parts(archive: zipfile.ZipFile, name: str, parts: list[slice]) -> Iterator[np.ndarray]:
    with archive.open(f"{name}.npy") as member:
        shape, _, dtype = _header(member)
        for part in parts:
            count = (part.stop - part.start) * math.prod(shape[1:])
            check_size([count], MAX_WEIGHTS, f"the part of {name!r} that is read at once")
            numbers = np.frombuffer(member.read(count * dtype.itemsize), dtype, count)
            yield numbers.reshape(-1, *shape[1:])


def _unpacked(member: IO[bytes], name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that is stored by columns has no complete row before its end, so it goes to disk."""
    check_size((*shape, dtype.itemsize), MAX_FILE_BYTES, f"in bytes, the array {name!r}")
    with tempfile.TemporaryFile() as file:
        for part in row_batches(math.prod(shape), 1, BATCH_ELEMENTS):
            file.write(member.read((part.stop - part.start) * dtype.itemsize))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r", shape=shape, order="F"))


def _of_archive(path: Path, ignore: Sequence[str]) -> Data:
    """`np.load` would unpack each array whole."""
    with zipfile.ZipFile(path) as archive:
        stored = [x.removesuffix(".npy") for x in archive.namelist() if x.endswith(".npy")]
        headers, by_columns = {}, {}
        for name in _kept(stored, ignore):
            with archive.open(f"{name}.npy") as member:
                headers[name] = shape, is_by_columns, dtype = _header(member)
                if is_by_columns and not dtype.hasobject:
                    by_columns[name] = _unpacked(member, name, shape, dtype)
    # Single values, such as a version, have no rows.
    shapes = {name: shape for name, (shape, _, _) in headers.items() if shape}
    length = _row_count(shapes, {name: headers[name][2] for name in shapes})

    def pieces(parts: list[slice]) -> Iterator[Rows]:
        with reading(path), zipfile.ZipFile(path) as archive:
            members = [
                map(by_columns[x].__getitem__, parts)
                if x in by_columns
                else _member_parts(archive, x, parts)
                for x in shapes
            ]
            for arrays in zip(*members, strict=True):
                yield dict(zip(shapes, arrays, strict=True))

    return _in_parts(path, shapes, length, pieces)


def _of_safetensors(path: Path, ignore: Sequence[str]) -> Data:
    from safetensors import safe_open

    with open_tensors(path) as tensors:
        shapes = {name: tensors.shapes[name] for name in _kept(list(tensors), ignore)}

    def pieces(parts: list[slice]) -> Iterator[Rows]:
        with reading(path), safe_open(path, framework="numpy") as file:
            for part in parts:
                yield {name: file.get_slice(name)[part] for name in shapes}

    return _in_parts(path, shapes, _row_count(shapes, {}), pieces)


def _in_parts(
    path: Path,
    shapes: Mapping[str, tuple[int, ...]],
    length: int,
    pieces: Callable[[list[slice]], Iterator[Rows]],
) -> Data:
    (first,) = pieces([slice(0, 1)])
    is_unnamed = all(name.startswith("arr_") for name in shapes)  # As np.savez stores a sequence.
    form: DataForm = "dictionary" if not is_unnamed else "tuple" if len(shapes) > 1 else "array"
    parts = row_batches(length, sum(x.size for x in first.values()), BATCH_ELEMENTS)
    return Data(str(path), form, first, partial(pieces, parts))
