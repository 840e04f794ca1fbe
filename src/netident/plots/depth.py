"""The mismatch between two whole models along their depth, against what rounding allows."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netident.plots.layers import label_layers, legend_below, set_title

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from netident.comparison.whole import WholeComparison

_DECADES_BELOW = 4
"""Shown below the smallest allowance. Anything smaller, an exact match too, lies on the floor."""
_NEGLIGIBLE = 1e-17
"""An allowance below float64's own, as a constant unit has, would stretch the axis for nothing."""


def draw(result: WholeComparison, figure: Figure) -> None:
    set_title(figure, result.message)
    axes, stages = figure.subplots(), result.profile
    if not stages:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "The models were compared at their outputs only.", ha="center")
        return
    depth = np.arange(len(stages))
    mismatch, allowed = np.array([(x.mismatch, x.allowed) for x in stages], dtype=float).T
    is_alone = ~np.isfinite(mismatch)
    is_beyond = ~is_alone & (mismatch > allowed)
    floor = allowed.min(where=allowed > _NEGLIGIBLE, initial=1.0) * 10.0**-_DECADES_BELOW
    ceiling = 3 * max(x.max(where=np.isfinite(x), initial=1.0) for x in (mismatch, allowed))
    shown, allowed = np.clip(np.nan_to_num([mismatch, allowed], nan=np.inf), floor, ceiling)

    axes.fill_between(depth, floor, allowed, step="mid", color="0.9", label="within rounding")
    axes.plot(depth, shown, color="0.6", linewidth=0.6)
    for chosen, marker, colour, label in (
        (~is_alone & ~is_beyond, "o", "tab:blue", "matched"),
        (is_beyond, "o", "tab:red", "beyond rounding"),
        (is_alone, "x", "tab:red", "no partner"),
    ):
        if chosen.any():
            style = {"color": colour, "label": label, "markersize": 4, "clip_on": False}
            axes.plot(depth[chosen], shown[chosen], marker, **style)
    if (first := result.first_difference) is not None and (is_alone | is_beyond).any():
        at = int(np.argmax(is_alone | is_beyond))
        axes.axvline(at, color="tab:red", linewidth=0.8, linestyle="--")
        axes.set_title(f"first difference: {first.a or first.b}", fontsize=9, color="tab:red")
    label_layers(axes.xaxis, [stage.a or stage.b or stage.kind for stage in stages])
    axes.set(yscale="log", ylim=(floor, ceiling), ylabel="relative mismatch")
    axes.yaxis.set_major_formatter("{x:.0e}")  # The default needs the math text that is off.
    axes.tick_params(axis="y", which="minor", left=False, labelleft=False)
    axes.set_xlabel("nonlinear operations in running order, by their names in A")
    legend_below(figure)
