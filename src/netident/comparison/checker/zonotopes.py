"""Enclosing networks' values over boxes, in noise symbols that both networks share.

Two networks bounded apart each carry their full uncertainty into the gap. Here a neuron of the
second may instead be written as its partner plus a multiple of the difference of their
preactivations, so that what they have in common cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.identities import as_floats, relate
from netident.comparison.checker.steps import CloneStep
from netident.network import INPUT, Box, Layer, Network
from netident.network.intervals import Interval, activate, evaluation_error
from netident.network.rounding import FLOAT32_NOISE
from netident.numerics.float64 import TINY, UNIT, sum_error

_OWN_ROUNDING = 16 * UNIT
_WORTH_A_SYMBOL = 1e-6
"""Slack below this share of a neuron's radius stays an interval, which costs no column."""


@dataclass(frozen=True, eq=False)
class Zonotope:
    """Values within `slack` of `centre + generators @ symbols`, for symbols in [-1, 1].

    Attributes:
        centre, slack: Of one shape, such as (boxes, neurons).
        generators: With one more axis, for the symbols. Those of the inputs come first.
    """

    centre: Floats
    generators: Floats
    slack: Floats

    @cached_property
    def radius(self) -> Floats:
        total = np.abs(self.generators) @ np.ones(self.symbols) + self.slack
        return total + sum_error(total + np.abs(self.centre), self.symbols + 2)

    @property
    def symbols(self) -> int:
        return self.generators.shape[-1]

    @property
    def interval(self) -> Interval:
        return Interval(self.centre - self.radius, self.centre + self.radius)

    def take(self, boxes: Ints | slice, neurons: Ints | slice) -> Zonotope:
        places = boxes, neurons
        return Zonotope(self.centre[places], self.generators[places], self.slack[places])


def weighted_sum(
    parts: Sequence[tuple[Floats | float, Zonotope]], offset: Floats | float = 0.0
) -> Zonotope:
    """`offset + sum(factor * zonotope)`. Factors may differ from entry to entry."""
    shape = parts[0][1].centre.shape
    centre, slack = np.zeros((2, *shape))
    generators = np.zeros((*shape, max(part.symbols for _, part in parts)))
    for factor, part in parts:
        centre += factor * part.centre
        generators[..., : part.symbols] += np.asarray(factor)[..., None] * part.generators
        size = np.abs(part.centre) + part.radius
        slack += np.abs(factor) * (part.slack + _OWN_ROUNDING * size)
    return Zonotope(centre + offset, generators, slack + _OWN_ROUNDING * np.abs(offset) + TINY)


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
    margin = 0.0 if activation.piecewise_linear else 2.0**-40 * activation.lipschitz
    return Interval(slopes.min(axis=0) - margin, slopes.max(axis=0) + margin)


def relax(activation: Activation, z: Zonotope) -> Zonotope:
    """The activation's values, with all that is not linear in `z` put into the slack."""
    radius = z.radius
    low, high = bounds = Interval(z.centre - radius, z.centre + radius)
    if activation.piecewise_linear:
        inner = (np.clip(point, low, high) for point in activation.breakpoints)
        corners = np.stack([low, *inner, high])
        heights = activation(corners)
        slope = ((heights[-1] - heights[0]) / (high - low)).clip(*activation.slopes)
        rest = heights - slope * corners
        offset, spread = (rest.max(axis=0) + rest.min(axis=0)) / 2, np.ptp(rest, axis=0) / 2
    else:
        least, most = slope_range(activation, bounds)
        slope, spread = (least + most) / 2, (most - least) / 2 * radius
        height, image = activation(z.centre), activate(activation, bounds)
        offset, spread = height - slope * z.centre, spread + evaluation_error(activation, height)
        flat = (image.high - image.low) / 2 < spread
        slope, offset = np.where(flat, 0.0, slope), np.where(flat, sum(image) / 2, offset)
        spread = np.where(flat, (image.high - image.low) / 2, spread)
    line = weighted_sum([(slope, z)], offset)
    rounding = _OWN_ROUNDING * (activation.lipschitz * bounds.magnitude + spread)
    return replace(line, slack=line.slack + spread + rounding)


class Enclosure:
    """Takes networks through a batch of boxes, whose sides have shape (boxes, n_inputs).

    Attributes:
        blame: Per box and input, its share in the slack so far: halving the largest helps most.
    """

    def __init__(self, boxes: Box) -> None:
        centre, radius = boxes.centre, boxes.radius
        self.varying = np.flatnonzero(radius.any(axis=0))
        self.symbols = len(self.varying)
        generators = np.zeros((*centre.shape, self.symbols))
        generators[:, self.varying, np.arange(self.symbols)] = radius[:, self.varying]
        slack = np.where(boxes.low == boxes.high, 0.0, _OWN_ROUNDING * (np.abs(centre) + radius))
        self.inputs = Zonotope(centre, generators, slack + TINY)
        self.blame = np.zeros((len(centre), self.symbols))
        self._done: list[tuple[Activation, Zonotope, Zonotope]] = []

    def run(self, network: Network, steps: Sequence[CloneStep] = ()) -> Zonotope:
        """The outputs before the head. The bounds hold whatever the steps claim."""
        values = {INPUT: self.inputs}
        for index, layer in enumerate(network.layers):
            z = value = self._affine(layer, values)
            if not layer.activation.is_identity:
                value = relax(layer.activation, z)
                for step in steps:
                    if step.partner_layer < step.layer == len(self._done):
                        value = self._follow_partners(layer.activation, z, value, step)
                value = self._add_symbols(z, value)
            values[index] = value
            self._done.append((layer.activation, z, value))
        return values[len(network.hidden)]

    def _affine(self, layer: Layer, values: dict[int, Zonotope]) -> Zonotope:
        centre = np.tile(layer.bias, (len(self.inputs.centre), 1))
        symbols = max((values[source].symbols for source in layer.weights), default=0)
        generators, slack = np.zeros((*centre.shape, symbols)), np.zeros_like(centre)
        size, terms = np.abs(centre), 2
        for source, block in layer.weights.items():
            value, lengths = values[source], np.abs(block).T
            centre += value.centre @ block.T
            generators[..., : value.symbols] += block @ value.generators
            slack += value.slack @ lengths
            size += (np.abs(value.centre) + value.radius) @ lengths
            terms += block.shape[1] + 1
        if layer.arithmetic.cast is not None:
            sizes = {source: values[source].interval.magnitude for source in layer.weights}
            slack += layer.arithmetic.cast_error(sizes)
        return Zonotope(centre, generators, slack + sum_error(size, 2 * terms))

    def _follow_partners(
        self, activation: Activation, z: Zonotope, alone: Zonotope, step: CloneStep
    ) -> Zonotope:
        """Use `g(z) = g(y) + slope * (z - y)`, for the multiple `y` of a partner, where tighter."""
        other, partner_z, partner_value = self._done[step.partner_layer]
        is_bent = (alone.slack > _WORTH_A_SYMBOL * z.radius)[:, step.neurons]
        for flipped in (False, True):
            identity = relate(activation, other, flipped, FLOAT32_NOISE)
            boxes, rows = np.nonzero(is_bent & ((step.scales < 0) == flipped))
            if identity is None or not len(rows):
                continue
            neurons, partners = step.neurons[rows], step.partners[rows]
            sizes = np.abs(step.scales[rows]) if activation.homogeneous else np.ones(len(rows))
            scales, shifts, gains, slopes, offsets = as_floats(identity, sizes)
            ours, theirs = z.take(boxes, neurons), partner_z.take(boxes, partners)
            y = weighted_sum([(scales, theirs)], shifts)
            gap = weighted_sum([(1.0, ours), (-1.0, y)])
            (low, high), around_y = ours.interval, y.interval
            hull = Interval(np.minimum(low, around_y.low), np.maximum(high, around_y.high))
            least, most = slope_range(activation, hull)
            parts = [(gains, partner_value.take(boxes, partners)), ((least + most) / 2, gap)]
            paired = weighted_sum([*parts, (slopes, theirs)] if identity.slope else parts, offsets)
            rate, constant = identity.mismatch
            rounding = _OWN_ROUNDING * activation.lipschitz
            slack = paired.slack + ((most - least) / 2 + rounding) * gap.interval.magnitude
            slack += (rate + rounding) * around_y.magnitude + constant
            # Going alone also leaves the partner's own slack uncancelled, hence the factor.
            better = slack < 2 * alone.slack[boxes, neurons]
            alone = _widened(alone, paired.symbols)
            places = boxes[better], neurons[better]
            alone.centre[places], alone.slack[places] = paired.centre[better], slack[better]
            alone.generators[places] = _widened(paired, alone.symbols).generators[better]
        return alone

    def _add_symbols(self, z: Zonotope, value: Zonotope) -> Zonotope:
        """Turn slack into new symbols, which later layers can cancel."""
        chosen = value.slack > _WORTH_A_SYMBOL * z.radius + 4 * TINY
        places = self.symbols + np.cumsum(chosen, axis=1) - 1
        self.symbols += int(chosen.sum(axis=1).max())
        generators = _widened(value, self.symbols).generators
        generators[(*np.nonzero(chosen), places[chosen])] = value.slack[chosen]
        on_inputs = np.abs(z.generators[..., : len(self.varying)])
        shares = value.slack / (value.slack.sum(axis=1, keepdims=True) + TINY) / z.radius
        self.blame[:, : on_inputs.shape[-1]] += np.einsum("bni,bn->bi", on_inputs, shares)
        return Zonotope(value.centre, generators, np.where(chosen, 0.0, value.slack))


def _widened(zonotope: Zonotope, symbols: int) -> Zonotope:
    if symbols <= zonotope.symbols:
        return zonotope
    generators = np.zeros((*zonotope.centre.shape, symbols))
    generators[..., : zonotope.symbols] = zonotope.generators
    return replace(zonotope, generators=generators)


def enclosure_size(networks: Sequence[Network], varying: int) -> int:
    """The most numbers that an enclosure holds for one box with this many varying inputs."""
    total, symbols = varying * networks[0].n_inputs, varying
    for layer in (layer for network in networks for layer in network.layers):
        symbols += 0 if layer.activation.is_identity else layer.width
        total += 2 * symbols * layer.width
    return total
