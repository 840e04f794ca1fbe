"""ReLU neurons as measured: hyperplanes, outgoing weights, and how well they are known."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from netident.activations import get_activation
from netident.arrays import Bools, Floats, Ints
from netident.network import Box, Network
from netident.recovery.jacobians import Jacobians
from netident.recovery.search import Search, radii
from netident.recovery.shallow.layer import one_layer

_APART, _ALIKE = 10.0, 3.0
"""Sigmas beyond which two readings are surely two neurons, and within which they are one."""
_WIDEST_TWINS = 0.3
"""The angle beyond which two readings are kept apart, however rough."""
_WIDEST_SPAN = 3.0
"""Distance shrinks the angles between hyperplanes, but by no more, or all far ones would be one."""
_GOAL, _GOAL_IN_NOISE = 4e-10, 100.0
"""A total error that leaves the worst point nine digits, or as many as the noise allows."""
_HEADROOM, _STRICT_HEADROOM = 6.0, 30.0
"""From the expected error to the tolerance: for the worst point, and after a failed check."""
_NEAR_GOAL, _SPARE_QUERIES = 1.5, 20
"""Digits beyond what the check needs are sought to this factor of the goal, for one query in
twenty."""


@dataclass(frozen=True)
class Neurons:
    """`outgoing[k] * relu(normals[k] @ x + offsets[k])`, up to a linear term.

    Attributes:
        normals: (m, n_inputs), of unit length.
        outgoing: (m, n_outputs).
        errors: (m,) expected error that each adds to one output at an ordinary point.
    """

    normals: Floats
    offsets: Floats
    outgoing: Floats
    errors: Floats
    measured_alone: Bools

    @staticmethod
    def through(points: Floats, rows: Floats, outgoing: Floats, errors: Floats) -> Neurons:
        """Neurons with incoming weights `rows` that switch at `points`."""
        lengths = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
        normals = rows / lengths[:, None]
        offsets = -np.einsum("ij,ij->i", normals, points)
        # A neuron that is off at the origin adds no large term that another must cancel.
        signs = np.where(offsets > 0, -1.0, 1.0)
        normals, outgoing = normals * signs[:, None], outgoing * lengths[:, None]
        return Neurons(normals, offsets * signs, outgoing, errors, np.zeros(len(rows), dtype=bool))

    @staticmethod
    def none(n_inputs: int, n_outputs: int) -> Neurons:
        rows = np.zeros((0, n_inputs))
        return Neurons.through(rows, rows, np.zeros((0, n_outputs)), np.zeros(0))

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: Ints | Bools) -> Neurons:
        return Neurons(*(getattr(self, field.name)[index] for field in fields(self)))

    def __add__(self, other: Neurons) -> Neurons:
        pairs = ((getattr(self, field.name), getattr(other, field.name)) for field in fields(self))
        return Neurons(*map(np.concatenate, pairs))

    @property
    def sizes(self) -> Floats:
        return radii(self.outgoing)

    @property
    def relative_errors(self) -> Floats:
        """The expected error of each normal."""
        return np.minimum(self.errors, self.sizes) / np.maximum(self.sizes, 1e-300) + (
            self.sizes == 0
        )

    @property
    def total_error(self) -> float:
        return float(np.linalg.norm(self.errors))

    @property
    def switching_radius(self) -> float:
        """At least 1, and so wide that nine in ten hyperplanes pass within a standard deviation."""
        return max(1.0, float(np.quantile(np.abs(self.offsets), 0.9)))

    def heights(self, points: Floats) -> Floats:
        """The signed distance of each point from each hyperplane."""
        return points @ self.normals.T + self.offsets

    def feet(self, points: Floats, box: Box | None) -> Floats:
        """Each point moved onto the hyperplane of its own row, as far as the box allows."""
        return onto_planes(points, self.normals, self.offsets, np.inf if box is None else 1.0)

    def angles(self, others: Neurons) -> Floats:
        """Between each hyperplane and each of `others`, with the offset as one more coordinate."""
        cosines = self.normals @ others.normals.T
        apart = np.arcsinh(self.offsets)[:, None] - np.sign(cosines) * np.arcsinh(others.offsets)
        spans = (np.minimum(np.hypot(1, x.offsets), _WIDEST_SPAN) for x in (self, others))
        return np.sqrt((np.abs(2 - 2 * np.abs(cosines)) + apart**2) / np.outer(*spans))

    def nearest(self, others: Neurons | None = None) -> tuple[Ints, Floats]:
        """For each hyperplane, the closest of `others` or else of the rest, and the angle to it."""
        angles = self.angles(others or self)
        if others is None:
            np.fill_diagonal(angles, np.inf)
        return angles.argmin(axis=1), angles.min(axis=1)

    def are_distinct(self) -> bool:
        """Whether no two could be one hyperplane, as a false neuron and its undoing would be."""
        cosines = self.normals @ self.normals.T
        # Cosines resolve no angle below 1e-7.
        allowed = _APART * (self.relative_errors[:, None] + self.relative_errors) + 1e-7
        same = 2 - 2 * np.abs(cosines) < allowed**2
        apart = np.abs(self.offsets[:, None] - np.sign(cosines) * self.offsets)
        return bool(np.sum(same & (apart < allowed * np.hypot(1, self.offsets))) == len(self))

    def joined(self, new: Neurons) -> Neurons:
        """These neurons, then those of `new` that are not one of them measured twice."""
        if not len(self):
            return new
        cosines = new.normals @ self.normals.T
        apart = np.abs(new.offsets[:, None] - np.sign(cosines) * self.offsets)
        nearest = np.argmin(apart - np.abs(cosines), axis=1)
        twin, signs = self[nearest], np.sign(cosines[np.arange(len(new)), nearest])
        allowed = np.minimum(_ALIKE * (new.relative_errors + twin.relative_errors), _WIDEST_TWINS)
        same = np.linalg.norm(new.normals - signs[:, None] * twin.normals, axis=1) < allowed
        same &= np.abs(new.offsets - signs * twin.offsets) < allowed * np.hypot(1, twin.offsets)
        same &= radii(new.outgoing - twin.outgoing) < allowed * twin.sizes
        return self + new[~same]

    def network(self, anchor: Jacobians, at_origin: Floats) -> Network:
        """Add the affine part that matches the one Jacobian of `anchor` and the value at zero."""
        active = self.heights(anchor.points[0]) > 0
        linear = anchor.matrices[0] - self.outgoing[active].T @ self.normals[active]
        constant = at_origin - np.maximum(self.offsets, 0) @ self.outgoing
        return self.with_rest(np.c_[linear, constant])

    def with_rest(self, affine: Floats) -> Network:
        """Add the (n_outputs, n_inputs + 1) affine part."""
        relu, linear = get_activation("relu"), affine[:, :-1]
        return one_layer(self.normals, self.offsets, relu, self.outgoing.T, affine[:, -1], linear)


def onto_planes(points: Floats, normals: Floats, offsets: Floats, wall: float) -> Floats:
    """Move each point towards its own hyperplane, keeping its entries within `wall` of zero."""
    for _ in range(1 if np.isinf(wall) else 30):
        heights = np.einsum("ij,ij->i", normals, points) + offsets
        free = normals * ((np.abs(points) < wall) | (points * normals * heights[:, None] > 0))
        reach = np.maximum(np.einsum("ij,ij->i", free, normals), 1e-9)
        points = np.clip(points - (heights / reach)[:, None] * free, -wall, wall)
    return points


def goal(search: Search) -> float:
    """A total error of measurement that is not worth further queries."""
    return max(_GOAL, _GOAL_IN_NOISE * search.noise)


def worst(errors: Floats, allowed: float) -> Ints:
    """The fewest entries, largest first, without which the rest add up to at most `allowed`."""
    order = np.argsort(errors)
    totals = np.sqrt(np.cumsum(np.minimum(errors[order], 1e100) ** 2))
    return order[totals > allowed][::-1]


def worth_measuring_again(search: Search, errors: Floats, cost: int, *, strict: bool) -> Bools:
    """The worst neurons: as many as the check needs, and more while that adds few queries."""
    chosen = np.zeros(len(errors), dtype=bool)
    chosen[worst(errors, search.tolerance / (_STRICT_HEADROOM if strict else _HEADROOM))] = True
    chosen[
        worst(errors, _NEAR_GOAL * goal(search))[: search.oracle.queries // _SPARE_QUERIES // cost]
    ] = True
    return chosen
