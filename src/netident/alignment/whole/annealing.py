"""A start for descent, from soft assignments of all groups at once that slowly harden.

This is `alignment.annealing` on coupled axes: evidence from the inputs and from the outputs meets
in the middle, before any group's early guess has fixed its neighbours.
"""

import time
from typing import NamedTuple

import numpy as np

from netident.alignment.annealing import SHARPNESS, SWEEPS, soft_assignment
from netident.alignment.assignment import centred, finite
from netident.alignment.whole.assigning import PairScores, arrange_by, pooled
from netident.alignment.whole.descent import flipped_axes
from netident.alignment.whole.links import Link
from netident.alignment.whole.matching import Matching
from netident.arrays import Floats
from netident.model.coupling import Group, TensorBlock
from netident.model.coupling.blocks import as_rows
from netident.parallel import Progress

_NARROW = 128
"""Where every group has fewer channels, half the sweeps give as low a loss barrier."""


def anneal(matching: Matching, seconds: float, progress: Progress) -> None:
    """If time is short, the assignments harden in fewer sweeps."""
    groups = [
        group
        for group in matching.groups
        if group.pinned is None and all(x.pinned for x in matching.children[group])
    ]
    sweeps = SWEEPS // 2 if all(x.count < _NARROW for x in groups) else SWEEPS
    state = _SoftMatching(matching, groups)
    (softest, hardest), start, stage = SHARPNESS, time.time(), 0.0
    for sweep in range(sweeps):
        progress(f"Searching for the closest order: {stage:.0%}")
        for group in groups[:: -1 if sweep % 2 else 1]:
            if time.time() - start < seconds:
                state.update(group, softest * (hardest / softest) ** stage)
        spent = time.time() - start
        if stage == 1 or spent >= seconds:
            break
        # The next sweep is the last if there is no time for one after it.
        each = spent / (sweep + 1)
        stage = min(
            1.0, max((sweep + 1) / (sweeps - 1), spent / max(seconds - 2 * each, spent, 1e-9))
        )
    arrange_by(matching, state.scores)


class _Place(NamedTuple):
    """Where a group lies in a block, and whether its flips change the block's signs."""

    group: Group
    axes: list[int]
    is_signed: bool


class _SoftMatching:
    def __init__(self, matching: Matching, groups: list[Group]) -> None:
        self._matching = matching
        self._flipped = {group: flipped_axes(matching, group) for group in groups}
        self._places = {block: self._places_in(block) for block in matching.ours}
        self._links: dict[TensorBlock, Link] = {}
        self._own: dict[Group, Floats] = {}
        self._shares: dict[tuple[Group, bool], Floats] = {}
        self.scores: dict[Group, PairScores] = {}
        self._neighbours = {
            group: {x.group for y in matching.paired(group) for x in self._places[y]} - {group}
            for group in groups
        }
        self._stale = set(groups)

    def _places_in(self, block: TensorBlock) -> list[_Place]:
        """Empty if two groups share an axis, or there are three. Descent has such blocks too."""
        own = [(x, block.places(x)[0]) for x in block.groups if x and x in self._flipped]
        axes = [k for _, each in own for k in each]
        if len(own) > 2 or len(set(axes)) < len(axes):
            return []
        return [_Place(x, each, (block, each[-1]) in self._flipped[x]) for x, each in own]

    def _own_scores(self, group: Group) -> np.ndarray:
        """From the blocks in which no other group lies: as they are, and what a flip negates."""
        sums = np.zeros((1 + bool(self._flipped[group]), group.count, group.count), np.float32)
        for block in (x for x in self._matching.paired(group) if len(self._places[x]) == 1):
            ((_, axes, is_signed),) = self._places[block]
            ours, theirs = (as_rows(x, axes) for x in self._matching.values(block))
            sums[int(is_signed)] += ours @ theirs.T
        return sums

    def _scored(self, group: Group) -> PairScores:
        if group not in self._own:
            self._own[group] = self._own_scores(group)
        sums = self._own[group].copy() if self._neighbours[group] else self._own[group]
        for block in self._matching.paired(group):
            if len(places := self._places[block]) < 2:
                continue
            end = int(places[1].group is group)
            other, _, is_signed = places[1 - end]
            if (shares := self._shares.get((other, is_signed))) is None:
                if is_signed:  # Either sign is as likely so far.
                    continue
                shares = np.full((other.count, other.count), 1 / other.count, np.float32)
            if block not in self._links:
                values = self._matching.values(block)
                self._links[block] = Link.of(values, places[0].axes, places[1].axes)
            sums[int(places[end].is_signed)] += self._links[block].scores(end, shares)
        return PairScores(*finite(sums))

    def update(self, group: Group, sharpness: float) -> None:
        if group in self._stale:
            self.scores[group] = self._scored(group)
            self._stale.remove(group)
        if not self._neighbours[group]:  # Nothing reads its shares, as beside a fixed stream.
            return
        self._stale |= self._neighbours[group]
        scores = self.scores[group]
        best = centred(scores.best)
        shares = soft_assignment(best, sharpness, flips=False)
        if group.parents:  # A head moves as a whole.
            heads = centred(pooled(best, group, exactly=False)[0])
            prior = soft_assignment(heads, sharpness, flips=False)
            shares *= prior.repeat(group.size, 0).repeat(group.size, 1)
            shares /= np.maximum(shares.sum(1, keepdims=True), np.finfo(np.float32).tiny)
        self._shares[group, False] = shares
        if (signed := scores.signed) is not None:
            spread = (float(np.vdot(signed, signed)) / signed.size) ** 0.5 or 1.0
            self._shares[group, True] = shares * np.tanh(signed * (sharpness / spread))
