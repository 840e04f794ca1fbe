"""The neuron matching of two networks, and both functions along a line through the witness."""

from __future__ import annotations

from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison import Comparison, Proof
from netident.comparison.checker.steps import CloneStep
from netident.plots.layers import legend_below, set_title
from netident.plots.matching import Links, ShownNeurons, draw_matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_POINTS = 601


def draw(result: Comparison, figure: Figure) -> None:
    set_title(figure, result.message)
    panels = figure.subplot_mosaic("M" if result.row is None else "MV;MG")
    _draw_pairing(panels["M"], result)
    legend_below(figure)
    if result.row is None:
        return
    panels["V"].sharex(panels["G"])
    _draw_line(panels["V"], panels["G"], result, result.row)


def _draw_pairing(axes: Axes, result: Comparison) -> None:
    mapping = result.proof or Proof(steps=result.pairing)
    first, second = mapping.arrange(*result.networks)

    def neurons(layer: int, indices: Ints) -> ShownNeurons:
        is_second = layer >= len(first.layers)
        return ShownNeurons(
            is_second ^ mapping.swapped, layer - is_second * len(first.layers), indices
        )

    links = [
        Links(neurons(x.layer, x.neurons), neurons(x.partner_layer, x.partners), x.scales < 0)
        for x in mapping.steps
        if isinstance(x, CloneStep)
    ]
    alone = [
        ShownNeurons(side, layer, np.array([orphan.neuron for orphan in orphans]))
        for (side, layer), orphans in groupby(result.orphans, lambda x: (x.side, x.layer))
    ]
    draw_matching(axes, (second, first) if mapping.swapped else (first, second), links, alone)


def _draw_line(values: Axes, gaps: Axes, result: Comparison, witness: Floats) -> None:
    """The line runs from the origin, or from the box's centre, to the witness."""
    start = np.zeros_like(witness) if result.box is None else result.box.centre
    direction = witness - start
    if direction.any():
        positions = np.linspace(-1, 1.5 if result.box is None else 1, _POINTS)
        label, at = (
            f"from the {'box’s centre' if result.box else 'origin'} (0) to the witness (1)",
            1,
        )
    else:
        direction = np.ones_like(witness) if result.box is None else result.box.radius
        positions, label, at = (
            np.linspace(-1, 1, _POINTS),
            "along the diagonal through the witness",
            0,
        )
    with np.errstate(all="ignore"):
        points = start + positions[:, None] * direction
        ours, theirs = (network(points)[:, result.output] for network in result.networks)
    values.plot(positions, ours, label="A", linewidth=2.5, color="tab:blue", alpha=0.6)
    values.plot(positions, theirs, label="B", linestyle="--", color="black")
    values.set_ylabel(f"output {result.output}")
    values.tick_params(labelbottom=False)
    gaps.plot(positions, theirs - ours, color="tab:red")
    gaps.set(xlabel=label, ylabel="B − A")
    for axes in (values, gaps):
        axes.axvline(at, color="0.6", linewidth=0.8, label="witness")
    values.legend(frameon=False, fontsize=8)
