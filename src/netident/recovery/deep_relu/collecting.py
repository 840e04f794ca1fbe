"""Collect neurons: find the kinks that no known neuron explains, and trace each one's surface."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.evidence import Evidence, Posterior, fit_afresh
from netident.recovery.deep_relu.measuring import Segment, measure_facets, scan
from netident.recovery.deep_relu.open_bends import (
    least_base,
    predicts_absent_kinks,
    without_spurious_zeros,
)
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.screening import (
    NEVER,
    PendingSurface,
    across,
    narrow_down,
    next_levels,
    screen,
)
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.tracing import Deviation, TraceResult, trace
from netident.recovery.deep_relu.view import View, size
from netident.recovery.lines import CurvedError

MAX_NEURONS = 600
SWEEPS_PER_NEURON = 40
"""Several times what a network of six layers takes."""
LONG_RUN = 10
"""A surface that deviates after this many hits has met a neuron that seldom switches."""
MAX_DETOURS = 6
"""Places where surfaces deviated that are searched in a row without finding a neuron."""


class Collector:
    """The neurons found so far, and the facets still unexplained."""

    def __init__(self, view: View, on_change: Callable[[], None]) -> None:
        self.view, self.on_change = view, on_change
        self.partial, self.pending = PartialNetwork(view.dimension), list[PendingSurface]()
        self.next_key, self.lenient = 0, False
        self._nowhere = np.empty((0, view.dimension))

    def study(self, segment: Segment) -> None:
        """Follow up the kinks of a segment, and pending surfaces that new neurons may explain."""
        self._add_pending(segment)
        detours = sweeps = 0
        while self.pending and self.partial.count < MAX_NEURONS:
            # Neurons that keep displacing one another must not go on for ever.
            if (sweeps := sweeps + 1) > SWEEPS_PER_NEURON * (10 + self.partial.count):
                break
            levels = next_levels(self.partial, self.pending)
            level, count = int(levels.min()), self.partial.count
            if level < (self.view.search.depth or NEVER):
                self._sweep([self.pending[k] for k in np.flatnonzero(levels == level)], level)
            elif detours < MAX_DETOURS and (waiting := self._unfollowed()):
                detours += 1
                self._follow(max(waiting, key=lambda surface: (surface.hits, -surface.level)))
            else:
                break
            detours *= self.partial.count <= count
            self._drop_explained()

    def _unfollowed(self) -> list[PendingSurface]:
        return [x for x in self.pending if x.deviation is not None and x.hits and not x.followed]

    def _add_pending(self, segment: Segment) -> None:
        kinks, blurs = segment.corners[1:-1], norm(segment.blurs, axis=1) / 4
        if len(new := np.flatnonzero(segment.single & ~self._explains(kinks, blurs))):
            self.pending += [
                PendingSurface(Evidence.of(x)) for x in measure_facets(self.view, segment, new)
            ]
            self._drop_explained()

    def _explains(self, points: Floats, errors: Floats) -> Bools:
        """Which kinks lie on a known surface."""
        view, partial = self.view, self.partial
        leeway = np.outer(size(points), np.hypot(3 * partial.errors, 1e-9))
        near = np.abs(partial.values(points)) < view.sigmas * np.hypot(leeway, errors[:, None])
        return near.sum(axis=1) > 0

    def _drop_explained(self) -> None:
        if facets := [surface.evidence.facet for surface in self.pending]:
            points, errors = [x.point for x in facets], [x.point_error for x in facets]
            explained = self._explains(np.array(points), np.array(errors))
            self.pending = [self.pending[k] for k in np.flatnonzero(~explained)]

    def _sweep(self, pending: list[PendingSurface], level: int) -> None:
        """Try surfaces as neurons of one level, until one points to a missing earlier neuron."""
        fresh = [x for x in pending if len(x.evidence.points) == 1 and not x.evidence.patchy]
        failures = screen(self.view, self.partial.base(level).hinges, fresh)
        for surface, (deviation, hits) in failures.items():
            surface.failed(level, self.next_key, deviation, hits)
        # The strongest kinks are measured best.
        for surface in sorted(pending, key=lambda surface: surface.evidence.facet.normal_error):
            if surface in failures or surface not in self.pending:
                continue
            if self._try(surface, level):
                self._drop_explained()
            elif (
                surface.deviation is not None
                and surface.hits >= LONG_RUN
                and not self._accounts_for(surface)
            ):
                count = len(self.pending)
                self._follow(surface)
                if len(self.pending) > count:
                    return

    def _accounts_for(self, surface: PendingSurface) -> bool:
        """Whether a known neuron that the last try left out lies between its kinks and the miss."""
        assert surface.deviation is not None
        values = self.partial.values(np.vstack([surface.evidence.points, surface.deviation.missed]))
        separates = (values[:-1] * values[-1] < 0).all(axis=0)
        return bool((separates & (self.partial.level_of >= surface.level)).any())

    def _try(self, surface: PendingSurface, level: int) -> bool:
        partial = self.partial
        result = trace(
            self.view, partial.base(level), partial.base(), surface.evidence, self._nowhere
        )
        if result.fit.contradictory and result.hits >= LONG_RUN:
            # Most likely, another neuron's kink was taken for one of its own.
            surface.evidence = Evidence.of(surface.evidence.facet, patchy=surface.evidence.patchy)
            result = trace(
                self.view, partial.base(level), partial.base(), surface.evidence, self._nowhere
            )
        if neuron := self._accept(result):
            self.pending.remove(surface)
            self.next_key += 1
            # A neuron that seldom switches can be found after the neurons that read it.
            lower = [x for x in partial.neurons if x.level <= neuron.level]
            readers = partial.neurons[len(lower) :]
            self._adopt(
                self._with_readers(
                    PartialNetwork(partial.dimension, [*lower, neuron]), readers, neuron
                )
            )
            if neuron.level >= 2:
                self.sharpen()
            return True
        evidence = result.fit.evidence
        if result.twin is not None and self._extend(result.twin, evidence.points, evidence, level):
            self.pending.remove(surface)
            return True
        # Kinks that contradict each other, or that failed twice alike, may belong to two neurons.
        keep = result.deviation is not None and len(evidence.points) > len(surface.evidence.points)
        surface.evidence = evidence if keep else Evidence.of(evidence.facet, patchy=evidence.patchy)
        surface.failed(level, self.next_key, result.deviation, result.hits)
        return False

    def _accept(self, result: TraceResult) -> TracedNeuron | None:
        """A piece of a deeper surface can hold as far as it was followed, yet be no neuron."""
        if result.error is None:
            return None
        partial, points = self.partial, result.fit.evidence.points
        neuron = self._settle(partial, result, self.next_key, self._nowhere)
        doubtful = len(neuron.open) and not (self.lenient or neuron.evidence.patchy)
        if doubtful and predicts_absent_kinks(
            self.view, partial.hinges, partial.row(neuron), points
        ):
            return None
        return neuron

    def _follow(self, surface: PendingSurface) -> None:
        assert surface.deviation is not None
        surface.followed = True
        fit = fit_afresh(self.view, self.partial.base(surface.level), surface.evidence)
        if self._search_deviation(fit, self.partial, surface.deviation):
            surface.evidence, surface.level = replace(surface.evidence, patchy=True), -1

    def _search_deviation(
        self, fit: Posterior, others: PartialNetwork, deviation: Deviation
    ) -> bool:
        """Look for the neuron that bends a surface; true if the surface just ends."""
        deviation, ends = narrow_down(fit, others.hinges, deviation)
        if not ends:
            start, end = across(self.view, deviation)
            with suppress(CurvedError):
                self._add_pending(scan(self.view, start, end - start, 0.0, 1.0))
        return ends

    def _settle(
        self,
        partial: PartialNetwork,
        result: TraceResult,
        key: int,
        hints: Floats,
        *,
        trusting: bool = True,
    ) -> TracedNeuron:
        """The neuron, without insignificant bends, and at the lowest level that the rest allow."""
        assert result.error is not None
        fit = result.fit
        level = int(partial.level_of[: least_base(fit, hints)].max(initial=-1)) + 1
        # A bend that was barely crossed is too ill known to tell from zero, so try it.
        for candidate in range(level, partial.depth + 1):
            base = partial.base(candidate)
            if base.hinges.count >= fit.base.hinges.count:
                break
            lower = fit_afresh(self.view, base, fit.evidence)
            if lower.misfit < max(self.view.sigmas / 3, 2 * fit.misfit):
                fit = lower
                break
        fit = fit.within_chain() if trusting else fit
        row, keys = (
            fit.row(without_spurious_zeros(fit, hints)),
            partial.keys[: fit.base.hinges.count],
        )
        level = int(partial.level_of[: len(keys)].max(initial=-1)) + 1
        affine, weights = row[: fit.first], row[fit.first :]
        reads = keys[weights != 0], weights[weights != 0]
        return TracedNeuron(key, fit.evidence, affine, *reads, keys[fit.open], level, result.error)

    def _adopt(self, partial: PartialNetwork) -> None:
        self.partial = partial
        self.on_change()

    def _extend(self, index: int, hints: Floats, more: Evidence | None, level: int) -> bool:
        """Trace a known neuron again, near the hints and with more kinks; true if that worked."""
        view, (partial, (neuron, *readers)) = self.view, self.partial.split(index)
        evidence = neuron.evidence
        if more is not None:
            # The two were measured on scales of their own, so take the errors loosely.
            evidence = evidence.adding(more.points, 3 * more.errors)
            evidence = replace(evidence, patchy=evidence.patchy or more.patchy)
        for tried in range(min(max(level, neuron.level), partial.depth), partial.depth + 1):
            result = trace(view, partial.base(tried), partial.base(), evidence, hints[-30:])
            if result.error is not None:
                neuron = self._settle(
                    partial,
                    result,
                    neuron.key,
                    hints,
                    trusting=more is not None or view.rng.random() < 0.5,
                )
                self._adopt(self._with_readers(partial.adding(neuron), readers))
                return True
            if result.twin is not None:
                return self._merge(int(partial.keys[result.twin]), neuron, readers)
        if result.deviation is not None and self._search_deviation(
            result.fit, partial, result.deviation
        ):
            patchy = neuron._replace(evidence=replace(neuron.evidence, patchy=True))
            self.partial = PartialNetwork(view.dimension, [*partial.neurons, patchy, *readers])
        return False

    def _merge(self, key: int, part: TracedNeuron, readers: list[TracedNeuron]) -> bool:
        """Two known neurons have proved to be parts of one."""
        before = self.partial
        self.partial = before.split(before.index(part.key))[0]
        index = self.partial.index(key)
        if not self._extend(index, part.evidence.points, part.evidence, part.level):
            self.partial = before
            return False
        self._adopt(self._with_readers(self.partial, readers))
        return True

    def _with_readers(
        self, partial: PartialNetwork, readers: list[TracedNeuron], new: TracedNeuron | None = None
    ) -> PartialNetwork:
        """Put neurons back after a change below them. Those that fit no more are pending again.

        Args:
            new: A neuron that their surfaces have still to be followed across.
        """
        for neuron in readers:
            if refitted := self._refit(partial, neuron):
                partial = partial.adding(self._across(partial, refitted, new) if new else refitted)
            else:
                self.pending.append(PendingSurface(neuron.evidence))
        return partial

    def _across(
        self, partial: PartialNetwork, neuron: TracedNeuron, new: TracedNeuron
    ) -> TracedNeuron:
        """The neuron traced further, if its surface leads beyond the new one."""
        view, hinges, points = self.view, partial.hinges, neuron.evidence.points
        index = partial.index(new.key)
        heights = partial.values(points)[:, index] / size(points)
        heights *= np.sign(heights[0])
        if neuron.level <= new.level or (heights < -1e-4).any():
            return neuron
        nearest = points[np.argsort(heights)[:10]]
        starts = np.vstack([nearest, scatter(view, new.evidence.points, 30)])
        crossings = np.tile(hinges.weights[index], (len(starts), 1))
        hints = project(view, hinges, partial.row(neuron), starts, crossings)[0].points
        if not len(hints):
            return neuron
        result = trace(view, partial.base(neuron.level), partial.base(), neuron.evidence, hints)
        return neuron if result.error is None else self._settle(partial, result, neuron.key, hints)

    def _refit(self, partial: PartialNetwork, neuron: TracedNeuron) -> TracedNeuron | None:
        view, evidence = self.view, neuron.evidence
        # With coarse answers, kinks that still fit are no sign that nothing has changed.
        intact = np.isin(neuron.reads, partial.keys[partial.level_of < neuron.level]).all()
        if intact and view.search.exact:
            heights = partial.hinges.evaluate(evidence.points)[1] @ partial.row(neuron)
            leeway = np.hypot(neuron.error, max(evidence.slack, view.slack)) * size(evidence.points)
            if (np.abs(heights) < view.sigmas * np.hypot(leeway, evidence.errors)).all():
                return neuron
        for level in range(min(neuron.level, partial.depth), partial.depth + 1):
            fit = fit_afresh(view, partial.base(level), evidence)
            if fit.misfit < view.sigmas:
                return self._settle(
                    partial, TraceResult(fit, 0, neuron.error), neuron.key, self._nowhere
                )
        return None

    def correct(self, segment: Segment) -> None:
        """Trace again one of the lowest neurons that switch where the segment has no kink."""
        view, starts, ends = self.view, segment.corners[:-1].copy(), segment.corners[1:].copy()
        # Step off the kinks. The segment's own start may lie in the thinnest of slivers.
        margins = 1e-5 * (ends - starts)
        starts[1:], ends = (starts + margins)[1:], ends - margins
        before, after = self.partial.values(starts), self.partial.values(ends)
        leeway = view.sigmas * np.outer(size(starts), 3 * self.partial.errors + view.slack)
        spurious = (before * after < 0) & (np.minimum(np.abs(before), np.abs(after)) > leeway)
        if len(at := np.flatnonzero(spurious.sum(axis=1))):
            # Where the function is constant, all kinks are hidden.
            values, noises = view.ask(np.stack([starts[at], ends[at]]))
            spurious[at] &= (norm(values[1] - values[0], axis=1) > 100 * noises.max(axis=0))[
                :, None
            ]
        if len(suspects := np.flatnonzero(spurious.sum(axis=0))):
            index = int(suspects[min(view.rng.geometric(0.7), len(suspects)) - 1])
            at = np.flatnonzero(spurious[:, index])
            shares = before[at, index] / (before - after)[at, index]
            places = np.repeat(starts[at] + shares[:, None] * (ends - starts)[at], 8, axis=0)
            lengths = (
                view.spacing * size(places) * np.resize(np.geomspace(1e-2, 1e-8, 8), len(places))
            )
            self._extend(index, places + lengths[:, None] * view.directions(len(places)), None, 0)

    def sharpen(self) -> None:
        """Measure every neuron to the last digits that the answers have, and all from now on."""
        if not self.view.rough:
            return
        self.view, partial = replace(self.view, rough=False), PartialNetwork(self.view.dimension)
        for old in self.partial.neurons:
            evidence = replace(old.evidence, slack=0.0)
            result = trace(
                self.view, partial.base(old.level), partial.base(), evidence, self._nowhere
            )
            if result.error is None:
                partial = self._with_readers(partial, [old])
            else:
                partial = partial.adding(self._settle(partial, result, old.key, self._nowhere))
        self._adopt(partial)

    def start_over(self) -> None:
        """Try every pending surface again. Every other time, accept spurious zeros."""
        self.sharpen()
        self.lenient = not self.lenient
        self.pending = [
            PendingSurface(Evidence.of(surface.evidence.facet)) for surface in self.pending
        ]
