"""From a partial network that nearly matches the answers to a candidate for the final check."""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.network import Network
from netident.network.parameters import flatten, split
from netident.recovery.candidate import Candidate
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import with_skips
from netident.recovery.deep_relu.layering import layered
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.polishing import SMALL, needs_polish, polished, with_faint_neuron
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View, size

# Misfits, in tolerances of an answer. The final check allows up to ten.
NEAR = 30.0
"""Above this, tracing is cheaper than polishing for as long as it still finds neurons."""
LOST_DIGITS = 100.0
LENIENT = 5.0
"""What is handed on once the search has stalled."""
MOST_FAINT = 4
"""Neurons that are fitted, rather than traced, to complete a network."""


class Finisher:
    """Makes one attempt.

    Attributes:
        answers: Those given, and any that polishing has asked for.
    """

    def __init__(self, view: View, partial: PartialNetwork, answers: Answers, idle: int) -> None:
        self.view, self.partial, self.answers, self.stalled = view, partial, answers, idle > 1

    def candidate(self, rough: Network, *, thorough: bool) -> Candidate | None:
        """The plainest form of the partial network that matches all answers.

        Args:
            rough: The partial network with skips everywhere.
            thorough: Whether to try from as far off as polishing may ever reach.
        """
        exact = self.view.search.exact
        if not self.answers.worst(rough) < (self._reach(rough) if thorough else NEAR):
            return None
        for network, doubts in self._forms():
            if self.answers.worst(network) < (
                self._reach(network) if self.stalled else LOST_DIGITS
            ):
                final = self._polished(network)
                final = self._with_faint_neurons(final) if thorough and not exact else final
                if self.answers.worst(final) < (LENIENT if self.stalled else 1):
                    return Candidate(final, error_bounds=_after_moving(doubts, network, final))
                if not exact:
                    break  # Skips would make polishing much slower, and no better.
        return None

    def _reach(self, network: Network) -> float:
        if not self.view.search.exact:
            return 2000.0  # 2% of the spread, which a few faint neurons may account for.
        # In a small network, polishing can also settle a bend that shows in the values only.
        return 1e7 if network.n_parameters <= SMALL else LOST_DIGITS

    def _forms(self) -> Iterator[tuple[Network, list[Floats]]]:
        plain = layered(self.view, self.partial, self.answers.loosened(10))
        yield plain.network, [plain.doubts[members] for members in plain.members]
        if self.partial.count:
            activation = plain.network.layers[0].activation
            network = with_skips(self.partial, self.answers, activation, plain.signs)
            yield network, [plain.doubts[self.partial.hinges.levels[0]]]

    def _polished(self, network: Network) -> Network:
        if not needs_polish(network, self.answers):
            return network
        view, wanted = self.view, 3 * network.n_parameters // network.n_outputs
        if (wanted := wanted - len(self.answers.points)) > 0 and self.partial.count:
            # The kinks reach every corner in which a weight shows.
            kinks = np.vstack([neuron.evidence.points for neuron in self.partial.neurons])
            kinks = view.rng.choice(kinks, wanted)
            self._ask(kinks + view.spacing * size(kinks)[:, None] * view.directions(wanted))
        return polished(network, self.answers)

    def _with_faint_neurons(self, network: Network) -> Network:
        for _ in range(MOST_FAINT if network.hidden and network.n_parameters < SMALL else 0):
            misfit = self.answers.misfit(network(self.answers.points))
            if misfit.max() < LENIENT:
                break
            self._ask(scatter(self.view, self.answers.points[np.argsort(misfit)[-10:]], 300))
            wider = polished(with_faint_neuron(network, self.answers, self.view.rng), self.answers)
            if self.answers.worst(wider) > 0.7 * self.answers.worst(network):
                break
            network = wider
        return network

    def _ask(self, points: Floats) -> None:
        self.answers = self.answers.joined(Answers.ask(self.view, self.view.confine(points)))


def _after_moving(doubts: list[Floats], before: Network, after: Network) -> tuple[Floats, ...]:
    """Doubts that also cover how far polishing has turned each neuron. Added ones are open."""
    widened = []
    old_rows, new_rows = (split(network, flatten(network)) for network in (before, after))
    for own, rows, new in zip(doubts, old_rows, new_rows, strict=False):
        old, kept = (
            x / (norm(x, axis=1, keepdims=True) + 1e-300) for x in (rows, new[: len(rows)])
        )
        added = np.full(len(new) - len(old), np.inf)
        widened.append(np.append(own + norm(kept - old, axis=1), added))
    return tuple(widened)
