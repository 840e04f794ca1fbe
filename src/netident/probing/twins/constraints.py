"""How far weights can move before a point crosses a kink."""

import time

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT
from netident.network.derivatives import backpropagate
from netident.network.parameters import unflatten
from netident.numerics.least_distance import shortest_move
from netident.oracle.counting import OutOfTime
from netident.probing.twins.slack import Slack

_MAX_DIRECTIONS = 200
"""The cuts are solved in this many dimensions. The aims are always among them."""
_MAX_CUT_ROUNDS = 40
"""Each adds the kinks that the last answer broke, and solves again."""
_FULL_LAYERS = 4
"""Deeper networks share the cuts of this many layers, so that the work does not grow with depth."""
_KEPT_DISTANCE = 1e-3
"""The share of its distance from a kink that a point keeps."""


class KinkConstraints:
    """The moves within the slack under which no point crosses a kink, to first order.

    Of the many constraints, only those that some answer has run into are ever built.
    """

    def __init__(
        self, slack: Slack, rng: np.random.Generator, aims: Floats, deadline: float
    ) -> None:
        self.deadline = deadline
        self.network, self.points, self.unknowns = slack.network, slack.points, slack.unknowns
        self.preactivations, self.values = self.network.trace(self.points)
        self.kinks = [
            (index, np.where(heights > level, 1.0, -1.0), np.abs(heights - level))
            for index, heights in enumerate(self.preactivations)
            if self.network.layers[index].activation.piecewise_linear
            for level in self.network.layers[index].activation.breakpoints
        ]
        if slack.freedom <= _MAX_DIRECTIONS:
            self.basis = slack.basis
        else:
            others = slack.free_part(
                rng.normal(size=(_MAX_DIRECTIONS - len(aims), len(self.unknowns)))
            )
            self.basis = np.linalg.qr(np.vstack([aims, others]).T)[0]

    def nearest(self, wish: Floats) -> Floats:
        """The allowed move nearest to a far `wish`, so about the furthest in its direction."""
        wish = wish @ self.basis
        normals, distances, answer = np.zeros((0, len(wish))), np.zeros(0), wish
        for _ in range(_MAX_CUT_ROUNDS):
            new_normals, new_distances, _ = self._hit(self.basis @ answer)
            if not len(new_distances):
                break
            near = distances - normals @ answer < 0.5 * distances + 1e-12
            normals = np.vstack([normals[near], new_normals])
            distances = np.append(distances[near], new_distances)
            answer = _project(wish, normals, distances)
        else:
            answer = answer * self._hit(self.basis @ answer)[2]
        return self.basis @ answer

    def _hit(self, move: Floats) -> tuple[Floats, Floats, float]:
        """The first that `move` breaks, as normals and distances; and the share of it that fits."""
        changes = self._changes(move)
        # From each layer enough to bound every direction, or its share of that in a deep network.
        most = 2 * self.basis.shape[1] * _FULL_LAYERS // max(_FULL_LAYERS, len(self.kinks)) + 8
        normals, distances, fitting = [np.zeros((0, self.basis.shape[1]))], [np.zeros(0)], 1.0
        for layer, sides, room in self.kinks:
            if time.time() > self.deadline:
                raise OutOfTime
            approach = -sides * changes[layer]
            slop = 1e-11 * np.abs(approach).max()
            rows, neurons = np.nonzero(approach > (1 - _KEPT_DISTANCE / 2) * room + slop)
            shares = (1 - _KEPT_DISTANCE) * room[rows, neurons] / approach[rows, neurons]
            first = np.argsort(shares)[:most]
            rows, neurons, fitting = rows[first], neurons[first], shares.min(initial=fitting)
            if not len(rows):
                continue
            seed = np.zeros((len(rows), room.shape[1]))
            seed[np.arange(len(rows)), neurons] = -sides[rows, neurons]
            gradients = backpropagate(
                self.network, [z[rows] for z in self.preactivations], layer, seed
            )
            values = {source: value[rows] for source, value in self.values.items()}
            constraints = self.unknowns.derivatives(self.network, gradients, values) @ self.basis
            lengths = np.linalg.norm(constraints, axis=1)
            normals.append(constraints / lengths[:, None])
            distances.append((1 - _KEPT_DISTANCE) * room[rows, neurons] / lengths)
        return np.vstack(normals), np.concatenate(distances), fitting

    def _changes(self, move: Floats) -> list[Floats]:
        """The derivative of every layer's preactivations along `move`."""
        tangent = unflatten(self.network, self.unknowns.embed(move))
        changes: list[Floats] = []
        for layer, moved in zip(self.network.layers, tangent.layers, strict=True):
            change = moved.preactivation(self.values)
            for source in layer.weights.keys() - {INPUT}:
                slopes = self.network.layers[source].activation.derivative(
                    self.preactivations[source]
                )
                change += (slopes * changes[source]) @ layer.weights[source].T
            changes.append(change)
        return changes


def _project(point: Floats, normals: Floats, distances: Floats) -> Floats:
    """The nearest point with `normals @ x <= distances`, or else the origin."""
    scale = np.linalg.norm(point)
    move = shortest_move(normals, (distances - normals @ point) / scale)
    return np.zeros_like(point) if move is None else point + scale * move
