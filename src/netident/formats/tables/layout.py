"""How a text table is written: its separator, its header and its decimal mark.

No library finds the decimal mark, and those that find the header drop the rows that do not fit
their guess. Here every row below the header is data, so that a faulty one is reported.
"""

import csv
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from netident.errors import InputError
from netident.formats.tables.header import SAMPLE_ROWS, Header, Row, take_header
from netident.formats.tables.numerals import DecimalMark, marks_of, vote_on_mark
from netident.formats.tables.separator import find_separator

SAMPLE_CHARACTERS = 1 << 20
"""Room for dozens of rows of thousands of columns."""


class TextLayout(NamedTuple):
    """`decimal` is None until the caller or some cell has settled it."""

    separator: str
    header: Header
    decimal: DecimalMark | None


def find_layout(
    file: Path, text: str, decimal: DecimalMark | None, header: bool | None
) -> TextLayout:
    lines = text[:SAMPLE_CHARACTERS].split("\n")
    separator = find_separator(file, lines[:SAMPLE_ROWS])
    if separator == "," and _is_one_column(file, lines[:SAMPLE_ROWS], decimal):
        separator, decimal = ";", ","
    split = partial(split_rows, text, separator)
    if next(split(), None) is None:
        raise InputError(f"{file} is empty.")
    return TextLayout(separator, take_header(split, header, separator, lines), decimal)


def split_rows(text: str, separator: str, start: int = 1) -> Iterator[Row]:
    """The filled rows, without trailing empty cells. `start` is a line number."""
    reader = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True)
    line = start
    for cells in reader:
        while cells and not cells[-1].strip():
            cells.pop()
        if separator == " " and cells[:1] == ["#"]:
            del cells[0]
        if cells:
            yield Row(line, cells)
        line = reader.line_num + start


def _is_one_column(file: Path, lines: list[str], decimal: DecimalMark | None) -> bool:
    """Whether lines such as `3,14` hold one number each, and not two whole ones."""
    filled = [line.strip() for line in lines if line.strip()]
    first = next((k for k, line in enumerate(filled) if marks_of(line)), len(filled))
    data = [line for line in filled[first:] if re.search(r"\d", line)]
    above = filled[first - 1] if first else None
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


def find_decimal_mark(file: Path, rows: list[Row], separator: str) -> DecimalMark:
    """The mark that the cells call for. Where that is open and would matter, an error."""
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


def _lines(text: str) -> Iterator[str]:
    """Lazily, since most callers want only the first few."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))
