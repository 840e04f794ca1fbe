"""Fitting without judging, for callers that check the result themselves."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from netident.activations import ActivationLike, get_activation
from netident.arrays import DEFAULT_SEED, Floats, Seed, generator
from netident.fitting.chain import Chain, Units, base_of
from netident.fitting.descent import WORK_UNIT, Descent
from netident.fitting.rows import StandardRows
from netident.fitting.search import GrowFitPrune
from netident.network import Network
from netident.network.parameters import flatten, unflatten
from netident.parallel import Progress, silent


def polish(
    network: Network,
    inputs: Floats,
    targets: Floats,
    *,
    max_steps: int = 50,
    deadline: float = np.inf,
) -> Network:
    """Improve a plain chain's weights on rows of shape (n, n_inputs) and (n, n_outputs)."""
    units = Units.of(inputs, targets, decorrelate=False)
    rows = StandardRows.of(units, inputs, targets)
    search = GrowFitPrune(rows, Descent(np.inf, deadline), np.random.default_rng(DEFAULT_SEED))
    chain = Chain.of(network)
    start = units.standard(chain).rewritten([*map(base_of, chain.activations)])
    fitted = units.original(search.polish(start, rows, max_steps).rewritten(chain.activations))
    return replace(unflatten(network, flatten(fitted.network)), precision=fitted.network.precision)


def grow_fit_prune(
    inputs: Floats,
    targets: Floats,
    activation: ActivationLike,
    *,
    depth: int = 1,
    start: Network | None = None,
    noise: ArrayLike | None = None,
    effort: float = 10.0,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
    deadline: float = np.inf,
) -> Network:
    """The smallest network that one search finds for the rows. It may not explain them.

    Args:
        start: A chain with this activation to go on from; its depth replaces `depth`.
        noise: The standard deviation of the targets' noise, for all outputs or for each.
            Without it the search ends when the residuals show no pattern.
        effort: A bound on the work, in units of `WORK_UNIT`.
    """
    random, wanted = generator(rng), get_activation(activation)
    units, order = Units.of(inputs, targets), random.permutation(len(inputs))
    rows = StandardRows.of(units, inputs[order], targets[order], noise)
    first = None
    if start is not None:
        depth = len(start.widths)
        first = units.standard(Chain.of(start)).rewritten([base_of(wanted)] * depth)
    search = GrowFitPrune(rows, Descent(effort * WORK_UNIT, deadline), random, progress=progress)
    found = search.run(base_of(wanted), depth, first)
    return units.original(found.rewritten([wanted] * depth)).network
