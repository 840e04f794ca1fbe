"""Standard errors, which have meaning only once the symmetries of the weights are fixed."""

from collections.abc import Callable

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats
from netident.fitting.chain import Chain, Units
from netident.fitting.linearised import Linearised
from netident.fitting.thresholds import ERROR_SIGMAS, RELATIVE_LIMIT
from netident.network import Network
from netident.network.outcome import IDENTIFIED_TO
from netident.network.parameters import split

_STEP = 1e-6
"""Of a finite difference on weights of size one: rounding and curvature both leave many digits."""


def normalised(chain: Chain) -> Chain:
    """Give each homogeneous neuron incoming weights of length one."""
    for layer, activation in enumerate(chain.activations):
        if activation.homogeneous:
            lengths = np.linalg.norm(chain.matrices[layer][:, :-1], axis=1)
            connections = chain.connections(layer)
            connections.rescale(np.where(lengths == 0, 1.0, lengths))
            chain = chain.with_connections(connections)
    return chain


def canonical(chain: Chain, units: Units) -> Chain:
    """Fix the signs and the order of the neurons of a chain in standard units.

    A neuron that can be turned around gets a positive largest weight in the table's units.
    Neurons are sorted by the length of their outgoing weights, longest first.
    """
    chain = normalised(chain)
    for layer, activation in enumerate(chain.activations):
        incoming, outgoing = chain.matrices[layer : layer + 2]
        connections, reflection = chain.connections(layer), activation.reflection
        if reflection and not reflection.slope:
            shown = (incoming if layer else incoming @ units.encoder)[:, :-1]
            connections.flip(shown.max(axis=1) < -shown.min(axis=1), reflection)
        connections.reorder(np.argsort(-np.linalg.norm(outgoing[:, :-1], axis=0), kind="stable"))
        chain = chain.with_connections(connections)
    return chain


def presented(chain: Chain, units: Units, activation: Activation) -> Chain:
    """A fitted chain in the table's units and with the caller's form of its activation."""
    return normalised(units.original(chain.rewritten([activation] * len(chain.widths))))


def undetermined_neurons(model: Linearised, root: Floats) -> list[Bools]:
    """For each hidden layer of a model in standard units, the neurons that the rows leave open."""
    errors = split(model.network, np.where(model.free, np.inf, np.linalg.norm(root, axis=1)))
    matrices = Chain.of(model.network).matrices

    def loose(layer: int, axis: int) -> Bools:
        error, size = (np.linalg.norm(m[layer][:, :-1], axis=axis) for m in (errors, matrices))
        return ~(error < RELATIVE_LIMIT * size)

    return [loose(layer, 1) | loose(layer + 1, 0) for layer in range(len(matrices) - 1)]


def identified_neurons(
    network: Network, errors: list[Floats], undetermined: list[Bools]
) -> list[Bools]:
    """Those with small enough errors, in layers that read determined neurons only."""
    marks, reads_determined = [], True
    for index, (layer, loose) in enumerate(zip(network.hidden, undetermined, strict=True)):
        bounds = ERROR_SIGMAS * np.linalg.norm(errors[index], axis=1)
        lengths = np.linalg.norm(layer.weights[index - 1], axis=1)
        marks.append((bounds < IDENTIFIED_TO * lengths) & ~loose & reads_determined)
        reads_determined &= not loose.any()
    return marks


def standard_errors(
    model: Linearised, root: Floats, units: Units, present: Callable[[Chain], Chain]
) -> list[Floats]:
    """The errors of the matrices of `present(chain)`, by the delta method; infinite where free."""
    chain = Chain.of(model.network)
    centre = present(chain).matrices
    variances = [np.zeros_like(matrix) for matrix in centre]
    for *blocks, length in zip(
        *split(model.network, root.T), np.linalg.norm(root, axis=0), strict=True
    ):
        pairs = zip(chain.matrices, blocks, strict=True)
        moved = present(chain.with_matrices(0, *(m + _STEP / length * b for m, b in pairs)))
        for variance, after, before in zip(variances, moved.matrices, centre, strict=True):
            variance += ((after - before) * (length / _STEP)) ** 2
    errors, free = [np.sqrt(variance) for variance in variances], split(model.network, model.free)
    errors[0][free[0].any(axis=1)] = np.inf
    for error, mask in zip(errors[1:], free[1:], strict=True):
        error[mask > 0] = np.inf
    if units.redundant.any():
        errors[0][:, np.append(units.redundant, True)] = np.inf
    return errors
