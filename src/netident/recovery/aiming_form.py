"""A ReLU candidate in the form from which its rivals are drawn.

The search may return a neuron turned around, with skips that make up for it, and it may give a
weight that it never saw any value that keeps the neuron quiet. Neither changes the function where
it was asked, but both would distort every distance by which rivals are aimed.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.network import Network
from netident.recovery.hinges import Hinges
from netident.recovery.search import radii

UNFELT = 1e-8
"""A kink this small, over its neuron's largest, is what rounding left of skips that cancel."""
UNSPANNED = 1e-9
"""Of the strongest direction of the inputs. A weaker one is the error of traced weights."""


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
            Hinges(dimension, rows[: hinges.count], hinges.level_of), rows[hinges.count :]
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

    def whitened(self) -> tuple[AimingForm, Floats]:
        """In coordinates `axes @ x`, in which the first layer is well conditioned; and the axes."""
        rows, dimension = self._rows, self.hinges.dimension
        directions = rows[:, :dimension] / (radii(rows[:, :dimension])[:, None] + 1e-300)
        # A skip from the inputs counts only for directions that the first layer leaves out.
        felt = radii(rows[:, :dimension]) > UNFELT * radii(rows)
        first = self.hinges.levels[0].stop
        directions[first:] *= 1e-2 * felt[first:, None]
        _, strengths, basis = np.linalg.svd(directions, full_matrices=False)
        strengths = strengths / strengths[0]
        kept = strengths > UNSPANNED
        # The floor keeps a direction that hardly matters from sending the inputs out of all bounds.
        axes = np.maximum(strengths[kept], 1e-2)[:, None] * basis[kept]
        linear = rows[:, :dimension] @ np.linalg.pinv(axes)
        return self._with_rows(np.hstack([linear, rows[:, dimension:]])), axes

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
        form, hinges = self, self.hinges
        values = hinges.evaluate(confirmed)[0]
        felt, moved = self.felt(values), set[int]()
        for level, following in zip(hinges.levels, hinges.levels[1:], strict=False):
            for side in (1.0, -1.0):
                beyond = (side * values[:, level] > 0).astype(np.float32)
                seen = beyond.T @ felt[:, following]
                on = beyond.T @ (felt[:, following] & (values[:, following] > 0))
                one_sign = (on == 0) | ((on == seen) & (not chain))
                for read, reader in np.argwhere((seen > 1) & one_sign):
                    read, reader = level.start + read, following.start + reader
                    where = felt[:, reader] & (side * values[:, read] > 0)
                    if moved & {read, reader}:
                        heights = form.hinges.evaluate(confirmed[where])[0][:, [read, reader]]
                    else:
                        heights = values[:, [read, reader]][where]
                    form, before = form._drawn_in(read, side, reader, heights), form
                    moved |= set() if form is before else {reader}
        return form

    def _drawn_in(self, read: int, side: float, reader: int, heights: Floats) -> AimingForm:
        """`heights` are the preactivations of the two, where that side of `read` shows."""
        ratios = np.abs(heights[:, 1]) / np.maximum(np.abs(heights[:, 0]), 1e-300)
        excess = 2 * ratios.min() - np.median(ratios)
        if not 0 < excess < 1e100:
            return self
        # The reader changes only where it is off, so that the function stays as it was there.
        if_on = np.array([reader])[heights[:1, 1] > 0]
        form = self.turned(if_on)
        rows = form._rows
        rows[reader, form.hinges.first + read] += excess
        rows[reader] -= excess * (side < 0) * rows[read]
        return form._with_rows(rows).turned(if_on)
