"""Recording nodes: sources, sharing of repeated work, known values, and the finished program."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from netident.arrays import Floats
from netident.errors import TooLargeError
from netident.model import kernels
from netident.model.program import Guard, Kind, Node, Op, Program, Shape, kind_of
from netident.model.protocol import Tensors
from netident.model.weights import Weight
from netident.network.rounding import declared_precision
from netident.network.storage import FLOAT32, FLOAT64, PRECISIONS, Precision

if TYPE_CHECKING:
    from netident.model.builder import Builder

MAX_NODES = 1 << 20
"""Loops and functions are unrolled, so a small file could otherwise ask for any number."""
MAX_ENTRIES = 1 << 31
"""Of one tensor that is computed: 16 GiB in float64."""

Operand: TypeAlias = "Value | np.ndarray | np.generic | float"
"""Arrays and numbers become constants."""


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the program being built. It never changes. `+ - * / @` make new ones."""

    builder: Builder
    index: int

    __array_ufunc__ = None  # So that `array * value` comes here.

    @property
    def node(self) -> Node:
        return self.builder.nodes[self.index]

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def kind(self) -> Kind:
        return self.node.kind

    @property
    def varies(self) -> bool:
        return self.node.varies

    @property
    def operands(self) -> list[Value]:
        return [Value(self.builder, index) for index in self.node.operands]

    def __add__(self, other: Operand) -> Value:
        return self.builder.add(self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.builder.mul(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self * -1

    def __sub__(self, other: Operand) -> Value:
        return self + -self.builder.value(other)

    def __rsub__(self, other: Operand) -> Value:
        return -self + other

    def __truediv__(self, other: Operand) -> Value:
        return self.builder.div(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return self.builder.div(other, self)

    def __matmul__(self, other: Operand) -> Value:
        return self.builder.matmul(self, other)


class Recorder:
    """The part of `Builder` that keeps the nodes.

    Attributes:
        name: Given to each new node. A front end sets it as it goes.
        clips: For each node that is a clip, its argument and bounds, so that two clips combine.
    """

    def __init__(self, example: Tensors | None = None) -> None:
        """
        Args:
            example: The inputs being lowered, which `guard` needs if it is not told a value.
        """
        self.nodes: list[Node] = []
        self.name = ""
        self.clips: dict[int, tuple[Value, float, float]] = {}
        self._example = example or {}
        self._guards: list[Guard] = []
        self.arithmetic = FLOAT64
        self._shared: dict[Hashable, int] = {}
        self._values: dict[int, np.ndarray] = {}

    def emit(
        self, op: Op, operands: Sequence[Value], detail: Any, shape: Sequence[int], kind: Kind
    ) -> Value:
        """A new node, or an earlier one that is the same."""
        indices, shape = tuple(x.index for x in operands), tuple(map(int, shape))
        key = op, indices, _hashable(detail), shape, kind
        if key not in self._shared:
            if len(self.nodes) >= MAX_NODES or math.prod(shape) > MAX_ENTRIES:
                raise TooLargeError(
                    f"{self.name} is past the limits of {MAX_NODES:,} operations and "
                    f"{MAX_ENTRIES:,} entries in one tensor."
                )
            varies = op is Op.INPUT or any(x.varies for x in operands)
            self._shared[key] = len(self.nodes)
            self.nodes.append(Node(op, indices, detail, shape, kind, self.name, varies))
        return Value(cast("Builder", self), self._shared[key])

    def input(self, name: str, shape: Sequence[int], dtype: Any) -> Value:
        self.computes_in(dtype)
        return self.emit(Op.INPUT, [], name, shape, _kind(dtype))

    def weight(self, weight: Weight) -> Value:
        numbers = weight.read()
        self.computes_in(numbers.dtype)
        return self.emit(Op.WEIGHT, [], weight, weight.shape, kind_of(numbers.dtype))

    def constant(self, numbers: Any) -> Value:
        """Numbers that are part of the code. Give reals in the type that they were rounded to."""
        array = np.asarray(numbers)
        wide, precision = array.astype(np.float64), declared_precision(array) or FLOAT32
        with np.errstate(invalid="ignore"):
            is_rounded = precision is not FLOAT32 and bool((wide * 8 % 1 > 0).any())
        if not is_rounded:  # Eighths, such as 0.5 and 6, are taken as meant.
            return self.emit(Op.CONSTANT, [], wide, array.shape, kind_of(array.dtype))
        key = "rounded", _hashable(wide), precision
        if key not in self._shared:
            self._shared[key] = self.weight(Weight.of(self.name, array, precision)).index
        return Value(cast("Builder", self), self._shared[key])

    def value(self, x: Operand) -> Value:
        return x if isinstance(x, Value) else self.constant(x)

    def computes_in(self, dtype: Any) -> None:
        """Note a type that the deployed model computes in. The program itself never rounds."""
        own = PRECISIONS.get(_type_name(dtype), FLOAT64)
        self.arithmetic = Precision.coarsest(self.arithmetic, own)

    def known(self, x: Operand) -> Floats | None:
        """The numbers of a value that depends on no input."""
        x = self.value(x)
        return None if x.varies else self.at_example(x)

    def scalar(self, x: Operand) -> float | None:
        """The one number of a value that depends on no input."""
        x = self.value(x)
        return None if x.varies or np.prod(x.shape) != 1 else self.at_example(x).item()

    def at_example(self, x: Value) -> Floats:
        """The numbers at the inputs being lowered. Only a guard may let them steer anything."""
        missing, stack = set(), [x.index]
        while stack:
            if (index := stack.pop()) not in missing and index not in self._values:
                missing.add(index)
                stack.extend(self.nodes[index].operands)
        with np.errstate(all="ignore"):
            for index in sorted(missing):
                node = self.nodes[index]
                if node.op is Op.INPUT:
                    found = np.asarray(self._example[node.detail])[None]
                else:
                    found = kernels.apply(node, [self._values[i] for i in node.operands])
                self._values[index] = found.astype(np.float64, copy=False)
        return self._values[x.index][0, ...]

    def guard(self, x: Operand, outcome: Any = None) -> Floats:
        """Read a value that steers the code or sets a shape, and record that it was read.

        Args:
            outcome: Its numbers, if the front end has them. Otherwise they are computed.
        """
        x = self.value(x)
        found = self.at_example(x) if outcome is None else np.asarray(outcome).astype(np.float64)
        if x.varies and all(guard.node != x.index for guard in self._guards):
            self._guards.append(Guard(x.index, found.reshape(x.shape), self.name))
        return found

    def finish(self, outputs: Mapping[str, Operand]) -> Program:
        """The program, without the nodes that no output and no guard reads."""
        ends = {name: self.value(x).index for name, x in outputs.items()}
        inputs = {x.detail: index for index, x in enumerate(self.nodes) if x.op is Op.INPUT}
        whole = Program(tuple(self.nodes), inputs, ends)
        kept = whole.ancestors([*inputs.values(), *ends.values(), *(x.node for x in self._guards)])
        new = {old: index for index, old in enumerate(kept)}
        nodes = (self.nodes[index] for index in kept)
        return Program(
            tuple(x._replace(operands=tuple(new[i] for i in x.operands)) for x in nodes),
            {name: new[index] for name, index in inputs.items()},
            {name: new[index] for name, index in ends.items()},
            tuple(guard._replace(node=new[guard.node]) for guard in self._guards),
            self.arithmetic,
            {new[index]: clip[1:] for index, clip in self.clips.items() if index in new},
        )


@cache  # NumPy takes as long to spell a type as we do to record a node.
def _type_name(dtype: Any) -> str:
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def _kind(dtype: Any) -> Kind:
    name = _type_name(dtype)
    return "float" if "float" in name else kind_of(name)


def _hashable(detail: Any) -> Hashable:
    if isinstance(detail, np.ndarray):
        return detail.shape, detail.tobytes()
    return tuple(map(_hashable, detail)) if isinstance(detail, tuple) else detail
