"""Tables of numbers: CSV, TSV, Parquet and NumPy files."""

from pathlib import Path

from netident.errors import InputError
from netident.files import PathLike
from netident.formats.tables.binary import read_numpy, read_parquet
from netident.formats.tables.numerals import DecimalMark
from netident.formats.tables.table import Table
from netident.formats.tables.text import read_text

__all__ = ["DecimalMark", "Table", "read_table"]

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
    file = Path(path)
    if not file.is_file():
        raise InputError(f"There is no file {file}.")
    reader = _BINARY_READERS.get(file.suffix.lower())
    return reader(file) if reader else read_text(file, decimal, header)
