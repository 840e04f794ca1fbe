"""Where to look for a witness when no box is given: ordinary inputs first."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from netident.network import INPUT, Box, Network

_RADII = (1.0, 4.0, 32.0, 1e3, 1e6, 1e12)
"""Closely spaced where real inputs lie. Further out a network is nearly homogeneous."""
_MAX_NATURAL_INPUTS = 256
"""The region takes a least-squares solve, and wider inputs are seldom raw measurements."""
_NATURAL_REACH = 32.0
"""Times the first layer's own box. Further out the cubes serve as well."""
_ORDINARY = (0.05, 8.0)
"""A box between these sizes is searched well enough by the first cubes."""


def growing_boxes(network: Network) -> Iterator[Box]:
    """Cubes, and between them boxes on the first layer's own scales, where those are others."""
    natural = _natural_box(network)
    for smaller, radius in pairwise((0.0, *_RADII)):
        yield Box(np.full(network.n_inputs, -radius), np.full(network.n_inputs, radius))
        if natural is not None and 0 < smaller <= _NATURAL_REACH:
            reach = smaller * natural.radius
            yield Box(natural.centre - reach, natural.centre + reach)


def _natural_box(network: Network) -> Box | None:
    """Where the first layer bends, if that is far from the unit cube, as for raw measurements."""
    layer = network.layers[0]
    if INPUT not in layer.weights or network.n_inputs > _MAX_NATURAL_INPUTS:
        return None
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(layer.weights[INPUT], axis=1)
        usable = (lengths > 0) & np.isfinite(lengths) & np.isfinite(layer.bias / lengths)
        if not usable.any():
            return None
        normals = layer.weights[INPUT][usable] / lengths[usable, None]
        offsets = layer.bias[usable] / lengths[usable]
        columns = np.linalg.norm(normals, axis=0)
        columns[columns == 0] = 1
        centre = np.linalg.lstsq(normals / columns, -offsets, rcond=1e-6)[0] / columns
        spread = np.abs(normals @ centre + offsets) @ np.abs(normals) / np.square(columns)
    radius = np.nan_to_num(spread, nan=1.0).clip(1e-30, 1e30)
    is_ordinary = (np.abs(centre) + radius < _ORDINARY[1]).all() and (radius > _ORDINARY[0]).all()
    if is_ordinary or not spread.any() or not (np.abs(centre) < 1e30).all():
        return None
    return Box(centre - radius, centre + radius)


def sample(region: Box, count: int, rng: np.random.Generator) -> np.ndarray:
    """Near corners, anywhere inside, and around the centre."""
    reach = rng.choice([4.0, 1.0, 1.0, 0.1], (count, 1))
    steps = reach * rng.uniform(-1, 1, (count, len(region.low)))
    return region.clip(region.centre + region.radius * steps.clip(-1, 1))
