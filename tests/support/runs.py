"""Small training runs on shared data, chosen so that independent ones learn much the same units."""

from dataclasses import dataclass
from functools import cache

import numpy as np

import netident as ni
from netident.lineage import trace_lineage
from netident.routing.sides import Side


@cache
def table(name):
    """Standardised rows, and labels or real targets."""
    from sklearn import datasets

    rng = np.random.default_rng(0)
    if name in ("digits", "wine", "iris", "breast_cancer"):
        X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        return (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-9), y
    if name == "clusters":  # Each class invites a unit of its own.
        y = rng.integers(40, size=2000)
        return rng.normal(size=(40, 32))[y] + 0.5 * rng.normal(size=(2000, 32)), y
    if name == "autoencoder":
        return (table("digits")[0],) * 2
    if name == "dictionary":  # Sparse sums of 48 directions, which an autoencoder finds.
        codes = rng.uniform(1, 2, (4000, 48)) * (rng.random((4000, 48)) < 0.04)
        return (codes @ rng.normal(size=(48, 24)) / 2,) * 2
    X = rng.normal(size=(2000, {"wave": 2, "control": 6, "teacher": 16}[name]))
    if name == "teacher":
        return X, np.maximum(X @ rng.normal(size=(16, 8)) / 4, 0) @ rng.normal(size=(8, 2))
    gains, gravity = rng.normal(size=(2, X.shape[1], 1)) / np.sqrt(X.shape[1])
    return X, np.tanh(2 * X @ gains) + np.sin(2 * X) @ gravity


@dataclass(frozen=True)
class Recipe:
    """A dense network trained by Adam. `sparsity` is an L1 penalty on its units."""

    data: str
    widths: tuple[int, ...]
    activation: str = "relu"
    decay: float = 0.0
    steps: int = 1500
    sparsity: float = 0.0

    def train(self, seed, *, start=None, rows=slice(None), rate=1e-2):
        X, y = (x[rows] for x in table(self.data))
        is_classifier, rng = y.ndim == 1, np.random.default_rng(seed)
        X, y = np.float32(X), np.float32(np.eye(y.max() + 1)[y] if is_classifier else y)
        sizes = [X.shape[1], *self.widths, y.shape[1]]
        shapes = list(zip(sizes[1:], np.add(sizes[:-1], 1), strict=True))
        blocks = [rng.uniform(-1, 1, shape) / np.sqrt(shape[1]) for shape in shapes]
        if start is not None:
            blocks = [np.column_stack([*x.weights.values(), x.bias]) for x in start.layers]
        flat = np.concatenate([x.ravel() for x in blocks], dtype=np.float32)
        slope, first, second = np.zeros((3, len(flat)), np.float32)
        cuts = np.cumsum([x.size for x in blocks])[:-1]
        blocks, slopes = (
            [*map(np.reshape, np.split(whole, cuts), shapes)] for whole in (flat, slope)
        )
        for step in range(1, self.steps + 1):
            batch = rng.integers(len(X), size=96)
            self._gradient(blocks, slopes, X[batch], y[batch], is_classifier)
            slope += self.decay * flat
            first += 0.1 * (slope - first)
            second += 0.01 * (slope * slope - second)
            size = rate * (1 - step / (self.steps + 1)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            flat -= size * first / (np.sqrt(second) + 1e-8)
            flat[np.abs(flat) < 1e-12] = 0  # Subnormal products are very slow.
        weights, biases = [x[:, :-1] for x in blocks], [x[:, -1] for x in blocks]
        return ni.Network.from_layers(weights, biases, self.activation)

    def _gradient(self, blocks, slopes, X, y, is_classifier):
        values, is_relu = [X], self.activation == "relu"
        for block in blocks:
            z = values[-1] @ block[:, :-1].T + block[:, -1]
            values.append(np.maximum(z, 0) if is_relu else np.tanh(z))
        if is_classifier:
            z = np.exp(z - z.max(axis=1, keepdims=True))
            z /= z.sum(axis=1, keepdims=True)
        error = (z - y) / len(X)
        for block, slope, x in reversed(list(zip(blocks, slopes, values, strict=False))):
            slope[:, :-1], slope[:, -1] = error.T @ x, error.sum(axis=0)
            error = error @ block[:, :-1] + self.sparsity / len(X)
            error *= x > 0 if is_relu else 1 - x * x


LAYOUTS = [
    ("digits", (16,)),
    ("digits", (32,)),
    ("digits", (128,)),
    ("digits", (64, 32)),
    ("digits", (16, 16, 16, 16)),
    ("wine", (20, 20)),
    ("iris", (32, 16)),
    ("breast_cancer", (24, 12)),
    ("clusters", (24,)),
    ("clusters", (48, 48)),
    ("autoencoder", (32,)),
    ("dictionary", (64,)),
    ("clusters", (256, 256)),
    ("wave", (32, 32)),
    ("control", (64, 32)),
    ("teacher", (24,)),
]
RECIPES = [
    Recipe(data, widths, activation, decay)
    for data, widths in LAYOUTS
    for activation in ("relu", "tanh")
    for decay in (0.0, 1e-3, 1e-2)
]
CONVERGENT = [
    Recipe("digits", (16,), "relu", 1e-2, 8000),
    Recipe("digits", (16,), "relu", 1e-2, 25000),
    Recipe("digits", (32,), "relu", 1e-2, 8000),
    Recipe("digits", (12, 12), "relu", 1e-2, 8000),
    Recipe("clusters", (20, 20), "relu", 1.5e-2, 8000),
    Recipe("digits", (24,), "tanh", 1e-2, 8000),
    Recipe("clusters", (48,), "relu", 2e-2, 8000),
    Recipe("digits", (48,), "relu", 1e-3, 8000, sparsity=0.03),
    Recipe("dictionary", (128,), "relu", 1e-3, 6000, sparsity=1.0),
]
"""Long runs under strong penalties, which come closest to one another."""


def lineage_of(a, b, example=None):
    """Of two networks, files or modules, without rearranging either."""
    first = Side.of(a, ni.load, "A").model(example, ())
    second = Side.of(b, ni.load, "B").model(example, first.inputs)
    return trace_lineage(first, second)
