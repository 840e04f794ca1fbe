"""From the factors of every tensor to the groups of channels that can move, and moving them."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import product

import numpy as np

from netident.arrays import Floats, Ints
from netident.display import listed, one_line
from netident.model.coupling.blocks import (
    ChannelReader,
    Group,
    Power,
    Scaling,
    TensorBlock,
    as_rows,
    reordered,
)
from netident.model.coupling.exponents import Exponents, solve
from netident.model.coupling.factors import (
    INHERENT,
    Axis,
    Factor,
    Occurrence,
    freeze,
    leaves,
    size_of,
    stretches,
)
from netident.model.coupling.flow import Flow
from netident.model.program import Program
from netident.model.weights import Weight

_MOST_BLOCKS = 1 << 12
"""In one tensor. A densely connected network has dozens, and only scattered indices give more."""


def couple(
    program: Program,
    movable: Collection[Weight] | None = None,
    unread: Mapping[str, Sequence[int]] | None = None,
    other_path: Program | None = None,
) -> "Coupling":
    """Find the channels that can be reordered and rescaled with the outputs unchanged.

    Args:
        movable: The weights that can be written back. By default, all.
        unread: The shapes of tensors that are saved with the model and that the program does not
            read, such as a head for training. Channels that one of them may read stay as they are.
        other_path: Another way through the same weights, whose outputs must not change either.
    """
    moving = set(program.weights).intersection(program.weights if movable is None else movable)
    flow = Flow(program if other_path is None else program.followed_by(other_path), moving)
    flow.forget_uses_from(len(program.nodes))
    for axes in flow.axes.values():
        is_cut = any(x.parts for axis in axes for x in axis)
        if is_cut and math.prod(len(stretches(axis)) for axis in axes) > _MOST_BLOCKS:
            freeze([x for axis in axes for x in axis], "they are cut into too many parts")
    _keep_for_unread(flow, unread or {})
    return Coupling(flow)


def _keep_for_unread(flow: Flow, unread: Mapping[str, Sequence[int]]) -> None:
    """Only their sizes hint at the channels that such tensors belong to."""
    axes = [axis for node in flow.stored.values() for axis in flow.axes[node]]
    shapes = {name: [n for n in shape if n > 1][:2] for name, shape in unread.items()}
    sizes = {n: name for name, shape in shapes.items() for n in shape}
    made = {*map(size_of, axes), *(shape[0] for shape in shapes.values() if shape)}
    # A matrix that fits nothing may read several copies of some channels, flattened or joined.
    misfits = {x[1]: name for name, x in shapes.items() if len(x) == 2 and x[1] not in made}
    for axis in axes:
        joined = next((name for n, name in misfits.items() if n % size_of(axis) == 0), None)
        for x in leaves(axis):
            if name := sizes.get(x.size, joined if x.size == size_of(axis) else None):
                freeze([x], f"{name} may read them, and is not used at this input")


class Coupling:
    """
    Attributes:
        groups: In running order, each after its parents.
        blocks: Those of each movable weight.
        obstacles: For each operation that kept channels from moving, the tensors that have them.
        left_alone: The same, as sentences.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        read = {x.factor for use in flow.contractions for x in leaves(use.axis)}
        self._groups: dict[Factor, Group] = {}
        stuck: dict[str, dict[str, None]] = defaultdict(dict)
        seen = set()
        for weight, node in flow.stored.items():
            for axis in flow.axes[node]:
                for factor in (x.factor for stretch in stretches(axis) for x in stretch.leaves):
                    if factor in seen:
                        continue
                    seen.add(factor)
                    if factor.pinned not in (None, INHERENT):
                        stuck[str(factor.pinned)][weight.name] = None
                    if factor in read and not factor.is_frozen:
                        self._groups[factor] = Group(weight.name, factor.size, factor.pinned)
        self.obstacles = {reason: list(names) for reason, names in stuck.items()}
        self.left_alone = tuple(
            f"Channels of {listed(list(names), 3)} keep their order: {one_line(reason)}."
            for reason, names in stuck.items()
        )
        self.groups = self._nested(flow.contexts)
        self.blocks = {weight: self.blocks_of(node, weight) for weight, node in flow.stored.items()}
        for block in (block for blocks in self.blocks.values() for block in blocks):
            for group in filter(None, dict.fromkeys(block.groups)):
                group.blocks.append(block)
        for node, operands, axis in flow.contractions:
            for group in dict.fromkeys(group for _, group in self._in(axis)):
                group.readers.append(ChannelReader(node, operands))
        for node, _, axis in flow.units:
            for group in dict.fromkeys(group for _, group in self._in(axis)):
                group.units.append(node)
        self._add_scalings()
        self._name()

    def _in(self, axis: Axis) -> Iterator[tuple[Occurrence, Group]]:
        return ((x, self._groups[x.factor]) for x in leaves(axis) if x.factor in self._groups)

    def _nested(self, contexts: Sequence[Sequence[Axis]]) -> tuple[Group, ...]:
        """A group is nested in those that occur, once, wherever it does."""
        around: dict[Group, set[Group]] = {}
        distinct = {tuple(x.factor for axis in axes for x in axis): axes for axes in contexts}
        for axes in distinct.values():
            for block in self._blocks(axes, None):
                counts = Counter(filter(None, block.groups))
                for group, times in counts.items():
                    others = {x for x, n in counts.items() if n == times == 1 and x is not group}
                    around[group] = around.get(group, others) & others
        ranks = {group: rank for rank, group in enumerate(self._groups.values())}
        parents = {
            group: [x for x in others if group not in around[x] or ranks[x] < ranks[group]]
            for group, others in around.items()
        }
        for group, own in parents.items():
            group.parents = tuple(sorted(own, key=lambda x: (len(parents[x]), ranks[x])))
        return tuple(dict.fromkeys(x for group in ranks for x in (*group.parents, group)))

    def _blocks(self, axes: Sequence[Axis], weight: Weight | None) -> list[TensorBlock]:
        return [
            TensorBlock(
                weight, parts, tuple(self._groups.get(x.factor) for y in parts for x in y.leaves)
            )
            for parts in product(*map(stretches, axes))
        ]

    def has_blocks(self, node: int) -> bool:
        return node in self._flow.axes

    def blocks_of(self, node: int, weight: Weight | None = None) -> list[TensorBlock]:
        """Of any node but a view that only other views read."""
        return self._blocks(self._flow.axes[node], weight)

    def _add_scalings(self) -> None:
        places: dict[Occurrence, list[tuple[TensorBlock, int]]] = defaultdict(list)
        for block in (block for blocks in self.blocks.values() for block in blocks):
            for k, x in enumerate(x for stretch in block.stretches for x in stretch.leaves):
                if block.groups[k] is not None:
                    places[x].append((block, k))
        ranks = {x: rank for rank, x in enumerate(places)}
        for is_sign, exponents in enumerate(solve(self._flow.equations, ranks)):
            self._add_solutions(exponents, places, bool(is_sign))
        # Scaling a whole head is scaling each of its channels.
        for parent in (x for group in self.groups if group.scalings for x in group.parents):
            parent.scalings = []

    def _add_solutions(
        self,
        exponents: Exponents,
        places: Mapping[Occurrence, list[tuple[TensorBlock, int]]],
        sign: bool,
    ) -> None:
        changed: dict[Occurrence, dict[Occurrence, float]] = defaultdict(dict)
        for x in places:
            for free, exponent in exponents.of(x).items():
                changed[free][x] = exponent
        units: dict[Occurrence, dict[int, float]] = defaultdict(dict)
        for node, _, axis in self._flow.units:
            for x, _ in self._in(axis):
                for free, exponent in exponents.of(x).items():
                    units[free][node] = exponent
        for free, own in changed.items():
            if len(own) > 1:  # A weight that can be scaled alone may only be unread at this input.
                group = self._groups[free.factor]
                powers = tuple(Power(*place, n) for x, n in own.items() for place in places[x])
                group.scalings.append(Scaling(group, sign, powers, units[free]))

    def _name(self) -> None:
        parents, seen = {x for group in self.groups for x in group.parents}, Counter[str]()
        for group in self.groups:
            name = group.name.removesuffix(".weight") + " (heads or groups)" * (group in parents)
            seen[name] += 1
            group.name = name if seen[name] == 1 else f"{name} #{seen[name]}"

    def rows(self, node: int, value: np.ndarray, group: Group) -> np.ndarray:
        """A node's value, with its first axis of draws, as one row for each channel of a group."""
        return np.hstack([
            as_rows(block.read(value), [k + 1 for k in axes])
            for block in self.blocks_of(node)
            for axes in block.places(group)
        ])  # fmt: skip

    def rescaled(
        self, factors: Mapping[Scaling, Floats], tensors: Mapping[Weight, np.ndarray] | None = None
    ) -> dict[Weight, np.ndarray]:
        """The tensors that change, each rounded once to its stored type.

        Args:
            factors: Each of its group's shape.
            tensors: As for `selected`.
        """
        multipliers: dict[TensorBlock, list[Floats]] = defaultdict(list)
        for scaling, numbers in factors.items():
            for power in scaling.powers:
                multipliers[power.block].append(power.of(numbers))
        found = dict(tensors or {})
        for weight in filter(None, dict.fromkeys(block.weight for block in multipliers)):
            found[weight] = (found[weight] if weight in found else weight.read()).copy()
        for block, own in multipliers.items():
            assert block.weight is not None
            values = block.read(found[block.weight])
            values[...] = reduce(np.multiply, own, values.astype(np.float64))
        return found

    def selected(
        self, indices: Mapping[Group, Ints], tensors: Mapping[Weight, np.ndarray] | None = None
    ) -> dict[Weight, np.ndarray]:
        """The tensors with only these channels, in this order.

        Args:
            indices: Each of the shape (*parents' sizes, how many are kept), by the numbers that
                channels and parents have now.
            tensors: Values to use in place of the stored ones. They are returned too.
        """
        found = dict(tensors or {})
        orders = {group: _completed(np.asarray(x), group.size) for group, x in indices.items()}
        touched = (block.weight for group in indices for block in group.blocks)
        for weight in filter(None, dict.fromkeys(touched)):
            old = found[weight] if weight in found else weight.read()
            new = np.empty(old.shape, old.dtype)
            dropped = [np.zeros(n, dtype=bool) for n in old.shape]
            for block in self.blocks[weight]:
                values = block.read(old)
                own = [group for group in dict.fromkeys(block.groups) if group and group in orders]
                for group in sorted(own, key=lambda x: -len(x.parents)):
                    for axes in block.places(group):
                        values = reordered(values, axes, orders[group])
                        _mark(dropped, block, axes[-1], np.shape(indices[group])[-1])
                block.write(new, values)
            for k, mask in enumerate(dropped):
                new = new.compress(~mask, k) if mask.any() else new
            found[weight] = new
        return found


def _completed(index: Ints, size: int) -> Ints:
    """With the channels that are left out after the others."""
    if index.shape[-1] == size:
        return index
    ranks = np.full((*index.shape[:-1], size), size)
    np.put_along_axis(ranks, index, np.arange(index.shape[-1]), -1)
    return np.argsort(ranks, -1, kind="stable")


def _mark(dropped: list[np.ndarray], block: TensorBlock, axis: int, kept: int) -> None:
    """Mark the tensor's indices at which this axis of the block is `kept` or more."""
    for mask, stretch in zip(dropped, block.stretches, strict=True):
        if 0 <= axis < len(stretch.leaves):
            mask[np.moveaxis(stretch.indices, axis, 0)[kept:]] = True
        axis -= len(stretch.leaves)
