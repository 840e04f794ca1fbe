"""Probes over the boundaries of the neurons that they are there to cross."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.arrays import Floats
from netident.network import Network
from netident.probing import Probes
from netident.probing.designs.design import Part

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MAX_LINES, _MAX_POINTS, _MAX_BOUNDARIES = 40, 2000, 40
_IN_VIEW = 0.98
"""Of many probes, the share that sets the axes. The furthest would squash the rest to a dot."""
_GRID = 120
_PROBE, _BOUNDARY, _LINE = "tab:red", "tab:blue", "0.7"


def draw(result: Probes, figure: Figure) -> None:
    axes = figure.subplots()
    # The last part of the default design lies so far out that it would squash the rest.
    parts = [_some_of(part) for part in result.geometry.parts[:2]]
    points = np.vstack([lines.reshape(-1, result.n_inputs) for lines in parts])
    title = repr(result)
    if len(points) < result.size:
        title += f"\na sample of {len(points):,}"
    axes.set_title(title, fontsize=10)
    if result.n_inputs == 1:
        _draw_graph(axes, result, np.sort(points.ravel()))
    else:
        _draw_plane(axes, result.network, points, parts)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _some_of(part: Part) -> Floats:
    """Shape (lines, points, inputs)."""
    n_lines, per_line, n_inputs = part.shape
    shown = min(n_lines, _MAX_POINTS if per_line == 1 else _MAX_LINES)
    block = part.block(slice(0, shown), slice(0, per_line, -(-per_line // _MAX_POINTS)))
    return block.points().reshape(shown, -1, n_inputs)


def _boundaries(axes: Axes, network: Network, points: Floats) -> list[Floats]:
    """The preactivations less the level, for an even choice of the boundaries that are crossed."""
    crossed = [
        (values[:, neuron], level)
        for layer, values in zip(network.layers, network.trace(points)[0], strict=True)
        if not layer.activation.is_identity
        for level in layer.activation.breakpoints or (0.0,)
        for neuron in np.flatnonzero((values.min(axis=0) < level) & (level < values.max(axis=0)))
    ]
    shown = crossed[:: max(1, -(-len(crossed) // _MAX_BOUNDARIES))]
    count = f"\n({len(shown)} of {len(crossed):,})" if len(shown) < len(crossed) else ""
    axes.plot([], [], color=_BOUNDARY, linewidth=0.8, label=f"neuron boundaries{count}")
    return [column - level for column, level in shown]


def _draw_graph(axes: Axes, result: Probes, inputs: Floats) -> None:
    axes.set(xlabel="input", ylabel="first output")
    if result.network is None:
        inputs, outputs = result.points[:_MAX_POINTS, 0], result.outputs[:_MAX_POINTS, 0]
    else:
        outputs = result.network(inputs[:, None])[:, 0]
        grid = np.union1d(inputs, np.linspace(inputs[0], inputs[-1], _MAX_POINTS))
        axes.plot(grid, result.network(grid[:, None])[:, 0], color=_LINE, label="network")
        for height in _boundaries(axes, result.network, grid[:, None]):
            for index in np.flatnonzero(np.diff(height > 0)):
                share = height[index] / (height[index] - height[index + 1])
                place = grid[index] + share * (grid[index + 1] - grid[index])
                axes.axvline(place, color=_BOUNDARY, linewidth=0.8)
    axes.scatter(inputs, outputs, s=14, color=_PROBE, zorder=3, label="probes")


def _draw_plane(axes: Axes, network: Network | None, points: Floats, parts: list[Floats]) -> None:
    """Two inputs are drawn as they are; more, on the plane that lies closest to the probes."""
    centre, basis = np.zeros(2), np.eye(2)
    axes.set(xlabel="input 0", ylabel="input 1")
    if points.shape[1] > 2:
        centre = points.mean(axis=0)
        basis = np.linalg.svd(points - centre, full_matrices=False)[2][:2]
        axes.set(
            xlabel="the probes' first principal axis (boundaries as they cut this plane)",
            ylabel="second principal axis",
        )
    for lines in parts:
        if lines.shape[1] > 1:
            axes.plot(*((lines - centre) @ basis.T).T, color=_LINE, linewidth=0.7)
    flat, is_crowded = (points - centre) @ basis.T, len(points) >= 200
    axes.scatter(*flat.T, s=4 if is_crowded else 16, color=_PROBE, zorder=3, label="probes")
    low, high = np.quantile(flat, [(1 - _IN_VIEW) / 2, (1 + _IN_VIEW) / 2], axis=0)
    if is_crowded and (low < high).all():
        across, up = np.transpose([low - (high - low) / 10, high + (high - low) / 10])
        axes.set(xlim=across, ylim=up)
    if network is not None:
        limits = (axes.get_xlim(), axes.get_ylim())
        grid = np.meshgrid(*(np.linspace(low, high, _GRID) for low, high in limits))
        plane = centre + np.stack(grid, axis=2).reshape(-1, 2) @ basis
        for height in _boundaries(axes, network, plane):
            axes.contour(*grid, height.reshape(_GRID, _GRID), [0], colors=_BOUNDARY, linewidths=0.8)
