"""Grow one facet into a whole neuron, by following its surface across the known neurons.

Crossing a neuron brings in one unknown, its bend, so one kink located just beyond the crossing
measures it. The surface is then predicted far into the new territory and located there too. That
gains digits, and it is a test: a surface that also bends at a neuron not yet known is not where it
was predicted. Every length follows from the posterior and the noise, so that faint neurons,
near-parallel ones and float32 answers differ only in the number of rounds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints
from netident.recovery.deep_relu.evidence import Base, Evidence, Fit, fit_afresh, refit
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.surface import Spots, project, scatter
from netident.recovery.deep_relu.view import View, size
from netident.recovery.extremes import dots
from netident.recovery.hinges import Hinges

SPOT_CHECKS = 3
ENOUGH_HITS = 12
MAX_ROUNDS = 100
PATIENCE = 2
"""Rounds without a crossing, after which the open bends count as out of the surface's reach."""
LEVERAGE = 4.0
"""A surface is measured until no prediction is less sure than this many single kinks."""
MISS_SHARE = 0.12
"""With coarse answers a kink is often too faint to see, so this share of tests may fail."""


class Stray(NamedTuple):
    """The surface was at one point, and not at the other: an unknown neuron lies between them."""

    found: Floats
    missed: Floats


class Trace(NamedTuple):
    """The surface is whole if there is an `error`, which is over the size of the point.

    Attributes:
        twin: The index of a known neuron whose surface proved to be the same one.
    """

    fit: Fit
    hits: int
    error: float | None = None
    stray: Stray | None = None
    twin: int | None = None

    @property
    def contradictory(self) -> bool:
        return self.fit.misfit > 2 * self.fit.view.sigmas


@dataclass(frozen=True)
class Brackets:
    """Short segments across a predicted surface.

    Attributes:
        steps, rises: A third of the way to either end, and the neuron's gain over that.
        spreads: Rows whose inner products are the covariances of the neuron's values.
        floors: The error in the neuron's value that the other neurons cause.
        decisive: Whether it would be a miss to find no kink.
    """

    points: Floats
    steps: Floats
    rises: Floats
    spreads: Floats
    floors: Floats
    decisive: Bools
    origins: Ints

    def take(self, index: np.ndarray) -> "Brackets":
        return Brackets(*(field[index] for field in vars(self).values()))


class Readings(NamedTuple):
    """What brackets held. `surprises` is the predicted value of the neuron at each kink."""

    hit: Bools
    missed: Bools
    absent: Bools
    kinks: Floats
    errors: Floats
    surprises: Floats


def widest_step(view: View) -> float:
    """Over the size of the point. A bracket is six steps long, and should hold one kink only."""
    return view.spacing / (100 if view.search.exact else 15)


def least_rises(view: View, blurs: Floats | float) -> Floats | float:
    """What shows a kink of this relative error even where it is much fainter than usual."""
    return blurs * view.sigmas * (1e4 if view.search.exact else 30)


def bracket(
    fit: Fit, known: Hinges, spots: Spots, directions: Floats, wanted: Floats | float | None = None
) -> Brackets:
    """Brackets along the directions, for the spots at which one is usable.

    Args:
        wanted: The length of the step, over the size of the point. By default, what the doubt
            about the prediction calls for.
    """
    view, points, sizes = fit.view, spots.points, size(spots.points)
    directions = directions / (norm(directions, axis=1, keepdims=True) + 1e-300)
    slopes = np.abs(dots(directions, spots.normals)) + 1e-300
    design = fit.design(points, spots.values)
    spreads, floors = design @ fit.root, fit.misplacement(design, sizes)
    doubts = np.hypot(norm(spreads, axis=1), floors)
    if wanted is None:
        # A kink in the very middle of a long bracket needs no further check.
        wanted = (1000 if view.search.exact else 2) * view.sigmas * doubts / (slopes * sizes)
        wanted = np.clip(wanted, 1e-3 * widest_step(view), widest_step(view))
        # A faint kink needs a long bracket, at the risk of holding others.
        visible = least_rises(view, fit.evidence.blur) / slopes
        wanted = np.maximum(wanted, np.minimum(visible, view.spacing / 8))
    lengths = wanted * sizes
    walls = np.minimum(view.reach(points, directions), view.reach(points, -directions))
    lengths = np.minimum(lengths, walls / 3.01)
    rises = lengths * slopes
    usable = np.flatnonzero(
        (rises > 3 * doubts) & (rises > 3 * view.sigmas * fit.evidence.blur * sizes)
    )
    steps = directions * (lengths * np.sign(dots(directions, spots.normals)))[:, None]
    before, after = (known.evaluate(points[usable] + x * steps[usable])[0] for x in (-3, 3))
    decisive = (rises > (100 if view.search.exact else view.sigmas) * doubts) & ~fit.beyond_open(
        spots.values
    )
    brackets = Brackets(points, steps, rises, spreads, floors, decisive, np.arange(len(points)))
    return brackets.take(usable[~(before * after < 0).any(axis=1)])


def leeway(fit: Fit) -> float:
    """Standard deviations by which a prediction may be off, if the slack is raised to the most."""
    return fit.view.sigmas * max(1.0, min(fit.view.most_slack / fit.noise / 10, 300))


def read(fit: Fit, brackets: Brackets) -> Readings:
    view = fit.view
    doubts = np.hypot(norm(brackets.spreads, axis=1), brackets.floors)
    kinks = locate_kinks(view, brackets.points, brackets.steps, doubts / brackets.rises)
    errors, surprises = kinks.errors * brackets.rises, kinks.offsets * brackets.rises
    hit = kinks.found & (np.abs(surprises) < leeway(fit) * np.hypot(doubts, errors))
    missed = (kinks.found & ~hit) | (kinks.absent & brackets.decisive)
    places = brackets.points + kinks.offsets[:, None] * brackets.steps
    return Readings(hit, missed, kinks.absent, places, errors, surprises)


def trace(view: View, base: Base, known: Base, evidence: Evidence, hints: Floats) -> Trace:
    """Follow a surface as far as it goes.

    Args:
        base: The neurons at which it may bend.
        known: All other neurons, whose kinks must be kept out of the brackets.
        hints: Points near which to look besides.
    """
    return _Tracer(fit_afresh(view, base, evidence), known, hints).run()


class _Tracer:
    def __init__(self, fit: Fit, known: Base, hints: Floats) -> None:
        self.fit, self.known, self.hints = fit, known, hints
        self.view, self.evidence, self.prior = fit.view, fit.evidence, fit.prior.copy()
        self.suspects = hints[:0]
        self.hits, self.misses = 0, list[Floats]()
        self.surprises, self.caution = list[float](), np.ones(len(self.prior))

    @property
    def refuted(self) -> bool:
        spare = 0 if self.view.search.exact else 1 + MISS_SHARE * self.hits
        return len(self.misses) > spare

    def run(self) -> Trace:
        idle, outliers, finishing = 0, 0, False
        for _ in range(MAX_ROUNDS):
            fit = self.fit
            if fit.misfit > 2 * self.view.sigmas:
                return Trace(fit, self.hits)
            finishing = finishing or idle > 0 or not fit.open.any()
            pool, unseen = self._pool()
            if (twin := self._twin(pool)) is not None:
                return Trace(fit, self.hits, twin=twin)
            inside = bracket(
                fit, self.known.hinges, pool, self.view.ease(pool.points) * pool.normals
            )
            sharpened = self._sharpen(inside, finishing=finishing)
            if self.refuted:
                return Trace(fit, self.hits, stray=self._stray())
            if sharpened >= SPOT_CHECKS and fit.base.hinges.count:
                self.fit = refit(fit, self.evidence, self.prior)
                self.evidence = self.fit.evidence
            anchors = pool.points[inside.origins]
            crossed = self._cross(
                anchors, unseen, finishing=finishing and sharpened < len(fit.root) / 4
            )
            self.fit = refit(self.fit, self.evidence, self.prior)
            if self.fit.misfit > 2 * self.view.sigmas and outliers < 2 + self.hits // 30:
                # A stranger's kink may have been taken for one of its own.
                outliers += 1
                self.fit = refit(fit, self.evidence.without(self.fit.outlier()), self.prior)
            self.evidence = self.fit.evidence
            idle = 0 if crossed else idle + 1
            patience = PATIENCE if fit.open.any() else 1
            settled = sharpened < SPOT_CHECKS and self.hits >= ENOUGH_HITS * (
                1 if self.view.search.exact else 2
            )
            if (idle >= patience and settled) or idle > 4 * PATIENCE:
                break
        # Most of the surface must have been within reach of a test.
        doubts = norm(self.fit.design(pool.points, pool.values) @ self.fit.root, axis=1) / size(
            pool.points
        )
        vague = np.sum(doubts > 30 * LEVERAGE * self.fit.noise) > len(doubts) / 4
        # With coarse answers, crossings can fail. The surface then seems to go on straight.
        vague |= (
            not self.view.search.exact
            and np.sum(self.fit.open) > 0.8 * len(self.prior)
            and len(unseen) > len(doubts)
        )
        if vague or self.hits < SPOT_CHECKS or self.fit.misfit > 2 * self.view.sigmas:
            return Trace(self.fit, self.hits)
        recent = np.abs(self.surprises[-2 * SPOT_CHECKS :])
        error = max(self.evidence.blur, self.fit.slack / 3, 1.5 * float(np.median(recent)))
        # With coarse answers, a faint neuron that is still unknown only shows as imprecision.
        blunt = not self.view.search.exact and error > 20 * max(self.evidence.blur, self.view.slack)
        return Trace(self.fit, self.hits, None if blunt else error)

    def _pool(self) -> tuple[Spots, Floats]:
        """Points of the predicted surface, and those that lie beyond an open bend."""
        fit = self.fit
        count = 60 + 2 * (len(fit.root) - int(fit.open.sum()))
        around = np.repeat(self.suspects[:2], 3, axis=0)
        around += widest_step(self.view) * size(around)[:, None] * self.view.directions(len(around))
        starts = np.vstack([scatter(self.view, self.evidence.points, count), self.hints, around])
        self.hints = self.hints[: len(self.hints) // 2]
        spots, _ = project(self.view, fit.base.hinges, fit.row(), starts)
        beyond = fit.beyond_open(spots.values)
        return spots.take(~beyond), spots.points[beyond]

    def _twin(self, pool: Spots) -> int | None:
        """A known neuron that is zero, with the same normal, on part of this surface."""
        hinges, errors = self.known
        pool = pool.take(slice(-60, None))
        spreads = self.fit.design(pool.points, pool.values) @ self.fit.root
        doubts = np.hypot(norm(spreads, axis=1) / size(pool.points), self.fit.noise)
        values = hinges.evaluate(pool.points)[0]
        near = (
            np.abs(values)
            < self.view.sigmas * np.hypot.outer(doubts, errors) * size(pool.points)[:, None]
        )
        near &= (doubts < min(10 * LEVERAGE * self.fit.noise, 1e-4))[:, None] & (errors < 1e-4)
        for index in np.flatnonzero(near.sum(axis=0) >= 2):
            at = near[:, index]
            theirs, ours = (
                hinges.gradients(values[at], hinges.weights[index])[:, :-1],
                pool.normals[at],
            )
            cosines = dots(theirs, ours) / (norm(theirs, axis=1) * norm(ours, axis=1) + 1e-300)
            if np.sum(1 - np.abs(cosines) < 1e-14 + (100 * (doubts[at] + errors[index])) ** 2) >= 2:
                return int(index)
        return None

    def _stray(self) -> Stray:
        points, misses = self.evidence.points, np.array(self.misses)
        distances = norm(points[:, None] - misses, axis=2) / size(misses)
        found, missed = np.unravel_index(distances.argmin(), distances.shape)
        return Stray(points[found], misses[missed])

    def _sharpen(self, inside: Brackets, *, finishing: bool) -> int:
        """Locate the surface where the fit is least sure; return how many brackets that took."""
        # Most surfaces that fail do so at once, so a few spot checks go first. The last points
        # started furthest from the known kinks.
        count = SPOT_CHECKS * (2 if finishing else 1)
        checks = np.flatnonzero(inside.decisive)[-count:]
        self._test(inside.take(checks), spot_check=True)
        if self.refuted:
            return 0
        rest = inside.take(np.setdiff1d(np.arange(len(inside.points)), checks))
        # While there are neurons to cross, it is enough to see as far as the next ones.
        rough = 0.0 if finishing else 1e-4 * widest_step(self.view)
        return len(self._test(self._least_sure(rest, rough)).hit)

    def _least_sure(self, brackets: Brackets, rough: float = 0.0) -> Brackets:
        """Brackets that each tell something that the others do not."""
        from scipy.linalg import qr

        sizes = size(brackets.points)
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
        # A bend that rests on one or two kinks has not been tested.
        untested: Bools = (fit.reached > 0).sum(axis=0) < 3
        rough = fit.doubts > (
            (100 if view.search.exact else 30) * fit.noise if finishing else widest_step(view)
        )
        targets = np.flatnonzero(
            (fit.open | rough | (untested & finishing)) & (self.caution > 0.003)
        )
        if not len(targets):
            return False
        starts, neurons = self._aim(np.vstack([pool, self.evidence.points]), unseen, targets)
        brackets, neurons = self._beyond(starts, neurons)
        readings = self._test(brackets := self._least_sure(brackets), crossing=True)
        neurons = neurons[brackets.origins]
        # Kinks that are not in their brackets may have bent more than the prior allowed. Or the
        # surface has strayed before it got there, which the next spot checks will show.
        lost = readings.absent | readings.missed
        self.prior = self.prior.copy()
        self.prior[neurons[lost]] = np.minimum(4 * self.prior[neurons[lost]], 1e3)
        self.suspects = brackets.points[lost]
        if len(wrong := neurons[readings.missed & untested[neurons]]):
            doubtful = np.flatnonzero(fit.reached[:, wrong].sum(axis=1))
            self.evidence = self.evidence.without(doubtful)
        self.caution[neurons[~readings.hit]] /= 5 if view.search.exact else 2
        gains = norm(brackets.spreads, axis=1) / (fit.noise * size(brackets.points))
        return bool(
            (readings.hit & (gains > 3 * LEVERAGE)).any()
            or (fit.open[neurons] | lost)[~readings.hit].any()
        )

    def _beyond(self, starts: Floats, neurons: Ints) -> tuple[Brackets, Ints]:
        """Brackets just beyond the neurons, and the neuron for each of their origins."""
        view, fit, hinges = self.view, self.fit, self.fit.base.hinges
        # Surfaces may crowd at a crossing, so some brackets are much shorter.
        shares = 10 ** (view.rng.random(len(starts)) ** 3 * (-3 if view.search.exact else -1))
        lengths = widest_step(view) * self.caution[neurons] * shares
        lengths = np.clip(lengths, 30 * view.sigmas * self.evidence.blur, None)
        lengths = np.minimum(lengths, view.spacing / 8)
        # The surface may not go far beyond a neuron, so all depths get a try.
        least = np.maximum(30 * fit.base.errors, 2 * fit.reached.max(axis=0))[neurons]
        deepest = np.maximum(least, least * (0.3 / least) ** view.rng.random(len(starts)))
        deepest = np.where(fit.open[neurons], np.maximum(least, shares / 10), deepest)
        rises = lengths * size(starts)
        for _ in range(2):
            # The second pass allows for the angle between the two surfaces.
            depths = rises / fit.doubts[neurons] * view.rng.uniform(0.05, 0.25, len(starts))
            crossings = hinges.weights[neurons]
            depths = np.minimum(depths, deepest * size(starts))
            crossings[:, hinges.dimension] += fit.sides[neurons] * depths
            spots, kept = project(view, hinges, fit.row(), starts, crossings)
            starts, ease = spots.points, view.ease(spots.points)
            neurons, lengths, deepest = neurons[kept], lengths[kept], deepest[kept]
            across = hinges.gradients(spots.values, crossings[kept])[:, :-1]
            # Moving parallel to the crossed neuron's surface avoids its own kink.
            overlaps = dots(across, ease * spots.normals) / (dots(across, ease * across) + 1e-300)
            directions = ease * (spots.normals - across * overlaps[:, None])
            directions /= norm(directions, axis=1, keepdims=True) + 1e-300
            walls = np.minimum(view.reach(starts, directions), view.reach(starts, -directions))
            slopes = np.abs(dots(directions, spots.normals))
            rises = np.minimum(lengths * size(starts), walls / 3) * slopes
        # Other known surfaces are not avoided here: one of them may be this one's continuation.
        return bracket(fit, hinges, spots, directions, lengths), neurons

    def _aim(self, anchors: Floats, unseen: Floats, targets: Ints) -> tuple[Floats, Ints]:
        """For each target, points that are nearer to its surface than to most other targets'."""
        tries = int(np.clip(300 // len(targets), 2, 60))
        points = np.vstack([anchors, unseen])
        distances = np.abs(self.fit.base.hinges.evaluate(points)[0][:, targets])
        ranks = distances / (distances.min(axis=1) + 0.01 * size(points))[:, None]
        best = np.argsort(ranks * self.view.rng.uniform(0.2, 1, ranks.shape), axis=0)[:tries]
        return points[best.ravel()], np.tile(targets, len(best))
