"""Comparing the outputs, once a rewriter has rewritten every layer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Floats, Ints, row_batches
from netident.comparison.checker.conditioning import merged_noise, typical_noise
from netident.comparison.checker.forms import (
    ERRORS,
    EXCUSED,
    INEXACT,
    TYPICAL,
    WORST,
    Forms,
    combine,
    subtract,
)
from netident.comparison.checker.rewriter import Rewriter, RewrittenLayer
from netident.network import Layer
from netident.network.intervals import head_lipschitz
from netident.network.rounding import FLOAT64_NOISE, Rounding
from netident.numerics.float64 import TINY

CONDITIONING = 4
"""How many times more than rounding the better network the leftovers may move an output."""

_MOST_CANCELLATION = 32
"""A network counts as at most this much worse conditioned than its merged form."""
_BOUND_ROUNDING = 1 + 2.0**-20
"""Bounds are sums of products of non-negative numbers, so their own rounding is relative."""
_ACTIVATED_BATCH = 256
"""Outputs. Each activated one adds a column to the forms, so memory grows with the batch's
square."""


class OutputMatch(NamedTuple):
    """What the outputs came to.

    Attributes:
        bound: `|A(x) - B(x)| <= bound * max(1, |x|_inf)`, whether or not the forms agree.
        agree: Whether every coefficient of the outputs agrees to within the tolerance.
        stable: Whether the leftovers move no output much more than rounding would move it in the
            better-conditioned network, and the weights excused as small have small effects.
        noise_only: Whether the leftovers are so small that float64 arithmetic may have made them.
        is_strained: As in the rewriter.
    """

    bound: float
    agree: bool
    stable: bool
    noise_only: bool = False
    is_strained: bool = False

    @property
    def holds(self) -> bool:
        return self.agree and self.stable and bool(np.isfinite(self.bound))


def conclude(rewriter: Rewriter) -> OutputMatch:
    first, second = rewriter.networks
    if first.head != second.head:
        return OutputMatch(np.inf, agree=False, stable=False)
    count, relative = first.n_outputs, rewriter.tolerance.relative
    agree, errors, noise = True, np.zeros((count, len(ERRORS))), np.zeros(count)
    for rows, residual, ours, theirs, own in _residuals(rewriter):
        room = partial(rewriter.bias_slack, ours, own, theirs, own, np.ones(len(rows)))
        accepted, errors[rows] = rewriter.judge(residual, ours.typical[own], room)
        agree, noise[rows] = (
            agree and bool(accepted.all()),
            np.minimum(ours.noise, theirs.noise)[own],
        )

    def within(allowed: Floats, column: int = TYPICAL) -> bool:
        allowed = allowed + allowed[:1] if first.head else allowed
        return bool(((errors[:, column] <= allowed) | (errors[:, INEXACT] == 0)).all())

    stable = within(CONDITIONING**2 * noise)
    if agree and not stable:
        stored = np.minimum(typical_noise(first), typical_noise(second))
        stable = within(CONDITIONING**2 * stored.clip(noise, _MOST_CANCELLATION**2 * noise))
    if agree and stable and errors[:, TYPICAL].any() and rewriter.tolerance.stored:
        # Leaving near clones unmerged must not excuse what merging them would expose.
        stable = within((CONDITIONING * _MOST_CANCELLATION) ** 2 * merged_noise(first, relative))
    if agree and stable and errors[:, EXCUSED].any():
        # On an input that only the excused weights read, the outputs are as at the origin.
        quiet = np.minimum(typical_noise(first, 0.0), typical_noise(second, 0.0))
        stable = within(CONDITIONING**2 * np.maximum(quiet, np.minimum(noise, 1.0)), EXCUSED)
    worst = np.where(errors[:, INEXACT] > 0, errors[:, WORST] + TINY, 0.0).max(initial=0.0)
    bound = np.inf if np.isnan(worst) else float(worst) * head_lipschitz(first) * _BOUND_ROUNDING
    noise_only = within((FLOAT64_NOISE / relative) ** 2 * noise)
    return OutputMatch(bound, agree, stable, noise_only, rewriter.is_strained)


def _residuals(
    rewriter: Rewriter,
) -> Iterator[tuple[Ints, Forms, RewrittenLayer, RewrittenLayer, Ints]]:
    """Batches of: outputs, the second network's forms less the first's, and the entries and
    rows that hold them.
    """
    first = rewriter.networks[0]
    ends = rewriter.entries[len(first.layers) - 1], rewriter.entries[-1]
    is_affine = all(entry.activation.is_identity for entry in ends)
    common = None
    for batch in row_batches(
        first.n_outputs, 1, first.n_outputs if is_affine else _ACTIVATED_BATCH
    ):
        outputs = np.arange(batch.start, batch.stop)
        ours, theirs = ends if is_affine else (_values(rewriter, end, batch) for end in ends)
        for rows in row_batches(len(outputs), 2 * len(ours.forms.columns), CACHE_ELEMENTS):
            residual = subtract(theirs.forms.take(rows), ours.forms.take(rows))
            if first.head:
                # A softmax does not see what all its inputs have in common.
                common = common or residual.take(slice(0, 1))
                residual = subtract(residual, common)
                residual.errors[:, INEXACT] += common.coefficients.any()
            yield outputs[rows], residual, ours, theirs, np.arange(rows.start, rows.stop)


def _values(rewriter: Rewriter, entry: RewrittenLayer, neurons: slice) -> RewrittenLayer:
    """An entry whose forms are the values of some neurons of `entry`."""
    if entry.activation.is_identity:
        return rewriter.enter(entry.forms.take(neurons), entry.activation)
    values, count = entry.values.take(neurons.start, neurons.stop), neurons.stop - neurons.start
    readout = Layer("values", {0: np.eye(count)}, np.zeros(count))
    # Values that were reached through a scale are as uncertain as it is.
    own = rewriter.networks[entry is rewriter.entries[-1]].roundings[-1].values()
    coarsest = max((rounding.precision for rounding in own), key=lambda each: each.relative)
    roundings = dict.fromkeys(readout.tensors, Rounding(replace(coarsest, absolute=0.0)))
    forms = combine(
        readout, roundings, {0: values}, rewriter.atoms, replace(rewriter.tolerance, floor=0.0)
    )
    return rewriter.enter(forms, entry.activation)
