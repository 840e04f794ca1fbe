"""The search as a whole: trace neurons, assemble a network, and go where it is wrong."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from netident.activations import get_activation
from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.oracle import BudgetSpent
from netident.recovery.candidate import Candidate
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import as_traced, lift, with_skips
from netident.recovery.deep_relu.coarse_finishing import CoarseFinisher
from netident.recovery.deep_relu.collecting import MAX_NEURONS, Collector
from netident.recovery.deep_relu.finishing import LAYERING_SLACK, NEAR, STALLED, Assembled, Finisher
from netident.recovery.deep_relu.folding import is_outside, refolded, span_of
from netident.recovery.deep_relu.layering import Layering, layered
from netident.recovery.deep_relu.levels import with_one_raised, with_thin_level_lowered
from netident.recovery.deep_relu.loose_weights import (
    with_loose_weights_fitted,
    with_open_bends_reset,
    with_outgoing_fitted,
)
from netident.recovery.deep_relu.measuring import Segment
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.patching import patcher_for
from netident.recovery.deep_relu.plain_layers import PlainLayers
from netident.recovery.deep_relu.rounding import with_noise_measured
from netident.recovery.deep_relu.segments import (
    across_missing_planes,
    badly_matched,
    carried_over,
    first_line,
    segments_from,
)
from netident.recovery.deep_relu.span import leaves_span, restrict_to_span
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.tilts import Tilt
from netident.recovery.deep_relu.view import MANY_DIMENSIONS, View, size
from netident.recovery.identification import identified
from netident.recovery.lines import CurvedError
from netident.recovery.search import Search, radii

REPORT_SECONDS = 0.5
"""Between two counts of the neurons. A line for each neuron would flood a log."""
MOST_VERIFIED = 300
"""Neurons that can be put into layers within seconds, after a run has been stopped."""
IDLE_ROUNDS = 6
"""Rounds in a row without progress, after which every pending surface gets another chance."""
MAX_RESTARTS, RESTARTS_IN_ALL = 4, 12
"""In a row, which gives strict and lenient tracing two turns each; and with progress in between."""
MOST_TRACED_AGAIN = 100
"""Neurons in a second attempt. With more, it would take minutes."""
MAX_REJECTIONS = 25
"""By the final check. Each shows a sliver, and deep narrow networks have a dozen or so."""
MAX_NOISE = 1e-5
"""Above this, a kink cannot be told from its neighbours."""

MOST_CORRECTIONS = 2
"""In a round. Its segments mostly show the same fault, and each correction outdates the readout."""
THOROUGH = 2, 4
"""Idle rounds, at which finishing is tried from furthest off. Coarse fits take longer."""
NEARLY_WHOLE = 1e6
"""A misfit, in tolerances, of 1% of the spread. A missing neuron mostly leaves more."""
PATCHED_DEPTH, MOST_PATCHED = 5, 60
"""Layers, with fewer of which tracing follows a late neuron as well; and candidates in a row."""
PATCHED_REJECTIONS = 3
"""After this many, tracing has lost its way at any depth, mostly on one neuron's open weights."""
DEEP = 3
"""Layers. With fewer, a neuron that is always on gives only the outputs a skip."""
LOOSE_FITS = 4
"""In a round. After each, the earlier answers that are still missed show the next sliver."""
SITES_PER_SPAN, MOST_SPANS = 4, 3
"""Points that widen a span that proved too small. After this many spans, all inputs are used."""
OFF_SPAN = 2.0
"""Tolerances by which an answer may differ from that at its projection on the span."""
TILTED = 0.4
"""From this many on, a span from coarse answers is measured again. The check allows few more
where the function is flat."""
LINES_FOR_PLANES = 6, 2
"""In a row without a new one: in a box, where many planes cut off corners only; and without,
where each line through coarse answers hides a few."""
FIRST_ANSWERS = 100
"""Besides two for each dimension: more than a small network's readout has weights."""
AROUND_NEURON = 8, 4
"""Answers on each new neuron's surface, and as many near it, which fix its outgoing weights.
Fewer do in many dimensions, where a neuron is seldom confined to a sliver."""
MOST_FAILURES = 20
"""Of a rejection, the worst. The rest lie mostly in the same slivers."""


def deep_relu_candidates(search: Search) -> Iterator[Candidate]:
    """Networks of ReLU or leaky ReLU layers that match every point asked.

    Keeps `search.best` up to date, and sets `search.reason` when it gives up.
    """
    if search.activation and not search.activation.homogeneous:
        search.reason = f"Deep networks of {search.activation} are not supported."
        return
    if search.noise > MAX_NOISE:
        search.reason = (
            f"Its answers carry noise of {search.noise:.0e} of their spread, which can hide the "
            f"neurons of one layer. A deeper ReLU network needs less than {MAX_NOISE:.0e}."
        )
        return
    try:
        # This line comes first because it turns a curved function away cheaply.
        search.progress("Looking for the kinks of a deep network")
        view, first = first_line(with_noise_measured(search))
        sites = np.empty((0, search.n_inputs))
        while True:
            try:
                narrow = len(sites) < SITES_PER_SPAN * MOST_SPANS
                inner = restrict_to_span(view, sites) if narrow else view
                yield from _DeepSearch(search, *carried_over(inner, first))
                break
            except _SpanTooSmallError as error:
                sites = np.vstack([sites, error.sites])
    except CurvedError:
        search.reason = "Its kinks are too many, or it is not piecewise linear."
    else:
        search.reason = "Some of its kinks lie on no neuron that could be traced."


class _SpanTooSmallError(Exception):
    """At some sites, the function depends on a direction that no sampled gradient showed."""

    def __init__(self, sites: Floats) -> None:
        self.sites = sites


class _DeepSearch:
    def __init__(self, search: Search, view: View, first: Segment) -> None:
        self.search, self.rejections, self._layered_up_to = search, 0, 0
        self._tilt: Tilt | None = None
        self._known_in_layers = 0, 0
        self._earlier: Candidate | None = None
        self._reported = -np.inf
        self.view, self.first = view, first
        self.collector = Collector(
            replace(view, rough=view.dimension > MANY_DIMENSIONS), self._report
        )
        answers = Answers.ask(view, view.sample(FIRST_ANSWERS + 2 * view.dimension))
        self.finisher = (Finisher if search.exact else CoarseFinisher)(view, answers)

    @property
    def answers(self) -> Answers:
        return self.finisher.answers

    def __iter__(self) -> Iterator[Candidate]:
        try:
            if self.view.folded or not self.search.exact:
                self._find_planes_first()
            yield from self._candidates(self.first)
            if self._deserves_second_attempt():
                self._keep_verified()
                self._earlier, self.rejections = self.search.verified, 0
                self.collector.start_from_planes()
                yield from self._candidates(first_line(self.view)[1])
        except (BudgetSpent, KeyboardInterrupt, np.linalg.LinAlgError):
            self._keep_verified()
            raise
        self._keep_verified()

    def _deserves_second_attempt(self) -> bool:
        """In a sliver or under noise, two neurons can pass for parts of one, beyond repair."""
        partial = self.collector.partial
        return partial.depth > self.view.choose((2, 1)) and partial.count <= MOST_TRACED_AGAIN

    def _keep_verified(self) -> None:
        """Leave the best whole network, and the leading layers that stand without the rest."""
        self._assemble()
        partial = self.collector.partial
        depth = max(1, partial.level_of[MOST_VERIFIED:].min(initial=partial.depth))
        leading = partial.up_to(depth - 1)
        if leading.count:
            self._keep(layered(self.view, leading, self.answers))

    def _keep(self, plain: Layering | None) -> None:
        if plain is not None and plain.members:
            # Until a check has passed, a layer may lack a rare neuron, and its readers a weight.
            # Without a box the first cannot, since far out its neurons are on half of the time.
            layers = plain.members[: 1 if self.view.bounded else 2]
            doubts = tuple(plain.doubts[members] for members in layers)
            if self.view.bounded and len(layers[0]) < 2:
                # A lone plane may be a later neuron's, with all others off around it.
                doubts = (np.full(1, np.inf),)
            kept = self._lifted(Candidate(plain.network, error_bounds=doubts))
            if self._earlier is not None:
                kept = max(kept, self._earlier, key=self._identified)
            self.search.verified = kept

    def _identified(self, candidate: Candidate) -> int:
        return sum(int(marks.sum()) for marks in identified(self.search, candidate))

    def _report(self) -> None:
        if (now := time.monotonic()) > self._reported + REPORT_SECONDS:
            self._reported = now
            self.search.progress(f"Neurons traced: {self.collector.partial.count}")

    def _candidates(self, first: Segment) -> Iterator[Candidate]:
        collector, finisher, segments, known = self.collector, self.finisher, [first], 0
        for idle in self._rounds():
            for segment in segments:
                collector.study(segment)
            self._ask_around(segments, known)
            rough, before = self._assemble(), collector.partial
            if self.view.bounded and idle >= IDLE_ROUNDS and not idle % STALLED:
                misfit = self.answers.misfit(rough(self.answers.points))
                collector.follow_into(self.answers.points[misfit.argmax()])
                rough = self._assemble()
            if self.search.exact and before.depth > 1:
                rough = self._with_better_weights(rough, idle)
            if self.search.exact or self.view.bounded:
                rough = self._in_plain_layers(rough, idle)
            suspects = segments if collector.partial is before else []
            corrections, before = 0, collector.partial
            for segment in suspects:
                corrections += corrections < MOST_CORRECTIONS and collector.correct(segment, rough)
            rough = rough if collector.partial is before else self._assemble()
            thorough = idle % IDLE_ROUNDS == self.view.choose(THOROUGH)
            found = finisher.candidate(collector.partial, rough, idle, thorough=thorough)
            network = finisher.best(rough)
            if found is not None:
                network, found = found.network, self._lifted(found)
                self.search.best = found.network
                # The run may be stopped during the check, and never come back here.
                self._keep(finisher.layering)
                yield found
                matched = self.answers
                self._take_rejection(network, rough)
                yield from self._patched(found, matched)
            segments, known = self._segments_through_misfit(network, idle), collector.next_key

    def _patched(self, rejected: Candidate, answers: Answers) -> Iterator[Candidate]:
        """Candidates that differ in single neurons, for as long as such patches work."""
        search, partial = self.search, self.collector.partial
        is_relu = not rejected.network.layers[0].activation.tails[0].slope
        due = partial.depth >= PATCHED_DEPTH or self.rejections >= PATCHED_REJECTIONS
        if not (search.exact and is_relu and due):
            return
        patcher = patcher_for(self.view, partial, answers)
        for _ in range(MOST_PATCHED):
            if patcher is None or search.failures is None:
                return
            if (network := patcher.patched(search.failures[:MOST_FAILURES])) is None:
                return
            search.best = network
            # A patch may stand for a neuron of any layer but the first, and the next one reads it.
            bounds = list(rejected.error_bounds or ())[:2]
            yield Assembled(rejected.network, bounds, network).candidate

    def _find_planes_first(self) -> None:
        """A plane that is found late has all its readers traced again, or ill traced."""
        view, collector, idle = self.view, self.collector, 0
        most = MAX_NEURONS if view.basis is None else view.dimension
        collector.study_planes(self.first)
        while (
            idle < LINES_FOR_PLANES[not view.bounded] and (count := collector.partial.count) < most
        ):
            with suppress(CurvedError):
                planes = collector.partial
                line = across_missing_planes(view, planes) if view.folded else first_line(view)[1]
                collector.study_planes(line)
            idle = idle + 1 if collector.partial.count == count else 0

    def _with_better_weights(self, rough: Network, idle: int) -> Network:
        """Settle what the kinks leave loose: from the layers' structure, then from the values."""
        collector = self.collector
        if idle and self.answers.worst(rough) > NEAR and collector.next_key > self._layered_up_to:
            self._layered_up_to, partial = collector.next_key, collector.partial
            plain = layered(self.view, partial, self.answers.loosened(LAYERING_SLACK))
            if self.answers.robust_loss(plain.network) < self.answers.robust_loss(rough) / 2:
                collector.take_over(as_traced(plain, partial))
                rough = self._assemble()
        due = idle % IDLE_ROUNDS == 1 and self.answers.worst(rough) > NEAR
        if due and (
            reset := with_open_bends_reset(self.view, collector.partial, self.answers, rough)
        ):
            collector.take_over(reset)
            rough = self._assemble()
        if idle % IDLE_ROUNDS == STALLED + 1 and self.answers.worst(rough) > 1:
            for raised in with_one_raised(collector.partial, self.view.rng):
                if fitted := with_loose_weights_fitted(raised, self.answers, rough, self.view.rng):
                    collector.take_over(fitted)
                    rough = self._assemble()
                    break
        for _ in range(LOOSE_FITS):
            if (misfit := self.answers.worst(rough)) < NEAR:
                self.finisher.take_missed(rough, max(1.0, 2 * misfit))
            if not 1 < self.answers.worst(rough) < (np.inf if idle else NEARLY_WHOLE):
                break
            fitted = with_loose_weights_fitted(
                collector.partial, self.answers, rough, self.view.rng
            )
            if fitted is None:
                break
            collector.take_over(fitted)
            rough = self._assemble()
        return rough

    def _in_plain_layers(self, rough: Network, idle: int) -> Network:
        """Once after each new kink or rejection, if the neurons nearly match or tracing stalls."""
        partial, answers = self.collector.partial, self.answers
        known = self.rejections, sum(len(x.evidence.points) for x in partial.neurons)
        due = known != self._known_in_layers and (idle >= STALLED or answers.worst(rough) < NEAR)
        is_open = partial.depth >= DEEP and any(len(x.open) for x in partial.neurons)
        if not (due and is_open) or partial.count > MOST_VERIFIED:
            return rough
        lower = with_thin_level_lowered(self.view, partial)
        partial = lower if lower is not None and lower.count == partial.count else partial
        self._known_in_layers, layers = known, PlainLayers(self.view, partial, answers)
        plain = layers.as_traced()
        if answers.worst(network := self._with_skips(plain)) > 1:
            outgoing = list(layers.open_outgoing())
            plain = with_outgoing_fitted(plain, answers, network, outgoing, self.view.rng)
            network = self._with_skips(plain)
        if (
            answers.worst(network) < 1
            or answers.robust_loss(network) < answers.robust_loss(rough) / 2
        ):
            self.collector.take_over(plain)
            return self._assemble()
        return rough

    def _rounds(self) -> Iterator[int]:
        """The number of idle rounds before each one, for as long as going on is worthwhile."""
        collector, most, idle, restarts = self.collector, 0, 0, 0
        while most < MAX_NEURONS and self.rejections < MAX_REJECTIONS:
            rejections = self.rejections
            yield idle
            idle = 0 if collector.partial.count > most or self.rejections > rejections else idle + 1
            most = max(most, collector.partial.count)
            if idle and not idle % IDLE_ROUNDS:
                restarts += 1
                if idle == MAX_RESTARTS * IDLE_ROUNDS or restarts > RESTARTS_IN_ALL:
                    return
                collector.start_over()

    def _take_rejection(self, rejected: Network, rough: Network) -> None:
        self.rejections += 1
        if self.search.failures is None:
            return
        failures = self.search.failures[:MOST_FAILURES]
        if self.view.folded:
            if (outside := leaves_span(self.view.whole, span_of(self.view), failures)).any():
                raise _SpanTooSmallError(failures[outside][:SITES_PER_SPAN])
        elif self.view.basis is not None:
            values = self.search(failures)
            off_span = self._off_span(failures, values)
            if not self.search.exact and (tilted := off_span > TILTED).any():
                self._tilt = self._tilt or Tilt(self.view.search, self.view.basis)
                sites = self.view.contract(failures[tilted][:SITES_PER_SPAN])
                self._tilt.measure_with(rejected, sites)
                self.view = replace(self.view, duals=self._tilt.rows)
                off_span = self._off_span(failures, values)
            if (outside := off_span > OFF_SPAN).any():
                raise _SpanTooSmallError(failures[outside][:SITES_PER_SPAN])
        view, points = self.view, self.view.contract(failures)
        # They may lie outside a folded cube.
        asked = view.whole.ask(failures) if view.folded else view.ask(points)
        self.finisher.take_rejection(Answers.of(view, points, *asked), rejected, rough)

    def _off_span(self, points: Floats, values: Floats) -> Floats:
        """The tolerances by which answers differ from those at their projections on the span."""
        inside = Answers.ask(self.view, self.view.contract(points))
        return inside.misfit(values) * size(inside.points) / size(points)

    def _lifted(self, found: Candidate) -> Candidate:
        """In the search's coordinates. Its bounds cover how far a tilt has turned each neuron."""
        network, bounds = lift(found.network, self.view), found.error_bounds
        if bounds and self.view.folded:
            distortion = np.linalg.cond(self.view.contract(span_of(self.view)))
            bounds = (distortion * bounds[0], *bounds[1:])
        elif bounds and self.view.duals is not None:
            before = self.view.expand(found.network.layers[0].weights[INPUT])
            turned = radii(network.layers[0].weights[INPUT] - before) / (radii(before) + 1e-300)
            bounds = (bounds[0] + turned, *(x + turned.max() for x in bounds[1:]))
        return Candidate(network, error_bounds=bounds)

    def _ask_around(self, segments: list[Segment], known: int) -> None:
        """Ask in every piece of the segments, and on both sides of each new neuron's surface."""
        new = [x for x in self.collector.partial.neurons if x.key >= known]
        count = AROUND_NEURON[self.collector.view.rough]
        beside = [scatter(self.view, neuron.evidence.points, count) for neuron in new]
        beside += [self.view.rng.permutation(neuron.evidence.points)[:count] for neuron in new]
        middles = [(x.corners[1:] + x.corners[:-1]) / 2 for x in segments]
        self.finisher.ask(
            self.view.confine(np.vstack([self.answers.points[:0], *middles, *beside]))
        )

    def _with_skips(self, partial: PartialNetwork) -> Network:
        activation = self.search.activation or get_activation("relu")
        return with_skips(partial, self.answers, activation, np.ones(partial.count))

    def _assemble(self) -> Network:
        network = self._with_skips(self.collector.partial)
        self.search.best = lift(network, self.view)
        return network

    def _segments_through_misfit(self, network: Network, idle: int) -> list[Segment]:
        view, partial = self.view, self.collector.partial
        chosen = badly_matched(view, partial, self.answers, network, stalled=idle > 0)
        if view.folded and is_outside(worst := self.answers.points[chosen[0]]):
            self.view = view = refolded(view, worst)
            self.collector.move_to(view)
            self.finisher.move_to(view)
        return [x for start in self.answers.points[chosen] for x in segments_from(view, start)]
