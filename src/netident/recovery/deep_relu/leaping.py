"""Crossings at which a bracket fails, since other kinks crowd around them.

Coarse answers need long brackets, and with few inputs two surfaces meet in few places. So whole
segments beyond the neuron are scanned, at several depths. The surface's own kinks on them line up
with the crossing, and those of other neurons do not.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats, Ints
from netident.recovery.deep_relu.brackets import aim, spots_beyond
from netident.recovery.deep_relu.evidence import Base, Posterior, refit
from netident.recovery.deep_relu.measuring import scan
from netident.recovery.deep_relu.open_bends import LARGE_BEND
from netident.recovery.deep_relu.view import size
from netident.recovery.lines import CurvedError

DEPTH_DIGITS = -2.0, -0.3
"""Of a spacing. Nearer, a scan shows no kink; further, the surface bends again on the way."""
SHARES = 1.0, 0.7, 0.4
"""Of the depth, for each segment."""
MOST_LEAPS, MOST_KINKS = 3, 4
"""In a round; and the kinks that are tried for each, nearest to the middle first."""
MOST_BEYOND = 2.0
"""All open bends together, in depths. Some surfaces all but coincide, and are crossed as one."""
SHARP = 0.01
"""Of a segment: the doubt about a kink's place below which another is seldom there by chance."""


def leapt(fit: Posterior, known: Base, points: Floats, targets: Ints) -> tuple[Posterior, Ints]:
    """The fit with kinks beyond some of the targets; and the targets that were tried."""
    view = fit.view
    starts, neurons = aim(fit, points, targets)
    depths = view.spacing * 10 ** view.rng.uniform(*DEPTH_DIGITS, len(starts)) * size(starts)
    spots, _, kept = spots_beyond(fit, starts, neurons, depths)
    neurons, depths = neurons[kept], depths[kept]
    beyond = fit.depths(spots.values) @ fit.open / depths
    usable = np.argsort(beyond)[: np.sum(beyond < MOST_BEYOND)]
    chosen = usable[np.sort(np.unique(neurons[usable], return_index=True)[1])][:MOST_LEAPS]
    for k in chosen:
        fit = _across(fit, known, spots.points[k], neurons[k], depths[k]) or fit
    return fit, neurons[chosen]


def _across(
    fit: Posterior, known: Base, start: Floats, neuron: int, depth: float
) -> Posterior | None:
    scans = _new_kinks(fit, known, start, neuron, depth)
    firsts, first_errors = next(scans, (start[:0], start[:0]))
    if not len(firsts) or not (others := list(scans)):
        return None
    kinks, errors = map(np.concatenate, zip(*others, strict=True))
    values, prior = fit.base.hinges.evaluate(kinks)[0], fit.prior.copy()
    prior[neuron] = max(prior[neuron], LARGE_BEND)
    for k in np.argsort(norm(firsts - start, axis=1))[:MOST_KINKS]:
        trial = refit(fit, fit.evidence.adding(firsts[[k]], first_errors[[k]]), prior)
        design = trial.design(kinks, values)
        doubts = np.hypot(norm(design @ trial.root, axis=1), errors)
        doubts = np.hypot(doubts, trial.misplacement(design, size(kinks)))
        hits = np.abs(design @ trial.coefficients) < fit.view.sigmas * doubts
        hits &= doubts < SHARP * LARGE_BEND * depth
        if hits.any() and not trial.contradictory:
            trial = refit(trial, trial.evidence.adding(kinks[hits], errors[hits]), prior)
            return None if trial.contradictory else trial
    return None


def _new_kinks(
    fit: Posterior, known: Base, start: Floats, neuron: int, depth: float
) -> Iterator[tuple[Floats, Floats]]:
    """For each segment, the kinks on no known surface, and the errors of the neuron's value."""
    view, count = fit.view, len(SHARES)
    starts, depths = np.tile(start, (count, 1)), depth * np.array(SHARES)
    spots, directions, _ = spots_beyond(fit, starts, np.full(count, neuron), depths)
    for point, normal, direction in zip(spots.points, spots.normals, directions, strict=True):
        length = LARGE_BEND * depth / (abs(direction @ normal) + 1e-300)
        walls = view.reach(np.stack([point, point]), np.outer([-1, 1], direction))
        back, ahead = np.minimum(walls, min(length, view.spacing * size(point)))
        with suppress(CurvedError):
            segment = scan(view, point, direction, -back, ahead)
            kinks, blurs = segment.corners[1:-1], norm(segment.errors, axis=1, keepdims=True)
            leeway = view.sigmas * np.hypot(np.outer(size(kinks), known.errors), blurs)
            new = segment.single & (np.abs(known.hinges.evaluate(kinks)[0]) > leeway).all(axis=1)
            yield kinks[new], np.abs(segment.errors[new] @ normal) + 1e-16
