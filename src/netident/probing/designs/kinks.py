"""The hyperplanes along which a network with one piecewise linear layer bends."""

from __future__ import annotations

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.network import INPUT, Box, Network
from netident.numerics.exact import Fractions, as_fractions
from netident.probing.designs.region import active_region, power_of_two
from netident.structure.clones import Symmetry
from netident.structure.theory.kinks import clone_totals
from netident.structure.theory.theorems import outputs_reveal_sums

_UNIT_RANGE = (2.0**-80, 2.0**80)
"""Keeps points within the normal range of float32."""


@dataclass(frozen=True, eq=False)
class Kinks:
    """The hyperplanes `normals @ x + biases = levels`, across each of which the gradient jumps.

    Attributes:
        numerators: For each, the numerator of a nonzero jump of one output, per unit of normal.
        capacity: How many hyperplanes a network of the same shape can have.
    """

    normals: Floats
    biases: Floats
    levels: Floats
    numerators: Fractions
    capacity: int

    def __len__(self) -> int:
        return len(self.biases)

    def in_natural_units(self, box: Box | None = None) -> tuple[Kinks, Floats, Floats]:
        """These hyperplanes with inputs rescaled to vary by about one; the units; the centre."""
        region = box or active_region(self.normals, self.biases - self.levels)
        units = np.clip(power_of_two(region.radius / 2), *_UNIT_RANGE)
        return replace(self, normals=self.normals * units), units, region.centre / units


def find_kinks(network: Network) -> Kinks | None:
    """The kinks, in exact arithmetic; None unless the network has just one layer of them.

    Its outputs may pass through an invertible activation or through a softmax, which hides only
    what all outputs share.
    """
    output = network.output
    if not (
        outputs_reveal_sums(network)
        and all(
            layer.activation.piecewise_linear and list(layer.weights) == [INPUT]
            for layer in network.hidden
        )
    ):
        return None
    planes, weights, jumps = (
        [np.zeros((0, network.n_inputs + 2))],
        [np.zeros((0, output.width))],
        [],
    )
    for index, layer in enumerate(network.hidden):
        outgoing = output.weights.get(index, np.zeros((output.width, layer.width)))
        for level, jump in _slope_jumps(layer.activation):
            levels = np.full(layer.width, level)
            planes.append(np.column_stack([layer.weights[INPUT], layer.bias, levels]))
            weights.append(outgoing.T)
            jumps += [jump] * layer.width
    rows = np.vstack(planes)
    _, totals = clone_totals(
        rows[:, :-1],
        np.vstack(weights),
        Symmetry(scales=True, flips=True),
        shifted=network.head is not None,
        levels=rows[:, -1],
        gains=np.array(jumps, object),
    )
    kept = [index for index, total in totals.items() if total]
    numerators = [totals[index].numerator for index in kept]
    return Kinks(
        rows[kept, :-2], rows[kept, -2], rows[kept, -1], np.array(numerators, object), len(rows)
    )


def _slope_jumps(activation: Activation) -> list[tuple[float, Fraction]]:
    levels = np.array(activation.breakpoints)
    before, after = (activation.derivative(np.nextafter(levels, x)) for x in (-np.inf, np.inf))
    return list(zip(levels, as_fractions(after) - as_fractions(before), strict=True))
