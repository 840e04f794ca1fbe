"""A piecewise-linear network on a box, as an integer program for HiGHS.

Solvers work to a tolerance. So every point is replayed on the network, and every bound is
widened by `MARGIN` times the range of the objective.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import Activation
from netident.arrays import Floats
from netident.errors import InputError
from netident.network import INPUT, Box, Network
from netident.network.intervals import Interval
from netident.network.relaxation.tightening import linear_bounds

MARGIN = 1e-5
"""Added to each bound: well above the tolerances within which HiGHS calls a point feasible."""
_SMALLEST_COEFFICIENT = 2e-9
"""HiGHS ignores smaller ones, so they are moved into the bounds of their row."""


class Extremum(NamedTuple):
    """The best point found, the objective there, and an upper bound over the whole box."""

    point: Floats | None
    value: float
    bound: float


class _LinearExpression(NamedTuple):
    """`matrix @ variables + constant`, in the variables that existed when it was made."""

    matrix: Floats
    constant: Floats

    def widened(self, count: int) -> Floats:
        return np.pad(self.matrix, ((0, 0), (0, count - self.matrix.shape[1])))


@dataclass
class _Constraints:
    """Rows `low <= matrix @ variables <= high` on variables that all run from 0 to 1."""

    integer: list[bool] = field(default_factory=list)
    rows: list[tuple[Floats, Floats, Floats]] = field(default_factory=list)

    def variables(self, count: int, *, integer: bool = False) -> slice:
        self.integer += [integer] * count
        return slice(len(self.integer) - count, len(self.integer))


class IntegerProgram:
    """Maximises linear functions of one layer. The network's head is ignored.

    Args:
        bounds: Sound bounds on every layer's preactivations. Tighter ones solve faster.
    """

    def __init__(
        self, network: Network, box: Box, bounds: Sequence[Interval] | None = None
    ) -> None:
        self.network, self.box = network, box
        self.bounds = linear_bounds(network, box) if bounds is None else bounds
        self._model = _Constraints([False] * network.n_inputs)
        self._values = {INPUT: _LinearExpression(np.diag(box.high - box.low), box.low)}
        self._rows_until = {INPUT: 0}

    def _preactivation(self, index: int) -> _LinearExpression:
        for earlier in range(len(self._values) - 1, index):
            self._encode(earlier)
        layer = self.network.layers[index]
        count = self._values[index - 1].matrix.shape[1]
        matrix, constant = np.zeros((layer.width, count)), layer.bias
        for source, block in layer.weights.items():
            matrix += block @ self._values[source].widened(count)
            constant = constant + block @ self._values[source].constant
        return _LinearExpression(matrix, constant)

    def _encode(self, index: int) -> None:
        """Write the activation as a line plus one ReLU for each breakpoint."""
        layer, bounds = self.network.layers[index], self.bounds[index]
        if not layer.activation.piecewise_linear:
            raise InputError(f"Layer {layer.name!r} is {layer.activation}, not piecewise linear.")
        if not np.isfinite(bounds).all():
            raise InputError(f"The values of layer {layer.name!r} overflow on this box.")
        z = self._preactivation(index)
        slope, intercept = layer.activation.tails[0]
        value = _LinearExpression(slope * z.matrix, slope * z.constant + intercept)
        for point, bend in _bends(layer.activation):
            shifted = Interval(bounds.low - point, bounds.high - point)
            ramp = self._relu(_LinearExpression(z.matrix, z.constant - point), shifted)
            matrix = value.widened(ramp.matrix.shape[1]) + bend * ramp.matrix
            value = _LinearExpression(matrix, value.constant + bend * ramp.constant)
        self._values[index], self._rows_until[index] = value, len(self._model.rows)

    def _relu(self, z: _LinearExpression, bounds: Interval) -> _LinearExpression:
        unstable = np.flatnonzero((bounds.low < 0) & (bounds.high > 0))
        ramps = self._model.variables(len(unstable))
        switches = self._model.variables(len(unstable), integer=True)
        low, high = bounds.low[unstable], bounds.high[unstable]
        matrix, span = z.widened(switches.stop), high - low

        # With r = high * ramp: 0 <= r - z <= -low * (1 - switch), and ramp <= switch.
        excess, start = -matrix[unstable] / span[:, None], z.constant[unstable] / span
        excess[:, ramps] = np.diag(high / span)
        capped, gate = excess.copy(), np.zeros_like(excess)
        capped[:, switches] = np.diag(-low / span)
        gate[:, ramps], gate[:, switches] = np.eye(len(low)), -np.eye(len(low))
        free = np.full(len(low), np.inf)
        self._model.rows += [
            (excess, start, free),
            (capped, -free, start - low / span),
            (gate, -free, np.zeros(len(low))),
        ]
        on = bounds.low >= 0
        matrix *= on[:, None]
        matrix[unstable, ramps] = np.diag(high)
        return _LinearExpression(matrix, z.constant * on)

    def maximise(
        self,
        layer: int,
        coefficients: ArrayLike,
        *,
        seconds: float,
        level: float | None = None,
        nodes: int | None = None,
        activated: bool = False,
    ) -> Extremum:
        """Maximise `coefficients @ preactivations[layer]`, or the layer's values if `activated`.

        Args:
            level: Stop at a point above this, or once there is proved to be none.
            nodes: A limit on branching that, unlike `seconds`, gives the same answer every time.
        """
        layer %= len(self.network.layers)
        weights = np.asarray(coefficients, dtype=np.float64)
        form = self._preactivation(layer)
        if activated:
            if layer not in self._values:
                self._encode(layer)
            form = self._values[layer]
        costs, offset = weights @ form.matrix, float(weights @ form.constant)
        scale = float(np.abs(costs).sum()) + 1e-9 * abs(offset) or 1.0
        goal = None if level is None else (level - offset) / scale
        rows = self._model.rows[: self._rows_until[layer if activated else layer - 1]]
        solution, bound = _solve(rows, self._model.integer, costs / scale, goal, seconds, nodes)
        bound = level if level is not None and bound == goal else offset + scale * bound
        if solution is None:
            return Extremum(None, -np.inf, bound)
        box = self.box
        point = box.clip(box.low + (box.high - box.low) * solution[: len(box.low)])
        value = float(weights @ self.network.trace(point[None])[activated][layer][0])
        # A bound that the replay contradicts shows that the solver went wrong.
        return Extremum(point, value, bound if value <= bound else np.inf)


def _bends(activation: Activation) -> list[tuple[float, float]]:
    """Each breakpoint, with the change of slope there."""
    points = np.array(activation.breakpoints)
    inner = activation.derivative(points[:-1] / 2 + points[1:] / 2)
    slopes = [activation.tails[0].slope, *inner, activation.tails[1].slope]
    return list(zip(points.tolist(), np.diff(slopes).tolist(), strict=False))


def _solve(
    rows: Sequence[tuple[Floats, Floats, Floats]],
    integer: Sequence[bool],
    costs: Floats,
    goal: float | None,
    seconds: float,
    nodes: int | None,
) -> tuple[Floats | None, float]:
    """A good point, and an upper bound with its margin."""
    import highspy

    count = len(costs)
    if goal is not None:
        rows = [*rows, (costs[None], np.array([goal - MARGIN]), np.array([np.inf]))]
    solver: Any = highspy.Highs()
    solver.silent()
    solver.addCols(count, -costs, np.zeros(count), np.ones(count), 0, [], [], [])
    switches = np.flatnonzero(integer[:count]).astype(np.int32)
    solver.changeColsIntegrality(len(switches), switches, np.ones(len(switches), dtype=np.uint8))
    for matrix, low, high in rows:
        kept = np.abs(matrix) >= _SMALLEST_COEFFICIENT
        lost = np.abs(matrix * ~kept).sum(axis=1)
        starts, columns = np.cumsum(kept.sum(axis=1)) - kept.sum(axis=1), np.nonzero(kept)[1]
        solver.addRows(
            len(low), low - lost, high + lost, len(columns), starts, columns, matrix[kept]
        )
    options = {"time_limit": max(float(seconds), 1e-3), "mip_rel_gap": 0.0}
    if nodes is not None:
        options["mip_max_nodes"] = nodes
    if goal is not None and len(switches):
        options["objective_target"] = -(goal + MARGIN)
    for name, value in options.items():
        solver.setOptionValue(name, value)
    solver.run()

    status, info, statuses = solver.getModelStatus(), solver.getInfo(), highspy.HighsModelStatus
    if status == statuses.kInfeasible:
        return None, np.inf if goal is None else goal
    found = info.primal_solution_status == highspy.SolutionStatus.kSolutionStatusFeasible
    solution = np.array(solver.getSolution().col_value) if found else None
    stopped = (statuses.kTimeLimit, statuses.kSolutionLimit, statuses.kObjectiveTarget)
    if len(switches) and status in (statuses.kOptimal, *stopped):
        bound = -info.mip_dual_bound
    else:
        bound = -info.objective_function_value if status == statuses.kOptimal else np.inf
    return solution, max(bound + MARGIN, -np.inf if goal is None else goal)
