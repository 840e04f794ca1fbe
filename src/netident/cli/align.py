"""`netident align`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.alignment.assignment import Moves
from netident.cli.options import Dtype, OwnOutput, Plot, ReadOptions, TableOptions
from netident.cli.report import Exit, Report, show_progress
from netident.cli.sources import open_models
from netident.cli.writing import Writer, check_format_like
from netident.comparison import Verdict
from netident.formats.data import open_data
from netident.formats.examples import read_example
from netident.rewriting.aligning import DenseAlignment
from netident.rewriting.aligning.options import AlignOptions
from netident.rewriting.aligning.routes import Aligner
from netident.routing.sides import Side


def run(
    a: Path,
    b: Path,
    *,
    output: OwnOutput = None,
    example: Path | None = None,
    data: Path | None = None,
    flip: bool = True,
    rescale: bool = True,
    pad: Annotated[bool, Parameter(negative="")] = False,
    rearrange: bool = True,
    timeout: float | None = None,
    dtype: Dtype = None,
    plot: Plot = None,
    read: ReadOptions = ReadOptions(),
    rows: TableOptions = TableOptions(),
) -> Report:
    """Say how B is related to A, and rearrange it to sit closest, with its function unchanged.

    Args:
        a: The model to align to: a file, a Hugging Face folder, or a torch module as file.py:name.
        b: The model to rearrange.
        output: Write the rearranged B here, in its own format: a file like B, a new folder, or for
            a module its state dict. A dense network can also be converted to .onnx, .safetensors,
            .npz or .nnet.
        example: An input that gives shapes and types, as .npy, or by input name as .npz,
            .safetensors, .pt or .json. Files and folders need none.
        data: Match channels by their values on these inputs: the rows of a .npz or .npy file, or
            of a table.
        flip: Change signs where that is a symmetry.
        rescale: Move positive factors from one layer to the next where that is a symmetry.
        pad: For dense networks: where B is narrower, add zero neurons so that partners share their
            positions.
        rearrange: Without it, give only the lineage, which is much quicker for large models.
        timeout: Seconds for the lineage and the search, which then give their best. By default
            only the search between unlike whole models has a limit, of 60. The check has none.
    """
    given = None if example is None else read_example(example)
    inputs = None if data is None else open_data(rows.of(data))
    sources = zip(open_models([a, b]), (a, b), strict=True)
    first, second = (Side.of(source, read.load, str(path)) for source, path in sources)
    with show_progress() as progress:
        options = AlignOptions(Moves(flip, rescale), pad, inputs, timeout, progress, rearrange)
        as_network = pad or dtype is not None or read.until is not None
        aligner = Aligner((first, second), options, given, read.activation, read.layers, as_network)
        if output is not None:
            aligner.check_destination(output)
        if aligner.networks is not None:
            check_format_like(output, aligner.networks[1])
        result = aligner.run()
        text = str(result)
    files = Writer()
    if isinstance(result, DenseAlignment) and result.model is result.network:
        output = files.network(output, result.network, dtype)
    elif not files.file(output, result.save):
        output = None
    files.plot(plot, result)
    is_unproved = result.check is not None and result.check.verdict is not Verdict.EQUIVALENT
    exit = Exit.UNDECIDED if is_unproved else Exit.SUCCESS
    return files.report(text, result.as_dict() | {"output": output}, exit)
