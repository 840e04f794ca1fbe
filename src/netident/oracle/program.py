"""A local program as a function: one line of numbers in, one line of numbers out."""

import contextlib
import os
import queue
import shlex
import signal
import subprocess
import threading
from types import TracebackType
from typing import IO, Self, cast

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError, OracleError

MAX_LINE_BYTES = 1 << 24
DEFAULT_TIME_LIMIT = 60.0


class Program:
    """Starts `command` once, without a shell, and stops it on leaving the `with` block.

    Rows go to its standard input as numbers separated by spaces. It must print and flush one
    line for each, with the outputs separated by spaces or commas.

    Args:
        time_limit: Seconds to wait for each answer.
    """

    def __init__(self, command: str, *, time_limit: float = DEFAULT_TIME_LIMIT) -> None:
        if not 0 < time_limit <= threading.TIMEOUT_MAX:
            raise InputError(f"The time limit must be a positive number, not {time_limit}.")
        self._time_limit = time_limit
        try:
            self._process = subprocess.Popen(
                shlex.split(command) or [""],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot start {command!r}: {error}") from error
        # Both pipes get a thread: a program that stops reading or writing must not hang us.
        self._requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._lines: queue.Queue[bytes] = queue.Queue(maxsize=64)
        self._turn = threading.Lock()
        self._closed = False
        for target in (self._write, self._read):
            threading.Thread(target=target, daemon=True).start()

    def _write(self) -> None:
        with contextlib.suppress(OSError), cast(IO[bytes], self._process.stdin) as pipe:
            for request in iter(self._requests.get, b""):
                pipe.write(request)
                pipe.flush()

    def _read(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe:
            while not self._closed:
                line = pipe.readline(MAX_LINE_BYTES)
                self._lines.put(line)
                if not line:
                    return

    def __call__(self, rows: Floats) -> Floats:
        with self._turn:
            for row in rows:
                self._requests.put(" ".join(map(repr, row.tolist())).encode() + b"\n")
            answers = [self._next_answer() for _ in rows]
        if len(set(map(len, answers))) > 1:
            raise OracleError("The program printed lines with differing counts of numbers.")
        return np.array(answers)

    def _next_answer(self) -> list[float]:
        try:
            line = self._lines.get(timeout=self._time_limit)
        except queue.Empty:
            raise OracleError(
                f"The program gave no answer within {self._time_limit:g} s. It must print and "
                "flush one line for each line that it reads."
            ) from None
        if not line:
            raise OracleError("The program ended before it had answered every row.")
        try:
            return [float(word) for word in line.replace(b",", b" ").split() or [line]]
        except ValueError:
            raise OracleError(f"The program printed {line[:80]!r}, not a row of numbers.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _: object, __: TracebackType | None
    ) -> None:
        self._closed = True
        self._requests.put(b"")
        try:
            self._process.wait(timeout=0 if kind else 1)
        except subprocess.TimeoutExpired:
            if os.name == "posix":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._process.wait()
        while not self._lines.empty():
            self._lines.get()
