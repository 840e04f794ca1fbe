"""A range for each input."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats
from netident.errors import InputError

SEARCHABLE = 1e100
"""Its square leaves float64 a factor of 1e108 for weights and sums."""


class Box(NamedTuple):
    """Finite bounds, each of shape (n_inputs,), with `low <= high`."""

    low: Floats
    high: Floats

    @property
    def centre(self) -> Floats:
        return self.low / 2 + self.high / 2

    @property
    def radius(self) -> Floats:
        return self.high / 2 - self.low / 2

    def clip(self, points: Floats) -> Floats:
        return np.clip(points, self.low, self.high)

    def holds(self, other: "Box") -> bool:
        return len(self.low) == len(other.low) and np.array_equal(self.clip(np.array(other)), other)

    def halves(self, axis: int) -> tuple["Box", "Box"]:
        is_cut, middle = np.arange(len(self.low)) == axis, self.clip(self.centre)
        lower = Box(self.low, np.where(is_cut, middle, self.high))
        return lower, Box(np.where(is_cut, middle, self.low), self.high)

    def sample(self, count: int, rng: np.random.Generator) -> Floats:
        # Halving is exact, and keeps the width of the largest boxes finite.
        return self.clip(2 * rng.uniform(self.low / 2, self.high / 2, (count, len(self.low))))

    def check_searchable(self) -> "Box":
        """Refuse a box on which a search would overflow when it squares or divides by a size."""
        sizes = np.abs([self.low, self.high]).max(axis=0)
        if (sizes > SEARCHABLE).any() or ((sizes > 0) & (sizes < 1 / SEARCHABLE)).any():
            raise InputError(
                f"The box must reach no further than {SEARCHABLE:g}, and at least "
                f"{1 / SEARCHABLE:g}. Give the range that the inputs really have, or no box."
            )
        return self


BoxLike: TypeAlias = Box | tuple[ArrayLike, ArrayLike]


def as_box(box: BoxLike, n_inputs: int) -> Box:
    """Check `(low, high)`, where each is one number or one number per input."""
    try:
        low, high = (
            np.broadcast_to(np.asarray(side, dtype=np.float64).ravel(), n_inputs).copy()
            for side in box
        )
    except (TypeError, ValueError) as error:
        raise InputError(
            f"A box is (low, high), each one number or {n_inputs} numbers, one per input."
        ) from error
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        raise InputError("The bounds of a box must be finite.")
    if (low > high).any():
        index = int(np.argmax(low > high))
        raise InputError(
            f"The box is empty: input {index} runs from {low[index]} to {high[index]}."
        )
    return Box(low, high)
