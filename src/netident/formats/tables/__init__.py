"""Tables of numbers: CSV, TSV, Parquet and NumPy files."""

from collections.abc import Iterator
from pathlib import Path

from netident.arrays import BATCH_ELEMENTS
from netident.errors import InputError
from netident.files import PathLike
from netident.formats.tables.binary import read_numpy, read_parquet
from netident.formats.tables.numerals import DecimalMark
from netident.formats.tables.table import Table
from netident.formats.tables.text import read_text

__all__ = ["DecimalMark", "Table", "read_batches", "read_table"]

_BINARY_READERS = {
    ".npy": read_numpy,
    ".npz": read_numpy,
    ".parquet": read_parquet,
    ".pq": read_parquet,
}


def read_table(
    path: PathLike, *, decimal: DecimalMark | None = None, header: bool | None = None
) -> Table:
    """Read a table. Files that end in neither .parquet, .npy nor .npz are delimited text.

    Args:
        decimal: The decimal mark of a text file, for when its numbers leave that open.
        header: Whether a text file has column names, for when those look like numbers.
    """
    (table,) = read_batches(path, decimal=decimal, header=header, cells=None)
    return table


def read_batches(
    path: PathLike,
    *,
    decimal: DecimalMark | None = None,
    header: bool | None = None,
    cells: int | None = BATCH_ELEMENTS,
) -> Iterator[Table]:
    """Read a table of any length as consecutive tables with the same columns.

    `Table.locate` counts from the start of the file. An `.npz` archive is unpacked whole.

    Args:
        cells: About how many cells a batch holds. None reads all in one, up to `MAX_CELLS`.
    """
    file = Path(path)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    reader = _BINARY_READERS.get(file.suffix.lower())
    return reader(file, cells) if reader else read_text(file, decimal, header, cells)
