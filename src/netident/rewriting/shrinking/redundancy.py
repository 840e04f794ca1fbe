"""Finding dead, constant and duplicate channels, and the weights that make them unnecessary."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.model import Weight
from netident.model.coupling import Group
from netident.network import FLOAT32
from netident.rewriting.shrinking.channels import Channels, Placement
from netident.rewriting.shrinking.linear import Linear, WeightEdits
from netident.structure.clones import Symmetry, find_clones

_SKETCH = 12
"""Random directions in which rows of weights are compared. Their values then have to agree too."""
_ROUNDINGS = 16
"""Of the stored weights, by which duplicates may differ: a rescaled copy was rounded twice, and
a BatchNorm after it has four tensors more. Sixteen-bit weights get float32's allowance, since
theirs would cover real differences."""
_FLOAT64_NOISE = 2.0**-44
"""Room for the float64 rounding of a few layers, and far below what float32 can store."""
_GLIMPSE = 8
"""Rows of a matrix in which nearly every column already shows that it is not zero."""


class Redundancy(IntEnum):
    NEEDED = 0
    DEAD = 1
    CONSTANT = 2
    DUPLICATE = 3


@dataclass
class Removal:
    """Channels that nothing needs once `tensors` replace the stored ones.

    Attributes:
        kinds: For each channel of each group.
        originals: For each duplicate, the channel that stands in for it.
        constants: Also those that have to stay, to supply what the others did.
        rounded: The groups whose removal changes some numbers.
        folded: Those of them whose constants moved into a bias.
        unwritable: Those with constants that stay, because their readers cannot be changed.
    """

    tensors: Mapping[Weight, Floats]
    kinds: dict[Group, Ints] = field(default_factory=dict)
    originals: dict[Group, dict[int, int]] = field(default_factory=dict)
    constants: dict[Group, set[int]] = field(default_factory=dict)
    rounded: set[Group] = field(default_factory=set)
    folded: set[Group] = field(default_factory=set)
    unwritable: set[Group] = field(default_factory=set)

    def within_kept(self, group: Group, *, varying: bool = False) -> Bools:
        """For each channel, whether the heads or groups that it lies in stay, and perhaps vary."""
        kept = np.ones(group.shape, dtype=bool)
        for parent in (x for x in group.parents if x in self.kinds):
            own = (*parent.parents, parent)
            if set(own) <= set(group.parents):
                order = np.argsort([group.parents.index(x) for x in own])
                shape = [x.size if x in own else 1 for x in group.parents]
                stays = self.kinds[parent] == Redundancy.NEEDED
                stays[list(self.constants[parent]) * varying] = False
                kept &= stays.reshape(parent.shape).transpose(order).reshape(*shape, 1)
        return kept.ravel()

    def counts(self, group: Group) -> Ints:
        """How many go from each head or group that stays."""
        gone = (self.kinds[group] != Redundancy.NEEDED).reshape(-1, group.size).sum(axis=1)
        return gone[self.within_kept(group)[:: group.size]]

    def indices(self, group: Group) -> Ints:
        """The channels that stay, where `counts` are all the same."""
        is_gone = (self.kinds[group] != Redundancy.NEEDED).reshape(group.shape)
        order = np.argsort(is_gone, axis=-1, kind="stable")
        return order[..., : group.size - int(self.counts(group).min())]


def find_removal(
    channels: Channels,
    limits: Mapping[Group, int],
    may_round: Container[Group],
    unfolded: Container[Group] = (),
) -> Removal:
    """
    Args:
        limits: The most channels to take from each group, or from each head that it lies in.
        may_round: The groups in which constants may be folded and duplicates merged.
        unfolded: Those whose constants must not move into a bias.
    """
    search = _RedundancyFinder(channels, limits)
    groups = [group for group in channels.groups if limits.get(group)]
    for depth in sorted({len(group.parents) for group in groups}):
        level = [group for group in groups if len(group.parents) == depth]
        # Backwards, since what only dead channels read is dead.
        for group in level[::-1]:
            search.drop_unread(group)
        for group in level:
            search.drop_constants(group, group in may_round, group not in unfolded)
            if group in may_round:
                search.merge_duplicates(group)
        for group in level[::-1]:
            search.drop_unread(group)
    return search.removal


def masked_channels(channels: Channels, group: Group) -> int:
    """How many channels of a group no layer reads, or every layer finds fixed."""
    search = _RedundancyFinder(channels, {})
    places = channels.inputs_of[group]
    return int(np.all([channels.is_fixed(x) | ~search.is_read(x) for x in places], axis=0).sum())


class _RedundancyFinder:
    def __init__(self, channels: Channels, limits: Mapping[Group, int]) -> None:
        self.channels, self.limits, self.edits = channels, limits, WeightEdits(channels.wiring)
        self.removal = Removal(self.edits.tensors)
        for group in channels.groups:
            self.removal.kinds[group] = np.zeros(group.count, dtype=np.intp)
            self.removal.originals[group], self.removal.constants[group] = {}, set()

    def _open(self, group: Group) -> Bools:
        return (self.removal.kinds[group] == Redundancy.NEEDED) & self.removal.within_kept(
            group, varying=True
        )

    def _take(self, group: Group, wanted: Ints, kind: Redundancy) -> Bools:
        """Mark as many of these channels as the limit allows, and say which."""
        kinds, rows = self.removal.kinds[group], wanted // group.size
        room = self.limits[group] - (kinds != Redundancy.NEEDED).reshape(-1, group.size).sum(axis=1)
        order = np.argsort(rows, kind="stable")
        turns = np.empty(len(rows), dtype=np.intp)
        turns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        taken = turns < room[rows]
        kinds[wanted[taken]] = kind
        return taken

    def _staying(self, size: int, groups: list[tuple[Group, Ints]]) -> Bools:
        stays = np.ones(size, dtype=bool)
        for group, positions in groups:
            if group in self.removal.kinds:
                stays[positions[self.removal.kinds[group] != Redundancy.NEEDED]] = False
        return stays

    def _live_outputs(self, layer: Linear) -> Bools:
        size = self.channels.program.nodes[layer.node].shape[layer.axis]
        return self._staying(size, self.channels.computed_by[layer]).reshape(layer.groups, -1)

    def is_read(self, place: Placement) -> Bools:
        """For each channel, whether it has a weight to an output of the layer that stays."""
        matrix, live = self.edits.matrix(place.layer), self._live_outputs(place.layer)
        live = live[:, :, None, None]
        read: Any = ((matrix[:, :_GLIMPSE] != 0) & live[:, :_GLIMPSE]).any(axis=(1, 3))
        doubtful = np.flatnonzero(~read.all(axis=0))
        read[:, doubtful] = ((matrix[:, :, doubtful] != 0) & live).any(axis=(1, 3))
        return read.ravel()[place.positions].any(axis=1)

    def drop_unread(self, group: Group) -> None:
        unread = self._open(group)
        for place in self.channels.inputs_of[group]:
            if unread.any():
                unread &= ~self.is_read(place)
        self._take(group, np.flatnonzero(unread), Redundancy.DEAD)

    def drop_constants(self, group: Group, may_round: bool, may_fold: bool) -> None:
        """Zeros just go. Other constants move into a bias where they can, and else into one of
        them that stays: zero padding makes a constant channel count less at the borders.
        """
        places, is_constant = self.channels.inputs_of[group], self._open(group)
        fixed = [self.channels.is_fixed(place) for place in places]
        if not (is_constant := is_constant & np.any(fixed, axis=0)).any():
            return
        read = [self.is_read(place) for place in places]
        found = np.flatnonzero(is_constant & np.all(np.array(fixed) | ~np.array(read), axis=0))
        self.removal.constants[group].update(found.tolist())
        values = [
            np.where(is_read[found, None, None], self.channels.values(x, found, fixed=True), 0.0)
            for x, is_read in zip(places, read, strict=True)
        ]
        is_zero = ~np.any([x.any(axis=(1, 2)) for x in values], axis=0)
        self._take(group, found[is_zero], Redundancy.CONSTANT)
        if not may_round or is_zero.all():
            return
        found = found[~is_zero]
        uses = [(x, own[~is_zero]) for x, own in zip(places, values, strict=True) if own.any()]
        if not all(self.edits.can_write(place.layer) for place, _ in uses):
            self.removal.unwritable.add(group)
            return
        folds = [may_fold and self._can_fold(place, found, own) for place, own in uses]
        patterns = [own for (_, own), can_fold in zip(uses, folds, strict=True) if not can_fold]
        keepers = (
            _proportional(patterns, found // group.size) if patterns else np.full(len(found), -1)
        )
        going = np.flatnonzero(keepers != np.arange(len(found)))
        going = going[self._take(group, found[going], Redundancy.CONSTANT)]
        for (place, own), can_fold in zip(uses, folds, strict=True) if len(going) else ():
            self.removal.rounded.add(group)
            if can_fold:
                self.removal.folded.add(group)
                self._fold(place, found[going], own[going])
            else:
                scales = _ratios(own[going], own[keepers[going]])
                self._merge(place, found[going], found[keepers[going]], scales)

    def _shifts(self, place: Placement, chosen: Ints, values: Floats) -> Floats:
        """What uniform channels add to each output of a layer."""
        matrix = self.edits.matrix(place.layer)
        inputs = np.zeros(matrix.shape[0] * matrix.shape[2])
        inputs[place.positions[chosen]] = values[:, :, 0]
        inputs = inputs.reshape(len(matrix), -1)
        used = np.flatnonzero(inputs.any(axis=0))
        weights = matrix[:, :, used].astype(np.float64).sum(axis=3)
        return (
            np.einsum("goi,gi->go", weights, inputs[:, used]) * self._live_outputs(place.layer)
        ).ravel()

    def _can_fold(self, place: Placement, chosen: Ints, values: Floats) -> bool:
        layer, nodes = place.layer, self.channels.program.nodes
        is_one_matrix = layer.layout == "kernel" or np.prod(nodes[layer.matrix].shape[:-2]) == 1
        spread = np.abs(values - values[:, :, :1]).max(axis=2)
        if not is_one_matrix or (spread > _FLOAT64_NOISE * np.abs(values[:, :, 0])).any():
            return False
        return self.edits.bias_change(layer, self._shifts(place, chosen, values)) is not None

    def _fold(self, place: Placement, chosen: Ints, values: Floats) -> None:
        if change := self.edits.bias_change(place.layer, self._shifts(place, chosen, values)):
            self.edits.add(*change)
        self.edits.move_columns(place.layer, place.positions[chosen].ravel(), None, np.empty(0))

    def _merge(self, place: Placement, copies: Ints, keepers: Ints, scales: Floats) -> None:
        old, new = (place.positions[x].ravel() for x in (copies, keepers))
        self.edits.move_columns(place.layer, old, new, np.repeat(scales, place.positions.shape[1]))

    def merge_duplicates(self, group: Group) -> None:
        """Of channels with proportional weights, those whose values are proportional too."""
        places, found = self.channels.inputs_of[group], np.flatnonzero(self._open(group))
        found = np.setdiff1d(found, list(self.removal.constants[group]))
        if len(found) < 2 or not all(self.edits.can_write(place.layer) for place in places):
            return
        found, classes, tolerance = self._alike_weights(group, found)
        if not len(found):
            return
        values = [self.channels.values(place, found, fixed=False) for place in places]
        # Saturated channels look constant, and so alike, though they are not.
        varies = np.all(
            [
                np.ptp(x, axis=2).max(axis=1) > tolerance**0.5 * np.abs(x).max(axis=(1, 2))
                for x in values
            ],
            axis=0,
        )
        found, classes, values = found[varies], classes[varies], [x[varies] for x in values]
        keepers = _proportional(values, classes, tolerance)
        going = np.flatnonzero(keepers != np.arange(len(found)))
        going = going[self._take(group, found[going], Redundancy.DUPLICATE)]
        copies, originals = found[going], found[keepers[going]]
        self.removal.originals[group].update(zip(copies.tolist(), originals.tolist(), strict=True))
        for place, own in zip(places, values, strict=True) if len(going) else ():
            self.removal.rounded.add(group)
            scales = _ratios(own[going], own[keepers[going]])
            # Within the noise of the test, a ratio of one is meant, and adds no rounding.
            scales = np.where(
                np.abs(np.abs(scales) - 1) < tolerance / _ROUNDINGS, np.sign(scales), scales
            )
            self._merge(place, copies, originals, scales)

    def _alike_weights(self, group: Group, found: Ints) -> tuple[Ints, Ints, float]:
        """The channels whose weights in every layer are a multiple of another's, a number that is
        equal for such channels, and the relative rounding of those weights.
        """
        classes, tolerance = found // group.size, _FLOAT64_NOISE
        if not self.channels.outputs_of[group]:
            return found[:0], classes[:0], tolerance
        for layer, positions in self.channels.outputs_of[group]:
            matrix = self.edits.matrix(layer)
            stored = self.channels.wiring.stored.get(layer.matrix)
            unit = min(FLOAT32.relative, (stored.precision if stored else FLOAT32).relative)
            tolerance = max(tolerance, _ROUNDINGS * unit)
            live = self._staying(len(matrix) * matrix.shape[2], self.channels.read_by[layer])
            directions = np.random.default_rng(0).normal(size=(*matrix.shape[2:], _SKETCH))
            # A depthwise filter has one input, which goes only if the filter does.
            directions *= live.reshape(len(matrix), -1, 1, 1).any(axis=0)
            rows = matrix.reshape(-1, *matrix.shape[2:])[positions[found]]
            rows = rows.reshape(*rows.shape[:2], -1).astype(np.float64)
            sketch = (rows @ directions.reshape(-1, _SKETCH)).reshape(len(found), -1)
            sizes = np.abs(sketch).max(axis=1, keepdims=True, initial=0.0)
            slack = np.broadcast_to(tolerance * sizes, sketch.shape)
            keeper = find_clones(sketch, Symmetry(scales=True, flips=True), slack).keeper
            _, classes, sizes = np.unique(
                classes * len(found) + keeper, return_inverse=True, return_counts=True
            )
            found, classes = found[sizes[classes] > 1], classes[sizes[classes] > 1]
            if not len(found):
                break
        return found, classes, tolerance


def _ratios(copies: Floats, keepers: Floats) -> Floats:
    squares = np.einsum("ijk,ijk->i", keepers, keepers)
    return np.einsum("ijk,ijk->i", copies, keepers) / np.where(squares == 0, 1.0, squares)


def _proportional(values: list[Floats], classes: Ints, tolerance: float = _FLOAT64_NOISE) -> Ints:
    """For each channel, one of its class that it is a multiple of in all these readings.

    The largest stands for the others, so that their weights shrink as they are added to its own.
    """
    keepers = np.full(len(classes), -1)
    sizes = [np.sqrt(np.einsum("ijk,ijk->i", x, x)) for x in values]
    # Rounding must not decide between equal sizes, so that the first of exact copies stays.
    waiting = np.lexsort((-np.sum(sizes, axis=0).astype(np.float32), classes))
    while len(waiting):
        firsts = waiting[np.searchsorted(classes[waiting], classes[waiting])]
        fits = np.ones(len(waiting), dtype=bool)
        for x, size in zip(values, sizes, strict=True):
            left = x[waiting] - _ratios(x[waiting], x[firsts])[:, None, None] * x[firsts]
            fits &= np.sqrt(np.einsum("ijk,ijk->i", left, left)) <= tolerance * size[waiting]
        fits |= waiting == firsts
        keepers[waiting[fits]] = firsts[fits]
        waiting = waiting[~fits]
    return keepers
