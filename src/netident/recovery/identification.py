"""Which neurons the answers pin down.

A method that measures neurons one by one states its own errors. For smooth layers the errors
follow from the check: they are the most that a neuron could move before the match would suffer.
"""

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, generator, row_batches
from netident.network import INPUT, Layer, Network
from netident.network.derivatives import jacobian
from netident.network.gated import GatedBlock
from netident.network.outcome import IDENTIFIED_TO
from netident.network.parameters import parameter_jacobian, split
from netident.recovery.candidate import Candidate
from netident.recovery.heads import PLAIN
from netident.recovery.search import Search

_MOST_PARAMETERS = 2600
"""A QR factorisation of this size takes a few seconds."""
_FEW_PARAMETERS = 300
"""And of this size, next to no time."""
_SAFETY = 10.0
"""Covers what a neuron's neighbours could take over when it is judged on its own."""
_CROWDED = 0.99
"""Above this cosine with another, a neuron cannot be judged on its own."""
_CROSSING_POINTS = 64
"""On each hyperplane, and the others that are tried. A missed crossing only costs a mark."""
_MAIN_GROUP = 8
"""Hyperplanes. Fewer may all be a later layer's, and miss the first layer's rare ones by chance."""
_SENSITIVITY_POINTS = 64
"""These give a root mean square to about 10%, well within `_SAFETY`."""


def identified(search: Search, candidate: Candidate) -> tuple[Bools, ...]:
    """The neurons whose error bounds are small enough in the caller's coordinates."""
    marks = [np.zeros(width, dtype=bool) for width in candidate.network.widths]
    if not search.input_scale.all():
        # No answer depends on the weights of an input that the box holds fixed.
        return tuple(marks)
    if search.depth != 1 and _kinks_along_one_direction(candidate.network):
        return tuple(marks)
    for layer, mark, bounds in zip(
        candidate.network.hidden, marks, candidate.error_bounds, strict=False
    ):
        reads_input = INPUT in layer.weights
        mark[:] = bounds < IDENTIFIED_TO / (_magnification(search, layer) if reads_input else 1)
    if len(marks) == 1 and search.limits is not None and search.depth != 1 and marks[0].any():
        layer = candidate.network.hidden[0]
        if layer.activation.piecewise_linear:
            group = interlaced(_crossings_in_box(layer))
            marks[0] &= group & (group.all() or group.sum() >= _MAIN_GROUP)
    return tuple(marks)


def interlaced(crosses: Bools) -> Bools:
    """The largest group of neurons whose surfaces pass through one another without bending.

    A surface that meets none of them may be a later neuron's, which is flat just there.
    """
    from scipy.sparse.csgraph import connected_components

    groups = connected_components(crosses, directed=False)[1]
    sizes = np.bincount(groups)
    return np.asarray(sizes[groups] > np.sort(np.append(sizes, 0))[-2])


def _crossings_in_box(layer: Layer) -> Bools:
    """For each hyperplane, some of the others that it is seen to cross within the unit cube."""
    rows, biases = layer.weights[INPUT], layer.bias
    corners = generator(DEFAULT_SEED).choice([-1.0, 1.0], (_CROSSING_POINTS, len(rows.T)))
    central = np.argsort(np.abs(biases) / (np.abs(rows).sum(axis=1) + 1e-300))[:_CROSSING_POINTS]
    crosses = np.zeros((len(rows), len(rows)), dtype=bool)
    at_corners, ends = corners @ rows.T + biases, np.sign(rows) @ rows[central].T
    for index, heights in enumerate(at_corners.T):
        # Where the way from each corner to the furthest one on the other side meets the plane.
        sides = np.where(heights > 0, -1.0, 1.0)
        furthest = sides * np.abs(rows[index]).sum() + biases[index]
        shares = np.minimum(heights / (heights - furthest + 1e-300), 1.0)[:, None]
        others = (1 - shares) * at_corners[:, central]
        others += shares * (np.outer(sides, ends[index]) + biases[central])
        crosses[index, central] = (others > 0).any(axis=0) & (others < 0).any(axis=0)
    return crosses


def _kinks_along_one_direction(network: Network) -> bool:
    """Any piecewise-linear function of one variable is a single layer, however deep its network."""
    first = network.layers[0]
    if not network.hidden or first.width < 2 or not first.activation.piecewise_linear:
        return False
    rows = first.weights[INPUT]
    units = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
    across = units - np.outer(units @ units[0], units[0])
    return bool(np.linalg.norm(across, axis=1).max() < IDENTIFIED_TO)


def identified_in_block(search: Search, block: GatedBlock, error: float) -> tuple[Bools, ...]:
    """Every gate was seen on its own, so each is judged by its effect on the outputs."""
    gate, up = block.gate, block.up
    effects = np.abs(block.down.weights[0]).max(axis=0) * np.linalg.norm(up.weights[INPUT], axis=1)
    error = max(error, search.noise)
    if gate.activation.homogeneous:
        effects *= np.linalg.norm(gate.weights[INPUT], axis=1)
        bounds = _SAFETY * error / np.maximum(effects, 1e-200)
    else:
        bounds = _one_by_one(gate, effects, error)
    worst = np.maximum(_magnification(search, gate), _magnification(search, up))
    return (bounds < IDENTIFIED_TO / worst,)


def _magnification(search: Search, layer: Layer) -> Floats:
    """What undoing the scales and the centre of the inputs does to a neuron's relative error."""
    rows, inverse = layer.weights[INPUT], 1 / search.input_scale
    before = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
    after = np.maximum(np.linalg.norm(rows * inverse, axis=1), 1e-300)
    whole = np.hypot(after, layer.bias - rows @ (inverse * search.centre))
    in_bias = np.hypot(before, layer.bias) + before * np.linalg.norm(inverse * search.centre)
    return np.maximum(before * inverse.max() / after, in_bias / whole)


def bounds_after_check(search: Search, candidate: Candidate, error: float) -> tuple[Floats, ...]:
    """The error bounds of a candidate that matches the function to `error`."""
    network, error = candidate.network, max(error, search.noise)
    if not all(network.widths or [0]):
        return ()
    if search.head is not PLAIN and not network.hidden[0].activation.piecewise_linear:
        # The check measured the error after the output map, which squashes it.
        points = search.sample(min(_SENSITIVITY_POINTS, search.affordable(1)))
        error = np.abs(network(points) - search(points)).max() if len(points) else np.inf
    if any(layer.activation.piecewise_linear for layer in network.hidden):
        # A kink can be wrong on a sliver that no sensitivity shows, so it must have been measured.
        if len(network.hidden) > 1 or not candidate.error_bounds:
            return candidate.error_bounds
        rows, outgoing = network.layers[0].weights[INPUT], network.output.weights[0]
        effects = np.linalg.norm(rows, axis=1) * np.abs(outgoing).max(axis=0)
        # After an output map the check's error is in other units, and the audit stands alone.
        error = error if search.head is PLAIN else 0.0
        return (np.maximum(candidate.error_bounds[0], error / np.maximum(effects, 1e-300)),)
    measured = len(network.hidden) == 1 and candidate.separate
    if network.n_parameters <= (_FEW_PARAMETERS if measured else _MOST_PARAMETERS):
        return _all_at_once(network, search.sample(_rows_for(network)), error)
    if measured:
        return (
            _one_by_one(network.layers[0], np.abs(network.output.weights[0]).max(axis=0), error),
        )
    return _first_layer_apart(search, network, error) if candidate.separate else ()


def _rows_for(network: Network) -> int:
    return 100 + 3 * network.n_parameters // min(network.n_outputs, 6)


def _all_at_once(network: Network, points: Floats, error: float) -> tuple[Floats, ...]:
    """How far each neuron can move, with all others free, for this root mean square change."""
    from scipy.linalg import lapack

    size = network.n_parameters
    triangle = np.asfortranarray(1e-14 * np.eye(size))  # Keeps a free parameter's bound finite.
    for batch in row_batches(len(points), size * network.n_outputs):
        block = parameter_jacobian(network, points[batch]).reshape(-1, size)
        triangle = lapack.dtpqrt(0, min(size, 64), triangle, block, overwrite_a=True)[0]
    moves = np.linalg.norm(lapack.dtrtri(triangle)[0], axis=1)
    moves *= error * np.sqrt(len(points) * network.n_outputs)
    bounds = []
    for layer, errors in zip(network.hidden, split(network, moves), strict=False):
        lengths = np.linalg.norm(np.hstack([*layer.weights.values()]), axis=1)
        bounds.append(np.linalg.norm(errors, axis=1) / np.maximum(lengths, 1e-300))
    return tuple(bounds)


def _one_by_one(layer: Layer, effects: Floats, error: float) -> Floats:
    """For the first layer: the least that a change of scale or bias does beyond a linear term."""
    rows, g = layer.weights[INPUT], layer.activation
    lengths = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
    t, weights = np.polynomial.hermite_e.hermegauss(40)
    z = lengths[:, None] * t + layer.bias[:, None]
    slopes = g.derivative(z) * lengths[:, None]
    columns = np.stack(np.broadcast_arrays(1.0, t, g.value(z), slopes, slopes * t), axis=2)
    triangles = np.asarray(np.linalg.qr(columns * np.sqrt(weights / weights.sum())[:, None], "r"))
    least = np.linalg.svd(triangles[:, 3:, 3:], compute_uv=False)[:, -1]
    units, crowded = rows / lengths[:, None], np.zeros(len(rows), dtype=bool)
    for batch in row_batches(len(rows), len(rows)):
        crowded[batch] = np.sum(np.abs(units[batch] @ units.T) > _CROWDED, axis=1) > 1
    return np.where(crowded, np.inf, _SAFETY * error / np.maximum(effects * least, 1e-200))


def _first_layer_apart(search: Search, network: Network, error: float) -> tuple[Floats, ...]:
    """A first layer that was measured neuron by neuron is held fixed, to judge the others."""
    later = network.layers[1:]
    rest = Network.from_layers(
        [layer.weights[index] for index, layer in enumerate(later)],
        [layer.bias for layer in later],
        [layer.activation for layer in later],
    )
    count = _rows_for(rest) if rest.n_parameters <= _MOST_PARAMETERS else 0
    values = network.trace(search.sample(max(count, _SENSITIVITY_POINTS)))[1][0]
    slopes = jacobian(rest, values[:_SENSITIVITY_POINTS])
    bounds = _one_by_one(network.layers[0], np.sqrt(np.mean(slopes**2, axis=(0, 1))), error)
    if not count or bounds.max() > IDENTIFIED_TO:
        return (bounds,)
    return bounds, *_all_at_once(rest, values, error)
