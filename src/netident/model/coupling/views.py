"""Runs of reshapes, transposes, slices and broadcasts, kept as strides until something reads them.

Only the net effect of a run then constrains the axes. Fused queries, keys and values are often
split into heads first and taken apart afterwards, which step by step would tie all three together.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.model.coupling.factors import (
    Axis,
    Equation,
    Occurrence,
    Unifier,
    atoms,
    freeze,
    frozen_axis,
    is_frozen,
    new_axis,
    size_of,
)
from netident.model.program import Node, Op, Shape


class ViewStep(NamedTuple):
    size: int
    stride: int


class StridedView(NamedTuple):
    """Entries of the node `base`, counted in row-major order. Each axis is a product of steps."""

    base: int
    offset: int
    axes: tuple[tuple[ViewStep, ...], ...]


def whole_view(base: int, shape: Shape) -> StridedView:
    steps = (ViewStep(n, math.prod(shape[k + 1 :])) for k, n in enumerate(shape))
    return StridedView(base, 0, tuple((step,) if step.size > 1 else () for step in steps))


def followed(view: StridedView, node: Node) -> StridedView | None:
    """The view after one more node, or None if strides cannot express it."""
    axes = view.axes
    match node.op:
        case Op.RESHAPE:
            return _reshaped(view, node.shape)
        case Op.TRANSPOSE:
            return view._replace(axes=tuple(axes[k] for k in node.detail))
        case Op.BROADCAST:
            pairs = zip(((),) * (len(node.shape) - len(axes)) + axes, node.shape, strict=True)
            return view._replace(axes=tuple(x or (ViewStep(n, 0),) * (n > 1) for x, n in pairs))
        case Op.SLICE:
            return _sliced(view, *node.detail)
        case Op.TAKE if node.detail[1].size == 1:
            at = node.detail[1].item()
            one = _sliced(view, node.detail[0], range(at, at + 1))
            return one and _reshaped(one, node.shape)
    return None


def _reshaped(view: StridedView, shape: Shape) -> StridedView | None:
    steps: list[ViewStep] = []
    for step in (step for axis in view.axes for step in axis):
        if steps and steps[-1].stride == step.size * step.stride:
            step = ViewStep(steps.pop().size * step.size, step.stride)
        steps.append(step)
    axes = []
    for size in reversed(shape):
        own, left = list[ViewStep](), size
        while left > 1:
            last = steps.pop()
            if left % last.size and last.size % left:
                return None
            if last.size > left:
                steps.append(ViewStep(last.size // left, last.stride * left))
            own.insert(0, ViewStep(min(left, last.size), last.stride))
            left //= own[0].size
        axes.append(tuple(own))
    return view._replace(axes=tuple(reversed(axes)))


def _sliced(view: StridedView, axis: int, kept: range) -> StridedView | None:
    (size, stride), *inner = view.axes[axis] or [ViewStep(1, 0)]
    row = math.prod(step.size for step in inner)

    def with_steps(first: int, *steps: ViewStep) -> StridedView:
        axes = *view.axes[:axis], tuple(x for x in steps if x.size > 1), *view.axes[axis + 1 :]
        return StridedView(view.base, view.offset + first * stride, axes)

    if not inner:
        fits = len(kept) == 1 or 0 < kept.step * len(kept) <= size
        return with_steps(kept[0], ViewStep(len(kept), stride * kept.step)) if fits else None
    first, start = divmod(kept[0], row)
    if kept.step == 1 and start == 0 and len(kept) % row == 0:
        return with_steps(first, ViewStep(len(kept) // row, stride), *inner)
    if kept[-1] // row != first:
        return None
    within = range(start, kept.stop - first * row, kept.step)
    return _sliced(with_steps(first, *inner), axis, within)


def axes_of_view(unifier: Unifier, view: StridedView, base: Sequence[Axis]) -> list[Axis]:
    """Refine the base's factors until the view is made of whole ones."""
    steps = sorted({x for axis in view.axes for x in axis if x.stride}, key=lambda x: -x.stride)
    rest, offset = tuple(x for axis in base for x in axis), view.offset
    found: dict[ViewStep, Axis] = {}
    for place, step in enumerate(steps):
        span = step.size * step.stride
        reach = 1 + sum((x.size - 1) * x.stride for x in steps[place + 1 :])
        starts = offset - offset % step.stride, offset, size_of(rest) - span
        fitting = [
            start
            for start in starts
            if 0 <= start <= min(offset, size_of(rest) - span)
            and offset - start + reach <= step.stride
        ]
        if not fitting:
            freeze(rest, unifier.misfit)
            found |= {x: frozen_axis(x.size, unifier.misfit) for x in steps[place:]}
            break
        found[step], rest = unifier.split(
            unifier.cut(rest, fitting[0], fitting[0] + span), step.stride
        )
        offset -= fitting[0]
    else:
        unifier.cut(rest, offset, offset + 1)

    def of_step(step: ViewStep) -> Axis:
        return found[step] if step.stride else repeated_axis(unifier, step.size)

    return [tuple(x for step in axis for x in of_step(step)) for axis in view.axes]


def repeated_axis(unifier: Unifier, size: int) -> Axis:
    """One along which all entries are equal: any order suits it, and no scale."""
    axis = new_axis(size)
    unifier.equations.append(Equation(((1, axis),)))
    return axis


def axes_of_take(unifier: Unifier, axis: Axis, index: np.ndarray, reason: str) -> list[Axis]:
    """A factor survives fixed indices if they run through it evenly, whatever else they pick."""
    flat, step = index.ravel(), size_of(axis)
    survivors, lost = dict[int, Axis](), list[Occurrence]()
    for x in atoms(axis):
        step //= x.size
        # Failing the whole factor, an outer part of it may do, as in a pixel shuffle.
        inner_sizes = [1] if is_frozen([x]) else [n for n in range(1, x.size) if x.size % n == 0]
        for inner_size in inner_sizes:
            if period := _period(flat, step * inner_size, x.size // inner_size):
                survivors[period], inner = unifier.split((x,), inner_size)
                lost += inner
                break
        else:
            lost.append(x)
    freeze(lost, reason)

    def filler(size: int) -> Axis:
        return frozen_axis(size, reason) if lost else repeated_axis(unifier, size)

    result = Axis()
    for period, outer in sorted(survivors.items()):
        result = *outer, *filler(period // size_of(result)), *result
    result = *filler(flat.size // size_of(result)), *result
    axes = []
    for size in reversed(index.shape):
        result, inner = unifier.split(result, size)
        axes.append(inner)
    return axes[::-1]


def _period(flat: np.ndarray, step: int, size: int) -> int | None:
    """How many entries of the index pass before this digit of it goes up by one, all else equal."""
    period = max(1, int(np.argmax(flat // step % size != 0)))
    if flat.size % (period * size):
        return None
    grid = flat.reshape(-1, size, period) - step * np.arange(size)[:, None]
    is_even = (grid == grid[:, :1]).all() and not (grid[:, 0] // step % size).any()
    return period if is_even else None
