"""Delimited text: finding the separator, the header and the decimal mark."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netident.errors import InputError
from netident.formats.tables.numerals import DecimalMark, marks_of, parse_all, vote_on_mark
from netident.formats.tables.table import Table, check_size, positions

MAX_BYTES = 1 << 28
_SEPARATORS = ",;\t| "
_SAMPLE_ROWS, _SAMPLE_CELLS = 100, 50
_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf", "-", "?"}


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_text(file: Path, decimal: DecimalMark | None, header: bool | None) -> Table:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is past the limit of {MAX_BYTES >> 20} MB for text. Use Parquet.")
    text = file.read_text(encoding="utf-8-sig", errors="backslashreplace")
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8', Parquet or NumPy.")
    separator = max(_SEPARATORS, key=lambda candidate: _plausibility(text, candidate))
    try:
        rows = list(_split(text, separator))
    except csv.Error as error:
        raise InputError(f"{file} cannot be read as a table: {error}.") from error
    if not rows:
        raise InputError(f"{file} is empty.")
    names, rows = _take_header(rows, header)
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


def _split(text: str, separator: str) -> Iterator[_Row]:
    """The rows that are not blank, without their trailing empty cells."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if separator == " " and cells[:1] == ["#"]:
            del cells[0]
        if cells:
            yield _Row(line, cells)
        line = reader.line_num + 1


def _plausibility(text: str, separator: str) -> tuple[float, int]:
    """The share of the first rows' text that `separator` cuts into numbers, and their count."""
    try:
        rows = list(islice(_split(text[: 1 << 20], separator), _SAMPLE_ROWS))
    except csv.Error:
        return 0.0, 0
    cells = [cell for row in rows[len(rows) // 2 :] for cell in row.cells[:_SAMPLE_CELLS]]
    numbers = [cell for cell in cells if marks_of(cell)]
    return len("".join(numbers)) / max(1, len("".join(cells))), len(numbers)


def _take_header(rows: list[_Row], header: bool | None) -> tuple[list[str], list[_Row]]:
    """Column names, blank where there are none, and the rows of data.

    Only a title is skipped: any other row that is not the header counts as data, so that its
    faults are reported.
    """
    sample = rows[:_SAMPLE_ROWS]
    lengths = Counter(len(row.cells) for row in sample[len(sample) // 2 :])
    width = lengths.most_common(1)[0][0]
    numbers = [sum(bool(marks_of(cell)) for cell in row.cells) for row in sample]
    usual = max(1, Counter(numbers[len(sample) // 2 :]).most_common(1)[0][0])
    for index, row in enumerate(sample):
        full = len(row.cells) >= width
        if full and header is not False and (header or _names_columns(row.cells)):
            names = [row.cells[0].removeprefix("#"), *row.cells[1:]]
            return [name.strip() for name in names], rows[index + 1 :]
        if full and numbers[index] >= usual:
            break
    start = next((i for i, row in enumerate(sample) if not _is_title(row.cells, width)), 0)
    return [""] * max(lengths), rows[start:]


def _names_columns(cells: list[str]) -> bool:
    """Whether cells are words, or the labels 0, 1, 2 that pandas gives to nameless columns."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    numerals = [cell for cell in filled if marks_of(cell)]
    words = [cell for cell in filled if not marks_of(cell) and cell.casefold() not in _MISSING]
    if not numerals:
        return 2 * len(words) >= len(cells)
    return len(numerals) > 2 and numerals == [str(index) for index in range(len(numerals))]


def _is_title(cells: list[str], width: int) -> bool:
    first = cells[0].strip()
    if first.startswith("#") and first.casefold() not in _MISSING:
        return True
    return len(cells) < width and not any(map(marks_of, cells)) and first.casefold() not in _MISSING


def _is_margin(names: list[str], index: int, column: tuple[str, ...]) -> bool:
    """Whether a nameless column is empty, or holds the row labels that pandas and R put first."""
    if names[index]:
        return False
    labels = index == 0 and any(names) and all(cell.isdecimal() for cell in column)
    return (labels and len(set(column)) == len(column)) or not "".join(column).strip()


def _decimal_mark(file: Path, rows: list[_Row], separator: str) -> DecimalMark:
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
