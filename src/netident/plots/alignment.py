"""Where B's layers came from, how its neurons were moved, and how far apart the partners remain."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.comparison import Alignment
from netident.plots.layers import (
    BLUE,
    CYAN,
    GREY,
    label_layers,
    legend_below,
    set_title,
    stacked_bars,
)
from netident.plots.lineage import LEAST_DISTANCE
from netident.plots.lineage import draw as draw_lineage
from netident.plots.matching import Links, ShownNeurons, draw_matching
from netident.rewriting.aligning import DenseAlignment, ModelAlignment, WholeAlignment

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure


def draw(result: ModelAlignment | Alignment, figure: Figure) -> None:
    if not isinstance(result, ModelAlignment):
        _draw_neurons(result, figure)
    elif not isinstance(result, DenseAlignment | WholeAlignment):
        draw_lineage(result.lineage, figure)
    else:
        figure.set_figheight(2 * figure.get_figheight())
        upper, lower = figure.subfigures(2, 1, hspace=0.04)
        draw_lineage(result.lineage, upper)
        if isinstance(result, DenseAlignment):
            _draw_neurons(result, lower)
        else:
            _draw_groups(result, lower)


def _draw_groups(result: WholeAlignment, figure: SubFigure) -> None:
    groups = result.groups
    set_title(figure, f"B rearranged, at distance {result.distance:.2g}")
    left, right = figure.subplots(1, 2, width_ratios=(3, 1), sharey=True)
    parts = {
        "left in place": (BLUE, [group.width - group.moved for group in groups]),
        "moved": (CYAN, [group.moved for group in groups]),
    }
    right.barh(range(len(groups)), [group.distance for group in groups], color=GREY)
    right.set(
        xlabel="distance from A", xlim=(0, max([LEAST_DISTANCE, *(x.distance for x in groups)]))
    )
    stacked_bars(left, [group.name for group in groups], parts, unit="channels")
    legend_below(figure)


def _draw_neurons(result: Alignment, figure: Figure | SubFigure) -> None:
    set_title(figure, f"{result.matched:,} neurons paired, at distance {result.distance:.2g}")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    links, alone = [], []
    for index, (partners, scales) in enumerate(zip(result.partners, result.scales, strict=True)):
        paired = np.flatnonzero(partners >= 0)
        ends = ShownNeurons(0, index, paired), ShownNeurons(1, index, partners[paired])
        links.append(Links(*ends, scales[paired] < 0))
        spare = np.setdiff1d(np.arange(result.original.widths[index]), partners)
        alone += [
            ShownNeurons(0, index, np.flatnonzero(partners < 0)),
            ShownNeurons(1, index, spare),
        ]
    draw_matching(left, (result.reference, result.original), links, alone)
    legend_below(figure)
    for row, differences in enumerate(result.differences):
        if len(known := differences[np.isfinite(differences)]):
            least, lower, median, upper, most = np.quantile(known, np.linspace(0, 1, 5))
            right.hlines([row, row], [least, lower], [most, upper], BLUE, linewidths=[1, 4])
            right.plot(median, row, "o", color="black", markersize=3, clip_on=False)
    label_layers(right.yaxis, [layer.name for layer in result.reference.hidden])
    right.set_xlabel("largest difference in a pair's weights\n(range, middle half and median)")
    right.set_xlim(left=0)
    right.locator_params(axis="x", nbins=4)
