"""Rewriting two networks over shared atoms, one checked step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from netident.activations import Activation
from netident.arrays import CACHE_ELEMENTS, Bools, Floats, Ints, row_batches
from netident.comparison.checker.forms import (
    ERRORS,
    EXCUSED,
    INEXACT,
    TYPICAL,
    WORST,
    Atoms,
    AtomValues,
    Forms,
    combine,
    scale_errors,
    subtract,
)
from netident.comparison.checker.identities import (
    Identity,
    as_floats,
    is_exact_in_floats,
    relate,
    value_range,
)
from netident.comparison.checker.steps import CloneStep, LinearStep, ProofStep
from netident.comparison.checker.tolerance import Tolerance
from netident.network import BIAS, INPUT, Layer, Network
from netident.network.intervals import evaluation_error, magnitude
from netident.network.rounding import FLOAT64_NOISE
from netident.numerics.float64 import TINY, UNIT

_NEGLIGIBLE = 2.0**-50
"""A term this far below its neuron's size is lost in any float64 sum."""
_LARGEST_INPUT = 1e21
"""An input that only tiny weights read may be large, up to this size. Beyond it lie the weights
that training has let decay, and that converters flush to zero."""
_UNDERFLOW = 1e-280
"""A sum of squares below this may have lost terms to underflow."""
_MAX_EXPONENT = 800
"""Of a scale, so that its products with an identity's constants cannot underflow."""
_OWN_ROUNDING = 16 * UNIT
"""Covers forming one residual, and the rounded constants of an identity."""


@dataclass(eq=False)
class RewrittenLayer:
    """One layer, written over the shared atoms.

    Attributes:
        forms: Of its preactivations.
        reach: Bounds on them, to be multiplied by `max(1, |x|_inf)`.
        peak: Likewise, but from above only. Negative weights on non-negative atoms drop out.
        typical, noise: As for atoms, of the preactivations.
        standing: The neurons that are still atoms.
        relied_on: The neurons that a step has named as partners, which must stay standing.
    """

    activation: Activation
    first_atom: int
    forms: Forms
    reach: Floats
    peak: Floats
    typical: Floats
    noise: Floats
    values: AtomValues
    standing: Bools
    relied_on: Bools


class Rewriter:
    """Call `open` for each of `layers` in turn, and `apply` steps to it.

    Attributes:
        is_strained: Whether any weight was further off than storing it explains.
    """

    def __init__(self, first: Network, second: Network, tolerance: Tolerance) -> None:
        self.networks, self.tolerance = (first, second), tolerance
        self.layers: Sequence[Layer] = (*first.layers, *second.layers)
        self._roundings = (*first.roundings, *second.roundings)
        self.atoms = Atoms(first.n_inputs + sum(layer.width for layer in self.layers))
        self.entries: list[RewrittenLayer] = []
        self._inputs = AtomValues.of_atoms(0, first.n_inputs)
        self._next_atom = first.n_inputs
        self.is_strained = False

    def open(self) -> RewrittenLayer:
        """Write the next layer over the atoms, with all its neurons standing."""
        index, boundary = len(self.entries), len(self.networks[0].layers)
        layer, start = self.layers[index], 0 if index < boundary else boundary
        values = {
            source: self._inputs if source == INPUT else self.entries[start + source].values
            for source in layer.weights
        }
        forms = combine(layer, self._roundings[index], values, self.atoms, self.tolerance)
        if layer.arithmetic.cast is not None:
            self._add_casts(layer, start, forms.errors)
        entry = self.enter(forms, layer.activation, self._next_atom)
        self._next_atom += layer.width
        self.entries.append(entry)
        if layer.activation.is_identity:
            everyone = np.arange(layer.width)
            self._retire(entry, everyone)
            entry.values.add_remainder(everyone, np.ones(layer.width), forms)
        else:
            self._describe_atoms(entry)
        return entry

    def _add_casts(self, layer: Layer, start: int, errors: Floats) -> None:
        arithmetic, inputs = layer.arithmetic, np.ones((2, self.networks[0].n_inputs))
        assert arithmetic.cast is not None
        sizes = {INPUT: inputs, BIAS: np.ones((2, 1))}
        for source in layer.weights.keys() - {INPUT}:
            entry = self.entries[start + source]
            sizes[source] = magnitude(entry.activation, np.stack([entry.reach, entry.typical]))
        errors[:, WORST] += arithmetic.cast_error({s: size[0] for s, size in sizes.items()})
        errors[:, INEXACT] = 1
        for source, block in arithmetic.cast_errors.items():
            errors[:, TYPICAL] += (
                np.square(block / arithmetic.cast.relative) @ sizes[source][1] ** 2
            )

    def enter(self, forms: Forms, activation: Activation, first_atom: int = 0) -> RewrittenLayer:
        count, atoms, columns = len(forms.errors), self.atoms, forms.columns
        sizes, typical = atoms.size[columns], atoms.typical[columns]
        non_negative = np.where(atoms.low[columns] >= 0, sizes, 0.0)
        lengths = np.abs(forms.coefficients)
        reach, raised, spread = (lengths @ np.column_stack([sizes, non_negative, typical])).T
        reach = reach + forms.errors[:, WORST] + TINY * sizes.sum()
        lowered = (raised - forms.coefficients @ non_negative) / 2
        squares = np.square(lengths, out=lengths)
        moments = squares @ np.column_stack([typical**2, atoms.noise[columns]])
        # After an overflow nothing may be excused as small, and NaN fails every comparison.
        energy, inherited = np.where(np.isinf(moments), np.nan, moments).T
        return RewrittenLayer(
            activation,
            first_atom,
            forms,
            reach=reach,
            peak=reach - lowered + 8 * len(columns) * UNIT * reach,
            typical=np.where(energy < _UNDERFLOW, spread, np.sqrt(energy)),
            noise=energy + inherited,
            values=AtomValues.of_atoms(first_atom, count),
            standing=np.ones(count, dtype=bool),
            relied_on=np.zeros(count, dtype=bool),
        )

    def _describe_atoms(self, entry: RewrittenLayer) -> None:
        atoms, activation = self.atoms, entry.activation
        own = slice(entry.first_atom, entry.first_atom + len(entry.reach))
        low, high = value_range(activation)
        # A value that is never negative is largest where the preactivation is.
        sizes = np.stack([entry.peak if low >= 0 else entry.reach, entry.typical])
        atoms.size[own], atoms.typical[own] = magnitude(activation, sizes)
        atoms.noise[own] = activation.lipschitz**2 * entry.noise
        atoms.low[own], atoms.high[own] = low, high

    @staticmethod
    def _retire(entry: RewrittenLayer, neurons: Ints) -> None:
        entry.standing[neurons], entry.values.gains[neurons] = False, 0.0

    def apply(self, step: ProofStep) -> Bools:
        """Check a step on the open layer. Carry out the part that holds, and say which that is."""
        entry = self.entries[-1]
        accepted = entry.standing[step.neurons] & ~entry.relied_on[step.neurons]
        if isinstance(step, LinearStep):
            return accepted if not accepted.any() else self._straighten(entry, step, accepted)
        target = self.entries[step.partner_layer]
        accepted &= target.standing[step.partners] & (
            np.abs(np.log2(np.abs(step.scales))) < _MAX_EXPONENT
        )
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

    def _merge(
        self, entry: RewrittenLayer, target: RewrittenLayer, step: CloneStep, identity: Identity
    ) -> Bools:
        sizes = np.abs(step.scales) if entry.activation.homogeneous else np.ones(len(step.scales))
        numbers = as_floats(identity, sizes)
        accepted, errors = np.empty(len(sizes), dtype=bool), np.empty((len(sizes), len(ERRORS)))
        for rows in row_batches(len(sizes), 2 * len(entry.forms.columns), CACHE_ELEMENTS):
            own, partners = step.neurons[rows], step.partners[rows]
            residual = subtract(
                entry.forms.take(own), target.forms.take(partners), *numbers[:2, rows]
            )
            room = partial(self.bias_slack, entry, own, target, partners, numbers[0, rows])
            accepted[rows], errors[rows] = self.judge(
                residual, entry.typical[own], None if target is entry else room
            )
        neurons, partners = step.neurons[accepted], step.partners[accepted]
        scales, shifts, gains, slopes, offsets = numbers[:, accepted]
        atoms = target.first_atom + partners
        errors = scale_errors(errors[accepted], entry.activation.lipschitz)
        if not is_exact_in_floats(identity):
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

    def bias_slack(
        self,
        ours: RewrittenLayer,
        rows: Ints,
        theirs: RewrittenLayer,
        partners: Ints,
        scales: Floats,
    ) -> Floats:
        """A bias that came out small from a subtraction, as a folded one can, is only as precise
        as the weights around it. Allow the lesser of its row's slack and the median bias's.
        """

        def of(entry: RewrittenLayer, neurons: Ints) -> Floats:
            sizes = entry.forms.terms if entry.forms.own_slack is None else entry.forms.own_slack
            unit = self.tolerance.relative if entry.forms.own_slack is None else 1.0
            median = np.quantile(sizes[:, -1], 0.5, method="lower")
            return unit * np.minimum(sizes[neurons].sum(axis=1), median)

        return np.maximum(of(ours, rows), np.abs(scales) * of(theirs, partners))

    def judge(
        self, residual: Forms, typical: Floats, bias_slack: Callable[[], Floats] | None = None
    ) -> tuple[Bools, Floats]:
        """Which forms are zero up to rounding, and the errors of taking them for zero.

        Args:
            typical: The size of the neuron that each form belongs to.
            bias_slack: Gives more room for each bias, if that is needed.
        """
        atoms, columns = self.atoms, residual.columns
        gaps, sizes = np.abs(residual.coefficients), atoms.size[columns]
        tolerance, errors = self.tolerance, residual.errors.copy()
        slack = residual.slack(tolerance)
        accepted: Bools = np.all(gaps <= slack, axis=1)
        self.is_strained = self.is_strained or not (gaps <= tolerance.storage_share * slack).all()
        beyond = None
        if tolerance.small_unit is not None:
            explained = 2 * tolerance.relative * residual.terms
            beyond = np.where((explained < gaps) & (gaps <= slack), gaps, 0.0)
            plausible = atoms.typical[columns] * self._common_stretch[columns]
            errors[:, EXCUSED] += np.square(beyond / tolerance.small_unit) @ np.square(plausible)
        if len(rows := np.flatnonzero(~accepted)):
            room = np.zeros(len(gaps)) if bias_slack is None else bias_slack()
            accepted[rows], excused = self._excuse(residual.take(rows), typical[rows], room[rows])
            errors[rows, EXCUSED] += excused
        inexact = (errors[:, INEXACT] > 0) | gaps.any(axis=1)
        rounding = _OWN_ROUNDING * (residual.terms @ sizes) + TINY * sizes.sum()
        errors[:, WORST] += np.where(inexact, gaps @ sizes + rounding, 0.0)
        errors[:, INEXACT] = inexact
        if beyond is not None:
            gaps -= beyond
        if tolerance.is_mixed:
            # Each gap counts against its own tensor's precision, not the coarsest.
            finer = np.where(gaps <= slack, tolerance.relative * residual.terms, 0.0)
            gaps *= np.fmax(finer / slack, 1.0)
        gaps /= tolerance.relative
        errors[:, TYPICAL] += np.square(gaps, out=gaps) @ np.square(atoms.typical[columns])
        return accepted, errors

    def _excuse(self, residual: Forms, typical: Floats, bias_slack: Floats) -> tuple[Bools, Floats]:
        """Which forms are within their slack but for small weights, and the EXCUSED of those."""
        columns, gaps = residual.columns, np.abs(residual.coefficients)
        outside = ~(gaps <= residual.slack(self.tolerance))
        effects = gaps * (self.atoms.typical[columns] * self._stretches[columns])
        is_small = effects <= _NEGLIGIBLE * typical[:, None]
        effects = np.where(outside, effects / FLOAT64_NOISE, 0.0)
        is_small[:, -1] |= gaps[:, -1] <= bias_slack
        effects[:, -1] *= FLOAT64_NOISE / self.tolerance.relative
        accepted: Bools = np.all(is_small | ~outside, axis=1)
        return accepted, np.square(effects).sum(axis=1)

    @cached_property
    def _stretches(self) -> Floats:
        """Per atom, a factor on its typical size: over 1 for inputs with only small weights."""
        blocks = (layer.weights[INPUT] for layer in self.layers if INPUT in layer.weights)
        largest = np.zeros(self.networks[0].n_inputs)
        for block in blocks:
            largest = np.maximum(largest, np.abs(block).max(axis=0, initial=0.0))
        stretches = np.ones(self.atoms.one + 1)
        stretches[: len(largest)] = 1 / largest.clip(1 / _LARGEST_INPUT, 1.0)
        return stretches

    @cached_property
    def _common_stretch(self) -> Floats:
        """Like `_stretches`, but over 1 only if all the inputs have small weights."""
        stretches, inputs = np.ones(self.atoms.one + 1), slice(self.networks[0].n_inputs)
        stretches[inputs] = self._stretches[inputs].min(initial=_LARGEST_INPUT)
        return stretches

    def _straighten(self, entry: RewrittenLayer, step: LinearStep, accepted: Bools) -> Bools:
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
        holds, errors = self.judge(forms._replace(coefficients=excess), entry.typical[neurons])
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
