"""A whole model's redundant channels, with one bar for each layer."""

from __future__ import annotations

from typing import TYPE_CHECKING

from netident.plots.layers import (
    BLUE,
    GREY,
    PURPLE,
    RED,
    YELLOW,
    legend_below,
    set_title,
    stacked_bars,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from netident.rewriting.shrinking.results import WholeInspection, WholeReduction


def draw(result: WholeInspection | WholeReduction, figure: Figure) -> None:
    layers = result.layers
    if hasattr(result, "reduction"):
        marked = {
            "dead": (RED, [len(x.dead) for x in layers]),
            "constant": (PURPLE, [len(x.constant) for x in layers]),
            "duplicate": (YELLOW, [len(x.duplicates) for x in layers]),
        }
    else:
        marked = {
            "removed": (BLUE, [x.removed for x in layers]),
            "redundant, but left": (RED, [x.redundant - x.removed for x in layers]),
        }
    parts = {**marked, "other": (GREY, [x.width - x.redundant for x in layers])}
    set_title(figure, str(result))
    if layers:
        names = [layer.name for layer in layers]
        stacked_bars(figure.subplots(), names, parts, marked=list(marked), unit="channels")
        legend_below(figure)
