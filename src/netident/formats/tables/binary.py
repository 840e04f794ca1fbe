"""Parquet and NumPy tables."""

import glob
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Floats
from netident.errors import InputError
from netident.formats.tables.table import MAX_COLUMNS, Table, check_size, positions

_DAMAGE = (
    *(ValueError, EOFError, OSError, MemoryError, RuntimeError, SyntaxError, TypeError),
    *(zipfile.BadZipFile, zlib.error, tokenize.TokenError),
)


def read_parquet(file: Path) -> Table:
    import duckdb

    try:
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
            relation = database.read_parquet(glob.escape(str(file.resolve())))
            check_size(file, math.prod(relation.shape))
            arrays = relation.fetchnumpy()
    except (duckdb.Error, UnicodeError) as error:
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error
    # pandas stores a shuffled or filtered frame's row labels under this name.
    return _table(file, {k: v for k, v in arrays.items() if not k.startswith("__index_level_")})


def read_numpy(file: Path) -> Table:
    """An array's columns; in an archive, the columns of `X` are called `X[0]`, `X[1]`, ..."""
    try:
        if not zipfile.is_zipfile(file):
            arrays = {"": np.asarray(np.lib.format.open_memmap(file, mode="r"))}
        else:
            with np.load(file, allow_pickle=False) as archive:
                check_size(file, sum(entry.file_size for entry in archive.zip.infolist()) // 8)
                arrays = {name: np.asarray(archive[name]) for name in archive.files}
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{file} is not a readable NumPy file of numbers: {error}") from error
    return _table(file, arrays)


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


def _table(file: Path, arrays: dict[str, NDArray[Any]]) -> Table:
    # Single values in an archive, such as a version, are not columns.
    arrays = {name: array for name, array in arrays.items() if array.ndim}
    check_size(file, sum(array.size for array in arrays.values()))
    if (count := sum(math.prod(array.shape[1:]) for array in arrays.values())) > MAX_COLUMNS:
        raise InputError(f"{file} has {count:,} columns, past the limit of {MAX_COLUMNS:,}.")
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The arrays in {file} differ in their numbers of rows: {lengths}.")
    columns = [pair for item in arrays.items() if item[1].size for pair in _columns(*item)]

    def quote(row: int, column: int) -> str:
        cell = columns[column][1][row]
        return "" if cell is np.ma.masked else str(cell)

    return Table(
        str(file),
        tuple(name for name, _ in columns),
        np.array([_as_floats(column) for _, column in columns]).T,
        locate=lambda row: f"row {row + 1}",
        quote=quote,
    )
