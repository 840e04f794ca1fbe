"""Least squares on Jacobians, for layers with many weights.

A Jacobian is the sum of the active neurons' outgoing times incoming weights. Given one factor,
the other follows from normal equations with one row for each neuron, whatever the number of
inputs and outputs. In a wide cell, rough weights are enough to tell which neurons are active.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from netident.arrays import Bools, Floats
from netident.recovery.noisy.pursuit import pursue
from netident.recovery.noisy.sites import Sites, measure_sites, straddling, wide_cells
from netident.recovery.noisy.spares import TELLING_OUTPUTS, with_planes, without_spares
from netident.recovery.search import Search, radii
from netident.recovery.shallow.isolation import safe_steps
from netident.recovery.shallow.neurons import Neurons

_SWEEPS, _BLIND_SWEEPS, _PURSUITS = 20, 2, 3
"""Limits on the work in one fit. What is left waits for the next, which has fresh sites."""
AT_NOISE = 2.0
"""A misfit up to this many standard deviations needs no further neuron."""
_OVER_RELAXATION = 1.25
"""Two neurons that switch alike at most sites can trade weights, which plain sweeps undo slowly."""
_TRUSTED = 0.85
"""The share of sites that must fit. With less, those that show a missing neuron drop out."""
_ALIKE = 0.85
"""The correlation of two neurons' states above which they get sites of their own."""
_SLACK = 2.0
"""A line understates a neuron's error by about this much at worst."""
_ROUGH = 0.03
"""With a greater relative error, a hyperplane may pass through a cell that seems wide."""
_CHEAP = 3e8
"""Multiplications in a sweep: some hundredths of a second."""
_LEAST_GAINS = 1.3, 1.02
"""Off the misfit, for another sweep to follow. Where sweeps are cheap, even slow gains pay."""
_NEGLIGIBLE = 1 / 300
"""Of the tolerance: dozens of such neurons together would not show in the check."""
_ENTRIES_PER_STATE = 20
"""With this many independent entries in a Jacobian, each neuron's state stands out by 4 sigmas."""
_LOOSE, _STEERABLE = 8.0, 0.15
"""A neuron with this many times the median error gets sites of its own, if its relative error is
below the second number. Sites for a rougher one would not be where they were meant to be."""
_MISREAD, _FALSE = 0.2, 0.3
"""A neuron whose size is off by more than the first was two kinks read as one. One that is left
with less than the second share was none."""
_RIDGE = 1e-12
"""Of the diagonal: above the rounding of a Gram matrix, so that Cholesky succeeds."""
_RARE_DOUBT = 40
"""A neuron that few sites show is known to one part in this many at best, so the fit may move
it."""
_CANCELLED = 0.4
"""A kink that is absent leaves -1 times itself, and one that is there 0. This is nearer to -1."""
_STEPS_TO_PLANE = 4
"""A step of this part of a hyperplane's distance crosses it even after a rough reading."""
_IN_SIGHT = 4.0
"""Times the reach. Random sites never cross a hyperplane beyond, which waits for its own."""
_KEPT_MISFIT = 10
"""Times `AT_NOISE`. A worse fit cannot tell the clean sites from the others."""
_HARMLESS = 30
"""A neuron with an error this far below the tolerance needs no sites of its own."""
_FLOAT32_SUMS = 1e-6
"""The relative error of a sum over all neurons in float32, with a margin of ten."""
_STATE_SIGMAS, _LEAST_BLUR = 10, 0.02
"""A site within this many errors of a hyperplane, or this distance, may lie on either side."""
_MISREAD_DOUBT = 8
"""Such a neuron is then taken to be known to one part in this many."""


def independent_outputs(neurons: Neurons) -> float:
    """How many neurons one Jacobian can tell apart."""
    units = neurons.outgoing / np.maximum(neurons.sizes, 1e-300)[:, None]
    gram = units.T @ units if len(units) > units.shape[1] else units @ units.T
    return max(1.0, np.trace(gram) ** 2 / max(np.sum(gram**2), 1e-300))


def _site_count(neurons: Neurons) -> int:
    """Twice what the incoming weights need, and enough for no two neurons to switch alike."""
    return int(
        max(
            7 * np.log2(len(neurons) + 2) - 21, 10 + 2 * len(neurons) / independent_outputs(neurons)
        )
    )


class Equations:
    """The weighted regression of the sites' maps on which neurons are active there."""

    def __init__(self, active: Bools, errors: Floats) -> None:
        self.active, self.weights = active, errors**-2.0
        self.mean = self.weights @ active / self.weights.sum()
        # Centring takes out the affine part, which is the same at every site.
        centred = active - self.mean
        self.gram = centred.T @ (centred * self.weights[:, None])

    def factor(self, known: Floats, damping: Floats | float) -> Floats:
        gram = (known @ known.T) * self.gram
        gram[np.diag_indices_from(gram)] += damping + _RIDGE * gram.diagonal() + 1e-30
        return np.linalg.cholesky(gram)

    def solve(self, factor: Floats, known: Floats, maps: Floats) -> Floats:
        """The rows that, with the `known` columns, best explain the (n, known, sought) `maps`."""
        from scipy.linalg import cho_solve

        return cho_solve((factor, True), self.pulls(known, maps), check_finite=False)

    def pulls(self, known: Floats, maps: Floats) -> Floats:
        """`maps` must have a weighted mean of zero."""
        pulls, known = np.zeros((len(known), maps.shape[2]), maps.dtype), known.astype(maps.dtype)
        for on, weight, matrix in zip(self.active, self.weights, maps, strict=True):
            pulls[on] += (known[on] @ matrix) * maps.dtype.type(weight)
        return pulls.astype(np.float64)


def standard_errors(factor: Floats) -> Floats:
    from scipy.linalg.lapack import dtrtri

    return np.linalg.norm(dtrtri(factor, lower=True)[0], axis=0) if len(factor) else np.zeros(0)


class SiteFit:
    """Keeps its sites from one call to the next. Its attributes are those of `PointFit`."""

    def __init__(self, search: Search, reach: float) -> None:
        self.search, self.reach = search, reach
        self.worst = np.zeros((0, search.n_inputs))
        self.sites = Sites(
            self.worst, np.zeros((0, search.n_outputs, search.n_inputs + 1)), np.zeros(0)
        )
        self.misfit, self.scatter = np.inf, np.zeros(0)

    def refine(self, neurons: Neurons) -> tuple[Neurons, Floats]:
        """Better neurons, without those that are not needed, and the (outputs, inputs + 1) rest."""
        if self._shows_states(neurons) and np.median(neurons.relative_errors) > _ROUGH:
            distant = np.abs(neurons.offsets) > _IN_SIGHT * self.reach
            distant &= distant.mean() < 1
            aside, neurons = neurons[distant], neurons[~distant]
            self._sample_blindly(neurons)
            neurons, residuals, _ = self._alternate(self._rescaled(neurons), _BLIND_SWEEPS)
            neurons, residuals, _ = self._alternate(
                neurons + self._pursue(residuals), _BLIND_SWEEPS
            )
            self.misfit = np.inf
            self._cover(neurons := neurons + self._pursue(residuals) + aside)
        else:
            self._cover(neurons)
            # The few sites that show such a neuron would pass for faulty if it were not there.
            rare = _seldom_switch(neurons.heights(self.sites.points) > 0)
            errors = np.maximum(neurons.errors, rare * neurons.sizes / _RARE_DOUBT)
            neurons = self._rescaled(replace(neurons, errors=errors))
        neurons, residuals, rest = self._alternate(neurons, _SWEEPS)
        for _ in range(_PURSUITS):
            if self.misfit < AT_NOISE or not len(found := self._pursue(residuals)):
                break
            # The steps at the old sites may have crossed the new neurons.
            self._cover(neurons := neurons + found)
            neurons, residuals, rest = self._alternate(neurons, _SWEEPS)
        return neurons, rest

    def _without_phantoms(self, neurons: Neurons) -> Neurons:
        """Drop a neuron that few sites show, if the function has no such kink on its hyperplane."""
        search = self.search
        active = neurons.heights(self.sites.points) > 0
        rare = np.flatnonzero(_seldom_switch(active) & (search.box is None))
        if not len(rare):
            return neurons
        own, network = (
            neurons[rare],
            neurons.with_rest(np.zeros(self.sites.maps.shape[1:])),
        )
        feet = own.feet(search.sample(len(own)), None)
        # The place of a distant hyperplane is known only to a share of its distance.
        spans = np.maximum(1, np.abs(own.offsets) / _STEPS_TO_PLANE)[:, None]
        left = [
            search(x) - network(x) for x in (feet + k * spans * own.normals for k in (-1, 0, 1))
        ]
        bends = np.diff(left, 2, axis=0)[0] / spans
        gone = radii(bends + own.outgoing) < own.sizes / 2
        # The other neurons' errors can hide a faint one, but not along its own outgoing weights.
        along = np.mean(bends * own.outgoing, axis=1) / own.sizes**2
        gone |= (search.n_outputs >= TELLING_OUTPUTS) & (np.abs(along + 1) < _CANCELLED)
        return neurons[~np.isin(np.arange(len(neurons)), rare[gone])]

    def _shows_states(self, neurons: Neurons) -> bool:
        """Whether one Jacobian has so many entries that it tells by itself which neurons are on."""
        return (
            0
            < _ENTRIES_PER_STATE * len(neurons)
            < independent_outputs(neurons) * self.search.n_inputs
        )

    def _sample_blindly(self, neurons: Neurons) -> None:
        """Rough hyperplanes cannot be steered around, so take steps too short to cross many."""
        search = self.search
        radius = max(self.reach, neurons.switching_radius) if search.box is None else 0.9
        points = radius * search.sample(_site_count(neurons))
        signal = np.median(neurons.sizes) * np.sqrt(independent_outputs(neurons))
        noise = max(search.noise, search.noise_growth * (radius - 1))
        step = noise * np.sqrt(2 * search.n_inputs) / (signal * _ROUGH / 8)
        self.sites = measure_sites(search, points, np.full(points.shape, step))

    def _cover(self, neurons: Neurons) -> None:
        search = self.search
        count = _site_count(neurons)
        # Earlier sites stay, unless their steps crossed neurons that were not known then.
        clean = self.scatter < 3 * np.maximum(
            self.sites.errors, np.min(self.scatter, initial=np.inf)
        )
        clean &= self.misfit < _KEPT_MISFIT * AT_NOISE
        self.sites = Sites(*(field[clean] for field in self.sites))
        count = max(count - clean.sum(), count // 2)
        self._measure(neurons, wide_cells(search, neurons, count, self.reach))
        # Distant neurons, and those nearly parallel to another, switch at few sites on their own.
        equations = Equations(neurons.heights(self.sites.points) > 0, self.sites.errors)
        errors = standard_errors(equations.factor(neurons.outgoing, 0.0)) * neurons.sizes
        loose = errors > max(_LOOSE * np.median([*errors, 0]), search.tolerance / _HARMLESS)
        if search.n_outputs > 1 and len(neurons) > 1:
            # Two that switch alike can also trade outgoing for incoming weights.
            spreads = np.sqrt(equations.gram.diagonal()) + 1e-150
            likeness = np.abs(equations.gram / spreads / spreads[:, None])
            loose |= np.sum(likeness > _ALIKE, axis=1) > 1
        loose &= neurons.relative_errors < _STEERABLE
        loose |= _seldom_switch(equations.active)
        if loose.any():
            self._measure(neurons, straddling(search, neurons, np.flatnonzero(loose), self.reach))

    def _measure(self, neurons: Neurons, points: Floats) -> None:
        self.sites = self.sites.joined(
            measure_sites(self.search, points, safe_steps(self.search, neurons, points))
        )

    def _residuals(self, neurons: Neurons) -> tuple[Equations, Floats, Floats]:
        """With the affine part taken out, which is returned too."""
        sites, planes = self.sites, np.c_[neurons.normals, neurons.offsets]
        active = neurons.heights(sites.points) > 0
        # float32 is twice as fast, and will do where the sites are far rougher than its rounding.
        kind: Any = (
            np.float32
            if sites.errors.min() > _FLOAT32_SUMS * np.linalg.norm(neurons.sizes)
            else np.float64
        )
        residuals, outgoing, planes = (
            x.astype(kind) for x in (sites.maps, neurons.outgoing, planes)
        )
        for residual, on in zip(residuals, active, strict=True):
            residual -= outgoing[on].T @ planes[on]
        if self._shows_states(neurons):
            self._correct_states(neurons, active, residuals)
        errors = sites.errors
        for _ in range(2):
            rest = np.tensordot((errors**-2.0 / np.sum(errors**-2.0)).astype(kind), residuals, 1)
            self.scatter = np.array([np.linalg.norm((x - rest)[:, :-1]) for x in residuals])
            self.scatter /= np.sqrt(self.search.n_outputs)
            # A site far off the others has crossed a kink, or has a neuron in the wrong state.
            errors = np.maximum(
                sites.errors, np.maximum(self.scatter / 2, np.quantile(self.scatter, _TRUSTED))
            )
        self.misfit = float(np.quantile(self.scatter / sites.errors, _TRUSTED))
        rest = np.tensordot((errors**-2.0 / np.sum(errors**-2.0)).astype(kind), residuals, 1)
        residuals -= rest
        return Equations(active, errors), residuals, rest.astype(np.float64)

    def _correct_states(self, neurons: Neurons, active: Bools, residuals: Floats) -> None:
        """Where a site may be on either side of a hyperplane, its Jacobian decides. In place."""
        planes, mean = np.c_[neurons.normals, neurons.offsets], residuals.mean(axis=0)
        for point, on, residual in zip(self.sites.points, active, residuals, strict=True):
            blur = np.maximum(_STATE_SIGMAS * neurons.relative_errors, _LEAST_BLUR) * np.hypot(
                1, radii(point)
            )
            unsure = np.flatnonzero(np.abs(neurons.heights(point)) < blur)
            outgoing = neurons.outgoing[unsure].astype(residual.dtype)
            shares = np.sum(outgoing @ (residual - mean)[:, :-1] * planes[unsure, :-1], axis=1)
            signs = np.where(on[unsure], -1.0, 1.0)
            wrong = shares * signs > np.sum(outgoing**2, axis=1) / 2
            residual -= (outgoing[wrong].T * signs[wrong]) @ planes[unsure[wrong]]
            on[unsure[wrong]] ^= True

    def _rescaled(self, neurons: Neurons) -> Neurons:
        """Fit one factor to each neuron, which exposes two kinks that a line read as one."""
        from scipy.linalg import cho_solve

        active = neurons.heights(self.sites.points) > 0
        neurons = neurons[
            active.any(axis=0) & ~active.all(axis=0) | (neurons.relative_errors < _ROUGH)
        ]
        equations, residuals, _ = self._residuals(neurons)
        if not len(neurons) or self.misfit < AT_NOISE:
            return neurons
        pulls = np.sum(
            equations.pulls(neurons.outgoing, residuals)[:, :-1] * neurons.normals, axis=1
        )
        gram = equations.gram * (neurons.outgoing @ neurons.outgoing.T)
        gram *= neurons.normals @ neurons.normals.T
        # The lines measured the size too, and they are wrong less often than not.
        gram[np.diag_indices_from(gram)] += 1e-9 * gram.diagonal() + 1.0
        scales = 1 + cho_solve((np.linalg.cholesky(gram), True), pulls, check_finite=False)
        errors = np.maximum(
            neurons.errors,
            np.where(np.abs(scales - 1) > _MISREAD, neurons.sizes / _MISREAD_DOUBT, 0),
        )
        outgoing = neurons.outgoing * np.where(np.abs(scales - 1) > _MISREAD, scales, 1)[:, None]
        return replace(neurons, outgoing=outgoing, errors=errors)[np.abs(scales) > _FALSE]

    def _alternate(self, neurons: Neurons, sweeps: int) -> tuple[Neurons, Floats, Floats]:
        """Solve for incoming and outgoing weights in turn, for as long as that gains much."""
        pace = _OVER_RELAXATION if self.search.n_outputs > 1 else 1.0
        equations, residuals, rest = self._residuals(neurons)
        cheap = residuals.size * len(neurons) < _CHEAP
        sweeps, least_gain = 5 * sweeps if cheap else sweeps, _LEAST_GAINS[cheap]
        for _ in range(sweeps if len(neurons) else 0):
            self.search.oracle.check_time()
            before = self.misfit
            # A neuron that is known better than the sites fit must not take up their misfit.
            prior = np.maximum(_SLACK * neurons.errors, 1e-100)
            factor = equations.factor(neurons.outgoing, (neurons.sizes / prior) ** 2)
            errors = _errors_after(neurons, factor, prior)
            planes = np.c_[neurons.normals, neurons.offsets]
            planes += pace * equations.solve(factor, neurons.outgoing, residuals)
            neurons = with_planes(neurons, planes, errors)
            if self.search.n_outputs > 1:
                equations, residuals, _ = self._residuals(neurons)
                factor = equations.factor(neurons.normals, prior**-2.0 / self.search.n_inputs)
                change = equations.solve(
                    factor, neurons.normals, residuals[..., :-1].swapaxes(1, 2)
                )
                neurons = replace(neurons, outgoing=neurons.outgoing + pace * change)
            neurons = self._without_phantoms(
                without_spares(neurons, _NEGLIGIBLE * self.search.tolerance)
            )
            equations, residuals, rest = self._residuals(neurons)
            self.search.progress(
                f"Fitted {len(neurons)} neurons to {self.misfit:.1f} times the noise"
            )
            if not len(neurons) or self.misfit > before / least_gain:
                break
        prior = np.maximum(_SLACK * neurons.errors, 1e-100)
        factor = equations.factor(neurons.outgoing, (neurons.sizes / prior) ** 2)
        return replace(neurons, errors=_errors_after(neurons, factor, prior)), residuals, rest

    def _pursue(self, residuals: Floats) -> Neurons:
        # A site far off the others has a fault of its own.
        weights = np.minimum(np.quantile(self.scatter, _TRUSTED) / (self.scatter + 1e-300), 1)
        return pursue(self.search, self.sites.points, residuals, weights)


def _seldom_switch(active: Bools) -> Bools:
    return np.abs(active.mean(axis=0) - 0.5) > _TRUSTED - 0.5


def _errors_after(neurons: Neurons, factor: Floats, prior: Floats) -> Floats:
    """The better of the old errors and the sites' own. The two must not count twice in a sweep."""
    combined = np.maximum(standard_errors(factor) * neurons.sizes, 1e-100)
    return np.maximum(combined**-2.0 - prior**-2.0, neurons.errors**-2.0) ** -0.5
