"""`netident inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from netident.cli.options import Plot, ReadOptions
from netident.cli.report import Report
from netident.cli.writing import Writer
from netident.structure import Inspection, inspect
from netident.structure.steps import as_record


def run(
    model: Path,
    *,
    near: float = 0.01,
    timeout: float = 10.0,
    full: Annotated[bool, Parameter(negative="")] = False,
    plot: Plot = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Say what is redundant in a model, and whether its function determines its weights.

    Args:
        model: An ONNX, Keras, safetensors, PyTorch, npz or .nnet file.
        near: List neurons this close to another, relative to the length of their weights.
        timeout: Seconds for the subset-sum searches.
        full: List every neuron found, not only the first few.
    """
    result = inspect(read.load(model), near=near, timeout=timeout)
    files = Writer()
    files.plot(plot, result)
    return files.report(result.describe(None) if full else str(result), _data(result))


def _data(result: Inspection) -> dict[str, Any]:
    network, symmetries, reduced = result.network, result.symmetries, result.reduced_identifiability
    return {
        "layout": network.layout,
        "layers": [
            {
                "name": x.name,
                "width": x.width,
                "activation": x.activation.spec,
                "reads": [*x.weights],
            }
            for x in network.layers
        ],
        "head": network.head,
        "precision": network.precision.name,
        "constant": list(map(str, result.constant)),
        "dead": list(map(str, result.dead)),
        "clones": [as_record(clone) | {"kind": clone.kind} for clone in result.clones],
        "near_clones": list(map(as_record, result.near_clones)),
        "symmetries": asdict(symmetries) | {"log10_order": symmetries.log10_order},
        "parameters": network.n_parameters,
        "free_parameters": result.free_parameters,
        "conditions": list(map(asdict, result.conditions)),
        "identifiability": asdict(result.identifiability),
        "reduced_layout": result.reduction.network.layout,
        "reduced_minimal": result.reduction.minimal,
        "reduced_identifiability": None if reduced is None else asdict(reduced),
    }
