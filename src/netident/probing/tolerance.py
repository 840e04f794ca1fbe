"""How far recorded outputs may be from the expected ones, given the precision that they show."""

from decimal import Decimal
from typing import NamedTuple

import numpy as np

from netident.arrays import CACHE_ELEMENTS, Bools, Floats, row_batches
from netident.errors import InputError
from netident.network import FLOAT32, FLOAT64, Network, Precision
from netident.network.parameters import flatten
from netident.network.storage import BFLOAT16, FLOAT16, PRECISIONS
from netident.probing.thresholds import (
    COARSE_SHARE,
    CONSTANT_SHARE,
    DEVIATIONS,
    FEWEST_DECIMALS,
    FEWEST_PRINTED,
    FINE_SHARE,
)

_SAMPLE = 2000
"""Values whose digits are counted, one at a time in Python. A few would already show the format."""
_FULL_DIGITS = 17
"""They give back any float64 exactly."""


class Text(NamedTuple):
    """The most significant digits, and the most decimal places, among some numbers."""

    digits: int = _FULL_DIGITS
    decimals: int = 400

    @property
    def rounds(self) -> bool:
        return self.digits < _FULL_DIGITS

    def rounding(self, values: Floats) -> Floats:
        """How far printing may have moved each value, in either `%g` or `%f` style."""
        if not self.rounds:
            return np.zeros_like(values)
        magnitudes = np.floor(np.log10(np.maximum(np.abs(values), 1e-280)))
        return 0.5 * 10.0 ** np.maximum(magnitudes + 1 - self.digits, -self.decimals)


class Format(NamedTuple):
    """The arithmetic that produced some values, and the text that they passed through."""

    arithmetic: Precision
    text: Text = Text()

    def tolerance(self, noise: Floats, values: Floats) -> Floats:
        # Hardware may flush all below the least normal number to zero, but not float16's 6e-5.
        least_normal = self.arithmetic.absolute / self.arithmetic.relative
        floor = least_normal if least_normal < 1e-30 else 4 * self.arithmetic.absolute
        tolerance = DEVIATIONS * self.arithmetic.relative * noise + floor
        return tolerance + self.text.rounding(values) if self.text.rounds else tolerance

    def __str__(self) -> str:
        printed = f", printed to {self.text.digits} digits" * self.text.rounds
        return self.arithmetic.name + printed


def unresolved_outputs(
    expected: Floats, observed: Floats, tolerance: Floats | None, text: Text
) -> Bools:
    """The outputs whose usual tolerance, and whose deviation too, is a good share of their spread.

    Args:
        tolerance: None if only that for printing counts.
    """
    # Saturated outputs barely vary on most probes, and constant ones never do.
    lowest, highest = expected.min(axis=0), expected.max(axis=0)
    size = np.maximum(-lowest, highest)
    swing = np.where(highest - lowest > CONSTANT_SHARE * size, highest - lowest, size)
    # The most by which a value, before any printing, can have been off.
    deviation = np.zeros(len(size))
    for rows in row_batches(len(expected), len(size), CACHE_ELEMENTS):
        own = np.abs(observed[rows] - expected[rows]) + text.rounding(expected[rows])
        deviation = np.maximum(deviation, own.max(axis=0))
    limits = FINE_SHARE * swing
    # Quantiles are slow, and can only raise a limit.
    if (deviation <= limits).all():
        return np.zeros(len(size), dtype=bool)
    spread = np.ptp(np.quantile(expected, [0.25, 0.75], axis=0), axis=0)
    limits = np.maximum(COARSE_SHARE * spread, limits)
    # An output that is always zero has no scale of its own.
    limits[size == 0] = limits.min(where=size > 0, initial=np.inf)
    usual = np.median(text.rounding(expected) if tolerance is None else tolerance, axis=0)
    return (usual > limits) & (deviation > limits)


def last_digit_rounding(value: float) -> float:
    """Half a unit of the last digit; a number of few digits is taken to have dropped zeros."""
    text = _text(np.array([value]))
    return float(Text(max(text.digits, FEWEST_PRINTED)).rounding(np.array(value)))


def named_precision(name: str) -> Precision:
    if name.lower() not in PRECISIONS:
        raise InputError(f"The precision is one of {', '.join(PRECISIONS)}, not {name!r}.")
    return PRECISIONS[name.lower()]


def sample(values: Floats) -> Floats:
    flat = values.ravel()
    return flat[:: len(flat) // _SAMPLE + 1]


def format_of_network(network: Network) -> Format:
    weights = flatten(network)
    single = (_rounded(weights, FLOAT32) == weights).all()
    return Format(Precision.coarsest(network.precision, FLOAT32 if single else FLOAT64))


def format_of_values(values: Floats) -> Format:
    """The coarsest format that could have written all of these finite values."""
    if len(values) > 1 and not values.any():
        return Format(FLOAT32, Text(FEWEST_PRINTED, FEWEST_DECIMALS))
    for precision in (BFLOAT16, FLOAT16, FLOAT32):
        if (_rounded(values, precision) == values).all():
            return Format(
                precision, _text(values) if (values == np.round(values)).all() else Text()
            )
    text, single = _text(values), _rounded(values, FLOAT32)
    shortest = single.astype(np.float32).astype(str).astype(np.float64)
    near = np.abs(single - values) <= text.rounding(values) + np.spacing(np.abs(values))
    return Format(FLOAT32 if (near | (shortest == values)).all() else FLOAT64, text)


def _text(values: Floats) -> Text:
    numerals = [Decimal(repr(value)).normalize().as_tuple() for value in values.tolist()]
    return Text(
        max(len(numeral.digits) for numeral in numerals),
        max(0, *(-int(numeral.exponent) for numeral in numerals)),
    )


def _rounded(values: Floats, precision: Precision) -> Floats:
    import ml_dtypes

    dtype = ml_dtypes.bfloat16 if precision is BFLOAT16 else np.dtype(precision.name)
    with np.errstate(over="ignore"):
        return values.astype(dtype).astype(np.float64)
