"""A local program as a function: one line of numbers in, one line of numbers out."""

import os
import queue
import shlex
import signal
import subprocess
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self, cast

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError, OracleError

MAX_LINE_BYTES = 1 << 24
"""Half a million outputs. A longer line is a program that never ends its lines."""
DEFAULT_TIME_LIMIT = 60.0
"""Seconds for one line. A program may load a model first; one that does not flush would hang us."""
_GRACE_SECONDS = 1.0
"""For a program to exit by itself, before it is killed."""
_PROTOCOL = "It must print and flush one line for each line that it reads."


class LocalProgram:
    """Runs `command`, without a shell, from the first query to the end of the `with` block.

    Rows go to its standard input as numbers separated by spaces. It must print and flush one
    line for each, with the outputs separated by spaces or commas. Threads and workers that ask
    at the same time get a running copy each.

    Args:
        time_limit: Seconds to wait for each answer.
        folder: Where to run it, on machines that have this folder. By default the current one.
    """

    def __init__(
        self, command: str, time_limit: float = DEFAULT_TIME_LIMIT, folder: Path | None = None
    ) -> None:
        if not 0 < time_limit <= threading.TIMEOUT_MAX:
            raise InputError(f"The time limit must be a positive number, not {time_limit}.")
        self._settings = command, time_limit, folder or Path.cwd()
        self._started: list[_Process] = []
        self._idle: list[_Process] = []
        # On a worker nobody leaves a `with` block: the program ends when this object is dropped.
        self._stop = weakref.finalize(self, _stop_all, self._started)

    def __call__(self, rows: Floats) -> Floats:
        try:
            process = self._idle.pop()
        except IndexError:
            process = _Process(*self._settings)
            self._started.append(process)
        try:
            answers = process.ask(rows)
        except BaseException:
            # Its late answers would be taken for those of the next rows.
            process.stop(patiently=False)
            raise
        self._idle.append(process)
        return answers

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalProgram, self._settings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop()
        for process in self._idle if kind is None else ():
            process.refuse_surplus()


class _Process:
    """One running copy. Both pipes get a thread, so that a stuck program cannot hang us."""

    def __init__(self, command: str, time_limit: float, folder: Path) -> None:
        try:
            self._process = subprocess.Popen(
                shlex.split(command) or [""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                cwd=folder if folder.is_dir() else None,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot start {command!r}: {error}") from error
        self._time_limit = time_limit
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=64)
        self._stopped = False
        try:
            for target in (self._write, self._read):
                threading.Thread(target=target, daemon=True).start()
        except BaseException:
            # After Ctrl-C here, nobody else would know of the program.
            with self._process:
                self.stop(patiently=False)
            raise

    def _write(self) -> None:
        with suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            for request in iter(self._requests.get, b""):
                pipe.write(request)
                pipe.flush()

    def _read(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe:
            while line := pipe.readline(MAX_LINE_BYTES):
                if not line.isspace() and not self._hand_over(line):
                    return
        self._hand_over(b"")

    def _hand_over(self, line: bytes) -> bool:
        """Wait for room in the queue, for as long as anyone may still read it."""
        while True:
            with suppress(queue.Full):
                self._lines.put(line, timeout=_GRACE_SECONDS)
                return True
            if self._stopped:
                return False

    def ask(self, rows: Floats) -> Floats:
        for row in rows:
            self._requests.put(" ".join(map(repr, row.tolist())).encode() + b"\n")
        answers = [self._next_answer() for _ in rows]
        self.refuse_surplus()
        if len(set(map(len, answers))) > 1:
            raise OracleError("The program printed lines with differing counts of numbers.")
        return np.array(answers)

    def _next_answer(self) -> list[float]:
        try:
            line = self._lines.get(timeout=self._time_limit)
        except queue.Empty:
            raise OracleError(
                f"The program gave no answer within {self._time_limit:g} s. {_PROTOCOL} "
                "If it is just slow, raise --time-limit."
            ) from None
        if len(line) == MAX_LINE_BYTES:
            raise OracleError(f"The program printed a line of {MAX_LINE_BYTES:,} bytes or more.")
        # A line that was cut short may still read as a number.
        if not line.endswith(b"\n"):
            self.stop(patiently=True)
            raise OracleError(
                f"The program ended, with exit code {self._process.returncode}, before it had "
                f"answered every row. {_PROTOCOL}"
            )
        if not (numbers := _numbers(line)):
            raise OracleError(
                f"The program printed {line[:80]!r}, not a row of numbers. Anything else belongs "
                "on its standard error."
            )
        return numbers

    def refuse_surplus(self) -> None:
        """A row too many means that answers were paired with the wrong queries."""
        with self._lines.mutex:
            unasked = list(self._lines.queue)
        if any(map(_numbers, unasked)):
            raise OracleError(f"The program printed more rows than it was given. {_PROTOCOL}")

    def stop(self, *, patiently: bool) -> None:
        """End its input, then ask it to end, then kill it and whatever it has started."""
        if self._stopped:
            return
        self._stopped = True
        self._requests.put(b"")
        try:
            self._wait(_GRACE_SECONDS if patiently else 0)
            self._signal(signal.SIGTERM)
            self._wait(_GRACE_SECONDS)
        finally:
            self._signal(getattr(signal, "SIGKILL", signal.SIGTERM))
            self._process.wait()

    def _wait(self, seconds: float) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            (os.killpg if os.name == "posix" else os.kill)(self._process.pid, number)


def _numbers(line: bytes) -> list[float]:
    """Empty unless the whole line is numbers."""
    try:
        return [float(word) for word in line.replace(b",", b" ").split()]
    except ValueError:
        return []


def _stop_all(processes: list[_Process]) -> None:
    for process in processes:
        process.stop(patiently=True)
