"""The mismatch between two whole models along their depth, against what rounding allows."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from netident.comparison.whole import WholeComparison

_LABELS = 12
_LABEL_LENGTH = 38
_DECADES_BELOW = 4
"""Shown below the smallest allowance. Anything smaller, an exact match too, lies on the floor."""


def draw(result: WholeComparison, figure: Figure) -> None:
    title = result.message.partition("\n")[0]
    figure.suptitle(textwrap.fill(title, 110, max_lines=2), fontsize=10)
    axes, stages = figure.subplots(), result.profile
    if not stages:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "The models were compared at their outputs only.", ha="center")
        return
    depth = np.arange(len(stages))
    mismatch, allowed = np.array([(x.mismatch, x.allowed) for x in stages], dtype=float).T
    is_alone = ~np.isfinite(mismatch)
    is_beyond = ~is_alone & (mismatch > allowed)
    floor = allowed.min(where=allowed > 0, initial=1.0) * 10.0**-_DECADES_BELOW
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
    ticks = np.unique(np.linspace(0, len(stages) - 1, _LABELS).round().astype(int))
    names = [_shortened(stages[k].a or stages[k].b or stages[k].kind) for k in ticks]
    axes.set_xticks(ticks, names, rotation=35, ha="right", fontsize=7, rotation_mode="anchor")
    axes.set(yscale="log", ylim=(floor, ceiling), ylabel="relative mismatch")
    axes.yaxis.set_major_formatter("{x:.0e}")  # The default needs the math text that is off.
    axes.tick_params(axis="y", which="minor", left=False, labelleft=False)
    axes.set_xlabel("nonlinear operations in running order, by their names in A")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=8)


def _shortened(name: str) -> str:
    return name if len(name) <= _LABEL_LENGTH else f"…{name[1 - _LABEL_LENGTH :]}"
