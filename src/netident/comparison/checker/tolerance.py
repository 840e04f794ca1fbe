"""What counts as rounding between two networks."""

from dataclasses import dataclass, replace

from netident.arrays import Floats
from netident.network import BIAS, FLOAT32, FLOAT64, Network, Precision
from netident.network.rounding import FLOAT64_NOISE, Rounding, converted_unit, stored_unit
from netident.network.storage import BFLOAT16


def _roundings(network: Network) -> list[Rounding]:
    """Of the tensors that a file holds. It holds none for a bias that it leaves out."""
    return [
        own
        for layer, rounding in zip(network.layers, network.roundings, strict=True)
        for key, own in rounding.items()
        if key != BIAS or own.precision is not FLOAT64 or layer.bias.any()
    ] or [Rounding(FLOAT64)]


@dataclass(frozen=True)
class Tolerance:
    """How far apart two weights may be and count as one.

    Attributes:
        relative: The widest allowance, as a share of the two weights' summed magnitudes.
        floor: Added to each magnitude, under a uniform tolerance.
        stored: The coarsest `stored_unit`, or zero if the rounding of weights does not count.
        is_mixed: Whether the tensors of one network differ in their relative precision.
        small_unit: Set if some weights have more room than their size explains, by an absolute
            precision or by folding: the share of an output that they may move it by.
        factor: On every tensor's own allowance. No proof is checked with another than 1.
    """

    name: str
    relative: float
    floor: float
    stored: float
    is_mixed: bool = False
    small_unit: float | None = None
    factor: float = 1.0

    @staticmethod
    def loose(relative: float) -> "Tolerance":
        """For claims that rest on their bound alone, which holds whatever was let through."""
        floor = 0.1  # About a usual weight. A rough copy is no finer in its smaller ones.
        return Tolerance(f"{relative:g}", max(relative, FLOAT64_NOISE), floor, stored=0.0)

    @staticmethod
    def between(a: Network, b: Network, *, exact: bool = False) -> "Tolerance":
        """From the networks' tensors, or with `exact` for float64 noise alone."""
        if exact:
            return Tolerance("float64", FLOAT64_NOISE, 0.0, 0.0)
        sides = [_roundings(a), _roundings(b)]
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
        floor = 0.0 if is_mixed or small_unit else 2 * coarsest.absolute / relative
        return Tolerance(name, relative, floor, stored_unit(coarsest), is_mixed, small_unit)

    def widened(self, factor: float) -> "Tolerance":
        return replace(self, relative=factor * self.relative, factor=factor * self.factor)

    def own_slack(self, sizes: Floats, rounding: Rounding) -> Floats:
        """One side's share of the room between two weights, from a tensor's magnitudes."""
        # Weights are compared through a fitted scale, which is as uncertain as they are.
        unit = self.factor * converted_unit(rounding.precision)
        return rounding.widened(sizes, unit, times=2 * self.factor)

    @property
    def storage_share(self) -> float:
        """The part of every weight's slack that a witness is held against."""
        if self.is_mixed:
            return stored_unit(FLOAT32) / converted_unit(FLOAT32)
        return self.stored / self.relative

    @property
    def is_uniform(self) -> bool:
        """Whether `relative` and `floor` say all, so that no weight needs a slack of its own."""
        return not self.is_mixed and self.small_unit is None
