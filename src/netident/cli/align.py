"""`netident align`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.cli.options import Dtype, Plot, ReadOptions, check_output
from netident.cli.report import Report
from netident.comparison import align
from netident.formats import save
from netident.plots import check_plot_path
from netident.plots import plot as draw


def run(
    a: Path,
    b: Path,
    *,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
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
    check_output(a, output)
    check_output(b, output)
    check_plot_path(plot)
    alignment = align(read.load(a), read.load(b), flip=flip, rescale=rescale, pad=pad)
    lines = [str(alignment)]
    if output is not None:
        save(alignment.network, output, dtype=dtype)
        lines.append(f"Wrote {output}.")
    if plot is not None:
        draw(alignment, plot)
    data = {
        "distance": alignment.distance,
        "largest_difference": alignment.largest_difference,
        "matched": alignment.matched,
        "partners": alignment.partners,
        "scales": alignment.scales,
        "output": output,
    }
    return Report("\n".join(lines), data)
