"""What a program's tensors hold at every input: which entries are fixed, and which go together."""

from collections.abc import Iterable, Sequence

import numpy as np

from netident.arrays import Floats
from netident.model import Interpreter, Op, Program, Tensors, kernels
from netident.model.interpreter import one_draw

DRAWS = 3
"""Two draws would settle a ratio and test it once. The third guards against a chance match."""

_UNKNOWN = np.float64("nan")
_MAY_RESOLVE = frozenset({Op.MUL, Op.MATMUL, Op.CONV, Op.WHERE, Op.PAD, Op.CONCAT, Op.LOOKUP})
"""These can make a known entry although an operand is wholly unknown."""


def fixed_values(program: Program, inputs: Tensors, wanted: Iterable[int]) -> dict[int, Floats]:
    """The wanted nodes, with NaN at each entry that may depend on the input.

    An entry is fixed only where the structure shows it, as after a zero weight. A ReLU that
    merely never fires is not.
    """
    unknown = {name: np.broadcast_to(_UNKNOWN, x.shape) for name, x in one_draw(inputs).items()}
    return _PartialEvaluation(program).run(unknown, wanted)


def generic_values(
    program: Program, inputs: Tensors, wanted: Iterable[int], rng: np.random.Generator
) -> dict[int, Floats]:
    """The wanted nodes in several draws, such that only true duplicates are proportional."""
    drawn = {}
    for name, x in inputs.items():
        drawn[name] = np.broadcast_to(x, (DRAWS, *np.shape(x))).astype(np.float64)
        if program.nodes[program.inputs[name]].kind == "float":
            drawn[name] = _jittered(drawn[name], rng)
    return _GenericRun(program, rng).run(drawn, wanted)


def _jittered(x: Floats, rng: np.random.Generator) -> Floats:
    return x + (np.std(x) or 1.0) * rng.normal(size=(DRAWS, *x.shape[1:]))


class _GenericRun(Interpreter):
    """ReLU gets a random slope on each side, which keeps its scale symmetry and nothing else.

    Otherwise any two channels that happen not to fire would look alike.
    """

    def __init__(self, program: Program, rng: np.random.Generator) -> None:
        super().__init__(program)
        self._rng = rng

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if node.varies and node.kind == "float":
            if node.op is Op.UNIT and node.detail.name == "relu":
                slopes = self._rng.uniform((0.1, 0.8), (0.3, 1.2), (DRAWS, 2)).T
                left, right = (kernels.aligned(x, len(node.shape)) for x in slopes)
                return np.where(operands[0] > 0, right, left) * operands[0]
            if node.op is Op.LOOKUP and not self.program.nodes[node.operands[0]].varies:
                return _jittered(super().evaluate(index, operands), self._rng)
        return super().evaluate(index, operands)


class _PartialEvaluation(Interpreter):
    """Arithmetic in which NaN is any real number, so that zero times it is zero."""

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if not node.varies:
            return super().evaluate(index, operands)
        unknown = np.broadcast_to(_UNKNOWN, (1, *node.shape))
        if node.op in (Op.OPAQUE, Op.RANK, Op.ARGSORT):
            return unknown
        if node.op not in _MAY_RESOLVE and any(map(_is_unknown, operands)):
            return unknown
        if node.op in (Op.MATMUL, Op.CONV):
            value = self._product(index, operands)
        elif node.op is Op.LOOKUP:
            value = self._lookup(index, operands)
        else:
            value = self._entrywise(index, operands)
        return unknown if np.isnan(value).all() else np.broadcast_to(value, unknown.shape)

    def _entrywise(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        xs = [self.wide(*pair) for pair in zip(node.operands, operands, strict=True)]
        if node.op is Op.MUL:
            x, y = (kernels.aligned(_compact(x), len(node.shape)) for x in xs)
            return np.where((x == 0) | (y == 0), 0.0, x * y)
        value = kernels.apply(node, xs)
        if node.op is Op.WHERE:
            test, x, y = (kernels.aligned(x, len(node.shape)) for x in xs)
            return np.where(np.isnan(test) & (x != y), _UNKNOWN, value)
        # A comparison would turn NaN into "no".
        return np.where(np.isnan(xs[0]), _UNKNOWN, value) if node.op is Op.UNIT else value

    def _lookup(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        """Whichever row is looked up, a column that is the same in all of them is known."""
        table = operands[0][0]
        is_same = (table[:: max(1, len(table) // 8)] == table[0]).all(axis=0)
        if is_same.any():
            is_same = (table == table[0]).all(axis=0)
        return np.where(is_same, table[0].astype(np.float64), _UNKNOWN)

    def _product(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        nodes, node = self.program.nodes, self.program.nodes[index]
        x, y = operands
        if self._sums_to_one(node.operands[0]) and node.op is Op.MATMUL:
            # Any weighted mean of equal rows is that row.
            first = y[..., :1, :].astype(np.float64)
            mean = np.where((y == first).all(axis=-2, keepdims=True), first, _UNKNOWN)
            return kernels.aligned(mean, len(node.shape))
        if not nodes[node.operands[1]].varies and _is_unknown(x):
            taps = tuple(range(2, y.ndim))
            if node.op is Op.CONV:
                is_read = (y != 0).any(axis=taps).reshape(1, 1, -1, *(1,) * (len(taps) - 1))
            else:
                is_read = kernels.aligned((y != 0).any(axis=-2, keepdims=True), len(node.shape))
            return np.where(is_read, _UNKNOWN, 0.0)
        xs = [self.wide(*pair) for pair in zip(node.operands, operands, strict=True)]
        is_open = [np.isnan(each) for each in xs]
        reached = np.zeros((1, *node.shape), dtype=bool)
        for side in (0, 1):
            if is_open[side].any():
                marks = [is_open[k] if k == side else xs[k] != 0 for k in (0, 1)]
                reached |= kernels.apply(node, [each.astype(np.float32) for each in marks]) > 0
        if reached.all():
            return np.full(1, _UNKNOWN)
        known = [np.where(mask, 0.0, each) for mask, each in zip(is_open, xs, strict=True)]
        return np.where(reached, _UNKNOWN, kernels.apply(node, known))

    def _sums_to_one(self, index: int) -> bool:
        """Whether a node's last axis is that of a softmax."""
        nodes, node = self.program.nodes, self.program.nodes[index]
        while node.op in (Op.RESHAPE, Op.BROADCAST):
            if nodes[node.operands[0]].shape[-1:] != node.shape[-1:]:
                return False
            node = nodes[node.operands[0]]
        return node.op is Op.SOFTMAX and not node.detail


def _compact(x: np.ndarray) -> np.ndarray:
    """With one entry along each axis that only repeats it."""
    return x[tuple(slice(None) if step else slice(1) for step in x.strides)]


def _is_unknown(x: np.ndarray) -> bool:
    return (
        x.size > 0 and x.dtype == np.float64 and np.isnan(x.flat[0]) and np.isnan(_compact(x)).all()
    )
