"""Scales for a pairing between networks whose tensors differ in precision.

Coarse incoming weights give a neuron's scale only coarsely, and fine outgoing ones need it finely.
"""

from collections.abc import Sequence

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.steps import CloneStep
from netident.network import Network
from netident.numerics.float64 import TINY

_MAX_NEURONS = 4096
"""One dense system holds them all, and takes a second at this size."""
_NEWTON_STEPS = 2
"""The equations are linear but for split neurons. The second step also mends the first's error."""
_RIDGE = 1e-14
"""Keeps a scale that no weight fixes where it is, and is below any ratio of two precisions."""


def refit_scales(
    first: Network, second: Network, steps: Sequence[CloneStep]
) -> tuple[CloneStep, ...]:
    """Fit the logarithms of all scales at once, with each weight counted by its precision.

    Args:
        steps: One for each activated layer, which pairs all its neurons with the same layer's.
    """
    by_layer = {step.partner_layer: step._replace(scales=step.scales.copy()) for step in steps}
    places, count = {}, 0
    for index, (known, sought) in enumerate(zip(first.layers, second.layers, strict=True)):
        if known.activation.homogeneous and index in by_layer:
            places[index], count = count + np.arange(known.width), count + known.width
        elif index not in by_layer and known.width != sought.width:
            return tuple(steps)
    if count > _MAX_NEURONS:
        return tuple(steps)

    # The copies of a neuron are first brought into line, and then move together.
    for index in places:
        misfits = [_misfit(first, second, by_layer, index, key) for key in first.roundings[index]]
        pull, trust = np.concatenate(misfits, axis=2).sum(axis=2)
        by_layer[index].scales[:] *= np.exp(pull / (trust + TINY))
    for _ in range(_NEWTON_STEPS):
        normal, right = np.zeros((count, count)), np.zeros(count)
        for index, tensors in enumerate(first.roundings):
            for key in tensors:
                pull, trust = _misfit(first, second, by_layer, index, key)
                if index in places:
                    rows = places[index][by_layer[index].partners]
                    np.add.at(right, rows, pull.sum(axis=1))
                    np.add.at(normal, (rows, rows), trust.sum(axis=1))
                if key in places:
                    right[places[key]] -= pull.sum(axis=0)
                    normal[places[key], places[key]] += trust.sum(axis=0)
                if index in places and key in places:
                    np.subtract.at(normal, (rows[:, None], places[key]), trust)
                    np.subtract.at(normal, (places[key], rows[:, None]), trust)
        sizes = np.sqrt(normal.diagonal() + 1)
        normal = normal / sizes / sizes[:, None] + _RIDGE * np.eye(count)
        changes = np.linalg.solve(normal, right / sizes) / sizes
        for index, own in places.items():
            by_layer[index].scales[:] *= np.exp(changes[own][by_layer[index].partners])
    return tuple(by_layer.values())


def _misfit(
    first: Network, second: Network, steps: dict[int, CloneStep], index: int, key: int
) -> Floats:
    """For each weight of a tensor: its log ratio to its partner over its variance, and one over
    that variance. Rows are the second network's neurons, and columns the first's.
    """
    ours, theirs = first.layers[index].tensors[key], second.layers[index].tensors[key]
    own, other = first.roundings[index][key].of(ours), second.roundings[index][key].of(theirs)
    if key in steps:
        gains = np.zeros((theirs.shape[1], ours.shape[1]))
        gains[np.arange(len(gains)), steps[key].partners] = steps[key].scales
        theirs, other = theirs @ gains, other @ np.abs(gains)
    if index in steps:
        rows, scales = steps[index].partners, steps[index].scales[:, None]
        ours, own = scales * ours[rows], np.abs(scales) * own[rows]
    errors, trust = np.log(theirs / ours), np.hypot(own / ours, other / theirs) ** -2
    return np.where(np.isfinite(errors * trust), [errors * trust, trust], 0.0)
