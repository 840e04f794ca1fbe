"""Grow one facet into a whole neuron, by following its surface across the known neurons.

Crossing a neuron brings in one unknown, its bend, so one kink located just beyond the crossing
measures it. The surface is then predicted far into the new territory and located there too. That
gains digits, and it is a test: a surface that also bends at a neuron not yet known is not where it
was predicted. Every length follows from the posterior and the noise, so that faint neurons,
near-parallel ones and float32 answers differ only in the number of rounds.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.brackets import (
    Brackets,
    Readings,
    aim,
    bracket,
    brackets_beyond,
    crossable_bends,
    read,
    widest_step,
)
from netident.recovery.deep_relu.evidence import (
    SLACK_AIM,
    Base,
    Evidence,
    Posterior,
    fit_afresh,
    refit,
)
from netident.recovery.deep_relu.leaping import leapt
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.resolving import is_resolved
from netident.recovery.deep_relu.surface import SurfacePoints, project, scatter
from netident.recovery.deep_relu.view import View, size
from netident.recovery.extremes import dots

SPOT_CHECKS = 3
"""In each round, and twice as many in the last ones. Most wrong surfaces fail the first few."""
ENOUGH_HITS = 12
"""Of predictions that could have failed. Coarse answers, which may miss some, need twice this."""
MANY_HITS = 2 * ENOUGH_HITS
"""In many dimensions, the kinks that sharpen such a surface test it better than spot checks."""
MAX_ROUNDS = 100
"""Several times what a surface across 250 neurons takes."""
PATIENCE = 2
"""Rounds without a crossing, after which the open bends count as out of the surface's reach."""
MOST_IDLE = 4 * PATIENCE
"""Such rounds, after which a surface that is still too little tested is not going to be."""
LEAPS = 5
"""Scans beyond one open bend, each at another depth, after which it stays open."""
RETRIES = 1
"""Of crossings whose kinks were dropped. What fails twice is left open."""
LEVERAGE = 4.0
"""A surface is measured until no prediction is less sure than this many single kinks."""
ROUGH_GOAL = 3e-9
"""The doubt that is enough when digits are saved on: a third of an answer's tolerance."""
LEAST_CAUTION = 0.003
"""A crossing is given up once its brackets have been shortened this much, without a hit."""
MISS_SHARE = 0.12
"""With coarse answers a kink is often too faint to see, so this share of tests may fail."""

HITS_PER_OUTLIER = 30
"""Beyond the first two, one kink in this many may have been another neuron's."""
UNSURE_SHARE = 0.25
"""Of the coefficients, or of the surface. With more of it ill known, it is far from finished."""
VAGUE = 30.0
"""Times the goal for a prediction's doubt. More than this counts as ill known."""
MEDIAN_TO_SIGMA = 1.5
"""For the absolute value of a normal error."""
STUCK_SHARE = 0.8
"""With coarse answers, crossings can fail, and the surface then seems to go on straight. That is
assumed when this share of the bends is open, and most of the surface lies beyond them."""
IMPRECISE = 20.0
"""Times the error of a kink. With coarse answers, an unknown faint neuron shows only in this."""
POOL = 60
"""Starts in a round, besides two for each coefficient that needs a kink."""
TWIN_PRECISION = 1e-4
"""Vaguer surfaces meet others by chance at some of those points."""
TWIN_MARGINS = 10.0, 100.0
"""Times the goal for a doubt, where a surface is compared; and times that, for equal normals."""
FAR_ENOUGH = 1e-4
"""Of the widest step: the doubt that lets a surface be followed to the next neurons."""
TESTED = 3
"""Kinks beyond a neuron. A bend that rests on fewer has not been tested."""
SHARP_BEND = 100.0, 30.0
"""Times the noise, for exact answers and coarse ones: a bend's doubt after a deep crossing."""
WIDENING, WIDEST_PRIOR = 4.0, 1e3
"""For a bend whose kink was not in its bracket. More would leave no depth to cross at."""
SHORTENING = 5.0, 2.0
"""Of the brackets beyond a neuron, after each failure. Coarse answers have less room."""
REAL_GAIN = 3.0
"""Times the goal for a doubt. A kink that was less sure than this has taught something."""
COSINE_ROUNDING = 1e-14
"""Of a cosine in some hundred dimensions."""


class Deviation(NamedTuple):
    """The surface was at one point, and not at the other: an unknown neuron lies between them."""

    found: Floats
    missed: Floats


class TraceResult(NamedTuple):
    """The surface is whole if there is an `error`, which is over the size of the point.

    Attributes:
        twin: The index of a known neuron whose surface proved to be the same one.
    """

    fit: Posterior
    hits: int
    error: float | None = None
    deviation: Deviation | None = None
    twin: int | None = None


def trace(
    view: View, known: PartialNetwork, level: int, evidence: Evidence, hints: Floats | None = None
) -> TraceResult:
    """Follow a surface as far as it goes.

    Args:
        known: All other neurons, whose kinks must be kept out of the brackets.
        level: It may bend at the neurons below this.
        hints: Points near which to look besides.
    """
    hints = evidence.points[:0] if hints is None else hints
    return _SurfaceTracer(fit_afresh(view, known.base(level), evidence), known.base(), hints).run()


class _SurfaceTracer:
    def __init__(self, fit: Posterior, known: Base, hints: Floats) -> None:
        self.fit, self.known, self.hints = fit, known, hints
        self.view, self.evidence, self.prior = fit.view, fit.evidence, fit.prior.copy()
        self.suspects, self.leaps = hints[:0], np.zeros(len(self.prior))
        self.hits, self.misses = 0, list[Floats]()
        self.surprises, self.caution = list[float](), np.ones(len(self.prior))
        if not self.view.search.exact:
            # An ill-known neuron can only be crossed by far, and so only if its bend is slight.
            self.prior[fit.open] = np.minimum(self.prior, crossable_bends(fit))[fit.open]

    @property
    def refuted(self) -> bool:
        spare = 0 if self.view.search.exact else 1 + MISS_SHARE * self.hits
        return len(self.misses) > spare

    def run(self) -> TraceResult:
        idle, outliers, retries, finishing = 0, 0, 0, False
        enough = ENOUGH_HITS * (1 if self.view.search.exact else 2)
        for _ in range(MAX_ROUNDS):
            fit = self.fit
            if fit.contradictory:
                return TraceResult(fit, self.hits)
            finishing = finishing or idle > 0 or not fit.open.any()
            pool, unseen = self._pool()
            if (twin := self._twin(pool)) is not None:
                return TraceResult(fit, self.hits, twin=twin)
            inside = bracket(
                fit, self.known.hinges, pool, self.view.ease(pool.points) * pool.normals
            )
            sharpened = self._sharpen(inside, finishing=finishing)
            if self.refuted:
                return TraceResult(fit, self.hits, deviation=self._deviation())
            if sharpened >= SPOT_CHECKS and fit.base.hinges.count:
                self.fit = refit(fit, self.evidence, self.prior)
                self.evidence = self.fit.evidence
            anchors = pool.points[inside.origins]
            crossed = self._cross(
                anchors,
                unseen,
                finishing=finishing and sharpened < UNSURE_SHARE * fit.root.shape[1],
            )
            self.fit = refit(self.fit, self.evidence, self.prior)
            if self.fit.contradictory and outliers < 2 + self.hits // HITS_PER_OUTLIER:
                # Another neuron's kink may have been taken for one of its own.
                outliers += 1
                self.fit = refit(fit, self.evidence.without(self.fit.outlier()), self.prior)
            self.evidence = self.fit.evidence
            idle = 0 if crossed or self._leap(anchors, unseen) else idle + 1
            patience = PATIENCE if fit.open.any() else 1
            settled = sharpened < SPOT_CHECKS and self.hits >= enough
            if (idle >= patience and settled) or idle > MOST_IDLE:
                if not self._drop_unconfirmed() or (retries := retries + 1) > RETRIES:
                    break
                idle = 0
        error = self._error(pool, len(unseen))
        if error is not None and not self.evidence.resolved:
            resolved = is_resolved(self.fit, self.known.hinges, pool.points[::-1])
            self.fit.evidence = replace(self.evidence, resolved=resolved)
        return TraceResult(self.fit, self.hits, error)

    def _leap(self, anchors: Floats, unseen: Floats) -> bool:
        """Whether scans have got beyond an open bend that brackets could not."""
        fit, targets = self.fit, np.flatnonzero(self.fit.open & (self.leaps < LEAPS))
        if self.view.search.exact or fit.contradictory or not (len(unseen) and len(targets)):
            return False
        points = np.vstack([anchors, self.evidence.points, unseen])
        self.fit, tried = leapt(fit, self.known, points, targets)
        self.leaps[tried] += 1
        self.evidence, self.prior = self.fit.evidence, self.fit.prior
        self.caution[fit.open & ~self.fit.open] = 1.0
        return self.fit is not fit

    def _drop_unconfirmed(self) -> bool:
        """Long brackets may hold another neuron's kink, which must not decide a bend alone."""
        if self.view.search.exact or not len(lone := self.fit.unconfirmed()):
            return False
        self.fit = refit(self.fit, self.evidence.without(lone), self.prior)
        self.evidence, self.caution = self.fit.evidence, np.ones(len(self.prior))
        return True

    def _error(self, pool: SurfacePoints, unseen: int) -> float | None:
        """How far the surface is off, if enough of it has been tested to call it whole."""
        fit, blur = self.fit, self.evidence.blur
        doubts = fit.doubts_at(pool.points, pool.values)
        vague = np.sum(doubts > VAGUE * LEVERAGE * fit.noise) > UNSURE_SHARE * len(doubts)
        if vague or self.hits < SPOT_CHECKS or fit.contradictory:
            return None
        recent = np.abs(self.surprises[-2 * SPOT_CHECKS :])
        error = max(blur, fit.slack / SLACK_AIM, MEDIAN_TO_SIGMA * float(np.median(recent)))
        if self.view.search.exact:
            return error
        stuck = fit.open.sum() > STUCK_SHARE * len(fit.open) and unseen > len(doubts)
        return None if stuck or error > IMPRECISE * max(blur, self.view.slack) else error

    def _pool(self) -> tuple[SurfacePoints, Floats]:
        """Points of the predicted surface, and those that lie beyond an open bend."""
        fit = self.fit
        count = POOL + 2 * (fit.root.shape[1] - int(fit.open.sum()))
        # A failed crossing may mean that the surface had deviated before it.
        around = np.repeat(self.suspects[:2], 3, axis=0)
        around += widest_step(self.view) * size(around)[:, None] * self.view.directions(len(around))
        starts = np.vstack([scatter(self.view, self.evidence.points, count), self.hints, around])
        self.hints = self.hints[: len(self.hints) // 2]
        spots, _ = project(self.view, fit.base.hinges, fit.row(), starts)
        beyond = fit.beyond_open(spots.values)
        return spots.take(~beyond), spots.points[beyond]

    def _twin(self, pool: SurfacePoints) -> int | None:
        """A known neuron that is zero, with the same normal, on part of this surface."""
        hinges, errors, *_ = self.known
        pool = pool.take(slice(-POOL, None))
        doubts = np.hypot(self.fit.doubts_at(pool.points, pool.values), self.fit.noise)
        values = hinges.evaluate(pool.points)[0]
        near = (
            np.abs(values)
            < self.view.sigmas * np.hypot.outer(doubts, errors) * size(pool.points)[:, None]
        )
        on_place, on_normal = TWIN_MARGINS
        sure = doubts < min(on_place * LEVERAGE * self.fit.noise, TWIN_PRECISION)
        near &= sure[:, None] & (errors < TWIN_PRECISION)
        # A later neuron may have been pieced together from this surface and one that reads it.
        near &= hinges.level_of <= self.fit.base.hinges.level_of.max(initial=-1) + 1
        for index in np.flatnonzero(near.sum(axis=0) >= 2):
            at = near[:, index]
            theirs, ours = (
                hinges.gradients(values[at], hinges.weights[index])[:, :-1],
                pool.normals[at],
            )
            cosines = dots(theirs, ours) / (norm(theirs, axis=1) * norm(ours, axis=1) + 1e-300)
            angles = on_normal * (doubts[at] + errors[index])
            if np.sum(1 - np.abs(cosines) < COSINE_ROUNDING + angles**2) >= 2:
                return int(index)
        return None

    def _deviation(self) -> Deviation:
        points, misses = self.evidence.points, np.array(self.misses)
        distances = norm(points[:, None] - misses, axis=2) / size(misses)
        found, missed = np.unravel_index(distances.argmin(), distances.shape)
        return Deviation(points[found], misses[missed])

    def _sharpen(self, inside: Brackets, *, finishing: bool) -> int:
        """Locate the surface where the fit is least sure; return how many brackets that took."""
        # The last points started furthest from the known kinks.
        count = SPOT_CHECKS * (2 if finishing else 1)
        if self.view.rough and self.hits > MANY_HITS:
            count //= SPOT_CHECKS
        checks = np.flatnonzero(inside.decisive)[-count:]
        self._test(inside.take(checks), spot_check=True)
        if self.refuted:
            return 0
        rest = inside.take(np.setdiff1d(np.arange(len(inside.points)), checks))
        rough = 0.0 if finishing else FAR_ENOUGH * widest_step(self.view)
        return len(self._test(self._least_sure(rest, rough)).hit)

    def _least_sure(self, brackets: Brackets, rough: float = 0.0) -> Brackets:
        """Brackets that each tell something that the others do not."""
        from scipy.linalg import qr

        sizes = size(brackets.points)
        if self.view.rough:
            rough = max(rough, ROUGH_GOAL)
        noises = np.maximum(
            np.hypot(self.evidence.blur * sizes, brackets.floors), rough * sizes / LEVERAGE
        )
        spreads = brackets.spreads / noises[:, None]
        if not len(needy := np.flatnonzero(norm(spreads, axis=1) > LEVERAGE)):
            return brackets.take(needy)
        triangle, order = qr(spreads[needy].T, mode="r", pivoting=True, check_finite=False)
        return brackets.take(needy[order[: np.sum(np.abs(np.diag(triangle)) > LEVERAGE)]])

    def _test(
        self, brackets: Brackets, *, spot_check: bool = False, crossing: bool = False
    ) -> Readings:
        readings = read(self.fit, brackets)
        hit, missed = readings.hit, readings.missed & ~(readings.absent & self.evidence.patchy)
        self.evidence = self.evidence.adding(readings.kinks[hit], readings.errors[hit])
        self.hits += int(np.sum(hit & brackets.decisive))
        self.misses += [] if crossing else list(brackets.points[missed])
        if spot_check or not self.surprises:
            self.surprises += list((readings.surprises / size(brackets.points))[hit])
        return readings

    def _cross(self, pool: Floats, unseen: Floats, *, finishing: bool) -> bool:
        """Locate the surface as far beyond each ill-known bend as it can be predicted.

        Returns:
            Whether another round is likely to get further.
        """
        view, fit = self.view, self.fit
        untested: Bools = (fit.reached > 0).sum(axis=0) < TESTED
        rough = fit.doubts > (
            view.choose(SHARP_BEND) * fit.noise if finishing else widest_step(view)
        )
        targets = np.flatnonzero(
            (fit.open | rough | (untested & finishing)) & (self.caution > LEAST_CAUTION)
        )
        if not len(targets):
            return False
        starts, neurons = aim(fit, np.vstack([pool, self.evidence.points, unseen]), targets)
        brackets, neurons = brackets_beyond(fit, starts, neurons, self.caution, self.evidence.blur)
        readings = self._test(brackets := self._least_sure(brackets), crossing=True)
        neurons = neurons[brackets.origins]
        # Kinks that are not in their brackets may have bent more than the prior allowed. Or the
        # surface has deviated before it got there, which the next spot checks will show.
        lost = readings.absent | readings.missed
        self.prior = self.prior.copy()
        self.prior[neurons[lost]] = np.minimum(WIDENING * self.prior[neurons[lost]], WIDEST_PRIOR)
        self.suspects = brackets.points[lost]
        if len(wrong := neurons[readings.missed & untested[neurons]]):
            doubtful = np.flatnonzero(fit.reached[:, wrong].sum(axis=1))
            self.evidence = self.evidence.without(doubtful)
        self.caution[neurons[~readings.hit]] /= view.choose(SHORTENING)
        gains = norm(brackets.spreads, axis=1) / (fit.noise * size(brackets.points))
        return bool(
            (readings.hit & (gains > REAL_GAIN * LEVERAGE)).any()
            or (fit.open[neurons] | lost)[~readings.hit].any()
        )
