"""Options that several commands share."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

from netident import formats
from netident.cli.protection import Writes
from netident.cli.report import note_scope
from netident.display import one_line
from netident.errors import InputError
from netident.files import PathLike
from netident.network import Box, Layer, Network, as_box

if TYPE_CHECKING:
    from netident.formats.data import DataFile

Dtype = Annotated[
    Literal["float32", "float64"] | None,
    Parameter(help="Type of the numbers written. By default no weight loses precision."),
]
Output = Annotated[Path | None, Writes.MODEL, Parameter(alias="-o")]
OwnOutput = Annotated[Path | None, Writes.REWRITTEN, Parameter(alias="-o")]
Example = Annotated[
    Path | None,
    Parameter(
        help="An input that gives shapes and types, as .npy, or by input name as .npz, "
        ".safetensors, .pt or .json. Files and folders need none."
    ),
]
OtherOutput = Annotated[Path | None, Writes.MODEL]
Plot = Annotated[
    Path | None, Writes.PLOT, Parameter(help="Draw the result into this .png, .svg or .pdf file.")
]
BoxOption = Annotated[
    str | None,
    Parameter(
        help="Input ranges: LOW:HIGH for all, one per input with commas between, "
        "or a VNN-LIB file.",
        allow_leading_hyphen=True,
    ),
]


@Parameter(name="*", group="Reading models")
@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read model files. Each option concerns one kind of file only.

    Attributes:
        activation: For files of weights only: the activation, or one per layer with commas between.
        layers: For files of weights only: a block's name, or layer names with commas between.
        raw: For .nnet: leave out the header's clipping and normalisation.
        until: For ONNX and Keras: the tensor, node or layer to take as the output.
    """

    activation: str | None = None
    layers: str | None = None
    raw: Annotated[bool, Parameter(negative="")] = False
    until: str | None = None

    def load(self, path: PathLike) -> Network:
        network = formats.load(
            path,
            activation=self.activation,
            layers=self.layers,
            raw=self.raw,
            until=self.until,
            progress=lambda line: print(one_line(line), file=sys.stderr),
        )
        note_scope(network.scope)
        return network


@Parameter(name="*", group="Reading --data")
@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """
    Attributes:
        ignore: A column or an array that is no input, such as the labels. It can be repeated.
        decimal: The decimal mark of a text file, where its numbers leave that open.
        header: Whether a text file has column names, where those look like numbers.
    """

    ignore: Annotated[list[str] | None, Parameter(negative="", allow_leading_hyphen=True)] = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None

    def of(self, path: Path) -> "DataFile":
        from netident.formats.data import DataFile

        return DataFile(path, self.ignore or (), self.decimal, self.header)


@Parameter(name="*", group="Reading --data")
@dataclass(frozen=True, kw_only=True)
class DataOptions(TableOptions):
    """
    Attributes:
        batch: The rows of each call. By default one where it changes the results, as it does
            with dynamic quantisation.
        skip_padding: Leave out the positions at which attention_mask is zero.
        only: An output to compare, where others do not matter. It can be repeated.
    """

    batch: int | None = None
    skip_padding: Annotated[bool, Parameter(negative="")] = False
    only: Annotated[list[str] | None, Parameter(negative="")] = None


def check_casts(network: Network) -> None:
    """Our files hold no narrowing casts, so refuse a model whose casts do more than round."""
    if network.cast is None:
        return
    from netident.comparison import Verdict, compare

    layers = (Layer(x.name, x.weights, x.bias, x.activation, x.rounding) for x in network.layers)
    found = compare(network, replace(network, layers=tuple(layers)), timeout=0)
    if found.verdict is not Verdict.EQUIVALENT:
        raise InputError(
            f"The model casts computed values to {network.cast.name}, which may do more than round "
            "them: they cancel, underflow or overflow. A file without those casts could be another "
            "function. Remove them from the model first."
        )


def parse_box(text: str | None, n_inputs: int) -> Box | None:
    """Read `0:1` (or `0,1`), `0:1,-2:2` with a range per input, or the name of a VNN-LIB file."""
    if text is None:
        return None
    if text.lower().endswith((".vnnlib", ".smt2")) or (len(text) < 256 and Path(text).is_file()):
        return formats.read_vnnlib(text, n_inputs)
    ranges = [part.split(":") for part in text.split(",")] if ":" in text else [text.split(",")]
    try:
        low, high = zip(*((float(low), float(high)) for low, high in ranges), strict=True)
    except ValueError as error:
        raise InputError(
            f"Cannot read the box {text[:80]!r}. Write LOW:HIGH, one such range per input with "
            "commas between, or the name of a VNN-LIB file."
        ) from error
    if len(ranges) not in (1, n_inputs):
        raise InputError(f"The box has {len(ranges)} ranges, but the model has {n_inputs} inputs.")
    return as_box((low, high), n_inputs)
