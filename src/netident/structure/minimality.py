"""Lower bounds on the number of hidden neurons that a network's function needs."""

import numpy as np

from netident.network import INPUT, Network
from netident.structure.clones import Symmetry, find_clones
from netident.structure.kinks import has_skip, is_shallow, kinks
from netident.structure.theorems import (
    has_independent_kinks,
    is_clip,
    is_tanh_like,
    outputs_reveal_sums,
)
from netident.structure.width import search


def least_width(network: Network, deadline: float, *, enough: int | None = None) -> int | None:
    """A proved lower bound on the width of any one-hidden-layer network with this function.

    Rivals have the same activations and head, and a skip only if `network` has one. None where
    no theorem applies.

    Args:
        enough: Do not search for a better bound than this.
    """
    if not is_shallow(network) or not outputs_reveal_sums(network):
        return None
    activation = network.layers[0].activation
    with np.errstate(all="ignore"):
        form = kinks(network)
        count = len(form.neurons)
        if is_tanh_like(activation) or activation.identifiable:
            return count
        if is_clip(activation):
            # Without parallel neurons, each has two hyperplanes of its own.
            return None if len(find_clones(form.normals, Symmetry(True, True)).copies) else count
        if not has_independent_kinks(activation):
            return None
        if not form.gain or has_skip(network) or not form.remainder.any():
            return count
        if (enough is not None and count >= enough) or not is_well_scaled(network):
            return count
        return count + search(form.flips, deadline)[1]


def is_well_scaled(network: Network) -> bool:
    """Whether squares of products of weights stay finite and normal, as the searches assume."""
    blocks = (network.layers[0].weights[INPUT], network.output.weights[0])
    return all(1e-60 < np.abs(block).max(initial=0.0) < 1e60 for block in blocks)
