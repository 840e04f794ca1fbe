"""Matching by weights: the quick pass for a copy, and failing that the long search."""

import math
import time
from collections.abc import Iterable

import numpy as np

from netident.alignment.whole import scales
from netident.alignment.whole.annealing import anneal
from netident.alignment.whole.descent import descend
from netident.alignment.whole.forward import match_forward
from netident.alignment.whole.matching import Matching
from netident.model.coupling import Group, TensorBlock
from netident.parallel import Progress

_NEAR = 0.8
"""The mean cosine of a copy's matrices with the original's, however far it was fine-tuned.
Independent runs stay well under it unless their layers have only a few channels."""
_POLISHING_SWEEPS = 3
"""Of fitting each scale in turn, when the first fits are close already."""
_FEW_COLUMNS = 16
"""Weights for each channel. With fewer, its bias and gain are much of what tells it apart."""
_ANNEALING_SHARE = 2 / 3
"""Of the time left. Hardening the assignments and descending from them take the rest."""


def match_as_a_copy(fresh: Matching, deadline: float, progress: Progress) -> Matching | None:
    """None if B proves to be no copy of A, not even a fine-tuned one."""
    progress("Matching channels from the inputs on")
    matching = fresh.copy()
    if (inexact := _inexact_blocks(matching, match_forward(matching))) is None:
        return None
    if not inexact:
        return matching
    progress("Settling the channels that look alike")
    return _refined(matching, deadline, inexact)


def search(fresh: Matching, deadline: float, progress: Progress) -> Matching:
    matching = fresh.copy()
    matching.ours = {x: fresh.ours[x] for x in _scored_blocks(fresh)}
    anneal(matching, _ANNEALING_SHARE * (deadline - time.time()), progress)
    matching = descend(matching, deadline, matching.ours, progress=progress)
    matching.ours = fresh.ours
    return matching


def _is_matrix(block: TensorBlock) -> bool:
    return any(group.count < math.prod(block.shape) for group in _innermost(block))


def _innermost(block: TensorBlock) -> list[Group]:
    groups = [group for group in block.groups if group]
    return [x for x in groups if not any(x in other.parents for other in groups)]


def _scored_blocks(matching: Matching) -> list[TensorBlock]:
    """Vectors count only where there is little else. A norm's statistics are large enough to
    decide the order, and say next to nothing about what a channel does.
    """
    sizes = {x: math.prod(x.shape) for x in matching.ours if _is_matrix(x)}
    thin = {
        group
        for group in matching.groups
        if sum(sizes.get(x, 0) for x in group.blocks) < _FEW_COLUMNS * group.count
    }
    return [x for x in matching.ours if x in sizes or not thin.isdisjoint(_innermost(x))]


def finished_as_a_copy(ordered: Matching, deadline: float) -> Matching:
    """After matching on data: if B proves to be a copy, undo its rescaling too, and place the
    channels that the data never moved.
    """
    matching = ordered.copy()
    if _inexact_blocks(matching, match_forward(matching, reorder=False)) is None:
        return ordered
    return _refined(matching, deadline, matching.ours)


def _inexact_blocks(matching: Matching, settled: Iterable[TensorBlock]) -> list[TensorBlock] | None:
    """None as soon as the mean cosine can no longer reach `_NEAR`.

    Only matrices count, each alike: gains agree in any order, and one shared table must not decide.
    """
    allowed, inexact = (1 - _NEAR) * sum(map(_is_matrix, matching.ours)), []
    for block in (x for x in settled if not matching.is_exact(x)):
        inexact.append(block)
        if _is_matrix(block):
            ours, theirs, gap = matching.gap(block).squares
            allowed -= gap and np.fmin(gap / (ours + theirs), 2)
            if allowed < 0:
                return None
    return inexact


def _refined(matching: Matching, deadline: float, blocks: Iterable[TensorBlock]) -> Matching:
    """Each choice was made by the first tensor that showed it. Now all have a say."""
    matching = descend(matching, deadline, blocks, is_near=True)
    for scaling in [x for x in matching.factors if x.is_sign]:
        scales.fit(matching, scaling)
    scales.drop_needless_scales(matching)
    for _ in range(_POLISHING_SWEEPS):
        used = [x for x in matching.factors if not x.is_sign]
        if not sum(scales.fit(matching, scaling) for scaling in used):
            break
    return matching
