"""Least squares on the values at scattered points, for layers with few weights.

With few inputs every cell is narrow, so no local measurement is precise; but a kink shows in
the values on the whole of both its sides. Outgoing weights and the affine part are solved for
exactly at each step, which leaves Gauss-Newton the hyperplanes alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons

MOST_WEIGHTS = 4000
"""The normal equations then take some three seconds."""

_ROWS_PER_WEIGHT = 4
"""The fit is then off by about half of the noise."""
_FACTORISATIONS, _STEPS = 4, 8
"""Limits on one fit. Steps reuse a factorisation, which is most of the cost."""
_TRUSTED_TURN = 0.1
"""The angle by which the damping lets a neuron turn on the strength of the present misfit."""
_FLOAT32_DAMPING = 2e-6
"""Of the diagonal: just above the rounding of a Gram matrix that was summed in float32."""
_NEAR_PLANE = 0.3
"""The spread of the points that are added around a hyperplane with few on one side."""
_AT_NOISE = 1.5
"""A misfit that the error of the noise's estimate accounts for."""
_QUICK_GAIN, _LEAST_GAIN = 3.0, 1.1
"""Factors off the misfit that are worth another factorisation, and another step."""
_PURSUITS, _MOST_ADDED = 6, 4
"""Rounds of new neurons in one fit, and neurons in each. Pruning removes the wrong ones."""
_GUESSES, _WORST_PER_INPUT = 1000, 8
"""Hyperplanes tried for a new neuron, and points to choose from, of which many lie on its ridge."""
_SEARCH_ANGLES = (0.1, 0.03)
"""By which the best guesses are varied, until they are within `_TRUSTED_TURN`."""
MOST_WORST = 64
"""Points that the fit misses by most, or at which a check failed. More repeat the same faults."""
_RIDGE = 1e-12
"""Of the diagonal: above the rounding of a Gram matrix, so that Cholesky succeeds."""
_SYSTEMATIC = 30
"""One part in this many of an excess misfit is taken to pull all points the same way."""


class _State(NamedTuple):
    """`planes` (m, n_inputs + 1), and the best linear readout of their features."""

    planes: Floats
    features: Floats
    factor: Floats
    readout: Floats
    residuals: Floats

    @property
    def misfit(self) -> float:
        return float(np.sqrt(np.mean(self.residuals**2)))


class PointFit:
    """Keeps its points from one call to the next.

    Attributes:
        misfit: Of the last fit, in standard deviations of the noise.
        worst: The points that it missed by most.
    """

    def __init__(self, search: Search, reach: float) -> None:
        self.search, self.reach = search, reach
        self.points = np.zeros((0, search.n_inputs))
        # Each row of both is divided by its noise, which a ReLU passes through.
        self.inputs = np.zeros((0, search.n_inputs + 1))
        self.targets = np.zeros((0, search.n_outputs))
        self.misfit, self.worst = np.inf, self.points

    def add(self, points: Floats) -> None:
        search = self.search
        points = points if search.box is None else search.box.clip(points)
        values = search(points)
        # Far points must not outweigh the near ones, which alone show the biases.
        noise = np.maximum(
            search.noise_at(points, values), search.noise * radii(points) / self.reach
        )
        self.points = np.vstack([self.points, points])
        self.inputs = np.vstack([self.inputs, np.c_[points, np.ones(len(points))] / noise[:, None]])
        self.targets = np.vstack([self.targets, values / noise[:, None]])

    def refine(self, neurons: Neurons) -> tuple[Neurons, Floats]:
        """Better neurons, without those that are not needed, and the (outputs, inputs + 1) rest."""
        self._cover(neurons)
        # The damping goes with the points on a neuron's active side, so make that the smaller one.
        signs = np.where(np.mean(neurons.heights(self.points) > 0, axis=0) > 0.5, -1, 1)
        state = self._pruned(self._state(np.c_[neurons.normals, neurons.offsets] * signs[:, None]))
        state, factor = self._converged(state, _FACTORISATIONS)
        for _ in range(_PURSUITS):
            if state.misfit < _AT_NOISE or not len(state.planes):
                break
            grown = self._state(np.vstack([state.planes, self._missing_planes(state)]))
            grown, its_factor = self._converged(grown, 1)
            if grown.misfit > state.misfit / _LEAST_GAIN:
                break
            state, factor = grown, its_factor
        count = len(state.planes)
        self.misfit = state.misfit
        self.worst = self.points[np.argsort(-radii(state.residuals))[:MOST_WORST]]
        outgoing = state.readout[:count]
        if len(factor) != state.planes.size:
            factor = self._curvature(state)
        errors = self._standard_errors(state, factor) * radii(outgoing)
        alone = np.zeros(count, dtype=bool)
        fitted = Neurons(state.planes[:, :-1], state.planes[:, -1], outgoing, errors, alone)
        return fitted, state.readout[count:].T

    def _converged(self, state: _State, factorisations: int) -> tuple[_State, Floats]:
        """After Gauss-Newton steps and pruning, with the last factor of the normal equations."""
        factor = np.zeros((0, 0))
        for _ in range(factorisations):
            if not len(state.planes):
                break
            self.search.oracle.check_time()
            before, factor = state, self._curvature(state)
            descended = self._descend(state, factor)
            state = self._pruned(descended)
            stalled = state.misfit > before.misfit / _QUICK_GAIN or state.misfit < _AT_NOISE
            if stalled and state is descended:
                break
        return state, factor

    def _missing_planes(self, state: _State) -> Floats:
        """Hyperplanes through the worst points, whose kinks best match what the fit leaves.

        The other neurons take over the smooth part of a faint one, which leaves a ridge along it.
        """
        rng, size = self.search.rng, self.inputs.shape[1]
        worst = self.inputs[np.argsort(-radii(state.residuals))[: _WORST_PER_INPUT * size]]
        picks = rng.random((_GUESSES, len(worst))).argsort(axis=1)[:, : size - 1]
        planes = np.linalg.qr(worst[picks].swapaxes(1, 2), "complete")[0][..., -1]
        inputs, residuals = self.inputs.T.astype(np.float32), state.residuals.astype(np.float32)

        def scores(planes: Floats) -> Floats:
            return radii((np.abs(planes.astype(np.float32) @ inputs) @ residuals).astype(float))

        for spread in _SEARCH_ANGLES:
            planes = planes[np.argsort(-scores(planes))[: _GUESSES // 50]].repeat(20, axis=0)
            planes += (
                spread * rng.normal(size=planes.shape) * (np.arange(len(planes)) % 20 > 0)[:, None]
            )
            planes /= np.linalg.norm(planes, axis=1, keepdims=True)
        planes = planes[np.argsort(-scores(planes))]
        repeated = np.tril(np.abs(planes @ planes.T) > np.cos(_TRUSTED_TURN), -1).any(axis=1)
        planes = planes[~repeated][:_MOST_ADDED]
        return planes * np.where(np.mean(planes @ inputs > 0, axis=1) > 0.5, -1, 1)[:, None]

    def _cover(self, neurons: Neurons) -> None:
        """Enough points in all, and enough on both sides of each hyperplane and close to it."""
        search, size = self.search, self.search.n_inputs + 1
        count = max(0, 200 + _ROWS_PER_WEIGHT * len(neurons) * size - len(self.points))
        if search.box is None:
            scales = np.exp(search.rng.uniform(np.log(0.4), np.log(4 * self.reach), count))
        else:
            # A box that only keeps clear of saturation is far wider than the biases.
            choices = [1.0, 1.5, 4.0] if search.limits else [0.06, 0.2, 0.5, 1.0, 4.0]
            scales = search.rng.choice(choices, count)
        self.add(search.sample(count) * scales[:, None])
        spans = np.hypot(1, radii(self.points))[:, None]
        heights = neurons.heights(self.points) / spans
        scarce = np.minimum(np.sum(heights > 0, axis=0), np.sum(heights < 0, axis=0)) < 4 * size
        chosen = neurons[np.repeat(np.flatnonzero(scarce), 6 * size)]
        spans = np.hypot(1, chosen.offsets) if search.box is None else np.ones(len(chosen))
        starts = search.sample(len(chosen)) * spans[:, None]
        aims = _NEAR_PLANE * spans * search.rng.standard_normal(len(chosen))
        self.add(replace(chosen, offsets=chosen.offsets - aims).feet(starts, search.box))

    def _state(self, planes: Floats) -> _State:
        from scipy.linalg import cho_solve

        planes = planes / np.maximum(np.linalg.norm(planes[:, :-1], axis=1, keepdims=True), 1e-300)
        features = np.empty((len(planes) + self.inputs.shape[1], len(self.inputs)))
        np.matmul(planes, self.inputs.T, out=features[: len(planes)])
        np.maximum(features[: len(planes)], 0, out=features[: len(planes)])
        features[len(planes) :] = self.inputs.T
        gram = features @ features.T
        gram[np.diag_indices_from(gram)] += _RIDGE * gram.diagonal() + 1e-30
        factor = np.asarray(np.linalg.cholesky(gram), dtype=np.float64)
        readout, residuals = np.zeros((len(gram), self.targets.shape[1])), self.targets
        for _ in range(2):  # The second pass restores the digits that the Gram matrix lost.
            readout = readout + cho_solve((factor, True), features @ residuals, check_finite=False)
            residuals = self.targets - features.T @ readout
        return _State(planes, features, factor, readout, residuals)

    def _pruned(self, state: _State) -> _State:
        """Without the neurons that the others can replace at little cost in misfit."""
        from scipy.linalg import cho_solve

        count, readout = len(state.planes), state.readout.copy()
        inverse = cho_solve((state.factor, True), np.eye(len(readout)), check_finite=False)
        # A neuron fitted to noise alone gains about one unit for each of its weights.
        allowed = 4 * (self.inputs.shape[1] + self.targets.shape[1] + 4) * max(state.misfit, 1) ** 2
        kept = np.ones(count, dtype=bool)
        while kept.any():
            costs = np.sum(readout[:count] ** 2, axis=1) / np.maximum(
                inverse.diagonal()[:count], 1e-300
            )
            k = int(np.argmin(np.where(kept, costs, np.inf)))
            if costs[k] > allowed:
                break
            kept[k], column = False, inverse[:, k] / inverse[k, k]
            readout -= np.outer(column, readout[k])
            inverse -= np.outer(column, inverse[k])
        return state if kept.all() else self._state(state.planes[kept])

    def _curvature(self, state: _State) -> Floats:
        """The Cholesky factor of the damped normal equations. Only gradients need float64."""
        from scipy.linalg import cholesky, solve_triangular

        (count, size), unit = state.planes.shape, np.abs(self.inputs).max()
        active, inputs = state.features[:count] > 0, (self.inputs.T / unit).astype(np.float32)
        moves = (active[:, None] * inputs).reshape(count * size, -1)
        gram = (moves @ moves.T).astype(np.float64) * unit**2
        floor = _FLOAT32_DAMPING * gram.diagonal()
        basis = solve_triangular(state.factor, state.features, lower=True, check_finite=False)
        absorbed = (moves @ basis.T.astype(np.float32)).astype(np.float64) * unit
        gram -= absorbed @ absorbed.T
        gram[np.diag_indices_from(gram)] += floor
        outgoing = state.readout[:count]
        gram.reshape(count, size, count, size)[:] *= (outgoing @ outgoing.T)[:, None, :, None]
        slack = _TRUSTED_TURN * np.repeat(np.hypot(1, state.planes[:, -1] / self.reach), size)
        slack[size - 1 :: size] *= self.reach
        gram[np.diag_indices_from(gram)] += size * 10 * (max(state.misfit, 1.0) / slack) ** 2
        while True:
            try:
                return cholesky(gram, lower=True, check_finite=False)
            except np.linalg.LinAlgError:
                gram[np.diag_indices_from(gram)] *= 1.001

    def _descend(self, state: _State, factor: Floats) -> _State:
        from scipy.linalg import cho_solve

        count = len(state.planes)
        for _ in range(_STEPS):
            self.search.oracle.check_time()
            pulls = (state.readout[:count] @ state.residuals.T) * (state.features[:count] > 0)
            step = cho_solve((factor, True), (pulls @ self.inputs).ravel(), check_finite=False)
            for share in (1.0, 0.3):
                trial = self._state(state.planes + share * step.reshape(count, -1))
                if trial.misfit < state.misfit:
                    break
            else:
                break
            gain, state = state.misfit / trial.misfit, trial
            if gain < _LEAST_GAIN:
                break
        return state

    def _standard_errors(self, state: _State, factor: Floats) -> Floats:
        from scipy.linalg.lapack import dtrtri

        if not len(factor):
            return np.zeros(0)
        root = dtrtri(factor, lower=True)[0]
        variances = np.einsum("ij,ij->j", root, root).reshape(state.planes.shape)
        variances[:, -1] /= 1 + state.planes[:, -1] ** 2
        # What is left may be a faint neuron rather than noise, and then it does not average out.
        level = max(state.misfit, 1.0) * (
            1.0 + (state.misfit > _AT_NOISE) * np.sqrt(len(self.points)) / _SYSTEMATIC
        )
        return level * np.sqrt(variances.sum(axis=1))
