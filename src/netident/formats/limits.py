"""Sizes past which a file is refused, before memory or time is spent on it."""

import math
import zipfile
from collections.abc import Iterable

from netident.errors import InputError

MAX_WEIGHTS = 1 << 28
"""Numbers in one tensor, and in one network: 2 GiB as float64."""
MAX_UNROLLED = 1 << 25
"""Weights of one matrix that the file does not store, such as an unrolled convolution."""
MAX_ENTRIES = 1 << 24
"""Entries of one tensor that is computed while a graph is read."""
MAX_TRACED = 1 << 26
"""Entries of all the tensors of one graph that depend on its input."""
MAX_STEPS = 100_000
"""Nodes or layers of one graph."""
MAX_DESCRIPTION_BYTES = 1 << 26
"""JSON, pickle and VNN-LIB text."""
MAX_FILE_BYTES = 1 << 31
"""A file, or a part of an archive, that is read whole."""
MAX_NESTING = 32


def check_size(shape: Iterable[int], limit: int, what: str) -> None:
    count = math.prod(map(int, shape))
    if count > limit:
        raise InputError(f"{what} would be of size {count:,}, past the limit of {limit:,}.")


def read_member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    """Unpacks no more than the archive declares, and no more than `limit` bytes."""
    size = archive.getinfo(name).file_size
    check_size([size], limit, f"in bytes, its part {name}")
    with archive.open(name) as file:
        return file.read(size)
