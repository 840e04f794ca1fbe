"""How many shared units show a common origin. Every threshold of the verdict is here.

Independent runs do learn the same units: under heavy weight decay, 15 of a layer's 16. But they
share few units closely, and few in all. So each grade of closeness has an allowance, a share of
each layer and a number beyond that. Each number is at least twice the most that the
independent runs of `benchmarks/lineage.py` reached when it was set.
"""

from collections.abc import Sequence
from typing import NamedTuple

from netident.lineage.counterparts import LayerMatch


class Grade(NamedTuple):
    """
    Attributes:
        ratio: A unit is shared if its counterpart is at most this many times as far from it as
            the runner-up.
        share: Of a layer's units, this share may be shared by chance or through the data.
        surplus: This many units beyond those shares, over all layers, show a relation.
        layers: They have to lie in this many layers.
    """

    ratio: float
    share: float
    surplus: int
    layers: int = 1

    def shared(self, match: LayerMatch) -> int:
        return int((match.ratios < self.ratio).sum())

    def beyond(self, match: LayerMatch) -> float:
        """The layer's surplus, or 0 if that is small enough to be luck."""
        size, tied = len(match.ratios), 0.0 if is_same(match) else match.tied
        by_chance = max(float((match.controls < self.ratio).mean()), tied)
        surplus = self.shared(match) - max(self.share, by_chance + _CHANCE_MARGIN) * size
        needed = self.surplus / 2 if self.layers > 1 else min(self.surplus / 2, size / 4)
        return surplus if size >= _FEWEST_UNITS and surplus >= needed else 0.0


_CHANCE_MARGIN = 0.25
"""Units of few inputs lie on a curve, where many stand out by chance. Two standard errors of that
share in a layer of 30."""
_FEWEST_UNITS = 6
"""In a narrower layer, most units can have a clear counterpart by luck."""
GRADES = (
    Grade(0.05, 0.4, 8),
    Grade(0.15, 0.5, 10),
    Grade(0.3, 0.5, 14),
    Grade(0.6, 0.5, 20),
    # Converging runs leave some units unshared, and a copy leaves almost none.
    Grade(0.75, 0.8, 6),
    # One wide layer can be a dictionary of the data's features, which any run finds roughly.
    Grade(0.8, 0.5, 40, layers=2),
    Grade(0.9, 0.5, 100, layers=2),
)
NEAR_COPIES = GRADES[:1]
"""What is asked of models whose task leads any run to much the same units."""
_FAINT = Grade(0.95, 0.25, 128, layers=2)
"""Enough to trace one more layer, once the relation is shown."""
_SAME = 1e-3
"""Layers this close differ only by rounding, which may be that of float16."""
FEWEST_SHARED = int(GRADES[0].surplus / (1 - GRADES[0].share)) + 1
"""With fewer hidden units, not even a copy reaches any grade."""


class LineageEvidence(NamedTuple):
    """
    Attributes:
        strength: The surplus of shared units over the one that is needed, at the best grade.
        shared, examined: Units at that grade, in the layers that contribute.
    """

    strength: float
    shared: int
    examined: int
    layers: int


def weigh(
    matches: Sequence[LayerMatch], filters: Sequence[LayerMatch], grades: Sequence[Grade] = GRADES
) -> LineageEvidence:
    """`filters` are first layers that any run may share. They only add to close evidence."""
    found = []
    for grade in grades:
        telling = [match for match in matches if grade.beyond(match)]
        telling = telling if len(telling) >= grade.layers else []
        if telling and grade.layers == 1:
            telling += [match for match in filters if grade.beyond(match)]
        strength = sum(map(grade.beyond, telling)) / grade.surplus
        examined = sum(len(match.ratios) for match in telling)
        found.append(
            LineageEvidence(strength, sum(map(grade.shared, telling)), examined, len(telling))
        )
    return max(found, key=lambda evidence: evidence.strength)


def strength(match: LayerMatch) -> float:
    """What one layer shows by itself, as a multiple of what is needed."""
    return max(grade.beyond(match) / grade.surplus for grade in GRADES)


def is_same(match: LayerMatch) -> bool:
    return match.distance < _SAME


def is_traced(match: LayerMatch) -> bool:
    """Whether, in two related models, one of these layers came from the other."""
    # With one input, any two wide layers lie this close, but their units have no clear partners.
    size = len(match.ratios)
    is_clear = size < _FEWEST_UNITS or GRADES[0].shared(match) >= _CHANCE_MARGIN * size
    untied = match._replace(tied=0.0)  # Ties only matter for whether the models are related.
    return (is_same(match) and is_clear) or any(x.beyond(untied) for x in (*GRADES, _FAINT))


def loosely_shared(match: LayerMatch) -> float:
    """The share of units that have a counterpart at all."""
    return _FAINT.shared(match) / len(match.ratios)
