"""One pass from the inputs, which settles a copy however it was shuffled, flipped and rescaled.

Each group is matched by the blocks in which everything else is settled already, on a sample of
their columns and by direction alone.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from netident.alignment.annealing import FAINTEST
from netident.alignment.assignment import finite
from netident.alignment.whole import scales
from netident.alignment.whole.assigning import best_order, products
from netident.alignment.whole.matching import Matching
from netident.arrays import Floats
from netident.model.coupling import Group, Scaling, TensorBlock
from netident.model.coupling.blocks import as_rows

_COLUMNS = 128
"""From each block. Unrelated rows then have cosines under 0.5, even among thousands."""
_MOST_COLUMNS = 512
"""From all blocks. A residual stream lies in hundreds."""
_TELLING = 8
"""Columns from which on a direction counts in full. Among many channels, fewer agree by chance."""


def match_forward(matching: Matching, *, reorder: bool = True) -> Iterator[TensorBlock]:
    """Yields each block that has a group as soon as no later step will change it."""
    return _MatchingPass(matching, reorder).run()


class _MatchingPass:
    def __init__(self, matching: Matching, reorder: bool) -> None:
        self._matching = matching
        ranks = {block: rank for rank, block in enumerate(matching.ours)}
        steps: dict[Group | Scaling, int] = {}
        for group in matching.groups:
            if reorder and group.pinned is None and (blocks := matching.paired(group)):
                steps[group] = ranks[blocks[0]]
            for scaling in matching.scalings[group]:
                if own := [ranks[x.block] for x in scaling.powers if x.block in ranks]:
                    steps[scaling] = own[0]
        self._pending = dict.fromkeys(sorted(steps, key=steps.__getitem__))

    def run(self) -> Iterator[TensorBlock]:
        yield from filter(self._is_settled, (x for x in self._matching.ours if any(x.groups)))
        while self._pending:
            # Where every step waits for another, the first goes by what there is.
            step = next((x for x in self._pending if self._is_ready(x)), next(iter(self._pending)))
            if isinstance(step, Scaling):
                clear = [x for x in step.powers if self._shows(step, x.block)]
                scales.fit(self._matching, step, clear)
            elif (order := best_order(self._matching, step, self._cosines)) is not None:
                self._matching.reorder(step, order)
            del self._pending[step]
            blocks = [x.block for x in step.powers] if isinstance(step, Scaling) else step.blocks
            paired = (x for x in dict.fromkeys(blocks) if x in self._matching.ours)
            yield from filter(self._is_settled, paired)

    def _is_settled(self, block: TensorBlock) -> bool:
        scalings = (x for x, _ in self._matching.powers[block])
        return not any(x in self._pending for x in (*block.groups, *scalings))

    def _is_ready(self, step: Group | Scaling) -> bool:
        if isinstance(step, Scaling):
            first = next(x.block for x in step.powers if x.block in self._matching.ours)
            return self._shows(step, first)
        return not any(x in self._pending for x in step.parents) and self._has_rows(step)

    def _has_rows(self, group: Group) -> bool:
        blocks = (x for x in self._matching.paired(group) if math.prod(x.shape) > group.count)
        return any(self._is_clear(group, block) for block in blocks) or any(
            map(self._has_rows, self._matching.children[group])
        )

    def _shows(self, scaling: Scaling, block: TensorBlock) -> bool:
        """Whether nothing else that is still open bears on the block's signs, or on its norms."""
        others = (x for x, _ in self._matching.powers[block] if x.is_sign == scaling.is_sign)
        return all(x is scaling or x not in self._pending for x in (*block.groups, *others))

    def _is_clear(self, group: Group, block: TensorBlock) -> bool:
        """Whether only the group's own order and scalings, and its parents' order, are open."""
        own = group, *group.parents
        scalings = (x for x, _ in self._matching.powers[block] if x.group is not group)
        others = *(x for x in block.groups if x not in own), *scalings
        return block.groups.count(group) == 1 and not any(x in self._pending for x in others)

    def _cosines(self, group: Group, blocks: Sequence[TensorBlock], batches: int) -> Floats | None:
        # Blocks that every open scaling changes alike make up one direction.
        classes: dict[frozenset[tuple[Scaling, float]], list[Floats]] = defaultdict(list)
        columns = 0
        for block in (x for x in blocks if self._is_clear(group, x)):
            own = self._matching.powers[block]
            key = frozenset((x, power.exponent) for x, power in own if x in self._pending)
            classes[key].append(self._sample(group, block))
            if (columns := columns + classes[key][-1].shape[-1]) >= _MOST_COLUMNS:
                break
        fixed, scores = [], []
        for key, samples in classes.items():
            rows = np.concatenate(samples, axis=-1)
            norms = np.linalg.norm(rows, axis=-1, keepdims=True)
            rows *= min(1, rows.shape[-1] / _TELLING) ** 0.5 / np.where(norms > 0, norms, 1)
            if not any(x.is_sign for x, _ in key):
                fixed.append(rows)
            elif rows.shape[-1] > 1:
                ours, theirs = _single(rows)
                scores.append(np.abs(products(ours, theirs, batches)))
            if all(x.is_sign for x, _ in key):  # The length tells too. As an angle, it is bounded.
                angles = 2 * np.arctan2(norms, norms[0].mean())
                fixed.append(np.concatenate([np.cos(angles), np.sin(angles)], axis=-1) / 2)
        if fixed:
            ours, theirs = _single(np.concatenate(fixed, axis=-1))
            scores.append(products(ours, theirs, batches))
        return sum(scores[1:], scores[0]) if scores else None

    def _sample(self, group: Group, block: TensorBlock) -> Floats:
        """A's rows and B's, in units of A's typical entry."""
        (axes,) = block.places(group)
        part, excess = (
            [slice(None)] * len(block.shape),
            math.prod(block.shape) / group.count / _COLUMNS,
        )
        for k in sorted(set(range(len(part))) - set(axes), key=lambda k: -block.shape[k]):
            step = max(1, min(block.shape[k], int(excess)))
            part[k], excess = slice(None, None, step), excess / step
        values = self._matching.values(block, tuple(part))
        rows = finite(np.array([as_rows(x, axes) for x in values], np.float64))
        return rows / (np.abs(rows[0]).mean() or 1.0)


def _single(rows: Floats) -> Floats:
    """In float32, without the entries whose products would be subnormal, which is very slow."""
    return (rows * (np.abs(rows) > FAINTEST)).astype(np.float32)
