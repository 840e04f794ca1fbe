"""Lower bounds on the number of hidden neurons that a network's function needs."""

import numpy as np

from netident.network import Network
from netident.structure.clones import Symmetry, find_clones
from netident.structure.theory.normal_form import has_skip, is_shallow, normal_form
from netident.structure.theory.theorems import (
    has_independent_kinks,
    is_clip,
    is_tanh_like,
    is_well_scaled,
    outputs_reveal_sums,
)
from netident.structure.theory.width import search


def least_width(network: Network, deadline: float, *, enough: int) -> int | None:
    """A proved lower bound on the width of any one-hidden-layer network with this function.

    Rivals have the same activations and head, and a skip only if `network` has one. None where
    no theorem applies.

    Args:
        enough: Do not search for a better bound than this.
    """
    if not is_shallow(network) or not outputs_reveal_sums(network) or not is_well_scaled(network):
        return None
    activation = network.layers[0].activation
    with np.errstate(all="ignore"):
        form = normal_form(network)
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
        if count >= enough:
            return count
        return count + search(form.flips, deadline, below=enough - count)[1]
