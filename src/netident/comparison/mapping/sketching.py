"""Pairing neurons by a few random projections of their weights, in one pass over each network."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.identities import relate, standardise
from netident.comparison.checker.steps import CloneStep
from netident.network import INPUT, Layer, Network
from netident.network.intervals import magnitude
from netident.numerics.nearest import nearest

SKETCH = 10
"""Projections per neuron: enough to tell a million neurons apart."""
CLOSE = 8
"""Keys of clones are within this many tolerances of each other."""

_UNDERFLOW = 1e-300
"""Added to a length, so that a row of zeros divides to zero."""
_MAX_CROWDED = 2048
"""Finding crowds takes memory that grows as the square of a layer's width."""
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


class _Sketched(NamedTuple):
    """One layer of both networks: projections of the weights, then the biases; and the keys."""

    sums: tuple[Floats, Floats]
    keys: Floats
    queries: Floats


def pair_by_sketches(
    first: Network, second: Network, relative: float, *, crowded: bool = False
) -> tuple[CloneStep, ...] | None:
    """Steps for a second network that is the first reordered, flipped, rescaled and split.

    None if some neuron has no clear partner. Like every search, it only proposes.

    Args:
        crowded: Allow for neurons that rounding has made alike on the way in. They count as one
            on the way up, and are told apart by their outgoing weights on the way down.
    """
    if [_wiring(layer) for layer in first.layers] != [_wiring(layer) for layer in second.layers]:
        return None
    # A value's last column is its constant part.
    inputs = np.column_stack([random_directions(first.n_inputs), np.zeros(first.n_inputs)])
    ours, theirs = {INPUT: inputs}, {INPUT: inputs}
    steps: dict[int, CloneStep] = {}
    layers: dict[int, _Sketched] = {}
    for index, (known, sought) in enumerate(zip(first.layers, second.layers, strict=True)):
        sums, activation = (_sums(known, ours), _sums(sought, theirs)), known.activation
        if activation.is_identity:
            ours[index], theirs[index] = sums
            continue
        if not 0 < known.width <= sought.width or (crowded and known.width > _MAX_CROWDED):
            return None
        layer = layers[index] = _Sketched(sums, *_keys(sums, activation))
        found, close = np.arange(known.width), CLOSE * relative
        if known.width < sought.width or np.abs(layer.keys[found] - layer.queries).max() > close:
            found = nearest(layer.queries, layer.keys, close)
        is_onto = crowded or len(set((found % known.width).tolist())) == known.width
        if not (is_onto and np.abs(layer.keys[found] - layer.queries).max() <= close):
            return None
        step = steps[index] = _step(first, index, layer, found, relative)
        sizes = magnitude(activation, np.abs(sums[0]).mean(axis=1))
        fresh = np.random.default_rng(index).normal(size=(known.width, SKETCH))
        ours[index] = np.column_stack([sizes[:, None] * fresh, np.zeros(known.width)])
        if crowded:
            crowds = _step(
                first, index, layer._replace(sums=sums[:1] * 2), _crowds(layer, close), 0
            )
            ours[index] = _values(ours[index], crowds, activation)
        theirs[index] = _values(ours[index], step, activation)
    if crowded:
        _tell_apart(first, second, layers, steps, relative)
    return tuple(steps.values())


def _wiring(layer: Layer) -> tuple[Activation, list[int]]:
    return layer.activation, list(layer.weights)


def _sums(layer: Layer, values: dict[int, Floats]) -> Floats:
    total = np.zeros((layer.width, SKETCH + 1))
    total[:, -1] = layer.bias
    for source, block in layer.weights.items():
        total += block @ values[source]
    return total


def _keys(sums: tuple[Floats, Floats], activation: Activation) -> tuple[Floats, Floats]:
    """The first network's keys, followed by those of its flipped neurons; and the second's."""
    inner, shift = standardise(activation)
    keys, queries = (keys_of(inner * x[:, :-1], inner * x[:, -1] + shift, activation) for x in sums)
    flips = activation.reflection is not None and not activation.reflection.slope
    return with_opposites(keys) if flips else keys, queries


def _step(first: Network, index: int, layer: _Sketched, found: Ints, relative: float) -> CloneStep:
    """The step that gives each neuron the partner whose key is at `found`."""
    known, sought = layer.sums
    partners, scales = found % len(known), np.where(found < len(known), 1.0, -1.0)
    if first.layers[index].activation.homogeneous:
        own = known[partners]
        ratios = np.einsum("ij,ij->i", own, sought) / np.einsum("ij,ij->i", own, own)
        scales *= rounded_scales(ratios, relative)
    return CloneStep(len(first.layers) + index, np.arange(len(sought)), index, partners, scales)


def _values(known: Floats, step: CloneStep, activation: Activation) -> Floats:
    values = known[step.partners] * np.abs(step.scales)[:, None]
    if (flipped := step.scales < 0).any() and (flip := relate(activation, activation, True, 0.0)):
        values[flipped] *= float(flip.gain)
        values[flipped, -1] += float(flip.offset)
    return values


def _crowds(layer: _Sketched, close: float) -> Ints:
    """For each neuron of the first network, the lowest key that a chain of close keys reaches."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial.distance import cdist

    width = len(layer.sums[0])
    _, labels = connected_components(cdist(layer.keys, layer.keys, "chebyshev") <= 2 * close)
    order = np.argsort(np.arange(len(labels)) % width, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]][labels[:width]]


def _tell_apart(
    first: Network,
    second: Network,
    layers: dict[int, _Sketched],
    steps: dict[int, CloneStep],
    relative: float,
) -> None:
    """From the outputs down, pair by the direction of the outgoing weights as well."""
    last = len(first.hidden)
    outputs = np.random.default_rng(last).normal(size=(first.n_outputs, SKETCH))
    pulls: list[dict[int, Floats]] = [{last: outputs}, {last: outputs}]
    for index in range(last, -1, -1):
        if index not in pulls[0]:
            continue
        if index in layers:
            layer, (ours, theirs) = layers[index], (_unit_rows(side[index]) for side in pulls)
            sign = getattr(first.layers[index].activation.reflection, "sign", 1)
            keys = np.hstack([layer.keys, np.vstack([ours, sign * ours])[: len(layer.keys)]])
            queries = np.hstack([layer.queries, theirs])
            found = nearest(queries, keys, relative)
            # A neuron that nothing reads has no outgoing direction.
            is_near = np.abs(layer.keys[found] - layer.queries).max(axis=1) <= CLOSE * relative
            found = np.where(is_near, found, nearest(layer.queries, layer.keys, relative))
            step = steps[index] = _step(first, index, layer, found, relative)
            sizes = np.abs(layer.sums[0]).max(axis=1, keepdims=True) + _UNDERFLOW
            pulls[0][index] = np.random.default_rng(index).normal(size=(len(sizes), SKETCH)) / sizes
            copies = np.bincount(step.partners)[step.partners]
            pulls[1][index] = pulls[0][index][step.partners] / (copies * step.scales)[:, None]
        for network, side in zip((first, second), pulls, strict=True):
            for source, block in network.layers[index].weights.items():
                side[source] = side.get(source, 0.0) + block.T @ side[index]


def _unit_rows(rows: Floats) -> Floats:
    return np.nan_to_num(rows / np.linalg.norm(rows, axis=1, keepdims=True), posinf=0.0, neginf=0.0)
