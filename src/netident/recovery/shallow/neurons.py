"""ReLU neurons as measured: hyperplanes, outgoing weights, and how well they are known."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from netident.activations import get_activation
from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.recovery.jacobians import Jacobians
from netident.recovery.search import Search, radii
from netident.recovery.shallow.candidate import one_layer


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

    @staticmethod
    def through(points: Floats, rows: Floats, outgoing: Floats, errors: Floats) -> Neurons:
        """Neurons with incoming weights `rows` that switch at `points`."""
        lengths = np.maximum(np.linalg.norm(rows, axis=1), 1e-300)
        normals = rows / lengths[:, None]
        offsets = -np.einsum("ij,ij->i", normals, points)
        # A neuron that is off at the origin adds no large term that another must cancel.
        signs = np.where(offsets > 0, -1.0, 1.0)
        return Neurons(
            normals * signs[:, None], offsets * signs, outgoing * lengths[:, None], errors
        )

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
    def total_error(self) -> float:
        return float(np.linalg.norm(self.errors))

    def network(self, anchor: Jacobians) -> Network:
        """Add the affine part that matches the function around the one point of `anchor`."""
        (point,), (value,), (matrix,), _ = anchor
        heights = self.normals @ point + self.offsets
        linear = matrix - (self.outgoing.T * (heights > 0)) @ self.normals
        constant = value - self.outgoing.T @ np.maximum(heights, 0) - linear @ point
        relu = get_activation("relu")
        return one_layer(self.normals, self.offsets, relu, self.outgoing.T, constant, linear)


def worth_measuring_again(search: Search, errors: Floats, cost: int, *, strict: bool) -> Bools:
    """The worst neurons: as many as the check needs, and more while that adds few queries."""
    order = np.argsort(errors)
    totals = np.sqrt(np.cumsum(np.minimum(errors[order], 1e100) ** 2))
    needed = np.count_nonzero(totals > search.tolerance / (30 if strict else 6))
    wanted = np.count_nonzero(totals > max(search.tolerance / 100, 100 * search.noise))
    count = max(needed, min(wanted, max(1, search.oracle.queries // 10 // cost)))
    chosen = np.zeros(len(errors), dtype=bool)
    chosen[order[len(order) - count :]] = True
    return chosen
