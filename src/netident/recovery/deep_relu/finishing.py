"""From traced neurons that nearly match the answers to a candidate for the final check.

Misfits are in tolerances of an answer, of which the final check allows up to ten.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.candidate import Candidate
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import as_chain, as_regressed_chain, with_skips
from netident.recovery.deep_relu.folding import moved_points
from netident.recovery.deep_relu.layering import Layering, layered
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.polishing import (
    EQUATIONS,
    MAX_PARAMETERS,
    SMALL,
    needs_polish,
    polished,
    with_faint_neuron,
)
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View, size

NEAR = 30.0
"""Above this, tracing is cheaper than polishing for as long as it still finds neurons."""
ROUGHLY_NEAR = 300.0
"""The same for a small network and coarse answers, where a rare neuron is traced no better."""
LOST_DIGITS = 100.0
"""What the errors of successive layers add up to. More is a wrong weight."""
OPEN_WEIGHT = 1e7
"""A tenth of the spread in float64. In a small network, polishing can settle a weight that shows
in the values only."""
FAINT_NEURONS = 2000.0
"""2% of the spread in float32, which a few faint neurons may account for."""
LENIENT = 5.0
"""What is handed on once the search has stalled."""
MOST_FAINT = 4
"""Neurons that are fitted, rather than traced, in one attempt."""
FAINT_GAIN = 0.7
"""A fitted neuron stays if it brings the misfit down to this share. Noise gives less."""
REFITS = 8
"""Of one network to the earlier answers that it misses. Each takes in a region of its own."""
MOST_MISSED = 100
"""Earlier answers taken in at a time: enough for the weights of a few neurons."""
NEARBY = 300
"""New points around those that a network misses, so that it learns a region and not a point."""
WORST_POINTS = 10
"""Around which those go, for a neuron that is to be fitted."""
BETTER = 0.9
"""A lenient candidate must stay below this share of the misfit at which the last one failed."""
KNEE = 1.0
"""With coarse answers, a greater misfit is likely due to a missing neuron, and counts less."""
LAYERING_SLACK = 10.0
"""Loosens the answers for layers without skips, whose errors polishing will remove."""
REJECTED, STRICTEST = 2.0, 0.1
"""Far away the check can be stricter than these tolerances. They then shrink, at most to the second
share, until the rejected network has the first misfit and is not offered again."""
CHAIN_LOSS = 2.0
"""Times the loss with skips, which also take up some of what a missing neuron leaves."""
SAME_ROW = 1e-6
"""Rows this close pass on far less to their readers than `identified` allows."""
PLAIN_REJECTIONS = 2
"""Times that layers without skips may fail where the traced neurons are right. After that their
open weights are not worth another check."""


class _Assembled(NamedTuple):
    """A network as it was built from traced neurons, its error bounds, and the same polished."""

    built: Network
    error_bounds: list[Floats]
    network: Network

    @property
    def candidate(self) -> Candidate:
        """With bounds that also cover how far polishing turned each neuron. Added ones are open."""
        widened = []
        for index, own in enumerate(self.error_bounds):
            before, after = (_unit_rows(x, index) for x in (self.built, self.network))
            moved = norm(after[: len(before)] - before, axis=1)
            widened.append(np.append(own + moved, np.full(len(after) - len(before), np.inf)))
        return Candidate(self.network, error_bounds=tuple(widened))


def _unit_rows(network: Network, index: int) -> Floats:
    """A layer's biases and its weights on the layer before. Its skips count as a last column."""
    layer = network.layers[index]
    skips = sum(np.abs(x).sum(axis=1) for k, x in layer.weights.items() if k != index - 1)
    rows = np.column_stack([layer.weights[index - 1], layer.bias, skips + 0 * layer.bias])
    return rows / (norm(rows, axis=1, keepdims=True) + 1e-300)


def _shared_bounds(plain: Layering, partial: PartialNetwork, network: Network) -> list[Floats]:
    """For the traced neurons with skips everywhere, as far as they are those of plain layers."""
    levels = partial.hinges.levels
    bounds = [plain.doubts[levels[0]]]
    for index, (level, members) in enumerate(zip(levels, plain.members, strict=False)):
        if not np.array_equal(members, np.arange(level.start, level.stop)):
            break
        moved = norm(_unit_rows(network, index) - _unit_rows(plain.network, index), axis=1)
        bounds[index:] = [plain.doubts[level] + moved]
        if moved.max() > SAME_ROW:
            break
    return bounds


class Finisher:
    """Keeps the answers that a network has to match, and the best fit to them.

    Attributes:
        layering: The latest one, whose error bounds hold even if the check fails.
        fitted: With coarse answers, the best network so far. A joint fit is much more precise
            than tracing, so each attempt goes on from there.
    """

    def __init__(self, view: View, answers: Answers) -> None:
        self.view, self.answers, self.exact = view, answers, view.search.exact
        self.layering: Layering | None = None
        self.fitted: _Assembled | None = None
        self._layered_keys, self._plain_rejections = list[int](), 0
        self._ceiling, self._limit = np.inf, 1.0
        self._missed = answers.points[:0]

    def ask(self, points: Floats) -> None:
        self.answers = self.answers.joined(Answers.ask(self.view, points))

    def candidate(
        self, partial: PartialNetwork, rough: Network, *, stalled: bool, thorough: bool
    ) -> Candidate | None:
        """The plainest network that matches all answers.

        Args:
            rough: The traced neurons with skips everywhere.
            stalled: Whether tracing has stopped finding neurons.
            thorough: Whether to try from as far off as polishing may ever reach.
        """
        limit = self._limit = min(self._ceiling, LENIENT if stalled else 1.0)
        if self.fitted is not None:
            # A fit that misses most answers lacks a neuron, which more steps do not make up for.
            misfit = self.answers.misfit(self.fitted.network(self.answers.points))
            if thorough or np.median(misfit) < 1:
                self.fitted = self._refined(self.fitted, partial, widen=thorough)
            if self.answers.worst(self.fitted.network) < limit:
                return self.fitted.candidate
            if not thorough and set(partial.keys) <= set(self._layered_keys):
                return None
        near = NEAR if self.exact or rough.n_parameters > SMALL else ROUGHLY_NEAR
        if not self.answers.worst(rough) < (self._reach(rough) if thorough else near):
            return None
        if self.exact and self.take_missed(rough, max(1.0, 2 * self.answers.worst(rough))):
            return None
        for form in self._forms(partial):
            reach = self._reach(form.network) if stalled or not self.exact else LOST_DIGITS
            if self.exact and form.network.n_parameters > SMALL and not form.network.is_chain:
                reach = limit  # Polishing takes seconds here, and skips leave it ill conditioned.
            if self.answers.worst(form.network) < reach:
                final = self._refined(form, partial, widen=thorough and not self.exact)
                if not self.exact:
                    rivals = [final, self.fitted or final]
                    self.fitted = min(rivals, key=lambda x: self.answers.loss(x.network, KNEE))
                if self.answers.worst(final.network) < limit:
                    return final.candidate
                if not self.exact:
                    break  # Skips would make polishing much slower, and no better.
        return None

    def take_rejection(self, there: Answers, rejected: Network, rough: Network) -> None:
        """Take in the answers at which a candidate failed the check."""
        if (worst := there.worst(rejected)) < REJECTED:
            there = there.loosened(max(worst / REJECTED, STRICTEST))
        self.answers = self.answers.joined(there)
        self._plain_rejections += self.exact and there.worst(rough) < 1
        if not self.exact:
            self._ceiling = max(1.0, min(self._ceiling, BETTER * there.worst(rejected)))
            self._missed = there.points
            self._ask_near(there.points)

    def move_to(self, view: View) -> None:
        """Go on in another folding of the box."""
        points = moved_points(self.answers.points, self.view, view)
        self.view, self.answers, self.layering = view, self.answers._replace(points=points), None

    def _ask_near(self, points: Floats) -> None:
        self.ask(self.view.confine(scatter(self.view, points, NEARBY)[:NEARBY]))

    def _reach(self, network: Network) -> float:
        if not self.exact:
            return FAINT_NEURONS
        return OPEN_WEIGHT if network.n_parameters <= SMALL else LOST_DIGITS

    def _forms(self, partial: PartialNetwork) -> Iterator[_Assembled]:
        plain, keys = self.layering, partial.keys.tolist()
        wanted = self._plain_rejections < PLAIN_REJECTIONS or not partial.count
        if plain is None or wanted or keys != self._layered_keys:
            plain = layered(self.view, partial, self.answers.loosened(LAYERING_SLACK))
            self.layering, self._layered_keys = plain, keys
        bounds = [plain.doubts[members] for members in plain.members]
        if wanted:
            yield _Assembled(plain.network, bounds, plain.network)
        if partial.count:
            activation = plain.network.layers[0].activation
            network = with_skips(partial, self.answers, activation, plain.signs)
            yield _Assembled(network, _shared_bounds(plain, partial, network), network)

    def take_missed(self, network: Network, limit: float) -> bool:
        """Take in the worst of the answers from tracing that a network misses, if there are any.

        They cost nothing, and reach every corner into which a surface was followed.
        """
        earlier = Answers.of(self.view, *self.view.history.rows())
        misfit = earlier.misfit(network(earlier.points))
        missed = np.argsort(-misfit)[: min(MOST_MISSED, np.sum(misfit > limit))]
        self.answers = self.answers.joined(earlier.take(missed))
        return len(missed) > 0

    def _refined(self, form: _Assembled, partial: PartialNetwork, *, widen: bool) -> _Assembled:
        network = form.network
        if self.exact:
            network = self._polished(network, partial)
            if network.n_parameters <= SMALL and self._plain_rejections < PLAIN_REJECTIONS:
                network = self._without_skips(network)
            self.take_missed(network, max(1.0, self.answers.worst(network)))
            return form._replace(network=network)
        for _ in range(REFITS):
            network = self._without_skips(self._polished(network, partial))
            network, widen = self._with_faint_neurons(network) if widen else network, False
            worst = self.answers.worst(network)
            if worst > LENIENT:
                break
            count, limit = len(self.answers.points), max(1.0, 2 * worst)
            if not self.take_missed(network, limit) and len(self._missed):
                self._ask_near(self._missed)
            new = self.answers.take(slice(count, None))
            missed = new.points[new.misfit(network(new.points)) > limit]
            self._missed = missed
            if not len(missed):
                break
        else:
            network = self._without_skips(self._polished(network, partial))
        return form._replace(network=network)

    def _without_skips(self, network: Network) -> Network:
        """If it then fits as well.

        Skips may stand in for the sign of an ill-traced neuron, or for a rare neuron's weights.
        They leave that one more weights than its few answers can fix.
        """
        answers, small = self.answers, network.n_parameters <= SMALL
        matches = answers.worst(network) < self._limit
        if network.is_chain or not (small or matches):
            return network
        chains = as_chain(network), as_regressed_chain(network, answers)
        chain = min(chains, key=lambda x: answers.loss(x, KNEE))
        if answers.worst(chain) < (FAINT_NEURONS if chain.n_parameters <= SMALL else ROUGHLY_NEAR):
            chain = self._fit(chain)
        close = answers.loss(chain, KNEE) < CHAIN_LOSS * answers.loss(network, KNEE)
        return chain if answers.worst(chain) < self._limit or (close and not matches) else network

    def _polished(self, network: Network, partial: PartialNetwork) -> Network:
        if not needs_polish(network, self.answers):
            return network
        view, wanted = self.view, EQUATIONS * network.n_parameters // network.n_outputs
        if (wanted := wanted - len(self.answers.points)) > 0 and partial.count:
            # The kinks reach every corner in which a weight shows.
            kinks = view.rng.choice(np.vstack([x.evidence.points for x in partial.neurons]), wanted)
            moves = view.spacing * size(kinks)[:, None] * view.directions(wanted)
            self.ask(view.confine(kinks + moves))
        return self._fit(network)

    def _fit(self, network: Network) -> Network:
        knee = np.inf if self.exact else KNEE
        return polished(network, self.answers, knee, self.view.search.oracle.check_time)

    def _with_faint_neurons(self, network: Network) -> Network:
        affordable = network.hidden and network.n_parameters < MAX_PARAMETERS
        for _ in range(MOST_FAINT if affordable else 0):
            misfit = self.answers.misfit(network(self.answers.points))
            if misfit.max() < self._limit:
                break
            self._ask_near(self.answers.points[np.argsort(misfit)[-WORST_POINTS:]])
            wider = self._fit(with_faint_neuron(network, self.answers, self.view.rng))
            if self.answers.worst(wider) > FAINT_GAIN * self.answers.worst(network):
                break
            network = wider
        return network
