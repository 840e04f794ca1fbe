"""A recovered network along one line, with its kinks and the queries that found them."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.arrays import DEFAULT_SEED
from netident.network import Network
from netident.network.outcome import QueriedLine, Recovery

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REACH = 3.0
_RESOLUTION = 3001
_MOST_MARKS = 60
"""More switches than this would hide the curve, so they are counted in bins."""


def draw(result: Recovery, figure: Figure) -> None:
    network, line = result.network, result.line
    if line is None:
        origin, direction = np.random.default_rng(DEFAULT_SEED).normal(size=(2, network.n_inputs))
        line = QueriedLine(origin, direction, np.zeros(0), np.zeros(0))
    reach = min(_REACH, np.abs(line.positions).max(initial=0) or _REACH)
    t = np.linspace(-reach, reach, _RESOLUTION)
    points = line.origin + t[:, None] * line.direction
    values = network(points)[:, 0]
    layers = (*network.hidden, network.layers[-1])
    signs = (
        np.hstack([np.zeros((len(t), 0)), *Network(network.n_inputs, layers).trace(points)[0][:-1]])
        > 0
    )
    changes = (signs[1:] != signs[:-1]).sum(axis=1)
    switches = np.flatnonzero(changes)
    shown = np.abs(line.positions) <= reach

    top, bottom = figure.subplots(2, sharex=True, height_ratios=[3, 2])
    top.plot(t, values, color="C0", label=f"recovered {network.layout}")
    if shown.any():
        top.plot(line.positions[shown], line.values[shown], "k.", markersize=3, label="queries")
    if len(switches) <= _MOST_MARKS:
        top.plot(t[switches], values[switches], "C3o", fillstyle="none", label="a neuron switches")
        bottom.vlines(t[switches], 0, 1, "C3", alpha=0.25, transform=bottom.get_xaxis_transform())
    else:
        counts = bottom.twinx()
        counts.hist(t[1:], _MOST_MARKS, weights=changes, color="C3", alpha=0.25)
        counts.set_ylabel("neurons that switch", color="C3")
    top.set(ylabel="first output", title=f"{result.status} after {result.queries:,} queries")
    top.legend(frameon=False)
    bottom.plot(t[:-1], np.diff(values) / np.diff(t), color="C0")
    bottom.set(xlabel="position along the line", ylabel="slope")
