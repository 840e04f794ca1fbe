"""Collect neurons: find the kinks that no known neuron explains, and trace each one's surface."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.network import Network
from netident.recovery.deep_relu.components import other_part
from netident.recovery.deep_relu.evidence import Evidence, Posterior, fit_afresh
from netident.recovery.deep_relu.folding import moved_neurons
from netident.recovery.deep_relu.levels import short_of_sibling
from netident.recovery.deep_relu.measuring import Segment, measure_facets, scan
from netident.recovery.deep_relu.open_bends import predicts_absent_kinks, spurious_crossings
from netident.recovery.deep_relu.orienting import rechained
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.screening import (
    NEVER,
    PendingSurface,
    across,
    narrow_down,
    next_levels,
    screen,
)
from netident.recovery.deep_relu.settling import (
    ERROR_SPREAD,
    is_copy,
    on_surfaces,
    settled,
    with_readers,
)
from netident.recovery.deep_relu.tracing import Deviation, trace
from netident.recovery.deep_relu.view import View, size
from netident.recovery.lines import CurvedError

MAX_NEURONS = 600
"""The time for one neuron grows with the cube of their number, to seconds at this size."""
SWEEPS_AT_FIRST, SWEEPS_PER_NEURON = 400, 40
"""Several times what a network of six layers takes."""
LONG_RUN = 10
"""Predictions in a row that hold for a surface only if most of the neurons before it are known."""
MAX_DETOURS = 16
"""Places where surfaces deviated that are searched in a row without finding a neuron. Each leads
to an earlier layer, or to nothing, so this is two descents through eight layers."""
DETOURS_PER_SEGMENT = 2
"""Further ones once those are spent, so that a function that is no network is soon given up."""
MAX_CORRECTIONS = 3
"""Earlier neurons that one surface may have traced again. It is then likely at fault itself."""
MAX_FAILURES = 4
"""To trace a known neuron again. Its kinks then belong to several, and it is given up."""
HINT_DISTANCES = np.geomspace(1e-2, 1e-8, 8)
"""From a place where a neuron is wrong, in spacings. A sliver may be of any width."""
MOST_HINTS = 30
"""That are traced from. More would repeat one another."""
LOWEST_FIRST = 0.7
"""The chance that the lowest suspect is corrected. It misleads the later ones, but is at times
beyond repair."""
KEEP_OPEN_BENDS = 0.8
"""The chance that a correction goes on from the old values, which are right nearly everywhere."""
CLOSER_TO_WALL = 0.1
"""Of a facet's distance from a wall, so that points around it may lie on either side of it."""
INHERITS_ERRORS = 2
"""From this level on, a neuron needs all digits of those before it."""


class Collector:
    """The neurons found so far, and the facets still unexplained.

    Attributes:
        detours: Deviations that have been followed since the last new neuron.
        lenient: Whether a neuron is accepted although it predicts kinks that are not there.
    """

    def __init__(self, view: View, on_change: Callable[[], None]) -> None:
        self.view, self.on_change = view, on_change
        self.partial, self.pending = PartialNetwork(view.dimension), list[PendingSurface]()
        self.next_key, self.detours, self.lenient = 0, 0, False
        self._joins_parts, self._failed = True, Counter[int]()
        self.activation, self._tried = view.search.activation, set[int]()

    def study(self, segment: Segment) -> None:
        """Follow up the kinks of a segment, and pending surfaces that new neurons may explain."""
        self._add_pending(segment)
        self.detours, sweeps = min(self.detours, MAX_DETOURS - DETOURS_PER_SEGMENT), 0
        while self.pending and self.partial.count < MAX_NEURONS:
            # Neurons that keep displacing one another must not go on for ever.
            if (sweeps := sweeps + 1) > SWEEPS_AT_FIRST + SWEEPS_PER_NEURON * self.partial.count:
                break
            levels = next_levels(self.partial, self.pending)
            level = int(levels.min())
            if level < (self.view.search.depth or NEVER):
                self._sweep([self.pending[k] for k in np.flatnonzero(levels == level)], level)
            elif self.detours < MAX_DETOURS and (waiting := self._unfollowed()):
                self._follow(max(waiting, key=lambda surface: (surface.hits, -surface.level)))
            else:
                break
            self._drop_explained()

    def correct(self, segment: Segment, rough: Network) -> bool:
        """Trace again one of the lowest neurons that switch where the segment has no kink.

        Args:
            rough: The known neurons with a readout, which tells whether a kink would show.

        Returns:
            Whether there was one.
        """
        errors = ERROR_SPREAD * self.partial.errors
        neurons, places = spurious_crossings(self.view, self.partial, errors, segment, rough)
        if (likely := self.partial.extrapolated(neurons, places)).any():
            neurons, places = neurons[likely], places[likely]
        if len(suspects := np.unique(neurons)):
            index = int(suspects[min(self.view.rng.geometric(LOWEST_FIRST), len(suspects)) - 1])
            self._extend(index, self._around(places[neurons == index]))
        return len(suspects) > 0

    def follow_into(self, fault: Floats) -> None:
        """Trace again, one level up, neurons that may bend at another in a corner near a fault."""
        for key in self.partial.keys[short_of_sibling(self.partial, fault, self.view.rng)]:
            if key in self.partial.keys:
                index = self.partial.index(key)
                self._extend(
                    index, self._around(fault[None]), level=self.partial.level_of[index] + 1
                )

    def take_over(self, partial: PartialNetwork) -> None:
        """Go on from the same neurons with better weights."""
        # Where a neuron was wrong, its readers' surfaces may have been traced as new neurons.
        for neuron in reversed(partial.neurons):
            if neuron.key in partial.keys and is_copy(self.view, partial, neuron):
                rest, (_, *readers) = partial.split(partial.index(neuron.key))
                partial = self._with_readers(rest, readers)
        self._adopt(partial)
        self._drop_explained()

    def sharpen(self) -> None:
        """Measure every neuron to the last digits that the answers have, and all from now on."""
        if not self.view.rough:
            return
        self.view, partial = replace(self.view, rough=False), PartialNetwork(self.view.dimension)
        for old in self.partial.neurons:
            result = trace(self.view, partial, old.level, replace(old.evidence, slack=0.0))
            if result.error is None:
                partial = self._with_readers(partial, [old])
            else:
                partial = partial.adding(settled(partial, result, old.key))
        self._adopt(partial)

    def move_to(self, view: View) -> None:
        """Go on in another folding of the box, which holds few of the pending facets."""
        self.partial, self.pending = moved_neurons(self.partial, self.view, view), []
        self.view = replace(view, rough=self.view.rough)

    def study_planes(self, segment: Segment) -> None:
        """Follow up only the kinks of the first layer. The others stay pending."""
        self._add_pending(segment)
        self._sweep([x for x in self.pending if x.level < 0], 0)

    def start_from_planes(self) -> None:
        """Forget all later neurons. From now on, only surfaces that meet count as one."""
        self.pending, self.lenient, self._tried, self._joins_parts = [], False, set(), False
        planes = (x for x in self.partial.neurons if not x.level)
        unoriented = (x._replace(evidence=replace(x.evidence, linear_share=np.nan)) for x in planes)
        self._adopt(PartialNetwork(self.view.dimension, unoriented))

    def start_over(self) -> None:
        """Try every pending surface again. Every other time, accept spurious zeros."""
        self.sharpen()
        self.lenient = not self.lenient
        self.pending = [PendingSurface(Evidence.of(x.evidence.facet)) for x in self.pending]

    def _unfollowed(self) -> list[PendingSurface]:
        return [x for x in self.pending if x.deviation is not None and x.hits and not x.followed]

    def _add_pending(self, segment: Segment, *, middle_only: bool = False) -> None:
        kinks, errors = segment.corners[1:-1], norm(segment.errors, axis=1)
        if not len(new := np.flatnonzero(segment.single & ~self._explains(kinks, errors))):
            return
        if middle_only:
            middle = (segment.corners[0] + segment.corners[-1]) / 2
            new = new[[np.argmin(norm(kinks[new] - middle, axis=1))]]
        facets = measure_facets(self.view, segment, new)
        self.pending += [PendingSurface(Evidence.of(facet)) for facet in facets]
        self._drop_explained()

    def _explains(self, points: Floats, errors: Floats) -> Bools:
        """Which kinks lie on a known surface."""
        return on_surfaces(self.view, self.partial, points, errors).sum(axis=1) > 0

    def _drop_explained(self) -> None:
        if facets := [surface.evidence.facet for surface in self.pending]:
            points, errors = [x.point for x in facets], [x.point_error for x in facets]
            explained = self._explains(np.array(points), np.array(errors))
            self.pending = [self.pending[k] for k in np.flatnonzero(~explained)]

    def _sweep(self, pending: list[PendingSurface], level: int) -> None:
        """Try surfaces as neurons of one level, until one points to a missing earlier neuron."""
        fresh = [x for x in pending if len(x.evidence.points) == 1 and not x.evidence.patchy]
        fresh = [x for x in fresh if x.screened != level]
        failures = screen(self.view, self.partial.base(level).hinges, fresh)
        for surface in fresh:
            surface.screened = -1 if surface in failures else level
        for surface, (deviation, hits) in failures.items():
            surface.failed(level, self.next_key, deviation, hits)
        # The strongest kinks are measured best.
        for surface in sorted(pending, key=lambda surface: surface.evidence.facet.normal_error):
            if surface in failures or surface not in self.pending:
                continue
            if self._try(surface, level):
                self.pending = [x for x in self.pending if x is not surface]
                self._drop_explained()
            elif self._worth_following(surface):
                count = len(self.pending)
                self._follow(surface)
                if len(self.pending) > count:
                    return

    def _worth_following(self, surface: PendingSurface) -> bool:
        """Whether a surface that has just failed is the quickest way to the next neuron."""
        # With coarse answers, an early failure may be the noise's doing.
        enough = surface.hits >= (1 if self.view.search.exact else LONG_RUN)
        if surface.deviation is None or not enough or self.detours >= MAX_DETOURS:
            return False
        return bool(next_levels(self.partial, [surface])[0] == NEVER)

    def _try(self, surface: PendingSurface, level: int) -> bool:
        """Whether the surface proves to be that of a new neuron, or more of a known one."""
        view, partial = self.view, self.partial
        # A neuron may only graze an edge of the box, and must then be traced as close to it.
        room = float(view.room(surface.evidence.facet.point).min())
        view = replace(view, margin=CLOSER_TO_WALL * room) if 0 < room < view.margin else view
        result = trace(view, partial, level, surface.evidence)
        if result.fit.contradictory and result.hits >= LONG_RUN:
            # Most likely, another neuron's kink was taken for one of its own.
            surface.evidence = Evidence.of(surface.evidence.facet, patchy=surface.evidence.patchy)
            result = trace(view, partial, level, surface.evidence)
        evidence, twin, neuron = result.fit.evidence, result.twin, None
        if result.error is not None:
            neuron = settled(partial, result, self.next_key)
            twin = other_part(view, partial, neuron) if self._joins_parts else None
        if twin is not None and self._extend(twin, evidence.points, evidence, level):
            return True
        if neuron is not None and self.partial is partial and self._is_whole(neuron):
            self._add(neuron)
            return True
        # Kinks that contradict each other, or that failed twice alike, may belong to two neurons.
        keep = result.deviation is not None and len(evidence.points) > len(surface.evidence.points)
        surface.evidence = evidence if keep else Evidence.of(evidence.facet, patchy=evidence.patchy)
        surface.failed(level, self.next_key, result.deviation, result.hits)
        return False

    def _is_whole(self, neuron: TracedNeuron) -> bool:
        """A piece of a deeper surface can hold as far as it was followed, yet be no neuron."""
        if self.lenient or not len(neuron.open):
            return True
        return not predicts_absent_kinks(self.view, self.partial, neuron)

    def _add(self, neuron: TracedNeuron) -> None:
        self.next_key, self.detours = self.next_key + 1, 0
        # A neuron that seldom switches can be found after the neurons that read it.
        lower = self.partial.up_to(neuron.level)
        readers = self.partial.neurons[lower.count :]
        self._adopt(self._with_readers(lower.adding(neuron), readers, neuron))
        self._drop_copy_of(neuron.key)
        if neuron.level >= INHERITS_ERRORS:
            self.sharpen()
        self._rechain(neuron.level + 1)
        # More readers tell more about the level before, but each try takes time in proportion.
        siblings = set(self.partial.keys[self.partial.level_of == neuron.level])
        if neuron.level and 2 * len(siblings - self._tried) >= len(siblings):
            self._rechain(neuron.level)

    def _rechain(self, lowest: int) -> None:
        """Solve this level and each later one anew, from the level before it."""
        if not self.view.search.exact or self.partial.depth <= INHERITS_ERRORS:
            return
        if not self._tried:
            lowest = 1
        for level in range(lowest, self.partial.depth):
            partial = self.partial
            self._tried |= set(partial.keys[partial.level_of == level])
            lower, activation = rechained(self.view, partial, level, self.activation)
            later, base = partial.neurons[len(lower) :], PartialNetwork(partial.dimension, lower)
            better, displaced = with_readers(self.view, base, later, None)
            # The kinks of later neurons test the new weights where their own kinks do not.
            if displaced:
                continue
            self.activation = activation
            self._adopt(better)
            for key in (x.key for x in lower if x.level == level - 1 and len(x.open)):
                if key in self.partial.keys:
                    self._drop_copy_of(key)

    def _follow(self, surface: PendingSurface) -> None:
        """Look for the cause of a deviation: a known neuron that is wrong there, or a new one."""
        assert surface.deviation is not None
        surface.followed, self.detours = True, self.detours + 1
        if surface.corrections < MAX_CORRECTIONS and self._correct_before(surface):
            surface.corrected()
            return
        fit = fit_afresh(self.view, self.partial.base(surface.level), surface.evidence)
        if self._search_deviation(fit, self.partial, surface.deviation):
            surface.evidence, surface.level = replace(surface.evidence, patchy=True), -1

    def _correct_before(self, surface: PendingSurface) -> bool:
        """Trace again the lowest neuron that the surface met where that was never measured."""
        assert surface.deviation is not None
        partial, (found, missed) = self.partial, surface.deviation
        before, after = partial.values(np.stack([found, missed]))
        met = np.flatnonzero((before * after < 0) & (partial.level_of < surface.level))
        places = found + np.outer(before[met] / (before - after)[met], missed - found)
        if not len(likely := np.flatnonzero(partial.extrapolated(met, places))):
            return False
        return self._extend(int(met[likely[0]]), self._around(places[likely[:1]]))

    def _around(self, places: Floats) -> Floats:
        lengths = self.view.spacing * np.outer(size(places), HINT_DISTANCES).reshape(-1, 1)
        places = np.repeat(places, len(HINT_DISTANCES), axis=0)
        return places + lengths * self.view.directions(len(places))

    def _search_deviation(
        self, fit: Posterior, others: PartialNetwork, deviation: Deviation
    ) -> bool:
        """Look for the neuron that bends a surface; true if the surface just ends."""
        deviation, ends = narrow_down(fit, others.hinges, deviation)
        if not ends:
            start, end = across(self.view, deviation)
            with suppress(CurvedError):
                self._add_pending(scan(self.view, start, end - start, 0.0, 1.0), middle_only=True)
        return ends

    def _adopt(self, partial: PartialNetwork) -> None:
        self.partial = partial
        self.on_change()

    def _with_readers(
        self, partial: PartialNetwork, readers: list[TracedNeuron], new: TracedNeuron | None = None
    ) -> PartialNetwork:
        partial, displaced = with_readers(self.view, partial, readers, new)
        self.pending += [PendingSurface(evidence) for evidence in displaced]
        return partial

    def _drop_copy_of(self, key: int) -> None:
        """A neuron that is new, or was traced further, may cover the surface of another."""
        view, partial, index = self.view, self.partial, self.partial.index(key)
        facets = [x.evidence.facet for x in partial.neurons]
        points, errors = np.array([x.point for x in facets]), [x.point_error for x in facets]
        for other in np.flatnonzero(on_surfaces(view, partial, points, np.array(errors))[:, index]):
            if other != index and is_copy(view, partial, partial.neurons[other]):
                rest, (_, *readers) = partial.split(int(other))
                self._adopt(self._with_readers(rest, readers))
                return

    def _extend(
        self, index: int, hints: Floats, more: Evidence | None = None, level: int = 0
    ) -> bool:
        """Trace a known neuron again, near the hints and with more kinks; true if that worked."""
        view, (partial, (old, *readers)) = self.view, self.partial.split(index)
        evidence, neuron, near = old.evidence, None, hints[-MOST_HINTS:]
        if more is not None:
            # The two were measured on scales of their own, so take the errors loosely.
            evidence = evidence.adding(more.points, ERROR_SPREAD * more.errors)
            evidence = replace(evidence, patchy=evidence.patchy or more.patchy)
        else:
            evidence = replace(evidence, refuted=(*evidence.refuted, near))
        for tried in range(min(max(level, old.level), partial.depth), partial.depth + 1):
            result = trace(view, partial, tried, evidence, near)
            if result.twin is not None:
                return self._merge(int(partial.keys[result.twin]), old, readers)
            if result.error is None:
                continue
            # Where it was wrong, the chain may have been the cause, or its old open bends.
            as_chain = more is not None or bool(view.rng.integers(2))
            like = old if more is None and view.rng.random() < KEEP_OPEN_BENDS else None
            neuron = settled(partial, result, old.key, hints, as_chain=as_chain, like=like)
            evidence, starts = result.fit.evidence, near if more is None else None
            # Its surface may end at a neuron of its own level, which it then reads.
            if not (view.search.exact and predicts_absent_kinks(view, partial, neuron, starts)):
                break
        if neuron is not None:
            del self._failed[old.key]
            self._adopt(self._with_readers(partial.adding(neuron), readers))
            self._drop_copy_of(neuron.key)
            self._rechain(neuron.level + 1)
            return True
        self._failed[old.key] += 1
        if view.search.exact and self._failed[old.key] >= MAX_FAILURES and old.level:
            del self._failed[old.key]
            self._adopt(self._with_readers(partial, readers))
            return False
        # Under noise, the search may lead to the same surface again and again.
        self.detours += not view.search.exact
        deviation = result.deviation if view.search.exact or self.detours < MAX_DETOURS else None
        if deviation and self._search_deviation(result.fit, partial, deviation):
            patchy = old._replace(evidence=replace(old.evidence, patchy=True))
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
