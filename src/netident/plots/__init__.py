"""Pictures of results. Each module here has `draw(result, figure)`; matplotlib is optional."""

from __future__ import annotations

import importlib
import io
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from netident.display import Drawable, printable
from netident.errors import InputError, import_extra
from netident.files import PathLike, atomic_path, check_destination

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMATS = (".png", ".svg", ".pdf")

# With parse_math off, a dollar sign in a layer's name stays a dollar sign.
_STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}


def check_plot_path(path: PathLike | None) -> None:
    """Fail before a long job, not after it, if its picture could not be written."""
    if path is None:
        return
    import_extra("matplotlib", "plot")
    if check_destination(path).suffix.lower() not in FORMATS:
        raise InputError(f"Cannot draw into {path}: name a file ending in {', '.join(FORMATS)}.")


def plot(result: Drawable, path: PathLike | None = None) -> Figure:
    """Draw a network or a result as a matplotlib figure, and write it to `path` if given."""
    if not isinstance(result, Drawable):
        raise InputError(f"There is no picture for a {type(result).__name__}.")
    check_plot_path(path)
    with _style():
        figure = import_extra("matplotlib.figure", "plot").Figure((8, 4.5), layout="constrained")
        importlib.import_module(f"{__name__}.{result.picture}").draw(result, figure)
        _escape(figure)
    if path is not None:
        with atomic_path(path) as scratch:
            figure.savefig(scratch, dpi=150)
    return figure


def _escape(figure: Figure) -> None:
    from matplotlib.axis import Axis
    from matplotlib.text import Text

    # An axis writes its tick labels anew each time it is drawn.
    for axis in figure.findobj(Axis):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if (escaped := list(map(printable, labels))) != labels:
            axis.set_ticklabels(escaped)
    for text in figure.findobj(Text):
        text.set_text(printable(text.get_text()))


def as_svg(result: Drawable) -> str:
    buffer = io.StringIO()
    plot(result).savefig(buffer, format="svg")
    return buffer.getvalue()


def _style() -> AbstractContextManager[None]:
    return import_extra("matplotlib", "plot").rc_context(_STYLE)
