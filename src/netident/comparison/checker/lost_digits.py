"""Values that a file's own types cannot be trusted with: sums that cancel, as of timestamps less
their mean, and layers whose values are swamped by an offset or underflow.
"""

from dataclasses import replace

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats, generator
from netident.errors import InputError
from netident.network import BIAS, FLOAT32, INPUT, Box, Layer, Network, as_box
from netident.network.arithmetic import HEAVY_CANCELLATION, RuntimeRounding, is_coarse
from netident.network.intervals import Interval, affine_bounds
from netident.network.own_types import own_types, run_in_own_types

_SAMPLES = 8
"""Digits that a layer's values lose are lost on most inputs, so few show it."""
_LOST_IN_FLOAT32, _LOST_IN_16_BITS = HEAVY_CANCELLATION * FLOAT32.relative, 2.0**-3
"""Of the largest output. The second is thirty times bfloat16's rounding."""
_TIMES_THE_EXACT_GAP = 8
"""In a badly conditioned network, rounding the weights costs about as much as rounding the sums."""


def with_lost_digits(network: Network, box: Box) -> Network:
    """The same function. Where float32 loses digits, it says what a runtime's rounding can add."""
    with np.errstate(all="ignore"):
        is_lost = [_inputs_cancel(layer, box) for layer in network.layers]
        if own_types(network) == [FLOAT32] and not network.is_quantised:
            points = _points(network, box)
            if _is_lost(_as_run(network, points) - network(points), network(points), [network]):
                is_lost = [x.arithmetic.sums == FLOAT32 for x in network.layers]
    layers = tuple(
        _with_rounding(layer) if is_so and not layer.arithmetic.runtime else layer
        for layer, is_so in zip(network.layers, is_lost, strict=True)
    )
    return replace(network, layers=layers) if any(is_lost) else network


@np.errstate(all="ignore")
def part_when_run(a: Network, b: Network, box: Box | None) -> bool:
    """Whether, in their own types, two networks are far further apart than their functions are, on
    the box or on inputs of size one. Weights alone cannot tell.
    """
    if not (own_types(a) or own_types(b)):
        return False
    points = _points(a, box)
    ours, theirs = _as_run(a, points), _as_run(b, points)
    if not _is_lost(ours - theirs, ours, [a, b]):
        return False
    ideal = a(points), b(points)
    excess = np.abs(ours - theirs).max() - _TIMES_THE_EXACT_GAP * np.abs(np.subtract(*ideal)).max()
    return excess > 0 and _is_lost(excess, ideal[0], [a, b])


def _points(network: Network, box: Box | None) -> Floats:
    points = (box or as_box((-1, 1), network.n_inputs)).sample(_SAMPLES, generator(DEFAULT_SEED))
    return points.astype(np.float32).astype(np.float64)


def _as_run(network: Network, points: Floats) -> Floats:
    """An overflow gives NaN here, which counts for nothing: it has a check of its own."""
    try:
        outputs = run_in_own_types(network, points)
    except InputError:
        return np.full((len(points), network.n_outputs), np.nan)
    return np.where(np.isfinite(outputs), outputs, np.nan)


def _is_lost(errors: Floats, outputs: Floats, networks: list[Network]) -> bool:
    is_short = any(is_coarse(dtype) for network in networks for dtype in own_types(network))
    share = _LOST_IN_16_BITS if is_short else _LOST_IN_FLOAT32
    return bool(np.abs(errors).max(initial=0.0) > share * np.abs(outputs).max(initial=0.0))


def _inputs_cancel(layer: Layer, box: Box) -> bool:
    """A bias that we folded ourselves is subtracted from the inputs first, which loses nothing."""
    own, bias = layer.arithmetic, layer.rounding.get(BIAS)
    is_folded = bias is not None and bias.slack is not None
    if own.sums != FLOAT32 or own.runtime or is_folded or list(layer.weights) != [INPUT]:
        return False
    inputs = Interval(*box)
    terms = (np.abs(layer.weights[INPUT]) @ inputs.magnitude).max(initial=0.0)
    sums = affine_bounds(layer.weights, layer.bias, {INPUT: inputs}).magnitude
    return bool(terms > HEAVY_CANCELLATION * sums.max(initial=1.0))


def _with_rounding(layer: Layer) -> Layer:
    """In any order of adding, a term is rounded once for each term, and once as a product."""
    count = sum(block.shape[1] for block in layer.weights.values()) + 2
    share = count * FLOAT32.relative
    by_size = {source: share * np.abs(block) for source, block in layer.weights.items()}
    by_size[BIAS] = share * np.abs(layer.bias)[:, None] + count * FLOAT32.absolute
    runtime = RuntimeRounding(np.zeros(layer.width), by_size, {}, {})
    return replace(layer, arithmetic=replace(layer.arithmetic, runtime=runtime))
