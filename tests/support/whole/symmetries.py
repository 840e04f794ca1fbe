"""Random elements of the symmetry group that the coupled axes claim."""

import numpy as np


def random_edits(coupling, seed=0, *, rescale=True):
    rng = np.random.default_rng(seed)
    factors = {
        x: rng.choice([-1.0, 1.0], group.shape) if x.is_sign else rng.uniform(0.5, 2, group.shape)
        for group in coupling.groups
        for x in group.scalings
        if rescale
    }
    orders = {x: rng.random(x.shape).argsort(-1) for x in coupling.groups if x.pinned is None}
    return coupling.selected(orders, coupling.rescaled(factors))
