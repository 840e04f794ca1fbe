"""Operators that rearrange tensors, or make them from shapes."""

import math
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from netident.formats.limits import MAX_MADE, check_size
from netident.formats.onnx.arguments import RESHAPING
from netident.formats.onnx.whole.call import RULES, Call, rule
from netident.model import Value, elementwise, indexing


def _sequence(call: Call) -> list[Any]:
    call.require(isinstance(call.inputs[0], list))
    return list(call.inputs[0])  # type: ignore[arg-type]


RULES.update(
    Identity=lambda c: c.inputs[0],
    Shape=lambda c: np.array(c.shape[c.get("start", 0) : c.get("end")], dtype=np.int64),
    Size=lambda c: np.array(math.prod(c.shape), dtype=np.int64),
    Transpose=lambda c: c.b.transpose(c[0], c.get("perm", range(c[0].ndim)[::-1])),
    Concat=lambda c: c.b.concat(c.tensors, c.get("axis")),
    Expand=lambda c: c.b.broadcast(c[0], c.integers(1)),
    Gather=lambda c: c.b.take(c[0], c[1], c.get("axis", 0)),
    GatherElements=lambda c: indexing.gather(c.b, c[0], c[1], c.get("axis", 0)),
    SequenceEmpty=lambda c: [],
    SequenceConstruct=lambda c: list(c.inputs),
    SequenceAt=lambda c: _sequence(c)[c.integers(1)[0]],
    SequenceLength=lambda c: np.array(len(_sequence(c)), dtype=np.int64),
)


RULES["ai.onnx.ml.ZipMap"] = RULES["Identity"]  # It only puts names on the columns.


@rule("Dropout")
def _dropout(call: Call) -> tuple[Any, Value]:
    call.require(not any(call.integers(2, default=[0])))
    return call.inputs[0], call.b.broadcast(True, call[0].shape)


@rule("ConstantOfShape")
def _filled(call: Call) -> Value:
    return call.b.broadcast(
        call.get("value", np.zeros(1, np.float32)).reshape(()), call.integers(0)
    )


@rule("Range")
def _range(call: Call) -> np.ndarray:
    start, limit, step = (np.asarray(call.numbers(k)).reshape(()) for k in range(3))
    count = max(0, math.ceil((float(limit) - float(start)) / float(step)))
    check_size([count], MAX_MADE, f'the range "{call.b.name}"')
    return (start + np.arange(count) * step).astype(call.types[0])


@rule(*RESHAPING)
def _reshape(call: Call) -> Value:
    return call.b.reshape(call[0], call.new_shape(call.operator))


@rule("Slice")
def _slice(call: Call) -> Value:
    return reduce(lambda x, cut: call.b.slice(x, *cut), call.slices(), call[0])


def _pieces(call: Call, sizes: list[int]) -> list[Value]:
    ends = pairwise([0, *accumulate(sizes)])
    return [call.b.slice(call[0], call.get("axis", 0), start, stop) for start, stop in ends]


@rule("Split")
def _split(call: Call) -> tuple[Value, ...]:
    return tuple(_pieces(call, call.split_sizes(len(call.outputs))))


@rule("SplitToSequence")
def _split_to_sequence(call: Call) -> list[Value]:
    axis, given = call.get("axis", 0), call.numbers(1)
    length = call[0].shape[axis]
    if given is None and not call.get("keepdims", 1):
        return [call.b.take(call[0], k, axis) for k in range(length)]
    sizes = call.integers(1, default=[1])
    return _pieces(
        call, sizes if given is not None and given.ndim else sizes * -(-length // sizes[0])
    )


@rule("SequenceInsert")
def _insert(call: Call) -> list[Any]:
    items = _sequence(call)
    items.insert(call.integers(2, default=[len(items)])[0], call.inputs[1])
    return items


@rule("ConcatFromSequence")
def _join(call: Call) -> Value:
    b, items = call.b, [call.b.value(x) for x in _sequence(call)]
    if not call.get("new_axis"):
        return b.concat(items, call.get("axis"))
    return b.moveaxis(
        b.concat([b.reshape(x, (1, *x.shape)) for x in items], 0), 0, call.get("axis")
    )


@rule("Tile")
def _tile(call: Call) -> Value:
    b, x, repeats = call.b, call[0], call.integers(1)
    spaced = b.reshape(x, [n for size in x.shape for n in (1, size)])
    tiled = b.broadcast(spaced, [n for pair in zip(repeats, x.shape, strict=True) for n in pair])
    return b.reshape(tiled, np.multiply(repeats, x.shape).tolist())


@rule("Pad")
def _pad(call: Call) -> Value:
    x, widths, mode = call[0], call.pad_widths(), call.get("mode", "constant")
    if mode != "constant":
        return indexing.pad_from_edges(call.b, x, widths, mode)
    fill = call.numbers(2, "value")
    return call.b.pad(x, widths, 0.0 if fill is None or not fill.size else float(fill.ravel()[0]))


@rule("Trilu")
def _trilu(call: Call) -> Value:
    rows, columns = call[0].shape[-2:]
    above = np.arange(columns) - np.arange(rows)[:, None] - call.integers(1, default=[0])[0]
    kept = above >= 0 if call.get("upper", 1) else above <= 0
    return call.b.as_kind(call.b.where(kept, call[0], 0), call[0].kind)


@rule("GatherND")
def _gather_nd(call: Call) -> Value:
    x, index, batch = call[0], call[1], call.get("batch_dims", 0)
    leading = np.indices(index.shape[:-1], sparse=True)[:batch]
    columns = [call.b.take(index, k, -1) for k in range(index.shape[-1])]
    return indexing.index_by(call.b, x, [*leading, *columns])


@rule("ScatterND")
def _scatter_nd(call: Call) -> Value:
    index, reduction = call.b.known(call[1]), call.get("reduction", "none")
    call.require(index is not None and reduction in ("none", "add"))
    targets = indexing.places(call[0].shape)[*np.moveaxis(np.asarray(index, np.intp), -1, 0)]
    return indexing.put(call.b, call[0], targets, call[2], add=reduction == "add")


@rule("ScatterElements", "Scatter")
def _scatter(call: Call) -> Value:
    reduction = call.get("reduction", "none")
    call.require(reduction in ("none", "add"))
    x, index, updates = call.tensors
    return indexing.scatter(call.b, x, index, updates, call.get("axis", 0), add=reduction == "add")


@rule("OneHot")
def _one_hot(call: Call) -> Value:
    b, depth = call.b, call.integers(1)[0]
    call.require(call[0].kind == "int" and call[0].varies)
    hot = indexing.one_hot(b, call[0], depth)
    chosen = b.where(hot, b.take(call[2], 1), b.take(call[2], 0))
    return b.moveaxis(chosen, -1, call.get("axis", -1))


@rule("NonZero")
def _non_zero(call: Call) -> np.ndarray:
    call.require(call[0].ndim)
    return np.array(np.nonzero(call.b.guard(elementwise.truth(call.b, call[0]))), dtype=np.int64)


@rule("DepthToSpace")
def _depth_to_space(call: Call) -> Value:
    b, (n, _, h, w), size = call.b, call[0].shape, call.get("blocksize")
    if call.get("mode", "DCR") == "DCR":
        blocks = b.transpose(b.reshape(call[0], (n, size, size, -1, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = b.transpose(b.reshape(call[0], (n, -1, size, size, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(blocks, (n, -1, h * size, w * size))


@rule("SpaceToDepth")
def _space_to_depth(call: Call) -> Value:
    b, (n, c, h, w), size = call.b, call[0].shape, call.get("blocksize")
    order = (0, 3, 5, 1, 2, 4) if call.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = b.transpose(b.reshape(call[0], (n, c, h // size, size, w // size, size)), order)
    return b.reshape(blocks, (n, -1, h // size, w // size))
