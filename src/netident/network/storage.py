"""What a network remembers about the file it came from."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats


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
        return Precision(f"{digits} digits", max(5 * 10.0**-digits, FLOAT64.relative), 0.0)

    @staticmethod
    def coarsest(*precisions: "Precision") -> "Precision":
        return max(precisions, key=lambda precision: precision.relative, default=FLOAT64)


FLOAT64 = Precision("float64", 2.0**-53, 0.0)
FLOAT32 = Precision("float32", 2.0**-24, 2.0**-150)
FLOAT16 = Precision("float16", 2.0**-11, 2.0**-25)
BFLOAT16 = Precision("bfloat16", 2.0**-8, 2.0**-134)
PRECISIONS = {precision.name: precision for precision in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}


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
