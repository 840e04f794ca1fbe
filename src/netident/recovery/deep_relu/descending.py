"""All weights at once, by L-BFGS. Coarse answers need one more digit, which takes no large matrix.

Each neuron's weights are measured in units of what they do to the outputs. Nothing here asks the
oracle.
"""

from collections.abc import Callable

import numpy as np
from numpy.linalg import norm

from netident.arrays import Floats
from netident.network import Network
from netident.network.derivatives import backpropagate
from netident.network.parameters import features_of, flatten, split, unflatten
from netident.recovery.deep_relu.answers import Answers, robust_loss

STEPS = 120
"""They cut the errors of tracing to about a tenth. The next tenth takes three times as many."""
MEMORY = 30
"""Earlier steps, which stand in for how the neurons bear on one another."""
RIDGE = 1e-5
"""Of a neuron's mean curvature. Without it, the first steps throw its loosest weights far off."""
GOAL = 0.3
"""The worst misfit, in tolerances, at which to stop."""
BLOCK = 80_000
"""Values of hidden neurons that are computed at a time, and so stay in the cache."""


def descended(network: Network, answers: Answers, check_time: Callable[[], None]) -> Network:
    from scipy.optimize import minimize

    start, units = flatten(network), _units(network, answers)
    rows = BLOCK // max(1, sum(network.widths))
    blocks = [answers.take(slice(k, k + rows)) for k in range(0, len(answers.points), rows)]

    def moved(amounts: Floats) -> Network:
        moves = map(np.matvec, units, split(network, amounts))
        return unflatten(network, start + np.concatenate([x.ravel() for x in moves]))

    def loss(amounts: Floats) -> tuple[float, Floats]:
        check_time()
        trial, slopes = moved(amounts), split(network, np.zeros(len(start)))
        misfits = np.concatenate([_add_slopes(trial, block, slopes) for block in blocks])
        gradient = np.concatenate([x.ravel() for x in map(np.vecmat, slopes, units)])
        # A flat loss ends the search.
        return robust_loss(misfits) / 2, gradient * (misfits.max() > GOAL)

    options = {"maxfun": STEPS, "maxiter": STEPS, "maxcor": MEMORY, "gtol": 0.0}
    return moved(minimize(loss, 0 * start, jac=True, method="L-BFGS-B", options=options).x)


def _add_slopes(network: Network, answers: Answers, slopes: list[Floats]) -> Floats:
    """Of half the robust loss, to each layer's rows. Returns the misfits."""
    preactivations, values = network.trace(answers.points)
    last = len(network.hidden)
    misfits = answers.misfit(values[last])
    seed = (values[last] - answers.values) / (answers.tolerances**2 * np.hypot(1, misfits))[:, None]
    pulls = backpropagate(network, preactivations, last, seed, to_input=False)
    for index, layer in enumerate(network.layers):
        by_source = (pulls[index].T @ values[source] for source in layer.weights)
        slopes[index] += np.column_stack([*by_source, np.ones(len(seed)) @ pulls[index]])
    return misfits


def _units(network: Network, answers: Answers) -> list[Floats]:
    """For each neuron, as columns: changes of its weights that add one to the squared misfits."""
    preactivations, values = network.trace(answers.points)
    last = len(network.hidden)
    weights = 1 / (answers.tolerances * np.hypot(1, answers.misfit(values[last])) ** 0.5)
    seed = np.eye(network.n_outputs)[:, None] * weights[:, None]
    slopes, units = backpropagate(network, preactivations, last, seed, to_input=False), []
    for index, layer in enumerate(network.layers):
        features, strengths = features_of(layer, values), norm(slopes[index], axis=0).T
        felt = (features[x > 0] * x[x > 0, None] for x in strengths)
        grams, count = np.array([x.T @ x for x in felt]), len(features.T)
        grams += (1 + RIDGE * np.linalg.trace(grams) / count)[:, None, None] * np.eye(count)
        units.append(np.linalg.inv(np.linalg.cholesky(grams)).mT)
    return units
