"""The types in which a model file computes a layer: where it rounds values, and can overflow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.network.rounding import BIAS
from netident.network.storage import FLOAT32, Precision

HEAVY_CANCELLATION = 2.0**14
"""Terms this many times their sum leave it three digits in float32. That is no longer ignored."""


class Intermediate(NamedTuple):
    """Values that the file computes on the way to a layer's sums, and that folding has removed.

    Attributes:
        weights: By source, as dense or sparse matrices.
    """

    weights: Mapping[int, Any]
    offset: Floats
    precision: Precision


@dataclass(frozen=True)
class ReadError:
    """How far each value that a runtime reads from a layer, or the inputs, may be off."""

    share: float = 0.0
    least: float = 0.0
    of_largest: float = 0.0

    @staticmethod
    def of(dtype: Precision | None, activation: Activation | None = None) -> "ReadError | None":
        """For an input that is given in this type, or an activation that is computed in it.

        A file may spell an activation out in up to four operators. In GELU and its like two of
        those cancel, on terms of size one.
        """
        if dtype is None or not is_coarse(dtype):
            return None
        if activation is None:
            return ReadError(dtype.relative, dtype.absolute)
        if activation.piecewise_linear or activation.is_quantiser:
            is_exact = all(tail.slope in (0, 1) for tail in activation.tails)
            return None if is_exact else ReadError(2 * dtype.relative, dtype.absolute)
        share = 4 * dtype.relative
        return ReadError(share, dtype.absolute if activation.is_step else share)

    def at(self, sizes: Floats) -> Floats:
        return self.share * sizes + self.least + self.of_largest * _largest(sizes)


@dataclass(frozen=True, eq=False)
class RuntimeRounding:
    """How far a runtime that computes in 16 or 8 bits can move a layer's preactivations.

    Attributes:
        share: Of each preactivation's own magnitude.
        by_size: Weights, by source and `BIAS`, on the magnitudes of the values.
        by_largest: A column for each source, on the largest of those magnitudes.
        reads: By source, errors that come before the weights, and so before those three.
    """

    share: Floats
    by_size: Mapping[int, Floats]
    by_largest: Mapping[int, Floats]
    reads: Mapping[int, ReadError]

    def error(self, own: Floats, sizes: Mapping[int, Floats]) -> Floats:
        """Given bounds on the magnitudes of the preactivations, and of the values as read."""
        largest = {source: _largest(sizes[source]) for source in self.by_largest}
        total = _applied(self.by_size, sizes) + _applied(self.by_largest, largest)
        return total + self.share * own


@dataclass(frozen=True, eq=False, kw_only=True)
class Arithmetic:
    """Of one layer.

    Attributes:
        sums: The type of its preactivations.
        reads: By source, the narrowest type that holds those values on their way here.
        stages: Kept for float16 only, whose range ordinary values can leave.
        cast: The coarsest type that a narrowing cast on the way rounds to.
        cast_errors: Such casts move the preactivations by at most these weights, by source and
            `BIAS`, applied to the magnitudes of the values.
        runtime: None where it is computed in float32 or wider. Unlike a cast, this is no part of
            the function, since runtimes differ.
    """

    sums: Precision | None = None
    reads: Mapping[int, Precision] = field(default_factory=dict)
    stages: tuple[Intermediate, ...] = ()
    cast: Precision | None = None
    cast_errors: Mapping[int, Floats] = field(default_factory=dict)
    runtime: RuntimeRounding | None = None

    def cast_error(self, sizes: Mapping[int, Floats]) -> Floats | float:
        """How far casts may move the preactivations, given bounds on each source's magnitudes."""
        return _applied(self.cast_errors, sizes)


def _applied(weights: Mapping[int, Floats], sizes: Mapping[int, Floats]) -> Floats | float:
    total: Floats | float = 0.0
    for source, block in weights.items():
        total = total + (np.ones(1) if source == BIAS else sizes[source]) @ block.T
    # A sum of non-negative products, whose own rounding is far below this.
    return total * (1 + 2.0**-20)


def is_coarse(dtype: Precision | None) -> bool:
    return dtype is not None and dtype.relative > FLOAT32.relative


def head_floor(count: int) -> float:
    """Rounding logits that are taken to be no smaller than this moves ratios of probabilities, and
    their logarithms, further than rounding a head's result does.
    """
    return 2 + math.log(count)


def _largest(sizes: Floats) -> Floats:
    return sizes.max(axis=-1, keepdims=True, initial=0.0)


EXACT = Arithmetic()
"""For a layer that no file says how to compute."""
