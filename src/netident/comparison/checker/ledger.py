"""Rewriting two networks over shared atoms, one checked step at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats, Ints, row_batches
from netident.comparison.checker.forms import (
    INEXACT,
    TYPICAL,
    WORST,
    Atoms,
    Forms,
    Values,
    combine,
    is_exact_product,
    on_common_columns,
    scale_errors,
)
from netident.comparison.checker.identities import Identity, as_floats, relate, value_range
from netident.comparison.checker.steps import Clones, Linear, Step
from netident.comparison.checker.tolerance import FLOAT64_NOISE, Tolerance
from netident.network import INPUT, Layer, Network
from netident.network.intervals import TINY, UNIT, evaluation_error, head_lipschitz, magnitude

CONDITIONING = 4
"""How many times more than rounding the merged network the leftovers may move an output."""

_NEGLIGIBLE = 2.0**-70
"""A term this far below its neuron's size is noise, as are weights that decayed to underflow."""
_CACHE_ELEMENTS = 1 << 15
_OWN_ROUNDING = 16 * UNIT
"""Covers forming one residual, and the rounded constants of an identity."""
_BOUND_ROUNDING = 1 + 2.0**-20
"""Bounds are sums of products of non-negative numbers, so their own rounding is relative."""


class Finding(NamedTuple):
    """What the outputs came to.

    Attributes:
        bound: `|A(x) - B(x)| <= bound * max(1, |x|_inf)`, whether or not the forms agree.
        agree: Whether every coefficient of the outputs agrees to within the tolerance.
        stable: Whether the leftovers move no output much more than rounding the merged network.
        noise_only: Whether the leftovers are so small that float64 arithmetic may have made them.
    """

    bound: float
    agree: bool
    stable: bool
    noise_only: bool = False

    @property
    def holds(self) -> bool:
        return self.agree and self.stable and bool(np.isfinite(self.bound))


@dataclass(eq=False)
class Entry:
    """One layer in the ledger.

    Attributes:
        forms: Of its preactivations.
        reach: Bounds on them, to be multiplied by `max(1, |x|_inf)`.
        typical, noise: As for atoms, of the preactivations.
        standing: The neurons that are still atoms.
        relied_on: The neurons that a step has named as partners, which must stay standing.
    """

    activation: Activation
    first_atom: int
    forms: Forms
    reach: Floats
    typical: Floats
    noise: Floats
    values: Values
    standing: Bools
    relied_on: Bools

    @cached_property
    def median_coefficients(self) -> Forms:
        """One row: each column's lower median magnitude."""
        sizes = np.abs(self.forms.coefficients)
        middle = (len(sizes) - 1) // 2
        medians = np.partition(sizes, middle, axis=0)[middle : middle + 1]
        return Forms(self.forms.columns, medians, medians, np.zeros((1, 3)))


class Ledger:
    """Call `open` for each of `layers` in turn, `apply` steps to it, and at last `conclude`."""

    def __init__(self, first: Network, second: Network, tolerance: Tolerance) -> None:
        self.networks, self.tolerance = (first, second), tolerance
        self.layers: Sequence[Layer] = (*first.layers, *second.layers)
        self.atoms = Atoms(first.n_inputs + sum(layer.width for layer in self.layers))
        self.entries: list[Entry] = []
        self._inputs = Values.of_atoms(0, first.n_inputs)
        self._next_atom = first.n_inputs

    def open(self) -> Entry:
        """Write the next layer over the atoms, with all its neurons standing."""
        index, boundary = len(self.entries), len(self.networks[0].layers)
        layer, start = self.layers[index], 0 if index < boundary else boundary
        values = {
            source: self._inputs if source == INPUT else self.entries[start + source].values
            for source in layer.weights
        }
        forms = combine(layer.weights, layer.bias, values, self.atoms, self.tolerance.floor)
        entry = self._enter(forms, layer.activation, self._next_atom)
        self._next_atom += layer.width
        self.entries.append(entry)
        if layer.activation.is_identity:
            everyone = np.arange(layer.width)
            self._retire(entry, everyone)
            entry.values.add_remainder(everyone, np.ones(layer.width), forms)
        else:
            self._describe_atoms(entry)
        return entry

    def _enter(self, forms: Forms, activation: Activation, first_atom: int) -> Entry:
        count, atoms, columns = len(forms.errors), self.atoms, forms.columns
        squares = np.square(forms.coefficients)
        typical_squares = np.square(atoms.typical[columns])
        energy = squares @ typical_squares + self.tolerance.floor**2 * typical_squares.sum()
        return Entry(
            activation,
            first_atom,
            forms,
            reach=forms.terms @ atoms.size[columns] + forms.errors[:, WORST] + TINY,
            typical=np.sqrt(energy),
            noise=self.tolerance.relative**2 * energy + squares @ atoms.noise[columns],
            values=Values.of_atoms(first_atom, count),
            standing=np.ones(count, dtype=bool),
            relied_on=np.zeros(count, dtype=bool),
        )

    def _describe_atoms(self, entry: Entry) -> None:
        atoms, activation, forms = self.atoms, entry.activation, entry.forms
        own = slice(entry.first_atom, entry.first_atom + len(entry.reach))
        low, high = value_range(activation)
        reach = entry.reach
        if low >= 0:
            # The value only grows with the preactivation, which non-negative atoms can lower.
            sizes = np.where(atoms.low[forms.columns] >= 0, atoms.size[forms.columns], 0.0)
            lowered = (forms.terms @ sizes - forms.coefficients @ sizes) / 2
            reach = reach - lowered + 8 * len(sizes) * UNIT * reach
        atoms.size[own], atoms.typical[own] = magnitude(
            activation, np.stack([reach, entry.typical])
        )
        atoms.noise[own] = activation.lipschitz**2 * entry.noise
        atoms.low[own], atoms.high[own] = low, high

    @staticmethod
    def _retire(entry: Entry, neurons: Ints) -> None:
        entry.standing[neurons], entry.values.gains[neurons] = False, 0.0

    def apply(self, step: Step) -> Bools:
        """Check a step on the open layer. Carry out the part that holds, and say which that is."""
        entry = self.entries[-1]
        accepted = entry.standing[step.neurons] & ~entry.relied_on[step.neurons]
        if isinstance(step, Linear):
            return accepted if not accepted.any() else self._straighten(entry, step, accepted)
        target = self.entries[step.partner_layer]
        accepted &= target.standing[step.partners] & (np.abs(step.scales) > 0)
        if target is entry:
            accepted &= ~np.isin(step.partners, step.neurons)
        for flipped in (False, True):
            rows = np.flatnonzero(accepted & ((step.scales < 0) == flipped))
            if not len(rows):
                continue
            identity = relate(entry.activation, target.activation, flipped, self.tolerance.relative)
            accepted[rows] = identity is not None and self._merge(
                entry, target, step.only(rows), identity
            )
        return accepted

    def _merge(self, entry: Entry, target: Entry, step: Clones, identity: Identity) -> Bools:
        sizes = np.abs(step.scales) if entry.activation.homogeneous else np.ones(len(step.scales))
        numbers = as_floats(identity, sizes)
        accepted, errors = np.empty(len(sizes), dtype=bool), np.empty((len(sizes), 3))
        for rows in row_batches(len(sizes), len(entry.forms.columns), _CACHE_ELEMENTS):
            ours = entry.forms.take(step.neurons[rows])
            residual = self._subtract(
                ours, target.forms.take(step.partners[rows]), *numbers[:2, rows]
            )
            accepted[rows], errors[rows] = self._judge(
                residual,
                entry.typical[step.neurons[rows]],
                None if target is entry else (target, step.partners[rows], numbers[0, rows]),
            )
        neurons, partners = step.neurons[accepted], step.partners[accepted]
        scales, shifts, gains, slopes, offsets = numbers[:, accepted]
        atoms = target.first_atom + partners
        errors = scale_errors(errors[accepted], entry.activation.lipschitz)
        plain = identity.exact and identity.gain in (1, -1) and identity.slope in (0, 1, -1)
        if not plain or any(identity.mismatch) or float(identity.offset) != identity.offset:
            errors[:, INEXACT] = 1
        parts = np.abs(gains) * self.atoms.size[atoms] + np.abs(slopes) * target.reach[partners]
        rate, constant = identity.mismatch
        errors[:, WORST] += (errors[:, INEXACT] > 0) * (
            _OWN_ROUNDING * (parts + np.abs(offsets) + np.abs(shifts))
            + rate * np.abs(scales) * target.reach[partners]
            + constant
            + TINY
        )
        self._retire(entry, neurons)
        target.relied_on[partners] = True
        values = entry.values
        values.atoms[neurons], values.gains[neurons] = atoms, gains
        values.offsets[neurons], values.errors[neurons] = offsets, errors
        if identity.slope and len(neurons):
            values.add_remainder(neurons, slopes, target.forms.take(partners))
        return accepted

    def _subtract(self, ours: Forms, theirs: Forms, scales: Floats, shifts: Floats) -> Forms:
        """The forms of `ours - (scales * theirs + shifts)`."""
        ours, theirs = on_common_columns(ours, theirs)
        factors = scales[:, None]
        coefficients = ours.coefficients - factors * theirs.coefficients
        terms = ours.terms + np.abs(factors) * theirs.terms
        errors = ours.errors + scale_errors(theirs.errors, scales)
        if shifts.any():
            coefficients[:, -1] -= shifts
            terms[:, -1] += np.abs(shifts)
        # A difference that comes out as zero is zero, provided that nothing rounded before it.
        if shifts.any() or not is_exact_product(theirs.coefficients, factors):
            errors[:, INEXACT] = 1
        return Forms(ours.columns, coefficients, terms, errors)

    def _judge(
        self, residual: Forms, typical: Floats, peers: tuple[Entry, Ints, Floats] | None = None
    ) -> tuple[Bools, Floats]:
        """Which forms are zero up to rounding, and the errors of taking them for zero.

        Args:
            typical: The size of the neuron that each form belongs to.
            peers: The layer, neurons and scales that the forms were compared with.
        """
        atoms, columns = self.atoms, residual.columns
        gaps, sizes = np.abs(residual.coefficients), atoms.size[columns]
        within = gaps <= self.tolerance.relative * residual.terms
        accepted = within.all(axis=1)
        if not accepted.all():
            rows = np.flatnonzero(~accepted)
            excused = gaps[rows] * atoms.typical[columns] <= _NEGLIGIBLE * typical[rows, None]
            if peers is not None:
                allowance = self._cancellation(peers[0], peers[1][rows], columns)
                excused |= gaps[rows] <= allowance * np.abs(peers[2][rows, None])
            accepted[rows] = (within[rows] | excused).all(axis=1)
        errors = residual.errors.copy()
        inexact = (errors[:, INEXACT] > 0) | gaps.any(axis=1)
        rounding = _OWN_ROUNDING * (residual.terms @ sizes) + TINY * sizes.sum()
        errors[:, WORST] += np.where(inexact, gaps @ sizes + rounding, 0.0)
        errors[:, INEXACT] = inexact
        errors[:, TYPICAL] += np.square(gaps, out=gaps) @ np.square(atoms.typical[columns])
        return accepted, errors

    def _cancellation(self, entry: Entry, rows: Ints, columns: Ints) -> Floats:
        """A weight that came out small from a subtraction, as a folded bias can, is only as
        precise as the weights around it. Allow the lesser of its row's and its column's size.
        """
        in_column = entry.median_coefficients.over(columns).coefficients
        in_row = np.abs(entry.forms.coefficients[rows]).sum(axis=1, keepdims=True)
        return self.tolerance.relative * np.minimum(in_row, in_column)

    def _straighten(self, entry: Entry, step: Linear, accepted: Bools) -> Bools:
        activation, neurons = entry.activation, step.neurons[accepted]
        forms = entry.forms.take(neurons)
        if step.regime == "constant":
            excess = forms.coefficients.copy()
            excess[:, -1] = slope = 0.0
            offsets = activation(forms.coefficients[:, -1])
            own_error = evaluation_error(activation, offsets)
        elif activation.piecewise_linear:
            side = 1 if step.regime == "right" else -1
            edge = max(side * point for point in activation.breakpoints)
            excess = self._shortfall(forms, side, edge)
            slope, intercept = activation.tails[side > 0]
            offsets, own_error = np.full(len(neurons), intercept), np.zeros(len(neurons))
        else:
            return np.zeros_like(accepted)
        holds, errors = self._judge(forms._replace(coefficients=excess), entry.typical[neurons])
        errors = scale_errors(errors, activation.lipschitz + abs(slope))
        errors[:, WORST] += own_error
        errors[:, INEXACT] += own_error > 0
        neurons = neurons[holds]
        self._retire(entry, neurons)
        entry.values.offsets[neurons], entry.values.errors[neurons] = offsets[holds], errors[holds]
        if slope and len(neurons):
            entry.values.add_remainder(neurons, np.full(len(neurons), slope), forms.take(holds))
        accepted[accepted] = holds
        return accepted

    def _shortfall(self, forms: Forms, side: int, edge: float) -> Floats:
        """What must be taken from each form for `side * form >= edge` to hold on all inputs."""
        signed = side * forms.coefficients
        worst = np.where(signed > 0, self.atoms.low[forms.columns], self.atoms.high[forms.columns])
        unbounded = np.isinf(worst)
        products = signed * np.where(unbounded, 0.0, worst)
        # Only a sum with a negative term can come out on the wrong side of zero.
        doubt = (signed != 0) & ~unbounded & (worst != 0) & (products <= 0)
        margin = (len(forms.columns) + 4) * UNIT * (np.abs(products).sum(axis=1) + abs(edge)) + TINY
        lowest = products.sum(axis=1) - margin * (doubt.any(axis=1) | (edge != 0))
        excess = np.where(unbounded, signed, 0.0)
        excess[:, -1] = np.minimum(lowest - edge, 0.0)
        return excess

    def conclude(self) -> Finding:
        """Compare the outputs, once every layer has been opened."""
        first, second = self.networks
        if first.head != second.head:
            return Finding(np.inf, agree=False, stable=False)
        ends = self.entries[len(first.layers) - 1], self.entries[-1]
        activated = not all(entry.activation.is_identity for entry in ends)
        bounds, agree, stable, noise_only = [0.0], True, True, True
        float64_share = (FLOAT64_NOISE / self.tolerance.relative) ** 2
        count = first.n_outputs
        for batch in row_batches(count, 1, 256 if activated else max(count, 1)):
            # A softmax sees only the differences between its inputs, so output 0 goes along.
            rows = np.arange(batch.start, batch.stop)
            rows = np.append(0, rows) if first.head and batch.start else rows
            ours, theirs = (self._outputs(entry, rows) for entry in ends)
            accepted, errors, noise = self._compare_outputs(ours, theirs, shift=bool(first.head))
            agree &= bool(accepted.all())
            stable &= bool((errors[:, TYPICAL] <= CONDITIONING**2 * noise).all())
            noise_only &= bool((errors[:, TYPICAL] <= float64_share * noise).all())
            bounds.append(np.max(np.where(errors[:, INEXACT] > 0, errors[:, WORST] + TINY, 0.0)))
        bound = float(np.max(bounds)) * head_lipschitz(first) * _BOUND_ROUNDING
        return Finding(np.inf if np.isnan(bound) else bound, agree, stable, noise_only)

    def _outputs(self, entry: Entry, rows: Ints) -> Entry:
        """An entry whose forms are the values of some neurons of `entry`."""
        if entry.activation.is_identity and len(rows) == len(entry.reach):
            return entry
        if entry.activation.is_identity:
            return self._enter(entry.forms.take(rows), entry.activation, 0)
        picks = np.zeros((len(rows), len(entry.reach)))
        picks[np.arange(len(rows)), rows] = 1
        forms = combine({0: picks}, np.zeros(len(rows)), {0: entry.values}, self.atoms, 0.0)
        return self._enter(forms, entry.activation, 0)

    def _compare_outputs(
        self, ours: Entry, theirs: Entry, *, shift: bool
    ) -> tuple[Bools, Floats, Floats]:
        count = len(ours.reach)
        accepted, errors = np.empty(count, dtype=bool), np.empty((count, 3))
        noise, typical = np.minimum(ours.noise, theirs.noise), ours.typical

        def subtract(rows: slice) -> Forms:
            ones = np.ones(rows.stop - rows.start)
            return self._subtract(theirs.forms.take(rows), ours.forms.take(rows), ones, 0 * ones)

        for rows in row_batches(count, len(ours.forms.columns), _CACHE_ELEMENTS):
            residual = subtract(rows)
            if shift:
                common = subtract(slice(0, 1))
                errors_of_both = residual.errors + common.errors
                errors_of_both[:, INEXACT] += common.coefficients.any()
                residual = Forms(
                    residual.columns,
                    residual.coefficients - common.coefficients,
                    residual.terms + common.terms,
                    errors_of_both,
                )
            peers = ours, np.arange(rows.start, rows.stop), np.ones(rows.stop - rows.start)
            accepted[rows], errors[rows] = self._judge(residual, typical[rows], peers)
        return accepted, errors, noise + noise[0] if shift else noise
