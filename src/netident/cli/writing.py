"""Writing a command's files, so that one that fails loses neither the result nor the report."""

import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from netident import formats, plots
from netident.activations import IDENTITY, Activation, get_activation
from netident.cli.report import Exit, Report
from netident.display import Drawable
from netident.errors import InputError
from netident.files import unused_name
from netident.network import FLOAT32, Network
from netident.network.gated import GatedBlock

_TOLERATED = 1e-3
"""A share of an output's size. float16 would round the output itself by about as much."""


def check_format(
    path: Path | None, activations: Iterable[Activation | str | None], head: str | None = None
) -> None:
    """Refuse, before the work, a format that cannot hold a result with these activations."""
    if path is None or path.suffix.lower() != ".nnet":
        return
    others = set(map(get_activation, filter(None, activations))) - {
        IDENTITY,
        get_activation("relu"),
    }
    if needed := head or min(map(str, others), default=None):
        raise InputError(
            f"A .nnet file holds only a chain of ReLU layers, so {path} cannot hold {needed}. "
            "Write .onnx, .safetensors or .npz instead."
        )


def check_format_like(path: Path | None, network: Network) -> None:
    """`check_format` for a result that is made from `network`."""
    check_format(path, (layer.activation for layer in network.layers), network.head)


def check_dtype(network: Network, dtype: str | None) -> None:
    """Refuse float32 for a network that bends so far from zero that float32 cannot follow it."""
    # A plain float32 model never had a better arithmetic.
    if dtype != "float32" or network.precision == FLOAT32:
        return
    from netident.network.conditioning import float32_loss

    if (loss := float32_loss(network)) > _TOLERATED:
        raise InputError(
            "In float32 this network would cancel large biases against its inputs, and its "
            f"outputs would be off by about {loss:.1e} of their size. Leave out --dtype."
        )


class Writer:
    """Writes files, and adds what became of them to the report.

    Attributes:
        written: The files that were written as asked.
    """

    def __init__(self) -> None:
        self.written: list[Path] = []
        self._lines: list[str] = []
        self._errors: list[str] = []
        self._rescued: list[Path] = []

    def file(self, path: Path | None, write: Callable[[Path], object], note: str = "") -> bool:
        """Call `write(path)` if there is a path, and return whether the file was written."""
        if path is None:
            return False
        try:
            write(path)
        except (InputError, OSError) as error:
            self._errors.append(f"{path} was not written: {error}")
            return False
        self.written.append(path)
        self._lines.append(f"Wrote {path}{note}.")
        return True

    def plot(self, path: Path | None, result: Drawable) -> None:
        self.file(path, partial(plots.plot, result))

    def network(
        self,
        path: Path | None,
        network: Network | GatedBlock,
        dtype: str | None = None,
        note: str = "",
    ) -> Path | None:
        """Write a network, or else keep it under another name. Returns `path` if it was written."""
        if self.file(path, partial(self._save, network, dtype), note):
            return path
        if path is not None:
            self.rescue(path, network)
        return None

    def _save(self, network: Network | GatedBlock, dtype: str | None, path: Path) -> None:
        if isinstance(network, Network):
            check_dtype(network, dtype)
        formats.save(network, path, dtype=dtype)

    def rescue(self, path: Path, network: Network | GatedBlock) -> None:
        """Keep what `path` could not take in a format that holds it exactly."""
        suffix = ".npz" if isinstance(network, Network) else ".onnx"
        for folder in (path.parent, Path(tempfile.gettempdir())):
            other = unused_name(folder / f"{path.stem}{suffix}")
            try:
                formats.save(network, other)
            except (InputError, OSError):
                continue
            self._rescued.append(other)
            self._errors.append(f"The result is kept in {other}.")
            return

    def report(self, text: str, data: Mapping[str, Any], exit: Exit = Exit.SUCCESS) -> Report:
        text = "\n".join([text, *self._lines])
        if not self._errors:
            return Report(text, data, exit)
        failure = {"error": " ".join(self._errors), "kept": self._rescued}
        return Report(text, {**data, **failure}, Exit.ERROR)
