"""Two nearly parallel neurons that a fit to values has taken for one.

They leave a term that is linear on either side of that one's hyperplane: the difference of their
normals, times the difference of their outgoing weights.
"""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.recovery.noisy.descent import ValueSample
from netident.recovery.noisy.spares import with_planes
from netident.recovery.shallow.neurons import Neurons

_DIRECTIONS = 6
"""The strongest of the residuals. Each costs a fifth of a step, and shows at most one pair."""
_LEAST_SHARE = 0.3
"""Of a direction's energy. Chance explains one part for each point per input: at most 0.06."""
_HALF_ANGLES = np.geomspace(3e-4, 0.3, 13)
"""Those tried. A closer pair is lost in float32, and a wider one shows as a missing neuron."""


def split_pairs(table: ValueSample, residuals: Floats, neurons: Neurons) -> Neurons:
    """With two neurons for each that leaves such a term in the fit's `residuals`."""
    if not len(neurons):
        return neurons
    points, sides = table.points, table.activations(neurons) > 0
    signs = 2 * sides.astype(points.dtype) - 1
    strongest = np.linalg.eigh(residuals.T @ residuals)[1][:, -_DIRECTIONS:]
    turns: dict[int, Floats] = {}
    for shares in (residuals @ strongest).T:
        table.check_time()
        pulls = signs.T @ (table.basis * shares[:, None])
        explained = np.sum(pulls**2, axis=1)
        if explained[k := int(explained.argmax())] > _LEAST_SHARE * shares @ shares:
            turns[k] = table.inverse @ pulls[k]
    result = neurons[~np.isin(np.arange(len(neurons)), [*turns])]
    for k, turn in turns.items():
        result += _pair(table, residuals, neurons[np.array([k])], turn)
    return result


def _pair(table: ValueSample, residuals: Floats, whole: Neurons, turn: Floats) -> Neurons:
    """The two neurons, turned either way from `whole`, that replace it best."""
    (plane,), (outgoing,) = np.c_[whole.normals, whole.offsets], whole.outgoing
    turn = turn - plane * (turn @ plane) / (plane @ plane)
    turn /= np.linalg.norm(turn)
    # In float64, since the two differ by less than float32 resolves in a Gram matrix.
    heights, across = (table.points @ np.c_[plane, turn]).T
    sides = heights[:, None] + across[:, None] * np.r_[-_HALF_ANGLES, _HALF_ANGLES, 0]
    bends = table.bent(np.maximum(sides, 0))
    pulls = np.outer(bends.T @ bends[:, -1], outgoing) - bends.T @ residuals

    def fitted(number: int) -> tuple[float, Floats]:
        both = [number, number + len(_HALF_ANGLES)]
        weights = np.linalg.lstsq(bends[:, both].T @ bends[:, both], pulls[both])[0]
        return float(np.sum(weights * pulls[both])), weights.astype(np.float64)

    best = max(range(len(_HALF_ANGLES)), key=lambda number: fitted(number)[0])
    pair = replace(whole + whole, outgoing=fitted(best)[1])
    return with_planes(pair, plane + np.outer([-1, 1], _HALF_ANGLES[best] * turn), pair.errors)
