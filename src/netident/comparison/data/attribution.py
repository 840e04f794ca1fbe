"""Which layers the gap between two models comes from.

Both programs run on the same input, and their tensors are paired by value, so names and formats do
not matter. A then runs again with each paired tensor replaced by B's. What A computes for a tensor
differs from its replacement by the error of that layer alone, and the gradient carries that error
to the output. To first order, these effects add up to the gap.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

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
"""Attention masks add at least this much to far smaller scores, and make them all look alike."""
_NOISE = 1e-12
"""A relative error below this is our own float64 arithmetic."""
_FIRST_ORDER = (0.5, 2.0)
"""What the effects must add up to, as a share of the gap, for the gradient to be believed."""


def _is_unmasked(values: Floats) -> Bools:
    """Raw measurements can be as large as a mask, but then all of them are."""
    sizes = np.abs(values)
    return sizes < _MASKED * max(0.5, sizes.min(initial=np.inf, where=sizes > 0))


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
            self.samples[index] = np.where(_is_unmasked(some), some, 0.0)
        return value

    def sample(self, inputs: Tensors, end: int) -> tuple[dict[int, Floats], Floats]:
        """The samples, and the whole of the last node."""
        for name, index in self.program.inputs.items():
            self.note(index, inputs[name])
        return self.samples, self.run(inputs, [end])[end]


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
    ours, output = _Sampling(a, [*_layer_outputs(a, end), end]).sample(inputs[0], end)
    theirs, _ = _Sampling(b, [*_real_values(b, other_end), other_end]).sample(inputs[1], other_end)
    pairs = _partners(programs, ours, theirs, set(_layer_outputs(b, other_end)))
    pairs = {k: x for k, x in _after_rounding(b, pairs, ours, theirs).items() if x != other_end}
    pairs[end] = other_end
    found = Interpreter(b).run(inputs[1], pairs.values())
    gap = found[other_end].ravel() - output.ravel()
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
        is_plain = _is_unmasked(value)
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


def _is_near(ours: Floats, theirs: Floats) -> bool:
    return bool(np.linalg.norm(ours - theirs) < _FARTHEST * np.linalg.norm(ours - ours.mean()))


def _partners(
    programs: Sequence[Program],
    ours: Mapping[int, Floats],
    theirs: Mapping[int, Floats],
    their_outputs: Collection[int],
) -> dict[int, int]:
    """Tensors of one size that are each other's nearest. Of equal ones, the first.

    The outputs of two layers of one name and kind come before all others, since a layer that does
    little, such as a norm, may be nearer to its own input than to its partner.
    """
    from scipy.spatial.distance import cdist

    groups: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, samples in enumerate((ours, theirs)):
        for index in sorted(samples):
            groups[math.prod(programs[side].nodes[index].shape)][side].append(index)
    pairs: dict[int, int] = {}
    for mine, yours in (group for group in groups.values() if all(group)):
        distances = cdist([ours[k] for k in mine], [theirs[k] for k in yours])
        labels = (
            np.array([f"{x.nodes[k].op} {x.nodes[k].name}" for k in own])
            for x, own in zip(programs, (mine, yours), strict=True)
        )
        namesakes = np.equal.outer(*labels) & [k in their_outputs for k in yours]
        for candidates in (np.where(namesakes, distances, np.inf), distances):
            taken = set(pairs.values())
            for row, column in enumerate(candidates.argmin(axis=1)):
                x, y, rivals = mine[row], yours[column], candidates[:, column]
                is_mutual = rivals.argmin() == row and rivals[row] < np.inf
                if is_mutual and y not in taken and _is_near(ours[x], theirs[y]):
                    pairs.setdefault(x, y)
    return pairs


def _after_rounding(
    program: Program,
    pairs: Mapping[int, int],
    ours: Mapping[int, Floats],
    theirs: Mapping[int, Floats],
) -> dict[int, int]:
    """A tensor that is only quantised next stands for its rounded self, so that a layer answers
    for its own rounding. Where saturation replaces a ReLU, the ReLU has that partner already.
    """
    nodes, readers = program.nodes, defaultdict(list)
    for index, node in enumerate(nodes):
        for operand in node.operands:
            readers[operand].append(index)

    def rounded(index: int) -> int | None:
        path = [index]
        while len(readers[path[-1]]) == 1 and (len(path) < 4 or nodes[path[-1]].op is not Op.MUL):
            path.append(readers[path[-1]][0])
            if len(path) == 3 and not is_quantiser(nodes[path[-1]]):
                return None
        # Scale, round, move to the zero point and back, and scale again.
        is_chain = len(path) > 3 and all(nodes[k].op in (Op.ADD, Op.RESHAPE) for k in path[3:-1])
        return path[-1] if is_chain and nodes[path[-1]].op is Op.MUL else None

    found, taken = {}, set(pairs.values())
    for mine, yours in pairs.items():
        if (later := rounded(yours)) is None or later not in theirs:
            found[mine] = yours
        elif later not in taken and _is_near(ours[mine], theirs[later]):
            found[mine] = later
    return found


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
