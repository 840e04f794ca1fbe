"""L-BFGS on a wide layer's values at ordinary points, with the affine part projected out.

Where many outputs tell the neurons apart, the curvature is nearly a product: one matrix with a
row for each neuron, for all inputs alike, and another for all outputs. With their inverses as
preconditioner, each step gains a fixed factor, however the neurons are correlated.
"""

from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, with_ones
from netident.recovery.noisy.spares import with_planes
from netident.recovery.noisy.trades import Trades
from netident.recovery.search import radii
from netident.recovery.shallow.neurons import Neurons

_MEMORY = 3
"""Earlier steps that shape the next. More gain nothing on a spectrum as even as this."""
_FIRST_PACE = 0.5
"""Of the preconditioned gradient. A sample's curvature is up to 2.5 times the expected one."""
_RIDGE = 1e-4
"""Of the diagonal: above the rounding of a Gram matrix in float32, so that Cholesky succeeds."""
_TRUSTED_TURN = 0.5
"""Radians. A neuron that is faint against the misfit is damped so as to turn no further."""
_UNSEEN = 1e-8
"""For a neuron with no points to spare: an error that no fit in float32 brings down to a mark."""
_SETBACK = 1.5
"""Of the loss. A step that overshoots by less has still shown the curvature, and is kept."""


class ValueSample:
    """Points, each with a 1 appended, and their values. All in one floating-point type."""

    def __init__(self, points: Floats, values: Floats, kind: type) -> None:
        points = with_ones(points)
        self.inverse = np.linalg.inv(np.linalg.cholesky(points.T @ points)).T
        self.points: Floats = points.astype(kind)
        self.values: Floats = values.astype(kind)
        self.basis = self.points @ self.inverse.astype(kind)

    def activations(self, neurons: Neurons) -> Floats:
        planes = np.c_[neurons.normals, neurons.offsets].astype(self.points.dtype)
        return np.maximum(heights := self.points @ planes.T, 0, out=heights)

    def bent(self, columns: Floats) -> Floats:
        """What no affine map explains of each column."""
        return columns - self.basis @ (self.basis.T @ columns)

    def bent_gram(self, columns: Floats) -> Floats:
        straight = self.basis.T @ columns
        return columns.T @ columns - straight.T @ straight

    def rest(self, neurons: Neurons) -> Floats:
        """The (outputs, inputs + 1) affine map that completes the neurons best."""
        left = self.values - self.activations(neurons) @ neurons.outgoing.astype(self.values.dtype)
        return (self.inverse @ (self.basis.T @ left)).T

    def scales(self, neurons: Neurons) -> Floats:
        """The factor for each neuron that explains the values best."""
        activations, outgoing = self.activations(neurons), neurons.outgoing
        gram = self.bent_gram(activations) * (outgoing @ outgoing.T)
        pulls = np.sum(activations.T @ self.bent(self.values) * outgoing, axis=1)
        # One that no point shows stays as it is.
        ridge = _RIDGE * (gram.diagonal() + gram.diagonal().mean() / len(gram))
        return np.linalg.solve(gram + np.diag(ridge), pulls + ridge)


class _State(NamedTuple):
    """Rows hold a neuron's normal, its offset and its outgoing weights."""

    rows: Floats
    residuals: Floats
    loss: float
    gradient: Floats


class WideDescent:
    """For one set of neurons."""

    def __init__(self, table: ValueSample, start: Neurons) -> None:
        self.table, self.size, kind = table, table.points.shape[1], table.points.dtype
        self.activations = np.empty((len(table.points), len(start)), kind)
        self.state = self._evaluate(
            np.c_[start.normals, start.offsets, start.outgoing].astype(kind)
        )
        self.history: list[tuple[Floats, Floats, float]] = []
        self.pace = _FIRST_PACE

        active = (self.activations > 0).astype(self.activations.dtype)
        shares = active.mean(axis=0)
        active -= shares
        # A neuron can match any answers at as many points as it has incoming weights.
        seldom = np.maximum(np.minimum(shares, 1 - shares) * len(active), 1)
        self.spare = np.maximum(1 - self.size / seldom, _UNSEEN)
        damping = 2 * self.state.loss / len(start) / _TRUSTED_TURN**2
        for_planes = (active.T @ active) * (self.outgoing @ self.outgoing.T)
        del active  # As large as the activations.
        grams = _damped(for_planes, damping), _damped(table.bent_gram(self.activations), 1.0)
        self.trades = trades = Trades(self.planes, self.outgoing)
        changes = (table.points @ trades.slopes.T) * (self.activations[:, trades.owners] > 0)
        trades.weigh(table.bent_gram(changes), *grams)
        self.for_planes, self.for_outgoing = map(_inverse, grams)

    @property
    def planes(self) -> Floats:
        return self.state.rows[:, : self.size]

    @property
    def outgoing(self) -> Floats:
        return self.state.rows[:, self.size :]

    @property
    def residuals(self) -> Floats:
        """The fit's values minus the function's."""
        return self.state.residuals

    @property
    def misfit(self) -> float:
        return float(np.sqrt(2 * self.state.loss / self.residuals.size))

    def neurons(self) -> Neurons:
        """Their errors are those at which each would cause an equal share of the misfit."""
        squares = 2 * self.state.loss / len(self.planes)
        turns = np.sqrt(self.for_planes.diagonal() / self.spare * squares)
        planes, outgoing = self.planes.astype(np.float64), self.outgoing.astype(np.float64)
        errors, alone = radii(outgoing) * turns, np.zeros(len(planes), dtype=bool)
        rough = Neurons(planes[:, :-1], planes[:, -1], outgoing, errors, alone)
        return with_planes(rough, planes, errors)

    def _evaluate(self, rows: Floats) -> _State:
        table, planes, outgoing = self.table, rows[:, : self.size], rows[:, self.size :]
        activations = np.matmul(table.points, planes.T, out=self.activations)
        np.maximum(activations, 0, out=activations)
        residuals = table.bent(activations @ outgoing - table.values)
        pulls = residuals @ outgoing.T
        pulls *= activations > 0
        gradient = np.c_[pulls.T @ table.points, activations.T @ residuals]
        return _State(rows, residuals, _dot(residuals, residuals) / 2, gradient)

    def _preconditioned(self, gradient: Floats) -> Floats:
        planes = self.planes

        def across(moves: Floats) -> Floats:
            """A neuron's scale is left to its outgoing weights."""
            along = np.sum(moves * planes, axis=1) / np.sum(planes**2, axis=1)
            return moves - along[:, None] * planes

        turns = across(self.for_planes @ across(gradient[:, : self.size]))
        step = np.c_[turns, self.for_outgoing @ gradient[:, self.size :]]
        self.trades.lengthen(step, gradient)
        return step

    def step(self) -> None:
        """A step that makes things much worse is not taken, and shortens the next."""
        old, shares = self.state, []
        move = -old.gradient
        for step, change, curvature in reversed(self.history):
            shares.append(share := _dot(step, move) / curvature)
            move -= share * change
        move = self.pace * self._preconditioned(move)
        for (step, change, curvature), share in zip(self.history, reversed(shares), strict=True):
            move += (share - _dot(change, move) / curvature) * step
        new = self._evaluate(old.rows + move)
        if not new.loss < _SETBACK * old.loss:
            self.history, self.pace = [], self.pace / 4
            return
        self.state, change = new, new.gradient - old.gradient
        if (curvature := _dot(move, change)) > 0:
            self.history = [*self.history[1 - _MEMORY :], (move, change, curvature)]
            self.pace = curvature / _dot(change, self._preconditioned(change))


def _dot(first: Floats, second: Floats) -> float:
    return float(np.einsum("ij,ij->i", first, second).sum(dtype=np.float64))


def _damped(gram: Floats, damping: float) -> Floats:
    gram[np.diag_indices_from(gram)] += _RIDGE * gram.diagonal() + damping
    return gram


def _inverse(gram: Floats) -> Floats:
    """Overwrites its argument."""
    from scipy.linalg import get_lapack_funcs

    factorise, invert = get_lapack_funcs(("potrf", "potri"), (gram,))
    upper = invert(factorise(gram.T, overwrite_a=True)[0], overwrite_c=True)[0]
    return upper + np.triu(upper, 1).T
