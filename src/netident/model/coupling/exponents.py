"""Solving for the rescalings and sign flips that leave a program's outputs alone.

Multiplying a channel of a weight by `s` multiplies that channel of each later tensor by a power of
`s`. The powers obey linear equations: over the reals for scales, and modulo 2 for signs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from netident.model.coupling.factors import (
    Axis,
    Equation,
    Factor,
    Occurrence,
    is_frozen,
    size_of,
    stretches,
)

ExponentForm: TypeAlias = dict[Occurrence, float]
"""A linear combination of exponents."""

_NEGLIGIBLE = 1e-9
"""Coefficients are small fractions, so anything less is the rounding of a third or the like."""


class Exponents:
    """Gaussian elimination that leaves the earliest weights' exponents free.

    Each free exponent is then one local symmetry, such as that of a single hidden layer.
    """

    def __init__(self, ranks: Mapping[Occurrence, int], *, of_signs: bool) -> None:
        self._ranks, self._of_signs = ranks, of_signs
        self._solved: dict[Occurrence, ExponentForm] = {}

    def of(self, x: Occurrence) -> ExponentForm:
        """In terms of the free exponents."""
        stack = [x] if x in self._solved else []
        while stack:
            form = self._solved[stack[-1]]
            inner = [y for y in form if y in self._solved]
            if stale := [y for y in inner if not self._solved.keys().isdisjoint(self._solved[y])]:
                stack += stale
            else:
                self._solved[stack.pop()] = self._substituted(form) if inner else form
        return self._solved.get(x, {x: 1.0})

    def _substituted(self, form: ExponentForm) -> ExponentForm:
        total: ExponentForm = defaultdict(float)
        for x, times in form.items():
            for y, share in self._solved.get(x, {x: 1.0}).items():
                total[y] += times * share
        reduced = ((x, n % 2 if self._of_signs else n) for x, n in total.items())
        return {x: n for x, n in reduced if abs(n) > _NEGLIGIBLE}

    def require_zero(self, form: ExponentForm) -> None:
        for x in form:
            self.of(x)
        if form := self._substituted(form):
            pivot = max(reversed(form), key=lambda x: self._ranks.get(x, len(self._ranks)))
            lead = form.pop(pivot)
            self._solved[pivot] = {x: -n / lead for x, n in form.items()}


def solve(
    equations: Iterable[Equation], ranks: Mapping[Occurrence, int]
) -> tuple[Exponents, Exponents]:
    """The exponents of scales, and those of signs.

    Args:
        ranks: The occurrences in weights, numbered in running order.
    """
    scales, signs = Exponents(ranks, of_signs=False), Exponents(ranks, of_signs=True)
    for terms, binds in equations:
        if is_frozen(terms[0][1]):
            continue
        for form in _forms(terms):
            if binds != "signs":
                scales.require_zero(form)
            if binds != "scales":
                signs.require_zero(form)
    return scales, signs


def _forms(terms: Sequence[tuple[float, Axis]]) -> Iterator[ExponentForm]:
    """One for each factor, and each way in which the axes' stretches overlap."""
    layouts = [stretches(axis) for _, axis in terms]
    overlaps: Iterable[Sequence[int]] = [[0] * len(terms)]
    if any(len(layout) > 1 for layout in layouts):
        owners = np.empty((len(terms), size_of(terms[0][1])), dtype=np.intp)
        for row, layout in zip(owners, layouts, strict=True):
            for number, stretch in enumerate(layout):
                row[stretch.indices] = number
        overlaps = dict.fromkeys(zip(*owners.tolist(), strict=True))
    for overlap in overlaps:
        forms: dict[Factor, ExponentForm] = defaultdict(lambda: defaultdict(float))
        for (times, _), layout, number in zip(terms, layouts, overlap, strict=True):
            leaves = [x for x in layout[number].leaves if not x.factor.is_frozen]
            is_ambiguous = len({x.factor for x in leaves}) < len(leaves)
            for x in leaves:
                forms[x.factor][x] += times
                if is_ambiguous:  # A flattened outer product of a factor with itself.
                    yield {x: 1.0}
        yield from forms.values()
