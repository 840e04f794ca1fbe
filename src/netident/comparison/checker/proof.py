"""A proof of equivalence: a neuron mapping that can be saved, loaded and checked again."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args

import numpy as np

from netident.comparison.checker.boxes import Round, tighten
from netident.comparison.checker.overflow import may_overflow
from netident.comparison.checker.replay import fits, is_refuted, loses_an_output, replay, unclip
from netident.comparison.checker.steps import CloneStep, LinearStep, Regime, Step
from netident.comparison.checker.tolerance import Tolerance
from netident.errors import InputError
from netident.files import PathLike, atomic_path
from netident.network import Box, BoxLike, Network, as_box

FORMAT, VERSION = "netident proof", 1
MAX_BYTES = 1 << 28
_Parsed = TypeVar("_Parsed")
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
        looseness: With `atol` and no box, how far apart the weights of clones may be.
        hashes: SHA-256 of the two files, when the proof was made from files.
    """

    steps: tuple[Step, ...]
    swapped: bool = False
    unclipped: bool = False
    box: Box | None = None
    atol: float | None = None
    looseness: float = 0.0
    hashes: tuple[str, str] | None = None

    def arrange(self, a: Network, b: Network) -> tuple[Network, Network]:
        """The two networks whose layers the steps number."""
        first, second = (b, a) if self.swapped else (a, b)
        return (unclip(first), unclip(second)) if self.unclipped else (first, second)

    def check(
        self, a: Network, b: Network, *, box: BoxLike | None = None, timeout: float = 60.0
    ) -> float | None:
        """The bound that the mapping proves for these networks, or None if it proves none.

        Args:
            box: The inputs asked about, on which neither file's arithmetic may overflow.
            timeout: Seconds for bounding a box again. Proofs for all inputs need no limit.
        """
        found = self.judge(a, b, None if box is None else as_box(box, a.n_inputs), timeout)
        return None if found is None else found.bound

    def judge(self, a: Network, b: Network, box: Box | None, timeout: float) -> Round | None:
        """Apply every guard that a verdict of EQUIVALENT rests on."""
        if (a.n_inputs, a.n_outputs) != (b.n_inputs, b.n_outputs):
            return None
        if self.box is not None:
            rounds = self.rounds(a, b, time.monotonic() + timeout)
            return next((each for each in rounds if each.bound <= (self.atol or 0.0)), None)
        if self.atol is None:
            match = replay(*self.arrange(a, b), self.steps, Tolerance.between(a, b))
            if match is None or not match.holds or is_refuted(match, a, b):
                return None
            if match.bound > 0 and loses_an_output(a, b, box):
                return None
        else:
            match = replay(*self.arrange(a, b), self.steps, Tolerance.loose(self.looseness))
            if match is None or not match.bound <= self.atol:
                return None
        if may_overflow(a, box) or may_overflow(b, box):
            return None
        return Round(match.bound, np.empty((0, a.n_inputs)))

    def rounds(self, a: Network, b: Network, deadline: float) -> Iterator[Round]:
        """Ever tighter bounds on the box."""
        first, second = self.arrange(a, b)
        layers = (*first.layers, *second.layers)
        if self.box is None or self.atol is None or len(self.box.low) != a.n_inputs:
            return
        if may_overflow(a, self.box) or may_overflow(b, self.box):
            return
        clones = [step for step in self.steps if isinstance(step, CloneStep) and fits(step, layers)]
        yield from tighten(first, second, clones, self.box, self.atol, deadline)

    def holds_for(self, a: Network, b: Network) -> bool:
        return self.check(a, b) is not None

    def save(self, path: PathLike) -> None:
        document = {
            "format": FORMAT,
            "version": VERSION,
            "sha256": self.hashes,
            "swapped": self.swapped,
            "unclipped": self.unclipped,
            "box": self.box,
            "atol": self.atol,
            "looseness": self.looseness,
            "steps": [step._asdict() for step in self.steps],
        }
        with atomic_path(path) as scratch:
            scratch.write_text(json.dumps(document, default=lambda array: array.tolist()) + "\n")

    @staticmethod
    def load(path: PathLike) -> Proof:
        return read_document(path, FORMAT, VERSION, _from_document)

    def __str__(self) -> str:
        clones = sum(len(step.neurons) for step in self.steps if isinstance(step, CloneStep))
        linear = sum(len(step.neurons) for step in self.steps if isinstance(step, LinearStep))
        return f"{clones} neurons mapped onto others" + (f", {linear} never bend" if linear else "")


def read_document(
    path: PathLike, name: str, version: int, parse: Callable[[dict[str, Any]], _Parsed]
) -> _Parsed:
    """A proof of the format with this name, or an error that says what is wrong with the file."""
    if Path(path).stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MB, which is more than any proof.")
    try:
        document = json.loads(Path(path).read_bytes())
        if (document["format"], document["version"]) != (name, version):
            raise ValueError(f"this netident reads version {version} of {name!r} only")
        return parse(document)
    except (LookupError, AttributeError, TypeError, ValueError, OverflowError, RecursionError) as e:
        raise InputError(
            f"{path} is not a proof that can be read ({type(e).__name__}: {e}). "
            "Write one with compare --proof."
        ) from e


def _from_document(document: dict[str, Any]) -> Proof:
    for key, types in _TYPES.items():
        if type(document[key]) not in types:
            raise ValueError(f"{key} has the wrong type")
    box, hashes, looseness = document["box"], document["sha256"], float(document["looseness"])
    atol = None if document["atol"] is None else float(document["atol"])
    if not (0 <= (atol or 0.0) < math.inf and 0 <= looseness <= 1):
        raise ValueError("atol or looseness is out of range")
    if box is not None and atol is None:
        raise ValueError("a box needs atol")
    if hashes is not None:
        first, second = hashes
        hashes = str(first), str(second)
    return Proof(
        steps=tuple(map(_step, document["steps"])),
        swapped=document["swapped"],
        unclipped=document["unclipped"],
        box=None if box is None else as_box(box, len(box[0]) if len(box) else 0),
        atol=atol,
        looseness=looseness,
        hashes=hashes,
    )


def _step(fields: dict[str, Any]) -> Step:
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
