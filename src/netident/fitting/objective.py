"""Penalised least squares for a chain, written against the array API.

Rows of the table are columns here, so that each parameter's row of the Jacobian is contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.arrays import GRAM_ELEMENTS, Floats, row_batches, with_ones
from netident.fitting.chain import Chain
from netident.numerics.device import Array, Device

# Rounds off the penalty's corner at zero.
_SOFTENING = 1e-8
# At the full price of its bias, a saturated neuron loses to many centred ones that imitate it.
_BIAS_SHARE = 0.01
_CENTRING_ROWS = 200
"""Any centre gives the same steps in real numbers, so a rough mean is enough."""


class Point(NamedTuple):
    """The objective at one parameter vector.

    Attributes:
        values: What each layer reads, with a last row of ones.
        stiffness: The diagonal of the quadratic that touches the penalty here from above.
        misfit: The loss without the penalty.
    """

    vector: Array
    matrices: list[Array]
    preactivations: list[Array]
    values: list[Array]
    residuals: Array
    stiffness: Array
    misfit: float
    loss: float


class PenalisedLoss:
    """`mean over rows of |residual|² / 2 + penalty * sum over neurons of (|in| + |out|)`.

    `in` holds a neuron's incoming weights and bias, and `out` its outgoing weights. Norms that
    are not squared drive spare neurons to zero, and make two clones dearer than one neuron.
    """

    def __init__(
        self, chain: Chain, inputs: Floats, targets: Floats, penalty: float, device: Device
    ) -> None:
        self.chain, self.penalty, self.device, self.xp = chain, penalty, device, device.xp
        self.inputs = device.put(np.ascontiguousarray(with_ones(inputs).T))
        self.targets = device.put(np.ascontiguousarray(targets.T))
        self.n_rows, self.n_outputs = targets.shape
        # Uncentred, a saturated neuron is all but a copy of the bias, which costs many digits.
        values = chain.network.trace(inputs[:_CENTRING_ROWS])[1]
        self._centres = [values[index].mean(axis=0) for index in range(len(chain.widths))]
        self._offsets = [device.put(centre[:, None]) for centre in self._centres]

    def start(self) -> Point:
        matrices = self._with_centres(self.chain.matrices, 1.0)
        return self.at(self._join([self.device.put(matrix) for matrix in matrices]))

    def chain_at(self, point: Point) -> Chain:
        matrices = [self.device.get(matrix) for matrix in point.matrices]
        return self.chain.with_matrices(0, *self._with_centres(matrices, -1.0))

    def _with_centres(self, matrices: Sequence[Floats], sign: float) -> list[Floats]:
        """Move the mean of what each layer reads into its bias, or out again."""
        later = zip(matrices[1:], self._centres, strict=True)
        return [matrices[0], *(np.c_[m[:, :-1], m[:, -1] + sign * m[:, :-1] @ c] for m, c in later)]

    def at(self, vector: Array) -> Point:
        xp, matrices, start = self.xp, [], 0
        for template in self.chain.matrices:
            matrices.append(xp.reshape(vector[start : start + template.size], template.shape))
            start += template.size
        preactivations, values = [], [self.inputs]
        for matrix, g, offset in zip(matrices, self.chain.activations, self._offsets, strict=False):
            preactivations.append(matrix @ values[-1])
            activated = self.device.apply(g.value, preactivations[-1]) - offset
            values.append(xp.concat([activated, self.inputs[-1:]]))
        residuals = matrices[-1] @ values[-1] - self.targets
        norms, stiffness = self._penalty(matrices)
        misfit = float(xp.sum(residuals * residuals)) / (2 * self.n_rows)
        loss = misfit + self.penalty * norms
        return Point(vector, matrices, preactivations, values, residuals, stiffness, misfit, loss)

    def gradient(self, point: Point) -> Array:
        pulled = self._pull_back(point, self._slopes(point), point.residuals / self.n_rows)
        blocks = [seed @ read.T for seed, read in zip(pulled, point.values, strict=True)]
        return self._join(blocks) + point.stiffness * point.vector

    def curvature(self, point: Point, dtype: object) -> Array:
        """The Gauss-Newton matrix `JᵀJ / rows` of the residuals."""
        xp, slopes = self.xp, self._slopes(point)
        if len(slopes) <= 1 < self.n_outputs:
            return self._shallow_curvature(point, slopes, dtype)
        units = self.device.put(np.eye(self.n_outputs))
        seeds = (units[:, k : k + 1] * self.inputs[-1:] for k in range(self.n_outputs))
        pulled = (self._pull_back(point, slopes, seed) for seed in seeds)
        return xp.asarray(sum(self._gram(seed, point.values, dtype) for seed in pulled))

    def step_cost(self) -> float:
        """Multiplications in one step, with an allowance for elementwise work and overhead."""
        size, shallow = self.chain.size, len(self.chain.widths) <= 1
        gram = self.n_rows * size**2 * (1 if shallow else self.n_outputs)
        elementwise = self.n_rows * (sum(self.chain.widths) + self.n_outputs)
        return gram + size**3 + 1e4 * elementwise + 2e8

    def _shallow_curvature(self, point: Point, slopes: list[Array], dtype: object) -> Array:
        """With one hidden layer each parameter moves the outputs in one fixed direction.

        So the rows are summed once, however many outputs there are.
        """
        xp, last = self.xp, self.device.get(point.matrices[-1])
        fan_in, read = self.inputs.shape[0], last.shape[1]
        hidden = (read - 1) * fan_in if slopes else 0
        order = np.r_[:hidden, np.tile(hidden + np.arange(read), self.n_outputs)]
        directions = np.c_[
            np.repeat(last[:, :-1], fan_in if slopes else 0, axis=1),
            np.repeat(np.eye(self.n_outputs), read, axis=1),
        ]
        gram = self._gram([*slopes, self.inputs[-1:]], point.values, dtype)
        index, moves = self.device.put(order), xp.astype(self.device.put(directions), dtype)
        return xp.take(xp.take(gram, index, axis=0), index, axis=1) * (moves.T @ moves)

    def _gram(self, seeds: Sequence[Array], values: Sequence[Array], dtype: object) -> Array:
        xp, total = self.xp, 0.0
        for batch in row_batches(self.n_rows, self.chain.size, GRAM_ELEMENTS):
            blocks = (
                xp.astype(seed[:, None, batch], dtype) * xp.astype(read[None, :, batch], dtype)
                for seed, read in zip(seeds, values, strict=True)
            )
            jacobian = xp.concat([xp.reshape(block, (-1, block.shape[2])) for block in blocks])
            total = total + jacobian @ jacobian.T
        return total / self.n_rows

    def _slopes(self, point: Point) -> list[Array]:
        pairs = zip(self.chain.activations, point.preactivations, strict=True)
        return [self.device.apply(activation.derivative, z) for activation, z in pairs]

    def _pull_back(self, point: Point, slopes: list[Array], seed: Array) -> list[Array]:
        """The gradient of `sum(seed * outputs)` with respect to each layer's preactivations."""
        pulled = [seed]
        for matrix, slope in zip(point.matrices[:0:-1], slopes[::-1], strict=True):
            weights = matrix[:, :-1].T
            # A product over one term is slow in BLAS.
            spread = weights * pulled[0] if weights.shape[1] == 1 else weights @ pulled[0]
            pulled.insert(0, spread * slope)
        return pulled

    def _penalty(self, matrices: list[Array]) -> tuple[float, Array]:
        xp, total = self.xp, 0.0
        stiffness = [xp.zeros_like(matrix) for matrix in matrices]
        for index in range(len(matrices) - 1 if self.penalty else 0):
            shares = xp.ones_like(matrices[index][0])
            shares[-1] = _BIAS_SHARE
            incoming = xp.sqrt(matrices[index] ** 2 @ shares + _SOFTENING)
            outgoing = xp.sqrt(xp.sum(matrices[index + 1][:, :-1] ** 2, axis=0) + _SOFTENING)
            stiffness[index] += self.penalty * shares / incoming[:, None]
            stiffness[index + 1][:, :-1] += self.penalty / outgoing
            total += float(xp.sum(incoming + outgoing))
        return total, self._join(stiffness)

    def _join(self, matrices: Sequence[Array]) -> Array:
        return self.xp.concat([self.xp.reshape(matrix, (-1,)) for matrix in matrices])
