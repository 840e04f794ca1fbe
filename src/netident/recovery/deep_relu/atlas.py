"""Collect neurons: find the kinks that no known neuron explains, and trace each one's surface."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.evidence import Evidence
from netident.recovery.deep_relu.measuring import (
    Facet,
    Slope,
    kinks_between,
    measure_facet,
    measure_slope,
)
from netident.recovery.deep_relu.sketch import Neuron, Sketch
from netident.recovery.deep_relu.surface import without_phantoms
from netident.recovery.deep_relu.tracing import Stray, trace
from netident.recovery.deep_relu.view import View, size

MAX_DETOURS = 12
"""Extra segments, across neurons that made a surface stray, for each one studied."""
MAX_TRIES = 10
"""For one facet, over all levels."""


@dataclass(eq=False)
class _Lead:
    """A facet on no known surface. Each try is a level, and the number of neurons below it."""

    facet: Facet
    tries: set[tuple[int, int]] = field(default_factory=set)


class Atlas:
    """The neurons found so far, the evidence for each, and the facets still unexplained.

    Attributes:
        tolerance: The share of a surface's predictions that may fail while it is traced.
    """

    def __init__(self, view: View) -> None:
        self.view, self.tolerance = view, 0.0
        self._adopt([], [])
        self._leads: list[_Lead] = []

    def study(self, corners: Floats) -> None:
        """Follow up the kinks of one segment, which are given in order between its two ends."""
        self._take_leads(corners)
        detours = 0
        while detours < MAX_DETOURS and (attempt := self._next_try()):
            lead, level = attempt
            start = Evidence.of(lead.facet, level, self.sketch)
            outcome = trace(self.view, self.sketch, start, self.tolerance)
            if isinstance(outcome, Evidence):
                self._add(outcome)
            elif outcome and level == len(self.sketch.levels):
                # Every known neuron was allowed for, so an unknown one is to blame.
                detours += 1
                self._take_leads(self._across(outcome))

    def _across(self, stray: Stray) -> Floats:
        """The corners of a segment across the unknown neuron that made a surface stray."""
        ends = np.array([stray.found, stray.missed + 0.3 * (stray.missed - stray.found)])
        # Both ends are close to the surface, on which kinks are hard to tell apart.
        ends += 0.03 * np.linalg.norm(ends[1] - ends[0]) * self.view.directions(2)
        start, end = self.view.confine(ends)
        return kinks_between(self.view, start, end)

    def _take_leads(self, corners: Floats) -> None:
        @cache
        def slope(piece: int) -> Slope | None:
            start, end = corners[piece], corners[piece + 1]
            middle = start + (end - start) * size(start) / (size(start) + size(end))
            reach = np.linalg.norm([start, end] - middle, axis=1).min(initial=size(middle))
            return measure_slope(self.view, middle, 0.02 * float(reach))

        for index in np.flatnonzero(~self._explains(corners[1:-1])):
            if (before := slope(index)) and (after := slope(index + 1)):
                facet = measure_facet(self.view, corners[index + 1], before, after)
                self._leads += [_Lead(facet)] if facet else []

    def _explains(self, points: Floats) -> Bools:
        return _vanishes(self.sketch.values(points), points).sum(axis=1) > 0

    def _next_try(self) -> tuple[_Lead, int] | None:
        """The lowest level comes first, so that a surface never bends at one that is incomplete."""
        points = np.reshape([lead.facet.point for lead in self._leads], (-1, self.view.dimension))
        self._leads = [
            lead
            for lead, explained in zip(self._leads, self._explains(points), strict=True)
            if not explained and len(lead.tries) < MAX_TRIES
        ]
        levels = len(self.sketch.levels) + 1
        for level in range(min(levels, self.view.search.depth or levels)):
            attempt = level, int(np.sum(self.sketch.level_of < level))
            for lead in self._leads:
                if attempt not in lead.tries:
                    lead.tries.add(attempt)
                    return lead, level
        return None

    def _add(self, found: Evidence) -> None:
        sketch, neuron = self.sketch, without_phantoms(self.view, self.sketch, found)
        evidence, neurons, parts = [], [], []
        for old, known in zip([*self.evidence, found], [*self.neurons, neuron], strict=True):
            heights, _ = sketch.evaluate(neuron, old.points, sketch.values(old.points))
            met = old.meeting(heights, found.level)
            evidence.append(met)
            neurons.append(known._replace(bends=np.append(known.bends, 0.0), sides=met.sides))
            parts.append(old is not found and _vanishes(heights[:, None], old.points).mean() > 0.5)
        self._adopt(evidence, neurons)
        # A neuron that rarely switches can be found after the neurons that read it.
        self._retrace(self.sketch.downstream(self.unreached[:, -1]))
        # An earlier neuron may prove to have been only a part of this one.
        self._forget(np.array(parts))

    def _adopt(self, evidence: list[Evidence], neurons: list[Neuron]) -> None:
        self.evidence, self.neurons = evidence, neurons
        self.sketch = Sketch(self.view.dimension, neurons)

    def audit(self) -> None:
        """Test every surface again, and start afresh on those that fail."""
        self._forget(self._retrace(np.ones(self.sketch.count, dtype=bool)))
        for lead in self._leads:
            lead.tries.clear()

    def _retrace(self, chosen: Bools) -> Bools:
        """Test the chosen neurons and try to cross their open hinges; return those that fail."""
        failed = np.zeros_like(chosen)
        for index in sorted(np.flatnonzero(chosen), key=lambda index: self.neurons[index].level):
            outcome = trace(self.view, self.sketch, self.evidence[index], self.tolerance)
            if isinstance(outcome, Evidence):
                self.evidence[index] = outcome
                self.neurons[index] = without_phantoms(self.view, self.sketch, outcome)
                self._adopt(self.evidence, self.neurons)
            else:
                failed[index] = True
        return failed

    def _forget(self, chosen: Bools) -> None:
        """Drop the chosen neurons and those that depend on them, keeping their facets as leads."""
        dropped = self.sketch.downstream(chosen)
        kept = np.flatnonzero(~dropped)
        self._leads += [_Lead(self.evidence[index].facet) for index in np.flatnonzero(dropped)]
        neurons = (self.neurons[index] for index in kept)
        self._adopt(
            [self.evidence[index].keeping(~dropped) for index in kept],
            [old._replace(bends=old.bends[kept], sides=old.sides[kept]) for old in neurons],
        )

    @property
    def unreached(self) -> Bools:
        """For each neuron, the hinges that its surface has not been seen to cross."""
        count = self.sketch.count
        return np.array([e.open for e in self.evidence], dtype=bool).reshape(count, count)

    @property
    def kinks(self) -> Floats:
        return np.vstack([np.empty((0, self.view.dimension)), *(e.points for e in self.evidence)])


def _vanishes(values: Floats, points: Floats) -> Bools:
    return np.abs(values) < 1e-7 * size(points)[:, None]
