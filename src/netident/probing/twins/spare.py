"""Twins that hide a kink beyond the points, in a neuron that the points do not need."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, row_batches
from netident.network import INPUT, Layer, Network
from netident.network.moves import PADDING, Connections, tensors_of, with_tensors
from netident.network.parameters import rows_of
from netident.probing.twins.gaps import Task, TwinCandidate
from netident.structure.clones import Symmetry, find_clones

_TRIED_INPUTS, _TRIED_NEURONS = 48, 4
"""Any one that works gives a twin, and each try passes over all the points."""
_MOST_TRIED = 16
"""Neurons in all layers together, since each try costs passes through the whole network."""
_CLEARANCE = 0.05
"""The share of the way from the last point to the witness at which the kink is put."""
_FADED = 1e-6
"""Values that vary by a smaller share of their size leave a kink no room above proved rounding."""
_FAINT = 1e-3
"""Of the outputs' size. A smaller gap convinces few, so larger outgoing weights are tried."""
_LEAST_MARGIN = 1e-6
"""In ranges of the points. The new neuron's weights grow as one over it, and so does rounding."""


def with_idle_neuron(task: Task) -> TwinCandidate | None:
    """Reuse a neuron that nothing reads, that is constant on the points, or that has a clone."""
    for network, layer, neuron in islice(_idle_neurons(task), _MOST_TRIED):
        if task.out_of_time:
            break
        if found := _plant(task, network, layer, neuron):
            return found
    return None


def with_moved_kink(task: Task) -> Iterator[TwinCandidate]:
    """Bring the kink of a neuron that is linear on the points up to them.

    Of two opposite neurons on one hyperplane, one only supplies a linear term, so it is such a
    neuron, with its kink infinitely far away.
    """
    for moved in islice(_moved_kinks(task), _MOST_TRIED):
        if task.out_of_time:
            break
        if task.is_twin(found := task.widest_gap(moved)):
            yield found


def _likeliest_layers(task: Task) -> list[tuple[int, Layer]]:
    """Late ones have the shortest way to the outputs, unless the input has faded before them."""
    preactivations, _ = task.network.trace(task.trial_inputs(task.network))
    varies = [(np.ptp(z, axis=0) > _FADED * np.abs(z).max(axis=0)).any() for z in preactivations]
    return sorted(enumerate(task.network.hidden), key=lambda x: (varies[x[0]], x[0]), reverse=True)


def _moved_kinks(task: Task) -> Iterator[Network]:
    network = task.network
    preactivations, _ = network.trace(task.points)
    for index, layer in _likeliest_layers(task):
        activation = layer.activation
        if not (activation.homogeneous and activation.is_kink):
            continue
        heights = preactivations[index]
        for neuron in np.flatnonzero(heights.min(axis=0) > 0)[:_TRIED_NEURONS]:
            row, outgoing = _row(layer, neuron), _outgoing(network, index, neuron)
            yield _as_linear(network, index, neuron, row, heights[:, neuron], outgoing)
        for copy, keeper, scale in _clones(layer):
            if scale < 0:
                merged = _merge(network, index, copy, keeper, -scale)
                factor = scale * (1 + activation.tails[0].slope)
                outgoing = {k: factor * x for k, x in _outgoing(network, index, copy).items()}
                row = _row(layer, keeper)
                yield _as_linear(merged, index, copy, row, heights[:, keeper], outgoing)


def with_extra_neuron(task: Task) -> TwinCandidate | None:
    """Add a neuron that is off on all points: to the last hidden layer, or a ReLU beside it."""
    network = task.network
    *hidden, output = network.layers
    last = len(hidden) - 1
    if last in output.weights and hidden and _resting_level(hidden[-1].activation) is not None:
        width, layers = hidden[-1].width, tensors_of(network)
        Connections.of(layers, last).reorder(np.append(np.arange(width), PADDING))
        if found := _plant(task, with_tensors(network, layers), last, width):
            return found
    beside = Layer("extra", {INPUT: np.zeros((1, network.n_inputs))}, [0.0], "relu")
    reads = {**output.weights, last + 1: np.zeros((output.width, 1))}
    wider = (*hidden, beside, Layer(output.name, reads, output.bias, output.activation))
    return _plant(task, replace(network, layers=wider), last + 1, 0)


def _resting_level(activation: Activation) -> float | None:
    """The preactivation below which the activation is constant, at least in float64."""
    if activation.tails[0].slope != 0 or not np.isfinite(activation.reach):
        return None
    return min(activation.breakpoints) if activation.piecewise_linear else -activation.reach


def _idle_neurons(task: Task) -> Iterator[tuple[Network, int, int]]:
    """Networks that agree on the points and do not read the given neuron."""
    network = task.network
    _, values = network.trace(task.points)
    for index, layer in _likeliest_layers(task):
        if _resting_level(layer.activation) is None:
            continue
        idle = np.ptp(values[index], axis=0) == 0
        readers = [x.weights[index] for x in network.layers if index in x.weights]
        idle |= ~np.vstack([np.zeros(layer.width), *readers]).any(axis=0)
        for neuron in np.flatnonzero(idle)[:_TRIED_NEURONS]:
            outgoing = _outgoing(network, index, neuron)
            silent = {reader: 0 * column for reader, column in outgoing.items()}
            shifts = {reader: x * values[index][0, neuron] for reader, x in outgoing.items()}
            yield _rewire(network, index, neuron, None, silent, shifts), index, neuron
        for copy, keeper, scale in _clones(layer):
            if scale > 0:
                yield _merge(network, index, copy, keeper, scale), index, copy


def _plant(task: Task, network: Network, index: int, neuron: int) -> TwinCandidate | None:
    """Make an unread neuron rest on all points and fire at a witness, then have it read."""
    layer = network.layers[index]
    level = _resting_level(layer.activation)
    places = task.trial_inputs(network)
    _, at_places = network.trace(places)
    preactivations, at_points = network.trace(task.points)
    if level is None or not layer.weights:
        return None
    beyond, seen = (np.hstack([x[s] for s in layer.weights]) for x in (at_places, at_points))
    centre = seen.mean(axis=0)
    units = np.maximum(np.ptp(np.vstack([seen, beyond]), axis=0), 1e-100)
    tried = np.argsort(-np.linalg.norm((beyond - centre) / units, axis=1))
    tried = np.append(tried[:_TRIED_INPUTS], task.rng.choice(tried, _TRIED_INPUTS))
    normals = (beyond[tried] - centre) / units**2
    batches = row_batches(len(seen), len(normals))
    edges = np.max([(seen[batch] @ normals.T).max(axis=0) for batch in batches], axis=0)
    margins = (beyond[tried] * normals).sum(axis=1) - edges
    best = int(margins.argmax())
    if margins[best] < _LEAST_MARGIN:
        return None
    gain = (1 - level) / margins[best] / (1 - _CLEARANCE)
    bias = level - gain * (edges[best] + _CLEARANCE * margins[best])
    row = np.append(gain * normals[best], bias)

    outgoing = {}
    for reader, column in _outgoing(network, index, neuron).items():
        size = 2 * np.abs(preactivations[reader]).max() or 1.0
        outgoing[reader] = size * task.rng.uniform(0.5, 1) * (-1.0) ** np.arange(len(column))
    resting = layer.activation.tails[0].intercept

    def read_with(factor: float) -> TwinCandidate | None:
        columns = {reader: factor * column for reader, column in outgoing.items()}
        shifts = {reader: -resting * column for reader, column in columns.items()}
        planted = _rewire(network, index, neuron, row, columns, shifts)
        found = task.widest_gap(planted, places[tried[best]])
        return found if task.is_twin(found) else None

    for sign in (1, -1):
        if found := read_with(sign):
            fading = found.gap / (np.abs(task.outputs).max() or 1.0)
            louder = read_with(sign / fading) if fading < _FAINT else None
            return louder if louder and louder.gap > found.gap else found
    return None


def _as_linear(
    network: Network,
    index: int,
    neuron: int,
    row: Floats,
    heights: Floats,
    outgoing: dict[int, Floats],
) -> Network:
    """Have a neuron supply `outgoing * heights` on the points, and bend just beyond them."""
    clearance = _CLEARANCE * (np.ptp(heights) or np.abs(heights).max() or 1.0)
    lift = clearance - heights.min()
    shifts = {reader: -lift * column for reader, column in outgoing.items()}
    lifted = np.append(row[:-1], row[-1] + lift)
    return _rewire(network, index, neuron, lifted, outgoing, shifts)


def _clones(layer: Layer) -> list[tuple[int, int, float]]:
    """A few (copy, keeper, scale), in a layer whose neurons can be rescaled."""
    if not (layer.activation.homogeneous and layer.width):
        return []
    rows = rows_of(layer)
    clones = find_clones(rows, Symmetry(scales=True, flips=True), 2.0**-52 * np.abs(rows))
    return [(x, clones.keeper[x], clones.scale[x]) for x in clones.copies[:_TRIED_NEURONS]]


def _row(layer: Layer, neuron: int) -> Floats:
    return np.concatenate([*(x[neuron] for x in layer.weights.values()), layer.bias[[neuron]]])


def _outgoing(network: Network, index: int, neuron: int) -> dict[int, Floats]:
    """By reading layer, the weights out of a neuron."""
    readers = enumerate(network.layers)
    return {k: layer.weights[index][:, neuron] for k, layer in readers if index in layer.weights}


def _merge(network: Network, index: int, copy: int, keeper: int, factor: float) -> Network:
    """Move the outgoing weights of `copy`, times `factor`, onto `keeper`."""
    layers = tensors_of(network)
    Connections.of(layers, index).merge(copy, keeper, factor)
    return with_tensors(network, layers)


def _rewire(
    network: Network,
    index: int,
    neuron: int,
    row: Floats | None,
    outgoing: dict[int, Floats],
    shifts: dict[int, Floats],
) -> Network:
    """Set a neuron's incoming `row` (None keeps it) and outgoing weights; shift its readers."""
    layers = list(network.layers)
    if row is not None:
        layer = layers[index]
        blocks, bias, start = {s: x.copy() for s, x in layer.weights.items()}, layer.bias.copy(), 0
        for block in blocks.values():
            block[neuron] = row[start : start + block.shape[1]]
            start += block.shape[1]
        bias[neuron] = row[-1]
        layers[index] = Layer(layer.name, blocks, bias, layer.activation)
    for reader, column in outgoing.items():
        layer = layers[reader]
        block = layer.weights[index].copy()
        block[:, neuron] = column
        blocks = {**layer.weights, index: block}
        layers[reader] = Layer(layer.name, blocks, layer.bias + shifts[reader], layer.activation)
    return replace(network, layers=tuple(layers))
