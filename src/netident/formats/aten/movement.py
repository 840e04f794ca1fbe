"""Rules for operators that copy, fill, gather and scatter."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from netident.formats.aten.call import AtenCall, rule
from netident.formats.aten.memory import numbers_of
from netident.model import Operand, Value, indexing
from netident.model import elementwise as e

_EDGES = {"reflection": "reflect", "replication": "edge"}


@rule("clone", "_to_copy", "lift_fresh_copy")
def _copy(_: AtenCall, x: Value, **_placement: Any) -> Value:
    return x  # Each result is cast to its own type anyway.


@rule("copy", "fill")
def _overwrite(_: AtenCall, _old: Value, new: Operand, *_blocking: Any) -> Operand:
    return new


@rule("zero")
def _zero(*_: Any) -> Operand:
    return 0


@rule("cat", "stack")
def _join(call: AtenCall, parts: Sequence[Value], axis: int = 0) -> Value:
    b = call.b
    if call.name == "stack":
        parts = [b.moveaxis(b.reshape(x, (1, *x.shape)), 0, axis) for x in parts]
    return b.concat(parts, axis)


def _widths(pads: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(pads[-2::-2], pads[::-2], strict=True))


@rule("constant_pad_nd")
def _pad(call: AtenCall, x: Value, pads: Sequence[int], fill: float = 0) -> Value:
    return call.b.pad(x, _widths(pads), fill)


@rule(*(f"{mode}_pad{rank}d" for mode in _EDGES for rank in (1, 2, 3)))
def _pad_from_edges(call: AtenCall, x: Value, pads: Sequence[int]) -> Value:
    return indexing.pad_from_edges(call.b, x, _widths(pads), _EDGES[call.name.split("_")[0]])


@rule("repeat")
def _repeat(call: AtenCall, x: Value, counts: Sequence[int]) -> Value:
    x = call.b.reshape(x, (1,) * (len(counts) - x.ndim) + x.shape)
    for axis, count in enumerate(counts):
        x = call.b.concat([x] * count, axis)
    return x


@rule("flip")
def _flip(call: AtenCall, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes:
        x = call.b.slice(x, axis, None, None, -1)
    return x


@rule("roll")
def _roll(call: AtenCall, x: Value, shifts: Sequence[int], axes: Sequence[int] = ()) -> Value:
    x = x if axes else call.b.reshape(x, (-1,))
    for shift, axis in zip(shifts, axes or [0], strict=True):
        x = call.b.take(x, np.roll(np.arange(x.shape[axis]), shift), axis)
    return call.b.reshape(x, call.shape)


@rule("tril", "triu")
def _triangle(call: AtenCall, x: Value, diagonal: int = 0) -> Value:
    kept = getattr(np, call.name)(np.ones(x.shape[-2:], dtype=bool), diagonal)
    return call.b.where(kept, x, False)


@rule(
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "im2col", "diag_embed", "rot90"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "block_diag", "diagonal_copy"),
)
def _rearrange(call: AtenCall, *arguments: Any, **keywords: Any) -> Value:
    """Run the operator on the entries' numbers. Number 0 is the zero that it may pad with."""
    b, parts = call.b, [call.b.constant([False])]

    def numbered(x: Value) -> Any:
        first = sum(part.shape[0] for part in parts)
        parts.append(b.reshape(x, (-1,)))
        return torch.tensor(first + indexing.places(x.shape), dtype=torch.float64)

    moved = call.operator(*tree_map_only(Value, numbered, arguments), **keywords)
    index = moved.long().numpy()
    if index.all():  # Without the zero, whole channels can be seen to move together.
        parts, index = parts[1:], index - 1
    return b.take(b.concat(parts, 0), index)


@rule("_pack_padded_sequence")
def _pack(call: AtenCall, x: Value, lengths: Value, batch_first: bool) -> list[Operand]:
    """Recurrent layers read the sizes of its batches without the dispatcher."""
    x = call.b.moveaxis(x, 0, 1) if batch_first else x
    live = np.nonzero(np.arange(x.shape[0])[:, None] < call.guard(lengths, call.arguments[1]))
    return [indexing.index_by(call.b, x, live), numbers_of(call.results[1])]


@rule("embedding")
def _embedding(call: AtenCall, table: Value, index: Value, *_for_training: Any) -> Value:
    return call.b.take(table, index)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: AtenCall, table: Value, index: Value, offsets: Value, *rest: Any) -> Value:
    defaults: list[Any] = [False, 0, False, None, False, -1]
    _, mode, _, weights, ends_given, padding = [*rest, *defaults[len(rest) :]]
    b, starts = call.b, call.guard(offsets, call.arguments[2]).tolist()
    if padding >= 0:
        raise NotImplementedError
    rows = b.take(table, index)
    rows = rows if weights is None else rows * b.reshape(weights, (-1, 1))
    combine, stops = (b.sum, b.mean, b.max)[mode], starts[1:] + [index.shape[0]] * (not ends_given)
    bags = [
        combine(b.slice(rows, 0, start, stop), 0, True)
        if stop > start
        else np.zeros((1, rows.shape[1]))
        for start, stop in zip(starts, stops, strict=False)
    ]
    return b.concat(bags, 0)


@rule("index_select")
def _index_select(call: AtenCall, x: Value, axis: int, index: Value) -> Value:
    return call.b.take(x, call.b.reshape(index, (-1,)), axis)


@rule("gather")
def _gather(call: AtenCall, x: Value, axis: int, index: Value, **_for_training: Any) -> Value:
    return indexing.gather(call.b, x, index, axis)


@rule("scatter", "scatter_add")
def _scatter(
    call: AtenCall, x: Value, axis: int, index: Value, updates: Any, reduce: str | None = None
) -> Value:
    if reduce not in (None, "add"):
        raise NotImplementedError
    if isinstance(updates, Value):
        for k, size in enumerate(index.shape):
            updates = call.b.slice(updates, k, 0, size)
    add = call.name == "scatter_add" or reduce == "add"
    return indexing.scatter(call.b, x, index, updates, axis, add=add)


@rule("index_add", "index_copy", "index_fill")
def _index_add(
    call: AtenCall, x: Value, axis: int, index: Value, new: Any, alpha: float = 1
) -> Value:
    b, rows = call.b, call.guard(index, call.arguments[2]).ravel()
    if call.name == "index_add":
        spread = (np.arange(x.shape[axis])[:, None] == rows).astype(np.float64) * alpha
        return x + b.moveaxis(b.moveaxis(new, axis, -1) @ spread.T, -1, axis)
    return indexing.put(b, x, indexing.places(x.shape).take(rows, axis), new)


def _positions(call: AtenCall, indices: Sequence[Value | None]) -> list[Any]:
    """One entry for each axis. A mask sets the shape of the result, so it becomes a guard."""
    positions: list[Any] = []
    for index, tensor in zip(indices, call.arguments[1], strict=True):
        if index is not None and tensor.dtype in (torch.bool, torch.uint8):
            positions += np.nonzero(call.guard(index, tensor))
        else:
            positions.append(index)
    return positions


@rule("index", "_unsafe_index")
def _index(call: AtenCall, x: Value, indices: Sequence[Value | None]) -> Value:
    b, positions = call.b, _positions(call, indices)
    used = [axis for axis, index in enumerate(positions) if index is not None]
    others = [axis for axis in range(x.ndim) if axis not in used]
    found = indexing.index_by(b, b.transpose(x, used + others), [positions[k] for k in used])
    if used[-1] - used[0] >= len(used):  # As in NumPy, indices that lie apart go to the front.
        return found
    rank, before = found.ndim - len(others), used[0]
    order = *range(rank, rank + before), *range(rank), *range(rank + before, found.ndim)
    return b.transpose(found, order)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    call: AtenCall,
    x: Value,
    indices: Sequence[Value | None],
    new: Value,
    add: bool = False,
    *_: Any,
) -> Value:
    b, (mask, *others) = call.b, indices
    if mask is not None and mask.kind == "bool" and not others and set(new.shape) <= {1}:
        mask, new = b.reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim)), b.reshape(new, ())
        return b.where(mask, x + new if add else new, x)
    where = [
        slice(None) if index is None else call.guard(index, tensor)
        for index, tensor in zip(indices, call.arguments[1], strict=True)
    ]
    if any(getattr(index, "dtype", None) == np.uint8 for index in where):
        raise NotImplementedError
    places = np.asarray(indexing.places(x.shape)[*where])
    new = b.reshape(new, new.shape[max(0, new.ndim - places.ndim) :])
    return indexing.put(b, x, places, new, add=add)


@rule("nonzero")
def _nonzero(call: AtenCall, x: Value) -> Operand:
    call.guard(e.truth(call.b, x), call.arguments[0] != 0)
    return numbers_of(call.results[0])


@rule("masked_select")
def _masked_select(call: AtenCall, x: Value, mask: Value) -> Value:
    x, chosen = call.b.broadcast(x, mask.shape), call.guard(mask, call.arguments[1])
    return indexing.rearrange(call.b, x, np.flatnonzero(np.broadcast_to(chosen, x.shape)))


@rule("masked_scatter")
def _masked_scatter(call: AtenCall, x: Value, mask: Value, source: Value) -> Value:
    b, places = (
        call.b,
        np.flatnonzero(np.broadcast_to(call.guard(mask, call.arguments[1]), x.shape)),
    )
    return indexing.put(b, x, places, b.slice(b.reshape(source, (-1,)), 0, 0, len(places)))
