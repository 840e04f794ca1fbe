"""What counts as rounding."""

from dataclasses import dataclass

from netident.network import FLOAT32, Network, Precision

FLOAT64_NOISE = 2.0**-47
"""Allowed to any weight, for the arithmetic that made it and the arithmetic that compares it."""
FLOAT32_NOISE = 2.0**-20
"""Converters fold and rescale in float32, which rounds several times before the last."""

_COARSEST = Precision("", 2.0**-6, 2.0**-20)
"""Whatever a file claims, larger changes than this are changes."""


@dataclass(frozen=True)
class Tolerance:
    """A weight `w` may be off by `relative * (|w| + floor)`.

    Attributes:
        floor: The size below which the storage type loses relative precision.
        stored: Less than `relative`: what storing a weight, rather than computing it, explains.
    """

    name: str
    relative: float
    floor: float
    stored: float

    @staticmethod
    def loose(relative: float) -> "Tolerance":
        """For claims that rest on their bound alone, which holds whatever was let through."""
        return Tolerance(f"{relative:g}", max(relative, FLOAT64_NOISE), floor=0.1, stored=0.0)

    @staticmethod
    def between(a: Network, b: Network, *, exact: bool = False) -> "Tolerance":
        """For the coarser of the two precisions, or with `exact` for float64 noise alone."""
        if exact:
            return Tolerance("float64", FLOAT64_NOISE, 0.0, 0.0)
        coarsest = Precision.coarsest(a.precision, b.precision)
        unit = min(coarsest.relative, _COARSEST.relative)
        absolute = min(max(a.precision.absolute, b.precision.absolute), _COARSEST.absolute)
        relative = 2 * unit + min(14 * unit, FLOAT32_NOISE) + FLOAT64_NOISE
        stored = unit + min(unit, FLOAT32.relative) + FLOAT64_NOISE
        return Tolerance(coarsest.name, relative, absolute / stored, stored)
