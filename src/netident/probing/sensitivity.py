"""How far weights could move, to first order, while the outputs on a design barely do."""

import math
import time
from dataclasses import dataclass

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Floats
from netident.errors import InputError
from netident.network import INPUT, Network
from netident.network.derivatives import pull_back
from netident.network.parameters import parameter_jacobian
from netident.probing.designs.design import Design, Lines
from netident.probing.designs.shifted import ShiftedRows
from netident.probing.gauge import movable_parameters, parameter_name

_MAX_DENSE_WORK = 1.5e10
"""Multiplications to factor the Jacobian: a few seconds, for a figure that is only reported."""
_MAX_DENSE_ENTRIES = 1 << 24
"""128 MB for each copy of the Jacobian."""
_MAX_PASS_WORK, _MAX_PASS_ROWS = 1e11, 1 << 23
"""Likewise for one backward pass from every output on every point."""
_SINGULAR = 1e-14
"""A pivot this small, among columns of length one, is the rounding of a zero."""


@dataclass(frozen=True)
class Sensitivity:
    """Bounds on the furthest that any one weight can move, to first order.

    All weights may move together, as long as no output on the probes changes by more than
    `precision`. Each ReLU neuron's largest outgoing weight is held still, since rescaling a neuron
    changes nothing.

    Attributes:
        at_least: Some weight can move this far. Zero if not computed.
        at_most: No weight can move further. Infinite if `at_least` is, or if not computed.
        parameter: The loosest weight found.
        typical: Half of the weights can move no further than this. Infinite if not computed.
    """

    precision: float
    at_least: float
    at_most: float
    parameter: str
    typical: float

    def __str__(self) -> str:
        opening = f"While outputs stay within {self.precision:g}, to first order,"
        if math.isinf(self.at_least):
            return f"{opening} {self.parameter} can move freely: the probes do not determine it."
        if math.isinf(self.at_most) and not self.at_least:
            return "The sensitivity was not computed: the design is too large, or time ran out."
        if math.isinf(self.at_most):
            return (
                f"{opening} {self.parameter} alone can move by {self.at_least:.1e}. Weights may "
                "move much further together; the network is too large to bound that."
            )
        return (
            f"{opening} no weight can move by more than {self.at_most:.1e} ({self.parameter}), and "
            f"half of them by no more than {self.typical:.1e}."
        )


def sensitivity(network: Network, design: Design, precision: float, deadline: float) -> Sensitivity:
    if not 0 < precision < math.inf:
        raise InputError(f"The precision must be positive and finite, not {precision}.")
    equations, unknowns = design.size * network.n_outputs, network.n_parameters
    lower, upper = np.zeros(unknowns), None
    if equations * unknowns <= _MAX_DENSE_ENTRIES and equations * unknowns**2 <= _MAX_DENSE_WORK:
        lower, upper = _from_jacobian(network, design.points())
    else:
        upper = _from_parallel_lines(network, design)
    if upper is None and equations * unknowns <= _MAX_PASS_WORK and equations <= _MAX_PASS_ROWS:
        lower = _one_at_a_time(network, design, deadline)
    loosest = int(np.argmax(lower if upper is None else upper))
    return Sensitivity(
        precision,
        precision * float(lower.max()),
        math.inf if upper is None else precision * float(upper.max()),
        parameter_name(network, loosest),
        math.inf if upper is None else precision * float(np.median(upper)),
    )


def _from_jacobian(network: Network, points: Floats) -> tuple[Floats, Floats]:
    """Per parameter, a move that keeps outputs within 1, and a bound on all such moves.

    A move is the pseudo-inverse times the change of outputs, so a row's 1-norm bounds it.
    """
    from scipy.linalg import qr, solve_triangular

    movable = np.flatnonzero(movable_parameters(network))
    jacobian = parameter_jacobian(network, points).reshape(-1, network.n_parameters)[:, movable]
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths[lengths == 0] = 1
    basis, triangle = qr(jacobian / lengths, mode="economic")
    # Pivoting is several times slower, so it sees the triangle only.
    pivoted, order = qr(triangle, mode="r", pivoting=True)
    rank = int((np.abs(np.diag(pivoted)) > _SINGULAR).sum())
    lower, upper = np.zeros((2, network.n_parameters))
    if rank < len(movable):
        lower[movable[order[rank:]]] = upper[movable[order[rank:]]] = np.inf
        return lower, upper
    inverse = solve_triangular(triangle, basis.T) / lengths[:, None]
    upper[movable] = np.abs(inverse).sum(axis=1)
    # A row is itself a change of outputs that the weights can make.
    lower[movable] = np.square(inverse).sum(axis=1) / np.abs(inverse).max(axis=1)
    return lower, upper


def _from_parallel_lines(network: Network, design: Design) -> Floats | None:
    """The upper bound in closed form, for a plain ReLU layer on a design of parallel lines.

    A small move changes each piece of each line by an affine function. Its slope shows on the base
    line, and its jump at a crossing is the neuron's move there, times the outgoing weight.
    """
    hidden, base = network.layers[0], design.parts[0]
    if not (
        isinstance(base, Lines)
        and isinstance(base.origins, ShiftedRows)
        and base.shape[:2] == (1, 2 * hidden.width + 2)
        and network.is_chain
        and network.widths == (hidden.width,)
        and hidden.activation.homogeneous
        and hidden.activation.is_kink
        and network.output.activation.is_identity
        and network.head is None
    ):
        return None
    parts = [part.whole() for part in design.parts[:2]]
    origin, direction = np.asarray(base.origins)[0], base.directions[:][0]
    samples = base.offsets[0]
    before, after = samples[None, 1:-1:2], samples[None, 2::2]
    for around in parts[1:]:
        step = 1 if around.shape[1] == hidden.width + 1 else 2
        before = np.vstack([before, around.offsets[:, :-1:step]])
        after = np.vstack([after, around.offsets[:, 1::step]])

    weights, outgoing = hidden.weights[INPUT], np.abs(network.output.weights[0])
    speeds = weights @ direction
    crossings = -(np.vstack([x.origins @ weights.T for x in parts]) + hidden.bias) / speeds
    order = np.argsort(crossings[0])
    crossings, speeds, outgoing = crossings[:, order], np.abs(speeds[order]), outgoing[:, order]
    slopes = 2 / (samples[1::2] - samples[::2])
    jumps = 2 + slopes[:-1] * (crossings - before) + slopes[1:] * (after - crossings)
    bends = slopes[:-1] + slopes[1:]

    # The change of each neuron's preactivation, times its gain, where it crosses the base line.
    kink = abs(hidden.activation.tails[1].slope - hidden.activation.tails[0].slope)
    gains = kink * outgoing.max(axis=0)
    moves = np.zeros((network.n_inputs, hidden.width))
    drifted = jumps[0] + jumps + bends * np.abs(crossings - crossings[0])
    # All lines around the base line but the last are shifted along one axis.
    shifted = base.origins if len(parts) == 1 else parts[1].origins[:-1]
    assert isinstance(shifted, ShiftedRows)
    axes = shifted.axes
    moves[axes] = drifted[1:-1] / np.abs(shifted.shifts)[:, None]
    pivot = np.setdiff1d(np.arange(network.n_inputs), axes)
    moves[pivot] = (bends + np.abs(direction) @ moves) / np.abs(direction[pivot])
    places = np.abs(origin[:, None] + direction[:, None] * crossings[0])
    incoming = np.vstack([moves, jumps[0] + (places * moves).sum(axis=0)]) / gains

    others = bends * (1 + outgoing * kink / gains) / (kink * speeds)
    others[outgoing.argmax(axis=0), np.arange(hidden.width)] = 0
    first = (jumps[0] + bends * (crossings[0] - samples[0])).sum()
    constant = np.full((network.n_outputs, 1), 1 + first * hidden.activation.lipschitz / kink)
    unsorted = np.argsort(order)
    readout = np.hstack([others[:, unsorted], constant])
    return np.concatenate([incoming.T[unsorted].ravel(), readout.ravel()])


def _one_at_a_time(network: Network, design: Design, deadline: float) -> Floats:
    """Per parameter, a move of it alone that keeps outputs within 1. Zeros, if time runs out."""
    seeds = np.eye(network.n_outputs)[:, None, :]
    gains = [np.zeros(layer.width) for layer in network.layers]
    sizes = {source: np.zeros(network.size_of(source)) for source in range(INPUT, len(gains))}
    row_size = max(network.n_inputs, network.n_outputs * max(map(len, gains)))
    for block in design.blocks(row_size, BLOCK_ELEMENTS):
        if time.time() > deadline:
            return np.zeros(network.n_parameters)
        gradients, values = pull_back(network, block.points(), seeds, to_input=False)
        for index in gradients:
            gains[index] = np.maximum(gains[index], np.abs(gradients[index]).max(axis=(0, 1)))
        for source, value in values.items():
            sizes[source] = np.maximum(sizes[source], np.abs(value).max(axis=0))
    effects = [
        np.outer(gain, np.concatenate([*(sizes[source] for source in layer.weights), [1.0]]))
        for gain, layer in zip(gains, network.layers, strict=True)
    ]
    with np.errstate(divide="ignore", over="ignore"):
        moves = 1 / np.concatenate([effect.ravel() for effect in effects])
    return np.where(movable_parameters(network), moves, 0.0)
