"""The function to approximate, checked against the hypotheses of the theorem."""

import math
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netident.activations.activation import Activation
from netident.activations.definitions import NAMES, named_activation
from netident.arrays import Floats
from netident.errors import InputError

OWN_PREFIX = "own_function_"
_FAR, _SETTLED = 1e14, 1e-3
"""From there on a function must be this near its limit, as a share of its range. That only catches
a limit that is plainly wrong, since some functions settle slowly."""


@dataclass(frozen=True)
class Target:
    """A continuous function of finite total variation, with bounded slopes.

    Attributes:
        spec: A catalogue activation's spec. For a user's function, a label that no other has.
        slopes: Bounds on the derivative, which hold zero between them.
        limits: The values approached far to the left and far to the right.
        size: The scale of its rounding errors: as a rule, its largest absolute value.
    """

    spec: str
    function: Callable[[Floats], ArrayLike]
    slopes: tuple[float, float]
    limits: tuple[float, float]
    size: float

    @property
    def own(self) -> bool:
        return self.spec.startswith(OWN_PREFIX)

    @property
    def lipschitz(self) -> float:
        return max(-self.slopes[0], self.slopes[1])

    @property
    def slope_range(self) -> float:
        return self.slopes[1] - self.slopes[0]

    def __call__(self, x: Floats) -> Floats:
        return _evaluate(self.function, x)


def catalogue_target(activation: Activation) -> Target:
    if not activation.is_step:
        bounded = ", ".join(name for name in NAMES if named_activation(name).is_step)
        raise InputError(
            f"{activation.spec} is unbounded, so its derivative is not integrable, and no sum "
            "of tanh terms with summable coefficients stays near it on the whole line. "
            f"Bounded choices: {bounded}."
        )
    left, right = (tail.intercept for tail in activation.tails)
    size = max(abs(left), abs(right))
    return Target(activation.spec, activation, activation.slopes, (left, right), size)


def own_target(function: Callable[[Floats], ArrayLike], slopes: Any, limits: Any) -> Target:
    """A user's function. Samples can contradict its stated constants, but never confirm them."""
    (low, high), (left, right) = _pair(slopes, "slopes"), _pair(limits, "limits")
    if not (low <= 0 <= high and low < high):
        raise InputError(
            f"The slopes ({low}, {high}) cannot bound the derivative of a bounded function "
            "that varies. Give (lowest, highest), with lowest <= 0 <= highest."
        )
    outward = np.concatenate([np.linspace(0, 20, 20_001)[1:-1], np.geomspace(20, 1e15, 20_000)])
    outward = np.concatenate([np.geomspace(1e-12, 9e-4, 2_000), outward])
    x = np.concatenate([-outward[::-1], [0.0], outward])
    with np.errstate(all="ignore"):
        y = _evaluate(function, x)
    _check_limits(x, y, left, right)
    # Where it is steep far from zero, rounding the argument costs more than rounding the value.
    size = float(max(np.abs(y).max(), np.abs(x[1:] * np.diff(y) / np.diff(x)).max()))
    _check_slopes(x, y, low, high, slack=2.0**-48 * size)
    return Target(OWN_PREFIX + uuid.uuid4().hex, function, (low, high), (left, right), size)


def _pair(values: Any, name: str) -> tuple[float, float]:
    try:
        first, second = map(float, values)
    except (TypeError, ValueError):
        first = second = math.nan
    if not (math.isfinite(first) and math.isfinite(second)):
        raise InputError(
            f"A function of your own needs {name}, two finite numbers, not {values!r}. State "
            "slopes=(lowest, highest) of its derivative and limits=(at -inf, at +inf)."
        )
    return first, second


def _evaluate(function: Callable[[Floats], ArrayLike], x: Floats) -> Floats:
    try:
        y = np.asarray(function(x.flatten()))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The function failed on a NumPy array ({error}). Wrap it in numpy.vectorize "
            "if it takes one number at a time."
        ) from error
    if y.shape != (x.size,) or y.dtype != np.float64:
        raise InputError(
            f"The function must return one float64 for each argument, but for {x.size} "
            f"arguments it gave {y.dtype} values of shape {y.shape}."
        )
    if not np.isfinite(y).all():
        raise InputError(
            f"The function is not finite at {x.flat[np.argmin(np.isfinite(y))]:.6g}. It must "
            "be bounded, and written so that it does not overflow."
        )
    return y.reshape(x.shape)


def _check_limits(x: Floats, y: Floats, left: float, right: float) -> None:
    gaps = np.abs(y - np.where(x < 0, left, right)) * (np.abs(x) > _FAR)
    worst = np.argmax(gaps)
    if gaps[worst] > _SETTLED * np.ptp(y):
        raise InputError(
            f"The function is {y[worst]:.6g} at {x[worst]:.3g}, so it does not settle at the "
            f"limits ({left}, {right}). The theorem needs a finite total variation, which "
            "rules out unbounded and periodic functions."
        )


def _check_slopes(x: Floats, y: Floats, low: float, high: float, slack: float) -> None:
    runs, rises = np.diff(x), np.diff(y)
    excess = np.maximum(rises - high * runs, low * runs - rises)
    worst = np.argmax(excess)
    if excess[worst] > slack:
        raise InputError(
            f"The function's slope is {rises[worst] / runs[worst]:.9g} near {x[worst]:.6g}, "
            f"outside the stated slopes ({low}, {high}). Widen them. A function that jumps "
            "has no continuous approximation."
        )
