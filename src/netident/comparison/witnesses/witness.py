"""Deciding whether an input shows two networks to be different."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.checker.rational import evaluate_exactly
from netident.comparison.checker.sensitivity import Allowance
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.witnesses.runtimes import (
    Runtimes,
    as_float32,
    may_differ_as_deployed,
    run_as_deployed,
)
from netident.network import FLOAT32, Box, Network
from netident.network.intervals import forward_error
from netident.network.relaxation.points import enclosures
from netident.network.storage import FLOAT16
from netident.numerics.float64 import TINY, UNIT

_FINALISTS, _REPLAYS = 6, 3
"""Of each batch of candidates, those whose allowance is worked out, and those replayed."""
_RUN_IN_FILES = 32
"""Of each batch, where only running the files can tell. One costs about a millisecond."""
_DECISIVE = 100
"""Times the allowance, or float32's rounding of an output: no order of summing hides such a gap."""
_CLEAR_IN_16_BITS = 2
"""Times the allowance, which is so large there that a decisive gap would exceed the outputs."""
_FLOAT32_IN_OUTPUTS = 2.0**-16
"""Of the largest output: above what float32 explains, and below one level of 16 bits."""
_CLEARLY_OVER = 1.01
"""Times a bound. Where outputs are small beside their terms, float32 alone can pass a tight one."""


@dataclass(frozen=True, eq=False)
class GapWitness:
    """An input at which the exact functions differ by more than `allowance` in one output. For
    files that round their values, it is enough that they do so in onnxruntime.

    Attributes:
        replayed: The models that showed it in onnxruntime, in words.
    """

    point: Floats
    output: int
    values: tuple[float, float]
    allowance: float
    replayed: str = ""

    @property
    def gap(self) -> float:
        return abs(self.values[0] - self.values[1])

    @property
    def is_decisive(self) -> bool:
        """Whether the gap is so clear that any runtime will show it."""
        return self.gap > _DECISIVE * max(
            self.allowance, FLOAT32.relative * max(map(abs, self.values))
        )


class WitnessChecker:
    """Replays candidate inputs on both networks, and keeps the best witness among them.

    Args:
        atol: The gap to beat, times `max(1, |x|_inf)` if there is no box. By default that
            is what rounding the weights could cause.
        box: Candidates are moved into it.
        runtimes: A witness for a quantised model must hold in these too, since one tie that is
            rounded the other way can change every later layer. On a box with `atol`, they
            have the last word on files that round their values.

    Attributes:
        largest_gap: Met so far. Without a box, each is divided by `max(1, |x|_inf)`.
    """

    def __init__(
        self,
        a: Network,
        b: Network,
        tolerance: Tolerance,
        *,
        box: Box | None = None,
        atol: float | None = None,
        runtimes: Runtimes = (None, None),
    ) -> None:
        self.is_quantised, self.runtimes = a.is_quantised or b.is_quantised, runtimes
        self.networks, self.tolerance, self.box, self.atol = (a, b), tolerance, box, atol
        self._rounding = Allowance(a, b, of_weights=atol is None and bool(tolerance.stored))
        is_sharp = box is not None and atol is not None
        self.runs_files = is_sharp and may_differ_as_deployed(self.networks, runtimes)
        self.witness: GapWitness | None = None
        self.largest_gap = self._gap_in_files = 0.0

    def refutes(self, bound: float) -> bool:
        """Whether a runtime has done something that this bound on the box did not allow for."""
        is_over = self.witness is not None and self.witness.gap > bound
        return is_over or self._gap_in_files > _CLEARLY_OVER * bound

    @property
    def is_satisfied(self) -> bool:
        if (witness := self.witness) is None:
            return False
        is_coarse = self.tolerance.relative >= FLOAT16.relative
        is_clear = is_coarse and witness.gap > _CLEAR_IN_16_BITS * witness.allowance
        return self.atol is not None or witness.is_decisive or is_clear

    def consider(self, points: Floats) -> None:
        with np.errstate(all="ignore"):
            self.witness = self._best_of(points, to_beat=self.witness) or self.witness

    def shrink_witness(self) -> None:
        """Move the witness towards the origin, as far as it stays decisive."""
        while self.witness is not None and np.abs(self.witness.point).max(initial=0.0) > 4:
            with np.errstate(all="ignore"):
                smaller = self._best_of(self.witness.point[None] / 2)
            if smaller is None or not smaller.is_decisive:
                return
            self.witness = smaller

    def _best_of(self, points: Floats, to_beat: GapWitness | None = None) -> GapWitness | None:
        points = as_float32(points, self.box)
        ours, theirs = (network(points) for network in self.networks)
        gaps = np.nan_to_num(np.abs(ours - theirs), posinf=0.0)
        if self.runs_files and (found := self._run_files(points, gaps.max(axis=1))) is not None:
            return max(found, key=lambda x: x.gap, default=None)
        if not gaps.any():
            return None
        reach = self._reach(points)
        self.largest_gap = max(self.largest_gap, float((gaps.max(axis=1) / reach).max()))
        promise = gaps / reach[:, None]
        if self.atol is None:
            sizes = np.nan_to_num(np.abs(ours) + np.abs(theirs), posinf=0.0)
            promise = gaps / (sizes + sizes.mean(axis=1, keepdims=True) + TINY)
        outputs = promise.argmax(axis=1)
        gaps = gaps[np.arange(len(points)), outputs]
        rows = np.union1d(*(np.argsort(-by)[:_FINALISTS] for by in (promise.max(axis=1), gaps)))
        points, outputs, gaps = points[rows], outputs[rows], gaps[rows]
        allowances = self.allowances(points, outputs)
        beyond = np.flatnonzero(gaps > np.maximum(allowances, 2 * to_beat.gap if to_beat else 0))
        for row in beyond[np.argsort(-gaps[beyond])][:_REPLAYS]:
            output, allowance = int(outputs[row]), float(allowances[row])
            if (values := self._replay(points[row], output, allowance)) is None:
                continue
            if not self.is_quantised:
                return GapWitness(points[row], output, values, allowance)
            (first, second), replayed = run_as_deployed(self.networks, self.runtimes, points[row])
            if abs(first[output] - second[output]) > allowance:
                return GapWitness(
                    points[row], output, (first[output], second[output]), allowance, replayed
                )
        return None

    def _run_files(self, points: Floats, promise: Floats) -> list[GapWitness] | None:
        """The witnesses among the most promising points. None if onnxruntime runs neither file."""
        found = []
        for point in points[np.argsort(-promise)[:_RUN_IN_FILES]]:
            (ours, theirs), replayed = run_as_deployed(self.networks, self.runtimes, point)
            if not replayed:
                return None
            gaps = np.nan_to_num(np.abs(ours - theirs), posinf=0.0)
            self.largest_gap, k = max(self.largest_gap, float(gaps.max())), int(gaps.argmax())
            noise = _FLOAT32_IN_OUTPUTS * float(np.abs(ours).max())
            self._gap_in_files = max(self._gap_in_files, float(gaps[k]) - noise)
            if gaps[k] > (allowance := (self.atol or 0.0) + noise):
                found.append(GapWitness(point, k, (ours[k], theirs[k]), allowance, replayed))
        return found

    def _reach(self, points: Floats) -> Floats:
        return np.ones(len(points)) if self.box else np.abs(points).max(axis=1, initial=1.0)

    def allowances(self, points: Floats, outputs: Ints) -> Floats:
        if self.is_quantised:
            share = _FLOAT32_IN_OUTPUTS * (self.atol is None and bool(self.tolerance.stored))
            return (self.atol or 0.0) + share * np.abs(self.networks[0](points)).max(axis=1)
        return (self.atol or 0.0) * self._reach(points) + self._rounding.at(points, outputs)

    def _replay(self, point: Floats, output: int, allowance: float) -> tuple[float, float] | None:
        """Both values, if their gap exceeds `allowance` whatever our own arithmetic did."""
        ours, theirs = (float(network(point)[output]) for network in self.networks)
        spare = abs(ours - theirs) * (1 - 4 * UNIT) - allowance
        if not self.is_quantised and spare > sum(
            forward_error(x, point[None])[0, output] for x in self.networks
        ):
            return ours, theirs
        for a, b in zip(*(enclosures(x, point[None]) for x in self.networks), strict=False):
            if (
                max((a.low - b.high)[0, output], (b.low - a.high)[0, output]) * (1 - 4 * UNIT)
                > allowance
            ):
                return ours, theirs
        if not (self.is_quantised or any(network.head for network in self.networks)):
            first = evaluate_exactly(self.networks[0], point)
            second = first and evaluate_exactly(self.networks[1], point)
            if first and second and abs(first[output] - second[output]) > Fraction(allowance):
                return float(first[output]), float(second[output])
        return None
