"""Merging clones, folding constants and dropping dead neurons, through a whole graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network import Network, Precision
from netident.network.intervals import evaluation_error
from netident.numerics.error_free import common_factor, two_product
from netident.structure.clones import Symmetry, find_clones
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.gaps import bound, influence, rounding_budget
from netident.structure.reducing.rewrites import Pairs, absorb, fold, mismatch, rescale
from netident.structure.steps import FoldConstant, MergeClones, RemoveDead, Step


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
    """A network without clones.

    Attributes:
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
    goes_on: Callable[[int], bool] = lambda _: True,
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
        goes_on: Is asked before each layer, whose clones are left if it says no.
    """
    with np.errstate(all="ignore"):
        draft = Draft(network, precision)
        simplify(draft, symmetries=symmetries, linear=linear, prune=prune, goes_on=goes_on)
        return Merged(draft.network(), _destinations(draft), tuple(draft.steps), bound(draft))


def simplify(
    draft: Draft,
    *,
    symmetries: bool = True,
    linear: bool = False,
    prune: bool = True,
    goes_on: Callable[[int], bool] = lambda _: True,
) -> None:
    """Sweep the layers until nothing changes. Every sweep but the last removes a neuron."""
    settled = -1
    while settled < len(draft.steps):
        for index in reversed(draft.hidden) if prune else ():
            drop_dead(draft, index)
        settled = len(draft.steps)
        for index in draft.hidden:
            if draft.steps:
                draft.measure(index)
            if prune:
                fold_constants(draft, index)
            symmetry = Symmetry.of(draft.layers[index].activation, linear=linear)
            if goes_on(index):
                merge_layer(draft, index, symmetry if symmetries else Symmetry())


def _commit(
    draft: Draft,
    index: int,
    positions: Ints,
    errors: Floats,
    exact: Bools,
    rewrite: Callable[[Draft, Ints], None],
) -> bool:
    """Apply `rewrite` to the exact candidates, and to as many others as rounding can explain.

    Returns whether that was all of them.
    """
    chosen = np.arange(len(positions))
    if not exact.all():
        trial = draft.copy()
        rewrite(trial, chosen)
        costs = np.where(exact, 0.0, influence(draft)[index][positions] * errors)
        order = np.argsort(costs, kind="stable")
        affordable = np.cumsum(costs[order]) <= rounding_budget(draft, trial, index)
        if affordable.all():
            draft.adopt(trial)
            return True
        chosen = np.sort(order[affordable | exact[order]])
    if len(chosen):
        rewrite(draft, chosen)
    return len(chosen) == len(positions)


def _negligible(rows: Floats, slack: Floats) -> Bools:
    """Which rows are within their slack of zero. The first entry rules out nearly all."""
    small = np.all(np.abs(rows[:, :1]) <= slack[:, :1], axis=1)
    small[small] = (np.abs(rows[small]) <= slack[small]).all(axis=1)
    return small


def unread(draft: Draft, index: int) -> tuple[Bools, Bools]:
    """Which neurons nothing reads: up to rounding, and exactly."""
    nearly, exactly = np.ones((2, draft.layers[index].width), dtype=bool)
    for reader in draft.readers(index):
        weights = reader.blocks[index]
        zero = ~weights.any(axis=0)
        if reader is draft.layers[-1] and draft.original.head and reader.activation.is_identity:
            # A softmax ignores what is added to all its inputs alike.
            zero = (weights == weights[:1]).all(axis=0)
        exactly &= zero
        nearly &= zero | _negligible(weights.T, reader.slack[index].T) if reader.slack else zero
    return nearly, exactly


def unfed(draft: Draft, index: int) -> tuple[Bools, Bools]:
    """Which neurons read nothing: up to rounding, and exactly."""
    layer = draft.layers[index]
    nearly, exactly = np.ones((2, layer.width), dtype=bool)
    for source in layer.sources:
        weights = layer.blocks[source]
        zero = ~weights.any(axis=1)
        exactly &= zero
        nearly &= _negligible(weights, layer.slack[source]) if layer.slack else zero
    return nearly, exactly


def drop_dead(draft: Draft, index: int) -> None:
    nearly, exact = unread(draft, index)
    positions = np.flatnonzero(nearly)
    errors, exact = np.where(exact, 0.0, draft.sizes[index])[positions], exact[positions]

    def rewrite(draft: Draft, chosen: Ints) -> None:
        neurons = draft.neurons(index, positions[chosen])
        draft.steps += map(RemoveDead, neurons, exact[chosen].tolist())
        draft.add_error_term(index, positions[chosen], errors[chosen])
        draft.remove(index, positions[chosen])

    _commit(draft, index, positions, errors, exact, rewrite)


def fold_constants(draft: Draft, index: int) -> None:
    nearly, exact = unfed(draft, index)
    if not nearly.any():
        return
    layer, positions = draft.layers[index], np.flatnonzero(nearly)
    exact, activation = exact[positions], layer.activation
    values = activation(layer.blocks[BIAS][positions, 0])
    varying = {source: block[positions] for source, block in layer.blocks.items() if source != BIAS}
    moved = draft.extent(varying, len(positions)) + layer.drift[positions]
    errors = activation.lipschitz * moved + evaluation_error(activation, values)
    spread = activation.lipschitz * draft.block(layer.slack, BIAS, layer.width)[positions, 0]

    def rewrite(draft: Draft, chosen: Ints) -> None:
        neurons = draft.neurons(index, positions[chosen])
        draft.steps += map(FoldConstant, neurons, values[chosen].tolist(), exact[chosen].tolist())
        fold(draft, index, positions[chosen], values[chosen], errors[chosen], spread[chosen])

    _commit(draft, index, positions, errors, exact, rewrite)


def clone_pairs(draft: Draft, index: int, symmetry: Symmetry, *, exact: bool = False) -> Pairs:
    """The clones that a layer's neurons have in it, or in earlier layers with the same sources."""
    layer = draft.layers[index]
    members = {}
    siblings = {other.index for source in layer.sources for other in draft.readers(source)}
    for earlier in sorted(siblings):
        other = draft.layers[earlier]
        if earlier < index and other.activation == layer.activation:
            reads_more = np.zeros(other.width, dtype=bool)
            for source in set(other.sources) - set(layer.sources):
                reads_more |= other.blocks[source].any(axis=1)
            members[earlier] = np.flatnonzero(~reads_more)
    members[index] = np.arange(layer.width)

    def stack(slack: bool) -> Floats:
        parts = [draft.rows(i, [*layer.sources, BIAS], slack=slack) for i in members]
        if len(parts) == 1:
            return parts[0]
        return np.vstack([part[kept] for part, kept in zip(parts, members.values(), strict=True)])

    clones = find_clones(stack(False), symmetry, stack(True) if layer.slack and not exact else None)
    layers = np.repeat(list(members), [len(kept) for kept in members.values()])
    positions = np.concatenate(list(members.values()))
    keepers = layers[clones.keeper], positions[clones.keeper]
    pairs = Pairs(positions, *keepers, clones.scale, clones.spread, clones.exact)
    return pairs.take(clones.copies[layers[clones.copies] == index])


def clone_steps(draft: Draft, index: int, pairs: Pairs) -> list[MergeClones]:
    """The pairs in terms of the original neurons."""
    steps: list[MergeClones] = []
    for layer, here in pairs.by_layer():
        now = pairs.take(here)
        stretch = draft.layers[index].stretch[now.copies] / draft.layers[layer].stretch[now.keepers]
        kept, removed = draft.neurons(layer, now.keepers), draft.neurons(index, now.copies)
        steps += map(MergeClones, kept, removed, (now.scale * stretch).tolist(), now.exact.tolist())
    return steps


def merge_layer(draft: Draft, index: int, symmetry: Symmetry, *, exact: bool = False) -> None:
    pairs = clone_pairs(draft, index, symmetry, exact=exact)
    if not len(pairs.copies):
        return
    if symmetry.scales and _make_ratios_exact(draft, index, pairs.take(pairs.exact)):
        pairs = clone_pairs(draft, index, symmetry, exact=exact)
    errors = mismatch(draft, index, pairs)

    def rewrite(draft: Draft, chosen: Ints) -> None:
        draft.steps += clone_steps(draft, index, pairs.take(chosen))
        absorb(draft, index, pairs.take(chosen), errors[chosen])

    if not _commit(draft, index, pairs.copies, errors, pairs.exact, rewrite):
        # Two neurons that were too far from their keeper may be exact clones of each other.
        merge_layer(draft, index, symmetry, exact=True)


def _make_ratios_exact(draft: Draft, index: int, pairs: Pairs) -> bool:
    """Divide keepers by their common factor where a ratio, such as 5/3, is not a float."""
    pairs = pairs.take(np.abs(np.frexp(pairs.scale)[0]) != 0.5)
    sources, changed = [*draft.layers[index].sources, BIAS], False
    for layer, here in pairs.by_layer():
        now = pairs.take(here)
        kept, copied = (
            draft.rows(layer, sources)[now.keepers],
            draft.rows(index, sources)[now.copies],
        )
        product, lost = two_product(np.abs(now.scale), np.abs(kept).max(axis=1))
        inexact = (product != np.abs(copied).max(axis=1)) | (lost != 0)
        keepers, first = np.unique(now.keepers[inexact], return_index=True)
        if len(keepers):
            rescale(draft, layer, keepers, common_factor(kept[inexact][first]))
            changed = True
    return changed


def _destinations(draft: Draft) -> tuple[Destinations, ...]:
    numbers = draft.layer_numbers()
    found = []
    for index, layer in enumerate(draft.layers):
        width = draft.original.layers[index].width
        where = Destinations(np.full(width, -1), np.full(width, -1), np.zeros(width))
        where.layer[layer.ids] = numbers.get(index, -1)
        where.position[layer.ids] = np.arange(layer.width)
        where.scale[layer.ids] = layer.stretch
        found.append(where)
    for step in reversed(draft.steps):
        if isinstance(step, MergeClones):
            kept, removed = found[step.kept.layer], found[step.removed.layer]
            removed.layer[step.removed.position] = kept.layer[step.kept.position]
            removed.position[step.removed.position] = kept.position[step.kept.position]
            removed.scale[step.removed.position] = step.scale * kept.scale[step.kept.position]
    return tuple(found)
