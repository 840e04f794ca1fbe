"""A network's graph. For an inspection, its redundant neurons are marked."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.arrays import Floats, Ints
from netident.network import INPUT, Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from netident.structure import Inspection
    from netident.structure.steps import Neuron

_MAX_NEURONS = 32
_MAX_EDGES = 160
"""For each block of weights. The strongest are drawn."""
_MAX_NAME = 16
_POSITIVE, _NEGATIVE, _PLAIN = "#4477aa", "#ee6677", "#444444"
_MARKS = {
    "near-clone": {"marker": "o", "facecolor": "white", "edgecolor": "#228833"},
    "clone": {"marker": "o", "facecolor": "#ee9900", "edgecolor": "#663300"},
    "constant": {"marker": "s", "facecolor": "#aa3377", "edgecolor": "#551133"},
    "dead": {"marker": "X", "facecolor": "black", "edgecolor": "white"},
}


def draw(result: Network | Inspection, figure: Figure) -> None:
    network = result if isinstance(result, Network) else result.network
    links: dict[str, list[tuple[Neuron, Neuron]]] = {}
    marked: dict[str, list[Neuron]] = {}
    if not isinstance(result, Network):
        links["near-clone"] = [(pair.first, pair.second) for pair in result.near_clones]
        links["clone"] = [(clone.kept, clone.removed) for clone in result.clones]
        marked = {kind: [n for pair in pairs for n in pair] for kind, pairs in links.items()}
        marked |= {"constant": list(result.constant), "dead": list(result.dead)}
    shown = {
        source: _choose(network.size_of(source), source, marked)
        for source in range(INPUT, len(network.layers))
    }
    heights = {source: _heights(len(neurons)) for source, neurons in shown.items()}
    places = {
        (source, position): (source, height)
        for source, neurons in shown.items()
        for position, height in zip(neurons.tolist(), heights[source], strict=True)
    }

    axes = figure.subplots()
    _draw_edges(axes, network, shown, heights)
    size = 36 if max(map(len, shown.values())) > 16 else 80
    axes.scatter(*np.reshape(list(places.values()), (-1, 2)).T, s=size / 2, color=_PLAIN, zorder=2)
    for kind, neurons in marked.items():
        points = [places[key] for n in set(neurons) if (key := (n.layer, n.position)) in places]
        if points:
            label = f"{kind} ({len(links.get(kind, neurons)):,})"
            axes.scatter(*np.transpose(points), s=1.4 * size, zorder=4, label=label, **_MARKS[kind])
        for pair in links.get(kind, []):
            ends = [places[key] for n in pair if (key := (n.layer, n.position)) in places]
            if len(ends) == 2:
                _draw_link(axes, ends, _MARKS[kind]["edgecolor"])
    _label(axes, network, shown)
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=len(_MARKS), frameon=False)


def _choose(width: int, source: int, marked: dict[str, list[Neuron]]) -> Ints:
    """Marked neurons of each kind, two at a time to keep pairs whole; then an even spread."""
    turns = [
        (turn // 2, neuron.position)
        for neurons in marked.values()
        for turn, neuron in enumerate(n for n in neurons if n.layer == source)
    ]
    spread = np.linspace(0, width - 1, min(width, _MAX_NEURONS)).astype(int).tolist()
    ranked = dict.fromkeys([*(position for _, position in sorted(turns)), *spread])
    return np.sort(np.array(list(ranked)[:_MAX_NEURONS], dtype=np.intp))


def _heights(count: int) -> Floats:
    return np.linspace(1, -1, count + 2)[1:-1] * min(1.0, 0.4 + count / 16)


def _draw_edges(
    axes: Axes, network: Network, shown: dict[int, Ints], heights: dict[int, Floats]
) -> None:
    from matplotlib.collections import LineCollection

    for index, layer in enumerate(network.layers):
        for source, whole in layer.weights.items():
            block = whole[np.ix_(shown[index], shown[source])]
            strongest = np.argsort(np.abs(block), axis=None)[-_MAX_EDGES:]
            rows, columns = np.unravel_index(strongest[block.flat[strongest] != 0], block.shape)
            if not len(rows):
                continue
            weights, skips = block[rows, columns], index - source > 1
            starts = np.column_stack([np.full(len(rows), source), heights[source][columns]])
            ends = np.column_stack([np.full(len(rows), index), heights[index][rows]])
            lines = LineCollection(
                list(np.stack([starts, ends], axis=1)),
                colors=np.where(weights > 0, _POSITIVE, _NEGATIVE),
                linewidths=0.2 + np.abs(weights) / np.abs(weights).max(),
                linestyles="dotted" if skips else "solid",
                alpha=0.7 if len(rows) < 40 else 0.3,
                zorder=1,
            )
            axes.add_collection(lines)


def _draw_link(axes: Axes, ends: list[tuple[int, float]], colour: str) -> None:
    from matplotlib.patches import ConnectionStyle, FancyArrowPatch

    bend = ConnectionStyle("Arc3", rad=0.3)
    axes.add_patch(
        FancyArrowPatch(*ends, connectionstyle=bend, arrowstyle="-", color=colour, zorder=3)
    )


def _label(axes: Axes, network: Network, shown: dict[int, Ints]) -> None:
    labels = []
    for source, neurons in shown.items():
        name, width = "input", network.size_of(source)
        size = f"{width:,}" if len(neurons) == width else f"{len(neurons)} of {width:,}"
        if source != INPUT:
            layer = network.layers[source]
            name = layer.name if len(layer.name) <= _MAX_NAME else f"…{layer.name[1 - _MAX_NAME :]}"
            size += "" if layer.activation.is_identity else f"\n{layer.activation.name}"
        labels.append(f"{name}\n{size}")
    crowded = len(labels) > 9
    labels = [label.replace("\n", ", ") for label in labels] if crowded else labels
    axes.set_xticks(list(shown), labels, fontsize=7 if crowded else 8, rotation=90 * crowded)
    axes.set(xlim=(INPUT - 0.35, len(network.hidden) + 0.35), ylim=(-1, 1), yticks=[])
    axes.tick_params(length=0)
    axes.spines[["left", "bottom"]].set_visible(False)
    axes.set_title(str(network), fontsize=10, wrap=True)
