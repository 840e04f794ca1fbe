"""The infinite sum of shifted tanh terms, and its direct evaluation."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netident.activations.identifiable.shifts import Shifts, offsets, rank
from netident.activations.identifiable.target import Target
from netident.arrays import CACHE_ELEMENTS, Floats, row_batches

GAIN = math.log(2) / 2
"""`alpha * beta`, the same for every series: each term's step spans a few shifts."""

WINDOW = math.ceil(19 / GAIN) + 1
"""A term this many shifts away from its argument is within e**-38 of its limit."""

CORE = 32
"""Beyond `|k| = CORE`, the nudges and the shifts' offsets are below 2**-64 of their scale."""

NEIGHBOURS = np.arange(-WINDOW, WINDOW + 1.0)
_EDGES = np.arange(-WINDOW - 0.5, WINDOW + 1)
CORE_INDICES = np.arange(-CORE, CORE + 1.0)
FAR = 1e150
"""Stands in for infinity, and stays finite when it is divided by any allowed spacing."""


@dataclass(frozen=True)
class Series:
    """`rho(-inf) + sum over all k of (increment_k + nudge_k) * step(alpha * (x - s_k))`.

    Here `step(u) = (1 + tanh(u)) / 2`, the increment is the rise of the target `rho` across the
    cell of width `beta` around `beta * k`, and the nudge keeps every coefficient nonzero.
    """

    target: Target
    epsilon: float

    @property
    def alpha(self) -> float:
        return self.target.slope_range * math.log(2) / self.epsilon

    @property
    def beta(self) -> float:
        return self.epsilon / (2 * self.target.slope_range)

    @property
    def shifts(self) -> Shifts:
        return Shifts(period=math.pi / self.alpha, spacing=self.beta)

    @property
    def error_bound(self) -> float:
        """A proved bound on the distance from the target, over the whole line."""
        smoothing = self.target.slope_range * math.log(2) / (2 * self.alpha)
        displacement = (1 / 2 + 1 / math.pi) * self.target.lipschitz * self.beta
        return (smoothing + displacement + self.epsilon / 20) * (1 + 2.0**-48)

    @property
    def slopes(self) -> tuple[float, float]:
        """Bounds on the derivative."""
        # On the even lattice, the steps' slopes add up to 1 within 1e-10. The offsets, which
        # total 1 / (pi - 1), add at most 0.18 * GAIN**2 < 0.022 to that.
        low, high = (1.023 * slope for slope in self.target.slopes)
        nudges = self.alpha * self.epsilon / 40
        return low - nudges * (low < 0), high + nudges

    @property
    def limits(self) -> tuple[float, float]:
        left, right = self.target.limits
        return left, right + float(self.core_nudges.sum())

    def increments(self, k: Floats) -> Floats:
        return self.target(self.beta * (k + 0.5)) - self.target(self.beta * (k - 0.5))

    def nudges(self, k: Floats) -> Floats:
        """`epsilon / 20 * 2**-rank(k)`, with the sign of the increment so as not to cancel it."""
        falls = (self.increments(k) < 0) & (self.target.slopes[0] < 0)
        return np.where(falls, -self.epsilon, self.epsilon) / 20 * 2.0 ** -rank(k)

    def coefficients(self, k: ArrayLike) -> Floats:
        """The `c_k` of `C + sum of c_k * tanh(alpha * (x - s_k))`. Far ones underflow to zero."""
        indices = np.asarray(k, dtype=np.float64)
        return (self.increments(indices) + self.nudges(indices)) / 2

    @property
    def constant(self) -> float:
        """The `C` of `C + sum of c_k * tanh(alpha * (x - s_k))`."""
        return sum(self.limits) / 2

    def __call__(self, x: ArrayLike, order: int = 0) -> NDArray[Any]:
        """The sum, or its first or second derivative, term by term; `x` may be complex."""
        points = np.asarray(x, dtype=np.complex128 if np.iscomplexobj(x) else np.float64)
        flat = points.ravel()
        sums = np.full_like(flat, np.nan)
        (finite,) = np.nonzero(np.isfinite(flat))
        for batch in row_batches(len(finite), 2 * len(NEIGHBOURS), CACHE_ELEMENTS):
            sums[finite[batch]] = self._sum(flat[finite[batch]], order)
        sums[flat == -np.inf], sums[flat == np.inf] = (0, 0) if order else self.limits
        return sums.reshape(points.shape)[()]

    @cached_property
    def core_nudges(self) -> Floats:
        return self.nudges(CORE_INDICES)

    def _sum(self, x: NDArray[Any], order: int) -> NDArray[Any]:
        t = np.clip(x.real, -FAR, FAR) / self.beta
        centre = np.rint(t)
        if np.iscomplexobj(x):
            t = t + 1j * x.imag / self.beta
        levels = self.target(self.beta * (centre[:, None] + _EDGES))
        distances = (t - centre)[:, None] - NEIGHBOURS
        (near,) = np.nonzero(np.abs(centre) <= WINDOW + CORE)
        distances[near] -= offsets(centre[near, None] + NEIGHBOURS)
        terms = _step(distances, order)
        if order == 0:
            # Whole steps up to the centre telescope to one value of the target, so what is
            # summed is small and so is its rounding error.
            terms[:, : WINDOW + 1] -= 1
        sums = np.einsum("ij,ij->i", np.diff(levels), terms)
        nudged = np.where((centre > 0) & (order == 0), self.core_nudges.sum(), np.zeros_like(t))
        core_terms = _step(t[near, None] - CORE_INDICES - offsets(CORE_INDICES), order)
        nudged[near] = np.einsum("j,ij->i", self.core_nudges, core_terms)
        sums += nudged
        return sums * self.alpha**order if order else sums + levels[:, WINDOW + 1]


def _step(distances: NDArray[Any], order: int) -> NDArray[Any]:
    """A derivative of `(1 + tanh(u)) / 2` at `u = GAIN * distances`."""
    tanh = np.tanh(GAIN * distances)
    if order == 0:
        return (1 + tanh) / 2
    return (1 - tanh * tanh) * (0.5 if order == 1 else -tanh)
