"""A matrix whose rows differ from one shared row in few entries."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from netident.arrays import Floats, Ints


@dataclass(frozen=True, eq=False)
class ShiftedRows:
    """`count` copies of `base`, with `shifts[k]` added at `(rows[k], axes[k])`.

    The origins of d parallel lines in d inputs take about d numbers this way, in place of d².
    `rows` is sorted, and no place is shifted twice.
    """

    base: Floats
    count: int
    rows: Ints
    axes: Ints
    shifts: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return self.count, len(self.base)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice, /) -> ShiftedRows:
        start, stop, _ = rows.indices(self.count)
        kept = slice(*np.searchsorted(self.rows, [start, stop]))
        return ShiftedRows(
            self.base, stop - start, self.rows[kept] - start, self.axes[kept], self.shifts[kept]
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        dense = np.tile(self.base, (self.count, 1))
        dense[self.rows, self.axes] += self.shifts
        return dense

    def __matmul__(self, matrix: Floats) -> Floats:
        # Summed apart, no term is rounded more often than in a dense product and one addition.
        moves = np.zeros((self.count, matrix.shape[1]))
        np.add.at(moves, self.rows, self.shifts[:, None] * matrix[self.axes])
        return moves + self.base @ matrix

    def entries(self) -> Floats:
        """Every value that occurs in a row, and perhaps some more from `base`."""
        return np.append(self.base, self.base[self.axes] + self.shifts)

    def scaled(self, units: Floats) -> ShiftedRows:
        return replace(self, base=self.base * units, shifts=self.shifts * units[self.axes])

    def term_sizes(self) -> ShiftedRows:
        """The sizes of what `@` adds up, which bound its rounding."""
        return replace(self, base=np.abs(self.base), shifts=np.abs(self.shifts))

    def squares(self) -> ShiftedRows:
        """At least the square of each entry."""
        growth = self.shifts * (2 * self.base[self.axes] + self.shifts)
        return replace(self, base=self.base**2, shifts=np.maximum(growth, 0))
