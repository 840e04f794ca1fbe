"""Telling which axes of a graph's inputs run over samples, by running the graph on several."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from netident.errors import InputError
from netident.formats.failures import NotDenseError
from netident.formats.onnx.free_sizes import SizeMattersError
from netident.formats.precision import weight_arrays
from netident.formats.tracing import MixedSamplesError
from netident.network import Network, Port


class MisfitError(InputError):
    """Shapes do not fit, which may only mean that the batch was guessed wrongly."""


class TrialShapes(NamedTuple):
    """For each input, the shape to try, and the axes of it that run over samples."""

    shapes: list[list[int]]
    axes: list[list[int]]


class TracedNetwork(NamedTuple):
    network: Network
    needs_another_size: bool


class TraceableGraph(Protocol):
    inputs: list[Port]

    def trace(self, batch: TrialShapes) -> TracedNetwork: ...

    def check(self, batch: TrialShapes) -> None: ...


def free_axes(port: Port) -> list[int]:
    return [axis for axis, size in enumerate(port.shape) if not isinstance(size, int)]


def trace_one_sample(graph: TraceableGraph) -> Network:
    ports = graph.inputs
    try:
        return _with_free_sizes(graph) if any(map(free_axes, ports)) else _with_fixed_sizes(graph)
    except (MisfitError, MixedSamplesError, SizeMattersError) as error:
        refusal = InputError if isinstance(error, MisfitError) else NotDenseError
        for port in ports:
            if axis := max(free_axes(port), default=0):
                raise refusal(
                    f'{error} The input "{port.name}" leaves the size of axis {axis} open. '
                    "If that is not the batch, export the model with a fixed size there."
                ) from error
        raise refusal(str(error)) from error


def _with_fixed_sizes(graph: TraceableGraph) -> Network:
    whole = _batch(graph.inputs, ())
    leading = {shape[0] if len(shape) > 1 else 1 for shape in whole.shapes}
    if len(leading) == 1 and leading != {1}:
        try:
            return graph.trace(whole._replace(axes=[[0]] * len(whole.shapes))).network
        except (MisfitError, MixedSamplesError):  # The first axis is part of the one sample.
            pass
    return graph.trace(whole).network


def _with_free_sizes(graph: TraceableGraph) -> Network:
    """Two samples along each free axis show whether the graph keeps them apart."""
    counts = {len(free_axes(port)) for port in graph.inputs}
    if len(counts - {0}) > 1:
        raise MisfitError("its inputs differ in how many of their sizes are open.")
    ones = [1] * max(counts)

    def varies(position: int) -> bool:
        """An axis may be declared free although the graph only runs where its size is 1."""
        sizes = ([*ones[:position], size, *ones[position + 1 :]] for size in (2, 3))
        return sum(_runs(graph, each) for each in sizes) > 0  # Either run may end in a refusal.

    if 0 in counts:  # An input without a batch goes with each sample, so one sample stands for all.
        for position in range(len(ones)):
            varies(position)
        return graph.trace(_batch(graph.inputs, ones)).network
    sizes = [2] * len(ones)
    try:
        network, again = graph.trace(_batch(graph.inputs, sizes))
    except MisfitError:
        sizes = [1 + varies(position) for position in range(len(ones))]
        network, again = graph.trace(_batch(graph.inputs, sizes))
    if again:
        # With one size changed at a time, a step that swaps two free axes shows too.
        for position in (k for k, size in enumerate(sizes) if size > 1):
            larger = _batch(graph.inputs, [*sizes[:position], 3, *sizes[position + 1 :]])
            if _bytes_of(graph.trace(larger).network) != _bytes_of(network):
                raise SizeMattersError
    return network


def _runs(graph: TraceableGraph, sizes: Sequence[int]) -> bool:
    try:
        graph.check(_batch(graph.inputs, sizes))
    except MisfitError:
        return False
    return True


def _batch(ports: Sequence[Port], sizes: Sequence[int]) -> TrialShapes:
    """The k-th free axis of each input gets the k-th of the sizes."""
    shapes = []
    for port in ports:
        chosen = iter(sizes)
        shapes.append([x if isinstance(x, int) else next(chosen) for x in port.shape])
    return TrialShapes(shapes, list(map(free_axes, ports)))


def _bytes_of(network: Network) -> list[bytes]:
    return [array.tobytes() for array in weight_arrays(network)]
