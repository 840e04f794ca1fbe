"""The calls into Arrow, which parses both delimited text and Parquet.

It is half the size of DuckDB, whose sniffer takes a faulty first row for a header or drops it.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Floats
from netident.errors import InputError

_PARQUET_MAGIC = b"PAR1"


def parse_columns(
    text: str, separator: str, numeric: Sequence[bool]
) -> list[Floats | list[str]] | None:
    """Numbers for the `numeric` columns, with NaN where empty, and text for the others.

    None unless each row has all its cells, and each number is written as programs write them.
    """
    from arro3.core import DataType, Field, Schema
    from arro3.io import read_csv

    types = (DataType.float64() if is_numeric else DataType.string() for is_numeric in numeric)
    schema = Schema([Field(str(index), kind) for index, kind in enumerate(types)])
    try:
        source = io.BytesIO(text.encode())
        table = read_csv(source, schema, has_header=False, delimiter=separator).read_all()
    except Exception:  # The library has no narrower class.
        return None
    return [
        _floats(column) if is_numeric else [cell or "" for cell in column.to_pylist()]
        for column, is_numeric in zip(table.columns, numeric, strict=True)
    ]


def parquet_batches(file: Path, cells: int) -> Iterator[list[tuple[str, NDArray[Any]]]]:
    """The named columns of consecutive rows. Empty cells are masked."""
    from arro3.io import read_parquet

    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - len(_PARQUET_MAGIC)))
        # The library would also say this, but on standard error and with a Rust backtrace.
        if stream.read() != _PARQUET_MAGIC:
            raise InputError(f"{file} is not a readable Parquet file: it does not end like one.")
    try:
        names = read_parquet(file).schema.names
        for batch in read_parquet(file, batch_size=max(1, cells // max(1, len(names)))):
            yield list(zip(names, map(_values, batch.columns), strict=True))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # A damaged footer is a Rust panic, which is no `Exception`.
        raise InputError(f"{file} is not a readable Parquet file: {error}") from error


def _floats(column: Any) -> Floats:
    return np.array(column.to_pylist() if column.null_count else column.to_numpy(), np.float64)


def _values(column: Any) -> NDArray[Any]:
    from arro3.core import DataType

    kind = column.type.value_type if DataType.is_dictionary(column.type) else column.type
    if DataType.is_numeric(kind) or DataType.is_boolean(kind):
        numbers = column.cast(DataType.float64())
        if not numbers.null_count:
            return _floats(numbers)
        return np.ma.masked_array(_floats(numbers), [x is None for x in numbers.to_pylist()])
    try:
        texts = column.cast(DataType.string()).to_pylist()
    except Exception:  # Such as structures. The text only serves to quote a cell in an error.
        texts = [str(kind).strip()] * len(column)
    return np.array([text or "" for text in texts], object)
