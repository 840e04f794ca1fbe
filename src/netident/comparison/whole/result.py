"""The record that comparing two whole models returns."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from netident.comparison.verdict import HasVerdict, Verdict
from netident.comparison.whole.explaining import FirstDifference
from netident.comparison.whole.judging import Stage
from netident.comparison.whole.proof import WholeProof
from netident.display import Drawable
from netident.model import Tensors
from netident.scope import Scope, qualified


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeComparison(HasVerdict, Drawable):
    """Whether two whole models compute the same function.

    Attributes:
        message: What was shown, with its scope.
        exact: Always false, and `bound` always infinite: the test is randomised.
        witness: For DIFFERENT, the input, by A's names.
        output: For DIFFERENT, A's name for an output that differs at the witness.
        gap: Its difference there, infinite if the shapes differ or only one is a number.
            Otherwise the largest met on real inputs.
        profile: The mismatch along the depth.
        shapes: Of the inputs, in each trial that passed.
        sensitivity: For EQUIVALENT, the relative change in a typical unit's argument that would
            have been seen in any layer.
        unpaired: The inputs and outputs that only one model has.
        scope: What reading either model left out or assumed.
    """

    picture = "depth"

    verdict: Verdict
    message: str
    notes: tuple[str, ...] = ()
    exact: bool = False
    bound: float = math.inf
    proof: WholeProof | None = field(default=None, repr=False)
    witness: Tensors | None = field(default=None, repr=False)
    output: str | None = None
    gap: float = 0.0
    first_difference: FirstDifference | None = None
    profile: tuple[Stage, ...] = field(default=(), repr=False)
    shapes: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    sensitivity: float | None = None
    unpaired: tuple[str, ...] = ()
    scope: tuple[Scope, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", qualified(self.message, self.scope))

    def as_dict(self) -> dict[str, Any]:
        """For JSON. The witness and the proof have files of their own."""
        plain = ("message", "notes", "exact", "output", "shapes", "sensitivity", "unpaired")
        first = self.first_difference
        return {
            "verdict": self.verdict.value,
            **{key: getattr(self, key) for key in plain},
            "gap": self.gap if math.isfinite(self.gap) else None,
            "first_difference": None if first is None else asdict(first),
            "profile": [
                x._asdict() | ({} if math.isfinite(x.mismatch) else {"mismatch": None})
                for x in self.profile
            ],
        }

    def __str__(self) -> str:
        first = [] if self.first_difference is None else [str(self.first_difference)]
        return "\n".join([self.message, *first, *self.notes])
