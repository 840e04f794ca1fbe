"""The rows that a search fits, and how well a chain does on them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats
from netident.fitting.chain import Chain, Units
from netident.fitting.thresholds import EXACT


@dataclass(frozen=True, eq=False)
class StandardRows:
    """Shuffled rows in standard units.

    Attributes:
        floor: For each output, a residual so small that there is no gain in going below it.
    """

    inputs: Floats
    targets: Floats
    floor: Floats

    @staticmethod
    def of(
        units: Units, inputs: Floats, targets: Floats, noise: ArrayLike | None = None
    ) -> StandardRows:
        stated = 0.0 if noise is None else np.asarray(noise) / units.output_scale
        # Outputs far from zero carry the rounding of their offset.
        rounding = EXACT + 1e-15 * np.abs(units.output_mean) / units.output_scale
        return StandardRows(
            units.inputs(inputs), units.targets(targets), np.maximum(stated, rounding)
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def first(self, count: int) -> StandardRows:
        return StandardRows(self.inputs[:count], self.targets[:count], self.floor)

    def informative(self, chain: Chain, count: int, rng: np.random.Generator) -> StandardRows:
        """A sample that favours rows on which a neuron that is seldom active is so.

        The choice does not look at the targets, so their noise does not bias it.
        """
        if count >= len(self):
            return self
        worth = np.full(len(self), 1 / len(self))
        for g, z in zip(chain.activations, chain.network.trace(self.inputs)[0], strict=False):
            slopes = g.derivative(z) ** 2 + 1e-12
            worth += (slopes / slopes.sum(axis=0)).max(axis=1, initial=0)
        chosen = np.argpartition(rng.exponential(size=len(self)) / worth, count)[:count]
        return StandardRows(self.inputs[chosen], self.targets[chosen], self.floor)

    def misfit(self, chain: Chain) -> Floats:
        """Each output's root mean square residual."""
        return np.sqrt(((chain.network(self.inputs) - self.targets) ** 2).mean(axis=0))

    def variance(self, chain: Chain) -> float:
        """The geometric mean over the outputs of the mean squared residual."""
        return float(np.exp(2 * np.log(np.maximum(self.misfit(chain), self.floor)).mean()))

    def weights(self, chain: Chain) -> Floats:
        """Factors of at most one that even out the noise of the outputs."""
        noise = np.maximum(self.misfit(chain), self.floor)
        return np.maximum(noise.min() / noise, 1e-2)

    def score(self, chain: Chain) -> float:
        """Schwarz's criterion: lower is better, and each parameter must earn its place."""
        count, size = self.targets.size, chain.n_free
        # Dividing by the degrees of freedom keeps a fit through every row from winning.
        freedom = max(count - size, 1) / count
        return count * np.log(self.variance(chain) / freedom) + size * (np.log(count) - 1)

    def explained_by(self, chain: Chain) -> bool:
        return bool((self.misfit(chain) <= self.floor).all())
