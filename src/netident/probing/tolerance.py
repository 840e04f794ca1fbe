"""How far recorded outputs may be from the expected ones, given the precision that they show."""

from decimal import Decimal
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.network import FLOAT32, FLOAT64, Network, Precision
from netident.network.parameters import flatten
from netident.network.storage import BFLOAT16, FLOAT16, PRECISIONS

DEVIATIONS = 8.0
"""The tolerance, in standard deviations of rounding noise."""
_SAMPLE = 2000
_FULL_DIGITS = 17


class Text(NamedTuple):
    """The most significant digits, and the most decimal places, among some numbers."""

    digits: int = _FULL_DIGITS
    decimals: int = 400

    def rounding(self, values: Floats) -> Floats:
        """How far printing may have moved each value, in either `%g` or `%f` style."""
        if self.digits >= _FULL_DIGITS:
            return np.zeros_like(values)
        magnitudes = np.floor(np.log10(np.maximum(np.abs(values), 1e-280)))
        return 0.5 * 10.0 ** np.maximum(magnitudes + 1 - self.digits, -self.decimals)


class Format(NamedTuple):
    """The arithmetic that produced some values, and the text that they passed through."""

    arithmetic: Precision
    text: Text = Text()

    def tolerance(self, noise: Floats, values: Floats) -> Floats:
        # Hardware may flush everything below the least normal number to zero.
        least_normal = self.arithmetic.absolute / self.arithmetic.relative
        floor = least_normal if least_normal < 1e-30 else 4 * self.arithmetic.absolute
        return DEVIATIONS * self.arithmetic.relative * noise + floor + self.text.rounding(values)

    def __str__(self) -> str:
        printed = f", printed to {self.text.digits} digits" * (self.text.digits < _FULL_DIGITS)
        return self.arithmetic.name + printed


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
