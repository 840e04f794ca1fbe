"""What a reduction did, in the original network's layer names and positions."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias


class Neuron(NamedTuple):
    layer: int
    name: str
    position: int

    def __str__(self) -> str:
        return f"{self.name}[{self.position}]"

    __repr__ = __str__


def _caveat(exact: bool) -> str:
    return "" if exact else ", up to rounding"


def describe_scale(scale: float) -> str:
    if abs(scale) == 1:
        return "a copy" if scale > 0 else "the opposite"
    return f"a {scale:.6g} times multiple" if scale > 0 else f"a {-scale:.6g} times opposite"


@dataclass(frozen=True)
class MergeClones:
    """The preactivation of `removed` was `scale` times that of `kept`, about the pivot."""

    kept: Neuron
    removed: Neuron
    scale: float
    exact: bool

    def __str__(self) -> str:
        return f"merged {self.removed}, {describe_scale(self.scale)} of {self.kept}{_caveat(self.exact)}"


@dataclass(frozen=True)
class FoldConstant:
    """The neuron's value went into the biases of its readers."""

    removed: Neuron
    value: float
    exact: bool

    def __str__(self) -> str:
        return f"removed {self.removed}, the constant {self.value:.6g}{_caveat(self.exact)}"


@dataclass(frozen=True)
class RemoveDead:
    """No path of non-zero weights led from the neuron to an output."""

    removed: Neuron
    exact: bool

    def __str__(self) -> str:
        return f"removed {self.removed}, which no output depends on{_caveat(self.exact)}"


Step: TypeAlias = MergeClones | FoldConstant | RemoveDead
