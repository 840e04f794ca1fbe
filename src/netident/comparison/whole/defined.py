"""Whether a unit has a finite value at every input. If not, even a weight of zero passes on NaN."""

import numpy as np

from netident.model import Interpreter, Op, Program
from netident.model.program import VIEWS


def may_be_undefined(program: Program, index: int) -> bool:
    """False also for a norm's root of squares plus an epsilon, and for ELU's exponential."""
    node = program.nodes[index]
    if node.op is not Op.UNIT:
        return node.op is Op.OPAQUE
    if node.detail.name == "exp":
        return not is_never_positive(program, node.operands[0])
    if node.detail.is_singular:
        return not _is_positive(program, node.operands[0], strictly=True)
    return bool(node.detail.name.startswith("power"))


def _numbers(program: Program, index: int) -> np.ndarray:
    return Interpreter(program).run({}, [index])[index]


def _is_positive(program: Program, index: int, *, strictly: bool) -> bool:
    node = program.nodes[index]
    if not node.varies:
        return bool(
            (np.greater if strictly else np.greater_equal)(_numbers(program, index), 0).all()
        )
    if node.op is Op.MUL and node.operands[0] == node.operands[1]:
        return not strictly
    if node.op in VIEWS or node.op in (Op.SUM, Op.MUL):
        return all(_is_positive(program, x, strictly=strictly) for x in node.operands)
    if node.op is not Op.ADD or all(program.nodes[x].varies for x in node.operands):
        return False
    return all(
        _is_positive(program, x, strictly=strictly and not program.nodes[x].varies)
        for x in node.operands
    )


def is_never_positive(program: Program, index: int) -> bool:
    """Whether it is a positive multiple of `x - relu(x)`."""
    nodes = program.nodes
    node = nodes[index]
    if node.op not in (Op.ADD, Op.MUL):
        return False
    first, second = node.operands
    if node.op is Op.MUL:
        is_scaled = not nodes[second].varies and _is_positive(program, second, strictly=False)
        return is_scaled and is_never_positive(program, first)
    if nodes[second].op is not Op.MUL:
        return False
    unit, factor = nodes[second].operands
    is_relu = nodes[unit].op is Op.UNIT and nodes[unit].detail.name == "relu"
    if not is_relu or nodes[unit].operands != (first,) or nodes[factor].varies:
        return False
    return bool((_numbers(program, factor) == -1).all())
