"""Whether two separate surfaces belong to one neuron.

A neuron's surface can fall into components, or pass through a region where no kink shows. Each part
fixes the neuron's weights up to the bends that it never crossed. So two parts are one neuron's if
their weights are proportional beyond the span of those bends. Nothing here asks the oracle.
"""

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats
from netident.numerics.steady_svd import steady_svd
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.view import View, size
from netident.recovery.hinges import Hinges

AGREEING = 3
"""Weights that must be left to compare. Any one is proportional to another, and two by chance."""
MARGIN = 30.0, 2.0
"""On the error of the weights, for exact answers and coarse ones. A false match costs one trace."""
CLEAR = 30.0
"""Times that error: what is left of a row must be this large to have a direction."""


def other_part(view: View, partial: PartialNetwork, neuron: TracedNeuron) -> int | None:
    """The index of a known neuron of which this one seems to be a further part."""
    # A crossing this deep, over the size of the point, gives a bend to about as much.
    tolerance = float(np.sqrt(view.slack)) * view.choose(MARGIN)
    nearby = (np.abs(partial.level_of - neuron.level) <= 1) & (partial.level_of > 0)
    for index in np.flatnonzero(nearby):
        pair = neuron, partial.neurons[index]
        if not any(len(x.open) for x in pair):
            continue
        count = int(np.sum(partial.level_of < max(x.level for x in pair)))
        rows = np.stack([partial.row(x)[: partial.hinges.first + count] for x in pair])
        if not _may_agree(partial, pair, rows[:, partial.hinges.first :], tolerance):
            continue
        hinges = partial.hinges.below(max(x.level for x in pair))
        free = [_open_directions(hinges, _sides(hinges, x, tolerance)) for x in pair]
        _, strengths, axes = steady_svd(np.vstack(free), full=True)
        fixed = axes[np.sum(strengths > tolerance) :]
        left = rows @ fixed.T
        clear = (norm(left, axis=1) > CLEAR * tolerance * norm(rows, axis=1)).all()
        if clear and _sine(*left) < tolerance and _freedom(hinges, fixed, tolerance) >= AGREEING:
            return int(index)
    return None


def _freedom(hinges: Hinges, fixed: Floats, tolerance: float) -> int:
    """In how many of the fixed directions the readers of the last level can differ.

    Where only one of its neurons is on, all its readers are alike, whatever their weights.
    """
    last, units = hinges.levels[-1], np.eye(hinges.first + hinges.count)
    inputs = [units[[hinges.dimension]], units[hinges.first + last.start :], hinges.weights[last]]
    rows = np.vstack(inputs)
    rows /= norm(rows, axis=1, keepdims=True) + 1e-300
    return int(np.linalg.matrix_rank(rows @ fixed.T, CLEAR * tolerance))


def _may_agree(
    partial: PartialNetwork, pair: tuple[TracedNeuron, ...], bends: Floats, tolerance: float
) -> bool:
    """A quick first test. No open bend changes a weight on the last level."""
    keys, levels = (x[: bends.shape[1]] for x in (partial.keys, partial.level_of))
    shared = (levels == levels[-1]) & ~np.isin(keys, np.concatenate([x.open for x in pair]))
    shared &= bends.all(axis=0)
    if shared.sum() < AGREEING:
        return True
    # Some were barely crossed, so only most need agree.
    ratios = np.sort(bends[0, shared] / bends[1, shared])
    middle = ratios[len(ratios) // 2]
    return bool(np.mean(np.abs(ratios - middle) < CLEAR * tolerance * abs(middle)) >= 1 / 2)


def _sides(hinges: Hinges, neuron: TracedNeuron, margin: float) -> Floats:
    """For each known neuron, 1 or -1 if the kinks keep to one side of it or nearly so; else 0."""
    points = neuron.evidence.points
    heights = hinges.evaluate(points)[0] / size(points)[:, None]
    return np.where(heights.min(axis=0) > -margin, 1.0, -1.0 * (heights.max(axis=0) < margin))


def _open_directions(hinges: Hinges, sides: Floats) -> Floats:
    """The changes of weights that make no difference on those sides."""
    one_sided: Bools = sides != 0
    units = np.eye(hinges.count, hinges.first + hinges.count, hinges.first)
    # relu(-z) is relu(z) - z.
    return (units - (sides > 0)[:, None] * hinges.weights)[one_sided]


def _sine(first: Floats, second: Floats) -> float:
    first, second = (x / (norm(x) + 1e-300) for x in (first, second))
    return float(norm(first - (first @ second) * second))
