"""An activation on complex arguments: its values and its poles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from netident.arrays import Bools, Floats
from netident.errors import InputError

Complexes: TypeAlias = NDArray[np.complex128]

MAX_POLES = 1_000_000
"""16 MB of complex numbers. A window can hold any number, so a slip must not fill the memory."""
_POLE_RTOL = 2.0**-49
"""Sixteen roundings: a point and a pole are each computed in a few steps."""


class Rectangle(NamedTuple):
    """A closed rectangle of the complex plane, by its lower left and upper right corners."""

    low: complex
    high: complex

    @staticmethod
    def between(corner: complex, opposite: complex) -> "Rectangle":
        corners = np.array([corner, opposite], dtype=np.complex128)
        if not np.isfinite(corners).all():
            raise InputError("The corners of a window must be finite complex numbers.")
        real, imaginary = np.sort(corners.real), np.sort(corners.imag)
        return Rectangle(complex(real[0], imaginary[0]), complex(real[1], imaginary[1]))

    def holds(self, z: Complexes) -> Bools:
        low, high = self
        across = (low.real <= z.real) & (z.real <= high.real)
        return across & (low.imag <= z.imag) & (z.imag <= high.imag)


def integers_between(low: float, high: float) -> Floats:
    """The integers that index the rows or columns of poles in a window."""
    check_pole_count(high - low)
    return np.arange(np.ceil(low), np.floor(high) + 1)


def check_pole_count(count: float) -> None:
    if not count <= MAX_POLES:
        raise InputError(f"The window holds more than {MAX_POLES:,} poles. Choose a smaller one.")


@dataclass(frozen=True)
class PoleColumn:
    """Poles at `s + 1j * period * (n + 1/2)` for every integer n. Here the only shift s is 0."""

    period: float

    def shifts_between(self, low: float, high: float) -> Floats:
        return np.zeros(int(low <= 0 <= high))

    def nearest_shift(self, x: Floats) -> Floats:
        return np.zeros_like(x)

    def nearest(self, z: Complexes) -> Complexes:
        height = self.period * (np.floor(z.imag / self.period) + 0.5)
        return self.nearest_shift(z.real) + 1j * height

    def within(self, window: Rectangle) -> Complexes:
        low, high = window
        rows = integers_between(low.imag / self.period - 0.5, high.imag / self.period - 0.5)
        shifts = self.shifts_between(low.real, high.real) if len(rows) else np.zeros(0)
        check_pole_count(len(rows) * len(shifts))
        return (shifts + 1j * self.period * (rows[:, None] + 0.5)).ravel()


@dataclass(frozen=True)
class Continuation:
    """A meromorphic function. `poles` is None for an entire one."""

    value: Callable[[Complexes], Complexes]
    derivative: Callable[[Complexes], Complexes]
    poles: PoleColumn | None = None

    def at_pole(self, z: Complexes, size: Floats) -> Bools:
        """Where `z` is a pole, to within the rounding of a number of this size."""
        if self.poles is None:
            return np.zeros(z.shape, dtype=bool)
        return np.abs(z - self.poles.nearest(z)) <= _POLE_RTOL * size

    def __call__(self, z: Complexes) -> Complexes:
        """The values, with NaN at the poles."""
        with np.errstate(all="ignore"):
            return np.where(self.at_pole(z, np.abs(z)), np.nan, self.value(z))
