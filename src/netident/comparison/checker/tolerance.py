"""What counts as rounding between two networks."""

from dataclasses import dataclass

from netident.arrays import Floats
from netident.network import FLOAT32, Network, Precision
from netident.network.rounding import FLOAT64_NOISE, Rounding, converted_unit, stored_unit
from netident.network.storage import BFLOAT16

_SIDES = 2
"""Weights are compared through a fitted scale, which is as uncertain as they are."""
_ABSOLUTE_TIMES = 4
"""Likewise, for the rounding that is not in proportion to a weight."""


@dataclass(frozen=True)
class Tolerance:
    """How far apart two weights may be and count as one.

    Attributes:
        relative: The widest allowance, as a share of the two weights' summed magnitudes.
        floor: For a loose tolerance, added to each magnitude.
        stored: The coarsest `stored_unit`. Unless it is zero, each tensor has its own allowance.
        is_mixed: Whether the tensors of one network differ in their relative precision.
        small_unit: Set if some weights have more room than their size explains, by an absolute
            precision or by folding: the share of an output that they may move it by.
    """

    name: str
    relative: float
    floor: float
    stored: float
    is_mixed: bool = False
    small_unit: float | None = None

    @staticmethod
    def loose(relative: float) -> "Tolerance":
        """For claims that rest on their bound alone, which holds whatever was let through."""
        return Tolerance(f"{relative:g}", max(relative, FLOAT64_NOISE), floor=0.1, stored=0.0)

    @staticmethod
    def between(a: Network, b: Network, *, exact: bool = False) -> "Tolerance":
        """From the networks' tensors, or with `exact` for float64 noise alone."""
        if exact:
            return Tolerance("float64", FLOAT64_NOISE, 0.0, 0.0)
        sides = [[own for layer in x.roundings for own in layer.values()] for x in (a, b)]
        precisions = [{own.precision for own in side} for side in sides]
        found = sorted(precisions[0] | precisions[1], key=lambda each: each.name)
        coarsest = max(found, key=lambda each: each.relative)
        relative = converted_unit(coarsest)
        is_folded = any(own.slack is not None for side in sides for own in side)
        small_unit = relative if is_folded else None
        if any(each.absolute > BFLOAT16.absolute for each in found):
            # No format may do to an output what the coarsest type could not.
            small_unit = BFLOAT16.relative
        name = Precision.coarsest(*found).name + ", folded" * is_folded
        if cast := a.cast or b.cast:
            name += f"; values cast to {Precision.coarsest(cast, b.cast or cast).name}"
        is_mixed = any(len({each.relative for each in side}) > 1 for side in precisions)
        return Tolerance(name, relative, 0.0, stored_unit(coarsest), is_mixed, small_unit)

    def slack(self, sizes: Floats, rounding: Rounding) -> Floats:
        """How far each weight of a tensor, given its magnitude, may be from its counterpart."""
        if not self.stored:
            return _SIDES * self.relative * (sizes + self.floor)
        unit = _SIDES * converted_unit(rounding.precision)
        return rounding.widened(sizes, unit, _ABSOLUTE_TIMES)

    @property
    def storage_share(self) -> float:
        """The part of `slack` that a witness is certain to be held against."""
        return stored_unit(FLOAT32) / converted_unit(FLOAT32)
