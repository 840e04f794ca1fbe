"""Which neuron of B went to which of A, and how far apart the partners remain."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.comparison import Alignment
from netident.plots.layers import BLUE, label_layers, legend_below, set_title
from netident.plots.matching import Links, Neurons, draw_matching

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(result: Alignment, figure: Figure) -> None:
    set_title(figure, f"{result.matched:,} neurons paired, at distance {result.distance:.2g}")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    links, alone = [], []
    for index, (partners, scales) in enumerate(zip(result.partners, result.scales, strict=True)):
        paired = np.flatnonzero(partners >= 0)
        ends = Neurons(0, index, paired), Neurons(1, index, partners[paired])
        links.append(Links(*ends, scales[paired] < 0))
        spare = np.setdiff1d(np.arange(result.original.widths[index]), partners)
        alone += [Neurons(0, index, np.flatnonzero(partners < 0)), Neurons(1, index, spare)]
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
