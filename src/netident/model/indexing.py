"""Gathering, scattering, sorting and other rearrangements, in terms of the primitives."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from netident.model.builder import Builder
from netident.model.recorder import Operand, Value


def places(shape: Sequence[int]) -> np.ndarray:
    """Each entry's flat index. Any rearrangement of these, given to `rearrange`, moves a value."""
    return np.arange(math.prod(shape)).reshape(shape)


def rearrange(b: Builder, x: Operand, flat_index: Operand) -> Value:
    return b.take(b.reshape(x, (-1,)), flat_index)


def gather(b: Builder, x: Value, index: Operand, axis: int) -> Value:
    """As `torch.gather` and ONNX's GatherElements."""
    index, axis = b.value(index), axis % x.ndim
    return rearrange(b, x, _flat_index(b, x, index, axis))


def _from_zero(b: Builder, index: Operand, size: int) -> Value:
    """With negative indices counted from the end."""
    return b.take(np.arange(size), index)


def _flat_index(b: Builder, x: Value, index: Value, axis: int) -> Value:
    index = _from_zero(b, index, x.shape[axis])
    corner = [slice(0, 1 if i == axis else n) for i, n in enumerate(index.shape)]
    return index * math.prod(x.shape[axis + 1 :]) + places(x.shape)[*corner]


def index_by(b: Builder, x: Value, indices: Sequence[Operand]) -> Value:
    """`x[i, j, ...]`: one array of indices for each of the first axes, broadcast together."""
    flat = b.constant(0)
    for index, size in zip(indices, x.shape, strict=False):
        flat = flat * size + _from_zero(b, index, size)
    table = b.reshape(x, (math.prod(x.shape[: len(indices)]), *x.shape[len(indices) :]))
    return b.take(table, indices[0] if len(indices) == 1 else flat)


def one_hot(b: Builder, index: Operand, size: int) -> Value:
    return b.take(np.eye(size, dtype=bool), index)


def put(b: Builder, x: Value, flat_index: Any, updates: Operand, *, add: bool = False) -> Value:
    """A copy of `x` with updates written at, or added to, fixed flat indices."""
    index = np.asarray(flat_index, dtype=np.intp)
    new, size = b.reshape(b.broadcast(updates, index.shape), (-1,)), math.prod(x.shape)
    left = np.arange(index.size)
    if not add:
        source = np.arange(size)
        source[index.ravel()] = size + left
        return b.take(b.concat([b.reshape(x, (-1,)), new], 0), source.reshape(x.shape))
    new = b.pad(new, [(0, 1)])
    while len(left):  # Each round adds one update to every place that still has any.
        targets, first = np.unique(index.ravel()[left], return_index=True)
        source = np.full(size, index.size)
        source[targets] = left[first]
        x, left = x + b.take(new, source.reshape(x.shape)), np.delete(left, first)
    return x


def scatter(
    b: Builder, x: Value, index: Operand, updates: Operand, axis: int, *, add: bool = False
) -> Value:
    """As `torch.scatter` and ONNX's ScatterElements. Updates have the index's shape, or none."""
    index, axis = b.value(index), axis % x.ndim
    if (known := b.known(_flat_index(b, x, index, axis))) is not None:
        return put(b, x, known, updates, add=add)
    hot = b.moveaxis(one_hot(b, index, x.shape[axis]), axis, 0)
    values = b.moveaxis(b.broadcast(updates, index.shape), axis, 0)
    for turn in range(index.shape[axis]):
        hit = b.moveaxis(b.take(hot, turn), -1, axis)
        update = b.moveaxis(b.slice(values, 0, turn, turn + 1), 0, axis)
        room = [(0, n - m) for n, m in zip(x.shape, hit.shape, strict=True)]
        hit, update = b.pad(hit, room), b.pad(update, room)
        x = x + hit * update if add else b.where(hit, update, x)
    return x


def top_k(
    b: Builder, x: Value, k: int, axis: int = -1, *, largest: bool = True
) -> tuple[Value, Value]:
    """Values and indices, in order. With every entry this sorts, and with one it is argmax."""
    index = b.slice(b.argsort(x if largest else -x, axis), axis, 0, k)
    return gather(b, x, index, axis), index


def pad_from_edges(b: Builder, x: Value, widths: Sequence[tuple[int, int]], mode: Any) -> Value:
    """Pad the last axes in NumPy's mode "reflect", "edge" or "wrap"."""
    x = b.pad(x, [(min(0, before), min(0, after)) for before, after in widths])
    for axis, pair in enumerate(widths, start=x.ndim - len(widths)):
        if max(pair) > 0:
            x = b.take(x, np.pad(np.arange(x.shape[axis]), np.maximum(pair, 0), mode), axis)
    return x


def einsum(b: Builder, equation: str, operands: Sequence[Value]) -> Value:
    left, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    terms, most = [], 0
    for term, x in zip(left.split(","), operands, strict=True):
        count = x.ndim - len(term) + 3 if "..." in term else 0
        terms.append(term.replace("...", spare[:count][::-1]))
        most = max(most, count)
    if not arrow:
        result = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    result = result.replace("...", spare[:most][::-1])

    def arranged(x: Value, term: str, *groups: str) -> Value:
        """With each group of letters as one axis, summed over the letters that are in none."""
        if len(set(term)) < len(term):
            distinct = "".join(dict.fromkeys(term))
            x, term = rearrange(b, x, np.einsum(f"{term}->{distinct}", places(x.shape))), distinct
        kept = "".join(groups)
        if gone := [axis for axis, letter in enumerate(term) if letter not in kept]:
            x, term = b.sum(x, gone), "".join(letter for letter in term if letter in kept)
        x = b.broadcast(b.transpose(x, [term.index(c) for c in kept]), [sizes[c] for c in kept])
        return b.reshape(x, [math.prod(sizes[c] for c in group) for group in groups])

    pairs = zip("".join(terms), (n for x in operands for n in x.shape), strict=True)
    sizes = dict(sorted(pairs, key=lambda pair: pair[1] != 1))
    x, term = operands[0], terms[0]
    for turn, (y, other) in enumerate(zip(operands[1:], terms[1:], strict=True), start=2):
        later = result + "".join(terms[turn:])
        batch, inner, rows, columns = (
            "".join(c for c in sizes if (c in term, c in other, c in later) == role)
            for role in [(1, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1)]
        )
        product = arranged(x, term, *batch, rows, inner) @ arranged(
            y, other, *batch, inner, columns
        )
        term = batch + rows + columns
        x = b.reshape(product, [sizes[letter] for letter in term])
    return arranged(x, term, *result)
