"""What errors are measured against behind a softmax, sigmoid or tanh."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netident.arrays import Floats
from netident.recovery.noise import deviations
from netident.recovery.search import Search

_LEAST_SHARE = 0.1
"""Of the greatest spread. A rare class has about this much where it is not rare."""
_LEAST_LOGIT_SCALE = 2.0
"""With this, a rare class's logit must be as good as that of a class which is often near 1/2."""
_NOISY_SLOPE = 2.0
"""A margin on the noise of a logit, as it shows in the answers. That is measured at a few sites."""
_MAP_ROUNDINGS = 8.0
"""Of an answer: what the exponential, the sum and the division of an output map lose."""


def shared_spread(values: Floats) -> Floats:
    """Each output's standard deviation, but no less than a share of the greatest."""
    spread = deviations(values)
    return np.maximum(spread, _LEAST_SHARE * spread.max() or 1.0)


@dataclass(frozen=True)
class Squashed:
    """The answers at ordinary points, under an output map that saturates.

    A rare class is judged by its own size, or else its logit could be anything.
    """

    search: Search
    slope: Callable[[Floats], Floats]
    values: Floats

    @property
    def deviation(self) -> Floats:
        """Each output's standard deviation, unless it is constant."""
        own = deviations(self.values)
        return np.where(own > 0, own, shared_spread(self.values))

    @property
    def spread(self) -> Floats:
        """What the tolerance is a share of."""
        return np.maximum(self.deviation, self._through_logits(self.values).max(axis=0))

    @property
    def noise_share(self) -> Floats:
        """Of each logit's noise, which shrinks with the answers where they saturate."""
        return np.minimum(_NOISY_SLOPE * self.slope(self.values).max(axis=0), 1.0)

    @property
    def rounding(self) -> Floats:
        """What the map itself may have lost of each output."""
        head, values = self.search.head, self.values
        lost = head.noise(head.undo(values)) * self.slope(values)
        lost = np.minimum(lost, max(self.search.rounding, head.step / 2))
        return _MAP_ROUNDINGS * np.maximum(self.search.rounding * np.abs(values), lost).max(axis=0)

    def spread_at(self, values: Floats) -> Floats:
        """For other answers. Where the map is steeper, it magnifies a logit's error more."""
        steeper = self.slope(values) - self.slope(self.values).max()
        beyond = min(self.search.output_scale.min(), 1.0) * steeper
        return np.maximum(self._through_logits(values), beyond)

    def _through_logits(self, values: Floats) -> Floats:
        """The logits' spread as it shows in these answers, while that is below the least share."""
        return np.minimum(self._logit_scales * self.slope(values), self._least_share)

    @cached_property
    def _logit_scales(self) -> Floats:
        return np.maximum(self.search.head.undo(self.values).std(axis=0), _LEAST_LOGIT_SCALE)

    @cached_property
    def _least_share(self) -> float:
        return float(_LEAST_SHARE * shared_spread(self.values).max())
