"""Whether a network's function determines its weights, and by which theorem."""

from dataclasses import dataclass

import numpy as np

from netident.answers import truth
from netident.arrays import Bools
from netident.display import listed
from netident.network import Network
from netident.numerics.error_free import exact_matrix
from netident.structure.steps import Neuron
from netident.structure.theory.minimality import least_width
from netident.structure.theory.normal_form import NormalForm, has_skip, is_shallow, normal_form
from netident.structure.theory.orientations import Flips
from netident.structure.theory.theorems import (
    IDENTIFIABLE_FAMILY,
    deep_theorem,
    has_independent_kinks,
    is_clip,
    is_relu_like,
    is_tanh_like,
    is_well_scaled,
    outputs_reveal_sums,
)

_MAX_FLIP_SEARCH = 36
"""Only meeting in the middle refutes at this size, and its time doubles with every two neurons."""


@dataclass(frozen=True)
class Identifiability:
    """An answer for exact weights and all real inputs.

    Attributes:
        determined: True: every network of this kind with this function, and no more neurons, is
            this one up to its symmetries. False: one that is not exists. None: unknown.
    """

    determined: bool | None
    reason: str
    theorem: str | None = None

    def __bool__(self) -> bool:
        return truth(self.determined, "Test `determined is True`.")

    def __str__(self) -> str:
        answer = {True: "yes, up to the symmetries", False: "no", None: "unknown"}[self.determined]
        return f"{answer}: {self.reason}" + (f" ({self.theorem})" if self.theorem else "")


def identifiability(network: Network, deadline: float) -> Identifiability:
    """The answer for a network in which exact reduction finds nothing to remove."""
    if len(network.hidden) > 1 or not outputs_reveal_sums(network):
        if theorem := deep_theorem(network):
            reason = "it is layered, with no clones and no constant or dead neurons"
            return Identifiability(True, reason, theorem)
        return Identifiability(None, _why_unknown(network))
    if not network.hidden:
        return Identifiability(True, "it has no hidden layer")
    activation = network.layers[0].activation
    if not is_shallow(network) or least_width(network, deadline, enough=0) is None:
        return Identifiability(None, _why_unknown(network))
    form = normal_form(network)
    if form.cancelled:
        return Identifiability(
            False, "the kinks of a pair cancel, so the pair can be moved anywhere"
        )
    if len(form.neurons) < network.widths[0]:
        return Identifiability(None, "opposite neurons carry a linear term, which others might")
    if is_tanh_like(activation):
        return Identifiability(True, "its one hidden layer is irreducible", "Sussmann 1992")
    if activation.identifiable:
        return Identifiability(True, "it has no clones", IDENTIFIABLE_FAMILY)
    if is_clip(activation):
        return Identifiability(
            True, "no neurons are parallel, so each shows as two kinks of its own"
        )
    return _by_flips(network, form, deadline)


def _why_unknown(network: Network) -> str:
    activations = {layer.activation for layer in network.hidden}
    if not outputs_reveal_sums(network):
        return f"the output activation, {network.output.activation}, hides part of the last layer"
    if not is_well_scaled(network):
        return "some weights are beyond 1e60 or below 1e-60"
    if len(activations) > 1:
        return "no theorem covers a mix of activations"
    (activation,) = activations
    if is_tanh_like(activation) or activation.identifiable:
        return "the theorems used here do not cover skips into hidden neurons"
    if is_clip(activation):
        return "clipped neurons can imitate each other, as in c(x) = c(2x)/2 + c(2x - 1)/2"
    if has_independent_kinks(activation):
        return f"deep {activation} networks can share a function without sharing a reduced form"
    return f"no theorem covers {activation}"


def _by_flips(network: Network, form: NormalForm, deadline: float) -> Identifiability:
    """Distinct kinks fix everything but the flips of a set whose linear terms cancel."""
    layer = network.layers[0]
    theorem = (
        "Xia and Xu, Theorem 5.1" if is_relu_like(layer.activation) else "the kink normal form"
    )
    if not form.gain or has_skip(network):
        return Identifiability(True, "its kinks are distinct, and flips are symmetries", theorem)
    flipped, refuted = _cancelling_set(form, deadline)
    if refuted:
        reason = "its kinks are distinct, and no set of them has linear terms that cancel"
        return Identifiability(True, reason, theorem)
    if flipped is not None:
        terms = exact_matrix(network.output.weights[0][:, flipped])
        if not (terms * exact_matrix(form.normals[flipped])).rank():
            neurons = [Neuron(0, layer.name, k) for k in np.flatnonzero(flipped).tolist()]
            return Identifiability(False, f"{listed(neurons)} can be flipped together", theorem)
    reason = "the kinks are fixed, but a set of them whose linear terms cancel might be flipped"
    return Identifiability(None, reason, theorem)


def _cancelling_set(form: NormalForm, deadline: float) -> tuple[Bools | None, bool]:
    """Some flips that leave no linear term, or whether there are proved to be none."""
    flips, count = form.flips, len(form.neurons)
    if flips.are_independent():
        return None, True
    if count > _MAX_FLIP_SEARCH:
        return None, False
    refuted = True
    for first in range(count):
        term, rest = np.outer(flips.shifts[:, first], flips.normals[first]), slice(first + 1, None)
        outcome = Flips(flips.normals[rest], flips.shifts[:, rest], term, form.error).cancel(
            deadline, thorough=False
        )
        if outcome.chosen is not None:
            return np.concatenate([np.zeros(first, dtype=bool), [True], outcome.chosen]), False
        refuted &= outcome.refuted
    return None, refuted
