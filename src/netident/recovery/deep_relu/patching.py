"""The last faults of a deep network, removed by their exact values.

A neuron that switches in a tiny corner only is found late. Tracing must then follow every later
surface into that corner, and often spoils those. A patch changes that one neuron and nothing else.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from netident.activations import get_activation
from netident.arrays import Bools, Floats
from netident.network import Network
from netident.network.parameters import rows_of
from netident.recovery.deep_relu.always_on import with_always_on
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.assembly import lift
from netident.recovery.deep_relu.growing import without_neuron
from netident.recovery.deep_relu.mending import Mend, Place, testing_points
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.patches import WRONG, Patches
from netident.recovery.deep_relu.plain_layers import PlainLayers
from netident.recovery.deep_relu.polishing import needs_polish, polished
from netident.recovery.deep_relu.surface import scatter
from netident.recovery.deep_relu.view import View

TRACING_ERRORS = 1e-6, 1e-9
"""Of a neuron's values, in turn. The first spares neurons that would stand for errors only."""
MOST_WIDENED = 1.15
"""Times the traced neurons. More that are always on would stand for open weights that are wrong."""
MOST_FAULTS, TRIES = 30, 6
"""In one attempt; and in a row, without a patch that removes one."""
SPREADS, NEARBY, CLOSER = 4, 80, 0.1
"""Rounds in which new points spread through a fault, and the points of each. Every other try keeps
this much closer, where a second fault is less likely."""
REMOVED, WORTHWHILE = 0.9, 0.3
"""Of a fault's answers. A patch that puts the first share right is taken at once, and otherwise the
best, if it does so with the second. One that only lessens the misfit is the wrong neuron."""
TESTS, TESTING_POINTS, PASSES = 12, 160, 2
"""Rounds of new points for a patch, the points of each, and the rounds in a row that must pass."""


def patcher_for(view: View, partial: PartialNetwork, answers: Answers) -> "Patcher | None":
    """In the search's coordinates, if the traced neurons match the answers in plain layers too."""
    for plain in _plain_forms(view, partial, answers):
        if sum(plain.widths) > MOST_WIDENED * partial.count:
            continue
        if needs_polish(plain, answers):
            plain = polished(plain, answers, view.search.oracle.check_time)
        if answers.worst(plain) < WRONG:
            whole = answers._replace(points=view.expand(answers.points))
            return Patcher(view.whole, lift(plain, view), whole)
    return None


def _plain_forms(view: View, partial: PartialNetwork, answers: Answers) -> Iterator[Network]:
    convert = functools.partial(with_always_on, answers=answers, bounded=view.bounded)
    yield from (convert(partial, negligible=x) for x in TRACING_ERRORS)
    layers = PlainLayers(view, partial, answers)
    yield from (convert(layers.as_traced(), negligible=x) for x in TRACING_ERRORS)
    yield layers.as_network(get_activation("relu"))


class Patcher:
    """A network in which each layer reads the one before, and all answers that it must match."""

    def __init__(self, view: View, network: Network, answers: Answers) -> None:
        self.view, self._network, self.answers = view, network, answers
        self._patched, self._was_offered = list[Place](), False

    def patched(self, failures: Floats) -> Network | None:
        """The network if it can be made to match everywhere so far, and at these points too."""
        # The plain form may be right where the traced one failed, and is then offered once.
        if not self._ask(failures).any() and self._was_offered:
            return None
        tries, self._was_offered = 0, True
        for _ in range(MOST_FAULTS):
            if not len(wrong := np.flatnonzero(self._wrong(self._network))):
                return self._without_empty_places()
            if tries == TRIES:
                break
            local = self._explored(self.view.rng.choice(wrong), CLOSER if tries % 2 else 1.0)
            tries = 0 if self._patch(local) else tries + 1
        return None

    def _ask(self, points: Floats) -> Bools:
        """Returns which of them the network misses."""
        new = Answers.ask(self.view, points)
        self.answers = self.answers.joined(new)
        return new.misfit(self._network(new.points)) >= WRONG

    def _wrong(self, network: Network) -> Bools:
        return self.answers.misfit(network(self.answers.points)) >= WRONG

    def _since(self, count: int) -> Bools:
        return np.arange(len(self.answers.points)) >= count

    def _explored(self, start: int, reach: float) -> Bools:
        """One answer that is missed, and new ones that have spread from it through the fault."""
        count, missed = len(self.answers.points), self.answers.points[[start]]
        for _ in range(SPREADS):
            moves = scatter(self.view, missed, NEARBY)[:NEARBY] - missed[0]
            points = self.view.confine(missed[0] + reach * moves, 0.0)
            missed = np.vstack([missed, points[self._ask(points)]])
        local = self._since(count)
        local[start] = True
        return local

    def _patch(self, local: Bools) -> bool:
        """A patch has learnt part of a region, and is fitted again until it predicts the rest."""
        view, passed = self.view, 0
        patches = Patches(self._network, self.answers, local, view)
        if (place := self._adopt(patches.likeliest_first(self._patched), local)) is None:
            return False
        for _ in range(TESTS):
            known = self.answers.points
            wrong = self._ask(testing_points(view, self._network, place, known, TESTING_POINTS))
            passed = 0 if wrong.any() else passed + 1
            if wrong.any():
                patches = Patches(self._network, self.answers, self._since(len(known)), view)
                place = self._adopt(patches.replaced(place, patches.depths), patches.local)
            if place is None or passed == PASSES:
                break
        return True

    def _adopt(self, mends: Iterable[Mend], local: Bools) -> Place | None:
        """The neuron that has changed, if any did."""
        wrong, best, most = self._wrong(self._network), Mend(self._network, None), WORTHWHILE
        fault = wrong & local
        for mend in mends:
            self.view.search.oracle.check_time()
            after = self._wrong(mend.network)
            gain = (
                np.count_nonzero(fault & ~after) - np.count_nonzero(after & ~wrong)
            ) / np.count_nonzero(fault)
            if gain > most:
                best, most = mend, gain
            if gain > REMOVED:
                break
        self._network = best.network
        self._patched += [] if best.place is None else [best.place]
        return best.place

    def _without_empty_places(self) -> Network:
        network = self._network
        for depth, layer in enumerate(network.hidden):
            for index in np.flatnonzero(~rows_of(layer).any(axis=1))[::-1].tolist():
                network = without_neuron(network, Place(depth, index), self.answers)
        return network
