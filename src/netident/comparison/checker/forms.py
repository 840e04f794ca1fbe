"""Affine forms over atoms, and how a layer's weights combine them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.checker.tolerance import Tolerance
from netident.network import BIAS, Layer
from netident.network.rounding import FLOAT64_NOISE, Rounding
from netident.numerics.error_free import two_sum
from netident.numerics.float64 import TINY, UNIT

WORST, INEXACT, TYPICAL, EXCUSED = ERRORS = range(4)
"""The columns of an array of errors.

WORST: a proved bound, to be multiplied by `max(1, |x|_inf)`.
INEXACT: positive unless the error is exactly zero. Unlike the bound, it cannot underflow.
TYPICAL: the squared error when signs are random, each part over its tensor's relative tolerance.
    It judges conditioning and proves nothing.
EXCUSED: likewise, of the parts that are more than the sizes of their weights explain.
"""


class Atoms:
    """What is known of each atom: the inputs, then one per neuron, and last the constant 1.

    Attributes:
        size: `|atom| <= size * max(1, |x|_inf)`.
        low, high: Its range over all inputs.
        typical: Its size on inputs of size one, when signs are random.
        noise: The square of how far rounding the weights typically moves it, over the
            relative tolerance.
    """

    def __init__(self, count: int) -> None:
        self.one = count
        self.size, self.typical = np.ones(count + 1), np.ones(count + 1)
        self.noise = np.zeros(count + 1)
        self.low, self.high = np.full(count + 1, -np.inf), np.full(count + 1, np.inf)
        self.low[self.one] = self.high[self.one] = 1.0


class Forms(NamedTuple):
    """Row i stands for `coefficients[i] @ atoms[columns]`, to within `errors[i]`.

    Attributes:
        columns: Ascending, and ending in the constant.
        terms: For each coefficient, the sum of the magnitudes that were added up to make it.
        own_slack: For each coefficient, how far from its counterpart rounding may have left it.
            None under a uniform tolerance, where that is in proportion to `terms`.
    """

    columns: Ints
    coefficients: Floats
    terms: Floats
    errors: Floats
    own_slack: Floats | None = None

    def slack(self, tolerance: Tolerance) -> Floats:
        return tolerance.relative * self.terms if self.own_slack is None else self.own_slack

    def take(self, rows: Bools | Ints | slice) -> Forms:
        slack = None if self.own_slack is None else self.own_slack[rows]
        parts = self.coefficients[rows], self.terms[rows], self.errors[rows]
        return Forms(self.columns, *parts, slack)

    def over(self, columns: Ints) -> Forms:
        """The same forms over a superset of their columns."""
        if len(columns) == len(self.columns):
            return self

        def widened(array: Floats) -> Floats:
            wide = np.zeros((len(array), len(columns)))
            wide[:, np.searchsorted(columns, self.columns)] = array
            return wide

        slack = None if self.own_slack is None else widened(self.own_slack)
        return Forms(columns, widened(self.coefficients), widened(self.terms), self.errors, slack)


def on_common_columns(first: Forms, second: Forms) -> tuple[Forms, Forms]:
    if np.array_equal(first.columns, second.columns):
        return first, second
    columns = np.union1d(first.columns, second.columns)
    return first.over(columns), second.over(columns)


class Remainder(NamedTuple):
    """The values of `neurons` include `slopes` times the rows of `forms`, one each."""

    neurons: Ints
    slopes: Floats
    forms: Forms


@dataclass
class AtomValues:
    """A layer's values: `gains * atoms + offsets`, plus remainders, to within `errors`."""

    atoms: Ints
    gains: Floats
    offsets: Floats
    errors: Floats
    remainders: list[Remainder] = field(default_factory=list)

    @staticmethod
    def of_atoms(first: int, count: int) -> AtomValues:
        atoms = np.arange(first, first + count)
        return AtomValues(atoms, np.ones(count), np.zeros(count), np.zeros((count, len(ERRORS))))

    def take(self, first: int, stop: int) -> AtomValues:
        """The neurons from `first` up to `stop`."""
        rows, remainders = slice(first, stop), []
        for neurons, slopes, forms in self.remainders:
            if (kept := (first <= neurons) & (neurons < stop)).any():
                remainders.append(Remainder(neurons[kept] - first, slopes[kept], forms.take(kept)))
        parts = (self.atoms[rows], self.gains[rows], self.offsets[rows], self.errors[rows])
        return AtomValues(*parts, remainders)

    def add_remainder(self, neurons: Ints, slopes: Floats, forms: Forms) -> None:
        self.remainders.append(Remainder(neurons, slopes, forms))
        self.errors[neurons] += scale_errors(forms.errors, slopes)


def scale_errors(errors: Floats, factors: Floats | float) -> Floats:
    scaled = errors.copy()
    scaled[:, WORST] *= np.abs(factors)
    scaled[:, TYPICAL:] *= np.square(np.asarray(factors))[..., None]
    return scaled


def is_exact_product(array: Floats, factors: Floats) -> bool:
    """Whether `array * factors` is certain not to round."""
    sizes = np.abs(factors)
    if (sizes == 1).all():
        return True
    return bool((np.frexp(sizes)[0] == 0.5).all() and (array * factors / factors == array).all())


def subtract(
    ours: Forms, theirs: Forms, scales: Floats | float = 1.0, shifts: Floats | float = 0.0
) -> Forms:
    """The forms of `ours - (scales * theirs + shifts)`. Their errors leave out the rounding of
    this last subtraction, which is nothing wherever it gives zero.
    """
    ours, theirs = on_common_columns(ours, theirs)
    errors = ours.errors + scale_errors(theirs.errors, scales)
    coefficients, terms, factors = theirs.coefficients, theirs.terms, np.asarray(scales)[..., None]
    if np.any(scales != 1):
        errors[:, INEXACT] += not is_exact_product(coefficients, factors)
        coefficients, terms = factors * coefficients, np.abs(factors) * terms
    coefficients, terms, slack = ours.coefficients - coefficients, ours.terms + terms, None
    if ours.own_slack is not None and theirs.own_slack is not None:
        # The coarser side stands for both.
        slack = 2 * np.maximum(ours.own_slack, np.abs(factors) * theirs.own_slack)
        slack[:, -1] += FLOAT64_NOISE * np.abs(shifts)
    if np.any(shifts):
        coefficients[:, -1] -= shifts
        terms[:, -1] += np.abs(shifts)
        errors[:, INEXACT] = 1
    return Forms(ours.columns, coefficients, terms, errors, slack)


def combine(
    layer: Layer,
    roundings: Mapping[int, Rounding],
    values: Mapping[int, AtomValues],
    atoms: Atoms,
    tolerance: Tolerance,
) -> Forms:
    """The forms of a layer's preactivations, from those of its sources' values."""
    weights = layer.weights
    used = np.zeros(atoms.one + 1, dtype=bool)
    used[atoms.one] = True
    for source in weights:
        used[values[source].atoms[values[source].gains != 0]] = True
        for remainder in values[source].remainders:
            used[remainder.forms.columns] = True
    total = _Sum(np.flatnonzero(used), layer.bias, roundings[BIAS], tolerance)
    for source, block in weights.items():
        total.add(block, roundings[source], values[source])
    if total.rounded:
        summands = 4 + sum(2 * block.shape[1] + 2 for block in weights.values())
        sizes = atoms.size[total.columns]
        rounding = UNIT * (total.terms @ sizes) + TINY * sizes.sum()
        total.errors[:, WORST] += 2 * summands * rounding
        total.errors[:, INEXACT] = 1
    return Forms(total.columns, total.coefficients, total.terms, total.errors, total.slack)


def _turns(values: AtomValues) -> list[Ints]:
    """The neurons that have an atom, in groups that each name an atom once, in ascending order."""
    neurons = np.flatnonzero(values.gains)
    neurons = neurons[np.argsort(values.atoms[neurons], kind="stable")]
    atoms = values.atoms[neurons]
    turns = np.arange(len(atoms)) - np.searchsorted(atoms, atoms)
    if not turns.any():
        return [neurons] if len(neurons) else []
    return np.split(neurons[np.argsort(turns, kind="stable")], np.cumsum(np.bincount(turns))[:-1])


class _Sum:
    """Forms being added up, and whether any operation on them may have rounded."""

    def __init__(
        self, columns: Ints, bias: Floats, rounding: Rounding, tolerance: Tolerance
    ) -> None:
        self.columns, self.tolerance, self.rounded = columns, tolerance, False
        self.coefficients = np.zeros((len(bias), len(columns)))
        self.terms = np.zeros(self.coefficients.shape)
        self.coefficients[:, -1], self.terms[:, -1] = bias, np.abs(bias) + tolerance.floor
        self.slack = None
        if not tolerance.is_uniform:
            self.slack = np.zeros(self.coefficients.shape)
            self.slack[:, -1:] = tolerance.own_slack(self.terms[:, -1:], rounding)
        self.errors = np.zeros((len(bias), len(ERRORS)))
        self.filled = np.zeros(len(columns), dtype=bool)

    def add(self, block: Floats, rounding: Rounding, values: AtomValues) -> None:
        lengths = np.abs(block)
        if values.errors.any():
            self._inherit(lengths, values.errors)
        if self.tolerance.floor:
            lengths += self.tolerance.floor
        sizes = [(self.terms, lengths)]
        if self.slack is not None:
            sizes.append((self.slack, self.tolerance.own_slack(lengths, rounding)))
        for neurons in _turns(values):
            self._add_columns(values.atoms[neurons], neurons, block, sizes, values.gains)
        if values.offsets.any():
            self.coefficients[:, -1] += block @ values.offsets
            for total, own in sizes:
                total[:, -1] += own @ np.abs(values.offsets)
            self.rounded = True
        for neurons, slopes, forms in values.remainders:
            places = np.searchsorted(self.columns, forms.columns)
            self.coefficients[:, places] += (block[:, neurons] * slopes) @ forms.coefficients
            factors = [own[:, neurons] * np.abs(slopes) for _, own in sizes]
            self.terms[:, places] += factors[0] @ forms.terms
            if self.slack is not None:
                # A product is as coarse as its coarser factor.
                inherited = factors[0] @ forms.slack(self.tolerance)
                self.slack[:, places] += np.maximum(factors[1] @ forms.terms, inherited)
            self.filled[places] = self.rounded = True
            # A product that underflows here is multiplied by a coefficient afterwards.
            self.terms[:, places] += TINY / UNIT * forms.terms.max(axis=0)

    def _inherit(self, lengths: Floats, errors: Floats) -> None:
        worst, inexact = (lengths @ np.column_stack([errors[:, WORST], errors[:, INEXACT] > 0])).T
        self.errors[:, WORST] += worst + TINY * (inexact > 0)
        self.errors[:, INEXACT] += inexact > 0
        self.errors[:, TYPICAL:] += np.square(lengths) @ errors[:, TYPICAL:]

    def _add_columns(
        self,
        atoms: Ints,
        neurons: Ints,
        block: Floats,
        sizes: list[tuple[Floats, Floats]],
        gains: Floats,
    ) -> None:
        places, gains = np.searchsorted(self.columns, atoms), gains[neurons]
        if len(neurons) < block.shape[1] or (neurons[1:] < neurons[:-1]).any():
            block = block.take(neurons, axis=1)
            sizes = [(total, own.take(neurons, axis=1)) for total, own in sizes]
        if (gains != 1).any():
            self.rounded = self.rounded or not is_exact_product(block, gains)
            block, sizes = block * gains, [(total, own * np.abs(gains)) for total, own in sizes]
        is_run = places[-1] - places[0] == len(places) - 1
        where = slice(places[0], places[-1] + 1) if is_run else places
        if self.filled[where].any():
            self.coefficients[:, where], lost = two_sum(self.coefficients[:, where], block)
            for total, own in sizes:
                total[:, where] += own
            self.rounded = self.rounded or bool(lost.any())
        else:
            self.coefficients[:, where] = block
            for total, own in sizes:
                total[:, where] = own
        self.filled[where] = True
