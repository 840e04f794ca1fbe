"""Searching for an input at which two networks differ, led by the neurons without a partner."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.sensitivity import fixed_points
from netident.comparison.mapping.partial import Orphan
from netident.comparison.witnesses.regions import growing_boxes, sample
from netident.comparison.witnesses.rounding import exploit_rounding
from netident.comparison.witnesses.witness import GapWitness, WitnessChecker
from netident.network import INPUT, Box, Network
from netident.network.ascent import Heights, ascend, gap_heights, neuron_heights
from netident.parallel import Progress

ROUNDS = 4
"""Each doubles the effort. Running out of them gives UNDECIDED, and never a verdict."""

_BISECTIONS = 48
"""They bring two points within a few float64 roundings of each other."""
_MAX_ORPHANS = 24
"""Neurons without a partner that are aimed at, each with climbs of its own."""
_STEPS = 24
"""Of one ascent in the first round. Most witnesses need few, and later rounds take more."""
_WORK = 1 << 24
"""Multiplications in one pass over a first-round batch, which sets its size."""
_MAX_PROGRAM_NEURONS = 1000
"""Beyond this an integer program seldom finds a point within the usual timeout."""


def try_fixed_inputs(checker: WitnessChecker, rng: np.random.Generator) -> None:
    """Try the origin and a few inputs of many sizes, or the centre and some of the box."""
    if (box := checker.box) is not None:
        checker.consider(np.vstack([box.centre, box.sample(15, rng)]))
        return
    # These are the inputs on which the checker refuses a proof.
    checker.consider(fixed_points(checker.networks[0].n_inputs))


class WitnessSearch:
    """Offers a checker ever harder-won candidates, until it is satisfied or the time is up."""

    def __init__(
        self,
        checker: WitnessChecker,
        orphans: Sequence[Orphan],
        rng: np.random.Generator,
        deadline: float,
        progress: Progress,
    ) -> None:
        self.checker, self.rng, self.deadline, self.progress = checker, rng, deadline, progress
        # Among a crowd of orphans no single one is much of a lead.
        self.orphans = orphans if len(orphans) <= _MAX_ORPHANS else orphans[: _MAX_ORPHANS // 4]
        self.rounds_done, self._gaps = 0, gap_heights(*checker.networks)
        weights = sum(network.n_parameters for network in checker.networks)
        self.batch = int(np.clip(_WORK // weights, 8, 64))

    @property
    def witness(self) -> GapWitness | None:
        return self.checker.witness

    def offer(self, points: Floats, climbs: int = 0) -> None:
        """Try points of the box, and ascend from the most promising."""
        self.checker.consider(points)
        if self.witness is None and climbs and len(points) and (box := self.checker.box):
            with np.errstate(all="ignore"):
                gaps, _ = self._gaps(points, np.arange(len(points)))
            self.checker.consider(
                self._ascend(self._gaps, points[np.argsort(-gaps)[:climbs]], box, _STEPS)
            )

    def run(self, until: int = ROUNDS) -> None:
        """Each round tries twice as hard as the one before, and the last uses integer programs."""
        box = self.checker.box
        regions = [box] if box else list(growing_boxes(self.checker.networks[0]))
        with np.errstate(all="ignore"):
            while self.rounds_done < until and self.checker.witness is None:
                self.rounds_done += 1
                self._run_round(regions, self.rounds_done - 1)
            if box is None:
                self.checker.shrink_witness()

    def _run_round(self, regions: Sequence[Box], effort: int) -> None:
        for number, region in enumerate(regions):
            self.progress(f"Searching for a witness: round {effort + 1}, region {number + 1}")
            if (effort or number) and time.monotonic() > self.deadline:
                return
            for points in self._candidates(region, effort):
                self.checker.consider(points)
                if self.checker.is_satisfied or time.monotonic() > self.deadline:
                    return
            # A faint witness of ordinary size is better than a clear one far away.
            if self.checker.witness is not None and number > 0:
                return

    def _candidates(self, region: Box, effort: int) -> Iterator[Floats]:
        count, steps = self.batch * 2**effort, _STEPS * 2 ** min(effort, 2)
        samples = sample(region, 8 * count, self.rng)
        yield samples
        starts = []
        for orphan in self.orphans:
            starts.append(self._excite(orphan, region, samples, count, steps))
            yield starts[-1]
            if self._upstream(orphan).output.activation.is_step:
                yield self._crossings(orphan, starts[-1])
        points = np.vstack([samples, *starts])
        a, b = self.checker.networks
        gaps = np.nan_to_num(np.abs(a(points) - b(points)).max(axis=1), posinf=0.0)
        peaks = self._ascend(self._gaps, points[np.argsort(-gaps)[:count]], region, steps)
        yield peaks
        if self.checker.is_quantised:
            start = peaks[self._gaps(peaks, np.arange(len(peaks)))[0].argmax()]
            yield exploit_rounding(
                (a, b), start, region, self.rng, _STEPS * 3**effort, self.deadline
            )
        if effort == ROUNDS - 1:
            yield from self._solve_for_orphans(region)

    def _upstream(self, orphan: Orphan) -> Network:
        network = self.checker.networks[orphan.side]
        return Network(network.n_inputs, network.layers[: orphan.layer + 1])

    def _levels(self, orphan: Orphan, points: Floats) -> Floats:
        return self._upstream(orphan).trace(points)[0][-1][:, orphan.neuron]

    def _excite(
        self, orphan: Orphan, region: Box, samples: Floats, count: int, steps: int
    ) -> Floats:
        """Drive a neuron's preactivation to both extremes, mostly to the one seldom seen."""
        upstream, levels = self._upstream(orphan), self._levels(orphan, samples)
        rare = -1.0 if np.median(levels) > 0 else 1.0
        order, few = np.argsort(-rare * levels), max(1, count // 8)
        signs = np.append(np.full(count - few, rare), np.full(few, -rare))
        # Half the starts are the most promising samples, and the rest are there for variety.
        starts = samples[[*order[: count // 2], *range(count - count // 2 - few), *order[-few:]]]
        heights = neuron_heights(upstream, np.full(count, orphan.neuron), signs)
        is_affine = list(upstream.output.weights) == [INPUT]
        peaks = self._ascend(heights, starts, region, 1 if is_affine else steps)
        # At the very peak, later layers may be saturated or off. Short of it there is more variety.
        far = samples[: 3 * count].reshape(3, count, -1)
        between = peaks + self.rng.random((3, count, 1)) ** 3 * (far - peaks)
        return np.vstack([peaks, *between])

    def _crossings(self, orphan: Orphan, points: Floats) -> Floats:
        """Points where a neuron changes sign. A steep step shows only there."""
        is_above = self._levels(orphan, points) > 0
        count = min(is_above.sum(), (~is_above).sum(), self.batch)
        above, below = points[is_above][:count], points[~is_above][:count]
        for _ in range(_BISECTIONS):
            middles = above / 2 + below / 2
            is_above = self._levels(orphan, middles)[:, None] > 0
            above, below = np.where(is_above, middles, above), np.where(is_above, below, middles)
        return above

    def _ascend(self, heights: Heights, starts: Floats, region: Box, steps: int) -> Floats:
        strides = np.geomspace(2.0 if steps == 1 else 0.5, 0.005, steps)
        return ascend(heights, starts, region, strides, deadline=self.deadline)[0]

    def _solve_for_orphans(self, region: Box) -> Iterator[Floats]:
        """Where ascent has failed, ask an integer program to get each neuron past its kink."""
        from netident.network.integer_program import IntegerProgram

        for orphan in self.orphans:
            upstream = self._upstream(orphan)
            is_linear = all(layer.activation.piecewise_linear for layer in upstream.layers)
            if not is_linear or sum(upstream.widths) > _MAX_PROGRAM_NEURONS:
                continue
            program = IntegerProgram(upstream, region)
            if not all(np.isfinite(interval).all() for interval in program.bounds):
                continue
            level = self._levels(orphan, region.centre[None])[0]
            objective = np.zeros(upstream.n_outputs)
            objective[orphan.neuron] = -1.0 if level > 0 else 1.0
            seconds = (self.deadline - time.monotonic()) / 3
            found = program.maximise(-1, objective, seconds=seconds, nodes=2000)
            if found.point is not None:
                yield self._ascend(self._gaps, found.point[None], region, _STEPS)
