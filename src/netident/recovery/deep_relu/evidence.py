"""The kinks found on one neuron's surface, and what they say about its weights.

Around the facet where the surface was first seen, the preactivation is affine in the inputs. Each
earlier neuron `j` adds one term, which is zero on the facet's side of `j`:

    z(x) = linear . x + offset + sum_j bends[j] * relu(-sides[j] * z_j(x))

Every kink is a linear equation `z = 0`, so the coefficients have a Gaussian posterior. A bend is
*open* while no kink lies beyond its neuron.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Bools, Floats, Ints
from netident.recovery.deep_relu.measuring import Facet
from netident.recovery.deep_relu.view import View, size
from netident.recovery.hinges import Hinges

USUAL_BEND = 10.0, 1.0
"""The prior's standard deviation. Bends are mostly below 1, and exact answers can allow more."""
FAINT_BEND = 1e4, 100.0
"""The same, over how much worse a neuron is known than this surface. An ill-known neuron is a faint
one, and it is faint because it bends the others little."""
CROSSED_BEND = 10.0
"""Widens the prior of a bend that kinks have measured, so that they decide."""
LIKELY_BEND = 0.01
"""Of the prior, which is wide on purpose. It stands in until a fit gives the bends."""
FREE = 1e9
"""As a standard deviation, no constraint; as a misfit, no fit."""
COLLAPSED = 0.7
"""Kinks that no neuron fits are all fitted by zero. The unit normal then shrinks below this."""
EASY_MISFIT = 10.0
"""Standard deviations, above which more slack is tried."""
SLACK_AIM = 3.0
"""The misfit to which more slack should bring the worst of a few hundred kinks."""
REFINEMENTS = 3
"""Of a solution. The weights of the equations span so many digits that one solve loses some."""
LEAST_FREEDOM = 1e-6
"""Of a residual. A kink that alone decides a bend has none, and rounding must not blame it."""
UNCONFIRMED = 1e-3
"""With less freedom, the other kinks predict this one thirty times worse than it was measured."""


class Base(NamedTuple):
    """The neurons that a surface may bend at.

    Attributes:
        errors: How far each is off, over the size of the point.
        linear_shares: As in `Evidence`.
        settled: Whether each one's weights are fixed, but for those on the level just before it.
        siblings: The weights of such neurons of the next level, which read these.
    """

    hinges: Hinges
    errors: Floats
    linear_shares: Floats
    settled: Bools
    siblings: Floats


@dataclass(frozen=True)
class Evidence:
    """Measurements of one surface. They hold whatever becomes of the other neurons.

    Attributes:
        facet: Where it was first seen. Its normal fixes the neuron's scale and sign.
        points, errors: Its kinks, and the standard deviation of the neuron's value at each.
        slack: What its kinks have proved to need, if that is more than the view's.
        patchy: Whether it is known to end, where the few neurons that read it are off.
        refuted: Groups of points near which earlier values of its open bends were wrong.
        resolved: Whether it has been shown to be the surface of one true neuron.
        linear_share: The neuron's output is a multiple of `relu(z) + linear_share * z`. That is 0
            for a ReLU, -1 if the facet's normal points the other way, and NaN until readers tell.
    """

    facet: Facet
    points: Floats
    errors: Floats
    patchy: bool = False
    slack: float = 0.0
    refuted: tuple[Floats, ...] = ()
    resolved: bool = False
    linear_share: float = np.nan

    @staticmethod
    def of(facet: Facet, *, patchy: bool = False) -> Evidence:
        return Evidence(facet, facet.point[None], np.array([facet.point_error]), patchy)

    def adding(self, points: Floats, errors: Floats) -> Evidence:
        return replace(
            self, points=np.vstack([self.points, points]), errors=np.append(self.errors, errors)
        )

    def without(self, index: int | Ints) -> Evidence:
        points, errors = (np.delete(x, index, axis=0) for x in (self.points, self.errors))
        return replace(self, points=points, errors=errors)

    @cached_property
    def blur(self) -> float:
        """The usual error of one kink, over the size of the point."""
        return float(np.median(self.errors / size(self.points)))


class Posterior:
    """The posterior of one neuron's coefficients.

    Attributes:
        root: The covariance is `root @ root.T`.
        reached: How far each kink lies beyond each neuron, over its size.
        doubts: The standard deviation of each bend.
        noise: Of one kink, from all causes, over the size of the point.
        misfit: The largest residual of a kink, in standard deviations.
    """

    def __init__(
        self,
        view: View,
        base: Base,
        evidence: Evidence,
        prior: Floats,
        last: Posterior | None = None,
    ) -> None:
        """Args:
        prior: The standard deviation of each bend before any kink is seen.
        last: A fit to fewer kinks, which tells how much the errors of `base` matter.
        """
        self.view, self.base, self.evidence, self.prior = view, base, evidence, prior
        self.first, self.slack = base.hinges.first, max(view.slack, evidence.slack)
        values = base.hinges.evaluate(evidence.points)[0]
        self.sides = np.where(values[0] < 0, -1.0, 1.0)
        design, sizes = self.design(evidence.points, values), size(evidence.points)
        # A kink that is beyond a neuron by no more than its error may not be.
        self.open: Bools = (
            np.sum(design[:, self.first :] > np.outer(sizes, base.errors), axis=0) == 0
        )
        design[:, self.first :][:, self.open] = 0.0
        self.reached = design[:, self.first :] / sizes[:, None]
        self.inherited = base.errors * (
            np.hypot(last.bends, last.doubts) if last else LIKELY_BEND * prior
        )
        errors = np.hypot(evidence.errors, self.misplacement(design, sizes))
        self._rows = design / errors[:, None]
        self._solve(self._rows)
        self.noise = float(np.median(errors / sizes))

    @property
    def contradictory(self) -> bool:
        return self.misfit > 2 * self.view.sigmas

    def outlier(self) -> int:
        """The kink that the others contradict most. The facet's own is never chosen."""
        residuals = np.abs(self._rows @ self.coefficients) / np.sqrt(self._freedom())
        return 1 + int(np.argmax(residuals[1:]))

    def unconfirmed(self) -> Ints:
        """The kinks that would be fitted wherever they lay, except the facet's own."""
        return 1 + np.flatnonzero(self._freedom()[1:] < UNCONFIRMED)

    def _freedom(self) -> Floats:
        """Of each kink's residual: one minus its leverage."""
        return np.maximum(1 - np.sum((self._rows @ self.root) ** 2, axis=1), LEAST_FREEDOM)

    def given(self, equations: Floats) -> Posterior:
        """With further rows that the coefficients take to zero, each in standard deviations."""
        stricter = copy(self)
        stricter._solve(np.vstack([self._rows, equations]), all_bends=True)
        return stricter

    def _solve(self, rows: Floats, *, all_bends: bool = False) -> None:
        from scipy.linalg import lapack, qr

        facet, dimension = self.evidence.facet, self.first - 1
        spreads = np.concatenate([np.full(dimension, facet.normal_error), [FREE], self.prior])
        mean = np.append(facet.normal, np.zeros(len(spreads) - dimension))
        # Open bends keep their prior, and need not be solved for.
        used = np.append(np.ones(self.first, dtype=bool), ~self.open | all_bends)
        system = np.vstack([rows[:, used], np.diag(1 / spreads[used])])
        targets = np.append(np.zeros(len(rows)), mean[used] / spreads[used])
        root = lapack.dtrtri(qr(system, mode="raw", check_finite=False)[1])[0]
        solution, basis = mean[used], system @ root
        for _ in range(REFINEMENTS):
            solution = solution + root @ ((targets - system @ solution) @ basis)
        solved, unused = root.shape[1], np.flatnonzero(~used)
        self.coefficients, self.root = mean, np.zeros((len(mean), solved + len(unused)))
        self.coefficients[used], self.root[used, :solved] = solution, root
        self.root[unused, solved + np.arange(len(unused))] = spreads[unused]
        self.doubts = norm(self.root[self.first :], axis=1)
        self.misfit = float(np.abs(rows @ self.coefficients).max())
        if self.coefficients[:dimension] @ facet.normal < COLLAPSED:
            self.misfit = FREE

    @property
    def bends(self) -> Floats:
        return self.coefficients[self.first :]

    def design(self, points: Floats, values: Floats) -> Floats:
        """What the coefficients multiply, at points where the base has these values."""
        offsets = points - self.evidence.facet.point
        return np.column_stack([offsets, np.ones(len(points)), self.depths(values)])

    def doubts_at(self, points: Floats, values: Floats) -> Floats:
        """The standard deviation of the neuron's value, over the size of each point."""
        return norm(self.design(points, values) @ self.root, axis=1) / size(points)

    def depths(self, values: Floats) -> Floats:
        """How far the points lie beyond each neuron."""
        return np.maximum(-self.sides * values, 0.0)

    def beyond_open(self, values: Floats) -> Bools:
        return (self.sides[self.open] * values[:, self.open] < 0).sum(axis=1) > 0

    def misplacement(self, design: Floats, sizes: Floats) -> Floats:
        """The error in the neuron's value that comes from the errors of other neurons."""
        return np.sqrt((design[:, self.first :] > 0) @ self.inherited**2 + self.slack**2) * sizes

    def row(self, bends: Floats | None = None) -> Floats:
        """The neuron's weights on the base's features, optionally with other bends."""
        return self.row_of(
            np.append(self.coefficients[: self.first], self.bends if bends is None else bends)
        )

    def bends_of(self, row: Floats) -> Floats:
        """The inverse of `row`."""
        conversion = self.row_of(np.eye(len(row)))
        return np.asarray(np.linalg.solve(conversion.T, row)[self.first :], dtype=np.float64)

    def row_of(self, coefficients: Floats) -> Floats:
        row, bends = coefficients.copy(), coefficients[..., self.first :]
        row[..., self.first - 1] -= row[..., : self.first - 1] @ self.evidence.facet.point
        # relu(-z) is relu(z) - z.
        return row - (bends * (self.sides > 0)) @ self.base.hinges.weights


def fit_afresh(view: View, base: Base, evidence: Evidence) -> Posterior:
    """Without an earlier fit under this base."""
    faintness = max(evidence.blur, view.slack) / (base.errors + 1e-300)
    prior = np.minimum(view.choose(USUAL_BEND), view.choose(FAINT_BEND) * faintness)
    fit = Posterior(view, base, evidence, prior)
    if fit.open.all():
        return fit
    return refit(fit, evidence, np.where(fit.open, prior, CROSSED_BEND * prior))


def refit(last: Posterior, evidence: Evidence, prior: Floats) -> Posterior:
    """With the least slack that reconciles the kinks, if the most does."""
    fit = loose = Posterior(last.view, last.base, evidence, prior, last)
    while loose.misfit > min(EASY_MISFIT, last.view.sigmas):
        if (slack := loose.noise * max(loose.misfit / SLACK_AIM, 2)) > last.view.most_slack:
            break
        loose = Posterior(last.view, last.base, replace(evidence, slack=slack), prior, last)
    return fit if loose.contradictory else loose
