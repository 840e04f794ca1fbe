"""Fitting networks of unknown depth to rows that can be asked for at will."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.fitting import grow_fit_prune
from netident.fitting.descent import WORK_UNIT
from netident.network import Network
from netident.recovery.search import Search

Draw: TypeAlias = Callable[[int], tuple[Floats, Floats]]
"""Gives at most this many new rows of inputs, and their values."""


class Round(NamedTuple):
    """Attributes:
    rows: As a multiple of the first round's.
    effort: For each search.
    resume: Whether to go on from the best student of the same kind, rather than start afresh.
    """

    rows: int
    effort: float
    resume: bool = False


_ROUNDS = (Round(1, 1.5), Round(1, 2), Round(2, 3), Round(2, 10, True), Round(4, 25, True))
_SHORT_ROUNDS = 3
# The long rounds are for a student that is already this close.
_PROMISING_ERROR = 0.02
_HELD_OUT = 40
_MOST_ALLOWANCE = 60.0


@dataclass
class Students:
    """Searches over activations and depths, in rounds of growing rows and effort."""

    search: Search
    draw: Draw
    first_rows: int
    best: dict[tuple[Activation, int], tuple[float, Network]] = field(default_factory=dict)

    def matches(
        self, activations: Sequence[Activation], depths: Sequence[int], start: Network | None = None
    ) -> Iterator[Network]:
        """Each student that matches held-out rows to the search's tolerance."""
        search = self.search
        inputs, values = self.draw(self.first_rows + _HELD_OUT)
        for number, (rows, effort, resume) in enumerate(_ROUNDS):
            if number >= _SHORT_ROUNDS and self.closest[0] > _PROMISING_ERROR:
                return
            if (missing := rows * self.first_rows + _HELD_OUT - len(inputs)) > 0:
                inputs, values = map(
                    np.vstack, zip((inputs, values), self.draw(missing), strict=True)
                )
            for g, depth in self._kinds(activations, depths, number):
                begin = self.best[g, depth][1] if resume else None
                if (
                    start is not None
                    and len(start.widths) == depth
                    and start.hidden[0].activation == g
                ):
                    begin, start = start, None
                student = grow_fit_prune(
                    inputs[_HELD_OUT:],
                    values[_HELD_OUT:],
                    g,
                    depth=depth,
                    start=begin,
                    noise=2 * search.noise,
                    effort=effort + (0 if self.best else _allowance(inputs, values)),
                    rng=search.rng,
                    progress=search.progress,
                )
                error = float(np.abs(student(inputs[:_HELD_OUT]) - values[:_HELD_OUT]).max())
                if error < self.best.get((g, depth), (np.inf,))[0]:
                    self.best[g, depth] = error, student
                if error <= search.tolerance:
                    yield student

    @property
    def closest(self) -> tuple[float, Network]:
        return min(self.best.values(), key=lambda pair: pair[0])

    def _kinds(
        self, activations: Sequence[Activation], depths: Sequence[int], number: int
    ) -> list[tuple[Activation, int]]:
        """At first each activation; then more depths for the best; at last only the best kind."""
        if not number:
            return [(g, depths[0]) for g in activations]
        ranked = sorted(self.best, key=lambda kind: self.best[kind][0])
        if number >= _SHORT_ROUNDS:
            return ranked[: 1 + (number == _SHORT_ROUNDS)]
        leaders = list(dict.fromkeys(g for g, _ in ranked))[: 1 + (number == 1)]
        return [(g, depth) for depth in depths[: number + 1] for g in leaders]


def _allowance(inputs: Floats, values: Floats) -> float:
    """The effort of 150 steps at a middling width, which wide inputs make costly."""
    size = 32 * (inputs.shape[1] + values.shape[1])
    return min(150 * 2 * size**3 / WORK_UNIT, _MOST_ALLOWANCE)
