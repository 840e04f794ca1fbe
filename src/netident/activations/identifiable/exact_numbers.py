"""Real numbers whose equality and rational dependence are decidable."""

from __future__ import annotations

import ast
import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from numbers import Rational, Real
from typing import Any, NamedTuple, TypeAlias

from netident.errors import InputError
from netident.parsing import parsing_syntax

_MAX_TEXT = 300
"""Characters. This and the limits below stop a short text from asking for unbounded work."""
_MAX_EXPONENT = 400
"""Of ten. It is past the range of float64."""
_MAX_RADICAND = 10**12
"""Square factors are taken out, which takes factoring it."""
_MAX_TERM_PAIRS = 10_000
"""In one product. Powers of a sum multiply the terms."""
_MAX_COEFFICIENT_BITS = 100_000
"""Each squaring doubles them."""
_MAX_PRECISION_BITS = 1 << 20
"""Terms can cancel to any depth, so the precision is raised until it passes this."""


class Unit(NamedTuple):
    """`sqrt(radicand) * pi**power`, with a square-free radicand.

    Distinct units are rationally independent: such roots are, and π is transcendental.
    """

    radicand: int = 1
    power: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Exact:
    """A sum of rational multiples of square roots and powers of π. Build one with `exact`.

    Supports `+`, `-`, `*`, integer powers, and division by a single term.
    """

    terms: tuple[tuple[Unit, Fraction], ...]

    @staticmethod
    def sum_of(terms: Iterable[tuple[Unit, Fraction]]) -> Exact:
        totals: dict[Unit, Fraction] = defaultdict(Fraction)
        for unit, coefficient in terms:
            totals[unit] += coefficient
        return Exact(tuple(sorted(term for term in totals.items() if term[1])))

    @property
    def rational(self) -> Fraction | None:
        """The number as a fraction; None if it is irrational."""
        if any(unit != Unit() for unit, _ in self.terms):
            return None
        return self.terms[0][1] if self.terms else Fraction(0)

    def approximate(self, bits: int) -> Fraction:
        """A fraction with a relative error below `2**-bits`, however much the terms cancel."""
        if (rational := self.rational) is not None:
            return rational
        from flint import arb, ctx

        precision = bits + 32
        while precision <= _MAX_PRECISION_BITS:
            with ctx.workprec(precision):
                ball: Any = sum(
                    arb(q.numerator) / q.denominator * arb(radicand).sqrt() * arb.pi() ** power
                    for (radicand, power), q in self.terms
                )
                if ball.rel_accuracy_bits() > bits:
                    mantissa, exponent = map(int, ball.mid().man_exp())
                    if abs(exponent) <= 4 * _MAX_PRECISION_BITS:
                        return mantissa * Fraction(2) ** exponent
            precision *= 4
        raise InputError("An exact number is too large, too small, or cancels too far to evaluate.")

    def __float__(self) -> float:
        fraction = self.approximate(100)
        if abs(fraction) > sys.float_info.max:
            raise InputError("An exact number is too large for a float64.")
        return float(fraction)

    def __add__(self, other: ExactLike) -> Exact:
        return Exact.sum_of(self.terms + exact(other).terms)

    def __neg__(self) -> Exact:
        return self * -1

    def __sub__(self, other: ExactLike) -> Exact:
        return self + -exact(other)

    def __rsub__(self, other: ExactLike) -> Exact:
        return -self + other

    def __mul__(self, other: ExactLike) -> Exact:
        others = exact(other).terms
        if len(self.terms) * len(others) > _MAX_TERM_PAIRS:
            raise InputError("A product of exact numbers has too many terms. Simplify them.")
        return Exact.sum_of(_product(*left, *right) for left in self.terms for right in others)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: ExactLike) -> Exact:
        divisor = exact(other)
        if len(divisor.terms) != 1:
            raise InputError(f"Cannot divide exactly by {divisor}: it must be one nonzero term.")
        (((radicand, power), coefficient),) = divisor.terms
        return self * Exact(((Unit(radicand, -power), 1 / (coefficient * radicand)),))

    def __rtruediv__(self, other: ExactLike) -> Exact:
        return exact(other) / self

    def __pow__(self, exponent: ExactLike) -> Exact:
        power = exact(exponent).rational
        if power is None or power.denominator != 1 or abs(power) > 2**62:
            raise InputError(f"An exact power needs a whole exponent, not {exponent}.")
        base, result = self if power >= 0 else 1 / self, exact(1)
        for bit in f"{abs(power.numerator):b}":
            result = result * result * (base if bit == "1" else 1)
        return result

    def __bool__(self) -> bool:
        return bool(self.terms)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Exact):
            return self.terms == other.terms
        return isinstance(other, Real) and self.rational == other

    def __hash__(self) -> int:
        return hash(self.terms if self.rational is None else self.rational)

    def __repr__(self) -> str:
        return " + ".join(_term_text(*term) for term in self.terms).replace("+ -", "- ") or "0"


ExactLike: TypeAlias = Exact | Fraction | float | str

PI = Exact(((Unit(power=1), Fraction(1)),))


def exact(number: ExactLike) -> Exact:
    """Read an integer, a fraction, a float, or text such as `"1/2 + sqrt(2)"` or `"pi**-3"`.

    A float stands for the binary fraction that it holds. In text, `0.1` is one tenth.
    """
    if isinstance(number, Exact):
        return number
    if isinstance(number, str):
        return _parse(number)
    if isinstance(number, Rational):
        return Exact.sum_of([(Unit(), Fraction(int(number.numerator), int(number.denominator)))])
    if isinstance(number, Real) and math.isfinite(number):
        return exact(Fraction(float(number)))
    raise InputError(f"Expected a finite real number or text such as 'sqrt(2)', not {number!r}.")


def sqrt(number: ExactLike) -> Exact:
    """The exact square root of a rational number."""
    from flint import fmpz

    square = exact(number).rational
    if square is None or not 0 <= square.numerator * square.denominator <= _MAX_RADICAND:
        raise InputError(
            f"Cannot take the exact root of {number}: it must be a fraction p/q "
            f"with 0 <= p*q <= {_MAX_RADICAND:.0e}."
        )
    whole = square.numerator * square.denominator
    radicand = math.prod(int(prime) for prime, count in fmpz(whole).factor() if count % 2)
    coefficient = Fraction(math.isqrt(whole // radicand), square.denominator)
    return Exact.sum_of([(Unit(radicand), coefficient)])


def _product(left: Unit, p: Fraction, right: Unit, q: Fraction) -> tuple[Unit, Fraction]:
    common = math.gcd(left.radicand, right.radicand)
    coefficient = p * q * common
    if max(map(int.bit_length, coefficient.as_integer_ratio())) > _MAX_COEFFICIENT_BITS:
        raise InputError("A product of exact numbers has too many digits. Simplify them.")
    return Unit(left.radicand * right.radicand // common**2, left.power + right.power), coefficient


def _term_text(unit: Unit, coefficient: Fraction) -> str:
    factors = [f"sqrt({unit.radicand})"] if unit.radicand != 1 else []
    if unit.power:
        factors.append("pi" if unit.power == 1 else f"pi**{unit.power}")
    if abs(coefficient) != 1 or not factors:
        factors.insert(0, str(abs(coefficient)))
    return "-" * (coefficient < 0) + "*".join(factors)


_OPERATORS: dict[type, Callable[..., Exact]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: exact,
}


@parsing_syntax()
def _parse(text: str) -> Exact:
    source = text.strip()
    refusal = InputError(
        f"Cannot read {text[:80]!r} as an exact number. Use numbers, pi, sqrt(...) and "
        f"+ - * / **, in at most {_MAX_TEXT} characters."
    )

    def evaluate(node: ast.expr) -> Exact:
        match node:
            case ast.Constant(value=int(value)):
                return exact(value)
            case ast.Constant(value=float()):
                decimal = Decimal(str(ast.get_source_segment(source, node)))
                if abs(decimal.adjusted()) <= _MAX_EXPONENT:
                    return exact(Fraction(decimal))
            case ast.Name(id="pi"):
                return PI
            case ast.Call(func=ast.Name(id="sqrt"), args=[square], keywords=[]):
                return sqrt(evaluate(square))
            case ast.UnaryOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](evaluate(node.operand))
            case ast.BinOp() if type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](evaluate(node.left), evaluate(node.right))
        raise refusal

    if len(source) > _MAX_TEXT:
        raise refusal
    try:
        return evaluate(ast.parse(source, mode="eval").body)
    except (SyntaxError, InvalidOperation) as error:
        raise refusal from error
