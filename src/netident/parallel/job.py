"""Mapping one function over many items, on an executor or in process."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from netident.errors import InputError
from netident.parallel.backends import Backend, ProcessBackend
from netident.parallel.interrupts import interrupts_deferred

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_PENDING = 64
"""Two for each of a round's 32 batches. It bounds memory, and the answers that a crash can lose."""
_HEALTH_CHECK_SECONDS = 1.0
"""A cluster that has gone away wakes nobody."""


def spread(
    function: Callable[[Item], Result], items: Iterable[Item], executor: Executor | None
) -> Generator[Result, None, None]:
    """Map `function` over `items` in order, in process when there is no executor.

    Unlike `Executor.map`, this draws `items` lazily, so that their memory stays bounded.
    """
    with closing(Job(function, executor)) as job:
        yield from job.map(items)


class Job(Generic[Item, Result]):
    """A function that is sent to each worker once, and stays there until `close`."""

    def __init__(self, function: Callable[[Item], Result], executor: Executor | None) -> None:
        self._function = function
        self._backend = None if executor is None else _backend_for(executor, function)

    def map(
        self, items: Iterable[Item], keep: Callable[[int, Result], None] | None = None
    ) -> Generator[Result, None, None]:
        """The results in order. The first item to fail, in that order, raises its error.

        Args:
            keep: Is given each result and its position as soon as it arrives, in the caller's
                thread. After an error or an interrupt, running items are awaited and kept too.
        """
        if self._backend is not None:
            yield from _PendingItems(self._backend, keep).results(items)
            return
        for position, result in enumerate(map(self._function, items)):
            if keep:
                keep(position, result)
            yield result

    def close(self) -> None:
        if self._backend is not None:
            self._backend.close()


def _backend_for(executor: Executor, function: Callable[[Any], Any]) -> Backend:
    if not isinstance(executor, Executor):
        raise InputError(
            f"executor must be a concurrent.futures.Executor, not a {type(executor).__name__}. "
            "For a Dask client, pass client.get_executor()."
        )
    if isinstance(executor, futures.ProcessPoolExecutor):
        return ProcessBackend(executor, function)
    dask = sys.modules.get("distributed.cfexecutor")
    if dask and isinstance(executor, dask.ClientExecutor):
        from netident.parallel.dask import DaskBackend

        return DaskBackend(executor, function)
    return Backend(executor, function)


class _PendingItems:
    """The items of one `Job.map` that are out with the workers."""

    def __init__(self, backend: Backend, keep: Callable[[int, Any], None] | None) -> None:
        self._backend, self._keep = backend, keep
        self._out: dict[Future[Any], int] = {}
        self._ended: deque[Future[Any]] = deque()
        # Unlike `futures.wait`, waiting on this holds no lock, so it is safe to interrupt.
        self._wakeups: SimpleQueue[None] = SimpleQueue()

    def results(self, items: Iterable[Any]) -> Iterator[Any]:
        numbered, queue = enumerate(items), deque[Future[Any]]()
        try:
            while True:
                for position, item in islice(numbered, MAX_PENDING - len(queue)):
                    with interrupts_deferred():
                        queue.append(self._backend.submit(item))
                        self._out[queue[-1]] = position
                        queue[-1].add_done_callback(self._on_done)
                if not queue:
                    return
                while queue[0] in self._out:
                    self._collect()
                with interrupts_deferred():
                    result = self._backend.result(queue.popleft())
                yield result
        finally:
            self._abandon()

    def _on_done(self, future: Future[Any]) -> None:
        self._ended.append(future)
        self._wakeups.put(None)

    def _collect(self) -> None:
        """Wait briefly for any item to end."""
        try:
            self._wakeups.get(timeout=_HEALTH_CHECK_SECONDS)
        except Empty:
            self._backend.check_health()
        self._take_ended()

    def _take_ended(self) -> None:
        with interrupts_deferred():
            while self._ended:
                future = self._ended.popleft()
                position = self._out.pop(future)
                if self._keep and self._backend.succeeded(future):
                    self._keep(position, self._backend.result(future))

    def _abandon(self) -> None:
        try:
            # Trouble here must not hide the error that brought us here.
            with suppress(Exception):
                if self._keep and self._out:
                    self._take_ended()
                    with interrupts_deferred():
                        self._backend.cancel_unstarted(self._out)
                    while self._out:
                        self._collect()
        finally:
            with interrupts_deferred():
                self._backend.cancel(self._out)
