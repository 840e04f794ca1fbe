"""The function in the coordinates that the search works in."""

from dataclasses import dataclass, field

import numpy as np

from netident.arrays import BATCH_ELEMENTS, Floats
from netident.recovery.search import Search, radii

FAR = 300.0
"""The size of the largest points in routine use, where biases hardly matter."""
SLACK = 1e-13, 1e-10
"""At least, with all digits and without: a thousand roundings, and a hundredth of the tolerance."""
SLACK_OVER_NOISE = 10.0
"""The noise is measured at the outputs, and a kink of the usual strength magnifies it this much."""
MOST_SLACK, MOST_SLACK_FACTOR = 1e-9, 20.0
"""Faint neurons need up to this slack, or factor. A missing neuron moves a surface further."""
SIGMAS = 30.0, 4.0
"""For exact answers, whose rounding is far from normal and leaves room, and for coarse ones."""
WALL_MARGIN = 1e-4
"""Room for a bracket between a point and the wall of the cube."""
MANY_DIMENSIONS = 30
"""With fewer, a Jacobian and a surface's last digits cost too few queries to save on."""
MOST_REMEMBERED = 30_000
"""Answers. A network of a few hundred neurons is tested on these in a tenth of a second."""


def size(points: Floats) -> Floats:
    """About how large a preactivation with a unit gradient is at each point. At least one."""
    return np.hypot(1.0, radii(points))


class History:
    """An even sample of the answers so far, on which a network can be tested for free."""

    def __init__(self) -> None:
        self._batches: list[tuple[Floats, Floats, Floats]] = []
        self._seen, self._kept, self._stride = 0, 0, 1

    def add(self, points: Floats, values: Floats, noise: Floats) -> None:
        chosen = slice(-self._seen % self._stride, None, self._stride)
        self._batches.append((points[chosen].copy(), values[chosen].copy(), noise[chosen].copy()))
        self._seen, self._kept = self._seen + len(points), self._kept + len(noise[chosen])
        if self._kept > min(MOST_REMEMBERED, BATCH_ELEMENTS // (points.shape[1] + values.shape[1])):
            points, values, noise = (x[::2].copy() for x in self.rows())
            self._batches, self._kept = [(points, values, noise)], len(noise)
            self._stride *= 2

    def rows(self) -> tuple[Floats, Floats, Floats]:
        """Points, values and noise."""
        points, values, noise = map(np.concatenate, zip(*self._batches, strict=True))
        self._batches = [(points, values, noise)]
        return points, values, noise


@dataclass(frozen=True)
class View:
    """The search's function on the span of `basis`; in a box, on the cube of its coordinates.

    Attributes:
        basis: One row per coordinate: orthonormal, or a group of inputs if a box is folded. None
            keeps the search's own coordinates.
        duals: Rows that give a point's coordinates, if a box is folded or the span is tilted.
        spacing: The usual distance between the kinks of a line, over the size of the point. The
            default serves until the first line has been scanned.
        rough: Whether digits are saved on that only a third layer would need.
        margin: How far points keep from the walls.
        history: Of the answers in these coordinates.
    """

    search: Search
    basis: Floats | None = None
    duals: Floats | None = None
    spacing: float = 0.02
    rough: bool = False
    margin: float = WALL_MARGIN
    history: History = field(default_factory=History)

    @property
    def slack(self) -> float:
        """How far a surface may be from its model, over the size of the point, for reasons other
        than noise: errors that the estimates miss, and neurons too faint to matter."""
        return max(SLACK[self.rough], SLACK_OVER_NOISE * self.search.noise)

    @property
    def most_slack(self) -> float:
        """A surface that needs more than this is taken to be wrong."""
        return max(MOST_SLACK, MOST_SLACK_FACTOR * self.slack)

    @property
    def dimension(self) -> int:
        return self.search.n_inputs if self.basis is None else len(self.basis)

    @property
    def bounded(self) -> bool:
        return self.search.box is not None

    @property
    def folded(self) -> bool:
        return self.bounded and self.basis is not None

    @property
    def whole(self) -> "View":
        """In the search's own coordinates."""
        return self if self.basis is None else View(self.search, spacing=self.spacing)

    @property
    def sigmas(self) -> float:
        """A difference of this many standard deviations is not noise."""
        return self.choose(SIGMAS)

    @property
    def rng(self) -> np.random.Generator:
        return self.search.rng

    def choose(self, pair: tuple[float, float]) -> float:
        """Of a threshold for exact answers and one for coarse ones."""
        return pair[not self.search.exact]

    def expand(self, vectors: Floats) -> Floats:
        """From these coordinates to the search's."""
        return vectors if self.basis is None else vectors @ self.basis

    def contract(self, vectors: Floats) -> Floats:
        rows = self.basis if self.duals is None else self.duals
        return vectors if rows is None else vectors @ rows.T

    def expand_weights(self, weights: Floats) -> Floats:
        """Rows that read the search's coordinates as `weights` read these."""
        return self.expand(weights) if self.duals is None else weights @ self.duals

    def ask(self, points: Floats) -> tuple[Floats, Floats]:
        """For points (..., dimension): answers (..., n_outputs), and their noise (...) as norms."""
        rows, shape = points.reshape(-1, self.dimension), points.shape[:-1]
        values = self.search(self.expand(rows))
        noise = self.noise(rows, values)
        self.history.add(rows, values, noise)
        return values.reshape(*shape, values.shape[1]), noise.reshape(shape)

    def noise(self, points: Floats, values: Floats) -> Floats:
        """The norm of the noise in each of these answers."""
        noise = self.search.noise_at(points, values) * np.sqrt(values.shape[1])
        return np.hypot(noise, 2 * self.search.rounding * np.linalg.norm(values, axis=1))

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

    def confine(self, points: Floats, margin: float | None = None) -> Floats:
        margin = self.margin if margin is None else margin
        return np.clip(points, margin - 1, 1 - margin) if self.bounded else points

    def sample(self, count: int) -> Floats:
        """Ordinary points, and as many that are far out, or near the corners of the cube."""
        stretch = np.where(np.arange(count) % 2, self.rng.random(count), 0.0)[:, None]
        if self.bounded:
            uniform = self.rng.uniform(-1, 1, (count, self.dimension))
            return self.confine(np.sign(uniform) * np.abs(uniform) ** (1 - stretch))
        stretch[1::8] *= -0.5  # A few near the origin, where the biases decide.
        return self.rng.normal(size=(count, self.dimension)) * FAR**stretch

    def directions(self, count: int) -> Floats:
        vectors = self.rng.normal(size=(count, self.dimension))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
