"""Where to cut a branch in two: across an input, or at a neuron's bend. Any cut is sound."""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT
from netident.network.relaxation.joint import times, unrounded
from netident.network.relaxation.planes import is_bent, is_piecewise_linear, kinks_of
from netident.network.relaxation.relaxed import RelaxedNetwork
from netident.network.relaxation.slopes import SlopeOptimiser

FEW_INPUTS = 16
"""Halving one input among more than these narrows the neurons' bounds too little to matter."""


class Cut(NamedTuple):
    """Column `column` of a branch's bounds gets `value` as its low (side 0) or high (side 1)."""

    column: int
    value: float
    side: int = 0


def choose_cuts(relaxed: RelaxedNetwork, optimiser: SlopeOptimiser) -> list[Cut | None]:
    """For each box, the cut that promises most. None if there is nothing left to cut."""
    joint, rows = relaxed.joint, np.arange(len(relaxed.bounds))
    slack = dict(optimiser.slack())
    low, high = relaxed.bounds[:, 0], relaxed.bounds[:, 1]
    values, gains = low / 2 + high / 2, np.zeros_like(low)
    for index, own in slack.items():
        _credit_neurons(relaxed, index, own, gains)
        values[:, joint.layers[index].columns] = _bends(relaxed, index)
    can_cut = (low < values) & (values < high)
    gains[~can_cut] = 0.0
    varying = can_cut[:, joint.inputs].sum(axis=1, keepdims=True)
    if (varying <= FEW_INPUTS).any() or not gains.any(axis=1).all():
        inputs, shares = _blame_inputs(relaxed, slack)
        # The fewer the inputs, the more a cut across one also narrows every later neuron.
        favour = np.square(FEW_INPUTS / np.maximum(varying, 1))
        gains[rows[:, None], joint.inputs.start + inputs] = favour * shares
    columns = np.where(can_cut, gains, 0.0).argmax(axis=1)
    return [
        Cut(int(column), float(values[row, column]))
        if can_cut[row, column] and gains[row, column] > 0
        else None
        for row, column in enumerate(columns)
    ]


def _credit_neurons(relaxed: RelaxedNetwork, index: int, slack: Floats, gains: Floats) -> None:
    """For a convex `g`, `g(z) - g(y)` lies between `g'(y) * (z - y)` and `g'(z) * (z - y)`. So the
    bound from above needs the neuron cut, and the bound from below its partner.
    """
    layer, follows = relaxed.joint.layers[index], relaxed.layers[index].follows
    if follows is None or layer.partners is None:
        gains[:, layer.columns] += np.abs(slack)
        return
    partners, g = layer.partners, unrounded(layer.activation)
    theirs = relaxed.joint.layers[partners.layer]
    is_own = is_bent(layer.activation, relaxed.sums(index)) & g.piecewise_linear
    is_own &= slack * (g.tails[1].slope - g.tails[0].slope) > 0
    passed = (relaxed.layers[index].best[0, -1] > 0) & ~is_own & relaxed.bent_partners(layer)
    gains[:, layer.columns] += np.abs(slack) * ~passed
    gains[:, theirs.columns] += partners.scatter(np.abs(slack) * passed)


def _bends(relaxed: RelaxedNetwork, index: int) -> Floats:
    """Where to cut each neuron: at its first kink inside its bounds, or in the middle."""
    activation, (low, high) = relaxed.joint.layers[index].activation, relaxed.sums(index)
    values = low if is_piecewise_linear(activation) else low / 2 + high / 2
    for kink in reversed(kinks_of(activation)):
        values = np.where((low < kink) & (kink < high), kink, values)
    return values


def _blame_inputs(relaxed: RelaxedNetwork, slack: dict[int, Floats]) -> tuple[Ints, Floats]:
    """The widest inputs of each box, and their shares in the neurons' slack."""
    low, high = relaxed.values[INPUT]
    radius = high / 2 - low / 2
    inputs = np.argsort(-radius, axis=1, kind="stable")[:, :FEW_INPUTS]
    moves = {INPUT: (inputs[:, :, None] == np.arange(low.shape[1])) * radius[:, None]}
    widths = np.take_along_axis(radius, inputs, axis=1)
    # Where no neuron is to blame, as for a softmax or a quantiser, the widest input is cut.
    blame = 2.0**-900 * np.nan_to_num(widths / widths[:, :1])
    for index, layer in enumerate(relaxed.joint.layers[: max(slack, default=-1) + 1]):
        move = np.zeros((*inputs.shape, len(layer.bias)))
        for source, block in layer.weights.items():
            move += times(moves[source], block.T)
        if index in slack:
            shares = np.abs(move) / np.abs(move).sum(axis=1, keepdims=True)
            blame += np.nan_to_num(np.vecdot(np.nan_to_num(shares), np.abs(slack[index])[:, None]))
        z, y = relaxed.sums(index), relaxed.values[index]
        moves[index] = (
            move * np.nan_to_num((y.high - y.low) / (z.high - z.low), posinf=0.0)[:, None]
        )
    return inputs, blame
