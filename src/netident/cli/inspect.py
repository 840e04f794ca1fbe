"""`netident inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from netident.cli.options import Example, Plot, ReadOptions
from netident.cli.report import Report, show_progress
from netident.cli.subjects import open_subject, whole_data
from netident.cli.writing import Writer
from netident.rewriting.shrinking.routes import inspect
from netident.structure import Inspection
from netident.structure.steps import as_record


def run(
    model: Path,
    *,
    example: Example = None,
    near: float = 0.01,
    timeout: float | None = None,
    full: Annotated[bool, Parameter(negative="")] = False,
    plot: Plot = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Say what is redundant in a model, and whether its function determines its weights.

    Args:
        model: A model file, a Hugging Face folder, or a torch module as file.py:name.
        near: In a dense network, list neurons this close to another, relative to their weights.
        timeout: Seconds for the searches: by default 10, or 120 for a whole model.
        full: List every neuron or channel found, not only the first few.
    """
    subject = open_subject(model, example, read)
    with show_progress() as progress:
        result = inspect(subject, near=near, timeout=timeout, progress=progress)
    data = _data(result) if isinstance(result, Inspection) else whole_data(result)
    files = Writer()
    files.plot(plot, result)
    return files.report(result.describe(None) if full else str(result), data)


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
