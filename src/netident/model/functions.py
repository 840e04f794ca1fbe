"""The elementwise functions that are units, and their symmetries."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from netident.activations import Activation, get_activation
from netident.activations.activation import Reflection
from netident.arrays import Floats

_ODD, _EVEN = Reflection(sign=-1.0), Reflection(sign=1.0)


@dataclass(frozen=True)
class Function:
    """Two functions are equal when their names are.

    Attributes:
        homogeneity: The `p` for which `g(c * x) = c**p * g(x)` at every `c > 0`, if there is one.
        reflection: How `g(-x)` follows from `g(x)`. Its pivot is zero.
        is_test: Whether its values are 0 and 1.
        is_singular: Whether it or its slope is unbounded near zero.
    """

    name: str
    value: Callable[[Floats], Floats] = field(compare=False, repr=False)
    homogeneity: float | None = None
    reflection: Reflection | None = None
    is_bounded: bool = False
    is_test: bool = False
    is_singular: bool = False


def from_activation(activation: Activation) -> Function:
    reflection = activation.reflection
    return Function(
        activation.spec,
        activation.value,
        1.0 if activation.homogeneous else None,
        reflection if reflection is not None and reflection.pivot == 0 else None,
        is_bounded=activation.is_step,
    )


def power(exponent: float) -> Function:
    reflection = (_ODD if exponent % 2 else _EVEN) if exponent == round(exponent) else None
    return Function(
        f"power({exponent:.7g})",  # An exponent such as 1/3 is stored in either precision.
        lambda x: x**exponent,
        exponent,
        reflection,
        is_singular=exponent < 1,
    )


def _erf(x: Floats) -> Floats:
    from scipy.special import erf

    return erf(x)


def _to_bfloat16(x: Floats) -> Floats:
    import ml_dtypes

    return x.astype(ml_dtypes.bfloat16).astype(np.float64)


def _test(name: str, holds: Callable[[Floats], np.ndarray], flip: Reflection | None) -> Function:
    return Function(name, lambda x: holds(x).astype(np.float64), 0.0, flip, True, is_test=True)


WHOLE_IN_16_BITS = {"float16": 2048, "bfloat16": 256}
"""Up to here, each type holds every whole number."""

FUNCTIONS = {
    function.name: function
    for function in (
        *(from_activation(get_activation(x)) for x in ("relu", "tanh", "arctan")),
        Function("softplus", lambda x: np.logaddexp(0, x), None, Reflection(1.0, slope=-1.0)),
        Function("erf", _erf, None, _ODD, is_bounded=True),
        Function("sin", np.sin, None, _ODD, is_bounded=True),
        Function("cos", np.cos, None, _EVEN, is_bounded=True),
        Function("exp", np.exp),
        Function("log", np.log, is_singular=True),
        Function("to float16", lambda x: x.astype(np.float16).astype(np.float64)),
        Function("to bfloat16", _to_bfloat16),
        Function("floor", np.floor),
        Function("round", np.rint, None, _ODD),
        Function("trunc", np.trunc, None, _ODD),
        # Real arguments can be exactly zero, as after a ReLU, so this test has no reflection.
        _test("positive", lambda x: x > 0, None),
        # The same test, on whole numbers plus a half.
        _test("above", lambda x: x > 0, Reflection(-1.0, offset=1.0)),
        # The difference of two equal infinities is NaN.
        _test("zero", lambda x: ~(np.abs(x) > 0), _EVEN),
    )
}
