"""How far a draft's outputs may be from the original's, and how far rounding would move them."""

from collections.abc import Mapping, Sequence

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Box, Network
from netident.network.intervals import (
    LIBRARY_ULPS,
    Interval,
    head_lipschitz,
    value_bounds,
)
from netident.network.relaxation.tightening import linear_bounds
from netident.numerics.error_free import abs_product
from netident.numerics.float64 import UNIT, round_up
from netident.structure.reducing.draft import BIAS, Draft

CANCELLATION = 16
"""How much more rounding may have moved a network than it would move the reduced one.

Without this limit, two huge neurons one bit apart, with opposite outgoing weights, would pass
for clones although their difference is a real function.
"""


def _reach(draft: Draft, own: Sequence[Floats]) -> Floats:
    """Carry errors in the preactivations to the outputs, before the head."""
    errors: dict[int, Floats] = {}
    for index, layer in enumerate(draft.layers):
        total = own[index]
        for source in layer.sources:
            if source != INPUT and errors[source].any():
                total = total + abs_product(layer.blocks[source], errors[source])
        terms = sum(block.shape[1] + 1 for block in layer.blocks.values())
        errors[index] = round_up(layer.activation.lipschitz * total, terms)
    return errors[len(draft.hidden)]


def gap(draft: Draft) -> Floats:
    """For each output, a bound on its distance from the original's, before the head."""
    own = []
    for layer in draft.layers:
        errors = {source: block for source, block in layer.blocks.items() if source < BIAS}
        own.append(draft.extent(errors, layer.width) + layer.drift)
    return np.nan_to_num(_reach(draft, own), nan=np.inf, posinf=np.inf)


def bound(draft: Draft) -> float:
    """No output moves further than this."""
    return float(gap(draft).max(initial=0.0)) * head_lipschitz(draft.original)


def storage_bound(network: Network, stored: Network, box: Box | None) -> float:
    """`bound` between a network and a copy of it whose weights were rounded."""
    with np.errstate(all="ignore"):
        ranges = None if box is None else value_bounds(network, box, linear_bounds(network, box))
        draft = Draft(network, ranges=ranges)
        for layer, copy in zip(draft.layers, Draft(stored).layers, strict=True):
            changes = {s: block - copy.blocks[s] for s, block in layer.blocks.items()}
            layer.blocks, layer.drift = copy.blocks, draft.extent(changes, layer.width)
        return bound(draft)


def cast_bound(network: Network, ranges: Mapping[int, Interval] | None) -> float:
    """`bound` between a network and its file, which rounds values where it narrows their type."""
    if network.cast is None:
        return 0.0
    draft = Draft(network, ranges=ranges)
    for edited, layer in zip(draft.layers, network.layers, strict=True):
        edited.drift = edited.drift + layer.arithmetic.cast_error(draft.sizes)
    return bound(draft)


def _rounding(draft: Draft, index: int) -> Floats:
    """How far rounding a layer's weights and sums could move its preactivations."""
    layer = draft.layers[index]
    real = {source: block for source, block in layer.blocks.items() if source >= BIAS}
    sums = (sum(block.shape[1] for block in real.values()) + LIBRARY_ULPS) * UNIT
    # A folded weight has two stored factors at least. A skip that a rewrite added has no tensor.
    units = {
        source: own.precision.relative * (1 if own.slack is None else 2)
        for source, own in draft.roundings[index].items()
    }
    parts = (
        (units.get(source, min(units.values())) + sums) * draft.extent({source: block}, layer.width)
        for source, block in real.items()
    )
    return sum(parts, np.zeros(layer.width))


def allowance(draft: Draft) -> Floats:
    """What `gap` would be if every weight were rounded once to its precision."""
    return _reach(draft, [_rounding(draft, index) for index in range(len(draft.layers))])


def _output_weights(draft: Draft) -> Floats:
    return 1 / np.maximum(draft.sizes[len(draft.hidden)], 2.0**-400)


def influence(draft: Draft, weights: Floats | None = None) -> list[Floats]:
    """For each layer, a bound on how much each neuron's value moves a weighted sum of outputs.

    The default weights make large and small outputs count alike.
    """
    if weights is None:
        weights = _output_weights(draft)
    pulls = [*(np.zeros(draft.layers[index].width) for index in draft.hidden), weights]
    for layer, pull in zip(draft.layers[::-1], pulls[::-1], strict=True):
        for source in set(layer.sources) - {INPUT}:
            pulls[source] += layer.activation.lipschitz * (pull @ np.abs(layer.blocks[source]))
    return pulls


def rounding_budget(before: Draft, after: Draft, index: int) -> float:
    """What a rewrite of one layer may cost, in units of `influence(before)`."""
    weights = _output_weights(before)

    def movement(draft: Draft) -> float:
        pulls = influence(draft, weights)
        moved = (
            layer.activation.lipschitz * float(pulls[layer.index] @ _rounding(draft, layer.index))
            for layer in (draft.layers[index], *draft.readers(index))
        )
        # Each layer is counted twice over the whole network: for itself, and as a reader.
        return sum(moved) / 2

    return min(movement(before.start), CANCELLATION * movement(after))
