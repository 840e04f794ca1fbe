"""Bounds on a network's exact outputs at single inputs, whatever float64 makes of them."""

from collections.abc import Iterator

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.network.intervals import Interval, activate, affine_bounds, head_bounds
from netident.network.network import INPUT, Network
from netident.network.relaxation.joint import JointNetwork
from netident.network.relaxation.tightening import relax
from netident.numerics.float64 import UNIT

_MAX_WORK = 1 << 33
"""Neurons times weights, for a few seconds of substitution."""
_WIDER = np.array([-1.0, 1.0])[:, None, None] * 8 * UNIT
"""Covers the few operations by which a quantiser finds its step and divides by it."""


def enclosures(network: Network, points: Floats) -> Iterator[Interval]:
    """First by intervals. Then, for deep networks, by substitution, in which errors can cancel."""
    yield _through_head(network, _by_intervals(network, points))
    joint = JointNetwork([network])
    if not network.is_quantised and joint.work <= _MAX_WORK:
        relaxed = relax(joint, joint.unbounded(points, points), all_of=lambda _: True)
        yield _through_head(network, relaxed.values[joint.outputs[0]])


def _through_head(network: Network, logits: Interval) -> Interval:
    outputs, grid = head_bounds(logits, network.head), network.head_grid
    return outputs if grid is None else Interval(*grid.rounded(_widened(outputs)))


def _by_intervals(network: Network, points: Floats) -> Interval:
    values = {INPUT: Interval(points, points)}
    for index, layer in enumerate(network.layers):
        low, high = affine_bounds(layer.weights, layer.bias, values)
        casts = layer.arithmetic.cast_error({k: values[k].magnitude for k in layer.weights})
        casts = casts + np.zeros((len(points), 1))
        sums = Interval(low - casts, high + casts)
        relax_by = _quantise if layer.activation.is_quantiser else activate
        values[index] = relax_by(layer.activation, sums)
    return values[len(network.hidden)]


def _widened(interval: Interval | Floats) -> Floats:
    return np.array(interval) + _WIDER * np.abs(interval)


def _quantise(activation: Activation, sums: Interval) -> Interval:
    """Away from ties both ends round alike, so that a quantiser forgets earlier errors."""
    ends = _widened(sums)
    if activation.grid is not None:
        return Interval(*activation.grid.rounded(ends))
    depths = -ends[::-1].min(axis=-1, keepdims=True, initial=0.0)
    steps = _widened(depths + ends.max(axis=-1, keepdims=True, initial=0.0))
    steps = np.maximum(steps / activation.dynamic_steps, np.finfo(np.float64).tiny)
    zeros = np.rint(depths / steps[::-1])
    levels = np.rint(ends[:, None] / steps)
    low = levels.min(axis=(0, 1)).clip(-zeros[1], activation.dynamic_steps - zeros[1])
    high = levels.max(axis=(0, 1)).clip(-zeros[0], activation.dynamic_steps - zeros[0])
    return Interval((low * steps).min(axis=0), (high * steps).max(axis=0))
