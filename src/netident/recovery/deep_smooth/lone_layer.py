"""A first layer of tanh, when the layers after it are too large to fit.

Its biases are estimates, so no neuron counts as identified. Two things imitate a change of bias by
`a`: parallel neurons whose biases lie `a` to either side, and a later layer that applies
`tanh(a * t + c)` to the neuron's value t. Both give themselves away only by `a**2`, which for a
mark would have to be measured a hundred times more finely than the poles allow.
"""

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats
from netident.recovery.candidate import Candidate
from netident.recovery.deep_smooth.far_layer import FarLayer
from netident.recovery.deep_smooth.hyperplanes import exact_normals
from netident.recovery.deep_smooth.pole_biases import PoleReader
from netident.recovery.search import Search

_EFFORTS = 1, 2, 4
"""Of the rounds of readings. With four inputs, a neuron's best sites are then known."""
_GOOD_ENOUGH = 2e-4
"""Of a neuron's length. True errors are about a third of the readings' own."""
_HOPELESS = 5e-3
"""With a greater error no pole stands clear, and even and odd parts give the better estimate."""


def measure_lone_layer(search: Search, g: Activation) -> None:
    """Sets `search.verified` to the first layer, followed by zeros."""
    search.progress("Locating the steps of the first layer")
    normals = exact_normals(search)
    if normals is None or len(normals) < 2:
        return
    layer = FarLayer(search, normals)
    search.progress(f"Measuring the scales of {len(normals)} neurons")
    for k in range(len(normals)):
        layer.settle(k)
    search.verified = Candidate(layer.network(g))
    unread = np.flatnonzero(layer.smooth & (_read_poles(layer, g) > _HOPELESS))
    for number, k in enumerate(unread.tolist(), 1):
        search.progress(f"Estimating bias {number} of {len(unread)}")
        layer.estimate_bias(k)
        search.verified = Candidate(layer.network(g))


def _read_poles(layer: FarLayer, g: Activation) -> Floats:
    """Improve the biases in rounds, and return their errors."""
    search = layer.search
    # Two hyperplanes cross far away only if the layer spans three dimensions.
    if len(layer.whitening) < 3 or layer.smooth.sum() < 3:
        return np.full(len(layer.biases), np.inf)
    search.progress("Looking for poles of the second layer")
    reader = PoleReader(layer)
    for effort in _EFFORTS if reader.precision < _HOPELESS else ():
        rough = reader.errors > _GOOD_ENOUGH * np.hypot(layer.rates, layer.biases)
        pending = np.flatnonzero(layer.smooth & rough)
        search.progress(f"Reading the biases of {len(pending)} neurons")
        for k in pending.tolist():
            reader.read(k, effort)
        search.verified = Candidate(layer.network(g))
    return reader.errors
