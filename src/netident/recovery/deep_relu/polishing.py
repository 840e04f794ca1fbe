"""The last digits. Each layer inherits the errors of earlier ones; a joint fit removes them."""

import numpy as np

from netident.arrays import row_batches
from netident.network import Network
from netident.network.parameters import flatten, parameter_jacobian, unflatten
from netident.recovery.deep_relu.answers import Answers

GOOD_ENOUGH = 0.01
"""A misfit, in tolerances, that is not worth improving."""
MAX_MULTIPLICATIONS = 3e11
DAMPING = 1e-11


def polished(network: Network, answers: Answers) -> Network:
    """After one Gauss-Newton step, if that is needed, affordable and a gain."""
    count, before = network.n_parameters, answers.worst(network)
    if before < GOOD_ENOUGH or not count < answers.values.size < MAX_MULTIPLICATIONS / count**2:
        return network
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
