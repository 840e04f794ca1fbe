"""Open weights filled in from plain layers, in which some neurons may be always on.

Such a neuron has no surface, so tracing gives each later neuron a weight on every earlier one. Deep
down, most of those are open. In plain layers a neuron has far fewer, and those that its own kinks
leave loose follow from its readers'. Nothing here asks the oracle.

Pairs of thresholds are for exact answers and for coarse ones.
"""

from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from netident.activations import Activation
from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.recovery.deep_relu.always_on import as_layers
from netident.recovery.deep_relu.answers import Answers
from netident.recovery.deep_relu.chains import SPARE_EQUATIONS
from netident.recovery.deep_relu.least_rank import fewest_outputs
from netident.recovery.deep_relu.loose_weights import OpenOutgoing
from netident.recovery.deep_relu.partial_network import PartialNetwork
from netident.recovery.deep_relu.rows import SPREAD, Row, move_to_signs, principal_axes, robust_row
from netident.recovery.deep_relu.view import View, size

LEAST_ERROR = 1e-11
"""Of a kink, over its size. Features that several traced layers have computed are no more exact."""
STEP = 1e-6
"""From a facet, over its size. No other kink is as near, so the slope there gives the scale."""
MOST_RESCALED = 100.0
"""Beyond this factor, the traced neuron is flat at its facet and has no scale to keep."""
DEPENDENT = 1e-7, 1e-4
"""Outputs that differ by less than this share are the same but for the errors of tracing."""
FITS = 1e3, 10.0
"""Times their errors: the most noise in the kinks of a neuron that reads just these features."""
UNSURE = 1e-8, 1e-3
"""The standard deviation of a weight that readers may improve on."""
OPEN = 1e-4, 0.1
"""The standard deviation of a value that kinks leave open."""
CLEAR = 1e-6, 1e-2
"""Over the size of a point: a traced value whose sign is beyond doubt."""
LINEAR = 1e-3, 0.3
"""The least linear part of a neuron that has one."""
REACH = 3
"""Layers that readers may take from. More than one make up for a neuron that is still missing."""
UNFELT = 1e-6
"""Of all later weights. A mixture that changes the crossing neurons' by less is open."""


class _Layer(NamedTuple):
    """Its traced neurons, and whether each is mostly on. The rest are rows on the features.

    Attributes:
        traced: The members' preactivations, facing as they truly do.
        hinges: How far each member is on its rare side.
    """

    members: Ints
    is_on: Bools
    traced: Floats
    hinges: Floats
    always_on: Floats


class PlainLayers:
    """The traced neurons, solved a layer at a time. All rows are on the features of `Hinges`.

    A neuron whose kinks fit into no layer keeps its weights.
    """

    def __init__(self, view: View, partial: PartialNetwork, answers: Answers) -> None:
        self.view, self.partial, self.answers = view, partial, answers
        parts, hinges, self._errors = [answers.points], partial.hinges, list[Floats]()
        for evidence in (x.evidence for x in partial.neurons):
            point = evidence.points[0]
            beside = point + STEP * size(point) * evidence.facet.normal
            parts.append(np.vstack([beside, evidence.points]))
            least = max(LEAST_ERROR, evidence.slack, view.slack)
            self._errors.append(np.hypot(evidence.errors / size(evidence.points), least))
        self._points, edges = np.vstack(parts), np.cumsum([len(x) for x in parts])
        self._asked, *self._own = np.split(np.arange(edges[-1]), edges[:-1])
        self._sizes = size(self._points)[:, None]
        self._traced, self._features = (x / self._sizes for x in hinges.evaluate(self._points))
        self._first, self._weights = hinges.first, hinges.weights.copy()
        self._outputs = [np.eye(hinges.dimension, hinges.first + hinges.count)]
        self._layers = list[_Layer]()
        levels = [np.arange(x.start, x.stop) for x in hinges.levels]
        for members, readers in zip(levels, [*levels[1:], None], strict=True):
            self._solve(members, readers)

    def as_traced(self) -> PartialNetwork:
        return self.partial.with_weights(self._weights)

    def open_outgoing(self) -> Iterator[OpenOutgoing]:
        """For the neurons that too few later surfaces cross.

        A neuron that is mostly on shows its outgoing weights there, but for those of neurons that
        are always on. So on its rare side, a mixture of its own and theirs is open.
        """
        crosses = self.as_traced().near_sides() == 0
        for layer, outputs in zip(self._layers[:-1], self._outputs[1:], strict=False):
            stop = self.partial.level_of.searchsorted(self.partial.level_of[layer.members[0]] + 1)
            read = np.delete(np.arange(self._first + stop), self._first - 1)
            readers = np.linalg.lstsq(outputs[:, read].T, self._weights[:, read].T)[0].T
            readers[:stop], places = 0.0, np.arange(len(outputs))
            for place, index in enumerate(layer.members):
                mixed = (places == place) | (places >= len(layer.members)) | ~layer.is_on[place]
                felt = readers[crosses[:, index]][:, mixed]
                strengths, axes = principal_axes(np.vstack([felt, np.zeros(mixed.sum())]))
                if len(axes := axes[np.sum(strengths > UNFELT * norm(readers)) :]):
                    yield OpenOutgoing(layer.hinges[place], readers[:, mixed] @ axes.T)

    def as_network(self, activation: Activation) -> Network:
        features = self._features
        heights = [(features @ x.traced.T, features @ x.always_on.T) for x in self._layers]
        return as_layers(self._points, heights, self.answers, activation, bounded=self.view.bounded)

    def _solve(self, level: Ints, readers: Ints | None) -> None:
        """Settle a layer's weights, and add its outputs."""
        members, loose = self._from_own_kinks(level)
        usual = np.where(np.median(self._traced[self._asked][:, members], axis=0) > 0, 1.0, -1.0)
        usual, least = usual[:, None], self.view.choose(LINEAR)
        rows = self._weights[members] * usual
        hinges = np.maximum(-self._features @ rows.T, 0.0)
        basis, read = max(self._readings(hinges, readers), key=lambda x: len(x[1]))
        shares, linear, always_on = np.ones_like(usual), rows, rows[:0]
        if read:
            inverse = np.linalg.lstsq(self._features @ basis.T, self._features)[0][:-1]
            columns = [inverse @ np.column_stack(x) for x in zip(rows, loose, strict=True)]
            outputs = fewest_outputs(self.view, read, columns)
            shares = np.array([x[:1] for x in outputs.amounts])
            moves = np.array([x @ y[1:] for x, y in zip(loose, outputs.amounts, strict=True)])
            # Loose weights show only where their neuron is on.
            moved = rows + moves / np.where(np.abs(shares) > least, shares, -1.0)
            signs = self._signs(members) * usual.T
            before, after = (self._features @ x.T * signs < 0 for x in (rows, moved))
            # They may have stood in for a missing neuron, or been split wrongly among several.
            astray = np.any(after & ~before, axis=0, keepdims=True).T
            linear = np.where(astray, shares * rows + moves, shares * moved)
            rows, always_on = np.where(astray, rows, moved), outputs.always_on @ basis[:-1]
        self._adopt(members, rows * usual)
        # relu(-z) is relu(z) - z.
        rare = np.eye(len(rows.T))[self._first + members] - rows * (usual > 0)
        self._outputs.append(np.vstack([rare + linear, always_on if read else basis[:-1]]))
        facing = np.where(shares > least, rows, -rows)
        self._layers.append(_Layer(members, shares[:, 0] > least, facing, rare, always_on))

    def _from_own_kinks(self, level: Ints) -> tuple[Ints, list[Floats]]:
        """Solve a level from the layer before. Returns its neurons, and their loose directions."""
        basis, choose, loose = self._basis(1), self.view.choose, list[Floats]()
        features = self._features @ basis.T
        rows = self._joined(features, {k: self._row(features, k) for k in level.tolist()})
        for index, row in rows.items():
            axes = row.loose(choose(UNSURE) if row.noise < choose(FITS) else np.inf)
            loose.append(basis.T @ axes)
            if row.noise < choose(FITS):
                move = self._open_move(features @ row.mean, features @ axes, index)
                self._weights[index] = (row.mean + axes @ move) @ basis
        members = np.array(list(rows))
        self._adopt(members, self._weights[members])
        return members, loose

    def _signs(self, neurons: Ints | int) -> Floats:
        traced = self._traced[:, neurons]
        return np.sign(traced) * (np.abs(traced) > self.view.choose(CLEAR))

    def _open_move(self, heights: Floats, rates: Floats, index: int) -> Floats:
        """To a neuron's traced values, which may rest on more than kinks; or else to its signs."""
        traced, choose = self._traced[:, index], self.view.choose
        move = np.linalg.lstsq(rates, traced - heights)[0]
        if np.abs(heights + rates @ move - traced).mean() > choose(CLEAR):
            move[:] = 0.0
        heights, signs = heights + rates @ move, self._signs(index)
        return move + move_to_signs(heights * signs, rates * signs[:, None], choose(OPEN))

    def _joined(self, features: Floats, rows: dict[int, Row]) -> dict[int, Row]:
        """With one neuron for all surfaces that one row fits, unless any two would be fitted."""
        choose = self.view.choose
        for index, other in permutations(sorted(rows, key=lambda k: -len(self._own[k])), 2):
            if not {index, other} <= rows.keys():
                continue
            row, kinks, errors = rows[index], features[self._own[other][1:]], self._errors[other]
            doubts = np.hypot(norm(kinks @ row.root, axis=1), errors)
            if np.median(np.abs(kinks @ row.mean) / doubts) > choose(FITS):
                continue
            both = self._row(features, index, other)
            loose = [x.loose(choose(OPEN)).shape[1] for x in (row, rows[other], both)]
            shared = len(features.T) - loose[0] - loose[1] + loose[2]
            offsets = (
                np.median(np.abs(features[self._own[k][1:]] @ both.mean) / self._errors[k])
                for k in (index, other)
            )
            if shared > SPARE_EQUATIONS and max(offsets) < choose(FITS) / SPREAD:
                rows[index] = both
                del rows[other]
        return rows

    def _adopt(self, members: Ints, weights: Floats) -> None:
        self._weights[members] = weights
        self._features[:, self._first + members] = np.maximum(self._features @ weights.T, 0.0)

    def _basis(self, reach: int) -> Floats:
        """Rows that span the outputs of the last layers with values of size one, and a constant."""
        rows, ones = np.vstack(self._outputs[-reach:]), self._features[:, self._first - 1]
        constant = np.eye(1, len(rows.T), self._first - 1)
        rows -= np.outer(ones @ self._features @ rows.T / (ones @ ones), constant)
        triangle = np.linalg.qr(self._features @ rows.T, mode="r") / np.sqrt(len(ones))
        strengths, axes = principal_axes(triangle)
        kept = strengths > self.view.choose(DEPENDENT) * strengths[0]
        return np.vstack([axes[kept] @ rows / strengths[kept, None], constant])

    def _row(self, features: Floats, index: int, *more: int) -> Row:
        """From a neuron's kinks, and from those of more surfaces."""
        step, kinks = self._own[index][:2], np.hstack([self._own[k][1:] for k in (index, *more)])
        errors = np.hstack([self._errors[k] for k in (index, *more)])
        across = self._sizes[step, 0] * [1, -1]
        # The slope is one, unless a fit to the values has rescaled the neuron or left it flat.
        rise = max(across @ self._traced[step, index], STEP * across[0] / MOST_RESCALED)
        unit = across @ features[step] / rise
        return robust_row(features[kinks], np.zeros(len(kinks)), errors, unit)

    def _readings(self, hinges: Floats, readers: Ints | None) -> Iterator[tuple[Floats, list[Row]]]:
        """For ever more layers: a basis, and the readers or outputs that fit it and the hinges."""
        for reach in range(1, min(REACH, len(self._outputs)) + 1):
            basis = self._basis(reach)
            features, rows = np.hstack([hinges, self._features @ basis.T]), list[Row]()
            if readers is not None:
                rows = [self._row(features, index) for index in readers]
            elif self.view.search.exact:
                targets = self.answers.values / self._sizes[self._asked]
                errors = np.full(len(targets), LEAST_ERROR)
                rows = [robust_row(features[self._asked], x, errors) for x in targets.T]
            yield basis, (fitting := [x for x in rows if x.noise < self.view.choose(FITS)])
            if len(fitting) == len(rows) or not self.view.search.exact:
                return
