"""Least squares on values at ordinary points, for wide layers with many outputs.

A Jacobian's steps must stay within one cell, and so magnify the noise a hundredfold. Values do not,
and with many outputs a few of them for each neuron are enough. The fit runs in coordinates in which
the normals and the outgoing weights are evenly spread.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.recovery.noisy.descent import ValueSample, WideDescent
from netident.recovery.noisy.pursuit import pursue_in_values
from netident.recovery.noisy.spares import TELLING_OUTPUTS, summed, with_planes, without_spares
from netident.recovery.noisy.splitting import split_pairs
from netident.recovery.search import FLOAT32_TOLERANCE, Search
from netident.recovery.shallow.neurons import Neurons


class _Patience(NamedTuple):
    """The least `gain` over so many `steps` on all points, and that of one `sweep` in batches."""

    steps: int
    gain: float
    sweep: float


_INPUTS_PER_OUTPUT = 4
"""With more, each point says so little that Jacobians are as cheap."""
_MOST_COLUMNS = 2048
"""Of inputs, and of directions among the outputs. Whitening more takes many seconds, which no
timeout can cut short."""
_SPARE_DIRECTIONS = 1.5
"""Times those that the known neurons and the affine part span: room for the missing neurons."""
_EQUATIONS_PER_WEIGHT = 4
"""With fewer, the steps gain less. With more, they take longer."""
_WIDEST_RADIUS = 3.0
"""Of the points. With a wider one, the biases would lose their digits."""
_POINTS_PER_INPUT, _TOP_UPS = 4, 8
"""On either side of each hyperplane, and batches that may be added for that, a quarter each."""
_INPUT_FLOOR, _OUTPUT_FLOOR = 0.3, 0.03
"""Of the mean variance, so that whitening does not stretch a direction that holds only errors."""
_FALSE, _SHARED = 0.25, 1.5
"""A reading whose size must shrink to the first share was of no neuron. Two whose shares add up to
less than the second may be of one."""
_ALIKE, _WIDEST_SPLIT = 0.7, 0.9
"""The least cosine between the outgoing weights of two such readings, and the greatest angle."""
_WIDEST_FITTED_SPLIT = 0.6
"""The angle between the parts of a neuron, once the fit has drawn them together."""
_STAGES, _STEPS = 16, 80
"""Limits on the looks at the set of neurons, and on the steps between them."""
_STALLED, _STUCK = _Patience(2, 1.55, 1.8), _Patience(5, 1.3, 1.5)
"""Below the first a neuron is usually wrong, and below the second more steps are not worth it."""
_BATCH_SHARE, _LEAST_BATCH = 0.5, 5
"""A batch has this many equations for each weight, and at least this many points for each input,
of which it loses one to its own affine part. Smaller ones gain no more."""
_STALE = 4.0
"""After this gain, a stall may come from a preconditioner that was made for rougher neurons."""
_FADED = 0.35
"""A neuron whose hyperplane may be off by this much is lost in the misfit."""
_PROMINENT, _EXPLAINED = 4.0, 3.0
"""A split neuron leaves over this many times the usual squared misfit along its outgoing weights,
and its parts differ from their sum by at most the second number times that."""


class ValueFit:
    """Attributes:
    misfit: The root mean square of what the last fit left.
    """

    def __init__(self, search: Search, neurons: Neurons) -> None:
        self.search, self.misfit = search, np.inf
        self.stretch = _whitening(neurons.normals, _INPUT_FLOOR)
        planes = np.c_[neurons.normals @ self.stretch, neurons.offsets]
        points = _points(search, with_planes(neurons, planes, neurons.errors))
        values = search(points @ self.stretch.T)
        self.whiten = _output_whitening(search, neurons, values)
        neurons, values = _mapped(neurons, self.stretch, self.whiten), values @ self.whiten
        kind = np.float32 if search.tolerance >= FLOAT32_TOLERANCE else np.float64
        self.table = ValueSample(points, values, kind, search.oracle.check_time)
        enough = len(neurons) * (1 + search.n_inputs / values.shape[1])
        count = int(len(points) / max(_BATCH_SHARE * enough, _LEAST_BATCH * search.n_inputs))
        self.batches = self.table.batches(count) if count > 2 else []
        self.descent = WideDescent(self.table, self._rescaled(neurons))

    @staticmethod
    def suits(search: Search, neurons: Neurons) -> bool:
        outputs = min(search.n_outputs, len(neurons))
        return (
            search.box is None
            and max(search.n_inputs, _output_rank(search, neurons)) <= _MOST_COLUMNS
            and outputs >= max(2 * TELLING_OUTPUTS, search.n_inputs / _INPUTS_PER_OUTPUT)
            and neurons.switching_radius < _WIDEST_RADIUS
        )

    def refine(self, goal: float) -> tuple[Neurons, Floats]:
        """Fit until the misfit is below `goal` or stuck. Returns neurons and the affine rest."""
        patience = _STALLED
        for _ in range(_STAGES):
            self._descend(goal, patience)
            fitted, reached = self.descent.neurons(), self.misfit < goal
            kept, final = fitted[fitted.relative_errors < _FADED], reached or patience is _STUCK
            count = len(kept)
            kept = kept if reached else self._completed(kept, stuck=final)
            grown = len(kept) > count
            # The neighbours of a missing neuron lean towards it, and look like its parts.
            if not grown:
                kept = self._unsplit(kept)
                kept = without_spares(kept, goal) if final else kept
            stale = not reached and self.misfit < self.descent.first_misfit / _STALE
            if len(kept) and (grown or stale or len(kept) < len(fitted)):
                self.descent, patience = WideDescent(self.table, kept), _STALLED
            elif final:
                break
            else:
                patience = _STUCK
        # Both have orthogonal columns.
        inputs, outputs = (x.T / np.sum(x**2, axis=0)[:, None] for x in (self.stretch, self.whiten))
        rest = outputs.T @ self.table.rest(fitted)
        return _mapped(fitted, inputs, outputs), np.c_[rest[:, :-1] @ inputs, rest[:, -1]]

    def _completed(self, neurons: Neurons, *, stuck: bool) -> Neurons:
        """With the neurons that the residuals show to be missing."""
        table, residuals = self.table, self.descent.residuals
        # Until the fit is stuck, a neuron's own error looks like a pair.
        if stuck and len(split := split_pairs(table, residuals, neurons)) > len(neurons):
            return split
        missing = pursue_in_values(self.search, table.points, residuals, neurons, last_resort=stuck)
        return neurons + missing

    def _descend(self, goal: float, patience: _Patience) -> None:
        descent, misfits = self.descent, [self.descent.misfit]

        def go_on(misfit: float, steps: int, least_gain: float) -> bool:
            misfits.append(misfit)
            ratio = misfit / self.search.noise
            self.search.progress(
                f"Fitted {len(descent.planes)} neurons to {ratio:.1f} times the noise"
            )
            stalled = len(misfits) > steps and misfits[-1 - steps] < least_gain * misfit
            return misfit >= goal and not stalled and len(misfits) <= _STEPS

        swept = (
            bool(self.batches)
            and descent.misfit >= goal
            and descent.sweep(self.batches, lambda x: go_on(x, 1, patience.sweep))
        )
        misfits[:] = [descent.misfit]
        if descent.misfit >= goal and (patience is _STUCK or not swept):
            descent.step()
            while go_on(descent.misfit, patience.steps, patience.gain):
                descent.step()
        self.misfit = descent.misfit

    def _rescaled(self, neurons: Neurons) -> Neurons:
        """Fit one factor to each neuron, which exposes false readings and double ones."""
        shares = (self.batches or [self.table])[0].scales(neurons)
        true = shares > _FALSE
        neurons, shares = neurons[true], shares[true]
        neurons = replace(neurons, outgoing=neurons.outgoing * shares[:, None])
        (twins, distances), sizes = neurons.nearest(), neurons.sizes
        overlaps = np.mean(neurons.outgoing * neurons.outgoing[twins], axis=1)
        same = (overlaps > _ALIKE * sizes * sizes[twins]) & (shares + shares[twins] < _SHARED)
        return summed(neurons, twins, distances, same & (distances < _WIDEST_SPLIT))

    def _unsplit(self, neurons: Neurons) -> Neurons:
        """Add up two close neurons if the misfit that they leave is about what that changes."""
        (twins, distances), same = neurons.nearest(), np.zeros(len(neurons), dtype=bool)
        residuals, units = self.descent.residuals, neurons.outgoing / neurons.sizes[:, None]
        squares = np.sum(units @ (residuals.T @ residuals) * units, axis=1) / units.shape[1]
        left = squares + squares[twins]
        suspects = (distances < _WIDEST_FITTED_SPLIT) & (left > _PROMINENT * 2 * np.median(squares))
        for k in np.flatnonzero(suspects & (neurons.sizes < neurons.sizes[twins])):
            pair = neurons[np.array([k, twins[k]])]
            whole = summed(pair, *pair.nearest(), np.ones(2, dtype=bool))
            both = pair + replace(whole, outgoing=-whole.outgoing)
            bends = self.table.bent(self.table.activations(both))
            change = np.sum((bends.T @ bends) * (both.outgoing @ both.outgoing.T))
            same[k] = change < _EXPLAINED * left[k]
        return summed(neurons, twins, distances, same)


def _points(search: Search, neurons: Neurons) -> Floats:
    """Random ones, and more beyond each hyperplane that few of those cross."""
    size, radius = search.n_inputs, neurons.switching_radius
    weights = len(neurons) * (size + search.n_outputs)
    count = _EQUATIONS_PER_WEIGHT * weights // search.n_outputs + size
    count = max(count, 4 * _POINTS_PER_INPUT * size)
    batches, sides = [radius * search.sample(count)], np.where(neurons.offsets > 0, -1.0, 1.0)
    lacking = np.full(len(neurons), _POINTS_PER_INPUT * size)
    for _ in range(_TOP_UPS):
        lacking -= np.sum((neurons.heights(batches[-1]) > 0) == (sides > 0), axis=0)
        owners = search.rng.permutation(np.arange(len(neurons)).repeat(lacking.clip(0)))
        if not len(owners := owners[: count // 4]):
            break
        own, beyond = neurons[owners], search.rng.uniform(0, radius, len(owners)) * sides[owners]
        feet = own.feet(radius * search.sample(len(own)), None)
        batches.append(feet + beyond[:, None] * own.normals)
    return np.vstack(batches)


def _output_rank(search: Search, neurons: Neurons) -> int:
    return min(search.n_outputs, int(_SPARE_DIRECTIONS * (len(neurons) + search.n_inputs + 1)))


def _output_whitening(search: Search, neurons: Neurons, values: Floats) -> Floats:
    """Where outputs far outnumber neurons, it keeps only the span of the values."""
    units, rank = neurons.outgoing / neurons.sizes[:, None], _output_rank(search, neurons)
    if rank == search.n_outputs:
        return _whitening(units, _OUTPUT_FLOOR)
    span = np.linalg.qr(values.T @ search.rng.standard_normal((len(values), rank)))[0]
    # The factor keeps the size of one output, and with it the meaning of the misfit.
    return span @ _whitening(units @ span, _OUTPUT_FLOOR) * np.sqrt(rank / search.n_outputs)


def _whitening(rows: Floats, floor: float) -> Floats:
    squares, axes = np.linalg.eigh(rows.T @ rows)
    return axes / np.sqrt(squares / squares.mean() + floor)


def _mapped(neurons: Neurons, inputs: Floats, outputs: Floats) -> Neurons:
    """With the normals and the outgoing weights multiplied by these, and relative errors kept."""
    planes = np.c_[neurons.normals @ inputs, neurons.offsets]
    moved = with_planes(
        replace(neurons, outgoing=neurons.outgoing @ outputs), planes, neurons.errors
    )
    return replace(moved, errors=moved.sizes * neurons.relative_errors)
