"""The record that comparing on data returns."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from netident.arrays import Floats
from netident.comparison.verdict import HasVerdict, Verdict
from netident.display import Drawable, one_line
from netident.scope import Scope, qualified

_SHOWN_LAYERS = 5


@dataclass(frozen=True)
class RowGap:
    """
    Attributes:
        row: Counted from 0, among the rows of the data.
        gap: The largest over its outputs. Infinite where only one model has a NaN.
        classes: In A and in B.
    """

    row: int
    gap: float
    classes: tuple[int, int] | None = None

    def __str__(self) -> str:
        a, b = self.classes or (0, 0)
        return f"{self.row} (gap {self.gap:.3g}{f', class {a} in A and {b} in B' * (a != b)})"


@dataclass(frozen=True)
class LayerError:
    """What one layer adds to the gap, measured on the worst rows.

    Attributes:
        a: Its name in A, or the first and last of several that could not be told apart.
        b: Its name in B.
        error: How far its output differs when both get the same input, relative to its size.
        share: Of the gap at the models' output, to first order. None if that does not add up.
    """

    a: str
    b: str
    error: float
    share: float | None

    def __str__(self) -> str:
        share = "" if self.share is None else f"{self.share:5.0%} of the gap, "
        other = "" if self.a == self.b else f" ({one_line(self.b)} in B)"
        return f"{share}relative error {self.error:.1e}: {one_line(self.a)}{other}"


@dataclass(frozen=True, eq=False, kw_only=True)
class DataComparison(HasVerdict, Drawable):
    """How two models compare on the given rows. It says nothing of other inputs.

    Attributes:
        message: The verdict, with its scope.
        notes: The figures in words, and how the models were run.
        exact: Whether all outputs were compared in full, and were identical.
        rows: How many were run.
        gap: The largest over all rows and outputs. It is in `output`.
        typical_gap: The median over the rows of each one's largest.
        gaps: Each row's largest.
        agreement: The share of predictions with the same top class, if an output has classes.
            Of several such outputs, the lowest.
        nan_rows: How many rows have a NaN among the outputs of A, and of B.
        failures: How many rows fail what was asked.
        worst_rows: Those that fail come first.
        layers: Those that add error, the most first.
        witness: For DIFFERENT, the worst row, as a batch of one in the form of the data.
    """

    picture = "data"

    verdict: Verdict
    message: str
    notes: tuple[str, ...] = ()
    exact: bool = False
    rows: int
    gap: float
    typical_gap: float
    output: str
    gaps: Floats = field(repr=False)
    agreement: float | None = None
    nan_rows: tuple[int, int] = (0, 0)
    failures: int = 0
    worst_rows: tuple[RowGap, ...] = ()
    layers: tuple[LayerError, ...] = field(default=(), repr=False)
    witness: Any = field(default=None, repr=False)
    scope: tuple[Scope, ...] = ()

    # What the other kinds of comparison have. Running some rows proves no bound.
    bound = math.inf
    proof = None
    first_difference = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", qualified(self.message, self.scope))

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        plain = ("message", "notes", "exact", "rows", "gap", "typical_gap", "output", "agreement")
        return {
            "verdict": self.verdict.value,
            "covers": "these rows only",
            **{key: getattr(self, key) for key in (*plain, "nan_rows", "failures")},
            "worst_rows": [asdict(x) for x in self.worst_rows],
            "layers": [asdict(x) for x in self.layers],
        }

    def __str__(self) -> str:
        lines = [self.message, *self.notes]
        if self.worst_rows:
            lines.append(f"Worst rows, counted from 0: {', '.join(map(str, self.worst_rows))}.")
        if self.layers:
            lines.append("Layers that add the most error on those rows:")
            lines += [f"  {layer}" for layer in self.layers[:_SHOWN_LAYERS]]
        return "\n".join(lines)
