"""The identities of an activation, as edits to a draft. None of them searches for anything."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.numerics.error_free import two_product, two_sum, underflow
from netident.numerics.float64 import UNIT
from netident.structure.reducing.draft import BIAS, Draft


class Pairs(NamedTuple):
    """Neurons of one layer, each with the neuron that can stand in for it.

    Attributes:
        layers: The layer of each keeper: the copy's own, or an earlier one.
    """

    copies: Ints
    layers: Ints
    keepers: Ints
    scale: Floats
    spread: Floats
    exact: Bools

    @staticmethod
    def within(index: int, copies: Ints, keepers: Ints, scale: Floats) -> "Pairs":
        count = len(copies)
        layers, exact = np.full(count, index), np.zeros(count, dtype=bool)
        return Pairs(copies, layers, keepers, scale, np.zeros(count), exact)

    def take(self, chosen: Ints | Bools) -> "Pairs":
        return Pairs._make(field[chosen] for field in self)

    def by_layer(self) -> list[tuple[int, Bools]]:
        return [(layer, self.layers == layer) for layer in np.unique(self.layers).tolist()]


def add_constants(
    draft: Draft, index: int, positions: Ints, values: Floats | float, spread: Floats | float = 0.0
) -> None:
    """Make the readers of some neurons add `values` to them."""
    ones = np.ones(len(positions))
    draft.redirect(index, positions, BIAS, np.zeros_like(positions), values * ones, spread * ones)


def fold(
    draft: Draft,
    index: int,
    positions: Ints,
    values: Floats,
    errors: Floats,
    spread: Floats | float = 0.0,
) -> None:
    """Replace neurons by constants, from which they differ by at most `errors`."""
    add_constants(draft, index, positions, values, spread)
    draft.add_error_term(index, positions, errors)
    draft.remove(index, positions)


def rescale(draft: Draft, index: int, positions: Ints, factors: Floats) -> None:
    """Divide rows of a homogeneous layer by positive `factors`, and multiply what they feed."""
    layer = draft.layers[index]
    divisors = np.ones(layer.width)
    divisors[positions] = factors
    drift, incoming = layer.drift.copy(), dict(layer.blocks)
    outgoing = [reader.blocks[index][:, positions] for reader in draft.readers(index)]
    draft.connections(index).rescale(divisors)
    draft.connections(index, slack=True).rescale(divisors)
    for source, block in incoming.items():
        product, lost = two_product(layer.blocks[source][positions], factors[:, None])
        misfit = np.abs((block[positions] - product) - lost) + underflow(product, block[positions])
        drift[positions] += draft.extent({source: misfit}, len(factors))
    layer.drift, layer.stretch = drift / divisors * (1 + 16 * UNIT), layer.stretch * divisors
    draft.forget_range(index, positions)
    for reader, before in zip(draft.readers(index), outgoing, strict=True):
        product, lost = two_product(before, factors)
        misfit = np.abs(lost) + underflow(product, before)
        draft.update(reader, index, reader.blocks[index], misfit @ draft.sizes[index][positions])


def _reflection_error(draft: Draft, index: int, positions: Ints) -> Floats:
    """How far the reflection is off for some neurons, as its slope is a rounded sum."""
    layer = draft.layers[index]
    left, right = (np.array(tail.slope) for tail in layer.activation.tails)
    if not (lost := abs(float(two_sum(left, right)[1]))):
        return np.zeros(len(positions))
    return lost * (draft.extent(layer.blocks, layer.width) + layer.drift)[positions]


def _reflect(draft: Draft, index: int, positions: Ints) -> float:
    """Pass on the affine part of `g(z) = sign * g(pivot - z) + affine(z)`, and return the sign."""
    reflection = draft.layers[index].activation.reflection
    if reflection is None or not len(positions):
        return 1.0
    sign, slope, offset, _ = reflection
    if offset:
        add_constants(draft, index, positions, -sign * offset)
    if slope:
        draft.bypass(index, positions, np.full(len(positions), -sign * slope))
    draft.add_error_term(index, positions, _reflection_error(draft, index, positions))
    return sign


def flip(draft: Draft, index: int, positions: Ints, pivot: float = 0.0) -> None:
    """Turn some preactivations `z` into `pivot - z`. Linear terms become skips."""
    layer = draft.layers[index]
    chosen = np.isin(np.arange(layer.width), positions)
    _, lost = two_sum(-layer.blocks[BIAS][:, 0], np.where(chosen, pivot, 0.0))
    sign = _reflect(draft, index, positions)
    draft.connections(index).negate(chosen, sign, pivot)
    draft.update(layer, BIAS, layer.blocks[BIAS], np.abs(lost))
    layer.stretch = np.where(chosen, -layer.stretch, layer.stretch)
    draft.forget_range(index, positions)


def mismatch(draft: Draft, index: int, pairs: Pairs) -> Floats:
    """A bound on how far each copy's value is from what its keeper makes of it."""
    edited = draft.layers[index]
    reflection = edited.activation.reflection
    errors = edited.drift[pairs.copies]
    for layer, here in pairs.by_layer():
        now, other = pairs.take(here), draft.layers[layer]
        residuals, rounded = {}, {}
        for source in edited.blocks.keys() | other.blocks.keys():
            copied = draft.block(edited.blocks, source, edited.width)[now.copies]
            kept = draft.block(other.blocks, source, other.width)[now.keepers]
            product, low = kept * now.scale[:, None], np.zeros(1)
            if (np.abs(now.scale) != 1).any():
                low = np.abs(two_product(kept, now.scale[:, None])[1]) + underflow(product, kept)
            residuals[source], lost = two_sum(copied, -product)
            rounded[source] = np.abs(lost) + low
        if reflection is not None:
            shifts = np.where(now.scale < 0, reflection.pivot, 0.0)[:, None]
            residuals[BIAS], lost = two_sum(residuals[BIAS], -shifts)
            rounded[BIAS] += np.abs(lost)
        errors[here] += draft.span(residuals, len(now.scale)) + draft.extent(
            rounded, len(now.scale)
        )
        errors[here] += np.abs(now.scale) * other.drift[now.keepers]
    return edited.activation.lipschitz * errors


def absorb(draft: Draft, index: int, pairs: Pairs, errors: Floats) -> None:
    """Replace each copy by its keeper, with the `errors` that `mismatch` gives."""
    opposite = pairs.scale < 0
    sign = _reflect(draft, index, pairs.copies[opposite])
    factors = np.where(opposite, -sign, 1.0) * pairs.scale
    for layer, here in pairs.by_layer():
        now = pairs.take(here)
        draft.redirect(index, now.copies, layer, now.keepers, factors[here], now.spread)
    draft.add_error_term(index, pairs.copies, errors)
    draft.remove(index, pairs.copies)


def carry(
    draft: Draft, index: int, positions: Ints, outgoing: Mapping[int, Floats], slope: float
) -> None:
    """Route linear terms through unread neurons, and take the same terms off the skips.

    What the neurons send to their readers must add up to `slope` times their preactivations.

    Args:
        outgoing: By reader, the weights that it gives these neurons.
    """
    connect(draft, index, positions, outgoing)
    draft.bypass(index, positions, np.full(len(positions), -slope))


def connect(draft: Draft, index: int, positions: Ints, outgoing: Mapping[int, Floats]) -> None:
    for later, weights in outgoing.items():
        block = draft.layers[later].blocks[index].copy()
        block[:, positions] = weights
        draft.update(draft.layers[later], index, block, np.zeros(len(block)))


def add_pairs(
    draft: Draft,
    index: int,
    blocks: Mapping[int, Floats],
    outgoing: Mapping[int, Floats],
    gain: float,
) -> Ints:
    """Carry linear terms by `g(z) - g(-z) = gain * z`. Returns the positions of the `g(z)`."""
    forward = draft.append(index, blocks)
    backward = draft.append(index, {source: -block for source, block in blocks.items()})
    connect(draft, index, backward, {later: -weights / gain for later, weights in outgoing.items()})
    carry(
        draft, index, forward, {later: weights / gain for later, weights in outgoing.items()}, gain
    )
    draft.add_error_term(index, forward, _reflection_error(draft, index, forward))
    return forward


def cut_skip(draft: Draft, later: int, source: int) -> Floats:
    """Drop what is left of a block. Returns how far that may move the preactivations."""
    reader = draft.layers[later]
    reader.slack.pop(source, None)
    moved = draft.extent({source: reader.blocks.pop(source)}, reader.width)
    reader.drift = (reader.drift + moved) * (1 + 4 * UNIT)
    return moved
