"""The noise that tracing has to allow for, which is more than ordinary points show."""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.recovery.corners import draw_corners
from netident.recovery.deep_relu.folding import span_of
from netident.recovery.deep_relu.view import View, size
from netident.recovery.search import Search

NOISE_SITES = 40
"""Enough that a few lie above the quantile which is taken for the loudest noise."""
NOISE_STEP = 1e-7, 1e-4
"""Over the size of the point: far above the rounding, and far below the spacing of kinks."""
NOISE_QUANTILE = 0.9
"""The very worst sites have a kink in them."""
NOISE_MARGIN = 2.0
"""On the noise that was measured at a few sites."""
MOST_LOUDER = 100.0
"""Times the first estimate of the noise. More would be curvature, which must not pass for noise."""
CORNER_ROUNDINGS = 20.0
"""Of an answer in a folded box, which may be hundreds of spreads. Nine in ten are off by less."""


def with_noise_measured(search: Search) -> View:
    view = View(
        replace(
            search,
            noise=NOISE_MARGIN * search.noise,
            noise_growth=NOISE_MARGIN * search.noise_growth,
        )
    )
    _allow_for_noise(view, view.sample(NOISE_SITES))
    return view


def _allow_for_noise(view: View, sites: Floats) -> None:
    search = view.search
    louder = NOISE_MARGIN * _loudest_noise(view, sites) / max(search.noise, search.noise_growth)
    if (louder := min(louder, MOST_LOUDER)) > 1:
        search.noise *= louder
        search.noise_growth *= louder


def allow_for_corners(view: View) -> None:
    """Those of a folded box have far greater sums than random ones, and so greater errors."""
    _allow_for_noise(view.whole, draw_corners(span_of(view), NOISE_SITES, view.rng))
    view.search.noise_share = CORNER_ROUNDINGS * view.search.rounding


def _loudest_noise(view: View, sites: Floats) -> float:
    """Rounding differs from one linear piece to another. This is what the worst few have."""
    offsets = np.array([-1.0, -0.57, -0.23, 0.11, 0.62, 0.97])
    sites = view.confine(sites)
    steps = view.choose(NOISE_STEP) * size(sites)[:, None] * view.directions(len(sites))
    values = view(sites + offsets[:, None, None] * steps)
    bends = np.tensordot(np.linalg.svd(np.vander(offsets, 2))[0][:, 2:].T, values - values[0], 1)
    return float(np.quantile(np.sqrt(np.mean(bends**2, axis=(0, 2))) / size(sites), NOISE_QUANTILE))
