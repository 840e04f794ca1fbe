"""The last digits. Each layer inherits the errors of earlier ones; a joint fit removes them.

With coarse answers, a neuron of the last layer can be too faint to trace and still matter. What it
leaves unexplained is plain enough once the others are fitted, so it is fitted too.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, generator, row_batches, with_ones
from netident.network import Layer, Network
from netident.network.parameters import flatten, parameter_jacobian, unflatten
from netident.recovery.deep_relu.answers import Answers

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
LEAPS, LEAP_DAMPING, LEAP_PROMISE = 2, 1e-11, 0.25
"""A rare neuron's weights lie in a long curved valley, along which damped steps only crawl. One
long step overshoots its floor, and the next few come down on it. The last number is the share of
the loss that this must promise to remove; with a neuron missing, it promises next to none."""
GOAL = 0.5
"""The worst misfit, in tolerances, at which to stop. With coarse answers a small network goes on,
since a rare neuron that is only this close is far off where the check aims."""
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


def polished(
    network: Network, answers: Answers, knee: float, check_time: Callable[[], None]
) -> Network:
    """After Levenberg-Marquardt steps, for as long as they are needed and a clear gain.

    Args:
        knee: Greater misfits count less, so that a missing neuron does not distort the others.
    """
    small = network.n_parameters <= SMALL
    goal = 0.0 if small and np.isfinite(knee) else GOAL
    network, last = _descended(network, answers, knee, goal, check_time)
    for _ in range(LEAPS if small else 0):
        if answers.worst(network) < goal or (leap := last.leap()) is None:
            break
        landed, last = _descended(leap, answers, knee, goal, check_time)
        if answers.loss(landed, knee) > CLEAR_GAIN * answers.loss(network, knee):
            break
        network = landed
    return network


class _Linearised:
    """The normal equations at one network."""

    def __init__(self, network: Network, answers: Answers, knee: float) -> None:
        self.network, self.answers, self.knee = network, answers, knee
        count, predictions = network.n_parameters, network(answers.points)
        excess = np.maximum(answers.misfit(predictions) / knee, 1)
        weights = 1 / (answers.tolerances * np.sqrt(excess))
        residuals = (answers.values - predictions) * weights[:, None]
        self.gram, self.pull, self.squares = np.zeros((count, count)), np.zeros(count), 0.0
        mixtures = _mixtures(residuals, count) if np.isinf(knee) else None
        single = np.isfinite(knee) and count > SMALL
        for batch in row_batches(len(residuals), count * network.n_outputs):
            jacobian = parameter_jacobian(network, answers.points[batch])
            jacobian *= weights[batch, None, None]
            left = residuals[batch, :, None]
            if mixtures is not None:
                jacobian, left = mixtures[batch] @ jacobian, mixtures[batch] @ left
            jacobian = jacobian.reshape(-1, count)
            self.pull += left.ravel() @ jacobian
            self.squares += float(np.sum(left**2))
            jacobian = jacobian.astype(np.float32) if single else jacobian
            self.gram += jacobian.T @ jacobian
        self.gram.flat[:: count + 1] *= 1 + single * GRAM_ROUNDING

    def best_step(self, least: int) -> tuple[Network, int]:
        """The best of the steps with `DAMPINGS[least:]`, and the index of its damping."""
        before = self.answers.loss(self.network, self.knee)
        best = before, self.network, least
        for index in range(least, len(DAMPINGS)):
            stepped, promised = self._step(DAMPINGS[index])
            if (loss := self.answers.loss(stepped, self.knee)) < best[0]:
                best = loss, stepped, index
            elif best[0] < before:
                break
            if before - loss > promised / 2:
                break
        return best[1:]

    def leap(self) -> Network | None:
        """A nearly undamped step, whatever it does to the loss, if it promises a clear gain."""
        stepped, promised = self._step(LEAP_DAMPING)
        return stepped if promised > LEAP_PROMISE * self.squares else None

    def _step(self, damping: float) -> tuple[Network, float]:
        """The network after it, and the gain that the linearisation promises."""
        from scipy.linalg import cho_factor, cho_solve

        damped, diagonal = self.gram.copy(), self.gram.diagonal()
        damped.flat[:: len(damped) + 1] += damping * (diagonal + np.median(diagonal)) + 1.0
        try:
            step = cho_solve(cho_factor(damped.T, overwrite_a=True, check_finite=False), self.pull)
        except np.linalg.LinAlgError:
            return self.network, 0.0
        return unflatten(self.network, flatten(self.network) + step), float(step @ self.pull)


def _descended(
    network: Network, answers: Answers, knee: float, goal: float, check_time: Callable[[], None]
) -> tuple[Network, _Linearised]:
    """The network after steps that each lower the loss, and the equations of the last."""
    damping, slow = 0, 0
    for _ in range(STEPS[network.n_parameters <= SMALL]):
        check_time()
        before, equations = answers.loss(network, knee), _Linearised(network, answers, knee)
        network, damping = equations.best_step(max(damping - 1, 0))
        after = answers.loss(network, knee)
        slow = slow + 1 if after > CLEAR_GAIN * before else 0
        if slow > np.isfinite(knee) or after == before or answers.worst(network) < goal:
            break
    return network, equations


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
