"""Networks of one hidden layer."""

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.network import INPUT, Layer, Network


def one_layer(
    weights: Floats,
    biases: Floats,
    activation: Activation,
    outgoing: Floats,
    constant: Floats,
    linear: Floats | None = None,
) -> Network:
    """`outgoing @ activation(weights @ x + biases) + linear @ x + constant`."""
    blocks = {0: outgoing} if linear is None else {0: outgoing, INPUT: linear}
    hidden = Layer("fc1", {INPUT: weights}, biases, activation)
    return Network(weights.shape[1], (hidden, Layer("fc2", blocks, constant)))


def without_empty_layer(network: Network) -> Network:
    """An affine function needs no hidden layer."""
    if network.widths != (0,):
        return network
    linear = network.output.weights.get(INPUT, np.zeros((network.n_outputs, network.n_inputs)))
    return Network(network.n_inputs, (Layer("fc1", {INPUT: linear}, network.output.bias),))
