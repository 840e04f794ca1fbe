"""A whole model at fixed shapes: a flat list of nodes over a small closed set of primitives."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from netident.model.weights import Weight
from netident.network.storage import FLOAT32, Precision

Shape: TypeAlias = tuple[int, ...]
Kind: TypeAlias = Literal["float", "int", "bool"]
"""What a tensor's entries can be. All of them are held as float64."""


class Op(StrEnum):
    """The primitives. Each is described by the `Builder` method that makes it."""

    INPUT = "input"
    WEIGHT = "weight"
    CONSTANT = "constant"

    RESHAPE = "reshape"
    TRANSPOSE = "transpose"
    BROADCAST = "broadcast"
    SLICE = "slice"
    TAKE = "take"
    WINDOWS = "windows"
    PAD = "pad"
    CONCAT = "concat"

    ADD = "add"
    MUL = "mul"
    MATMUL = "matmul"
    CONV = "conv"
    SUM = "sum"
    CUMSUM = "cumsum"
    WHERE = "where"
    LOOKUP = "lookup"
    ARGSORT = "argsort"

    UNIT = "unit"
    SOFTMAX = "softmax"
    MAX = "max"
    RANK = "rank"
    OPAQUE = "opaque"


VIEWS = frozenset({Op.RESHAPE, Op.TRANSPOSE, Op.BROADCAST, Op.SLICE, Op.TAKE, Op.WINDOWS})
"""Each entry of the result is an entry of the one operand."""
MOVES = VIEWS | {Op.PAD, Op.CONCAT}
UNITS = frozenset({Op.UNIT, Op.SOFTMAX, Op.MAX, Op.RANK, Op.OPAQUE})
"""The primitives that are not polynomial."""


class Node(NamedTuple):
    """One primitive.

    Attributes:
        operands: Indices of earlier nodes.
        detail: What else the primitive needs, such as a permutation or a `Weight`.
        name: Where it is in the user's model: a module's path, or an ONNX node's name.
        varies: Whether it depends on an input.
    """

    op: Op
    operands: tuple[int, ...]
    detail: Any
    shape: Shape
    kind: Kind
    name: str
    varies: bool


class Guard(NamedTuple):
    """The program is the model only at inputs where this node has this value."""

    node: int
    value: np.ndarray
    name: str


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes in running order.

    Attributes:
        inputs: The node of each input port.
        arithmetic: The coarsest type in which the deployed model computes.
        clips: The bounds of each node that is a clip. It is spelled with a ReLU for each bound.
    """

    nodes: tuple[Node, ...]
    inputs: Mapping[str, int]
    outputs: Mapping[str, int]
    guards: tuple[Guard, ...] = ()
    arithmetic: Precision = FLOAT32
    clips: Mapping[int, tuple[float, float]] = field(default_factory=dict)

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(node.detail for node in self.nodes if node.op is Op.WEIGHT)

    def with_weights(self, others: Mapping[Weight, Weight]) -> "Program":
        """With these weights, of the same shapes, in place of its own."""
        nodes = (
            x._replace(detail=others.get(x.detail, x.detail)) if x.op is Op.WEIGHT else x
            for x in self.nodes
        )
        return replace(self, nodes=tuple(nodes))

    def followed_by(self, other: "Program") -> "Program":
        """One that also runs the other, on inputs of its own, and returns the outputs of both."""
        nodes, places = list(self.nodes), list[int]()
        known = {x.detail: k for k, x in enumerate(nodes) if x.op is Op.WEIGHT}
        for node in other.nodes:
            if node.op is Op.WEIGHT and node.detail in known:
                places.append(known[node.detail])
            else:
                places.append(len(nodes))
                nodes.append(node._replace(operands=tuple(places[k] for k in node.operands)))
        return replace(
            self,
            nodes=tuple(nodes),
            inputs={**self.inputs, **{f"{x} again": places[k] for x, k in other.inputs.items()}},
            outputs={**self.outputs, **{f"{x} again": places[k] for x, k in other.outputs.items()}},
            guards=(*self.guards, *(x._replace(node=places[x.node]) for x in other.guards)),
        )

    def has_the_steps_of(self, other: "Program") -> bool:
        """Whether the two are the same node by node, with the same weights."""

        def is_same(x: Any, y: Any) -> bool:
            if isinstance(x, tuple) and isinstance(y, tuple):
                return len(x) == len(y) and all(map(is_same, x, y))
            if isinstance(x, np.ndarray) or isinstance(y, np.ndarray):
                return np.array_equal(x, y)
            return bool(x == y)

        def steps(program: Program) -> tuple[Any, ...]:
            nodes = (
                x._replace(detail=x.detail.label) if x.op is Op.OPAQUE else x for x in program.nodes
            )
            return *nodes, program.outputs, program.guards

        return is_same(steps(self), steps(other))

    def ancestors(self, ends: Iterable[int]) -> list[int]:
        """These nodes and all that they read, in running order."""
        needed = set(ends)
        for index in range(max(needed, default=-1), -1, -1):
            if index in needed:
                needed.update(self.nodes[index].operands)
        return sorted(needed)


def kind_of(dtype: Any) -> Kind:
    letter = np.dtype(dtype).kind
    return "bool" if letter == "b" else "int" if letter in "iu" else "float"
