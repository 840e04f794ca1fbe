"""Levenberg-Marquardt steps, each followed by quasi-Newton steps that reuse its factorisation."""

import math
import time
from dataclasses import dataclass

from netident.fitting.chain import Chain
from netident.fitting.objective import PenalisedLoss, Point
from netident.numerics.device import Array, Solver

WORK_UNIT = 1e11
"""The multiplications that an effort of one allows: about a second on one core."""

_ROUNDING_LOSS, _NEGLIGIBLE = 1e-30, 1e-6
"""A descent ends at the square of float64's rounding, or when a step gains only this share."""
_LEAST_DAMPING, _MOST_DAMPING = 1e-16, 1e2
"""Less is lost in rounding. More leaves only a short gradient step, and is slow to come back
from."""
# Above this damping the rounding of a float32 matrix does no harm. Gradients stay in float64.
_FLOAT32_DAMPING = 3e-6
_CORRECTIONS, _FOLLOW_UPS = 3, 8
"""Further steps on one factorisation, which costs far more than they do."""
# Shares of a step to try, and what accepting each does to the damping.
_BACKTRACKING = ((1.0, 0.25), (0.4, 1.5), (0.15, 3.0))


def effort_share(n_columns: int) -> float:
    """Few inputs and outputs converge sooner, if they converge at all."""
    return min(max((n_columns / 11) ** 2, 0.25), 1.0)


@dataclass
class Descent:
    """The state that carries over from one run of steps to the next.

    Attributes:
        work: Multiplications left to spend. It bounds a search alike on every machine.
        deadline: On the clock of `time.time`. After it no step is taken, and no work is left.
        converged: Whether the last run stopped for want of progress.
    """

    work: float
    deadline: float = math.inf
    damping: float = 1e-3
    converged: bool = False

    def run(
        self,
        objective: PenalisedLoss,
        steps: int,
        least_gain: float = 0.0,
        least_share: float = 0.0,
    ) -> Chain:
        """Take up to `steps` steps, until two in a row gain too little, or too small a share."""
        point, idle = objective.start(), 0
        for _ in range(steps):
            if time.time() > self.deadline:
                self.work = -math.inf
                break
            self.work -= objective.step_cost()
            before = point.loss
            point = self._step(objective, point)
            slow = before - point.loss < least_gain + least_share * point.misfit
            idle = idle + 1 if slow else 0
            self.converged = (
                idle >= 2
                or point.loss == before
                or point.loss < _ROUNDING_LOSS * objective.n_outputs
            )
            # A fall this steep is worth seeing to its end, which is near.
            if self.converged or (self.work < 0 and point.loss > before / 4):
                break
        return objective.chain_at(point)

    def _step(self, objective: PenalisedLoss, point: Point) -> Point:
        xp, gradient = objective.xp, objective.gradient(point)
        self.damping = min(max(self.damping, _LEAST_DAMPING), _MOST_DAMPING)
        dtype = (
            xp.float32 if self.damping + objective.penalty / 5 > _FLOAT32_DAMPING else xp.float64
        )
        curvature = objective.curvature(point, dtype)
        # Even damping would freeze saturated neurons. Under a penalty it is what calms new ones.
        scales = xp.astype(xp.linalg.diagonal(curvature), xp.float64) + 1e-16
        scales = xp.ones_like(scales) if objective.penalty else xp.sqrt(scales)
        for attempt in range(7):
            damping = self.damping * scales
            if solver := objective.device.factor(curvature, point.stiffness + damping):
                solve = _in_float64(xp, solver, dtype)
                step = -solve(gradient)
                for share, damping_factor in _BACKTRACKING:
                    trial = _along_the_valley(objective, point, step, share, solve, damping)
                    if trial.loss < point.loss:
                        self.damping *= damping_factor
                        return _follow_up(objective, point, trial, gradient, solve)
            self.damping *= 5 * 2**attempt
        return point


def _along_the_valley(
    objective: PenalisedLoss, point: Point, step: Array, share: float, solve: Solver, damping: Array
) -> Point:
    """Take `step`, and correct it for the bend of the valley that it runs along.

    The corrections bring the residuals back to what the tangent model promised.
    """
    trial = objective.at(point.vector + share * step)
    for _ in range(_CORRECTIONS):
        if trial.loss < point.loss:
            break
        moved = trial.vector - point.vector
        slope = objective.gradient(point._replace(residuals=trial.residuals, vector=trial.vector))
        corrected = objective.at(trial.vector - solve(slope + damping * moved) - (1 - share) * step)
        if not corrected.loss < trial.loss:
            break
        trial = corrected
    return trial


def _in_float64(xp: Array, solver: Solver, dtype: object) -> Solver:
    return lambda vector: xp.astype(solver(xp.astype(vector, dtype)), xp.float64)


def _backtrack(objective: PenalisedLoss, point: Point, step: Array) -> Point | None:
    for share, _ in _BACKTRACKING:
        trial = objective.at(point.vector + share * step)
        if trial.loss < point.loss:
            return trial
    return None


def _follow_up(
    objective: PenalisedLoss, previous: Point, point: Point, gradient: Array, solve: Solver
) -> Point:
    """L-BFGS from `point`, preconditioned by `solve`. A step costs two passes over the rows."""
    history: list[tuple[Array, Array, float]] = []
    for _ in range(_FOLLOW_UPS):
        move, change = point.vector - previous.vector, -gradient
        gradient = objective.gradient(point)
        change = change + gradient
        if (bend := float(move @ change)) > 0:
            history.append((move, change, bend))
        direction, shares = gradient, []
        for move, change, bend in reversed(history):
            shares.append((move @ direction) / bend)
            direction = direction - shares[-1] * change
        direction = solve(direction)
        for move, change, bend in history:
            direction = direction + (shares.pop() - (change @ direction) / bend) * move
        found = _backtrack(objective, point, -direction)
        if found is None:
            break
        previous, point = point, found
        if previous.loss - point.loss < _NEGLIGIBLE * point.loss:
            break
    return point
