"""Delimited text: finding the separator and the decimal mark."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from netident.errors import InputError
from netident.formats.tables.header import SAMPLE_ROWS, Row, take_header
from netident.formats.tables.numerals import DecimalMark, marks_of, parse_all, vote_on_mark
from netident.formats.tables.table import Table, check_size, positions

MAX_BYTES = 1 << 28
_SEPARATORS = ",;\t| "
_SAMPLE_CELLS, _SAMPLE_CHARACTERS = 50, 1 << 20


def read_text(file: Path, decimal: DecimalMark | None, header: bool | None) -> Table:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is past the limit of {MAX_BYTES >> 20} MB for text. Use Parquet.")
    text = file.read_text(encoding="utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8', Parquet or NumPy.")
    start = text[:_SAMPLE_CHARACTERS]
    separator = max(_SEPARATORS, key=lambda candidate: _plausibility(start, candidate))
    lines = start.split("\n")
    if separator == "," and _is_one_column(file, lines[:SAMPLE_ROWS], decimal):
        separator, decimal = ";", ","
    try:
        rows = list(_split(text, separator))
    except csv.Error as error:
        raise InputError(f"{file} cannot be read as a table: {error}.") from error
    if not rows:
        raise InputError(f"{file} is empty.")
    names, rows = take_header(rows, header, separator, lines)
    check_size(file, len(rows) * len(names))
    for row in rows:
        if len(row.cells) > len(names):
            raise InputError(
                f"{file}, line {row.line}: {len(row.cells)} cells in a table of {len(names)} "
                "columns. Look for a stray separator, or a decimal comma without quotes."
            )
        row.cells.extend([""] * (len(names) - len(row.cells)))
    mark = decimal or _decimal_mark(file, rows, separator)
    columns = list(zip(*(row.cells for row in rows), strict=True))
    kept = [index for index, column in enumerate(columns) if not _is_margin(names, index, column)]
    numbered = positions(len(kept))
    return Table(
        str(file),
        tuple(names[index] or numbered[place] for place, index in enumerate(kept)),
        np.array([parse_all(columns[index], mark) for index in kept]).T,
        locate=lambda row: f"line {rows[row].line}",
        quote=lambda row, column: columns[kept[column]][row].strip(),
    )


def _split(text: str, separator: str) -> Iterator[Row]:
    """The rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if separator == " " and cells[:1] == ["#"]:
            del cells[0]
        if cells:
            yield Row(line, cells)
        line = reader.line_num + 1


def _plausibility(text: str, separator: str) -> tuple[float, int]:
    """The share of the first rows' text that `separator` cuts into numbers, and their count."""
    try:
        rows = list(islice(_split(text, separator), SAMPLE_ROWS))
    except csv.Error:
        return 0.0, 0
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row.cells[:_SAMPLE_CELLS]]
    numbers = [cell for cell in cells if marks_of(cell)]
    return len("".join(numbers)) / max(1, len("".join(cells))), len(numbers)


def _is_one_column(file: Path, lines: list[str], decimal: DecimalMark | None) -> bool:
    """Whether lines such as `3,14` hold one number each, and not two whole ones."""
    filled = [line.strip() for line in lines if line.strip()]
    first = next((k for k, line in enumerate(filled) if marks_of(line)), len(filled))
    data, above = filled[first:], filled[first - 1] if first else None
    if (
        decimal == "."
        or not any("," in line for line in data)
        or not all(re.fullmatch(r"[-+−]?\d+(,\d+)?([eE].*)?", x) for x in data[len(data) // 2 :])
        or (above is not None and len(next(csv.reader([above]))) == 2)
    ):
        return False
    # No whole number is written -0 or 05.
    if decimal == "," or any(re.search(r"^[-−]0,|,0\d", line) for line in data):
        return True
    if above is not None and "," not in above:
        raise InputError(
            f"{file}: below {above[:40]!r}, {data[-1]!r} may be one number with a decimal comma, "
            "or two. Give the decimal mark: --decimal , or --decimal ."
        )
    return False


def _is_margin(names: list[str], index: int, column: tuple[str, ...]) -> bool:
    """Whether a nameless column is empty, or holds the row labels that pandas and R put first."""
    if names[index]:
        return False
    labels = index == 0 and any(names) and all(cell.isdecimal() for cell in column)
    return (labels and len(set(column)) == len(column)) or not "".join(column).strip()


def _decimal_mark(file: Path, rows: list[Row], separator: str) -> DecimalMark:
    if mark := vote_on_mark(cell for row in rows for cell in row.cells):
        return mark
    # Semicolons are the habit of places where 1.234 can mean a thousand and more.
    doubtful = ",." if separator == ";" else ","
    for row in rows:
        for cell in row.cells:
            if any(sign in cell for sign in doubtful) and marks_of(cell):
                raise InputError(
                    f"{file}, line {row.line}: {cell.strip()!r} may have decimals or grouped "
                    "thousands, and no other cell tells which. Give the decimal mark: "
                    "--decimal , or --decimal ."
                )
    return "."
