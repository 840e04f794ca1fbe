"""Two networks' matching: a line from each neuron to its partner, or else a bar for each layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from netident.arrays import Bools, Ints
from netident.network import Network
from netident.plots.layers import BLUE, CYAN, GREY, RED, YELLOW, short_names, stacked_bars

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NEURONS, _MOST_LAYERS = 16, 4
"""Beyond these, the lines cannot be followed by eye."""
_OFFSET = 0.3

Widths: TypeAlias = Mapping[tuple[int, int], int]
"""By side and layer."""


class ShownNeurons(NamedTuple):
    """`side` is 0 for A and 1 for B."""

    side: int
    layer: int
    indices: Ints


class Links(NamedTuple):
    start: ShownNeurons
    end: ShownNeurons
    flipped: Bools


def draw_matching(
    axes: Axes, networks: Sequence[Network], links: Sequence[Links], alone: Sequence[ShownNeurons]
) -> None:
    """It labels what it draws, for the figure's legend."""
    widths = {
        (side, index): layer.width
        for side, network in enumerate(networks)
        for index, layer in enumerate(network.layers)
        if layer.width and (index < len(network.hidden) or not layer.activation.is_identity)
    }
    widths = dict(sorted(widths.items(), key=lambda item: item[0][::-1]))
    short = short_names([networks[side].layers[index].name for side, index in widths])
    names = [f"{'AB'[side]}: {name}" for (side, _), name in zip(widths, short, strict=True)]
    is_small = max(widths.values(), default=0) <= _MOST_NEURONS and len(widths) <= 2 * _MOST_LAYERS
    (_draw_lines if is_small else _draw_bars)(axes, widths, names, links, alone)


def _draw_bars(
    axes: Axes,
    widths: Widths,
    names: list[str],
    links: Sequence[Links],
    alone: Sequence[ShownNeurons],
) -> None:
    colours = {
        "partner in place": BLUE,
        "partner elsewhere": CYAN,
        "flipped partner": YELLOW,
        "other": GREY,
        "no partner": RED,
    }
    in_place, moved, flipped, other, unmatched = range(len(colours))
    kinds = {key: np.full(width, other) for key, width in widths.items()}
    for start, end, is_flipped in (link for link in links if link.start.side != link.end.side):
        own = np.where(is_flipped, flipped, np.where(start.indices == end.indices, in_place, moved))
        for side, layer, indices in (x for x in (start, end) if x[:2] in kinds):
            kinds[side, layer][indices] = own
    for side, layer, indices in (x for x in alone if x[:2] in kinds):
        kinds[side, layer][indices] = unmatched
    parts = {
        label: (colour, [(own == kind).sum() for own in kinds.values()])
        for kind, (label, colour) in enumerate(colours.items())
    }
    stacked_bars(axes, names, parts, marked=["no partner"])


def _draw_lines(
    axes: Axes,
    widths: Widths,
    names: list[str],
    links: Sequence[Links],
    alone: Sequence[ShownNeurons],
) -> None:
    def place(neurons: ShownNeurons) -> tuple[np.ndarray, np.ndarray]:
        across = neurons.layer + _OFFSET * (2 * neurons.side - 1)
        down = (neurons.indices + 0.5) / widths.get(neurons[:2], 1)
        return np.full(len(down), across), down

    columns = [place(ShownNeurons(*key, np.arange(width))) for key, width in widths.items()]
    for across, down in columns:
        axes.scatter(across, down, s=16, color="0.25", zorder=3)
    drawn = {}
    for start, end, flipped in links:
        (x0, y0), (x1, y1) = place(start), place(end)
        for rows, colour, label in ((~flipped, BLUE, "partner"), (flipped, YELLOW, "flipped")):
            if rows.any():
                ends = [x0[rows], x1[rows]], [y0[rows], y1[rows]]
                drawn[label] = axes.plot(*ends, color=colour, linewidth=1)[0]
    for neurons in (x for x in alone if len(x.indices)):
        drawn["no partner"] = axes.scatter(*place(neurons), s=60, color=RED, marker="x", zorder=4)
    for label, artist in drawn.items():
        artist.set_label(label)
    axes.set_xticks([across[0] for across, _ in columns], names, rotation=40, ha="right", size=8)
    axes.set(ylim=(1.03, -0.03), yticks=[], ylabel="neurons, first at the top")
    axes.spines[["left", "bottom"]].set_visible(False)
