"""Searching for an input at which one file's own type overflows, and that changes the answer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import TypeAlias

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, generator
from netident.comparison.checker.overflow import (
    ROUNDING_AT_THE_LIMIT,
    may_overflow,
    outputs_with_overflow,
    suspects,
)
from netident.comparison.witnesses.regions import sample
from netident.comparison.witnesses.runtimes import Runtimes, as_float32
from netident.network import Box, Layer, Network, Precision, as_box
from netident.network.ascent import ascend, neuron_heights
from netident.network.storage import LARGEST

Failure: TypeAlias = Callable[[Floats, Floats], Bools]
"""From rows of A's outputs and of B's, which are finite: the entries that fail the question."""

_SAMPLES, _CLIMBS, _STEPS = 256, 8, 24
"""A short search: an overflow that it misses is still not ruled out, so no verdict turns false."""
_WORTH_CLIMBING = 1 / 16
"""Of a type's range. Ascent seldom gains more than this factor on the best of the samples."""
_RUN_IN_FILES = 256
"""Many overflows are harmless, as ahead of a ReLU. One run costs under a millisecond."""
_BEYOND_ROUNDING = 1 / 8
"""Of the largest output: far more than 16-bit arithmetic loses where nothing overflows."""


@dataclass(frozen=True, eq=False)
class Overflow:
    """An input at which the values of one file leave the range of its type, and the other's do not.

    Attributes:
        output: One that is not finite on that side, or else fails the question.
        outputs: Of A and of B.
    """

    point: Floats
    output: int
    outputs: tuple[Floats, Floats]
    side: int
    dtype: Precision


def beyond(atol: float | None) -> Failure:
    def fails(ours: Floats, theirs: Floats) -> Bools:
        sizes = np.maximum(np.abs(ours), np.abs(theirs)).max(axis=1, keepdims=True)
        return np.abs(ours - theirs) > (_BEYOND_ROUNDING * sizes if atol is None else atol)

    return fails


@np.errstate(all="ignore")
def find_overflow(
    a: Network, b: Network, box: Box | None, runtimes: Runtimes, fails: Failure
) -> Overflow | None:
    """Without a box, among inputs of size one.

    Args:
        fails: Decides where an activation has turned an infinity back into a number.
    """
    for side, (network, other) in enumerate([(a, b), (b, a)]):
        if (dtype := may_overflow(network, box)) is None:
            continue
        points = as_float32(_candidates(network, box or as_box((-1, 1), a.n_inputs)), box)
        broken, loads = outputs_with_overflow(network, points)
        sound, other_loads = outputs_with_overflow(other, points)
        is_sound = (other_loads * ROUNDING_AT_THE_LIMIT <= 1) & np.isfinite(sound).all(axis=1)
        is_known = is_sound & ~np.isfinite(broken).all(axis=1)
        if (runtime := runtimes[side]) and not is_known.any():
            # Only the file knows what becomes of a step that folding has removed.
            rows = np.flatnonzero(is_sound & (loads * ROUNDING_AT_THE_LIMIT > 1))
            for row in rows[np.argsort(-loads[rows])][:_RUN_IN_FILES]:
                if (found := runtime.in_own_types(points[row])) is not None:
                    broken[row], is_known[row] = found, True
        ours, theirs = (sound, broken) if side else (broken, sound)
        is_past = is_known & (loads > ROUNDING_AT_THE_LIMIT)
        for wrong in (
            ~np.isfinite(broken) & is_known[:, None],
            fails(ours, theirs) & is_past[:, None],
        ):
            for row, output in np.argwhere(wrong)[:1].tolist():
                return Overflow(points[row], output, (ours[row], theirs[row]), side, dtype)
    return None


def _candidates(network: Network, box: Box) -> Floats:
    """Corners, and the peaks of the largest values, which can lie inside the box."""
    points = np.vstack([suspects(network, box), sample(box, _SAMPLES, generator(DEFAULT_SEED))])
    found, values = [points], network.trace(points)[1]
    for (index, layer, dtype), sign in product(_steps(network), (1.0, -1.0)):
        sums = sign * np.nan_to_num(layer.preactivation(values))
        neurons = np.argsort(-sums.max(axis=0))[:_CLIMBS]
        if sums.max(initial=0.0) > _WORTH_CLIMBING * LARGEST[dtype]:
            rows = sums[:, neurons].argmax(axis=0)
            upstream = Network(network.n_inputs, (*network.layers[:index], layer))
            heights = neuron_heights(upstream, neurons, np.full(len(rows), sign))
            found.append(ascend(heights, points[rows], box, np.geomspace(0.5, 0.005, _STEPS))[0])
    return np.vstack(found)


def _steps(network: Network) -> Iterator[tuple[int, Layer, Precision]]:
    """Each sum that the file holds, as a layer. A mere multiple peaks where its value does."""
    for index, layer in enumerate(network.layers):
        if layer.arithmetic.sums is not None:
            yield index, layer, layer.arithmetic.sums
        for weights, offset, dtype in layer.arithmetic.stages:
            if weights and all(isinstance(block, np.ndarray) for block in weights.values()):
                yield index, Layer(layer.name, weights, offset), dtype
