"""Searching a box for an input at which B names another class than A, and confirming it."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.classes import ClassRule, OutputKind
from netident.comparison.scores import Scores
from netident.comparison.witnesses.regions import sample
from netident.comparison.witnesses.runtimes import (
    Runtimes,
    as_float32,
    may_differ_as_deployed,
    run_as_deployed,
)
from netident.network import INPUT, Box, Network
from netident.network.ascent import ascend
from netident.network.derivatives import backpropagate
from netident.network.intervals import LIBRARY_ROUNDING
from netident.network.relaxation.points import enclosures

_STARTS, _STEPS = 16, 8
"""Of the first round. Each later one doubles the starts, and the steps once."""
_NEWTON_STEPS = 2
"""A ReLU network's boundary is flat between kinks, so one step lands near it and two on it."""
_REPLAYS, _RUN_IN_FILES = 4, 16
"""Of each batch: the exact functions' witnesses, and near misses that a coarse runtime may tip."""


@dataclass(frozen=True, eq=False)
class ClassWitness:
    """An input at which the exact functions name different classes, or else files that round their
    values do so in onnxruntime.

    Attributes:
        lead: Of A's class there, as `ClassRule.lead` gives it.
        replayed: The models that showed the same in onnxruntime, in words.
    """

    point: Floats
    classes: tuple[int, int]
    lead: float
    replayed: str


class ClassSearch:
    """Two models disagree in a thin layer along a decision boundary. So the search steps onto the
    boundary, and follows it to where they are furthest apart.

    Attributes:
        largest_lead: Of A's class, at any input tried.
        is_unconfirmed: Whether a runtime's rounding has undone a witness.
    """

    def __init__(
        self,
        models: tuple[Scores, Scores],
        rule: ClassRule,
        box: Box,
        runtimes: Runtimes,
        rng: np.random.Generator,
        deadline: float,
    ) -> None:
        self.models, self.rule, self.box, self.runtimes = models, rule, box, runtimes
        self.rng, self.deadline, self.rounds_done = rng, deadline, 0
        self.witness: ClassWitness | None = None
        self.largest_lead, self.is_unconfirmed = -math.inf, False
        may_tie = any(runtimes) and any(x.tie or x.may_always_tie(rule, box) for x in models)
        self.runs_files = may_tie or may_differ_as_deployed([x.original for x in models], runtimes)

    def run(self, until: int) -> None:
        while self.rounds_done < until and self.witness is None:
            if self.rounds_done and time.monotonic() > self.deadline:
                return
            count = _STARTS << self.rounds_done
            self.rounds_done += 1
            self.offer(sample(self.box, 4 * count, self.rng), count)

    def offer(self, points: Floats, climbs: int = 0) -> None:
        """Try these points, and ascend from the most promising."""
        with np.errstate(all="ignore"):
            promise = self._consider(points)
            if self.witness is None and climbs and len(points):
                best = points[np.argsort(-promise)[: max(1, climbs // 2)]]
                self._consider(self._follow_boundary(np.vstack([best, best])))

    def _scores(self, points: Floats) -> list[Floats]:
        return [self.rule.scores(model.network(points)) for model in self.models]

    def _consider(self, points: Floats) -> Floats:
        """Returns how near each point is to being a witness."""
        short = as_float32(points, self.box)
        a, b = self._scores(short)
        own = a.argmax(axis=1)
        leads = self.rule.lead(a, own)
        self.largest_lead = float(np.fmax.reduce(leads, initial=self.largest_lead))
        overtaking = -ClassRule().lead(b, own) + self.models[1].tie
        promise = np.nan_to_num(np.minimum(leads - self.rule.least_lead, overtaking), nan=-np.inf)
        if self.witness is None and (promise >= 0).any():
            ours, theirs = (model.classes(self.rule, short) for model in self.models)
            rows = np.flatnonzero((ours != theirs) & (promise >= 0))
            for row in rows[np.argsort(-promise[rows])][:_REPLAYS]:
                self.witness = self.witness or self._replay(short[row], ours[row], theirs[row])
        if self.runs_files:
            for row in np.argsort(-promise)[:_RUN_IN_FILES]:
                self.witness = self.witness or self._run_files(short[row])
        return promise

    def _run_files(self, point: Floats) -> ClassWitness | None:
        (a, b), rule = self.models, self.rule
        (ours, theirs), replayed = run_as_deployed((a.original, b.original), self.runtimes, point)
        scores, named = rule.scores(ours[None], a.kind), rule.classes(theirs[None], b.kind)
        own = scores.argmax(axis=1)
        lead = float(rule.lead(scores, own)[0])
        if str(rule) and a.kind == "probabilities":  # One that is rounded to zero inflates a lead.
            lead = min(lead, float(rule.lead(self._scores(point[None])[0], own)[0]))
        is_finite = np.isfinite([*ours, *theirs]).all()
        if not (replayed and is_finite and own != named and lead >= rule.least_lead):
            return None
        return ClassWitness(point, (int(own[0]), int(named[0])), lead, replayed)

    def _follow_boundary(self, starts: Floats) -> Floats:
        """Each start gets A's class and a rival. For the second half, they change places."""
        ranks = np.argsort(-self._scores(starts)[0], axis=1)
        rows, half = np.arange(len(starts)), len(starts) // 2
        # Mostly the runner-up, but a class that is further behind may rise faster.
        places = np.minimum(self.rng.geometric(0.6, len(starts)), ranks.shape[1] - 1)
        own, rivals = ranks[:, 0].copy(), ranks[rows, places]
        own[half:], rivals[half:] = rivals[half:].copy(), own[half:].copy()

        def heights(points: Floats, paths: Ints) -> tuple[Floats, Floats]:
            (f, df), (h, dh) = self._sides(points, own[paths], rivals[paths])
            along, across = (df + dh) * self.box.radius, self._free(points, df + dh) * (df - dh)
            across *= self.box.radius
            share = np.nan_to_num(np.vecdot(along, across) / np.vecdot(across, across))
            return np.minimum(f, h), along - share[:, None] * (df - dh) * self.box.radius

        def onto_boundary(points: Floats, paths: Ints) -> Floats:
            for _ in range(_NEWTON_STEPS):
                (f, df), (h, dh) = self._sides(points, own[paths], rivals[paths])
                normal = np.sign(h - f)[:, None] * (df - dh)
                step = np.sign(normal) * self.box.radius * self._free(points, normal)
                length = np.fmin(np.abs(h - f) / np.vecdot(step, normal), 2.0)
                points = self.box.clip(points + length[:, None] * step)
            return points

        strides = np.geomspace(1.0, 0.02, _STEPS * min(2, max(1, self.rounds_done)))
        found, _ = ascend(
            heights, starts, self.box, strides, project=onto_boundary, deadline=self.deadline
        )
        return found

    def _free(self, points: Floats, direction: Floats) -> np.ndarray:
        return np.where(direction > 0, points < self.box.high, points > self.box.low)

    def _sides(self, points: Floats, own: Ints, rivals: Ints) -> list[tuple[Floats, Floats]]:
        """A's lead beyond what is asked, and the rival's over A's class in B, with gradients."""
        rows = np.arange(len(points))
        sides: list[tuple[Floats, Floats]] = []
        for model in self.models:
            network, last = model.network, len(model.network.hidden)
            sums, values = network.trace(points)
            scores = self.rule.scores(values[last])
            seed = np.zeros_like(scores)
            if sides:
                seed[rows, rivals], seed[rows, own] = 1.0, -1.0
                height = np.vecdot(seed, scores) + model.tie / 2
            else:
                lead = self.rule.lead(scores, own)
                behind = scores - (scores[rows, own] - lead)[:, None]
                seed[:] = -(
                    np.exp(behind) if self.rule.confidence else 1.0 * (behind > -LIBRARY_ROUNDING)
                )
                seed[rows, own], height = 1.0, lead - self.rule.least_lead
            seed *= network.output.activation.derivative(sums[last]) * (
                -1 if self.rule.lowest else 1
            )
            sides.append((height, backpropagate(network, sums, last, seed)[INPUT]))
        return sides

    def _replay(self, point: Floats, ours: int, theirs: int) -> ClassWitness | None:
        (a, b), rule, own = self.models, self.rule, np.array([ours])
        if not (self._names(a, point, ours) and self._names(b, point, theirs)):
            return None
        least = rule.least_lead
        if rule.margin or rule.confidence:
            worst = self._against(a.network, "scores", point, ours)
            if not any(
                rule.lead(x, own)[0] >= least + LIBRARY_ROUNDING * (1 + np.abs(x).max())
                for x in worst
            ):
                return None
        outputs, replayed = run_as_deployed((a.original, b.original), self.runtimes, point)
        named = [
            int(rule.classes(x[None], y.kind)[0]) for x, y in zip(outputs, self.models, strict=True)
        ]
        if named != [ours, theirs] or not rule.is_confident(outputs[0][None], a.kind)[0]:
            self.is_unconfirmed = True
            return None
        lead = float(rule.lead(self._scores(point[None])[0], own)[0])
        return ClassWitness(point, (int(ours), int(theirs)), lead, replayed)

    def _names(self, model: Scores, point: Floats, named: int) -> bool:
        """Whether the exact function names this class, whatever our own arithmetic did."""
        network, kind = (model.original, model.kind) if model.tie else (model.network, "scores")
        return any(x.argmax() == named for x in self._against(network, kind, point, named))

    def _against(
        self, network: Network, kind: OutputKind, point: Floats, named: int
    ) -> Iterator[Floats]:
        """Ever closer scores, with this class as low as it may be and the others as high."""
        for ends in enclosures(network, point[None]):
            if np.isfinite(ends).all():
                scores = np.array([self.rule.scores(end, kind) for end in ends])
                is_named = np.arange(scores.shape[-1]) == named
                yield np.where(is_named, scores.min(axis=0), scores.max(axis=0))
