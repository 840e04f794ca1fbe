"""Comparing matrices entry by entry, where their rows and columns correspond up to scale.

Values at random points average over a row, so 16-bit noise hides one changed entry from them. The
values do show which rows and columns correspond, however they were shuffled, split or transposed.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from netident.activations.activation import Reflection
from netident.arrays import BLOCK_ELEMENTS, Floats, Ints, row_batches
from netident.comparison.whole import sites
from netident.comparison.whole.noise import MARGIN, is_coarse, jitter_unit
from netident.comparison.whole.passes import Pass, Rerun
from netident.comparison.whole.pool import nearest
from netident.model import Interpreter, Op, Program, Weight
from netident.network.storage import FLOAT32

_ALIGNED = 0.995
"""The cosine of two channels that correspond, with room for 16-bit noise."""
_ROUGHLY = 0.9
"""That of a channel whose own weights were changed."""
_FEWEST_POSITIONS = 8
"""With fewer values than this, unrelated channels of a wide layer are aligned by chance."""
_KEPT = 48
"""Numbers kept of each channel, and entries from which each scale is estimated."""
_ROUNDINGS = 3.0
"""An entry's own, and one each for the estimated scales of its row and its column."""
_EITHER_SIGN = sites.UnitSymmetry(1.0, Reflection(1.0))
_CONSTANT = 1e-12
"""Of its size. A channel that varies less holds only the float64 rounding of a constant."""
_ROWS_PER_COLUMN = 1.5
"""With about as many rows as columns, a linear map between two tables would absorb any change."""


class StoredProduct(NamedTuple):
    """A product with a stored matrix or kernel.

    Attributes:
        matrix: (outputs, inputs, taps), in its stored type.
        inputs: A unit vector for each input channel. None for a convolution in groups.
    """

    node: int
    weight: Weight
    matrix: np.ndarray
    positions: int
    inputs: Floats | None
    outputs: Floats


class Outliers(NamedTuple):
    """Entries of two corresponding tensors that are further apart than rounding explains."""

    nodes: tuple[int, int]
    weights: tuple[Weight, Weight]
    changed: int
    of: int


def has_idle_taps(program: Program) -> bool:
    """Whether some kernel has entries that meet only padding, which no value can show."""
    for node in program.nodes:
        if node.op is Op.CONV and (pad := program.nodes[node.operands[0]]).op is Op.PAD:
            inner = program.nodes[pad.operands[0]].shape[2:]
            is_data = node.detail.view(np.pad(np.ones(inner, dtype=bool), pad.detail[0][2:]))
            if not is_data.any(axis=tuple(range(len(inner)))).all():
                return True
    return False


def linear_maps(first: Pass) -> list[StoredProduct]:
    found: list[StoredProduct] = []
    rerun, nodes = Rerun(first, first.setup.widen), first.program.nodes

    def directions(x: np.ndarray, axis: int) -> Floats:
        rows = np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)
        centred = sites.sketch(rows - rows.mean(axis=1, keepdims=True), first.seed)
        if centred.shape[1] > _KEPT:
            centred = centred @ np.random.default_rng(0).normal(size=(centred.shape[1], _KEPT))
        norms = np.linalg.norm(centred, axis=1, keepdims=True)
        is_live = norms > _CONSTANT * np.abs(rows[:, :1])
        return np.nan_to_num(centred / np.where(is_live, norms, np.inf))

    def watch(index: int, operands: Sequence[np.ndarray], value: np.ndarray) -> None:
        node = nodes[index]
        if node.op not in (Op.MATMUL, Op.CONV) or node.operands[1] not in rerun.stored:
            return
        x, matrix, axis = operands[0], operands[1][0], 2 if node.op is Op.CONV else -1
        if not nodes[node.operands[0]].varies or (axis < 0 and matrix.ndim != 2) or not value.size:
            return
        matrix = matrix.T[..., None] if axis < 0 else matrix.reshape(*matrix.shape[:2], -1)
        inputs = directions(x, axis) if x.shape[axis] == matrix.shape[1] else None
        weight, positions = rerun.stored[node.operands[1]], value.size // len(matrix)
        found.append(
            StoredProduct(index, weight, matrix, positions, inputs, directions(value, axis))
        )

    rerun.watch = watch
    rerun.go()
    return [x for x in found if x.positions >= _FEWEST_POSITIONS]


def _corresponding(own: Floats, others: Floats, cosine: float) -> tuple[Ints, Ints]:
    """The channels that have a partner all to themselves, and those partners."""
    if own.shape[1] != others.shape[1]:
        return np.zeros(0, dtype=np.intp), np.zeros(0, dtype=np.intp)
    found = nearest(own, others, _EITHER_SIGN)
    rows = np.flatnonzero(np.abs(np.einsum("ij,ij->i", own, others[found])) > cosine)
    rows = rows[np.bincount(found[rows], minlength=len(others))[found[rows]] == 1]
    return rows, found[rows]


def _has_clones(channels: Floats) -> np.ndarray:
    found = nearest(channels, channels, _EITHER_SIGN, earlier=True)
    alike = np.abs(np.einsum("ij,ij->i", channels, channels[found])) > _ALIGNED
    alike[0] = False
    alike[found[alike]] = True
    return alike


def outliers(a: Sequence[StoredProduct], b: Sequence[StoredProduct]) -> Iterator[Outliers]:
    """In B's running order."""
    # Every pair of layers is screened, and a cosine needs no more than float32.
    channels = [np.ascontiguousarray(x.outputs.T, np.float32) for x in a]
    for second in b:
        probes = second.outputs[:: max(1, len(second.outputs) // 16)].astype(np.float32)
        for first, own in zip(a, channels, strict=True):
            if (first.positions, first.matrix.shape[2]) != (
                second.positions,
                second.matrix.shape[2],
            ):
                continue
            if np.abs(probes @ own).max() > _ALIGNED and (found := _compare(first, second)):
                yield found


def _compare(a: StoredProduct, b: StoredProduct) -> Outliers | None:
    rows = _corresponding(b.outputs, a.outputs, _ROUGHLY if b.positions >= _KEPT else _ALIGNED)
    if a.inputs is not None and b.inputs is not None:
        columns = _corresponding(b.inputs, a.inputs, _ALIGNED)
        if 2 * len(columns[0]) < np.count_nonzero(b.inputs.any(axis=1)):
            return None
        # Clones may share out one column in any way.
        is_single = ~_has_clones(a.inputs)[columns[1]]
        columns = columns[0][is_single], columns[1][is_single]
    elif a.matrix.shape[1] == b.matrix.shape[1] == 1:
        columns = np.zeros(1, dtype=np.intp), np.zeros(1, dtype=np.intp)
    else:
        return None
    if 4 * len(rows[0]) < min(len(a.outputs), len(b.outputs)) or not len(columns[0]):
        return None

    def blocks(some_rows: slice, some_columns: slice) -> tuple[Floats, Floats]:
        x, y = (
            each.matrix[rows[k][some_rows]][:, columns[k][some_columns]].astype(np.float64)
            for k, each in ((1, a), (0, b))
        )
        return x, y

    height, width, every = len(rows[0]), len(columns[0]), slice(None)
    few_rows, few_columns = (slice(None, None, -(-n // _KEPT)) for n in (height, width))
    tall, wide = blocks(every, few_columns), blocks(few_rows, every)
    column_scales = _ratios(wide[1][:1], wide[0][:1], (0, 2))
    for _ in range(3):
        row_scales = _ratios(tall[1], tall[0] * column_scales[few_columns, None], (1, 2))
        column_scales = _ratios(wide[1], wide[0] * row_scales[few_rows, None, None], (0, 2))
    count, squares = 0, np.zeros(2)
    for part in row_batches(height, width * a.matrix.shape[2], BLOCK_ELEMENTS):
        x, y = blocks(part, every)
        scales = row_scales[part, None, None] * column_scales[:, None]
        gaps = np.abs(y - scales * x)
        allowed = np.abs(scales) * _rounding(a.weight, x) + _rounding(b.weight, y)
        allowed += FLOAT32.relative * np.abs(y).max(axis=(1, 2), keepdims=True)
        count += int((gaps > _ROUNDINGS * allowed).sum())
        squares += np.vdot(gaps, gaps), np.vdot(y, y)
    total = height * width * a.matrix.shape[2]
    is_same_matrix = 4 * count < total or squares[0] < (1 - _ALIGNED**2) * squares[1]
    if not count or not is_same_matrix:
        return None
    return Outliers((a.node, b.node), (a.weight, b.weight), count, total)


def _rounding(weight: Weight, numbers: Floats) -> Floats:
    unit = jitter_unit(weight.precision) * (1 if is_coarse(weight.precision) else MARGIN)
    return unit * np.abs(numbers) + weight.precision.absolute


def _ratios(y: Floats, x: Floats, axes: tuple[int, int]) -> Floats:
    """Their medians where neither is zero, or 1. `np.nanmedian` takes five times as long."""
    with np.errstate(all="ignore"):
        ratios = np.moveaxis(np.where((x != 0) & (y != 0), y / x, np.nan), axes, (1, 2))
        ranked = np.sort(ratios.reshape(len(ratios), -1))
        counts = np.count_nonzero(~np.isnan(ranked), axis=1)[:, None]
        middle = np.take_along_axis(ranked, (counts - [0, 1]) // 2, axis=1)
        return np.nan_to_num(middle.mean(axis=1), nan=1.0)


class EmbeddingTable(NamedTuple):
    """The rows that token ids can reach."""

    node: int
    weight: Weight
    rows: np.ndarray


class OddRows(NamedTuple):
    """Rows, counted from the lowest id, that the linear map between two tables does not explain."""

    nodes: tuple[int, int]
    weights: tuple[Weight, Weight]
    rows: Ints


def _tables(first: Pass) -> Iterator[EmbeddingTable]:
    interpreter, seen = Interpreter(first.program), set()
    for index, (low, high) in first.setup.outline.token_rows.items():
        source = first.program.nodes[index].operands[0]
        if (weight := interpreter.stored.get(source)) is not None and weight not in seen:
            seen.add(weight)
            is_plain = first.program.nodes[source].op is Op.WEIGHT
            rows = weight.read() if is_plain else interpreter.run({}, [source])[source][0]
            yield EmbeddingTable(index, weight, rows[low : high + 1].reshape(high + 1 - low, -1))


def odd_rows(passes: Sequence[Pass]) -> Iterator[OddRows]:
    """The worst first. A table that some other table explains in full has none."""
    firsts = list(_tables(passes[0]))
    for b in _tables(passes[1]):
        fitting = (a for a in firsts if len(a.rows) == len(b.rows))
        found = [(rows, a) for a in fitting if (rows := _unexplained(a, b)) is not None]
        rows, a = min(found, key=lambda pair: len(pair[0]), default=(np.zeros(0, np.intp), b))
        if len(rows):
            yield OddRows((a.node, b.node), (a.weight, b.weight), rows)


def _unexplained(a: EmbeddingTable, b: EmbeddingTable) -> Ints | None:
    """None if no linear map explains most rows."""
    count, width = a.rows.shape
    sample = np.random.default_rng(0).permutation(count)[: 4 * width]
    x, y = (each.rows[sample].astype(np.float64) for each in (a, b))

    def excess(x: Floats, y: Floats, matrix: Floats | None) -> Floats:
        first, second = (np.square(_rounding(t.weight, v)) for t, v in ((a, x), (b, y)))
        moved = first.sum(axis=1) if matrix is None else first @ np.square(matrix).sum(axis=1)
        gaps = np.linalg.norm(y - (x if matrix is None else x @ matrix), axis=1)
        return gaps / np.maximum(np.sqrt(moved + second.sum(axis=1)), np.finfo(float).tiny)

    matrix: Any = None
    if x.shape != y.shape or np.median(excess(x, y, None)) > 1:
        if count < _ROWS_PER_COLUMN * width:
            return None
        matrix = np.linalg.lstsq(x, y)[0]
        kept = np.argsort(excess(x, y, matrix))[: -max(1, len(x) // 50)]
        matrix = np.linalg.lstsq(x[kept], y[kept])[0]
    parts = (
        excess(a.rows[some].astype(np.float64), b.rows[some].astype(np.float64), matrix)
        for some in row_batches(count, width, BLOCK_ELEMENTS)
    )
    found = np.concatenate(list(parts))
    if np.median(found) > 1:
        return None
    # A map fitted to few rows is itself noisy on the others.
    limit = _ROUNDINGS / 2 * (1 if matrix is None else math.sqrt(len(x) / (len(x) - width)))
    return np.argsort(-found)[: np.count_nonzero(found > limit)]
