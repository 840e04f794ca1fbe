"""Asking the function on a candidate's own hyperplanes.

Two nearly parallel neurons that were read as one differ from it in a thin wedge only, which
random points miss. The hyperplane runs down the middle of that wedge. Two that were read too far
apart are right on their own hyperplanes, and wrong halfway between them.
"""

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons, onto_planes

SIGMAS = 5.0
"""From a neuron's expected error to the bound that `identified` rests on."""

_POINTS = 4
_SPREAD_POINTS = 64
_CLOSE = 0.05
"""Between hyperplanes at a wider angle, random points fall often enough."""
_WEDGE = 10.0
"""The gap in a wedge is half of the size times the angle to either wall, times a random length."""


def audit(
    search: Search, neurons: Neurons, network: Network, share: float = 1.0
) -> tuple[Floats, Floats]:
    """Bounds on the neurons' errors, and where the gap passes this `share` of the tolerance."""
    owners = np.repeat(np.arange(len(neurons)), _POINTS)
    planes = np.c_[neurons.normals, neurons.offsets][owners]
    if len(neurons) > 1:
        units = planes[::_POINTS] / np.linalg.norm(planes[::_POINTS], axis=1, keepdims=True)
        close = np.flatnonzero(neurons.nearest()[1] < _CLOSE).repeat(2 * _POINTS)
        cosines = units[close] @ units.T
        cosines[np.arange(len(close)), close] = 0
        # Any close neighbour, since three in a row have two wedges between them.
        twins = np.argmax((np.abs(cosines) > np.cos(_CLOSE)) + search.rng.random(cosines.shape), 1)
        others = planes[twins * _POINTS] * np.sign(cosines[np.arange(len(close)), twins, None])
        planes = np.vstack([planes, (planes[close * _POINTS] + others) / 2])
        owners = np.append(owners, close)
    spans = np.hypot(1, planes[:, -1]) if search.box is None else np.ones(len(planes))
    starts, wall = search.sample(len(planes)) * spans[:, None], 1.0 if search.box else np.inf
    points = onto_planes(starts, planes[:, :-1], planes[:, -1], wall)
    values = search(points)
    gaps, sizes = values - network(points), np.maximum(neurons.sizes[owners], 1e-150)
    along = np.abs(np.mean(gaps * neurons.outgoing[owners], axis=1)) / sizes**2 / spans
    # A hyperplane that leaves the box was not seen to be there.
    along[np.abs(np.sum(planes[:, :-1] * points, axis=1) + planes[:, -1]) > 1e-6 * spans] = np.inf
    if search.box is not None:
        # Across a small corner, a tilted hyperplane is off by only that much.
        depths = np.abs(planes[:, :-1]).sum(axis=1) - np.abs(planes[:, -1])
        along /= np.clip(depths, 1e-9, 1)
    bounds = SIGMAS * neurons.relative_errors
    np.maximum.at(bounds, owners, _WEDGE * along)
    # An output that is noisier than the others has been scaled to a smaller spread.
    spreads = network(search.sample(_SPREAD_POINTS)).std(axis=0).clip(0.1 if share < 1 else 0.7, 1)
    allowed = share * search.tolerance * np.outer(np.maximum(radii(points), 1), spreads)
    excess = (np.abs(gaps) / (allowed + 5 * search.noise_at(points, values)[:, None])).max(axis=1)
    return bounds, points[np.argsort(-excess)[: np.sum(excess > 1)]]
