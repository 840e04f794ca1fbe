"""The network under construction, and the change of units in which it is fitted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats
from netident.errors import InputError
from netident.network import BIAS, Network
from netident.network.moves import Connections
from netident.network.parameters import flatten, split

_RANK_TOLERANCE = 1e-10
"""Of an input's spread. Whitening a flatter direction would only magnify its rounding."""
_OWN_SHARE = 1 - 1e-9
"""An input comes back whole through the kept axes, but for rounding, unless others determine it."""


@dataclass(frozen=True, eq=False)
class Chain:
    """A plain chain of layers with an affine output, in the form that surgery is easy on.

    Attributes:
        matrices: One (width, fan-in + 1) matrix per layer, whose last column is the bias.
        activations: One per hidden layer.
    """

    matrices: tuple[Floats, ...]
    activations: tuple[Activation, ...]

    @staticmethod
    def of(network: Network) -> Chain:
        if not (network.is_chain and network.output.activation.is_identity and not network.head):
            raise InputError(f"Fitting needs a plain chain with an affine output, not {network}.")
        activations = tuple(layer.activation for layer in network.hidden)
        return Chain(tuple(split(network, flatten(network))), activations)

    @property
    def network(self) -> Network:
        weights = [matrix[:, :-1] for matrix in self.matrices]
        biases = [matrix[:, -1] for matrix in self.matrices]
        return Network.from_layers(weights, biases, self.activations)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(len(matrix) for matrix in self.matrices[:-1])

    @property
    def size(self) -> int:
        return sum(matrix.size for matrix in self.matrices)

    @property
    def n_free(self) -> int:
        """The parameters, less the scale of each homogeneous neuron."""
        pairs = zip(self.widths, self.activations, strict=True)
        return self.size - sum(width for width, activation in pairs if activation.homogeneous)

    def with_matrices(self, start: int, *matrices: Floats) -> Chain:
        """A copy in which the layers from `start` on are `matrices`."""
        stop = start + len(matrices)
        return replace(self, matrices=(*self.matrices[:start], *matrices, *self.matrices[stop:]))

    def connections(self, layer: int) -> Connections:
        """The weights around a hidden layer, to be moved and then given to `with_connections`."""
        own, reader = (
            {layer - 1 + k: matrix[:, :-1], BIAS: matrix[:, -1:]}
            for k, matrix in enumerate(self.matrices[layer : layer + 2])
        )
        return Connections(layer, own, [reader])

    def with_connections(self, moved: Connections) -> Chain:
        layers = enumerate([moved.incoming, *moved.readers], moved.index - 1)
        return self.with_matrices(moved.index, *(np.hstack([x[k], x[BIAS]]) for k, x in layers))

    def rewritten(self, activations: Sequence[Activation]) -> Chain:
        """The same function, with each activation exchanged for its base or for a rescaling."""
        matrices = [matrix.copy() for matrix in self.matrices]
        for index, (old, new) in enumerate(zip(self.activations, activations, strict=True)):
            if old == new:
                continue
            if old.rescaling and old.rescaling.base == new:
                _, outer, inner, shift, offset = old.rescaling
            else:
                assert new.rescaling
                _, outer, inner, shift, offset = new.rescaling
                outer, inner, shift, offset = 1 / outer, 1 / inner, -shift / inner, -offset / outer
            incoming, outgoing = matrices[index : index + 2]
            incoming *= inner
            incoming[:, -1] += shift
            outgoing[:, -1] += offset * outgoing[:, :-1].sum(axis=1)
            outgoing[:, :-1] *= outer
        return Chain(tuple(matrices), tuple(activations))


def base_of(activation: Activation) -> Activation:
    """The form in which an activation is fitted: tanh for sigmoid, which is centred."""
    return activation.rescaling.base if activation.rescaling else activation


@dataclass(frozen=True, eq=False)
class Units:
    """Affine maps under which the inputs and each output have mean zero and variance one.

    Attributes:
        encoder: Maps (inputs, 1) to (standard inputs, 1), as a matrix acting on columns.
        decoder: Its inverse, on the span of the rows.
        redundant: The inputs that are constant, or affine functions of the others.
    """

    encoder: Floats
    decoder: Floats
    redundant: Bools
    output_mean: Floats
    output_scale: Floats

    @staticmethod
    def of(inputs: Floats, targets: Floats, *, decorrelate: bool = True) -> Units:
        """Decorrelating also leaves out the directions in which the inputs do not vary."""
        mean, scale = _centre_and_spread(inputs)
        forward, backward = np.diag(1 / scale), np.diag(scale)
        if decorrelate:
            triangle = np.linalg.qr((inputs - mean) / scale, mode="r")
            _, spread, axes = np.linalg.svd(triangle / np.sqrt(len(inputs)), full_matrices=False)
            kept = spread > _RANK_TOLERANCE
            forward = axes[kept] / spread[kept, None] / scale
            backward = (axes[kept] * spread[kept, None] * scale).T
        redundant = np.einsum("ij,ji->i", backward, forward) < _OWN_SHARE
        maps = _affine(forward, -forward @ mean), _affine(backward, mean)
        return Units(*maps, redundant, *_centre_and_spread(targets))

    def inputs(self, inputs: Floats) -> Floats:
        return (inputs - self.decoder[:-1, -1]) @ self.encoder[:-1, :-1].T

    def targets(self, targets: Floats) -> Floats:
        return (targets - self.output_mean) / self.output_scale

    def standard(self, chain: Chain) -> Chain:
        """`chain`, which takes the table's units, in standard units."""
        chain = chain.with_matrices(0, chain.matrices[0] @ self.decoder)
        last = chain.matrices[-1].copy()
        last[:, -1] -= self.output_mean
        return chain.with_matrices(len(chain.widths), last / self.output_scale[:, None])

    def original(self, chain: Chain) -> Chain:
        """The inverse of `standard`."""
        chain = chain.with_matrices(0, chain.matrices[0] @ self.encoder)
        last = chain.matrices[-1] * self.output_scale[:, None]
        last[:, -1] += self.output_mean
        return chain.with_matrices(len(chain.widths), last)


def _centre_and_spread(columns: Floats) -> tuple[Floats, Floats]:
    constant = np.ptp(columns, axis=0) == 0
    mean = np.where(constant, columns[0], columns.mean(axis=0))
    return mean, np.where(constant, 1.0, columns.std(axis=0))


def _affine(matrix: Floats, offset: Floats) -> Floats:
    return np.block([[matrix, offset[:, None]], [np.zeros(matrix.shape[1]), 1.0]])
