"""Estimates of how large a network's outputs are, and how strongly they follow its weights.

They assume inputs of size one and random signs. They decide what is *not* accepted as rounding,
and no bound rests on them.
"""

from functools import lru_cache

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.identities import standardise
from netident.network import INPUT, Layer, Network
from netident.network.intervals import magnitude
from netident.numerics.float64 import TINY

_FEATURES = 12
"""Enough to estimate a size to a factor of two, where the thresholds allow for 32."""


def typical_noise(network: Network, input_size: float = 1.0) -> Floats:
    """The squared effect on each output of changing every weight by its own size, to first order
    and with random signs.
    """
    energies = {INPUT: np.full(network.n_inputs, input_size**2)}
    noises = {INPUT: np.zeros(network.n_inputs)}
    for index, layer in enumerate(network.layers):
        energy, inherited = np.square(layer.bias), np.zeros(layer.width)
        for source, block in layer.weights.items():
            squares = np.square(block)
            energy, inherited = (
                energy + squares @ energies[source],
                inherited + squares @ noises[source],
            )
        energies[index] = np.square(magnitude(layer.activation, np.sqrt(energy)))
        noises[index] = layer.activation.lipschitz**2 * (energy + inherited)
    return noises[len(network.hidden)]


def merged_noise(network: Network, relative: float) -> Floats:
    """`typical_noise` of the network with its near clones merged, whether or not a proof does so.

    Each neuron carries a random vector that is a fast-varying function of its weights. Near clones
    get the same one and so cancel as they really do, and other neurons add up independently.

    Args:
        relative: Neurons within about the square root of this are near clones.
    """
    features = _random_features(network.n_inputs + 1)
    carried = {INPUT: np.hstack([features[1:], np.zeros_like(features[1:])])}
    for index, layer in enumerate(network.layers):
        inner, shift = standardise(layer.activation)
        sums = np.zeros((layer.width, 2 * _FEATURES))
        for source, block in layer.weights.items():
            sums += block @ carried[source]
        values = sums[:, :_FEATURES] + np.outer(layer.bias, features[0])
        energy, inherited = _squares(values), _squares(sums[:, _FEATURES:])
        noise = layer.activation.lipschitz**2 * (energy + inherited)
        own = _signature(layer, inner * values + shift * features[0], relative)
        sizes = np.stack([magnitude(layer.activation, np.sqrt(energy)), np.sqrt(noise)], axis=1)
        carried[index] = (sizes[:, :, None] * own[:, None]).reshape(sums.shape)
    return noise


def _signature(layer: Layer, values: Floats, relative: float) -> Floats:
    """Unit rows that clones share, with the sign that a flip gives to the activation's bend."""
    activation = layer.activation
    if activation.is_identity:
        return _normalised(values)
    phases = (_normalised(values) if activation.homogeneous else np.arcsinh(values)) / relative**0.5
    if activation.reflection is None:
        return _normalised(np.sin(phases + 1))
    return _normalised(np.cos(phases) if activation.reflection.sign > 0 else np.sin(phases))


def _squares(rows: Floats) -> Floats:
    return np.einsum("ij,ij->i", rows, rows)


def _normalised(rows: Floats) -> Floats:
    rows = rows / (np.abs(rows).max(axis=1, keepdims=True) + TINY)
    return rows / np.sqrt(_squares(rows) + TINY)[:, None]


@lru_cache(maxsize=4)
def _random_features(count: int) -> Floats:
    return _normalised(np.random.default_rng(count).normal(size=(count, _FEATURES)))
