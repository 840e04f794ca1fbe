"""A comparison without its networks, small enough to send back from a worker."""

from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from netident.arrays import Floats
from netident.comparison import Comparison, Verdict
from netident.comparison.verdict import HasVerdict
from netident.scope import Scope


@dataclass(frozen=True, eq=False, kw_only=True)
class ComparisonSummary(HasVerdict):
    """The fields mean what they do in `Comparison`."""

    verdict: Verdict
    message: str
    notes: tuple[str, ...] = ()
    exact: bool = False
    bound: float = np.inf
    witness: Floats | None = None
    output: int | None = None
    gap: float = 0.0
    margin: float | None = None
    confidence: float | None = None
    classes: tuple[int, int] | None = None
    scope: tuple[Scope, ...] = ()

    @staticmethod
    def of(comparison: Comparison) -> "ComparisonSummary":
        return ComparisonSummary(
            **{field.name: getattr(comparison, field.name) for field in fields(ComparisonSummary)}
        )

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}
