"""Moving a network along its slack, as far as the points allow.

Each step is the best one for the linearised problem: no output on the points changes, and no point
crosses a kink. For one ReLU layer with one output that problem is exact. Otherwise Newton's method
leads back to the outputs. It also lets later steps carry points across kinks.
"""

from contextlib import suppress

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.network.parameters import flatten, unflatten
from netident.oracle.counting import OutOfTime
from netident.parallel import Progress
from netident.probing.twins.constraints import KinkConstraints
from netident.probing.twins.gaps import Task, TwinCandidate
from netident.probing.twins.slack import Slack

_MAX_WORK, _MAX_SMOOTH_WORK = 4e10, 9e10
"""Operations for factoring. On a smooth network even the first step needs several rounds."""
_FEWEST_FACTORINGS, _MOST_FACTORINGS = 3, 150
"""Whatever the budget: a large network gets some steps, and a small one ends soon."""
_MAX_STEPS, _NEWTON_STEPS = 24, 12
"""Guards against endless loops. A step that Newton's method does not restore is shortened."""
_SHARES = (1.0, 0.3, 0.1, 0.02, 2e-3, 1e-4, 1e-6)
"""Of a move, tried in turn. Curved outputs may allow only a very short one."""
_UNCONSTRAINED_SHARES = (1.0, 0.25, 0.05)
"""Of the way already come."""
_LEAST_GAIN = 1.05
"""A gap that grows by less is not worth another factoring."""
_FIRST_AIMS = 3
"""Inputs at which a gap is tried for. Each costs a search along its own move."""
MAX_MOVE = 4.0
"""Times the norm of the weights: the limit where the points set none."""


class Stretcher:
    """Searches for a twin of the same shape, within a fixed amount of work."""

    def __init__(self, task: Task, slack: Slack, progress: Progress) -> None:
        self.task, self.slack, self.progress = task, slack, progress
        self.unknowns = slack.unknowns
        self.has_kinks = any(layer.activation.piecewise_linear for layer in task.network.hidden)
        affordable = (_MAX_WORK if self.has_kinks else _MAX_SMOOTH_WORK) // slack.work
        self.factorings_left = np.clip(affordable, _FEWEST_FACTORINGS, _MOST_FACTORINGS)
        self.origin = flatten(task.network)
        self.size = float(np.linalg.norm(self.origin)) or 1.0
        self._best: TwinCandidate | None = None

    def run(self) -> TwinCandidate | None:
        with suppress(OutOfTime):
            best, slack = self._climb(None, self.slack, constrained=True)
            if self.has_kinks:
                self._climb(best, slack, constrained=False)
        return self._best

    def _climb(
        self, best: TwinCandidate | None, slack: Slack, *, constrained: bool
    ) -> tuple[TwinCandidate | None, Slack]:
        """Step while the gap grows. Unless `constrained`, points may cross kinks."""
        shares: tuple[float, ...] = _SHARES
        if best and not constrained:
            travelled = np.linalg.norm(flatten(best.network) - self.origin) / (MAX_MOVE * self.size)
            shares = tuple(share * float(travelled) for share in _UNCONSTRAINED_SHARES)
        for _ in range(_MAX_STEPS):
            if best and slack.network is not best.network:
                refactored = slack.reused_for(best.network) or self._factor(best.network)
                if refactored is None:
                    break
                slack = refactored
            move = self._best_move(slack, best, constrained=constrained)
            if move is None:
                break
            found, shares = self._advance(slack, move, best, shares)
            if found is None:
                break
            previous, best, self._best = best, found, found
            if previous and best.gap < _LEAST_GAIN * previous.gap:
                break
        if best:
            self.progress(f"Found a twin that differs by {best.gap:.3g}")
        return best, slack

    def _factor(self, network: Network) -> Slack | None:
        if self.factorings_left <= 0:
            return None
        self.factorings_left -= 1
        return Slack(network, self.task.points, self.unknowns, self.task.deadline)

    def _moved(self, network: Network, move: Floats) -> Network:
        if self.task.out_of_time:
            raise OutOfTime
        return unflatten(network, flatten(network) + self.unknowns.embed(move))

    def _best_move(
        self, slack: Slack, best: TwinCandidate | None, *, constrained: bool
    ) -> Floats | None:
        """The move that widens the gap at `best.witness`, or at first the best of a few aims."""
        task, network = self.task, slack.network
        room = MAX_MOVE * self.size - np.linalg.norm(flatten(network) - self.origin)
        if not slack.freedom or room < 0.01 * self.size:
            return None
        places = task.trial_inputs(network) if best is None else best.witness[None]
        if best is None:
            differences = task.rng.normal(size=(len(places), network.n_outputs))
        else:
            differences = network(places) - task.network(places)
            differences[np.abs(differences) < np.abs(differences).max()] = 0
        gradients = self.unknowns.gradients(network, places, differences)
        aims = slack.free_part(gradients)
        gains = np.linalg.norm(aims, axis=1)
        # Such a free part is what rounding left of none.
        gains[gains < 1e-9 * np.linalg.norm(gradients, axis=1)] = 0
        chosen = [row for row in np.argsort(-gains)[:_FIRST_AIMS] if gains[row] > 0]
        signs = (1, -1) if best is None else (1,)
        wishes = [sign * room * aims[row] / gains[row] for row in chosen for sign in signs]
        constraints = KinkConstraints(slack, task.rng, aims[chosen], task.deadline)
        moves = [constraints.nearest(wish) if constrained else wish for wish in wishes]
        if len(moves) <= 1:
            return next(iter(moves), None)
        return max(moves, key=lambda move: task.widest_gap(self._moved(network, move), places).gap)

    def _advance(
        self, slack: Slack, move: Floats, best: TwinCandidate | None, shares: tuple[float, ...]
    ) -> tuple[TwinCandidate | None, tuple[float, ...]]:
        """The longest share of `move` that gives a better twin, and the shares to try next."""
        for position, share in enumerate(shares):
            network = self._restore(slack, self._moved(slack.network, share * move))
            if network is None:
                continue
            found = self.task.widest_gap(network, *([] if best is None else [best.witness]))
            if found.gap > (best.gap if best else 0) and self.task.is_twin(found):
                return found, shares[position:]
        return None, shares

    def _restore(self, slack: Slack, network: Network) -> Network | None:
        """Newton's method back to the outputs, factoring afresh only when progress slows."""
        task, misfit, fresh = self.task, self.task.misfit(network), False
        for _ in range(_NEWTON_STEPS):
            # Aim well inside the tolerance, since the next step starts from here.
            if misfit <= 0.25 or not np.isfinite(misfit):
                break
            move = slack.move_for(task.outputs - network(task.points))
            sane = np.linalg.norm(move) < MAX_MOVE * self.size
            corrected = self._moved(network, move) if sane else network
            gain = misfit / max(task.misfit(corrected), 1e-9)
            if gain > 1:
                network, misfit = corrected, task.misfit(corrected)
            # A chord step that fails outright shows a step too long to be worth a factoring.
            if gain < (1.5 if fresh else 0.01) or not sane:
                break
            fresh = gain < 30 and misfit > 1
            if fresh:
                refactored = self._factor(network)
                if refactored is None:
                    break
                slack = refactored
        return network if misfit <= 1 else None
