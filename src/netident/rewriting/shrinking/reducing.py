"""Removing a whole model's redundant channels, and keeping only what `compare` confirms."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from netident.comparison import Verdict
from netident.comparison.whole import WholeComparison
from netident.display import count, listed, one_line
from netident.model import Op, Tensors
from netident.model.coupling import Group
from netident.parallel import Progress
from netident.rewriting.editable import Editable, Rewritten
from netident.rewriting.shrinking.cutting import Counts, Cutter, TensorCutter
from netident.rewriting.shrinking.redundancy import (
    Redundancy,
    Removal,
    find_removal,
    masked_channels,
)
from netident.rewriting.shrinking.results import LayerChannels, WholeReduction
from netident.rewriting.shrinking.sizes import ReferenceRuns
from netident.rewriting.shrinking.storage import unchanged

_LAST = "a layer needs one channel"
_SUPPLIES = "it takes a constant channel to supply what no bias can, as at a padded border"
_UNEVEN = "every head or group of a layer must keep the same number"
_UNCONFIRMED = "the check did not confirm that the function stays the same without them"
_ROUNDS = "removing them would change weights, which exact forbids"
_LATE = "the time ran out before their removal was checked"
_COMPUTED = "the weights that would take them over are computed or quantised"
_LARGER = "stating the new sizes would take more room than they do"


class _Attempt(NamedTuple):
    counts: Counts
    removal: Removal
    cut: Rewritten | None = None
    doubts: Sequence[Tensors] = ()
    check: WholeComparison | None = None


def reduce_whole(
    editable: Editable, *, exact: bool, timeout: float, rng: np.random.Generator, progress: Progress
) -> WholeReduction:
    """
    Args:
        timeout: Seconds to look for a part of the removal that passes, if all of it does not.
    """
    progress("Looking for redundant channels")
    with np.errstate(all="ignore"):
        return _Reducer(editable, exact, timeout, rng, progress).run()


def _cutter_for(editable: Editable, rng: np.random.Generator) -> Cutter:
    if editable.side.kind in ("weights", "file"):
        return TensorCutter(editable, rng)
    if editable.side.kind == "onnx":
        from netident.rewriting.shrinking.graphs import OnnxCutter

        return OnnxCutter(editable, rng)
    from netident.rewriting.shrinking.modules import FolderCutter, ModuleCutter

    return (FolderCutter if editable.side.kind == "folder" else ModuleCutter)(editable, rng)


class _Reducer:
    def __init__(
        self,
        editable: Editable,
        exact: bool,
        timeout: float,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self.original, self.exact, self.timeout, self.progress = editable, exact, timeout, progress
        self.cutter = _cutter_for(editable, rng)
        self.channels = channels = self.cutter.channels
        free = {group: group.size - 1 for group in channels.groups if group not in channels.mixed}
        self.found = find_removal(channels, free, free)
        self.reasons: dict[Group, str] = {}
        self.unfolded: set[Group] = set()
        self.doubted: set[Group] = set()
        self.notes: list[str] = []

    @cached_property
    def deadline(self) -> float:
        """The clock starts when it is first read, which is after the first failure."""
        return time.monotonic() + self.timeout

    def run(self) -> WholeReduction:
        cutter, groups = self.cutter, self.channels.groups
        rounded = set() if self.exact else self.found.rounded
        self.reasons |= dict.fromkeys(self.found.rounded - rounded, _ROUNDS)
        best = self._settled(groups, rounded, explain=True)
        if best.counts:
            self.progress(f"Cutting {count(len(best.counts), 'layer')}")
            best = self._confirmed(self._running(best, rounded), rounded)
        if best.cut is not None and cutter.is_larger(best.cut):
            self.reasons |= dict.fromkeys(best.counts, _LARGER)
            best = self._settled((), ())
        if best.cut is not None:
            self.notes += (*cutter.finish(best.cut, best.counts), *self.original.training.notes)
        order = (x for x in self.channels.coupling.groups if x in self.found.kinds)
        return WholeReduction(
            name=self.original.model.name,
            layers=tuple(self._layer(group, best) for group in order),
            original_parameters=cutter.parameters(None),
            parameters=cutter.parameters(best.cut),
            check=best.check,
            notes=(*self.notes, *self._unexamined()),
            scope=tuple(getattr(self.original.model, "scope", ())),
            _rewritten=best.cut or unchanged(self.original),
        )

    def _settled(
        self, groups: Collection[Group], rounded: Collection[Group], *, explain: bool = False
    ) -> _Attempt:
        """The most that can go from these groups. A channel that stays may need others."""
        removal, limits = self.found, _totals(self.found)
        wanted = {group: limit for group, limit in limits.items() if group in groups}
        is_stale = bool(self.unfolded) or wanted != limits or not removal.rounded <= set(rounded)
        while True:
            if is_stale:
                removal = find_removal(self.channels, wanted, rounded, self.unfolded)
            limits = _totals(removal)
            even = {group: n for group in limits if (n := int(removal.counts(group).min()))}
            wanted = dict(self.cutter.expressible(even))
            for group in (x for x in limits if explain and wanted.get(x) != limits[x]):
                is_refused = wanted.get(group) != even.get(group)
                self.reasons.setdefault(group, self.cutter.refusal if is_refused else _UNEVEN)
            if wanted == limits:
                return _Attempt(limits, removal)
            is_stale = True

    def _rewritten(self, attempt: _Attempt) -> Rewritten:
        indices = {group: attempt.removal.indices(group) for group in attempt.counts}
        arrays = self.channels.coupling.selected(indices, attempt.removal.tensors)
        return self.cutter.cut(arrays, attempt.counts)

    def _cut(self, attempt: _Attempt) -> _Attempt:
        """With the model, if it runs and gives about the original's outputs."""
        cut = self._rewritten(attempt)
        if (doubts := self._runs.doubts_about(cut)) is None:
            return attempt._replace(cut=None)
        return attempt._replace(cut=cut, doubts=doubts)

    @cached_property
    def _runs(self) -> ReferenceRuns:
        return ReferenceRuns(self.original, self.channels.program.arithmetic.relative)

    def _running(self, attempt: _Attempt, rounded: Collection[Group]) -> _Attempt:
        """Without the groups whose number the model's own code or graph depends on."""
        if (whole := self._cut(attempt)).cut is not None:
            return whole
        usable: list[Group] = []
        for groups in self.cutter.together(attempt.counts):
            self.progress(f"Trying {one_line(groups[0].name)} alone")
            if time.monotonic() > self.deadline:
                self.reasons |= dict.fromkeys(groups, _LATE)
                continue
            if self._can_run(groups, rounded):
                usable += groups
            else:
                self.reasons |= dict.fromkeys(groups, self.cutter.refusal)
        attempt = self._settled(usable, rounded)
        return self._cut(attempt) if attempt.counts else attempt

    def _can_run(self, groups: Sequence[Group], rounded: Collection[Group]) -> bool:
        alone = self._settled(groups, rounded)
        works = partial(self._works, alone)
        if works():
            return True
        # The fault may lie with the new weights, and not with the sizes.
        if self._unfolding(groups, lambda: self._works(self._settled(groups, rounded))):
            return True
        if self.cutter.repair(groups[0], works):
            return True
        return bool(alone.removal.rounded) and self._runs.can_run(self._rewritten(alone))

    def _unfolding(self, groups: Collection[Group], passes: Callable[[], bool]) -> bool:
        """Keep one constant channel in each of these groups, if that passes.

        What a constant adds can depend on the input's size, as under a sum over positions, or on
        its mask, as for a head that can attend to nothing. No bias does that.
        """
        folded = {x for x in groups if x in self.found.folded} - self.unfolded
        self.unfolded |= folded
        if folded and passes():
            self.reasons |= dict.fromkeys(folded, _SUPPLIES)
            return True
        self.unfolded -= folded
        return False

    def _works(self, attempt: _Attempt) -> bool:
        return time.monotonic() <= self.deadline and (
            not attempt.counts or self._cut(attempt).cut is not None
        )

    def _compare(self, cut: Rewritten, example: Tensors | None = None) -> WholeComparison:
        # Only EQUIVALENT counts here, so no time goes into looking for a witness.
        return cut.check(example=example, exact=self.exact, timeout=0, progress=self.progress)

    def _checked(self, attempt: _Attempt) -> _Attempt | None:
        if attempt.cut is None:
            return None
        # The example's own size comes last, since its comparison is the one that is reported.
        for example in (*attempt.doubts[::-1], None):
            if (check := self._compare(attempt.cut, example)).verdict is not Verdict.EQUIVALENT:
                return None
        return attempt._replace(check=check)

    def _confirmed(self, attempt: _Attempt, rounded: Collection[Group]) -> _Attempt:
        """All of it if `compare` agrees, and else as much as halving finds within the time."""
        if not attempt.counts:
            return attempt
        if checked := self._checked(attempt):
            return checked
        best, sets = self._settled((), ()), self.cutter.together(attempt.counts)

        def passes(groups: Collection[Group], merging: Collection[Group]) -> bool:
            nonlocal best
            trial = self._settled(groups, merging)
            if trial.counts == best.counts:
                return True
            found = self._checked(self._cut(trial))
            best = found or best
            return found is not None

        heads = {parent for group in self.channels.coupling.groups for parent in group.parents}
        if self._unfolding(heads & set(attempt.counts), lambda: passes(attempt.counts, rounded)):
            return best
        if time.monotonic() < self.deadline:
            itself = self._compare(self.original.rewritten({}))
            if itself.verdict is not Verdict.EQUIVALENT:
                self.reasons |= dict.fromkeys(attempt.counts, "no removal can be checked")
                first = itself.message.partition("\n")[0]
                self.notes.append(f"Compared with an unchanged copy, the model is {first}")
                return best
        taken: list[Group] = []
        merged: list[Group] = []
        # First what changes no number, and then what is folded or merged.
        self._grow(taken, sets, lambda more: passes([*taken, *more], ()))
        later = [own for own in sets if set(own) & set(rounded) and own[0] in taken]
        self._grow(merged, later, lambda more: passes(taken, [*merged, *more]))
        return best

    def _grow(
        self,
        accepted: list[Group],
        sets: Sequence[Sequence[Group]],
        passes: Callable[[list[Group]], bool],
    ) -> None:
        groups = [group for own in sets for group in own]
        if time.monotonic() > self.deadline:
            self.reasons |= dict.fromkeys(groups, _LATE)
            self.doubted.update(groups)
        elif not groups or passes(groups):
            accepted += groups
        elif len(sets) > 1:
            self._grow(accepted, sets[: len(sets) // 2], passes)
            self._grow(accepted, sets[len(sets) // 2 :], passes)
        elif self._unfolding(groups, lambda: passes(groups)):
            accepted += groups
        else:
            self.reasons |= dict.fromkeys(groups, _UNCONFIRMED)
            self.doubted.update(groups)

    def _layer(self, group: Group, best: _Attempt) -> LayerChannels:
        found, outer = self.found, self.found.within_kept(group)
        kinds = np.where(outer, found.kinds[group], Redundancy.NEEDED)
        dead = np.flatnonzero(kinds == Redundancy.DEAD).tolist()
        constant = sorted(
            x for x in found.constants[group] if outer[x] and kinds[x] != Redundancy.DEAD
        )
        duplicates = sorted(found.originals[group].items())
        # The findings rest on one trace and on random values, so they wait for the check.
        if group in self.doubted:
            taken = best.removal.kinds[group] != Redundancy.NEEDED
            dead, constant, duplicates = (
                [x for x in dead if taken[x]],
                [x for x in constant if taken[x]],
                [],
            )
        removed = int(best.removal.counts(group).sum()) if group in best.counts else 0
        reason = None
        if (total := len(dead) + len(constant) + len(duplicates)) > removed:
            reason = self.reasons.get(group) or self._needed_because(group, total)
        return LayerChannels(
            group.name,
            group.count,
            tuple(dead),
            tuple(constant),
            tuple(duplicates),
            removed,
            reason,
        )

    def _needed_because(self, group: Group, total: int) -> str:
        if total == group.count:
            return _LAST
        if total == np.count_nonzero(self.found.kinds[group]):
            return "channels that stay in other layers read them"
        return _COMPUTED if group in self.found.unwritable else _SUPPLIES

    @property
    def _is_quantised(self) -> bool:
        matrices = (x.read() for x in self.channels.program.weights if len(x.shape) > 1)
        return any(x.itemsize == 1 and x.dtype != bool for x in matrices)

    def _unexamined(self) -> Iterator[str]:
        channels = self.channels
        for reason in (_UNCONFIRMED, _LATE):
            if names := [
                x.name for x in channels.groups if x in self.doubted and self.reasons[x] == reason
            ]:
                yield f"Some channels of {listed(names, 3)} seemed redundant, but {reason}."
        nodes = channels.program.nodes
        if (
            any(nodes[k].op is Op.OPAQUE for k in channels.program.outputs.values())
            and not channels.groups
        ):
            opaque = next(x.detail.label for x in nodes if x.op is Op.OPAQUE)
            yield f"netident cannot see into {one_line(opaque)}."
        if self._is_quantised:
            yield "It is quantised, which hides redundant channels. Use the model from before that."
            return
        mixed = (x for x in channels.groups if x in channels.mixed and not x.parents)
        if masked := {x: n for x in mixed if (n := masked_channels(channels, x))}:
            yield (
                f"{count(sum(masked.values()), 'masked channel')} in "
                f"{listed([x.name for x in masked], 3)} cannot go: "
                f"{listed([channels.mixed[x] for x in masked], 1, '; ')}."
            )
        # What lies in one tensor only is computed by no layer, as a flattened image's positions.
        pinned = [x for x in channels.coupling.groups if x.pinned]
        positions = {x.pinned for x in pinned} - {
            x.pinned for x in pinned if len({y.weight for y in x.blocks}) > 1
        }
        if obstacles := {
            k: x for k, x in channels.coupling.obstacles.items() if k not in positions
        }:
            names = list(dict.fromkeys(name for own in obstacles.values() for name in own))
            yield (
                f"Some channels of {listed(names, 2)} were not examined: "
                f"{listed(list(obstacles), 2, '; ')}."
            )


def _totals(removal: Removal) -> dict[Group, int]:
    return {x: n for x in removal.kinds if (n := int(removal.counts(x).max(initial=0)))}
