"""All weights at once, from coarse answers. Nothing here asks the oracle.

Trained neurons are much alike, so a fit must move many in concert, and plain descent crawls. A
Gauss-Newton step knows how, but is dear, and goes wrong where neurons switch. So its matrix is only
sketched, in float32, and serves as the metric for a run of cheap L-BFGS steps.
"""

import numpy as np
from numpy.typing import NDArray

from netident.arrays import CACHE_ELEMENTS, Floats, row_batches
from netident.network import Network
from netident.network.derivatives import backpropagate
from netident.network.parameters import features_of, flatten, split, unflatten
from netident.recovery.deep_relu.answers import Answers, robust_loss
from netident.recovery.deep_relu.view import View, size

ROUNDS, CLEAR_GAIN = 6, 0.7
"""Each with a new metric. One that leaves more than this share of the loss is the last."""
STEPS, WEIGHTS_PER_STEP = 40, 50
"""In a round: at least, and more for many weights, so as to take about as long as its metric."""
KNEE, LEAST_KNEE = 3.0, 0.3
"""Times the median misfit, and in tolerances. Greater misfits may be a missing neuron's, and pull
no harder. Once the worst is below the second number, the fit is done."""
ROWS_PER_WEIGHT = 2.5
"""In the sketch, drawn by how much each point says about some neuron."""
MOST_JOINT = 6000
"""Weights in one block of the metric, which then takes 150 MB and about three seconds."""
DAMPING = 3e-6
"""For each tolerance of misfit: the share of its points at which a neuron is expected to switch."""
LEAST_ON = 0.01
"""Added to a neuron's share of the points, so that a few of them do not set its strength."""
COLLINEAR = 1e-2
"""A mixture of features with less than this share of their variance is not scaled up further."""
ROUNDINGS = 4e-6, 1e-4, 1e-2, 1.0
"""Of the diagonal, in turn, until the matrix is positive. Sums in float32 seldom lose the first."""


def descended(view: View, network: Network, answers: Answers) -> Network:
    """With a lower robust loss, or as it was."""
    start = network
    for _ in range(ROUNDS):
        misfits = answers.misfit(network(answers.points))
        if misfits.max() < LEAST_KNEE:
            break
        knee = max(LEAST_KNEE, KNEE * float(np.median(misfits)))
        network, loss = _round(view, network, answers.loosened(knee), DAMPING * knee)
        if loss > CLEAR_GAIN * robust_loss(misfits / knee) or knee == LEAST_KNEE:
            break
    return min(network, start, key=answers.robust_loss)


def _round(view: View, network: Network, answers: Answers, damping: float) -> tuple[Network, float]:
    from scipy.optimize import minimize

    start, metric = flatten(network), _Metric(view, network, answers, damping)
    batches = row_batches(len(answers.points), sum(network.widths), CACHE_ELEMENTS)
    blocks = [answers.take(x) for x in batches]

    def loss(amounts: Floats) -> tuple[float, Floats]:
        view.search.oracle.check_time()
        trial, slopes = unflatten(network, start + metric.move(amounts)), split(network, 0 * start)
        misfits = np.concatenate([_add_slopes(trial, block, slopes) for block in blocks])
        return robust_loss(misfits) / 2, metric.gradient(slopes)

    steps = max(STEPS, min(len(start), MOST_JOINT) // WEIGHTS_PER_STEP)
    options = {"maxfun": steps, "maxiter": steps, "maxcor": STEPS, "gtol": 0.0}
    best = minimize(loss, 0 * start, jac=True, method="L-BFGS-B", options=options)
    return unflatten(network, start + metric.move(best.x)), 2 * best.fun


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


class _Metric:
    """Coordinates in which a step of one in any direction adds about one to the squared misfits."""

    def __init__(self, view: View, network: Network, answers: Answers, damping: float) -> None:
        preactivations, values = network.trace(answers.points)
        self.network, last, sizes = network, len(network.hidden), size(answers.points)[:, None]
        weights = 1 / (answers.tolerances * np.hypot(1, answers.misfit(values[last])) ** 0.5)
        # One random mixture of the outputs at each point has the curvature of all, on average.
        seed = view.rng.choice([-1.0, 1.0], answers.values.shape) * weights[:, None]
        pulls = backpropagate(network, preactivations, last, seed, to_input=False)
        self.whitenings, slopes, features, ridges = list[Floats](), [], [], []
        leverages = np.zeros(len(seed))
        for index, layer in enumerate(network.layers):
            read, slope = features_of(layer, values) / sizes, pulls[index] * sizes
            self.whitenings.append(_whitening(read))
            features.append(read := read @ self.whitenings[-1])
            slopes.append(slope)
            felt = np.sum(slope**2, axis=0) + 1.0
            leverages += slope**2 @ (1 / felt) * np.sum(read**2, axis=1)
            on = np.mean(preactivations[index] > 0, axis=0) + LEAST_ON if index < last else 1.0
            ridges.append(np.repeat(1 + damping * felt / on, len(read.T)))
        ridge = np.concatenate(ridges)
        odds = np.minimum(1.0, ROWS_PER_WEIGHT * len(ridge) * leverages / leverages.sum())
        chosen = view.rng.random(len(odds)) < odds
        self.blocks = np.array_split(np.arange(len(ridge)), -(-len(ridge) // MOST_JOINT))
        self.factors = _factors(
            view,
            [x[chosen] / odds[chosen, None] ** 0.5 for x in slopes],
            [x[chosen] for x in features],
            [(slice(x[0], x[-1] + 1), ridge[x]) for x in self.blocks],
        )

    def move(self, amounts: Floats) -> Floats:
        """The change of the weights."""
        rows = split(self.network, self._solved(amounts, transposed=False))
        return np.concatenate(
            [(x @ y.T).ravel() for x, y in zip(rows, self.whitenings, strict=True)]
        )

    def gradient(self, slopes: list[Floats]) -> Floats:
        """From that for each layer's rows."""
        whitened = np.concatenate([x.ravel() for x in map(np.matmul, slopes, self.whitenings)])
        return self._solved(whitened, transposed=True)

    def _solved(self, vector: Floats, *, transposed: bool) -> Floats:
        from scipy.linalg.blas import strsv

        pairs = zip(self.factors, self.blocks, strict=True)
        return np.concatenate(
            [strsv(x, vector[y], trans=transposed) for x, y in pairs], dtype=float
        )


def _whitening(features: Floats) -> Floats:
    """As columns, mixtures that are of size one and unrelated. Without, float32 would not do."""
    gram = features.T @ features / len(features)
    gram += COLLINEAR * np.diag(gram.diagonal() + COLLINEAR**2 * gram.diagonal().mean())
    return np.asarray(np.linalg.inv(np.linalg.cholesky(gram)).T, dtype=np.float64)


def _factors(
    view: View, slopes: list[Floats], features: list[Floats], ridges: list[tuple[slice, Floats]]
) -> list[Floats]:
    """The upper Cholesky factor of the normal equations, for each block of weights."""
    from scipy.linalg import blas

    grams = [np.zeros((len(x), len(x)), np.float32, "F") for _, x in ridges]
    for rows in row_batches(len(slopes[0]), sum(map(len, grams))):
        view.search.oracle.check_time()
        parts = (
            np.multiply(x[rows, :, None], y[rows, None], dtype=np.float32)
            for x, y in zip(slopes, features, strict=True)
        )
        jacobian = np.hstack([x.reshape(len(x), -1) for x in parts])
        for gram, (block, _) in zip(grams, ridges, strict=True):
            blas.ssyrk(1.0, jacobian[:, block].T, 1.0, gram, overwrite_c=True)
    return [_factor(gram, ridge) for gram, (_, ridge) in zip(grams, ridges, strict=True)]


def _factor(gram: NDArray[np.float32], ridge: Floats) -> Floats:
    from scipy.linalg import lapack

    diagonal = gram.diagonal().copy()
    for rounding in ROUNDINGS:
        np.fill_diagonal(gram, ridge + (1 + rounding) * diagonal)
        factor, failed = lapack.spotrf(gram, clean=False)
        if not failed:
            break
    return np.asarray(factor)
