"""`netident convert`."""

from pathlib import Path

from netident.cli.options import Dtype, Output, ReadOptions, check_casts
from netident.cli.report import Report
from netident.cli.writing import check_dtype
from netident.errors import InputError
from netident.formats import save


def run(
    model: Path,
    *,
    output: Output = None,
    dtype: Dtype = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Write a model in another format, with each run of affine steps as one layer.

    Args:
        model: An ONNX, Keras, safetensors, PyTorch, npz or .nnet file.
        output: The .onnx, .safetensors, .npz or .nnet file to write.
    """
    if output is None:
        raise InputError("Name the file to write after -o, as in: convert MODEL -o model.onnx")
    network = read.load(model)
    check_casts(network)
    check_dtype(network, dtype)
    save(network, output, dtype=dtype)
    data = {
        "output": output,
        "layout": network.layout,
        "activations": [layer.activation.spec for layer in network.layers],
        "head": network.head,
        "parameters": network.n_parameters,
    }
    text = f"Wrote {output}: {network}, {network.n_parameters:,} parameters."
    if network.cast is not None:
        text += f"\nLeft out: the original's rounding of computed values to {network.cast.name}."
    return Report(text, data)
