"""Inputs at which a ReLU candidate and its rivals would differ.

A *rival* agrees with the candidate on every point confirmed so far, and differs elsewhere. It has

- one more neuron, which is off at all those points and cuts a corner off the set of activations
  that its layer reads;
- another bias for a neuron that is always on, with which it switches after all; or
- another value for some weights of one neuron, which matter only where that neuron is off at all
  those points. This is how a weight stays open: the neuron's surface never meets its input's.

Each differs where a ratio of features exceeds its largest confirmed value. Rivals are
drawn at random, and each ratio is maximised on the candidate, which costs no query.
"""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.recovery.aiming_form import AimingForm
from netident.recovery.evaluated_points import EvaluatedPoints
from netident.recovery.extremes import FARTHEST, Ratios, climb, evolve, to_vertices
from netident.recovery.hinges import Hinges
from netident.recovery.search import radii

DRAWS = 600
"""Rivals of each kind in one round."""
POOL = 800
"""Random inputs in one round, from which the climbs start."""
MARGIN = 1e-4
"""A rival counts if its neuron gets this far above zero, over the size of what it reads."""
MOST_FOR_VERTICES = 16
"""Above this dimension, exact vertices cost too much and are too many to matter one by one."""
FEW = 8
"""A round of extra neurons that needs fewer new points than this is a layer's last."""
MOST_POINTS = 2500, 700
"""So is one that passes this many in all. In the second case, of many inputs, each rival needs
a point of its own, so more rounds would never end."""
PATIENCE = 4
"""Rounds that reach no new pair of states. The thinnest wedges turn up in one round of two."""
MOST_EVOLVED = 64
"""Unseen pairs of states that are sought by evolution in one round; narrow layers have fewer."""
POPULATION = 32
"""For each of them: two or three points for each dimension, as differential evolution needs."""
NEIGHBOURS = 4000, 12_000
"""Points near the aimed ones, for each layer after the second. The greater number is for when a
weight is left open, or there are skips. Those distort the aim, and count the second layer too."""
RARE = 0.01
"""Of ordinary inputs. A commoner state shows at several of the check's ordinary points."""
WALKERS, WALK_STEPS = 200, 50
"""For each neuron that is on, or off, that rarely."""
SWITCH_ROUNDS, SELDOM = 3, 0.1
"""For a layer with neurons that are always on; and the share of the aimed points below which
another's rare side may be too little seen to tell its outgoing weights from theirs."""
SEEN_ENOUGH = 3
"""One point may be where a wrong weight happens to make no difference."""
SOFTENING = 0.02
"""Keeps the ratio for an open weight finite on the neuron's surface."""


class Rivals:
    """Draws rivals of one candidate, and remembers the points that have excluded some.

    Attributes:
        drawn: Rivals so far.
    """

    def __init__(self, candidate: Network, rng: np.random.Generator, *, bounded: bool) -> None:
        self.rng, self.bounded, self.drawn = rng, bounded, 0
        form = AimingForm.of(candidate)
        self.slope = candidate.hidden[0].activation.tails[0].slope
        self.chain, self.axes = candidate.is_chain, None
        self.earliest = _earliest_sources(candidate)
        # From the third layer on, surfaces form islands, which a climb from afar does not find.
        self.islands, self.left_open = len(candidate.hidden) > 2, False
        if not (self.chain or self.slope):
            form = form.with_fewest_skips()
        if not bounded:
            form, self.axes = form.whitened()
        self.dimension = form.hinges.dimension
        if bounded and self.dimension > max(MOST_FOR_VERTICES, candidate.widths[0]):
            form = form.narrowed()
        self.ordinary = self._sample(POOL)
        self.candidate = self.form = form.normalised(self.ordinary)
        self.confirmed = np.empty((0, self.dimension))
        self._latest: EvaluatedPoints | None = None

    @property
    def hinges(self) -> Hinges:
        return self.form.hinges

    def confirm(self, points: Floats) -> None:
        """Take note of points at which the function agrees with the candidate."""
        own = points if self.axes is None else points @ self.axes.T
        self.confirmed = np.vstack([self.confirmed, own])

    def batches(self, spare: int = 1 << 30) -> Iterator[Floats]:
        """Points to ask, a round of each kind in turn. The caller stops at a difference.

        Args:
            spare: The most points that may go to the neighbourhoods of those.
        """
        depth, given = len(self.hinges.levels), len(self.confirmed)
        # A skip stands for neurons that are always on, and what it reads may be open too.
        kinds = [
            self._rounds_of_weights(source, level)
            for level in range(depth - 1)
            for source in range(self.earliest[level], level + 1)
        ]
        if self.bounded and not self.chain and self.dimension <= MOST_FOR_VERTICES:
            # A later neuron that is on in one patch of a box is flat there, and so passes for one
            # of an earlier layer. It may then bend where it meets its supposed neighbours.
            # The first layer has no layer before it, so the last one's size scales its rivals.
            kinds += [self._rounds_of_weights(level, level - 1) for level in range(depth - 1)]
        kinds += [self._rounds_of_neurons(level) for level in range(depth)]
        kinds += [self._rounds_of_switches(level) for level in range(depth - 1)]
        self._draw_in_open_weights()
        for rounds in zip_longest(*kinds, fillvalue=self.confirmed[:0]):
            if len(points := np.vstack(rounds)):
                yield self._lift(points)
                self._draw_in_open_weights()
        wanted = NEIGHBOURS[self.left_open or not self.chain] * (depth - 1 - self.chain)
        if self.dimension <= MOST_FOR_VERTICES and len(self.confirmed) > given:
            for _ in range(min(wanted, spare) // (2 * POOL)):
                yield self._lift(self._neighbours(self.rng.choice(self.confirmed[given:], POOL)))
            if len(points := self._inside_rare_states()[:spare]):
                yield points if self.axes is None else points @ np.linalg.pinv(self.axes).T

    def _draw_in_open_weights(self) -> None:
        # A leaky neuron shows its weights on both sides.
        if not self.slope:
            form = self.candidate.with_open_weights_drawn_in(self.confirmed, chain=self.chain)
            form = form if form is self.candidate else form.normalised(self.ordinary)
            self.form, self._latest = form, self._latest if form is self.form else None

    def _inside_rare_states(self) -> Floats:
        """Points spread through the regions where a neuron is on, or off, for a change.

        The aimed points lie on their rims or far out, where a small difference is tolerated.
        """
        (rng,), hinges = self.rng.spawn(1), self.hinges
        usual = rng.normal(size=(POOL, hinges.dimension))
        on = np.mean(
            hinges.evaluate(np.clip(usual, -1, 1) if self.bounded else 3 * usual)[0] > 0, 0
        )
        sides = np.where(on < 0.5, 1.0, -1.0)
        within = (hinges.evaluate(self.confirmed)[0] * sides > 0) & (np.minimum(on, 1 - on) < RARE)
        if not len(rare := np.flatnonzero(within.sum(axis=0))):
            return self.confirmed[:0]
        starts = [rng.choice(np.flatnonzero(within[:, neuron]), WALKERS) for neuron in rare]
        points, neurons = self.confirmed[np.concatenate(starts)], np.repeat(rare, WALKERS)
        for _ in range(WALK_STEPS):
            moved = _scattered(points, -3, -0.3, rng)
            # Half of the steps also head for the origin.
            moved *= np.minimum(np.exp(rng.normal(size=(len(points), 1)) / 2), 1)
            moved = self._allowed(moved)
            heights = hinges.evaluate(moved)[0][np.arange(len(points)), neurons]
            points = np.where((heights * sides[neurons] > 0)[:, None], moved, points)
        return points

    def _nudged(self, points: Floats) -> Floats:
        return self._allowed(_scattered(points, -2, -0.5, self.rng))

    def _allowed(self, points: Floats) -> Floats:
        return np.clip(points, -1, 1) if self.bounded else points

    def _neighbours(self, points: Floats) -> Floats:
        """Points near these, and a random vertex of the linear region of each."""
        rng, hinges, points = self.rng, self.hinges, self._nudged(points)
        gains = rng.normal(size=(len(points), hinges.first + hinges.count))
        ratios = Ratios(gains, self._size(0)[None])
        inset = 10 ** rng.uniform(-4, -1, len(points))
        return np.vstack([points, to_vertices(hinges, ratios, points, inset, bounded=self.bounded)])

    def _rounds_of_neurons(self, level: int) -> Iterator[Floats]:
        spent = 0
        while True:
            yield (points := self._expose(self._extra_neurons(level), level))
            spent += len(points)
            if len(points) < (FEW if self.chain else FEW / 2):
                return
            if spent >= MOST_POINTS[self.dimension > MOST_FOR_VERTICES]:
                return

    def _rounds_of_switches(self, level: int) -> Iterator[Floats]:
        """For the neurons after `level` that have never switched. Their biases and signs are open.

        The candidate has them as neurons or as skips. A true one is a mixture of those, and of a
        little of the others that seldom switch.
        """
        rng, hinges, layer = self.rng, self.hinges, self.hinges.levels[level + 1]
        constant = np.eye(1, len(hinges.weights.T), hinges.dimension)
        for _ in range(SWITCH_ROUNDS):
            on = self._known().on[layer].mean(axis=1)
            steady, skips = on * (1 - on) == 0, self.form.skips_past(layer)
            if not (len(skips) or (self.bounded and steady.any())):
                return
            others = rng.random((DRAWS, 1)) ** 4 * (np.minimum(on, 1 - on) < SELDOM)
            mixtures = rng.normal(size=(DRAWS, len(on))) * np.where(steady, 1.0, others)
            gains = mixtures @ self.hinges.weights[layer]
            gains += rng.normal(size=(DRAWS, len(skips))) @ skips
            if self.bounded:
                yield self._expose(Ratios(gains, constant), level)
            else:
                gains += rng.normal(size=(DRAWS, 1)) * constant
                yield self._expose(Ratios(gains, self._size(level)[None]), level)

    def _rounds_of_weights(self, source: int, level: int) -> Iterator[Floats]:
        """For the weights with which the layer after `level` reads the layer `source`."""
        fewest, idle = np.inf, 0
        while fewest and idle < PATIENCE * (1 if self.chain and not self.islands else 2):
            read, reader = self._states(source, level, self._known())
            unseen = np.argwhere(read @ reader.T < SEEN_ENOUGH)
            if source > level:
                neurons = unseen % (len(read) // 2)
                unseen = unseen[neurons[:, 0] != neurons[:, 1]]
            # The count also rises and falls as open weights are drawn in, which is no progress.
            fewest, idle = min(fewest, len(unseen)), 0 if len(unseen) < fewest else idle + 1
            if fewest or source == level:
                ratios = self._other_weights(source, level, unseen)
                yield self._expose(ratios, level, source, unseen)
        self.left_open |= bool(fewest)

    def _expose(
        self, ratios: Ratios, level: int, source: int = 0, unseen: Ints | None = None
    ) -> Floats:
        """The points that best expose these rivals, and some that show `unseen` pairs of states.

        They count as confirmed from here on.
        """
        hinges, rng = self.hinges, self.rng
        count = len(ratios.gains)
        self.drawn += count
        # With skips, a difference may reach the output although a whole layer is off.
        anywhere = rng.random(count) < (0.2 if self.chain else 0.5)

        known, peaks = self._known().best(ratios, level, anywhere)
        pool = self._sample(POOL)
        if self.islands:
            pool[POOL // 4 :] = self._nudged(rng.choice(self.confirmed[-3000:], POOL - POOL // 4))
        _, starts = self._evaluated(pool).best(ratios, level, anywhere)
        # Some start anywhere, to find other peaks. Some start on the best confirmed point, with
        # short steps, since a neuron may be on in one small island only.
        kind = rng.integers(3, size=count)
        starts[kind == 1], starts[kind == 2] = self._sample(count)[kind == 1], peaks[kind == 2]
        strides = np.where(kind == 2, 10 ** rng.uniform(-2.5, 0, count), 1.0)

        def allowed(values: Floats) -> Bools:
            return np.asarray(anywhere | self._shows(level, values)[0])

        points = climb(hinges, ratios, starts, strides, allowed, bounded=self.bounded)
        if self.dimension <= MOST_FOR_VERTICES:
            inset = 10 ** rng.uniform(-5, -3, count)
            points = to_vertices(hinges, ratios, points, inset, bounded=self.bounded)
        reached, best = self._evaluated(points).best(ratios, level, anywhere)
        chosen = np.unique(best[reached > known + MARGIN], axis=0)
        if unseen is not None and len(unseen):
            near = self._around(points)
            if self.islands and self.dimension <= MOST_FOR_VERTICES:
                # The climbs end in few basins, so half of the rounds start afresh.
                starts = np.vstack([pool, points]) if rng.random() < 0.5 else self._sample(2 * POOL)
                pairs = rng.permutation(unseen)[:MOST_EVOLVED]
                near = np.vstack([near, self._evolved(source, level, pairs, starts)])
            chosen = np.vstack([chosen, self._with_pairs(source, level, unseen, near)])
        self.confirmed = np.vstack([self.confirmed, chosen])
        return chosen

    def _evolved(self, source: int, level: int, pairs: Ints, starts: Floats) -> Floats:
        """For each pair of states, a population that has come as close to having both as it can."""
        layers, size = [self.hinges.levels[k] for k in (source, level + 1)], self._size(level)
        widths = [layer.stop - layer.start for layer in layers]
        neurons, sides = pairs % widths + [x.start for x in layers], np.where(pairs < widths, 1, -1)

        def closeness(points: Floats, pair: Ints) -> Floats:
            values, features = self.hinges.evaluate(points)
            depths = values[np.arange(len(points))[:, None], neurons[pair]] * sides[pair]
            shows = self._shows(level, values)[0]
            return np.where(shows, depths.min(-1) / (features @ size), -np.inf)

        numbers = np.arange(len(pairs))
        closest = np.argsort(-closeness(starts, numbers[:, None]), axis=1)[:, : 3 * POPULATION]
        populations = starts[self.rng.permuted(closest, axis=1)[:, :POPULATION]]
        height = partial(closeness, pair=np.repeat(numbers, POPULATION))
        return evolve(height, populations, self.rng, bounded=self.bounded)

    def _around(self, points: Floats) -> Floats:
        """The points, and copies at all short distances, which cross the faces of a vertex."""
        moved = _scattered(np.tile(points, (8, 1)), -3.5, -1, self.rng)
        return np.vstack([self._allowed(moved), points])

    def _states(self, source: int, level: int, at: EvaluatedPoints) -> list[Floats]:
        """Of a layer and its reader."""
        return [at.states(self.hinges.levels[k], level) for k in (source, level + 1)]

    def _with_pairs(self, source: int, level: int, pairs: Ints, points: Floats) -> Floats:
        """For each pair of states, the first and the last point that has both, if any does."""
        read, reader = self._states(source, level, self._evaluated(points))
        pairs = pairs[(read @ reader.T)[pairs[:, 0], pairs[:, 1]] > 0]
        both = (read[pairs[:, 0]] * reader[pairs[:, 1]]).T
        return points[np.unique([both.argmax(axis=0), len(both) - 1 - both[::-1].argmax(axis=0)])]

    def _evaluated(self, points: Floats) -> EvaluatedPoints:
        values, features = self.hinges.evaluate(points)
        on, off, single = values.T > 0, values.T < 0, features.T.astype(np.float32)
        return EvaluatedPoints(points, single, on, off, self._shows(0, values))

    def _known(self) -> EvaluatedPoints:
        """The confirmed points, of which only the new ones are evaluated."""
        if self._latest is None:
            self._latest = self._evaluated(self.confirmed)
        elif len(new := self.confirmed[len(self._latest.points) :]):
            self._latest = self._latest.joined(self._evaluated(new))
        return self._latest

    def _shows(self, lowest: int, values: Floats) -> Bools:
        """For each level from the lowest on: where a change in the next gets to the outputs."""
        later = self.hinges.levels[lowest + 1 :]
        shows = np.ones((len(later) + 1, len(values)), dtype=bool)
        if not self.chain and len(later) > 1:
            felt = self.form.felt(values, lowest + 1).T
            shows[:-2] = [felt[layer].any(axis=0) for layer in later[:-1]]
        elif not self.slope:
            for k in reversed(range(len(later) - 1)):
                shows[k] = shows[k + 1] & (values.T[later[k + 1]] > 0).any(axis=0)
        return shows

    def _activations(self, level: int, slope: float) -> Floats:
        """A layer's outputs in terms of the features, for this slope left of zero."""
        hinges, layer = self.hinges, self.hinges.levels[level]
        rows = hinges.weights[layer]
        return slope * rows + (1 - slope) * np.eye(
            len(rows), rows.shape[1], hinges.first + layer.start
        )

    def _size(self, level: int) -> Floats:
        """One plus the sum of a layer's absolute outputs."""
        size = self._activations(level, -abs(self.slope)).sum(axis=0)
        size[self.hinges.dimension] += 1
        return size

    def _extra_neurons(self, level: int) -> Ratios:
        rng, reads = self.rng, self._activations(level, self.slope)
        gains = self._weights(len(reads)) @ reads
        gains[:, self.hinges.dimension] += rng.normal(size=DRAWS)
        costs = self._size(level)[None]
        if level and not self.chain:
            # A skip stands for neurons that are always on, and they pass the earlier layer on.
            reads, shares = self._activations(level - 1, self.slope), rng.random((DRAWS, 1)) ** 4
            gains += shares * (self._weights(len(reads)) @ reads)
            costs = costs + shares * self._size(level - 1)
        return Ratios(gains, costs)

    def _other_weights(self, source: int, level: int, unseen: Ints) -> Ratios:
        """Some hinges of a layer, over how far a neuron that reads it is from being on, or off.

        Most are for the `unseen` pairs of states, whose weights the confirmed points leave open.
        """
        rng = self.rng
        (hinges, shortfalls), (depths, distances) = self._halves(source), self._halves(level + 1)
        aimed = min(40 * len(unseen), 3 * DRAWS // 4)
        count = aimed + DRAWS // 10
        pairs = rng.integers([len(hinges), len(distances)], size=(count, 2))
        pairs[:aimed] = rng.choice(unseen, aimed)
        read, reader = pairs.T
        # Mostly one weight; else several, since only a sum of them may be open.
        shape = count, len(hinges)
        chosen = rng.random(shape) * (rng.random(shape) < rng.random((count, 1)) ** 3 / 4)
        chosen[np.arange(count), read] = 1.0
        softening = SOFTENING * 10 ** rng.uniform(-0.5, 1.5, (count, 1))
        gains = softening * (chosen @ hinges)
        costs = distances[reader] + softening * self._size(level) + gains
        # A surface may only just cross a hinge, so half go for the closest approach of the two.
        closest = np.arange(0, aimed, 2)
        read, reader = read[closest], reader[closest]
        balance = 10 ** rng.uniform(-1.5, 1, (len(closest), 1))
        gains[closest] = balance * (SOFTENING * hinges[read] - shortfalls[read])
        gains[closest] += SOFTENING * depths[reader] - distances[reader]
        costs[closest] = self._size(level) + shortfalls[read]
        return Ratios(gains, costs)

    def _halves(self, level: int) -> tuple[Floats, Floats]:
        """For each state of a layer, in terms of the features: how far into it, and how far out."""
        on = self._activations(level, 0.0)
        off = self._activations(level, -1.0) - on
        return np.vstack([on, off]), np.vstack([off, on])

    def _weights(self, width: int) -> Floats:
        """Random rows. Most favour a few inputs, as a neuron that is seldom on does."""
        normal = self.rng.normal(size=(DRAWS, width))
        cap = np.where(self.rng.random((DRAWS, 1)) < 0.5, np.inf, 0.0)
        return np.minimum(normal, cap + 0.5 + 0.1 * normal)

    def _sample(self, count: int) -> Floats:
        normal = self.rng.normal(size=(count, self.dimension))
        if self.bounded:
            return np.clip(normal * 10 ** self.rng.uniform(-0.5, 1, (count, 1)), -1, 1)
        return normal * FARTHEST ** (self.rng.random((count, 1)) ** 2) / 3

    def _lift(self, points: Floats) -> Floats:
        """To the search's coordinates, at random in the directions that the candidate ignores."""
        if self.axes is None:
            return points
        inverse = np.linalg.pinv(self.axes).T
        lifted = points @ inverse
        aside = self.rng.normal(size=lifted.shape) * np.hypot(1, radii(lifted))[:, None]
        return lifted + aside - aside @ self.axes.T @ inverse


def _earliest_sources(candidate: Network) -> list[int]:
    """For each hidden layer, the earliest one that its readers may reach through it.

    A layer that some skip passes over may have neurons that are always on, which pass on the layer
    before it.
    """
    earliest, layers = list[int](), candidate.layers
    for level in range(len(candidate.hidden)):
        passed = any(min(layer.weights) < level for layer in layers[level + 1 :])
        earliest.append(earliest[-1] if level and passed else level)
    return earliest


def _scattered(points: Floats, least: float, most: float, rng: np.random.Generator) -> Floats:
    """Each point moved at random, by between these powers of ten times its size."""
    lengths = 10 ** rng.uniform(least, most, len(points)) * np.hypot(1, radii(points))
    return points + lengths[:, None] * rng.normal(size=points.shape)
