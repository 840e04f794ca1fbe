"""Networks that share their inputs, as one list of layers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from netident.activations import Activation, get_activation
from netident.arrays import Floats, Ints
from netident.network.arithmetic import Arithmetic
from netident.network.network import INPUT, Network
from netident.numerics.float64 import UNIT


def unrounded(activation: Activation) -> Activation:
    """The activation as partners see it. A quantiser that saturates at zero acts as a ReLU."""
    if not activation.is_quantiser:
        return activation
    return get_activation("relu" if activation.grid and activation.grid.low == 0 else "identity")


@dataclass(frozen=True, eq=False, kw_only=True)
class Partners:
    """For each neuron of a layer, one of an earlier layer that it resembles.

    With the partner's preactivation `z` and value `y`, and this layer's activation `g`,
    `g(scale * z + shift) = gain * y + slope * z + offset`. The *gap* is this neuron's
    preactivation less `scale * z + shift`.

    Attributes:
        width: Of the partners' layer.
        scale: Zero for a neuron that has no partner.
        mismatch: That identity is off by at most `mismatch[0] * |scale * z + shift| + mismatch[1]`.
    """

    layer: int
    width: int
    neurons: Ints
    scale: Floats
    shift: Floats
    gain: Floats
    slope: Floats
    offset: Floats
    mismatch: tuple[float, float] = (0.0, 0.0)

    @cached_property
    def is_proportional(self) -> bool:
        return not (self.shift.any() or self.slope.any() or self.offset.any())

    @cached_property
    def _selection(self) -> Any:
        count = len(self.neurons)
        if np.array_equal(self.neurons, np.arange(self.width)):
            return None
        from scipy.sparse import csr_array

        return csr_array((np.ones(count), (self.neurons, np.arange(count))), (self.width, count))

    def gather(self, theirs: Any) -> Any:
        return theirs if self._selection is None else theirs[..., self.neurons]

    def scatter(self, ours: Floats) -> Floats:
        """Add up coefficients by partner."""
        if self._selection is None:
            return ours
        sums = self._selection @ ours.reshape(-1, ours.shape[-1]).T
        return sums.T.reshape(*ours.shape[:-1], self.width)


@dataclass(frozen=True, eq=False, kw_only=True)
class JointLayer:
    """
    Attributes:
        weights: By source. A diagonal matrix is kept as a vector.
        sources: The number that each source has in the layer's own network.
        rounding: A backward pass through this layer is off by at most this share of the magnitudes
            that it adds up. Intercepts and preactivations are widened by as much.
        columns, gap_columns: Where a row of bounds holds its preactivations and its gaps.
    """

    weights: Mapping[int, Floats]
    sources: Mapping[int, int]
    bias: Floats
    activation: Activation
    arithmetic: Arithmetic
    rounding: float
    columns: slice
    gap_columns: slice | None = None
    partners: Partners | None = None

    @cached_property
    def lengths(self) -> dict[int, Floats]:
        return {source: np.abs(block) for source, block in self.weights.items()}

    @property
    def is_elementwise(self) -> bool:
        """Whether each neuron reads one value, so that intervals lose nothing."""
        return len(self.weights) <= 1 and all(block.ndim == 1 for block in self.weights.values())


def times(rows: Floats, block: Floats) -> Floats:
    """`rows @ block`, as one product whatever the leading axes."""
    if block.ndim == 1:
        return rows * block
    flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    return (flat @ block).reshape(*rows.shape[:-1], block.shape[1])


class JointNetwork:
    """The layers of several networks in turn, without their heads.

    A row of bounds has `size` columns: all preactivations, then all gaps, then the inputs.

    Args:
        partners: By the number of a layer in the joint list.
        as_run: Allow for a runtime's coarse arithmetic, and for ties that it rounds the other way.

    Attributes:
        outputs: The last layer of each network.
        work: About the multiplications that bounding every neuron once takes.
    """

    def __init__(
        self,
        networks: Sequence[Network],
        partners: Mapping[int, Partners] | None = None,
        *,
        as_run: bool = False,
    ) -> None:
        self.layers: list[JointLayer] = []
        self.outputs: list[int] = []
        self.as_run, self.size = as_run, 0
        # Each layer adds a few terms to each running sum, and forms its planes in a few more.
        self._terms = 8 * sum(len(network.layers) for network in networks) + 32
        for network in networks:
            self._append(network)
        self.n_neurons = self.size
        for index, own in (partners or {}).items():
            columns = self._reserve(len(own.neurons))
            self.layers[index] = replace(self.layers[index], partners=own, gap_columns=columns)
        self.inputs = self._reserve(networks[0].n_inputs)
        self.input_rounding = self._rounding(networks[0].n_inputs)
        self.widest = max(1, networks[0].n_inputs, *(len(layer.bias) for layer in self.layers))
        weights = sum(x.size for layer in self.layers for x in layer.weights.values())
        self.work = max(1, self.n_neurons * weights)

    def _append(self, network: Network) -> None:
        first = len(self.layers)
        for layer in network.layers:
            sources = {(s if s == INPUT else first + s): s for s in layer.weights}
            joined = JointLayer(
                weights={new: _compact(layer.weights[old]) for new, old in sources.items()},
                sources=sources,
                bias=layer.bias,
                activation=layer.activation,
                arithmetic=layer.arithmetic,
                rounding=self._rounding(layer.width),
                columns=self._reserve(layer.width),
            )
            self.layers.append(joined)
        self.outputs.append(len(self.layers) - 1)

    def _rounding(self, width: int) -> float:
        return 2 * (width + self._terms) * UNIT

    def _reserve(self, count: int) -> slice:
        self.size += count
        return slice(self.size - count, self.size)

    def unbounded(self, low: Floats, high: Floats) -> Floats:
        """Rows of bounds (boxes, 2, size) that know only their boxes."""
        bounds = np.empty((len(low), 2, self.size))
        bounds[:, 0], bounds[:, 1] = -np.inf, np.inf
        bounds[:, 0, self.inputs], bounds[:, 1, self.inputs] = low, high
        return bounds


def _compact(block: Floats) -> Floats:
    is_square = block.shape[0] == block.shape[1]
    if is_square and np.count_nonzero(block) == np.count_nonzero(block.diagonal()):
        return block.diagonal().copy()
    return block
