"""One neuron order, sign and scale for all networks that are equal up to symmetry."""

import numpy as np

from netident.structure.clones import Symmetry, generic_directions
from netident.structure.reducing.draft import BIAS, Draft
from netident.structure.reducing.remainders import Skips
from netident.structure.reducing.rewrites import flip, rescale


def canonicalise(draft: Draft) -> None:
    """Fix each layer in turn, so that its rows mean the same in every such network.

    Signs and order follow projections on fixed generic directions. Unlike a first non-zero
    entry, those do not change when rounding moves a weight that is zero or tied.
    """
    for index in draft.hidden:
        layer = draft.layers[index]
        if not layer.width:
            continue
        symmetry = Symmetry.of(layer.activation, linear=not Skips.missing(draft, index).readers)
        sources = [*(source for source in layer.sources if layer.blocks[source].any()), BIAS]
        if symmetry.scales:
            largest = np.abs(draft.rows(index, sources)).max(axis=1)
            rescale(draft, index, np.flatnonzero(largest), largest[largest > 0])
        rows = symmetry.centre(draft.rows(index, sources))
        keys = rows @ generic_directions(rows.shape[1])
        if symmetry.flips:
            backward = keys[:, 0] < 0
            flip(draft, index, np.flatnonzero(backward), symmetry.pivot)
            keys[backward] *= -1
        draft.select(index, np.lexsort(keys.T))
