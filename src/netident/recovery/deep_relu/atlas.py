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
MAX_TRIES = 10
"""For one facet, over all levels."""


@dataclass(eq=False)
class _Lead:
    """A facet on no known surface. Each try is a level, and the number of neurons below it."""

    facet: Facet
    tries: set[tuple[int, int]] = field(default_factory=set)


class Atlas:
    """The neurons found so far, the evidence for each, and the facets still unexplained."""

    def __init__(self, view: View) -> None:
        self.view, self.tolerance = view, 0.0
        self.evidence: list[Evidence] = []
        self.neurons: list[Neuron] = []
        self.sketch = Sketch(view.dimension, [])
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
            reach = min(np.linalg.norm(middle - start), np.linalg.norm(middle - end), size(middle))
            return measure_slope(self.view, middle, 0.02 * float(reach))

        for index in np.flatnonzero(~self._explains(corners[1:-1])):
            if (before := slope(index)) and (after := slope(index + 1)):
                facet = measure_facet(self.view, corners[index + 1], before, after)
                self._leads += [_Lead(facet)] if facet else []

    def _explains(self, points: Floats) -> Bools:
        return _vanishes(self.sketch.values(points), points).any(axis=1)

    def _next_try(self) -> tuple[_Lead, int] | None:
        """The lowest level comes first, so that a surface never bends at one that is incomplete."""
        points = np.reshape([lead.facet.point for lead in self._leads], (-1, self.view.dimension))
        self._leads = [
            lead
            for lead, explained in zip(self._leads, self._explains(points), strict=True)
            if not explained and len(lead.tries) < MAX_TRIES
        ]
        for level in range(min(len(self.sketch.levels) + 1, self.view.search.depth or 1 << 30)):
            attempt = level, int(np.sum(self.sketch.level_of < level))
            for lead in self._leads:
                if attempt not in lead.tries:
                    lead.tries.add(attempt)
                    return lead, level
        return None

    def _add(self, found: Evidence) -> None:
        neuron = without_phantoms(self.view, self.sketch, found)
        self.evidence.append(found)
        self.neurons.append(neuron)
        heights = [
            self.sketch.evaluate(neuron, old.points, self.sketch.values(old.points))[0]
            for old in self.evidence
        ]
        self.evidence = [
            old.meeting(values, found.level)
            for old, values in zip(self.evidence, heights, strict=True)
        ]
        self.neurons = [
            old._replace(bends=np.append(old.bends, 0.0), sides=evidence.sides)
            for old, evidence in zip(self.neurons, self.evidence, strict=True)
        ]
        self.sketch = Sketch(self.view.dimension, self.neurons)
        # A neuron that rarely switches can be found after the neurons that read it.
        self._retrace(self.sketch.downstream(self.unreached[:, -1]))
        # An earlier neuron may prove to have been only a part of this one.
        parts = np.array(
            [
                _vanishes(values[:, None], old.points[: len(values)]).mean() > 0.5
                for old, values in zip(self.evidence, heights, strict=True)
            ]
        )
        parts[-1] = False
        if parts.any():
            self._forget(parts)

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
                self.sketch = Sketch(self.view.dimension, self.neurons)
            else:
                failed[index] = True
        return failed

    def _forget(self, chosen: Bools) -> None:
        """Drop the chosen neurons and those that depend on them, keeping their facets as leads."""
        dropped = self.sketch.downstream(chosen)
        kept = np.flatnonzero(~dropped)
        self._leads += [_Lead(self.evidence[index].facet) for index in np.flatnonzero(dropped)]
        self.evidence = [self.evidence[index].keeping(~dropped) for index in kept]
        self.neurons = [
            old._replace(bends=old.bends[kept], sides=old.sides[kept])
            for old in (self.neurons[index] for index in kept)
        ]
        self.sketch = Sketch(self.view.dimension, self.neurons)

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
