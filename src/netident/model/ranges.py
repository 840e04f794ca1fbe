"""Entrywise bounds on the values that a program computes from whole-number inputs."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from netident.arrays import Floats
from netident.model import kernels
from netident.model.axes import weighted
from netident.model.program import MOVES, Node, Op, Program

Range: TypeAlias = tuple[Floats, Floats]
"""The least and the greatest value of each entry, with one draw."""

_RISING = frozenset({"relu", "floor", "round", "trunc", "positive", "above", "exp", "tanh"})
_LINEAR = MOVES | {Op.ADD, Op.SUM, Op.CUMSUM, Op.MAX}


def ranges(program: Program, given: Mapping[str, Range]) -> dict[int, Range]:
    """For the nodes that can be bounded without reading a stored tensor."""
    found: dict[int, Range] = {}
    has_weights = weighted(program)
    with np.errstate(all="ignore"):
        for index, node in enumerate(program.nodes):
            operands = [found.get(x) for x in node.operands]
            own = given.get(node.detail) if node.op is Op.INPUT else None
            is_known = all(x is not None for x in operands)
            if node.op is not Op.INPUT and is_known and (node.varies or not has_weights[index]):
                own = _bound(node, [x for x in operands if x is not None])
            if own is None and (node.op is Op.ARGSORT or (node.varies and node.kind == "bool")):
                top = node.shape[-1] - 1.0 if node.op is Op.ARGSORT else 1.0
                own = np.zeros(()), np.array(top)
            if own is not None:
                low, high = (x.astype(np.float64, copy=False) for x in own)
                found[index] = tuple(np.broadcast_to(x, (1, *node.shape)) for x in (low, high))  # type: ignore[assignment]
    return found


def _bound(node: Node, xs: list[Range]) -> Range | None:
    lows, highs = [x[0] for x in xs], [x[1] for x in xs]
    if not node.varies:
        value = kernels.apply(node, lows)
        return value, value
    name = node.detail.name if node.op is Op.UNIT else ""
    if node.op in _LINEAR or name in _RISING or name.startswith("to "):
        return kernels.apply(node, lows), kernels.apply(node, highs)
    if node.op is Op.MUL:
        corners = np.array([kernels.apply(node, [x, y]) for x in xs[0] for y in xs[1]])
        return corners.min(axis=0), corners.max(axis=0)
    if node.op is Op.WHERE:
        ends = [[kernels.apply(node, [c, *side[1:]]) for c in xs[0]] for side in (lows, highs)]
        return np.minimum(*ends[0]), np.maximum(*ends[1])
    if node.op is Op.LOOKUP and lows[0].size:
        return lows[0].min(), highs[0].max()
    if name == "zero":
        may_be = ~((lows[0] > 0) | (highs[0] < 0))
        return np.where(may_be & (lows[0] == highs[0]), 1.0, 0.0), np.where(may_be, 1.0, 0.0)
    return None
