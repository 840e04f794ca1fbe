"""A ReLU candidate in the form from which its rivals are drawn.

The search may return a neuron turned around, with skips that make up for it, and it may give a
weight that it never saw any value that keeps the neuron quiet. Neither changes the function where
it was asked, but both would distort every distance by which rivals are aimed.
"""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.numerics.steady_svd import steady_svd
from netident.recovery.hinges import Hinges
from netident.recovery.search import radii

UNFELT = 1e-8
"""A kink this small, over its neuron's largest, is what rounding left of skips that cancel."""
UNSPANNED = 1e-9
"""Of the strongest direction of the inputs. A weaker one is the error of traced weights."""
HUGE = 1e100
"""A ratio whose square is still finite."""


class AimingForm(NamedTuple):
    """Hidden neurons, and the rows of the outputs on their features."""

    hinges: Hinges
    outputs: Floats

    @staticmethod
    def of(candidate: Network) -> AimingForm:
        return AimingForm(*Hinges.of(candidate))

    @property
    def _rows(self) -> Floats:
        return np.vstack([self.hinges.weights, self.outputs])

    def _with_rows(self, rows: Floats) -> AimingForm:
        hinges = self.hinges
        dimension = rows.shape[1] - hinges.count - 1
        return AimingForm(
            Hinges(dimension, rows[: hinges.count], hinges.level_of, hinges.axes),
            rows[hinges.count :],
        )

    def turned(self, neurons: Ints) -> AimingForm:
        """The same function with these neurons of one level facing the other way."""
        rows = self._rows
        # relu(z) is relu(-z) + z.
        rows += rows[:, self.hinges.first + neurons] @ rows[neurons]
        rows[neurons] *= -1
        return self._with_rows(rows)

    def with_fewest_skips(self) -> AimingForm:
        """Each neuron turned around if that accounts for what the next level reads past it."""
        form, levels = self, self.hinges.levels
        for level, following in zip(
            levels, [*levels[1:], slice(levels[-1].stop, None)], strict=True
        ):
            rows, known = form._rows, form.hinges.first + level.start
            # A bias is no skip.
            skipped = np.delete(np.arange(known), form.hinges.dimension)
            # A reader with one wild weight would outvote all the others.
            bends = np.abs(rows[following, known : form.hinges.first + level.stop]) + 1e-100
            votes = np.median(bends, axis=1) / bends.max(axis=1) ** 2
            readers = rows[following] * np.where(bends.max(axis=1) > 1e-99, votes, 0.0)[:, None]
            outgoing, incoming = readers[:, known:][:, : len(bends.T)], rows[level][:, skipped]
            gram = (outgoing.T @ outgoing) * (incoming @ incoming.T)
            pull = np.sum((outgoing.T @ readers[:, skipped]) * incoming, axis=1)
            shares = np.linalg.lstsq(gram, -pull)[0]
            # A share is near 1 for a neuron that is turned around, and near 0 otherwise.
            form = form.turned(level.start + np.flatnonzero(shares > 0.5))
        return form

    def skips_past(self, level: slice) -> Floats:
        """Rows on the features that span what later neurons and the outputs read past a level."""
        rows = self._rows[level.stop :]
        rows = rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-300)
        rows[:, self.hinges.first + level.start :] = rows[:, self.hinges.dimension] = 0.0
        _, strengths, basis = steady_svd(rows)
        kept = strengths > UNFELT
        # The root gives faint neurons a share of a mixture, and still little to the noise.
        return np.sqrt(strengths[kept] / strengths[0])[:, None] * basis[kept]

    def whitened(self) -> tuple[AimingForm, Floats]:
        """In coordinates `axes @ x`, in which the first layer is well conditioned; and the axes."""
        rows, dimension = self._rows, self.hinges.dimension
        directions = rows[:, :dimension] / (radii(rows[:, :dimension])[:, None] + 1e-300)
        # A skip from the inputs counts only for directions that the first layer leaves out.
        felt = radii(rows[:, :dimension]) > UNFELT * radii(rows)
        first = self.hinges.levels[0].stop
        directions[first:] *= 1e-2 * felt[first:, None]
        _, strengths, basis = steady_svd(directions)
        strengths = strengths / strengths[0]
        kept = strengths > UNSPANNED
        # The floor keeps a direction that hardly matters from sending the inputs out of all bounds.
        axes = np.maximum(strengths[kept], 1e-2)[:, None] * basis[kept]
        linear = rows[:, :dimension] @ np.linalg.pinv(axes)
        return self._with_rows(np.hstack([linear, rows[:, dimension:]])), axes

    def narrowed(self) -> AimingForm:
        """For the same points, which it reads through as few coordinates as will do."""
        (hinges, outputs), axes = self.whitened()
        return AimingForm(Hinges(len(axes), hinges.weights, hinges.level_of, axes), outputs)

    def normalised(self, points: Floats) -> AimingForm:
        """With every preactivation about as large as the point."""
        values = self.hinges.evaluate(points)[0] / np.hypot(1, radii(points))[:, None]
        sizes = np.maximum(radii(values.T), 1e-100)
        rows = self._rows * np.append(np.ones(self.hinges.first), sizes)
        rows[: len(sizes)] /= sizes[:, None]
        return self._with_rows(rows)

    def felt(self, values: Floats, lowest: int = 0) -> Bools:
        """For each point and neuron, whether a kink of that neuron would show in the outputs.

        Args:
            lowest: Levels below this are left false.
        """
        hinges = self.hinges
        weights = hinges.weights[:, hinges.first :]
        # Unequal shares, so that no two outputs cancel.
        seed = np.linspace(1, np.e, len(self.outputs)) @ self.outputs[:, hinges.first :]
        passed, most = np.empty(values.T.shape), np.abs(seed)
        felt = np.zeros(values.T.shape, dtype=bool)
        for level in reversed(hinges.levels[lowest:]):
            block = weights[level.stop :, level].T
            kinks = seed[level, None] + block @ passed[level.stop :]
            most[level] += np.abs(block) @ most[level.stop :]
            np.greater(np.abs(kinks), UNFELT * most[level, None], out=felt[level])
            np.multiply(kinks, values.T[level] > 0, out=passed[level])
        return felt.T

    def with_open_weights_drawn_in(self, confirmed: Floats, *, chain: bool) -> AimingForm:
        """A rival whose open weights are no larger than the confirmed points call for.

        If a neuron keeps one sign wherever one side of an earlier neuron shows, its weight on that
        side can be anything beyond some limit. It is moved to within one spread of that limit.
        In a `chain` every neuron faces the right way, so one that is on there has shown its weight.
        """
        form, values = self, self.hinges.evaluate(confirmed)[0]
        felt = self.felt(values).T
        for level, following in pairwise(self.hinges.levels):
            heights = (values if form is self else form.hinges.evaluate(confirmed)[0]).T
            for side in (1.0, -1.0):
                depths = np.maximum(side * heights[level], 0.0)
                moves = _inward_moves(depths, heights[following], felt[following], chain=chain)
                form = form._moved(level, side, following, moves) if moves.any() else form
        return form

    def _moved(self, level: slice, side: float, readers: slice, moves: Floats) -> AimingForm:
        """With other weights on one side of a level. A negative move is for a reader that is on."""
        rows, first = self._rows, self.hinges.first
        # relu(-z) is relu(z) - z.
        halves = np.eye(len(moves.T), len(rows.T), first + level.start) - (side < 0) * rows[level]
        rows[readers] += moves @ halves
        # Later neurons make up for such a reader, so that the function stays as it was there.
        rows -= rows[:, first:][:, readers] @ np.minimum(moves, 0.0) @ halves
        return self._with_rows(rows)


def _inward_moves(depths: Floats, heights: Floats, felt: Bools, *, chain: bool) -> Floats:
    """The change of each reader's weight on each neuron. Updates `heights` to match.

    Args:
        depths: (neurons, points), how far each is on the side in question.
        heights, felt: (readers, points), their preactivations, and whether their kinks would show.
    """
    beyond = depths > 0
    counts = beyond.T.astype(np.float32)
    seen, on = felt @ counts, (felt & (heights > 0)) @ counts
    one_sign = (on == 0) | ((on == seen) & (not chain))
    moves = np.zeros(seen.shape)
    for reader, read in np.argwhere((seen > 1) & one_sign):
        where = np.flatnonzero(felt[reader] & beyond[read])
        ratios = np.abs(heights[reader, where]) / depths[read, where]
        least, middle = ratios.min(), len(ratios) // 2
        # Mostly the median is over twice the least, and counting tells that without sorting.
        if np.count_nonzero(ratios < 2 * least) > middle and least < HUGE:
            excess = 2 * least - np.partition(ratios, middle)[middle]
            moves[reader, read] = -excess if on[reader, read] else excess
            heights[reader] += moves[reader, read] * depths[read]
    return moves
