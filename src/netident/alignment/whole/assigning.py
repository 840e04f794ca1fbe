"""The best order of a group's channels, where each may hold nested channels with their own."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from netident.alignment.assignment import assign, finite
from netident.alignment.whole.matching import Matching
from netident.arrays import Floats, Ints
from netident.model.coupling import Group, TensorBlock

_EXACT_PAIRS = 1 << 10
"""Pairs of heads whose best inner order is found exactly. Beyond, a bound on it stands in."""

Scorer: TypeAlias = Callable[[Group, Sequence[TensorBlock], int], Floats | None]
"""From these blocks, a score for each channel of A with each of B, or None if they give none.

The number says how many batches the channels fall into, one for each index of the parents that
stay as they are. The result has the shape (batches, channels in one, channels in one).
"""


class PairScores(NamedTuple):
    """For every pair of a group's channels: what counts as it is, and what a flip would negate."""

    fixed: Floats
    signed: Floats | None = None

    @property
    def best(self) -> Floats:
        return self.fixed if self.signed is None else self.fixed + np.abs(self.signed)


def products(ours: Floats, theirs: Floats, batches: int) -> Floats:
    """Of rows, within each batch."""
    ours, theirs = (x.reshape(batches, len(x) // batches, -1) for x in (ours, theirs))
    return ours @ theirs.transpose(0, 2, 1)


def best_order(matching: Matching, group: Group, scorer: Scorer) -> Ints | None:
    """With the parents as they are, and allowing for the best order of whatever is nested."""
    scores = _scores(matching, group, matching.paired(group), group.count // group.size, scorer)
    if scores is None:
        return None
    return np.reshape([assign(x) for x in finite(scores)], group.shape)


def _scores(
    matching: Matching, group: Group, blocks: Sequence[TensorBlock], batches: int, scorer: Scorer
) -> Floats | None:
    parts = []
    for child in sorted(matching.children[group], key=lambda x: (x.pinned is not None, -x.size)):
        own = [block for block in blocks if child in block.groups]
        blocks = [block for block in blocks if child not in block.groups]
        if (inner := _scores(matching, child, own, batches, scorer)) is not None:
            parts.append(pooled(inner, child))
    if (scores := scorer(group, blocks, batches)) is not None:
        parts.append(scores)
    return sum(parts[1:], parts[0]) if parts else None


def pooled(scores: Floats, group: Group, *, exactly: bool = True) -> Floats:
    """From scores for a nested group's channels, those for their parents."""
    count = scores.shape[-1] // group.size
    pairs = scores.reshape(-1, count, group.size, count, group.size).swapaxes(2, 3)
    if group.pinned is not None:
        return np.trace(pairs, axis1=-2, axis2=-1)
    if not exactly or math.prod(pairs.shape[:3]) > _EXACT_PAIRS:
        return (pairs.max(-1).sum(-1) + pairs.max(-2).sum(-1)) / 2
    each = finite(pairs.reshape(-1, group.size, group.size))
    orders = np.array([assign(x) for x in each])
    return np.take_along_axis(each, orders[..., None], -1).sum((1, 2)).reshape(pairs.shape[:3])


def family(matching: Matching, group: Group) -> Iterator[Group]:
    """The group, and then those nested in it."""
    yield group
    for child in matching.children[group]:
        yield from family(matching, child)


def arrange_by(matching: Matching, scores: Mapping[Group, PairScores]) -> None:
    """Order and flip every group by scores that were taken before anything moved."""

    def scorer(group: Group, _: Sequence[TensorBlock], batches: int) -> Floats | None:
        if group not in scores:
            return None
        rows = np.arange(group.count).reshape(batches, -1, 1)
        return scores[group].best[rows, matching.origins[group].reshape(batches, 1, -1)]

    for group in matching.groups:
        if group.pinned is None and (order := best_order(matching, group, scorer)) is not None:
            matching.reorder(group, order)
    for group, (_, signed) in scores.items():
        if signed is not None and (flip := matching.free_signs[group]) is not None:
            chosen = signed[np.arange(group.count), matching.origins[group].ravel()]
            matching.set_factors(flip, np.where(chosen < 0, -1.0, 1.0).reshape(group.shape))
