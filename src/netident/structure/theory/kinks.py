"""The normal form of a network with one hidden layer, and what it proves about its width."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT, Network
from netident.numerics.error_free import add_rows
from netident.numerics.float64 import UNIT, sum_error
from netident.structure.clones import Symmetry, find_clones
from netident.structure.theory.orientations import Flips
from netident.structure.theory.width import linear_gain


@dataclass(frozen=True, eq=False)
class Kinks:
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


def kinks(network: Network) -> Kinks:
    """The normal form of a network that `is_shallow`."""
    layer, weights = network.layers[0], network.output.weights[0]
    normals, symmetry = layer.weights[INPUT], Symmetry.of(layer.activation)
    rows = np.column_stack([normals, layer.bias])
    clones = find_clones(rows, symmetry)
    sign = layer.activation.reflection.sign if layer.activation.reflection else 1.0
    signs = np.where(clones.scale < 0, sign, 1.0)
    copies, varying = clones.copies, normals.any(axis=1)
    factors = (signs * np.abs(clones.scale))[copies]
    sums, errors = add_rows(weights.T, clones.keeper[copies], weights.T[copies], factors)
    # A ratio that is not a power of two may have been rounded.
    rounded = 2 * UNIT * np.abs(factors) * (np.abs(np.frexp(factors)[0]) != 0.5)
    np.add.at(errors, clones.keeper[copies], np.abs(weights.T[copies]) * rounded[:, None])

    turned = (clones.scale < 0) & varying
    gain = linear_gain(layer.activation)
    skip = network.output.weights.get(INPUT, np.zeros((network.n_outputs, network.n_inputs)))
    remainder = skip + gain * weights[:, turned] @ normals[turned]
    shifted = network.head is not None and network.output.activation.is_identity
    if shifted:
        sums, remainder = sums - sums[:, :1], remainder - remainder[:1]
        errors = (errors + errors[:, :1]) * (1 + 4 * UNIT)

    leaders = varying & (clones.keeper == np.arange(layer.width))
    alive = np.any(np.abs(sums) > errors, axis=1)
    for leader in np.flatnonzero(leaders & ~alive & errors.any(axis=1)):
        group = np.flatnonzero(clones.keeper == leader)
        sizes = np.abs(rows[group]).max(axis=1) if symmetry.scales else np.ones(len(group))
        totals = _exact_sums(weights[:, group], signs[group] * sizes)
        alive[leader] = any(total != (totals[0] if shifted else 0) for total in totals)
    neurons = np.flatnonzero(leaders & alive)
    size = np.linalg.norm(weights, axis=0) @ np.linalg.norm(normals, axis=1)
    size = (1 + shifted * np.sqrt(network.n_outputs)) * (abs(gain) * size + np.linalg.norm(skip))
    return Kinks(
        neurons=neurons,
        normals=normals[neurons],
        offsets=layer.bias[neurons],
        outgoing=sums[neurons].T,
        remainder=remainder,
        cancelled=int((leaders & ~alive).sum()),
        gain=gain,
        error=2 * float(sum_error(size, layer.width + 8)),
    )


def _exact_sums(weights: Floats, factors: Floats) -> list[Fraction]:
    exact = [Fraction(factor) for factor in factors.tolist()]
    return [
        sum((Fraction(w) * factor for w, factor in zip(row, exact, strict=True)), Fraction())
        for row in weights.tolist()
    ]
