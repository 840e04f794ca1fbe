"""From a sketch to a `Network`.

With skip connections, any signs and any slope can compute the function. The right ones need none,
except to stand for neurons that never switch.
"""

from collections.abc import Iterator

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats, Ints
from netident.network import INPUT, Layer, Network
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.signs import Readers, beyond_span, orient
from netident.recovery.deep_relu.sketch import Sketch, with_ones
from netident.recovery.deep_relu.view import View, size


def with_skips(sketch: Sketch, answers: Answers, activation: Activation) -> Network:
    """The sketch as it stands, with the readout that suits the answers best."""
    slope, dimension = activation.tails[0].slope, sketch.dimension
    # Each row is a preactivation in terms of (inputs, 1, activations).
    rows = np.hstack([sketch.affine, sketch.bends / (1 - slope)])
    linear = sketch.bends * ((sketch.sides > 0) + slope / (1 - slope))
    for level in sketch.levels[1:]:
        rows[level] -= linear[level] @ rows
    features = np.hstack([with_ones(answers.points), activation(sketch.values(answers.points))])
    blocks = [*(rows[level] for level in sketch.levels), answers.regress(features).T]
    layers = []
    for depth, block in enumerate(blocks):
        weights = {k: block[:, dimension + 1 + x] for k, x in enumerate(sketch.levels[:depth])}
        weights[INPUT] = block[:, :dimension]
        kind = activation if depth < len(sketch.levels) else "identity"
        layers.append(Layer(f"fc{depth + 1}", weights, block[:, dimension], kind))
    return Network(dimension, tuple(layers))


def layered(
    sketch: Sketch,
    unreached: Bools,
    kinks: Floats,
    answers: Answers,
    activation: Activation | None,
) -> Network:
    """The same function with as few skips as could be found. It has to be checked again.

    A neuron of the sketch is only known on the near side of the hinges that it never crossed.
    So each layer is solved anew from the one before, on the points where it is known.

    Args:
        unreached: For each neuron, those hinges.
        kinks: Points that lie beyond every hinge that was measured.
    """
    points = np.vstack([answers.points, kinks])
    values, asked = sketch.values(points), np.arange(len(answers.points))

    def targets(depth: int) -> Iterator[tuple[Ints, Ints, Answers]]:
        """The layer's neurons in groups, each with its rows of `points` and its values there."""
        if depth == len(sketch.levels):
            yield np.arange(answers.values.shape[1]), asked, answers
            return
        level = sketch.levels[depth]
        near_sides = unreached[level] * sketch.sides[level]
        for sides in np.unique(near_sides, axis=0):
            members = np.flatnonzero((near_sides == sides).all(axis=1))
            violations = (values * sides < 0).sum(axis=1)
            rows = np.flatnonzero(violations == violations.min())
            tolerance = max(1e-9, 1e3 * sketch.errors[level[members]].max()) * size(points[rows])
            known = values[np.ix_(rows, level[members])]
            yield members, rows, Answers(points[rows], known, tolerance)

    sources, layers = {INPUT: points}, []
    for depth in range(len(sketch.levels) + 1):
        layer = _solve_layer(f"fc{depth + 1}", sources, list(targets(depth)))
        if depth < len(sketch.levels):
            unsigned = layer.preactivation(sources)
            earlier = with_ones(np.hstack(list(sources.values())))
            groups = [_readers(unsigned[x], earlier[x], y) for _, x, y in targets(depth + 1)]
            signs, activation = orient(groups, activation)
            weights = {source: signs[:, None] * x for source, x in layer.weights.items()}
            layer = Layer(layer.name, weights, signs * layer.bias, activation)
            sources[depth] = activation(signs * unsigned)
        layers.append(layer)
    return Network(sketch.dimension, tuple(layers))


def _solve_layer(
    name: str, sources: dict[int, Floats], groups: list[tuple[Ints, Ints, Answers]]
) -> Layer:
    """An affine layer that gives the targets, from as few of the latest sources as will do."""
    width = sum(len(members) for members, *_ in groups)
    weights: dict[int, Floats] = {}
    bias = np.zeros(width)
    for members, rows, targets in groups:
        for count in range(1, len(sources) + 1):
            used = {source: sources[source][rows] for source in list(sources)[-count:]}
            features = with_ones(np.hstack(list(used.values())))
            solution = targets.regress(features)
            if targets.misfit(features @ solution).max() < 1:
                break
        *blocks, (bias[members],) = np.split(
            solution, np.cumsum([x.shape[1] for x in used.values()])
        )
        for source, block in zip(used, blocks, strict=True):
            weights.setdefault(source, np.zeros((width, len(block))))[members] = block.T
    return Layer(name, weights, bias)


def _readers(preactivations: Floats, earlier: Floats, targets: Answers) -> Readers:
    """Split what some neurons read of a layer into its absolute values and a remainder."""
    switches = (preactivations > 0).any(axis=0) & (preactivations < 0).any(axis=0)
    absolutes = np.abs(preactivations) * switches
    outgoing = targets.regress(np.hstack([absolutes, earlier]))[: absolutes.shape[1]]
    remainders = targets.values - absolutes @ outgoing
    scale = 1 / (size(targets.points)[:, None] * np.sqrt(len(earlier)))
    # A neuron that keeps one sign on these points may be read in any amount.
    free = with_ones(preactivations[:, ~switches]) * scale
    return Readers(
        beyond_span(preactivations * scale, free), outgoing, beyond_span(remainders * scale, free)
    )


def lift(network: Network, view: View) -> Network:
    """The same network in the search's coordinates."""
    layers = []
    for layer in network.layers:
        weights = {key: view.expand(x) if key == INPUT else x for key, x in layer.weights.items()}
        layers.append(Layer(layer.name, weights, layer.bias, layer.activation))
    return Network(view.search.n_inputs, tuple(layers))
