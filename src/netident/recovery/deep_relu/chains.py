"""A neuron as a function of the layer before it alone. Nothing here asks the oracle.

That takes far fewer coefficients than one for every earlier neuron. They fix most open bends, and
are right in corners that no kink reached.

A layer's outputs are those of its traced neurons, and those of neurons that are always on. The
latter have no surface, but every reader takes a mixture of the same few. So the readers that are
known span them.
"""

from collections.abc import Iterator

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.recovery.deep_relu.evidence import Base, Posterior

CHAIN_NOISE = 1e-7
"""With noisier kinks, the span of a level cannot be told from its errors."""
CHAIN_LEVELS = 3
"""Earlier levels stand in for neurons that never switch, until enough readers have shown them."""
SPAN_MARGIN, FIXED_MARGIN = 1e3, 1e5
"""Over the noise: the least real direction of a span, and the greatest doubt of a fixed bend.
Both lie midway, in digits, between rounding errors and real weights."""
MOST_DOUBT = 1e-5
"""Of a fixed bend of a faint neuron, so that it stays well within what `identified` allows."""
SPARE_EQUATIONS = 5
"""That the kinks must have beyond what a chain can fit, for it to count as tested."""


def within_chain(fit: Posterior) -> Posterior:
    """The neuron as a function of as few of the last levels as its kinks bear out."""
    for rows in _sources(fit.base) if fit.noise < CHAIN_NOISE else ():
        chain, freedom = within(fit, rows)
        if len(fit.coefficients) - fit.open.sum() < freedom + SPARE_EQUATIONS:
            break
        if chain.misfit < fit.view.sigmas:
            return chain
    return fit


def _sources(base: Base) -> Iterator[Floats]:
    """For ever more levels: their outputs, and the known readers of the earliest."""
    levels, readers = base.hinges.levels, base.siblings
    for level in reversed(levels[-CHAIN_LEVELS:]):
        yield np.vstack([_outputs(base, slice(level.start, levels[-1].stop)), readers])
        readers = base.hinges.weights[level][base.settled[level]]


def _outputs(base: Base, read: slice) -> Floats:
    """Rows on the features. Whichever way a neuron faces, its output mixes `relu(z)` and `z`."""
    weights, shares = base.hinges.weights[read], base.linear_shares[read]
    hinges = np.eye(len(weights), len(weights.T), base.hinges.first + read.start)
    return np.vstack([hinges + np.nan_to_num(shares)[:, None] * weights, weights[np.isnan(shares)]])


def within(fit: Posterior, rows: Floats) -> tuple[Posterior, int]:
    """The neuron as a constant plus a mixture of some rows; and how many amounts its kinks fix.

    Their span may rest on small differences of traced weights, so kinks that contradict it may
    overrule it by that much.
    """
    from scipy.linalg import qr

    units = np.eye(len(fit.coefficients))
    columns = np.linalg.solve(fit.row_of(units).T, np.vstack([units[fit.first - 1], rows]).T)
    columns /= norm(columns, axis=0) + 1e-300
    least = SPAN_MARGIN * fit.noise
    # LAPACK's quick SVD fails to converge on some of these matrices.
    axes, triangle, _ = qr(columns, pivoting=True, check_finite=False)
    rank = int(np.sum(np.abs(triangle.diagonal()) > least))
    for leeway in (fit.noise, least):
        if (chain := fit.given(axes[:, rank:].T / leeway)).misfit < fit.view.sigmas:
            break
    chain.open = fit.open & (chain.doubts > min(FIXED_MARGIN * fit.noise, MOST_DOUBT))
    doubts = np.linalg.svd(axes[:, :rank].T @ chain.root, compute_uv=False)
    return chain, int(np.sum(doubts < FIXED_MARGIN * fit.noise))
