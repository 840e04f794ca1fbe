"""Which neurons of one layer show in its function: those whose clones do not cancel them."""

from fractions import Fraction
from math import lcm

import numpy as np

from netident.arrays import Floats, Ints
from netident.numerics.exact import Fractions, as_fractions, as_integers
from netident.structure.clones import CloneSets, Symmetry, find_clones


def clone_totals(
    rows: Floats,
    outgoing: Floats,
    symmetry: Symmetry,
    *,
    sign: float = 1.0,
    shifted: bool = False,
    levels: Floats | None = None,
    gains: Fractions | None = None,
) -> tuple[CloneSets, dict[int, Fraction]]:
    """Add up the outgoing weights of each group of clones, in exact arithmetic.

    For a piecewise linear activation a group is a hyperplane, and its total the jump in slope.

    Args:
        rows: Each neuron's weights, then its bias.
        outgoing: Shape (neurons, outputs).
        sign: The factor on a neuron that faces the other way than the first of its group.
        shifted: Count only differences between outputs, as a softmax does.
        levels: For each neuron, the preactivation at which it bends, if not zero.
        gains: For each neuron, a factor on its outgoing weights.

    Returns:
        The groups, and by the first neuron of each that reads any input, its total at one output.
        That is zero only if the total is zero at every output.
    """
    levels = np.zeros(len(rows)) if levels is None else levels
    clones = find_clones(np.column_stack([rows[:, :-1], rows[:, -1] - levels]), symmetry)
    varying = np.flatnonzero(rows[:, :-1].any(axis=1))
    groups: dict[int, dict[int, Fraction]] = {}
    for neuron, keeper in zip(varying.tolist(), clones.keeper[varying].tolist(), strict=True):
        factor = Fraction(1 if gains is None else gains[neuron])
        if keeper != neuron and symmetry.scales:
            ratio = _exact_ratio(rows[[neuron, keeper]], levels[[neuron, keeper]])
            if ratio is None:
                keeper = clones.keeper[neuron] = neuron
                clones.scale[neuron] = 1.0
            else:
                factor *= abs(ratio)
        turned = clones.scale[neuron] < 0
        groups.setdefault(keeper, {})[neuron] = factor * Fraction(sign) if turned else factor
    totals = {
        keeper: _total(outgoing[list(factors)], list(factors.values()), shifted)
        for keeper, factors in groups.items()
    }
    return clones, totals


def _exact_ratio(pair: Floats, levels: Floats) -> Fraction | None:
    """The ratio of two parallel rows; None if only rounding made their hyperplanes coincide."""
    weights = as_fractions(pair[:, np.abs(pair[1, :-1]).argmax()])
    offsets = as_fractions(pair[:, -1]) - as_fractions(levels)
    ratio: Fraction = weights[0] / weights[1]
    return ratio if offsets[0] == ratio * offsets[1] else None


def _total(weights: Floats, factors: list[Fraction], shifted: bool) -> Fraction:
    """`factors @ weights` at the output where it seems largest, or at any where it is not zero."""
    if not weights.size:
        return Fraction()

    def at(output: int) -> Fraction:
        terms = [Fraction(x) for x in weights[:, output].tolist()]
        if shifted:
            terms = [x - Fraction(y) for x, y in zip(terms, weights[:, 0].tolist(), strict=True)]
        return sum((x * factor for x, factor in zip(terms, factors, strict=True)), Fraction())

    with np.errstate(all="ignore"):
        rough = np.array(factors, dtype=np.float64) @ (weights - shifted * weights[:, :1])
    if total := at(int(np.abs(rough).argmax())):
        return total
    # Whole numbers are far quicker than fractions, for a group that cancels at many outputs.
    common = lcm(*(factor.denominator for factor in factors))
    sums = np.array([int(factor * common) for factor in factors], object) @ as_integers(weights)
    left: Ints = np.flatnonzero(sums != (sums[0] if shifted else 0))
    return at(int(left[0])) if len(left) else Fraction()
