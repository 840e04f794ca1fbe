"""The last digits. Each layer inherits the errors of earlier ones; a joint fit removes them."""

from collections.abc import Callable

import numpy as np

from netident.arrays import DEFAULT_SEED, Floats, generator, row_batches
from netident.network import Network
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
STEPS = 4, 20
"""At most, for a large network and for a small one."""
CLEAR_GAIN = 0.9
"""A step that leaves more than this share of the loss is the last."""
LEAPS, LEAP_DAMPING, LEAP_PROMISE = 2, 1e-11, 0.25
"""A rare neuron's weights lie in a long curved valley, along which damped steps only crawl. One
long step overshoots its floor, and the next few come down on it. The last number is the share of
the loss that this must promise to remove; with a neuron missing, it promises next to none."""
GOAL = 0.5
"""The worst misfit, in tolerances, at which to stop."""
ENOUGH = 0.1, 0.003
"""The worst misfit that needs no polish, for a large network and a small one. It leaves room for
larger errors at points that were not asked."""


def needs_polish(network: Network, answers: Answers) -> bool:
    misfit, small = answers.misfit(network(answers.points)), network.n_parameters <= SMALL
    if network.n_parameters > MAX_PARAMETERS or misfit.max() <= ENOUGH[small]:
        return False
    # Lost digits show at most points. A sliver does not, and is not worth a large network's steps.
    return small or bool(np.median(misfit) > min(ENOUGH))


def polished(network: Network, answers: Answers, check_time: Callable[[], None]) -> Network:
    """After Levenberg-Marquardt steps, for as long as they are needed and a clear gain."""
    network, last = _descended(network, answers, check_time)
    for _ in range(LEAPS if network.n_parameters <= SMALL else 0):
        if answers.worst(network) < GOAL or (leap := last.leap()) is None:
            break
        landed, last = _descended(leap, answers, check_time)
        if answers.loss(landed) > CLEAR_GAIN * answers.loss(network):
            break
        network = landed
    return network


class _Linearised:
    """The normal equations at one network."""

    def __init__(self, network: Network, answers: Answers) -> None:
        self.network, self.answers = network, answers
        count, predictions = network.n_parameters, network(answers.points)
        weights = 1 / answers.tolerances
        residuals = (answers.values - predictions) * weights[:, None]
        self.gram, self.pull, self.squares = np.zeros((count, count)), np.zeros(count), 0.0
        mixtures = _mixtures(residuals, count)
        for batch in row_batches(len(residuals), count * network.n_outputs):
            jacobian = parameter_jacobian(network, answers.points[batch])
            jacobian *= weights[batch, None, None]
            left = residuals[batch, :, None]
            if mixtures is not None:
                jacobian, left = mixtures[batch] @ jacobian, mixtures[batch] @ left
            jacobian = jacobian.reshape(-1, count)
            self.pull += left.ravel() @ jacobian
            self.squares += float(np.sum(left**2))
            self.gram += jacobian.T @ jacobian

    def best_step(self, least: int) -> tuple[Network, int]:
        """The best of the steps with `DAMPINGS[least:]`, and the index of its damping."""
        before = self.answers.loss(self.network)
        best = before, self.network, least
        for index in range(least, len(DAMPINGS)):
            stepped, promised = self._step(DAMPINGS[index])
            if (loss := self.answers.loss(stepped)) < best[0]:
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
    network: Network, answers: Answers, check_time: Callable[[], None]
) -> tuple[Network, _Linearised]:
    """The network after steps that each lower the loss, and the equations of the last."""
    damping = 0
    for _ in range(STEPS[network.n_parameters <= SMALL]):
        check_time()
        before, equations = answers.loss(network), _Linearised(network, answers)
        network, damping = equations.best_step(max(damping - 1, 0))
        if answers.loss(network) > CLEAR_GAIN * before or answers.worst(network) < GOAL:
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
