"""Which entries of each stored tensor the trials have read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from netident.arrays import Bools, Ints
from netident.comparison.whole.noise import rounded
from netident.comparison.whole.outline import Outline
from netident.model import Op, Weight
from netident.model.gradients import moved_back, summed_to
from netident.model.program import MOVES

Entries: TypeAlias = "Bools | None"
"""Some entries of a tensor. None is all of them."""


def _join(found: dict, key: object, entries: Entries) -> None:
    if entries is not None and key in found:
        entries = None if found[key] is None else found[key] | entries
    found[key] = None if entries is None or entries.all() else entries


def entries_read(outline: Outline, rows: Mapping[int, Ints]) -> dict[Weight, Entries]:
    """Given the rows that each lookup reads. Lookups by token id read all that they can reach."""
    program, nodes = outline.program, outline.program.nodes
    needed: dict[int, Entries] = dict.fromkeys(program.outputs.values())
    for index, node in enumerate(nodes):
        for place, operand in enumerate(node.operands if node.varies else ()):
            if nodes[operand].varies or not outline.weighted[operand]:
                continue
            entries = None
            if index in rows and not place and index not in outline.token_rows:
                shape = nodes[operand].shape
                hit = np.isin(np.arange(shape[0]), rows[index]).reshape(
                    -1, *(1,) * (len(shape) - 1)
                )
                entries = None if hit.all() else np.broadcast_to(hit, shape)
            _join(needed, operand, entries)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.varies or index not in needed:
            continue
        own, shapes = needed[index], [nodes[x].shape for x in node.operands]
        for place, operand in enumerate(node.operands):
            if not outline.weighted[operand] or (operand in needed and needed[operand] is None):
                continue
            entries = None
            if node.op in (Op.SLICE, Op.TAKE) or (own is not None and node.op in MOVES):
                wanted = np.broadcast_to(True if own is None else own, node.shape)[None]
                entries = moved_back(node, wanted, shapes, place)[0] > 0
            elif own is not None and node.op in (Op.ADD, Op.MUL, Op.UNIT, Op.WHERE):
                entries = summed_to(own[None], shapes[place])[0] > 0
            _join(needed, operand, entries)
    return {nodes[k].detail: x for k, x in needed.items() if nodes[k].op is Op.WEIGHT}


class Coverage:
    """Of one model, over all trials so far."""

    def __init__(self) -> None:
        self.read: dict[Weight, Entries] = {}
        self.reachable: dict[Weight, Entries] = {}

    def add(self, outline: Outline, hits: Mapping[int, Ints] | None) -> None:
        """Given the rows that each lookup read, or None for a program that was not run."""
        reach = {}
        for index in (k for k, x in enumerate(outline.program.nodes) if x.op is Op.LOOKUP):
            rows = (hits or {}).get(index, np.zeros(0, dtype=np.intp))
            table, picker = outline.program.nodes[index].operands
            count = outline.program.nodes[table].shape[0]
            low, high = outline.ranges.get(picker, (np.array(0), np.array(count)))
            ends = np.clip(
                np.nan_to_num([low.min(initial=count), high.max(initial=0)]), 0, count - 1
            )
            reach[index] = np.union1d(rows, np.arange(int(ends[0]), int(ends[1]) + 1))
        for found, rows_read in ((self.read, hits), (self.reachable, reach)):
            if rows_read is None:
                continue
            for weight, entries in entries_read(outline, rows_read).items():
                _join(found, weight, entries)

    def unread(self, other: "Coverage") -> Iterator[tuple[Weight, Bools]]:
        """Tensors that were read in part, unless the other model read the same part of a copy."""
        for weight, entries in self.read.items():
            twins = (
                twin
                for twin, theirs in other.read.items()
                if entries is not None and theirs is not None
                and np.array_equal(entries.squeeze(), theirs.squeeze())
            )  # fmt: skip
            if entries is not None and not any(are_equal(weight, twin) for twin in twins):
                yield weight, entries

    def missed(self, other: "Coverage") -> list[Weight]:
        """Those of them with entries that some input of the shapes tried would have read."""
        return [
            weight
            for weight, entries in self.unread(other)
            if (reach := self.reachable[weight]) is None or (reach & ~entries).any()
        ]


def are_equal(a: Weight, b: Weight) -> bool:
    """As they are, or after rounding the finer one."""
    x, y = a.read().squeeze(), b.read().squeeze()
    narrow = [w.precision for w in (a, b) if w.precision.name in ("float16", "bfloat16")]
    if x.shape != y.shape:
        return False
    return np.array_equal(x, y) or any(np.array_equal(rounded(x, p), rounded(y, p)) for p in narrow)


def partial_lengths(parts: Sequence[tuple[Weight, Bools]]) -> list[int]:
    """The lengths of the axes along which these tensors were read in part."""
    return [
        length
        for _, entries in parts
        for axis, length in enumerate(entries.shape)
        if not np.moveaxis(entries, axis, 0).reshape(length, -1).any(axis=1).all()
    ]
