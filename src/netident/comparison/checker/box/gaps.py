"""The claim that no output differs by more than a tolerance.

Case `2 * i` is the second network's output i less the first's, and case `2 * i + 1` its negative.
"""

from collections.abc import Sequence

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.checker.box.objective import (
    Objective,
    join,
    with_readout,
    with_rounded_outputs,
)
from netident.comparison.checker.steps import CloneStep
from netident.comparison.scores import PROBABILITY_STEPS
from netident.network import Box, Network
from netident.network.arithmetic import is_coarse
from netident.network.intervals import HEAD_ROUNDING, Interval, head_bounds
from netident.network.relaxation.joint import Partners
from netident.network.relaxation.levels import QuantisedChain
from netident.network.relaxation.planes import line_over_products
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork


def gap_objective(
    first: Network, second: Network, steps: Sequence[CloneStep], box: Box, atol: float
) -> Objective:
    if first.head is None and second.head is None:
        return _PlainGap(first, second, steps, atol)
    return _GapThroughHeads(first, second, steps, box, atol)


def _signs(cases: Ints) -> Floats:
    return np.where(cases % 2, -1.0, 1.0)


class _PlainGap(Objective):
    def __init__(
        self, first: Network, second: Network, steps: Sequence[CloneStep], atol: float
    ) -> None:
        self.goal, self.width = atol, first.n_outputs
        first, second = (with_rounded_outputs(x, None) for x in (first, second))
        self.joint, self.chain = join(first, second, steps), QuantisedChain.of(second)

    def concluded(self, worst: float) -> float:
        return max(worst, 0.0)

    def cases(self, root: RelaxedNetwork) -> Ints:
        return np.arange(2 * self.width)

    def forms(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> LinearForms:
        rows = _signs(cases)[:, None] * (np.arange(self.width) == cases[:, None] // 2)
        return self._on_difference(rows, np.zeros(len(cases)))

    def _on_difference(self, rows: Floats, constant: Floats) -> LinearForms:
        ours, theirs = self.joint.outputs
        return LinearForms({ours: -rows[:, None], theirs: rows[:, None]}, {}, constant[:, None])


class _GapThroughHeads(_PlainGap):
    """By the mean value theorem, the gap is the head's derivative somewhere between the two
    networks' logits, times their difference. Both are bounded on each branch.

    A softmax ignores a common shift, so logits are taken relative to the class that leads in the
    middle of the box. Its probability, which is the large one, then multiplies zero.
    """

    reads_outputs = True

    def __init__(
        self, first: Network, second: Network, steps: Sequence[CloneStep], box: Box, atol: float
    ) -> None:
        self.goal, self.width, self.heads = atol, first.n_outputs, (first.head, second.head)
        self.rounding = (_rounding_of_head(first) + _rounding_of_head(second)) * (1 + HEAD_ROUNDING)
        eye, (zeros, ones) = np.eye(self.width), np.zeros((2, self.width)) + np.c_[[0, 1]]
        relative = eye - eye[np.nan_to_num(first(box.centre)).argmax()]
        first, second = (
            with_readout(with_rounded_outputs(x, x.head), relative if x.head else eye)
            for x in (first, second)
        )
        last = Partners(
            layer=len(first.hidden),
            width=self.width,
            neurons=np.arange(self.width),
            scale=ones,
            gain=ones,
            shift=zeros,
            slope=zeros,
            offset=zeros,
        )
        self.joint = join(first, second, steps, {len(first.layers) + len(second.hidden): last})

    def forms(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> LinearForms:
        if self.heads[0] != self.heads[1]:
            return self._on_difference(np.zeros((len(cases), self.width)), self.cap(relaxed, cases))
        low, high = self._derivatives(relaxed, cases)
        is_negated = cases[:, None] % 2 == 1
        signed = Interval(np.where(is_negated, -high, low), np.where(is_negated, -low, high))
        gaps = self._gaps(relaxed)
        intercepts, slopes = line_over_products(signed, gaps)
        error = HEAD_ROUNDING * self.width * (signed.magnitude * gaps.magnitude).sum(axis=1)
        return self._on_difference(slopes, intercepts.sum(axis=1) + error + self.rounding)

    def cap(self, relaxed: RelaxedNetwork, cases: Ints) -> Floats:
        own, signs = (np.arange(len(cases)), cases // 2), _signs(cases)
        ours, theirs = (
            np.array(head_bounds(relaxed.sums(index), head))[:, *own]
            for index, head in zip(self.joint.outputs, self.heads, strict=True)
        )
        bound = np.where(signs > 0, theirs[1] - ours[0], ours[1] - theirs[0])
        if self.heads[0] == self.heads[1]:
            # A row of the derivative sums to zero, and only its diagonal entry is positive.
            ends = signs[:, None] * np.array(self._gaps(relaxed))
            spread = ends.max(axis=0)[own] - ends.min(axis=(0, 2))
            bound = np.fmin(bound, self._derivatives(relaxed, cases).high[own] * spread)
        return bound + HEAD_ROUNDING * np.abs(bound) + self.rounding

    def _gaps(self, relaxed: RelaxedNetwork) -> Interval:
        return relaxed.at(self.joint.layers[-1].gap_columns)

    def _derivatives(self, relaxed: RelaxedNetwork, cases: Ints) -> Interval:
        """Of each case's output by every logit, anywhere between the two networks."""
        ours, theirs = map(relaxed.sums, self.joint.outputs)
        hull = Interval(np.minimum(ours.low, theirs.low), np.maximum(ours.high, theirs.high))
        least, most = head_bounds(hull, "softmax")
        own = np.arange(len(cases)), cases // 2
        if self.heads[0] == "log_softmax":
            low, high = -most, -least
            low[own], high[own] = 1 - most[own], 1 - least[own]
        else:
            low, high = -np.minimum(most * most[own][:, None], 0.25), -least * least[own][:, None]
            peak = np.clip(0.5, least[own], most[own])
            low[own] = np.minimum(least * (1 - least), most * (1 - most))[own]
            high[own] = peak * (1 - peak)
        return Interval(low - HEAD_ROUNDING, high + HEAD_ROUNDING)


def _rounding_of_head(network: Network) -> float:
    """The most that rounding to a type or a grid, and saturating, moves a probability.

    A type's rounding is charged to the logits too, but near 1 a probability hardly follows those.
    """
    arithmetic, grid = network.output.arithmetic, network.head_grid
    if network.head != "softmax":
        return 0.0 if grid is None else np.inf
    types = [arithmetic.cast, arithmetic.sums if is_coarse(arithmetic.sums) else None]
    error = sum(dtype.relative for dtype in types if dtype is not None)
    if grid is None:
        return error
    return error + max(PROBABILITY_STEPS * grid.step, 1 - grid.step * grid.high)
