"""A network on complex inputs: its values and natural domain (Definition 12)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from netident.activations.continuation import Complexes
from netident.arrays import Bools, Floats, row_batches
from netident.errors import InputError
from netident.graph.view import Graph
from netident.network import Network


class NodeValues(NamedTuple):
    """Arrays of shape (points, nodes).

    Attributes:
        values: NaN outside the node's natural domain, and where it or an ancestor overflowed.
        slopes: The derivatives of the preactivations along a direction, if one was given.
    """

    preactivations: Complexes
    values: Complexes
    outside: Bools
    slopes: Complexes


def evaluate_complex(network: Network, points: ArrayLike) -> Complexes:
    """The outputs at (n, n_inputs) complex points; NaN outside each one's natural domain."""
    return _at_outputs(network, points)[0]


def natural_domain(network: Network, points: ArrayLike) -> Bools:
    """For each point and output, whether neither it nor an ancestor meets a pole there.

    A point counts as a pole if it is one to within rounding. The domain also leaves out
    points where the poles of several nodes cancel.
    """
    return ~_at_outputs(network, points)[1]


def analytic_graph(network: Network) -> Graph:
    """The nodes that the outputs depend on, all with meromorphic activations."""
    graph = Graph.of(network)
    if graph.head:
        raise InputError(
            "Complex evaluation concerns the logits. Drop the softmax first, with "
            "dataclasses.replace(network, head=None)."
        )
    graph = graph.keep(graph.ancestors(graph.outputs) | graph.mask(slice(graph.n_inputs)))
    for layer in graph.layers:
        layer.activation.require_continuation()
    return graph


def complex_pass(graph: Graph, points: Complexes, direction: Floats | None = None) -> NodeValues:
    shape = (len(points), graph.size)
    sums, values, slopes, tangents = np.zeros((4, *shape), dtype=np.complex128)
    outside, lost = np.zeros((2, *shape), dtype=bool)
    values[:, : graph.n_inputs] = points
    tangents[:, : graph.n_inputs] = 0 if direction is None else direction
    with np.errstate(all="ignore"):
        for index, layer in enumerate(graph.layers):
            own, function = graph.span(index), layer.activation.require_continuation()
            sums[:, own], size = layer.bias, np.abs(layer.bias)
            for source, block in layer.weights.items():
                parents = graph.span(source)
                sums[:, own] += values[:, parents] @ block.T
                size = size + np.abs(values[:, parents]) @ np.abs(block.T)
                if direction is not None:
                    slopes[:, own] += tangents[:, parents] @ block.T
                # Marks travel along edges only, whereas a NaN would also cross a zero weight.
                for marks in (outside, lost):
                    if marks[:, parents].any():
                        marks[:, own] |= marks[:, parents] @ np.abs(block.T) > 0
            outside[:, own] |= function.at_pole(sums[:, own], size) & ~lost[:, own]
            values[:, own] = function.value(sums[:, own])
            lost[:, own] |= outside[:, own] | ~np.isfinite(values[:, own])
            values[:, own][lost[:, own]] = 0
            if direction is not None:
                chained = function.derivative(sums[:, own]) * slopes[:, own]
                tangents[:, own] = np.where(np.isfinite(chained), chained, 0)
    values[lost] = np.nan
    return NodeValues(sums, values, outside, slopes)


def _at_outputs(network: Network, points: ArrayLike) -> tuple[Complexes, Bools]:
    graph = analytic_graph(network)
    try:
        given = np.asarray(points, dtype=np.complex128)
    except (TypeError, ValueError) as error:
        raise InputError(f"The points must be complex numbers: {error}") from error
    if given.ndim not in (1, 2) or given.shape[-1] != graph.n_inputs:
        raise InputError(f"Points must have shape (n, {graph.n_inputs}), not {given.shape}.")
    if not np.isfinite(given).all():
        raise InputError("The points contain NaN or infinity.")
    rows = np.atleast_2d(given)
    values = np.empty((len(rows), len(graph.outputs)), dtype=np.complex128)
    outside = np.empty(values.shape, dtype=bool)
    for batch in row_batches(len(rows), 8 * graph.size):
        found = complex_pass(graph, rows[batch])
        values[batch] = found.values[:, graph.outputs]
        outside[batch] = found.outside[:, graph.outputs]
    return (values, outside) if given.ndim == 2 else (values[0], outside[0])
