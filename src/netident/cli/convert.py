"""`netident convert`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.cli.options import Dtype, ReadOptions, check_output
from netident.cli.report import Report
from netident.formats import save


def run(
    model: Path,
    output: Annotated[Path, Parameter(alias="-o")],
    *,
    dtype: Dtype = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Write a model in another format, with each run of affine steps as one layer.

    Args:
        model: An ONNX, Keras, safetensors, PyTorch, npz or .nnet file.
        output: The .onnx, .safetensors, .npz or .nnet file to write.
    """
    check_output(model, output)
    network = read.load(model)
    save(network, output, dtype=dtype)
    data = {
        "output": output,
        "layout": network.layout,
        "activations": [layer.activation.spec for layer in network.layers],
        "head": network.head,
        "parameters": network.n_parameters,
    }
    return Report(f"Wrote {output}: {network}, {network.n_parameters:,} parameters.", data)
