"""Checking a mapping, and evaluating a network, in exact rational arithmetic."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import islice
from typing import TypeAlias

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.comparison.checker.identities import relate, value_range
from netident.comparison.checker.steps import LinearStep, ProofStep
from netident.network import INPUT, Network

MAX_PRODUCTS = 300_000
"""Rational arithmetic is slow, so it gives up after about a second's worth."""

Atom: TypeAlias = tuple[int, int]
ExactForm: TypeAlias = dict[Atom, Fraction]

_ONE: Atom = (INPUT, -1)


class _NotExactError(Exception):
    """A step does not hold exactly, or the budget is spent."""


def is_exact(first: Network, second: Network, steps: Sequence[ProofStep]) -> bool:
    """Whether the mapping shows the networks equal with no error at all.

    Scales are worked out afresh, since a ratio such as 1/3 has no float.
    """
    rewriting = _Rewriting(first, second, steps)
    ends = len(first.layers) - 1, len(rewriting.layers) - 1
    try:
        gaps = (
            rewriting.add([(1, rewriting.value(ends[1], k)), (-1, rewriting.value(ends[0], k))])
            for k in range(first.n_outputs)
        )
        allowed = next(gaps, {}) if first.head else {}
        if first.head != second.head or any(gap != allowed for gap in gaps):
            return False
        while rewriting.unchecked:
            rewriting.unchecked.popleft()()
    except (_NotExactError, RecursionError):
        return False
    return True


class _Rewriting:
    """Works from the outputs back, so that dead neurons are never looked at.

    Attributes:
        unchecked: Claims that were used on trust. Checking them last finds a flaw sooner.
    """

    def __init__(self, first: Network, second: Network, steps: Sequence[ProofStep]) -> None:
        self.layers, self.boundary = (*first.layers, *second.layers), len(first.layers)
        self.claims = {
            (step.layer, neuron): (step, position)
            for step in steps
            for position, neuron in enumerate(step.neurons.tolist())
        }
        self.products = 0
        self.unchecked: deque[Callable[[], None]] = deque()
        self.value = cache(self._value)
        self.preactivation = cache(self._preactivation)

    def add(self, parts: Iterable[tuple[Fraction | int, ExactForm]]) -> ExactForm:
        total: ExactForm = defaultdict(Fraction)
        for factor, form in parts:
            self.products += len(form)
            if self.products > MAX_PRODUCTS:
                raise _NotExactError
            for atom, coefficient in form.items():
                total[atom] += factor * coefficient
        return {atom: coefficient for atom, coefficient in total.items() if coefficient}

    def _preactivation(self, index: int, neuron: int) -> ExactForm:
        layer, start = self.layers[index], 0 if index < self.boundary else self.boundary
        parts = [(Fraction(layer.bias[neuron]), {_ONE: Fraction(1)})]
        for source, block in layer.weights.items():
            origin = source if source == INPUT else start + source
            for column in np.flatnonzero(block[neuron]).tolist():
                parts.append((Fraction(block[neuron, column]), self.value(origin, column)))
        return self.add(parts)

    def _value(self, index: int, neuron: int) -> ExactForm:
        if index != INPUT and self.layers[index].activation.is_identity:
            return self.preactivation(index, neuron)
        if (index, neuron) not in self.claims:
            return {(index, neuron): Fraction(1)}
        step, position = self.claims[index, neuron]
        if isinstance(step, LinearStep):
            form = self.preactivation(index, neuron)
            return self._straighten(self.layers[index].activation, form, step)
        partner = step.partner_layer, int(step.partners[position])
        return self._merge((index, neuron), partner, float(step.scales[position]))

    def _merge(self, own: Atom, partner: Atom, scale: float) -> ExactForm:
        activation = self.layers[own[0]].activation
        identity = relate(activation, self.layers[partner[0]].activation, scale < 0, 0.0)
        if identity is None or not identity.exact:
            raise _NotExactError
        size, one = Fraction(abs(scale) if activation.homogeneous else 1), {_ONE: Fraction(1)}

        def check() -> None:
            parts = [(size * identity.scale, self.preactivation(*partner)), (identity.shift, one)]
            if self.preactivation(*own) != self.add(parts):
                raise _NotExactError

        if activation.homogeneous and math.frexp(abs(scale))[0] != 0.5:
            for atom, coefficient in islice(self.preactivation(*partner).items(), 1):
                size = abs(self.preactivation(*own).get(atom, 0) / coefficient)
            check()
        else:
            self.unchecked.append(check)
        parts = [(size * identity.gain, {partner: Fraction(1)}), (identity.offset, one)]
        if identity.slope:
            parts.append((size * identity.slope, self.preactivation(*partner)))
        return self.add(parts)

    def _straighten(self, activation: Activation, form: ExactForm, step: LinearStep) -> ExactForm:
        one, constant = {_ONE: Fraction(1)}, form.get(_ONE, Fraction(0))
        if step.regime == "constant":
            if form.keys() - {_ONE}:
                raise _NotExactError
            return self.add([(_exact_value(activation, constant), one)])
        side = 1 if step.regime == "right" else -1
        lowest = side * constant
        for atom in form.keys() - {_ONE}:
            signed = side * form[atom]
            end = np.inf if atom[0] == INPUT else self._range(atom)[signed < 0]
            if np.isinf(end):
                raise _NotExactError
            lowest += signed * Fraction(end)
        if not activation.piecewise_linear or any(
            lowest < side * point for point in activation.breakpoints
        ):
            raise _NotExactError
        slope, intercept = map(Fraction, activation.tails[side > 0])
        return self.add([(slope, form), (intercept, one)])

    def _range(self, atom: Atom) -> tuple[float, float]:
        return value_range(self.layers[atom[0]].activation)


def _exact_value(activation: Activation, z: Fraction) -> Fraction:
    if activation.piecewise_linear:
        points = activation.breakpoints
        if not points or z <= points[0] or z >= points[-1]:
            slope, intercept = map(Fraction, activation.tails[bool(points) and z > points[0]])
            return slope * z + intercept
        if len(points) == 2:
            left, right = map(Fraction, points)
            low, high = _exact_value(activation, left), _exact_value(activation, right)
            return low + (high - low) * (z - left) / (right - left)
    elif (mirror := activation.reflection) and mirror.sign < 0 and 2 * z == mirror.pivot:
        return (Fraction(mirror.slope) * z + Fraction(mirror.offset)) / 2
    raise _NotExactError


def evaluate_exactly(network: Network, point: Floats) -> list[Fraction] | None:
    """The outputs before the head, if the network is piecewise linear and small enough."""
    if network.n_parameters > MAX_PRODUCTS // 4 or not all(
        layer.activation.piecewise_linear for layer in network.layers
    ):
        return None
    rational: Callable[[Floats], np.ndarray] = np.frompyfunc(Fraction, 1, 1)
    values = {INPUT: rational(point)}
    try:
        for index, layer in enumerate(network.layers):
            total = rational(layer.bias)
            for source, block in layer.weights.items():
                total = total + rational(block) @ values[source]
            values[index] = np.array([_exact_value(layer.activation, z) for z in total], object)
    except _NotExactError:
        return None
    return list(values[len(network.hidden)])
