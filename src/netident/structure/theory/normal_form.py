"""The normal form of a network with one hidden layer, and what it proves about its width."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT, Network
from netident.numerics.error_free import add_rows
from netident.numerics.float64 import sum_error
from netident.structure.clones import Symmetry
from netident.structure.theory.kinks import clone_totals
from netident.structure.theory.orientations import Flips
from netident.structure.theory.width import linear_gain


@dataclass(frozen=True, eq=False)
class NormalForm:
    """`outgoing @ g(normals @ x + offsets) + remainder @ x`, up to a constant.

    Which neurons are clones and which sums vanish is decided in exact arithmetic. Under a
    softmax, the outputs are the differences from the first logit.

    Attributes:
        neurons: The first neuron of each group of clones whose outgoing weights do not cancel.
        cancelled: The number of groups whose outgoing weights cancel.
        error: A bound on how far rounding has moved the remainder, after any flips.
    """

    neurons: Ints
    normals: Floats
    offsets: Floats
    outgoing: Floats
    remainder: Floats
    cancelled: int
    gain: float
    error: float

    @property
    def flips(self) -> Flips:
        return Flips(self.normals, self.gain * self.outgoing, self.remainder, self.error)


def is_shallow(network: Network) -> bool:
    """Whether it has one hidden layer, which reads the input and is read by the output."""
    return len(network.hidden) == 1 and all(
        i - 1 in x.weights for i, x in enumerate(network.layers)
    )


def has_skip(network: Network) -> bool:
    return INPUT in network.output.weights and bool(network.output.weights[INPUT].any())


def normal_form(network: Network) -> NormalForm:
    """The normal form of a network that `is_shallow`."""
    layer, weights = network.layers[0], network.output.weights[0]
    normals, symmetry = layer.weights[INPUT], Symmetry.of(layer.activation)
    rows = np.column_stack([normals, layer.bias])
    sign = layer.activation.reflection.sign if layer.activation.reflection else 1.0
    shifted = network.head is not None and network.output.activation.is_identity
    clones, totals = clone_totals(rows, weights.T, symmetry, sign=sign, shifted=shifted)
    copies, varying = clones.copies, normals.any(axis=1)
    factors = (np.where(clones.scale < 0, sign, 1.0) * np.abs(clones.scale))[copies]
    sums, _ = add_rows(weights.T, clones.keeper[copies], weights.T[copies], factors)

    turned = (clones.scale < 0) & varying
    gain = linear_gain(layer.activation)
    skip = network.output.weights.get(INPUT, np.zeros((network.n_outputs, network.n_inputs)))
    remainder = skip + gain * weights[:, turned] @ normals[turned]
    if shifted:
        sums, remainder = sums - sums[:, :1], remainder - remainder[:1]
    neurons = np.array([neuron for neuron, total in totals.items() if total], dtype=np.intp)
    size = np.linalg.norm(weights, axis=0) @ np.linalg.norm(normals, axis=1)
    size = (1 + shifted * np.sqrt(network.n_outputs)) * (abs(gain) * size + np.linalg.norm(skip))
    return NormalForm(
        neurons=neurons,
        normals=normals[neurons],
        offsets=layer.bias[neurons],
        outgoing=sums[neurons].T,
        remainder=remainder,
        cancelled=len(totals) - len(neurons),
        gain=gain,
        error=2 * float(sum_error(size, layer.width + 8)),
    )
