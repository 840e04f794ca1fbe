"""Whether a file's own arithmetic can overflow on the inputs asked about."""

from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.box.cuts import FEW_INPUTS
from netident.network import INPUT, Box, Layer, Network, Precision, as_box
from netident.network.derivatives import backpropagate
from netident.network.intervals import Interval, interval_bounds, value_bounds
from netident.network.network import apply_head
from netident.network.relaxation.tightening import linear_bounds
from netident.network.storage import FLOAT16, FLOAT64, LARGEST

ROUNDING_AT_THE_LIMIT = 1 + 2.0**-6
"""The file's own rounding may carry a value this far across the end of its type's range."""
_FOLDING = 2
"""A folded layer's sums are not quite the file's, so they must pass the range by this factor."""
_NEURONS, _JUMPS = 8, 4
"""Per layer, the neurons that are pushed to their extremes, and the corners tried for each."""
_MOST_PARTS, _SPLITTING_WORK = 512, 1 << 32
"""The second is in neurons times weights. Either takes about a second."""
_SPLIT_BOXES: WeakKeyDictionary[Network, dict[bytes, Precision | None]] = WeakKeyDictionary()
"""One comparison asks the same question several times."""


def may_overflow(network: Network, box: Box | None) -> Precision | None:
    """The type that may overflow. On a box that must be ruled out by bounds.

    Every type overflows somewhere, so without a box only inputs of size one are searched.
    """
    types = {
        dtype
        for layer in network.layers
        for dtype in (layer.arithmetic.sums, *layer.arithmetic.reads.values())
    } - {None, FLOAT64}
    if not types:
        return None
    region = box or as_box((-1, 1), network.n_inputs)
    with np.errstate(all="ignore"):
        is_direct = not any(layer.arithmetic.stages for layer in network.layers)
        is_direct &= _type_of_logarithms(network) is None
        if is_direct and _norm_bound(network, region) < min(LARGEST[x] for x in types if x) / 2:
            return None
        if _exceeded(network, region, interval_bounds(network, region)) is None:
            return None
        if box is not None and _exceeded(network, box, linear_bounds(network, box)) is None:
            return None
        points = suspects(network, region)
        at_points = [Interval(z, z) for z in network.trace(points)[0]]
        found = _exceeded(network, Box(points, points), at_points)
        if found or box is None:
            return found
        known, key = _SPLIT_BOXES.setdefault(network, {}), np.array(box).tobytes()
        if key not in known:
            known[key] = _exceeded_in_a_part(network, box)
        return known[key]


def _exceeded_in_a_part(network: Network, box: Box) -> Precision | None:
    """A deep network's bounds on a wide box can be a hundred times its values. Halving helps."""
    work = sum(network.widths) * network.n_parameters + 1
    left = min(_MOST_PARTS, _SPLITTING_WORK // work) * (np.count_nonzero(box.radius) <= FEW_INPUTS)
    pull = sum(np.abs(x.weights[INPUT]).sum(axis=0) for x in network.layers if INPUT in x.weights)
    parts = [box]
    while parts:
        part = parts.pop()
        if (dtype := _exceeded(network, part, linear_bounds(network, part))) is not None:
            if (left := left - 2) < 0:
                return dtype
            parts += part.halves(int(np.argmax(pull * part.radius)))
    return None


def _norm_bound(network: Network, box: Box) -> float:
    """A crude bound on every value, which nearly always settles float32 at no cost."""
    norms = {INPUT: float(np.linalg.norm(np.abs(box).max(axis=0)))}
    for index, layer in enumerate(network.layers):
        sums = (np.linalg.norm(block) * norms[source] for source, block in layer.weights.items())
        total = sum(sums, np.linalg.norm(layer.bias))
        at_zero = abs(float(layer.activation(np.zeros(1))[0])) * layer.width
        norms[index] = float(max(1.0, layer.activation.lipschitz) * total + at_zero)
    return sum(norms.values())


def _exceeded(network: Network, box: Box, bounds: Sequence[Interval]) -> Precision | None:
    values = value_bounds(network, box, bounds)
    for layer, sums in zip(network.layers, bounds, strict=True):
        for sizes, dtype in _held(layer, sums, values):
            if dtype != FLOAT64 and not (sizes * ROUNDING_AT_THE_LIMIT <= LARGEST[dtype]).all():
                return dtype
    if (own := _type_of_logarithms(network)) is not None:
        low, high = values[len(network.hidden)]
        if not (
            (high.max(axis=-1) - low.min(axis=-1)) * ROUNDING_AT_THE_LIMIT <= LARGEST[own]
        ).all():
            return own
    return None


def _type_of_logarithms(network: Network) -> Precision | None:
    """A log-softmax reaches the distance between two logits, which is up to twice their size."""
    arithmetic = network.output.arithmetic
    is_half = FLOAT16 in (arithmetic.sums, arithmetic.cast) and network.head == "log_softmax"
    return FLOAT16 if is_half else None


def _held(
    layer: Layer, sums: Interval, values: Mapping[int, Interval]
) -> Iterator[tuple[Floats, Precision]]:
    """Bounds on the magnitudes of all that the file holds on the way to a layer's sums."""
    for source, dtype in layer.arithmetic.reads.items():
        yield values[source].magnitude, dtype
    for weights, offset, dtype in layer.arithmetic.stages:
        centre, radius = offset, 0.0
        for source, block in weights.items():
            low, high = values[source]
            centre = centre + (block @ (low / 2 + high / 2).T).T
            radius = radius + (abs(block) @ (high / 2 - low / 2).T).T
        yield np.abs(centre) + radius, dtype
    if layer.arithmetic.sums is not None:
        yield sums.magnitude, layer.arithmetic.sums


def suspects(network: Network, box: Box) -> Floats:
    """Corners of the box at which values are large: its ends, and some for each layer."""
    points = [np.stack([box.low, box.high, box.centre])]
    for index, interval in enumerate(interval_bounds(network, box)):
        neurons = np.argsort(-interval.magnitude)[:_NEURONS]
        seed = np.zeros((2 * len(neurons), len(interval.low)))
        seed[np.arange(len(seed)), np.tile(neurons, 2)] = np.repeat([1.0, -1.0], len(neurons))
        upstream = Network(network.n_inputs, network.layers[: index + 1])
        corners = box.sample(len(seed), np.random.default_rng(index))
        for _ in range(_JUMPS if index else 1):
            slopes = backpropagate(upstream, upstream.trace(corners)[0], index, seed)[INPUT]
            corners = np.where(slopes > 0, box.high, np.where(slopes < 0, box.low, corners))
            points.append(corners)
    return np.vstack(points)


def outputs_with_overflow(network: Network, points: Floats) -> tuple[Floats, Floats]:
    """The outputs when each value that is certain to overflow becomes infinite, as in IEEE 754.

    Also, for each point, the largest share of its type's range that any value takes up.
    """
    values, loads = {INPUT: points}, np.zeros(len(points))
    for index, layer in enumerate(network.layers):
        read = dict(values)
        for source, dtype in layer.arithmetic.reads.items():
            is_used = layer.weights[source].any(axis=0)
            read[source] = _saturated(
                np.where(is_used, values[source], 0.0), dtype, ROUNDING_AT_THE_LIMIT
            )
        sums = layer.preactivation(read)
        exact = {source: Interval(value, value) for source, value in values.items()}
        for sizes, dtype in _held(layer, Interval(sums, sums), exact):
            sizes = np.broadcast_to(sizes, (len(points), sizes.shape[-1]))
            loads = np.maximum(loads, sizes.max(axis=1, initial=0.0) / LARGEST[dtype])
        if layer.arithmetic.sums is not None:
            is_folded = any(own.slack is not None for own in layer.rounding.values())
            sums = _saturated(
                sums, layer.arithmetic.sums, _FOLDING if is_folded else ROUNDING_AT_THE_LIMIT
            )
        values[index] = layer.activation.value(sums)
    outputs = apply_head(values[len(network.hidden)], network.head)
    if (own := _type_of_logarithms(network)) is not None:
        loads = np.maximum(loads, np.abs(outputs).max(axis=1) / LARGEST[own])
        outputs = _saturated(outputs, own, ROUNDING_AT_THE_LIMIT)
    return outputs, np.where(np.isnan(loads), np.inf, loads)


def _saturated(values: Floats, dtype: Precision, margin: float) -> Floats:
    return np.where(np.abs(values) / margin > LARGEST[dtype], np.copysign(np.inf, values), values)
