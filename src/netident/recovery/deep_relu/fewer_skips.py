"""A network with fewer skips, which computes about the same. Nothing here asks the oracle.

Skips may stand in for the sign of an ill-traced neuron, or for a rare neuron's weights, since few
others are on where it is. They leave that one more weights than its few answers can fix.
"""

from dataclasses import replace

import numpy as np

from netident.arrays import Bools, Floats, with_ones
from netident.network import INPUT, Layer, Network
from netident.network.parameters import features_of, rows_of, with_rows
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.neuron_fit import with_ridge

HINGE_STEPS = 15
"""The set of points at which a fitted neuron is on mostly settles within a few."""
UNEXPLAINED = 3e-3
"""Of a layer's values. Tracing leaves less, and a neuron that is always on far more."""


def as_chain(network: Network) -> Network:
    """Without skips, and with those neurons turned around that best make up for them."""
    blocks = [{k: x.copy() for k, x in layer.weights.items()} for layer in network.layers]
    biases = [layer.bias.copy() for layer in network.layers]
    for index, layer in enumerate(network.hidden):
        if (skip := blocks[index + 1].get(index - 1)) is None:
            continue
        # g(z) = g(-z) + gain * z
        gain = 1 + layer.activation.tails[0].slope
        terms = gain * np.einsum("on,ni->oin", blocks[index + 1][index], blocks[index][index - 1])
        turned = np.linalg.lstsq(terms.reshape(skip.size, -1), -skip.ravel())[0] > 0.5
        for reader, bias in zip(blocks, biases, strict=True):
            if index in reader:
                outgoing = gain * reader[index] * turned
                bias += outgoing @ biases[index]
                for source, block in blocks[index].items():
                    reader[source] = reader.get(source, 0.0) + outgoing @ block
        for rows in (*blocks[index].values(), biases[index]):
            rows[turned] *= -1
    layers = (
        Layer(layer.name, {index - 1: blocks[index][index - 1]}, biases[index], layer.activation)
        for index, layer in enumerate(network.layers)
    )
    return Network(network.n_inputs, tuple(layers))


def needed_reaches(network: Network, answers: Answers) -> list[int]:
    """For each hidden layer, how many of the layers before it most of its neurons read."""
    (preactivations, values), reaches = network.trace(answers.points), []
    scale = 1 / answers.tolerances[:, None]
    for index, layer in enumerate(network.hidden):
        heights, reach = preactivations[index] * scale, 1
        while reach < index - min(layer.weights):
            read = with_ones(np.hstack([values[k] for k in range(index - reach, index)])) * scale
            left = heights - read @ np.linalg.lstsq(read, heights)[0]
            if np.median(np.abs(left).mean(axis=0) / np.abs(heights).mean(axis=0)) < UNEXPLAINED:
                break
            reach += 1
        reaches.append(reach)
    return reaches


def with_reaches(network: Network, answers: Answers, reaches: list[int]) -> Network:
    """Each layer reads this many before it. A neuron that read more is fitted to its output."""
    preactivations, values = network.trace(answers.points)[0], {INPUT: answers.points}
    scale, layers = 1 / answers.tolerances[:, None], list[Layer]()
    for index, (layer, reach) in enumerate(zip(network.layers, reaches, strict=True)):
        read = range(max(INPUT, index - reach), index)
        blocks = {k: layer.weights.get(k, np.zeros((layer.width, len(values[k].T)))) for k in read}
        shorter = replace(layer, weights=blocks)
        rows, features = rows_of(shorter), features_of(shorter, values)
        if layer is network.output:
            rows = answers.regress(features).T
        else:
            # A skip past a layer lets its neurons face either way, and only their rare sides are
            # known. Its readers make up for turning them, so each of those is fitted anew.
            may_turn, lost = reaches[index + 1] > reach, np.full(layer.width, reach > 1)
            for source in layer.weights.keys() - read:
                lost |= layer.weights[source].any(axis=1)
            for neuron in np.flatnonzero(lost):
                heights = preactivations[index][:, neuron] * scale[:, 0]
                heights = -heights if may_turn and np.median(heights) > 0 else heights
                seen = (heights > 0) | bool(layer.activation.tails[0].slope)
                rows[neuron] = _hinge_row(features * scale, heights, seen)
        layers.append(with_rows(shorter, rows))
        values[index] = layer.activation(features @ rows.T)
    return Network(network.n_inputs, tuple(layers))


def _hinge_row(features: Floats, heights: Floats, seen: Bools) -> Floats:
    """Weights that give the heights that are seen, and none above zero in place of the others."""
    counted, row = seen, np.linalg.solve(with_ridge(features.T @ features), heights @ features)
    for _ in range(HINGE_STEPS):
        read, left = features[counted], (heights * seen - features @ row)[counted]
        row = row + np.linalg.solve(with_ridge(read.T @ read), left @ read)
        before, counted = counted, seen | (features @ row > 0)
        if (counted == before).all():
            break
    return np.asarray(row, dtype=np.float64)
