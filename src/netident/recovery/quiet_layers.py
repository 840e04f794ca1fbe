"""Points of the cube at which one neuron of a layer is just on, and most of the others are off.

A neuron with mostly negative weights acts only there. Such a point meets several equations at
once, on whose ridges an ascent stalls, so they are solved by damped Gauss-Newton steps.
"""

from collections.abc import Iterator

import numpy as np

from netident.arrays import Floats, Ints, row_batches
from netident.network import INPUT, Network
from netident.network.derivatives import backpropagate

MOST_POINTS = 8000
"""Starts for one layer. About one in 1,000 reaches TaxiNet's rarest neuron."""
_WORK = 4e8
"""Starts times width times weights: about two seconds for one layer."""
_FEWEST_EACH = 8
"""Starts for each neuron. A layer too wide for that is hardly ever nearly all off."""
_DAMPINGS = np.geomspace(1e-3, 1e-1, 30)
"""One for each step, in units of a neuron's variance. Long steps explore, and short ones settle."""
_BELOW_ZERO = 1e-3
"""Of a neuron's deviation: the aim for one that should be off, so that it gets there."""


def quiet_points(candidate: Network, rng: np.random.Generator) -> Iterator[Floats]:
    """A batch for each layer after the first that another hidden layer reads."""
    corners = np.sign(rng.normal(size=(256, candidate.n_inputs)))
    usual, _ = candidate.trace(corners)
    for level in range(1, len(candidate.hidden) - 1):
        width, layers = candidate.widths[level], candidate.layers[: level + 1]
        weights = sum(block.size for layer in layers for block in layer.weights.values())
        count = min(MOST_POINTS, int(_WORK / (width * weights)))
        if count >= _FEWEST_EACH * width:
            spread = usual[level].std(axis=0)
            spread = np.where(spread > 0, spread, 1.0)
            numbers = np.arange(count)
            batches = row_batches(count, width * candidate.n_inputs)
            yield np.vstack([_solve(candidate, level, spread, numbers[x], rng) for x in batches])


def _solve(
    candidate: Network, level: int, spread: Floats, numbers: Ints, rng: np.random.Generator
) -> Floats:
    count, width = len(numbers), len(spread)
    lone = numbers[:, None] % width == np.arange(width)
    goals = lone * 10 ** rng.uniform(-1.5, 0, (count, 1)) - _BELOW_ZERO
    # The others cannot always all be off, so a random share of them is left free.
    held = rng.random((count, width)) > rng.random((count, 1))
    points = rng.uniform(-1, 1, (count, candidate.n_inputs)) * rng.random((count, 1))
    for damping in _DAMPINGS:
        preactivations, _ = candidate.trace(points)
        values = preactivations[level] / spread
        counted = lone | (held & (values > 0))
        misses = (goals - values) * counted
        seed = np.diag(1 / spread)[:, None, :] * counted
        slopes = backpropagate(candidate, preactivations, level, seed)[INPUT].swapaxes(0, 1)
        descent = np.einsum("nk,nki->ni", misses, slopes)
        slopes *= ((np.abs(points) < 1) | (descent * points < 0))[:, None]
        gram = slopes @ slopes.swapaxes(1, 2) + damping * np.eye(width)
        shares = np.linalg.solve(gram, misses[..., None])[..., 0]
        points = np.clip(points + np.einsum("nk,nki->ni", shares, slopes), -1, 1)
    values = candidate.trace(points)[0][level] / spread
    # Most starts end elsewhere, and are not worth a query.
    return points[(values[lone] > 0) & (np.maximum(values, 0).sum(axis=1) < 1)]
