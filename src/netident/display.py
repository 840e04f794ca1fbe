"""Showing results: names that stay text, and pictures in notebooks."""

from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from typing import ClassVar


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def one_line(text: str) -> str:
    """`printable`, for a name or a message that must not start a line of its own."""
    return printable(text).replace("\n", "\\n")


def listed(names: Sequence[object], limit: int = 8, separator: str = ", ") -> str:
    """The first few names. None of them can start a line of its own."""
    more = f"{separator}and {len(names) - limit:,} more" if len(names) > limit else ""
    return separator.join(one_line(str(name)) for name in names[:limit]) + more


def describe_point(point: Iterable[float]) -> str:
    """The first dozen entries, with the digits that float32 needs."""
    entries = [f"{value:.9g}" for value in point]
    more = f", ... ({len(entries)} inputs)" if len(entries) > 12 else ""
    return f"[{', '.join(entries[:12])}{more}]"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class Drawable:
    """A result that the function `draw` of `netident.plots.<picture>` turns into a figure.

    Attributes:
        render: Gives a result as SVG. The plots know the results and not the other way round, so
            the package's root supplies it.
    """

    picture: ClassVar[str]
    render: ClassVar[Callable[["Drawable"], str]]

    def _repr_svg_(self) -> str | None:
        return None if find_spec("matplotlib") is None else Drawable.render(self)
