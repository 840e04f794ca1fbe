"""A network's graph, or if it is large a bar for each layer. Redundant neurons are marked."""

from __future__ import annotations

from collections import Counter
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from netident.arrays import Floats
from netident.network import INPUT, Network
from netident.plots.layers import (
    BLUE,
    GREEN,
    GREY,
    PURPLE,
    RED,
    YELLOW,
    label_layers,
    legend_below,
    set_title,
    short_names,
    stacked_bars,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from netident.structure import Inspection
    from netident.structure.steps import Neuron

_MOST_NEURONS, _MOST_LAYERS = 16, 8
"""Beyond these, single edges cannot be followed by eye."""
_LONGEST_NAME = 14
_COLOURS = {"near-clone": GREEN, "clone": YELLOW, "constant": PURPLE, "dead": RED}
_MARKERS = {"near-clone": "D", "clone": "o", "constant": "s", "dead": "X"}


def draw(result: Network | Inspection, figure: Figure) -> None:
    network = result if isinstance(result, Network) else result.network
    links: dict[str, list[tuple[Neuron, Neuron]]] = {}
    marked: dict[str, list[Neuron]] = {}
    if not isinstance(result, Network):
        links["near-clone"] = [(pair.first, pair.second) for pair in result.near_clones]
        links["clone"] = [(clone.kept, clone.removed) for clone in result.clones]
        marked = {kind: [second for _, second in pairs] for kind, pairs in links.items()}
        marked |= {"constant": list(result.constant), "dead": list(result.dead)}
    set_title(figure, str(network))
    sizes = [network.size_of(source) for source in range(INPUT, len(network.layers))]
    if max(sizes) <= _MOST_NEURONS and len(network.layers) <= _MOST_LAYERS:
        _draw_graph(figure.subplots(), network, marked, links)
    elif marked and network.hidden:
        _draw_findings(figure.subplots(), network, marked)
    else:
        _draw_widths(figure.subplots(), network, sizes)
    legend_below(figure)


def _draw_findings(axes: Axes, network: Network, marked: dict[str, list[Neuron]]) -> None:
    """A neuron of several kinds counts as the last of them."""
    kinds = {(n.layer, n.position): kind for kind, neurons in marked.items() for n in neurons}
    counts = Counter((layer, kind) for (layer, _), kind in kinds.items())
    rows = range(len(network.hidden))
    found = {kind: [counts[row, kind] for row in rows] for kind in reversed(marked)}
    parts = {kind: (_COLOURS[kind], own) for kind, own in found.items()}
    parts["other"] = GREY, list(network.widths - np.sum([*found.values()], axis=0))
    stacked_bars(axes, [layer.name for layer in network.hidden], parts, marked=list(marked))


def _draw_widths(axes: Axes, network: Network, sizes: list[int]) -> None:
    kinds = ["input", *(layer.activation.name for layer in network.layers)]
    rows = np.arange(len(sizes))
    for kind, colour in zip(dict.fromkeys(kinds), cycle((GREY, BLUE, GREEN, YELLOW, PURPLE))):
        own = rows[np.equal(kinds, kind)]
        axes.barh(own, np.take(sizes, own), color=colour, label=kind)
    label_layers(axes.yaxis, ["input", *(layer.name for layer in network.layers)])
    axes.set_xlabel("neurons")
    skips = [(x, k) for k, layer in enumerate(network.layers) for x in layer.weights if k - x > 1]
    for ends in skips:
        _draw_link(axes, [(0, end - INPUT) for end in ends], "black")
    if skips:
        axes.plot([], [], color="black", linewidth=1, label="skip connection")


def _draw_graph(
    axes: Axes,
    network: Network,
    marked: dict[str, list[Neuron]],
    links: dict[str, list[tuple[Neuron, Neuron]]],
) -> None:
    sources = range(INPUT, len(network.layers))
    heights = {source: _heights(network.size_of(source)) for source in sources}

    def place(neuron: Neuron) -> tuple[int, float]:
        return neuron.layer, heights[neuron.layer][neuron.position]

    _draw_edges(axes, network, heights)
    for source, own in heights.items():
        axes.scatter(np.full(len(own), source), own, s=40, color="0.25", zorder=2)
    for kind, neurons in marked.items():
        if points := [place(neuron) for neuron in set(neurons)]:
            style = {"color": _COLOURS[kind], "marker": _MARKERS[kind], "edgecolor": "black"}
            axes.scatter(
                *np.transpose(points), s=110, zorder=4, label=f"{kind} ({len(points)})", **style
            )
        for pair in links.get(kind, []):
            _draw_link(axes, [*map(place, pair)], _COLOURS[kind])
    names = short_names([layer.name for layer in network.layers], _LONGEST_NAME)
    labels = [
        name + f"\n{layer.activation.name}" * (not layer.activation.is_identity)
        for name, layer in zip(names, network.layers, strict=True)
    ]
    axes.set_xticks(sources, ["input", *labels], fontsize=8)
    axes.set(xlim=(INPUT - 0.35, len(network.hidden) + 0.35), ylim=(-1, 1), yticks=[])
    axes.tick_params(length=0)
    axes.spines[["left", "bottom"]].set_visible(False)


def _heights(count: int) -> Floats:
    return np.linspace(1, -1, count + 2)[1:-1] * min(1.0, 0.4 + count / 16)


def _draw_edges(axes: Axes, network: Network, heights: dict[int, Floats]) -> None:
    from matplotlib.collections import LineCollection

    for index, layer in enumerate(network.layers):
        for source, block in layer.weights.items():
            rows, columns = np.nonzero(block)
            if not len(rows):
                continue
            weights, skips = block[rows, columns], index - source > 1
            starts = np.column_stack([np.full(len(rows), source), heights[source][columns]])
            ends = np.column_stack([np.full(len(rows), index), heights[index][rows]])
            lines = LineCollection(
                list(np.stack([starts, ends], axis=1)),
                colors=np.where(weights > 0, BLUE, RED),
                linewidths=0.2 + np.abs(weights) / np.abs(weights).max(),
                linestyles="dotted" if skips else "solid",
                alpha=0.7 if len(rows) < 40 else 0.3,
                zorder=1,
            )
            axes.add_collection(lines)


def _draw_link(axes: Axes, ends: list[tuple[int, float]], colour: str) -> None:
    from matplotlib.patches import ConnectionStyle, FancyArrowPatch

    style = {"connectionstyle": ConnectionStyle("Arc3", rad=-0.3), "arrowstyle": "-"}
    axes.add_patch(FancyArrowPatch(*ends, color=colour, zorder=3, **style))
