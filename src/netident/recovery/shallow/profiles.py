"""Neurons that share a direction, as a sum of activations of one variable.

Far away, parallel smooth neurons look like one. So do all neurons of a network with one input.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.recovery.search import Search, radii

MAX_PARALLEL = 24
"""Beyond this, one line has too few digits to tell its neurons apart."""

_FIRST_SAMPLES = 65
_REFINEMENTS = 8
_ADDED_SAMPLES = 16
"""In each refinement. In all, a few samples for each parameter of the widest fit."""
_STARTS = 24
_BEAM = 4
"""Of the starts, those that are refined further."""
_MAX_COMPONENTS = 6
"""Of the outputs. The leading ones place the neurons, and a linear solve does the rest."""
_RIDGE = 1e-10
"""Of a column's length: below the digits that a result needs."""
_AT_NOISE = 4.0
"""Standard deviations. The estimate of the noise can be off by half of this."""
_HEADROOM = 100
"""A fit that stops short of the noise must stay this far below the tolerance, as many may add
up."""
_BOLDER, _WARIER = 0.4, 5.0
"""Factors on the damping after a good step and a bad one."""
_STUCK = 1e5
"""With this damping, a step no longer moves the shape."""
_LEAST_GAIN = 1.0003
"""Close neurons part slowly, so even very small gains are followed."""
_BELOW_NOISE = 0.3
"""Standard deviations. A closer fit would only follow the noise."""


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
    """The fewest neurons found that explain the function on `base + t * tangent` to its noise.

    Args:
        noise: Of the values, where that is more than the search expects.
    """
    t, values, expected = _sample(search, base, tangent, half_length)
    weights = 1 / np.hypot(expected, noise)
    values = (values - values[np.abs(t).argmin()]) * weights[:, None]
    fits = [_ProfileFit(g, t, values, weights, search.rng) for g in activations]
    history = []
    for count in range(1, MAX_PARALLEL + 1):
        for fit in fits:
            fit.grow()
            if fit.misfit <= _AT_NOISE:
                return fit.pruned()
        # Wrong activations fall behind as neurons are added.
        fits = sorted(fits, key=lambda fit: fit.misfit)[: max(2, len(activations) - count // 3)]
        history.append(fits[0].misfit)
        if count > 4 and history[-1] > history[-4] / 2:
            break
    return (
        fits[0].pruned() if fits[0].misfit <= weights.max() * search.tolerance / _HEADROOM else None
    )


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


class _ProfileFit:
    """A beam search over growing sets of neurons, all refined in one batch.

    A shape is an (n, 3) array of log rates, centres and signs. Outgoing weights are not
    searched, since a linear solve gives them.
    """

    def __init__(
        self, g: Activation, t: Floats, values: Floats, weights: Floats, rng: np.random.Generator
    ) -> None:
        self.g, self.t, self.values, self.weights, self.rng = g, t, values, weights, rng
        left, strengths, _ = np.linalg.svd(values, full_matrices=False)
        self.targets = (left * strengths)[:, :_MAX_COMPONENTS]
        self.beam = np.zeros((1, 0, 3))
        self.misfit = np.inf

    def _design(self, shapes: Floats, rows: slice) -> tuple[Floats, Floats, Floats]:
        """Preactivations, and the weighted columns scaled to unit length, with those lengths."""
        t, weights = self.t[rows], self.weights[rows, None]
        log_rates, centres, signs = np.moveaxis(shapes[:, None], -1, 0)
        z = (t[:, None] - centres) * (signs * np.exp(log_rates))
        affine = np.vander(t, 2 if self.g.is_kink else 1)
        columns = np.concatenate([self.g.value(z), np.tile(affine, (len(z), 1, 1))], 2) * weights
        lengths = np.maximum(np.linalg.norm(columns, axis=1, keepdims=True), 1e-100)
        return z, columns / lengths, lengths

    def _project(self, shapes: Floats, rows: slice, targets: Floats) -> tuple[Floats, ...]:
        """Each shape's residual, its derivative by log rates and centres, and outgoing weights."""
        count, targets = shapes.shape[1], targets[rows]
        z, columns, lengths = self._design(shapes, rows)
        # A slight ridge keeps neurons from pairing up with huge weights that cancel.
        ridge = np.tile(_RIDGE * np.eye(columns.shape[2]), (len(z), 1, 1))
        basis, triangle = np.linalg.qr(np.concatenate([columns, ridge], axis=1))
        basis = basis[:, : len(targets)]
        along = basis.mT @ targets
        outgoing = (np.linalg.solve(triangle, along) / lengths.mT)[:, :count]
        slopes = self.g.derivative(z) * self.weights[rows, None]
        rates = shapes[:, None, :, 2] * np.exp(shapes[:, None, :, 0])
        moves = np.concatenate([slopes * z, -slopes * np.sign(rates)], axis=2)
        moves -= basis @ (basis.mT @ moves)
        jacobian = moves[:, :, None] * np.tile(outgoing.mT, 2)[:, None]
        residual = (targets - basis @ along).reshape(len(z), -1)
        return residual, jacobian.reshape(len(z), -1, 2 * count), outgoing

    def _descend(self, shapes: Floats, steps: int, rows: slice) -> tuple[Floats, Floats]:
        """Levenberg-Marquardt on all `shapes` at once. Returns them best first, with misfits."""
        shapes, count = shapes.copy(), shapes.shape[1]
        residual, jacobian, _ = self._project(shapes, rows, self.targets)
        misfits, damping = radii(residual), np.ones(len(shapes))
        for _ in range(steps):
            # Damping in step with the residual fades just as fast as convergence allows.
            brake = (damping * misfits)[:, None, None] * np.eye(2 * count, 2 * count + 1)
            system = np.concatenate([jacobian, residual[..., None]], axis=2)
            system = np.concatenate([system, brake + 1e-100], axis=1)
            triangle = np.asarray(np.linalg.qr(system, "r"))[:, :-1]
            step = np.linalg.solve(triangle[..., :-1], triangle[..., -1:])[..., 0].clip(-1, 1)
            trial = shapes.copy()
            trial[..., 1] += step[:, count:] * np.exp(-shapes[..., 0])
            trial[..., 0] = np.clip(trial[..., 0] + step[:, :count], -np.log(self.t[-1]), 12)
            left, derivative, _ = self._project(trial, rows, self.targets)
            better = radii(left) < misfits
            shapes[better], residual[better] = trial[better], left[better]
            jacobian[better] = derivative[better]
            gain, misfits = misfits / np.maximum(radii(residual), 1e-30), radii(residual) + 1e-30
            damping *= np.where(better, _BOLDER, _WARIER)
            if (
                (damping > _STUCK) | (better & (gain < _LEAST_GAIN))
            ).all() or misfits.min() < _BELOW_NOISE:
                break
        order = np.argsort(misfits)
        return shapes[order], misfits[order]

    def _refine(self, starts: Floats) -> tuple[Floats, float]:
        shapes, _ = self._descend(starts, 12, slice(None, None, 3))
        shapes, _ = self._descend(shapes[:_BEAM], 40, slice(None, None, 2))
        shapes[:1], (misfit,) = self._descend(shapes[:1], 150, slice(None))
        return shapes, float(misfit)

    def _random_neurons(self, count: int) -> Floats:
        """Neurons for each start, placed where the best shape so far leaves most unexplained."""
        if self.beam.shape[1]:
            residual = self._project(self.beam[:1], slice(None), self.targets)[0]
            unexplained = radii(residual.reshape(len(self.t), -1)) / self.weights
        else:
            unexplained = radii(self.targets) / self.weights
        gaps = np.diff(self.t)
        bends = np.abs(np.diff(np.diff(unexplained) / gaps)) + 1e-300
        where = 1 + self.rng.choice(len(bends), (_STARTS, count), p=bends / bends.sum())
        log_rates = -np.log(gaps[where]) - self.rng.uniform(1, 4, where.shape)
        signs = self.rng.choice([1.0] if self.g.reflection else [1.0, -1.0], where.shape)
        return np.stack([log_rates, self.t[where], signs], axis=2)

    def grow(self) -> None:
        count = self.beam.shape[1]
        starts = self._random_neurons(count + 1)
        # Most starts keep the neurons of a good shape; some give up one or more of them.
        kept = self.beam[np.arange(_STARTS) % len(self.beam)]
        keep = self.rng.random((_STARTS, count)) > np.linspace(-0.6, 0.8, _STARTS)[:, None]
        starts[:, :count][keep] = kept[keep]
        self.beam, self.misfit = self._refine(starts)

    def pruned(self) -> Profile:
        """Drop neurons for as long as the others can make up for them."""
        shape = self.beam[0]
        while len(shape) > 1:
            without = np.array([np.delete(shape, k, axis=0) for k in range(len(shape))])
            smaller, misfit = self._refine(without)
            if misfit > max(_AT_NOISE, self.misfit):
                break
            shape = smaller[0]
        rates = shape[:, 2] * np.exp(shape[:, 0])
        outgoing = self._project(shape[None], slice(None), self.values)[2][0]
        return Profile(self.g, rates, -rates * shape[:, 1], outgoing)
