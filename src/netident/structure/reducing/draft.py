"""A network being rewritten, with an account of how far each rewrite may move its outputs.

Every rewrite replaces neurons by affine functions of other values. What that leaves unexplained
becomes an *error term*: one more source of the layers that read the neuron, whose value is unknown
but bounded. With its error terms, a draft computes exactly the original function. Without them it
is the new network, so their reach to the outputs bounds the gap between the two.

Sizes and errors are in units of `max(1, largest |input|)`, or absolute when there is a box.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.errors import InputError
from netident.network import BIAS, INPUT, Layer, Network, Precision
from netident.network.intervals import Interval, activate, affine_bounds, magnitude
from netident.network.moves import PADDING, Connections
from netident.network.rounding import Rounding, stored_unit
from netident.numerics.error_free import abs_product, add_product, add_rows
from netident.numerics.float64 import UNIT, round_up, sum_error
from netident.structure.steps import Neuron, Step


def _is_rectifier(activation: Activation) -> bool:
    """Whether it is zero on the left and a rising line on the right."""
    return activation.homogeneous and activation.tails[0].slope == 0 < activation.tails[1].slope


@dataclass
class DraftLayer:
    """One layer of a draft. Its arrays are replaced, never changed in place.

    Attributes:
        blocks: Weights by source, `BIAS` included, and error terms under lower numbers still.
        slack: How far each weight may be from its value before any rounding. Empty when only
            exact equalities count.
        ids: The neurons' original positions. Added neurons continue the count.
        drift: A bound on what float64 rounding in the rewrites added to each preactivation.
        stretch: Each original row over the present one.
        issued: How many ids have been given out.
    """

    index: int
    name: str
    activation: Activation
    blocks: dict[int, Floats]
    slack: dict[int, Floats]
    ids: Ints
    drift: Floats
    stretch: Floats
    issued: int

    @property
    def width(self) -> int:
        return len(self.ids)

    @property
    def sources(self) -> list[int]:
        """The input and the layers that this one reads."""
        return sorted(s for s, block in self.blocks.items() if s >= INPUT and block.shape[1])


class Draft:
    """A network that can be edited. `copy` is cheap, so a rewrite can be tried and dropped.

    Args:
        precision: Treat weights as rounded to this; if it is the network's, each tensor to its
            own. None treats them as exact.
        ranges: Bounds on every source's values, which confine the draft to a box.
    """

    def __init__(
        self,
        network: Network,
        precision: Precision | None = None,
        ranges: Mapping[int, Interval] | None = None,
    ) -> None:
        self.original, self.precision = network, precision
        self.roundings = network.roundings
        if precision not in (None, network.precision):
            uniform = Rounding(precision)
            self.roundings = tuple(dict.fromkeys(own, uniform) for own in self.roundings)
        self.layers = [self._editable(index, layer) for index, layer in enumerate(network.layers)]
        self.steps: list[Step] = []
        self._last_error_term = BIAS
        self._reading: dict[int, tuple[int, ...]] = {}
        for index, layer in enumerate(network.layers):
            for source in layer.weights:
                self._reading[source] = (*self._reading.get(source, ()), index)
        self.ranges = dict(ranges or {})
        inputs = self.ranges[INPUT].magnitude if ranges else np.ones(network.n_inputs)
        self.sizes = {BIAS: np.ones(1), INPUT: inputs}
        for index in range(len(self.layers)):
            self.measure(index)
        self.start = self.copy()
        """The draft before any rewrite."""
        for edited in self.start.layers:
            edited.slack = {}

    def _editable(self, index: int, layer: Layer) -> DraftLayer:
        blocks = layer.tensors
        slack = {}
        if self.precision is not None:
            # Room for storage, for one earlier pass through float32 or finer, and for arithmetic.
            slack = {
                s: own.widened(np.abs(blocks[s]), stored_unit(own.precision) + 4 * UNIT, 2)
                for s, own in self.roundings[index].items()
            }
        width = layer.width
        ids, drift, stretch = np.arange(width), np.zeros(width), np.ones(width)
        return DraftLayer(
            index, layer.name, layer.activation, blocks, slack, ids, drift, stretch, width
        )

    def copy(self) -> Draft:
        other = copy(self)
        other.layers = [replace(s, blocks=dict(s.blocks), slack=dict(s.slack)) for s in self.layers]
        other.steps, other.sizes, other.ranges = [*self.steps], {**self.sizes}, {**self.ranges}
        other._reading = {**self._reading}
        return other

    def adopt(self, trial: Draft) -> None:
        vars(self).update(vars(trial))

    @property
    def hidden(self) -> range:
        return range(len(self.layers) - 1)

    def neurons(self, index: int, positions: Ints) -> list[Neuron]:
        layer = self.layers[index]
        return [Neuron(index, layer.name, position) for position in layer.ids[positions].tolist()]

    def readers(self, source: int) -> list[DraftLayer]:
        """The layers that read a source, in order."""
        layers = (self.layers[index] for index in self._reading.get(source, ()))
        return [layer for layer in layers if source in layer.blocks]

    def connections(self, index: int, *, slack: bool = False) -> Connections:
        """The weights around a layer, or their slack, for a move to replace."""
        own, readers = self.layers[index], self.readers(index)
        if slack:
            return Connections(index, own.slack, [x.slack for x in readers if x.slack])
        return Connections(index, own.blocks, [x.blocks for x in readers])

    def block(self, blocks: Mapping[int, Floats], source: int, height: int) -> Floats:
        return blocks[source] if source in blocks else np.zeros((height, len(self.sizes[source])))

    def rows(self, index: int, sources: Sequence[int], *, slack: bool = False) -> Floats:
        """A layer's weights from `sources`, or their slack, side by side."""
        layer = self.layers[index]
        blocks = layer.slack if slack else layer.blocks
        return np.hstack([self.block(blocks, source, layer.width) for source in sources])

    def extent(self, blocks: Mapping[int, Floats], height: int) -> Floats:
        """A bound on `sum(|blocks[s]| @ |values[s]|)`."""
        total = sum(
            (abs_product(block, self.sizes[s]) for s, block in blocks.items()), np.zeros(height)
        )
        return round_up(total, sum(block.shape[1] + 1 for block in blocks.values()))

    def range_of(self, source: int) -> Interval:
        if source == BIAS:
            return Interval(np.ones(1), np.ones(1))
        return self.ranges.get(source) or Interval(-self.sizes[source], self.sizes[source])

    def enclose(self, blocks: Mapping[int, Floats], height: int) -> Interval:
        """Bounds on `sum(blocks[s] @ values[s])` over the box."""
        return affine_bounds(blocks, np.zeros(height), {s: self.range_of(s) for s in blocks})

    def span(self, blocks: Mapping[int, Floats], height: int) -> Floats:
        """Like `extent`, but on a box terms may cancel."""
        extent = self.extent(blocks, height)
        return np.fmin(extent, self.enclose(blocks, height).magnitude) if self.ranges else extent

    def measure(self, index: int) -> None:
        """Bound a layer's values afresh: rewrites upstream may have cancelled large terms."""
        layer = self.layers[index]
        if self.ranges:
            low, high = self.enclose(layer.blocks, layer.width)
            drift = layer.drift + 4 * UNIT * np.maximum(np.abs(low), np.abs(high))
            fresh = activate(layer.activation, Interval(low - drift, high + drift))
            self.ranges[index] = fresh.meet(self.ranges[index])
            self.sizes[index] = self.ranges[index].magnitude
        else:
            one_sided = index in self.hidden and _is_rectifier(layer.activation)
            reach = self._ceiling(layer) if one_sided else self.extent(layer.blocks, layer.width)
            self.sizes[index] = magnitude(layer.activation, reach + layer.drift)

    def _ceiling(self, layer: DraftLayer) -> Floats:
        """`extent` without the terms that cannot be positive, which a ReLU never passes on."""
        signed = {
            source: block
            for source, block in layer.blocks.items()
            if source == BIAS or (source >= 0 and _is_rectifier(self.layers[source].activation))
        }
        others = {source: block for source, block in layer.blocks.items() if source not in signed}
        extent, terms = self.extent(signed, layer.width), sum(x.shape[1] for x in signed.values())
        total = sum(block @ self.sizes[source] for source, block in signed.items())
        positive = np.fmin(extent, (extent + total) / 2 + sum_error(extent, terms + 4))
        return round_up(positive + self.extent(others, layer.width), 2)

    def forget_range(self, index: int, positions: Ints) -> None:
        """Measure neurons whose values have changed."""
        if self.ranges:
            low, high = (side.copy() for side in self.ranges[index])
            low[positions], high[positions] = -np.inf, np.inf
            self.ranges[index] = Interval(low, high)
        self.measure(index)

    def update(self, layer: DraftLayer, source: int, block: Floats, drift: Floats) -> None:
        """Set a block whose computation may have moved the preactivations by `drift`."""
        if not np.isfinite(block).all():
            raise InputError(f"The weights of layer {layer.name!r} are too large to add up.")
        if source >= INPUT and source not in layer.blocks:
            self._reading[source] = tuple(sorted({*self._reading.get(source, ()), layer.index}))
        layer.blocks[source] = block
        layer.drift = round_up(layer.drift + drift, block.shape[1] + 1)

    def redirect(
        self,
        index: int,
        positions: Ints,
        source: int,
        targets: Ints,
        factors: Floats,
        spread: Floats,
    ) -> None:
        """Make the readers of some neurons also read `factors` times the `targets` of `source`.

        Args:
            spread: How uncertain rounding has left each factor.
        """
        if not len(positions):
            return
        columns, targets = np.unique(targets, return_inverse=True)
        for reader in self.readers(index):
            outgoing = reader.blocks[index][:, positions].T
            block = self.block(reader.blocks, source, reader.width).copy()
            sums, error = add_rows(block[:, columns].T, targets, outgoing, factors)
            block[:, columns] = sums.T
            self.update(reader, source, block, self.sizes[source][columns] @ error)
            if reader.slack:
                added = reader.slack[index][:, positions].T * np.abs(factors)[:, None]
                np.add.at(error, targets, added + np.abs(outgoing) * spread[:, None])
                reader.slack[source] = self.block(reader.slack, source, reader.width).copy()
                reader.slack[source][:, columns] += error.T

    def bypass(self, index: int, positions: Ints, slopes: Floats) -> None:
        """Make the readers of some neurons also read `slopes` times their preactivations."""
        if not len(positions):
            return
        layer = self.layers[index]
        self.add_error_term(index, positions, np.abs(slopes) * layer.drift[positions])
        for reader in self.readers(index):
            outgoing = reader.blocks[index][:, positions]
            left, lost = add_rows(
                np.zeros(outgoing.T.shape), np.arange(len(slopes)), outgoing.T, slopes
            )
            for source, block in layer.blocks.items():
                right = block[positions]
                base = self.block(reader.blocks, source, reader.width)
                sums, error = add_product(base, left.T, right)
                drift = error @ self.sizes[source] + (np.abs(right) @ self.sizes[source]) @ lost
                self.update(reader, source, sums, drift)
                if source in layer.slack:
                    error += (reader.slack[index][:, positions] * np.abs(slopes)) @ np.abs(right)
                    error += np.abs(left.T) @ layer.slack[source][positions]
                    reader.slack[source] = self.block(reader.slack, source, reader.width) + error

    def add_error_term(self, index: int, positions: Ints, errors: Floats) -> None:
        """Record that what stands in for some neurons may differ from them by `errors`."""
        positions, errors = positions[errors != 0], errors[errors != 0]
        if len(positions):
            term = self._last_error_term = self._last_error_term - 1
            self.sizes[term] = round_up(errors, 8)
            for reader in self.readers(index):
                reader.blocks[term] = reader.blocks[index][:, positions]

    def select(self, index: int, positions: Ints) -> None:
        """Keep only these neurons of a layer, in this order."""
        layer = self.layers[index]
        self.connections(index).reorder(positions)
        self.connections(index, slack=True).reorder(positions)
        layer.ids, layer.drift = layer.ids[positions], layer.drift[positions]
        layer.stretch = layer.stretch[positions]
        self.sizes[index] = self.sizes[index][positions]
        if self.ranges:
            self.ranges[index] = Interval(*(side[positions] for side in self.ranges[index]))

    def remove(self, index: int, positions: Ints) -> None:
        if len(positions):
            self.select(index, np.delete(np.arange(self.layers[index].width), positions))

    def append(self, index: int, blocks: Mapping[int, Floats]) -> Ints:
        """Add neurons that nothing reads yet, and return their positions."""
        layer, count = self.layers[index], len(blocks[BIAS])
        if not count:
            return np.arange(0)
        order = np.append(np.arange(layer.width), np.full(count, PADDING))
        self.connections(index).reorder(order)
        self.connections(index, slack=True).reorder(order)
        for source in layer.blocks.keys() & blocks.keys():
            # Padding has just made these arrays, so no copy of the draft shares them.
            layer.blocks[source][layer.width :] = blocks[source]
            if source in layer.slack:
                layer.slack[source][layer.width :] = 4 * UNIT * np.abs(blocks[source])
        layer.ids = np.append(layer.ids, layer.issued + np.arange(count))
        layer.issued += count
        layer.drift = np.append(layer.drift, np.zeros(count))
        layer.stretch = np.append(layer.stretch, np.ones(count))
        if self.ranges:
            low, high = self.ranges[index]
            unknown = np.full(count, np.inf)
            self.ranges[index] = Interval(np.append(low, -unknown), np.append(high, unknown))
        self.measure(index)
        return np.arange(layer.width - count, layer.width)

    def layer_numbers(self) -> dict[int, int]:
        """The number that each source has in `network()`, which leaves out empty layers."""
        kept = [index for index in self.hidden if self.layers[index].width]
        return {INPUT: INPUT} | {old: new for new, old in enumerate([*kept, len(self.hidden)])}

    def network(self) -> Network:
        numbers = self.layer_numbers()
        layers: list[Layer] = []
        for layer in (self.layers[index] for index in numbers if index != INPUT):
            weights = {numbers[s]: layer.blocks[s] for s in layer.sources if layer.blocks[s].any()}
            if not weights and not layers:
                weights = {INPUT: np.zeros((layer.width, self.original.n_inputs))}
            layers.append(Layer(layer.name, weights, layer.blocks[BIAS][:, 0], layer.activation))
        return replace(self.original, layers=tuple(layers))
