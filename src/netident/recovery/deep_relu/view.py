"""The function in the coordinates that the search works in."""

from dataclasses import dataclass

import numpy as np

from netident.arrays import Floats
from netident.recovery.search import Search, radii

FAR = 300.0
"""The size of the largest points in routine use, where biases hardly matter."""


def size(points: Floats) -> Floats:
    """About how large a preactivation with a unit gradient is at each point. At least one."""
    return np.hypot(1.0, radii(points))


@dataclass(frozen=True)
class View:
    """The search's function on the span of `basis`, or on the cube if there is a box.

    Attributes:
        basis: Orthonormal rows, one per coordinate. None keeps the search's own coordinates.
    """

    search: Search
    basis: Floats | None = None

    @property
    def dimension(self) -> int:
        return self.search.n_inputs if self.basis is None else len(self.basis)

    @property
    def bounded(self) -> bool:
        return self.search.box is not None

    @property
    def rng(self) -> np.random.Generator:
        return self.search.rng

    def expand(self, vectors: Floats) -> Floats:
        """From these coordinates to the search's."""
        return vectors if self.basis is None else vectors @ self.basis

    def contract(self, vectors: Floats) -> Floats:
        return vectors if self.basis is None else vectors @ self.basis.T

    def ask(self, points: Floats) -> tuple[Floats, Floats]:
        """For points (..., dimension): answers (..., n_outputs), and their noise (...) as norms."""
        rows, shape = points.reshape(-1, self.dimension), points.shape[:-1]
        values = self.search(self.expand(rows))
        noise = self.search.noise_at(rows, values) * np.sqrt(values.shape[1])
        return values.reshape(*shape, values.shape[1]), noise.reshape(shape)

    def __call__(self, points: Floats) -> Floats:
        return self.ask(points)[0]

    def room(self, points: Floats) -> Floats:
        """How far each coordinate may move either way."""
        return 1 - np.abs(points) if self.bounded else np.full(points.shape, np.inf)

    def confine(self, points: Floats, margin: float = 1e-3) -> Floats:
        return np.clip(points, margin - 1, 1 - margin) if self.bounded else points

    def sample(self, count: int) -> Floats:
        """Ordinary points, and as many that are far out, or near the corners of the cube."""
        stretch = np.where(np.arange(count) % 2, self.rng.random(count), 0.0)[:, None]
        if self.bounded:
            uniform = self.rng.uniform(-1, 1, (count, self.dimension))
            return self.confine(np.sign(uniform) * np.abs(uniform) ** (1 - stretch))
        stretch[1::8] *= -0.5
        return self.rng.normal(size=(count, self.dimension)) * FAR**stretch

    def directions(self, count: int) -> Floats:
        vectors = self.rng.normal(size=(count, self.dimension))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
