"""Second looks, away from the circle, at the neurons that it showed badly."""

import numpy as np

from netident.arrays import Floats
from netident.recovery.gated.regression import regress
from netident.recovery.search import Search, radii

SHARP = 3e-11
"""A relative error of outgoing weights that still leaves the result eight digits."""

_TRIALS = 6
"""Points tried for each gate, at no cost in queries."""
_EXCURSIONS = (1.0, 0.03, 0.003)
"""How far from the circle to look. Far is precise, but a rough gate is not found there."""
_MOST_REPAIRED, _SPOT_CHECKS = 8, 200
"""Neurons fitted again, and points that show whether any needs it."""
_SLIGHT = 5e-3
"""Of the usual kink. A second look would know the neuron of a clearer one less well."""
_LEAST_OUTPUTS = 4 * _MOST_REPAIRED
"""With fewer, the outgoing rows do not pick those neurons out from the errors of the rest."""
_SIGMAS = 30
"""A second look that differs by more has met another gate. Errors within this of `SHARP` may
stay."""
_HEADROOM = 5
"""From the worst of the spot checks to the tolerance, for the worse points of the final check."""


def sharpened_outgoing(
    far: Search,
    gates: Floats,
    ups: Floats,
    outgoing: Floats,
    relative_errors: Floats,
    anchors: Floats,
) -> Floats:
    """A third difference across one gate, away from the others, points along its outgoing row.

    Args:
        outgoing: Unit rows, with their relative errors in `relative_errors`.
        anchors: Where each gate switches on the circle.
    """
    outgoing, pending = outgoing.copy(), np.flatnonzero(relative_errors > SHARP)
    for excursion in _EXCURSIONS:
        own, rows = gates[pending], np.arange(len(pending))
        rates = np.maximum(np.abs(own @ gates.T), 0.01)
        points, widest = np.zeros_like(own), np.zeros(len(own))
        for _ in range(_TRIALS):
            # The difference is in proportion to the up value, so go a long way along the up row.
            move = far.sample(len(own)) / 2 + ups[pending] * np.sqrt(far.n_inputs)
            move -= np.sum(move * own, axis=1, keepdims=True) * own
            trial = anchors[pending] * (1 - excursion) + excursion * move
            room = np.abs(trial @ gates.T) / rates
            room[rows, pending] = 1.0
            wider = room.min(axis=1) > widest
            points[wider], widest[wider] = trial[wider], room.min(axis=1)[wider]
        moves = own * widest[:, None] / 2.5
        change = np.diff([far(points + k * moves) for k in range(-2, 2)], 3, axis=0)[0]
        lengths = np.maximum(np.linalg.norm(change, axis=1), 1e-300)
        units = change * (np.sign(np.sum(change * outgoing[pending], axis=1)) / lengths)[:, None]
        better = np.sqrt(20) * far.noise * radii(points) ** 2 < relative_errors[pending] * radii(
            change
        )
        better &= (
            np.linalg.norm(units - outgoing[pending], axis=1) < _SIGMAS * relative_errors[pending]
        )
        outgoing[pending[better]] = units[better]
        pending = pending[~better & (relative_errors[pending] > _SIGMAS * SHARP)]
    return outgoing


def settled_ups(
    gates: Floats, ups: Floats, outgoing: Floats, points: Floats, odd: Floats
) -> Floats:
    """The circle's errors in an up value only add multiples of the gate's row and its own.

    Args:
        odd: `f(points) - f(-points)`, which does not depend on the way that the gates face.
    """
    heights, values = points @ gates.T, points @ ups.T
    left = odd - (np.abs(heights) * values) @ outgoing
    features = np.abs(heights)[:, None] * np.stack([heights, values], axis=1)
    of_gate, of_up = regress(features, outgoing, left[..., None])
    return ups + of_gate * gates + of_up * ups


def repaired_rows(
    far: Search, gates: Floats, ups: Floats, outgoing: Floats, turns: Floats
) -> tuple[Floats, Floats]:
    """Fit the worst neurons' rows to random points, on which their outgoing rows pick them out.

    Where an up value is nearly zero at its gate's switch, the circle mixes up the two rows.

    Args:
        turns: The size of each neuron's kink on the circle, which goes with that up value.
    """

    def predicted(points: Floats) -> Floats:
        return (np.maximum(points @ gates.T, 0) * (points @ ups.T)) @ outgoing

    size = far.n_inputs
    if far.n_outputs < _LEAST_OUTPUTS:
        return gates, ups
    points = far.sample(_SPOT_CHECKS)
    left = far(points) - predicted(points)
    ratios = turns / np.maximum(np.linalg.norm(outgoing, axis=1), 1e-300)
    worst = np.argsort(ratios)[:_MOST_REPAIRED]
    worst = worst[ratios[worst] < _SLIGHT * np.median(ratios)]
    if np.abs(left).max() < far.tolerance / _HEADROOM:
        return gates, ups
    far.progress(f"Measuring {len(worst)} neurons again")
    # Each neuron is on at one point of each pair, which gives 1.5 equations for each weight.
    half = far.sample(3 * size + 16)
    points = np.vstack([half, -half])
    values, gates, ups = far(points), gates.copy(), ups.copy()
    for again in (True, False):
        shares = (values - predicted(points)) @ np.linalg.pinv(outgoing[worst])
        for k, share in zip(worst, shares.T, strict=True):
            on = points @ gates[k] > 0
            design = np.hstack([points[on] * (points[on] @ x[k])[:, None] for x in (ups, gates)])
            gram = design.T @ design
            # The ridge fixes the scale that the two rows can trade.
            gram[np.diag_indices_from(gram)] *= 1 + 1e-9
            change = np.linalg.solve(gram, share[on] @ design)
            gates[k] += change[:size]
            ups[k] += change[size:]
        if again:
            # The worst neurons had spoilt this fit of the others, which in turn blurred them.
            odd = np.subtract(*np.split(values, 2))
            ups = settled_ups(gates, ups, outgoing, half[:_SPOT_CHECKS], odd[:_SPOT_CHECKS])
    return gates, ups
