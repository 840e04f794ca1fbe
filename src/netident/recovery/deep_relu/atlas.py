"""Collect neurons: find the kinks that no known neuron explains, and trace each one's surface."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.evidence import Evidence, Fit, fit_afresh
from netident.recovery.deep_relu.leads import NEVER, Lead, across, narrow_down, next_levels, screen
from netident.recovery.deep_relu.measuring import Segment, measure_facets, scan
from netident.recovery.deep_relu.phantoms import least_base, shows_phantoms, without_phantoms
from netident.recovery.deep_relu.sketch import Neuron, Sketch
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.tracing import Stray, Trace, trace
from netident.recovery.deep_relu.view import View, size
from netident.recovery.lines import CurvedError

MAX_NEURONS = 600
SWEEPS_PER_NEURON = 40
"""Several times what a network of six layers takes."""
LONG_RUN = 10
"""A surface that strays after this many hits has met a neuron that seldom switches."""
MAX_DETOURS = 6
"""Places where surfaces strayed that are searched in a row without finding a neuron."""


class Atlas:
    """The neurons found so far, and the facets still unexplained."""

    def __init__(self, view: View, on_change: Callable[[], None]) -> None:
        self.view, self.on_change = view, on_change
        self.sketch, self.leads = Sketch(view.dimension), list[Lead]()
        self.next_key, self.lenient = 0, False
        self._nowhere = np.empty((0, view.dimension))

    def study(self, segment: Segment) -> None:
        """Follow up the kinks of a segment, and every lead that new neurons make promising."""
        self._take_leads(segment)
        detours = sweeps = 0
        while self.leads and self.sketch.count < MAX_NEURONS:
            # Neurons that keep displacing one another must not go on for ever.
            if (sweeps := sweeps + 1) > SWEEPS_PER_NEURON * (10 + self.sketch.count):
                break
            levels = next_levels(self.sketch, self.leads)
            level, count = int(levels.min()), self.sketch.count
            if level < (self.view.search.depth or NEVER):
                self._sweep([self.leads[k] for k in np.flatnonzero(levels == level)], level)
            elif detours < MAX_DETOURS and (waiting := self._unfollowed()):
                detours += 1
                self._follow(max(waiting, key=lambda lead: (lead.hits, -lead.level)))
            else:
                break
            detours *= self.sketch.count <= count
            self._drop_explained()

    def _unfollowed(self) -> list[Lead]:
        return [x for x in self.leads if x.stray is not None and x.hits and not x.followed]

    def _take_leads(self, segment: Segment) -> None:
        kinks, blurs = segment.corners[1:-1], norm(segment.blurs, axis=1) / 4
        if len(new := np.flatnonzero(segment.single & ~self._explains(kinks, blurs))):
            self.leads += [Lead(Evidence.of(x)) for x in measure_facets(self.view, segment, new)]
            self._drop_explained()

    def _explains(self, points: Floats, errors: Floats) -> Bools:
        """Which kinks lie on a known surface."""
        view, sketch = self.view, self.sketch
        leeway = np.outer(size(points), np.hypot(3 * sketch.errors, 1e-9))
        near = np.abs(sketch.values(points)) < view.sigmas * np.hypot(leeway, errors[:, None])
        return near.sum(axis=1) > 0

    def _drop_explained(self) -> None:
        if facets := [lead.evidence.facet for lead in self.leads]:
            points, errors = [x.point for x in facets], [x.point_error for x in facets]
            explained = self._explains(np.array(points), np.array(errors))
            self.leads = [self.leads[k] for k in np.flatnonzero(~explained)]

    def _sweep(self, leads: list[Lead], level: int) -> None:
        """Try leads as neurons of one level, until one points to a neuron missing further down."""
        fresh = [x for x in leads if len(x.evidence.points) == 1 and not x.evidence.patchy]
        failures = screen(self.view, self.sketch.base(level).hinges, fresh)
        for lead, (stray, hits) in failures.items():
            lead.failed(level, self.next_key, stray, hits)
        # The strongest kinks are measured best.
        for lead in sorted(leads, key=lambda lead: lead.evidence.facet.normal_error):
            if lead in failures or lead not in self.leads:
                continue
            if self._try(lead, level):
                self._drop_explained()
            elif lead.stray is not None and lead.hits >= LONG_RUN and not self._accounts_for(lead):
                count = len(self.leads)
                self._follow(lead)
                if len(self.leads) > count:
                    return

    def _accounts_for(self, lead: Lead) -> bool:
        """Whether a known neuron that the last try left out lies between its kinks and the miss."""
        assert lead.stray is not None
        values = self.sketch.values(np.vstack([lead.evidence.points, lead.stray.missed]))
        separates = (values[:-1] * values[-1] < 0).all(axis=0)
        return bool((separates & (self.sketch.level_of >= lead.level)).any())

    def _try(self, lead: Lead, level: int) -> bool:
        sketch = self.sketch
        result = trace(self.view, sketch.base(level), sketch.base(), lead.evidence, self._nowhere)
        if result.fit.contradictory and result.hits >= LONG_RUN:
            # Most likely, a stranger's kink was taken for one of its own.
            lead.evidence = Evidence.of(lead.evidence.facet, patchy=lead.evidence.patchy)
            result = trace(
                self.view, sketch.base(level), sketch.base(), lead.evidence, self._nowhere
            )
        if neuron := self._accept(result):
            self.leads.remove(lead)
            self.next_key += 1
            # A neuron that seldom switches can be found after the neurons that read it.
            lower = [x for x in sketch.neurons if x.level <= neuron.level]
            readers = sketch.neurons[len(lower) :]
            self._adopt(
                self._with_readers(Sketch(sketch.dimension, [*lower, neuron]), readers, neuron)
            )
            if neuron.level >= 2:
                self.sharpen()
            return True
        evidence = result.fit.evidence
        if result.twin is not None and self._extend(result.twin, evidence.points, evidence, level):
            self.leads.remove(lead)
            return True
        # Kinks that contradict each other, or that failed twice alike, may include a stranger's.
        keep = result.stray is not None and len(evidence.points) > len(lead.evidence.points)
        lead.evidence = evidence if keep else Evidence.of(evidence.facet, patchy=evidence.patchy)
        lead.failed(level, self.next_key, result.stray, result.hits)
        return False

    def _accept(self, result: Trace) -> Neuron | None:
        """A piece of a deeper surface can hold as far as it was followed, yet be no neuron."""
        if result.error is None:
            return None
        sketch, points = self.sketch, result.fit.evidence.points
        neuron = self._settle(sketch, result, self.next_key, self._nowhere)
        doubtful = len(neuron.open) and not (self.lenient or neuron.evidence.patchy)
        if doubtful and shows_phantoms(self.view, sketch.hinges, sketch.row(neuron), points):
            return None
        return neuron

    def _follow(self, lead: Lead) -> None:
        assert lead.stray is not None
        lead.followed = True
        fit = fit_afresh(self.view, self.sketch.base(lead.level), lead.evidence)
        if self._search_stray(fit, self.sketch, lead.stray):
            lead.evidence, lead.level = replace(lead.evidence, patchy=True), -1

    def _search_stray(self, fit: Fit, others: Sketch, stray: Stray) -> bool:
        """Look for the neuron that bends a surface; true if the surface just ends."""
        stray, ends = narrow_down(fit, others.hinges, stray)
        if not ends:
            start, end = across(self.view, stray)
            with suppress(CurvedError):
                self._take_leads(scan(self.view, start, end - start, 0.0, 1.0))
        return ends

    def _settle(
        self, sketch: Sketch, result: Trace, key: int, hints: Floats, *, trusting: bool = True
    ) -> Neuron:
        """The neuron, without insignificant bends, and at the lowest level that the rest allow."""
        assert result.error is not None
        fit = result.fit
        level = int(sketch.level_of[: least_base(fit, hints)].max(initial=-1)) + 1
        # A bend that was barely crossed is too ill known to tell from zero, so try it.
        for candidate in range(level, sketch.depth + 1):
            base = sketch.base(candidate)
            if base.hinges.count >= fit.base.hinges.count:
                break
            lower = fit_afresh(self.view, base, fit.evidence)
            if lower.misfit < max(self.view.sigmas / 3, 2 * fit.misfit):
                fit = lower
                break
        fit = fit.within_chain() if trusting else fit
        row, keys = fit.row(without_phantoms(fit, hints)), sketch.keys[: fit.base.hinges.count]
        level = int(sketch.level_of[: len(keys)].max(initial=-1)) + 1
        affine, weights = row[: fit.first], row[fit.first :]
        reads = keys[weights != 0], weights[weights != 0]
        return Neuron(key, fit.evidence, affine, *reads, keys[fit.open], level, result.error)

    def _adopt(self, sketch: Sketch) -> None:
        self.sketch = sketch
        self.on_change()

    def _extend(self, index: int, hints: Floats, more: Evidence | None, level: int) -> bool:
        """Trace a known neuron again, near the hints and with more kinks; true if that worked."""
        view, (sketch, (neuron, *readers)) = self.view, self.sketch.split(index)
        evidence = neuron.evidence
        if more is not None:
            # The two were measured on scales of their own, so take the errors loosely.
            evidence = evidence.adding(more.points, 3 * more.errors)
            evidence = replace(evidence, patchy=evidence.patchy or more.patchy)
        for tried in range(min(max(level, neuron.level), sketch.depth), sketch.depth + 1):
            result = trace(view, sketch.base(tried), sketch.base(), evidence, hints[-30:])
            if result.error is not None:
                neuron = self._settle(
                    sketch,
                    result,
                    neuron.key,
                    hints,
                    trusting=more is not None or view.rng.random() < 0.5,
                )
                self._adopt(self._with_readers(sketch.adding(neuron), readers))
                return True
            if result.twin is not None:
                return self._merge(int(sketch.keys[result.twin]), neuron, readers)
        if result.stray is not None and self._search_stray(result.fit, sketch, result.stray):
            patchy = neuron._replace(evidence=replace(neuron.evidence, patchy=True))
            self.sketch = Sketch(view.dimension, [*sketch.neurons, patchy, *readers])
        return False

    def _merge(self, key: int, part: Neuron, readers: list[Neuron]) -> bool:
        """Two known neurons have proved to be parts of one."""
        before = self.sketch
        self.sketch = before.split(before.index(part.key))[0]
        index = self.sketch.index(key)
        if not self._extend(index, part.evidence.points, part.evidence, part.level):
            self.sketch = before
            return False
        self._adopt(self._with_readers(self.sketch, readers))
        return True

    def _with_readers(
        self, sketch: Sketch, readers: list[Neuron], new: Neuron | None = None
    ) -> Sketch:
        """Put neurons back after a change below them. Those that fit no more become leads.

        Args:
            new: A neuron that their surfaces have still to be followed across.
        """
        for neuron in readers:
            if refitted := self._refit(sketch, neuron):
                sketch = sketch.adding(self._across(sketch, refitted, new) if new else refitted)
            else:
                self.leads.append(Lead(neuron.evidence))
        return sketch

    def _across(self, sketch: Sketch, neuron: Neuron, new: Neuron) -> Neuron:
        """The neuron traced further, if its surface leads beyond the new one."""
        view, hinges, points = self.view, sketch.hinges, neuron.evidence.points
        index = sketch.index(new.key)
        heights = sketch.values(points)[:, index] / size(points)
        heights *= np.sign(heights[0])
        if neuron.level <= new.level or (heights < -1e-4).any():
            return neuron
        nearest = points[np.argsort(heights)[:10]]
        starts = np.vstack([nearest, scatter(view, new.evidence.points, 30)])
        crossings = np.tile(hinges.weights[index], (len(starts), 1))
        hints = project(view, hinges, sketch.row(neuron), starts, crossings)[0].points
        if not len(hints):
            return neuron
        result = trace(view, sketch.base(neuron.level), sketch.base(), neuron.evidence, hints)
        return neuron if result.error is None else self._settle(sketch, result, neuron.key, hints)

    def _refit(self, sketch: Sketch, neuron: Neuron) -> Neuron | None:
        view, evidence = self.view, neuron.evidence
        # With coarse answers, kinks that still fit are no sign that nothing has changed.
        intact = np.isin(neuron.reads, sketch.keys[sketch.level_of < neuron.level]).all()
        if intact and view.search.exact:
            heights = sketch.hinges.evaluate(evidence.points)[1] @ sketch.row(neuron)
            leeway = np.hypot(neuron.error, max(evidence.slack, view.slack)) * size(evidence.points)
            if (np.abs(heights) < view.sigmas * np.hypot(leeway, evidence.errors)).all():
                return neuron
        for level in range(min(neuron.level, sketch.depth), sketch.depth + 1):
            fit = fit_afresh(view, sketch.base(level), evidence)
            if fit.misfit < view.sigmas:
                return self._settle(sketch, Trace(fit, 0, neuron.error), neuron.key, self._nowhere)
        return None

    def correct(self, segment: Segment) -> None:
        """Trace again one of the lowest neurons that switch where the segment has no kink."""
        view, starts, ends = self.view, segment.corners[:-1].copy(), segment.corners[1:].copy()
        # Step off the kinks. The segment's own start may lie in the thinnest of slivers.
        margins = 1e-5 * (ends - starts)
        starts[1:], ends = (starts + margins)[1:], ends - margins
        before, after = self.sketch.values(starts), self.sketch.values(ends)
        leeway = view.sigmas * np.outer(size(starts), 3 * self.sketch.errors + view.slack)
        phantom = (before * after < 0) & (np.minimum(np.abs(before), np.abs(after)) > leeway)
        if len(at := np.flatnonzero(phantom.sum(axis=1))):
            # Where the function is constant, all kinks are hidden.
            values, noises = view.ask(np.stack([starts[at], ends[at]]))
            phantom[at] &= (norm(values[1] - values[0], axis=1) > 100 * noises.max(axis=0))[:, None]
        if len(suspects := np.flatnonzero(phantom.sum(axis=0))):
            index = int(suspects[min(view.rng.geometric(0.7), len(suspects)) - 1])
            at = np.flatnonzero(phantom[:, index])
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
        self.view, sketch = replace(self.view, rough=False), Sketch(self.view.dimension)
        for old in self.sketch.neurons:
            evidence = replace(old.evidence, slack=0.0)
            result = trace(
                self.view, sketch.base(old.level), sketch.base(), evidence, self._nowhere
            )
            if result.error is None:
                sketch = self._with_readers(sketch, [old])
            else:
                sketch = sketch.adding(self._settle(sketch, result, old.key, self._nowhere))
        self._adopt(sketch)

    def start_over(self) -> None:
        """Give every lead another chance. Every other time, let in neurons with phantoms."""
        self.sharpen()
        self.lenient = not self.lenient
        self.leads = [Lead(Evidence.of(lead.evidence.facet)) for lead in self.leads]
