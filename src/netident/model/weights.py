"""Stored tensors, left in their files or modules until a block of them is needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from netident.network.rounding import declared_precision, fits, shown_precision
from netident.network.storage import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Precision

_EXAMINED = 1 << 14
"""Entries examined for signs of a narrower type. A wider tensor shows itself in the first few."""


@dataclass(eq=False)
class Weight:
    """One stored tensor. A model returns the same object for it every time.

    Attributes:
        read: Gives the numbers in their stored type (bfloat16 through ml_dtypes), as a view of
            the file or the module where possible. It is called often, and nothing writes to them.
        stated: How the numbers were stored, where their type does not tell.
    """

    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray] = field(repr=False)
    stated: Precision | None = None

    @staticmethod
    def of(name: str, array: np.ndarray, stated: Precision | None = None) -> "Weight":
        return Weight(name, array.shape, lambda: array, stated)

    @cached_property
    def precision(self) -> Precision:
        """That of its type, or of a narrower type that it was widened from."""
        if self.stated is not None:
            return self.stated
        numbers = self.read()
        sample = numbers.flat[:: max(1, numbers.size // _EXAMINED) | 1].astype(np.float64)
        return shown_precision(
            [sample[np.isfinite(sample)]], declared_precision(numbers) or FLOAT64
        )


def share_precisions(weights: Sequence[Weight]) -> None:
    """A small tensor cannot show that it was widened. It was, if it fits a type others show."""
    shown = {weight.precision for weight in weights if len(weight.shape) > 1}
    for precision in (x for x in (FLOAT32, FLOAT16, BFLOAT16) if x in shown):
        for weight in weights:
            is_finer = weight.stated is None and weight.precision.relative < precision.relative
            if is_finer and (numbers := weight.read()).size <= _EXAMINED:
                is_wide = declared_precision(numbers) in (None, FLOAT32)
                if is_wide and fits(numbers.astype(np.float64).ravel(), precision):
                    weight.precision = precision
