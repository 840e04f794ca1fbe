"""Pairing neurons by a few random projections of their weights, in one pass over each network."""

from functools import lru_cache

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.identities import as_floats, relate, standardise
from netident.comparison.checker.steps import Clones, Step
from netident.comparison.neighbours import nearest
from netident.network import INPUT, Layer, Network
from netident.network.intervals import magnitude

SKETCH = 10
"""Projections per neuron: enough to tell a million neurons apart."""
CLOSE = 8
"""Keys of clones are within this many tolerances of each other."""

_UNDERFLOW = 1e-300
_MOSTLY = 0.9
"""If this share of a layer's scales are powers of two but for rounding, those were meant."""


@lru_cache(maxsize=4)
def random_directions(count: int) -> Floats:
    return np.random.default_rng(count).normal(size=(count, SKETCH))


def keys_of(sketch: Floats, bias: Floats, activation: Activation) -> Floats:
    """Short rows that clones share, but for the sign of all entries except the last.

    The weights' direction is kept apart from the bias, which would otherwise drown the tiny
    weights that training leaves in unused neurons.

    Args:
        sketch, bias: Standardised for the activation.
    """
    length = np.sqrt(np.einsum("ij,ij->i", sketch, sketch)) + _UNDERFLOW
    keys = np.empty((len(bias), SKETCH + 2))
    keys[:, :SKETCH] = sketch / length[:, None]
    keys[:, -2] = np.arcsinh(bias / length) / 4
    keys[:, -1] = 0.0 if activation.homogeneous else np.log(length + np.abs(bias)) / 4
    keys[~np.isfinite(keys)] = 0.0
    return keys


def with_opposites(keys: Floats) -> Floats:
    return np.vstack([keys, keys * np.append(-np.ones(SKETCH + 1), 1.0)])


def rounded_scales(sizes: Floats, relative: float) -> Floats:
    """Fitted scales, made exact where the layer was copied or scaled without rounding."""
    sizes = np.where(np.isfinite(sizes) & (sizes != 0), np.abs(sizes), 1.0)
    powers = np.exp2(np.round(np.log2(sizes)))
    is_power = np.abs(sizes - powers) <= relative * powers
    return np.where(is_power, powers, sizes) if is_power.mean() >= _MOSTLY else sizes


def pair_by_sketches(first: Network, second: Network, relative: float) -> tuple[Step, ...] | None:
    """Steps for a second network that is the first reordered, flipped, rescaled and split.

    None if some neuron has no clear partner. Like every search, it only proposes.
    """
    if [_wiring(layer) for layer in first.layers] != [_wiring(layer) for layer in second.layers]:
        return None
    # A value's last column is its constant part.
    inputs = np.column_stack([random_directions(first.n_inputs), np.zeros(first.n_inputs)])
    ours, theirs, steps = {INPUT: inputs}, {INPUT: inputs}, []
    for index, (known, sought) in enumerate(zip(first.layers, second.layers, strict=True)):
        sums, activation = (_sums(known, ours), _sums(sought, theirs)), known.activation
        if activation.is_identity:
            ours[index], theirs[index] = sums
            continue
        if (found := _partners(*sums, activation, relative)) is None:
            return None
        partners, scales = found
        steps.append(
            Clones(len(first.layers) + index, np.arange(sought.width), index, partners, scales)
        )
        sizes = magnitude(activation, np.abs(sums[0]).mean(axis=1))
        fresh = np.random.default_rng(index).normal(size=(known.width, SKETCH))
        ours[index] = np.column_stack([sizes[:, None] * fresh, np.zeros(known.width)])
        theirs[index] = ours[index][partners] * np.abs(scales)[:, None]
        if (flipped := scales < 0).any() and (flip := relate(activation, activation, True, 0.0)):
            _, _, gain, _, offset = as_floats(flip, np.ones(1))
            theirs[index][flipped] *= gain
            theirs[index][flipped, -1] = offset
    return tuple(steps)


def _wiring(layer: Layer) -> tuple[Activation, list[int]]:
    return layer.activation, list(layer.weights)


def _sums(layer: Layer, values: dict[int, Floats]) -> Floats:
    total = np.zeros((layer.width, SKETCH + 1))
    total[:, -1] = layer.bias
    for source, block in layer.weights.items():
        total += block @ values[source]
    return total


def _partners(
    known: Floats, sought: Floats, activation: Activation, relative: float
) -> tuple[Ints, Floats] | None:
    if not 0 < len(known) <= len(sought):
        return None
    inner, shift = standardise(activation)
    keys, queries = (
        keys_of(inner * sums[:, :-1], inner * sums[:, -1] + shift, activation)
        for sums in (known, sought)
    )
    if activation.reflection is not None and not activation.reflection.slope:
        keys = with_opposites(keys)
    found, close = np.arange(len(known)), CLOSE * relative
    if len(known) < len(sought) or not (np.abs(keys[found] - queries) <= close).all():
        found = nearest(queries, keys, close)
    partners = found % len(known)
    if np.abs(keys[found] - queries).max() > close or len(set(partners.tolist())) < len(known):
        return None
    scales = np.where(found < len(known), 1.0, -1.0)
    if activation.homogeneous:
        own = known[partners]
        ratios = np.einsum("ij,ij->i", own, sought) / np.einsum("ij,ij->i", own, own)
        scales *= rounded_scales(ratios, relative)
    return partners, scales
