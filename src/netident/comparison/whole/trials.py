"""Running trials of two models: lowering, choosing draws, and settling what rounding applies."""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.comparison.whole import sites
from netident.comparison.whole.copies import Copies
from netident.comparison.whole.domain import (
    PATTERNS,
    AxisSizes,
    Domain,
    Magnitudes,
    Pattern,
    stacked,
)
from netident.comparison.whole.judging import Lockstep, UnmatchedUnits
from netident.comparison.whole.noise import FLOAT32_FLOOR, FLOAT64_FLOOR, Storage, is_coarse
from netident.comparison.whole.outline import Outline
from netident.comparison.whole.passes import Setup
from netident.model import Guard, Model, Op, Program, Tensors, Weight
from netident.model.kernels import Multiply
from netident.model.program import MOVES, UNITS
from netident.model.weights import share_precisions
from netident.network.storage import FLOAT64
from netident.parallel import Progress

CHEAP = 0.1
"""Estimated seconds of a pass that is worth running whether or not it is needed."""
_MOST_DRAWS = 8
"""Of a cheap model's inputs, run as one. More only lengthen each unit's argument."""
_POSITIONS = {"least": 3, "fine": 6, "coarse": 16, "crowded": 48}
"""Entries in a unit's argument that tell it from its neighbours."""
_KEPT_PROGRAMS = 16
"""A model that branches on its data has one for each input, which would fill the memory."""


@dataclass(frozen=True)
class Trial:
    """
    Attributes:
        pattern: Of the masks in the first draw. The others go on through all patterns.
        scale: Multiplies the deviation of real inputs.
        start: The first draw, where it has to be a certain input.
        is_main: Whether it should be thorough whatever that costs.
        spike: If not zero, a huge value that each exponential and pole takes at one place.
        stirs: Whether clones are moved apart.
        opens: Whether bounded units take values beyond their range, so that no product is tiny.
        magnitudes: In place of those that the real inputs usually have.
    """

    sizes: AxisSizes
    pattern: Pattern = "full"
    scale: float = 1.0
    start: Tensors | None = field(default=None, repr=False)
    is_main: bool = False
    spike: float = 0.0
    stirs: bool = True
    opens: bool = False
    magnitudes: Magnitudes | None = field(default=None, repr=False)


class TrialResult(NamedTuple):
    trial: Trial
    run: Lockstep
    failure: UnmatchedUnits | None
    guards: tuple[list[Guard], list[Guard]]


class ShapesDifferError(Exception):
    """At this input, the output of this name in A has another number of entries in B."""

    def __init__(self, output: str, point: Tensors) -> None:
        super().__init__(f"at some sizes, {output} does not have one shape in both")
        self.output, self.point = output, point


def _may_hide_constants(run: Lockstep) -> bool:
    """Constant channels make later ones fixed, but it takes two draws to show which."""
    setup = run.passes[0].setup
    has_constants = any(x.constant.any() for own in run.passes for x in own.sites.values())
    return setup.is_continuous and has_constants and max(map(len, setup.inputs.values())) == 1


def seconds(program: Program, stretch: float = 1.0, length: int = 0) -> float:
    """A rough cost of one draw on one core, if every axis of this length were stretched."""
    total = 1e-4
    for node in program.nodes:
        if not node.varies or node.op in MOVES:
            continue
        each = 4e-8 if node.op in UNITS else 3e-9
        if node.op is Op.MATMUL:
            each += 6e-11 * program.nodes[node.operands[0]].shape[-1]
        elif node.op is Op.CONV:
            each += 8e-11 * math.prod(program.nodes[node.operands[1]].shape[1:])
        is_square = node.shape[-2:] == (length, length)
        total += each * math.prod(node.shape) * stretch ** (1 + is_square)
    return total


class Pair:
    """Two models, ready for trials.

    Attributes:
        batches: Sizes of batch at which something suggests that a model takes another path.
        outputs: B's name for each output of A that is compared.
        usual: Both programs at the usual sizes.
        is_coarse: Whether 16-bit rounding is allowed for. The first trial settles that.
    """

    def __init__(
        self,
        models: tuple[Model, Model],
        domain: Domain,
        *,
        exact: bool,
        seed: int,
        multiply: Multiply,
        progress: Progress,
    ) -> None:
        self.models, self.domain, self.exact, self.seed = models, domain, exact, seed
        self.multiply, self.progress = multiply, progress
        self.outputs: Mapping[str, str] = {}
        self.batches: Collection[int] = ()
        self.usual: Sequence[Program] = ()
        self.is_coarse = False
        self._fine = [Storage(exact=exact, coarse=False) for _ in models]
        self._coarse = [Storage() for _ in models]
        self._programs: list[dict[object, Program]] = [{}, {}]
        self._draws_at_least = 1
        self._count, self._last_report = 0, time.monotonic()

    def lower(self, side: int, point: Tensors) -> Program:
        feed = self.domain.feed(side, point)
        shapes = frozenset((name, x.shape) for name, x in feed.items())
        exactly = shapes, *(x.tobytes() for x in feed.values())
        known = self._programs[side]
        program = known.get(shapes) or known.get(exactly)
        if program is None:
            if len(known) > _KEPT_PROGRAMS:
                known.clear()
            program = self.models[side].lower(feed)
            known[exactly if program.guards else shapes] = program
        return program

    def remember(self, programs: Sequence[Program]) -> None:
        """Take the programs at the usual sizes, which were lowered already."""
        self.usual = programs
        for known, program in zip(self._programs, programs, strict=True):
            if not program.guards:
                known[frozenset((x, program.nodes[k].shape) for x, k in program.inputs.items())] = (
                    program
                )

    def point(self, trial: Trial) -> Tensors:
        """The first draw."""
        rng = np.random.default_rng([self.seed, self._count])
        return trial.start or self.domain.draw(
            trial.sizes, rng, trial.pattern, trial.scale, trial.magnitudes
        )

    @cached_property
    def weights(self) -> list[list[Weight]]:
        """Those that the usual shapes read."""
        point = self.point(Trial(self.domain.sizes))
        found = [list(self.lower(side, point).weights) for side in (0, 1)]
        for own in found:
            share_precisions(own)
        return found

    @cached_property
    def copies(self) -> Copies:
        self.progress("Looking for each tensor in the other model")
        return Copies(self.weights, self._coarse, narrow=not self.exact)

    @cached_property
    def floor(self) -> float:
        is_double = all(x.precision == FLOAT64 for own in self.weights for x in own)
        is_double &= all(
            p.dtype == "float64" for m in self.models for p in m.inputs if "float" in p.dtype
        )
        return FLOAT64_FLOOR if self.exact or (is_double and all(self.weights)) else FLOAT32_FLOOR

    def run(self, trial: Trial) -> TrialResult:
        """
        Raises:
            InputError: If a model does not take these shapes.
        """
        trial = replace(trial, start=self.point(trial))
        self._count += 1
        if self.is_coarse or not trial.is_main or self.exact:
            return self._attempt(trial, self.is_coarse)
        narrow = [[x for x in own if is_coarse(x.precision)] for own in self.weights]
        fine = self._attempt(trial, False, only_if_near=any(narrow))
        if fine.failure is None or not any(narrow):
            return fine
        _ = self.copies
        coarse = self._attempt(trial, True)
        self.is_coarse = True
        # One model's matrices may have been computed or cut from the other's, with no rounding.
        rounded = [
            any(len(x.shape) > 1 and is_coarse(storage.precision(x)) for x in own)
            for storage, own in zip(self._coarse, self.weights, strict=True)
        ]
        if sum(rounded) == 1 and not coarse.run.shows_rounding():
            self._coarse[rounded.index(True)].coarse = False
            return self._attempt(trial, True)
        return coarse

    def _attempt(self, trial: Trial, coarse: bool, *, only_if_near: bool = False) -> TrialResult:
        level = "coarse" if coarse else "fine" if trial.is_main else "least"
        outcome = self._once(trial, coarse, _POSITIONS[level], only_if_near)
        failure, crowded = outcome.failure, _POSITIONS["crowded"]
        if failure is not None and failure.site.length < crowded and failure.site.links:
            cost = seconds(outcome.run.passes[0].program) * crowded / failure.site.length
            if cost < 30 * CHEAP and not (only_if_near and not outcome.run.is_near()):
                return self._once(trial, coarse, crowded, only_if_near)
        if failure is not None and self._draws_at_least == 1 and _may_hide_constants(outcome.run):
            self._draws_at_least = 2
            return self._attempt(trial, coarse, only_if_near=only_if_near)
        return outcome

    def _once(self, trial: Trial, coarse: bool, positions: int, only_if_near: bool) -> TrialResult:
        assert trial.start is not None
        outlines = [
            Outline(
                self.lower(side, trial.start), self.domain.bounds(side, trial.sizes, trial.pattern)
            )
            for side in (0, 1)
        ]
        a, b = ([x for x in own.program.guards if own.varies[x.node]] for own in outlines)
        draws = self._draws(trial, outlines, (a, b), positions)
        names = [list(self.outputs), list(self.outputs.values())]
        ends = [[own.program.outputs[x] for x in names[k]] for k, own in enumerate(outlines)]
        for name, *indices in zip(names[0], *ends, strict=True):
            shapes = (own.program.nodes[k].shape for own, k in zip(outlines, indices, strict=True))
            if len(set(map(math.prod, shapes))) > 1:
                raise ShapesDifferError(name, trial.start)
        tests = [
            [x for x in g if x.node not in own.on_masks]
            for g, own in zip((a, b), outlines, strict=True)
        ]
        # Where both models branch on their data, they have to branch on the same thing.
        for both in zip(*tests, strict=False):
            for side, guard in enumerate(
                both if both[0].value.shape == both[1].value.shape else ()
            ):
                ends[side].append(guard.node)
                names[side].append(guard.name)
        storages = self._coarse if coarse else self._fine
        is_continuous = all(x.values.role == "real" for x in self.domain.variables) and not any(
            sites.is_discrete(own.program.nodes[k]) for own in outlines for k in own.free
        )
        setups = [
            Setup(
                side,
                outlines[side],
                self.domain.feed(side, draws),
                ends[side],
                storages[side].widen,
                self.multiply,
                lambda share, side=side: self._report(side, share),  # type: ignore[misc]
                trial.spike,
                trial.pattern == "left",
                is_continuous,
                trial.stirs,
                trial.opens,
            )
            for side in (0, 1)
        ]
        run = Lockstep(setups, names, storages, self.floor, self.seed + self._count)
        if only_if_near and not run.is_near():
            return TrialResult(trial, run, run.first_mismatch(), (a, b))
        run.measure_noise()
        return TrialResult(trial, run, run.failure(), (a, b))

    def _draws(
        self,
        trial: Trial,
        outlines: Sequence[Outline],
        guards: Sequence[Sequence[Guard]],
        positions: int,
    ) -> Tensors:
        assert trial.start is not None
        fewest, steering = positions, set()
        for side, outline in enumerate(outlines):
            nodes = outline.program.nodes
            for index in outline.free:
                layout = sites.usual_layout(nodes[index], outline.channels[index])
                fewest = min(fewest, math.prod(nodes[index].shape[k] for k in layout.positions))
            read = outline.program.ancestors(x.node for x in guards[side])
            steering |= {(side, nodes[k].detail) for k in read if nodes[k].op is Op.INPUT}
        count = min(_MOST_DRAWS, int(CHEAP / seconds(outlines[0].program)))
        count = max(count, self._draws_at_least)
        has_switches = self.domain.has("mask") or any(
            x.program.nodes[k].kind != "float" for x in outlines for k in x.free
        )
        count = max(
            count, -(-positions // fewest), len(PATTERNS) * (trial.is_main and has_switches)
        )
        # A program with guards is the model only at the first draw's whole numbers.
        kept = {
            x.name: trial.start[x.name]
            for x in self.domain.variables
            if x.values.role != "real"
            and any(port and (side, port.name) in steering for side, port in enumerate(x.ports))
        }
        rng = np.random.default_rng([self.seed, self._count, count])
        patterns = (
            trial.pattern if trial.pattern == "left" else PATTERNS[min(k, 2)]
            for k in range(1, count)
        )
        others = (
            self.domain.draw(trial.sizes, rng, x, trial.scale, trial.magnitudes) | kept
            for x in patterns
        )
        return stacked([trial.start, *others])

    def _report(self, side: int, share: float) -> None:
        if time.monotonic() - self._last_report > 1:
            self._last_report = time.monotonic()
            self.progress(f"Trial {self._count}: {share:.0%} through {'AB'[side]}")
