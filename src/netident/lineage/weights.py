"""Telling a dense network's units apart by their weights.

With few inputs, units are much the same functions, and noise soon hides which is which. Their
weights on a wide layer are still their own, once that layer is in the other network's order.
"""

from collections.abc import Iterator

import numpy as np

from netident.alignment import dense
from netident.alignment.arrangement import Arrangement
from netident.alignment.assignment import Moves, balance
from netident.errors import InputError
from netident.lineage.counterparts import LayerMatch, match_layers, tied_share
from netident.lineage.transforms import is_standard_transform
from netident.network import Network
from netident.network.moves import PADDING, with_tensors

_WIDEST = 2048
"""Aligning wider layers takes far longer than the rest of the lineage."""


def match_by_weights(
    a: Network, b: Network, rng: np.random.Generator, deadline: float
) -> Iterator[tuple[str, str, LayerMatch]]:
    """For the hidden layers that read another: A's name, B's name, and how their rows match."""
    try:
        dense.check_alignable(a, b)
    except InputError:
        return
    if max(a.widths + b.widths) > _WIDEST:
        return
    # Otherwise a few rescaled neurons could be all that counts in a row.
    level = balance(Arrangement(a, a.widths), Moves(flip=True, rescale=True))
    a = with_tensors(level.network, level.tensors)
    found = dense.align(a, b, pad=True, deadline=deadline)
    for index in range(1, len(a.hidden)):
        columns = np.flatnonzero(found.partners[index - 1] != PADDING)
        ours, theirs = (_directions(x, index, columns) for x in (a, found.network))
        stored = (x.layers[index].weights[index - 1] for x in (a, b))
        if len(ours) and len(theirs) and not any(map(is_standard_transform, stored)):
            # Some order pairs any rows that are little more than one weight each.
            single = np.eye(len(columns))
            tied = max(tied_share(x, single) for x in (ours, theirs))
            match = match_layers(ours, theirs, single, rng)._replace(tied=tied)
            yield a.layers[index].name, b.layers[index].name, match


def _directions(network: Network, layer: int, columns: np.ndarray) -> np.ndarray:
    if (weights := network.layers[layer].weights.get(layer - 1)) is None:
        return np.zeros((0, len(columns)))
    norms = np.linalg.norm(rows := weights[:, columns], axis=1)
    return rows[norms > 0] / norms[norms > 0, None]
