"""Delimited text, read in blocks of lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TextIO, TypeAlias

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.formats.tables.arrow import parse_columns
from netident.formats.tables.header import SAMPLE_ROWS, Row
from netident.formats.tables.layout import (
    SAMPLE_CHARACTERS,
    TextLayout,
    find_decimal_mark,
    find_layout,
    split_rows,
)
from netident.formats.tables.numerals import DecimalMark, marks_of, parse_all, vote_on_mark
from netident.formats.tables.table import MAX_CELLS, Table, check_size, positions

MAX_BYTES = 1 << 28
"""Text is held whole, and takes several times its size once it is split into cells."""
_CHARACTERS_PER_CELL = 4
"""Few enough that a block of short numbers holds about the cells asked for."""

Column: TypeAlias = Floats | Sequence[str]


def read_text(
    file: Path, decimal: DecimalMark | None, header: bool | None, cells: int | None
) -> Iterator[Table]:
    if cells is None and file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is past the limit of {MAX_BYTES >> 20} MB for text. Use Parquet.")
    size = MAX_BYTES if cells is None else cells * _CHARACTERS_PER_CELL
    try:
        with file.open(encoding="utf-8-sig", errors="backslashreplace") as stream:
            first = stream.read() if cells is None else _read_start(stream, size)
            _check_is_text(file, first)
            reader = _BlockReader(file, find_layout(file, first, decimal, header))
            for block in chain([first], iter(lambda: _read_block(stream, size), "")):
                _check_is_text(file, block)
                if table := reader.read(block):
                    yield table
    except csv.Error as error:
        raise InputError(f"{file} cannot be read as a table: {error}.") from error


def _check_is_text(file: Path, text: str) -> None:
    if "\0" in text:
        raise InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8', Parquet or NumPy.")


def _read_start(stream: TextIO, size: int) -> str:
    """A first block with all that the layout is judged on, so that batches change no reading."""
    text = _read_block(stream, max(size, SAMPLE_CHARACTERS))
    while text.count("\n") <= 2 * SAMPLE_ROWS and (more := _read_block(stream, len(text))):
        text += more
    return text


def _read_block(stream: TextIO, size: int) -> str:
    """Whole lines, and a few more if the last ends inside quotes."""
    lines = [stream.read(size), stream.readline()]
    quotes = sum(line.count('"') for line in lines)
    while quotes % 2 and lines[-1] and len(lines) < SAMPLE_ROWS:
        lines.append(stream.readline())
        quotes += lines[-1].count('"')
    return "".join(lines)


class _BlockReader:
    """Turns consecutive blocks into tables. The first block settles which columns there are."""

    def __init__(self, file: Path, layout: TextLayout) -> None:
        self.file, (self.separator, header, self.mark) = file, layout
        if not header.rows:
            raise InputError(f"{file} holds no rows of numbers.")
        self.names, self.skipped = header.names, int(header.labelled)
        self.sample = [row.cells[self.skipped :] for row in header.rows]
        self.first_line, self.line = header.rows[0].line, 1
        self.kept: list[int] | None = None

    def read(self, block: str) -> Table | None:
        start = max(self.line, self.first_line)
        text = block.split("\n", start - self.line)[-1]
        self.line += block.count("\n")
        rows = cache(lambda: self._rows(text, start))
        columns = self._plain_columns(text)
        if columns is None:
            if not rows():
                return None
            self._settle_mark(rows())
            columns = list(zip(*(row.cells for row in rows()), strict=True))
        if self.kept is None:
            self.kept = [k for k, column in enumerate(columns) if not self._is_margin(k, column)]
        kept, numbered = self.kept, positions(len(self.kept))
        return Table(
            str(self.file),
            tuple(self.names[index] or numbered[place] for place, index in enumerate(kept)),
            np.array([self._numbers(columns[index]) for index in kept]).T,
            locate=lambda row: f"line {rows()[row].line}",
            quote=lambda row, column: rows()[row].cells[kept[column]].strip(),
        )

    def _plain_columns(self, text: str) -> list[Column] | None:
        """The columns by Arrow. None for a block with faults, or with a spreadsheet's dressing."""
        mark = self.mark or vote_on_mark(chain.from_iterable(self.sample))
        if mark == "," and self.separator != "," and "." not in text:
            text = text.replace(",", ".")
        elif mark == "," or (mark is None and self.separator == ";"):
            return None
        if f'{self.separator} "' in text:  # Arrow would take these quotes for text.
            return None
        numeric = [
            bool(marks_of(cell)) and not (index == 0 and self._may_be_labels)
            for index, cell in enumerate(self._padded(self.sample[0])[: len(self.names)])
        ]
        plain = text.replace(f"{self.separator} ", self.separator)
        if plain.count(self.separator) + plain.count("\n") > MAX_CELLS:
            return None
        found = parse_columns(plain, self.separator, [False] * self.skipped + numeric)
        if found is None or not any(numeric) or not len(found[0]):
            return None
        columns: list[Column] = list(found[self.skipped :])
        words = [column for column in columns[self._may_be_labels :] if isinstance(column, list)]
        if any(marks_of(cell) for column in words for cell in set(column)):
            return None
        if self._may_be_labels and not self._is_margin(0, columns[0]):
            return None
        # A row without a number may be blank, and spaces cannot set off an empty cell.
        empty = np.isnan([column for column in columns if isinstance(column, np.ndarray)])
        if empty.all(axis=0).any() or (self.separator == " " and re.search("^ |  ", plain, re.M)):
            return None
        self.mark = mark or ("." if "." in text else None)
        return columns

    def _rows(self, text: str, start: int) -> list[Row]:
        rows = list(split_rows(text, self.separator, start))
        check_size(self.file, len(rows) * len(self.names))
        for row in rows:
            del row.cells[: self.skipped]
            if len(row.cells) > len(self.names):
                raise InputError(
                    f"{self.file}, line {row.line}: {len(row.cells)} cells in a table of "
                    f"{len(self.names)} columns. Look for a stray separator, or a decimal comma "
                    "without quotes."
                )
            row.cells[:] = self._padded(row.cells)
        return rows

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (len(self.names) - len(cells))

    def _settle_mark(self, rows: list[Row]) -> None:
        cells = (cell for row in rows for cell in row.cells)
        if self.mark is None and any(("." in x or "," in x) and marks_of(x) for x in cells):
            self.mark = find_decimal_mark(self.file, rows, self.separator)

    def _numbers(self, column: Column) -> Floats:
        return column if isinstance(column, np.ndarray) else parse_all(column, self.mark or ".")

    @property
    def _may_be_labels(self) -> bool:
        return not self.names[0] and any(self.names)

    def _is_margin(self, index: int, column: Column) -> bool:
        """Whether a nameless column is empty, or holds the row labels of pandas or R."""
        if self.names[index] or isinstance(column, np.ndarray):
            return False
        labels = index == 0 and self._may_be_labels and all(map(str.isdecimal, column))
        return (labels and len(set(column)) == len(column)) or not "".join(column).strip()
