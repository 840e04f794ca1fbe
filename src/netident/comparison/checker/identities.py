"""The identities that write one neuron in terms of another, derived in exact arithmetic."""

import math
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from netident.activations import Activation, Rescaling
from netident.arrays import Floats

_ZERO, _ONE = Fraction(0), Fraction(1)


class Identity(NamedTuple):
    """`own(scale * z + shift) = gain * other(z) + slope * z + offset`.

    Between homogeneous activations it holds for all positive multiples of its numbers.

    Attributes:
        exact: False if it rests on a rounded constant, such as 1/6, or on a near match.
        mismatch: `(rate, constant)`: the sides differ by at most `rate * |scale * z| + constant`,
            because a parameter of the activation was stored in two precisions.
    """

    scale: Fraction
    shift: Fraction
    gain: Fraction
    slope: Fraction
    offset: Fraction
    exact: bool = True
    mismatch: tuple[float, float] = (0.0, 0.0)


@lru_cache(maxsize=256)
def relate(own: Activation, other: Activation, flipped: bool, relative: float) -> Identity | None:
    """The identity with a negative scale if `flipped`, else a positive one, where one is known.

    Args:
        relative: How far apart two parameters of one activation may be and count as equal.
    """
    if own.is_identity or other.is_identity:
        return None
    if own == other:
        return _reflection(own, flipped)
    if (mismatch := _near_match(own, other, relative)) is not None:
        identity = _reflection(own, flipped)
        return identity and identity._replace(exact=False, mismatch=mismatch)
    if own.homogeneous and other.homogeneous:
        return _between_kinks(own, other, flipped)
    return _through_base(own, other, flipped)


def _reflection(activation: Activation, flipped: bool) -> Identity | None:
    if not flipped:
        return Identity(_ONE, _ZERO, _ONE, _ZERO, _ZERO)
    if activation.reflection is None:
        return None
    sign, slope, offset, pivot = map(Fraction, activation.reflection)
    if activation.homogeneous:
        # The stored slope is this sum, rounded.
        slope = -sum((Fraction(tail.slope) for tail in activation.tails), _ZERO)
    return Identity(-_ONE, pivot, sign, slope, offset)


def _near_match(own: Activation, other: Activation, relative: float) -> tuple[float, float] | None:
    """For kinks at zero whose parameter scales the left half, the tails bound the difference."""
    if own.name != other.name or own.breakpoints != (0.0,) or not own.is_kink:
        return None
    if own.tails[1] != other.tails[1]:
        return None
    pairs = list(zip(own.tails[0], other.tails[0], strict=True))
    if any(abs(x - y) > relative * min(abs(x), abs(y)) for x, y in pairs):
        return None
    rate, constant = (2 * abs(x - y) for x, y in pairs)
    return rate, constant


def _between_kinks(own: Activation, other: Activation, flipped: bool) -> Identity | None:
    """Each homogeneous activation is a multiple of any other, plus a linear term."""
    inner = _reflection(other, flipped)
    if inner is None:
        return None
    (left, right), (other_left, other_right) = (
        [Fraction(tail.slope) for tail in activation.tails] for activation in (own, other)
    )
    gain = (right - left) / (other_right - other_left)
    slope = gain * inner.slope + (right - gain * other_right) * inner.scale
    return inner._replace(gain=gain * inner.gain, slope=slope)


def standardise(activation: Activation) -> tuple[float, float]:
    """`(a, b)` such that clones share `a * z + b`, up to sign and, if homogeneous, scale."""
    base, _, inner, shift, _ = _rescaling_of(activation)
    return inner, shift - (base.reflection.pivot / 2 if base.reflection else 0.0)


def _rescaling_of(activation: Activation) -> Rescaling:
    return activation.rescaling or Rescaling(activation, outer=1.0, inner=1.0)


def _through_base(own: Activation, other: Activation, flipped: bool) -> Identity | None:
    """Both are rescalings of one function, as tanh and sigmoid are."""
    (base, *ours), (other_base, *theirs) = _rescaling_of(own), _rescaling_of(other)
    middle = _reflection(base, flipped) if base == other_base else None
    if middle is None or middle.slope:
        return None
    outer, inner, shift, offset = map(Fraction, ours)
    other_outer, other_inner, other_shift, other_offset = map(Fraction, theirs)
    gain = outer * middle.gain / other_outer
    return Identity(
        scale=middle.scale * other_inner / inner,
        shift=(middle.scale * other_shift + middle.shift - shift) / inner,
        gain=gain,
        slope=_ZERO,
        offset=offset + outer * middle.offset - gain * other_offset,
        exact=_is_unrounded(own) and _is_unrounded(other),
    )


def _is_unrounded(activation: Activation) -> bool:
    """Whether its rescaling holds exactly: roots and inverses of powers of four do."""
    if activation.rescaling is None:
        return True
    numbers = (activation.rescaling.inner, *(value for _, value in activation.parameters))
    return all(math.frexp(number)[0] == 0.5 for number in numbers)


def as_floats(identity: Identity, sizes: Floats) -> Floats:
    """Rows of scale, shift, gain, slope and offset, for each positive multiple in `sizes`."""
    return np.array(identity[:5], dtype=np.float64)[:, None] * sizes


def is_exact_in_floats(identity: Identity) -> bool:
    ratios = (number.as_integer_ratio() for number in identity[:5])
    return identity.exact and all((p / q).as_integer_ratio() == (p, q) for p, q in ratios)


@lru_cache(maxsize=256)
def value_range(activation: Activation) -> tuple[float, float]:
    """Bounds on the activation over the whole line; infinite where none is known."""
    if not activation.monotone:
        return -math.inf, math.inf
    left, right = activation.tails
    # A level that was rounded, such as pi / 2, may lie a hair inside the true one.
    margin = 1.0 if activation.piecewise_linear else 1 + 2.0**-50
    low = min(left.intercept, left.intercept * margin) - activation.value_error
    high = max(right.intercept, right.intercept * margin) + activation.value_error
    return -math.inf if left.slope else low, math.inf if right.slope else high
