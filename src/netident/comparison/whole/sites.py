"""A site is one node's units. Each unit is a row: one channel, over all draws and positions."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from netident.activations.activation import Reflection
from netident.arrays import Floats
from netident.model import AS_GOOD_AS_INFINITE, Node, Op, kernels

SKETCH = 256
"""Numbers kept of each unit's argument. A unit with no more entries than this is kept whole."""
MASKED = 5000.0
"""A score this far below its row's largest is masked out. Models subtract 10,000 or more."""
_LARGEST_VALUE = 1e4
"""Caps the free value of an exponential, which would drown everything added to it."""
_OPENING = 3.0, 4.0
"""A sigmoid is (1 + tanh) / 2, so a tanh of -3 gives it the size 1."""


class UnitSymmetry(NamedTuple):
    """How a unit's value follows from its partner's, if its argument is a multiple of theirs."""

    homogeneity: float | None = None
    reflection: Reflection | None = None


class Layout(NamedTuple):
    """The axes that tell units apart, and the others in the order in which a row runs over them."""

    channels: tuple[int, ...]
    positions: tuple[int, ...]

    @staticmethod
    def of(rank: int, channels: "Sequence[int] | frozenset[int]") -> "Layout":
        return Layout(tuple(sorted(channels)), tuple(k for k in range(rank) if k not in channels))

    def _order(self, ndim: int) -> list[int]:
        order = [*(k + 1 for k in self.channels), 0, *(k + 1 for k in self.positions)]
        return [*order, *range(len(order), ndim)]

    def rows(self, x: np.ndarray) -> np.ndarray:
        count = math.prod(x.shape[k + 1] for k in self.channels)
        return x.transpose(self._order(x.ndim)).reshape(count, -1)

    def tensor(self, rows: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        """The inverse of `rows`. The shape is without the draws."""
        order, sizes = self._order(len(shape) + 1), (-1, *shape)
        return rows.reshape([sizes[k] for k in order]).transpose(np.argsort(order))


def kind_of(node: Node, operand: Node) -> str:
    """Only units of one kind can be partners."""
    if node.op is Op.UNIT:
        return node.detail.name
    if node.op is Op.OPAQUE:
        return f"{node.detail.label} of {math.prod(node.shape)}"
    return f"{'log_softmax' if node.detail else node.op.value} of {operand.shape[-1]}"


def symmetry_of(node: Node) -> UnitSymmetry:
    if node.op is Op.UNIT:
        return UnitSymmetry(node.detail.homogeneity, node.detail.reflection)
    return UnitSymmetry(1.0) if node.op is Op.MAX else UnitSymmetry()


def usual_layout(node: Node, channels: frozenset[int]) -> Layout:
    rank = len(node.shape)
    if node.op is Op.OPAQUE:
        return Layout.of(rank, ())
    if node.op is Op.SOFTMAX and rank > 2 and rank - 1 not in channels:
        # Some code folds the batch into the heads, so each pair of them is a unit.
        return Layout.of(rank, [k for k in range(rank - 2) if node.shape[k] > 1])
    return Layout.of(rank, channels)


def other_layouts(node: Node) -> Iterator[Layout]:
    long = [k for k, n in enumerate(node.shape) if n > 1]
    short = tuple(k for k, n in enumerate(node.shape) if n == 1)
    for count in range(len(long) + 1 if node.op is not Op.OPAQUE and len(long) <= 5 else 0):
        for channels in combinations(long, count):
            for positions in permutations(k for k in long if k not in channels):
                yield Layout(channels, (*short, *positions))


def argument(node: Node, operands: Sequence[Floats]) -> Floats:
    """What two units must have in common. It has the node's axes first, opaque ones aside."""
    x = operands[0]
    match node.op:
        case Op.SOFTMAX:
            # Each share is a function of its own logarithm, so a row may be cut up in any way.
            logs = kernels.log_softmax(x)
            logs -= 1
            if logs.min() >= -MASKED / 2:
                return logs
            # It falls to zero by a ramp, so that rounding cannot put two partners far apart.
            return np.fmin(np.maximum(logs, -MASKED - logs), 0)
        case Op.MAX:
            ordered = np.sort(x, axis=-1)
            return np.where(ordered < -AS_GOOD_AS_INFINITE, ordered[..., -1:], ordered)
        case Op.RANK:
            live = x > -AS_GOOD_AS_INFINITE
            mean = np.where(live, x, 0).sum(-1, keepdims=True) / live.sum(-1, keepdims=True)
            return np.where(live, x - mean, 0)
        case Op.OPAQUE:
            parts = [*operands, kernels.apply(node, operands)]
            sizes = np.array([np.abs(part).max(initial=0) or 1.0 for part in parts])
            scaled = (part.ravel() / size for part, size in zip(parts, sizes, strict=True))
            flat = np.concatenate([np.log(sizes), *scaled])
            return flat.reshape(1, *(1,) * len(node.shape), -1)
    if node.detail.name == "exp" or node.detail.is_test:
        return np.where(x < -AS_GOOD_AS_INFINITE, 0, x)
    return x


def is_discrete(node: Node) -> bool:
    is_rounding = node.op is Op.UNIT and node.detail.name in ("floor", "round", "trunc")
    return node.kind != "float" or is_rounding


def free_values(
    node: Node,
    operands: Sequence[Floats],
    layout: Layout,
    rng: np.random.Generator,
    gate_width: float | None,
) -> Floats:
    """Rows near the true values, to keep later layers at their usual sizes, but each random.

    Args:
        gate_width: For a ReLU of a hard gate. Noise of its argument's size would square the size
            of the gated value in every layer, so it gets a sigmoid's.
    """
    true = kernels.apply(node, operands)
    noise = rng.random(true.shape, dtype=np.float32).astype(np.float64)
    if node.op is Op.SOFTMAX and not node.detail:
        x = operands[0]
        # Rows still sum to one, which moves a bias from the values to the output.
        noise = (noise * noise + 0.01) * (x - x.max(axis=-1, keepdims=True) > -MASKED)
        noise /= noise.sum(axis=-1, keepdims=True)
        return layout.rows(np.nan_to_num(true + noise, copy=False) / 2)
    if node.op is Op.RANK:
        return layout.rows(kernels.ranks(noise))
    function = node.detail if node.op is Op.UNIT else None
    if is_discrete(node):
        moved = noise < 0.5
        if operands[0].size > len(true):  # The true values alone reach the last rows of a table.
            moved[0] &= len(true) == 1
        return layout.rows(np.where(moved, 1 - true if node.kind == "bool" else true + 1, true))
    rows, noise = layout.rows(true), noise.reshape(-1, true.size // len(layout.rows(true[:1])))
    noise -= 0.5
    if not np.isfinite(rows).all():
        rows = np.where(np.isfinite(rows), rows, 1.0)
    if function is not None and function.is_singular and function.homogeneity is not None:
        return rows * (1 + noise)
    if function is not None and function.name == "exp":
        is_live = layout.rows(operands[0]) > -AS_GOOD_AS_INFINITE
        return np.minimum(rows, _LARGEST_VALUE) + (noise + 0.5) * is_live
    if gate_width is not None:
        noise *= gate_width / 2
    elif function is None or function.homogeneity is not None:
        # A ReLU that is off has no size of its own, so its argument gives one.
        sample = layout.rows(operands[0]) if function and function.homogeneity == 1 else rows
        spread = sample[:, :: max(1, sample.shape[1] // SKETCH) | 1].std(axis=1, keepdims=True)
        noise *= np.where(spread > 0, spread, np.abs(sample).max(axis=1, keepdims=True))
    noise += rows
    return noise


def opening(
    node: Node, operands: Sequence[Floats], layout: Layout, rng: np.random.Generator
) -> Floats:
    """Rows to add to a gate's values, so that neither they nor their complements are small."""
    x = operands[0]
    steps = rng.uniform(*_OPENING, x.shape) * rng.choice([-1, 1], x.shape)
    if node.op is Op.SOFTMAX:  # Rows still sum to one, and what is masked stays zero.
        live = x - x.max(axis=-1, keepdims=True) > -MASKED
        steps *= live
        steps -= live * steps.sum(-1, keepdims=True) / np.maximum(live.sum(-1, keepdims=True), 1)
    return layout.rows(steps)


@lru_cache(maxsize=8)
def _factors(count: int, seed: int) -> Floats:
    factors = np.random.default_rng([seed, count]).uniform(-1, 1, count)
    return factors + np.copysign(0.5, factors)


def sketch(rows: Floats, seed: int) -> Floats:
    """Random sums over runs of neighbouring entries: a change at one place stays visible."""
    count = rows.shape[1]
    if count <= SKETCH:
        return np.array(rows, order="C")
    run, factors = -(-count // SKETCH), _factors(count, seed)
    whole = count // run * run
    blocks = rows[:, :whole].reshape(len(rows), -1, run)
    sums = np.einsum("ckr,kr->ck", blocks, factors[:whole].reshape(-1, run))
    rest = (rows[:, whole:] @ factors[whole:])[:, None]
    return np.hstack([sums, rest]) if whole < count else sums


def fit(own: Floats, partner: Floats, symmetry: UnitSymmetry) -> tuple[Floats, Floats]:
    """For each row, the best multiple of its partner that the symmetry allows, and what is left."""
    inner = np.einsum("ij,ij->i", own, partner)
    scale = np.ones(len(own)) if symmetry.reflection is None else np.where(inner < 0, -1.0, 1.0)
    if symmetry.homogeneity is not None:
        norms = np.einsum("ij,ij->i", partner, partner)
        scale *= np.divide(np.abs(inner), norms, out=np.ones(len(own)), where=inner != 0)
    return scale, np.abs(own - scale[:, None] * partner).max(axis=1)


def transported(values: Floats, scale: Floats, arguments: Floats, symmetry: UnitSymmetry) -> Floats:
    """The partners' values, as those of units whose arguments are `scale` times theirs."""
    if symmetry.homogeneity:
        values *= np.abs(scale)[:, None] ** symmetry.homogeneity
    if symmetry.reflection is not None and (flipped := scale < 0).any():
        sign, slope, offset, _ = symmetry.reflection
        values[flipped] = sign * values[flipped] + offset
        if slope:
            values[flipped] -= slope * arguments[flipped]
    return values
