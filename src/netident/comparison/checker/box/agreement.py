"""The claim that B names A's class wherever A leads by enough.

Case `c * n + k`, of n classes, is the largest lead of A's class c at an input where B scores k at
least as high as c. For weights `w` on the other classes that sum to one, and any `v >= 0`, that
lead is at most `sum(w[j] * (A[c] - A[j])) + v * (B[k] - B[c])`. With all the weight on k and
`v = 1` the networks cancel; a large `v` shows that B never prefers k, and `v = 0` that A never
leads by much.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netident.activations import TIE_ROOM
from netident.arrays import Floats, Ints
from netident.comparison.checker.box.cells import CellForms
from netident.comparison.checker.box.objective import Objective, join, with_rounded_outputs
from netident.comparison.checker.steps import CloneStep
from netident.comparison.classes import ClassRule
from netident.comparison.scores import Scores
from netident.network.intervals import LIBRARY_ROUNDING, Interval
from netident.network.relaxation.levels import QuantisedChain
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork

_DOMINANT = 2.0**20
"""A multiplier so large that its own term decides the sign."""


class Agreement(Objective):
    """The multipliers of a case are the weights on classes other than k, then `v`, then one for
    `A[c] - A[k] >= 0`. That says something new only for a confidence below one half.

    Args:
        swapped: Whether the steps take B as the first network.
    """

    def __init__(
        self, a: Scores, b: Scores, steps: Sequence[CloneStep], swapped: bool, rule: ClassRule
    ) -> None:
        networks = [with_rounded_outputs(x.network, x.original.head) for x in (a, b)]
        first, second = networks[:: -1 if swapped else 1]
        self.joint, self.rule = join(first, second, steps), rule
        self.chain = QuantisedChain.of(second)
        self.a, self.b = self.joint.outputs[:: -1 if swapped else 1]
        self.width, self.sign = a.network.n_outputs, -1.0 if rule.lowest else 1.0
        self.tie, self.own_tie = b.tie, a.tie
        # Where A's scores may tie, A as it is run may name a class that is just behind.
        is_below_ties = rule.confidence is None and rule.least_lead <= a.tie
        self.goal = math.nextafter(-a.tie if is_below_ties else rule.least_lead, -math.inf)

    def concluded(self, worst: float) -> float:
        is_clear = self.rule.confidence is None and worst < -self.own_tie
        return worst if is_clear or not self.own_tie else max(worst, self.own_tie)

    def cases(self, root: RelaxedNetwork) -> Ints:
        (a_low, a_high), (b_low, b_high) = (
            np.sort(self.sign * np.array(root.values[index])[:, 0], axis=0)
            for index in (self.a, self.b)
        )
        may_lead = ~(a_high + TIE_ROOM * self.own_tie < a_low.max())
        may_overtake = ~(b_high + TIE_ROOM * self.tie < b_low[:, None])
        return np.flatnonzero(may_lead[:, None] & may_overtake & ~np.eye(self.width, dtype=bool))

    def _weights(self, cases: Ints, multipliers: Floats) -> Floats:
        rows, (own, rival) = np.arange(len(cases)), np.divmod(cases, self.width)
        weights = multipliers[:, : self.width].copy()
        weights[rows, own] = weights[rows, rival] = 0.0
        weights[rows, rival] = np.maximum(1 - weights.sum(axis=1), 0.0)
        return weights / weights.sum(axis=1, keepdims=True)

    def forms(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> LinearForms:
        rows, (own, rival) = np.arange(len(cases)), np.divmod(cases, self.width)
        weights, (on_overtaking, on_leading) = self._weights(cases, multipliers), multipliers.T[-2:]
        on_a, on_b = -weights, np.zeros_like(weights)
        on_a[rows, own] = 1 + on_leading
        on_a[rows, rival] -= on_leading
        on_b[rows, own], on_b[rows, rival] = -on_overtaking, on_overtaking
        constant = on_overtaking * self.tie
        if self.rule.confidence is not None:
            # -logsumexp(A[j]) is the least, over all weights, of sum(w * (log(w) - A[j])).
            entropy = weights * np.log(np.where(weights > 0, weights, 1.0))
            constant = constant + entropy.sum(axis=1) + self.width * LIBRARY_ROUNDING
        on_values = {self.a: self.sign * on_a[:, None], self.b: self.sign * on_b[:, None]}
        return LinearForms(on_values, {}, constant[:, None])

    def by_cells(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> CellForms:
        """On a cell B overtakes or does not, so that needs no multiplier."""
        if self.b != self.joint.outputs[1]:
            return super().by_cells(relaxed, cases, multipliers)
        multipliers, (own, rival) = multipliers.copy(), np.divmod(cases, self.width)
        multipliers[:, -2] = 0.0

        def where_it_may_overtake(outputs: Interval) -> Floats:
            low, high = np.sort(self.sign * np.array(outputs), axis=0)
            return np.where(high[:, rival] + TIE_ROOM * self.tie < low[:, own], -np.inf, 0.0)

        on_first = super().by_cells(relaxed, cases, multipliers).on_first
        return CellForms(on_first, where_it_may_overtake)

    def first_multipliers(self, cases: Ints) -> list[Floats]:
        ends = [(1.0, 0.0), (_DOMINANT, 0.0), (0.0, 0.0)] + [(0.0, _DOMINANT)] * (
            self.rule.least_lead < 0
        )
        return [np.tile([*np.zeros(self.width), *pair], (len(cases), 1)) for pair in ends]

    def ranges(self, relaxed: RelaxedNetwork, cases: Ints) -> Floats:
        rows, (own, rival) = np.arange(len(cases)), np.divmod(cases, self.width)
        a, b = (np.subtract(*relaxed.values[index][::-1]) for index in (self.a, self.b))
        leading = a[rows, own] + a[rows, rival] if self.rule.least_lead < 0 else rows + np.inf
        return np.column_stack(
            [a + a[rows, rival][:, None], b[rows, own] + b[rows, rival], leading]
        )

    def gradient(self, values: Mapping[int, Floats], cases: Ints, multipliers: Floats) -> Floats:
        rows, (own, rival) = np.arange(len(cases)), np.divmod(cases, self.width)
        a, b = (self.sign * values[index][:, 0] for index in (self.a, self.b))
        costs = -a
        if self.rule.confidence is not None:
            costs = costs + np.log(self._weights(cases, multipliers) + LIBRARY_ROUNDING)
        overtaking = b[rows, rival] - b[rows, own] + self.tie
        shifting = costs - costs[rows, rival][:, None]
        return np.column_stack([shifting, overtaking, a[rows, own] - a[rows, rival]])
