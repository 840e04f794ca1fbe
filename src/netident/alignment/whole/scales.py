"""The sign and the scale of each channel, once it has a partner."""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from netident.alignment.whole.matching import Matching
from netident.arrays import Floats
from netident.model.coupling import Scaling
from netident.model.coupling.blocks import Power, as_rows
from netident.network.storage import FLOAT32

_ROUNDING = 2.0**-21
"""A ratio of norms this close to one is float32's rounding."""
_MOST_OCTAVES = 20
"""Larger factors come from channels that are all but dead, and could overflow."""
_WORTHWHILE = 0.5
"""A scaling must remove this share of the squared distance in the tensors that it changes.
Fine-tuning gains less, and a copy that was not rescaled should come back without new rounding."""


def fit(matching: Matching, scaling: Scaling, powers: Iterable[Power] | None = None) -> bool:
    """Choose its factors by these of its blocks, or all, and say whether they changed."""
    powers = [x for x in (scaling.powers if powers is None else powers) if x.block in matching.ours]
    if all(matching.is_exact(power.block) for power in powers):
        return False
    sums: dict[float, Floats] = defaultdict(lambda: np.zeros((2, scaling.group.count)))
    for power in powers:
        ours, theirs = (as_rows(x, power.axes) for x in matching.values(power.block))
        pairs = [(ours, theirs)] if scaling.is_sign else [(ours, ours), (theirs, theirs)]
        sums[power.exponent] += [row_products(*pair) for pair in pairs]
    if scaling.is_sign:
        factors = np.where(np.sum([x[0] for x in sums.values()], axis=0) < 0, -1.0, 1.0)
    else:
        factors = _equalising(sums, in_octaves=_is_coarse(scaling))
    return matching.rescale(scaling, factors.reshape(scaling.group.shape))


def row_products(first: Floats, second: Floats) -> Floats:
    """In float64 for the rows so faint that their squares would vanish in float32."""
    found = np.einsum("ij,ij->i", first, second).astype(np.float64)
    if (faint := np.abs(found) < FLOAT32.relative**4).any():
        found[faint] = np.einsum("ij,ij->i", first[faint], second[faint], dtype=np.float64)
    return found


def _equalising(squares: dict[float, Floats], *, in_octaves: bool) -> Floats:
    """Least squares on the logarithms of the norms, which is exact for a rescaled copy."""
    exponents = np.array(list(squares))[:, None]
    ours, theirs = np.stack(list(squares.values()), axis=1)
    is_live = (ours > 0) & (theirs > 0) & np.isfinite(ours + theirs)
    ratios = np.log2(np.divide(ours, theirs, out=np.ones_like(ours), where=is_live)) / 2
    weight = (is_live * exponents**2).sum(axis=0)
    octaves = (ratios * exponents).sum(axis=0) / np.where(weight > 0, weight, 1)
    octaves = np.rint(octaves) if in_octaves else octaves
    is_used = (np.abs(octaves) > _ROUNDING) & (np.abs(octaves) <= _MOST_OCTAVES)
    return np.exp2(np.where(is_used, octaves, 0))


def _is_coarse(scaling: Scaling) -> bool:
    """Rounding to 16 bits again would change the function. Powers of two round nothing."""
    largest = max((power.block for power in scaling.powers), key=lambda x: math.prod(x.shape))
    assert largest.weight is not None
    return largest.weight.precision.relative > FLOAT32.relative


def drop_needless_scales(matching: Matching) -> None:
    for scaling, factors in list(matching.factors.items()):
        if not scaling.is_sign:
            blocks = {power.block for power in scaling.powers} & matching.ours.keys()
            scaled = matching.squared_distance(blocks)
            matching.set_factors(scaling, None)
            if scaled < (1 - _WORTHWHILE) * matching.squared_distance(blocks):
                matching.set_factors(scaling, factors)
