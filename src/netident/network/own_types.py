"""Running a network in the types that its file computes in."""

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np

from netident.arrays import Floats
from netident.errors import InputError
from netident.network.network import INPUT, Layer, Network, apply_head
from netident.network.storage import FLOAT64, Precision


def own_types(network: Network) -> list[Precision]:
    """Those that are narrower than float64."""
    arithmetics = (layer.arithmetic for layer in network.layers)
    types = (dtype for x in arithmetics for dtype in (*x.reads.values(), x.cast, x.sums))
    return [dtype for dtype in dict.fromkeys(types) if dtype not in (None, FLOAT64) and dtype]


@np.errstate(all="ignore")
def run_in_own_types(network: Network, rows: Floats) -> Floats:
    """Each layer's inputs, sums and values are rounded, and overflow, as the file says.

    A runtime also rounds between the steps of a layer, so its last bits differ.
    """
    values = {INPUT: network.check_rows(rows)}
    for index, layer in enumerate(network.layers):
        own = layer.arithmetic
        read = {source: _rounded(values[source], own.reads.get(source)) for source in layer.weights}
        sums = _rounded(layer.preactivation({**values, **read}), own.sums)
        _check_folded_steps(layer, read, sums)
        values[index] = _rounded(layer.activation.value(sums), own.sums)
        for source in network.last_reads[index]:
            del values[source]
    own = network.output.arithmetic
    outputs = apply_head(values[len(network.hidden)], network.head)
    outputs = _rounded(_rounded(outputs, own.sums), own.cast if network.head else None)
    return outputs if network.head_grid is None else network.head_grid.rounded(outputs)


def _rounded(values: Floats, dtype: Precision | None) -> Floats:
    return values if dtype is None else values.astype(dtype.name).astype(np.float64)


def _check_folded_steps(layer: Layer, read: dict[int, Floats], sums: Floats) -> None:
    """Which sums an infinity reaches from a step before them is lost in folding."""
    for weights, offset, dtype in layer.arithmetic.stages:
        step = sum(((block @ read[source].T).T for source, block in weights.items()), offset)
        if (np.isinf(_rounded(step, dtype)).any(axis=-1) & np.isfinite(sums).all(axis=1)).any():
            raise InputError(
                f"A step inside {layer.name} overflows {dtype.name} on these rows. To see what "
                "becomes of that, export the model to ONNX."
            )
