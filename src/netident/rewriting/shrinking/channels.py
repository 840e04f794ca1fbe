"""For each group of channels: the layers that compute and read it, and the values that it takes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.model import Op, Program, Tensors, kernels
from netident.model.coupling import Coupling, Group
from netident.model.coupling.blocks import as_rows
from netident.rewriting.shrinking.linear import Dataflow, Linear
from netident.rewriting.shrinking.values import fixed_values, generic_values

_UNNAMED = re.compile(r"^((onnx::\w+_|val_)\d+|(layers|model_weights)/\S+)")
"""Exporters number the weights that they transposed or folded, and Keras has paths of its own."""


class Placement(NamedTuple):
    """Where a group lies among a layer's inputs, or among its outputs.

    Attributes:
        positions: One row for each channel. A head, or a flattened image, has many positions.
    """

    layer: Linear
    positions: Ints


class Channels:
    """What does not change while channels are taken out.

    Attributes:
        groups: Those that some layer reads, outer ones first.
        mixed: For a group that more than layers read, which operation that is. Its channels
            matter even where no layer reads them, as they do to the mean of a norm.
    """

    def __init__(
        self, program: Program, coupling: Coupling, inputs: Tensors, rng: np.random.Generator
    ) -> None:
        self.program, self.coupling, self.wiring = program, coupling, Dataflow(program)
        self._inputs, self._rng = inputs, rng
        self.inputs_of: dict[Group, list[Placement]] = defaultdict(list)
        self.outputs_of: dict[Group, list[Placement]] = defaultdict(list)
        self.computed_by: dict[Linear, list[tuple[Group, Ints]]] = defaultdict(list)
        self.read_by: dict[Linear, list[tuple[Group, Ints]]] = defaultdict(list)
        self.mixed: dict[Group, str] = {}
        for layer in self.wiring.layers.values():
            for group, positions in self._along(layer.node, layer.axis):
                self.outputs_of[group].append(Placement(layer, positions))
                self.computed_by[layer].append((group, positions))
            self.read_by[layer] += self._along(layer.source, layer.source_axis)
        for group in (x for x in coupling.groups if x.pinned is None):
            for index in dict.fromkeys(reader.node for reader in group.readers):
                reader = self.wiring.layers.get(index)
                own = [x for other, x in self.read_by[reader] if other is group] if reader else []
                if reader and own:
                    self.inputs_of[group] += (Placement(reader, x) for x in own)
                else:
                    node = program.nodes[index]
                    job = (
                        "multiplies them in pairs"
                        if node.op is Op.MATMUL
                        else "normalises or pools over them"
                    )
                    self.mixed.setdefault(group, f"{node.name or 'the model'} {job}")
        for group, (first, *_) in self.outputs_of.items():
            if unnamed := _UNNAMED.match(group.name):
                group.name = program.nodes[first.layer.node].name + group.name[unnamed.end() :]
        self.groups = sorted(self.inputs_of, key=lambda group: len(group.parents))

    def _along(self, node: int, axis: int) -> Iterator[tuple[Group, Ints]]:
        """The groups that lie along one axis with all their parents, and their positions."""
        seen = set()
        for block in self.coupling.blocks_of(node):
            stretch = block.stretches[axis]
            if stretch.start in seen:
                continue
            seen.add(stretch.start)
            first = sum(len(x.leaves) for x in block.stretches[:axis])
            own = block.groups[first : first + len(stretch.leaves)]
            for k, group in enumerate(own):
                if group is not None and all(parent in own for parent in group.parents):
                    yield group, as_rows(stretch.indices, [*map(own.index, group.parents), k])

    @cached_property
    def _sources(self) -> set[int]:
        return {x.layer.source for group in self.groups for x in self.inputs_of[group]}

    @cached_property
    def _fixed(self) -> dict[int, Floats]:
        return fixed_values(self.program, self._inputs, self._sources)

    @cached_property
    def _generic(self) -> dict[int, Floats]:
        return generic_values(self.program, self._inputs, self._sources, self._rng)

    def is_fixed(self, place: Placement) -> Bools:
        """For each channel, whether a layer finds the same values in it at every input."""
        value = self._fixed[place.layer.source]
        if not any(value.strides) and np.isnan(value.flat[0]):
            return np.zeros(len(place.positions), dtype=bool)
        others = tuple(k for k in range(value.ndim) if k != place.layer.source_axis + 1)
        is_known: Any = np.isfinite(value).all(axis=others)
        return is_known[place.positions].all(axis=1)

    def values(self, place: Placement, channels: Ints, *, fixed: bool) -> Floats:
        """What a layer finds in some channels, as (channels, positions, samples)."""
        value = (self._fixed if fixed else self._generic)[place.layer.source]
        positions = place.positions[channels]
        chosen = np.moveaxis(value, place.layer.source_axis + 1, 0)[positions]
        return chosen.reshape(
            *positions.shape, value.size // value.shape[place.layer.source_axis + 1]
        )

    def kept(self, node: int, removed: Mapping[Group, int]) -> list[Bools]:
        """For each axis of a node, a mask that drops as many indices of each part as go from it."""
        own = self.program.nodes[node]
        masks = [np.ones(size, dtype=bool) for size in own.shape]
        if not self.coupling.has_blocks(node):
            if not own.operands or all(map(np.all, given := self.kept(own.operands[0], removed))):
                return masks
            stays = kernels.apply(own, [reduce(np.logical_and.outer, given)[None]])[0]
            return [
                np.moveaxis(stays, k, 0).reshape(n, -1).any(axis=1) for k, n in enumerate(own.shape)
            ]
        for block in self.coupling.blocks_of(node):
            groups = iter(block.groups)
            for mask, stretch in zip(masks, block.stretches, strict=True):
                for k in range(len(stretch.leaves)):
                    if (group := next(groups)) is not None and removed.get(group):
                        mask[np.moveaxis(stretch.indices, k, 0)[-removed[group] :]] = False
        return masks
