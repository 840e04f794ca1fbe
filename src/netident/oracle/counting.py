"""The one door through which every query passes."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from itertools import count as count_up
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from netident.arrays import Floats, Ints, row_batches
from netident.errors import InputError, NetidentError, OracleError
from netident.oracle.adapters import as_function
from netident.parallel import Job

if TYPE_CHECKING:
    from netident.oracle.log import QueryLog

BlackBox: TypeAlias = Callable[[Floats], Any]

BATCH_NUMBERS = 1 << 19
"""4 MB of inputs in one call, which any function should be able to take."""
BATCH_ROWS = 4096
"""Enough to hide the cost of a call, and few enough for a wide layer's temporaries."""
SMALL_BATCH_ROWS = 256
"""A batch in flight is lost when the run or its worker is killed, so such batches are small."""
SPREAD_PARTS = 32
"""Parts per request under an executor. It ignores the number of workers, so that results do."""
_BATCH_SECONDS = 0.5
"""Under a deadline, since a batch cannot be cut short."""
OTHER_FUNCTION = (
    "The function no longer gives the answers in the query log. "
    "Start a new log, or remove this one."
)


class BudgetSpent(Exception):
    """The next request would pass `max_queries`."""


class OutOfTime(BudgetSpent):
    """The deadline has passed."""


def _answer(function: BlackBox, rows: Floats) -> Floats:
    """Call `function`, possibly in another process, and insist on one finite row per input."""
    count = len(rows)
    try:
        # Saturated activations overflow harmlessly at the large inputs that recovery uses.
        with np.errstate(all="ignore"):
            answer = function(rows)
    except NetidentError:
        raise
    except Exception as error:
        raise OracleError(
            f"The function raised {type(error).__name__} on inputs of shape {rows.shape}: {error}"
        ) from error
    try:
        if answer is None or np.iscomplexobj(answer):
            raise TypeError
        values = np.array(answer, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OracleError(
            f"The function must return an array of real numbers, not this {type(answer).__name__}."
        ) from error
    if count == 1 and values.ndim < 2:
        values = values.reshape(1, -1)
    if values.ndim not in (1, 2) or len(values) != count or not values.size:
        raise OracleError(
            f"The function returned shape {values.shape} for {count} input rows. "
            f"It must return one row per input: ({count},) or ({count}, outputs)."
        )
    values = values.reshape(count, -1)
    if not np.isfinite(values).all():
        size = np.abs(rows[~np.isfinite(values).all(axis=1)]).max(axis=1).min()
        raise OracleError(
            f"The function returned NaN or infinity for an input with entries up to {size:.3g}. "
            "If it only accepts a limited range, give that range as the box."
        )
    return values


class Oracle:
    """Wraps a function from (n, n_inputs) to (n,) or (n, outputs).

    With an executor, use it in a `with` block, which frees the function on the workers.

    Attributes:
        queries: Rows answered so far, whether by the function or from the log.
        n_outputs: Zero until the first answer.
        deadline: On the clock of `time.time`. No batch is started after it.
    """

    def __init__(
        self,
        function: BlackBox,
        n_inputs: int,
        *,
        max_queries: int | None = None,
        executor: Executor | None = None,
        log: QueryLog | None = None,
        deadline: float = np.inf,
    ) -> None:
        if max_queries is not None and not max_queries >= 0:
            raise InputError(f"max_queries cannot be {max_queries}.")
        self.n_inputs = n_inputs
        self.n_outputs = 0
        self.queries = 0
        self.max_queries = max_queries
        self.log = log
        self.deadline = deadline
        self._seconds_per_row = _BATCH_SECONDS
        self._spread = executor is not None
        self._job = Job(partial(_answer, as_function(function)), executor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._job.close()

    @property
    def remaining(self) -> float:
        return np.inf if self.max_queries is None else self.max_queries - self.queries

    def check_time(self) -> None:
        if time.time() > self.deadline:
            raise OutOfTime

    def __call__(self, points: Floats) -> Floats:
        """The (n, n_outputs) float64 values at `points`."""
        return self.ask(len(points), lambda batch: np.array(points[batch], dtype=np.float64))

    def ask(self, count: int, build: Callable[[slice], Floats]) -> Floats:
        """The values at `count` rows that `build` makes afresh, one batch at a time.

        Raises:
            BudgetSpent: Before any of the rows is asked, if they do not all fit in the budget.
            OutOfTime: Between batches.
        """
        if count > self.remaining:
            raise BudgetSpent
        if not count:
            return np.empty((0, self.n_outputs))
        batches, start = self._batches(count), time.time()
        values = self._logged(batches, build, self.log) if self.log else self._live(batches, build)
        self._seconds_per_row = max(time.time() - start, 1e-9) / count
        return values

    @property
    def resumed(self) -> bool:
        """Whether any answer so far was found in the log."""
        return self.log is not None and self.log.recalled > 0

    def ask_anew(
        self, count: int, build: Callable[[slice], Floats], vet: Callable[[Floats, Floats], None]
    ) -> Floats:
        """Like `ask`, but every answer comes from the function.

        Args:
            vet: Is given the values, and what the log had for the same rows, or NaN. If it raises,
                a log from an earlier run stays as it was.
        """
        log = self.log
        if log is None or not log.stored or not 0 < count <= self.remaining:
            values = self.ask(count, build)
            vet(values, np.full_like(values, np.nan))
            return values
        batches = self._batches(count)
        values = self._live(batches, build)
        earlier = np.full_like(values, np.nan)
        for batch in batches:
            known, recalled = log.recall(build(batch))
            for place, answer in zip(np.flatnonzero(known), recalled, strict=True):
                self._expect_width(len(answer))
                earlier[batch.start + place] = answer
        vet(values, earlier)
        for batch in batches:
            if (new := np.isnan(earlier[batch, 0])).any():
                log.record(build(batch)[new], values[batch][new])
        return values

    def _batches(self, count: int) -> list[slice]:
        most = SMALL_BATCH_ROWS if self.log or self._spread else BATCH_ROWS
        if self.deadline < np.inf:
            most = min(most, max(1, int(_BATCH_SECONDS / self._seconds_per_row)))
        batches = row_batches(count, 1, min(most, BATCH_NUMBERS // self.n_inputs))
        if not self._spread or len(batches) >= SPREAD_PARTS:
            return batches
        # Even parts, the longer ones first, so that the workers finish together.
        size, longer = divmod(count, parts := min(count, SPREAD_PARTS))
        edges = (part * size + min(part, longer) for part in range(parts + 1))
        return [slice(*ends) for ends in pairwise(edges)]

    def _live(self, batches: list[slice], build: Callable[[slice], Floats]) -> Floats:
        self.check_time()
        answers = []
        with closing(self._job.map(map(build, batches))) as arriving:
            for values in arriving:
                self._expect_width(values.shape[1])
                self.queries += len(values)
                answers.append(values)
                if len(answers) < len(batches):
                    self.check_time()
        return np.concatenate(answers)

    def _logged(
        self, batches: list[slice], build: Callable[[slice], Floats], log: QueryLog
    ) -> Floats:
        """Recall what the log has, and record the rest in whatever order it arrives."""
        parts: list[tuple[Ints, Floats]] = []
        out: dict[int, tuple[Ints, Floats]] = {}

        def unanswered() -> Iterator[Floats]:
            positions = count_up()
            for batch in batches:
                self.check_time()
                rows, places = build(batch), np.arange(batch.start, batch.stop)
                known, recalled = log.recall(rows)
                if recalled:
                    for width in set(map(len, recalled)):
                        self._expect_width(width)
                    parts.append((places[known], np.array(recalled)))
                    self.queries += len(recalled)
                if not known.all():
                    out[next(positions)] = places[~known], rows[~known]
                    yield rows[~known]  # A copy of its own, which the function may overwrite.

        def record(position: int, values: Floats) -> None:
            # An answer of the wrong width is refused below, and must not spoil the log.
            self.n_outputs = self.n_outputs or values.shape[1]
            places, rows = out[position]
            if values.shape[1] == self.n_outputs:
                log.record(rows, values)
            parts.append((places, values))
            self.queries += len(values)
            del out[position]

        with closing(self._job.map(unanswered(), keep=record)) as answers:
            for values in answers:
                self._expect_width(values.shape[1])
                self.check_time()
        places, values = map(np.concatenate, zip(*parts, strict=True))
        return values[np.argsort(places)]

    def _expect_width(self, width: int) -> None:
        if self.n_outputs not in (0, width):
            raise OracleError(
                f"The function changed shape: it gave {self.n_outputs} output(s) per input, "
                f"then {width}."
            )
        self.n_outputs = width
