"""The precision of weights that were stored or rounded."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.network import FLOAT32, FLOAT64, Layer, Network, Precision
from netident.network.rounding import Rounding, fits, named_format, summarise

DTYPES = ("float32", "float64")
_COARSEST_CLAIM = 1 / 16
"""The roundoff of float8 with three bits of fraction. No format that netident reads is coarser."""


def read_precision(record: Mapping[str, Any]) -> Precision:
    """The precision that a file of ours states. `as_stored` checks it against the numbers."""
    precision = Precision(str(record["name"]), float(record["relative"]), float(record["absolute"]))
    if not (0 <= precision.relative <= _COARSEST_CLAIM and 0 <= precision.absolute < math.inf):
        raise InputError(f"it states an impossible precision: {precision}.")
    return precision


def as_stored(network: Network, stated: Precision) -> Network:
    """A network just read, with the format that its file names if all its numbers fit that."""
    named = named_format(stated.name) or FLOAT64
    records = [
        {key: layer.rounding.get(key, Rounding(FLOAT64)) for key in layer.tensors}
        for layer in network.layers
    ]
    is_shown = all(
        own.slack is None
        and (
            Precision.coarsest(own.precision, named) is own.precision
            or fits(layer.tensors[key], named, then=own.precision)
        )
        for layer, record in zip(network.layers, records, strict=True)
        for key, own in record.items()
    )
    if is_shown:
        records = [
            {key: Rounding(_after(named, own.precision)) for key, own in record.items()}
            for record in records
        ]
    layers = tuple(
        Layer(x.name, x.weights, x.bias, x.activation, record, x.arithmetic)
        for x, record in zip(network.layers, records, strict=True)
    )
    precision = summarise((x.tensors[key], own) for x in layers for key, own in x.rounding.items())
    return replace(network, layers=layers, precision=precision)


def _after(earlier: Precision, present: Precision) -> Precision:
    """The coarser of two formats, but fixed decimals in float32 have the rounding of both."""
    coarsest = Precision.coarsest(present, earlier)
    return replace(coarsest, relative=max(earlier.relative, present.relative))


def shortest_decimal(number: float) -> float:
    """0.1 for the float32 nearest to 0.1, as the model's author wrote it. Others are unchanged."""
    with np.errstate(over="ignore"):
        single = np.float32(number)
    return float(str(single)) if float(single) == number else number


def fits_float32(network: Network) -> bool:
    """Whether float32 holds every weight exactly."""
    with np.errstate(over="ignore"):
        return all((array.astype(np.float32) == array).all() for array in weight_arrays(network))


def rounded(network: Network, dtype: str | None) -> Network:
    """The network as a file of this type will hold it."""
    if dtype != "float32":
        return network
    if fits_float32(network):
        return replace(network, precision=Precision.coarsest(network.precision, FLOAT32))
    largest = max(np.abs(array).max(initial=0) for array in weight_arrays(network))
    if largest > float(np.finfo(np.float32).max):
        raise InputError("Some weights are too large for float32. Leave out --dtype.")
    layers = tuple(
        Layer(
            layer.name,
            {source: block.astype(np.float32) for source, block in layer.weights.items()},
            layer.bias.astype(np.float32),
            layer.activation,
        )
        for layer in network.layers
    )
    before, precision = network.precision, FLOAT32
    if before != FLOAT64:
        name = Precision.coarsest(before, FLOAT32).name
        relative, absolute = before.relative + FLOAT32.relative, before.absolute + FLOAT32.absolute
        precision = Precision(name, relative, absolute)
    return replace(network, layers=layers, precision=precision)


def weight_arrays(network: Network) -> Iterator[Floats]:
    for layer in network.layers:
        yield from (layer.bias, *layer.weights.values())
