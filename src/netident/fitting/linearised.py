"""A fitted network's tangent model: what the rows determine, and what noise would do to it."""

from collections.abc import Iterator

import numpy as np

from netident.arrays import GRAM_ELEMENTS, Bools, Floats, row_batches
from netident.network import Network
from netident.network.parameters import parameter_jacobian, split

# A combination of parameters that moves the outputs by less than this is lost in rounding.
_RIDGE = 1e-12
_FREE_SHARE = 1e-2
"""A parameter is free if the ridge alone holds this much of it. Others are far below that."""


class Linearised:
    """Weighted least squares in the parameters of `network`, around their fitted values.

    Attributes:
        weights: What each output's residual is multiplied by.
        root: A (parameters, parameters) matrix that makes the Jacobian's columns orthonormal.
        residuals: Weighted, of shape (rows, outputs).
        leverage: The share of each value's own noise that the fit absorbs.
    """

    def __init__(self, network: Network, inputs: Floats, targets: Floats, weights: Floats) -> None:
        from scipy.linalg import blas, lapack

        self.network, self.inputs, self.weights = network, inputs, weights
        self.residuals = (targets - network(inputs)) * weights
        self._ridge = _RIDGE * np.sqrt(len(inputs)) * weights.min()
        size = network.n_parameters
        triangle = np.asfortranarray(self._ridge * np.eye(size))
        # A QR factorisation, batch by batch: the normal equations would lose half the digits.
        for block in self._constrained_jacobian():
            triangle = lapack.dtpqrt(0, min(size, 64), triangle, block, overwrite_a=True)[0]
        self.root = lapack.dtrtri(triangle)[0]
        self.leverage, self._scatter = np.empty_like(targets), np.zeros((size, size))
        for batch, block in self._jacobian():
            basis = blas.dtrmm(1.0, self.root, block.T, trans_a=True, overwrite_b=True).T
            shares = np.minimum(np.einsum("ij,ij->i", basis, basis), 1 - 1e-6)
            self.leverage[batch] = shares.reshape(-1, len(weights))
            basis *= (self.residuals[batch].ravel() / np.sqrt(1 - shares))[:, None]
            self._scatter += basis.T @ basis

    @property
    def noise(self) -> Floats:
        """Residuals, enlarged by what the fit absorbed: an estimate of each value's noise."""
        return self.residuals / np.sqrt(1 - self.leverage)

    @property
    def free(self) -> Bools:
        """The parameters that can change without any effect on the rows."""
        return np.linalg.norm(self.root, axis=1) * self._ridge > _FREE_SHARE

    def covariance_root(self) -> Floats:
        """A matrix `C` such that `C Cᵀ` is the parameters' covariance, even under uneven noise."""
        floor = 1e-9 * self._scatter.diagonal().max() + (1e-16 * self.weights.min()) ** 2
        return self.root @ np.linalg.cholesky(self._scatter + floor * np.eye(len(self.root)))

    def refit(self, values: Floats) -> Floats:
        """What fitting would leave of each of the (rows, outputs, draws) sets of residuals."""
        draws = values.shape[2]
        pull = sum(block.T @ values[batch].reshape(-1, draws) for batch, block in self._jacobian())
        shift = self.root @ (self.root.T @ pull)
        absorbed = np.concatenate([block @ shift for _, block in self._jacobian()])
        return values - absorbed.reshape(values.shape)

    def _jacobian(self) -> Iterator[tuple[slice, Floats]]:
        size = self.network.n_parameters
        for batch in row_batches(len(self.inputs), size * len(self.weights), GRAM_ELEMENTS):
            block = parameter_jacobian(self.network, self.inputs[batch]) * self.weights[:, None]
            yield batch, block.reshape(-1, size)

    def _constrained_jacobian(self) -> Iterator[Floats]:
        """The Jacobian, then a row for each homogeneous neuron that holds its length fixed."""
        yield from (block for _, block in self._jacobian())
        for index, layer in enumerate(self.network.hidden):
            if layer.activation.homogeneous:
                rows = np.zeros((layer.width, self.network.n_parameters))
                neurons = np.arange(layer.width)
                split(self.network, rows)[index][neurons, neurons, :-1] = layer.weights[index - 1]
                yield rows * np.sqrt(len(self.inputs))
