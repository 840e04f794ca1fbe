"""Which layers the gap between two models comes from.

Both programs run on the same input, and their tensors are paired by value, so names and formats do
not matter. A then runs again with each paired tensor replaced by B's. What A computes for a tensor
differs from its replacement by the error of that layer alone, and the gradient carries that error
to the output. To first order, these effects add up to the gap.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netident.arrays import Bools, Floats
from netident.comparison.data.result import LayerError
from netident.model import Interpreter, Op, Program, Tensors
from netident.model.gradients import gradient
from netident.model.quantisation import is_quantiser

_SAMPLED = 2048
"""Entries of a tensor by which it is paired. Distances are then known to about 2%."""
_FARTHEST = 0.5
"""From its partner, as a share of a tensor's spread. Unrelated tensors are at about 1.4."""
_MASKED = 1e4
"""Attention masks add at least this much, and would make all scores look alike."""
_NOISE = 1e-12
"""A relative error below this is our own float64 arithmetic."""
_FIRST_ORDER = (0.5, 2.0)
"""What the effects must add up to, as a share of the gap, for the gradient to be believed."""


class _Sampling(Interpreter):
    """Keeps the same few entries of each of these nodes."""

    def __init__(self, program: Program, nodes: Iterable[int]) -> None:
        super().__init__(program)
        self._wanted = set(nodes)
        self.samples: dict[int, Floats] = {}

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self.note(index, super().evaluate(index, operands))

    def note(self, index: int, value: np.ndarray) -> np.ndarray:
        if index in self._wanted:
            random = np.random.default_rng(0).integers(value.size, size=_SAMPLED)
            some = value.flat[random if value.size > _SAMPLED else slice(None)].astype(np.float64)
            self.samples[index] = np.where(np.abs(some) < _MASKED * self._unit(some), some, 0.0)
        return value

    @staticmethod
    def _unit(some: Floats) -> float:
        """Raw measurements can be as large as a mask, but then all of them are."""
        return max(0.5, float(np.abs(some).min(initial=np.inf, where=np.abs(some) > 0)))

    def sample(self, inputs: Tensors, end: int) -> dict[int, Floats]:
        for name, index in self.program.inputs.items():
            self.note(index, inputs[name])
        self.run(inputs, [end])
        return self.samples


class _Replacing(Interpreter):
    """Goes on with the given values, and keeps how far they are from its own."""

    def __init__(self, program: Program, given: Mapping[int, Floats]) -> None:
        super().__init__(program)
        self._given = given
        self.errors: dict[int, Floats] = {}
        self.values: dict[int, np.ndarray] = {}

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        return self._kept(index, super().evaluate(index, operands))

    def _kept(self, index: int, value: np.ndarray) -> np.ndarray:
        if index in self._given:
            theirs = self._given[index].reshape(value.shape)
            is_usable = np.isfinite(theirs) & np.isfinite(value)
            self.errors[index] = np.where(is_usable, theirs - value, 0.0)
            value = np.where(is_usable, theirs, value)
        self.values[index] = value
        return value

    def replay(self, inputs: Tensors, end: int) -> None:
        places = self.program.inputs.items()
        self.run({name: self._kept(k, inputs[name].astype(float)) for name, k in places}, [end])


@np.errstate(all="ignore")
def attribute(
    programs: tuple[Program, Program],
    inputs: tuple[Tensors, Tensors],
    ends: tuple[int, int],
    skipped: Bools | None = None,
) -> list[LayerError]:
    """
    Args:
        inputs: Of each program, with a first axis of draws.
        ends: The output nodes whose gap is to be explained.
        skipped: The entries of that output which do not count.
    """
    (a, b), (end, other_end) = programs, ends
    ours = _Sampling(a, [*_layer_outputs(a, end), end]).sample(inputs[0], end)
    theirs = _Sampling(b, [*_settled_values(b, other_end), other_end]).sample(inputs[1], other_end)
    pairs = {k: x for k, x in _partners(programs, ours, theirs).items() if x != other_end}
    pairs[end] = other_end
    found = Interpreter(b).run(inputs[1], pairs.values())
    gap = found[other_end].ravel() - Interpreter(a).run(inputs[0], [end])[end].ravel()
    gap[~np.isfinite(gap)] = 0.0
    if skipped is not None:
        gap[skipped.ravel()] = 0.0
    run = _Replacing(a, {k: found[x] for k, x in pairs.items()})
    run.replay(inputs[0], end)

    effects = dict.fromkeys(run.errors, 0.0)

    def note_effect(index: int, slope: Floats) -> None:
        if index in effects:
            effects[index] = float((slope * run.errors[index]).sum() / (gap @ gap))

    gradient(run, run.values, end, gap.reshape(run.values[end].shape), note_effect)
    is_believed = _FIRST_ORDER[0] < sum(effects.values()) < _FIRST_ORDER[1]
    total = sum(map(abs, effects.values()))
    squares: dict[tuple[str, str], float] = defaultdict(float)
    shares: dict[tuple[str, str], float] = defaultdict(float)
    for index, errors in run.errors.items():
        value = run.values[index]
        is_plain = np.abs(value) < _MASKED * _Sampling._unit(value)
        sizes = (np.linalg.norm(x[is_plain]) for x in (value, value - errors))
        if (error := float(np.linalg.norm(errors[is_plain]) / max(sizes))) > _NOISE:
            names = _layer_name(a, index, pairs), _layer_name(b, pairs[index], set(pairs.values()))
            squares[names] += error**2
            shares[names] += effects[index] / total if is_believed else 0.0
    layers = [
        LayerError(*names, math.sqrt(square), shares[names] if is_believed else None)
        for names, square in squares.items()
    ]
    return sorted(layers, key=lambda x: -(x.error if x.share is None else abs(x.share)))


def _real_values(program: Program, end: int) -> dict[int, list[int]]:
    """The real tensors on the way to `end` that depend on the input, each with its readers."""
    nodes = program.nodes
    order = program.ancestors([end])
    readers: dict[int, list[int]] = {
        k: [] for k in order if nodes[k].varies and nodes[k].kind == "float"
    }
    for index in order:
        for operand in readers.keys() & set(nodes[index].operands):
            readers[operand].append(index)
    return readers


def _layer_outputs(program: Program, end: int) -> list[int]:
    """Tensors that leave the node or module that made them."""
    nodes = program.nodes
    return [
        index
        for index, readers in _real_values(program, end).items()
        if nodes[index].op is Op.INPUT or any(nodes[k].name != nodes[index].name for k in readers)
    ]


def _settled_values(program: Program, end: int) -> list[int]:
    """All but those that are only quantised next, so that a layer answers for its own rounding."""
    nodes, values = program.nodes, _real_values(program, end)

    def only_quantised(index: int) -> bool:
        scaled = [k for k in values[index] if nodes[k].op is Op.MUL and k in values]
        rounded = [is_quantiser(nodes[x]) for k in scaled for x in values[k]]
        return len(scaled) == len(values[index]) and bool(rounded) and all(rounded)

    return [index for index in values if not only_quantised(index)]


def _partners(
    programs: Sequence[Program], ours: Mapping[int, Floats], theirs: Mapping[int, Floats]
) -> dict[int, int]:
    """Tensors of one size that are each other's nearest. Of equal ones, the first."""
    from scipy.spatial.distance import cdist

    groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, samples in enumerate((ours, theirs)):
        for index in sorted(samples):
            groups[math.prod(programs[side].nodes[index].shape)][side].append(index)
    pairs = {}
    for mine, yours in (group for group in groups.values() if all(group)):
        x, y = np.array([ours[k] for k in mine]), np.array([theirs[k] for k in yours])
        distances, spreads = cdist(x, y), x.std(axis=1) * math.sqrt(x.shape[1])
        for row, column in enumerate(distances.argmin(axis=1)):
            is_mutual = distances[:, column].argmin() == row
            if is_mutual and distances[row, column] < _FARTHEST * spreads[row]:
                pairs[mine[row]] = yours[column]
    return pairs


def _layer_name(program: Program, index: int, paired: Iterable[int]) -> str:
    """Of the layers with weights since the last paired tensors, or else of the node itself."""
    nodes, seen, waiting, products = program.nodes, set(paired), [index], []
    if nodes[index].op is Op.INPUT:
        return str(nodes[index].detail)
    while waiting:
        node = nodes[own := waiting.pop()]
        is_product = node.op in (Op.MATMUL, Op.CONV, Op.LOOKUP)
        if is_product and not all(nodes[k].varies for k in node.operands):
            products.append(own)
        waiting += [k for k in node.operands if nodes[k].varies and k not in seen]
        seen.update(node.operands)
    ends = (min(products), max(products)) if products else (index,)
    return " to ".join(dict.fromkeys(nodes[k].name or "the top level" for k in ends))
