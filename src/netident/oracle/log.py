"""Answered queries on disk, so that a run that was killed resumes without asking again.

A log is an SQLite file. SQLite commits each batch whole or not at all, whenever the run dies.
"""

import hashlib
import sqlite3
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from netident.arrays import Bools, Floats
from netident.errors import InputError
from netident.files import PathLike, check_destination

VERSION = 1
_APPLICATION_ID = int.from_bytes(b"NIql")
_FLOAT = np.dtype("<f8")
_KEY_BYTES = 16
"""Of a hash: no two of 2**40 rows are likely to share them."""


def _keys(rows: Floats) -> list[bytes]:
    return [hashlib.sha256(row).digest()[:_KEY_BYTES] for row in np.ascontiguousarray(rows, _FLOAT)]


class QueryLog:
    """Recalls the answers of earlier runs, each once, and records new ones.

    A row that was asked twice is recalled twice, so a noisy function replays faithfully.

    Attributes:
        stored: Rows that were in the file when it was opened.
        recalled: How many of them have been handed out.
    """

    def __init__(self, database: sqlite3.Connection, n_inputs: int) -> None:
        self._database = database
        self._answers: dict[bytes, list[Floats]] = defaultdict(list)
        self.stored = self.recalled = 0
        newest_first = "SELECT n_inputs, keys, outputs FROM batches ORDER BY rowid DESC"
        for width, keys, outputs in database.execute(newest_first):
            if width != n_inputs:
                raise ValueError(f"its function has {width} inputs, not {n_inputs}")
            values = np.frombuffer(outputs, _FLOAT).reshape(len(keys) // _KEY_BYTES, -1)
            for index in reversed(range(len(values))):
                key = keys[index * _KEY_BYTES : (index + 1) * _KEY_BYTES]
                self._answers[key].append(values[index])
            self.stored += len(values)

    def recall(self, rows: Floats) -> tuple[Bools, list[Floats]]:
        """Which of `rows` have an answer, and those answers."""
        known, answers = np.zeros(len(rows), dtype=bool), []
        for index, key in enumerate(_keys(rows) if self.recalled < self.stored else []):
            if stack := self._answers.get(key):
                known[index] = True
                answers.append(stack.pop())
        self.recalled += len(answers)
        return known, answers

    def record(self, rows: Floats, values: Floats) -> None:
        inputs = zlib.compress(rows.astype(_FLOAT).tobytes(), level=1)
        batch = (rows.shape[1], b"".join(_keys(rows)), inputs, values.astype(_FLOAT).tobytes())
        try:
            self._database.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", batch)
        except sqlite3.Error as error:
            raise InputError(
                f"Cannot add to the query log: {error}. It keeps the earlier answers, so the "
                "same call resumes once the log can be written."
            ) from error


@contextmanager
def open_log(path: PathLike | None, n_inputs: int) -> Iterator[QueryLog | None]:
    """Open or start the log at `path`. A file that is anything else is left untouched."""
    if path is None:
        yield None
        return
    file = check_destination(path).absolute()
    with ExitStack() as stack:
        try:
            database = sqlite3.connect(file, timeout=0, isolation_level=None)
            _prepare(stack.enter_context(closing(database)), file)
            log = QueryLog(database, n_inputs)
        except (sqlite3.Error, ValueError, TypeError, ZeroDivisionError) as error:
            busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
            cause = "another run has it open. Give each run a log of its own" if busy else error
            raise InputError(f"Cannot use {path} as the query log: {cause}.") from error
        yield log


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    def pragma(name: str) -> int:
        return int(database.execute(f"PRAGMA {name}").fetchone()[0])

    # The lock lasts until the log is closed: two runs would pay twice and mix their answers.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    # SQLite takes a file of one byte for an empty database, and would overwrite it.
    if pragma("page_count") == 0 and path.stat().st_size == 0:
        database.executescript(
            f"BEGIN; PRAGMA application_id = {_APPLICATION_ID};"
            "CREATE TABLE batches (n_inputs INTEGER, keys BLOB, inputs BLOB, outputs BLOB); COMMIT;"
        )
    if pragma("application_id") != _APPLICATION_ID:
        raise ValueError("it is some other kind of file")
    if pragma("user_version") > VERSION:
        raise ValueError("it was written by a newer netident")
    # A write now takes that lock, and finds a read-only file before any query is paid for.
    database.execute(f"PRAGMA user_version = {VERSION}")
