"""A program's dense and convolutional layers, and changes to their stored weights and biases."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netident.arrays import Floats, Ints
from netident.model import Interpreter, Op, Program, Weight, kernels
from netident.model.interpreter import stored_views

_BIAS_RTOL = 1e-9
"""A bias must make the wanted shift up to float64 noise, with room for what BatchNorm cancels."""


@dataclass(frozen=True)
class Linear:
    """A product of a computed tensor and one that depends on no input.

    Attributes:
        source: The node of the computed tensor, whose `source_axis` is summed over.
        matrix: The node of the other.
        axis: The axis of the result that runs over the layer's outputs.
        groups: Of a convolution. Each group's outputs read only that group's inputs.
    """

    node: int
    source: int
    source_axis: int
    matrix: int
    axis: int
    groups: int = 1
    layout: str = "inputs first"

    def arranged(self, matrix: np.ndarray) -> np.ndarray:
        """A value of `self.matrix` as (groups, outputs of a group, inputs of a group, taps)."""
        if self.layout == "kernel":
            return matrix.reshape(self.groups, len(matrix) // self.groups, matrix.shape[1], -1)
        stacked = matrix.reshape(-1, *matrix.shape[-2:])
        return stacked.transpose((2, 1, 0) if self.layout == "inputs first" else (1, 2, 0))[None]


def linear_layers(program: Program) -> dict[int, Linear]:
    """By node."""
    found, nodes = {}, program.nodes
    for index, node in enumerate(nodes):
        if node.op not in (Op.MATMUL, Op.CONV):
            continue
        (left, right), rank = node.operands, len(node.shape)
        x, y = nodes[left], nodes[right]
        if x.varies and not y.varies and node.op is Op.CONV:
            found[index] = Linear(index, left, 1, right, 1, x.shape[1] // y.shape[1], "kernel")
        elif x.varies and not y.varies:
            found[index] = Linear(index, left, len(x.shape) - 1, right, rank - 1)
        elif y.varies and not x.varies and node.op is Op.MATMUL:
            found[index] = Linear(
                index, right, len(y.shape) - 2, left, rank - 2, 1, "outputs first"
            )
    return found


class _Substituted(Interpreter):
    def __init__(self, program: Program, stored: dict[int, Weight]) -> None:
        self.program, self.multiply, self.stored = program, np.matmul, stored
        self.tensors: Mapping[Weight, np.ndarray] = {}

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if node.op is Op.WEIGHT and node.detail in self.tensors:
            return self.tensors[node.detail][None]
        return super().evaluate(index, operands)

    def wide(self, index: int, value: np.ndarray) -> np.ndarray:
        return value if index == self._wanted else super().wide(index, value)

    def value(self, index: int, tensors: Mapping[Weight, np.ndarray]) -> np.ndarray:
        """Of a node that depends on no input. A view of a weight stays in its type."""
        self.tensors, self._wanted = tensors, index
        return self.run({}, [index])[index][0]


class Dataflow:
    """What reads each node of a program, which is the same whatever its weights become."""

    def __init__(self, program: Program) -> None:
        self.program, self.stored = program, stored_views(program.nodes)
        self.layers = linear_layers(program)
        self.evaluate = _Substituted(program, self.stored).value
        self._ends = {*program.outputs.values(), *(guard.node for guard in program.guards)}

    @cached_property
    def _users(self) -> dict[int, list[int]]:
        users = defaultdict(list)
        for index in self.program.ancestors(self._ends):
            for operand in self.program.nodes[index].operands:
                users[operand].append(index)
        return users

    def sole_path(self, index: int) -> Iterator[tuple[int, int]]:
        """Each node and its reader, for as long as it has just one."""
        while index not in self._ends and len(users := self._users[index]) == 1:
            yield index, users[0]
            index = users[0]

    def private_weights(self, term: int, total: int) -> list[Weight]:
        """The stored tensors that a constant term is made of, and that go nowhere but its sum."""
        nodes, found = self.program.nodes, []
        for index in self.program.ancestors([term]):
            if nodes[index].op is Op.WEIGHT and nodes[index].kind == "float":
                reached, stack = set[int](), [index]
                while stack:
                    new = set(self._users[stack.pop()]) - reached
                    reached |= new
                    stack += [x for x in new if not nodes[x].varies]
                # A fused bias also goes to other sums, through slices that share no entry.
                is_sliced = term in self.stored and math.prod(nodes[term].shape) < math.prod(
                    nodes[index].shape
                )
                if is_sliced or {x for x in reached if nodes[x].varies} == {total}:
                    found.append(nodes[index].detail)
        return found


class WeightEdits:
    """New values for stored tensors, of the same shapes and in float64."""

    def __init__(self, wiring: Dataflow) -> None:
        self.wiring, self.tensors = wiring, dict[Weight, Floats]()

    def matrix(self, layer: Linear) -> np.ndarray:
        """As `Linear.arranged` gives it."""
        return layer.arranged(self.wiring.evaluate(layer.matrix, self.tensors))

    def can_write(self, layer: Linear) -> bool:
        """Whether the layer's weights are stored as they are used, not computed or quantised."""
        weight = self.wiring.stored.get(layer.matrix)
        return weight is not None and weight.read().itemsize > 1

    def move_columns(self, layer: Linear, old: Ints, new: Ints | None, scales: Floats) -> None:
        """Clear the weights from the inputs `old`, after adding multiples to those from `new`."""
        weight = self.wiring.stored[layer.matrix]
        numbers = np.arange(math.prod(weight.shape)).reshape(weight.shape)
        places = layer.arranged(self.wiring.evaluate(layer.matrix, {weight: numbers}))
        flat = self._own(weight).reshape(-1)

        def columns(inputs: Ints) -> Ints:
            return places[inputs // places.shape[2], :, inputs % places.shape[2]]

        if new is not None:
            np.add.at(flat, columns(new), flat[columns(old)] * scales[:, None, None])
        flat[columns(old)] = 0

    def bias_change(self, layer: Linear, shifts: Floats) -> tuple[Weight, Floats] | None:
        """A tensor and what to add to it, so that the layer's outputs count as `shifts` larger.

        It is the layer's bias, or a term of the BatchNorm that follows. None if there is none.
        """
        nodes = self.wiring.program.nodes
        shape = nodes[layer.node].shape
        wanted = shifts.reshape(1, -1, *(1,) * (len(shape) - 1 - layer.axis))
        wanted = np.broadcast_to(kernels.aligned(wanted, len(shape)), (1, *shape))
        for index, user in self.wiring.sole_path(layer.node):
            node = nodes[user]
            term = next((x for x in node.operands if not nodes[x].varies), None)
            if node.op in (Op.RESHAPE, Op.TRANSPOSE):
                wanted = kernels.apply(node, [wanted])
            elif node.op is Op.MUL and term is not None:
                factor = self.wiring.evaluate(term, self.tensors).astype(np.float64)
                wanted = kernels.apply(node, [wanted, factor[None]])
            elif node.op is not Op.ADD or node.shape != nodes[index].shape:
                return None
            elif term is not None and (found := self._through(term, user, wanted[0])):
                return found
        return None

    def add(self, weight: Weight, change: Floats) -> None:
        self._own(weight)[...] += change

    def _own(self, weight: Weight) -> Floats:
        if weight not in self.tensors:
            self.tensors[weight] = np.array(weight.read(), np.float64, order="C")
        return self.tensors[weight]

    @np.errstate(all="ignore")
    def _through(self, term: int, total: int, wanted: Floats) -> tuple[Weight, Floats] | None:
        """Solve for a stored tensor of which each entry of the term is an affine function."""
        found = []
        for weight in self.wiring.private_weights(term, total):
            now = self.tensors.get(weight, weight.read()).astype(np.float64)

            def effect(
                change: Floats | float, weight: Weight = weight, now: Floats = now
            ) -> Floats:
                before, after = (
                    self.wiring.evaluate(term, self.tensors | {weight: x})
                    for x in (now, now + change)
                )
                return after - before

            slopes = effect(1.0)
            entries = effect(np.arange(now.size, dtype=np.float64).reshape(now.shape)) / slopes
            usable = (slopes != 0) & (np.abs(entries - np.rint(entries)) < 0.25)
            usable &= (entries > -0.5) & (entries < now.size - 0.5)
            spread = np.broadcast_to(slopes, wanted.shape)
            first = tuple(slice(None) if step else slice(1) for step in spread.strides)
            change = np.zeros(now.shape)
            steps = (wanted[first] / spread[first]).reshape(slopes.shape)
            change.flat[np.rint(entries[usable]).astype(np.intp)] = steps[usable]
            size = np.abs(wanted).max() + np.abs(slopes).max() * np.abs(now).max()
            if np.abs(effect(change) - wanted).max() <= _BIAS_RTOL * size:
                found.append((bool((slopes[usable] > 0).all()), weight, change))
        # BatchNorm's running mean comes before its shift: then training mode is kept too.
        return min(found, key=lambda x: x[0])[1:] if found else None
