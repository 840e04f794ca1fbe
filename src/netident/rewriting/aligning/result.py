"""The records that `align` returns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from netident import formats
from netident.alignment.dense import Alignment
from netident.arrays import Ints
from netident.display import Drawable, count, one_line
from netident.errors import InputError
from netident.files import PathLike
from netident.scope import Scope, merged, qualified

if TYPE_CHECKING:
    from netident.comparison import Comparison
    from netident.comparison.whole import WholeComparison
    from netident.lineage import Lineage, Relation
    from netident.rewriting.editable import Rewritten

_LISTED_GROUPS = 12


def unproved(check: Comparison | WholeComparison) -> str:
    return (
        "The result could not be shown to be the same function. Below, A is the model as it came, "
        f"and B the result.\n{check.message}"
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelAlignment(Drawable):
    """How B is related to A, and B rearranged. This class itself stands for: it cannot be.

    Attributes:
        check: The comparison of `model` with B. None if nothing was changed.
        obstacle: Why there is no `model`.
        notes: What was left alone, and why.
    """

    picture = "alignment"

    _trace: Callable[[], Lineage] = field(repr=False)
    _rewritten: Rewritten | None = field(default=None, repr=False)
    check: Comparison | WholeComparison | None = field(default=None, repr=False)
    obstacle: str | None = None
    notes: tuple[str, ...] = ()
    scope: tuple[Scope, ...] = ()

    @cached_property
    def lineage(self) -> Lineage:
        """The evidence, where each layer of B came from, and which changed most."""
        return self._trace()

    @property
    def relation(self) -> Relation:
        """Equal to "related" or to "no evidence"."""
        return self.lineage.relation

    @property
    def model(self) -> Any:
        """B in its own architecture and format, rearranged. None if there is an `obstacle`."""
        return None if self._rewritten is None else self._rewritten.model

    def save(self, path: PathLike) -> None:
        """Write `model` in B's own format. Neither B's files nor any folder is ever replaced."""
        if self._rewritten is None:
            raise InputError(f"B was not rearranged. {self.obstacle}")
        self._rewritten.save(path)

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        check = None if self.check is None else self.check.verdict.value
        own = {"check": check, "obstacle": self.obstacle, "notes": self.notes, "scope": self.scope}
        return self.lineage.as_json() | own

    def _summary(self) -> list[str]:
        return []

    def __str__(self) -> str:
        lines = [str(self.lineage), *self._summary()]
        if self.obstacle is not None:
            lines.append(f"B was not rearranged. {self.obstacle}")
        elif self.check is not None:
            lines.append("Checked: the result is EQUIVALENT to B, up to rounding.")
        return qualified("\n".join([*lines, *self.notes]), self.scope)


@dataclass(frozen=True, eq=False, kw_only=True)
class DenseAlignment(ModelAlignment, Alignment):
    """For two dense networks. `model` is `network`, unless B came in a format of its own."""

    @property
    def model(self) -> Any:
        return super().model if self._rewritten or self.obstacle else self.network

    def save(self, path: PathLike) -> None:
        """In B's own format if the name is of that kind, and otherwise as `netident.save` does."""
        if self.obstacle or (self._rewritten and self._rewritten.original.is_own_kind(Path(path))):
            super().save(path)
        else:
            formats.save(self.network, path)

    def as_dict(self) -> dict[str, Any]:
        keys = "distance", "largest_difference", "matched", "partners", "scales"
        return super().as_dict() | {key: getattr(self, key) for key in keys}

    def _summary(self) -> list[str]:
        return self.lines()

    @staticmethod
    def of(found: Alignment, **fields: Any) -> DenseAlignment:
        scope = merged(found.reference.scope, found.original.scope)
        return DenseAlignment(**vars(found), scope=scope, **fields)


class AlignedGroup(NamedTuple):
    """Channels or heads of B that were matched as one set.

    Attributes:
        name: After the first tensor in which they lie.
        partners: For each of A's, its partner's index in B. Those in heads count through all heads.
        flipped, rescaled: How many had a sign, or a scale, moved across them.
        distance: As the whole model's, over the tensors that hold them.
    """

    name: str
    partners: Ints
    flipped: int
    rescaled: int
    distance: float

    @property
    def width(self) -> int:
        return len(self.partners)

    @property
    def moved(self) -> int:
        return int((self.partners != np.arange(self.width)).sum())


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeAlignment(ModelAlignment):
    """For two whole models.

    Attributes:
        distance: `|A - B| / sqrt(|A|^2 + |B|^2)` over the paired tensors, with B rearranged.
        largest_difference: Between an entry of A and the same entry of `model`.
        groups: In running order.
    """

    distance: float
    largest_difference: float
    groups: tuple[AlignedGroup, ...] = field(repr=False)

    def as_dict(self) -> dict[str, Any]:
        groups = [x._asdict() | {"width": x.width, "moved": x.moved} for x in self.groups]
        own = {"distance": self.distance, "largest_difference": self.largest_difference}
        return super().as_dict() | own | {"groups": groups}

    def _summary(self) -> list[str]:
        changed = [x for x in self.groups if x.moved or x.flipped or x.rescaled]
        more = len(changed) - _LISTED_GROUPS
        return [
            f"Rearranged {len(changed):,} of {count(len(self.groups), 'group')} of channels.",
            f"distance                   {self.distance:.3g} (0 for a copy)",
            f"largest weight difference  {self.largest_difference:.3g}",
            *(
                f"{one_line(x.name)}: {x.width} paired, {x.moved} moved, {x.flipped} flipped, "
                f"{x.rescaled} rescaled"
                for x in changed[:_LISTED_GROUPS]
            ),
            *[f"and {count(more, 'more group')}"] * (more > 0),
        ]
