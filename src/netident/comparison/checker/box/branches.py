"""Bounding a batch of branches, and dividing those that stay open."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.comparison.checker.box.cells import CellBounder
from netident.comparison.checker.box.cuts import Cut, choose_cuts
from netident.comparison.checker.box.objective import Objective
from netident.network import INPUT, Box
from netident.network.relaxation.joint import JointNetwork, times
from netident.network.relaxation.planes import values_at
from netident.network.relaxation.relaxed import (
    LinearForms,
    RelaxedNetwork,
    Substitution,
    substitute_planes,
)
from netident.network.relaxation.slopes import SignDescent, SlopeOptimiser, Tuning
from netident.network.relaxation.tightening import relax, with_best_planes

_MOST_CASES = 2048
"""Bounded at once for one branch, so that the time limit is looked at now and then."""
_MOST_TUNED = 24
"""Only the worst cases of a branch get optimised. The rest wait until they are the worst."""
_NEURON_ITERATIONS = 8
"""Few, since each takes a backward pass for every neuron that bends."""
_MOST_TUNING_WORK = 1 << 29
"""In neurons times weights. Up to this, optimising every neuron's bounds takes a few seconds."""
_COPY = 1e-3
"""A gap below this share of a neuron's range shows that both networks have the neuron."""
_MEASURED_ITERATIONS = 4
"""The peak of a relaxation jumps about, so the choice of a cut rests on the last few."""
_MULTIPLIER_STEP = 0.5
"""The share of what a case has to lose that one first step of its multipliers can cost."""


class Effort(Enum):
    """How a branch's bounds on its neurons are brought up to date."""

    ROOT = auto()
    OPTIMISED = auto()
    SUBSTITUTED = auto()
    INTERVALS = auto()


_ITERATIONS = {Effort.ROOT: 12, Effort.OPTIMISED: 30, Effort.SUBSTITUTED: 4, Effort.INTERVALS: 16}
"""For the cases. After a cut across an input it is the neurons' new bounds that help, and after
a cut at a neuron only the multipliers do."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Branch:
    """A part of the box, and the cases that are still open there.

    Attributes:
        bound: Proved for these cases.
        bounds: (2, joint.size), before `cut`, so that siblings can share them.
        cuts: (2, neurons): the bounds that were imposed, before `cut`.
        cases: None for all.
        multipliers, tuning: Where the optimisation of each case starts.
    """

    bound: float
    effort: Effort
    bounds: Floats
    cuts: Bools
    cut: Cut | None = None
    cases: Ints | None = None
    multipliers: Floats | None = None
    tuning: Tuning | None = None

    @staticmethod
    def root(joint: JointNetwork, box: Box) -> Branch:
        bounds = joint.unbounded(box.low[None], box.high[None])[0]
        cuts = np.zeros((2, joint.n_neurons), dtype=bool)
        return Branch(bound=math.inf, effort=Effort.ROOT, bounds=bounds, cuts=cuts)


class BatchResult(NamedTuple):
    """
    Attributes:
        settled: The worst bound among the cases that no child holds.
        cell_work: As a share of what one batch may spend on cells.
    """

    children: list[Branch]
    settled: float
    suspects: Floats
    cell_work: float


def bound_branches(objective: Objective, branches: Sequence[Branch]) -> BatchResult:
    """All of them have the same effort."""
    with np.errstate(all="ignore"):
        return _BranchBatch(objective, branches).run()


class _BranchBatch:
    """Its *rows* are the pairs of a branch and one of its cases."""

    def __init__(self, objective: Objective, branches: Sequence[Branch]) -> None:
        self.objective, self.branches, self.effort = objective, branches, branches[0].effort
        bounds = np.stack([branch.bounds for branch in branches])
        self.cuts = np.stack([branch.cuts for branch in branches])
        for place, branch in enumerate(branches):
            if (cut := branch.cut) is not None:
                bounds[place, cut.side, cut.column] = cut.value
                self.cuts[place, cut.side, cut.column : cut.column + 1] = True
        self.relaxed = self._relax(bounds)
        self.children: list[Branch] = []
        self.settled, self.cell_work = -math.inf, 0.0

    def _relax(self, bounds: Floats) -> RelaxedNetwork:
        objective, joint = self.objective, self.objective.joint
        if self.effort is Effort.INTERVALS:
            return relax(joint, bounds, None)
        if self.effort is Effort.ROOT:
            return relax(joint, bounds, all_of=lambda _: True)
        is_tuned = self.effort is Effort.OPTIMISED
        return relax(
            joint,
            bounds,
            partial(_with_tuned_planes, self.cuts) if is_tuned else with_best_planes,
            all_of=lambda index: objective.reads_outputs and index in joint.outputs,
        )

    def run(self) -> BatchResult:
        owners, cases = self._rows()
        levels, multipliers = self._first_bounds(owners, cases)
        rows = self._worst(owners, cases, levels)
        suspects = [np.empty((0, self.relaxed.values[INPUT].low.shape[1]))]
        if len(rows):
            suspects.append(
                self._optimise(owners[rows], cases[rows], levels[rows], multipliers[rows])
            )
        return BatchResult(self.children, self.settled, np.vstack(suspects), self.cell_work)

    def _child(self, owner: int, bound: float, cases: Ints) -> Branch:
        bounds, cuts = self.relaxed.bounds[owner].copy(), self.cuts[owner].copy()
        return Branch(
            bound=float(bound), effort=Effort.INTERVALS, bounds=bounds, cuts=cuts, cases=cases
        )

    def _rows(self) -> tuple[Ints, Ints]:
        lists = []
        for owner, (branch, is_empty) in enumerate(
            zip(self.branches, self.relaxed.is_empty, strict=True)
        ):
            cases = self.objective.cases(self.relaxed) if branch.cases is None else branch.cases
            lists.append(cases[: 0 if is_empty else _MOST_CASES])
            if len(cases) > _MOST_CASES and not is_empty:
                self.children.append(self._child(owner, branch.bound, cases[_MOST_CASES:]))
        return np.repeat(np.arange(len(lists)), list(map(len, lists))), np.concatenate(lists)

    def _first_bounds(self, owners: Ints, cases: Ints) -> tuple[Floats, Floats]:
        """With the best single planes, and each choice of multipliers."""
        objective, choices = self.objective, self.objective.first_multipliers(cases)
        inherited = choices[0].copy()
        for owner, branch in enumerate(self.branches):
            if branch.multipliers is not None and (owners == owner).any():
                inherited[owners == owner] = branch.multipliers
        levels = np.array([branch.bound for branch in self.branches])[owners]
        # Tuned planes go with their own multipliers. The single ones are still worth one pass,
        # since where they are exact no optimiser would land on them.
        if all(branch.tuning is not None for branch in self.branches):
            choices = [inherited]
        elif not np.array_equal(inherited, choices[0]):
            choices.append(inherited)
        tops = np.empty((len(choices), len(cases)))
        for rows in row_batches(len(cases), objective.joint.size, BLOCK_ELEMENTS):
            relaxed = self.relaxed.take(owners[rows])
            levels[rows] = np.fmin(levels[rows], objective.cap(relaxed, cases[rows]))
            for number, choice in enumerate(choices):
                forms = objective.forms(relaxed, cases[rows], choice[rows])
                tops[number, rows] = relaxed.maximum(forms)[0][:, 0]
                if self.cuts.any():
                    top, _ = relaxed.maximum(forms, _as_in_the_middle(relaxed))
                    levels[rows] = np.minimum(levels[rows], top[:, 0])
        best = np.array(choices)[tops.argmin(axis=0), np.arange(len(cases))]
        return np.minimum(levels, tops.min(axis=0)), best

    def _settle(self, levels: Floats) -> Bools:
        is_open = levels > self.objective.goal
        self.settled = max(self.settled, float(levels.max(initial=-np.inf, where=~is_open)))
        return is_open

    def _worst(self, owners: Ints, cases: Ints, levels: Floats) -> Ints:
        """The open rows to optimise now. The others go back as branches of their own."""
        is_chosen = self._settle(levels)
        for owner in np.flatnonzero(np.bincount(owners[is_chosen]) > _MOST_TUNED).tolist():
            rows = np.flatnonzero(is_chosen & (owners == owner))
            rest = rows[np.argsort(-levels[rows])][_MOST_TUNED:]
            self.children.append(self._child(owner, levels[rest[0]], cases[rest]))
            is_chosen[rest] = False
        return np.flatnonzero(is_chosen)

    def _optimise(self, owners: Ints, cases: Ints, levels: Floats, multipliers: Floats) -> Floats:
        """Returns the inputs at which the rows that stay open peak."""
        objective, relaxed = self.objective, self.relaxed.take(owners)
        scale = levels - objective.goal
        optimiser = SlopeOptimiser(
            relaxed, 1, self.cuts[owners], scale[:, None], self._tuning(owners)
        )
        steps = _MULTIPLIER_STEP * scale[:, None] / objective.ranges(relaxed, cases)
        descent = SignDescent(np.minimum(np.nan_to_num(steps), 0.5 + multipliers))
        for left in reversed(
            range(_ITERATIONS[Effort.INTERVALS if self.cuts.any() else self.effort])
        ):
            top = optimiser.maximum(objective.forms(relaxed, cases, multipliers))
            levels = np.minimum(levels, top[:, 0])
            if (levels <= objective.goal).all():
                self._settle(levels)
                return relaxed.values[INPUT].low[:0]
            values = optimiser.improve(measure=left < _MEASURED_ITERATIONS)
            multipliers = descent.move(multipliers, objective.gradient(values, cases, multipliers))
        peaks = values[INPUT][:, 0]
        if objective.chain is not None:
            bounder = CellBounder(objective.chain, objective.goal)
            for owner in np.unique(owners[levels > objective.goal]):
                own = np.flatnonzero((owners == owner) & (levels > objective.goal))
                alone = relaxed.take(own)
                forms = objective.by_cells(alone, cases[own], multipliers[own])
                if (found := bounder.bound(alone, forms, levels[own])) is not None:
                    levels[own], peaks[own] = found
            self.cell_work = bounder.used
        rows = np.flatnonzero(self._settle(levels))
        cuts, tuning = choose_cuts(relaxed, optimiser), optimiser.tuning()
        for owner in np.unique(owners[rows]):
            own = rows[owners[rows] == owner]
            own = own[np.argsort(-levels[own])]
            parent = replace(
                self._child(owner, levels[own[0]], cases[own]), multipliers=multipliers[own]
            )
            self.children += self._divide(
                parent, levels[own], [cuts[row] for row in own], tuning, own
            )
        return peaks[rows]

    def _tuning(self, owners: Ints) -> Tuning | None:
        known = [self.branches[owner].tuning for owner in owners]
        if (some := next((each for each in known if each is not None), None)) is None:
            return None
        blank = Tuning(*map(np.zeros_like, some))
        return Tuning(*map(np.stack, zip(*(each or blank for each in known), strict=True)))

    def _divide(
        self, parent: Branch, levels: Floats, cuts: Sequence[Cut | None], tuning: Tuning, rows: Ints
    ) -> Iterator[Branch]:
        """An input is cut for all cases at once, as the worst would have it, since they then share
        the work on the neurons' bounds. From the first cut at a neuron on, each case goes alone.
        """
        joint = self.objective.joint
        assert parent.cases is not None
        assert parent.multipliers is not None
        if self.effort is Effort.ROOT and joint.work <= _MOST_TUNING_WORK:
            yield replace(parent, effort=Effort.OPTIMISED)
            return
        if cuts[0] is not None and cuts[0].column >= joint.n_neurons and not parent.cuts.any():
            for side in (0, 1):
                yield replace(parent, effort=Effort.SUBSTITUTED, cut=cuts[0]._replace(side=side))
            return
        for place, (row, cut) in enumerate(zip(rows, cuts, strict=True)):
            if cut is None:
                self.settled = max(self.settled, float(levels[place]))
                continue
            alone = replace(
                parent,
                bound=float(levels[place]),
                effort=Effort.INTERVALS if cut.column < joint.n_neurons else Effort.SUBSTITUTED,
                cases=parent.cases[place : place + 1],
                multipliers=parent.multipliers[place : place + 1],
                tuning=Tuning(*(array[row].copy() for array in tuning)),
            )
            yield from (replace(alone, cut=cut._replace(side=side)) for side in (0, 1))


def _as_in_the_middle(relaxed: RelaxedNetwork) -> Substitution:
    """For a copy that took some neurons to be linear, as `reduce` does. A branch may have cut one
    to its other piece, and only the piece that it has in the middle of the box cancels exactly.
    """
    joint, planes = relaxed.joint, {}
    values = {INPUT: np.mean(relaxed.values[INPUT], axis=0)}
    for index, layer in enumerate(joint.layers):
        z = sum((times(values[s], block.T) for s, block in layer.weights.items()), layer.bias)
        values[index] = values_at(layer.activation, z)
        own = relaxed.layers.get(index)
        if own and own.bent.any() and layer.activation.homogeneous and index > joint.outputs[0]:
            low, high = relaxed.sums(index)
            is_moved = ((z < 0) & (low == 0)) | ((z > 0) & (high == 0))
            if layer.partners is not None:
                is_moved &= ~(relaxed.at(layer.gap_columns).magnitude < _COPY * (high - low))
            piece = np.where(z < 0, own.planes[:, :, 1], own.planes[:, :, 2])
            planes[index] = np.where(is_moved, piece, own.best)
    return lambda index, row: substitute_planes(planes.get(index, relaxed.layers[index].best), row)


def _with_tuned_planes(cuts: Bools, relaxed: RelaxedNetwork, forms: LinearForms) -> Floats:
    """For rows that bound some neurons from above, and then the same from below."""
    best = with_best_planes(relaxed, forms)
    if not any(layer.bent.any() for layer in relaxed.layers.values()):
        return best
    widths = np.tile(sum(np.split(best, 2, axis=1)), 2)
    optimiser = SlopeOptimiser(relaxed, best.shape[1], cuts, widths)
    for _ in range(_NEURON_ITERATIONS):
        best = np.minimum(best, optimiser.maximum(forms))
        optimiser.improve()
    return best
