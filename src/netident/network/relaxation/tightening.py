"""Bounds on every preactivation and gap, each layer from the relaxed layers before it."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from netident.activations import TIE_ROOM
from netident.arrays import BLOCK_ELEMENTS, Bools, Floats, row_batches
from netident.network.box import Box
from netident.network.intervals import Interval
from netident.network.network import INPUT, Network
from netident.network.relaxation.joint import JointNetwork, times
from netident.network.relaxation.planes import is_bent
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork
from netident.network.rounding import FLOAT32_NOISE
from netident.numerics.float64 import TINY, UNIT, sum_error

Maximiser: TypeAlias = Callable[[RelaxedNetwork, LinearForms], Floats]

_OWN_ERROR = 2.0**-20
"""Far above what float64 loses in adding up errors, all of which are positive."""
_SMOOTH_ERROR = 2.0**-22
"""A float32 runtime's sigmoid or GELU is off by a few units at 1, however small its value."""
_LOOSE_PARTNER = 0.02
"""A neuron whose gap spans more than this share of its range is also bounded by itself."""


def with_best_planes(relaxed: RelaxedNetwork, forms: LinearForms) -> Floats:
    return relaxed.maximum(forms)[0]


def relax(
    joint: JointNetwork,
    bounds: Floats,
    maximiser: Maximiser | None = with_best_planes,
    *,
    all_of: Callable[[int], bool] = lambda _: False,
) -> RelaxedNetwork:
    """Narrow `bounds` in place, and relax the network over them. Overflow gives infinite bounds.

    Args:
        maximiser: Bounds the neurons that bend. The others, and all with None, get intervals.
        all_of: Whether a layer's other neurons are wanted as tight.
    """
    relaxed = RelaxedNetwork(joint, bounds)
    for index, layer in enumerate(joint.layers):
        _by_intervals(relaxed, index)
        _reconcile(relaxed, index)
        if maximiser is not None:
            _by_substitution(relaxed, index, maximiser, all_of(index))
        if layer.activation.grid is not None:
            doubt = _float32_error(relaxed, index) if joint.as_run else 0.0
            _onto_grid(relaxed.sums(index), layer.activation.grid.step, doubt)
        relaxed.add_planes(index)
    return relaxed


def linear_bounds(network: Network, box: Box, known: Sequence[Interval] = ()) -> list[Interval]:
    """Bounds on one network's preactivations, far tighter at depth than `interval_bounds`.

    Args:
        known: Bounds on the first layers, to start from.
    """
    joint = JointNetwork([network])
    bounds = joint.unbounded(box.low[None], box.high[None])
    for layer, interval in zip(joint.layers, known, strict=False):
        bounds[0, :, layer.columns] = interval
    with np.errstate(all="ignore"):
        relax(joint, bounds, all_of=lambda _: True)
    return [Interval(*bounds[0, :, layer.columns]) for layer in joint.layers]


def _narrow(interval: Interval, low: Floats, high: Floats) -> None:
    np.fmax(interval.low, low, out=interval.low, where=low < np.inf)
    np.fmin(interval.high, high, out=interval.high, where=high > -np.inf)


def _by_intervals(relaxed: RelaxedNetwork, index: int) -> None:
    layer = relaxed.joint.layers[index]
    centre = np.broadcast_to(layer.bias, relaxed.sums(index).low.shape)
    radius, size, terms = np.zeros_like(centre), np.abs(centre), 4
    runtime, sizes = layer.arithmetic.runtime if relaxed.joint.as_run else None, {}
    for source, block in layer.weights.items():
        (low, high), own = relaxed.values[source], layer.sources[source]
        spread, sizes[own] = high / 2 - low / 2, relaxed.sizes[source]
        if runtime is not None and own in runtime.reads:
            error = runtime.reads[own].at(sizes[own]) * (1 + _OWN_ERROR)
            relaxed.read_noise[index, source] = error
            spread, sizes[own] = spread + error, sizes[own] + error
        centre = centre + times(low / 2 + high / 2, block.T)
        radius = radius + times(spread, layer.lengths[source].T)
        size = size + times(sizes[own], layer.lengths[source].T)
        terms += 2 if block.ndim == 1 else block.shape[1] + 1
    noise = layer.rounding * size + TINY
    if layer.arithmetic.cast is not None:
        noise += layer.arithmetic.cast_error(sizes)
    radius = radius + sum_error(size, 2 * terms)
    if runtime is not None:
        noise += runtime.error(np.abs(centre) + radius + noise, sizes)
    if layer.activation.is_quantiser:
        noise += _of_smooth_sources(relaxed.joint, index) if relaxed.joint.as_run else 0.0
        noise += _quantisation(
            relaxed, index, Interval(centre - radius - noise, centre + radius + noise)
        )
    relaxed.noise[index] = noise = noise * (1 + layer.rounding)
    _narrow(relaxed.sums(index), centre - radius - noise, centre + radius + noise)


def _quantisation(relaxed: RelaxedNetwork, index: int, sums: Interval) -> Floats:
    """Half a step. Zero is on every grid, so a small value moves by no more than its size."""
    activation, room = (
        relaxed.joint.layers[index].activation,
        TIE_ROOM if relaxed.joint.as_run else 1,
    )
    if activation.grid is not None:
        step: Floats | float = activation.grid.step
    else:
        top = sums.high.max(axis=1, keepdims=True, initial=0.0)
        step = (top - sums.low.min(axis=1, keepdims=True, initial=0.0)) / activation.dynamic_steps
    return np.minimum(room * step / 2, room**4 * sums.magnitude)


def _of_smooth_sources(joint: JointNetwork, index: int) -> Floats:
    """Far out in a sigmoid's tail, a grid can be as fine as a runtime's error in that sigmoid."""
    lengths, total = joint.layers[index].lengths, np.zeros(len(joint.layers[index].bias))
    for source in lengths.keys() - {INPUT}:
        own = joint.layers[source].activation
        if not (own.piecewise_linear or own.is_quantiser):
            total += times(np.full(lengths[source].shape[-1], _SMOOTH_ERROR), lengths[source].T)
    return total


def _float32_error(relaxed: RelaxedNetwork, index: int) -> Floats:
    layer = relaxed.joint.layers[index]
    size = sum(times(relaxed.sizes[s], x.T) for s, x in layer.lengths.items()) + np.abs(layer.bias)
    terms = sum(1 if x.ndim == 1 else x.shape[1] for x in layer.weights.values())
    return runtime_error(size, terms)


def runtime_error(size: Floats, terms: int) -> Floats:
    """A generous estimate for a float32 sum of these magnitudes, whose terms are inexact too."""
    return FLOAT32_NOISE * math.sqrt(terms) * size


def _onto_grid(sums: Interval, step: float, doubt: Floats | float) -> None:
    """A quantiser's preactivation, with its rounding, is a whole number of steps.

    Args:
        doubt: A level that is missed by less is not ruled out. Otherwise a slight error of the
            runtime, which no bound covers, would grow to a whole step.
    """
    low, high = (sums.low - doubt) / step, (sums.high + doubt) / step
    low, high = np.ceil(low - 4 * UNIT * np.abs(low)), np.floor(high + 4 * UNIT * np.abs(high))
    # These products are the levels themselves. The noise covers their rounding.
    _narrow(sums, step * low, step * high)


def _reconcile(relaxed: RelaxedNetwork, index: int) -> None:
    """A preactivation is what its partner predicts plus its gap, so any two bound the third."""
    layer = relaxed.joint.layers[index]
    if layer.partners is None:
        return
    z, gap, y = relaxed.sums(index), relaxed.at(layer.gap_columns), relaxed.expected(layer)
    _narrow(z, *_outwards(y.low + gap.low, y.high + gap.high))
    _narrow(gap, *_outwards(z.low - y.high, z.high - y.low))


def _outwards(low: Floats, high: Floats) -> tuple[Floats, Floats]:
    return low - 4 * UNIT * np.abs(low), high + 4 * UNIT * np.abs(high)


def _by_substitution(
    relaxed: RelaxedNetwork, index: int, maximiser: Maximiser, whole: bool
) -> None:
    layer, z = relaxed.joint.layers[index], relaxed.sums(index)
    is_exact = layer.is_elementwise or layer.weights.keys() <= {INPUT}
    if (partners := layer.partners) is not None:
        wanted = is_bent(layer.activation, z) | relaxed.bent_partners(layer) | whole
        _tighten(relaxed, index, wanted & (partners.scale != 0), maximiser, of_gaps=True)
        _reconcile(relaxed, index)
    if is_exact:
        return
    wanted = is_bent(layer.activation, z) | whole
    if partners is not None:
        gap = relaxed.at(layer.gap_columns)
        # A partner that does not bend is no longer tightened, so its bounds say little.
        is_current = relaxed.bent_partners(layer) | whole
        wanted &= ~(is_current & (gap.high - gap.low <= _LOOSE_PARTNER * (z.high - z.low)))
    _tighten(relaxed, index, wanted, maximiser, of_gaps=False)


def _tighten(
    relaxed: RelaxedNetwork, index: int, wanted: Bools, maximiser: Maximiser, *, of_gaps: bool
) -> None:
    """Every box gets as many rows as the one that wants most."""
    layer, (boxes, width) = relaxed.joint.layers[index], wanted.shape
    interval = relaxed.at(layer.gap_columns if of_gaps else layer.columns)
    order = np.argsort(~wanted, axis=1, kind="stable")[:, : wanted.sum(axis=1).max()]
    for batch in row_batches(order.shape[1], 2 * boxes * relaxed.joint.widest, BLOCK_ELEMENTS):
        neurons = order[:, batch]
        picks = (neurons[:, :, None] == np.arange(width)).astype(np.float64)
        rows = np.concatenate([picks, -picks], axis=1)
        on_sums, constant = {index: rows}, np.zeros(rows.shape[:2])
        if of_gaps and (partners := layer.partners) is not None:
            on_sums[partners.layer] = partners.scatter(-rows * partners.scale)
            constant = -rows @ partners.shift
        high, low = np.split(
            maximiser(relaxed if of_gaps else relaxed.apart, LinearForms({}, on_sums, constant)),
            2,
            axis=1,
        )
        places = np.arange(boxes)[:, None], neurons
        interval.low[places] = np.maximum(interval.low[places], -low)
        interval.high[places] = np.minimum(interval.high[places], high)
