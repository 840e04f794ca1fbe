"""An identifiable activation over its target, and the gap between them."""

from typing import Any

import numpy as np

from netident.activations.identifiable import IdentifiableActivation


def draw(sigma: IdentifiableActivation, figure: Any) -> None:
    target, series = sigma.target, sigma.series
    x = sigma.sample_points()
    y = target(x)
    gaps = series(x) - y
    steep = np.abs(np.diff(y)) > 0.02 * target.lipschitz * np.diff(x)
    low, high = x[:-1][steep][[0, -1]] if steep.any() else (-1.0, 1.0)
    margin = max(0.3 * (high - low), 30 * series.beta)
    whole = (low - margin <= x) & (x <= high + margin)
    worst = x[np.argmax(np.abs(gaps) * whole)]
    close = worst + series.beta * np.linspace(-20, 20, 401)

    axes = figure.subplot_mosaic([["whole", "close"], ["gap", "gap"]])
    name = "your function" if target.own else target.spec
    for panel, points in (("whole", x[whole]), ("close", close)):
        axes[panel].plot(points, target(points), color="0.75", linewidth=4, label=name)
        axes[panel].plot(points, series(points), color="C0", linewidth=1.2, label="σ")
    axes["whole"].legend(frameon=False)
    axes["whole"].set_title(f"σ is within {sigma.epsilon:g} of {name}")
    axes["close"].set_title("Close up, where they differ most")
    axes["close"].locator_params(axis="x", nbins=4)

    gap = axes["gap"]
    gap.axhspan(-sigma.error_bound, sigma.error_bound, color="C2", alpha=0.12, label="proved bound")
    gap.plot(x[whole], gaps[whole], color="C3", linewidth=1.2, label="difference")
    gap.set(xlabel="x", ylim=(-1.05 * sigma.epsilon, 1.05 * sigma.epsilon))
    gap.legend(frameon=False, loc="lower left", ncols=2)
