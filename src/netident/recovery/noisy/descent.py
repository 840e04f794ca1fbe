"""Descent on a wide layer's values at ordinary points, with the affine part projected out.

Where many outputs tell the neurons apart, the curvature is nearly a product: one matrix with a
row for each neuron, for all inputs alike, and another for all outputs. With their inverses as
preconditioner, each step gains a fixed factor, however the neurons are correlated. Since the
answers can be matched exactly, a step on a small batch of them gains nearly as much.
"""

from collections.abc import Callable
from functools import cached_property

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
_OVER_RELAXATION, _MOMENTUM = 1.2, 0.2
"""Of a step, and of a sweep. The same points come round again, and leave some slow directions."""
_USUALLY_UNDONE, _RELEASE = 0.8, 1.04
"""The most of its last move that a stable neuron undoes, and how quickly a brake on it eases."""
_DIVERGED = 2.0
"""Times the least misfit. Batches differ by far less."""
_ROWS_AT_ONCE = 4096
"""In a Gram matrix, between looks at the clock: about a second for 3,000 neurons."""


class ValueSample:
    """Points, each with a 1 appended, and their values. All in one floating-point type."""

    def __init__(
        self, points: Floats, values: Floats, kind: type, check_time: Callable[[], None]
    ) -> None:
        points, self.check_time = with_ones(points), check_time
        self.inverse = np.linalg.inv(np.linalg.cholesky(points.T @ points)).T
        self.points: Floats = points.astype(kind)
        self.values: Floats = values.astype(kind)
        self.basis = self.points @ self.inverse.astype(kind)

    def batches(self, count: int) -> list["ValueSample"]:
        points, kind = self.points[:, :-1].astype(np.float64), self.points.dtype.type
        return [
            ValueSample(points[k::count], self.values[k::count], kind, self.check_time)
            for k in range(count)
        ]

    def activations(self, neurons: Neurons) -> Floats:
        planes = np.c_[neurons.normals, neurons.offsets].astype(self.points.dtype)
        return np.maximum(heights := self.points @ planes.T, 0, out=heights)

    def bent(self, columns: Floats) -> Floats:
        """What no affine map explains of each column."""
        return columns - self.basis @ (self.basis.T @ columns)

    def gram(self, columns: Floats) -> Floats:
        gram = np.zeros((columns.shape[1],) * 2, columns.dtype)
        for part in np.array_split(columns, 1 + len(columns) // _ROWS_AT_ONCE):
            self.check_time()
            gram += part.T @ part
        return gram

    def bent_gram(self, columns: Floats) -> Floats:
        return self.gram(columns) - self.gram(self.basis.T @ columns)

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


class _Iterate:
    """Rows hold a neuron's normal, its offset and its outgoing weights."""

    def __init__(self, table: ValueSample, rows: Floats) -> None:
        table.check_time()
        self.table, self.rows = table, rows
        planes, self.outgoing = np.hsplit(rows, [table.points.shape[1]])
        self.activations = table.points @ planes.T
        np.maximum(self.activations, 0, out=self.activations)
        self.residuals = table.bent(self.activations @ self.outgoing - table.values)
        self.loss = _dot(self.residuals, self.residuals) / 2

    @property
    def misfit(self) -> float:
        return float(np.sqrt(2 * self.loss / self.residuals.size))

    @cached_property
    def gradient(self) -> Floats:
        """Uses up the activations, which are the largest array."""
        self.table.check_time()
        activations, active = self.activations, self.activations > 0
        for_outgoing = activations.T @ self.residuals
        del self.activations
        pulls = np.matmul(self.residuals, self.outgoing.T, out=activations)
        pulls *= active
        return np.c_[pulls.T @ self.table.points, for_outgoing]


class WideDescent:
    """For one set of neurons."""

    def __init__(self, table: ValueSample, start: Neurons) -> None:
        self.table, self.size, kind = table, table.points.shape[1], table.points.dtype
        self.state = _Iterate(
            table, np.c_[start.normals, start.offsets, start.outgoing].astype(kind)
        )
        self.history: list[tuple[Floats, Floats, float]] = []
        self.pace, self.first_misfit = _FIRST_PACE, self.state.misfit

        activations = self.state.activations
        active = (activations > 0).astype(kind)
        shares = active.mean(axis=0)
        active -= shares
        # A neuron can match any answers at as many points as it has incoming weights.
        seldom = np.maximum(np.minimum(shares, 1 - shares) * len(active), 1)
        self.spare = np.maximum(1 - self.size / seldom, _UNSEEN)
        damping = 2 * self.state.loss / len(start) / _TRUSTED_TURN**2
        for_planes = table.gram(active) * (self.outgoing @ self.outgoing.T)
        del active  # As large as the activations.
        grams = _damped(for_planes, damping), _damped(table.bent_gram(activations), 1.0)
        self.trades = trades = Trades(self.planes, self.outgoing)
        changes = (table.points @ trades.slopes.T) * (activations[:, trades.owners] > 0)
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
        return self.state.misfit

    def neurons(self) -> Neurons:
        """Their errors are those at which each would cause an equal share of the misfit."""
        squares = 2 * self.state.loss / len(self.planes)
        turns = np.sqrt(self.for_planes.diagonal() / self.spare * squares)
        planes, outgoing = self.planes.astype(np.float64), self.outgoing.astype(np.float64)
        errors, alone = radii(outgoing) * turns, np.zeros(len(planes), dtype=bool)
        rough = Neurons(planes[:, :-1], planes[:, -1], outgoing, errors, alone)
        return with_planes(rough, planes, errors)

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

    def sweep(self, batches: list[ValueSample], go_on: Callable[[float], bool]) -> bool:
        """Step on each batch in turn, while `go_on` allows it for the last one's misfit.

        If this diverges, it returns False and changes nothing.
        """
        rows, least = self.state.rows, self.misfit
        # Random equations converge fastest at this pace, given their number for each unknown.
        pace = _OVER_RELAXATION * len(batches) / (1 + rows.size / batches[0].values.size)
        ends: list[Floats] = []
        brakes, last = np.ones((len(rows), 1), rows.dtype), np.zeros_like(rows)
        while True:
            for batch in batches:
                state = _Iterate(batch, rows)
                if not state.misfit < _DIVERGED * least:
                    return False
                least = min(least, state.misfit)
                move = -pace * brakes * self._preconditioned(brakes * state.gradient)
                # Close neurons are stiffer than foreseen, and undo more than their last move.
                undone = -np.sum(move * last, axis=1) / (np.sum(last**2, axis=1) + 1e-30)
                overshoots = np.maximum(undone / _USUALLY_UNDONE, 1)[:, None]
                brakes, last = np.minimum(_RELEASE * brakes / overshoots**0.5, 1), move / overshoots
                rows = rows + last
            if not go_on(state.misfit):
                break
            ends = [*ends[-1:], rows]
            rows = rows + _MOMENTUM * (rows - ends[0])
        if not (final := _Iterate(self.table, rows)).loss < self.state.loss:
            return False
        self.state, self.history = final, []
        return True

    def step(self) -> None:
        """L-BFGS on all points. A step that does much harm is not taken, and shortens the next."""
        old, shares = self.state, []
        move = -old.gradient
        for step, change, curvature in reversed(self.history):
            shares.append(share := _dot(step, move) / curvature)
            move -= share * change
        move = self.pace * self._preconditioned(move)
        for (step, change, curvature), share in zip(self.history, reversed(shares), strict=True):
            move += (share - _dot(change, move) / curvature) * step
        new = _Iterate(self.table, old.rows + move)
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
