"""Whether a piecewise-linear function in a box can be one hidden layer.

A neuron of one layer changes the slope of two parallel lines by the same amount, wherever it meets
them. If it meets only one, it leaves the strip between them through an end. So the jumps without a
partner are at most as many as the kinks on the two ends.
"""

import numpy as np
from numpy.linalg import norm

from netident.recovery.lines import CurvedError, Pieces, find_kinks
from netident.recovery.search import Search

WIDTH = 0.2
"""Of the strip, over its length. In a deeper network most jumps then differ, yet few neurons leave
through the ends."""
SIGMAS = 10.0
"""By which two jumps may differ. A later neuron changes a jump by far more."""
CLEAR = 100.0
"""Standard deviations of a jump that cannot have been overlooked on the other line."""
SPARE, SPARE_SHARE = 3, 0.2
"""Unmatched jumps that are put down to close kinks read as one: these, and this share of all."""
STRIPS = 3
"""One may show too few kinks, or lie where all later neurons keep their states."""


def is_deeper(search: Search) -> bool:
    """True only if some strip shows it."""
    try:
        return any(_unexplained_jumps(search) > 0 for _ in range(STRIPS))
    except CurvedError:
        return False


def _unexplained_jumps(search: Search) -> float:
    along, across = np.sign(search.sample(2))
    # Lopsided, as images are, the line meets the neurons that a box's centre keeps far from zero.
    along = (1 - WIDTH) * np.where(search.rng.random(len(along)) < search.rng.random(), 1, along)
    across *= WIDTH
    origins = np.stack([across, -across, along, -along])
    first, second, *ends = find_kinks(
        search, origins, np.stack([along, along, across, across]), -1, 1
    )
    spare = SPARE + SPARE_SHARE * (len(first.kinks) + len(second.kinks))
    # A kink that is not single stands for two, which have no partner either.
    spare += sum(len(x.kinks) for x in ends) + 2 * sum(
        np.sum(~x.single) for x in (first, second, *ends)
    )
    return float(_unmatched(first, second) + _unmatched(second, first) - spare)


def _unmatched(line: Pieces, other: Pieces) -> int:
    own, theirs = (np.hypot(x.slope_errors[1:], x.slope_errors[:-1]) for x in (line, other))
    allowed = SIGMAS * np.sqrt(line.slopes.shape[1]) * np.hypot.outer(own, theirs)
    clear = line.single & (norm(line.jumps, axis=1) > CLEAR * np.sqrt(line.slopes.shape[1]) * own)
    return sum(
        not (norm(other.jumps - jump, axis=1) < room).any()
        for jump, room in zip(line.jumps[clear], allowed[clear], strict=True)
    )
