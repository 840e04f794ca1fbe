"""The record that describes an activation. Algorithms ask it for properties, never its name."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from netident.activations.continuation import Continuation
from netident.arrays import Floats
from netident.errors import InputError

Elementwise: TypeAlias = Callable[[Floats], Floats]


class Line(NamedTuple):
    """The function `slope * x + intercept`."""

    slope: float
    intercept: float


class Reflection(NamedTuple):
    """The identity `g(pivot - x) = sign * g(x) + slope * x + offset`.

    Odd functions have sign -1 and slope 0. ReLU, softplus, SiLU and GELU have sign 1, slope -1.
    """

    sign: float
    slope: float = 0.0
    offset: float = 0.0
    pivot: float = 0.0


class Rescaling(NamedTuple):
    """The identity `g(x) = outer * base(inner * x + shift) + offset`, as from sigmoid to tanh."""

    base: Activation
    outer: float
    inner: float
    shift: float = 0.0
    offset: float = 0.0


class Grid(NamedTuple):
    """The numbers `step * k`, for whole `k` from `low` to `high`: levels less their zero point."""

    step: float
    low: int
    high: int

    def rounded(self, x: Floats) -> Floats:
        """The nearest of them, and at a tie the even one."""
        return self.step * np.clip(np.rint(x / self.step), self.low, self.high)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activation:
    """An elementwise function and what is known about it.

    Two activations are equal when their `spec` is.

    Attributes:
        parameters: Named constants, such as the slope of a leaky ReLU.
        derivative: At a breakpoint, one of the two one-sided derivatives.
        slopes: Bounds on the derivative over the whole line.
        tails: The lines approached far to the left and far to the right.
        reach: Beyond `|x| = reach` the function is on its tails to float64 rounding;
            infinite where it approaches them too slowly.
        breakpoints: Where the function is not analytic.
        piecewise_linear: Whether it is linear between its breakpoints.
        homogeneous: Whether `g(c * x) = c * g(x)` for every `c > 0`.
        valley: The point of the one interior minimum, if it falls before it and rises after it.
        inflections: Where the derivative has an extremum, breakpoints aside; None if unknown.
        value_error: A bound on the absolute error of `value`, beyond a few rounding errors.
        continuation: The meromorphic function that extends it to complex arguments.
        identifiable: Whether the neurons of every clone-free layered network that uses it
            throughout are linearly independent, of each other and of the constant. Such
            networks compute the same function only if they are isomorphic (Vlačić and
            Bölcskei, Theorems 3 and 4). This concerns the ideal function, not its float values.
        grid: For a static quantiser, the numbers to which it rounds.
        dynamic_steps: For a dynamic quantiser, the number of steps that span a layer's values.
    """

    name: str
    parameters: tuple[tuple[str, float], ...] = ()
    value: Elementwise
    derivative: Elementwise
    second_derivative: Elementwise
    slopes: tuple[float, float]
    tails: tuple[Line, Line]
    reach: float = np.inf
    breakpoints: tuple[float, ...] = ()
    piecewise_linear: bool = False
    homogeneous: bool = False
    valley: float | None = None
    reflection: Reflection | None = None
    rescaling: Rescaling | None = None
    inflections: tuple[float, ...] | None = None
    value_error: float = 0.0
    continuation: Continuation | None = None
    identifiable: bool = False
    grid: Grid | None = None
    dynamic_steps: int = 0

    def __call__(self, x: ArrayLike) -> NDArray[Any]:
        """The values at real or complex arguments; NaN at a pole."""
        if np.iscomplexobj(x):
            return self.require_continuation()(np.asarray(x, dtype=np.complex128))
        return self.value(np.asarray(x, dtype=np.float64))

    @property
    def spec(self) -> str:
        """Text from which `get_activation` rebuilds this activation exactly."""
        arguments = ", ".join(f"{key}={value!r}" for key, value in self.parameters)
        return f"{self.name}({arguments})" if arguments else self.name

    @property
    def portable_spec(self) -> str:
        """The `spec`, for a file. Raises where no text can rebuild the activation."""
        return self.spec

    @property
    def monotone(self) -> bool:
        """Whether it is known never to decrease."""
        return self.slopes[0] >= 0

    @property
    def lipschitz(self) -> float:
        return max(abs(self.slopes[0]), abs(self.slopes[1]))

    @property
    def analytic(self) -> bool:
        return not self.breakpoints

    @property
    def is_identity(self) -> bool:
        return self.piecewise_linear and not self.breakpoints

    @property
    def is_quantiser(self) -> bool:
        return self.grid is not None or self.dynamic_steps > 0

    @property
    def is_step(self) -> bool:
        """Whether it is bounded, and so looks like a step from far away."""
        return self.tails[0].slope == self.tails[1].slope == 0

    @property
    def is_kink(self) -> bool:
        """Whether its tails differ in slope, so that it looks like a kink from far away."""
        return self.tails[0].slope != self.tails[1].slope

    def image(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The range over each interval `[low, high]`, up to the error of `value`.

        Where only the slopes are known, this is an interval that holds the range.
        """
        if self.monotone:
            return self.value(low), self.value(high)
        if self.valley is None:
            start, length = self.value(low), high - low
            return start + self.slopes[0] * length, start + self.slopes[1] * length
        lowest = self.value(np.clip(self.valley, low, high))
        return lowest, np.maximum(self.value(low), self.value(high))

    def require_continuation(self) -> Continuation:
        if self.continuation is None:
            raise InputError(
                f"The activation {self.spec} takes real arguments only: complex ones need a "
                "meromorphic activation (tanh, sigmoid, silu, gelu, or an identifiable one)."
            )
        return self.continuation

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Activation) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def __repr__(self) -> str:
        return self.spec
