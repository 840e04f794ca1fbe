"""Finishing a nearly right layer by least squares on random points.

This averages noise away, and finds what the direct methods cannot see, such as two parallel
neurons that cancel far from the origin.
"""

from collections.abc import Iterator

import numpy as np

from netident.arrays import Floats
from netident.fitting import grow_fit_prune, polish
from netident.network import INPUT, Network
from netident.recovery.candidate import Candidate
from netident.recovery.search import Search
from netident.recovery.shallow.layer import one_layer

MAX_PARAMETERS = 4000
"""A Gauss-Newton step then takes some seconds."""

_ROWS_PER_PARAMETER = 6
"""The fit is then off by less than half of the noise."""
_SPARE_NEURONS = 4
"""That the fit may add, for which the points must suffice too."""


def refit_candidates(search: Search) -> Iterator[Candidate]:
    if search.best is None or len(search.best.hidden) != 1:
        return
    start, size, outputs = search.best, search.n_inputs, search.n_outputs
    parameters = (start.widths[0] + _SPARE_NEURONS) * (size + 1 + outputs) + size * outputs
    count = 200 + _ROWS_PER_PARAMETER * parameters // min(outputs, 3)
    if parameters > MAX_PARAMETERS:
        return
    search.progress(f"Fitting {start.layout} to {count:,} points")
    points = search.sample(count)
    if search.box is None:
        points *= np.resize([1.0, 1.0, 2.0], count)[:, None]
    values = search(points)
    noise = search.noise_at(points, values)
    clear = noise <= 4 * np.median(noise)
    points, values, level = points[clear], values[clear], np.sqrt(np.mean(noise[clear] ** 2))

    deadline = search.oracle.deadline
    polished = polish(_without_skip(start, points), points, values, max_steps=15, deadline=deadline)
    g = start.layers[0].activation
    pruned = grow_fit_prune(
        points, values, g, start=polished, noise=level, effort=3, rng=search.rng, deadline=deadline
    )
    for chain in (pruned, polished):
        yield Candidate(_with_skip(chain, points))


def _without_skip(network: Network, points: Floats) -> Network:
    """Fitting takes plain chains, so carry the skip in neurons that are on at all `points`."""
    hidden, output = network.layers
    if INPUT not in output.weights:
        return network
    g = hidden.activation
    left, strengths, rows = np.linalg.svd(output.weights[INPUT], full_matrices=False)
    biases = 3 * np.abs(points @ rows.T).max(axis=0) + 2 * g.reach
    return one_layer(
        np.vstack([hidden.weights[INPUT], rows]),
        np.append(hidden.bias, biases),
        g,
        np.hstack([output.weights[0], left * strengths]),
        output.bias - (left * strengths) @ biases,
    )


def _with_skip(chain: Network, points: Floats) -> Network:
    """The inverse of `_without_skip`."""
    hidden, output = chain.layers
    g, rows, outgoing = hidden.activation, hidden.weights[INPUT], output.weights[0]
    if not g.is_kink:
        return chain
    on = (points @ rows.T + hidden.bias).min(axis=0) > g.reach
    constant = output.bias + outgoing[:, on] @ hidden.bias[on]
    linear = outgoing[:, on] @ rows[on]
    return one_layer(rows[~on], hidden.bias[~on], g, outgoing[:, ~on], constant, linear)
