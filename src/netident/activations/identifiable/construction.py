"""The activation of Vlačić and Bölcskei's Theorem 1, as an `Activation`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netident.activations.activation import Activation, Line
from netident.activations.continuation import Complexes, Continuation, Rectangle
from netident.activations.definitions import NAMES, named_activation
from netident.activations.identifiable.series import GAIN, WINDOW, Series
from netident.activations.identifiable.shifts import Shifts
from netident.activations.identifiable.table import PolynomialTable
from netident.activations.identifiable.target import (
    OWN_PREFIX,
    Target,
    catalogue_target,
    own_target,
)
from netident.arrays import Floats
from netident.display import Drawable
from netident.errors import InputError

DEFAULT_EPSILON = 1e-3

_EPSILON_RANGE = (1e-12, 1e3)
"""Of the target's size. Below that range rounding would break the bound; above it, it says
nothing."""
_SPACING_RANGE = (1e-100, 1e100)
"""The second derivative divides by the spacing's square, which must stay well within float64."""
_TABLE_TOLERANCE = 2.0**-50
"""Of the target's size: a few roundings, as the sum that the table copies has itself."""
# The lattice leaves a ripple of period beta, and of this relative size, in the derivative.
_RIPPLE = 4 * math.pi**2 / GAIN * math.exp(-(math.pi**2) / GAIN)
# With pieces of this many shifts, every term is within two shifts of a node of the table.
_SHIFTS_PER_PIECE = 24

_SPEC = re.compile(r"identifiable\s*\(\s*(\w+\s*(?:\([^()]*\))?)\s*(?:,\s*(?:epsilon\s*=)?(.+))?\)")
_NOT_PORTABLE = (
    "This identifiable activation was built on a function of your own, which no text can "
    "rebuild, so it cannot be saved in a model file or read from one. Build it on a named "
    "activation, or keep the weights and call identifiable_activation again."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class IdentifiableActivation(Activation, Drawable):
    """An infinite sum of shifted tanh terms. Build one with `identifiable_activation`.

    Attributes:
        series: The sum's constants and coefficients. Calling it adds up the terms directly.
    """

    picture = "activation"

    series: Series

    @property
    def target(self) -> Target:
        return self.series.target

    @property
    def epsilon(self) -> float:
        return self.series.epsilon

    @property
    def error_bound(self) -> float:
        """A proved bound, below `epsilon`, on the distance from the target on the whole line."""
        return self.series.error_bound

    @property
    def shifts(self) -> Shifts:
        return self.series.shifts

    @property
    def spec(self) -> str:
        return f"{self.name}({self.target.spec}, epsilon={self.epsilon!r})"

    @property
    def portable_spec(self) -> str:
        if self.target.own:
            raise InputError(_NOT_PORTABLE)
        return self.spec

    def poles(self, corner: complex, opposite: complex) -> Complexes:
        """Every pole in the closed rectangle with these two corners."""
        return self.shifts.within(Rectangle.between(corner, opposite))

    def sample_points(self) -> Floats:
        """Points over the whole line, dense around the origin and the target's breakpoints."""
        beta = self.series.beta
        outward = np.geomspace(beta, 1e12 * self.target.size / self.target.lipschitz + beta, 20_000)
        around = beta * np.linspace(-2 * WINDOW, 2 * WINDOW, 4_001)
        function = self.target.function
        corners = function.breakpoints if isinstance(function, Activation) else ()
        return np.unique(
            np.concatenate([-outward, outward, around, *(around + c for c in corners)])
        )

    def measured_error(self) -> float:
        """The largest distance from the target seen at `sample_points`."""
        x = self.sample_points()
        return float(np.abs(self.series(x) - self.target(x)).max())

    def __reduce__(self) -> tuple[Callable[..., Activation], tuple[Any, ...]]:
        return _build, (self.target, self.epsilon)


def identifiable_activation(
    rho: str | Callable[[Floats], ArrayLike],
    *,
    epsilon: float = DEFAULT_EPSILON,
    slopes: tuple[float, float] | None = None,
    limits: tuple[float, float] | None = None,
) -> IdentifiableActivation:
    """An activation within `epsilon` of `rho` that makes clone-free layered networks identifiable.

    Two such networks, without dead or constant neurons, compute the same function only if they
    are the same up to the order of their neurons. That holds for the ideal function, an infinite
    sum. Its float64 values are right to rounding, but different networks can agree in every digit.

    Args:
        rho: A bounded activation such as `"clipped_relu"` or `"isru(2)"`, or a function of your
            own on float64 arrays that is continuous and of finite total variation.
        slopes: For your own function, the lowest and highest value of its derivative.
            The error bound is proved from these, and they are only checked on samples.
        limits: For your own function, its limits at minus and plus infinity.
    """
    if isinstance(rho, Activation) and rho.name not in NAMES:
        tails = [tail.intercept for tail in rho.tails]
        target = own_target(rho, slopes or rho.slopes, limits or tails)
    elif callable(rho) and not isinstance(rho, Activation):
        target = own_target(rho, slopes, limits)
    elif slopes is None and limits is None:
        target = catalogue_target(named_activation(rho))
    else:
        raise InputError(f"The slopes and limits of {rho} are known already. Leave them out.")
    return _build(target, _checked_epsilon(epsilon, target))


def identifiable_from_spec(spec: str) -> IdentifiableActivation:
    """Read `identifiable(tanh, epsilon=0.01)`."""
    match = _SPEC.fullmatch(spec)
    if match is None:
        raise InputError(
            f"Cannot read the activation {spec[:80]!r}. Write it as "
            "'identifiable(clipped_relu, epsilon=0.001)'."
        )
    if match[1].startswith(OWN_PREFIX):
        raise InputError(_NOT_PORTABLE)
    target = catalogue_target(named_activation(match[1]))
    return _build(target, _checked_epsilon(match[2] or DEFAULT_EPSILON, target))


def _checked_epsilon(epsilon: float | str, target: Target) -> float:
    low, high = (factor * target.size for factor in _EPSILON_RANGE)
    try:
        number = float(epsilon)
    except (TypeError, ValueError):
        number = math.nan
    if not (number > 0 and low <= number <= high):
        raise InputError(
            f"For this activation, epsilon must be a number from {low:.3g} (below which rounding "
            f"would break the bound) to {high:.3g}, not {epsilon!r}."
        )
    if not _SPACING_RANGE[0] < number / target.slope_range < _SPACING_RANGE[1]:
        raise InputError("This activation is too steep or too flat for float64. Rescale it.")
    return number


def _build(target: Target, epsilon: float) -> IdentifiableActivation:
    # Equal activations share their tables. A user's function need not be hashable.
    return _assemble(target, epsilon) if target.own else _assemble_cached(target, epsilon)


def _assemble(target: Target, epsilon: float) -> IdentifiableActivation:
    series = Series(target, epsilon)
    derivative = partial(series, order=1)
    tolerance = _TABLE_TOLERANCE * (target.size + epsilon)
    # The derivative's table passes over the ripple, which would cost pieces everywhere.
    slope_tolerance = max(tolerance * series.alpha, 2 * _RIPPLE * target.lipschitz)
    # Catalogue functions have no narrow bumps, but a user's may have one anywhere.
    widest = _SHIFTS_PER_PIECE * series.beta if target.own else math.inf

    def width_for_ripple(steepness: Floats) -> Floats:
        heights = _RIPPLE * series.beta / (2 * math.pi) * steepness
        return np.where(heights > tolerance, 2 * series.beta, widest)

    left, right = series.limits
    return IdentifiableActivation(
        name="identifiable",
        parameters=(("epsilon", epsilon),),
        value=PolynomialTable(series, tolerance, width_for_ripple),
        derivative=PolynomialTable(
            derivative, slope_tolerance, lambda steepness: np.full_like(steepness, widest)
        ),
        second_derivative=partial(series, order=2),
        slopes=series.slopes,
        tails=(Line(0.0, left), Line(0.0, right)),
        value_error=8 * tolerance,
        continuation=Continuation(series, derivative, series.shifts),
        identifiable=True,
        series=series,
    )


_assemble_cached = lru_cache(maxsize=32)(_assemble)
