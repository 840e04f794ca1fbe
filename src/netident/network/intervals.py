"""Sound bounds: on a network's values over a box, and on the rounding of a forward pass.

Every bound allows for the float64 rounding of its own computation.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import Activation
from netident.arrays import Floats, row_batches
from netident.network.box import Box
from netident.network.network import INPUT, Head, Layer, Network, apply_head
from netident.numerics.float64 import TINY, UNIT, round_up, sum_error

LIBRARY_ULPS = 64
"""Allowed for each smooth activation. NumPy's and SciPy's functions stay within a few."""
LIBRARY_ROUNDING = 2.0**-40
"""Far above what a few calls of those functions lose, and too small to loosen a bound."""
HEAD_ROUNDING = 2.0**-44
"""Some hundred float64 roundings, for each exponential and logarithm of a softmax."""


class Interval(NamedTuple):
    low: Floats
    high: Floats

    @property
    def magnitude(self) -> Floats:
        return np.maximum(np.abs(self.low), np.abs(self.high))

    def meet(self, other: "Interval") -> "Interval":
        return Interval(np.fmax(self.low, other.low), np.fmin(self.high, other.high))


def evaluation_error(activation: Activation, values: Floats) -> Floats:
    """How far `values`, computed by `activation`, may be from the true ones."""
    if activation.piecewise_linear:
        multiplies = any(tail.slope not in (0, 1) for tail in activation.tails)
        return sum_error(np.abs(values), 0) * (values != 0) if multiplies else np.zeros_like(values)
    # Formulas may cancel terms as large as the tails, or as the bend is wide.
    bend = activation.reach / 32 if np.isfinite(activation.reach) else 0.0
    floor = max(1.0, bend, *(abs(tail.intercept) for tail in activation.tails))
    return LIBRARY_ULPS * UNIT * (np.abs(values) + floor) + activation.value_error


def activate(activation: Activation, interval: Interval) -> Interval:
    """Bounds on the activation over each interval."""
    with np.errstate(all="ignore"):
        low, high = activation.image(*interval)
        return _outward(
            low - evaluation_error(activation, low), high + evaluation_error(activation, high)
        )


def slope_range(activation: Activation, interval: Interval) -> Interval:
    """Bounds on the slope of every chord within each interval."""
    low, high = interval
    if activation.inflections is None:
        return Interval(*(np.full_like(low, slope) for slope in activation.slopes))
    beside = np.nextafter.outer(activation.breakpoints, [-np.inf, np.inf]).ravel()
    points = [
        low,
        high,
        *(np.clip(point, low, high) for point in (*activation.inflections, *beside)),
    ]
    slopes = activation.derivative(np.stack(points))
    margin = 0.0 if activation.piecewise_linear else LIBRARY_ROUNDING * activation.lipschitz
    return Interval(slopes.min(axis=0) - margin, slopes.max(axis=0) + margin)


def _outward(low: Floats, high: Floats) -> Interval:
    """Overflow gives no information."""
    return Interval(
        np.where(np.isfinite(low), low, -np.inf), np.where(np.isfinite(high), high, np.inf)
    )


def affine_bounds(
    weights: Mapping[int, Floats], bias: Floats, values: Mapping[int, Interval]
) -> Interval:
    """Bounds on `bias + sum(weights[s] @ values[s])`. Intervals may have leading batch axes."""
    centre, radius, size, terms = bias, np.zeros_like(bias), np.abs(bias), 4
    with np.errstate(all="ignore"):
        for source, block in weights.items():
            low, high = values[source]
            lengths = np.abs(block).T
            centre = centre + (low / 2 + high / 2) @ block.T
            radius = radius + (high / 2 - low / 2) @ lengths
            size = size + (values[source].magnitude + TINY) @ lengths
            terms += block.shape[1] + 1
        radius = radius + sum_error(size, 2 * terms)
        return _outward(centre - radius, centre + radius)


def value_bounds(network: Network, box: Box, bounds: Sequence[Interval]) -> dict[int, Interval]:
    """Bounds on every source's values, from bounds on the first layers' preactivations."""
    values = {i: activate(network.layers[i].activation, bound) for i, bound in enumerate(bounds)}
    return {INPUT: Interval(*box), **values}


def interval_bounds(network: Network, box: Box) -> list[Interval]:
    """Bounds on every layer's preactivations, by interval arithmetic.

    The sides of `box` may have shape (boxes, n_inputs), to bound many boxes at once.
    """
    values, bounds = {INPUT: Interval(*box)}, []
    for index, layer in enumerate(network.layers):
        bounds.append(affine_bounds(layer.weights, layer.bias, values))
        values[index] = activate(layer.activation, bounds[-1])
    return bounds


def magnitude(activation: Activation, preactivation: Floats) -> Floats:
    """Given `|z| <= preactivation * m` for some `m >= 1`, the like bound on `|activation(z)|`."""
    at_zero, ceiling = _levels(activation)
    bound = activation.lipschitz * preactivation + at_zero
    return round_up(bound if ceiling is None else np.fmin(bound, ceiling), 3)


@lru_cache(maxsize=256)
def _levels(activation: Activation) -> tuple[float, float | None]:
    """Bounds on the activation's magnitude at zero, and everywhere if it has one."""
    levels = np.abs([activation(np.zeros(1))[0], *(tail.intercept for tail in activation.tails)])
    at_zero, *tails = (levels + evaluation_error(activation, levels)).tolist()
    return at_zero, max(tails) if activation.is_step and activation.monotone else None


def head_bounds(logits: Interval, head: Head | None) -> Interval:
    """Bounds on the outputs. Each grows with its own logit, and falls with every other."""
    if head is None:
        return logits
    low, high = logits
    margin = HEAD_ROUNDING * (logits.magnitude + 1).sum(axis=1, keepdims=True)
    least = -np.logaddexp(0.0, _others(high) - low) - margin
    most = np.minimum(-np.logaddexp(0.0, _others(low) - high) + margin, 0.0)
    if head == "log_softmax":
        return Interval(least, most)
    return Interval(np.exp(least), np.exp(most) + np.finfo(np.float64).tiny)


def _others(logits: Floats) -> Floats:
    """For each entry, the log of the summed exponentials of the rest of its row."""
    padded = np.pad(logits, [(0, 0), (1, 1)], constant_values=-np.inf)
    before = np.logaddexp.accumulate(padded, axis=1)[:, :-2]
    after = np.logaddexp.accumulate(padded[:, ::-1], axis=1)[:, :-2]
    return np.logaddexp(before, after[:, ::-1])


def head_lipschitz(network: Network) -> float:
    """The most that the head can stretch a change, in the largest entry."""
    return {None: 1.0, "softmax": 0.5, "log_softmax": 2.0}[network.head]


def forward_error(network: Network, inputs: ArrayLike, *, unit: float = UNIT) -> Floats:
    """A bound (n, n_outputs) on the distance from `network(inputs)` to the exact function.

    It holds for any order of summation. It is infinite where the pass overflows.

    Args:
        unit: The relative error of one operation, such as 2**-24 for a float32 runtime.
    """
    rows = network.check_rows(inputs)
    bound = np.empty((len(rows), network.n_outputs))
    with np.errstate(all="ignore"):
        for batch in row_batches(len(rows), sum(layer.width for layer in network.layers)):
            bound[batch] = _forward_error(network, rows[batch], unit / UNIT)
    return np.where(np.isnan(bound), np.inf, bound)


def _forward_error(network: Network, rows: Floats, coarseness: float) -> Floats:
    _, values = network.trace(rows)
    errors = {INPUT: np.zeros_like(rows)}
    for index, layer in enumerate(network.layers):
        moved = layer.activation.lipschitz * _sum_error(layer, values, errors, coarseness)
        largest = np.abs(values[index]) + 2 * moved
        errors[index] = moved + coarseness * evaluation_error(layer.activation, largest)
    logits, error = values[len(network.hidden)], errors[len(network.hidden)]
    if network.head is None:
        return error
    worst = error.max(axis=1, keepdims=True)
    spread = np.abs(apply_head(logits, "log_softmax")) + 4 * worst
    own = coarseness * UNIT * (8 * spread + 4 * network.n_outputs + LIBRARY_ULPS)
    return head_lipschitz(network) * worst + own


def _sum_error(
    layer: Layer, values: Mapping[int, Floats], errors: Mapping[int, Floats], coarseness: float
) -> Floats:
    """The error of a layer's preactivations: what it inherits, and its own rounding."""
    terms = sum(block.shape[1] + 1 for block in layer.weights.values()) + 1
    share = (terms + 2) * coarseness * UNIT
    rate = share / (1 - share) if share < 1 else np.inf
    total = np.tile(rate * np.abs(layer.bias) + TINY, (len(values[INPUT]), 1))
    for source, block in layer.weights.items():
        # Another order of summation gives values up to twice the error from these.
        largest = np.abs(values[source]) + 2 * errors[source]
        total += (errors[source] + rate * largest) @ np.abs(block).T
    return round_up(total, terms)
