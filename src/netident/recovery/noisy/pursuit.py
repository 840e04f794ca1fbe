"""Missing neurons, as the terms of rank one that dominate what a fit leaves."""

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
_MOST_AT_ONCE, _STEPS_IN_VALUES = 48, 12
"""Terms that are sought side by side in values, and the steps of each half of that search."""
_SURE_LIKENESS, _LEAST_LIKENESS = 0.65, 0.45
"""Between a term and a bend. A missing neuron gives 0.5 to 0.8, and others' errors up to 0.6."""
_KNOWN = 0.8
"""With a greater cosine to a neuron, a term is taken for that one's error."""
_INERTIA = 0.7
"""Of the last normal, since the pull alone swings about the right one."""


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
            shares = free = _unit_columns(along @ outgoing)
            active = points @ plane > 0
            states = (active - active.mean()) * weights
            # Free shares find a strong term; true states then separate it from its like.
            if step >= _POWER_STEPS:
                shares = _unit_columns(states).astype(kind)
            outgoing = _unit_columns(shares @ along)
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


def pursue_in_values(
    search: Search, points: Floats, residuals: Floats, known: Neurons, *, last_resort: bool
) -> Neurons:
    """A missing neuron leaves `-|normal @ x| / 2` times its outgoing weights, roughly.

    Args:
        points: Spread evenly in all directions, each with a 1 appended.
        residuals: The fit's values minus the function's, without their affine part.
        last_resort: Whether to return doubtful terms too.
    """
    points, kind = points[:, :-1], points.dtype
    strongest = np.linalg.eigh(residuals.T @ residuals)[1][:, -_MOST_AT_ONCE:]
    shares = residuals @ strongest
    normals = search.rng.normal(size=(points.shape[1], shares.shape[1])).astype(kind)
    for _ in range(_STEPS_IN_VALUES):
        normals = _unit_columns(points.T @ (points @ normals * shares))
    for _ in range(_STEPS_IN_VALUES):
        heights = points @ normals
        bends = np.abs(heights) - np.abs(heights).mean(axis=0)
        outgoing = residuals.T @ bends / np.sum(bends**2, axis=0)
        shares = residuals @ outgoing
        pulls = _unit_columns(points.T @ (np.sign(heights) * shares))
        normals = _unit_columns(pulls + _INERTIA * normals)
    likeness = np.sum(_unit_columns(bends) * _unit_columns(shares), axis=0)
    order = np.argsort(-likeness)
    rows, outgoing = normals.T[order].astype(np.float64), -2 * outgoing.T[order].astype(np.float64)
    nearest = np.abs(np.c_[np.tril(rows @ rows.T, -1), rows @ known.normals.T]).max(axis=1)
    found = Neurons.through(np.zeros_like(rows), rows, outgoing, radii(outgoing) / _ROUGHNESS)
    least = _LEAST_LIKENESS if last_resort else _SURE_LIKENESS
    return found[(likeness[order] > least) & (nearest < _KNOWN)]


def _unit_columns(columns: Floats) -> Floats:
    return columns / (np.linalg.norm(columns, axis=0) + 1e-30)
