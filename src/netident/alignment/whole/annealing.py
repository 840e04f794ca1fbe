"""A start for descent, from soft assignments of all groups at once that slowly harden.

This is `alignment.annealing` on coupled axes: evidence from the inputs and from the outputs meets
in the middle, before any group's early guess has fixed its neighbours.
"""

import time

import numpy as np

from netident.alignment.annealing import SHARPNESS, SWEEPS, soft_assignment
from netident.alignment.whole.assigning import PairScores, arrange_by, pooled
from netident.alignment.whole.descent import flipped_axes
from netident.alignment.whole.matching import Matching
from netident.arrays import Floats
from netident.model.coupling import Group, TensorBlock
from netident.model.coupling.blocks import as_rows
from netident.parallel import Progress


def anneal(matching: Matching, seconds: float, progress: Progress) -> None:
    """If time is short, the assignments harden in fewer sweeps."""
    groups = [
        group
        for group in matching.groups
        if group.pinned is None and all(x.pinned for x in matching.children[group])
    ]
    state = _SoftMatching(matching, groups)
    (softest, hardest), start, stage = SHARPNESS, time.time(), 0.0
    for sweep in range(SWEEPS):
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
            1.0, max((sweep + 1) / (SWEEPS - 1), spent / max(seconds - 2 * each, spent, 1e-9))
        )
    arrange_by(matching, state.scores)


class _SoftMatching:
    def __init__(self, matching: Matching, groups: list[Group]) -> None:
        self._matching, self._groups = matching, set(groups)
        self._flipped = {group: flipped_axes(matching, group) for group in groups}
        self._shares: dict[Group, tuple[Floats, Floats]] = {}
        self.scores: dict[Group, PairScores] = {}
        self._blocks = {x: self._places(x) for x in matching.ours}
        self._neighbours = {
            group: {x for block in matching.paired(group) for x in self._blocks[block]} - {group}
            for group in groups
        }
        self._stale = set(groups)

    def _places(self, block: TensorBlock) -> dict[Group, list[int]]:
        """Empty if two groups share an axis, so that they cannot be mixed one after the other."""
        own = [x for x in block.groups if x and x in self._groups]
        places = {group: block.places(group)[0] for group in own}
        axes = [k for group in own for k in places[group]]
        return places if len(set(axes)) == len(axes) else {}

    def _mixed(self, values: Floats, block: TensorBlock, group: Group, axes: list[int]) -> Floats:
        """With each channel of B replaced by the mean of those that may take its place."""
        is_signed = (block, axes[-1]) in self._flipped[group]
        if group not in self._shares:
            mean = values.mean(tuple(axes), keepdims=True)
            return np.broadcast_to(mean * (not is_signed), values.shape)
        shares = self._shares[group][is_signed]
        if axes == list(range(values.ndim - len(axes), values.ndim)):  # This needs no copy.
            return (values.reshape(-1, group.count) @ shares.T).reshape(values.shape)
        front = np.moveaxis(values, axes, range(len(axes)))
        mixed = shares @ front.reshape(group.count, -1)
        return np.moveaxis(mixed.reshape(front.shape), range(len(axes)), axes)

    def _scored(self, group: Group) -> PairScores:
        sums = np.zeros((2, group.count, group.count), dtype=np.float32)
        for block in (x for x in self._matching.paired(group) if self._blocks[x]):
            (ours, theirs), own = self._matching.values(block), self._blocks[block][group]
            for other, axes in self._blocks[block].items():
                theirs = theirs if other is group else self._mixed(theirs, block, other, axes)
            is_signed = (block, own[-1]) in self._flipped[group]
            sums[int(is_signed)] += as_rows(ours, own) @ as_rows(theirs, own).T
        if not np.isfinite(sums.sum()):
            np.nan_to_num(sums, copy=False)
        return PairScores(sums[0], sums[1] if self._flipped[group] else None)

    def update(self, group: Group, sharpness: float) -> None:
        if group in self._stale:
            self.scores[group] = self._scored(group)
            self._stale.remove(group)
        if not self._neighbours[group]:  # Nothing reads its shares, as beside a fixed stream.
            return
        self._stale |= self._neighbours[group]
        scores = self.scores[group]
        best = _centred(scores.best)
        shares = soft_assignment(best, sharpness, flips=False)
        if group.parents:  # A head moves as a whole.
            heads = _centred(pooled(best, group, exactly=False)[0])
            prior = soft_assignment(heads, sharpness, flips=False)
            shares *= prior.repeat(group.size, 0).repeat(group.size, 1)
            shares /= np.maximum(shares.sum(1, keepdims=True), np.finfo(np.float32).tiny)
        self._shares[group] = shares, shares
        if (signed := scores.signed) is not None:
            spread = float(signed.std()) or 1.0
            self._shares[group] = shares, shares * np.tanh(signed * (sharpness / spread))


def _centred(scores: Floats) -> Floats:
    """A constant in a row or a column changes no assignment, but would pass for spread."""
    return scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
