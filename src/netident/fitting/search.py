"""Grow, fit, prune: finding a chain's widths and weights from rows.

Each stage adds neurons and fits under a penalty that empties the spare ones. Lifting the penalty
then shows how well the survivors do. The next stage lowers it, so that weaker neurons survive,
until the rows are explained or the penalty is as low as their noise allows.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.fitting import surgery
from netident.fitting.chain import Chain
from netident.fitting.descent import Descent
from netident.fitting.objective import PenalisedLoss
from netident.fitting.residuals import pattern_score
from netident.fitting.rows import StandardRows
from netident.fitting.thresholds import CRAMPED_VALUES, EXACT, PATTERN_LIMIT
from netident.numerics.device import Device
from netident.parallel import Progress, silent

MAX_PARAMETERS = 8_000
"""Each step factors a square matrix of this side, which takes 512 MB."""

_FIRST_WIDTH, _GROWTH, _LEAST_GROWTH = 16, 0.7, 6
"""Spare neurons help descent past local minima, and the penalty removes them again."""
# A higher first penalty starves deep layers, and the first layer then imitates them.
_FIRST_PENALTY, _PENALTY_DROP = 1e-5, 6
_MAX_STAGES, _ROUNDS = 40, 25
"""Guards against endless loops. The budget of work, or a lack of gain, is meant to end a search."""
_LEAST_ROWS = 1_500
"""Early stages only seek the layout, and a step's work grows with the rows."""
# No refit makes up for a neuron whose removal leaves this much variance.
_PLAINLY_MISSED = 1e-4
# A refit that gets this close may only have been cut short.
_NEARLY_SPARE = 1e-10
# In Schwarz's criterion. A smaller gain is what more steps on the same neurons would bring.
_LEAST_GAIN = 2.0


class StageStart(NamedTuple):
    """Where a stage starts.

    Attributes:
        n_rows: The rows to use at least. More are used only once their noise is what limits.
        variance: Of the residuals that the last stage left.
        roomy: Whether the last stage had neurons to spare in every layer.
        at_noise: Whether its penalty was as low as those residuals allow.
    """

    chain: Chain
    penalty: float
    n_rows: int = _LEAST_ROWS
    variance: float = np.inf
    roomy: bool = False
    at_noise: bool = False


@dataclass
class GrowFitPrune:
    """One search from one random start, within `descent.work`.

    Attributes:
        best: The best chain so far, for a caller who interrupts the search.
    """

    rows: StandardRows
    descent: Descent
    rng: np.random.Generator
    device: Device = field(default_factory=Device)
    progress: Progress = silent
    best: Chain | None = None

    def run(self, activation: Activation, depth: int, start: Chain | None = None) -> Chain:
        sizes = self.rows.inputs.shape[1], self.rows.targets.shape[1]
        if not depth:
            return self.polish(surgery.empty_chain(*sizes, activation, 0), self.rows)
        if start is None:
            best = None
            stage = StageStart(surgery.empty_chain(*sizes, activation, depth), _FIRST_PENALTY)
        else:
            best = self.trim(self.polish(start, self.rows, hasty=True), self.rows)
            stage = StageStart(best, min(_FIRST_PENALTY, self.rows.variance(best) / 10), roomy=True)
        # Stages without gain. Those that could still use more rows or less penalty count half.
        idle = 0.0
        for _ in range(_MAX_STAGES):
            if best and (self.rows.explained_by(best) or idle >= 2 or self.descent.work < 0):
                break
            found, stage, done = self._advance(stage)
            if best is None or self.rows.score(found) < self.rows.score(best) - _LEAST_GAIN:
                best = self.best = found
                idle = 0
            else:
                idle += 1 if stage.at_noise and stage.n_rows >= len(self.rows) else 0.5
            if done:
                break
        assert best
        if not (self.rows.misfit(best) < EXACT).all():
            best = self.polish(best, self.rows)
        return best if self.descent.work < 0 else self.trim(best, self.rows, thorough=True)

    def extend(self, start: Chain) -> Chain:
        """Refit what fewer rows gave, and add neurons while all the rows show that they help."""
        rows = self.rows
        best = self.best = self.trim(self.polish(start, rows), rows)
        while not rows.explained_by(best) and self.descent.work >= 0:
            penalty = self._noise_penalty(best, rows.variance(best), len(rows))
            found, _, _ = self._advance(StageStart(best, penalty, len(rows), roomy=True))
            if rows.score(found) >= rows.score(best) - _LEAST_GAIN:
                break
            best = self.best = self.polish(found, rows)
        return best if self.descent.work < 0 else self.trim(best, rows, thorough=True)

    def _advance(self, stage: StageStart) -> tuple[Chain, StageStart, bool]:
        """One stage: what it found, where the next starts, and whether only noise is left."""
        grown = self._grow(stage)
        n_rows = max(
            stage.n_rows, grown.size, CRAMPED_VALUES * grown.size // self.rows.targets.shape[1]
        )
        rows = self.rows.informative(stage.chain, n_rows, self.rng)
        chain = self._sparsify(grown, rows, stage.penalty)
        roomy = all(a - b >= 2 for a, b in zip(grown.widths, chain.widths, strict=True))
        found = self.polish(chain, rows, 30 if roomy else 2, hasty=True)
        if roomy:
            found = self._reorient(found, rows)
        variance = rows.variance(found)
        # A fall this steep means that the penalty was all that kept the fit from the rows.
        collapsed = variance < rows.variance(chain) / 30
        at_noise = stage.penalty < 2 * self._noise_penalty(found, variance, n_rows)
        if collapsed or at_noise:
            found = chain = self.trim(found, rows)
        self.progress(f"{found.network}: residual {rows.variance(found) ** 0.5:.1e}")

        if at_noise and variance > stage.variance / 2:
            n_rows *= 4
        penalty = min(stage.penalty / (_PENALTY_DROP if roomy else 1), variance / 10)
        penalty = max(penalty, self._noise_penalty(found, variance, n_rows))
        following = StageStart(chain, penalty, n_rows, variance, roomy, at_noise)
        return found, following, collapsed and self._is_noise(found)

    def polish(
        self, chain: Chain, rows: StandardRows, steps: int = 100, hasty: bool = False
    ) -> Chain:
        """Least squares with no penalty, and with each output weighted by its own noise."""
        weights, last = rows.weights(chain), len(chain.widths)
        weighted = chain.with_matrices(last, chain.matrices[-1] * weights[:, None])
        self.descent.damping = min(rows.variance(chain), 1e-3)
        objective = PenalisedLoss(weighted, rows.inputs, rows.targets * weights, 0.0, self.device)
        fitted = self.descent.run(
            objective, steps, least_share=0.1 if hasty else 1 / rows.targets.size
        )
        return fitted.with_matrices(last, fitted.matrices[-1] / weights[:, None])

    def trim(self, chain: Chain, rows: StandardRows, thorough: bool = False) -> Chain:
        """Remove neurons for as long as a refit shows that they did not earn their place."""
        for layer in range(len(chain.widths)):
            rank = 0
            while rank < min(3 if thorough else 1, chain.widths[layer] - 1):
                smaller = surgery.without_weakest(chain, layer, rows.inputs, rank)
                tolerable = 100 * rows.variance(chain)
                if rows.variance(smaller) > tolerable + _PLAINLY_MISSED:
                    break
                smaller = self.polish(smaller, rows, hasty=True)
                near_miss = thorough and rows.variance(smaller) < tolerable + _NEARLY_SPARE
                if near_miss:
                    smaller = self.polish(smaller, rows)
                if rows.score(smaller) < rows.score(chain):
                    chain, rank = smaller, 0
                elif near_miss:
                    rank += 1
                else:
                    break
        return chain

    def _reorient(self, chain: Chain, rows: StandardRows) -> Chain:
        for layer, activation in enumerate(chain.activations):
            if activation.reflection and activation.reflection.slope:
                # The first allowance suits residuals that are misfit, and the second noise.
                for share in (3.0, 30 * chain.matrices[layer].shape[1] / len(rows)):
                    allowance = share * rows.variance(chain) + 1e-10
                    turned = surgery.reoriented(chain, layer, rows.inputs, allowance)
                    chain = min(chain, self.polish(turned, rows, hasty=True), key=rows.score)
        return chain

    def _grow(self, stage: StageStart) -> Chain:
        """Add neurons, but fewer where the parameters would outnumber the values."""
        limit = min(MAX_PARAMETERS, 0.8 * self.rows.targets.size)
        chain, growth = stage.chain, _GROWTH / 2 if stage.roomy else _GROWTH
        wanted = [max(_LEAST_GROWTH, growth * w) if w else _FIRST_WIDTH for w in chain.widths]
        strength, least = min(0.15, 40 * stage.penalty**0.5), 0 if any(chain.widths) else 1
        for share in 0.7 ** np.arange(16):
            counts = [max(int(share * n), least) for n in wanted]
            grown = surgery.grow(chain, counts, strength, self.rng)
            if grown.size <= limit:
                break
        return grown

    def _sparsify(self, chain: Chain, rows: StandardRows, penalty: float) -> Chain:
        self.descent.damping = max(30 * penalty, 1e-9)
        for _ in range(_ROUNDS):
            objective = PenalisedLoss(chain, rows.inputs, rows.targets, penalty, self.device)
            fitted = self.descent.run(objective, 2, least_gain=0.02 * penalty, least_share=0.01)
            chain = surgery.prune(fitted, rows.inputs, penalty)
            if (self.descent.converged and chain.size == fitted.size) or self.descent.work < 0:
                break
        return chain

    def _noise_penalty(self, chain: Chain, variance: float, n_rows: int) -> float:
        """The penalty below which neurons would live on the residuals if those were noise."""
        n_rows = min(n_rows, len(self.rows))
        freedom = max(n_rows - chain.size / self.rows.targets.shape[1], 0.1 * n_rows)
        return (chain.matrices[0].shape[1] + 1) * variance / freedom

    def _is_noise(self, chain: Chain) -> bool:
        rows = self.rows
        return rows.explained_by(chain) or (
            pattern_score(chain.network, rows.inputs, rows.targets, rows.weights(chain), self.rng)
            < PATTERN_LIMIT
        )
