"""Taking channels out of a model, as far as its format can say so."""

import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from netident.model import Program, Weight
from netident.model.coupling import Group
from netident.rewriting.editable import Editable, Rewritten
from netident.rewriting.shrinking.channels import Channels
from netident.rewriting.shrinking.storage import bytes_of

Counts: TypeAlias = Mapping[Group, int]
"""How many channels go from each group, or from each head that it lies in."""
Arrays: TypeAlias = Mapping[Weight, np.ndarray]


class Cutter(ABC):
    """What differs between formats.

    Attributes:
        original: The model as the user gave it, which every result is compared with.
        channels: Of an equal model that is easier to cut, such as one without masks.
        refusal: Why channels stay that the format cannot do without.
    """

    refusal: str

    def __init__(
        self, original: Editable, prepared: Editable, program: Program, rng: np.random.Generator
    ) -> None:
        self.original, self.prepared = original, prepared
        self.channels = Channels(program, prepared.coupling_of(program), prepared.inputs, rng)

    @abstractmethod
    def cut(self, arrays: Arrays, counts: Counts) -> Rewritten:
        """The model with these tensors, and with every size that it states brought up to date."""

    @abstractmethod
    def parameters(self, cut: Rewritten | None) -> int:
        """Of a result, or of the original."""

    def expressible(self, counts: Counts) -> Counts:
        """The most of these that the format can state."""
        return counts

    def together(self, counts: Counts) -> list[Sequence[Group]]:
        """The sets of groups that can only shrink as one."""
        return [[group] for group in counts]

    def repair(self, group: Group, works: Callable[[], bool]) -> bool:
        """Look for another way to cut a group, until `works` says that the result runs."""
        return False

    def is_larger(self, cut: Rewritten) -> bool:
        """Whether the sizes that had to be added outweigh the channels that went."""
        return False

    def finish(self, cut: Rewritten, counts: Counts) -> list[str]:
        """What the user should know about a result that has passed its check."""
        return []


class TensorCutter(Cutter):
    """For a file of tensors alone, whose shapes are all that it says about widths."""

    refusal = "the file states their number elsewhere, or holds objects that cannot be written back"

    def __init__(self, editable: Editable, rng: np.random.Generator) -> None:
        super().__init__(editable, editable, editable.program, rng)

    def cut(self, arrays: Arrays, counts: Counts) -> Rewritten:
        return self.original.rewritten(arrays)

    def parameters(self, cut: Rewritten | None) -> int:
        tensors = self.original.model.weights if cut is None else cut.model.values()
        return sum(math.prod(x.shape) for x in tensors if x.shape)

    def is_larger(self, cut: Rewritten) -> bool:
        source = self.original.side.source
        with tempfile.TemporaryDirectory() as folder:
            cut.write(path := Path(folder, source.name))
            return bytes_of(path) > bytes_of(source)

    def finish(self, cut: Rewritten, counts: Counts) -> list[str]:
        if self.original.side.source.suffix.lower() in (".safetensors", ".npz"):
            return []
        return ["Any state of an optimiser is left out, since it has the old shapes."]
