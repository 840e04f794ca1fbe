"""The judge of EQUIVALENT: trials at enough shapes and inputs to exercise everything stored."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

import numpy as np

from netident.comparison.whole import entries
from netident.comparison.whole.aiming import special_tokens
from netident.comparison.whole.batches import parting_batches
from netident.comparison.whole.coverage import Coverage, are_equal, partial_lengths
from netident.comparison.whole.domain import PATTERNS, AxisSizes
from netident.comparison.whole.judging import Stage, UnmatchedUnits
from netident.comparison.whole.magnitudes import other_magnitudes
from netident.comparison.whole.noise import is_coarse
from netident.comparison.whole.outline import Outline
from netident.comparison.whole.partners import objections
from netident.comparison.whole.passes import Pass
from netident.comparison.whole.trials import (
    CHEAP,
    Pair,
    ShapesDifferError,
    Trial,
    TrialResult,
    seconds,
)
from netident.display import listed
from netident.errors import InputError
from netident.model import Guard, Op, Tensors, Weight

_UNROLLED = 1.2
"""Times the first trial's nodes. Other shapes add a few, and a loop over positions adds many."""
_WORTHWHILE, _AFFORDABLE = 1.5, 60.0
"""Estimated seconds of a pass that something hints at, and of one that the verdict needs."""
_LONG = 300
"""Past the usual reach of relative positions (128) and of short windows (256)."""
_SCALES = (30.0, 1 / 30)
"""Of real inputs: large ones bring out terms of high degree, and small ones biases and epsilons."""
_HUGE = 1e4
"""Of real inputs, where there are products: each degree then gains four digits on the one below."""
_SPIKES = (1e35, 1e28, 1e21, 1e14, 1e7)
"""Values for exponentials and poles, from the top of float32 down. A softmax shows a change only
between its rounding and its saturation, which are eight digits apart."""
_PER_NODE = 5e-5
"""Seconds. It counts where a loop is unrolled, and the program grows with the input."""
_FEW = 0.01
"""The share of a tensor's entries that a change may have, and still be lost in a unit's noise."""
_PARTING_BATCHES = 3
"""Trials of those. If that many pass, the models only round otherwise in large batches."""
_UNUSUAL_DRAWS = 12
"""A ReLU switches a feature off on half of them."""
_MORE_TRIES = 12
"""Further trials for branches and rows: every pairing of three masks and three scales, and more."""


@dataclass
class Examination:
    """
    Attributes:
        reason: Why the models were not shown equivalent. None if they were.
        outcome: The last trial.
        cause: What a check has already shown about the failure.
        misfit: Where the outputs' shapes differ, if they do.
        overflow: A large input at which only one runtime fails, if that is the reason.
        unusual: The inputs that were tried at other magnitudes.
        parting: One of those, or the example, on which the originals differ after all.
    """

    reason: str | None = None
    outcome: TrialResult | None = None
    failure: UnmatchedUnits | None = None
    suspects: entries.Outliers | entries.OddRows | None = None
    cause: str | None = None
    misfit: ShapesDifferError | None = None
    overflow: Tensors | None = None
    unusual: list[Tensors] = field(default_factory=list)
    parting: Tensors | None = None
    sizes: list[AxisSizes] = field(default_factory=list)
    sensitivity: float = 0.0
    profile: tuple[Stage, ...] = ()
    notes: list[str] = field(default_factory=list)


class _NotShownError(Exception):
    pass


def examine(pair: Pair) -> Examination:
    examination = _Examiner(pair)
    try:
        examination.run()
    except _NotShownError as stop:
        examination.finding.reason = str(stop)
    except ShapesDifferError as misfit:
        examination.finding.reason, examination.finding.misfit = str(misfit), misfit
    return examination.finding


def differing_settings(pair: Pair) -> dict[str, tuple[object, object]]:
    a, b = (model.settings for model in pair.models)
    return {key: (a[key], b[key]) for key in a if key in b and a[key] != b[key]}


class _Examiner:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.domain, self.finding = pair, pair.domain, Examination()
        self.coverage = Coverage(), Coverage()
        self.branches: dict[tuple[int, str, object], set[object]] = defaultdict(set)
        self.has_guards = False
        self.patterns: set[str] = set()
        self.is_unrolled = False

    def run(self) -> None:
        sizes = self.domain.sizes
        main = self.check(Trial(sizes, is_main=True))
        self.program, self.program_of_b = (own.program for own in main.run.passes)
        self.cost = seconds(self.program)
        self.overhead = _PER_NODE * len(self.program.nodes)
        if main.run.needed_noise or entries.has_idle_taps(self.program):
            self.look_beneath_the_noise(main)
        outlines = [own.setup.outline for own in main.run.passes]
        del main
        if any(outline.explosive for outline in outlines):
            self.try_spikes(any(map(_spikes_reach_a_softmax, outlines)))
        if (
            self.domain.has("real")
            and self.cost < CHEAP
            and all(map(_is_plain_polynomial, outlines))
        ):
            # Here the two bends of a clip pass for clones. Real ones were tested above.
            self.check(Trial(sizes, scale=_HUGE, stirs=False), may_overflow=True)
        if any(outline.has_long_products for outline in outlines):
            self.check(Trial(sizes, opens=True))
        # Without guards, the first trial had every other kind of mask.
        is_left = self.cost > CHEAP and not self.has_guards and self.domain.has("mask")
        self.try_first(
            self.other_sizes(), "left" if is_left else "holes" if self.has_guards else "full"
        )
        self.try_first([{**sizes, **dict.fromkeys(self.domain.batch_axes, 1)}])
        if self.cost < CHEAP:
            self.try_first([{**sizes, **dict.fromkeys(self.domain.length_axes, 1)}])
        for scale in _SCALES if self.domain.has("real") and self.cost < 3 * CHEAP else ():
            self.check(Trial(sizes, scale=scale), may_overflow=True)
        rng = np.random.default_rng(self.pair.seed)
        for magnitudes in other_magnitudes(self.domain, outlines, rng):
            self.check(Trial(sizes, magnitudes=magnitudes), may_overflow=True)
            draws = range(_UNUSUAL_DRAWS if self.cost < CHEAP else 1)
            self.finding.unusual += [
                self.domain.draw(sizes, rng, magnitudes=magnitudes) for _ in draws
            ]
        for axis in self.domain.length_axes:
            self.lengthen(axis)
            self.look_further(axis)
        self.reach_the_rest()
        self.try_large_batches()
        unread = {x.name for x, _ in self.unread()}
        partial = [x.name for x, read in self.coverage[0].read.items() if read is not None]
        if equal := [name for name in partial if name not in unread]:
            self.finding.notes.append(
                f"What these shapes leave unread of {listed(equal, 3)} is equal in both models."
            )
        if idle := sorted(unread | {x.name for x in self.unused()}):
            self.finding.notes.append(
                f"Not compared, since no input of these shapes reaches it: part or all of "
                f"{listed(idle, 3)}."
            )

    def check(self, trial: Trial, *, may_overflow: bool = False) -> TrialResult:
        finding = self.finding
        self.patterns.add(trial.pattern)
        finding.outcome = None  # Its free values can be large.
        outcome = finding.outcome = self.pair.run(trial)
        run = outcome.run
        if name := run.passes[0].not_finite or run.passes[1].not_finite:
            if may_overflow:
                return outcome
            if outcome.failure is None:
                raise _NotShownError(f"values at {name} are not finite at random points")
        # Huge values make norms alike, so they test only the arguments.
        if (trial.spike or trial.opens) and outcome.failure is None:
            return outcome
        is_blind = outcome.failure is not None and any(own.was_blind for own in run.passes)
        if is_blind and outcome.failure and "softmax" in outcome.failure.site.kind:
            finding.notes.append(
                "Padding on the left was not compared: the models treat a position that can "
                "attend to nothing in different ways."
            )
            return outcome
        if outcome.failure is not None or not finding.profile:
            finding.profile = run.profile()
        if outcome.failure is not None:
            finding.failure = outcome.failure
            raise _NotShownError("their units do not all match")
        for finding.failure, finding.cause in objections(run):
            raise _NotShownError("two units agree at random points, but may not elsewhere")
        for side, own in enumerate(run.passes):
            outline = own.setup.outline
            if outline.obstacles:
                raise _NotShownError(
                    f"in {'AB'[side]}, {outline.obstacles[0]}, which random points cannot test"
                )
            self.coverage[side].add(outline, own.hits)
            # Rows that attend to nothing bring out a runtime's own safeguards against NaN.
            if not own.was_blind:
                self.note_branches(side, own, outcome.guards[side])
        if not trial.is_main:
            nodes = run.passes[0].program.nodes
            self.is_unrolled |= len(nodes) > _UNROLLED * len(self.program.nodes)
        if trial.sizes not in finding.sizes:
            finding.sizes.append(trial.sizes)
        if trial.scale == 1 and trial.magnitudes is None:
            finding.sensitivity = max(finding.sensitivity, run.sensitivity())
        return outcome

    def try_spikes(self, may_saturate: bool) -> None:
        """The largest shows every tiny weight, unless it overflows or saturates a softmax."""
        for spike in _SPIKES:
            outcome = self.check(Trial(self.domain.sizes, spike=spike), may_overflow=True)
            if not (may_saturate or any(own.not_finite for own in outcome.run.passes)):
                return

    def note_branches(self, side: int, own: Pass, guards: Sequence[Guard]) -> None:
        for index, seen in own.outcomes.items():
            self.branches[side, own.program.nodes[index].name, "mask"] |= seen
        path: tuple[object, ...] = ()
        for guard in guards:
            self.has_guards = True
            if guard.node in own.setup.outline.on_masks:
                self.branches[side, guard.name, "guard"].add(guard.value.tobytes())
                continue
            if guard.value.size > 1 or own.program.nodes[guard.node].kind != "bool":
                raise _NotShownError(
                    f"in {'AB'[side]}, the data steers {guard.name or 'the code'} in more "
                    "ways than can be tried"
                )
            self.branches[side, guard.name, path].add(guard.value.item())
            path += (guard.value.item(),)

    def look_beneath_the_noise(self, main: TrialResult) -> None:
        """Checks that see what the allowance for rounding hides from the units' values."""
        finding, passes = self.finding, main.run.passes
        pairs = zip(main.run.storages, self.pair.weights, strict=True)
        is_rounded = any(is_coarse(storage.precision(x)) for storage, own in pairs for x in own)
        # Levels are not the weights that they stand for, so no entry of theirs has a partner.
        if is_rounded and any(_holds_levels(x) for own in self.pair.weights for x in own):
            raise _NotShownError("16-bit rounding may hide what quantising the weights changed")
        self.pair.progress("Comparing tensors entry by entry")
        for finding.suspects in entries.odd_rows(passes) if is_rounded else ():
            raise _NotShownError("rows of a table differ by more than rounding")
        for found in entries.outliers(*map(entries.linear_maps, passes)):
            # In fine types, the units would have shown a change to most of a tensor.
            if is_rounded or found.changed <= max(1, _FEW * found.of):
                finding.suspects = found
                raise _NotShownError("entries of a tensor differ by more than rounding")
        for key, (a, b) in differing_settings(self.pair).items() if is_rounded else ():
            if isinstance(a, float) and not any(x in key for x in ("drop", "initializer")):
                raise _NotShownError(
                    f"{key} is {a} in A and {b} in B, and 16-bit rounding may hide its effect"
                )

    def takes(self, trial: Trial) -> bool:
        refusing, point = [], self.pair.point(trial)
        for side in (0, 1):
            try:
                self.pair.lower(side, point)
            except InputError:
                refusing.append(side)
        note = f"{'AB'[sum(refusing)]} refuses some sizes that the other takes."
        if len(refusing) == 1 and note not in self.finding.notes:
            self.finding.notes.append(note)
        return not refusing

    def try_first(
        self, choices: "Iterator[AxisSizes] | list[AxisSizes]", pattern: str = "full"
    ) -> AxisSizes | None:
        """Check the first of these sizes that both models take."""
        for sizes in choices:
            if sizes in self.finding.sizes:
                continue
            if any(n > (self.domain.axes[name].most or n) for name, n in sizes.items()):
                continue
            if self.takes(trial := Trial(sizes, pattern)):  # type: ignore[arg-type]
                self.check(trial)
                return sizes
        return None

    def other_sizes(self) -> Iterator[AxisSizes]:
        sizes, lengths = self.domain.sizes, self.domain.length_axes
        batch = {name: 3 if sizes[name] == 2 else 2 for name in self.domain.batch_axes}
        longer = [{x: sizes[x] + more for x in lengths} for more in (5, 8)]
        shorter = [{x: sizes[x] // 2 | odd for x in lengths if sizes[x] > 3} for odd in (1, 0)]
        changes = [*longer, *shorter] if self.cost < CHEAP else [*shorter, *longer]
        changes += [{x: sizes[x] + 5} for x in lengths]
        for change in (*changes, {}):
            yield {**sizes, **batch, **change}
        for change in changes:
            yield {**sizes, **change}

    def unread(self) -> list:
        a, b = self.coverage
        return [*a.unread(b), *b.unread(a)]

    def lengthen(self, axis: str) -> None:
        """Run the longest input that is cheap, or that a table, a rule or a setting calls for."""
        sizes, most = self.domain.sizes, self.domain.axes[axis].most
        usual, (a, b) = max(1, sizes[axis]), (model.thresholds for model in self.pair.models)
        tables = partial_lengths(self.unread())
        needs = {rule: n + 8 for rule, n in {**a, **b}.items() if rule not in a or rule not in b}
        if tables:
            needs[f"the rest of {self.unread()[0][0].name}"] = max(*tables, _LONG)
        needs = {what: min(n, most or n) for what, n in needs.items()}

        def cost(length: int) -> float:
            unrolled = self.overhead * length / usual * (self.is_unrolled)
            return seconds(self.program, length / usual, usual) + unrolled

        for what, length in needs.items():
            if cost(length) > _AFFORDABLE:
                raise _NotShownError(
                    f"{what} shows only at a length of {length:,}, which is too long to run"
                )
        read = [x for own in self.coverage for x in own.read.items() if x[1] is not None]
        ends = [*tables, *partial_lengths(read), *([most] if most else [])]  # type: ignore[arg-type]
        hinted = [n + 8 for n in _lengths_in_settings(*(x.settings for x in self.pair.models))]
        wishes = [n for n in hinted if cost(n) < _WORTHWHILE]
        wishes += [n for n in (_LONG, 130, 70, 40) if cost(n) < CHEAP]
        wanted = max([*needs.values(), *wishes], default=0)
        wanted = min(wanted, most or wanted)
        choices = {
            wanted,
            *(n - spare for n in ends for spare in (0, 1, 2)),
            *wishes,
            *needs.values(),
        }
        lengths = sorted((n for n in choices if usual < n <= wanted), reverse=True)
        alone = ({**sizes, axis: n} for n in lengths)
        together = (
            {**sizes, **dict.fromkeys(self.domain.length_axes, n)} for n in lengths if needs
        )
        found = self.try_first(alone) or self.try_first(together)
        reached = max(x[axis] for x in self.finding.sizes)
        is_short = reached < max(needs.values(), default=0) and (not tables or self.unread())
        if is_short and found and self.takes(Trial({**found, axis: reached + 1})):
            raise _NotShownError(f"no input was found that exercises {listed(list(needs))}")

    def try_large_batches(self) -> None:
        """Those that were asked for, one past a number that may be a size of batch, and those at
        which the runtimes part.
        """
        hinted = _lengths_in_settings(*(x.settings for x in self.pair.models))
        budget = CHEAP if self.domain.length_axes else _WORTHWHILE  # There it is likelier a length.
        cheap = sorted(n + 8 for n in hinted if seconds(self.program, n) < budget)
        parting = islice(parting_batches(self.pair), _PARTING_BATCHES)
        for n in chain({*self.pair.batches, *cheap[-1:]}, parting):
            self.try_first([{**self.domain.sizes, **dict.fromkeys(self.domain.batch_axes, n)}])

    def look_further(self, axis: str) -> None:
        """Trace a much longer input, and run it if it reads weights that no trial has."""
        sizes, reached = self.domain.sizes, max(x[axis] for x in self.finding.sizes)
        length = min(4 * max(reached, _LONG), self.domain.axes[axis].most or sys.maxsize)
        cost = seconds(self.program, length / max(1, sizes[axis]), sizes[axis])
        trial = Trial({**sizes, axis: length})
        if length <= reached or not (self.unread() or (self.unused() and cost < _WORTHWHILE)):
            return
        if cost > _AFFORDABLE or self.is_unrolled or not self.takes(trial):
            return
        point, is_new = self.pair.point(trial), False
        for side, own in enumerate(self.coverage):
            outline = Outline(self.pair.lower(side, point), self.domain.bounds(side, trial.sizes))
            is_new |= any(x not in own.read for x in outline.program.weights if len(x.shape) > 1)
            own.add(outline, None)
        a, b = self.coverage
        if is_new or a.missed(b) or b.missed(a):
            self.check(trial)

    def unused(self) -> list[Weight]:
        """The tensors that no trial read, and of which the other model has no copy."""
        a, b = (
            [x for x in model.weights if x not in own.read and math.prod(x.shape) > 1]
            for model, own in zip(self.pair.models, self.coverage, strict=True)
        )
        pairs = ((x, y) for x in a for y in b if x.shape == y.shape)
        copied = {x for pair in pairs if are_equal(*pair) for x in pair}
        return [x for x in (*a, *b) if x not in copied]

    def open_questions(self) -> list[str]:
        a, b = self.coverage
        unseen = (key for key, seen in self.branches.items() if len(seen) < 2)
        return [
            *(
                f"a condition in {name or 'the code'} of {'AB'[side]} always came out the same way"
                for side, name, _ in unseen
            ),
            *(f"some rows of {x.name} were never read" for x in (*a.missed(b), *b.missed(a))),
        ]

    def reach_the_rest(self) -> None:
        """Try further inputs until every branch has been taken and every reachable row read."""
        rng = np.random.default_rng(self.pair.seed)
        shapes = sorted(self.finding.sizes, key=self.domain.entries)
        tokens = special_tokens(self.program, self.program_of_b)
        if self.has_guards and self.domain.has("mask"):
            self.check(Trial(self.domain.sizes, "padded"))
        is_open = (x.values.role == "mask" and not x.is_right_padded for x in self.domain.variables)
        if any(is_open) and "left" not in self.patterns:
            self.check(Trial(self.domain.sizes, "left"))
        for turn in range(_MORE_TRIES):
            if not self.open_questions():
                return
            sizes = shapes[-1] if turn % 3 == 0 and self.cost < CHEAP else self.domain.sizes
            scale = (1.0, *_SCALES)[turn % 3]
            point = self.domain.draw(sizes, rng, PATTERNS[(turn + turn // 3) % 3], scale)
            for x in self.domain.variables if self.has_guards and tokens else ():
                token = tokens[turn % len(tokens)]
                if x.values.role == "whole" and x.values.first <= token <= x.values.second:
                    point[x.name] = np.where(
                        rng.random(point[x.name].shape) < 0.2 * (turn % 2), point[x.name], token
                    )
            self.check(Trial(sizes, scale=scale, start=point), may_overflow=True)
        if questions := self.open_questions():
            raise _NotShownError(questions[0])


def _holds_levels(weight: Weight) -> bool:
    dtype = weight.read().dtype
    return dtype.itemsize == 1 and dtype.kind != "b"


def _spikes_reach_a_softmax(outline: Outline) -> bool:
    softmaxes = (k for k in outline.free if outline.program.nodes[k].op is Op.SOFTMAX)
    return not outline.explosive.isdisjoint(outline.program.ancestors(softmaxes))


def _is_plain_polynomial(outline: Outline) -> bool:
    """Whether it has products that huge inputs would bring out, and no softmax to saturate."""
    has_rows = any(outline.program.nodes[k].op in (Op.SOFTMAX, Op.RANK) for k in outline.free)
    return not has_rows and max(degree.growth for degree in outline.degrees) > 1


def _lengths_in_settings(a: Mapping[str, object], b: Mapping[str, object]) -> list[int]:
    """Whole numbers in which the models differ, and that could be lengths."""
    words = ("window", "distance", "chunk", "span")
    return [
        value
        for own, other in ((a, b), (b, a))
        for key, value in own.items()
        if type(value) is int and other.get(key) != value
        and (key in other or any(word in key.lower() for word in words))
    ]  # fmt: skip
