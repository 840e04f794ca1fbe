"""Which neuron of B went to which of A, and how far apart the partners remain."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.comparison import Alignment
from netident.plots.matching import Links, Neurons, draw_matching, short_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def draw(result: Alignment, figure: Figure) -> None:
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    links, alone = [], []
    for index, (partners, scales) in enumerate(zip(result.partners, result.scales, strict=True)):
        paired = np.flatnonzero(partners >= 0)
        ends = Neurons(0, index, paired), Neurons(1, index, partners[paired])
        links.append(Links(*ends, scales[paired] < 0))
        spare = np.setdiff1d(np.arange(result.original.widths[index]), partners)
        alone += [Neurons(0, index, np.flatnonzero(partners < 0)), Neurons(1, index, spare)]
        differences = result.differences[index][paired]
        right.scatter(index + np.linspace(-0.3, 0.3, len(paired)), np.sort(differences), s=6)
    draw_matching(left, (result.reference, result.original), links, alone)
    names = [short_name(layer) for layer in result.reference.hidden]
    right.set_xticks(range(len(names)), names, rotation=60, ha="right", fontsize=8)
    right.set_ylabel("largest difference in a pair's incoming weights")
    right.set_ylim(bottom=0)
    figure.suptitle(
        f"{result.matched} neurons paired, at distance {result.distance:.2g}", fontsize=11
    )
