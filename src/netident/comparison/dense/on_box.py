"""Running the checker on a box, with a search for witnesses beside it.

The search reads the checker's suspects. Nothing that it finds goes back into a bound.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats, generator
from netident.comparison.checker.box.branching import BoxBound, work_of
from netident.comparison.checker.proof import Proof
from netident.comparison.mapping.resemblance import pair_on_box
from netident.comparison.witnesses.runtimes import Runtimes
from netident.comparison.witnesses.search import ROUNDS
from netident.network import Box, Network
from netident.parallel import Progress

_CLIMBS = 8
"""The suspects with the largest gaps. They climb as one batch."""
_PATIENCE = 12
"""The search's next round costs up to four times all its earlier ones. It waits until this many
times their cost has gone by, so that bounding keeps most of the time."""
_MOMENT = 1 << 32
"""In neurons times weights, summed over the branches: under a second."""
_MOST_FOR_ONE_BOUND = 1 << 35
"""A few seconds. The first bound gains a factor of thousands, so it is worth more than a moment."""
_MOST_BRANCHES_IN_A_MOMENT, _CELL_WORK_IN_A_MOMENT = 256, 0.5
"""For small networks, whose time goes to overhead or to cells."""
_NEAR_ENOUGH = 2
"""Times the sampled gap: a bound that is printed in two digits need not be tighter."""


class WitnessSource(Protocol):
    @property
    def witness(self) -> object | None: ...
    def offer(self, points: Floats, climbs: int = 0) -> None: ...
    def run(self, until: int) -> None: ...


@dataclass(frozen=True)
class Resources:
    """What one comparison may use. `deadline` is on the clock of `time.monotonic`."""

    deadline: float
    rng: np.random.Generator
    executor: Executor | None
    runtimes: Runtimes
    progress: Progress


class BoxRun:
    """One claim on its way through the checker, which is the way that a replay takes.

    Attributes:
        bound: The best so far.
    """

    def __init__(self, claim: Proof, a: Network, b: Network, resources: Resources) -> None:
        self.claim, self.resources, self.bound = claim, resources, math.inf
        self._rounds = claim.rounds(a, b, resources.deadline, resources.executor)
        self._latest: BoxBound | None = None

    @property
    def is_proved(self) -> bool:
        return self.claim.is_met_by(self.bound)

    def advance(self) -> bool:
        """Whether there was another round."""
        self._latest = next(self._rounds, None)
        self.bound = self.bound if self._latest is None else self._latest.bound
        return self._latest is not None

    def finish(self, search: WitnessSource, describe: Callable[[float], str]) -> None:
        """Go on until the claim is proved or refuted, or the time is up."""
        resources, count = self.resources, 0
        start, spent, effort = time.monotonic(), 0.0, 0
        with closing(self._rounds):
            while self._latest is not None and not self.is_proved and search.witness is None:
                resources.progress(
                    f"{describe(self.bound)}, after {self._latest.branches:,} branches"
                )
                count += 1
                # An ascent costs as much as a round, so it gets rounds 1, 4, 16 and so on.
                search.offer(
                    self._latest.suspects,
                    _CLIMBS * (count.bit_count() == 1 and count.bit_length() % 2),
                )
                if (now := time.monotonic()) - start >= _PATIENCE * spent and effort < ROUNDS:
                    effort += 1
                    search.run(until=effort)
                    spent += time.monotonic() - now
                if search.witness is None:
                    self.advance()
        if not self.is_proved:
            search.run(until=ROUNDS)


def quick_bound(a: Network, b: Network, box: Box, known: float) -> float:
    """The better of `known` and the bound on the gap that a moment's work proves.

    The moment is counted in work and not in time, so that a replay prints the same bound.
    """
    work = work_of(a, b)
    branches = min(max(_MOMENT // work, work <= _MOST_FOR_ONE_BOUND), _MOST_BRANCHES_IN_A_MOMENT)
    rng = generator(DEFAULT_SEED)
    points = box.sample(64, rng)
    with np.errstate(all="ignore"):
        goal = _NEAR_ENOUGH * float(np.abs(a(points) - b(points)).max(initial=0.0))
    if not (branches and goal < known):
        return known
    rounds: Iterator[BoxBound] = pair_on_box(a, b, box, rng, atol=goal).rounds(a, b, math.inf)
    for latest in rounds:
        known = min(known, latest.bound)
        if latest.branches >= branches or latest.cell_work >= _CELL_WORK_IN_A_MOMENT:
            break
    return known
