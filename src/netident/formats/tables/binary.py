"""Parquet and NumPy tables."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netident.arrays import BATCH_ELEMENTS, Floats, row_batches
from netident.errors import InputError
from netident.formats.tables.arrow import parquet_batches
from netident.formats.tables.table import MAX_COLUMNS, Table, check_size, positions
from netident.parsing import parsing_syntax

_DAMAGE = (
    *(ValueError, EOFError, OSError, MemoryError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def read_parquet(file: Path, cells: int | None) -> Iterator[Table]:
    held: list[dict[str, NDArray[Any]]] = []
    start = 0
    for columns in parquet_batches(file, cells or BATCH_ELEMENTS):
        # pandas stores a shuffled or filtered frame's row labels under this name.
        arrays = {name: x for name, x in columns if not name.startswith("__index_level_")}
        if len(dict(columns)) < len(columns):
            arrays = dict(zip(positions(len(columns)), (x for _, x in columns), strict=True))
        if cells is not None:
            yield _table(file, arrays, start)
        start += len(columns[0][1])
        if cells is None:
            check_size(file, start * len(arrays))
            held.append(arrays)
    if held or not start:
        names = held[0] if held else ()
        yield _table(file, {name: np.ma.concatenate([x[name] for x in held]) for name in names}, 0)


def read_numpy(file: Path, cells: int | None) -> Iterator[Table]:
    """An array's columns; in an archive, the columns of `X` are called `X[0]`, `X[1]`, ..."""
    # Single values in an archive, such as a version, are not columns.
    arrays = {name: array for name, array in _load_arrays(file).items() if array.ndim}
    if (count := sum(math.prod(array.shape[1:]) for array in arrays.values())) > MAX_COLUMNS:
        raise InputError(f"{file} has {count:,} columns, past the limit of {MAX_COLUMNS:,}.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The arrays in {file} differ in their numbers of rows: {lengths}.")
    n_rows = max(lengths.values(), default=0)
    if cells is None:
        check_size(file, n_rows * count)
    for rows in row_batches(n_rows, count, cells) if cells and n_rows else [slice(0, n_rows)]:
        yield _table(file, {name: array[rows] for name, array in arrays.items()}, rows.start)


@parsing_syntax()
def _load_arrays(file: Path) -> dict[str, NDArray[Any]]:
    try:
        if not zipfile.is_zipfile(file):
            return {"": np.asarray(np.lib.format.open_memmap(file, mode="r"))}
        with np.load(file, allow_pickle=False) as archive:
            check_size(file, sum(entry.file_size for entry in archive.zip.infolist()) // 8)
            return {name: np.asarray(archive[name]) for name in archive.files}
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{file} is not a readable NumPy file of numbers: {error}") from error


def _columns(name: str, array: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    if array.dtype.names:
        for field in array.dtype.names:
            yield from _columns(field, array[field])
    elif array.ndim == 1:
        yield name or "1", array
    else:
        flat = array.reshape(len(array), -1)
        count = flat.shape[1]
        names = [f"{name}[{index}]" for index in range(count)] if name else positions(count)
        yield from zip(names, flat.T, strict=True)


def _as_floats(column: NDArray[Any]) -> Floats:
    if column.dtype.kind not in "biuf":
        return np.full(len(column), np.nan)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.ma.filled(column.astype(np.float64), np.nan)


def _table(file: Path, arrays: dict[str, NDArray[Any]], start: int) -> Table:
    columns = [pair for item in arrays.items() if item[1].size for pair in _columns(*item)]

    def quote(row: int, column: int) -> str:
        cell = columns[column][1][row]
        return "" if cell is np.ma.masked else str(cell)

    return Table(
        str(file),
        tuple(name for name, _ in columns),
        np.array([_as_floats(column) for _, column in columns]).T,
        locate=lambda row: f"row {start + row + 1}",
        quote=quote,
    )
