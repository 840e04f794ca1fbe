"""The traced neurons as a `Network`. With skips, any signs and any slope compute its function."""

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, with_ones
from netident.network import INPUT, Layer, Network
from netident.recovery.aiming_form import AimingForm
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.layering import Layering
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.view import View


def with_skips(
    partial: PartialNetwork, answers: Answers, activation: Activation, signs: Floats
) -> Network:
    """The partial network as it stands, with the readout that suits the answers best.

    Args:
        signs: -1 for each neuron that is to be turned around.
    """
    slope, dimension = activation.tails[0].slope, partial.dimension
    # Each row is a preactivation in terms of (inputs, 1, activations), since
    # relu(z) = g(sign * z) / (1 - slope) + share * z.
    shares = np.where(signs > 0, -slope, 1.0) / (1 - slope)
    rows, levels = partial.hinges.weights.copy(), partial.hinges.levels
    linear = rows[:, dimension + 1 :] * shares
    rows[:, dimension + 1 :] /= 1 - slope
    for level in levels[1:]:
        rows[level] += linear[level] @ rows
    rows *= signs[:, None]
    outputs = activation(signs * partial.values(answers.points))
    features = np.hstack([with_ones(answers.points), outputs])
    blocks = [*(rows[level] for level in levels), answers.regress(features).T]
    layers = []
    for depth, block in enumerate(blocks):
        weights = {k: block[:, dimension + 1 :][:, x] for k, x in enumerate(levels[:depth])}
        weights[INPUT] = block[:, :dimension]
        kind = activation if depth < len(levels) else "identity"
        layers.append(Layer(f"fc{depth + 1}", weights, block[:, dimension], kind))
    return Network(dimension, tuple(layers))


def as_traced(layering: Layering, partial: PartialNetwork) -> PartialNetwork:
    """The neurons with the weights that their layers gave them, facing as they were traced."""
    form = AimingForm.of(layering.network)
    for level, members in zip(form.hinges.levels, layering.members, strict=True):
        form = form.turned(level.start + np.flatnonzero(layering.signs[members] < 0))
    neurons = [
        partial.neurons[index]._replace(level=level)
        for level, members in enumerate(layering.members)
        for index in members
    ]
    return PartialNetwork(partial.dimension, neurons).with_weights(form.hinges.weights)


def lift(network: Network, view: View) -> Network:
    """The same network in the search's coordinates."""
    layers = []
    for layer in network.layers:
        weights = {
            key: view.expand_weights(x) if key == INPUT else x for key, x in layer.weights.items()
        }
        layers.append(Layer(layer.name, weights, layer.bias, layer.activation))
    return Network(view.search.n_inputs, tuple(layers))
