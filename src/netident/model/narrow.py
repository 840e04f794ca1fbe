"""Running a program in float32, where only statistics of its values are wanted."""

from collections.abc import Sequence

import numpy as np

from netident.model import kernels
from netident.model.interpreter import Interpreter
from netident.model.program import Op, Program
from netident.model.protocol import Model
from netident.model.weights import Weight


def real_type(model: Model) -> type:
    """Float32 is twice as fast, but a float64 model may hold scales beyond its range."""
    return np.float64 if any(port.dtype == "float64" for port in model.inputs) else np.float32


class NarrowInterpreter(Interpreter):
    """Keeps real values in the given type."""

    def __init__(self, program: Program, dtype: type) -> None:
        super().__init__(program)
        self.dtype = dtype

    def widen(self, weight: Weight, block: np.ndarray) -> np.ndarray:
        return block.astype(self.dtype if block.dtype.kind not in "biu" else np.float64, copy=False)

    def times_matrix(self, left: np.ndarray, index: int, matrix: np.ndarray) -> np.ndarray:
        rows: np.ndarray = left.reshape(-1, len(matrix)).astype(self.dtype, copy=False)
        return (rows @ self.wide(index, matrix)).reshape(*left.shape[:-1], -1)

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if node.op is Op.CONV:
            x, kernel = (self.wide(*pair) for pair in zip(node.operands, operands, strict=True))
            value = kernels.convolve(x.astype(self.dtype, copy=False), kernel, node.detail)
        else:
            value = super().evaluate(index, operands)
        is_real = node.kind == "float" and index not in self.stored
        return value.astype(self.dtype, copy=False) if is_real else value
