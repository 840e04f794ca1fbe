"""Telling the title and the column names of a text table from its rows of data."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from netident.errors import InputError
from netident.formats.tables.numerals import marks_of

_WHOLE = re.compile(r"[-+−]?\d+")
SAMPLE_ROWS = 100
"""Enough to get past a title and see the usual row, at a cost that does not grow with the file."""
_MISSING = re.compile(r"na|#?n/a|nan|null|none|-?inf|-|\?|#[a-z/0]+[!?]", re.IGNORECASE)
"""What programs and spreadsheets put in place of a number."""


class Row(NamedTuple):
    """A row's cells without the trailing empty ones, and the line on which it starts."""

    line: int
    cells: list[str]


class Header(NamedTuple):
    """Column names, blank where there are none.

    Attributes:
        rows: The first rows of data.
        labelled: Whether each row starts with a label, above which there is no name.
    """

    names: list[str]
    rows: list[Row]
    labelled: bool = False


def take_header(
    split: Callable[[], Iterator[Row]], header: bool | None, separator: str, lines: list[str]
) -> Header:
    """Only a title is skipped: any other row that is not the header counts as data, so that its
    faults are reported.

    Args:
        split: Gives the rows from the start, of which there is at least one.
        lines: The text of the first lines, which shows how cells were quoted.
    """
    rows = list(islice(split(), SAMPLE_ROWS + 1))
    sample = rows[:SAMPLE_ROWS]
    numbers = [sum(bool(marks_of(cell)) for cell in row.cells) for row in sample]
    lengths = Counter(len(row.cells) for row in sample[len(sample) // 2 :])
    width = lengths.most_common(1)[0][0]
    usual = max(1, Counter(numbers[len(sample) // 2 :]).most_common(1)[0][0])
    # Elsewhere, a long header may name columns that were left empty.
    no_gaps = width == 1 and not lines[min(sample[-1].line, len(lines)) - 1].endswith(separator)
    longest = max(lengths) if no_gaps or separator == " " else None
    full = [
        index
        for index, row in enumerate(sample)
        if len(row.cells) >= width and not _is_title(row.cells, width, longest)
    ]
    first = next((index for index in full if numbers[index] >= usual), len(sample))
    if header is not False:
        named = [k for k in full if k <= first and _names_columns(sample[k].cells)]
        short = 0 < first < len(sample) and not named
        if short and _lacks_a_corner(islice(split(), first - 1, None), separator, lines, header):
            names = [name.strip() for name in rows[first - 1].cells]
            return Header(names, rows[first:], labelled=True)
        if named or (header and full):
            index = _past_titles(named, sample, width) if named else full[0]
            if header is None and _could_be_data(sample[index], sample[index + 1 :]):
                raise InputError(
                    f"line {sample[index].line} counts 0, 1, 2 and so on, and may name the columns "
                    "or be a row of whole numbers like others below. Give --header or --no-header."
                )
            if header is None and width == 1 and _is_faulty_number(sample[index], sample):
                raise InputError(
                    f"line {sample[index].line}, {sample[index].cells[0][:40]!r}, may name the "
                    "column or be a faulty first number. Correct it, or give --header."
                )
            names = [rows[index].cells[0].removeprefix("#"), *rows[index].cells[1:]]
            return Header([name.strip() for name in names], rows[index + 1 :])
    titles = (_is_comment(x.cells) or _is_title(x.cells, width, longest) for x in sample)
    start = next((index for index, title in enumerate(titles) if not title), 0)
    return Header([""] * max(lengths), rows[start:])


def _past_titles(named: list[int], sample: list[Row], width: int) -> int:
    """Of several rows of words, the header. A title shows by the blank line after it, or by its
    length. Above a single column it shows by nothing, and the names come last."""
    fitting = [index for index in named if len(sample[index].cells) == width] or named
    for index in fitting[:-1]:
        is_set_off = sample[index + 1].line > sample[index].line + 1
        # Below a name such as y0, a word is an output that failed.
        is_name = width > 1 or re.fullmatch(r"[xy]\d*", sample[index].cells[0], re.IGNORECASE)
        if is_name and not is_set_off:
            return index
    return fitting[-1]


def _lacks_a_corner(
    rows: Iterator[Row], separator: str, lines: list[str], header: bool | None
) -> bool:
    """Whether names stand above all columns but a first of row labels, as R writes them."""
    above, first = next(rows), next(rows)
    if (
        len(above.cells) != len(first.cells) - 1
        or not above.line + 1 == first.line <= len(lines)
        or _is_comment(above.cells)
    ):
        return False
    names, data = (lines[row.line - 1].strip(" \n") for row in (above, first))
    labels = [row.cells[0].strip() for row in chain([first], rows)]
    if names.endswith(separator) or len(set(labels)) < len(labels):
        return False
    if names.startswith('"') and data.startswith('"') and not data.endswith('"'):
        return True
    if not (header or _names_columns(above.cells)):
        return False
    # One word above a column of whole numbers is more often a title.
    counts = all(map(str.isdecimal, labels)) and (len(above.cells) > 1 or header is True)
    return counts or not any(map(marks_of, labels))


def _is_word(cell: str) -> bool:
    return bool(cell.strip()) and not marks_of(cell) and not _MISSING.fullmatch(cell.strip())


def _names_columns(cells: list[str]) -> bool:
    """Whether cells are words, or the labels 0, 1, 2 that pandas gives to nameless columns."""
    numerals = [cell.strip() for cell in cells if marks_of(cell)]
    if not numerals:
        return 2 * sum(map(_is_word, cells)) >= len(cells)
    return len(numerals) > 2 and numerals == [str(index) for index in range(len(numerals))]


def _could_be_data(labels: Row, below: list[Row]) -> bool:
    """Whether every label is a numeral, above a row or a column that is all whole numbers."""
    whole = [[bool(_WHOLE.fullmatch(cell.strip())) for cell in row.cells] for row in below]
    lines = (*whole, *zip(*whole, strict=False))
    return all(cell.strip().isdecimal() for cell in labels.cells) and any(map(all, lines))


def _is_faulty_number(row: Row, sample: list[Row]) -> bool:
    """Whether a fraction stands apart in this cell, directly above the next row: `about 0.8`."""
    is_set_off = all(other.line != row.line + 1 for other in sample)
    has_fraction = re.search(r"(?<![\w.])\d+[.,]\d+(?![.,]?\d)", row.cells[0])
    return bool(has_fraction) and not is_set_off and not _is_comment(row.cells)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].strip().startswith("#") and _is_word(cells[0])


def _is_title(cells: list[str], width: int, longest: int | None) -> bool:
    if longest is not None and len(cells) > longest:
        return _is_word(cells[0]) and not all(re.fullmatch(r"[xy]\d*", cell) for cell in cells)
    first = cells[0].strip()
    return len(cells) < width and not any(map(marks_of, cells)) and not _MISSING.fullmatch(first)
