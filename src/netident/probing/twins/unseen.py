"""Twins that use a direction of the inputs along which the points never vary."""

from dataclasses import replace

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Layer, Network
from netident.network.derivatives import pull_back
from netident.probing.twins.gaps import Task, TwinCandidate

_FLAT, _LEAST_DISTANCE = 1e-13, 1e-6
"""The points' spread that is only rounding, and how far beyond it a witness must be able to go."""
_STEPS = (1.0, 0.5, 0.25, 0.125)
"""They shrink, because each one changes the gradients that the next follows."""
_REACHES = (4.0, 1.0, 0.25)
"""Moves of the preactivations at the witness, in units of their largest size on the points."""


def along_unseen_direction(task: Task) -> TwinCandidate | None:
    """Add a multiple of one affine function, zero on all the points, to each input neuron."""
    found = _unseen_function(task)
    if found is None:
        return None
    witness, row = found
    network = task.network
    sizes = [np.abs(heights).max() or 1.0 for heights in network.trace(task.points)[0]]
    aim = task.rng.normal(size=(1, network.n_outputs))

    def pushed(seed: Floats, reach: float) -> TwinCandidate:
        moved = network
        for step in _STEPS:
            gradients, _ = pull_back(moved, witness[None], seed)
            moves = {
                index: reach * step * sizes[index] * np.sign(gradient[0])
                for index, gradient in gradients.items()
                if index != INPUT and INPUT in network.layers[index].weights
            }
            moved = _shifted(moved, moves, row)
        return task.widest_gap(moved, witness)

    # Larger weights round more, which can spoil the agreement.
    for reach in _REACHES:
        if twins := [x for x in (pushed(aim, reach), pushed(-aim, reach)) if task.is_twin(x)]:
            return max(twins, key=lambda twin: twin.gap)
    return None


def _unseen_function(task: Task) -> tuple[Floats, Floats] | None:
    """A place in the box, and weights and a bias that give 1 there and 0 on the points."""
    anchor, places = task.points[0], task.trial_inputs(task.network)
    units = np.ptp(np.vstack([task.points, places]), axis=0)
    units[units == 0] = 1
    triangle = np.linalg.qr((task.points - anchor) / units, mode="r")
    _, spreads, directions = np.linalg.svd(triangle, full_matrices=False)
    seen = directions[spreads > _FLAT * spreads[0]]
    residuals = (places - anchor) / units
    # The second pass removes what rounding left of the first.
    for _ in range(2):
        residuals -= residuals @ seen.T @ seen
    distances = np.linalg.norm(residuals, axis=1)
    best = distances.argmax()
    if distances[best] < _LEAST_DISTANCE:
        return None
    normal = residuals[best] / distances[best] ** 2 / units
    return places[best], np.append(normal, -normal @ anchor)


def _shifted(network: Network, moves: dict[int, Floats], row: Floats) -> Network:
    layers = list(network.layers)
    for index, move in moves.items():
        layer = layers[index]
        blocks = {**layer.weights, INPUT: layer.weights[INPUT] + np.outer(move, row[:-1])}
        layers[index] = Layer(layer.name, blocks, layer.bias + move * row[-1], layer.activation)
    return replace(network, layers=tuple(layers))
