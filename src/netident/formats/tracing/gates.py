"""Recognising activations that a model spells out: GELU, SiLU, softplus and softsign.

The nodes are evaluated as algebra on `p(x) + q(x) * gate(r(x))`, for polynomials p, q and r.
The order in which an exporter multiplies therefore does not matter, and nothing is judged by
sample values, which could miss a narrow difference.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.polynomial import Polynomial

from netident.formats.tracing.operations import SOFTPLUS_THRESHOLD
from netident.formats.tracing.signal import Signal
from netident.network import FLOAT64, Precision
from netident.network.rounding import FLOAT32_NOISE, declared_precision

_GATES = ("Erf", "Tanh", "Sigmoid", "Softplus", "Abs")
ELEMENTWISE = {
    *_GATES,
    *("Erfc", "Add", "Sub", "Mul", "Div", "Neg", "Pow", "Identity", "Greater", "Where"),
}
_MAX_NODES, _MAX_DEGREE = 24, 4
"""Room for GELU's tanh form, the longest spelling, with its cubic."""
_ZERO, _ONE, _X = Polynomial([0.0]), Polynomial([1.0]), Polynomial([0.0, 1.0])
_FLOAT64_GAP = 1e-15
"""A few roundings, which is all that multiplying out two equal polynomials leaves."""


class NamedStep(Protocol):
    """A step between named values. Its operator is named as in ONNX."""

    @property
    def operator(self) -> str: ...
    @property
    def inputs(self) -> tuple[str, ...]: ...
    @property
    def outputs(self) -> tuple[str, ...]: ...


_N = TypeVar("_N", bound=NamedStep)


class Match(NamedTuple):
    """`outer * activation(inner * root)`."""

    root: Signal
    activation: str
    inner: float
    outer: float


class _OtherFormError(Exception):
    """The nodes compute something that is not of the gated form."""


class _GateForm(NamedTuple):
    p: Polynomial
    q: Polynomial = _ZERO
    gate: str = ""
    r: Polynomial = _ZERO

    def plus(self, other: _GateForm) -> _GateForm:
        if self.gate and other.gate:
            raise _OtherFormError
        return (self if self.gate else other)._replace(p=self.p + other.p)

    def times(self, other: _GateForm) -> _GateForm:
        gated, plain = (self, other) if self.gate else (other, self)
        if plain.gate or max(len(gated.p), len(gated.q)) + len(plain.p) > _MAX_DEGREE + 2:
            raise _OtherFormError
        return gated._replace(p=gated.p * plain.p, q=gated.q * plain.p)

    def number(self) -> float:
        if self.gate or self.p.trim().degree():
            raise _OtherFormError
        return float(self.p.coef[0])


def recognise(
    last: _N, values: Mapping[str, Any], producers: Mapping[str, _N], order: Mapping[_N, int]
) -> Match | None:
    """Walk back from `last` to a tensor on which alone it depends, and name the function."""
    nodes: list[_N] = []
    frontier = {last.outputs[0]}
    while len(nodes) < _MAX_NODES and frontier & producers.keys():
        name = max(frontier & producers.keys(), key=lambda name: order[producers[name]])
        node = producers[name]
        if node.operator not in ELEMENTWISE:
            return None
        nodes.append(node)
        frontier.remove(name)
        frontier.update(x for x in node.inputs if not isinstance(values.get(x), np.ndarray))
        if len(frontier) == 1 and isinstance(values.get(root := min(frontier)), Signal):
            try:
                return _match(nodes[::-1], root, values)
            except _OtherFormError:
                continue
    return None


def _match(nodes: Sequence[NamedStep], root: str, values: Mapping[str, Any]) -> Match:
    forms, coarsest = {root: _GateForm(_X)}, FLOAT64
    for node in nodes:
        for name in set(node.inputs) - forms.keys():
            constant = values[name]
            if constant.size != 1 or constant.ndim > values[root].ndim:
                raise _OtherFormError
            forms[name] = _GateForm(Polynomial([float(constant.item())]))
            coarsest = Precision.coarsest(coarsest, declared_precision(constant) or FLOAT64)
        forms[node.outputs[0]] = _apply(node.operator, *(forms[name] for name in node.inputs))
    activation, inner, outer, deviation = _name(forms[nodes[-1].outputs[0]], 8 * coarsest.relative)
    signal = values[root]
    if deviation > FLOAT32_NOISE:
        # 16-bit constants are visibly not GELU's. They do no more than a cast this coarse would.
        signal = replace(
            signal, table=signal.table.rounded_to(replace(coarsest, relative=deviation))
        )
    return Match(signal, activation, inner, outer)


def _apply(operator: str, a: _GateForm, *others: _GateForm) -> _GateForm:
    minus = _GateForm(-_ONE)
    match operator, others:
        case "Identity", ():
            return a
        case "Neg", ():
            return a.times(minus)
        case "Add", (b,):
            return a.plus(b)
        case "Sub", (b,):
            return a.plus(b.times(minus))
        case "Mul", (b,):
            return a.times(b)
        case "Div", (b,) if b.gate == "Abs" and not a.gate:
            return _softsign(a, b)
        case "Div", (b,) if b.number():
            return a.times(_GateForm(_ONE / b.number()))
        case "Pow", (b,) if b.number() in (2, 3):
            return a.times(a) if b.number() == 2 else a.times(a).times(a)
        case "Greater", (b,) if not a.gate and b.number() >= SOFTPLUS_THRESHOLD:
            return _GateForm(_ZERO, _ONE, "Greater", a.p)
        case "Where", (line, curve) if _guards_softplus(a, line, curve):
            return curve
        case "Erfc", () if not a.gate:  # No ONNX operator, but tf2onnx leaves it in its GELU.
            return _GateForm(_ONE, -_ONE, "Erf", a.p)
        case _, () if operator in _GATES and not a.gate:
            return _GateForm(_ZERO, _ONE, operator, a.p)
    raise _OtherFormError


def _softsign(top: _GateForm, bottom: _GateForm) -> _GateForm:
    """`a * x / (p + q * abs(r * x))`."""
    (a,), (r,) = _coefficients(top.p, 1), _coefficients(bottom.r, 1)
    (p,), (q,) = _coefficients(bottom.p, 0), _coefficients(bottom.q, 0)
    if p * q <= 0:
        raise _OtherFormError
    return _GateForm(_ZERO, _ONE * a / (q * abs(r)), "Softsign", _X * q * abs(r) / p)


def _guards_softplus(condition: _GateForm, line: _GateForm, curve: _GateForm) -> bool:
    """PyTorch switches softplus to its asymptote where the two have all but met."""
    gap = (curve.p + curve.q * curve.r - line.p).coef
    return (
        (condition.gate, line.gate, curve.gate) == ("Greater", "", "Softplus")
        and condition.r == curve.r
        and np.abs(gap).max() <= _FLOAT64_GAP * np.abs(line.p.coef).max()
    )


def _coefficients(polynomial: Polynomial, *powers: int) -> list[float]:
    """Those of the given powers, which must be the only ones present."""
    if list(np.flatnonzero(polynomial.coef)) != list(powers):
        raise _OtherFormError
    return [float(polynomial.coef[power]) for power in powers]


def _name(form: _GateForm, tolerance: float) -> tuple[str, float, float, float]:
    """The activation, its inner and outer factors, and how far its constants are from the ideal."""
    if form.gate in ("Softplus", "Softsign", "Sigmoid"):
        _coefficients(form.p)
        (inner,) = _coefficients(form.r, 1)
        if form.gate != "Sigmoid":
            return form.gate.lower(), inner, _coefficients(form.q, 0)[0], 0.0
        return "silu", inner, _coefficients(form.q, 1)[0] / inner, 0.0
    (half,), (gated,) = _coefficients(form.p, 1), _coefficients(form.q, 1)
    if abs(gated) != abs(half):
        raise _OtherFormError
    argument, deviation = form.r * (gated / half), 0.0  # Both gates are odd.
    if form.gate == "Erf":
        activation, inner = "gelu", _coefficients(argument, 1)[0] * math.sqrt(2)
    elif form.gate == "Tanh":
        linear, cubic = _coefficients(argument, 1, 3)
        activation, inner = "gelu_tanh", linear / math.sqrt(2 / math.pi)
        if not (deviation := abs(cubic / (0.044715 * linear * inner**2) - 1)) <= tolerance:
            raise _OtherFormError
    else:
        raise _OtherFormError
    if math.isclose(inner, 1, rel_tol=tolerance):
        inner, deviation = 1.0, deviation + abs(inner - 1)
    return activation, inner, 2 * half / inner, deviation
