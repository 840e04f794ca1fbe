"""`netident align`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.cli.options import Dtype, Output, Plot, ReadOptions
from netident.cli.report import Report
from netident.cli.writing import Writer, check_format_like
from netident.comparison import align


def run(
    a: Path,
    b: Path,
    *,
    output: Output = None,
    flip: bool = True,
    rescale: bool = True,
    pad: Annotated[bool, Parameter(negative="")] = False,
    dtype: Dtype = None,
    plot: Plot = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Reorder, flip and rescale B's neurons to sit closest to A's, with its function unchanged.

    Args:
        a: The model to align to.
        b: The model to rearrange.
        output: Write the rearranged B to this .onnx, .safetensors, .npz or .nnet file.
        flip: Flip neurons where the activation allows it.
        rescale: Rescale neurons where the activation allows it.
        pad: Where B is narrower, add zero neurons so that partners share their positions.
    """
    reference, network = read.load(a), read.load(b)
    check_format_like(output, network)
    alignment = align(reference, network, flip=flip, rescale=rescale, pad=pad)
    files = Writer()
    output = files.network(output, alignment.network, dtype)
    files.plot(plot, alignment)
    data = {
        "distance": alignment.distance,
        "largest_difference": alignment.largest_difference,
        "matched": alignment.matched,
        "partners": alignment.partners,
        "scales": alignment.scales,
        "output": output,
    }
    return files.report(str(alignment), data)
