"""Enclosing networks' values over boxes, in noise symbols that both networks share.

Two networks bounded apart each carry their full uncertainty into the gap. Here a neuron of the
second may instead be written as its partner plus a multiple of the difference of their
preactivations, so that what they have in common cancels.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.comparison.checker.identities import as_floats, relate
from netident.comparison.checker.steps import Clones
from netident.network import INPUT, Box, Layer, Network
from netident.network.intervals import TINY, UNIT, Interval, activate, evaluation_error, sum_error

_OWN_ROUNDING = 16 * UNIT
_WORTH_A_SYMBOL = 1e-6
"""Slack below this share of a neuron's radius stays an interval, which costs no column."""
_PARAMETER_ROUNDING = 2.0**-20


class Zonotope(NamedTuple):
    """Values within `slack` of `centre + symbols @ generators`, for symbols in [-1, 1].

    Attributes:
        centre, slack: Shape (boxes, neurons).
        generators: Shape (boxes, symbols, neurons). The inputs' symbols come first.
    """

    centre: Floats
    generators: Floats
    slack: Floats

    @property
    def radius(self) -> Floats:
        total = np.abs(self.generators).sum(axis=1) + self.slack
        return total + sum_error(total + np.abs(self.centre), self.generators.shape[1] + 2)

    @property
    def interval(self) -> Interval:
        radius = self.radius
        return Interval(self.centre - radius, self.centre + radius)

    def take(self, neurons: Ints) -> Zonotope:
        return Zonotope(*(part[..., neurons] for part in self))


def weighted_sum(
    parts: Sequence[tuple[Floats | float, Zonotope]], offset: Floats | float
) -> Zonotope:
    """`offset + sum(factor * zonotope)`, with one factor for each box and neuron."""
    boxes, count = parts[0][1].centre.shape
    centre, slack = np.zeros((2, boxes, count))
    generators = np.zeros((boxes, max(part.generators.shape[1] for _, part in parts), count))
    for factor, part in parts:
        factors = np.broadcast_to(factor, centre.shape)
        centre += factors * part.centre
        generators[:, : part.generators.shape[1]] += factors[:, None] * part.generators
        size = np.abs(part.centre) + part.radius
        slack += np.abs(factors) * (part.slack + _OWN_ROUNDING * size)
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
    return line._replace(slack=line.slack + spread + rounding)


class Enclosure:
    """Takes networks through a batch of boxes, whose sides have shape (boxes, n_inputs).

    Attributes:
        blame: Per box and input, its share in the slack so far: halving the largest helps most.
    """

    def __init__(self, boxes: Box) -> None:
        centre, radius = boxes.centre, boxes.radius
        self.varying = np.flatnonzero(radius.any(axis=0))
        self.symbols = len(self.varying)
        generators = np.zeros((len(centre), self.symbols, centre.shape[1]))
        generators[:, np.arange(self.symbols), self.varying] = radius[:, self.varying]
        slack = np.where(boxes.low == boxes.high, 0.0, _OWN_ROUNDING * (np.abs(centre) + radius))
        self.inputs = Zonotope(centre, generators, slack + TINY)
        self.blame = np.zeros((len(centre), self.symbols))
        self._done: list[tuple[Activation, Zonotope, Zonotope]] = []

    def run(self, network: Network, steps: Sequence[Clones] = ()) -> Zonotope:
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
        boxes = len(self.inputs.centre)
        symbols = max((values[source].generators.shape[1] for source in layer.weights), default=0)
        centre, slack = np.tile(layer.bias, (boxes, 1)), np.zeros((boxes, layer.width))
        generators, size, terms = np.zeros((boxes, symbols, layer.width)), np.abs(centre), 2
        for source, block in layer.weights.items():
            value, lengths = values[source], np.abs(block).T
            centre += value.centre @ block.T
            generators[:, : value.generators.shape[1]] += value.generators @ block.T
            slack += value.slack @ lengths
            size += (np.abs(value.centre) + value.radius) @ lengths
            terms += block.shape[1] + 1
        return Zonotope(centre, generators, slack + sum_error(size, 2 * terms))

    def _follow_partners(
        self, activation: Activation, z: Zonotope, alone: Zonotope, step: Clones
    ) -> Zonotope:
        """Use `g(z) = g(y) + slope * (z - y)`, for the multiple `y` of a partner, where tighter."""
        other, partner_z, partner_value = self._done[step.partner_layer]
        for flipped in (False, True):
            identity = relate(activation, other, flipped, _PARAMETER_ROUNDING)
            part = step.only((step.scales < 0) == flipped)
            if identity is None or not len(part.neurons):
                continue
            sizes = np.abs(part.scales) if activation.homogeneous else np.ones(len(part.scales))
            scales, shifts, gains, slopes, offsets = as_floats(identity, sizes)
            ours, theirs = z.take(part.neurons), partner_z.take(part.partners)
            y = weighted_sum([(scales, theirs)], shifts)
            gap = weighted_sum([(1.0, ours), (-1.0, y)], 0.0)
            (low, high), around_y = ours.interval, y.interval
            hull = Interval(np.minimum(low, around_y.low), np.maximum(high, around_y.high))
            least, most = slope_range(activation, hull)
            parts = [(gains, partner_value.take(part.partners)), ((least + most) / 2, gap)]
            paired = weighted_sum([*parts, (slopes, theirs)] if identity.slope else parts, offsets)
            rate, constant = identity.mismatch
            spread = (most - least) / 2 + _OWN_ROUNDING * activation.lipschitz
            slack = paired.slack + spread * gap.interval.magnitude + constant
            slack += (rate + _OWN_ROUNDING * activation.lipschitz) * around_y.magnitude
            # Going alone also leaves the partner's own slack uncancelled, hence the factor.
            better = slack < 2 * alone.slack[:, part.neurons] + paired.slack
            alone = _replace_where(alone, part.neurons, better, paired._replace(slack=slack))
        return alone

    def _add_symbols(self, z: Zonotope, value: Zonotope) -> Zonotope:
        """Turn slack into new symbols, which later layers can cancel."""
        boxes, known, count = value.generators.shape
        chosen = value.slack > _WORTH_A_SYMBOL * value.radius + 4 * TINY
        places = np.cumsum(chosen, axis=1) - 1
        added = int(places.max(initial=-1)) + 1
        generators = np.zeros((boxes, self.symbols + added, count))
        generators[:, :known] = value.generators
        rows, neurons = np.nonzero(chosen)
        generators[rows, self.symbols + places[chosen], neurons] = value.slack[chosen]
        self.symbols += added
        on_inputs = np.abs(z.generators[:, : len(self.varying)])
        shares = value.slack / (value.slack.sum(axis=1, keepdims=True) + TINY) / z.radius
        self.blame[:, : on_inputs.shape[1]] += np.einsum("bin,bn->bi", on_inputs, shares)
        return Zonotope(value.centre, generators, np.where(chosen, 0.0, value.slack))


def _replace_where(old: Zonotope, neurons: Ints, chosen: np.ndarray, new: Zonotope) -> Zonotope:
    missing = max(0, new.generators.shape[1] - old.generators.shape[1])
    generators = np.pad(old.generators, ((0, 0), (0, missing), (0, 0)))
    centre, slack = old.centre.copy(), old.slack.copy()
    rows, columns = np.nonzero(chosen)
    places = rows, neurons[columns]
    centre[places], slack[places] = new.centre[chosen], new.slack[chosen]
    generators[rows, :, places[1]] = 0.0
    generators[rows, : new.generators.shape[1], places[1]] = new.generators[rows, :, columns]
    return Zonotope(centre, generators, slack)


def enclosure_size(networks: Sequence[Network], varying: int) -> int:
    """The most numbers that an enclosure holds for one box with this many varying inputs."""
    total, symbols = varying * networks[0].n_inputs, varying
    for layer in (layer for network in networks for layer in network.layers):
        symbols += 0 if layer.activation.is_identity else layer.width
        total += 2 * symbols * layer.width
    return total
