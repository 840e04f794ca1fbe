"""The self-avoiding set of shifts (Vlačić and Bölcskei, Definition 18 and Proposition 2)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from netident.activations.continuation import PoleColumn, integers_between
from netident.activations.identifiable.exact_numbers import Exact, ExactLike, Unit, exact
from netident.arrays import Floats
from netident.errors import InputError


def rank(k: Any) -> Any:
    """The place of `k` in 0, 1, -1, 2, -2, ..., counted from 1. The paper calls it b(k)."""
    return 2 * abs(k) + (k <= 0)


@dataclass(frozen=True)
class UnsharedPoint:
    """A point of exactly one of the copies `(S - theta) / omega`.

    Attributes:
        copy: The position of that copy among those given.
        index: The k for which `omega * point + theta` is the shift `s_k`.
    """

    copy: int
    index: int
    point: Exact

    def __str__(self) -> str:
        return f"{float(self.point):.6g} lies in copy {self.copy} only, at shift {self.index}"


@dataclass(frozen=True)
class Shifts(PoleColumn):
    """The infinite set `s_k = spacing * (k + pi**-rank(k))`, with a column of poles on each.

    `shifts[k]` is exact. A float64 has lost the offset from `spacing * k` by k = 16.
    """

    spacing: float

    __iter__ = None  # Python would otherwise iterate by indexing, for ever.

    def __getitem__(self, k: int) -> Exact:
        offset = Exact(((Unit(power=-int(rank(k))), Fraction(1)),))
        return (offset + k) * self.spacing

    def __contains__(self, point: ExactLike) -> bool:
        return self.index(point) is not None

    def index(self, point: ExactLike) -> int | None:
        """The k with `s_k == point` exactly, if there is one."""
        number = exact(point)
        k = round(dict(number.terms).get(Unit(), 0) / Fraction(self.spacing))
        return k if number == self[k] else None

    def witness(self, copies: Iterable[tuple[int, ExactLike]]) -> UnsharedPoint:
        """A point that lies in just one of the sets `(S - theta) / omega`.

        Args:
            copies: Distinct pairs `(omega, theta)`, each omega an odd integer.
        """
        pairs = [(exact(omega), exact(theta)) for omega, theta in copies]
        if not pairs or len(set(pairs)) < len(pairs):
            raise InputError("Self-avoidance concerns one or more distinct pairs (omega, theta).")
        for omega, _ in pairs:
            if omega.rational is None or omega.rational % 2 != 1:
                raise InputError(f"Each omega must be an odd integer, not {omega}.")
        (omega, theta), *others = pairs
        # Two copies share at most two points, so the others cannot cover these 2m - 1.
        points = ((k, (self[k] - theta) / omega) for k in range(2 * len(pairs) - 1))
        return next(
            UnsharedPoint(0, k, point)
            for k, point in points
            if not any(scale * point + offset in self for scale, offset in others)
        )

    def rounded(self, k: Floats) -> Floats:
        """The shifts `s_k` as floats."""
        return self.spacing * (k + offsets(k))

    def shifts_between(self, low: float, high: float) -> Floats:
        shifts = self.rounded(integers_between(low / self.spacing - 1, high / self.spacing + 1))
        return shifts[(low <= shifts) & (shifts <= high)]

    def nearest_shift(self, x: Floats) -> Floats:
        k = np.floor(x / self.spacing)
        left, right = self.rounded(k), self.rounded(k + 1)
        return np.where(np.abs(x - left) <= np.abs(x - right), left, right)


def offsets(k: Floats) -> Floats:
    """`s_k / spacing - k`."""
    return math.pi ** -rank(k)
