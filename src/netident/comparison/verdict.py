"""The record that `compare` returns."""

from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from netident.alignment.dense import align_quickly
from netident.arrays import DEFAULT_SEED, Floats
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.steps import ProofStep
from netident.comparison.classes import ClassRule
from netident.comparison.mapping.partial import Orphan
from netident.display import Drawable, describe_point
from netident.network import Box, Network, as_box
from netident.scope import Scope, merged, qualified

_NEAR_COPY = 1e-4
"""Between other layouts, only weights that agree to four digits make a difference worth naming."""
_SAMPLES = 100
"""For `sampled_gap`, which is only reported, and must not slow a proof down."""
_LOOSE = 30
"""A bound this far above the sampled gap would mislead if it stood alone."""


class Verdict(StrEnum):
    EQUIVALENT = "equivalent"
    """The gap is proved to be within `bound`."""
    DIFFERENT = "different"
    """`witness` was replayed on both networks."""
    UNDECIDED = "undecided"
    """Neither was shown."""


class HasVerdict:
    def __bool__(self) -> bool:
        raise TypeError(
            "A comparison has three answers, so it is neither true nor false. "
            "Test `result.verdict is Verdict.EQUIVALENT`."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Comparison(HasVerdict, Drawable):
    """Whether A and B compute the same function.

    Attributes:
        message: What was shown, in a sentence or two.
        notes: How the weights differ, in the networks' own layer names.
        exact: Whether they were proved equal with no error at all.
        bound: Proved for every output: `|A(x) - B(x)| <= bound * max(1, |x|_inf)` on all inputs,
            or `<= bound` on the box if one was given. Infinite when nothing was proved.
        proof: For EQUIVALENT, the neuron mapping.
        witness: For DIFFERENT, the input, of shape (n_inputs,) or in the form of `example`.
        row: The witness as a network takes it, of shape (n_inputs,).
        output: For DIFFERENT, the index of an output that differs at the witness.
        gap: Its difference there. For UNDECIDED, the largest met, in the form of `bound`.
        rule: The question, if it was about classes. EQUIVALENT then says nothing of `bound`.
        margin, confidence: For such a question, the least that was proved to be enough: the
            classes agree wherever A is surer than this. The one that was not asked for is None.
        classes: At its witness, A's class and B's.
        orphans: The neurons that have no partner.
        pairing: What was matched, for DIFFERENT and UNDECIDED. It proves nothing.
    """

    picture = "comparison"

    verdict: Verdict
    message: str
    notes: tuple[str, ...] = ()
    exact: bool = False
    bound: float = np.inf
    proof: Proof | None = field(default=None, repr=False)
    witness: Any = None
    row: Floats | None = field(default=None, repr=False)
    output: int | None = None
    gap: float = 0.0
    rule: ClassRule | None = None
    margin: float | None = None
    confidence: float | None = None
    classes: tuple[int, int] | None = None
    box: Box | None = field(default=None, repr=False)
    orphans: tuple[Orphan, ...] = field(default=(), repr=False)
    pairing: tuple[ProofStep, ...] = field(default=(), repr=False)
    networks: tuple[Network, Network] = field(repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", qualified(self.message, self.scope))
        if self.row is None or self.witness is None:
            object.__setattr__(self, "row", self.witness)

    @property
    def first_difference(self) -> None:
        """Whole models have one. For networks, `orphans` and `notes` say where they part."""

    @property
    def scope(self) -> tuple[Scope, ...]:
        """What reading either model left out or assumed. The verdict reaches no further."""
        return merged(*(network.scope for network in self.networks))

    @cached_property
    def weight_difference(self) -> float | None:
        """The largest between partners once B is aligned to A. None where the figure would say
        nothing: after an exact proof, or between layouts that differ too much or are very wide.
        """
        a, b = self.networks
        same_layout = a.widths == b.widths
        is_settled = self.exact or (self.verdict is Verdict.EQUIVALENT and not same_layout)
        is_beside_the_point = self.rule is not None or a.is_quantised or b.is_quantised
        alignment = None if is_settled or is_beside_the_point else align_quickly(a, b)
        if alignment is None:
            return None
        difference = alignment.largest_difference
        return difference if same_layout or 0 < difference < _NEAR_COPY else None

    @cached_property
    def sampled_gap(self) -> float:
        """The largest on random inputs, in the form of `bound`. It proves nothing."""
        (a, b), rng = self.networks, np.random.default_rng(DEFAULT_SEED)
        points = (self.box or as_box((-1, 1), a.n_inputs)).sample(_SAMPLES, rng)
        with np.errstate(all="ignore"):
            return float(np.abs(a(points) - b(points)).max(initial=0.0))

    def __str__(self) -> str:
        lines = [self.message, *self.notes]
        if (
            self.verdict is Verdict.EQUIVALENT
            and np.inf > self.bound > _LOOSE * self.sampled_gap > 0
        ):
            lines.insert(
                1,
                f"That is a proved worst case. On {_SAMPLES} random inputs in "
                f"{'the box' if self.box else '[-1, 1]'}, the largest gap is "
                f"{self.sampled_gap:.2g}.",
            )
        if (difference := self.weight_difference) is not None:
            lines.append(f"Largest weight difference after aligning: {difference:.2g}.")
        if self.row is not None:
            lines.append(f"Witness: {describe_point(self.row)}")
        return "\n".join(lines)
