"""Workers on a Dask cluster. Importing this module imports Dask."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import dask
import distributed

from netident.errors import InputError
from netident.parallel.backends import RemoteBackend, WorkerError
from netident.parallel.pickling import PickledFunction, TaskFailure, forget

DEFAULT_PATIENCE = 10.0
"""Seconds. Local workers start within it, and a wrong address is reported soon."""

_RETRIES = 2
"""For a batch whose result Dask misread. A fault that repeats is reported."""
_MISREAD = (ValueError, TypeError, AttributeError)
"""When a worker dies just as its result is fetched, Dask's executor unpacks that result as if it
were an exception, and fails with one of these. A task's own errors come back as values."""

_unwanted: dict[str, int] = {}
"""On a worker, for each function: items up to this number are no longer to be started."""


def patience() -> float:
    """Seconds to wait for a scheduler, or for a cluster without workers to get one."""
    seconds = dask.config.get("netident.patience", DEFAULT_PATIENCE)
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise InputError(f"DASK_NETIDENT__PATIENCE must be a number of seconds, not {seconds!r}.")
    return seconds


class _FunctionPlugin(distributed.WorkerPlugin):
    """A plugin reaches workers that join later. Scattered data would die with its holders."""

    def __init__(self, contents: bytes) -> None:
        self.contents = contents


def _download(name: str) -> bytes:
    return distributed.get_worker().plugins[name].contents


def _run(function: PickledFunction, number: int, item: Any) -> Any:
    if number <= _unwanted.get(function.name, 0):
        return TaskFailure(WorkerError("The work was called off."))
    return function(item)


def _skip_up_to(name: str, number: int) -> None:
    _unwanted[name] = number


def _release(name: str) -> None:
    _unwanted.pop(name, None)
    forget(name)


class DaskBackend(RemoteBackend):
    function: PickledFunction

    def __init__(self, executor: Executor, function: Callable[[Any], Any]) -> None:
        # Dask offers no public way from an executor back to its client.
        self._client = executor._client  # type: ignore[attr-defined]
        self._patience = patience()
        self._uploaded = False
        self._submitted = 0
        self._empty_since: float | None = None
        super().__init__(executor, function, cloudpickle.dumps)

    def _upload(self, name: str, contents: bytes) -> Callable[[], bytes]:
        try:
            self._client.register_plugin(_FunctionPlugin(contents), name=name)
        except Exception as error:
            # Left with the scheduler, it would stop new workers from starting.
            with suppress(Exception):
                self._client.unregister_worker_plugin(name)
            raise WorkerError(f"Cannot send the function to the workers: {error}") from error
        self._uploaded = True
        return partial(_download, name)

    def _submit(self, item: Any) -> Future[Any]:
        self._submitted += 1
        self._empty_since = None
        # Inside a partial, the item is safe from being read as a task graph.
        task = partial(_run, self.function, self._submitted, item)
        # A key of its own stops Dask from answering a repeated query from memory.
        key = f"{self.function.name}-{self._submitted}"
        answer: Future[Any] = Future()
        self._attempt(task, key, answer, _RETRIES)
        return answer

    def _attempt(self, task: Callable[..., Any], key: str, answer: Future[Any], left: int) -> None:
        def relay(done: Future[Any]) -> None:
            if answer.cancelled():
                return
            if done.cancelled():
                answer.cancel()
                answer.set_running_or_notify_cancel()
            elif (error := done.exception()) is None:
                answer.set_result(done.result())
            elif left and isinstance(error, _MISREAD):
                try:
                    self._attempt(task, f"{key}-again", answer, left - 1)
                except Exception as refusal:
                    answer.set_exception(refusal)
            else:
                answer.set_exception(error)

        attempt = self.executor.submit(task, key=key)
        answer.add_done_callback(lambda _: attempt.cancel())
        attempt.add_done_callback(relay)

    def check_health(self) -> None:
        try:
            workers = self._client.nthreads()
        except Exception as error:
            raise WorkerError(f"Lost the connection to the Dask scheduler: {error}") from error
        now = time.monotonic()
        self._empty_since = None if workers else self._empty_since or now
        if self._empty_since and now - self._empty_since >= self._patience:
            raise WorkerError(
                f"The Dask cluster has had no workers for {self._patience:g} s. Start some, or "
                "set DASK_NETIDENT__PATIENCE to the seconds to wait for them."
            )

    def cancel_unstarted(self, pending: Collection[Future[Any]]) -> None:
        # Dask would cancel running items too, and drop their results. So the workers skip the rest.
        self._client.run(_skip_up_to, self.function.name, self._submitted, on_error="ignore")

    def close(self) -> None:
        if self._client.status != "running":
            return
        # The results are in hand, so a cluster that fails now is no reason to lose them.
        with suppress(Exception):
            if self._uploaded:
                self._client.unregister_worker_plugin(self.function.name)
        with suppress(Exception):
            self._client.run(_release, self.function.name, on_error="ignore")
