"""Fitting networks of unknown depth to rows that can be asked for at will."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.fitting import grow_fit_prune
from netident.fitting.descent import WORK_UNIT, effort_share
from netident.network import Network
from netident.recovery.search import Search

Draw: TypeAlias = Callable[[int], tuple[Floats, Floats]]
"""Gives at most this many new rows of inputs, and their values."""
_NOISE_MARGIN, _CONVERGED = 100, 1e-12
"""An exact match leaves this many times the noise at the worst row, or what a fit in float64
does."""


class FitRound(NamedTuple):
    """One pass over the kinds of student that are still in the running.

    Attributes:
        rows: As a multiple of the first round's.
        effort: For each search, on a problem with ten inputs.
        resume: Whether to go on from the best student of the same kind, rather than start afresh.
    """

    rows: int
    effort: float
    resume: bool = False


SHORT_ROUNDS = (FitRound(1, 1.2), FitRound(1, 1.5), FitRound(2, 2.5))
LONG_ROUNDS = (
    *SHORT_ROUNDS,
    FitRound(2, 2.5),
    FitRound(2, 8, resume=True),
    FitRound(4, 16, resume=True),
)

_HELD_OUT = 40
"""Rows that judge a student. An exact match stands out on very few."""
_MOST_HEAD_START = 60.0
"""In units of effort, so that a wide input cannot make the first search endless."""

Architecture: TypeAlias = tuple[Activation, int]
"""An activation and a depth."""


@dataclass
class Students:
    """Searches over activations and depths, in rounds of growing rows and effort."""

    search: Search
    draw: Draw
    first_rows: int
    rounds: Sequence[FitRound]
    best: dict[Architecture, tuple[float, Network]] = field(default_factory=dict)

    def matches(
        self, activations: Sequence[Activation], depths: Sequence[int], start: Network | None = None
    ) -> Iterator[Network]:
        """Each student that matches held-out rows to the search's tolerance."""
        starts = {(start.hidden[0].activation, len(start.widths)): start} if start else {}
        at_noise = min(
            max(_NOISE_MARGIN * self.search.noise, _CONVERGED), self.search.tolerance / 2
        )
        if self.search.approximate:
            at_noise = self.search.tolerance / 2
        inputs, values = self.draw(self.first_rows + _HELD_OUT)
        for number, (rows, effort, resume) in enumerate(self.rounds):
            if (missing := rows * self.first_rows + _HELD_OUT - len(inputs)) > 0:
                more_inputs, more_values = self.draw(missing)
                inputs, values = np.r_[inputs, more_inputs], np.r_[values, more_values]
            for kind in self._kinds(activations, depths, number):
                begin = self.best[kind][1] if resume else starts.pop(kind, None)
                student = self._train(kind, begin, inputs[_HELD_OUT:], values[_HELD_OUT:], effort)
                error = float(np.abs(student(inputs[:_HELD_OUT]) - values[:_HELD_OUT]).max())
                if kind not in self.best or error < self.best[kind][0]:
                    self.best[kind] = error, student
                self.search.oracle.check_time()
                if error <= at_noise:
                    yield student
            # A match that stops short of the noise has spare neurons, so it waits for a rival.
            error, student = self.closest
            if number and at_noise < error <= self.search.tolerance / 3:
                yield student

    @property
    def closest(self) -> tuple[float, Network]:
        return min(self.best.values(), key=lambda pair: pair[0])

    def _train(
        self,
        kind: Architecture,
        start: Network | None,
        inputs: Floats,
        values: Floats,
        effort: float,
    ) -> Network:
        columns = inputs.shape[1] + values.shape[1]
        effort *= effort_share(columns)
        if not self.best:
            # The likeliest kind gets some 200 steps at a width of 32, however costly they are.
            effort += min(500 * (32 * columns) ** 3 / WORK_UNIT, _MOST_HEAD_START)
        return grow_fit_prune(
            inputs,
            values,
            kind[0],
            depth=kind[1],
            start=start,
            noise=2 * self.search.noise,
            effort=effort,
            rng=self.search.rng,
            progress=self.search.progress,
            deadline=self.search.oracle.deadline,
        )

    def _kinds(
        self, activations: Sequence[Activation], depths: Sequence[int], number: int
    ) -> list[Architecture]:
        """At first each activation; then more depths for the best; at last the two best kinds."""
        if not number:
            return [(g, depths[0]) for g in activations]
        ranked = sorted(self.best, key=lambda kind: self.best[kind][0])
        if number >= len(SHORT_ROUNDS):
            return ranked[:2]
        # One layer of the wrong activation can imitate two of the right one, so the first stays in.
        leaders = dict.fromkeys([activations[0], ranked[0][0]] if number == 1 else [ranked[0][0]])
        return [(g, depth) for depth in depths[: number + 1] for g in leaders]
