"""The size of a network's outputs over a complex window, with its singularities marked."""

from typing import Any

import numpy as np

from netident.graph import Singularities, evaluate_complex

_COLUMNS, _ROWS = 240, 140
_COLOURS = ("C3", "C1", "C0", "C2", "C5")


def draw(result: Singularities, figure: Any) -> None:
    low, high = result.window
    real, imaginary = (
        np.linspace(low.real, high.real, _COLUMNS),
        np.linspace(low.imag, high.imag, _ROWS),
    )
    z = real + 1j * imaginary[:, None]
    outputs = evaluate_complex(result.network, result.origin + z.reshape(-1, 1) * result.direction)
    sizes = np.log10(np.abs(outputs).max(axis=1, initial=1e-300)).reshape(z.shape)
    finite = sizes[np.isfinite(sizes)]
    faintest, strongest = np.percentile(finite, [1, 99.5]) if len(finite) else (0, 1)

    axes = figure.subplots()
    # Only the light half of the greys is used, so that the marks stand out.
    mesh = axes.pcolormesh(
        real,
        imaginary,
        sizes,
        cmap="Greys",
        vmin=faintest,
        vmax=2 * strongest - faintest,
        rasterized=True,
    )
    figure.colorbar(mesh, ax=axes, label="log10 of the largest |output|")
    for order, level in enumerate(np.unique(result.levels)):
        points = result.points[result.levels == level]
        style = {"marker": "x", "s": 45, "zorder": 3} if order == 0 else {"s": 9, "linewidths": 0}
        colour = _COLOURS[order % len(_COLOURS)]
        axes.scatter(points.real, points.imag, color=colour, label=f"level {level}", **style)
    count = f"{len(result.points):,} singularities"
    axes.set_title(count if result.complete else f"{count} found; deeper levels may have more")
    axes.set(xlabel="real part", ylabel="imaginary part")
    if len(result.points):
        figure.legend(frameon=False, loc="outside lower center", ncols=6)
