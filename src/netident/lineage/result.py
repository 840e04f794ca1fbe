"""What is known of two models' common origin."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from netident.answers import truth
from netident.display import Drawable, listed, one_line

_LISTED_LAYERS = 24
_NOTICEABLE = 1e-3
"""A smaller change can be the rounding of float32 arithmetic."""
_AS_MUCH = 0.8
"""Of the largest change. Random inputs do not rank changes more finely."""


class Relation(StrEnum):
    RELATED = "related"
    NO_EVIDENCE = "no evidence"


@dataclass(frozen=True)
class LayerOrigin:
    """One layer of B.

    Attributes:
        source: The layer of A that it came from, or None if that is not shown.
        closest: The layer of A that resembles it most, or None if none can be compared with it.
        share: The share of the narrower layer's units that have a clear counterpart in the other.
        distance: Between counterparts' inputs, from 0 (proportional) to 1 (uncorrelated).
        change: How far `distance` exceeds that of every layer before it that it reads.
    """

    name: str
    source: str | None
    closest: str | None
    share: float
    distance: float
    change: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Lineage(Drawable):
    """Whether two models share an origin. It does not tell which came first.

    Attributes:
        evidence: The shared units beyond what independent runs are allowed, as a multiple of the
            number that is needed. From 1 up the models are related. It is no probability.
        reason: What the verdict rests on.
        layers: B's layers, in running order.
        layers_of_a: The names of A's.
    """

    picture = "lineage"

    relation: Relation
    evidence: float
    reason: str
    layers: tuple[LayerOrigin, ...] = ()
    layers_of_a: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        # No evidence of a shared origin does not show that there is none.
        return truth(self.relation is Relation.RELATED or None, "Test `result.relation`.")

    @property
    def most_changed(self) -> tuple[str, ...]:
        """Up to three layers of B, the most changed first. Empty for a copy, or no evidence."""
        if self.relation is not Relation.RELATED:
            return ()
        ranked = sorted(self.layers, key=lambda layer: -layer.change)[:3]
        most = ranked[0].change
        # An unchanged layer can magnify the distance that it inherits, but seldom doubles it.
        return tuple(
            layer.name
            for layer in ranked
            if layer.change >= max(_NOTICEABLE, most / 4, min(_AS_MUCH * most, layer.distance / 2))
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "relation": self.relation.value,
            "evidence": self.evidence,
            "reason": self.reason,
            "layers": [asdict(layer) for layer in self.layers],
            "most_changed": list(self.most_changed),
        }

    def __str__(self) -> str:
        if self.relation is not Relation.RELATED:
            return (
                f"NO EVIDENCE that B is related to A: {self.reason}.\n"
                "That does not show that they are unrelated."
            )
        lines = [
            f"RELATED: {self.reason}.",
            "One comes from the other, or both from one source: an ancestor, a random seed, "
            "or a teacher copied unit for unit.",
            *self._table(),
        ]
        if self.most_changed:
            lines.append(
                f"Changed most, with the steps that feed them: {listed(self.most_changed)}."
            )
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [("layer of B", "came from", "shared", "distance")]
        for layer in self.layers[:_LISTED_LAYERS]:
            source = one_line(layer.source or "not shown")
            figures = (f"{layer.share:.0%}", f"{layer.distance:.3f}") if layer.closest else "--"
            rows.append((one_line(layer.name), source, figures[0], figures[1]))
        first, second = (max(len(row[k]) for row in rows) for k in (0, 1))
        lines = [f"  {a:{first}}  {b:{second}}  {c:>6}  {d:>8}" for a, b, c, d in rows]
        if rest := self.layers[_LISTED_LAYERS:]:
            traced = sum(layer.source is not None for layer in rest)
            lines.append(f"  and {len(rest)} more, of which {traced} came from a layer of A")
        return lines
