"""`netident compare`."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from cyclopts import Parameter

from netident.arrays import DEFAULT_SEED
from netident.checkpoints import (
    CheckpointComparison,
    Grouping,
    Outcome,
    compare_checkpoints,
    group_files,
)
from netident.checkpoints.pair import blame_header, in_proof_order, tie_to_files
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Plot, ReadOptions, parse_box
from netident.cli.report import Exit, Report, show_progress
from netident.comparison import Comparison, Proof, Verdict, compare
from netident.comparison.deciding import DEFAULT_TIMEOUT, describe_proof
from netident.errors import InputError
from netident.files import check_destination
from netident.formats import list_blocks, open_tensors
from netident.plots import check_plot_path
from netident.plots import plot as draw

_EXITS = {
    Verdict.EQUIVALENT: Exit.SUCCESS,
    Verdict.DIFFERENT: Exit.DIFFERENT,
    Verdict.UNDECIDED: Exit.UNDECIDED,
}


def run(
    *models: Path,
    box: BoxOption = None,
    atol: float | None = None,
    exact: Annotated[bool, Parameter(negative="")] = False,
    timeout: float = DEFAULT_TIMEOUT,
    proof: Path | None = None,
    replay: Path | None = None,
    plot: Plot = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Prove two models equivalent, or find an input where they differ.

    Two large checkpoints are compared block by block. Three or more models are grouped by function.

    Args:
        models: Two or more model files.
        atol: The gap that counts as a difference. Without --box, times max(1, largest input).
        exact: Take the stored weights as exact, so that rounding is a difference too.
        timeout: Seconds to search for, for each pair of networks.
        proof: If the models are equivalent, save the proof to this file.
        replay: Check this saved proof against the two models, and search for nothing.
        seed: For the search.
    """
    if len(models) < 2:
        raise InputError("Name at least two model files to compare.")
    for_pairs = {"box": box, "atol": atol, "proof": proof, "plot": plot}
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed}
    if len(models) > 2:
        _refuse({**for_pairs, "replay": replay}, "when more than two files are grouped")
        return _run_spread(partial(group_files, models, read=read.load, **options), scheduler)
    if replay is not None:
        _refuse(for_pairs, "with --replay, which checks what the proof claims")
        return _replay(Proof.load(replay), models[0], models[1], read, exact, timeout)

    check_plot_path(plot)
    if proof is not None and check_destination(proof).resolve() in map(Path.resolve, models):
        raise InputError(f"Saving the proof to {proof} would overwrite a model. Name another file.")
    try:
        a, b = map(read.load, models)
    except InputError:
        if read.layers is not None or not _are_checkpoints(models):
            raise
        _refuse(for_pairs, "on whole checkpoints. Pick one block with --layers")
        job = partial(compare_checkpoints, *models, activation=read.activation, **options)
        return _run_spread(job, scheduler)
    region = parse_box(box, a.n_inputs)
    with show_progress() as progress:
        comparison = compare(a, b, box=region, atol=atol, progress=progress, **options)
    if not read.raw:
        comparison = blame_header(comparison, models)
    return _report_pair(comparison, models, proof, plot)


def _refuse(options: Mapping[str, object], when: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} cannot be used {when}.")


def _are_checkpoints(paths: tuple[Path, ...]) -> bool:
    """Whether both hold feed-forward blocks, and one holds more than a single block."""
    try:
        blocks = [list_blocks(path) for path in paths]
    except InputError:
        return False
    return all(blocks) and any(
        _count_tensors(path) > len(own[0].tensors) for path, own in zip(paths, blocks, strict=True)
    )


def _count_tensors(path: Path) -> int:
    with open_tensors(path) as tensors:
        return len(tensors)


def _report_pair(
    comparison: Comparison, models: tuple[Path, ...], proof: Path | None, plot: Path | None
) -> Report:
    lines = [str(comparison)]
    if proof is not None and comparison.proof is not None:
        tie_to_files(comparison.proof, *models).save(proof)
        lines.append(f"Wrote {proof}.")
    elif proof is not None:
        lines.append(f"There is no proof, so {proof} was not written.")
    if plot is not None:
        draw(comparison, plot)
    data = {
        **Outcome.of(comparison).as_dict(),
        "weight_difference": comparison.weight_difference,
        "proof": proof if comparison.proof else None,
    }
    return Report("\n".join(lines), data, _EXITS[comparison.verdict])


def _run_spread(
    job: Callable[..., CheckpointComparison | Grouping], scheduler: str | None
) -> Report:
    with connect(scheduler) as executor, show_progress() as progress:
        result = job(executor=executor, progress=progress)
    data = {"verdict": result.verdict, **asdict(result)}
    if isinstance(result, CheckpointComparison):
        data |= {"exact": result.exact, "message": result.message}
    return Report(str(result), data, _EXITS[result.verdict])


def _replay(
    proof: Proof, a: Path, b: Path, read: ReadOptions, exact: bool, timeout: float
) -> Report:
    first, second = map(read.load, in_proof_order(proof, a, b))
    bound = proof.check(first, second, timeout=timeout)
    if bound is None or (exact and bound > 0):
        message = (
            f"UNDECIDED: the proof does not show these networks to be {'exactly ' * exact}"
            "equivalent. Read them with the options that it was made with, or compare them afresh."
        )
        return Report(message, {"verdict": Verdict.UNDECIDED, "message": message}, Exit.UNDECIDED)
    message = describe_proof(first, second, bound, proof.atol, on_box=proof.box is not None)
    lines = [message, f"Checked the proof: {proof}."]
    if proof.box is not None:
        ranges = [f"{low!r}:{high!r}" for low, high in np.transpose(proof.box).tolist()]
        lines.append(f"Box: {ranges[0] if len(set(ranges)) == 1 else ','.join(ranges)}")
    data = {"verdict": Verdict.EQUIVALENT, "message": message, "exact": bound == 0, "bound": bound}
    return Report("\n".join(lines), {**data, "box": proof.box})
