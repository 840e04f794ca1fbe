"""Which corners of a box to ask, and how many.

A first-layer neuron that seldom switches cuts off some corners. With many inputs there are too
many to ask, and nothing known points to it. But the neurons already found are a sample: if one of
them is so rare that it could have been missed, others probably were. This is Good and Turing's
estimate of unseen species.
"""

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT, Network
from netident.recovery.search import radii

ENOUGH_HITS = 100
"""There is no success until the rarest neuron found would have shown this often. One that is
thirty times rarer would then have shown too."""
UNIFORM_SHARE = 0.25
"""Of the corners drawn, at least this share is uniformly random."""
_TRIALS = 20_000
"""Enough to measure a share of 1e-3 to a quarter of itself."""
_GROWTHS = 1 + np.geomspace(0.3, 1e-3, 100)
"""Each projection asks for this much more than the last gave. Otherwise the outputs shrink until
the later biases alone decide."""
_MOMENTUM = 0.85
"""Most inputs end on a wall, so a plain projection gains little."""


def draw_corners(rows: Floats, count: int, rng: np.random.Generator) -> Floats:
    """Points of the cube, mostly corners, where a neuron that seldom switches is likeliest to.

    Args:
        rows: Those that are known to read the inputs.
    """
    leaning, _ = _leanings(rows, count, rng)
    # A third of the aimed and lopsided points keep some inputs inside their range.
    inside = (rng.random(count) < 1 / 3) & (np.arange(count) < (1 - UNIFORM_SHARE) * count - 1)
    return np.where(inside[:, None], np.clip(leaning, -1, 1), np.sign(leaning))


def rarest_share(candidate: Network, rng: np.random.Generator) -> float:
    """The share of such corners at which the rarest first-layer neuron is on its rare side.

    Corners that were aimed with the help of a neuron do not count for it.
    """
    from scipy.special import ndtr

    if not all(candidate.widths[:1] or [0]) or not candidate.layers[0].activation.homogeneous:
        return 1.0
    rows, bias = candidate.layers[0].weights[INPUT], candidate.layers[0].bias
    count = min(_TRIALS, (1 << 22) // max(rows.shape))
    leaning, helpers = _leanings(input_rows(candidate), count, rng)
    rare = (np.sign(leaning) @ rows.T + bias) * bias < 0
    for column in helpers.T:
        own = np.flatnonzero(column < len(rows))
        rare[own, column[own]] = False
    # Shares too small to count are those of the uniform corners, whose sums are nearly normal.
    tails = UNIFORM_SHARE * ndtr(-np.abs(bias) / (np.linalg.norm(rows, axis=1) + 1e-300))
    switches = np.abs(bias) < np.abs(rows).sum(axis=1)
    return float(np.maximum(rare.mean(axis=0), tails)[switches & (bias != 0)].min(initial=1.0))


def numbered_corners(free: Ints, n_inputs: int, numbers: Ints) -> Floats:
    """The corners whose signs on the `free` inputs are the bits of these numbers."""
    corners = np.zeros((len(numbers), n_inputs))
    corners[:, free] = 2.0 * (numbers[:, None] >> np.arange(len(free)) & 1) - 1
    return corners


def into_box(candidate: Network, points: Floats) -> Floats:
    """Points of the cube at which the first layer has the same outputs, scaled down if need be.

    They are found by projecting in turn on the cube and on the multiples of those outputs.
    """
    layer = candidate.layers[0]
    rows, bias = layer.weights[INPUT], layer.bias
    inverse, goals = np.linalg.pinv(rows).T, layer.activation(points @ rows.T + bias)
    slope = layer.activation.tails[0].slope
    lengths = np.sum(goals**2, axis=1, keepdims=True) + 1e-300
    points = before = np.clip(points, -1, 1)
    for growth in _GROWTHS:
        ahead = points + _MOMENTUM * (points - before)
        values = ahead @ rows.T + bias
        shares = np.sum(layer.activation(values) * goals, axis=1, keepdims=True) / lengths
        wanted = np.clip(growth * shares, 0, 1) * goals
        wanted = np.where(goals == 0, np.minimum(values, 0), wanted / np.where(goals < 0, slope, 1))
        before, points = points, np.clip(ahead + (wanted - values) @ inverse, -1, 1)
    return points


def input_rows(candidate: Network) -> Floats:
    return np.vstack([layer.weights[INPUT] for layer in candidate.layers if INPUT in layer.weights])


def _leanings(rows: Floats, count: int, rng: np.random.Generator) -> tuple[Floats, Ints]:
    """Directions, and the rows that went into each of the first half.

    Neurons of a trained network resemble one another, so those mix a few known ones. The next
    quarter are lopsided at random, and the last are uniform.
    """
    rows = rows / np.maximum(radii(rows), 1e-300)[:, None]
    leaning = rng.standard_normal((count, rows.shape[1]))
    lopsided = leaning[: int((1 - UNIFORM_SHARE) * count)]
    lopsided += 1.5 * rng.standard_normal((len(lopsided), 1))
    aimed = leaning[: count // 2 if len(rows) else 0]
    aimed *= 0.2
    helpers = rng.integers(max(len(rows), 1), size=(len(aimed), 3))
    for column in helpers.T:
        weight = rng.standard_normal((len(aimed), 1)) * rng.exponential(size=(len(aimed), 1))
        aimed += weight * rows[column]
    return leaning, helpers
