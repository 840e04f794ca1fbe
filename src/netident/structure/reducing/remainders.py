"""Collecting the opposite neurons of a ReLU-like layer into a linear remainder.

Merging opposites leaves linear terms on skips. A reader that has those skips already keeps
them; for the others, the fewest neurons found carry the remainder, so no skip is ever added.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats, Ints
from netident.numerics.error_free import exact_matrix
from netident.numerics.float64 import sum_error
from netident.structure.clones import Symmetry
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.gaps import influence, rounding_budget
from netident.structure.reducing.merging import clone_pairs, drop_dead, merge_layer
from netident.structure.reducing.rewrites import Pairs, absorb, add_pairs, cut_skip, flip, mismatch
from netident.structure.steps import CollectRemainder, MergeClones, are_exact
from netident.structure.theory.orientations import Flips
from netident.structure.theory.width import Plan, factorise, linear_gain, search

_MAX_LABELLED = 1 << 16
"""Weights up to which a step that need not be exact is tested for being so."""


@dataclass(frozen=True)
class Skips:
    """The blocks that would lead past one layer, to the readers that do not have them."""

    index: int
    sources: list[int]
    readers: list[int]

    @staticmethod
    def missing(draft: Draft, index: int) -> "Skips":
        sources = draft.layers[index].sources
        readers = [
            layer.index
            for layer in draft.readers(index)
            if layer.width and not set(sources) <= set(layer.sources)
        ]
        return Skips(index, sources, readers)

    def weights(self, draft: Draft, *, slack: bool = False) -> Floats:
        return np.vstack([draft.rows(later, self.sources, slack=slack) for later in self.readers])

    def outgoing(self, draft: Draft) -> Floats:
        return np.vstack([draft.layers[later].blocks[self.index] for later in self.readers])

    def by_source(self, draft: Draft, rows: Floats) -> dict[int, Floats]:
        ends = np.cumsum([len(draft.sizes[source]) for source in self.sources])
        return dict(zip(self.sources, np.split(rows, ends[:-1], axis=1), strict=True))

    def by_reader(self, draft: Draft, columns: Floats) -> dict[int, Floats]:
        ends = np.cumsum([draft.layers[later].width for later in self.readers])
        return dict(zip(self.readers, np.split(columns, ends[:-1]), strict=True))

    def cut(self, before: Draft, after: Draft) -> dict[int, Floats]:
        """Drop the blocks that `before` lacked. Returns how far each reader may move."""
        moved = {}
        for later in self.readers:
            new = sorted(set(self.sources) - set(before.layers[later].blocks))
            new = [source for source in new if source in after.layers[later].blocks]
            zero = np.zeros(after.layers[later].width)
            moved[later] = sum((cut_skip(after, later, source) for source in new), zero)
        return moved


def collect_remainder(
    draft: Draft, index: int, deadline: float, usable: Callable[[Draft], bool]
) -> None:
    """Rewrite a layer that has opposite neurons, if that makes it narrower and is `usable`."""
    layer = draft.layers[index]
    symmetry = Symmetry.of(layer.activation)
    if not linear_gain(layer.activation) or not len(clone_pairs(draft, index, symmetry).copies):
        return
    merged = draft.copy()
    merge_layer(merged, index, symmetry)
    merges = [step for step in merged.steps[len(draft.steps) :] if isinstance(step, MergeClones)]
    if not merges:
        return
    drop_dead(merged, index)
    skips = Skips.missing(draft, index)
    if not skips.readers:
        if usable(merged):
            draft.adopt(merged)
        return
    spare, trials = layer.width - merged.layers[index].width, []

    def accept(plan: Plan) -> bool:
        if plan.extra >= spare:
            return False
        exact = _is_exact(draft, merged, skips, merges, plan)
        if not exact and draft.precision is None:
            return False
        trial, cost = _apply(draft, merged, skips, plan, exact)
        affordable = (exact or cost <= rounding_budget(draft, trial, index)) and usable(trial)
        trials.extend([trial] * affordable)
        return affordable

    plan, _ = search(_weighted_flips(draft, merged, skips), deadline, accept, below=spare)
    if trials or accept(plan):
        draft.adopt(trials[-1])


def _weighted_flips(draft: Draft, merged: Draft, skips: Skips) -> Flips:
    """The problem with each source at its size, and each reader at the size of what it reads."""
    gain = linear_gain(draft.layers[skips.index].activation)
    columns = _scales(np.concatenate([draft.sizes[source] for source in skips.sources]))
    sizes = np.abs(gain * skips.outgoing(draft)) @ np.abs(draft.rows(skips.index, skips.sources))
    sizes = (sizes + np.abs(skips.weights(draft))) * columns
    rows = 1 / _scales(sizes.max(axis=1, keepdims=True))
    involved = (skips.index, *(reader.index for reader in draft.readers(skips.index)))
    units = (own.precision.relative for k in involved for own in draft.roundings[k].values())
    relative = 0.0 if draft.precision is None else 2 * max(units)
    slack = relative * sizes + sum_error(sizes, draft.layers[skips.index].width)
    return Flips(
        normals=merged.rows(skips.index, skips.sources) * columns,
        shifts=gain * skips.outgoing(merged) * rows,
        remainder=(skips.weights(merged) - skips.weights(draft)) * rows * columns,
        tolerance=float(np.linalg.norm(slack * rows)),
    )


def _scales(sizes: Floats) -> Floats:
    """Powers of two near `sizes`, kept within a range that leaves every term visible."""
    powers = np.frexp(np.nan_to_num(sizes))[1]
    return np.ldexp(1.0, np.clip(powers, max(powers.max() - 20, -300), 300))


def _is_exact(
    draft: Draft, merged: Draft, skips: Skips, merges: list[MergeClones], plan: Plan
) -> bool:
    """Whether the plan is shown to leave nothing of the remainder, in rational arithmetic."""
    if not are_exact(merged.steps[len(draft.steps) :]):
        return False
    index, outgoing = skips.index, skips.outgoing(draft)
    normals = draft.rows(index, skips.sources)
    if plan.pairs >= min(len(outgoing), normals.shape[1]):
        return True
    if draft.precision is not None and outgoing.size + normals.size > _MAX_LABELLED:
        return False
    # The remainder is what the neurons leave that end up facing the other way.
    flipped = set(merged.neurons(index, np.flatnonzero(plan.flipped)))
    everyone = draft.neurons(index, np.arange(len(normals)))
    turns = {neuron: neuron in flipped for neuron in everyone}
    stretch = dict(zip(everyone, draft.layers[index].stretch, strict=True))
    for step in merges:
        opposite = step.scale * stretch[step.removed] * stretch.get(step.kept, 1.0) < 0
        turns[step.removed] = opposite != (step.kept in flipped)
    turned = np.array([turns[neuron] for neuron in everyone], dtype=bool)
    doubled = merged.rows(index, skips.sources)[plan.doubled]
    left = np.zeros((len(outgoing) + len(doubled), turned.sum() + len(doubled)))
    left[: len(outgoing), : turned.sum()] = outgoing[:, turned]
    left[len(outgoing) :, turned.sum() :] = np.eye(len(doubled))
    right = np.vstack([normals[turned], doubled])
    rank = (exact_matrix(left) * exact_matrix(right)).rank()
    return bool(rank <= exact_matrix(doubled).rank() + plan.pairs)


def _apply(
    draft: Draft, merged: Draft, skips: Skips, plan: Plan, exact: bool
) -> tuple[Draft, float]:
    """The draft with the plan carried out, and the cost of the remainder that it drops."""
    trial, index = merged.copy(), skips.index
    layer, flipped = trial.layers[index], np.flatnonzero(plan.flipped)
    named = (tuple(trial.neurons(index, positions)) for positions in (flipped, plan.doubled))
    trial.steps.append(CollectRemainder(layer.name, next(named), next(named), plan.pairs, exact))
    flip(trial, index, flipped)
    left = skips.weights(trial) - skips.weights(draft)
    carried, rows = factorise(left, trial.rows(index, skips.sources)[plan.doubled], plan.pairs)
    doubled, pairs = np.split(carried, [len(plan.doubled)], axis=1)
    gain = linear_gain(layer.activation)
    if len(plan.doubled):
        _double(trial, index, plan.doubled, skips.by_reader(trial, doubled), gain)
    if plan.pairs:
        blocks = skips.by_source(trial, rows[len(plan.doubled) :])
        blocks[BIAS] = np.zeros((plan.pairs, 1))
        add_pairs(trial, index, blocks, skips.by_reader(trial, pairs), gain)
    pulls = influence(draft)
    cost = sum(
        trial.layers[later].activation.lipschitz * float(pulls[later] @ moved)
        for later, moved in skips.cut(draft, trial).items()
    )
    return trial, cost


def _double(
    draft: Draft, index: int, kinks: Ints, outgoing: dict[int, Floats], gain: float
) -> None:
    """Add a pair on each kink, and merge one of the two with the neuron that is there."""
    blocks = {source: block[kinks] for source, block in draft.layers[index].blocks.items()}
    copies = add_pairs(draft, index, blocks, outgoing, gain)
    pairs = Pairs.within(index, copies, kinks, np.ones(len(kinks)))
    absorb(draft, index, pairs, mismatch(draft, index, pairs))
