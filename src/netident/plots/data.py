"""The gaps on the user's rows, and the layers that they come from."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from netident.comparison.data import DataComparison

_LAYERS = 10
_LABEL_LENGTH = 44


def draw(result: DataComparison, figure: Figure) -> None:
    title = result.message.partition("\n")[0]
    figure.suptitle(textwrap.fill(title, 110, max_lines=2), fontsize=10)
    rows, layers = figure.subplots(1, 2)
    rows.hist(result.gaps[np.isfinite(result.gaps)], bins=30, log=True, color="tab:blue")
    rows.set(xlabel="largest gap of a row", ylabel="rows")
    rows.yaxis.set_major_formatter("{x:g}")  # The default needs the math text that is off.
    rows.tick_params(axis="y", which="minor", left=False, labelleft=False)
    rows.locator_params(axis="x", nbins=4)
    shown = result.layers[:_LAYERS][::-1]
    if not shown:
        layers.set_axis_off()
        return
    lengths = [x.error if x.share is None else 100 * x.share for x in shown]
    names = [x.a if len(x.a) <= _LABEL_LENGTH else f"…{x.a[1 - _LABEL_LENGTH :]}" for x in shown]
    layers.barh(range(len(shown)), lengths, color="tab:red")
    layers.set_yticks(range(len(shown)), names, fontsize=7)
    layers.set_xlabel("relative error" if shown[0].share is None else "share of the gap (%)")
