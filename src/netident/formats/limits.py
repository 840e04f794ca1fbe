"""Sizes past which a file is refused, before memory or time is spent on it."""

import math
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from netident.errors import TooLargeError

_bytes_read: ContextVar[int | None] = ContextVar("bytes_read", default=None)


class Limit(int):
    """A size that is lower for a small file: `least`, and `per_byte` more for each of its bytes.

    A graph can describe gigabytes in a few bytes, but a trained model has to store its weights.
    """

    least: int
    per_byte: int

    def __new__(cls, most: int, *, least: int, per_byte: int) -> Self:
        limit = super().__new__(cls, most)
        limit.least, limit.per_byte = least, per_byte
        return limit


MAX_WEIGHTS = Limit(1 << 28, least=1 << 21, per_byte=1 << 14)
"""Numbers in one tensor, and in one network: 2 GiB as float64. A file of 2 KB already reaches
`MAX_UNROLLED`, since the kernel of a convolution is that small."""
MAX_UNROLLED = 1 << 25
"""Weights of one matrix that the file does not store, such as an unrolled convolution."""
MAX_ENTRIES = Limit(1 << 24, least=1 << 20, per_byte=1 << 10)
"""Entries of one tensor that is computed while a graph is read. A fixed batch of thousands fits."""
MAX_TRACED = Limit(1 << 26, least=1 << 22, per_byte=1 << 10)
"""Entries of all the tensors of one graph that depend on its input."""
MAX_CONSTANTS = Limit(1 << 29, least=1 << 18, per_byte=64)
"""Entries of all the tensors that a graph computes from constants. Dequantising weights of four
bits takes under a dozen for each byte, and casting shared weights at each use takes more."""
MAX_MADE = Limit(1 << 31, least=1 << 24, per_byte=1 << 10)
"""Entries of one tensor in a whole model's run. Its inputs count towards the file's size."""
MAX_MADE_CONSTANTS = Limit(1 << 40, least=1 << 25, per_byte=1 << 10)
"""Entries of all the masks and tables that it computes from its shapes."""
MAX_UNPACKED = Limit(1 << 28, least=1 << 20, per_byte=256)
"""Numbers that a file stores sparse or compressed. One weight in 3,000 may be all that is left."""
MAX_STEPS = 100_000
"""Nodes or layers of one graph."""
MAX_DESCRIPTION_BYTES = Limit(1 << 26, least=1 << 22, per_byte=256)
"""JSON, pickle and VNN-LIB text."""
MAX_FILE_BYTES = Limit(1 << 31, least=1 << 24, per_byte=256)
"""A file, or a part of an archive, that is read whole."""
MAX_NESTING = 32
"""Deeper than real files go, and far short of Python's limit on recursion."""


@contextmanager
def in_proportion_to(file_bytes: int) -> Iterator[None]:
    """Lower each `Limit` to what a file of this size may ask for."""
    token = _bytes_read.set(file_bytes)
    try:
        yield
    finally:
        _bytes_read.reset(token)


def count_bytes(extra: int) -> None:
    """Add data from another file to the size that `in_proportion_to` was given."""
    if (size := _bytes_read.get()) is not None:
        _bytes_read.set(size + extra)


def in_force(limit: int) -> int:
    size = _bytes_read.get()
    if size is None or not isinstance(limit, Limit):
        return int(limit)
    return min(int(limit), limit.least + limit.per_byte * size)


def check_size(shape: Iterable[int], limit: int, what: str) -> None:
    count, allowed = math.prod(map(int, shape)), in_force(limit)
    if count > allowed:
        reason = " for so small a file" if allowed < limit else ""
        raise TooLargeError(
            f"{what} would be of size {count:,}, past the limit of {allowed:,}{reason}."
        )


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """Unpacks no more than the archive declares, and no more than `limit` bytes."""
    size = archive.getinfo(name).file_size
    check_size([size], limit, f"in bytes, its part {name}")
    with archive.open(name) as file:
        return file.read(size)
