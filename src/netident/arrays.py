"""Array types, and the seed that makes runs repeat."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netident.errors import InputError

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.intp]
Bools: TypeAlias = NDArray[np.bool_]
Seed: TypeAlias = "int | np.random.Generator | None"

DEFAULT_SEED = 0

# Sizes of a batch of rows, in numbers. They change speed and memory, and no verdict.
CACHE_ELEMENTS = 1 << 16
"""512 kB, for chains of elementwise operations, whose temporaries should stay in a core's cache."""
BLOCK_ELEMENTS = 1 << 18
"""2 MB, for matrix products between elementwise steps: long enough for BLAS, and still cached."""
BATCH_ELEMENTS = 1 << 21
"""16 MB, the default, where only memory needs a bound."""
GRAM_ELEMENTS = 1 << 23
"""64 MB, for sums of `J.T @ J`, where each batch also pays for a pass over the whole sum."""


def real_array(values: ArrayLike, what: str) -> Floats:
    """`values` as float64. NumPy alone would drop imaginary parts."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("they are complex")
        return np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} must be real numbers: {error}") from error


def generator(seed: Seed) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise InputError(f"A seed is a whole number from 0 up, not {seed!r}.") from error


def with_ones(rows: Floats) -> Floats:
    """With a last column for a bias."""
    return np.column_stack([rows, np.ones(len(rows))])


def row_batches(n_rows: int, row_size: int, elements: int = BATCH_ELEMENTS) -> list[slice]:
    """Cut `n_rows` rows of `row_size` numbers into slices of at most `elements` numbers."""
    step = max(1, elements // max(1, row_size))
    return [slice(start, min(start + step, n_rows)) for start in range(0, n_rows, step)]
