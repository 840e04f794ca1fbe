"""What a program's structure says before it runs: which units are free, and of what degree."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.comparison.whole import gates
from netident.comparison.whole.defined import is_never_positive
from netident.model import Node, Op, Program
from netident.model.axes import channel_axes, weighted
from netident.model.functions import WHOLE_IN_16_BITS
from netident.model.program import MOVES, UNITS
from netident.model.ranges import Range, ranges

FEW_ROWS = 16
"""A table with no more rows than this is covered by looking each of them up."""
_FEW_BITS = 4
"""A function of this many mask entries meets all its cases in a few random masks."""
_MOST_SWITCHES = 6
"""A product of more zeros and ones than this is zero at nearly every random point."""
_MOST_GATES = 5
"""A shut sigmoid's free value is about 0.1, so a product of more is near float32's rounding."""
_MOST_GROWTH = 12
"""Terms of a higher degree than this can be negligible at one point and dominant near it."""
_STEPS_OF_A_NORM = frozenset({Op.ADD, Op.MUL, Op.SUM, Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST})


class Degree(NamedTuple):
    """Formal degrees, in the real inputs and the units' values.

    Attributes:
        growth: Counts bounded units as constants, and a normalised value as of degree one.
    """

    formal: int
    growth: int


class Outline:
    """
    Attributes:
        free: The units that get free values. The others are constant, or simple functions of masks.
        must_flip: The `any` and `all` of masks. They keep their values, so both must be seen.
        on_masks: The nodes that depend on masks alone, with the most entries behind one of theirs.
        token_rows: For each lookup by token id, the first and the last row that it can reach.
        gate_widths: For both ReLUs of each hard gate, the length of the gate's range.
        obstacles: Why random points say too little about this program.
    """

    def __init__(self, program: Program, given: Mapping[str, Range]) -> None:
        self.program, nodes = program, program.nodes
        self.channels, self.weighted = channel_axes(program), weighted(program)
        self.ranges = ranges(program, given)
        self.free: set[int] = set()
        self.must_flip: set[int] = set()
        self.on_masks: dict[int, int] = {}
        self.token_rows: dict[int, tuple[int, int]] = {}
        self.obstacles: list[str] = []
        self.varies: list[bool] = []
        self.degrees: list[Degree] = []
        self._switches: dict[int, int] = {}
        self._vocabularies = {int((high - low).max(initial=0)) for low, high in given.values()}
        self._gates = gates.hard_gates(program)
        self.gate_widths = {
            bend: program.clips[gate][1] for gate, bends in self._gates.items() for bend in bends
        }
        for index, node in enumerate(nodes):
            self.varies.append(self._varies(index, node))
            if self.varies[index]:
                self._classify(index, node)
            self.degrees.append(self._degree(index, node))

    @cached_property
    def has_long_products(self) -> bool:
        return gates.longest_product(self.program, self.free, self._gates) > _MOST_GATES

    @cached_property
    def explosive(self) -> set[int]:
        """The free units that can be huge at ordinary inputs, and so can have tiny weights.

        ELU's exponential cannot, nor can a power that divides what it was computed from.
        """
        nodes = self.program.nodes
        norms = {
            power
            for node in nodes
            if node.op is Op.MUL and all(self.varies[x] for x in node.operands)
            for factor, other in (node.operands, node.operands[::-1])
            if (power := self._normaliser(factor)) is not None
            and self._sources(other) <= self._sources(nodes[power].operands[0])
        }
        functions = {k: nodes[k].detail for k in self.free - norms if nodes[k].op is Op.UNIT}
        return {
            index
            for index, own in functions.items()
            if not 0 <= (own.homogeneity or 0) <= 1
            or (own.name == "exp" and not is_never_positive(self.program, nodes[index].operands[0]))
        }

    def _sources(self, index: int) -> set[int]:
        """The nearest nodes that it is made from by the steps of a norm, none of which selects."""
        found, stack, ends = {index}, [index], set()
        while stack:
            node = self.program.nodes[current := stack.pop()]
            is_root = node.op is Op.UNIT and (node.detail.homogeneity or 0) > 0
            if node.op in _STEPS_OF_A_NORM or is_root:
                new = {x for x in node.operands if self.varies[x]} - found
                found |= new
                stack += new
            else:
                ends.add(current)
        return ends

    def _varies(self, index: int, node: Node) -> bool:
        if not node.varies or not math.prod(node.shape):
            return False
        if index in self.ranges and np.array_equal(*self.ranges[index]):
            return False
        return node.op is Op.INPUT or any(self.varies[x] for x in node.operands)

    def _classify(self, index: int, node: Node) -> None:
        moving = [x for x in node.operands if self.varies[x]]
        if node.op is Op.INPUT:
            if index in self.ranges and np.ptp(self.ranges[index], axis=0).max() <= 1:
                self.on_masks[index] = self._switches[index] = 1
            return
        is_plain = not self.weighted[index] and all(x in self.on_masks for x in moving)
        if is_plain:
            self.on_masks[index] = self._bits(node, moving)
        if node.op in UNITS and not self._is_linear(node):
            if is_plain and self._is_any_or_all(node) and self.on_masks[index] > _FEW_BITS:
                self.must_flip.add(index)
                self.on_masks[index] = 1
            elif not is_plain or self.on_masks[index] > _FEW_BITS:
                self.free.add(index)
                self.on_masks.pop(index, None)
        if node.op is Op.LOOKUP and not self.varies[node.operands[0]] and node.kind == "float":
            low, high = self.ranges.get(node.operands[1], (np.zeros(1), np.zeros(1)))
            width = int(np.nan_to_num(high.max() - low.min(), posinf=0))
            if (
                width >= FEW_ROWS
                and width in self._vocabularies
                and self._is_input(node.operands[1])
            ):
                self.token_rows[index] = int(low.min()), int(high.max())
        self._count_switches(index, node, moving)

    def _is_input(self, index: int) -> bool:
        """Whether it is an input, moved or shifted by a constant."""
        node = self.program.nodes[index]
        moving = [x for x in node.operands if self.varies[x]]
        if node.op is Op.WHERE and not self.varies[node.operands[0]]:
            return all(map(self._is_input, moving))
        is_shift = node.op is Op.ADD and len(moving) == 1
        if node.op in MOVES or is_shift:
            return all(map(self._is_input, moving))
        return node.op is Op.INPUT

    def _bits(self, node: Node, moving: list[int]) -> int:
        counts, shape = [self.on_masks[x] for x in set(moving)], self.program.nodes[moving[0]].shape
        if node.op in MOVES or node.op is Op.UNIT:
            return max(counts)
        if node.op in (Op.ADD, Op.MUL, Op.WHERE):
            return sum(counts)
        if node.op in (Op.SUM, Op.MAX):
            return counts[0] * math.prod(shape) // math.prod(node.shape)
        return sum(counts) * math.prod(shape)

    def _is_linear(self, node: Node) -> bool:
        if node.op is not Op.UNIT or node.operands[0] not in self.ranges:
            return False
        low, high = self.ranges[node.operands[0]]
        if limit := WHOLE_IN_16_BITS.get(node.detail.name.removeprefix("to ")):
            return bool(np.maximum(-low, high).max() <= limit)
        return node.detail.name == "relu" and bool(((low >= 0) | (high <= 0)).all())

    def _is_any_or_all(self, node: Node) -> bool:
        """Whether it tests for one end of its argument's range."""
        if node.op is Op.MAX:
            return self.on_masks.get(node.operands[0], math.inf) <= _FEW_BITS
        if node.op is not Op.UNIT or not node.detail.is_test or node.operands[0] not in self.ranges:
            return False
        low, high = self.ranges[node.operands[0]]
        return bool(((low > -1) | (high <= 1 - (node.detail.name == "zero"))).all())

    def _count_switches(self, index: int, node: Node, moving: list[int]) -> None:
        if node.op is Op.UNIT and node.detail.is_test:
            self._switches[index] = 1
        elif all(x in self._switches for x in moving):
            self._switches[index] = _combine(
                node, [self._switches.get(x, 0) for x in node.operands]
            )
            if self._switches[index] > _MOST_SWITCHES:
                self.obstacles.append(f"{node.name} multiplies a long chain of conditions")

    def _degree(self, index: int, node: Node) -> Degree:
        if not self.varies[index] or index in self._switches or index in self.on_masks:
            return Degree(0, 0)
        if index in self.free:
            # A state-space model multiplies by a decay, an exponential below one, at every step.
            is_decay = node.op is Op.UNIT and node.detail.name == "exp"
            is_bounded = is_decay or node.op is Op.SOFTMAX or gates.is_bounded(node)
            return Degree(1, 0 if is_bounded or _is_normaliser(node) else 1)
        if node.op is Op.INPUT or index in self.token_rows:
            return Degree(1, 1)
        given = [self.degrees[x] for x in node.operands]
        if node.op is Op.LOOKUP:
            return given[0]
        formal, growth = (_combine(node, each) for each in zip(*given, strict=True))
        if index in self._gates and self.free.issuperset(self._gates[index]):
            growth = 0
        if node.op is Op.MUL and any(self._normaliser(x) is not None for x in node.operands):
            growth = min(growth, 1)
        if growth > _MOST_GROWTH >= max(x.growth for x in given):
            self.obstacles.append(f"{node.name} computes a polynomial of degree {growth}")
        return Degree(formal, growth)

    def _normaliser(self, index: int) -> int | None:
        """The negative power of which this node is a multiple, if it is one."""
        node = self.program.nodes[index]
        moving = [x for x in node.operands if self.varies[x]]
        if len(moving) == 1 and (node.op in MOVES or node.op is Op.MUL):
            return self._normaliser(moving[0])
        return index if index in self.free and _is_normaliser(node) else None


def _is_normaliser(node: Node) -> bool:
    return node.op is Op.UNIT and (node.detail.homogeneity or 0) < 0


def _combine(node: Node, degrees: "list[int] | tuple[int, ...]") -> int:
    if node.op is Op.WHERE:
        return degrees[0] + max(degrees[1:])
    return sum(degrees) if node.op in (Op.MUL, Op.MATMUL, Op.CONV) else max(degrees)
