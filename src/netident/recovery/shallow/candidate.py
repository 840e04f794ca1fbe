"""What the one-layer methods produce."""

from typing import NamedTuple

from netident.activations import Activation
from netident.arrays import Floats
from netident.network import INPUT, Layer, Network


class Candidate(NamedTuple):
    """Attributes:
    separate: Whether each neuron was seen on its own, well above the error of measurement.
        Only then can the width be called minimal.
    """

    network: Network
    separate: bool = False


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
