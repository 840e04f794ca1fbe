"""Searching for an input at which two networks differ, led by the neurons without a partner."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from netident.arrays import Floats
from netident.comparison.checker.boxes import is_piecewise_linear
from netident.comparison.leftovers import Orphan
from netident.comparison.witness import Referee
from netident.network import INPUT, Box, Network
from netident.network.derivatives import backpropagate, pull_back
from netident.parallel import Progress

_RADII = (1.0, 4.0, 32.0, 1e3, 1e6)
ROUNDS = 4
_MAX_ORPHANS = 24
_STEPS = 24
_WORK = 1 << 24
"""Multiplications in one pass over a first-round batch, which sets its size."""
_MAX_PROGRAM_NEURONS = 1000


def glance(referee: Referee, rng: np.random.Generator) -> None:
    """Try the origin and a few inputs of many sizes, or the centre and some of the box."""
    if (box := referee.box) is not None:
        referee.consider(np.vstack([box.centre, box.sample(15, rng)]))
        return
    sizes = np.append(0.0, np.logspace(-6, 3, 10))[:, None]
    referee.consider(sizes * rng.normal(size=(len(sizes), referee.networks[0].n_inputs)))


class Hunt:
    """Offers a referee ever harder-won candidates, until it is satisfied or the time is up."""

    def __init__(
        self,
        referee: Referee,
        orphans: Sequence[Orphan],
        rng: np.random.Generator,
        deadline: float,
        progress: Progress,
    ) -> None:
        self.referee, self.rng, self.deadline, self.progress = referee, rng, deadline, progress
        # Among a crowd of orphans no single one is much of a lead.
        self.orphans = orphans if len(orphans) <= _MAX_ORPHANS else orphans[: _MAX_ORPHANS // 4]
        self.rounds_done = 0
        weights = sum(network.n_parameters for network in referee.networks)
        self.batch = int(np.clip(_WORK // weights, 8, 64))

    def run(self, until: int = ROUNDS) -> None:
        """Each round tries twice as hard as the one before, and the last uses integer programs."""
        regions = [self.referee.box] if self.referee.box else list(self._regions())
        while self.rounds_done < until and self.referee.witness is None:
            effort, self.rounds_done = self.rounds_done, self.rounds_done + 1
            for number, region in enumerate(regions):
                self.progress(f"Searching for a witness: round {effort + 1}, region {number + 1}")
                for points in self._candidates(region, effort):
                    self.referee.consider(points)
                    if self.referee.is_satisfied or time.monotonic() > self.deadline:
                        return
                # A faint witness of ordinary size is better than a clear one far away.
                if self.referee.witness is not None and number > 0:
                    return

    def _regions(self) -> Iterator[Box]:
        """Boxes of growing size: cubes, and the first layer's own scales where those are others."""
        count = self.referee.networks[0].n_inputs
        natural = _natural_box(self.referee.networks[0])
        for smaller, radius in pairwise((0.0, *_RADII)):
            yield Box(np.full(count, -radius), np.full(count, radius))
            if natural is not None and 0 < smaller < 100:
                reach = smaller * natural.radius
                yield Box(natural.centre - reach, natural.centre + reach)

    def _candidates(self, region: Box, effort: int) -> Iterator[Floats]:
        count, steps = self.batch * 2**effort, _STEPS * 2 ** min(effort, 2)
        samples = self._sample(region, 8 * count)
        if not self.orphans or effort == 0:
            yield samples
        starts = []
        for orphan in self.orphans:
            starts.append(self._excite(orphan, region, samples, count, steps))
            yield starts[-1]
        points = np.vstack([samples, *starts])
        a, b = self.referee.networks
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(np.abs(a(points) - b(points)).max(axis=1), posinf=0.0)
        yield self._climb(self._gap, points[np.argsort(-gaps)[:count]], region, steps)
        if effort == ROUNDS - 1:
            yield from self._solve_for_orphans(region)

    def _sample(self, region: Box, count: int) -> Floats:
        """Corners, the inside, and the surroundings of the centre."""
        shape = count, len(region.low)
        reach = self.rng.choice([4.0, 1.0, 1.0, 0.1], (count, 1))
        return region.clip(region.centre + region.radius * reach * self.rng.uniform(-1, 1, shape))

    def _excite(
        self, orphan: Orphan, region: Box, samples: Floats, count: int, steps: int
    ) -> Floats:
        """Drive an unpartnered neuron's preactivation up and down, and to the level between."""
        network = self.referee.networks[orphan.side]
        upstream = Network(network.n_inputs, network.layers[: orphan.layer + 1])
        with np.errstate(all="ignore"):
            levels = upstream.trace(samples)[0][-1][:, orphan.neuron]
        # The side on which it is seldom seen gets most of the effort.
        rare = -1.0 if np.median(levels) > 0 else 1.0
        order, few = np.argsort(-rare * levels), max(1, count // 8)
        signs = np.append(np.full(count - few, rare), np.full(few, -rare))
        best = np.concatenate([order[: count // 2], order[count:][: count - count // 2 - few]])
        starts = samples[np.append(best, order[-few:])]
        seed = np.zeros((count, upstream.n_outputs))
        seed[:, orphan.neuron] = signs

        def objective(points: Floats) -> tuple[Floats, Floats]:
            preactivations, _ = upstream.trace(points)
            gradients = backpropagate(upstream, preactivations, orphan.layer, seed)
            return signs * preactivations[-1][:, orphan.neuron], gradients[INPUT]

        is_affine = list(upstream.output.weights) == [INPUT]
        peaks = self._climb(objective, starts, region, 1 if is_affine else steps)
        # At the very peak, later layers may be saturated or off. Short of it there is more variety.
        shares = 1 - self.rng.random((3, count, 1)) ** 3
        between = samples[: 3 * count] + (
            shares * (peaks - samples[: 3 * count].reshape(3, count, -1))
        ).reshape(3 * count, -1)
        return np.vstack([peaks, between])

    def _gap(self, points: Floats) -> tuple[Floats, Floats]:
        a, b = self.referee.networks
        gaps = a(points) - b(points)
        largest = np.arange(len(gaps)), np.abs(gaps).argmax(axis=1)
        seed = np.zeros_like(gaps)
        seed[largest] = np.sign(gaps[largest])
        ours, theirs = (pull_back(network, points, seed)[0][INPUT] for network in (a, b))
        return np.abs(gaps[largest]), ours - theirs

    def _climb(
        self,
        objective: Callable[[Floats], tuple[Floats, Floats]],
        starts: Floats,
        region: Box,
        steps: int,
    ) -> Floats:
        """The best point on each start's path of shrinking steps along the gradient's signs.

        One step goes to a corner, which is where an affine objective peaks.
        """
        points, best, heights = starts, starts.copy(), np.full(len(starts), -np.inf)
        drift = np.zeros_like(starts)
        with np.errstate(all="ignore"):
            for stride in (*np.geomspace(2.0 if steps == 1 else 0.5, 0.005, steps), 0.0):
                values, gradients = objective(points)
                higher = values > heights
                best[higher], heights[higher] = points[higher], values[higher]
                if not gradients.any() or time.monotonic() > self.deadline:
                    break
                lengths = np.abs(gradients * region.radius).sum(axis=1, keepdims=True)
                drift = drift / 2 + np.nan_to_num(gradients / lengths)
                points = region.clip(points + stride * region.radius * np.sign(drift))
        return best

    def _solve_for_orphans(self, region: Box) -> Iterator[Floats]:
        """Where ascent has failed, ask an integer program to get each neuron past its kink."""
        from netident.structure.programs import Program

        for orphan in self.orphans:
            network = self.referee.networks[orphan.side]
            upstream = Network(network.n_inputs, network.layers[: orphan.layer + 1])
            if not is_piecewise_linear(upstream) or sum(upstream.widths) > _MAX_PROGRAM_NEURONS:
                continue
            program = Program(upstream, region)
            if not all(np.isfinite(interval).all() for interval in program.bounds):
                continue
            level = upstream.trace(region.centre[None])[0][-1][0, orphan.neuron]
            objective = np.zeros(upstream.n_outputs)
            objective[orphan.neuron] = -1.0 if level > 0 else 1.0
            seconds = (self.deadline - time.monotonic()) / 3
            found = program.maximise(-1, objective, seconds=seconds, nodes=2000)
            if found.point is not None:
                yield np.vstack(
                    [found.point, self._climb(self._gap, found.point[None], region, _STEPS)]
                )


def _natural_box(network: Network) -> Box | None:
    """Where the first layer bends, if that is far from the unit cube, as for raw measurements."""
    layer = network.layers[0]
    if INPUT not in layer.weights or network.n_inputs > 256:
        return None
    block = layer.weights[INPUT]
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(block, axis=1, keepdims=True)
        normals, offsets = (
            np.nan_to_num(block / lengths),
            np.nan_to_num(layer.bias / lengths[:, 0], posinf=0.0, neginf=0.0),
        )
        weight = np.abs(normals).sum(axis=0)
        if not np.isfinite(weight).all() or not weight.any():
            return None
        columns = np.where(weight > 0, np.linalg.norm(normals, axis=0), 1.0)
        centre = np.linalg.lstsq(normals / columns, -offsets, rcond=1e-6)[0] / columns
        spread = (
            np.abs(normals @ centre + offsets) @ np.abs(normals) / np.square(normals).sum(axis=0)
        )
    radius = np.nan_to_num(spread, nan=1.0, posinf=1.0).clip(1e-30, 1e30)
    is_ordinary = (np.abs(centre) + radius < 8).all() and (radius > 0.05).all()
    return (
        None
        if is_ordinary or not np.isfinite(centre).all()
        else Box(centre - radius, centre + radius)
    )
