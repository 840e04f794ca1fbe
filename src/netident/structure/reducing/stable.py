"""Removing the neurons that stay on one linear piece over a whole box."""

import numpy as np

from netident.arrays import Bools, Floats
from netident.network.intervals import Interval
from netident.numerics.float64 import UNIT
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.remainders import Skips
from netident.structure.reducing.rewrites import add_constants, carry, fold
from netident.structure.reducing.stability import GRAZE, ActivationPieces
from netident.structure.steps import FoldLinear, RemoveFlat


def remove_stable(
    draft: Draft, index: int, bounds: Interval, *, add_skips: bool, linear: bool = True
) -> None:
    """Remove a layer's flat neurons, and its linear ones where that needs no new skip.

    Args:
        bounds: On the layer's preactivations. No neuron of the layer may have been removed yet.
        add_skips: Remove all the linear ones, whatever skips that takes.
        linear: False removes the flat ones only.
    """
    layer = draft.layers[index]
    if not layer.activation.piecewise_linear:
        return
    pieces = ActivationPieces.around(layer.activation, bounds.low / 2 + bounds.high / 2)
    overshoot = np.maximum(np.maximum(pieces.low - bounds.low, bounds.high - pieces.high), 0)
    stable = np.isfinite(bounds.magnitude) & (overshoot <= GRAZE * bounds.magnitude)
    errors = (layer.activation.slopes[1] - layer.activation.slopes[0]) * overshoot * (1 + 8 * UNIT)
    flat = np.flatnonzero(stable & (pieces.slope == 0))
    draft.steps += map(RemoveFlat, draft.neurons(index, flat), pieces.intercept[flat].tolist())
    fold(draft, index, flat, pieces.intercept[flat], errors[flat])
    if linear:
        rest = ActivationPieces(*(np.delete(field, flat) for field in pieces))
        _fold_linear(
            draft, index, rest, np.delete(stable, flat), np.delete(errors, flat), add_skips
        )


def _fold_linear(
    draft: Draft,
    index: int,
    pieces: ActivationPieces,
    stable: Bools,
    errors: Floats,
    add_skips: bool,
) -> None:
    layer, slope, intercept = draft.layers[index], pieces.slope, pieces.intercept
    linear = np.flatnonzero(stable)
    skips = Skips.missing(draft, index)
    carriers = 0
    if skips.readers and not add_skips and not stable.all():
        carriers = min(skips.weights(draft).shape)
        if not layer.activation.homogeneous:
            return
    if len(linear) <= carriers:
        return
    before = draft.copy()
    draft.steps.append(FoldLinear(tuple(draft.neurons(index, linear)), carriers))
    draft.bypass(index, linear, slope[linear])
    add_constants(draft, index, linear, intercept[linear])
    draft.add_error_term(index, linear, errors[linear])
    draft.remove(index, linear)
    if carriers:
        _carry_on_box(draft, skips, skips.weights(draft) - skips.weights(before))
        skips.cut(before, draft)


def _carry_on_box(draft: Draft, skips: Skips, linear: Floats) -> None:
    """Pass a linear map through neurons that are shifted to be always on."""
    readers, sources = linear.shape
    outgoing, rows = (linear, np.eye(sources)) if sources <= readers else (np.eye(readers), linear)
    blocks = skips.by_source(draft, rows)
    low, high = draft.enclose(blocks, len(rows))
    # The room to spare keeps them on after their weights are stored in float32.
    blocks[BIAS] = (2.0**-10 * np.maximum(high - low, np.abs(low)) - low)[:, None]
    slope = draft.layers[skips.index].activation.tails[1].slope
    positions = draft.append(skips.index, blocks)
    carry(draft, skips.index, positions, skips.by_reader(draft, outgoing / slope), slope)
