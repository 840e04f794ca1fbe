"""Telling which activations a program spells out, by running each one on a line of numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from netident.activations import NAMES, get_activation
from netident.arrays import Floats
from netident.model import Interpreter, Op, Program

_LINE = np.linspace(-16, 16, 129)
"""Past the bends of every known activation, and finer than the distance between two."""
_OPERATIONS = {Op.ADD: np.add, Op.MUL: np.multiply}
_CLOSE = 1e-6
"""Constants are stored in float32. GELU's two forms differ by 5e-4."""


class SpelledActivation(NamedTuple):
    """A run of nodes that is one function of the node `start`, entry by entry."""

    start: int
    values: Floats

    @property
    def name(self) -> str | None:
        slope, cap = float(self.values[0] / _LINE[0]), float(self.values[-1])
        specs = [*NAMES, *[f"leaky_relu({slope:.6g})"] * (0 < slope < 1)]
        specs += [f"clipped_relu({cap:.6g})"] * (0 < cap < float(_LINE[-1]))
        return next((x for x in specs if _agree(get_activation(x)(_LINE), self.values)), None)


def changed_activation(programs: Sequence[Program], side: int, node: int) -> str | None:
    """The last activation up to this node of one side, if the other side has another there."""
    found = [list(_activations(program)) for program in programs]
    place = sum(x.start <= node for x in found[side]) - 1
    if len(found[0]) != len(found[1]) or place < 0:
        return None
    for index in range(max(0, place - 1), place + 1):  # It may show only at the next one's input.
        ours, theirs = found[0][index], found[1][index]
        # One without a name may be the other, with a factor that the weights make up for.
        names = ours.name, theirs.name
        if None not in names and names[0] != names[1]:
            return f"the activation, {names[0]} in A against {names[1]} in B"
    return None


def _agree(x: Floats, y: Floats) -> bool:
    return np.allclose(x, y, rtol=_CLOSE, atol=_CLOSE)


def _activations(program: Program) -> Iterator[SpelledActivation]:
    nodes, interpreter = program.nodes, Interpreter(program)
    curves: dict[int, SpelledActivation] = {}
    bent: dict[int, int] = {}
    for index, node in enumerate(nodes):
        if node.op not in (Op.ADD, Op.MUL, Op.UNIT) or not node.varies or node.kind != "float":
            continue
        moving = {
            x: curves.get(x, SpelledActivation(x, _LINE)) for x in node.operands if nodes[x].varies
        }
        fixed = [x for x in node.operands if x not in moving]
        starts = {curve.start for curve in moving.values()}
        is_norm = node.op is Op.UNIT and node.detail.is_singular
        if len(starts) > 1 or is_norm or any(np.prod(nodes[x].shape) > 1 for x in fixed):
            continue
        known = {x: value.item() for x, value in interpreter.run({}, fixed).items()}
        xs: list[Any] = [moving[x].values if x in moving else known[x] for x in node.operands]
        with np.errstate(all="ignore"):
            values = node.detail.value(*xs) if node.op is Op.UNIT else _OPERATIONS[node.op](*xs)
        curves[index] = SpelledActivation(start := starts.pop(), values)
        if node.op is Op.UNIT or start in bent:
            bent[start] = index
    return (curves[end] for end in bent.values())
