"""Cutting torch modules, whose code may state sizes, and folders, whose configuration does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from netident.formats.aten import resizing
from netident.formats.aten.settings import is_pretrained_kind
from netident.formats.aten.state import unwrapped
from netident.formats.checkpoint.config import read_config
from netident.formats.checkpoint.tensors import open_tensors
from netident.model.coupling import Group
from netident.rewriting.editable import Editable, Rewritten, editable_of
from netident.rewriting.shrinking.configured import ConfigurationSearch
from netident.rewriting.shrinking.cutting import Arrays, Counts, Cutter

_ATTEMPTS = 48
"""Sets of attributes to try for one group: all that six candidates give."""


class ModuleCutter(Cutter):
    refusal = "the module's code fixes their number, or computes with it"

    def __init__(self, editable: Editable, rng: np.random.Generator) -> None:
        traced: Any = editable.model
        self._given = editable.side.source if editable.side.kind == "module" else traced.module
        self._module, prepared = resizing.with_masks_applied(self._given), editable
        if self._module is not self._given:
            side = replace(editable.side, source=self._module)
            prepared = editable_of(side, traced.with_module(self._module, side.name), None)
            prepared.example = editable.example
        super().__init__(editable, prepared, prepared.program, rng)
        self._attributes: dict[Group, Sequence[resizing.Attribute]] = {}
        self._learnt: set[frozenset[str]] = set()

    def _candidates(self, group: Group) -> list[tuple[resizing.Attribute, ...]]:
        names = dict.fromkeys(block.weight.name for block in group.blocks if block.weight)
        return list(islice(resizing.likely_attributes(self._module, names, group.size), _ATTEMPTS))

    def cut(self, arrays: Arrays, counts: Counts) -> Rewritten:
        result, channels = self.prepared.rewritten(arrays), self.channels
        groups = {}
        for layer in (x for x in channels.wiring.layers.values() if x.groups > 1):
            inputs, depth = (
                channels.kept(x, counts)[1].sum() for x in (layer.source, layer.matrix)
            )
            groups[channels.program.nodes[layer.node].name] = int(inputs // depth)
        resizing.update_layers(result.model, groups)
        for group, number in counts.items():
            if group not in self._attributes:
                self._attributes[group] = self._candidates(group)[0]
            share = Fraction(group.size - number, group.size)
            resizing.scale_attributes(result.model, self._attributes[group], share)
        return replace(result, original=self.original)

    def repair(self, group: Group, works: Callable[[], bool]) -> bool:
        def names(attributes: Sequence[resizing.Attribute]) -> frozenset[str]:
            return frozenset(x.name for x in attributes)

        # What served one layer is likely to serve the next.
        for attributes in sorted(
            self._candidates(group)[1:], key=lambda x: names(x) not in self._learnt
        ):
            self._attributes[group] = attributes
            if works():
                self._learnt.add(names(attributes))
                return True
        self._attributes.pop(group, None)
        return False

    def parameters(self, cut: Rewritten | None) -> int:
        return sum(x.numel() for x in (self._given if cut is None else cut.model).parameters())

    @cached_property
    def _configuration(self) -> ConfigurationSearch:
        return ConfigurationSearch(unwrapped(self._module), self.channels, self.prepared.saved)

    def finish(self, cut: Rewritten, counts: Counts) -> list[str]:
        notes = ["The pruning masks are applied for good."] * (self._module is not self._given)
        if is_pretrained_kind(module := unwrapped(cut.model)):
            found = self._configuration.best(counts)
            if found.counts == counts:
                self._configuration.widths.update(module.config, found.changes)
            else:
                advice = " For one that it can, save the original as a folder and reduce that."
                notes.append(
                    "No configuration states the new widths, so from_pretrained cannot load this "
                    f"model.{advice * bool(found.counts)}"
                )
        return notes


class FolderCutter(ModuleCutter):
    refusal = "config.json cannot state a narrower width for these alone"

    def expressible(self, counts: Counts) -> Counts:
        return self._configuration.best(counts).counts

    def together(self, counts: Counts) -> list[Sequence[Group]]:
        return list(self._configuration.best(counts).sets)

    def cut(self, arrays: Arrays, counts: Counts) -> Rewritten:
        """Built anew from the changed configuration, as loading the folder would build it."""
        search: ConfigurationSearch = self._configuration
        folder: Any = self.prepared
        changes = search.best(counts).changes
        module = search.widths.rebuilt(folder.rewritten(arrays).model, changes)
        stored = read_config(folder.side.source / "config.json")
        return folder.with_config(module, search.widths.changed(stored, changes))

    def parameters(self, cut: Rewritten | None) -> int:
        """A folder may hold tensors that the module lacks, or tied ones twice."""

        def entries(module: Any) -> int:
            return sum(x.numel() for x in set(module.state_dict(keep_vars=True).values()))

        with open_tensors(self.original.side.source) as stored:
            total = sum(math.prod(shape) for shape in stored.shapes.values() if shape)
        return total if cut is None else total - entries(self._module) + entries(cut.model)

    def repair(self, group: Group, works: Callable[[], bool]) -> bool:
        return False

    def finish(self, cut: Rewritten, counts: Counts) -> list[str]:
        changes = self._configuration.best(counts).changes.items()
        settings = ", ".join(f"{'.'.join(map(str, key))} to {value:,}" for key, value in changes)
        return [f"config.json sets {settings}."]
