"""Weights that are nothing but errors of measurement, and would matter at other scales of input."""

from dataclasses import replace

import numpy as np

from netident.network import INPUT, Network

STRAY = 3.0
"""Tolerances. Smaller weights are set to zero, if the check's answers allow that."""


def without_stray_biases(network: Network, tolerance: float) -> Network | None:
    """A function without biases suits inputs of any size, and those would drown small ones."""
    outer = network.layers[0], network.output
    if max(np.abs(x.bias).max(initial=0.0) for x in outer) > STRAY * tolerance:
        return None
    return replace(network, layers=tuple(replace(x, bias=0 * x.bias) for x in network.layers))


def without_stray_inputs(network: Network, tolerance: float) -> Network | None:
    """An input that the function does not read may hold numbers of any size."""
    rows = np.abs(np.vstack([x.weights[INPUT] for x in network.layers if INPUT in x.weights]))
    # A row that is stray as a whole, such as a skip that stands for nothing, has no scale.
    is_read = (rows > STRAY * tolerance * np.maximum(rows.max(axis=1, keepdims=True), 1)).any(0)
    if not rows[:, ~is_read].any():
        return None
    layers = (
        replace(x, weights={k: y * is_read if k == INPUT else y for k, y in x.weights.items()})
        for x in network.layers
    )
    return replace(network, layers=tuple(layers))
