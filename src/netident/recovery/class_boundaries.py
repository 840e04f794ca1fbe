"""Far points just beside a classifier's decision boundaries. Nothing here asks the oracle.

Far out a softmax, sigmoid or tanh saturates, so that a wrong network gives the right answer at
nearly every random point. It differs only where its boundaries are out of place.
"""

from collections.abc import Callable

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.search import radii

OTHER_CLASS = 0.5
"""Answers that differ by more than this."""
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

    def differ(points: Floats, answers: Floats) -> Bools:
        return np.asarray(np.abs(classify(points) - answers).max(axis=1) > OTHER_CLASS)

    inside, outside = pairs[:, differ(pairs[1], classify(pairs[0]))][:, :count]
    answers, ahead = classify(inside), outside - inside
    for _ in range(BISECTIONS):
        middle = (inside + outside) / 2
        beyond = differ(middle, answers)[:, None]
        inside, outside = np.where(beyond, inside, middle), np.where(beyond, middle, outside)
    steps = margin * (radii(inside) / radii(ahead))[:, None] * ahead
    return np.vstack([inside - steps, outside + steps])
