"""Pairing neurons that behave alike on a box, as those of a quantised or pruned copy do."""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.checker.box.branching import MAX_WORK, work_of
from netident.comparison.checker.identities import relate, standardise
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.steps import CloneStep
from netident.comparison.classes import ClassRule
from netident.network import Box, Network
from netident.network.relaxation.joint import unrounded
from netident.network.rounding import FLOAT32_NOISE
from netident.numerics.nearest import nearest_rows

_SAMPLES = 256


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
    """
    claim = Proof(steps=(), swapped=sum(b.widths) < sum(a.widths), box=box, atol=atol, rule=rule)
    first, second = claim.arrange(a, b)
    if work_of(a, b) > MAX_WORK:
        return claim
    points, steps = box.sample(_SAMPLES, rng), []
    with np.errstate(all="ignore"):
        known, sought = (_profiles(network, points) for network in (first, second))
        for index, layer in enumerate(second.layers):
            own = unrounded(layer.activation)
            kin = [
                k
                for k, other in enumerate(first.layers)
                if other.width and relate(own, unrounded(other.activation), False, FLOAT32_NOISE)
            ]
            if not kin:
                continue
            layers = np.repeat(kin, [len(known[k]) for k in kin])
            partners = np.concatenate([np.arange(len(known[k])) for k in kin])
            keys = np.vstack([known[k] for k in kin])
            found, scales = _closest(
                sought[index], keys, own.homogeneous, own.reflection is not None
            )
            for k in kin:
                if len(rows := np.flatnonzero((layers[found] == k) & (scales != 0))):
                    step = len(first.layers) + index, rows, k, partners[found[rows]], scales[rows]
                    steps.append(CloneStep(*step))
    return replace(claim, steps=tuple(steps))


def _profiles(network: Network, points: Floats) -> list[Floats]:
    """Per layer, a row of standardised preactivations for each neuron.

    Samples vary less than the box allows, the more so the more inputs there are. Their mean is
    played down to match, or any two neurons would look alike on a small box.
    """
    profiles, kept = [], 0.25 / np.sqrt(max(1, network.n_inputs))
    for z, layer in zip(network.trace(points)[0], network.layers, strict=True):
        scale, shift = standardise(unrounded(layer.activation))
        rows = np.nan_to_num(scale * z.T + shift, posinf=0.0, neginf=0.0)
        profiles.append(rows - (1 - kept) * rows.mean(axis=1, keepdims=True))
    return profiles


def _closest(rows: Floats, keys: Floats, scales: bool, flips: bool) -> tuple[Ints, Floats]:
    """For each row, the key and the factor on it that leave the least residual."""
    squares = np.einsum("ij,ij->i", keys, keys) + 1e-300
    found = nearest_rows(rows, keys, flips=flips, scales=scales)
    factors = np.nan_to_num(
        np.einsum("ij,ij->i", rows, keys[found]) / squares[found], posinf=0.0, neginf=0.0
    )
    return found, factors if scales else np.where(flips & (factors < 0), -1.0, 1.0)
