"""A fit: its residuals on held-out rows, and its weights with their 95% intervals."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.network.parameters import flatten, split

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from netident.fitting import Fit

_MOST_POINTS = 3000


def draw(result: Fit, figure: Figure) -> None:
    left, right = figure.subplots(1, 2)
    figure.suptitle(f"{result.network}: {result.status.replace('_', ' ')}")
    shown = slice(max(1, _MOST_POINTS // result.network.n_outputs))
    left.plot(result.predictions[shown], result.residuals[shown], ".", markersize=3, alpha=0.6)
    left.axhline(0, color="black", linewidth=0.6)
    left.set(xlabel="prediction", ylabel="residual", title="Held-out rows")

    start, network = 0, result.network
    layers = zip(network.layers, split(network, flatten(network)), strict=True)
    for index, (layer, weights) in enumerate(layers):
        errors = np.c_[result.weight_errors[index], result.bias_errors[index]].ravel()
        places = start + np.arange(weights.size)
        bars = np.where(np.isfinite(errors), 1.96 * errors, np.nan)
        right.errorbar(places, weights.ravel(), bars, fmt=".", markersize=3, label=layer.name)
        loose = [f"{layer.name}[{i}]" in result.undetermined for i in range(layer.width)]
        marked = np.repeat(loose, weights.shape[1]) | np.isnan(bars)
        right.plot(places[marked], weights.ravel()[marked], "x", color="tab:red")
        start += weights.size
    right.set(xlabel="parameter", ylabel="weight", title="95% intervals; × is undetermined")
    right.legend(frameon=False)
