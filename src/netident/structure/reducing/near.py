"""Neurons that are almost clones: finding them, and merging them while a bound allows."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.numerics.nearest import nearest_rows
from netident.structure.clones import Symmetry, normalise
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.gaps import bound, influence
from netident.structure.reducing.merging import clone_steps, simplify
from netident.structure.reducing.rewrites import Pairs, absorb, fold, mismatch
from netident.structure.steps import MergeNear, RemoveFlat

_ROUNDS = 16
"""Each round spends part of what is left of `atol`, so later ones find little."""


class Neighbours(NamedTuple):
    """For each row, the nearest other one under a symmetry.

    Attributes:
        scale: The multiple of the partner that comes closest to the row.
        distance: What that leaves, over the row's length. Infinite where there is no partner.
    """

    partner: Ints
    scale: Floats
    distance: Floats


def nearest_neighbours(rows: Floats, symmetry: Symmetry, within: float = np.inf) -> Neighbours:
    """Partners further than `within` may be missed, which spares most comparisons."""
    centred = symmetry.centre(rows)
    points = normalise(rows, symmetry._replace(flips=False))[0]
    points = points / max(np.abs(points).max(initial=0.0), 2.0**-1000)
    # `distance` is relative to the row itself, not to its representative, hence the margin.
    reach = None if np.isinf(within) else 1.5 * within * np.linalg.norm(points, axis=1)
    partner = nearest_rows(points, points, flips=symmetry.flips, among="rest", reach=reach)

    unit = np.maximum(np.abs(centred).max(axis=1, keepdims=True), 2.0**-1000)
    own, other = centred / unit, centred[partner] / unit
    scale = np.nan_to_num(np.einsum("ij,ij->i", own, other) / np.einsum("ij,ij->i", other, other))
    scale = scale if symmetry.scales else np.where((scale < 0) & symmetry.flips, -1.0, 1.0)
    distance = np.linalg.norm(own - scale[:, None] * other, axis=1) / np.linalg.norm(own, axis=1)
    usable = (partner != np.arange(len(rows))) & ((scale > 0) | (scale < 0) & symmetry.flips)
    return Neighbours(partner, scale, np.where(usable & (distance >= 0), distance, np.inf))


class _NearMerge(NamedTuple):
    """A neuron to replace by `scale` times `keeper`, or by a constant where `keeper` is -1."""

    cost: float
    layer: int
    position: int
    keeper: int
    scale: float


def approximate(draft: Draft, atol: float) -> None:
    """Remove near-clones and near-constants, cheapest first, while the gap stays within `atol`."""
    for _ in range(_ROUNDS):
        removals = _removals(draft, atol)

        def fails(number: int, removals: list[_NearMerge] = removals) -> bool:
            return not bound(_without(draft, removals[: number + 1])) <= atol

        if not (number := bisect_left(range(len(removals)), True, key=fails)):
            return
        draft.adopt(_without(draft, removals[:number]))
        trial = draft.copy()
        simplify(trial)
        if bound(trial) <= atol:
            draft.adopt(trial)


def _removals(draft: Draft, atol: float) -> list[_NearMerge]:
    """Candidates in order of cost, such that any first few can be applied together."""
    outputs = draft.layers[-1].width
    pulls, candidates = influence(draft, np.full(outputs, 1 / max(outputs, 1))), []
    for index in draft.hidden:
        draft.measure(index)
        layer, (low, high) = draft.layers[index], draft.ranges[index]
        everyone = np.arange(layer.width)
        costs = pulls[index] * (high - low) / 2
        candidates += [_NearMerge(cost, index, k, -1, 0.0) for k, cost in enumerate(costs.tolist())]
        if layer.width > 1:
            symmetry = Symmetry.of(layer.activation, linear=False)
            near = nearest_neighbours(_on_box(draft, index), symmetry)
            pairs = Pairs.within(index, everyone, near.partner, near.scale).take(near.distance < 1)
            costs = pulls[index][pairs.copies] * mismatch(draft, index, pairs)
            fields = (
                x.tolist() for x in (costs, pairs.layers, pairs.copies, pairs.keepers, pairs.scale)
            )
            candidates += map(_NearMerge, *fields)
    removed: set[tuple[int, int]] = set()
    needed: set[tuple[int, int]] = set()
    chosen = []
    # A cost is the mean over outputs of a bound, which other removals can lower only a little.
    for removal in sorted(candidate for candidate in candidates if candidate.cost <= 4 * atol):
        neuron, keeper = (removal.layer, removal.position), (removal.layer, removal.keeper)
        if neuron not in removed and neuron not in needed and keeper not in removed:
            chosen.append(removal)
            removed.add(neuron)
            needed.add(keeper)
    return chosen


def _on_box(draft: Draft, index: int) -> Floats:
    """A layer's rows, for sources that are scaled and shifted to run from -1 to 1."""
    layer = draft.layers[index]
    centres, parts = layer.blocks[BIAS][:, 0], []
    for source in layer.sources:
        low, high = draft.range_of(source)
        parts.append(layer.blocks[source] * (high - low) / 2)
        centres = centres + layer.blocks[source] @ (low + high) / 2
    return np.nan_to_num(np.column_stack([*parts, centres]))


def _without(draft: Draft, removals: list[_NearMerge]) -> Draft:
    trial = draft.copy()
    for index in sorted({removal.layer for removal in removals}):
        here = [removal[2:] for removal in removals if removal.layer == index]
        positions, keepers, scales = map(np.array, zip(*here, strict=True))
        pairs = Pairs.within(index, positions, keepers, scales).take(keepers >= 0)
        errors = mismatch(trial, index, pairs)
        for step, error in zip(clone_steps(trial, index, pairs), errors.tolist(), strict=True):
            trial.steps.append(MergeNear(step.kept, step.removed, step.scale, error))
        absorb(trial, index, pairs, errors)

        flat = positions[keepers < 0]
        flat -= np.searchsorted(np.sort(pairs.copies), flat)
        low, high = (side[flat] for side in trial.ranges[index])
        values = low / 2 + high / 2
        errors = np.maximum(high - values, values - low)
        trial.steps += map(RemoveFlat, trial.neurons(index, flat), values.tolist(), errors.tolist())
        fold(trial, index, flat, values, errors)
    return trial
