"""Summaries with one bar for each layer, which stay readable at any width and depth."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure, SubFigure

# Paul Tol's bright scheme, which colour-blind readers can tell apart.
BLUE, CYAN, GREEN, YELLOW = "#4477aa", "#66ccee", "#228833", "#ccbb44"
RED, PURPLE, GREY = "#ee6677", "#aa3377", "#bbbbbb"

_MOST_LABELS = {"x": 14, "y": 26}


def short_names(names: Sequence[str], longest: int = 30) -> list[str]:
    """Without the leading parts that all share, and with the middle of a long name left out."""
    parts = [name.split(".") for name in names]
    while len(parts) > 1 and all(len(x) > 2 and x[0] == parts[0][0] for x in parts):
        parts = [x[1:] for x in parts]
    return [_shortened(x, longest) for x in parts]


def _shortened(parts: Sequence[str], longest: int) -> str:
    """The numbers tell the blocks of a model apart, so they go last."""
    kept = list(parts)
    for place in [k for k, part in enumerate(parts[:-1]) if not part.isdigit()]:
        if len(".".join(filter(None, kept))) > longest:
            kept[place] = ""
    name = ".".join(filter(None, kept))
    return name if len(name) <= longest else f"…{name[1 - longest :]}"


def label_layers(axis: Axis, names: Sequence[str]) -> None:
    """Layer `k` lies at `k`, and on a vertical axis the first is at the top."""
    letter = axis.axis_name
    step = max(1, -(-len(names) // _MOST_LABELS[letter]))
    slant = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if letter == "x" else {}
    axis.set_ticks(range(0, len(names), step), short_names(names)[::step], fontsize=7, **slant)
    limits = (-0.6, max(1, len(names)) - 0.4)
    axis.axes.set(**{f"{letter}lim": limits if letter == "x" else limits[::-1]})


def stacked_bars(
    axes: Axes,
    names: Sequence[str],
    parts: Mapping[str, tuple[str, ArrayLike]],
    *,
    marked: Sequence[str] = (),
    unit: str = "neurons",
) -> None:
    """Each layer's neurons by kind, as shares of its width.

    Args:
        parts: By label, a colour and each layer's count. Together they make up the width.
        marked: The kinds that the reader looks for. Their count stands beside each bar, since
            one neuron in thousands is too thin to see.
    """
    counts = {label: np.asarray(values, dtype=int) for label, (_, values) in parts.items()}
    widths, rows = np.sum([*counts.values()], axis=0), np.arange(len(names))
    start, height = np.zeros(len(names)), min(0.8, 0.2 + len(names) / 8)
    for label, (colour, _) in parts.items():
        shares, present = 100 * counts[label] / np.maximum(widths, 1), counts[label] > 0
        if present.any():
            # An outline keeps the thinnest bar visible.
            style = {"color": colour, "edgecolor": colour, "linewidth": 0.8 * (label in marked)}
            axes.barh(
                *(rows[present], shares[present], height, start[present]),
                label=f"{label} ({counts[label].sum():,})",
                zorder=2 + (label in marked),
                **style,
            )
        start += shares
    label_layers(axes.yaxis, names)
    axes.set(xlim=(-0.5, 100.5), xlabel=f"share of the layer's {unit} (%)")
    axes.spines["left"].set_visible(False)
    axes.tick_params(axis="y", length=0)
    if len(names) <= _MOST_LABELS["y"]:
        found = sum((counts[label] for label in marked), np.zeros(len(names), dtype=int))
        for row, some, width in zip(rows, found, widths, strict=True):
            text = f"{some:,} of {width:,}" if some else f"{width:,}"
            axes.annotate(
                text, (100.5, row), (4, 0), textcoords="offset points", size=7, va="center"
            )


def set_title(figure: Figure | SubFigure, report: str) -> None:
    """The report's first line."""
    figure.suptitle(textwrap.fill(report.partition("\n")[0], 92, max_lines=2), fontsize=10)


def legend_below(figure: Figure | SubFigure) -> None:
    if any(axes.get_legend_handles_labels()[0] for axes in figure.axes):
        figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize=8)
