"""Far points beside, or clear of, a classifier's decision boundaries. Nothing here asks the oracle.

Far out a softmax, sigmoid or tanh saturates, so that a wrong network gives the right answer at
nearly every random point. It differs where a boundary is out of place, or a class is missing.
"""

from collections.abc import Callable

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.search import radii

OTHER_CLASS = 0.5
"""Answers that differ by more than this."""
MOVES = 3
"""One runs nearly along a boundary once in thirty times, and all three next to never."""
BISECTIONS = 30
"""They leave a billionth of the way, which is far less than any margin."""


def beside_boundaries(
    classify: Callable[[Floats], Floats], pairs: Floats, count: int, margin: float
) -> Floats:
    """For up to `count` pairs in different classes, one on either side of a boundary between them.

    Args:
        pairs: (2, n, inputs).
        margin: How far from the boundary, over the size of the point.
    """
    inside, outside = pairs[:, _differ(classify(pairs[1]), classify(pairs[0]))][:, :count]
    answers, ahead = classify(inside), outside - inside
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        beyond = _differ(classify(middle), answers)[:, None]
        inside, outside = np.where(beyond, inside, middle), np.where(beyond, middle, outside)
    steps = margin * (radii(inside) / radii(ahead))[:, None] * ahead
    return np.vstack([inside - steps, outside + steps])


def clear_of_boundaries(
    classify: Callable[[Floats], Floats], points: Floats, margin: float, rng: np.random.Generator
) -> Floats:
    """The points that keep their class under some random moves of that size, either way."""
    moves = margin * radii(points)[:, None] * rng.standard_normal((MOVES, *points.shape))
    answers = classify(points)
    changed = [_differ(classify(points + x), answers) for x in (*moves, *-moves)]
    return points[~np.any(changed, axis=0)]


def _differ(answers: Floats, others: Floats) -> Bools:
    return np.asarray(np.abs(answers - others).max(axis=1) > OTHER_CLASS)
