"""Skips as neurons that are always on. Nothing here asks the oracle.

That is how a trained network has them. Each layer then reads the one before alone, so a neuron has
few weights, and a few answers fix them.
"""

from collections.abc import Sequence

import numpy as np

from netident.activations import Activation, get_activation
from netident.arrays import Floats, with_ones
from netident.network import INPUT, Layer, Network
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.rows import principal_axes
from netident.recovery.deep_relu.view import size

HEADROOM = 2.0
"""The least value of a neuron that is always on, over its range, at the points known."""
SWEEPS = 3
"""Over a layer's neurons, each of which is turned if that leaves less unexplained."""


def with_always_on(
    partial: PartialNetwork, answers: Answers, negligible: float, *, bounded: bool
) -> Network:
    """The same ReLU network from exact answers, with as few more neurons as turning others leaves.

    Args:
        negligible: Of a neuron's values. What its layer leaves unexplained below this is dropped.
        bounded: Whether there is a box. Without one, each such neuron is a pair of opposite ones.
    """
    hinges = partial.hinges
    points = np.vstack([answers.points, *(x.evidence.points for x in partial.neurons)])
    features = hinges.evaluate(points)[1] / size(points)[:, None]
    needed = answers.regress(hinges.evaluate(answers.points)[1]).T
    heights, constant = list[tuple[Floats, Floats]](), features[:, [hinges.first - 1]]
    for level in reversed(hinges.levels):
        known, own = hinges.first + level.start, hinges.weights[level]
        varying = features[:, :known] - constant @ np.linalg.lstsq(constant, features[:, :known])[0]
        metric = np.asarray(np.linalg.qr(varying, mode="r")).T / np.sqrt(len(points))
        needed = needed / (np.std(features @ needed.T, axis=0)[:, None] + 1e-300)
        outgoing = needed[:, known : known + len(own)]
        # relu(-z) is relu(z) - z.
        turned = _turned(needed[:, :known] @ metric, outgoing, own[:, :known] @ metric, negligible)
        left = (needed + outgoing * turned @ own)[:, :known]
        strengths, mixtures = principal_axes((left @ metric).T)
        always_on = mixtures[: np.sum(strengths > negligible)] @ left
        always_on = np.pad(always_on, [(0, 0), (0, len(own.T) - known)])
        own = np.where(turned[:, None], -own, own)
        heights.insert(0, (features @ own.T, features @ always_on.T))
        needed = np.vstack([own, always_on])
    return as_layers(points, heights, answers, get_activation("relu"), bounded=bounded)


def _turned(passed: Floats, outgoing: Floats, own: Floats, negligible: float) -> Floats:
    """Each neuron that faces the wrong way adds one to the rank of what is passed around it."""

    def rank(turned: Floats) -> float:
        strengths = principal_axes(passed + outgoing * turned @ own)[0]
        return float(np.log1p(strengths / negligible).sum())

    # Where all are right and none is always on, least squares finds them.
    terms = np.einsum("rn,nf->rfn", outgoing, own).reshape(passed.size, -1)
    turned = np.linalg.lstsq(terms, -passed.ravel())[0] > 1 / 2
    for flip in np.tile(np.eye(len(own), dtype=bool), (SWEEPS, 1)):
        turned = min(turned, turned ^ flip, key=rank)
    return turned


def as_layers(
    points: Floats,
    heights: Sequence[tuple[Floats, Floats]],
    answers: Answers,
    activation: Activation,
    *,
    bounded: bool,
) -> Network:
    """Neurons that are always on come last in each layer. Only the outputs have a skip.

    Args:
        points: Those of the answers come first.
        heights: For each layer, over the size of each point: the preactivations of the neurons that
            switch, and of the others but for their biases.
    """
    layers, values, sizes = list[Layer](), {INPUT: points}, size(points)[:, None]
    for index, (traced, always_on) in enumerate(heights):
        if bounded:
            always_on = always_on * sizes
            always_on = (always_on - always_on.min(0) + HEADROOM * np.ptp(always_on, 0)) / sizes
        else:
            # No bias keeps a neuron on at every distance, but z is relu(z) - relu(-z).
            always_on = np.hstack([always_on, -always_on])
        read = with_ones(values[index - 1])
        weights = np.linalg.lstsq(read / sizes, np.hstack([traced, always_on]))[0].T
        sources = {index - 1: weights[:, :-1]}
        layers.append(Layer(f"fc{index + 1}", sources, weights[:, -1], activation))
        values[index] = activation(read @ weights.T)
    last = len(layers) - 1
    read = with_ones(np.hstack([values[last - 1], values[last]]))[: len(answers.points)]
    weights = answers.regress(read).T
    sources = dict(enumerate(np.hsplit(weights[:, :-1], [len(values[last - 1].T)]), last - 1))
    return Network(len(points.T), (*layers, Layer(f"fc{last + 2}", sources, weights[:, -1])))
