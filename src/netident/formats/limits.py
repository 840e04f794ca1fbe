"""Sizes past which a file is refused, before memory or time is spent on it."""

import math
from collections.abc import Iterable

from netident.errors import InputError

MAX_WEIGHTS = 1 << 28
"""Numbers in one tensor, and in one network: 2 GiB as float64."""
MAX_UNROLLED = 1 << 25
"""Weights of one matrix that the file does not store, such as an unrolled convolution."""
MAX_ENTRIES = 1 << 24
"""Entries of one tensor that is computed while a graph is read."""
MAX_STEPS = 100_000
"""Nodes or layers of one graph."""
MAX_DESCRIPTION_BYTES = 1 << 26
"""JSON, pickle and VNN-LIB text."""
MAX_NESTING = 32


def check_size(shape: Iterable[int], limit: int, what: str) -> None:
    count = math.prod(map(int, shape))
    if count > limit:
        raise InputError(f"{what} would be of size {count:,}, past the limit of {limit:,}.")
