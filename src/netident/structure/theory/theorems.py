"""The activations and shapes of network that each published theorem is about."""

import numpy as np

from netident.activations import Activation, get_activation
from netident.network import INPUT, Network

IDENTIFIABLE_FAMILY = "Vlačić and Bölcskei 2022, Theorems 3 and 4"
AFFINE_SYMMETRIES = "Vlačić and Bölcskei 2021, on affine symmetries"

_TANH = get_activation("tanh")
_CLIP = get_activation("clipped_relu")
_SMOOTH_RAMPS = {get_activation(name) for name in ("softplus", "silu", "gelu")}
_SMALLEST, _LARGEST = 1e-60, 1e60
"""Between these, products of up to five weights stay in float64's range."""


def _base(activation: Activation) -> Activation:
    return activation if activation.rescaling is None else activation.rescaling.base


def is_relu_like(activation: Activation) -> bool:
    """ReLU, with any slope on its left but 1."""
    return activation.homogeneous and activation.piecewise_linear and not activation.is_identity


def is_tanh_like(activation: Activation) -> bool:
    return _base(activation) == _TANH


def is_clip(activation: Activation) -> bool:
    return _base(activation) == _CLIP


def has_independent_kinks(activation: Activation) -> bool:
    """Whether neurons that are not clones are linearly independent, even beside affine terms."""
    return is_relu_like(activation) or activation in _SMOOTH_RAMPS


def is_injective(activation: Activation) -> bool:
    # A monotone function with a flat stretch is piecewise linear, in every activation known here.
    return activation.slopes[0] > 0 or (activation.monotone and not activation.piecewise_linear)


def deep_theorem(network: Network) -> str | None:
    """The theorem that would make this network's neurons linearly independent at any depth.

    It further needs a network without clones, constant neurons or dead ones.
    """
    activations = {layer.activation for layer in network.hidden}
    if len(activations) != 1 or not is_well_scaled(network):
        return None
    (activation,) = activations
    last = network.output.activation
    if outputs_reveal_sums(network):
        if activation.identifiable and is_layered(network, len(network.hidden)):
            return IDENTIFIABLE_FAMILY
        return AFFINE_SYMMETRIES if is_tanh_like(activation) and network.is_chain else None
    activated = activation.identifiable and last == activation and network.head is None
    return IDENTIFIABLE_FAMILY if activated and is_layered(network, len(network.layers)) else None


def outputs_reveal_sums(network: Network) -> bool:
    """Whether the outputs fix the last preactivations, up to the shift that a softmax ignores."""
    activation = network.output.activation
    return activation.is_identity or (network.head is None and is_injective(activation))


def is_well_scaled(network: Network) -> bool:
    """Whether all rows are so far from overflow and underflow that no search misses a clone."""
    for layer in network.layers:
        for block in (*layer.weights.values(), layer.bias[None]):
            largest = np.abs(block).max(axis=1, initial=0.0)
            if ((largest > _LARGEST) | ((largest > 0) & (largest < _SMALLEST))).any():
                return False
    return True


def is_layered(network: Network, depth: int) -> bool:
    """Whether, in the first `depth` layers, all parents of each neuron are on one level."""
    levels = {INPUT: np.zeros(network.n_inputs)}
    for index, layer in enumerate(network.layers[:depth]):
        lowest, highest = np.full(layer.width, np.inf), np.full(layer.width, -1.0)
        for source, block in layer.weights.items():
            lowest = np.minimum(
                lowest, np.where(block, levels[source], np.inf).min(1, initial=np.inf)
            )
            highest = np.maximum(highest, np.where(block, levels[source], -1).max(1, initial=-1))
        if (lowest < highest).any():
            return False
        levels[index] = highest + 1
    return True
