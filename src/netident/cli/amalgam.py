"""`netident amalgam`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.cli.options import Dtype, Output, Plot, ReadOptions
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer, check_format
from netident.errors import InputError
from netident.formats.tracing.tracer import unique_names
from netident.graph import amalgam
from netident.network import Network, Port, Signature


def run(
    *models: Path,
    output: Output = None,
    logits: Annotated[bool, Parameter(negative="")] = False,
    timeout: float | None = None,
    dtype: Dtype = None,
    plot: Plot = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Run several models as one, with their identical neurons computed once.

    The new model gives the outputs of each model in turn, as for two heads on one frozen
    backbone. Neurons are identical when their activation, bias and incoming weights are exactly
    equal, in any order. No weights are averaged: to prepare models for that, use align.

    Args:
        models: Two or more model files that take the same inputs.
        output: The .onnx, .safetensors or .npz file to write. Without it, only report.
        logits: Leave out each model's final softmax, which an amalgam cannot keep.
        timeout: After this many seconds, join the remaining layers as they are, and exit with 3.
    """
    if len(models) < 2:
        raise InputError("Name two or more models to join, and the file to write after -o.")
    networks = [read.load(path) for path in models]
    check_format(output, (layer.activation for network in networks for layer in network.layers))
    parts = (replace(network, head=None) if logits else network for network in networks)
    with show_progress() as progress:
        result = amalgam(parts, timeout=timeout, progress=progress)
    lines = [str(result)]
    for path, columns in zip(models, result.columns, strict=True):
        lines.append(f"{path}: outputs {columns.start} to {columns.stop - 1}")
    files, joined = Writer(), replace(result.network, signature=_signature(models, networks))
    output = files.network(output, joined, dtype, ", rounded to float32" * (dtype == "float32"))
    files.plot(plot, result)
    data = {
        "output": output,
        "layout": result.network.layout,
        "neurons_before": result.neurons_before,
        "neurons_after": result.neurons_after,
        "bound": result.bound,
        "timed_out": result.timed_out,
        "models": [
            {"path": path, "outputs": [columns.start, columns.stop], "embedding": embedding}
            for path, columns, embedding in zip(
                models, result.columns, result.embeddings, strict=True
            )
        ],
    }
    return files.report(
        "\n".join(lines), data, Exit.UNDECIDED if result.timed_out else Exit.SUCCESS
    )


def _signature(paths: Sequence[Path], networks: Sequence[Network]) -> Signature | None:
    """The input tensors, if the models agree on them, and each output under its file's name."""
    signatures = [network.signature for network in networks if network.signature]
    layouts = {tuple(map(_layout, signature.inputs)) for signature in signatures}
    if len(signatures) < len(networks) or len(layouts) > 1:
        return None
    stems = unique_names([path.stem for path in paths])
    outputs = (
        replace(port, name=f"{stem}.{'logits' if network.head else port.name}")
        for stem, network, signature in zip(stems, networks, signatures, strict=True)
        for port in signature.outputs
    )
    return Signature(signatures[0].inputs, tuple(outputs))


def _layout(port: Port) -> tuple[object, ...]:
    return port.dtype, *(size if isinstance(size, int) else None for size in port.shape)
