"""Time limits, and signs of life from work that is slow to report."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from numbers import Real
from typing import Self

from netident.errors import InputError


def deadline_after(timeout: float | None) -> float:
    """A moment on the clock of `time.time`, which workers on other machines share."""
    if timeout is None:
        return math.inf
    if not (isinstance(timeout, Real) and timeout > 0):
        raise InputError(f"timeout is a positive number of seconds, not {timeout!r}.")
    return time.time() + float(timeout)


def time_left(deadline: float) -> float | None:
    """The `timeout` that hands a deadline on to another verb."""
    return None if deadline == math.inf else max(deadline - time.time(), math.ulp(0))


class Heartbeat:
    """Passes lines on to `progress`, and repeats the last with the time so far while none come.

    The repeats come from a thread, since one call of a function or of BLAS can take minutes.
    No two calls of `progress` overlap, and none follows the end of the `with` block.

    Args:
        detail: Words to put before the time, such as the number of queries.
        quiet: Seconds of silence before a repeat.
    """

    def __init__(
        self, progress: Callable[[str], None], detail: Callable[[], str] = str, quiet: float = 1.0
    ) -> None:
        self._progress, self._detail, self._quiet = progress, detail, quiet
        self._line = "Working"
        self._error: BaseException | None = None
        self._started = self._spoke = time.monotonic()
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def __call__(self, line: str) -> None:
        with self._lock:
            if self._error is not None:
                raise self._error
            self._line, self._spoke = line, time.monotonic()
            self._progress(line)

    def _beat(self) -> None:
        while not self._ended.wait(self._spoke + self._quiet - time.monotonic()):
            with self._lock:
                if (now := time.monotonic()) < self._spoke + self._quiet:
                    continue
                self._spoke = now
                try:
                    self._progress(f"{self._line} ({self._detail()}{now - self._started:.0f} s)")
                except BaseException as error:  # A callback may raise to stop the work.
                    self._error = error
                    return
