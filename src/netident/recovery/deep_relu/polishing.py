"""The last digits. Each layer inherits the errors of earlier ones; a joint fit removes them."""

import numpy as np

from netident.arrays import row_batches
from netident.network import Network
from netident.network.parameters import flatten, parameter_jacobian, unflatten
from netident.recovery.deep_relu.answers import Answers

GOOD_ENOUGH = 0.003
"""A misfit, in tolerances, that is not worth improving."""
MAX_PARAMETERS = 4500
"""A step costs their cube: 3e11 multiplications at this size."""
DAMPING = 1e-13


def can_polish(network: Network) -> bool:
    return network.n_parameters <= MAX_PARAMETERS


def polished(network: Network, answers: Answers) -> Network:
    """After Gauss-Newton steps, for as long as they are needed and a clear gain."""
    for _ in range(4):
        before, network = answers.worst(network), _step(network, answers)
        if not GOOD_ENOUGH < answers.worst(network) < before / 2 or before < 1:
            break
    return network


def _step(network: Network, answers: Answers) -> Network:
    count, before = network.n_parameters, answers.worst(network)
    residuals = (answers.values - network(answers.points)) / answers.tolerances[:, None]
    gram, pull = np.zeros((count, count)), np.zeros(count)
    for batch in row_batches(len(residuals), count * network.n_outputs):
        jacobian = parameter_jacobian(network, answers.points[batch])
        jacobian = (jacobian / answers.tolerances[batch, None, None]).reshape(-1, count)
        gram += jacobian.T @ jacobian
        pull += residuals[batch].ravel() @ jacobian
    # Damping also settles the scale of each neuron, which the function leaves free.
    diagonal = gram.diagonal()
    gram += np.diag(DAMPING * (diagonal + np.median(diagonal)) + 1.0)
    stepped = unflatten(network, flatten(network) + np.linalg.solve(gram, pull))
    return stepped if answers.worst(stepped) < before else network
