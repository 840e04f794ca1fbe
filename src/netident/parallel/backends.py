"""What differs between kinds of executor: how a function reaches the workers, and how they fail."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Callable, Collection
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from netident.errors import InputError, NetidentError
from netident.parallel.pickling import TaskFailure, pack


class WorkerError(NetidentError):
    """The executor failed, not the work: a worker died, or the cluster cannot be reached."""


class Backend:
    """Threads, or any executor of unknown kind, which is handed the function as it is."""

    def __init__(self, executor: Executor, function: Callable[[Any], Any]) -> None:
        self.executor, self.function = executor, function

    def submit(self, item: Any) -> Future[Any]:
        try:
            return self._submit(item)
        except Exception as error:
            raise WorkerError(f"The executor takes no more work: {error}") from error

    def _submit(self, item: Any) -> Future[Any]:
        return self.executor.submit(self.function, item)

    def succeeded(self, future: Future[Any]) -> bool:
        if future.cancelled() or future.exception() is not None:
            return False
        return not isinstance(future.result(), TaskFailure)

    def result(self, future: Future[Any]) -> Any:
        if future.cancelled():
            raise WorkerError("The work was cancelled: the executor or its cluster has shut down.")
        return future.result()

    def check_health(self) -> None:
        """Raise if the work that is out can never end."""

    def cancel_unstarted(self, pending: Collection[Future[Any]]) -> None:
        self.cancel(pending)

    def cancel(self, pending: Collection[Future[Any]]) -> None:
        for future in pending:
            future.cancel()

    def close(self) -> None:
        """Free what was set aside for the workers."""


class RemoteBackend(Backend):
    """Workers in other processes, which get the function pickled."""

    def __init__(
        self, executor: Executor, function: Callable[[Any], Any], dumps: Callable[[Any], bytes]
    ) -> None:
        try:
            contents = dumps(function)
        except Exception as error:
            raise InputError(
                f"The function cannot be pickled for other processes: {error}. Use a "
                "ThreadPoolExecutor, or a top-level function of a module that opens what it needs."
            ) from error
        super().__init__(executor, pack(contents, self._upload))

    def _upload(self, name: str, contents: bytes) -> Callable[[], bytes]:
        """Put `contents` where workers can get them, and return how they do so."""
        raise NotImplementedError

    def result(self, future: Future[Any]) -> Any:
        # A pickled function returns its own errors, so any that is raised is the executor's.
        if not future.cancelled() and (error := future.exception()) is not None:
            raise WorkerError(f"The workers failed with {type(error).__name__}: {error}") from error
        result = super().result(future)
        if isinstance(result, TaskFailure):
            raise result.error
        return result


class ProcessBackend(RemoteBackend):
    """A pool on this machine, whose workers read a large function from a private folder."""

    def __init__(self, executor: Executor, function: Callable[[Any], Any]) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        super().__init__(executor, function, pickle.dumps)

    def _upload(self, name: str, contents: bytes) -> Callable[[], bytes]:
        self._folder = tempfile.TemporaryDirectory(prefix="netident-")
        path = Path(self._folder.name, name)
        path.write_bytes(contents)
        return path.read_bytes

    def close(self) -> None:
        if self._folder is not None:
            self._folder.cleanup()
