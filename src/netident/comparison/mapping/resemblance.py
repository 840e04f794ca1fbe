"""Pairing neurons that behave alike on a box, as those of a quantised or pruned copy do."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.box.branching import MAX_WORK, work_of
from netident.comparison.checker.identities import relate, standardise
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.steps import CloneStep
from netident.comparison.classes import ClassRule
from netident.comparison.mapping.partial import aligned_steps
from netident.network import Box, Network
from netident.network.relaxation.joint import unrounded
from netident.network.rounding import FLOAT32_NOISE
from netident.numerics.nearest import nearest_rows

_SAMPLES = 96
"""Enough that unrelated neurons of a wide layer do not look alike by chance."""
_FURTHEST = 64
"""In radii of the box: far enough for most neurons to switch, which tells them apart."""
_FAR_CLOSER = 1e-4
"""A squared residual this much smaller on the box shows a copy that holds only there."""
_ALIKE, _UNRELATED = 0.05, 0.5
"""Shares of a profile's square that a partner leaves. 4-bit weights stay below the first."""
_UNSCALED = 0.03
"""Where most scales are this near 1, the layer was rounded and not rescaled."""


class _Profiles(NamedTuple):
    """A row of standardised preactivations for each neuron, in the box and far around it."""

    inside: Floats
    around: Floats


def pair_on_box(
    a: Network,
    b: Network,
    box: Box,
    rng: np.random.Generator,
    *,
    atol: float | None = None,
    rule: ClassRule | None = None,
) -> Proof:
    """A claim to be checked: each neuron of the larger network with the neuron of the smaller
    whose preactivation follows its own most closely.

    On a small box many neurons look alike, and only the true partner has the outgoing weights
    that cancel. So neurons keep their places if they can, are else aligned by their weights, and
    are compared far around the box too.
    """
    claim = Proof(steps=(), swapped=sum(b.widths) < sum(a.widths), box=box, atol=atol, rule=rule)
    first, second = claim.arrange(a, b)
    if work_of(a, b) > MAX_WORK:
        return claim
    inside = box.sample(_SAMPLES, rng)
    with np.errstate(all="ignore"):
        reach = np.maximum(box.radius, np.abs(box.centre) / _FURTHEST)
        sizes = np.geomspace(_FURTHEST / 16, _FURTHEST, _SAMPLES)[:, None]
        around = np.nan_to_num(box.centre + sizes * reach * rng.uniform(-1, 1, inside.shape))
        known, sought = (_profiles(x, np.vstack([inside, around])) for x in (first, second))
        steps, is_in_place = [], True
        for index, layer in enumerate(second.layers):
            own, rows = unrounded(layer.activation), sought[index]
            kin = {
                k: known[k]
                for k, other in enumerate(first.layers)
                if other.width and relate(own, unrounded(other.activation), False, FLOAT32_NOISE)
            }
            # A quantiser behind a ReLU only rounds.
            if not (kin and layer.width) or (
                layer.activation.is_quantiser and rows.around.min() >= 0
            ):
                continue
            step = _in_place(len(first.layers) + index, rows, kin)
            is_in_place &= step is not None
            steps.append(step or _by_profiles(len(first.layers) + index, rows, kin, own))
    if not is_in_place and a.widths == b.widths and not (a.is_quantised or b.is_quantised):
        steps = aligned_steps(first, second) or steps
    return replace(claim, steps=tuple(step for step in steps if len(step.neurons)))


def _in_place(index: int, rows: _Profiles, kin: Mapping[int, _Profiles]) -> CloneStep | None:
    """Quantisers keep the order, also of faint neurons that rounding has made unrecognisable."""
    misfits = {
        k: np.quantile(np.minimum(*map(_residuals, rows, keys)), 0.75)
        for k, keys in kin.items()
        if len(keys.around) == len(rows.around)
    }
    k = min(misfits, key=misfits.__getitem__, default=None)
    if k is None or not misfits[k] < _ALIKE:
        return None
    places = np.arange(len(rows.around))
    is_flipped = _residuals(rows.around, -kin[k].around) < _ALIKE * _residuals(
        rows.around, kin[k].around
    )
    return CloneStep(index, places, k, places, np.where(is_flipped, -1.0, 1.0))


def _by_profiles(
    index: int, rows: _Profiles, kin: Mapping[int, _Profiles], own: Activation
) -> CloneStep:
    options = {k: _pair(rows, keys, own) for k, keys in kin.items()}
    k = min(options, key=lambda k: (np.count_nonzero(options[k][2]), options[k][2].mean()))
    partners, scales, misfits = options[k]
    step = CloneStep(index, np.arange(len(partners)), k, partners, scales)
    return step.only((scales != 0) & (misfits < _UNRELATED))


def _profiles(network: Network, points: Floats) -> list[_Profiles]:
    profiles = []
    for z, layer in zip(network.trace(points)[0], network.layers, strict=True):
        scale, shift = standardise(unrounded(layer.activation))
        rows = np.nan_to_num(scale * z.T + shift, posinf=0.0, neginf=0.0)
        profiles.append(_Profiles(*np.hsplit(rows, 2)))
    return profiles


def _pair(rows: _Profiles, keys: _Profiles, own: Activation) -> tuple[Ints, Floats, Floats]:
    """Partners and scales in one layer, and the share of each profile that they leave.

    That is zero for a copy on the box, whatever it does around it.
    """
    partners, scales = _closest(rows.around, keys.around, own)
    if np.median(np.abs(scales - 1)) < _UNSCALED:
        scales = np.where(np.abs(scales - 1) < 0.5, 1.0, scales)
    local, factors = _closest(rows.inside, keys.inside, own)
    left, locally = (
        _residuals(rows.inside, keys.inside[x] * y[:, None])
        for x, y in ((partners, scales), (local, factors))
    )
    is_local = (locally < _FAR_CLOSER**2) & (np.ptp(rows.inside, axis=1) > 0)
    is_kept = ~is_local | (left < locally / _FAR_CLOSER)
    partners, scales = np.where(is_kept, partners, local), np.where(is_kept, scales, factors)
    misfits = np.where(
        is_local, 0.0, _residuals(rows.around, keys.around[partners] * scales[:, None])
    )
    return partners, scales, misfits


def _residuals(rows: Floats, fits: Floats) -> Floats:
    return np.fmin(np.square(rows - fits).sum(axis=1) / np.square(rows).sum(axis=1), 1.0)


def _closest(rows: Floats, keys: Floats, own: Activation) -> tuple[Ints, Floats]:
    """For each row, the key and the factor on it that leave the least residual."""
    found = nearest_rows(rows, keys, flips=own.reflection is not None, scales=own.homogeneous)
    return found, _factors(rows, keys[found], own)


def _factors(rows: Floats, keys: Floats, own: Activation) -> Floats:
    factors = np.nan_to_num(np.vecdot(rows, keys) / np.vecdot(keys, keys), posinf=0.0, neginf=0.0)
    return (
        factors
        if own.homogeneous
        else np.where((factors < 0) & (own.reflection is not None), -1.0, 1.0)
    )
