"""What each primitive demands of the order and the scales of its operands' axes."""

import math
from collections.abc import Container, Sequence
from typing import Literal, NamedTuple

import numpy as np

from netident.model.coupling import views
from netident.model.coupling.factors import (
    INHERENT,
    Axis,
    Equation,
    Unifier,
    concatenated,
    freeze,
    frozen_axis,
    is_frozen,
    new_axis,
    same_factors,
    unlinked,
)
from netident.model.functions import Function
from netident.model.program import VIEWS, Node, Op, Program
from netident.model.weights import Weight

_SINGULAR_VECTORS = ("weight_u", "weight_v", "._u", "._v")
"""Torch's spectral norm finds these anew in training, and would undo a scale on one side."""


class Use(NamedTuple):
    """An axis of some operands, at the node that reads them."""

    node: int
    operands: tuple[int, ...]
    axis: Axis


class Flow(Unifier):
    """One pass over a program.

    Attributes:
        axes: Of each node, except views that only other views read.
        stored: The node of each movable weight, in the order in which they are first needed.
        contractions, units: Where an axis is summed over or the like, and where it is activated.
        contexts: Lists of axes that must agree on what is nested in what.
    """

    def __init__(self, program: Program, movable: Container[Weight]) -> None:
        super().__init__()
        self._nodes, self._movable = program.nodes, movable
        self.axes: dict[int, list[Axis]] = {}
        self.stored: dict[Weight, int] = {}
        self.contractions: list[Use] = []
        self.units: list[Use] = []
        self.contexts: list[list[Axis]] = []
        self._views: dict[int, views.StridedView] = {}
        self._weighted: set[int] = set()
        self._zeros: set[int] = set()
        self._deviations: set[int] = set()
        for index, node in enumerate(program.nodes):
            self.misfit = f"{_place(node)} regroups them unevenly"
            self._note_origin(index, node)
            if node.op not in (Op.WEIGHT, Op.CONSTANT) and not self._follow_view(index, node):
                self.axes[index] = self._apply(index, node)
        for index in (*program.outputs.values(), *(guard.node for guard in program.guards)):
            for axis in self.of(index):
                freeze(axis)
        self.contexts += (axes for index, axes in self.axes.items() if index in self._weighted)

    def forget_uses_from(self, start: int) -> None:
        """What later nodes demand of the axes stays."""
        self.contractions = [use for use in self.contractions if use.node < start]
        self.units = [use for use in self.units if use.node < start]

    def _note_origin(self, index: int, node: Node) -> None:
        is_movable = node.op is Op.WEIGHT and node.detail in self._movable
        if is_movable or not self._weighted.isdisjoint(node.operands):
            self._weighted.add(index)
        is_zero = node.op is Op.CONSTANT and not node.detail.any()
        if is_zero or (node.op in VIEWS and node.operands[0] in self._zeros):
            self._zeros.add(index)
        is_root = node.op is Op.UNIT and node.detail.is_singular and index in self._weighted
        if not node.varies and (is_root or not self._deviations.isdisjoint(node.operands)):
            self._deviations.add(index)

    def _follow_view(self, index: int, node: Node) -> bool:
        if node.op not in VIEWS or not math.prod(node.shape):
            return False
        source = node.operands[0]
        for view in (self._views.get(source), views.whole_view(source, self._nodes[source].shape)):
            if view and (found := views.followed(view, node)):
                self._views[index] = found
                return True
        return False

    def of(self, index: int) -> list[Axis]:
        if index not in self.axes:
            node = self._nodes[index]
            if (view := self._views.get(index)) is not None:
                self.axes[index] = views.axes_of_view(self, view, self.of(view.base))
            elif index in self._weighted:
                self.stored[node.detail] = index
                self.axes[index] = [new_axis(n) for n in node.shape]
                # Training goes on multiplying by a pruning mask, which must stay zeros and ones.
                if node.kind != "float" or node.detail.name.endswith("_mask"):
                    self._unscaled(self.axes[index])
                elif node.detail.name.endswith(_SINGULAR_VECTORS):
                    self._unscaled(self.axes[index], "scales")
            else:
                self.axes[index] = self._fixed_numbers(index, node)
        return self.axes[index]

    def _fixed_numbers(self, index: int, node: Node) -> list[Axis]:
        if node.op is Op.CONSTANT:
            numbers, reason = node.detail, f"{_place(node)} uses numbers that are part of the code"
        else:
            numbers, reason = node.detail.read(), f"they meet {node.detail.name}, which is fixed"
        if not numbers.size:
            return [frozen_axis(n) for n in node.shape]
        varied = ((numbers != numbers.take([0], k)).any() for k in range(numbers.ndim))
        axes = [new_axis(n, reason if x else None) for n, x in zip(node.shape, varied, strict=True)]
        return axes if index in self._zeros else self._unscaled(axes)

    def _unscaled(
        self, axes: Sequence[Axis], binds: Literal["both", "scales", "signs"] = "both"
    ) -> list[Axis]:
        self.equations += (Equation(((1, axis),), binds) for axis in axes if not is_frozen(axis))
        return list(axes)

    def _operand(self, reader: int, index: int) -> list[Axis]:
        """No edit changes a mask or a rotary table, so it does not tie the layers that share it."""
        if index in self._weighted or reader not in self._weighted:
            return self.of(index)
        axes = [x if is_frozen(x) else unlinked(x) for x in self.of(index)]
        return axes if index in self._zeros else self._unscaled(axes)

    def _apply(self, index: int, node: Node) -> list[Axis]:
        xs = [self._operand(index, operand) for operand in node.operands]
        x = xs[0] if xs else []
        if any(not math.prod(y.shape) for y in (node, *(self._nodes[k] for k in node.operands))):
            return self._opaque(node, xs, INHERENT)
        match node.op:
            case Op.ADD:
                return self._alike(node.operands, xs, len(node.shape))
            case Op.MUL:
                for one, other in (node.operands, node.operands[::-1]):
                    # A stored variance describes its input, and training would bring that back.
                    if one in self._deviations and self._nodes[other].varies:
                        self._unscaled(self.of(other), "scales")
                return self._multiplied(*xs)
            case Op.WHERE:
                chosen = self._alike(node.operands[1:], xs[1:], len(node.shape))
                return self._multiplied(chosen, self._unscaled(x))
            case Op.MATMUL:
                self._contract(index, node.operands, x[-1], xs[1][-2])
                return [*self._multiplied(x[:-2], xs[1][:-2]), x[-2], xs[1][-1]]
            case Op.CONV:
                return self._convolved(index, node, *xs)
            case Op.UNIT:
                self.units += (Use(index, node.operands, axis) for axis in x if node.varies)
                return [self._activated(node.detail, axis) for axis in x]
            case Op.SUM:
                for axis in self._unscaled([x[k] for k in node.detail]):
                    self.contractions.append(Use(index, node.operands, axis))
                return [() if k in node.detail else axis for k, axis in enumerate(x)]
            case Op.MAX:
                self.contractions.append(Use(index, node.operands, *self._unscaled(x[-1:])))
                return self._unscaled(x[:-1], "signs")
            case Op.SOFTMAX | Op.RANK:
                self.contractions.append(Use(index, node.operands, x[-1]))
                self.contexts += [x[:-1]] * (index in self._weighted)
                return self._unscaled(x)
            case Op.CUMSUM:
                k = node.detail
                return _with(x, k, *_slid_over(node, [x[k]], [node.shape[k]]))
            case Op.ARGSORT:
                return [*x[:-1], freeze(x[-1], f"{_place(node)} ranks them and uses the numbers")]
            case Op.LOOKUP:
                is_table = not self._nodes[node.operands[0]].varies
                freeze(x[0], INHERENT if is_table else f"{_place(node)} picks among them by number")
                return [*self._unscaled(xs[1]), *x[1:]]
            case Op.OPAQUE:
                label = node.detail.label.partition("(")[0].strip().removesuffix(".default")
                return self._opaque(node, xs, f"{label} in {_place(node)} is not understood")
            case Op.INPUT:
                return self._opaque(node, xs, INHERENT)
        return self._moved(node, xs)

    def _moved(self, node: Node, xs: list[list[Axis]]) -> list[Axis]:
        x = xs[0]
        match node.op:
            case Op.SLICE | Op.TAKE:
                k, index = node.detail
                is_table = not self._nodes[node.operands[0]].varies
                reason = INHERENT if is_table else f"{_place(node)} picks among them by number"
                taken = views.axes_of_take(self, x[k], np.asarray(index), reason)
                return [*x[:k], *taken, *x[k + 1 :]]
            case Op.WINDOWS:
                kept = len(x) - len(node.detail.size)
                return [*x[:kept], *_slid_over(node, x[kept:], node.shape[kept:])]
            case Op.PAD:
                return self._padded(node, x)
            case Op.CONCAT:
                for other in xs[1:]:
                    for k in set(range(len(x))) - {node.detail}:
                        self.equate(x[k], other[k])
                return _with(x, node.detail, concatenated([y[node.detail] for y in xs]))
        raise AssertionError(f"{node.op} has no rule")

    def _opaque(self, node: Node, xs: list[list[Axis]], reason: str) -> list[Axis]:
        freeze([factor for x in xs for axis in x for factor in axis], reason)
        return [frozen_axis(n, reason) for n in node.shape]

    def _alike(self, operands: Sequence[int], xs: list[list[Axis]], rank: int) -> list[Axis]:
        """Terms of a sum have one order and one scale. Zero has any scale."""
        result = []
        for k in range(-rank, 0):
            own = {i: x[k] if -k <= len(x) else () for i, x in zip(operands, xs, strict=True)}
            terms = [axis for i, axis in own.items() if i not in self._zeros]
            present = [axis for axis in own.values() if axis]
            first = next(filter(None, terms), same_factors(present[0]) if present else ())
            for axis in present:
                self.unify(first, axis)
            self.equations += (
                Equation(((1, first), (-1, axis)) if axis else ((1, first),))
                for axis in terms
                if axis is not first
            )
            result.append(first)
        return result

    def _multiplied(self, x: Sequence[Axis], y: Sequence[Axis]) -> list[Axis]:
        result, rank = [], max(len(x), len(y))
        for first, second in zip(*([()] * (rank - len(z)) + [*z] for z in (x, y)), strict=True):
            result.append(same_factors(first) if first and second else first or second)
            if first and second:
                self.unify(first, second)
                self.equations.append(Equation(((1, first), (1, second), (-1, result[-1]))))
        return result

    def _contract(self, node: int, operands: tuple[int, ...], first: Axis, second: Axis) -> None:
        self.unify(first, second)
        self.equations.append(Equation(((1, first), (1, second))))
        self.contractions.append(Use(node, operands, first))

    def _convolved(self, index: int, node: Node, x: list[Axis], kernel: list[Axis]) -> list[Axis]:
        freeze([factor for axis in kernel[2:] for factor in axis])
        channels, (filters, depth) = (self._nodes[k].shape[:2] for k in node.operands)
        groups, inputs = self.split(x[1], depth)
        own_groups, outputs = self.split(kernel[0], filters * depth // channels[1])
        self._contract(index, node.operands, inputs, kernel[1])
        (groups,) = self._multiplied([groups], [own_groups])
        return [x[0], (*groups, *outputs), *_slid_over(node, x[2:], node.shape[2:])]

    def _activated(self, function: Function, axis: Axis) -> Axis:
        if is_frozen(axis):
            return axis
        result, flip = same_factors(axis), function.reflection
        self.equations.append(Equation(((function.homogeneity or 0, axis), (-1, result)), "scales"))
        if function.homogeneity is None:
            self._unscaled([axis], "scales")
        if flip is None or flip.slope or flip.offset:
            self._unscaled([axis, result], "signs")
        else:
            self.equations.append(Equation(((float(flip.sign < 0), axis), (1, result)), "signs"))
        return result

    def _padded(self, node: Node, x: list[Axis]) -> list[Axis]:
        widths, fill = node.detail
        result = []
        for axis, (before, after), size in zip(x, widths, node.shape, strict=True):
            if not before and not after:
                result.append(axis)
            elif is_frozen(axis):
                result.append(frozen_axis(size))
            else:
                ends = [[new_axis(n)] if n else [] for n in (before, after)]
                result.append(concatenated([*ends[0], axis, *ends[1]]))
        return self._unscaled(result, "signs" if math.isinf(fill) else "both") if fill else result


def _with(axes: list[Axis], place: int, axis: Axis) -> list[Axis]:
    return [*axes[:place], axis, *axes[place + 1 :]]


def _slid_over(node: Node, axes: Sequence[Axis], sizes: Sequence[int]) -> list[Axis]:
    """Windows usually slide over positions. If they slide over channels, that is worth saying."""
    factors = [factor for axis in axes for factor in axis]
    reason = INHERENT if is_frozen(factors) else f"{_place(node)} mixes each with its neighbours"
    freeze(factors, reason)
    return [frozen_axis(n, reason) for n in sizes]


def _place(node: Node) -> str:
    return node.name or "the model"
