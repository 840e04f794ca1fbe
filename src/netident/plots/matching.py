"""Two networks' layers side by side, with a line from each neuron to its partner."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netident.arrays import Bools, Ints
from netident.network import Layer, Network

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LINES = 120
_MAX_NAME = 14
_KEPT, _FLIPPED, _ALONE, _NEURON = "tab:blue", "tab:orange", "tab:red", "0.25"
_OFFSET = 0.3


class Neurons(NamedTuple):
    """`side` is 0 for A and 1 for B."""

    side: int
    layer: int
    indices: Ints


class Links(NamedTuple):
    start: Neurons
    end: Neurons
    flipped: Bools


def short_name(layer: Layer) -> str:
    return layer.name if len(layer.name) <= _MAX_NAME else f"…{layer.name[-_MAX_NAME:]}"


def draw_matching(
    axes: Axes, networks: Sequence[Network], links: Iterable[Links], alone: Iterable[Neurons]
) -> None:
    def place(neurons: Neurons) -> tuple[np.ndarray, np.ndarray]:
        width = networks[neurons.side].layers[neurons.layer].width
        across = neurons.layer + _OFFSET * (2 * neurons.side - 1)
        return np.full(len(neurons.indices), across), (neurons.indices + 0.5) / width

    def has_neurons(network: Network, index: int) -> bool:
        return index < len(network.hidden) or not network.output.activation.is_identity

    ticks, labels = [], []
    for side, network in enumerate(networks):
        for index, layer in enumerate(network.layers):
            if has_neurons(network, index) and layer.width:
                across, down = place(Neurons(side, index, np.arange(layer.width)))
                axes.scatter(
                    across, down, s=np.clip(300 / layer.width, 1, 16), color=_NEURON, zorder=3
                )
                ticks.append(across[0])
                labels.append(f"{'AB'[side]}: {short_name(layer)} ({layer.width})")
    legend = {}
    for start, end, flipped in links:
        (x0, y0), (x1, y1) = place(start), place(end)
        shown = np.arange(len(flipped)) % -(-len(flipped) // _MAX_LINES or 1) == 0
        for chosen, colour, label in (
            (~flipped, _KEPT, "partner"),
            (flipped, _FLIPPED, "flipped partner"),
        ):
            if (rows := chosen & shown).any():
                style = {"color": colour, "linewidth": 0.7, "alpha": 0.6}
                legend[label] = axes.plot([x0[rows], x1[rows]], [y0[rows], y1[rows]], **style)[0]
    for neurons in alone:
        if len(neurons.indices):
            size = np.clip(600 / len(neurons.indices), 4, 60)
            legend["no partner"] = axes.scatter(
                *place(neurons), s=size, color=_ALONE, marker="x", zorder=4
            )
    axes.set_xticks(ticks, labels, rotation=60, ha="right", fontsize=8)
    axes.set(ylim=(1.03, -0.03), yticks=[], ylabel="neurons, first at the top")
    axes.spines[["left", "bottom"]].set_visible(False)
    if legend:
        axes.legend(
            legend.values(),
            legend,
            loc="lower center",
            bbox_to_anchor=(0.5, 1),
            ncols=3,
            frameon=False,
            fontsize=8,
        )
