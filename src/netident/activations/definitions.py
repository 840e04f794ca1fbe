"""Every named activation. Adding one here makes it known to all algorithms."""

import ast
import inspect
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from netident.activations.activation import Activation, Line, Reflection, Rescaling
from netident.activations.continuation import Complexes, Continuation, PoleColumn
from netident.arrays import Floats
from netident.errors import InputError
from netident.parsing import parsing_syntax

ActivationLike: TypeAlias = str | Activation

_FLAT, _DIAGONAL = Line(0.0, 0.0), Line(1.0, 0.0)
_ODD = Reflection(sign=-1.0)
_RAMP = Reflection(sign=1.0, slope=-1.0)
_GELU_GAIN, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""Hendrycks and Gimpel's constants for the tanh form."""
_LOGISTIC_POLES = PoleColumn(2 * math.pi)
_MAX_SPEC_LENGTH = 500
"""A name may come from a stranger's file, and is matched by patterns and quoted in errors."""


def _levels(left: float, right: float) -> tuple[Line, Line]:
    return Line(0.0, left), Line(0.0, right)


def _logistic(x: Floats) -> Floats:
    with np.errstate(over="ignore"):
        return 1 / (1 + np.exp(-x))


def _logistic_slope(x: Floats) -> Floats:
    decay = np.exp(-np.abs(x))
    return decay / (1 + decay) ** 2


def _logistic_bend(x: Floats) -> Floats:
    return -_logistic_slope(x) * np.tanh(x / 2)


def _complex_logistic(z: Complexes) -> Complexes:
    return (1 + np.tanh(z / 2)) / 2


def _complex_logistic_slope(z: Complexes) -> Complexes:
    return (1 - np.tanh(z / 2) ** 2) / 4


def _softplus(x: Floats) -> Floats:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _normal_cdf(x: Floats) -> Floats:
    from scipy.special import ndtr

    return ndtr(x)


def _normal_pdf(x: Floats) -> Floats:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _require_positive(**parameters: float) -> None:
    for key, value in parameters.items():
        if value <= 0:
            raise InputError(f"The activation's parameter {key} must be positive, not {value}.")


def identity() -> Activation:
    return Activation(
        name="identity",
        value=lambda x: x,
        derivative=np.ones_like,
        second_derivative=np.zeros_like,
        slopes=(1.0, 1.0),
        tails=(_DIAGONAL, _DIAGONAL),
        reach=0.0,
        piecewise_linear=True,
        homogeneous=True,
        reflection=_ODD,
        inflections=(),
        continuation=Continuation(lambda z: z, np.ones_like),
    )


def relu() -> Activation:
    return leaky_relu(0.0)


def leaky_relu(slope: float = 0.01) -> Activation:
    if slope == 1:
        return identity()
    choose = np.maximum if slope < 1 else np.minimum
    return Activation(
        name="leaky_relu" if slope else "relu",
        parameters=(("slope", slope),) if slope else (),
        value=lambda x: choose(x, slope * x if slope else 0.0),
        derivative=lambda x: np.where(x > 0, 1.0, slope) if slope else np.greater(x, 0) * 1.0,
        second_derivative=np.zeros_like,
        slopes=(min(slope, 1.0), max(slope, 1.0)),
        tails=(Line(slope, 0.0), _DIAGONAL),
        reach=0.0,
        breakpoints=(0.0,),
        piecewise_linear=True,
        homogeneous=True,
        valley=0.0 if slope < 0 else None,
        reflection=Reflection(sign=1.0, slope=-(1 + slope)),
        inflections=(),
    )


def _clip(low: float, high: float, **identity: Any) -> Activation:
    return Activation(
        value=lambda x: np.clip(x, low, high),
        derivative=lambda x: ((x > low) & (x < high)).astype(np.float64),
        second_derivative=np.zeros_like,
        slopes=(0.0, 1.0),
        tails=_levels(low, high),
        reach=high,
        breakpoints=(low, high),
        piecewise_linear=True,
        reflection=Reflection(sign=-1.0, offset=low + high, pivot=low + high),
        inflections=(),
        **identity,
    )


def clipped_relu(cap: float = 1.0) -> Activation:
    """`min(max(x, 0), cap)`; ReLU6 has cap 6."""
    _require_positive(cap=cap)
    if cap == 1:
        return _clip(0.0, 1.0, name="clipped_relu")
    rescaling = Rescaling(clipped_relu(), outer=cap, inner=1 / cap)
    return _clip(0.0, cap, name="clipped_relu", parameters=(("cap", cap),), rescaling=rescaling)


def clipped_identity(a: float = 1.0) -> Activation:
    """`min(max(x, -a), a)`, also called hard tanh."""
    _require_positive(a=a)
    rescaling = Rescaling(clipped_relu(), outer=2 * a, inner=0.5 / a, shift=0.5, offset=-a)
    return _clip(-a, a, name="clipped_identity", parameters=(("a", a),), rescaling=rescaling)


def elu(alpha: float = 1.0) -> Activation:
    _require_positive(alpha=alpha)

    def left_slope(x: Floats) -> Floats:
        return alpha * np.exp(np.minimum(x, 0))

    return Activation(
        name="elu",
        parameters=(("alpha", alpha),) if alpha != 1 else (),
        value=lambda x: np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0)),
        derivative=lambda x: np.where(x > 0, 1.0, left_slope(x)),
        second_derivative=lambda x: np.where(x > 0, 0.0, left_slope(x)),
        slopes=(0.0, max(alpha, 1.0)),
        tails=(Line(0.0, -alpha), _DIAGONAL),
        reach=38.0,
        breakpoints=(0.0,),
        inflections=(),
    )


def softplus() -> Activation:
    return Activation(
        name="softplus",
        value=_softplus,
        derivative=_logistic,
        second_derivative=_logistic_slope,
        slopes=(0.0, 1.0),
        tails=(_FLAT, _DIAGONAL),
        reach=38.0,
        reflection=_RAMP,
        inflections=(),
    )


def silu() -> Activation:
    return Activation(
        name="silu",
        value=lambda x: x * _logistic(x),
        derivative=lambda x: _logistic(x) + x * _logistic_slope(x),
        second_derivative=lambda x: 2 * _logistic_slope(x) + x * _logistic_bend(x),
        slopes=(-0.0999, 1.0999),
        tails=(_FLAT, _DIAGONAL),
        reach=42.0,
        valley=-1.2784645427610738,
        reflection=_RAMP,
        inflections=(-2.3993572805154675, 2.3993572805154675),
        continuation=Continuation(
            lambda z: z * _complex_logistic(z),
            lambda z: _complex_logistic(z) + z * _complex_logistic_slope(z),
            _LOGISTIC_POLES,
        ),
    )


def gelu() -> Activation:
    def value(x: Any) -> Any:
        return x * _normal_cdf(x)

    def derivative(x: Any) -> Any:
        return _normal_cdf(x) + x * _normal_pdf(x)

    return Activation(
        name="gelu",
        value=value,
        derivative=derivative,
        second_derivative=lambda x: (2 - x * x) * _normal_pdf(x),
        slopes=(-0.129, 1.129),
        tails=(_FLAT, _DIAGONAL),
        reach=9.0,
        valley=-0.7517915246935645,
        reflection=_RAMP,
        inflections=(-math.sqrt(2), math.sqrt(2)),
        continuation=Continuation(value, derivative),
    )


def gelu_tanh() -> Activation:
    """The tanh form of GELU, written as `x * logistic(u(x))` for a cubic `u`."""

    def u(x: Floats) -> Floats:
        return 2 * _GELU_GAIN * x * (1 + _GELU_CUBIC * x * x)

    def du(x: Floats) -> Floats:
        return 2 * _GELU_GAIN * (1 + 3 * _GELU_CUBIC * x * x)

    def second_derivative(x: Floats) -> Floats:
        ddu = 12 * _GELU_GAIN * _GELU_CUBIC * x
        return _logistic_slope(u(x)) * (2 * du(x) + x * ddu) + x * _logistic_bend(u(x)) * du(x) ** 2

    return Activation(
        name="gelu_tanh",
        value=lambda x: x * _logistic(u(x)),
        derivative=lambda x: _logistic(u(x)) + x * du(x) * _logistic_slope(u(x)),
        second_derivative=second_derivative,
        slopes=(-0.1291, 1.1291),
        tails=(_FLAT, _DIAGONAL),
        reach=8.0,
        valley=-0.7524614220710163,
        reflection=_RAMP,
        inflections=(-1.4185040087908283, 1.4185040087908283),
    )


def tanh() -> Activation:
    return Activation(
        name="tanh",
        value=np.tanh,
        derivative=lambda x: 4 * _logistic_slope(2 * x),
        second_derivative=lambda x: 8 * _logistic_bend(2 * x),
        slopes=(0.0, 1.0),
        tails=_levels(-1.0, 1.0),
        reach=19.0,
        reflection=_ODD,
        inflections=(0.0,),
        continuation=Continuation(np.tanh, lambda z: 1 - np.tanh(z) ** 2, PoleColumn(math.pi)),
    )


def sigmoid() -> Activation:
    return Activation(
        name="sigmoid",
        value=_logistic,
        derivative=_logistic_slope,
        second_derivative=_logistic_bend,
        slopes=(0.0, 0.25),
        tails=_levels(0.0, 1.0),
        reach=38.0,
        reflection=Reflection(sign=-1.0, offset=1.0),
        rescaling=Rescaling(tanh(), outer=0.5, inner=0.5, offset=0.5),
        inflections=(0.0,),
        continuation=Continuation(_complex_logistic, _complex_logistic_slope, _LOGISTIC_POLES),
    )


def arctan() -> Activation:
    return Activation(
        name="arctan",
        value=np.arctan,
        derivative=lambda x: 1 / (1 + x * x),
        second_derivative=lambda x: -2 * x / (1 + x * x) ** 2,
        slopes=(0.0, 1.0),
        tails=_levels(-math.pi / 2, math.pi / 2),
        reflection=_ODD,
        inflections=(0.0,),
    )


def softsign() -> Activation:
    return Activation(
        name="softsign",
        value=lambda x: x / (1 + np.abs(x)),
        derivative=lambda x: (1 + np.abs(x)) ** -2,
        second_derivative=lambda x: -2 * np.sign(x) * (1 + np.abs(x)) ** -3,
        slopes=(0.0, 1.0),
        tails=_levels(-1.0, 1.0),
        breakpoints=(0.0,),
        reflection=_ODD,
        inflections=(),
    )


def isru(a: float = 1.0) -> Activation:
    """The inverse square root unit, `x / sqrt(1 + a * x**2)`."""
    _require_positive(a=a)
    root = math.sqrt(a)
    return Activation(
        name="isru",
        parameters=(("a", a),),
        value=lambda x: x / np.hypot(1, root * x),
        derivative=lambda x: np.hypot(1, root * x) ** -3,
        second_derivative=lambda x: -3 * a * x * np.hypot(1, root * x) ** -5,
        slopes=(0.0, 1.0),
        tails=_levels(-1 / root, 1 / root),
        reflection=_ODD,
        rescaling=None if a == 1 else Rescaling(isru(), outer=1 / root, inner=root),
        inflections=(0.0,),
    )


def soft_clipping(a: float = 1.0) -> Activation:
    """`log((1 + exp(a * x)) / (1 + exp(a * (x - 1)))) / a`, a smooth clipped ReLU."""
    _require_positive(a=a)

    def excess(x: Floats) -> Floats:
        return np.log1p(np.exp(-a * np.abs(x))) / a

    def value(x: Floats) -> Floats:
        if a < 1:  # The two excesses are about log(2) / a each, and would cancel.
            return np.log1p(math.expm1(a) * _logistic(a * (x - 1))) / a
        return np.clip(x, 0, 1) + (excess(x) - excess(x - 1))

    return Activation(
        name="soft_clipping",
        parameters=(("a", a),),
        value=value,
        derivative=lambda x: _logistic(a * x) - _logistic(a * (x - 1)),
        second_derivative=lambda x: a * (_logistic_slope(a * x) - _logistic_slope(a * (x - 1))),
        slopes=(0.0, math.nextafter(math.tanh(a / 4), 2.0)),
        tails=_levels(0.0, 1.0),
        reach=1 + 38 / a,
        reflection=Reflection(sign=-1.0, offset=1.0, pivot=1.0),
        inflections=(0.5,),
    )


_BUILDERS: dict[str, Callable[..., Activation]] = {
    builder.__name__: builder
    for builder in (
        *(relu, leaky_relu, clipped_relu, elu, softplus, silu, gelu, gelu_tanh, tanh, sigmoid),
        *(arctan, softsign, isru, clipped_identity, soft_clipping, identity),
    )
}
_ALIASES = {"linear": "identity", "logistic": "sigmoid", "swish": "silu", "gelu_new": "gelu_tanh"}
NAMES = tuple(_BUILDERS)
IDENTITY = identity()


def named_activation(activation: ActivationLike) -> Activation:
    """One of the activations above, by its name and parameters."""
    return activation if isinstance(activation, Activation) else _from_spec(normalised(activation))


def normalised(spec: str) -> str:
    if not isinstance(spec, str):
        raise InputError(f"An activation is a name such as 'relu', not {spec!r}.")
    return spec.strip().lower().replace("-relu", "_relu")[:_MAX_SPEC_LENGTH]


@lru_cache(maxsize=256)
@parsing_syntax()
def _from_spec(spec: str) -> Activation:
    name = spec.partition("(")[0].strip()
    builder = _BUILDERS.get(_ALIASES.get(name, name))
    if builder is None:
        raise InputError(f"Unknown activation {spec[:80]!r}. Known ones: {', '.join(NAMES)}.")
    if "(" not in spec:
        return builder()
    try:
        call = ast.parse(spec, mode="eval").body
        if not isinstance(call, ast.Call):
            raise ValueError(spec)
        arguments = inspect.signature(builder).bind(
            *map(_finite_number, call.args),
            **{str(keyword.arg): _finite_number(keyword.value) for keyword in call.keywords},
        )
    except (SyntaxError, TypeError, ValueError, OverflowError) as error:
        expected = ", ".join(inspect.signature(builder).parameters) or "none"
        raise InputError(
            f"Cannot read the activation {spec[:80]!r}. Its parameters, as finite numbers: "
            f"{expected}."
        ) from error
    return builder(**arguments.arguments)


def _finite_number(node: ast.expr) -> float:
    number = float(ast.literal_eval(node))
    if not math.isfinite(number):
        raise ValueError(number)
    return number
