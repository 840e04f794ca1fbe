"""From neurons traced with coarse answers to a candidate for the final check.

Tracing then leaves errors about as large as the tolerance, loose weights, and no sign of the
faintest neurons. So the network is fitted to the values, by whichever change removes most of the
misfit, and each attempt goes on from the best one so far. Misfits are in tolerances.
"""

from collections.abc import Callable, Iterator

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.candidate import Candidate
from netident.recovery.deep_relu.answers import Answers, robust_loss
from netident.recovery.deep_relu.assembly import with_skips
from netident.recovery.deep_relu.descending import descended
from netident.recovery.deep_relu.fewer_skips import needed_reaches, with_reaches
from netident.recovery.deep_relu.finishing import LENIENT, NEAR, STALLED, Assembled, Finisher
from netident.recovery.deep_relu.growing import grown, likely_layers, pruned, with_faint_neurons
from netident.recovery.deep_relu.levels import with_thin_level_lowered
from netident.recovery.deep_relu.mending import Mend, Mender, testing_points, with_readout_fitted
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.plain_layers import PlainLayers
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View

FAINT_NEURONS = 2000.0
"""2% of the spread in float32, which a few faint neurons may account for."""
CORNER_ROUNDS = 6
"""Further idle rounds in a box, before the first attempt from afar. A neuron that cuts off a corner
takes that many to trace, and is then known far better than from a fit."""
MATCH = 2.0
"""The worst misfit at which fitting stops. The check allows at least half as much again."""
BETTER = 0.9
"""A candidate must stay below this share of the misfit at which the last one failed."""
NEW_START = 0.7
"""Of the loss of the traced neurons that were last started from. Noise alone changes it less."""
PLAINER = 3.0
"""A plainer form is started from if it is off by at most this factor, and one tolerance besides.
Further weights take up some of the errors of tracing."""
FITTING_GAIN = 30.0
"""The most by which a fit of all weights shrinks those errors."""
USUAL = 0.7
"""The quantile of the misfit by which forms are judged. Faults in a region are mended later."""
EQUATIONS, MOST_PER_POINT = 4, 3
"""For each weight, since it shows only where its neurons are on; and the outputs that count."""
MOST_CHANGES = 12
"""In one attempt. Tracing then gets another turn."""
DECISIVE, WORTHWHILE = 0.5, 0.2
"""Of the loss at the answers that are missed. A change that removes the first share is taken at
once, and otherwise the best, if it removes the second."""
MISSED = 0.5
"""A smaller misfit may be the noise's."""
NEW_NEURON = 0.8, 5.0
"""A factor on the gain from a new neuron, and a loss against it. It takes up some of any misfit."""
BULK, LOCAL = 0.95, 10.0
"""A fault is local if the worst misfit is that many times this quantile."""
NEARBY, FEW = 300, 15
"""New points around missed ones, so that a network learns a region and not a point. With fewer
than the second number, any neuron could explain them."""
TESTS, TESTING_POINTS = 8, 160
"""Rounds of new points for a neuron that has changed, each with a few for each of its weights."""


class CoarseFinisher(Finisher):
    def __init__(self, view: View, answers: Answers) -> None:
        super().__init__(view, answers)
        self._fitted: Assembled | None = None
        self._start: Network | None = None
        self._spoilt, self._sampled = False, 0
        self._ceiling, self._stuck, self._missed = np.inf, False, answers.points[:0]

    def best(self, rough: Network) -> Network:
        # A fit that is stuck may have blurred a missing neuron, so the two take turns.
        if self._fitted is None or (self._stuck and self.view.rng.integers(2)):
            return rough
        return self._fitted.network

    def candidate(
        self, partial: PartialNetwork, rough: Network, idle: int, *, thorough: bool
    ) -> Candidate | None:
        limit = min(self._ceiling, MATCH)
        if self.view.bounded and self._fitted is None:
            thorough, idle = thorough and idle > CORNER_ROUNDS, idle - CORNER_ROUNDS
        if self._spoilt:
            thorough, self._stuck, self._spoilt = True, True, False
        if self._fitted is not None and not self._stuck:
            self._fitted = self._mended(self._fitted, limit)
        if not self._matches(limit) and (thorough or self._is_new_start(rough, idle)):
            fresh = self._mended(self._started(partial, rough), limit)
            if self._fitted is None or self.answers.worst(fresh.network) < limit:
                self._fitted = fresh
            self._fitted = min(fresh, self._fitted, key=self._loss)
        self._stuck = not self._matches(min(self._ceiling, LENIENT))
        return None if self._stuck or self._fitted is None else self._fitted.candidate

    def take_rejection(self, there: Answers, rejected: Network, rough: Network) -> None:
        super().take_rejection(there, rejected, rough)
        worst = self.answers.take(slice(-len(there.points), None)).worst(rejected)
        self._ceiling, self._missed = max(1.0, min(self._ceiling, BETTER * worst)), there.points
        # If the fit has lost what tracing had right, a new start is due.
        self._spoilt = PLAINER * there.worst(rough) < there.worst(rejected)

    def _loss(self, form: Assembled) -> float:
        return self.answers.robust_loss(form.network)

    def _matches(self, limit: float) -> bool:
        return self._fitted is not None and self.answers.worst(self._fitted.network) < limit

    def _is_new_start(self, rough: Network, idle: int) -> bool:
        """An attempt takes as long as dozens of rounds of tracing, so tracing goes first."""
        reach, loss = FAINT_NEURONS if idle >= STALLED else NEAR, self.answers.robust_loss
        if (worst := self.answers.worst(rough)) < reach and self._start is None:
            self.take_missed(rough, max(1.0, 2 * worst))
        improved = self._start is None or loss(rough) < NEW_START * loss(self._start)
        return improved and self.answers.worst(rough) < reach

    def _started(self, partial: PartialNetwork, rough: Network) -> Assembled:
        """The plainest form of the traced neurons that is about as close as any, in the main."""
        self._start, earlier = rough, Answers.of(self.view, *self.view.history.rows())
        wanted = EQUATIONS * rough.n_parameters // min(rough.n_outputs, MOST_PER_POINT)
        # The answers from tracing come in tight clusters, which say little more than one each.
        if (lacking := wanted // 2 - self._sampled) > 0:
            self._sampled += lacking
            self.ask(self.view.sample(lacking))
        chosen = self.view.rng.permutation(len(earlier.points))[len(self.answers.points) : wanted]
        self.answers = self.answers.joined(earlier.take(chosen))
        partial = self._flattened(partial, rough)
        forms = sorted(
            self._all_forms(partial), key=lambda x: (x.network.n_parameters, self._loss(x))
        )
        usual = np.array([self._usual_misfit(x.network) for x in forms])
        most = PLAINER * usual.min() + 1
        close, near = (forms[np.argmax(usual <= x * most)] for x in (1, FITTING_GAIN))
        # A plainer one may lack a faint neuron that is always on, so later starts take turns.
        if near is not close and (self._fitted is None or self.view.rng.integers(2)):
            near = near._replace(network=self._fit(self._with_faint_neurons(near).network))
            if self._usual_misfit(near.network) <= most:
                return self._with_always_on(near, partial)
        return self._with_faint_neurons(self._with_always_on(close, partial))

    def _with_faint_neurons(self, form: Assembled) -> Assembled:
        return form._replace(network=with_faint_neurons(self.view, form.network, self.answers))

    def _with_always_on(self, form: Assembled, partial: PartialNetwork) -> Assembled:
        """In a box, such neurons take far fewer weights than the skips that stand for them."""
        hidden = form.network.hidden
        if self.view.search.limits is None or all(len(x.weights) == 1 for x in hidden):
            return form
        layers = PlainLayers(self.view, partial, self.answers)
        plain = layers.as_network(hidden[0].activation)
        plain = self._fit(with_readout_fitted(plain, self.answers))
        is_close = self._usual_misfit(plain) <= max(1.0, self._usual_misfit(form.network))
        return form._replace(network=plain) if is_close else form

    def _all_forms(self, partial: PartialNetwork) -> Iterator[Assembled]:
        for form in self._forms(partial):
            hidden = needed_reaches(form.network, self.answers)
            shorter = [
                with_reaches(form.network, self.answers, [*hidden, 1 + skip])
                for skip in (0, sum(hidden[-1:]))
            ]
            for network in (form.network, *shorter):
                yield form._replace(network=with_readout_fitted(network, self.answers))

    def _usual_misfit(self, network: Network) -> float:
        return float(np.quantile(self.answers.misfit(network(self.answers.points)), USUAL))

    def _flattened(self, partial: PartialNetwork, rough: Network) -> PartialNetwork:
        def misfit(neurons: PartialNetwork) -> float:
            signs, activation = np.ones(neurons.count), rough.layers[0].activation
            network = with_skips(neurons, self.answers, activation, signs)
            return self._usual_misfit(with_readout_fitted(network, self.answers))

        while lower := with_thin_level_lowered(self.view, partial):
            if misfit(lower) > PLAINER * misfit(partial) + 1:
                break
            partial = lower
        return partial

    def _mended(self, form: Assembled, limit: float) -> Assembled:
        network, has_skips = form.network, not form.network.is_chain
        for _ in range(MOST_CHANGES):
            self._look_further(network)
            if self.answers.worst(network) >= limit:
                if (changed := self._changed(network)) is None:
                    break
                network = pruned(changed, self.answers, form.built.widths)
            elif has_skips:
                network, has_skips = self._without_skips(network, limit), False
            else:
                break
        return form._replace(network=network)

    def _look_further(self, network: Network) -> None:
        """At the answers from tracing, and around the points that were last missed."""
        count, worst = len(self.answers.points), max(1.0, self.answers.worst(network))
        self.take_missed(network, worst)
        if len(self._missed):
            self._ask_near(self._missed)
        new = self.answers.take(slice(count, None))
        self._missed = new.points[new.misfit(network(new.points)) > worst]

    def _ask_near(self, points: Floats) -> None:
        self.ask(self.view.confine(scatter(self.view, points, NEARBY)[:NEARBY]))

    def _changed(self, network: Network) -> Network | None:
        misfits = self.answers.misfit(network(self.answers.points))
        if len(worst := self.answers.points[misfits > max(MISSED, misfits.max() / LOCAL)]) < FEW:
            self._ask_near(worst)
        mender = Mender(network, self.answers, self.view.rng)
        before, missed = (robust_loss(mender.misfits[mender.misfits > x]) for x in (0, MISSED))
        best, least = None, missed * (WORTHWHILE if misfits.max() < FAINT_NEURONS else DECISIVE)
        usual = self._usual_misfit(network)
        for mend in self._changes(mender):
            self.view.search.oracle.check_time()
            gain = before - self.answers.robust_loss(mend.network)
            if mend.network.widths != network.widths:
                gain = NEW_NEURON[0] * (gain - NEW_NEURON[1])
            if self._usual_misfit(mend.network) > max(MISSED, PLAINER * usual):
                continue  # It has spread a local fault over the neurons that were right.
            if gain > least:
                best, least = mend, gain
            if gain > DECISIVE * missed:
                break
        if best is None:
            return None
        # Testing shows whether it has learnt a region, or only the answers that it was fitted to.
        tested = self._tested(best)
        if tested.widths != network.widths:
            # The new answers may show that a known neuron belongs there, which a few could not.
            mend = Mender(network, self.answers, self.view.rng).with_suspect_refitted()
            before, known, new = map(self.answers.robust_loss, (network, mend.network, tested))
            if before - known > NEW_NEURON[0] * (before - new):
                tested = self._tested(mend)
        return min(tested, network, key=self.answers.robust_loss)

    def _changes(self, mender: Mender) -> Iterator[Mend]:
        """The likeliest first."""
        widths, bulk = mender.network.widths, np.quantile(mender.misfits, BULK)
        last, others = likely_layers(widths)

        def descend() -> Mend:
            return Mend(self._fit(mender.network), None)

        def add() -> Mend:
            return mender.with_neuron_added(last)

        def grow() -> Mend:
            return Mend(grown(self.view, mender.network, self.answers), None)

        refit, switch = mender.with_suspect_refitted, list[Callable[[], Mend]]()
        if mender.depths_with_always_on:
            switch.append(mender.with_neuron_switched)
        if bulk > 1:
            order = [refit, *switch, descend, grow]
        elif bulk < mender.misfits.max() / LOCAL:
            order = [refit, *switch, add, descend]
        else:
            order = [descend, refit, *switch, add]
        yield from (change() for change in (order if any(widths) else ()))
        if others and grow not in order:
            yield mender.with_neuron_added(others)

    def _tested(self, mend: Mend) -> Network:
        """A neuron that was fitted to few answers is fitted again, until it predicts new ones."""
        view, (network, place) = self.view, mend
        if place is None:
            return network
        for _ in range(TESTS):
            usual = np.quantile(self.answers.misfit(network(self.answers.points)), BULK)
            points = testing_points(view, network, place, self.answers.points, TESTING_POINTS)
            answers = self.answers = self.answers.joined(new := Answers.ask(view, points))
            if new.worst(network) < MATCH * max(1.0, usual):
                break
            again = Mender(network, answers, view.rng).with_one_refitted([place]).network
            gain = answers.robust_loss(network) - answers.robust_loss(again)
            if gain < DECISIVE * new.robust_loss(network):
                break
            network = again
        return network

    def _fit(self, network: Network) -> Network:
        return descended(self.view, network, self.answers)
