"""Merging clones, folding constants and dropping dead neurons, through a whole graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network import Network, Precision
from netident.network.intervals import TINY, UNIT, evaluation_error, head_lipschitz
from netident.structure.arithmetic import common_factor, two_product, two_sum
from netident.structure.clones import Symmetry, find_clones
from netident.structure.draft import BIAS, Draft
from netident.structure.steps import FoldConstant, MergeClones, RemoveDead, Step

CANCELLATION = 16
"""How much more rounding may have moved a network than it would move the reduced one.

Without this limit, two huge neurons one bit apart, with opposite outgoing weights, would pass
for clones although their difference is a real function.
"""


class Destinations(NamedTuple):
    """Where the neurons of one original layer went.

    Attributes:
        layer: A layer of the merged network, or -1 for a neuron that was constant or dead.
        position: The neuron in that layer.
        scale: The original preactivation over the merged one, both taken about the pivot.
    """

    layer: Ints
    position: Ints
    scale: Floats


@dataclass(frozen=True, eq=False)
class Merged:
    """Attributes:
    destinations: One entry for each original layer.
    bound: No output moves by more than `bound * max(1, largest |input|)`.
    """

    network: Network
    destinations: tuple[Destinations, ...]
    steps: tuple[Step, ...]
    bound: float


def merge_clones(
    network: Network,
    *,
    symmetries: bool = True,
    linear: bool = False,
    precision: Precision | None = None,
    prune: bool = True,
) -> Merged:
    """Merge hidden clones, within and across layers, until none is left.

    The earliest neuron of a group is kept. The output layer keeps its neurons: to merge
    activated outputs too, put an identity layer after them.

    Args:
        symmetries: Use the activations' flips and scalings; otherwise rows must be equal.
        linear: Also merge opposite ReLU-like neurons. Their linear term becomes a skip.
        precision: Also merge what differs only by rounding to this precision, where that moves
            the outputs no more than the rounding could. None demands exact equality.
        prune: Also fold constant neurons and drop dead ones.
    """
    with np.errstate(all="ignore"):
        draft = Draft(network, precision)
        simplify(draft, symmetries=symmetries, linear=linear, prune=prune)
        bound = float(draft.gap().max(initial=0.0)) * head_lipschitz(network)
    return Merged(draft.network(), _destinations(draft), tuple(draft.steps), bound)


def simplify(
    draft: Draft, *, symmetries: bool = True, linear: bool = False, prune: bool = True
) -> None:
    """Sweep the layers until nothing changes. Every sweep but the last removes a neuron."""
    done = -1
    while done < len(draft.steps):
        done = len(draft.steps)
        for index in reversed(draft.hidden) if prune else ():
            drop_dead(draft, index)
        swept = len(draft.steps)
        for index in draft.hidden:
            draft.measure(index)
            if prune:
                fold_constants(draft, index)
            activation = draft.sheets[index].activation
            merge_layer(
                draft, index, Symmetry.of(activation, linear=linear) if symmetries else Symmetry()
            )
        if swept == len(draft.steps):
            return


def _commit(
    draft: Draft,
    index: int,
    positions: Ints,
    errors: Floats,
    exact: Bools,
    rewrite: Callable[[Draft, Ints], None],
) -> None:
    """Apply `rewrite` to the exact candidates, and to as many others as rounding can explain."""
    chosen = np.arange(len(positions))
    if not exact.all():
        trial = draft.copy()
        rewrite(trial, chosen)
        seed = output_weights(draft)
        costs = np.where(exact, 0.0, draft.influence(index, seed)[positions] * errors)
        budget = min(_rounding(draft, index, seed), CANCELLATION * _rounding(trial, index, seed))
        order = np.argsort(costs, kind="stable")
        affordable = np.cumsum(costs[order]) <= budget
        if affordable.all():
            return draft.adopt(trial)
        chosen = np.sort(order[affordable | exact[order]])
    if len(chosen):
        rewrite(draft, chosen)
    return None


def output_weights(draft: Draft) -> Floats:
    """Weights that make large and small outputs count alike."""
    return 1 / np.maximum(draft.sizes[len(draft.hidden)], 2.0**-400)


def _rounding(draft: Draft, index: int, seed: Floats) -> float:
    """How far rounding the weights into a layer, and the biases after it, could move the outputs."""
    total = 0.0
    for later, sheet in enumerate(draft.sheets[index:], index):
        if later == index or index in sheet.blocks:
            pull = seed if later == len(draft.hidden) else draft.influence(later, seed)
            total += sheet.activation.lipschitz * float(pull @ draft.rounding(later))
    return total / 2


def drop_dead(draft: Draft, index: int) -> None:
    unread = np.ones(draft.sheets[index].width, dtype=bool)
    exact = unread.copy()
    for reader in draft.readers(index):
        weights = reader.blocks[index]
        exact &= ~weights.any(axis=0)
        unread &= (np.abs(weights) <= reader.slack[index]).all(axis=0) if reader.slack else exact
    positions = np.flatnonzero(unread)
    errors, exact = np.where(exact, 0.0, draft.sizes[index])[positions], exact[positions]

    def rewrite(draft: Draft, chosen: Ints) -> None:
        neurons = draft.neurons(index, positions[chosen])
        draft.steps += map(RemoveDead, neurons, exact[chosen].tolist())
        draft.haunt(index, positions[chosen], errors[chosen])
        draft.remove(index, positions[chosen])

    _commit(draft, index, positions, errors, exact, rewrite)


def fold(
    draft: Draft, index: int, positions: Ints, values: Floats, errors: Floats, spread: Floats
) -> None:
    """Replace neurons by constants, from which they differ by at most `errors`."""
    draft.redirect(index, positions, BIAS, np.zeros_like(positions), values, spread)
    draft.haunt(index, positions, errors)
    draft.remove(index, positions)


def fold_constants(draft: Draft, index: int) -> None:
    sheet = draft.sheets[index]
    constant = np.ones(sheet.width, dtype=bool)
    exact = constant.copy()
    for source in sheet.sources:
        weights = sheet.blocks[source]
        exact &= ~weights.any(axis=1)
        constant &= (np.abs(weights) <= sheet.slack[source]).all(axis=1) if sheet.slack else exact
    positions = np.flatnonzero(constant)
    if not len(positions):
        return
    exact, activation = exact[positions], sheet.activation
    values = activation(sheet.blocks[BIAS][positions, 0])
    varying = {source: block[positions] for source, block in sheet.blocks.items() if source != BIAS}
    moved = draft.extent(varying, len(positions)) + sheet.drift[positions]
    errors = activation.lipschitz * moved + evaluation_error(activation, values)
    spread = activation.lipschitz * draft.block(sheet.slack, BIAS, sheet.width)[positions, 0]

    def rewrite(draft: Draft, chosen: Ints) -> None:
        neurons = draft.neurons(index, positions[chosen])
        draft.steps += map(FoldConstant, neurons, values[chosen].tolist(), exact[chosen].tolist())
        fold(draft, index, positions[chosen], values[chosen], errors[chosen], spread[chosen])

    _commit(draft, index, positions, errors, exact, rewrite)


class Pairs(NamedTuple):
    """Neurons of one layer, each with the earlier neuron that it is a clone of."""

    copies: Ints
    layers: Ints
    keepers: Ints
    scale: Floats
    spread: Floats
    exact: Bools

    def take(self, chosen: Ints | Bools) -> "Pairs":
        return Pairs(*(field[chosen] for field in self))  # type: ignore[arg-type]


def clone_pairs(draft: Draft, index: int, symmetry: Symmetry) -> Pairs:
    """The clones that a layer's neurons have in it, or in earlier layers with the same sources."""
    sheet = draft.sheets[index]
    members = {}
    for earlier, other in enumerate(draft.sheets[:index]):
        if other.activation == sheet.activation and set(other.sources) & set(sheet.sources):
            reads_more = np.zeros(other.width, dtype=bool)
            for source in set(other.sources) - set(sheet.sources):
                reads_more |= other.blocks[source].any(axis=1)
            members[earlier] = np.flatnonzero(~reads_more)
    members[index] = np.arange(sheet.width)

    def stack(slack: bool) -> Floats:
        parts = [draft.rows(i, [*sheet.sources, BIAS], slack=slack) for i in members]
        if len(parts) == 1:
            return parts[0]
        return np.vstack([part[kept] for part, kept in zip(parts, members.values(), strict=True)])

    clones = find_clones(stack(False), symmetry, stack(True) if sheet.slack else None)
    layers = np.repeat(list(members), [len(kept) for kept in members.values()])
    positions = np.concatenate(list(members.values()))
    copies = clones.copies[layers[clones.copies] == index]
    keepers = clones.keeper[copies]
    return Pairs(
        positions[copies], layers[keepers], positions[keepers],
        clones.scale[copies], clones.spread[copies], clones.exact[copies],
    )  # fmt: skip


def merge_layer(draft: Draft, index: int, symmetry: Symmetry) -> None:
    pairs = clone_pairs(draft, index, symmetry)
    if not len(pairs.copies):
        return
    if symmetry.scales and _make_ratios_exact(draft, index, pairs):
        pairs = clone_pairs(draft, index, symmetry)
    errors = mismatch(draft, index, pairs)

    def rewrite(draft: Draft, chosen: Ints) -> None:
        now = pairs.take(chosen)
        kept = [
            draft.neurons(i, np.array([k]))[0]
            for i, k in zip(now.layers.tolist(), now.keepers, strict=True)
        ]
        removed = draft.neurons(index, now.copies)
        scales = now.scale * _stretch(draft, index, now)
        draft.steps += map(MergeClones, kept, removed, scales.tolist(), now.exact.tolist())
        absorb(draft, index, now, errors[chosen])

    _commit(draft, index, pairs.copies, errors, pairs.exact, rewrite)


def _stretch(draft: Draft, index: int, pairs: Pairs) -> Floats:
    """The factor from the ratio of two rows now to the ratio of their originals."""
    ratios = draft.sheets[index].stretch[pairs.copies]
    for layer in np.unique(pairs.layers):
        here = pairs.layers == layer
        ratios[here] /= draft.sheets[layer].stretch[pairs.keepers[here]]
    return ratios


def _make_ratios_exact(draft: Draft, index: int, pairs: Pairs) -> bool:
    """Divide keepers by their common factor where a ratio, such as 5/3, is not a float."""
    changed = False
    for layer in np.unique(pairs.layers[pairs.exact]).tolist():
        here = pairs.take(pairs.exact & (pairs.layers == layer))
        sheet = draft.sheets[layer]
        rows = draft.rows(layer, [*sheet.sources, BIAS])[here.keepers]
        largest = np.abs(rows).max(axis=1)
        copied = np.abs(draft.rows(index, [*draft.sheets[index].sources, BIAS])[here.copies]).max(
            axis=1
        )
        product, lost = two_product(np.abs(here.scale), largest)
        inexact = (product != copied) | (lost != 0)
        keepers, first = np.unique(here.keepers[inexact], return_index=True)
        if len(keepers):
            rescale(draft, layer, keepers, common_factor(rows[inexact][first]))
            changed = True
    return changed


def rescale(draft: Draft, index: int, positions: Ints, factors: Floats) -> None:
    """Divide rows of a homogeneous layer by positive `factors`, and multiply what they feed."""
    sheet = draft.sheets[index]
    divisors = np.ones(sheet.width)
    divisors[positions] = factors
    drift = sheet.drift.copy()
    for source, block in sheet.blocks.items():
        sheet.blocks[source] = block / divisors[:, None]
        product, lost = two_product(sheet.blocks[source][positions], factors[:, None])
        drift[positions] += draft.extent(
            {source: (block[positions] - product) - lost}, len(factors)
        )
    sheet.slack = {source: block / divisors[:, None] for source, block in sheet.slack.items()}
    sheet.drift, sheet.stretch = drift / divisors * (1 + 16 * UNIT), sheet.stretch * divisors
    draft.forget_range(index, positions)
    for reader in draft.readers(index):
        block = reader.blocks[index].copy()
        block[:, positions], lost = two_product(block[:, positions], factors)
        draft.update(reader, index, block, np.abs(lost) @ draft.sizes[index][positions])
        if reader.slack:
            reader.slack[index] = reader.slack[index] * divisors


def mismatch(draft: Draft, index: int, pairs: Pairs) -> Floats:
    """A bound on how far each copy's value is from what its keeper makes of it."""
    sheet = draft.sheets[index]
    reflection = sheet.activation.reflection
    errors = sheet.drift[pairs.copies]
    for layer in np.unique(pairs.layers).tolist():
        here = pairs.layers == layer
        now, other = pairs.take(here), draft.sheets[layer]
        errors[here] += np.abs(now.scale) * other.drift[now.keepers]
        for source in sheet.blocks.keys() | other.blocks.keys():
            copied = draft.block(sheet.blocks, source, sheet.width)[now.copies]
            kept = draft.block(other.blocks, source, other.width)[now.keepers]
            product, low = two_product(kept, now.scale[:, None])
            residual, lost = two_sum(copied, -product)
            if source == BIAS and reflection is not None:
                residual = residual - reflection.pivot * (now.scale[:, None] < 0)
            underflow = TINY * ((np.abs(product) < 2.0**-960) & (kept != 0))
            errors[here] += draft.extent(
                {source: np.abs(residual) + np.abs(lost - low) + underflow}, len(kept)
            )
    return sheet.activation.lipschitz * errors


def absorb(draft: Draft, index: int, pairs: Pairs, errors: Floats) -> None:
    """Replace each copy by its keeper."""
    activation = draft.sheets[index].activation
    factors, flipped = np.abs(pairs.scale), pairs.scale < 0
    if flipped.any():
        assert activation.reflection is not None
        sign, slope, offset, pivot = activation.reflection
        factors = np.where(flipped, sign * factors, factors)
        positions = pairs.copies[flipped]
        ones = np.ones(len(positions))
        if offset or slope * pivot:
            draft.redirect(
                index, positions, BIAS, 0 * positions, (offset + slope * pivot) * ones, 0 * ones
            )
        if slope:
            draft.bypass(index, positions, -slope * ones)
        errors = errors + flipped * reflection_error(draft, index)[pairs.copies]
    for layer in np.unique(pairs.layers).tolist():
        here = pairs.layers == layer
        now = pairs.take(here)
        draft.redirect(index, now.copies, layer, now.keepers, factors[here], now.spread)
    draft.haunt(index, pairs.copies, errors)
    draft.remove(index, pairs.copies)


def reflection_error(draft: Draft, index: int) -> Floats:
    """How far the reflection is off for each neuron, since its slope is a rounded sum."""
    sheet = draft.sheets[index]
    left, right = (np.array(tail.slope) for tail in sheet.activation.tails)
    lost = abs(float(two_sum(left, right)[1]))
    return (
        lost * (draft.extent(sheet.blocks, sheet.width) + sheet.drift)
        if lost
        else np.zeros(sheet.width)
    )


def _destinations(draft: Draft) -> tuple[Destinations, ...]:
    numbers = draft.layer_numbers()
    found = []
    for index, sheet in enumerate(draft.sheets):
        width = draft.original.layers[index].width
        where = Destinations(np.full(width, -1), np.full(width, -1), np.zeros(width))
        where.layer[sheet.ids] = numbers.get(index, -1)
        where.position[sheet.ids] = np.arange(sheet.width)
        where.scale[sheet.ids] = sheet.stretch
        found.append(where)
    for step in reversed(draft.steps):
        if isinstance(step, MergeClones):
            kept, removed = found[step.kept.layer], found[step.removed.layer]
            removed.layer[step.removed.position] = kept.layer[step.kept.position]
            removed.position[step.removed.position] = kept.position[step.kept.position]
            removed.scale[step.removed.position] = step.scale * kept.scale[step.kept.position]
    return tuple(found)
