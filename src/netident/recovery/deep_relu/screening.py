"""Facets on no known surface: which are worth tracing, and why the others deviate."""

from dataclasses import dataclass

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.brackets import (
    LONGEST_STEP,
    ORDINARY_SLACK,
    SHORTEST_STEP,
    bracket,
    least_rises,
    read,
    widest_step,
)
from netident.recovery.deep_relu.evidence import Evidence, Posterior
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.surface import project
from netident.recovery.deep_relu.tracing import Deviation
from netident.recovery.deep_relu.view import View, size
from netident.recovery.extremes import dots
from netident.recovery.hinges import Hinges

RAYS = 6
"""A ray meets a neuron of the next layer first about as often as one of the layer before."""
NEVER = 1 << 20
SHORT_OF_LIMIT = 0.9
"""A ray ends at this share of the way to the next known neuron, which leaves room for a bracket."""
NUDGE = 1e-6
"""Over the size of the point: a move that stays in the linear piece, and is above rounding."""
BISECTIONS = 10
"""Each cuts the stretch to a fifth, or ends the search."""
LEAST_PROGRESS = 0.9
"""A stretch that keeps more than this share of its length has no usable brackets."""
ENDS_WITHIN = 3e-3
"""Of the widest step. A surface that merely bends would still be in a bracket this close."""
NARROWING_STEP = 0.1, 1.0
"""Of the widest step, for exact answers and coarse ones: short, to get close to the bend."""
ASIDE = 0.1
"""Of a segment's half length. On the surface itself, kinks are hard to tell apart."""


@dataclass(eq=False)
class PendingSurface:
    """A surface that is not in the partial network.

    Attributes:
        level, next_key: The last try allowed for the neurons below both. Level -1 before any.
        deviation: How that try failed, if it did so at a definite place.
        hits: The predictions that held in that try.
        followed: Whether the place where it deviated has been searched.
        screened: The level at which it last passed `screen`.
        corrections: How often it has had an earlier neuron traced again.
    """

    evidence: Evidence
    level: int = -1
    next_key: int = 0
    deviation: Deviation | None = None
    hits: int = 0
    followed: bool = False
    screened: int = -1
    corrections: int = 0

    def failed(self, level: int, next_key: int, deviation: Deviation | None, hits: int) -> None:
        self.level, self.next_key, self.deviation, self.hits = level, next_key, deviation, hits
        self.followed = False

    def corrected(self) -> None:
        """Make it due again at the same level, as if every known neuron were new."""
        self.corrections, self.deviation, self.next_key = self.corrections + 1, None, 0


def next_levels(partial: PartialNetwork, pending: list[PendingSurface]) -> Ints:
    """For each surface, the lowest level that allows for a neuron which may explain its failure."""
    levels, keys = (
        np.array([[getattr(x, name)] for x in pending]) for name in ("level", "next_key")
    )
    could = (partial.level_of >= levels) | (partial.keys >= keys)
    if deviations := {k: x.deviation for k, x in enumerate(pending) if x.deviation is not None}:
        found, missed = (
            partial.values(np.array(x)) for x in zip(*deviations.values(), strict=True)
        )
        could[list(deviations)] &= found * missed < 0
    lowest = np.where(could, np.maximum(partial.level_of + 1, levels), NEVER).min(1, initial=NEVER)
    # A patchy surface fails no test by being absent, so it would pass at too low a level.
    patchy = np.array([x.evidence.patchy for x in pending])
    lowest = np.where(levels[:, 0] < 0, 0, lowest)
    return np.where(patchy & (lowest < NEVER), partial.depth, lowest)


def screen(
    view: View, base: Hinges, pending: list[PendingSurface]
) -> dict[PendingSurface, tuple[Deviation, int]]:
    """Test, for many facets at once, that each is flat as far as the nearest neuron of `base`.

    Returns:
        For those that are not: where they deviated, and after how many hits.
    """
    failures: dict[PendingSurface, tuple[Deviation, int]] = {}
    for ray in range(RAYS):
        if not (pending := [surface for surface in pending if surface not in failures]):
            break
        facets = [surface.evidence.facet for surface in pending]
        points, normals, point_errors, normal_errors, _ = map(np.array, zip(*facets, strict=True))
        sizes, tangents = size(points), view.ease(points) * view.directions(len(points))
        tangents -= normals * dots(tangents, normals)[:, None]
        tangents /= norm(tangents, axis=1, keepdims=True) + 1e-300
        values, nudge = base.evaluate(points)[0], NUDGE * sizes[:, None]
        closing = (1 - base.evaluate(points + nudge * tangents)[0] / (values + 1e-300)) / nudge
        widest = widest_step(view) * sizes
        limits = [
            1 / closing.max(axis=1, initial=1e-300),
            view.reach(points, tangents),
            2 * sizes * np.sqrt(view.dimension),
            widest / (view.sigmas * normal_errors),
        ]
        distances = SHORT_OF_LIMIT * np.min(limits, axis=0)
        ends = points + distances[:, None] * tangents
        doubts = np.hypot(point_errors, distances * normal_errors)
        doubts = np.hypot(doubts, ORDINARY_SLACK * view.most_slack * size(ends))
        visible = np.minimum(
            least_rises(view, point_errors / sizes), LONGEST_STEP * view.spacing
        ) * size(ends)
        lengths = np.max([visible, 2 * view.sigmas * doubts, SHORTEST_STEP * widest], axis=0)
        walls = view.clearance(ends, normals)
        at = np.flatnonzero(3 * lengths < walls)
        doubts = doubts[at] / lengths[at]
        kinks = locate_kinks(view, ends[at], (lengths[:, None] * normals)[at], doubts)
        displaced = np.abs(kinks.offsets) > view.sigmas * np.hypot(doubts, kinks.errors)
        for index in at[kinks.absent | (kinks.found & displaced)]:
            failures[pending[index]] = Deviation(points[index], ends[index]), ray
    return failures


def narrow_down(fit: Posterior, known: Hinges, deviation: Deviation) -> tuple[Deviation, bool]:
    """Close in on where a surface deviates. Also tell whether it ends there, rather than bends."""
    view, shares = fit.view, np.linspace(0, 1, 6)[1:-1, None]
    absent = False
    for _ in range(BISECTIONS):
        length = norm(deviation.missed - deviation.found) / size(deviation.found)
        if length < (ENDS_WITHIN * widest_step(view) if view.search.exact else view.spacing):
            return deviation, absent and view.search.exact
        starts = deviation.found + shares * (deviation.missed - deviation.found)
        spots, _ = project(view, fit.base.hinges, fit.row(), starts)
        directions = view.ease(spots.points) * spots.normals
        brackets = bracket(
            fit, known, spots, directions, widest_step(view) * view.choose(NARROWING_STEP)
        )
        readings = read(fit, brackets)
        first = min(np.flatnonzero(readings.missed), default=len(brackets.points))
        found = [deviation.found, *brackets.points[:first][readings.hit[:first]]][-1]
        closer = Deviation(found, [*brackets.points, deviation.missed][first])
        if norm(closer.missed - closer.found) > LEAST_PROGRESS * norm(
            deviation.missed - deviation.found
        ):
            break
        deviation, absent = closer, [*readings.absent, absent][first]
        if first < len(brackets.points) and not absent and length < view.spacing:
            break
    return deviation, False


def across(view: View, deviation: Deviation) -> Floats:
    """The ends of a segment across the unknown neuron that made a surface deviate."""
    middle, half = (deviation.found + deviation.missed) / 2, deviation.missed - deviation.found
    half *= max(1.0, view.spacing / 2 * size(middle) / (norm(half) + 1e-300))
    aside = ASIDE * norm(half) * view.directions(2)
    return view.confine(np.stack([middle - half, middle + half]) + aside)
