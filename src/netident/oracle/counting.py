"""The one door through which every query passes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from netident.arrays import Bools, Floats, row_batches
from netident.errors import InputError, NetidentError, OracleError
from netident.oracle.adapters import as_function
from netident.parallel import spread

if TYPE_CHECKING:
    from netident.oracle.log import QueryLog

Function: TypeAlias = Callable[[Floats], Any]

BATCH_NUMBERS = 1 << 19
BATCH_ROWS = 4096
LOGGED_BATCH_ROWS = 256
"""A batch in flight is lost when the run is killed, so logged batches are small."""
SPREAD_PARTS = 32
"""Parts per request under an executor. It ignores the number of workers, so that results do."""


class BudgetSpent(Exception):
    """The next request would pass `max_queries`."""


def _answer(function: Function, rows: Floats) -> Floats:
    """Call `function`, possibly in another process, and insist on one finite row per input."""
    count = len(rows)
    if not count:
        return rows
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

    Attributes:
        queries: Rows answered so far, whether by the function or from the log.
        n_outputs: Zero until the first answer.
    """

    def __init__(
        self,
        function: Function,
        n_inputs: int,
        *,
        max_queries: int | None = None,
        executor: Executor | None = None,
        log: QueryLog | None = None,
    ) -> None:
        if max_queries is not None and not max_queries >= 0:
            raise InputError(f"max_queries cannot be {max_queries}.")
        self.n_inputs = n_inputs
        self.n_outputs = 0
        self.queries = 0
        self.max_queries = max_queries
        self.log = log
        self._function = as_function(function)
        self._executor = executor

    @property
    def remaining(self) -> float:
        return np.inf if self.max_queries is None else self.max_queries - self.queries

    def __call__(self, points: Floats) -> Floats:
        """The (n, n_outputs) float64 values at `points`."""
        return self.ask(len(points), lambda batch: np.array(points[batch], dtype=np.float64))

    def ask(self, count: int, build: Callable[[slice], Floats]) -> Floats:
        """The values at `count` rows that `build` makes afresh, one batch at a time.

        Raises:
            BudgetSpent: Before any of the rows is asked, if they do not all fit in the budget.
        """
        if count > self.remaining:
            raise BudgetSpent
        batches = map(build, self._batches(count))
        answers = list(self._logged(batches, self.log) if self.log else self._live(batches))
        self.queries += count
        return np.concatenate(answers) if answers else np.empty((0, self.n_outputs))

    def _batches(self, count: int) -> list[slice]:
        rows = min(LOGGED_BATCH_ROWS if self.log else BATCH_ROWS, BATCH_NUMBERS // self.n_inputs)
        if self._executor is not None:
            rows = min(rows, -(-count // SPREAD_PARTS))
        return row_batches(count, 1, rows)

    def _live(self, batches: Iterator[Floats]) -> Iterator[Floats]:
        for values in spread(partial(_answer, self._function), batches, self._executor):
            if len(values):
                self._expect_width(values.shape[1])
            yield values

    def _logged(self, batches: Iterator[Floats], log: QueryLog) -> Iterator[Floats]:
        waiting: deque[tuple[Floats, Bools, list[Floats]]] = deque()

        def unanswered() -> Iterator[Floats]:
            for rows in batches:
                known, recalled = log.recall(rows)
                waiting.append((rows, known, recalled))
                yield rows[~known]

        for fresh in self._live(unanswered()):
            rows, known, recalled = waiting.popleft()
            if recalled:
                self._expect_width(len(recalled[0]))
            values = np.empty((len(rows), self.n_outputs))
            if recalled:
                values[known] = recalled
            if len(fresh):
                log.record(rows[~known], fresh)
                values[~known] = fresh
            yield values

    def _expect_width(self, width: int) -> None:
        if self.n_outputs not in (0, width):
            raise OracleError(
                f"The function changed shape: it gave {self.n_outputs} output(s) per input, "
                f"then {width}."
            )
        self.n_outputs = width
