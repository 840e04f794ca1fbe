"""Running a program in float64, with its weights widened one block at a time."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netident.arrays import Floats, row_batches
from netident.model import kernels
from netident.model.program import VIEWS, Node, Op, Program
from netident.model.protocol import Tensors
from netident.model.weights import Weight

_BLOCK = 1 << 18
"""Weights widened at once: 2 MB, which stays in the cache until it is multiplied."""
_NARROWEST_BLOCK = 128
"""Columns. With fewer, each product spends its time packing the other operand."""


class Interpreter:
    """Runs a program on several draws at once. Subclasses intercept weights and nodes."""

    def __init__(self, program: Program, multiply: kernels.Multiply = np.matmul) -> None:
        self.program, self.multiply = program, multiply
        self.stored = stored_views(program.nodes)

    def run(self, inputs: Tensors, wanted: Iterable[int]) -> dict[int, Floats]:
        """The values of the wanted nodes. Inputs and values have a first axis of draws."""
        nodes, wanted = self.program.nodes, set(wanted)
        order = self.program.ancestors(wanted)
        last_use = {operand: index for index in order for operand in nodes[index].operands}
        values: dict[int, np.ndarray] = {}
        with np.errstate(all="ignore"):
            for index in order:
                node = nodes[index]
                if node.op is Op.INPUT:
                    values[index] = np.asarray(inputs[node.detail]).astype(np.float64)
                    continue
                values[index] = self.evaluate(index, [values[x] for x in node.operands])
                for operand in set(node.operands) - wanted:
                    if last_use[operand] == index:
                        del values[operand]
            return {index: self.wide(index, values[index]) for index in wanted}

    def widen(self, weight: Weight, block: np.ndarray) -> Floats:
        """Some entries of a weight, as float64."""
        return block.astype(np.float64, copy=False)

    def wide(self, index: int, value: np.ndarray) -> Floats:
        return self.widen(self.stored[index], value) if index in self.stored else value

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        """One node. Views of a weight stay in its stored type, among the operands too."""
        node = self.program.nodes[index]
        if index in self.stored:
            return kernels.apply(node, operands)
        if node.op is Op.LOOKUP:
            rows = kernels.lookup(operands[0], self.wide(node.operands[1], operands[1]))
            return self.wide(node.operands[0], rows)
        if node.op is Op.MATMUL and operands[1].ndim == 3 and len(operands[1]) == 1:
            left = self.wide(node.operands[0], operands[0])
            return self.times_matrix(left, node.operands[1], operands[1][0])
        wide = [self.wide(*pair) for pair in zip(node.operands, operands, strict=True)]
        return kernels.apply(node, wide, self.multiply)

    def times_matrix(self, left: Floats, index: int, matrix: np.ndarray) -> Floats:
        """`left @ matrix`, where the matrix is the value of this node or a part of it."""
        height, width = matrix.shape
        rows = left.reshape(int(np.prod(left.shape[:-1])), height)
        result = np.empty((len(rows), width))
        # Many rows pay for a block that leaves the cache, and would be packed again for each.
        size = max(_BLOCK, height * max(_NARROWEST_BLOCK, min(4 * len(rows), 2048)))
        for block in row_batches(width, height, size):
            result[:, block] = self.multiply(rows, self.wide(index, matrix[:, block]))
        return result.reshape(*left.shape[:-1], width)


def stored_views(nodes: Sequence[Node]) -> dict[int, Weight]:
    """The nodes that only rearrange one weight."""
    found: dict[int, Weight] = {}
    for index, node in enumerate(nodes):
        if node.op is Op.WEIGHT:
            found[index] = node.detail
        elif node.op in VIEWS and node.operands[0] in found:
            found[index] = found[node.operands[0]]
    return found


def one_draw(inputs: Tensors) -> dict[str, np.ndarray]:
    return {name: np.asarray(value)[None] for name, value in inputs.items()}


def interpret(program: Program, inputs: Tensors) -> Mapping[str, Floats]:
    """The program's outputs at one input, in float64."""
    values = Interpreter(program).run(one_draw(inputs), program.outputs.values())
    return {name: values[index][0] for name, index in program.outputs.items()}
