"""Derivatives of a network, by one reverse pass."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats
from netident.network.network import INPUT, Network, apply_head


def backpropagate(
    network: Network,
    preactivations: Sequence[Floats],
    layer: int,
    seed: Floats,
    *,
    to_input: bool = True,
) -> dict[int, Floats]:
    """Pull the function `sum(seed * preactivations[layer])` back through the network.

    Args:
        preactivations: From `Network.trace`, on n rows.
        seed: Shape (..., n, width of `layer`).
        to_input: False leaves out the input's gradient, which is often most of the work.

    Returns:
        The gradient with respect to the input (key `INPUT`) and to the preactivations of every
        layer that `layer` depends on, each of shape (..., n, size).
    """
    gradients = {layer: seed}
    for index in range(layer, -1, -1):
        if index not in gradients:
            continue
        current = network.layers[index]
        if index != layer:
            gradients[index] *= current.activation.derivative(preactivations[index])
        for source, block in current.weights.items():
            if to_input or source != INPUT:
                pulled = gradients[index] @ block
                gradients[source] = gradients[source] + pulled if source in gradients else pulled
    if to_input and INPUT not in gradients:
        gradients[INPUT] = np.zeros((*seed.shape[:-1], network.n_inputs))
    return gradients


def pull_back(
    network: Network, inputs: ArrayLike, seed: Floats, *, to_input: bool = True
) -> tuple[dict[int, Floats], dict[int, Floats]]:
    """`backpropagate` from the outputs, head included; also returns every source's values."""
    preactivations, values = network.trace(inputs)
    last = len(network.layers) - 1
    if network.head is not None:
        probabilities = apply_head(values[last], "softmax")
        if network.head == "softmax":
            seed = seed * probabilities
        seed = seed - probabilities * seed.sum(axis=-1, keepdims=True)
    seed = seed * network.output.activation.derivative(preactivations[last])
    return backpropagate(network, preactivations, last, seed, to_input=to_input), values


def jacobian(network: Network, inputs: ArrayLike) -> Floats:
    """The (n, n_outputs, n_inputs) derivatives of the outputs with respect to the inputs."""
    gradients, _ = pull_back(network, inputs, np.eye(network.n_outputs)[:, None, :])
    return gradients[INPUT].swapaxes(0, 1)
