"""The points of a window that lie outside a network's natural domain (Lemma 3)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from netident.activations.continuation import Complexes, PoleColumn, Rectangle, check_pole_count
from netident.arrays import DEFAULT_SEED, Bools, Floats, Ints, Seed, generator, row_batches
from netident.display import Drawable
from netident.errors import InputError
from netident.graph.analytic import analytic_graph, complex_pass
from netident.graph.view import Graph, NodeName
from netident.network import Network

_NEWTON_STEPS = 16
"""Near a root the digits double with each, so a seed that needs more is far from any."""
_CONVERGED, _SAME_POINT = 1e-12, 1e-9
"""Shares of the window: a Newton step at the level of rounding, and a thousand such steps."""
_AT_A_POLE = 1e-6
"""Of the period. Steps are also tiny where the slope is huge, beside an earlier singularity."""


@dataclass(frozen=True, eq=False)
class Singularities(Drawable):
    """Where nodes meet poles of their activation, on the complex line `origin + z * direction`.

    Attributes:
        points: Values of z, each with its entry in `nodes` and `levels`.
        complete: Whether these are all there are. The poles of first-level nodes are always all
            listed. Deeper ones pile up at earlier ones without end, and are found by a search.
    """

    picture = "singularities"

    network: Network
    window: Rectangle
    origin: Floats
    direction: Floats
    points: Complexes
    nodes: tuple[NodeName, ...]
    levels: Ints
    complete: bool

    def __str__(self) -> str:
        counts = zip(*np.unique(self.levels, return_counts=True), strict=True)
        rest = "There are no others." if self.complete else "Deeper levels may have more."
        return "\n".join(
            [
                f"{len(self.points):,} singularities between {self.window.low:g} and "
                f"{self.window.high:g}. {rest}",
                *(f"level {level}  {count:,}" for level, count in counts),
            ]
        )


def singularities(
    network: Network,
    corner: complex,
    opposite: complex,
    *,
    origin: ArrayLike | None = None,
    direction: ArrayLike | None = None,
    starts: int = 2_000,
    rng: Seed = DEFAULT_SEED,
) -> Singularities:
    """Find the singularities in the closed rectangle with these two corners.

    Args:
        origin: With `direction`, the real line along which to continue a network that has
            several inputs. By default it passes through zero.
        starts: How many times to start Newton's method, for each level after the first.
    """
    graph, window = analytic_graph(network), Rectangle.between(corner, opposite)
    if direction is None and graph.n_inputs != 1:
        raise InputError(f"The network has {graph.n_inputs} inputs. Give a line: direction=[...].")
    line = _ComplexLine(
        graph,
        _vector(np.zeros(graph.n_inputs) if origin is None else origin, "origin", graph),
        _vector([1.0] if direction is None else direction, "direction", graph),
    )
    moving = graph.descendants(graph.mask(np.flatnonzero(line.direction)))
    singular = moving & graph.mask([*line.poles])
    bent = moving & ~graph.is_affine(np.arange(graph.size))
    deep = singular & _has_marked_parent(graph, graph.descendants(bent))

    points, nodes = line.affine_poles(np.flatnonzero(singular & ~deep), window)
    levels, rng = graph.levels(), generator(rng)
    for level in np.unique(levels[deep]):
        owners = rng.choice(np.flatnonzero(deep & (levels == level)), max(starts, 0))
        seeds = _seeds(window, points, len(owners), rng)
        found, owners = line.search(seeds, owners, window)
        points, nodes = np.append(points, found), np.append(nodes, owners)
    return Singularities(
        network, window, line.origin, line.direction,
        points, graph.named(nodes), levels[nodes], complete=not deep.any(),
    )  # fmt: skip


class _ComplexLine:
    """A network as a function of one complex variable."""

    def __init__(self, graph: Graph, origin: Floats, direction: Floats) -> None:
        self.graph, self.origin, self.direction = graph, origin, direction
        self.poles: dict[int, PoleColumn] = {
            node: poles
            for index, layer in enumerate(graph.layers)
            if (poles := layer.activation.require_continuation().poles)
            for node in range(graph.starts[index], graph.starts[index + 1])
        }

    def preactivations(self, z: Complexes, nodes: Ints) -> tuple[Complexes, Complexes]:
        """The argument of node `nodes[i]` at `z[i]`, and its derivative."""
        sums, slopes = np.empty((2, len(z)), dtype=np.complex128)
        for batch in row_batches(len(z), 8 * self.graph.size):
            points = self.origin + z[batch, None] * self.direction
            found = complex_pass(self.graph, points, self.direction)
            own = np.arange(len(points)), nodes[batch]
            sums[batch], slopes[batch] = found.preactivations[own], found.slopes[own]
        return sums, slopes

    def affine_poles(self, nodes: Ints, window: Rectangle) -> tuple[Complexes, Ints]:
        """Every pole in the window of nodes whose argument is affine in z."""
        start = complex_pass(self.graph, self.origin[None].astype(np.complex128), self.direction)
        points, owners, count = [np.zeros(0, dtype=np.complex128)], [nodes[:0]], 0
        for node in nodes:
            offset, slope = start.preactivations[0, node].real, start.slopes[0, node].real
            if slope:
                image = Rectangle.between(*(offset + slope * corner for corner in window))
                points.append((self.poles[node].within(image) - offset) / slope)
                owners.append(np.full(len(points[-1]), node))
                check_pole_count(count := count + len(points[-1]))
        return np.concatenate(points), np.concatenate(owners)

    def search(self, seeds: Complexes, nodes: Ints, window: Rectangle) -> tuple[Complexes, Ints]:
        """Newton's method on the distance from each node's argument to its nearest pole."""
        z, size = seeds.copy(), max(map(abs, window))
        active, converged = np.arange(len(z)), np.zeros(len(z), dtype=bool)
        for _ in range(_NEWTON_STEPS):
            sums, slopes = self.preactivations(z[active], nodes[active])
            gaps, periods = np.empty_like(sums), np.empty(len(sums))
            with np.errstate(all="ignore"):
                for index, (places, _) in self.graph.by_layer(nodes[active]).items():
                    poles = self.poles[int(self.graph.starts[index])]
                    gaps[places], periods[places] = sums[places], poles.period
                    gaps[places] -= poles.nearest(sums[places])
                steps = gaps / slopes
            z[active] -= steps
            done = (np.abs(steps) <= _CONVERGED * size) & (np.abs(gaps) <= _AT_A_POLE * periods)
            converged[active[done]] = True
            active = active[~done & (np.abs(z[active]) <= 4 * size)]
        kept = converged & window.holds(z)
        return _distinct(z[kept], nodes[kept], _SAME_POINT * size)


def _vector(values: ArrayLike, name: str, graph: Graph) -> Floats:
    vector = np.asarray(values)
    if vector.shape != (graph.n_inputs,) or vector.dtype.kind not in "iuf":
        raise InputError(f"The {name} is {graph.n_inputs} real numbers, one for each input.")
    if not np.isfinite(vector).all():
        raise InputError(f"The {name} contains NaN or infinity.")
    return vector.astype(np.float64)


def _has_marked_parent(graph: Graph, marked: Bools) -> Bools:
    found = np.zeros_like(marked)
    for children, parents, block in graph.blocks():
        found[children] |= block.any(axis=1, where=marked[parents])
    return found


def _seeds(window: Rectangle, known: Complexes, count: int, rng: np.random.Generator) -> Complexes:
    """Half anywhere in the window, and half near known singularities, where new ones gather."""
    low, high = window
    seeds = rng.uniform(low.real, high.real, count) + 1j * rng.uniform(low.imag, high.imag, count)
    if len(known):
        near = count // 2
        radii = abs(high - low) * 10 ** rng.uniform(-3, -1, near)
        seeds[:near] = rng.choice(known, near) + radii * np.exp(2j * np.pi * rng.random(near))
    return seeds


def _distinct(points: Complexes, nodes: Ints, tolerance: float) -> tuple[Complexes, Ints]:
    from scipy.spatial import KDTree

    coordinates = np.column_stack([points.real, points.imag, 4 * tolerance * nodes])
    neighbours = KDTree(coordinates).query_ball_point(coordinates, tolerance)
    firsts = np.unique([min(group) for group in neighbours]).astype(np.intp)
    return points[firsts], nodes[firsts]
