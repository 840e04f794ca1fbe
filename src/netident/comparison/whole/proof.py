"""The record of a randomised test, from which it can be run again."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

import numpy as np

from netident.comparison.checker.documents import read_document, write_document
from netident.comparison.checker.proof import Proof
from netident.comparison.whole.domain import InputValues
from netident.comparison.whole.opening import conclude, open_pair
from netident.display import listed
from netident.errors import InputError
from netident.files import PathLike
from netident.model import Model
from netident.parallel import Progress, silent

FORMAT, VERSION = "netident whole-model proof", 1
_MAX_INPUT_ENTRIES = 1 << 28
"""A replay draws inputs of the shapes that a file names, and this many take 2 GB."""


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeProof:
    """Where and how two whole models were tested. It holds no result: replaying runs every check.

    Attributes:
        shapes: Of the inputs, in each trial. The first is where the test starts.
        values: What each input holds.
        exact: Whether the stored weights were taken as exact.
        hashes: SHA-256 of the two models, when the proof was made from files.
        opener: Turns the files or modules that `compare` takes into models. It is not saved.
    """

    seed: int
    shapes: tuple[Mapping[str, tuple[int, ...]], ...]
    values: Mapping[str, InputValues]
    exact: bool = False
    hashes: tuple[str, str] | None = None
    opener: Callable[[Any, Any], tuple[Model, Model]] | None = field(default=None, repr=False)

    def check(
        self, a: Any, b: Any, *, progress: Progress = silent, device: str | None = None
    ) -> float | None:
        """The smallest change that the test would have seen, or None if these models fail it."""
        if not (hasattr(a, "lower") and hasattr(a, "inputs") and hasattr(b, "inputs")):
            if self.opener is None:
                raise InputError("Replay a saved proof of whole models with compare --replay.")
            a, b = self.opener(a, b)
        # The ranges of whole numbers come from the models again, so that a file cannot narrow them.
        example = {name: _standing_in(self.values[name], x) for name, x in self.shapes[0].items()}
        try:
            opening = open_pair(
                (a, b), example, self.exact, self.seed, device, progress, self._restore
            )
        except InputError:
            return None
        # The test chooses batches of up to three by itself.
        firsts = {shape[0] for own in self.shapes for shape in own.values() if len(shape) > 1}
        opening.pair.batches = [n for n in firsts if n > 3]
        finding = conclude(opening)
        covered = [opening.pair.domain.shapes(sizes) for sizes in finding.sizes]
        holds = finding.reason is None and all(dict(x) in covered for x in self.shapes)
        return finding.sensitivity if holds else None

    def _restore(self, name: str, found: InputValues) -> InputValues:
        recorded = self.values.get(name, found)
        return recorded if recorded.role == found.role == "real" and recorded.second > 0 else found

    def holds_for(self, a: Any, b: Any) -> bool:
        return self.check(a, b) is not None

    def save(self, path: PathLike) -> None:
        fields = {
            "seed": self.seed,
            "exact": self.exact,
            "shapes": self.shapes,
            "values": self.values,
        }
        write_document(path, FORMAT, VERSION, self.hashes, fields)

    @staticmethod
    def load(path: PathLike) -> WholeProof:
        return read_document(path, FORMAT, VERSION, _from_document)

    def __str__(self) -> str:
        shapes = {x: dict.fromkeys(str(own[x]) for own in self.shapes) for x in self.shapes[0]}
        inputs = [f"{name} at {', '.join(own)}" for name, own in shapes.items()]
        return f"a randomised test of every unit, for {listed(inputs, separator='; ')}"


def _standing_in(values: InputValues, shape: tuple[int, ...]) -> np.ndarray:
    """An example that has these values."""
    ends = {"real": [-1.0, 1.0], "whole": values[1:]}.get(values.role, [values.first])
    return np.resize(ends, shape)


def _from_document(document: dict[str, Any]) -> WholeProof:
    values = {
        str(k): InputValues(x[0], float(x[1]), float(x[2])) for k, x in document["values"].items()
    }
    shapes = tuple({k: tuple(x[k]) for k in values} for x in document["shapes"])
    sizes = [n for own in shapes for shape in own.values() for n in shape]
    if not all(type(n) is int and n >= 0 for n in (document["seed"], *sizes)) or not shapes:
        raise ValueError("the seed and the sizes are whole numbers")
    if any(math.prod(shape) > _MAX_INPUT_ENTRIES for own in shapes for shape in own.values()):
        raise ValueError("a shape is too large")
    roles = get_args(get_type_hints(InputValues)["role"])
    if any(x.role not in roles or not math.isfinite(x.first + x.second) for x in values.values()):
        raise ValueError("an input's values are not valid")
    return WholeProof(
        seed=document["seed"], shapes=shapes, values=values, exact=document["exact"] is True
    )


def load_proof(path: PathLike) -> Proof | WholeProof:
    """A proof of either kind."""
    try:
        return WholeProof.load(path)
    except InputError:
        with open(path, "rb") as file:
            if FORMAT.encode() in file.read(256):
                raise
    return Proof.load(path)
