"""What `inspect` and `reduce` return for a whole model."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from netident.comparison.whole import WholeComparison
from netident.display import Drawable, count, listed, one_line
from netident.files import PathLike
from netident.rewriting.editable import Rewritten
from netident.scope import Scope, qualified

_LISTED_LAYERS = 20
_LISTED_CHANNELS = 6


@dataclass(frozen=True)
class LayerChannels:
    """The channels that one layer computes, or several whose results are added.

    Attributes:
        name: Of the first such layer. Attention heads count as the channels of their own entry.
        dead: No layer has a weight from these, except towards other dead ones.
        constant: Every layer that reads these finds the same values in them at every input.
        duplicates: Each channel that is a multiple of another, with that other.
        removed: How many of all those `reduce` takes out.
        stays: Why the others stay.
    """

    name: str
    width: int
    dead: tuple[int, ...] = ()
    constant: tuple[int, ...] = ()
    duplicates: tuple[tuple[int, int], ...] = ()
    removed: int = 0
    stays: str | None = None

    @property
    def redundant(self) -> int:
        return len(self.dead) + len(self.constant) + len(self.duplicates)

    def findings(self, most: int | None) -> str:
        """Counts by kind, with up to `most` channels of each."""
        pairs = [f"{copy} of {original}" for copy, original in self.duplicates]
        kinds = {"dead": self.dead, "constant": self.constant, "duplicate": pairs}
        return ", ".join(
            f"{len(own):,} {kind}" + f" ({listed(own, most or len(own))})" * (most != 0)
            for kind, own in kinds.items()
            if own
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeReduction(Drawable):
    """A model without its redundant channels, in its own architecture and types.

    Attributes:
        original_parameters, parameters: The numbers that the files hold, or a module's parameters.
        check: The comparison of the result with the original, which is EQUIVALENT. None if the
            result is the original unchanged.
        minimal: Always false: no theorem says that a smaller model does not exist.
    """

    picture = "channels"

    name: str
    layers: tuple[LayerChannels, ...]
    original_parameters: int
    parameters: int
    check: WholeComparison | None
    notes: tuple[str, ...] = ()
    scope: tuple[Scope, ...] = ()
    minimal: bool = False
    _rewritten: Rewritten = field(repr=False)

    @property
    def model(self) -> Any:
        """A new module for a module or a folder, and an `onnx.ModelProto` for ONNX."""
        return self._rewritten.model

    @property
    def removed(self) -> int:
        """Channels and heads, in all layers."""
        return sum(layer.removed for layer in self.layers)

    def save(self, path: PathLike) -> None:
        """Write it as the original is stored: as ONNX, as a folder, or as a state dict."""
        self._rewritten.save(path)

    def as_dict(self) -> dict[str, Any]:
        plain = ("original_parameters", "parameters", "removed", "minimal", "notes")
        return {
            **{key: getattr(self, key) for key in plain},
            "layers": [asdict(layer) for layer in self.layers],
            "check": None if self.check is None else self.check.as_dict(),
        }

    def describe(self, most: int | None = _LISTED_LAYERS) -> str:
        name, found = one_line(self.name), [layer for layer in self.layers if layer.redundant]
        if self.removed:
            title = (
                f"{name}: removed {count(self.removed, 'channel')}, "
                f"{self.original_parameters:,} -> {count(self.parameters, 'parameter')}."
            )
        else:
            reach = (
                "could remove none of the redundant channels"
                if found
                else "found nothing to remove"
            )
            title = f"{name}: {reach}. It has {count(self.parameters, 'parameter')}."
        rows = [(x.name, f"{x.width:,} -> {x.width - x.removed:,}", x.findings(0)) for x in found]
        lines = [title, *_table(rows, most), *_reasons(self.layers), *self.notes]
        if self.check is not None:
            lines.append(f"Compared with the original: {self.check.message}")
        return qualified("\n".join(lines), self.scope)

    def __str__(self) -> str:
        return self.describe()

    __repr__ = __str__


@dataclass(frozen=True, eq=False, kw_only=True)
class WholeInspection(Drawable):
    """The redundant channels of a model.

    Attributes:
        reduction: What `reduce` makes of it.
    """

    picture = "channels"

    reduction: WholeReduction

    @property
    def name(self) -> str:
        return self.reduction.name

    @property
    def layers(self) -> tuple[LayerChannels, ...]:
        return self.reduction.layers

    @property
    def parameters(self) -> int:
        return self.reduction.original_parameters

    @property
    def scope(self) -> tuple[Scope, ...]:
        return self.reduction.scope

    def as_dict(self) -> dict[str, Any]:
        found = self.reduction.as_dict()
        return {
            "parameters": self.parameters,
            "reduced_parameters": self.reduction.parameters,
            **{key: found[key] for key in ("layers", "notes")},
        }

    def describe(self, most: int | None = _LISTED_LAYERS) -> str:
        reduction, found = self.reduction, [layer for layer in self.layers if layer.redundant]
        total = sum(layer.width for layer in self.layers)
        redundant = sum(layer.redundant for layer in found)
        summary = (
            f"Found {f'{redundant:,}' if redundant else 'none'} of {count(total, 'channel')} dead, "
            "constant or duplicate."
            if total
            else "No channel could be examined."
        )
        title = f"{one_line(self.name)}: {count(self.parameters, 'parameter')}. {summary}"
        each = None if most is None else _LISTED_CHANNELS
        rows = [(x.name, f"{x.width:,} wide", x.findings(each)) for x in found]
        lines = [title, *_table(rows, most), *_reasons(self.layers), *reduction.notes]
        if reduction.removed:
            lines.append(
                f"reduce removes {reduction.removed:,} of them, which leaves "
                f"{count(reduction.parameters, 'parameter')}."
            )
        return qualified("\n".join(lines), reduction.scope)

    def __str__(self) -> str:
        return self.describe()

    __repr__ = __str__


def _table(rows: Sequence[tuple[str, str, str]], most: int | None) -> Iterator[str]:
    shown = [(one_line(name), *rest) for name, *rest in rows[:most]]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in shown)
    if len(shown) < len(rows):
        yield f"  and {count(len(rows) - len(shown), 'more layer')}"


def _reasons(layers: Sequence[LayerChannels]) -> Iterator[str]:
    for reason in dict.fromkeys(layer.stays for layer in layers if layer.stays):
        own = [layer for layer in layers if layer.stays == reason]
        left = sum(layer.redundant - layer.removed for layer in own)
        yield f"Left {left:,} in {listed([layer.name for layer in own], 3)}: {reason}."
