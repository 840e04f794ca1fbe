"""Weight matching: reassigning one group at a time, by all of its weights, until none gains."""

import time
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from netident.alignment.assignment import assign, finite
from netident.alignment.whole import scales
from netident.alignment.whole.assigning import PairScores, best_order, family, products
from netident.alignment.whole.matching import Matching
from netident.arrays import Floats, Ints
from netident.model.coupling import Group, TensorBlock
from netident.model.coupling.blocks import as_rows
from netident.parallel import Progress, silent

_MOST_SWEEPS = 50
"""A guard against a long tail of slight gains. Descent usually ends within ten."""
_SLIGHT = 1e-6
"""A relative gain that float32's sums cannot tell from none."""
_WORTH_A_SWEEP = 0.02
"""A relative gain after which a group's neighbours get another turn. Between independent runs the
gains are smaller, and lower no loss barrier. A distant copy that is being found gains more."""
_APART = 0.2
"""One less the cosine. Rows of a fine-tuned copy are closer, and unrelated ones are not."""
_ROUNDED = 1e-10
"""The same measure for rows that differ only by float32's rounding, with room for a rescaling."""


def descend(
    matching: Matching,
    deadline: float,
    blocks: Iterable[TensorBlock],
    *,
    is_near: bool = False,
    progress: Progress = silent,
) -> Matching:
    """
    Args:
        blocks: Those that may gain.
        is_near: Leave the channels alone that are close to their partners already.
    """
    roots = {x: x for x in matching.groups}
    for group in matching.groups:
        roots |= dict.fromkeys(matching.children[group], roots[group])

    def touching(blocks: Iterable[TensorBlock]) -> set[Group]:
        return {roots[group] for block in blocks for group in block.groups if group}

    stale = touching(blocks)
    turns = [x for x in matching.groups if roots[x] is x]
    for step, group in enumerate(turns * _MOST_SWEEPS):
        if not stale or time.time() > deadline:
            break
        if not step % len(turns):
            progress(f"Improving the order: {len(stale)} of {len(turns)} groups may still gain")
        if group not in stale:
            continue
        trial, own = matching.copy(), matching.paired(group)
        if _reassign(trial, group, is_near):
            before, after = (x.squared_distance(own) for x in (matching, trial))
            if after < (1 - _SLIGHT) * before:
                matching = trial
                if is_near or after < (1 - _WORTH_A_SWEEP) * before:
                    stale |= touching(own)
        stale.discard(group)
    return matching


def _reassign(matching: Matching, root: Group, is_near: bool) -> bool:
    has_changed = False
    for group in family(matching, root):
        if group.pinned is not None:
            order = None
        elif is_near and not group.parents and not matching.children[group]:
            order = _among_doubtful(matching, group)
        else:
            order = best_order(matching, group, partial(best_products, matching))
        has_changed |= order is not None and matching.reorder(group, order)
        if (flip := matching.free_signs[group]) is not None:
            has_changed |= scales.fit(matching, flip)
    return has_changed


def flipped_axes(matching: Matching, group: Group) -> set[tuple[TensorBlock, int]]:
    flip = matching.free_signs[group]
    return {(power.block, power.axis) for power in flip.powers} if flip else set()


def _inner_products(
    matching: Matching,
    group: Group,
    blocks: Sequence[TensorBlock],
    batches: int,
    channels: Ints | None = None,
) -> PairScores | None:
    flipped, sums = flipped_axes(matching, group), dict[bool, Floats]()
    for block in blocks:
        for axes in block.places(group):
            ours, theirs = (as_rows(x, axes) for x in matching.values(block))
            if channels is not None:
                ours, theirs = (x[channels].astype(np.float64) for x in (ours, theirs))
            key = (block, axes[-1]) in flipped
            sums[key] = products(ours, theirs, batches) + sums.get(key, 0)
    if not sums:
        return None
    return PairScores(sums[False] if False in sums else np.zeros_like(sums[True]), sums.get(True))


def best_products(
    matching: Matching, group: Group, blocks: Sequence[TensorBlock], batches: int
) -> Floats | None:
    scores = _inner_products(matching, group, blocks, batches)
    return scores and scores.best


def _among_doubtful(matching: Matching, group: Group) -> Ints | None:
    """Dead and duplicate channels look alike from the inputs, and differ in what reads them."""
    in_any, in_matrices = np.zeros((2, group.size))
    for block in (x for x in matching.paired(group) if not matching.is_exact(x)):
        for axes in block.places(group):
            ours, theirs = (as_rows(x, axes) for x in matching.values(block))
            gap, *sizes = (scales.row_products(x, x) for x in (ours - theirs, ours, theirs))
            apart = np.divide(gap, sum(sizes), out=np.zeros_like(gap), where=gap > 0)
            np.maximum(in_any, apart, out=in_any)
            np.maximum(in_matrices, apart * (ours.shape[1] > 1), out=in_matrices)
    is_mostly_exact = np.median(in_any) <= _ROUNDED
    channels = np.flatnonzero(in_any > _ROUNDED if is_mostly_exact else in_matrices > _APART)
    if len(channels) < 2:
        return None
    scores = _inner_products(matching, group, matching.paired(group), 1, channels)
    assert scores is not None
    order = np.arange(group.size)
    order[channels] = channels[assign(finite(scores.best[0]))]
    return order
