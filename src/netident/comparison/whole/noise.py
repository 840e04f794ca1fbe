"""How much rounding each weight is allowed, and weights jittered by that much."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Floats, row_batches
from netident.comparison.whole.passes import Widen
from netident.model import Weight
from netident.network.rounding import converted_unit
from netident.network.storage import FLOAT32, FLOAT64, Precision

MARGIN = 4.0
"""A mismatch may be this many times what jitter gives. Jitter moves every weight by its full
rounding, over twice the typical error, so this is about nine standard deviations."""
FLOAT64_FLOOR = 2.0**-40
"""What our own float64 arithmetic may lose, as a share of a unit's argument."""
FLOAT32_FLOOR = converted_unit(FLOAT32) / 2
"""What constants such as the square root of two lose in float32, with no weight involved."""

_SIGNS = 1 << 19
"""Random signs are drawn once and read from random offsets, which is faster than drawing."""


def is_coarse(precision: Precision) -> bool:
    return precision.relative + precision.absolute > 2 * FLOAT32.relative


def jitter_unit(precision: Precision) -> float:
    """With `MARGIN`, this gives fine types the tolerance of a converted weight."""
    return precision.relative if is_coarse(precision) else converted_unit(precision) / MARGIN


def rounded(numbers: np.ndarray, precision: Precision) -> np.ndarray:
    """In a 16-bit type, which NumPy knows by name once ml_dtypes is imported."""
    import ml_dtypes

    dtype = getattr(ml_dtypes, precision.name, np.float16)
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32, copy=False).astype(dtype)


@cache
def _signs() -> Floats:
    return np.random.default_rng(0).choice([-1.0, 1.0], 2 * _SIGNS)


class Storage:
    """How one model's weights enter a run. By default, each as it is and with its own precision.

    Attributes:
        narrowed: Weights that are first rounded, as their copies in the other model were.
        copied: Weights that then hold the same numbers as their copies, a few changes aside.
            Their 16-bit rounding is common to both models, so it explains no mismatch.
    """

    def __init__(self, *, exact: bool = False, coarse: bool = True) -> None:
        """
        Args:
            coarse: If false, 16-bit weights count as exact, and no rounding exceeds float32's.
        """
        self.exact, self.coarse = exact, coarse
        self.narrowed: dict[Weight, Precision] = {}
        self.copied: set[Weight] = set()
        self._typed: dict[Weight, bool] = {}

    def precision(self, weight: Weight) -> Precision:
        if self.exact or self._is_typed_in(weight):
            return FLOAT64
        is_common = weight in self.copied or not self.coarse
        return FLOAT32 if is_common and is_coarse(weight.precision) else weight.precision

    def _is_typed_in(self, weight: Weight) -> bool:
        """Masks and the like hold only eighths. Jitter would keep `1 - mask` from being zero."""
        if weight not in self._typed:
            numbers = weight.read()
            # A pruned tensor may start with zeros, and its first real number settles it.
            parts = slice(64), *row_batches(numbers.size, 1, CACHE_ELEMENTS)
            self._typed[weight] = all(_only_eighths(numbers.flat[part]) for part in parts)
        return self._typed[weight]

    def typical_unit(self, weights: Sequence[Weight]) -> float:
        """The jitter of the median entry."""
        units = np.array([jitter_unit(self.precision(x)) for x in weights] + [jitter_unit(FLOAT64)])
        order = np.argsort(units)
        counts = np.cumsum(np.array([math.prod(x.shape) for x in weights] + [0])[order])
        return float(units[order][np.searchsorted(counts, counts[-1] / 2)])

    def widen(self, weight: Weight, block: np.ndarray) -> Floats:
        if weight in self.narrowed:
            block = rounded(block, self.narrowed[weight])
        return block.astype(np.float64, copy=False)

    def jittered(self, seed: int, times: float = 1.0) -> Widen:
        """Moves each weight up or down by `times` its rounding."""
        rng = np.random.default_rng(seed)

        def widen(weight: Weight, block: np.ndarray) -> Floats:
            precision, wide = self.precision(weight), self.widen(weight, block)
            if self._is_typed_in(weight):
                return wide
            wide = np.array(wide) if wide is block else wide
            flat = wide.ravel(order="K")
            for part in row_batches(flat.size, 1, _SIGNS // 8):
                start, some = rng.integers(_SIGNS), flat[part]
                step = np.abs(some)
                step *= times * jitter_unit(precision)
                step += times * precision.absolute
                step *= _signs()[start : start + len(some)]
                np.add(some, step, out=some, where=np.isfinite(step))
            return wide

        return widen


def _only_eighths(numbers: np.ndarray) -> bool:
    with np.errstate(invalid="ignore"):
        eighths = numbers.astype(np.float64) * 8
        return not (np.abs(eighths - np.rint(eighths)) > 0).any()
