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
from netident.recovery.deep_relu.assembly import with_skips
from netident.recovery.deep_relu.fewer_skips import as_chain, with_reaches
from netident.recovery.deep_relu.folding import moved_points
from netident.recovery.deep_relu.layering import Layering, layered
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.polishing import (
    EQUATIONS,
    SMALL,
    needs_polish,
    polished,
)
from netident.recovery.deep_relu.view import View, size

NEAR = 30.0
"""Above this, tracing is cheaper than polishing for as long as it still finds neurons."""
STALLED = 2
"""Idle rounds of tracing, after which finishing is tried from further off."""
LOST_DIGITS = 100.0
"""What the errors of successive layers add up to. More is a wrong weight."""
OPEN_WEIGHT = 1e7
"""A tenth of the spread in float64. In a small network, polishing can settle a weight that shows
in the values only."""
LENIENT = 5.0
"""What is handed on once the search has stalled."""
MOST_MISSED = 100
"""Earlier answers taken in at a time: enough for the weights of a few neurons."""
NEARLY_PLAIN = 2000.0, 300.0
"""The misfit without skips from which a small network is fitted, and a large one."""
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


class Assembled(NamedTuple):
    """A network as it was built from traced neurons, its error bounds, and the same polished."""

    built: Network
    error_bounds: list[Floats]
    network: Network

    @property
    def candidate(self) -> Candidate:
        """With bounds that also cover how far each neuron was turned. An added one is open, and so
        are the layers after it."""
        widened = []
        for index, own in enumerate(self.error_bounds[: len(self.network.hidden)]):
            before, after = (_unit_rows(x, index) for x in (self.built, self.network))
            if before.shape[1] != after.shape[1] or len(after) < len(before):
                break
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


def _reach(network: Network) -> float:
    return OPEN_WEIGHT if network.n_parameters <= SMALL else LOST_DIGITS


class Finisher:
    """Keeps the answers that a network has to match, and polishes one from exact answers.

    Attributes:
        layering: The latest one, whose error bounds hold even if the check fails.
    """

    def __init__(self, view: View, answers: Answers) -> None:
        self.view, self.answers = view, answers
        self.layering: Layering | None = None
        self._layered_keys, self._plain_rejections = list[int](), 0

    def ask(self, points: Floats) -> None:
        self.answers = self.answers.joined(Answers.ask(self.view, points))

    def best(self, rough: Network) -> Network:
        """The network whose misfit points best to what tracing still lacks."""
        return rough

    def candidate(
        self, partial: PartialNetwork, rough: Network, idle: int, *, thorough: bool
    ) -> Candidate | None:
        """The plainest network that matches all answers.

        Args:
            rough: The traced neurons with skips everywhere.
            idle: The rounds in a row in which tracing has found no neuron.
            thorough: Whether to try from as far off as polishing may ever reach.
        """
        limit, worst = LENIENT if idle >= STALLED else 1.0, self.answers.worst(rough)
        if not worst < (_reach(rough) if thorough else NEAR):
            return None
        if self.take_missed(rough, max(1.0, 2 * worst)):
            return None
        for form in self._forms(partial):
            network = form.network
            reach = _reach(network) if idle >= STALLED else LOST_DIGITS
            if network.n_parameters > SMALL and not network.is_chain:
                reach = limit  # Polishing takes seconds here, and skips leave it ill conditioned.
            if self.answers.worst(network) < reach:
                network = self._polished(network, partial)
                if network.n_parameters <= SMALL and self._plain_rejections < PLAIN_REJECTIONS:
                    network = self._without_skips(network, limit)
                self.take_missed(network, max(1.0, self.answers.worst(network)))
                if self.answers.worst(network) < limit:
                    return form._replace(network=network).candidate
        return None

    def take_rejection(self, there: Answers, rejected: Network, rough: Network) -> None:
        """Take in the answers at which a candidate failed the check."""
        if (worst := there.worst(rejected)) < REJECTED:
            there = there.loosened(max(worst / REJECTED, STRICTEST))
        self.answers = self.answers.joined(there)
        # Lost digits are no sign of an open weight, and skips would lose more.
        is_open = worst > NEAR and there.worst(rough) < 1
        self._plain_rejections += self.view.search.exact and is_open

    def move_to(self, view: View) -> None:
        """Go on in another folding of the box."""
        points = moved_points(self.answers.points, self.view, view)
        self.view, self.answers, self.layering = view, self.answers._replace(points=points), None

    def _forms(self, partial: PartialNetwork) -> Iterator[Assembled]:
        plain, keys = self.layering, partial.keys.tolist()
        wanted = self._plain_rejections < PLAIN_REJECTIONS or not partial.count
        if plain is None or wanted or keys != self._layered_keys:
            plain = layered(self.view, partial, self.answers.loosened(LAYERING_SLACK))
            self.layering, self._layered_keys = plain, keys
        bounds = [plain.doubts[members] for members in plain.members]
        if wanted:
            yield Assembled(plain.network, bounds, plain.network)
        if partial.count:
            activation = plain.network.layers[0].activation
            network = with_skips(partial, self.answers, activation, plain.signs)
            yield Assembled(network, _shared_bounds(plain, partial, network), network)

    def take_missed(self, network: Network, limit: float) -> bool:
        """Take in the worst of the answers from tracing that a network misses, if there are any.

        They cost nothing, and reach every corner into which a surface was followed.
        """
        earlier = Answers.of(self.view, *self.view.history.rows())
        misfit = earlier.misfit(network(earlier.points))
        missed = np.argsort(-misfit)[: min(MOST_MISSED, np.sum(misfit > limit))]
        self.answers = self.answers.joined(earlier.take(missed))
        return len(missed) > 0

    def _without_skips(self, network: Network, limit: float) -> Network:
        """If it then fits as well."""
        answers, small = self.answers, network.n_parameters <= SMALL
        matches = answers.worst(network) < limit
        if network.is_chain or not (small or matches):
            return network
        chains = as_chain(network), with_reaches(network, answers, [1] * len(network.layers))
        chain = min(chains, key=answers.robust_loss)
        if answers.worst(chain) < NEARLY_PLAIN[chain.n_parameters > SMALL]:
            chain = self._fit(chain)
        close = answers.robust_loss(chain) < CHAIN_LOSS * answers.robust_loss(network)
        return chain if answers.worst(chain) < limit or (close and not matches) else network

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
        return polished(network, self.answers, self.view.search.oracle.check_time)
