"""The last digits. Each layer inherits the errors of earlier ones; a joint fit removes them.

With coarse answers, a neuron of the last layer can be too faint to trace and still matter. What it
leaves unexplained is plain enough once the others are fitted, so it is fitted too.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, generator, row_batches
from netident.network import Layer, Network
from netident.network.parameters import flatten, parameter_jacobian, unflatten
from netident.recovery.deep_relu.answers import Answers, with_ones

MAX_PARAMETERS = 4500
"""A step costs their cube: 3e11 multiplications at this size."""
SMALL = 1500
"""Up to this many parameters, a step takes a fraction of a second."""
EQUATIONS = 3
"""For each parameter that is polished, since a weight shows only where its neurons are on."""
DAMPINGS = 1e-13, 1e-11, 1e-9, 1e-7, 1e-5, 1e-3, 1e-1
"""Tried in turn. Even the least settles each neuron's scale, which the function leaves free."""
GRAM_ROUNDING = 1e-5
"""With coarse answers, a large network's normal equations are summed in float32, which halves the
time. This share on their diagonal keeps them positive definite."""
STEPS = 4, 20
"""At most, for a large network and for a small one."""
CLEAR_GAIN = 0.9
"""A step that leaves more than this share of the loss is the last; with reweighting, two."""
GOAL = 0.5
"""The worst misfit, in tolerances, at which to stop."""
ENOUGH = 0.1, 0.003
"""The worst misfit that needs no polish, for a large network and a small one. It leaves room for
larger errors at points that were not asked."""
STARTS, WORST_POINTS = 12, 20
"""For a faint neuron, each near one of that many points with the greatest misfit."""
START_DIGITS = -2.0, -0.3
"""It starts on ten to these powers of the points: from one in a hundred to half."""
HINGE_STEPS = 15
"""The set of points on which it is on mostly settles within a few."""
ILL_DETERMINED = 1e-6
"""Below this share, a direction of its weights would fit the rounding of float32."""


def needs_polish(network: Network, answers: Answers) -> bool:
    misfit, small = answers.misfit(network(answers.points)), network.n_parameters <= SMALL
    if network.n_parameters > MAX_PARAMETERS or misfit.max() <= ENOUGH[small]:
        return False
    # Lost digits show at most points. A sliver does not, and is not worth a large network's steps.
    return small or bool(np.median(misfit) > min(ENOUGH))


def polished(network: Network, answers: Answers, knee: float) -> Network:
    """After Levenberg-Marquardt steps, for as long as they are needed and a clear gain.

    Args:
        knee: Greater misfits count less, so that a missing neuron does not distort the others.
    """
    damping, slow = 0, 0
    for _ in range(STEPS[network.n_parameters <= SMALL]):
        before = answers.loss(network, knee)
        network, damping = _step(network, answers, knee, max(damping - 1, 0))
        slow = slow + 1 if answers.loss(network, knee) > CLEAR_GAIN * before else 0
        if (
            slow > np.isfinite(knee)
            or answers.loss(network, knee) == before
            or answers.worst(network) < GOAL
        ):
            break
    return network


def _step(network: Network, answers: Answers, knee: float, least: int) -> tuple[Network, int]:
    """The best of the steps with `DAMPINGS[least:]`, and the index of its damping."""
    from scipy.linalg import cho_factor, cho_solve

    count, before = network.n_parameters, answers.loss(network, knee)
    predictions = network(answers.points)
    weights = 1 / (answers.tolerances * np.sqrt(np.maximum(answers.misfit(predictions) / knee, 1)))
    residuals = (answers.values - predictions) * weights[:, None]
    gram, pull = np.zeros((count, count)), np.zeros(count)
    mixtures = _mixtures(residuals, count) if np.isinf(knee) else None
    single = np.isfinite(knee) and count > SMALL
    for batch in row_batches(len(residuals), count * network.n_outputs):
        jacobian = parameter_jacobian(network, answers.points[batch])
        jacobian *= weights[batch, None, None]
        left = residuals[batch, :, None]
        if mixtures is not None:
            jacobian, left = mixtures[batch] @ jacobian, mixtures[batch] @ left
        jacobian = jacobian.reshape(-1, count)
        pull += left.ravel() @ jacobian
        jacobian = jacobian.astype(np.float32) if single else jacobian
        gram += jacobian.T @ jacobian
    gram.flat[:: count + 1] *= 1 + single * GRAM_ROUNDING
    scales = gram.diagonal() + np.median(gram.diagonal())
    best = before, network, least
    for index in range(least, len(DAMPINGS)):
        damped = gram.copy()
        damped.flat[:: count + 1] += DAMPINGS[index] * scales + 1.0
        try:
            step = cho_solve(cho_factor(damped.T, overwrite_a=True, check_finite=False), pull)
        except np.linalg.LinAlgError:
            continue
        stepped = unflatten(network, flatten(network) + step)
        if (loss := answers.loss(stepped, knee)) < best[0]:
            best = loss, stepped, index
        elif best[0] < before:
            break
        # The step gained half of what the linearisation promised.
        if before - loss > step @ pull / 2:
            break
    return best[1:]


def _mixtures(residuals: Floats, parameters: int) -> Floats | None:
    """For each point, a few random mixtures of the outputs, if all would be far more than needed.

    Exact answers have no noise for further equations to average out.
    """
    points, outputs = residuals.shape
    if 2 * (kept := -(-EQUATIONS * parameters // points)) > outputs:
        return None
    return generator(DEFAULT_SEED).normal(size=(points, kept, outputs)) / np.sqrt(kept)


def with_faint_neuron(network: Network, answers: Answers, rng: np.random.Generator) -> Network:
    """With one more neuron in the last hidden layer, which explains most of the misfit."""
    last, output = network.hidden[-1], network.output
    values = network.trace(answers.points)[1]
    weights = 1 / answers.tolerances[:, None]
    read = with_ones(np.hstack([values[source] for source in last.weights])) * weights
    # Whatever is linear in what the neuron reads is left to the other weights.
    known = np.linalg.qr(np.hstack([read, values[len(network.hidden) - 1] * weights]))[0]
    residuals = (answers.values - network(answers.points)) * weights
    residuals -= known @ (known.T @ residuals)
    mixture = np.linalg.svd(residuals, full_matrices=False)[2][0]
    target = residuals @ mixture
    fits = (_fit_hinge(read, known, target, *start) for start in _starts(read, target, rng))
    row, sign, _ = min(fits, key=lambda fit: fit[2])
    # It faces the way in which its linear part is explained too.
    raw = (answers.values - network(answers.points)) * weights @ mixture
    others = np.hstack([read[:, -1:], values[len(network.hidden) - 1] * weights])
    row = min(row, -row, key=lambda x: _left_over(others, raw - sign * np.maximum(read @ x, 0)))
    length = np.linalg.norm(row) + 1e-300
    *blocks, bias = np.split(row / length, np.cumsum([x.shape[1] for x in last.weights.values()]))
    rows = {k: np.vstack([x, y]) for (k, x), y in zip(last.weights.items(), blocks, strict=True)}
    wider = Layer(last.name, rows, np.append(last.bias, bias), last.activation)
    outgoing, index = dict(output.weights), len(network.hidden) - 1
    outgoing[index] = np.column_stack([outgoing[index], sign * length * mixture])
    layers = *network.hidden[:-1], wider, Layer(output.name, outgoing, output.bias)
    return replace(network, layers=layers)


def _left_over(columns: Floats, target: Floats) -> float:
    return float(np.linalg.norm(target - columns @ np.linalg.lstsq(columns, target)[0]))


def _starts(
    read: Floats, target: Floats, rng: np.random.Generator
) -> Iterator[tuple[Bools, float]]:
    """Where a faint neuron may be on, and its sign: the points that are like one of the worst."""
    units = read / np.linalg.norm(read, axis=1, keepdims=True)
    for centre in rng.choice(np.argsort(np.abs(target))[-WORST_POINTS:], STARTS):
        likeness, share = units @ units[centre], 10 ** rng.uniform(*START_DIGITS)
        yield likeness >= np.quantile(likeness, 1 - share), float(np.sign(target[centre]))


def _fit_hinge(
    read: Floats, known: Floats, target: Floats, active: Bools, sign: float
) -> tuple[Floats, float, float]:
    """`sign * relu(read @ row)` for the target, beyond the span of `known`; and its loss."""
    best = read[0], 1.0, np.inf
    for _ in range(HINGE_STEPS):
        columns = read * active[:, None]
        columns -= known @ (known.T @ columns)
        row = sign * np.linalg.lstsq(columns, target, rcond=ILL_DETERMINED)[0]
        left = target - sign * np.maximum(read @ row, 0)
        loss = float(left @ left - np.sum((known.T @ left) ** 2))
        best = min(best, (row, sign, loss), key=lambda fit: fit[2])
        if np.array_equal(active, active := read @ row > 0):
            break
    return best
