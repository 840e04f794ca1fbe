"""A proof of equivalence: a neuron mapping that can be saved, loaded and checked again."""

from __future__ import annotations

import math
import time
from collections.abc import Generator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import asdict, dataclass
from types import NoneType
from typing import Any, get_args

import numpy as np

from netident.comparison.checker.box.agreement import Agreement
from netident.comparison.checker.box.branching import MAX_WORK, BoxBound, branch_and_bound, work_of
from netident.comparison.checker.box.gaps import gap_objective
from netident.comparison.checker.box.objective import Objective
from netident.comparison.checker.documents import read_document, write_document
from netident.comparison.checker.lost_digits import part_when_run, with_lost_digits
from netident.comparison.checker.overflow import may_overflow
from netident.comparison.checker.replay import (
    are_identical,
    fits,
    is_refuted,
    loses_an_output,
    replay,
    unclip,
)
from netident.comparison.checker.steps import CloneStep, LinearStep, ProofStep, Regime
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.classes import ClassRule
from netident.comparison.scores import scores_of
from netident.files import PathLike
from netident.network import Box, BoxLike, Network, as_box

FORMAT, VERSION = "netident proof", 2
"""Version 1 had no `same_class`."""
_TYPES: dict[str, tuple[type, ...]] = {
    "steps": (list,),
    "swapped": (bool,),
    "unclipped": (bool,),
    "atol": (int, float, NoneType),
    "looseness": (int, float),
}


@dataclass(frozen=True, eq=False, kw_only=True)
class Proof:
    """Which neurons are clones of which. It holds no weights and no bound: those are re-derived.

    Attributes:
        swapped: Whether the steps number the layers of B before those of A.
        unclipped: Whether they refer to the networks with each clip written as two ReLUs.
        box: For a claim on a box alone, where the steps only guide the bounding.
        atol: For a claim that the bound is within this, and not that the weights match.
        rule: With a box and no `atol`, for the claim that B names A's class.
        looseness: With `atol` and no box, how far apart the weights of clones may be.
        hashes: SHA-256 of the two files, when the proof was made from files.
    """

    steps: tuple[ProofStep, ...]
    swapped: bool = False
    unclipped: bool = False
    box: Box | None = None
    atol: float | None = None
    rule: ClassRule | None = None
    looseness: float = 0.0
    hashes: tuple[str, str] | None = None

    def arrange(self, a: Network, b: Network) -> tuple[Network, Network]:
        """The two networks whose layers the steps number."""
        first, second = (b, a) if self.swapped else (a, b)
        return (unclip(first), unclip(second)) if self.unclipped else (first, second)

    def check(
        self,
        a: Network,
        b: Network,
        *,
        box: BoxLike | None = None,
        timeout: float = 60.0,
        executor: Executor | None = None,
    ) -> float | None:
        """The bound that the mapping proves for these networks, or None if it proves none.

        It applies every guard that a verdict of EQUIVALENT rests on. For a claim on classes, the
        bound is on A's lead wherever they differ.

        Args:
            box: The inputs asked about. The claim must cover them, and neither file's arithmetic
                may overflow on them.
            timeout: Seconds for bounding a box again. Proofs for all inputs need no limit.
        """
        if (a.n_inputs, a.n_outputs) != (b.n_inputs, b.n_outputs):
            return None
        region = None if box is None else as_box(box, a.n_inputs)
        if self.box is not None:
            if region is not None and not self.box.holds(region):
                return None
            with closing(self.rounds(a, b, time.monotonic() + timeout, executor)) as rounds:
                return next((x.bound for x in rounds if self.is_met_by(x.bound)), None)
        bound = self._on_all_inputs(a, b, region)
        if bound is None or may_overflow(a, region) or may_overflow(b, region):
            return None
        return None if part_when_run(a, b, region) else bound

    def _on_all_inputs(self, a: Network, b: Network, box: Box | None) -> float | None:
        if a.is_quantised or b.is_quantised:  # No identity holds between staircases.
            return 0.0 if are_identical(a, b) else None
        if self.atol is not None:
            match = replay(*self.arrange(a, b), self.steps, Tolerance.loose(self.looseness))
            return match.bound if match is not None and match.bound <= self.atol else None
        match = replay(*self.arrange(a, b), self.steps, Tolerance.between(a, b))
        if match is None or not match.holds or is_refuted(match, a, b):
            return None
        return None if match.bound > 0 and loses_an_output(a, b, box) else match.bound

    def is_met_by(self, bound: float) -> bool:
        """Whether a bound from `rounds` proves the claim."""
        return bound <= (self.atol or 0.0) if self.rule is None else bound < self.rule.least_lead

    def rounds(
        self, a: Network, b: Network, deadline: float, executor: Executor | None = None
    ) -> Generator[BoxBound, None, None]:
        """Ever tighter bounds on the box, until the claim is met or the time is up.

        Args:
            deadline: On the clock of `time.monotonic`. The first round is always run.
        """
        if self.box is None or len(self.box.low) != a.n_inputs or work_of(a, b) > MAX_WORK:
            return
        if may_overflow(a, self.box) or may_overflow(b, self.box):
            return
        with np.errstate(all="ignore"):
            objective = self._objective(a, b, self.box)
        if objective is None:
            return
        with closing(branch_and_bound(objective, self.box, executor)) as rounds:
            for latest in rounds:
                yield latest
                if time.monotonic() > deadline:
                    return

    def _objective(self, a: Network, b: Network, box: Box) -> Objective | None:
        a, b = with_lost_digits(a, box), with_lost_digits(b, box)
        first, second = (b, a) if self.swapped else (a, b)
        start, layers = len(first.layers), (*first.layers, *second.layers)
        steps = [
            step._replace(layer=step.layer - start)
            for step in self.steps
            if isinstance(step, CloneStep)
            and fits(step, layers)
            and step.partner_layer < start <= step.layer
        ]
        if self.rule is None:
            return gap_objective(first, second, steps, box, self.atol or 0.0)
        ours, theirs = scores_of(a, self.rule), scores_of(b, self.rule)
        if ours.may_always_tie(self.rule, box) or theirs.may_always_tie(self.rule, box):
            return None
        return Agreement(ours, theirs, steps, self.swapped, self.rule)

    def holds_for(self, a: Network, b: Network) -> bool:
        return self.check(a, b) is not None

    def save(self, path: PathLike) -> None:
        fields = {
            "swapped": self.swapped,
            "unclipped": self.unclipped,
            "box": self.box,
            "atol": self.atol,
            "same_class": self.rule and asdict(self.rule),
            "looseness": self.looseness,
            "steps": [step._asdict() for step in self.steps],
        }
        write_document(path, FORMAT, VERSION, self.hashes, fields)

    @staticmethod
    def load(path: PathLike) -> Proof:
        return read_document(path, FORMAT, VERSION, _from_document)

    def __str__(self) -> str:
        clones = sum(len(step.neurons) for step in self.steps if isinstance(step, CloneStep))
        linear = sum(len(step.neurons) for step in self.steps if isinstance(step, LinearStep))
        return f"{clones} neurons mapped onto others" + (f", {linear} never bend" if linear else "")


def _from_document(document: dict[str, Any]) -> Proof:
    for key, types in _TYPES.items():
        if type(document[key]) not in types:
            raise ValueError(f"{key} has the wrong type")
    box, looseness = document["box"], float(document["looseness"])
    atol = None if document["atol"] is None else float(document["atol"])
    rule = None if document["version"] == 1 else _rule(document["same_class"])
    if not (0 <= (atol or 0.0) < math.inf and 0 <= looseness <= 1):
        raise ValueError("atol or looseness is out of range")
    if (rule is not None) if box is None else (atol is None) == (rule is None):
        raise ValueError("a box needs atol or same_class, and same_class needs a box")
    return Proof(
        steps=tuple(map(_step, document["steps"])),
        swapped=document["swapped"],
        unclipped=document["unclipped"],
        box=None if box is None else as_box(box, len(box[0]) if len(box) else 0),
        atol=atol,
        looseness=looseness,
        rule=rule,
    )


def _rule(fields: dict[str, Any] | None) -> ClassRule | None:
    if fields is None:
        return None
    if type(fields["lowest"]) is not bool:
        raise ValueError("lowest has the wrong type")
    return ClassRule.of(True, fields["margin"], fields["confidence"], fields["lowest"])


def _step(fields: dict[str, Any]) -> ProofStep:
    def whole(key: str, ndim: int) -> Any:
        array = np.asarray(fields[key]).astype(np.intp, casting="safe")
        if array.ndim != ndim:
            raise ValueError(f"{key} has the wrong shape")
        return array if ndim else int(array)

    if "regime" not in fields:
        scales = np.asarray(fields["scales"], dtype=np.float64)
        partners = whole("partner_layer", 0), whole("partners", 1)
        return CloneStep(whole("layer", 0), whole("neurons", 1), *partners, scales)
    if fields["regime"] not in get_args(Regime):
        raise ValueError("a regime is constant, left or right")
    return LinearStep(whole("layer", 0), whole("neurons", 1), fields["regime"])
