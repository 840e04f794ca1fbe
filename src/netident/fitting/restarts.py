"""Many searches, in waves: over activations and depths at first, then on what did best.

What is tried depends only on results that come earlier in the order of trying, so the outcome is
the same for any number of workers.
"""

import importlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from netident.activations import Activation, get_activation
from netident.fitting.assessment import Assessment
from netident.fitting.chain import Chain, base_of
from netident.fitting.descent import WORK_UNIT, Descent, effort_share
from netident.fitting.rows import StandardRows
from netident.fitting.search import GrowFitPrune
from netident.numerics.device import open_device
from netident.parallel import Progress, silent, spread

COMMON_ACTIVATIONS = ("tanh", "relu", "gelu", "silu", "softplus", "elu", "arctan")
DEPTHS = (1, 2, 3)
"""Tried unless the depth is given. Each further one costs a search for every activation."""
OUT_OF_TIME, INTERRUPTED = "Ran out of time", "Interrupted"
_USUAL_ROWS = 3_000
"""A step's work grows with the rows, so beyond this many the budget grows too."""
_PILOT_ROWS = 10_000
"""A table with over twice as many rows is searched on this many first."""
_CLOSE_RIVAL = 1.02
"""A pilot search whose residual variance is within this factor of the best may win on all rows."""
_REFIT_STEPS = 4
"""From the pilot's fit the right family converges in two or three. An imitator creeps on."""
# No rival family is likely to come as close by approximation.
_DECISIVE_VARIANCE = 1e-12


class SearchPlan(NamedTuple):
    activation: Activation
    depth: int
    effort: float
    start: Chain | None = None
    method: Literal["search", "refit", "extend"] = "search"


class Found(NamedTuple):
    score: float
    attempt: SearchPlan
    chain: Chain
    unfinished: bool
    interrupted: bool = False


def one_thread() -> AbstractContextManager[object]:
    """BLAS rounds differently on more threads, and a search magnifies the difference."""
    from threadpoolctl import threadpool_limits

    importlib.import_module("scipy.linalg")  # Only libraries that are loaded can be limited.
    return threadpool_limits(1)


def _search(
    rows: StandardRows,
    effort: float,
    deadline: float,
    device: str | None,
    progress: Progress,
    task: tuple[SearchPlan, int],
) -> Found:
    attempt, seed = task
    share = effort_share(rows.inputs.shape[1] + rows.targets.shape[1])
    work = effort * attempt.effort * share * max(1, len(rows) / _USUAL_ROWS) * WORK_UNIT
    descent, rng = Descent(work, deadline), np.random.default_rng(seed)
    with one_thread():
        search = GrowFitPrune(rows, descent, rng, open_device(device), progress)
        try:
            if attempt.method == "search" or attempt.start is None:
                chain = search.run(base_of(attempt.activation), attempt.depth, attempt.start)
            elif attempt.method == "extend" and attempt.depth:
                chain = search.extend(attempt.start)
            else:
                chain = search.polish(attempt.start, rows, _REFIT_STEPS)
            attempt = attempt._replace(method="search")
        except KeyboardInterrupt:
            if search.best is None:
                raise
            return Found(rows.score(search.best), attempt, search.best, True, interrupted=True)
        return Found(rows.score(chain), attempt, chain, descent.work < 0)


@dataclass
class Restarts:
    """Attributes:
    assess: Judges a chain on this many of the first rows.
    close_enough: Whether a chain meets the caller's tolerance, which ends the search.
    stopped: What ended the search early, as the start of a sentence.
    """

    rows: StandardRows
    assess: Callable[[Chain, int], Assessment]
    rng: np.random.Generator
    effort: float
    executor: Executor | None
    device: str | None
    progress: Progress
    deadline: float
    close_enough: Callable[[Chain], bool]
    stopped: str = ""
    found: list[Found] = field(default_factory=list)
    _assessed: dict[Chain, Assessment] = field(default_factory=dict)

    def run(
        self, activation: Activation | None, depth: int | None
    ) -> tuple[Activation, Assessment]:
        """The best fit. Nothing here looks at held-out rows."""
        activations = [activation] if activation else [*map(get_activation, COMMON_ACTIVATIONS)]
        try:
            settled = len(self.rows) > 2 * _PILOT_ROWS and self._from_pilot(activation, depth)
            for wave in () if settled else self._waves(activations, depth):
                self._try(wave)
                if self.stopped or self._decided:
                    break
        except KeyboardInterrupt:
            if not self.found:
                raise
            self.stopped = INTERRUPTED
        return self.found[0].attempt.activation, self._leader

    def _from_pilot(self, activation: Activation | None, depth: int | None) -> bool:
        """Search some rows, and carry the best over to all. Returns whether that is the end."""
        pilot = replace(self, rows=self.rows.first(_PILOT_ROWS), found=[], _assessed={})
        pilot.run(activation, depth)
        best, self.stopped = pilot.found[0], pilot.stopped
        self.found = [best._replace(score=self.rows.score(best.chain), unfinished=True)]
        if self.stopped:
            if not pilot._leader.explains:
                # Judging a failure on all rows could take many times the limit.
                self._assessed = {best.chain: pilot._leader}
            return True
        self.progress(f"Refitting on all {len(self.rows):,} rows")
        limit = _CLOSE_RIVAL * pilot.rows.variance(best.chain)
        # A rival with twice the parameters imitates the best one, and cannot gain on it.
        rivals = [
            found.attempt._replace(start=found.chain, method="refit")
            for found in pilot.found
            if pilot.rows.variance(found.chain) <= limit and found.chain.size < 2 * best.chain.size
        ]
        if len(rivals) > 1:
            self._try(rivals)
        if not self.stopped:
            # All rows may show a neuron where the pilot's showed none.
            layered = [found for found in (*self.found, *pilot.found) if found.attempt.depth]
            starts = layered[:1] if self.found[0].attempt.depth else [self.found[0], *layered[:1]]
            self._try(
                [x.attempt._replace(start=x.chain, effort=1.5, method="extend") for x in starts]
            )
        return bool(self.stopped) or self._decided or self._explained

    @property
    def _leader(self) -> Assessment:
        chain = self.found[0].chain
        if chain not in self._assessed:
            self._assessed = {chain: self.assess(chain, len(self.rows))}
        return self._assessed[chain]

    @property
    def _explained(self) -> bool:
        return self._leader.explains and self._leader.mostly_determined

    @property
    def _decided(self) -> bool:
        if self.close_enough(self.found[0].chain):
            return True
        close = self.rows.variance(self.found[0].chain) < _DECISIVE_VARIANCE
        return close and self._leader.explains and not self._leader.n_undetermined

    def _waves(
        self, activations: list[Activation], depth: int | None
    ) -> Iterator[list[SearchPlan]]:
        if depth == 0:
            yield [SearchPlan(activations[0], 0, 1)]
            return
        depths = DEPTHS if depth is None else (depth,)
        affine = [SearchPlan(activations[0], 0, 1)] if depth is None else []
        yield [*affine, SearchPlan(activations[0], depths[0], 1.5)]
        # tanh and ReLU are by far the commonest, so the others wait for them.
        others = activations[1:]
        for some in [others] if self._explained else [others[:1], others[1:]]:
            # Once the rows are explained only a smaller network can win, and that is soon found.
            effort = 0.25 if self._explained else 0.7
            yield [SearchPlan(activation, depths[0], effort) for activation in some]
        if not self._explained and others and self.found[0].attempt.activation.is_kink:
            # A steep GELU or ELU imitates ReLU, and so leads where that met a local minimum.
            yield [SearchPlan(others[0], depths[0], 0.7)] * 2
        if not self._explained and len(depths) > 1:
            # One search in five ends in a local minimum, which a further layer would only patch.
            yield [SearchPlan(self.found[0].attempt.activation, depths[0], 0.5)] * 2
        if self._explained:
            if self._leader.n_undetermined:
                yield [self.found[0].attempt._replace(effort=1.5)] * 2
            return
        # One layer of the wrong activation can imitate two of the right one, so the first stays in.
        leaders = [activations[0], self.found[0].attempt.activation, activations[0]]
        yield [SearchPlan(activation, depths[:2][-1], 2.5) for activation in leaders]
        if not self._leader.explains:
            yield [self._further(depth, effort=8) for depth in depths]
        if not self._leader.explains:
            best = self.found[0].attempt._replace(effort=5, start=None)
            yield [self._further(best.depth, effort=25), best, best]

    def _further(self, depth: int, effort: float) -> SearchPlan:
        """Go on with the best search of this depth if it ran out of work, or else start another."""
        best = next((found for found in self.found if found.attempt.depth == depth), None)
        if best and best.unfinished:
            return best.attempt._replace(effort=effort, start=best.chain)
        return SearchPlan((best or self.found[0]).attempt.activation, depth, effort / 2)

    def _try(self, wave: list[SearchPlan]) -> None:
        seeds = self.rng.integers(1 << 62, size=len(wave)).tolist()
        progress = silent if self.executor else self.progress
        search = partial(_search, self.rows, self.effort, self.deadline, self.device, progress)
        results = spread(search, zip(wave, seeds, strict=True), self.executor)
        for found in results:
            self.progress(f"Search {len(self.found) + 1} ended at {found.chain.network}")
            self.found.append(found)
            self.found.sort(key=lambda one: one.score)
            if found.interrupted:
                raise KeyboardInterrupt
            if time.time() > self.deadline:
                self.stopped = OUT_OF_TIME
            if self.stopped or self._decided:
                return
