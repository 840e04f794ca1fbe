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


class Base(NamedTuple):
    """The neurons that a surface may bend at, and how far each is off, over the point's size."""

    hinges: Hinges
    errors: Floats


@dataclass(frozen=True)
class Evidence:
    """Measurements of one surface. They hold whatever becomes of the other neurons.

    Attributes:
        facet: Where it was first seen. Its normal fixes the neuron's scale and sign.
        points, errors: Its kinks, and the standard deviation of the neuron's value at each.
        slack: What its kinks have proved to need, if that is more than the view's.
        patchy: Whether it is known to end, where the few neurons that read it are off.
    """

    facet: Facet
    points: Floats
    errors: Floats
    patchy: bool = False
    slack: float = 0.0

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
        self.inherited = base.errors * (np.hypot(last.bends, last.doubts) if last else prior / 100)
        errors = np.hypot(evidence.errors, self.misplacement(design, sizes))
        self._rows = design / errors[:, None]
        self._solve(self._rows)
        self.noise = float(np.median(errors / sizes))

    @property
    def contradictory(self) -> bool:
        return self.misfit > 2 * self.view.sigmas

    def outlier(self) -> int:
        """The kink that the others contradict most. The facet's own is never chosen."""
        freedom = np.maximum(1 - np.sum((self._rows @ self.root) ** 2, axis=1), 1e-6)
        return 1 + int(np.argmax((np.abs(self._rows @ self.coefficients) / np.sqrt(freedom))[1:]))

    def _solve(self, rows: Floats, span: Floats | None = None) -> None:
        """Optionally with the coefficients confined to the span of some orthonormal columns."""
        from scipy.linalg import lapack, qr

        facet, dimension = self.evidence.facet, self.first - 1
        spreads = np.concatenate([np.full(dimension, facet.normal_error), [1e9], self.prior])
        mean = np.append(facet.normal, np.zeros(len(spreads) - dimension))
        # Open bends keep their prior, and need not be solved for.
        used = np.append(np.ones(self.first, dtype=bool), ~self.open | (span is not None))
        system = np.vstack([rows[:, used], np.diag(1 / spreads[used])])
        targets = np.append(np.zeros(len(rows)), mean[used] / spreads[used])
        triangle = qr(system if span is None else system @ span, mode="raw", check_finite=False)[1]
        root, solution = lapack.dtrtri(triangle)[0], mean[used]
        if span is not None:
            root, solution = span @ root, np.zeros(len(mean))
        # The weights span many orders of magnitude, so the solution needs refining.
        basis = system @ root
        for _ in range(3):
            solution = solution + root @ ((targets - system @ solution) @ basis)
        self.coefficients, self.root = mean, np.diag(spreads) if span is None else root
        self.coefficients[used] = solution
        if span is None:
            self.root[np.ix_(used, used)] = root
        self.doubts = norm(self.root[self.first :], axis=1)
        self.misfit = float(np.abs(rows @ self.coefficients).max())
        # Kinks that no neuron fits are all fitted by zero.
        if self.coefficients[:dimension] @ facet.normal < 0.7:
            self.misfit = 1e9

    def within_chain(self) -> Posterior:
        """The neuron as a function of the last level alone, if its kinks bear that out.

        That takes far fewer coefficients, which fix most open bends and are right in corners that
        no kink reached. Whichever way a neuron of that level faces, its output is a mixture of
        `relu(z)` and `z`.
        """
        # With coarse answers, the span of a level cannot be told from its errors.
        levels = self.base.hinges.levels if self.noise < 1e-7 else []
        # The level before stands in for neurons of the last one that never switch.
        for depth in range(1, min(3, len(levels))):
            if chain := self._within(slice(levels[-depth].start, levels[-1].stop)):
                return chain
        return self

    def _within(self, read: slice) -> Posterior | None:
        weights, units = self.base.hinges.weights, np.eye(len(self.coefficients))
        rows = np.vstack([units[self.first - 1], units[self.first :][read], weights[read]])
        conversion = np.array([self._row_of(unit) for unit in units])
        span, strengths, _ = np.linalg.svd(np.linalg.solve(conversion.T, rows.T), False)
        span = span[:, strengths > 1e3 * self.noise * strengths[0]]
        chain = copy(self)
        chain._solve(self._rows, span)
        chain.open = self.open & (chain.doubts > 1e4 * self.noise)
        # The kinks must pin down more than the coefficients can account for.
        freedom = np.sum(np.linalg.svd(chain.root, compute_uv=False) < 1e4 * self.noise)
        tested = len(units) - self.open.sum() >= freedom + 5
        return chain if tested and chain.misfit < self.view.sigmas else None

    @property
    def bends(self) -> Floats:
        return self.coefficients[self.first :]

    def design(self, points: Floats, values: Floats) -> Floats:
        """What the coefficients multiply, at points where the base has these values."""
        offsets = points - self.evidence.facet.point
        return np.column_stack([offsets, np.ones(len(points)), self.depths(values)])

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
        return self._row_of(
            np.append(self.coefficients[: self.first], self.bends if bends is None else bends)
        )

    def _row_of(self, coefficients: Floats) -> Floats:
        row, bends = coefficients.copy(), coefficients[self.first :]
        row[self.first - 1] -= row[: self.first - 1] @ self.evidence.facet.point
        # relu(-z) is relu(z) - z.
        return row - (bends * (self.sides > 0)) @ self.base.hinges.weights


def fit_afresh(view: View, base: Base, evidence: Evidence) -> Posterior:
    """Without an earlier fit under this base."""
    # Bends are mostly below 1. Exact answers can afford to allow for much more.
    usual, caution = (10.0, 1e4) if view.search.exact else (1.0, 100.0)
    # An ill-known neuron is a faint one, and it is faint because it bends the others little.
    prior = np.minimum(usual, caution * max(evidence.blur, view.slack) / (base.errors + 1e-300))
    fit = Posterior(view, base, evidence, prior)
    if fit.open.all():
        return fit
    return refit(fit, evidence, np.where(fit.open, prior, 10 * prior))


def refit(last: Posterior, evidence: Evidence, prior: Floats) -> Posterior:
    """With the least slack that reconciles the kinks, if the most does."""
    fit = loose = Posterior(last.view, last.base, evidence, prior, last)
    while loose.misfit > min(10, last.view.sigmas):
        if (slack := loose.noise * max(loose.misfit / 3, 2)) > last.view.most_slack:
            break
        loose = Posterior(last.view, last.base, replace(evidence, slack=slack), prior, last)
    return fit if loose.contradictory else loose
