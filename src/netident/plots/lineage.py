"""Which layer of A each layer of B came from, and how far it has moved."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.lineage import Lineage
from netident.plots.layers import BLUE, GREY, RED, label_layers, legend_below, set_title

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

LEAST_DISTANCE = 0.01
"""An axis reaches this far, so that the rounding of a copy does not look like a change."""


def draw(result: Lineage, figure: Figure | SubFigure) -> None:
    set_title(figure, str(result))
    layers = result.layers
    if not layers or not result.layers_of_a:
        return
    sources, shares, distances = figure.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
    rows, columns = np.arange(len(layers)), {x: k for k, x in enumerate(result.layers_of_a)}
    size = float(np.clip(600 / len(layers), 6, 50))
    for is_traced, label, style in (
        (True, "came from", {"color": BLUE}),
        (False, "closest, but not shown to come from", {"facecolor": "white", "edgecolor": GREY}),
    ):
        points = [
            (columns[layer.closest], row)
            for row, layer in enumerate(layers)
            if layer.closest is not None and (layer.source is not None) == is_traced
        ]
        if points:
            sources.scatter(*np.transpose(points), s=size, label=label, zorder=2, **style)
    label_layers(sources.yaxis, [layer.name for layer in layers])
    label_layers(sources.xaxis, result.layers_of_a)
    sources.set(xlabel="layer of A", ylabel="layer of B")
    sources.grid(color="0.93")

    colours = [BLUE if layer.source is not None else GREY for layer in layers]
    shares.barh(rows, [100 * layer.share for layer in layers], color=colours)
    shares.set(xlim=(0, 100), xlabel="units with a\ncounterpart (%)")
    distances.barh(rows, [layer.distance for layer in layers], color=colours)
    if changed := [row for row in rows if layers[row].name in result.most_changed]:
        own, total = np.transpose([(layers[k].change, layers[k].distance) for k in changed])
        distances.barh(changed, own, left=total - own, color=RED, label="changed most")
    distances.set(
        xlim=(0, max(LEAST_DISTANCE, *(layer.distance for layer in layers))),
        xlabel="distance between\ncounterparts",
    )
    legend_below(figure)
