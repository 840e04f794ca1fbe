"""Short segments across a predicted surface, and what the function does on them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints
from netident.recovery.deep_relu.evidence import Posterior
from netident.recovery.deep_relu.measuring import locate_kinks
from netident.recovery.deep_relu.surface import SurfacePoints, project
from netident.recovery.deep_relu.view import View, size
from netident.recovery.extremes import dots
from netident.recovery.hinges import Hinges

# Pairs are for exact answers and for coarse ones, whose kinks show in long brackets only.
STEPS_PER_SPACING = 100.0, 15.0
"""A bracket is six steps long, so about 6% and 40% of them meet another kink."""
LONGEST_STEP = 1 / 8
"""In spacings, for a faint kink. A longer bracket would nearly always hold another."""
SHORTEST_STEP = 1e-3
"""Of the usual widest. A shorter bracket avoids next to nothing more, and shows less."""
FAINTER = 1e4, 30.0
"""How much fainter than usual a kink may be, and still show."""
STEP_OVER_DOUBT = 1000.0, 2.0
"""Times `sigmas`. A kink in the very middle of a long bracket needs no further check."""
DECISIVE = 100.0, 4.0
"""Standard deviations in a step, from which on a bracket without a kink refutes the surface."""
USABLE = 3.0
"""A step must hold this many standard deviations, and as many times the least visible one."""
HALF_LENGTH = 3.01
"""Of a bracket in steps, with room for rounding at a wall."""
ORDINARY_SLACK = 0.1
"""The share of the most slack that a prediction may use up, as a standard deviation."""
MOST_LEEWAY = 300.0
"""Times `sigmas`. Beyond this, a kink is more likely another neuron's."""
CROSSING_STARTS, STARTS_PER_NEURON = 300, (2, 60)
"""In all, and the least and most for each neuron. Up to this many, the calls cost more than the
arithmetic."""
NEAR_SURFACE = 0.01
"""Over the size of the point. Neurons that are nearer than this count as equally near."""
SHORTENING_DIGITS = 3.0, 1.0
"""Surfaces may crowd at a crossing, so some brackets are shorter by up to this many digits."""
CLEAR = 30.0
"""Times an error: a depth or a length that this error does not spoil."""
DEEPEST = 0.3, 0.1
"""Over the size of the point: beyond a neuron that was crossed before, and beyond a new one."""
DOUBT_IN_STEPS = 0.05, 0.25
"""What a bend's doubt amounts to at the depth chosen: four to twenty of them span a step."""


@dataclass(frozen=True)
class Brackets:
    """Short segments across a predicted surface.

    Attributes:
        steps, rises: A third of the way to either end, and the neuron's gain over that.
        spreads: Rows whose inner products are the covariances of the neuron's values.
        floors: The error in the neuron's value that the other neurons cause.
        decisive: Whether it would be a miss to find no kink.
    """

    points: Floats
    steps: Floats
    rises: Floats
    spreads: Floats
    floors: Floats
    decisive: Bools
    origins: Ints

    def take(self, index: np.ndarray) -> "Brackets":
        return Brackets(*(field[index] for field in vars(self).values()))


class Readings(NamedTuple):
    """What brackets held. `surprises` is the predicted value of the neuron at each kink."""

    hit: Bools
    missed: Bools
    absent: Bools
    kinks: Floats
    errors: Floats
    surprises: Floats


def widest_step(view: View) -> float:
    """Over the size of the point, for a bracket that should hold one kink only."""
    return view.spacing / view.choose(STEPS_PER_SPACING)


def least_rises(view: View, blurs: Floats | float) -> Floats | float:
    """What shows a kink of this relative error even where it is much fainter than usual."""
    return blurs * view.sigmas * view.choose(FAINTER)


def bracket(
    fit: Posterior,
    known: Hinges,
    spots: SurfacePoints,
    directions: Floats,
    wanted: Floats | float | None = None,
) -> Brackets:
    """Brackets along the directions, for the spots at which one is usable.

    Args:
        wanted: The length of the step, over the size of the point. By default, what the doubt
            about the prediction calls for.
    """
    view, points, sizes = fit.view, spots.points, size(spots.points)
    directions = directions / (norm(directions, axis=1, keepdims=True) + 1e-300)
    slopes = np.abs(dots(directions, spots.normals)) + 1e-300
    design = fit.design(points, spots.values)
    spreads, floors = design @ fit.root, fit.misplacement(design, sizes)
    doubts = np.hypot(norm(spreads, axis=1), floors)
    if wanted is None:
        wanted = view.choose(STEP_OVER_DOUBT) * view.sigmas * doubts / (slopes * sizes)
        wanted = np.clip(wanted, SHORTEST_STEP * widest_step(view), widest_step(view))
        # A faint kink needs a long bracket, at the risk of holding others.
        visible = least_rises(view, fit.evidence.blur) / slopes
        wanted = np.maximum(wanted, np.minimum(visible, LONGEST_STEP * view.spacing))
    lengths = wanted * sizes
    walls = view.clearance(points, directions)
    lengths = np.minimum(lengths, walls / HALF_LENGTH)
    rises = lengths * slopes
    usable = np.flatnonzero(
        (rises > USABLE * doubts) & (rises > USABLE * view.sigmas * fit.evidence.blur * sizes)
    )
    steps = directions * (lengths * np.sign(dots(directions, spots.normals)))[:, None]
    before, after = (known.evaluate(points[usable] + x * steps[usable])[0] for x in (-3, 3))
    decisive = rises > view.choose(DECISIVE) * doubts
    decisive &= ~fit.beyond_open(spots.values)
    brackets = Brackets(points, steps, rises, spreads, floors, decisive, np.arange(len(points)))
    return brackets.take(usable[~(before * after < 0).any(axis=1)])


def leeway(fit: Posterior) -> float:
    """Standard deviations by which a prediction may be off, if the slack is raised to the most."""
    return fit.view.sigmas * max(
        1.0, min(ORDINARY_SLACK * fit.view.most_slack / fit.noise, MOST_LEEWAY)
    )


def read(fit: Posterior, brackets: Brackets) -> Readings:
    view = fit.view
    doubts = np.hypot(norm(brackets.spreads, axis=1), brackets.floors)
    kinks = locate_kinks(view, brackets.points, brackets.steps, doubts / brackets.rises)
    errors, surprises = kinks.errors * brackets.rises, kinks.offsets * brackets.rises
    hit = kinks.found & (np.abs(surprises) < leeway(fit) * np.hypot(doubts, errors))
    missed = (kinks.found & ~hit) | (kinks.absent & brackets.decisive)
    places = brackets.points + kinks.offsets[:, None] * brackets.steps
    return Readings(hit, missed, kinks.absent, places, errors, surprises)


def crossable_bends(fit: Posterior) -> Floats:
    """The doubt about each bend at which a bracket clear of its neuron still holds the kink."""
    return min(DOUBT_IN_STEPS) * widest_step(fit.view) / (CLEAR * fit.base.errors + 1e-300)


def aim(fit: Posterior, points: Floats, targets: Ints) -> tuple[Floats, Ints]:
    """For each target, points that are nearer to its surface than to most other targets'."""
    tries = int(np.clip(CROSSING_STARTS // len(targets), *STARTS_PER_NEURON))
    distances = np.abs(fit.base.hinges.evaluate(points)[0][:, targets])
    ranks = distances / (distances.min(axis=1) + NEAR_SURFACE * size(points))[:, None]
    # The random factors bring other points to the fore in each round.
    best = np.argsort(ranks * fit.view.rng.uniform(0.2, 1, ranks.shape), axis=0)[:tries]
    return points[best.ravel()], np.tile(targets, len(best))


def spots_beyond(
    fit: Posterior, starts: Floats, neurons: Ints, depths: Floats
) -> tuple[SurfacePoints, Floats, Ints]:
    """Points of the surface this far beyond the neurons, directions across it, and their starts."""
    hinges = fit.base.hinges
    crossings = hinges.weights[neurons]
    crossings[:, hinges.dimension] += fit.sides[neurons] * depths
    spots, kept = project(fit.view, hinges, fit.row(), starts, crossings)
    ease, across = (
        fit.view.ease(spots.points),
        hinges.gradients(spots.values, crossings[kept])[:, :-1],
    )
    # Moving parallel to the crossed neuron's surface avoids its own kink.
    overlaps = dots(across, ease * spots.normals) / (dots(across, ease * across) + 1e-300)
    directions = ease * (spots.normals - across * overlaps[:, None])
    return spots, directions / (norm(directions, axis=1, keepdims=True) + 1e-300), kept


def brackets_beyond(
    fit: Posterior, starts: Floats, neurons: Ints, caution: Floats, blur: float
) -> tuple[Brackets, Ints]:
    """Brackets just beyond the neurons, and the neuron for each of their origins.

    Args:
        caution: For each neuron of the base, a factor on the length of its brackets.
        blur: The usual error of a kink of this surface.
    """
    view, hinges = fit.view, fit.base.hinges
    shares = 10 ** (view.rng.random(len(starts)) ** 3 * -view.choose(SHORTENING_DIGITS))
    lengths = widest_step(view) * caution[neurons] * shares
    lengths = np.minimum(
        np.maximum(lengths, CLEAR * view.sigmas * blur), LONGEST_STEP * view.spacing
    )
    # The surface may not go far beyond a neuron, so all depths get a try.
    least = np.maximum(CLEAR * fit.base.errors, 2 * fit.reached.max(axis=0))[neurons]
    deepest = np.maximum(least, least * (DEEPEST[0] / least) ** view.rng.random(len(starts)))
    deepest = np.where(fit.open[neurons], np.maximum(least, DEEPEST[1] * shares), deepest)
    rises = lengths * size(starts)
    # The second pass allows for the angle between the two surfaces.
    for _ in range(2):
        depths = rises / fit.doubts[neurons] * view.rng.uniform(*DOUBT_IN_STEPS, len(starts))
        depths = np.minimum(depths, deepest * size(starts))
        spots, directions, kept = spots_beyond(fit, starts, neurons, depths)
        starts, neurons, lengths, deepest = (
            spots.points,
            neurons[kept],
            lengths[kept],
            deepest[kept],
        )
        slopes = np.abs(dots(directions, spots.normals))
        rises = np.minimum(lengths * size(starts), view.clearance(starts, directions) / 3) * slopes
    # Other known surfaces are not avoided here: one of them may be this one's continuation.
    return bracket(fit, hinges, spots, directions, lengths), neurons
