"""A pickled function that each worker process unpacks once, however many items it is given."""

from __future__ import annotations

import pickle
import secrets
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from netident.errors import InputError, NetidentError

INLINE_BYTES = 1 << 14
"""A smaller function travels with every item, which is cheaper than uploading it."""
MAX_UNPACKED = 4
"""The workers of a process pool cannot be told that a job is over, so old functions age out."""

_unpacked: dict[str, Callable[[Any], Any]] = {}
_unpacking = threading.Lock()


@dataclass(frozen=True)
class TaskFailure:
    """An error of the function itself, on its way back from a worker."""

    error: Exception


@dataclass(frozen=True)
class PickledFunction:
    """Stands in for the function. `fetch` gets its pickle, on a worker."""

    name: str
    fetch: Callable[[], bytes]

    def __call__(self, item: Any) -> Any:
        try:
            return self._unpack()(item)
        except SystemExit as stop:
            return TaskFailure(InputError(f"The code being run called exit({stop.code!r})."))
        except Exception as error:
            error.add_note(f"On the worker:\n{traceback.format_exc()}")
            # These may hold objects that cannot be pickled, and the message would be lost.
            error.__cause__ = error.__context__ = error.__traceback__ = None
            return TaskFailure(error)

    def _unpack(self) -> Callable[[Any], Any]:
        with _unpacking:
            function = _unpacked.pop(self.name, None) or self._load()
            _unpacked[self.name] = function
            for name in list(_unpacked)[:-MAX_UNPACKED]:
                forget(name)
        return function

    def _load(self) -> Callable[[Any], Any]:
        try:
            return pickle.loads(self.fetch())
        except NetidentError:
            raise
        except Exception as error:
            raise InputError(
                f"A worker cannot load the function: {type(error).__name__}: {error}. Define it "
                "in a module that the workers can import."
            ) from error


def pack(contents: bytes, upload: Callable[[str, bytes], Callable[[], bytes]]) -> PickledFunction:
    name = f"netident-{secrets.token_hex(16)}"
    small = len(contents) <= INLINE_BYTES
    return PickledFunction(name, partial(bytes, contents) if small else upload(name, contents))


def forget(name: str) -> None:
    """Run on a worker, this frees a function that was unpickled."""
    _unpacked.pop(name, None)
