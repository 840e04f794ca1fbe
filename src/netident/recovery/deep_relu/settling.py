"""From a traced surface to a neuron, and what becomes of later neurons when it changes."""

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.deep_relu.chains import within_chain
from netident.recovery.deep_relu.evidence import Evidence, Posterior, fit_afresh, refit
from netident.recovery.deep_relu.open_bends import SIGNIFICANT, least_base, without_spurious_zeros
from netident.recovery.deep_relu.partial_network import PartialNetwork, TracedNeuron
from netident.recovery.deep_relu.surface import project, scatter
from netident.recovery.deep_relu.tracing import TraceResult, trace
from netident.recovery.deep_relu.view import View, size

ERROR_SPREAD = 3.0
"""A neuron's `error` is a median over its surface. Parts of that are off by this many times it."""
SAME_SURFACE = 1e-9
"""Closer than this, over the size of the point, no answer could tell two surfaces apart."""
LOWER_MISFIT = 2.0
"""A fit without the last levels is as good if its misfit is at most this many times as large."""
CLEARLY_BEYOND = 1e-4
"""A kink this far beyond a neuron, over its size, has measured the bend there."""
CROSSED, MOST_BENT = 6, 1 / 3
"""Neurons of one level, and a share of those. A reader of theirs bends measurably at most."""
KINKS_PER_STRAY = 15
"""A real bend has more kinks beyond it than this lets go."""
CROSSING_STARTS = 10, 30
"""From which the meeting of two surfaces is sought: kinks of the one, and points near the other."""


def on_surfaces(view: View, partial: PartialNetwork, points: Floats, errors: Floats) -> Bools:
    """For each kink and each neuron, whether the kink lies on its surface."""
    leeway = np.outer(size(points), np.hypot(ERROR_SPREAD * partial.errors, SAME_SURFACE))
    return np.abs(partial.values(points)) < view.sigmas * np.hypot(leeway, errors[:, None])


def is_copy(view: View, partial: PartialNetwork, neuron: TracedNeuron) -> bool:
    """Whether other neurons account for the facet and for most kinks of this one."""
    points, errors, others = (
        neuron.evidence.points,
        neuron.evidence.errors,
        partial.keys != neuron.key,
    )
    if not on_surfaces(view, partial, points[:1], errors[:1])[:, others].any():
        return False
    return bool(on_surfaces(view, partial, points, errors)[:, others].any(axis=1).mean() > 1 / 2)


def settled(
    partial: PartialNetwork,
    result: TraceResult,
    key: int,
    hints: Floats | None = None,
    *,
    as_chain: bool = True,
    like: TracedNeuron | None = None,
) -> TracedNeuron:
    """The neuron, without insignificant bends, and at the lowest level that the rest allow.

    Args:
        hints: Points near which it has been seen to switch wrongly.
        as_chain: Whether open bends may be filled in as if it read the last level alone.
        like: An earlier form of it, from whose open bends to go on.
    """
    assert result.error is not None
    fit, view = result.fit, result.fit.view
    hints = fit.evidence.points[:0] if hints is None else hints
    lowest = int(partial.level_of[: least_base(fit, hints)].max(initial=-1)) + 1
    straight = [] if view.search.exact else _levels_passed_straight(fit)
    # With coarse answers, one of many bends seems significant by chance.
    lowest = min([lowest, *straight]) if view.search.exact or fit.open.any() else 0
    # A bend that was barely crossed is too ill known to tell from zero, so try it.
    for level in range(lowest, partial.depth + 1):
        if (base := partial.base(level)).hinges.count >= fit.base.hinges.count:
            break
        lower = fit_afresh(view, base, fit.evidence)
        enough = max(view.sigmas / ERROR_SPREAD, LOWER_MISFIT * fit.misfit)
        if level in straight:
            lower, enough = without_strays(lower), view.sigmas
        if lower.misfit < enough:
            fit = lower
            break
    fit = within_chain(fit) if as_chain else fit
    keys, start = partial.keys[: fit.base.hinges.count], fit.bends
    if like is not None and np.isin(like.reads, keys).all():
        start = fit.bends_of(partial.row(like)[: fit.first + len(keys)])
    row = fit.row(without_spurious_zeros(fit, hints, start))
    level = int(partial.level_of[: len(keys)].max(initial=-1)) + 1
    affine, weights = row[: fit.first], row[fit.first :]
    reads = keys[weights != 0], weights[weights != 0]
    return TracedNeuron(key, fit.evidence, affine, *reads, keys[fit.open], level, result.error)


def _levels_passed_straight(fit: Posterior) -> list[int]:
    """Those whose neurons the surface crosses several of, mostly without bending."""
    level_of, bent = fit.base.hinges.level_of, np.abs(fit.bends) > SIGNIFICANT * fit.doubts
    crossed, bends = (np.bincount(level_of, x & ~fit.open) for x in (True, bent))
    return np.flatnonzero((crossed >= CROSSED) & (bends < MOST_BENT * crossed)).tolist()


def without_strays(fit: Posterior) -> Posterior:
    """Without the few kinks that keep it from fitting. Long brackets pick up other neurons'."""
    for _ in range(len(fit.evidence.points) // KINKS_PER_STRAY):
        if fit.misfit < fit.view.sigmas:
            break
        fit = refit(fit, fit.evidence.without(fit.outlier()), fit.prior)
    return fit


def with_readers(
    view: View, partial: PartialNetwork, readers: list[TracedNeuron], new: TracedNeuron | None
) -> tuple[PartialNetwork, list[Evidence]]:
    """Put neurons back after a change below them. Also returns the kinks of those that fit no more.

    Args:
        new: A neuron that their surfaces have still to be followed across.
    """
    displaced = []
    for neuron in readers:
        if is_copy(view, partial, neuron):
            continue
        if refitted := _refitted(view, partial, neuron):
            partial = partial.adding(_across(view, partial, refitted, new) if new else refitted)
        else:
            displaced.append(neuron.evidence)
    return partial, displaced


def _refitted(view: View, partial: PartialNetwork, neuron: TracedNeuron) -> TracedNeuron | None:
    evidence = neuron.evidence
    # With coarse answers, kinks that still fit are no sign that nothing has changed.
    intact = np.isin(neuron.reads, partial.keys[partial.level_of < neuron.level]).all()
    if intact and view.search.exact:
        heights = partial.hinges.evaluate(evidence.points)[1] @ partial.row(neuron)
        leeway = np.hypot(neuron.error, max(evidence.slack, view.slack)) * size(evidence.points)
        if (np.abs(heights) < view.sigmas * np.hypot(leeway, evidence.errors)).all():
            return neuron
    for level in range(min(neuron.level, partial.depth), partial.depth + 1):
        fit = fit_afresh(view, partial.base(level), evidence)
        if fit.misfit < view.sigmas or not (view.search.exact or fit.contradictory):
            return settled(partial, TraceResult(fit, 0, neuron.error), neuron.key)
    return None


def _across(
    view: View, partial: PartialNetwork, neuron: TracedNeuron, new: TracedNeuron
) -> TracedNeuron:
    """The neuron traced further, if its surface leads beyond the new one."""
    hinges, points, index = partial.hinges, neuron.evidence.points, partial.index(new.key)
    heights = partial.values(points)[:, index] / size(points)
    heights *= np.sign(heights[0])
    if neuron.level <= new.level or (heights < -CLEARLY_BEYOND).any():
        return neuron
    own, other = CROSSING_STARTS
    starts = np.vstack(
        [points[np.argsort(heights)[:own]], scatter(view, new.evidence.points, other)]
    )
    crossings = np.tile(hinges.weights[index], (len(starts), 1))
    hints = project(view, hinges, partial.row(neuron), starts, crossings)[0].points
    neuron = neuron._replace(open=np.append(neuron.open, new.key))
    if not len(hints):
        return neuron
    result = trace(view, partial, neuron.level, neuron.evidence, hints)
    if result.error is None:
        return neuron
    return settled(partial, result, neuron.key, hints, like=neuron)
