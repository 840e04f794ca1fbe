"""From a partial network to the plainest layers that compute the same function.

A neuron of the partial network is only known on the near side of the neurons that its surface never
crossed. So each layer is solved anew from the one before, on the points where it is known. That
often fixes what the surface left open, and shows that two surfaces belong to one neuron. Skips
remain where nothing else will do: they stand for neurons that never switch.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.activations import Activation, get_activation
from netident.arrays import Bools, Floats, Ints, with_ones
from netident.network import INPUT, Layer, Network
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.evidence import fit_afresh
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.rows import move_to_signs
from netident.recovery.deep_relu.signs import (
    NEGLIGIBLE,
    Orientation,
    Readers,
    beyond_span,
    orient,
    orient_planes,
)
from netident.recovery.deep_relu.view import View, size
from netident.recovery.identification import interlaced

KINKS_PER_NEURON = 10
"""Of a neuron that is known everywhere. Others bring all that they have."""

OWN_KINKS = 200
"""The most that they bring, besides two for each dimension: several for each weight."""
COMMON_ANSWERS, COMMON_PER_NEURON = 200, 4
"""Points that every neuron is solved on, likewise."""
TRACING_ERROR = 1e-10
"""Of a neuron traced from exact answers, when digits are saved on."""
FAINT = 10.0, 300.0
"""Times the noise, for exact answers and coarse ones: the error of a neuron that is solved alone,
since the neurons of a group share their tolerance."""
TOLERANCE = 100.0, 10.0
"""Times a neuron's error on its surface: what it may be off away from there."""
JOIN_TOLERANCE = 30.0
"""The same on the surface of another part of it."""
OFF_SURFACE_SIGMAS = 10.0
"""Of a traced neuron's posterior, which leaves out that its kinks share the errors of others."""
SHORT_SKIPS = 3
"""The last layers that are tried as sources in turn, before all at once."""
UNKNOWN = 1e3
"""Stands for an infinite error bound, which a weight of rounding size must not pass on."""
MIXTURES = 4
"""Of the readers, at random, which say as much about loose weights as all of them."""
EXPLAINED = 1e-3
"""Loose weights are taken from the readers if that leaves no more than this share unexplained."""


class Layering(NamedTuple):
    """A network that has to be checked again.

    Attributes:
        members: For each hidden layer, the places of its neurons in the partial network.
        signs: For each neuron of the partial network, -1 if it has been turned around.
        doubts: For each, a bound on the relative error of its weights. Infinite if some of them
            or its sign are open.
    """

    network: Network
    members: list[Ints]
    signs: Floats
    doubts: Floats


class _LayerGroup(NamedTuple):
    """Neurons of one layer, the points at which they are known, and their values there."""

    members: Ints
    rows: Ints
    targets: Answers


class _Solved(NamedTuple):
    """One neuron's weights on `(1, all sources so far)`.

    Attributes:
        loose: (weights, k), the changes that make no difference where it is known.
        doubt: How far the weights may be off otherwise, over their length. Infinite with a skip.
    """

    weights: Floats
    loose: Floats
    doubt: float


def layered(view: View, partial: PartialNetwork, answers: Answers) -> Layering:
    return _Layers(view, partial, answers).build()


class _Layers:
    def __init__(self, view: View, partial: PartialNetwork, answers: Answers) -> None:
        self.view, self.partial, self.answers = view, partial, answers
        self.activation = view.search.activation
        self.noise = TRACING_ERROR if view.search.exact else view.search.noise
        self.near_sides = partial.near_sides()
        # The same, where the layers' structure has not settled the bend either.
        self.open_sides = np.zeros_like(self.near_sides)
        parts, self.kinks = [answers.points], list[Ints]()
        for index, neuron in enumerate(partial.neurons):
            kinks = neuron.evidence.points
            is_open = np.isin(partial.keys, neuron.open) | (partial.level_of >= neuron.level)
            self.open_sides[index] = self.near_sides[index] * (is_open | (not view.search.exact))
            if self.near_sides[index, partial.level_of < max(neuron.level, 1)].any():
                kinks = view.rng.permutation(kinks)[: OWN_KINKS + 2 * view.dimension]
            else:
                kinks = kinks[-KINKS_PER_NEURON:]
            self.kinks.append(sum(map(len, parts)) + np.arange(len(kinks)))
            moves = view.spacing * size(kinks)[:, None] * view.directions(len(kinks))
            parts += [kinks, view.confine(kinks + moves * view.rng.random((len(kinks), 1)) ** 2)]
        self.points = np.vstack(parts)
        # Every neuron is solved on its own points, on some answers and on a few of everyone's.
        self.common = np.arange(len(self.points)) < min(
            len(answers.points), COMMON_PER_NEURON * partial.count + COMMON_ANSWERS
        )
        for own in self.kinks:
            self.common[own[-KINKS_PER_NEURON:] + len(own)] = True
        self.values, self.sizes = partial.values(self.points), size(self.points)
        self.sources = {INPUT: self.points}
        self.placed = np.zeros(partial.count, dtype=bool)

    def build(self) -> Layering:
        partial, layers, places = self.partial, list[Layer](), list[Ints]()
        signs, doubts = np.ones(partial.count), np.full(partial.count, np.inf)
        postponed, incomplete = np.empty(0, dtype=np.intp), np.zeros(partial.count, dtype=bool)
        for level in range(partial.depth):
            if not len(members := np.append(np.flatnonzero(partial.level_of == level), postponed)):
                continue
            features = self._features()
            solved = self._solve(features, list(self._groups(members, self.open_sides)))
            incomplete[self._assumed(features, members)] = True
            kept = self._without_duplicates(features, members, solved)
            members, solved = members[kept], [solved[k] for k in kept]
            self.placed[members] = True
            groups, parts = self._read_by_next(level, features, solved)
            # A small surface may cross none of the layer before its own, and so come too early.
            unread = self._unread(members, parts, level)
            postponed, self.placed[members[unread]] = members[unread], False
            if unread.any():
                # If they belong here after all, the next level has weights on them.
                incomplete |= partial.level_of == level + 1
                incomplete[postponed] = True
                members, solved = members[~unread], [solved[k] for k in np.flatnonzero(~unread)]
                groups, parts = self._read_by_next(level, features, solved)

            weights = np.array([x.weights for x in solved])
            orientation = self._orient(members, weights, parts)
            self.activation, signs[members] = orientation.activation, orientation.signs
            weights *= orientation.signs[:, None]
            self._absorb(features, weights, solved, groups, parts)
            # A neuron with a skip may belong to the layer before. Others then have weights on it,
            # which are only known to be zero if their surfaces cross its own.
            skipping = members[[np.isinf(x.doubt) for x in solved]]
            incomplete[members] |= self.near_sides[np.ix_(members, skipping)].any(axis=1)
            # Later neurons that pass for this layer's are made of its own, and so upset a search.
            apart = ~interlaced(self.near_sides[np.ix_(members, members)] == 0)
            incomplete[members] |= apart | (apart.any() and orientation.searched)
            # A reader that shows the signs of a few neurons only may be pieced together from those.
            incomplete[members] |= orientation.searched and orientation.sure.mean() < 1 / 2
            resolved = [partial.neurons[k].evidence.resolved for k in members]
            own = np.where(resolved, [np.inf if x.loose.size else x.doubt for x in solved], np.inf)
            own = np.maximum(own, [self._off_surface(k) for k in members.tolist()])
            own += self._inherited(weights, doubts[places[-1]]) if places else np.zeros(len(own))
            doubts[members] = np.where(orientation.sure & ~incomplete[members], own, np.inf)
            places.append(members)
            layers.append(self._layer(len(layers), weights, self.activation))
            self.sources[len(layers) - 1] = self.activation(features @ weights.T)
        outputs = [x.weights for x in self._solve(self._features(), [self._output])]
        layers.append(self._layer(len(layers), np.array(outputs), get_activation("identity")))
        return Layering(Network(partial.dimension, tuple(layers)), places, signs, doubts)

    def _off_surface(self, index: int) -> float:
        """A bound on a neuron's relative error away from its surface, which may be a small one."""
        if self.view.search.exact:
            return 0.0  # However small, it gives many more digits than a mark needs.
        neuron, points = self.partial.neurons[index], self.points[self.common]
        fit = fit_afresh(self.view, self.partial.base(neuron.level), neuron.evidence)
        values = fit.base.hinges.evaluate(points)[0]
        known = ~fit.beyond_open(values)
        heights = self.values[self.common, index] / self.sizes[self.common]
        spreads = fit.design(points, values) @ fit.root / self.sizes[self.common, None]
        if not (height := norm(heights[known])):
            return np.inf
        # A neuron's scale is free.
        doubt = norm(beyond_span(spreads[known], heights[known, None], 0.0))
        return float(OFF_SURFACE_SIGMAS * doubt / height)

    def _assumed(self, features: Floats, members: Ints) -> Ints:
        """Neurons with weights that were filled in from others, and that no kink bears out."""
        filled = members[((self.near_sides != self.open_sides)[members] & self.placed).any(axis=1)]
        solved = self._solve(features, list(self._groups(filled, self.near_sides)))
        return filled[[bool(x.loose.size) for x in solved]]

    def _read_by_next(
        self, level: int, features: Floats, solved: list[_Solved]
    ) -> tuple[list[_LayerGroup], list[Readers]]:
        following = np.flatnonzero(self.partial.level_of == level + 1)
        groups = list(self._groups(following, self.open_sides)) or [self._output]
        return groups, [self._readers(features, solved, group) for group in groups]

    def _orient(self, members: Ints, weights: Floats, parts: list[Readers]) -> Orientation:
        by_readers = orient(parts, self.activation, self.noise)
        shares = self.partial.linear_shares[members]
        traced = ~by_readers.sure & ~np.isnan(shares)
        by_readers.signs[traced] = np.where(shares[traced] > -1, 1.0, -1.0)
        if len(self.sources) > 1 or by_readers.sure.all():
            return by_readers
        slopes = np.array([self.partial.neurons[k].evidence.facet.slopes for k in members])
        by_slopes = orient_planes(weights[:, 1:], slopes, self.activation, self.noise)
        return max(by_readers, by_slopes, key=lambda orientation: orientation.sure.sum())

    def _inherited(self, weights: Floats, doubts: Floats) -> Floats:
        """Weights on a neuron are no surer than that neuron, in so far as it contributes."""
        inputs = self.sources[len(self.sources) - 2] / self.sizes[:, None]
        shares = np.abs(weights[:, -inputs.shape[1] :]) * norm(inputs, axis=0)
        return shares @ np.minimum(doubts, UNKNOWN) / (shares.sum(axis=1) + 1e-300)

    def _features(self) -> Floats:
        return np.column_stack([np.ones(len(self.points)), *self.sources.values()])

    def _layer(self, index: int, weights: Floats, activation: Activation) -> Layer:
        blocks = np.split(weights[:, 1:], np.cumsum([x.shape[1] for x in self.sources.values()]), 1)
        used = {
            k: x for k, x in zip(self.sources, blocks, strict=False) if x.any() or k == index - 1
        }
        return Layer(f"fc{index + 1}", used, weights[:, 0], activation)

    @property
    def _output(self) -> _LayerGroup:
        count, width = self.answers.values.shape
        return _LayerGroup(np.arange(width), np.arange(count), self.answers)

    def _groups(self, neurons: Ints, unknown_beyond: Floats) -> Iterator[_LayerGroup]:
        near_sides, errors = unknown_beyond[neurons] * self.placed, self.partial.errors[neurons]
        faint = np.where(errors > self.view.choose(FAINT) * self.noise, neurons + 1, 0)
        keys = np.column_stack([near_sides, faint])
        for key in np.unique(keys, axis=0):
            members = np.flatnonzero((keys == key).all(axis=1))
            sides = np.flatnonzero(key[:-1])
            violations = (self.values[:, sides] * key[sides] < 0).sum(axis=1)
            wanted = self.common.copy()
            for own in (self.kinks[k] for k in neurons[members]):
                wanted[own[0] : own[0] + 2 * len(own)] = True
            rows = np.flatnonzero(wanted & (violations == violations.min()))
            known = self.values[np.ix_(rows, neurons[members])]
            error = max(self.noise, errors[members].max()) * self.view.choose(TOLERANCE)
            tolerances = (
                error * (self.sizes[rows] + np.abs(known).max(axis=1)) * len(members) ** 0.5
            )
            yield _LayerGroup(members, rows, Answers(self.points[rows], known, tolerances))

    def _solve(self, features: Floats, groups: list[_LayerGroup]) -> list[_Solved]:
        """Each neuron from as few of the latest sources as will do."""
        solved: dict[int, _Solved] = {}
        widths = np.cumsum([x.shape[1] for x in reversed(self.sources.values())])
        for members, rows, targets in groups:
            for width in np.unique([*widths[:SHORT_SKIPS], widths[-1]]):
                used = np.r_[0, len(features.T) - width : len(features.T)]
                local = features[np.ix_(rows, used)]
                solution, loose, doubt = targets.solve(local)
                if targets.misfit(local @ solution).max() < 1:
                    break
            weights, free = (np.zeros((len(features.T), x.shape[1])) for x in (solution, loose))
            weights[used], free[used] = solution, loose
            for member, column in zip(members, weights.T, strict=True):
                # Errors of tracing do not average out over the points.
                relative = (
                    doubt
                    * (len(rows) / len(members)) ** 0.5
                    / min(TOLERANCE)
                    / (norm(column[1:]) + 1e-300)
                )
                relative = relative if width == widths[0] else np.inf
                solved[member] = _Solved(column, free, relative)
        return [solved[member] for member in sorted(solved)]

    def _without_duplicates(self, features: Floats, members: Ints, solved: list[_Solved]) -> Ints:
        """Join the surfaces of each neuron, and keep each from switching where none was traced.

        Returns:
            The places in `members` of those that remain.
        """
        one_sided = [
            k for k, neuron in enumerate(members) if self.near_sides[neuron, self.placed].any()
        ]
        parts = {k: [k] for k in range(len(members))}
        for k in sorted(parts, key=lambda k: solved[k].loose.shape[1]):
            for other in one_sided:
                if (
                    other != k
                    and {k, other} <= parts.keys()
                    and self._join(features, solved, k, members[other])
                ):
                    parts[k] += parts.pop(other)
        for k, joined in parts.items():
            if not solved[k].loose.size:
                continue
            traced = self._as_traced(features, solved[k], members[k])
            solved[k] = traced or solved[k]
            if len(joined) > 1 or not traced:
                signs = self._signs(features @ solved[k].weights, members[joined])
                signed, (weights, loose, _) = features * (signs / self.sizes)[:, None], solved[k]
                move = move_to_signs(signed @ weights, signed @ loose, NEGLIGIBLE * self.noise)
                solved[k] = solved[k]._replace(weights=weights + loose @ move)
        return np.array(sorted(parts), dtype=np.intp)

    def _as_traced(self, features: Floats, neuron: _Solved, index: int) -> _Solved | None:
        """With the loose weights that it has in the partial network, if they suit this layer."""
        features, known = features[self.common], self.values[self.common, index]
        error = max(self.noise, self.partial.errors[index]) * self.view.choose(TOLERANCE)
        left = (known - features @ neuron.weights)[:, None]
        targets = Answers(features, left, error * (self.sizes[self.common] + np.abs(known)))
        shift = targets.solve(features @ neuron.loose)[0]
        if targets.misfit(features @ neuron.loose @ shift).max() > 1:
            return None
        return neuron._replace(weights=neuron.weights + neuron.loose @ shift[:, 0])

    def _join(self, features: Floats, solved: list[_Solved], k: int, other: int) -> bool:
        """Make a neuron vanish on another's surface too, unless any neuron could be made to."""
        weights, loose, doubt = solved[k]
        rows = self.kinks[other]
        error = max(self.noise, float(self.partial.errors[other])) * max(1.0, float(norm(weights)))
        tolerance = JOIN_TOLERANCE * error * self.sizes[rows]
        targets = Answers(self.points[rows], -features[rows] @ weights[:, None], tolerance)
        shift, still_loose, _ = targets.solve(features[rows] @ loose)
        if targets.misfit(features[rows] @ loose @ shift).max() > 1:
            return False
        fixed = loose.shape[1] - still_loose.shape[1]
        if fixed + 1 >= len(features.T) - targets.solve(features[rows])[1].shape[1]:
            return False
        solved[k] = _Solved(weights + loose @ shift[:, 0], loose @ still_loose, doubt)
        return True

    def _signs(self, heights: Floats, parts: Ints) -> Floats:
        """At each point, the sign of a neuron whose surfaces are those of several traced ones."""
        signs = np.sign(self.values[:, parts]).prod(axis=1)
        beside = self.kinks[parts[0]] + len(self.kinks[parts[0]])
        clear = np.abs(self.values[:, parts]).min(axis=1) > NEGLIGIBLE * self.noise * self.sizes
        return clear * signs * np.sign(np.sum(signs[beside] * np.sign(heights[beside])))

    def _readers(self, features: Floats, solved: list[_Solved], group: _LayerGroup) -> Readers:
        """Split what some neurons read of a layer into its absolute values and a remainder."""
        earlier, targets = features[group.rows], group.targets
        weights, loose = np.array([x.weights for x in solved]), np.hstack([x.loose for x in solved])
        heights, margins = earlier @ weights.T, self.noise * self.sizes[group.rows, None]
        switches = (heights > margins).any(axis=0) & (heights < -margins).any(axis=0)
        absolutes = np.abs(heights) * switches
        outgoing = targets.regress(np.hstack([absolutes, earlier]))[: len(weights)]
        remainders = targets.values - absolutes @ outgoing
        scale = 1 / (self.sizes[group.rows, None] * np.sqrt(len(earlier)))
        # A neuron that keeps one sign on these points may be read in any amount, and so may
        # what loose weights add.
        free = with_ones(np.hstack([heights[:, ~switches], earlier @ loose])) * scale
        return Readers(
            beyond_span(heights * scale, free, self.noise),
            outgoing,
            beyond_span(remainders * scale, free, self.noise),
        )

    def _unread(self, members: Ints, parts: list[Readers], level: int) -> Bools:
        """Neurons whose surfaces meet none of the next level's, and which it does not read."""
        following = np.flatnonzero(self.partial.level_of == level + 1)
        apart = (self.near_sides[np.ix_(members, following)] != 0).all(axis=1)
        read = np.abs(np.hstack([x.outgoing for x in parts])).max(axis=1)
        unread: Bools = apart & (read < NEGLIGIBLE * self.noise)
        unread &= np.isnan(self.partial.linear_shares[members])
        return unread & (len(following) > 0 and not unread.all())

    def _absorb(
        self,
        features: Floats,
        weights: Floats,
        solved: list[_Solved],
        groups: list[_LayerGroup],
        parts: list[Readers],
    ) -> None:
        """Settle the loose weights of neurons that are on where they matter, from their readers."""
        assert self.activation is not None
        if not (owners := [k for k, x in enumerate(solved) for _ in x.loose.T]):
            return
        heights, loose = features @ weights.T, np.hstack([x.loose for x in solved])
        outputs = self.activation(heights)
        effects = (features @ loose) * self.activation.derivative(heights)[:, owners]
        matrix, goals = [], []
        for (_, rows, targets), part in zip(groups, parts, strict=True):
            outgoing = 2 * part.outgoing / (1 - self.activation.tails[0].slope)
            scale = 1 / self.sizes[rows, None]
            free = with_ones(outputs[np.ix_(rows, ~outgoing.any(axis=1))]) * scale
            mixtures = np.linalg.qr(self.view.rng.normal(size=(outgoing.shape[1], MIXTURES)))[0]
            left = beyond_span(
                (targets.values - outputs[rows] @ outgoing) * scale, free, self.noise
            )
            moved = beyond_span(effects[rows] * scale, free, self.noise)
            matrix += [moved * column[owners] for column in (outgoing @ mixtures).T]
            goals += list((left @ mixtures).T)
        system, goal = np.vstack(matrix), np.concatenate(goals)
        shifts = np.linalg.lstsq(
            np.vstack([system, NEGLIGIBLE * self.noise * np.eye(len(owners))]),
            np.pad(goal, (0, len(owners))),
        )[0]
        moved = (
            weights + (loose * shifts @ (np.array(owners)[:, None] == np.arange(len(weights)))).T
        )
        flips = (features @ moved.T * heights < 0) & (
            np.abs(heights) > NEGLIGIBLE * self.noise * self.sizes[:, None]
        )
        if norm(system @ shifts - goal) < EXPLAINED * norm(goal) and not flips.any():
            weights[:] = moved
