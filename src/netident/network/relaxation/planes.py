"""Planes above and below one layer's values, over bounds on its preactivations.

An array of planes has the axes (side, coefficient, candidate, boxes, neurons). The sides are above
and below. The coefficients are the intercept, the slope on the preactivation and, for a layer with
partners, the slopes on the preactivation and on the value that the partner predicts. Any mixture
of one side's candidates is a bound too.
"""

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats
from netident.network.intervals import Interval, evaluation_error, slope_range
from netident.network.relaxation.joint import unrounded

CANDIDATES = 3
"""For each side: the chord's slope, and those of the two outermost facets."""
_SEGMENTS = 6
"""A smooth activation's lines are then within 3% of its bend from the tightest ones."""


def is_piecewise_linear(activation: Activation) -> bool:
    """A quantiser counts: its rounding is put down to its preactivation, which leaves a clip."""
    return activation.piecewise_linear or activation.is_quantiser


def kinks_of(activation: Activation) -> tuple[float, ...]:
    return () if activation.dynamic_steps else activation.breakpoints


def values_at(activation: Activation, z: Floats) -> Floats:
    if activation.grid is not None:
        return z.clip(activation.breakpoints[0], activation.breakpoints[1])
    return z if activation.is_quantiser else activation.value(z)


def is_bent(activation: Activation, z: Interval) -> Bools:
    if not is_piecewise_linear(activation):
        return np.ones(z.low.shape, dtype=bool)
    bent = np.zeros(z.low.shape, dtype=bool)
    for kink in kinks_of(activation):
        bent |= (z.low < kink) & (kink < z.high)
    return bent


def own_planes(activation: Activation, z: Interval, bends: bool) -> Floats:
    """The outermost facets of the graph's convex hull, and a line parallel to its chord.

    Where no neuron `bends`, the chord is the only candidate.
    """
    low, high = z
    if is_piecewise_linear(activation):
        kinks = [np.clip(kink, low, high) for kink in kinks_of(activation)] if bends else []
        points, padding = np.stack([low, *kinks, high]), np.zeros(())
        heights = values_at(activation, points)
    else:
        shares = np.linspace(0, 1, _SEGMENTS + 1)[:, None, None]
        points = np.clip(low + shares * (high - low), low, high)
        points[-1] = high
        heights = activation.value(points)
        padding = _sag(activation, points) + evaluation_error(activation, heights)
    chord = (heights[-1] - heights[0]) / (high - low)
    slopes = np.stack([chord, chord])[:, None]
    if bends:
        left = (heights[1:] - heights[0]) / (points[1:] - low)
        right = (heights[-1] - heights[:-1]) / (high - points[:-1])
        above = [chord, np.fmax.reduce(left), np.fmin.reduce(right)]
        slopes = np.array([above, [chord, np.fmin.reduce(left), np.fmax.reduce(right)]])
    if bends and activation.homogeneous:
        # Both pieces stay bounds after a cut. A multiplier could stand in for the lost one, but
        # would have to hit its slope exactly.
        pieces = [tail.slope for tail in activation.tails]
        slopes[int(pieces[0] < pieces[1]), 1:] = np.reshape(pieces, (2, 1, 1))
    limits = (0.0, 1.0) if activation.is_quantiser else activation.slopes
    slopes = np.where(np.isnan(slopes), 0.0, slopes.clip(*limits))
    top = (heights + padding - slopes[0][:, None] * points).max(axis=1)
    bottom = (heights - padding - slopes[1][:, None] * points).min(axis=1)
    return np.array([[top, slopes[0]], [bottom, slopes[1]]])


def _sag(activation: Activation, points: Floats) -> Floats:
    """For each point, how far the graph can leave the chords to its neighbours."""
    least, most = slope_range(activation, Interval(points[:-1], points[1:]))
    sags = (most - least) * np.diff(points, axis=0) / 4
    return np.maximum(np.concatenate([sags, sags[-1:]]), np.concatenate([sags[:1], sags]))


def difference_planes(activation: Activation, z: Interval, y: Interval, gap: Interval) -> Floats:
    """Planes around `g(z) - g(y)`, where `gap` holds `z - y`."""
    g = unrounded(activation)
    if not g.homogeneous:
        hull = Interval(np.minimum(z.low, y.low), np.maximum(z.high, y.high))
        least, most = slope_range(g, hull)
        top, rate = line_over_products(Interval(least, most), gap)
        bottom, fall = line_over_products(Interval(-most, -least), gap)
        planes = np.array([[top, rate, -rate], [-bottom, -fall, fall]])
        return planes[:, :, None].repeat(CANDIDATES, axis=2)
    below = -_over_relu_difference(y, Interval(-gap.high, -gap.low))
    planes = np.array([_over_relu_difference(z, gap), below[[0, 2, 1]]])
    left, right = (tail.slope for tail in g.tails)
    if (left, right) != (0, 1):  # g(z) = left * z + (right - left) * relu(z)
        planes = (right - left) * (planes if right > left else planes[::-1])
        planes[:, 1] += left
        planes[:, 2] -= left
    if activation.grid is not None:  # Saturating takes off relu(z - ceiling).
        ceiling, unit = activation.breakpoints[1], Interval(np.zeros(1), np.ones(1))
        top, rate = line_over_products(unit, Interval(z.low - ceiling, z.high - ceiling))
        planes[1, 0] -= top - rate * ceiling
        planes[1, 1] -= rate
    return planes


def line_over_products(factor: Interval, x: Interval) -> tuple[Floats, Floats]:
    """The intercept and slope of a line in x above `s * x`, for every `s` in `factor`."""
    start, end = (np.maximum(factor.low * side, factor.high * side) for side in x)
    slope = np.fmin(np.fmax((end - start) / (x.high - x.low), factor.low), factor.high)
    return np.maximum(start - slope * x.low, end - slope * x.high), slope


def _over_relu_difference(z: Interval, gap: Interval) -> Floats:
    """`relu(z) - relu(y)` is below `relu(gap)`, below `relu(z)`, and below `gap + relu(-z)`.

    The second is exact where both are off and the third where both are on. Neither ReLU need
    count for more than the gap allows.
    """
    top, rate = line_over_products(Interval(np.zeros(1), np.ones(1)), gap)
    off_top, off_rate = _over_capped_relu(z, gap.high)
    on_top, on_rate = _over_capped_relu(Interval(-z.high, -z.low), -gap.low)
    zero = np.zeros_like(top)
    return np.array(
        [[top, off_top, on_top], [rate, off_rate, 1 - on_rate], [-rate, zero, zero - 1]]
    )


def _over_capped_relu(z: Interval, cap: Floats) -> tuple[Floats, Floats]:
    cap = np.maximum(cap, 0.0)
    points = np.stack([z.low, np.clip(cap, *z), z.high])
    heights = points.clip(0.0, cap)
    slope = np.fmin(np.fmax((heights[1] - heights[0]) / (points[1] - points[0]), 0.0), 1.0)
    return (heights - slope * points).max(axis=0), slope
