"""Points of the cube at which one neuron of a layer is just on, and most of the others are off.

A neuron with mostly negative weights acts only there. Such a point meets several equations at
once, on whose ridges an ascent stalls, so they are solved by damped Gauss-Newton steps.
"""

from collections.abc import Iterator

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Floats, Ints, row_batches
from netident.network import Network
from netident.recovery.aiming_form import AimingForm
from netident.recovery.hinges import Hinges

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
    """Batches for each layer after the first that another hidden layer reads."""
    form = AimingForm.of(candidate).narrowed()
    corners = np.sign(rng.normal(size=(256, candidate.n_inputs)))
    usual, _ = candidate.trace(corners)
    for level in range(1, len(candidate.hidden) - 1):
        width, layers = candidate.widths[level], candidate.layers[: level + 1]
        weights = sum(block.size for layer in layers for block in layer.weights.values())
        count = min(MOST_POINTS, int(_WORK / (width * weights)))
        if count >= _FEWEST_EACH * width:
            spread, hinges = usual[level].std(axis=0), form.hinges.below(level + 1)
            hinges.weights = hinges.weights.copy()
            hinges.weights[-width:] /= np.where(spread > 0, spread, 1.0)[:, None]
            for batch in row_batches(count, width * candidate.n_inputs, BLOCK_ELEMENTS):
                yield _solve(hinges, np.arange(count)[batch], rng)


def _solve(hinges: Hinges, numbers: Ints, rng: np.random.Generator) -> Floats:
    """For the last level of `hinges`."""
    level, axes = hinges.levels[-1], _single(hinges.axes)
    count, width = len(numbers), level.stop - level.start
    lone = numbers[:, None] % width == np.arange(width)
    goals = lone * 10 ** rng.uniform(-1.5, 0, (count, 1)) - _BELOW_ZERO
    # The others cannot always all be off, so a random share of them is left free.
    held = rng.random((count, width)) > rng.random((count, 1))
    points = _single(rng.uniform(-1, 1, (count, len(axes.T))) * rng.random((count, 1)))
    for damping in _DAMPINGS:
        values = hinges.evaluate(points)[0]
        counted = lone | (held & (values[:, level] > 0))
        misses = ((goals - values[:, level]) * counted)[:, None]
        slopes = _single(hinges.pieces(values)[:, level, :-1] * counted[..., None])
        descent = (_single(misses) @ slopes)[:, 0] @ axes
        slopes = (slopes.reshape(-1, len(axes)) @ axes).reshape(count, width, -1)
        slopes *= _single((np.abs(points) < 1) | (descent * points < 0))[:, None]
        shares = np.linalg.solve(slopes @ slopes.mT + damping * np.eye(width), misses.mT)
        points = np.clip(points + (_single(shares.mT) @ slopes)[:, 0], -1, 1)
    values = hinges.evaluate(points)[0][:, level]
    # Most starts end elsewhere, and are not worth a query.
    return points[(values[lone] > 0) & (np.maximum(values, 0).sum(axis=1) < 1)].astype(np.float64)


def _single(array: object) -> np.ndarray:
    """Aiming needs only float32, which halves the time."""
    return np.asarray(array, dtype=np.float32)
