"""The few directions of a wide input on which the function depends.

Every gradient is a combination of the first layer's rows, so enough of them span those rows.
"""

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search

MAX_RANK = 128
"""With more directions, the fit that follows takes too long."""
_SPARE_GRADIENTS = 4
"""Added at a time. If so many add no direction, the span is complete."""
_LONG_STEP = 0.4
"""The share of a box's radius that is kept free for steps across the span."""


def input_span(search: Search) -> Floats | None:
    """An orthonormal (rank, n_inputs) basis; None where it would not halve the inputs."""
    size, limit = search.n_inputs, min(search.n_inputs // 2, MAX_RANK)
    # This length balances the noise of a difference against the curvature within it.
    step = min(2 * np.sqrt(search.noise * np.sqrt(size)), 0.1)
    blur = 2 * search.noise / step + step / size
    sites, gradients, ranks = np.zeros((0, size)), np.zeros((0, size)), [0]
    batch = -(-_SPARE_GRADIENTS // search.n_outputs)
    while len(ranks) < 3 or ranks[-1] > ranks[-2]:
        new = (1 - _LONG_STEP) * search.sample(batch)
        changes = search.stepped(new, np.full(new.shape, step)) - search(new)[:, None]
        sites = np.vstack([sites, new])
        gradients = np.vstack([gradients, changes.swapaxes(1, 2).reshape(-1, size) / step])
        _, strengths, axes = np.linalg.svd(gradients, full_matrices=False)
        ranks.append(int((strengths > 3 * blur * (size**0.5 + len(gradients) ** 0.5)).sum()))
        search.progress(f"The gradients span {ranks[-1]} directions")
        if ranks[-1] > limit:
            return None
    return _sharpened(search, axes[: ranks[-1]], sites, gradients) if ranks[-1] else None


def _sharpened(search: Search, basis: Floats, sites: Floats, gradients: Floats) -> Floats:
    """Across the span the function is all but constant, so long steps measure what was missed."""
    across = np.linalg.svd(basis)[2][len(basis) :]
    changes = [search(site + _LONG_STEP * across) - search(site[None]) for site in sites]
    missed = np.hstack(changes).T / _LONG_STEP
    tilt = np.linalg.lstsq(gradients @ basis.T, missed)[0]
    return np.linalg.qr((basis + tilt @ across).T)[0].T
