"""The fewest outputs of a layer that account for what its readers take. Nothing asks the oracle.

A traced neuron's output is a *hinge*, which is zero on its usual side, plus a linear part: its
preactivation if it is mostly on, and nothing if it is mostly off. A neuron that is always on has a
linear part only. Each reader is a mixture of these outputs, but its kinks fix only some of its
weights. So this is the completion of a matrix of low rank, by Levenberg-Marquardt steps with each
reader's mixture eliminated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.recovery.deep_relu.rows import Row, principal_axes
from netident.recovery.deep_relu.view import View

BLURS = (1e-3, 1e-5, 1e-7, 1e-9), (3e-3, 3e-4)
"""Added to the error of each weight, in turn, for exact answers and for coarse ones. The first
smooths the way to the solution, and the last is about what traced weights are off by."""
ROUGH_FIT = 10.0, 30.0
"""The norm of all residuals with the first blur, in standard deviations, for the same two cases."""
FIT = 1e4, 30.0
"""The same with the last blur. A missing output leaves ten times as much, or far more."""
STEPS = 40, 8
"""At most, with the first blur and with each other."""
CLEAR_GAIN, PATIENCE = 0.98, (4, 1)
"""Descent ends after so many steps in a row that leave more than this share of the loss. The way
to the solution is a long valley, and from there on one step is about enough."""
DAMPING, LEAST_DAMPING, TRIES = 1e-3, 1e-14, 8
"""At first, times the loss; at least, times the curvature, for its rounding; and tenfold rises."""
USUAL_SHARE = 1.0
"""The prior's standard deviation for a reader's weight on an output. Without one, a reader that is
ill known would pull two outputs together, and read their difference."""


class Outputs(NamedTuple):
    """Of a layer with n traced neurons.

    Attributes:
        amounts: For each traced neuron, of the columns that its linear part may be made of.
        always_on: Orthonormal rows.
    """

    amounts: list[Floats]
    always_on: Floats


class _Fit(NamedTuple):
    """Linear parts, and what the best mixtures of them leave.

    Attributes:
        mixtures: (readers, outputs).
        pulls: (readers, residuals, features), how each reader's residuals fall with its weights.
    """

    amounts: Floats
    always_on: Floats
    mixtures: Floats
    residuals: Floats
    pulls: Floats


def fewest_outputs(view: View, readers: Sequence[Row], columns: Sequence[Floats]) -> Outputs:
    """Neurons that are always on are added one at a time, until the readers fit.

    Args:
        readers: Their weights on the hinges, the features and a constant.
        columns: For each traced neuron, its weights on the features, and their loose directions.
    """
    completion = _Completion(view, readers, columns)
    amounts, always_on = completion.usual, np.empty((0, len(columns[0])))
    while True:
        # With too few outputs, the amounts go astray. So they start anew.
        rough = fit = completion.descended(amounts, always_on, 0)
        is_close = norm(rough.residuals) < view.choose(ROUGH_FIT)
        for stage in range(1, len(completion.whitenings) * is_close):
            fit = completion.descended(fit.amounts, fit.always_on, stage)
        is_full = len(always_on) >= min(len(readers), len(always_on.T))
        if is_full or (is_close and norm(fit.residuals) < view.choose(FIT)):
            owned = [fit.amounts[x] for x in completion.owns]
            return Outputs(owned, fit.always_on)
        left = fit.residuals[len(amounts) :].reshape(len(readers), -1)
        wanted = np.vecmat(left, fit.pulls) @ (others := _complement(rough.always_on))
        new = others @ principal_axes(wanted)[1][0]
        always_on = np.vstack([rough.always_on, new])


def _stepped(fit: _Fit, step: Floats) -> tuple[Floats, Floats]:
    (moves, turns), others = np.split(step, [len(fit.amounts)]), _complement(fit.always_on)
    turned = fit.always_on + turns.reshape(len(fit.always_on), len(others.T)) @ others.T
    return fit.amounts + moves, np.linalg.qr(turned.T)[0].T


def _complement(rows: Floats) -> Floats:
    return np.linalg.qr(rows.T, mode="complete")[0][:, len(rows) :]


class _Completion:
    def __init__(self, view: View, readers: Sequence[Row], columns: Sequence[Floats]) -> None:
        self.count, self.columns = len(columns), np.hstack(columns)
        self.check_time, blurs = view.search.oracle.check_time, BLURS[not view.search.exact]
        self.owners = np.repeat(np.arange(self.count), [len(x.T) for x in columns])
        self.owns = self.owners == np.arange(self.count)[:, None]
        # Trained neurons that seldom switch are mostly on.
        self.usual = np.where(np.diff(self.owners, prepend=-1), 1.0, 0.0)
        # A reader's bias is free, and so is its scale unless it reads next to nothing.
        lengths = [np.maximum(norm(x.mean[:-1]), blurs[0]) for x in readers]
        self.means = np.array([x.mean[:-1] / y for x, y in zip(readers, lengths, strict=True)])
        roots = [x.root[:-1] / y for x, y in zip(readers, lengths, strict=True)]
        units = np.eye(self.means.shape[1])
        blurred = ([np.vstack([root.T, blur * units]) for root in roots] for blur in blurs)
        self.whitenings = [np.linalg.inv(np.linalg.qr(x, mode="r")).mT for x in blurred]

    def descended(self, amounts: Floats, always_on: Floats, stage: int) -> _Fit:
        whitening, damping, idle = self.whitenings[stage], DAMPING, 0
        fit = self._evaluated(amounts, always_on, whitening)
        for _ in range(STEPS[stage > 0]):
            self.check_time()
            jacobian, loss = self._jacobian(fit), fit.residuals @ fit.residuals
            gram, pull = jacobian.T @ jacobian, fit.residuals @ jacobian
            for _ in range(TRIES):
                ridge = 1 + damping * loss + LEAST_DAMPING * gram.trace()
                step = np.linalg.solve(gram + ridge * np.eye(len(gram)), pull)
                new = self._evaluated(*_stepped(fit, step), whitening)
                if (after := new.residuals @ new.residuals) < loss:
                    fit, damping = new, damping / 5
                    break
                damping *= 10
            idle = idle + 1 if after > CLEAR_GAIN * loss else 0
            if idle >= PATIENCE[stage > 0]:
                break
        return fit

    def _evaluated(self, amounts: Floats, always_on: Floats, whitening: Floats) -> _Fit:
        linear = np.vstack([self.owns * amounts @ self.columns.T, always_on])
        width, weights = len(linear), self.means.shape[1]
        outputs = whitening @ np.hstack([np.eye(width, self.count), linear]).T
        prior = np.tile(np.eye(width) / USUAL_SHARE, (len(outputs), 1, 1))
        axes, triangle = np.linalg.qr(np.hstack([outputs, prior]), mode="complete")
        turned = axes[:, :weights].mT @ whitening
        fitted, left = np.hsplit(np.matvec(turned, self.means), [width])
        mixtures = np.linalg.solve(triangle[:, :width], fitted[..., None])[..., 0]
        residuals = np.append(self.usual - amounts, left)
        return _Fit(amounts, always_on, mixtures, residuals, turned[:, width:, self.count :])

    def _jacobian(self, fit: _Fit) -> Floats:
        """For the amounts, and for turning the rows that are always on out of their span."""
        others = _complement(fit.always_on)
        traced = fit.pulls @ self.columns * fit.mixtures[:, None, self.owners]
        turns = fit.mixtures[:, None, self.count :, None] * (fit.pulls @ others)[:, :, None]
        jacobian = np.vstack(list(np.dstack([traced, turns.reshape(*traced.shape[:2], -1)])))
        return np.vstack([np.eye(len(fit.amounts), len(jacobian.T)), jacobian])
