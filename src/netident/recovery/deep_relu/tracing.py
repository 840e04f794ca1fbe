"""Grow one facet into a whole neuron, by following its surface across the known neurons.

Crossing a neuron brings in one unknown, its hinge's coefficient, so one kink located just beyond
the crossing measures it. The surface is then predicted far into the new territory and located
there too. That gains digits, and it is a test: a surface that also bends at a neuron not yet
known is not where it was predicted.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints
from netident.recovery.deep_relu.evidence import WELL_BEYOND, Evidence, Fit
from netident.recovery.deep_relu.measuring import SIGNIFICANT, Kinks, locate_kinks
from netident.recovery.deep_relu.sketch import Sketch, dots
from netident.recovery.deep_relu.surface import Crossings, project, scatter
from netident.recovery.deep_relu.view import View, size

# Lengths, over the size of the point.
BRACKET = 1e-5
WIDEST_BRACKET = 1e-3
CROSSING_DEPTH = 1e-5
CROSSING_BRACKET = 3e-4
ROUGH = 1e-10
"""While hinges are being crossed, a surface need be known no better than this."""

SPOT_CHECKS = 3
ENOUGH_HITS = 12
MAX_ROUNDS = 80
PATIENCE = 3
"""Rounds without a crossing, after which the open hinges count as out of the surface's reach."""

LONG_RUN = 6
"""Hits per miss that make a failure worth following up."""


class Stray(NamedTuple):
    """A surface that held for long and then strayed: an unknown neuron lies between the points."""

    found: Floats
    missed: Floats


def trace(
    view: View, sketch: Sketch, evidence: Evidence, tolerance: float
) -> Evidence | Stray | None:
    """Evidence that covers the whole surface, if the known neurons explain it.

    Args:
        tolerance: The share of predictions that may fail. In a sparse network a neuron has no
            effect, and so no kink, where the few neurons that read it are off.
    """
    return _Tracer(view, sketch, evidence, tolerance).run()


class _Tracer:
    def __init__(self, view: View, sketch: Sketch, evidence: Evidence, tolerance: float) -> None:
        self.view, self.sketch, self.evidence, self.tolerance = view, sketch, evidence, tolerance
        self.hits = 0
        self.misses = np.empty((0, view.dimension))

    @property
    def refuted(self) -> bool:
        return len(self.misses) > self.tolerance * (self.hits + len(self.misses))

    def run(self) -> Evidence | Stray | None:
        idle = 0
        for _ in range(MAX_ROUNDS):
            was_open, fit = self.evidence.open.sum(), self.evidence.fit(self.sketch)
            starts = scatter(self.view, self.evidence.points, 100 + 2 * len(fit.root))
            pool, _ = project(self.view, self.sketch, fit.neuron, starts)
            self._leap(fit, pool)
            pool = pool[~self.evidence.beyond(self.sketch.values(pool)).any(axis=1)]
            covered = idle >= PATIENCE or not self.evidence.open.any()
            goal = 5 * fit.neuron.error if covered else max(ROUGH, 30 * fit.neuron.error)
            precise = self._confirm(fit, pool, goal, spot_check=covered or not idle)
            if self.refuted:
                return self._stray()
            if self.evidence.open.any():
                self._cross(np.vstack([pool, self.evidence.points]))
            idle = 0 if self.evidence.open.sum() < was_open else idle + 1
            settled = precise and self.hits >= ENOUGH_HITS
            if covered and idle and (settled or idle > 2 * PATIENCE):
                return self.evidence.pruned(self.sketch) if self.hits >= SPOT_CHECKS else None
        return None

    def _stray(self) -> Stray | None:
        if self.hits < LONG_RUN * len(self.misses):
            return None
        points, missed = self.evidence.points, self.misses[0]
        return Stray(points[norm(points - missed, axis=1).argmin()], missed)

    def _leap(self, fit: Fit, pool: Floats) -> None:
        """Try the guess that open hinges are zero: one hit clears all that it lies beyond."""
        values = self.sketch.values(pool)
        sure = norm(fit.spread(pool, values), axis=1) < 100 * ROUGH
        shallow = np.abs(values) < WELL_BEYOND * size(pool)[:, None]
        while self.evidence.open.any():
            beyond = self.evidence.beyond(values)
            usable = sure & beyond.any(axis=1) & ~(beyond & shallow).any(axis=1)
            kinks, _ = self._test(fit, pool[usable][-8:], lambda _: np.array([-1]))
            if not len(kinks):
                return
            passed = self.evidence.beyond(self.sketch.values(kinks))[0]
            self.evidence = replace(self.evidence, open=self.evidence.open & ~passed)
            if not passed.any():
                return

    def _confirm(self, fit: Fit, pool: Floats, goal: float, *, spot_check: bool) -> bool:
        """Locate the surface where the fit is least sure; true if it was nearly sure enough."""
        from scipy.linalg import qr

        def least_sure(spread: Floats) -> Ints:
            triangle, order = qr(spread.T, mode="r", pivoting=True, check_finite=False)
            return order[: np.sum(np.abs(np.diag(triangle)) > goal)]

        def last_few(spread: Floats) -> Ints:
            return np.arange(len(spread))[-SPOT_CHECKS:]

        # Most surfaces that fail do so at once, so a few spot checks go first.
        if spot_check:
            self._score(*self._test(fit, pool, last_few))
        if self.refuted:
            return False
        kinks, misses = self._test(fit, pool[:-SPOT_CHECKS], least_sure)
        self._score(kinks, misses)
        return len(kinks) < SPOT_CHECKS

    def _score(self, kinks: Floats, misses: Floats) -> None:
        self.hits += len(kinks)
        self.misses = np.vstack([self.misses, misses])

    def _test(
        self, fit: Fit, points: Floats, choose: Callable[[Floats], Ints]
    ) -> tuple[Floats, Floats]:
        """Look for the surface at points chosen by their spread; return the hits and misses."""
        values = self.sketch.values(points)
        heights, normals = self.sketch.evaluate(fit.neuron, points, values)
        spread = fit.spread(points, values)
        doubt = norm(spread, axis=1)
        brackets = BRACKET + 10 * doubt / (norm(normals, axis=1) + 1e-12)
        steps, clear = self._steps(points, normals, np.minimum(brackets, WIDEST_BRACKET))
        usable = np.flatnonzero(clear & (brackets < WIDEST_BRACKET))
        chosen = usable[choose(spread[usable])] if len(usable) else usable
        if not len(chosen):
            return points[:0], points[:0]
        points, steps = points[chosen], steps[chosen]
        rises = dots(normals[chosen], steps)
        kinks, exact, errors = self._locate(fit, points, steps, rises)
        surprise = np.abs(heights[chosen] + kinks.offsets * rises)
        hit = kinks.found & (surprise < SIGNIFICANT * (errors + doubt[chosen] * size(points)))
        self.evidence = self.evidence.adding(exact[hit], errors[hit])
        return exact[hit], points[kinks.absent | (kinks.found & ~hit)]

    def _cross(self, anchors: Floats) -> None:
        """Measure each open hinge that can be reached without passing another."""
        sketch, fit = self.sketch, self.evidence.fit(self.sketch)
        starts, crossings = self._aim(anchors)
        points, kept = project(self.view, sketch, fit.neuron, starts, crossings)
        neurons, depths = crossings.neurons[kept], np.abs(crossings.values[kept])
        values = sketch.values(points)
        _, normals = sketch.evaluate(fit.neuron, points, values)
        across = sketch.gradients(values, np.eye(sketch.count)[neurons])
        across /= norm(across, axis=1, keepdims=True) + 1e-12
        # Moving parallel to the crossed neuron's surface avoids its own kink.
        directions = normals - across * dots(across, normals)[:, None]
        steps, usable = self._steps(
            points, directions, CROSSING_BRACKET * self._jitter(len(points))
        )
        rises = dots(normals, steps)
        doubt = norm(fit.spread(points, values), axis=1) * size(points)
        usable &= (self.evidence.beyond(values).sum(axis=1) == 1) & (rises > depths)
        usable &= doubt < 1e-2 * depths
        chosen = np.flatnonzero(usable)[np.unique(neurons[usable], return_index=True)[1]]
        if not len(chosen):
            return
        kinks, exact, errors = self._locate(fit, points[chosen], steps[chosen], rises[chosen])
        measured = np.isin(np.arange(sketch.count), neurons[chosen][kinks.found])
        evidence = self.evidence.adding(exact[kinks.found], errors[kinks.found])
        self.evidence = replace(
            evidence, free=evidence.free | measured, open=evidence.open & ~measured
        )

    def _aim(self, anchors: Floats) -> tuple[Floats, Crossings]:
        """For each open hinge, anchors that are nearer to it than to most other open ones."""
        targets = np.flatnonzero(self.evidence.open)
        tries = int(np.clip(200 // len(targets), 8, 60))
        distances = np.abs(self.sketch.values(anchors)[:, targets])
        ranks = distances / (distances.min(axis=1) + 0.01 * size(anchors))[:, None]
        best = np.argsort(ranks * self._jitter(ranks.shape), axis=0)[:tries]
        starts, neurons = anchors[best.ravel()], np.tile(targets, len(best))
        depths = CROSSING_DEPTH * size(starts) * self._jitter(len(starts))
        return starts, Crossings(neurons, -self.evidence.sides[neurons] * depths)

    def _jitter(self, shape: int | tuple[int, ...]) -> Floats:
        """Factors that keep a failed attempt from being repeated exactly."""
        return self.view.rng.uniform(0.3, 1.0, shape)

    def _steps(self, points: Floats, directions: Floats, brackets: Floats) -> tuple[Floats, Bools]:
        """Steps of the brackets' lengths, and which of them stay clear of walls and hinges."""
        steps = directions * (brackets * size(points) / (norm(directions, axis=1) + 1e-12))[:, None]
        ends = self.sketch.values(points - 3 * steps) * self.sketch.values(points + 3 * steps)
        switched = (ends <= 0) & (self.sketch.level_of < self.evidence.level)
        inside = (3 * np.abs(steps) <= self.view.room(points)).all(axis=1)
        return steps, inside & ~switched.any(axis=1)

    def _locate(
        self, fit: Fit, points: Floats, steps: Floats, rises: Floats
    ) -> tuple[Kinks, Floats, Floats]:
        """The kinks, their places, and the error in the neuron, which gains `rises` per step."""
        kinks = locate_kinks(self.view, points, steps)
        inherited = norm(fit.neuron.bends * self.sketch.errors) * size(points)
        errors = np.hypot(kinks.errors * rises, inherited)
        return kinks, points + kinks.offsets[:, None] * steps, errors
