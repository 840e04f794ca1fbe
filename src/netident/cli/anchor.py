"""`netident anchor`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from netident.cli.options import Dtype, Output, ReadOptions
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer, check_format_like
from netident.errors import InputError
from netident.graph import anchor, anchor_clone_free
from netident.network import Network, Port

_SYNTAX = "Write POSITION=VALUE, with inputs counted from 0, as in: 0=1.5 3=-2"


def run(
    model: Path,
    *values: str,
    output: Output = None,
    search: int | None = None,
    drop_constant_outputs: Annotated[bool, Parameter(negative="")] = False,
    timeout: float | None = None,
    dtype: Dtype = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Fix inputs of a model and remove the neurons that become constant.

    The new model takes the other inputs, in their old order, as one row per sample.

    Args:
        model: An ONNX, Keras, safetensors, PyTorch, npz or .nnet file.
        values: POSITION=VALUE for each input to fix, counted from 0, as in 0=1.5 3=-2.
        output: The .onnx, .safetensors, .npz or .nnet file to write. Without it, only report.
        search: In place of values: find a value of this input that creates no clones.
            If none is found, nothing is written and the exit code is 3.
        drop_constant_outputs: Remove outputs that become constant, which moves the later ones.
        timeout: With --search: try no more values after this many seconds.
    """
    if bool(values) == (search is not None):
        raise InputError(f"Give either values or --search POSITION. {_SYNTAX}")
    fixed = _parse(values)
    network, keep = read.load(model), not drop_constant_outputs
    check_format_like(output, network)
    with show_progress() as progress:
        if search is None:
            result = anchor(network, fixed, keep_outputs=keep)
        else:
            result = anchor_clone_free(
                network, search, keep_outputs=keep, timeout=timeout, progress=progress
            )
    lines, failed = [str(result)], search is not None and not result.clone_free
    if failed:
        output = None
        lines.append("Every value tried created clones, so nothing was written.")
        lines += ["Time ran out before all were tried. Raise --timeout."] * result.timed_out
    files = Writer()
    output = files.network(output, _with_ports_of(network, result.network), dtype)
    data = {
        "output": output,
        "layout": result.network.layout,
        "values": result.values,
        "removed": result.removed,
        "outputs": result.outputs,
        "constant_outputs": result.constant_outputs,
        "clones": result.clones,
        "timed_out": result.timed_out,
    }
    return files.report("\n".join(lines), data, Exit.UNDECIDED if failed else Exit.SUCCESS)


def _with_ports_of(original: Network, anchored: Network) -> Network:
    """Keep the output tensors and the input's type. The inputs that are left form one row."""
    signature = original.signature
    if signature is None or anchored.n_outputs != original.n_outputs:
        return anchored
    first = signature.inputs[0]
    batch = first.shape[0] if len(first.shape) > 1 else 1
    row = Port(first.name, (batch, anchored.n_inputs), first.dtype)
    return replace(anchored, signature=replace(signature, inputs=(row,)))


def _parse(values: tuple[str, ...]) -> dict[object, float]:
    fixed: dict[object, float] = {}
    for text in (part for value in values for part in value.split(",") if part.strip()):
        name, _, number = text.partition("=")
        try:
            position, value = int(name.strip().removeprefix("x[").removesuffix("]")), float(number)
        except ValueError:
            raise InputError(f"Cannot read {text[:80]!r}. {_SYNTAX}") from None
        if position in fixed:
            raise InputError(f"Input {position} is given twice.")
        fixed[position] = value
    return fixed
