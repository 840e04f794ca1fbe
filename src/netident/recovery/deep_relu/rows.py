"""One neuron's weights on given features, with how far they may be off. Nothing asks the oracle."""

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.numerics.steady_svd import steady_svd

LARGE_WEIGHT = 100.0
"""The prior's standard deviation, on features of size one. It hardly restrains a loose weight."""
PLAUSIBLE = 3.0
"""Noise, over the errors, that needs no wrong point to explain it."""
SPREAD = 5.0
"""Times the median residual. An equation that is further off counts ever less."""
REWEIGHTINGS, SETTLED = 12, 0.7
"""At most. They end when the noise keeps more than this share."""
CLEARANCE = 0.1
"""Loose weights move this much further than the points need, for those in between."""
REACH = 0.003
"""The cost of a move beside that of a wrong sign. One point can move a weight by 30."""


class Row(NamedTuple):
    """Weights with the covariance `root @ root.T`, and their equations' noise over the errors."""

    mean: Floats
    root: Floats
    noise: float

    def loose(self, least: float) -> Floats:
        """As columns, the principal axes with a standard deviation above `least`.

        Each is as long as that, or as a usual weight.
        """
        spreads, axes = principal_axes(self.root.T)
        return np.asarray((axes.T * np.minimum(spreads, 1.0))[:, spreads > least], dtype=np.float64)


def principal_axes(matrix: Floats) -> tuple[Floats, Floats]:
    """Singular values, and all right vectors."""
    return steady_svd(matrix, full=True)[1:]


def robust_row(
    features: Floats, targets: Floats, errors: Floats, unit: Floats | None = None
) -> Row:
    """The weights that give most targets. Some points lie where a feature is still wrong.

    Args:
        errors: The standard deviation of each target, at least.
        unit: Further features, which the weights must take to one.
    """
    from scipy.linalg import lapack, qr

    count = features.shape[1]
    equations = np.column_stack([features, targets]) / errors[:, None]
    fixed = np.eye(count, count + 1) / LARGE_WEIGHT
    if unit is not None:
        fixed = np.vstack([np.append(unit, 1.0) / errors.min(), fixed])
    noise, spreads = np.inf, np.ones(len(errors))
    for step in range(REWEIGHTINGS):
        system = np.vstack([fixed, equations / spreads[:, None]])
        triangle = qr(system, mode="raw", check_finite=False)[1][:count]
        root = lapack.dtrtri(triangle[:, :count])[0]
        residuals = np.abs(equations @ np.append(mean := root @ triangle[:, count], -1.0))
        before, noise = noise, max(1.0, SPREAD * float(np.median(residuals)))
        spreads = np.hypot(noise, residuals)
        # A few wrong points first spread their error over all, and give way only slowly.
        if noise > SETTLED * before and (noise < PLAUSIBLE or 2 * step >= REWEIGHTINGS):
            break
    return Row(mean, root, noise)


def move_to_signs(heights: Floats, rates: Floats, negligible: float) -> Floats:
    """A short move that makes `heights + rates @ move` positive, or as nearly as can be."""
    from scipy.optimize import minimize

    lengths = norm(rates, axis=1)
    movable = lengths > negligible
    rates, needs = rates[movable] / lengths[movable, None], -heights[movable] / lengths[movable]

    def loss(move: Floats) -> tuple[float, Floats]:
        short = np.clip(needs + CLEARANCE - rates @ move, 0.0, None)
        # A sign that is itself wrong must not outweigh many that are right.
        pulls = np.minimum(short, CLEARANCE)
        return pulls @ (short - pulls / 2) + REACH * move @ move / 2, REACH * move - pulls @ rates

    start = np.zeros(rates.shape[1])
    return minimize(loss, start, jac=True, method="L-BFGS-B").x if (needs > 0).any() else start
