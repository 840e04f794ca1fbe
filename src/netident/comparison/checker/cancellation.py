"""Sums that float32 cannot be trusted with on a box, as of timestamps less their mean."""

from dataclasses import replace

import numpy as np

from netident.network import BIAS, FLOAT32, INPUT, Box, Layer, Network
from netident.network.arithmetic import HEAVY_CANCELLATION, RuntimeRounding
from netident.network.intervals import Interval, affine_bounds


def with_lost_digits(network: Network, box: Box) -> Network:
    """The same function. Where large inputs cancel, it says what a runtime's rounding can add."""
    with np.errstate(all="ignore"):
        if not any(_loses_digits(layer, box) for layer in network.layers):
            return network
        layers = (_rounding(x) if _loses_digits(x, box) else x for x in network.layers)
        return replace(network, layers=tuple(layers))


def _loses_digits(layer: Layer, box: Box) -> bool:
    """A bias that we folded ourselves is subtracted from the inputs first, which loses nothing."""
    own, bias = layer.arithmetic, layer.rounding.get(BIAS)
    is_folded = bias is not None and bias.slack is not None
    if own.sums != FLOAT32 or own.runtime or is_folded or list(layer.weights) != [INPUT]:
        return False
    inputs = Interval(*box)
    terms = (np.abs(layer.weights[INPUT]) @ inputs.magnitude).max(initial=0.0)
    sums = affine_bounds(layer.weights, layer.bias, {INPUT: inputs}).magnitude
    return bool(terms > HEAVY_CANCELLATION * sums.max(initial=1.0))


def _rounding(layer: Layer) -> Layer:
    """In any order of adding, a term is rounded once for each term, and once as a product."""
    share = (layer.weights[INPUT].shape[1] + 2) * FLOAT32.relative
    by_size = {
        INPUT: share * np.abs(layer.weights[INPUT]),
        BIAS: share * np.abs(layer.bias)[:, None],
    }
    runtime = RuntimeRounding(np.zeros(layer.width), by_size, {}, {})
    return replace(layer, arithmetic=replace(layer.arithmetic, runtime=runtime))
