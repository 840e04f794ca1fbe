"""Rational bases and Kronecker sequences: Lemmas 6 and 7 of Vlačić and Bölcskei."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from netident.activations.identifiable import Exact, ExactLike, exact
from netident.errors import InputError

MAX_TERMS = 100
"""Each takes a lattice reduction on longer numbers than the last."""
_SPARE_ATTEMPTS = 200
"""An attempt that does not improve on the last term gives none."""


class KroneckerTerm(NamedTuple):
    """Modulo 1, each `numbers[p] * t` is `sum over j of coordinates[p][j] * basis[j] * r[j]`.

    `t` is exact, since it soon outgrows a float's digits, and `r` is rounded.
    """

    t: Fraction
    r: tuple[float, ...]


@dataclass(frozen=True)
class RationalBasis:
    """Numbers written as rational combinations of the first independent ones among them.

    Attributes:
        indices: Where the basis is among `numbers`.
        coordinates: The paper's matrix Q, with a row for each number.
    """

    numbers: tuple[Exact, ...]
    indices: tuple[int, ...]
    coordinates: tuple[tuple[Fraction, ...], ...]

    @property
    def basis(self) -> tuple[Exact, ...]:
        return tuple(self.numbers[index] for index in self.indices)

    @property
    def rank(self) -> int:
        """Also the dimension of the torus that the line `t * numbers` fills, modulo 1."""
        return len(self.indices)

    @property
    def denominators(self) -> tuple[int, ...]:
        """The common denominator of each column of Q."""
        columns = zip(*self.coordinates, strict=True)
        return tuple(math.lcm(*(q.denominator for q in column)) for column in columns)

    def kronecker(self, target: Sequence[ExactLike], *, count: int = 10) -> list[KroneckerTerm]:
        """The start of a sequence in which `|t|` grows without bound and `r` tends to `target`.

        Each term is closer than the one before, unless that was exact.
        """
        goals = [exact(goal) for goal in target]
        if len(goals) != self.rank or not 0 <= count <= MAX_TERMS:
            raise InputError(
                f"Give a target of {self.rank} numbers, and a count from 0 to {MAX_TERMS}."
            )
        terms: list[KroneckerTerm] = []
        reach, error = Fraction(-1), math.inf
        for bits in range(1, count + _SPARE_ATTEMPTS):
            if len(terms) == count:
                return terms
            t, misses = self._approach(goals, bits)
            worst = max(map(abs, misses))
            if abs(t) > reach and (worst < error or worst == 0):
                reach, error = abs(t), worst
                r = (float(goal) + miss for goal, miss in zip(goals, misses, strict=True))
                terms.append(KroneckerTerm(t, tuple(r)))
        raise InputError(f"Found only {len(terms)} terms. Ask for fewer.")

    def _approach(self, goals: list[Exact], bits: int) -> tuple[Fraction, list[float]]:
        """A large `t`, and how far each `r[j]` is from its goal: about `2**-bits` periods.

        The identity holds when `t - r[j]` is a whole number `m[j]` of periods
        `denominators[j] / basis[j]`. Finding `m` is a closest vector problem.
        """
        from flint import fmpq_mat, fmpz_mat

        precision = bits * (self.rank + 1) + 64
        pairs = [*zip(self.denominators, self.basis, strict=True)]
        periods = [whole / number.approximate(2 * precision) for whole, number in pairs]
        starts = [goal.approximate(2 * precision) for goal in goals]
        scale = 2**precision / abs(periods[0])
        # Missing by 2**-bits periods costs as much as moving m[0] by 2**(bits * (rank - 1)).
        weight = 1 << (precision - bits * self.rank)
        rows = [[weight, *[round(scale * periods[0])] * (self.rank - 1)]]
        for j in range(1, self.rank):
            rows.append([-math.ceil(abs(scale * periods[j])) * (i == j) for i in range(self.rank)])
        wanted = [1 << precision, *(round(scale * (start - starts[0])) for start in starts[1:])]
        reduced, transform = fmpz_mat(rows).lll(transform=True)
        solution = fmpq_mat(reduced.transpose()).solve(fmpq_mat([[entry] for entry in wanted]))
        nearest = fmpz_mat([[entry.round() for entry in solution.entries()]])
        t = starts[0] + int((nearest * transform)[0, 0]) * periods[0]
        misses = []
        for (whole, number), goal, start, period in zip(pairs, goals, starts, periods, strict=True):
            turns = round((t - start) / period)
            misses.append(float(number * (t - goal) - turns * whole) / float(number))
        return t, misses

    def __str__(self) -> str:
        lines = [f"rank {self.rank}, basis {', '.join(map(repr, self.basis))}"]
        for number, row in zip(self.numbers, self.coordinates, strict=True):
            lines.append(f"{number} = ({', '.join(map(str, row))})")
        return "\n".join(lines)


def rational_basis(numbers: Iterable[ExactLike]) -> RationalBasis:
    """Find the rank of nonzero numbers over the rationals. Floats are rational, so have rank 1."""
    from flint import fmpq, fmpq_mat

    given = tuple(map(exact, numbers))
    if not (given and all(given)):
        raise InputError("A rational basis needs one or more numbers, none of them zero.")
    terms = [dict(number.terms) for number in given]
    units = sorted(set().union(*terms))
    rows = [[fmpq(*term.get(unit, 0).as_integer_ratio()) for term in terms] for unit in units]
    echelon, rank = fmpq_mat(rows).rref()
    columns = [[Fraction(int(q.p), int(q.q)) for q in row] for row in echelon.tolist()[:rank]]
    indices = tuple(column.index(Fraction(1)) for column in columns)
    return RationalBasis(given, indices, tuple(zip(*columns, strict=True)))
