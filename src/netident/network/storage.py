"""What a network remembers about the file it came from."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats

FEWEST_DIGITS = 6
"""Shorter numbers in a text, such as 0.5, are taken as exact rather than as coarsely rounded."""
FEWEST_DECIMALS = 3
"""Likewise. Two decimals would move a weight of 1 further than bfloat16, the coarsest type."""


@dataclass(frozen=True)
class Precision:
    """How far storing a weight `w` may have moved it: `relative * |w| + absolute`."""

    name: str
    relative: float
    absolute: float

    def rounding(self, weights: Floats) -> Floats:
        return self.relative * np.abs(weights) + self.absolute

    @staticmethod
    def of_digits(digits: int) -> "Precision":
        """Decimal text with this many significant digits."""
        digits = max(digits, FEWEST_DIGITS)
        relative = 5 * 10.0**-digits
        return (
            Precision(f"{digits} digits", relative, 0.0) if relative > FLOAT64.relative else FLOAT64
        )

    @staticmethod
    def of_decimals(decimals: int) -> "Precision":
        """Decimal text with this many places after the point."""
        decimals = max(decimals, FEWEST_DECIMALS)
        return Precision(f"{decimals} decimals", FLOAT64.relative, 0.5 * 10.0**-decimals)

    @staticmethod
    def coarsest(*precisions: "Precision") -> "Precision":
        """The one that moves a weight of size 1 furthest."""
        return max(precisions, key=lambda each: each.relative + each.absolute, default=FLOAT64)


FLOAT64 = Precision("float64", 2.0**-53, 0.0)
FLOAT32 = Precision("float32", 2.0**-24, 2.0**-150)
FLOAT16 = Precision("float16", 2.0**-11, 2.0**-25)
BFLOAT16 = Precision("bfloat16", 2.0**-8, 2.0**-134)
PRECISIONS = {precision.name: precision for precision in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}
LARGEST = {
    FLOAT64: float(np.finfo(np.float64).max),
    FLOAT32: float(np.finfo(np.float32).max),
    FLOAT16: float(np.finfo(np.float16).max),
    BFLOAT16: (2 - 2.0**-7) * 2.0**127,
}
"""The largest finite number of each type."""


@dataclass(frozen=True)
class Port:
    """One input or output tensor of a model file. A symbolic size is a string or None."""

    name: str
    shape: tuple[int | str | None, ...]
    dtype: str


@dataclass(frozen=True)
class Signature:
    """A model file's tensors, in the order in which their entries make up a network's row."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
