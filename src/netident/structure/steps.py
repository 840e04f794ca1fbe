"""What a reduction did, in the original network's layer names and positions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from netident.display import count, listed


class Neuron(NamedTuple):
    layer: int
    name: str
    position: int

    def __repr__(self) -> str:
        return f"{self.name}[{self.position}]"


def _caveat(exact: bool) -> str:
    return "" if exact else ", up to rounding"


@dataclass(frozen=True)
class MergeClones:
    """The preactivation of `removed` was `scale` times that of `kept`, about the pivot."""

    kept: Neuron
    removed: Neuron
    scale: float
    exact: bool

    @property
    def kind(self) -> str:
        return "opposite" if self.scale < 0 else "copy" if self.scale == 1 else "scaled"

    @property
    def relation(self) -> str:
        words = {1.0: "a copy of", -1.0: "the opposite of"}
        return (
            f"{words.get(self.scale, f'{self.scale:.7g} times')} {self.kept}{_caveat(self.exact)}"
        )

    def __str__(self) -> str:
        return f"merged {self.removed}, {self.relation}"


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


@dataclass(frozen=True)
class CollectRemainder:
    """The linear terms left by a layer's opposite neurons were put back into the layer.

    Attributes:
        flipped: Neurons turned to face the other way.
        doubled: Neurons that were given an opposite twin.
        pairs: New pairs of opposite neurons.
    """

    layer: str
    flipped: tuple[Neuron, ...]
    doubled: tuple[Neuron, ...]
    pairs: int
    exact: bool

    def __str__(self) -> str:
        parts = [f"flipping {listed(self.flipped)}"] * bool(self.flipped)
        parts += [f"adding the opposite of {listed(self.doubled)}"] * bool(self.doubled)
        parts += [f"adding {count(self.pairs, 'opposite pair')}"] * bool(self.pairs)
        how = f"was restored by {' and '.join(parts)}" if parts else "cancelled"
        return f"the linear term of {self.layer} {how}{_caveat(self.exact)}"


@dataclass(frozen=True)
class RemoveFlat:
    """On the whole box the neuron is within `error` of `value`."""

    removed: Neuron
    value: float
    error: float = 0.0

    def __str__(self) -> str:
        if self.error:
            return f"removed {self.removed}, within {self.error:.2g} of {self.value:.6g} on the box"
        state = f"always {self.value:.6g}" if self.value else "always off"
        return f"removed {self.removed}, {state} on the box"


@dataclass(frozen=True)
class FoldLinear:
    """These neurons are linear on the box. `carriers` new ones pass on what they computed."""

    removed: tuple[Neuron, ...]
    carriers: int

    def __str__(self) -> str:
        target = count(self.carriers, "neuron") if self.carriers else "their readers"
        return f"folded {listed(self.removed)}, linear on the box, into {target}"


@dataclass(frozen=True)
class MergeNear:
    """On the whole box, `kept` stands in for `removed` to within `error`."""

    kept: Neuron
    removed: Neuron
    scale: float
    error: float

    def __str__(self) -> str:
        return f"merged {self.removed} into {self.kept}, within {self.error:.2g} on the box"


Step: TypeAlias = (
    MergeClones | FoldConstant | RemoveDead | CollectRemainder | RemoveFlat | FoldLinear | MergeNear
)


def are_exact(steps: Sequence[Step]) -> bool:
    """Whether no step relied on the rounding of the stored weights."""
    return all(getattr(step, "exact", True) for step in steps)


def as_record(finding: object) -> dict[str, object]:
    """The fields of a step or a finding, with neurons by name."""

    def plain(value: object) -> object:
        if isinstance(value, Neuron):
            return str(value)
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return {name: plain(value) for name, value in vars(finding).items()}
