"""Missing neurons, as the terms of rank one that dominate what a fit leaves of its Jacobians."""

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons

_POWER_STEPS = 6
"""Enough for a term that is twice as strong as the next."""
_MOST_TERMS, _MOST_MISSES = 80, 4
"""A search ends at this many terms, or this many that are no neuron."""
_LEAST_SHARE = 0.2
"""Of the strongest term. Weaker ones wait until the fit has taken that one in."""
_LEAST_AGREEMENT = 0.5
"""A step across a kink leaves a term too, but at one site, and not on one side of a hyperplane."""
_SURE_SHARE = 0.05
"""Of the energy. Such a term is tried even where the Jacobians are so few that noise could give
it."""
_ROUGHNESS = 10
"""A new term is taken to be known to one part in this many, which leaves the fit free to move
it."""


def pursue(search: Search, sites: Floats, residuals: Floats, weights: Floats) -> Neurons:
    """Args:
    residuals: Of the affine maps at the sites, (n, n_outputs, n_inputs + 1).
    weights: For each site, at most one.
    """
    count, n_outputs, size = residuals.shape
    points, kind = np.c_[sites, np.ones(count)], residuals.dtype
    residuals = residuals * weights[:, None, None].astype(kind)
    # The strongest term of pure noise has about a third of this share of its energy.
    chance = 3 * (np.sqrt(n_outputs) + np.sqrt(size) + np.sqrt(count)) ** 2 / residuals.size
    least = np.sqrt(min(chance, _SURE_SHARE)) * np.linalg.norm(residuals[..., :-1])
    found, misses = Neurons.none(size - 1, n_outputs), 0
    for _ in range(_MOST_TERMS):
        search.oracle.check_time()
        plane, outgoing = np.split(search.rng.normal(size=size + n_outputs).astype(kind), [size])
        for step in range(2 * _POWER_STEPS):
            along = residuals[..., :-1] @ plane[:-1]
            shares = free = _unit(along @ outgoing)
            active = points @ plane > 0
            states = (active - active.mean()) * weights
            # Free shares find a strong term; true states then separate it from its like.
            if step >= _POWER_STEPS:
                shares = _unit(states).astype(kind)
            outgoing = _unit(shares @ along)
            plane = shares @ (outgoing @ residuals)
        strength = float(np.linalg.norm(plane[:-1]))
        if strength > least and abs(shares @ free) > _LEAST_AGREEMENT:
            least, misses = max(least, _LEAST_SHARE * strength), 0
            row = plane[None].astype(np.float64) / strength
            out = outgoing[None].astype(np.float64) * strength / np.linalg.norm(states)
            found += Neurons(
                row[:, :-1], row[:, -1], out, radii(out) / _ROUGHNESS, np.zeros(1, dtype=bool)
            )
        elif (misses := misses + 1) >= _MOST_MISSES:
            break
        residuals -= (free[:, None] * outgoing)[..., None] * (free @ (outgoing @ residuals))
    return found


def _unit(vector: Floats) -> Floats:
    return vector / (np.linalg.norm(vector) + 1e-30)
