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
        spacing: The usual distance between the kinks of a line, over the size of the point.
        rough: Whether digits are saved on that only a third layer would need.
    """

    search: Search
    basis: Floats | None = None
    spacing: float = 0.02
    rough: bool = False

    @property
    def slack(self) -> float:
        """How far a surface may be from its model, over the size of the point, for reasons other
        than noise: errors that the estimates miss, and neurons too faint to matter."""
        return max(1e-10 if self.rough else 1e-13, 10 * self.search.noise)

    @property
    def most_slack(self) -> float:
        """A surface that needs more than this is taken to be wrong."""
        return max(1e-9, 20 * self.slack)

    @property
    def dimension(self) -> int:
        return self.search.n_inputs if self.basis is None else len(self.basis)

    @property
    def bounded(self) -> bool:
        return self.search.box is not None

    @property
    def sigmas(self) -> float:
        """A difference of this many standard deviations is not noise. Coarse answers leave less
        room for caution."""
        return 30.0 if self.search.exact else 4.0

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
        noise = np.hypot(noise, 2 * self.search.rounding * np.linalg.norm(values, axis=1))
        return values.reshape(*shape, values.shape[1]), noise.reshape(shape)

    def __call__(self, points: Floats) -> Floats:
        return self.ask(points)[0]

    def room(self, points: Floats) -> Floats:
        """How far each coordinate may move either way."""
        return 1 - np.abs(points) if self.bounded else np.full(points.shape, np.inf)

    def ease(self, points: Floats) -> Floats | float:
        """Factors on the coordinates of a move, so that those near a wall move less."""
        return self.room(points) if self.bounded else 1.0

    def inward(self, points: Floats, moves: Floats) -> Floats:
        """The moves, with each coordinate reversed that would leave the cube."""
        return np.where(np.abs(points + moves) > 1, -moves, moves) if self.bounded else moves

    def reach(self, points: Floats, directions: Floats) -> Floats:
        """The multiple of each direction that leads to a wall."""
        if not self.bounded:
            return np.full(len(points), np.inf)
        return ((1 - points * np.sign(directions)) / (np.abs(directions) + 1e-300)).min(axis=1)

    def clearance(self, points: Floats, directions: Floats) -> Floats:
        """The same, for the nearer of the walls ahead and behind."""
        return np.minimum(self.reach(points, directions), self.reach(points, -directions))

    def confine(self, points: Floats, margin: float = 1e-4) -> Floats:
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
