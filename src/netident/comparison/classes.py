"""Which class a model's outputs name, and whether it is sure enough of it to be asked about."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.errors import InputError

OutputKind: TypeAlias = Literal["scores", "probabilities"]
"""Logits and log-probabilities are scores."""


@dataclass(frozen=True, kw_only=True)
class ClassRule:
    """The question that `same_class` asks.

    The class is the first of the highest outputs. A single output names class 1 if it is above
    0, or above 0.5 if it is a probability, and otherwise class 0.

    Attributes:
        margin: Ask only where A's best score leads the next by this much. Probabilities count by
            their logarithms, so it means the same with and without a softmax.
        confidence: Ask only where A gives its class at least this probability. Scores become
            probabilities through a softmax.
        lowest: Whether the class is the lowest output instead.
    """

    margin: float | None = None
    confidence: float | None = None
    lowest: bool = False

    def __post_init__(self) -> None:
        if self.margin is not None and self.confidence is not None:
            raise InputError("Give a margin or a confidence, not both.")
        if self.margin is not None and not 0 <= self.margin < math.inf:
            raise InputError(f"The margin must be finite and not negative, not {self.margin}.")
        if self.confidence is not None and not 0 < self.confidence < 1:
            raise InputError(
                f"The confidence is a probability between 0 and 1, not {self.confidence}."
            )

    @staticmethod
    def of(
        same_class: bool, margin: float | None, confidence: float | None, lowest: bool
    ) -> ClassRule | None:
        """From the options of `compare`."""
        if same_class:
            margin, confidence = (None if x is None else float(x) for x in (margin, confidence))
            return ClassRule(margin=margin, confidence=confidence, lowest=bool(lowest))
        if margin is not None or confidence is not None or lowest:
            raise InputError("--margin, --confidence and --lowest need --same-class.")
        return None

    @property
    def least_lead(self) -> float:
        """The `lead` from which on an input is asked about."""
        if self.confidence is not None:
            return math.log(self.confidence) - math.log1p(-self.confidence)
        return self.margin or 0.0

    def covers(self, other: ClassRule) -> bool:
        """Whether every input that `other` asks about is one that this asks about."""
        is_alike = (self.confidence is None) == (other.confidence is None)
        is_wider = not str(self) or (is_alike and self.least_lead <= other.least_lead)
        return self.lowest == other.lowest and is_wider

    @property
    def flags(self) -> str:
        numbers = {"margin": self.margin, "confidence": self.confidence}
        given = (f" --{name} {x!r}" for name, x in numbers.items() if x is not None)
        return "--same-class" + "".join(given) + " --lowest" * self.lowest

    def scores(self, outputs: Floats, kind: OutputKind = "scores") -> Floats:
        """One column for each class, in which higher is better."""
        if kind == "probabilities":
            outputs = np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs
            outputs = np.log(np.maximum(outputs.astype(np.float64), np.finfo(np.float64).tiny))
        elif outputs.shape[1] == 1:
            outputs = np.hstack([np.zeros_like(outputs), outputs])
        return outputs.astype(np.float64) * (-1 if self.lowest else 1)

    def classes(self, outputs: Floats, kind: OutputKind = "scores") -> Ints:
        return self.scores(outputs, kind).argmax(axis=1)

    def lead(self, scores: Floats, classes: Ints) -> Floats:
        """How far each row's class is ahead: of the next best, or with `confidence` of all the
        others together, which is the log-odds of its probability.
        """
        is_own = np.arange(scores.shape[1]) == classes[:, None]
        others = np.where(is_own, -np.inf, scores)
        pooled = np.maximum if self.confidence is None else np.logaddexp
        return scores[is_own] - pooled.reduce(others, axis=1)

    def is_confident(self, outputs: Floats, kind: OutputKind = "scores") -> Bools:
        scores = self.scores(outputs, kind)
        return self.lead(scores, scores.argmax(axis=1)) >= self.least_lead

    def __str__(self) -> str:
        if self.confidence is not None:
            return f"where A gives its class a probability of at least {self.confidence}"
        return f"where A's class leads by at least {self.margin}" if self.margin else ""
