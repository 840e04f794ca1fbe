"""The types in which a model file computes a layer: where it rounds values, and can overflow."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.network.rounding import BIAS
from netident.network.storage import Precision


class Intermediate(NamedTuple):
    """Values that the file computes on the way to a layer's sums, and that folding has removed.

    Attributes:
        weights: By source, as dense or sparse matrices.
    """

    weights: Mapping[int, Any]
    offset: Floats
    precision: Precision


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
    """

    sums: Precision | None = None
    reads: Mapping[int, Precision] = field(default_factory=dict)
    stages: tuple[Intermediate, ...] = ()
    cast: Precision | None = None
    cast_errors: Mapping[int, Floats] = field(default_factory=dict)

    def cast_error(self, sizes: Mapping[int, Floats]) -> Floats | float:
        """How far casts may move the preactivations, given bounds on each source's magnitudes."""
        total: Floats | float = 0.0
        for source, block in self.cast_errors.items():
            total = total + (np.ones(1) if source == BIAS else sizes[source]) @ block.T
        # A sum of non-negative products, whose own rounding is far below this.
        return total * (1 + 2.0**-20)


EXACT = Arithmetic()
"""For a layer that no file says how to compute."""
