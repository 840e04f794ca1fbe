"""How much of a model a network stands for, so that every verdict on it can say so."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netident.display import listed

ONE_SAMPLE = "for batches of one sample"
NO_SATURATION = "where 8-bit products do not saturate"
_REASONS = {
    ONE_SAMPLE: "Dynamic quantisation takes its steps from the whole batch.",
    NO_SATURATION: "On x86 processors without VNNI, onnxruntime can saturate sums of products with "
    "full-range int8 weights. Quantise with reduce_range=True for those.",
}


@dataclass(frozen=True)
class Scope:
    """Where a network is less than, or a guess at, the model that it was read from.

    Attributes:
        model: The model's path.
        part: What was read, if that is not the whole model.
        left_out: The tensors, nodes or layers that were not read.
        assumed: The wiring that was taken for granted, if the file does not give it.
        condition: How the model must be run for the network to be its function.
    """

    model: str
    part: str | None = None
    left_out: tuple[str, ...] = ()
    assumed: str | None = None
    condition: str | None = None

    @staticmethod
    def from_record(record: Mapping[str, Any]) -> "Scope":
        """The inverse of `dataclasses.asdict`, after a trip through JSON."""
        part, assumed = (None if x is None else str(x) for x in (record["part"], record["assumed"]))
        return Scope(str(record["model"]), part, tuple(map(str, record["left_out"])), assumed)

    def describe(self) -> str:
        sentences = []
        if self.part is not None:
            sentences.append(f"Read only {listed([self.part])}.")
        if self.left_out:
            sentences.append(f"Left out: {listed(self.left_out)}.")
        if self.assumed is not None:
            sentences.append(f"Assumed {listed([self.assumed])}.")
        if self.condition is not None:
            sentences.append(_REASONS[self.condition])
        return " ".join(sentences)


def merged(*scopes: Iterable[Scope]) -> tuple[Scope, ...]:
    return tuple(dict.fromkeys(scope for some in scopes for scope in some))


def qualified(verdict: str, scopes: Sequence[Scope]) -> str:
    """The text with its limits in the first line, and their details straight after it."""
    limits = []
    if any(scope.part is not None for scope in scopes):
        limits.append("covers only part of the model")
    if any(scope.assumed is not None for scope in scopes):
        limits.append("rests on an assumed chain")
    if conditions := dict.fromkeys(x.condition for x in scopes if x.condition is not None):
        limits.append(f"holds {', '.join(conditions)}")
    first, *rest = verdict.split("\n")
    warning = f"This {' and '.join(limits)}."
    if not limits or first.endswith(warning):
        return verdict
    models = defaultdict(list)
    for scope in scopes:
        models[scope.describe()].append(scope.model)
    details = [f"{listed(names, 3)}: {text}" for text, names in models.items()]
    return "\n".join([f"{first.removesuffix('.')}. {warning}", *details, *rest])
