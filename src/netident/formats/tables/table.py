"""The `Table` record: named columns, whose faults are reported when they are asked for."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError

MAX_CELLS = 50_000_000
"""400 MB in float64. Parquet can pack far more than that into a small file."""
MAX_COLUMNS = 1_000_000
"""Each column costs a name and an array, far more than a cell does."""
_SHOWN = 5
_WITH_UNIT = re.compile(r"[-+−(]?[$€£¥]? ?[-+−]?\d[\d.,]*([eE][-+]?\d+)?\s?[^\d:]{0,8}")
"""Such as `12.5 kg`, `40%`, `$3.10` and `(7.5)`, but no date, time or code."""


@dataclass(frozen=True, eq=False)
class Table:
    """The cells of a file. `numbers` is the way to them, since it checks what it returns.

    Attributes:
        names: One per column. Without a header they are "1", "2" and so on.
        cells: Shape (rows, columns); NaN where a cell holds no number.
        locate: Says where a row is in the file, such as "line 12".
        quote: The text of the cell at (row, column).
    """

    source: str
    names: tuple[str, ...]
    cells: Floats
    locate: Callable[[int], str]
    quote: Callable[[int, int], str]

    def __post_init__(self) -> None:
        if not self.cells.size:
            raise InputError(f"{self.source} holds no rows of numbers.")

    def __len__(self) -> int:
        return len(self.cells)

    def has(self, name: str) -> bool:
        """Whether a column or an array has this name, in any letter case."""
        key = name.strip().casefold()
        return any(f"{other.casefold()}[".startswith(f"{key}[") for other in self.names)

    def find(self, wanted: str) -> list[int]:
        """The columns meant by a name in any letter case, an array's name, or a position.

        Positions count from 1, and from the end when negative.
        """
        key, folded = wanted.strip().casefold(), [name.casefold() for name in self.names]
        for names, name in ((self.names, wanted), (folded, key)):
            matches = [index for index, other in enumerate(names) if other == name]
            if len(matches) > 1:
                raise InputError(
                    f"{self.source} has {len(matches)} columns called {wanted!r}. "
                    f"Give a position instead, such as {matches[0] + 1}."
                )
            if matches:
                return matches
        if members := [index for index, name in enumerate(folded) if name.startswith(f"{key}[")]:
            return members
        if key.removeprefix("-").isdecimal() and 0 < abs(int(key[:12])) <= len(self.names):
            return [int(key) - 1 if int(key) > 0 else len(self.names) + int(key)]
        listed = ", ".join(map(repr, self.names[:20])) + (", ..." if self.names[20:] else "")
        raise InputError(f"{self.source} has no column {wanted!r}. Its columns are {listed}.")

    def numbered(self, prefix: str, count: int) -> list[int]:
        """The columns `prefix0`, `prefix1` and so on, if the table has exactly `count` of them."""
        names = [name.casefold() for name in self.names]
        found = [name for name in names if name[:1] == prefix and name[1:].isdecimal()]
        wanted = [f"{prefix}{index}" for index in range(count)]
        return [names.index(name) for name in wanted] if sorted(found) == sorted(wanted) else []

    def without_text(self, columns: Sequence[int], option: str = "--ignore") -> list[int]:
        """Those that hold a number. To drop one whose numbers have units would lose an input."""
        kept = [k for k in columns if not np.isnan(self.cells[:, k]).all()]
        for column in sorted({*columns} - {*kept}):
            cells = [self.quote(row, column) for row in range(min(len(self), _SHOWN))]
            if all(map(_WITH_UNIT.fullmatch, cells)):
                raise InputError(
                    f"{self.source}: column {self.names[column]!r} holds numbers with a unit or "
                    f"sign, such as {cells[0]!r}. Remove those, or leave it out with {option}."
                )
        return kept

    def numbers(self, columns: Sequence[int] | None = None, *, answers: bool = False) -> Floats:
        """The (rows, columns) values, or an error that lists the rows with a faulty cell.

        Args:
            answers: Each row answers an input, so none can be deleted, and infinity is an answer.
        """
        chosen = list(range(len(self.names)) if columns is None else columns)
        values = self.cells[:, chosen]
        faulty = np.isnan(values) if answers else ~np.isfinite(values)
        rows = np.flatnonzero(faulty.any(axis=1))
        if not len(rows):
            return values
        faults = [self._fault(int(row), chosen[int(faulty[row].argmax())]) for row in rows[:_SHOWN]]
        if len(rows) > _SHOWN:
            faults.append(f"and {len(rows) - _SHOWN:,} more")
        whole = [self.names[chosen[index]] for index in np.flatnonzero(faulty.all(axis=0))]
        advice = (
            f"Column {whole[0]!r} holds no number at all: leave it out."
            if whole
            else f"Correct {'' if answers else 'or delete '}them."
        )
        raise InputError(
            f"{self.source}: {len(rows):,} row(s) have a missing or non-numeric cell. {advice}\n  "
            + "\n  ".join(faults)
        )

    def _fault(self, row: int, column: int) -> str:
        text = self.quote(row, column)
        found = f"{text[:40]!r} is not a finite number" if text else "the cell is empty"
        return f"{self.locate(row)}, column {self.names[column]!r}: {found}"


def check_size(source: object, cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(
            f"{source} has {cells:,} cells, past the limit of {MAX_CELLS:,}. Use fewer rows."
        )


def positions(count: int) -> tuple[str, ...]:
    """The names of columns that have none."""
    return tuple(str(index + 1) for index in range(count))
