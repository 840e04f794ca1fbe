"""Which axes of each tensor run over channels, as opposed to samples and positions.

This is a guess from the data flow. A wrong one can cost a match, and never makes a false one.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netident.model import kernels
from netident.model.program import VIEWS, Node, Op, Program, Shape


def weighted(program: Program) -> list[bool]:
    """For each node, whether it depends on a stored tensor of more than one entry."""
    found: list[bool] = []
    for node in program.nodes:
        is_weight = node.op is Op.WEIGHT and math.prod(node.shape) > 1
        found.append(is_weight or any(found[x] for x in node.operands))
    return found


def channel_axes(program: Program) -> list[frozenset[int]]:
    nodes, has_weights = program.nodes, weighted(program)
    found: list[frozenset[int]] = []
    mixed: dict[int, np.ndarray] = {}
    for own, node in enumerate(nodes):
        axes: set[int] = set()
        if node.varies and node.operands:
            operands = [nodes[x] for x in node.operands]
            axes = _follow(node, operands, [found[x] for x in node.operands])
            if (labels := _labels(node, operands[0], found, mixed, axes)) is not None:
                axes = {k for k in range(len(node.shape)) if np.diff(labels, axis=k + 1).any()}
                if _count(node.shape, axes) > len(np.unique(labels)):
                    mixed[own] = labels
            if node.op is Op.MATMUL:
                for side, (index, x) in enumerate(zip(node.operands, operands, strict=True)):
                    if has_weights[index] and not x.varies and math.prod(x.shape[:-2]) == 1:
                        axes = {len(node.shape) - 2 + side}
        found.append(frozenset(axis for axis in axes if node.shape[axis] > 1))
    return found


def _count(shape: Shape, axes: "set[int] | frozenset[int]") -> int:
    return math.prod(shape[axis] for axis in axes)


def _labels(
    node: Node,
    x: Node,
    found: Sequence[frozenset[int]],
    mixed: Mapping[int, np.ndarray],
    axes: set[int],
) -> np.ndarray | None:
    """Each entry's channel, where one axis holds both channels and positions for a while."""
    source = node.operands[0]
    if source in mixed and node.op in VIEWS:
        return kernels.apply(node, [mixed[source]])
    if source in mixed and node.op in (Op.ADD, Op.MUL) and node.shape == x.shape:
        return mixed[source]
    count = _count(x.shape, found[source])
    if node.op is not Op.RESHAPE or _count(node.shape, axes) <= count:
        return None
    sizes = [n if axis in found[source] else 1 for axis, n in enumerate(x.shape)]
    labels = np.broadcast_to(np.arange(count, dtype=np.int32).reshape(sizes), (1, *x.shape))
    return kernels.apply(node, [labels])


def _follow(node: Node, xs: Sequence[Node], given: Sequence[frozenset[int]]) -> set[int]:
    rank = len(node.shape)
    aligned = [{a + rank - len(x.shape) for a in axes} for x, axes in zip(xs, given, strict=True)]
    match node.op:
        case Op.RESHAPE:
            return _overlapping(xs[0].shape, given[0], node.shape)
        case Op.TRANSPOSE:
            return {new for new, old in enumerate(node.detail) if old in given[0]}
        case Op.TAKE:
            axis, count = node.detail[0], node.detail[1].ndim
            kept = {a if a < axis else a + count - 1 for a in given[0] if a != axis}
            return kept | ({axis + count - 1} if axis in given[0] and count else set())
        case Op.WINDOWS | Op.MAX:
            return {axis for axis in given[0] if axis < rank}
        case Op.CONV:
            return {1}
        case Op.MATMUL:
            return (aligned[0] - {rank - 1}) | (aligned[1] - {rank - 2})
        case Op.LOOKUP:
            if not xs[0].varies:
                return set(range(len(xs[1].shape), rank))
            return {axis for axis in aligned[0] if axis >= len(xs[1].shape)}
        case Op.OPAQUE:
            return set(given[0]) if xs[0].shape == node.shape else set()
    return set().union(*aligned)


def _overlapping(old: Shape, axes: frozenset[int], new: Shape) -> set[int]:
    """The axes of a reshaped tensor that hold some of these."""
    spans = [(math.prod(old[:axis]), math.prod(old[: axis + 1])) for axis in axes]
    return {
        axis
        for axis in range(len(new))
        for start, stop in spans
        if max(start, math.prod(new[:axis])) < min(stop, math.prod(new[: axis + 1]))
    }
