"""Neurons that share a direction, as a sum of activations of one variable.

Far away, parallel smooth neurons look like one. So do all neurons of a network with one input.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.recovery.search import Search

MAX_PARALLEL = 24

_FIRST_SAMPLES = 97
_REFINEMENTS = 6
_ADDED_SAMPLES = 24
_TRIES = 3


class Profile(NamedTuple):
    """`activation(t * rates + biases) @ outgoing`, up to a constant, and a slope for kinks."""

    activation: Activation
    rates: Floats
    biases: Floats
    outgoing: Floats


def fit_profile(
    search: Search,
    base: Floats,
    tangent: Floats,
    half_length: float,
    activations: Sequence[Activation],
    noise: float = 0.0,
) -> Profile | None:
    """The fewest neurons that explain the function on `base + t * tangent` down to its noise.

    Args:
        noise: Of the values, where that is more than the search expects.
    """
    t, values, expected = _sample(search, base, tangent, half_length)
    fits = [_Fit(g, t, values, np.hypot(expected, noise)) for g in activations]
    states = [fit.solve(np.zeros(0)) for fit in fits]
    for count in range(MAX_PARALLEL):
        states = [fit.grow(state) for fit, state in zip(fits, states, strict=True)]
        order = np.argsort([state.misfit for state in states])
        if states[order[0]].misfit <= 2:
            return fits[order[0]].prune(states[order[0]])
        # Wrong activations fall behind as neurons are added.
        kept = order[: max(2, len(activations) - count // 2)]
        fits, states = [fits[i] for i in kept], [states[i] for i in kept]
    best = min(range(len(fits)), key=lambda i: states[i].misfit)
    close = states[best].misfit * expected.min() <= search.tolerance / 10
    return fits[best].prune(states[best]) if close else None


def _sample(
    search: Search, base: Floats, tangent: Floats, half_length: float
) -> tuple[Floats, Floats, Floats]:
    """Positions, values and noise, denser near zero and wherever the values bend."""
    t, values, noise = np.zeros(0), np.zeros((0, search.n_outputs)), np.zeros(0)
    new = np.sinh(np.linspace(-1, 1, _FIRST_SAMPLES) * np.arcsinh(half_length))
    for _ in range(_REFINEMENTS + 1):
        answers = search.along(base[None], tangent[None], np.zeros(len(new), dtype=np.intp), new)
        order = np.argsort(np.append(t, new))
        t, values, noise = (
            np.concatenate(pair)[order]
            for pair in zip((t, values, noise), (new, *answers), strict=True)
        )
        gaps = np.diff(t)
        turns = np.linalg.norm(np.diff(np.diff(values, axis=0) / gaps[:, None], axis=0), axis=1)
        sag = (np.append(turns, 0) + np.append(0, turns)) * gaps
        worst = np.argsort(sag)[-_ADDED_SAMPLES:]
        new = t[worst] + gaps[worst] / 2
    return t, values, noise


class _State(NamedTuple):
    """Rates then biases, the best outgoing weights for them, and what is left, in sigmas."""

    shape: Floats
    outgoing: Floats
    basis: Floats
    residual: Floats

    @property
    def misfit(self) -> float:
        return float(np.sqrt(np.mean(self.residual**2)))


@dataclass(frozen=True)
class _Fit:
    """Variable projection: only rates and biases are searched, the rest is a linear solve."""

    activation: Activation
    t: Floats
    values: Floats
    noise: Floats

    def _columns(self, rates: Floats, biases: Floats) -> Floats:
        return self.activation.value(np.outer(self.t, rates) + biases) / self.noise[:, None]

    def solve(self, shape: Floats) -> _State:
        affine = np.vander(self.t, 2 if self.activation.is_kink else 1) / self.noise[:, None]
        design = np.hstack([self._columns(*np.split(shape, 2)), affine])
        lengths = np.maximum(np.linalg.norm(design, axis=0), 1e-300)
        basis, strengths, back = np.linalg.svd(design / lengths, full_matrices=False)
        # Nearly dependent neurons would need huge weights that cancel.
        kept = strengths > 1e-9 * strengths[0]
        basis, target = basis[:, kept], self.values / self.noise[:, None]
        along = basis.T @ target
        weights = (back[kept].T / strengths[kept]) @ along / lengths[:, None]
        return _State(shape, weights[: len(shape) // 2], basis, target - basis @ along)

    def _jacobian(self, state: _State) -> Floats:
        rates, biases = np.split(state.shape, 2)
        slopes = self.activation.derivative(np.outer(self.t, rates) + biases) / self.noise[:, None]
        slopes = np.hstack([slopes * self.t[:, None], slopes])
        slopes -= state.basis @ (state.basis.T @ slopes)
        return -(slopes[:, None] * np.tile(state.outgoing.T, 2)).reshape(-1, len(state.shape))

    def descend(self, shape: Floats, evaluations: int) -> _State:
        from scipy.optimize import least_squares

        latest = self.solve(shape)

        def state_at(x: Floats) -> _State:
            nonlocal latest
            if not np.array_equal(x, latest.shape):
                latest = self.solve(x.copy())
            return latest

        if not len(shape):
            return latest
        found = least_squares(
            lambda x: state_at(x).residual.ravel(),
            shape,
            lambda x: self._jacobian(state_at(x)),
            method="lm",
            x_scale=1.0,
            ftol=1e-4,
            xtol=1e-15,
            max_nfev=evaluations,
        )
        return state_at(found.x)

    def grow(self, state: _State) -> _State:
        """Add the neuron that helps most, trying a few unlike starts."""
        centres = self.t[1:-1:4]
        spacing = np.gradient(self.t)[1:-1:4]
        signs = [1.0] if self.activation.reflection else [1.0, -1.0]
        rates = np.concatenate([s / (spacing * 2.5**k) for s in signs for k in range(6)])
        biases = -rates * np.resize(centres, len(rates))
        columns = self._columns(rates, biases)
        lengths = np.linalg.norm(columns, axis=0)
        columns -= state.basis @ (state.basis.T @ columns)
        columns /= np.linalg.norm(columns, axis=0) + 1e-8 * lengths + 1e-300
        gains = np.linalg.norm(columns.T @ state.residual, axis=1)
        tried = []
        for _ in range(_TRIES):
            pick = gains.argmax()
            gains[np.abs(columns.T @ columns[:, pick]) > 0.7] = 0
            start = np.insert(state.shape, [0, len(state.shape) // 2], [rates[pick], biases[pick]])
            tried.append(self.descend(start, 30))
            if tried[-1].misfit <= 2:
                break
        return self.descend(min(tried, key=lambda trial: trial.misfit).shape, 100)

    def prune(self, state: _State) -> Profile:
        """Drop neurons for as long as the others can make up for them."""
        allowed = max(2.0, state.misfit)
        while count := len(state.shape) // 2:
            without = (np.delete(state.shape, [k, k + count]) for k in range(count))
            starts = sorted(map(self.solve, without), key=lambda trial: trial.misfit)
            trials = (self.descend(start.shape, 100) for start in starts[:_TRIES])
            smaller = next((trial for trial in trials if trial.misfit <= allowed), None)
            if smaller is None:
                break
            state = smaller
        rates, biases = np.split(state.shape, 2)
        return Profile(self.activation, rates, biases, state.outgoing)
