"""The traced neurons as a `Network`. With skips, any signs and any slope compute its function."""

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats, with_ones
from netident.network import INPUT, Layer, Network
from netident.recovery.aiming_form import AimingForm
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.layering import Layering
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.polishing import HINGE_STEPS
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


def as_chain(network: Network) -> Network:
    """Without skips, and with those neurons turned around that best make up for them."""
    blocks = [{k: x.copy() for k, x in layer.weights.items()} for layer in network.layers]
    biases = [layer.bias.copy() for layer in network.layers]
    for index, layer in enumerate(network.hidden):
        if (skip := blocks[index + 1].get(index - 1)) is None:
            continue
        # g(z) = g(-z) + gain * z
        gain = 1 + layer.activation.tails[0].slope
        terms = gain * np.einsum("on,ni->oin", blocks[index + 1][index], blocks[index][index - 1])
        turned = np.linalg.lstsq(terms.reshape(skip.size, -1), -skip.ravel())[0] > 0.5
        for reader, bias in zip(blocks, biases, strict=True):
            if index in reader:
                outgoing = gain * reader[index] * turned
                bias += outgoing @ biases[index]
                for source, block in blocks[index].items():
                    reader[source] = reader.get(source, 0.0) + outgoing @ block
        for rows in (*blocks[index].values(), biases[index]):
            rows[turned] *= -1
    layers = (
        Layer(layer.name, {index - 1: blocks[index][index - 1]}, biases[index], layer.activation)
        for index, layer in enumerate(network.layers)
    )
    return Network(network.n_inputs, tuple(layers))


def as_regressed_chain(network: Network, answers: Answers) -> Network:
    """Without skips, and with each neuron that had some fitted to what it gives out.

    Where a rare neuron is on, few others are, so that skips can stand in for their weights.
    """
    values, read = network.trace(answers.points)[0], answers.points
    scale, layers = 1 / answers.tolerances[:, None], list[Layer]()
    for index, layer in enumerate(network.layers):
        rows = np.column_stack([layer.weights[index - 1], layer.bias])
        features = with_ones(read)
        if layer is network.output:
            rows = answers.regress(features).T
        else:
            skips = [block for k, block in layer.weights.items() if k != index - 1]
            for neuron in np.flatnonzero(sum(np.abs(x).sum(axis=1) for x in skips)):
                heights = values[index][:, neuron] * scale[:, 0]
                seen = (heights > 0) | bool(layer.activation.tails[0].slope)
                rows[neuron] = _hinge_row(features * scale, heights, seen)
        layers.append(Layer(layer.name, {index - 1: rows[:, :-1]}, rows[:, -1], layer.activation))
        read = layer.activation(features @ rows.T)
    return Network(network.n_inputs, tuple(layers))


def _hinge_row(features: Floats, heights: Floats, seen: Bools) -> Floats:
    """Weights that give the heights that are seen, and none above zero in place of the others."""
    counted = seen
    for _ in range(HINGE_STEPS):
        row = np.linalg.lstsq(features[counted], (heights * seen)[counted])[0]
        before, counted = counted, seen | (features @ row > 0)
        if (counted == before).all():
            break
    return np.asarray(row, dtype=np.float64)


def lift(network: Network, view: View) -> Network:
    """The same network in the search's coordinates."""
    layers = []
    for layer in network.layers:
        weights = {
            key: view.expand_weights(x) if key == INPUT else x for key, x in layer.weights.items()
        }
        layers.append(Layer(layer.name, weights, layer.bias, layer.activation))
    return Network(view.search.n_inputs, tuple(layers))
