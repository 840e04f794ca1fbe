"""The most channels that a Hugging Face configuration can do without.

One number there often sets the width of every layer, so all of them shrink alike or not at all.
"""

from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import combinations, islice
from typing import Any, NamedTuple

from netident.formats.aten.editing import place_of
from netident.formats.pretrained.widths import ConfiguredWidths, Key
from netident.model import Op, Weight
from netident.model.coupling import Group
from netident.rewriting.shrinking.channels import Channels
from netident.rewriting.shrinking.cutting import Counts

_ATTEMPTS = 16
"""Widths to try for one set of keys. An architecture may ask for a multiple of its heads."""


class Configuration(NamedTuple):
    """
    Attributes:
        sets: The groups that each change governs.
    """

    counts: Counts
    changes: Mapping[Key, int]
    sets: Sequence[Sequence[Group]]


class ConfigurationSearch:
    def __init__(self, module: Any, channels: Channels, places: Any) -> None:
        """
        Args:
            places: For each saved weight, where its tensor lies. Tied ones have several names.
        """
        self.widths, self._channels = ConfiguredWidths(module), channels
        by_place = {place: weight for weight, place in places.items()}
        tensors = module.state_dict().items()
        self._weights: dict[str, Weight] = {
            name: by_place[place_of(x)] for name, x in tensors if place_of(x) in by_place
        }
        nodes = enumerate(channels.program.nodes)
        self._nodes = {x.detail: index for index, x in nodes if x.op is Op.WEIGHT}
        self._found: dict[frozenset[tuple[Group, int]], Configuration] = {}

    def best(self, counts: Counts) -> Configuration:
        if (key := frozenset(counts.items())) not in self._found:
            self._found[key] = found = self._search(counts)
            self._found[frozenset(found.counts.items())] = found
        return self._found[key]

    def _shapes(self, counts: Counts) -> dict[str, tuple[int, ...]]:
        cut = {block.weight for group in counts for block in group.blocks}
        shapes = {
            weight: tuple(int(mask.sum()) for mask in self._channels.kept(node, counts))
            for weight, node in self._nodes.items()
            if weight in cut
        }
        return {
            name: shapes.get(self._weights[name], shape) if name in self._weights else shape
            for name, shape in self.widths.shapes.items()
        }

    def _axes(self, group: Group) -> set[tuple[str, int]]:
        shapes = self._shapes({group: 1}).items()
        return {
            (name, axis)
            for name, shape in shapes
            if shape != self.widths.shapes[name]
            for axis, size in enumerate(self.widths.shapes[name])
            if shape[axis] != size
        }

    def _search(self, wanted: Counts) -> Configuration:
        found = Configuration({}, {}, [])
        if not wanted:
            return found
        keys = self.widths.keys_for(group.count for group in wanted)
        axes = {group: self._axes(group) for group in wanted}
        # Grouped attention states its heads twice, for the queries and for the keys.
        key_sets = [own for size in (1, 2) for own in combinations(keys, size)]
        # Smaller heads would give the same shapes as fewer of them.
        key_sets.sort(key=lambda own: not all(str(x[-1]).endswith(("head", "heads")) for x in own))
        for depth in sorted({len(group.parents) for group in wanted}):
            for own in key_sets:
                governed = set().union(*(keys[key][1] for key in own))
                groups = [
                    group
                    for group in wanted
                    if len(group.parents) == depth
                    and group not in found.counts
                    and axes[group] <= governed
                ]
                if groups and set().union(*map(axes.__getitem__, groups)) == governed:
                    values = {key: found.changes.get(key, keys[key][0]) for key in own}
                    options = islice(_options(found, groups, wanted, values), _ATTEMPTS)
                    found = next(filter(self._holds, options), found)
        return found

    def _holds(self, option: Configuration) -> bool:
        return self.widths.shapes_with(option.changes) == self._shapes(option.counts)


def _options(
    base: Configuration, groups: Sequence[Group], wanted: Counts, values: Mapping[Key, int]
) -> Iterator[Configuration]:
    """These groups and keys, all smaller by one factor, from the narrowest up."""
    size = groups[0].size
    for left in range(1, size):
        share = Fraction(left, size)
        counts = {group: group.size * (1 - share) for group in groups}
        changes = {key: value * share for key, value in values.items()}
        are_whole = all(x.denominator == 1 for x in (*counts.values(), *changes.values()))
        if are_whole and all(counts[group] <= wanted[group] for group in groups):
            yield Configuration(
                {**base.counts, **{group: int(x) for group, x in counts.items()}},
                {**base.changes, **{key: int(x) for key, x in changes.items()}},
                [*base.sets, groups],
            )
