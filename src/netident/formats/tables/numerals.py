"""Numbers as spreadsheets write them, with either decimal mark and with grouped thousands."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Literal, TypeAlias

import numpy as np

from netident.arrays import Floats

DecimalMark: TypeAlias = Literal[".", ","]
MARKS: tuple[DecimalMark, ...] = (".", ",")

_GROUPERS = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}
_PATTERNS = {
    mark: re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{groupers}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+−]?\d+)?"
    )
    for mark, groupers in _GROUPERS.items()
}
_TO_PYTHON = {
    mark: str.maketrans({**dict.fromkeys(groupers), mark: ".", "−": "-"})
    for mark, groupers in _GROUPERS.items()
}


def marks_of(cell: str) -> list[DecimalMark]:
    """The decimal marks under which `cell` is a number: none, one or both."""
    return [mark for mark in MARKS if _PATTERNS[mark].fullmatch(cell.strip())]


def parse(cell: str, mark: DecimalMark) -> float:
    """The value of `cell`, or NaN."""
    text = cell.strip()
    return float(text.translate(_TO_PYTHON[mark])) if _PATTERNS[mark].fullmatch(text) else math.nan


def parse_all(cells: Sequence[str], mark: DecimalMark) -> Floats:
    """`parse` on a column, at the speed of NumPy where every cell is plainly written."""
    joined = "".join(cells)
    if "_" not in joined and (mark == "." or "." not in joined):
        try:
            plain = cells if mark == "." else [cell.replace(",", ".") for cell in cells]
            return np.array(plain, dtype=np.float64)
        except ValueError:
            pass
    return np.array([parse(cell, mark) for cell in cells])


def vote_on_mark(cells: Iterable[str], enough: int = 200) -> DecimalMark | None:
    """The mark that most cells call for; None if every cell can be read with both or neither."""
    votes = dict.fromkeys(MARKS, 0)
    for cell in cells:
        if ("." in cell or "," in cell) and len(marks := marks_of(cell)) == 1:
            votes[marks[0]] += 1
            if votes[marks[0]] >= enough:
                break
    return max(MARKS, key=votes.__getitem__) if any(votes.values()) else None
