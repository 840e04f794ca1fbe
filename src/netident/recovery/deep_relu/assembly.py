"""From a sketch to a `Network`: choose signs and the slope, then solve for the weights.

Any choice of signs can compute the function, given skip connections. The right one needs none.
"""

from typing import NamedTuple

import numpy as np
from numpy.linalg import lstsq, norm

from netident.activations import IDENTITY, Activation, get_activation
from netident.arrays import Bools, Floats, Ints
from netident.network import INPUT, Layer, Network
from netident.recovery.deep_relu.sketch import Sketch, hinges, with_ones
from netident.recovery.deep_relu.view import View, size

NEGLIGIBLE = 1e-7


class Answers(NamedTuple):
    """Queried points, the function's values, and the misfit that each can be allowed."""

    points: Floats
    values: Floats
    tolerances: Floats

    def misfit(self, predictions: Floats) -> Floats:
        """At each point, in units of its tolerance."""
        return norm(predictions - self.values, axis=1) / self.tolerances

    def regress(self, features: Floats) -> Floats:
        weights = 1 / self.tolerances[:, None]
        return lstsq(features * weights, self.values * weights, rcond=1e-11)[0]


def _unsigned_rows(sketch: Sketch) -> Floats:
    """Each preactivation as a linear function of (inputs, 1, absolute preactivations)."""
    rows = np.hstack([sketch.affine, sketch.bends / 2])
    for level in sketch.levels[1:]:
        rows[level] -= (sketch.bends * sketch.sides / 2)[level] @ rows
    return rows


def _beyond_span(vectors: Floats, rows: Floats) -> Floats:
    """The part of each vector that the rows cannot explain."""
    if not rows.size:
        return vectors
    _, strengths, basis = np.linalg.svd(rows, full_matrices=False)
    basis = basis[strengths > NEGLIGIBLE]
    return vectors - vectors @ basis.T @ basis


def _tilts(rows: Floats, readers: Floats, unreached: Bools, level: Ints, dimension: int) -> Floats:
    """Solve for `t` such that the next layer reads only `|z| + t * z` of this one.

    For a leaky ReLU with a given slope, `t` is the neuron's sign times `(1 + slope) / (1 - slope)`.

    Args:
        readers: The unsigned rows of the next layer.
        unreached: For each reader, the hinges that its surface never crossed.
    """
    columns = dimension + 1 + level
    earlier = np.ones(rows.shape[1], dtype=bool)
    earlier[[dimension, *columns]] = False
    own, outgoing, rest = rows[level][:, earlier], readers[:, columns], readers[:, earlier]
    absolutes = np.eye(rows.shape[1])[dimension + 1 :, earlier]
    complete = ~unreached.any(axis=1)
    # Neurons that are always on add terms of their own, which only mixtures of readers escape.
    stray = _beyond_span(rest[complete], own).T
    mixtures = _beyond_span(np.eye(complete.sum()), stray)
    equations = [(own.T * a, b) for a, b in zip(mixtures @ outgoing[complete], mixtures @ rest[complete], strict=True)]
    for a, b, unknown in zip(outgoing[~complete], rest[~complete], unreached[~complete], strict=True):
        doubtful = np.vstack([rows[unknown][:, earlier], absolutes[unknown]])
        equations.append((_beyond_span(own, doubtful).T * a, _beyond_span(b, doubtful)))
    matrix, targets = (np.concatenate(part) for part in zip(*equations, strict=True))
    return lstsq(matrix, targets, rcond=1e-9)[0]


def _activation(tilts: list[Floats]) -> Activation:
    """The leaky ReLU on which the tilts of some layer agree; otherwise plain ReLU."""
    for layer in tilts:
        tilt = np.median(np.abs(layer))
        if tilt > NEGLIGIBLE and np.sum(np.abs(np.abs(layer) - tilt) < NEGLIGIBLE) > max(1, len(layer) / 2):
            slope = round(float((tilt - 1) / (tilt + 1)), 10)
            return get_activation(f"leaky_relu({slope + 0.0!r})")
    return get_activation("relu")


def _read(sources: dict[int, Floats], targets: Answers, chain: bool) -> tuple[dict[int, Floats], Floats]:
    """Weights and biases that give the targets, from as few of the latest sources as will do."""
    order = list(sources)
    for first in range(len(order) - 1 if chain else 0, -1, -1):
        used = order[first:]
        features = with_ones(np.hstack([sources[source] for source in used]))
        solution = targets.regress(features)
        if targets.misfit(features @ solution).max() < 1:
            break
    ends = np.cumsum([sources[source].shape[1] for source in used])
    *blocks, bias = np.split(solution, ends)
    return {source: block.T for source, block in zip(used, blocks, strict=True)}, bias[0]


def assemble(
    sketch: Sketch,
    unreached: Bools,
    anchors: Floats,
    answers: Answers,
    activation: Activation | None,
    *,
    chain: bool,
) -> Network:
    """A network of the view's coordinates.

    Args:
        unreached: For each neuron, the hinges that its surface never crossed.
        anchors: Points that lie beyond every hinge that was measured.
        chain: Avoid skip connections where the sketch allows it, using the freedom that
            unreached hinges leave. Otherwise keep exactly the sketch's preactivations.
    """
    rows = _unsigned_rows(sketch)
    points = np.vstack([answers.points, anchors])
    values, asked = sketch.values(points), slice(len(answers.points))
    outputs = answers.regress(np.hstack([with_ones(answers.points), np.abs(values[asked])])).T
    outputs /= norm(outputs, axis=1, keepdims=True) + 1e-300
    readers = [(rows[level], unreached[level]) for level in sketch.levels[1:]]
    readers.append((outputs, np.zeros((len(outputs), sketch.count), dtype=bool)))
    depth_of = np.zeros(sketch.count, dtype=int)
    for depth, level in enumerate(sketch.levels):
        depth_of[level] = depth
    tilts = [
        _tilts(rows, reader, unknown & (depth_of <= depth), level, sketch.dimension)
        for depth, (level, (reader, unknown)) in enumerate(zip(sketch.levels, readers))
    ]
    activation = activation or _activation(tilts)
    orientation = np.sign((1 + activation.tails[0].slope) / (1 - activation.tails[0].slope)) or 1.0

    sources, layers = {INPUT: points}, []
    for depth, level in enumerate(sketch.levels):
        weights = {source: np.zeros((len(level), x.shape[1])) for source, x in sources.items()}
        bias = np.zeros(len(level))
        for row, (index, tilt) in enumerate(zip(level, tilts[depth], strict=True)):
            unknown = unreached[index] & (depth_of < depth) & chain
            valid = ~hinges(values, sketch.sides[index])[:, unknown].any(axis=1)
            target = np.copysign(1.0, orientation * tilt) * values[valid, index, None]
            tolerance = max(1e-10, 1e3 * sketch.errors[index]) * size(points[valid])
            blocks, offset = _read(
                {source: x[valid] for source, x in sources.items()},
                Answers(points[valid], target, tolerance),
                chain,
            )
            bias[row] = offset[0]
            for source, block in blocks.items():
                weights[source][row] = block[0]
        weights = {source: block for source, block in weights.items() if block.any()}
        layers.append(Layer(f"fc{depth + 1}", weights, bias, activation))
        sources[depth] = activation(layers[-1].preactivation(sources))
    weights, bias = _read({source: x[asked] for source, x in sources.items()}, answers, chain)
    return Network(sketch.dimension, (*layers, Layer(f"fc{len(layers) + 1}", weights, bias, IDENTITY)))


def lift(network: Network, view: View) -> Network:
    """The same network, reading the function's own inputs."""
    layers = []
    for layer in network.layers:
        weights = {key: view.expand(x) if key == INPUT else x for key, x in layer.weights.items()}
        layers.append(Layer(layer.name, weights, layer.bias, layer.activation))
    return Network(view.search.n_inputs, tuple(layers))
