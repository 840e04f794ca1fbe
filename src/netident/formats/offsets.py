"""Offsets that reading has folded into biases, which float32 arithmetic can no longer take off."""

import numpy as np

from netident.network import Network

_FAR = 128.0
"""`W x - W mean` loses 7 of the 24 bits of float32 where the mean is this far from zero."""


def has_folded_offset(network: Network) -> bool:
    """Whether a bias may stand for `W (x - mean)` with a large mean."""
    if not network.precision.name.endswith("folded"):
        return False
    for layer in network.layers:
        lengths = sum(np.abs(block).sum(axis=1) for block in layer.weights.values())
        if ((lengths > 0) & (np.abs(layer.bias) > _FAR * lengths)).any():
            return True
    return False
