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
from netident.checkpoints.weights import are_whole_checkpoints
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, Plot, ReadOptions, parse_box
from netident.cli.protection import Writes
from netident.cli.report import Exit, Report, show_progress
from netident.cli.writing import Writer
from netident.comparison import Comparison, Proof, Verdict, compare
from netident.comparison.deciding import DEFAULT_TIMEOUT, check_options, over_box
from netident.comparison.wording import describe_proof
from netident.errors import InputError
from netident.network import Box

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
    proof: Annotated[Path | None, Writes.PROOF] = None,
    replay: Path | None = None,
    plot: Plot = None,
    seed: int = DEFAULT_SEED,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
) -> Report:
    """Prove two models equivalent, or find an input where they differ.

    Two whole checkpoints are compared tensor by tensor, and block by block. Three or more models
    are grouped by function.

    Args:
        models: Two or more model files.
        atol: The gap that counts as a difference. Without --box, times max(1, largest input).
        exact: Take the stored weights as exact, so that rounding is a difference too.
        timeout: Seconds to search for, for each pair of networks.
        proof: If the models are equivalent, save the proof to this file.
        replay: Check this saved proof against the two models, and search for nothing. Repeat
            the --box and --atol that it was made with.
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
        _refuse({"proof": proof, "plot": plot}, "with --replay")
        return _replay(Proof.load(replay), models, read, box, atol, exact, timeout)

    if read.layers is None and are_whole_checkpoints(*models, activation=read.activation):
        _refuse(for_pairs, "on whole checkpoints. Pick one block with --layers")
        return _run_spread(partial(compare_checkpoints, *models), scheduler)
    a, b = map(read.load, models)
    region = parse_box(box, a.n_inputs)
    with show_progress() as progress:
        comparison = compare(a, b, box=region, atol=atol, progress=progress, **options)
    if not read.raw:
        comparison = blame_header(comparison, models)
    return _report_pair(comparison, models, proof, plot)


def _refuse(options: Mapping[str, object], when: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} cannot be used {when}.")


def _report_pair(
    comparison: Comparison, models: tuple[Path, ...], proof: Path | None, plot: Path | None
) -> Report:
    lines, files = [str(comparison)], Writer()
    if comparison.proof is None and proof is not None:
        lines.append(f"There is no proof, so {proof} was not written.")
    elif comparison.proof is not None and proof is not None:
        files.file(proof, tie_to_files(comparison.proof, *models).save)
    files.plot(plot, comparison)
    data = {
        **Outcome.of(comparison).as_dict(),
        "weight_difference": comparison.weight_difference,
        "proof": proof if proof in files.written else None,
    }
    return files.report("\n".join(lines), data, _EXITS[comparison.verdict])


def _run_spread(
    job: Callable[..., CheckpointComparison | Grouping], scheduler: str | None
) -> Report:
    with connect(scheduler) as executor, show_progress() as progress:
        result = job(executor=executor, progress=progress)
    data = {"verdict": result.verdict, **asdict(result)}
    if isinstance(result, CheckpointComparison):
        data = result.as_dict()
    return Report(str(result), data, _EXITS[result.verdict])


def _replay(
    proof: Proof,
    models: tuple[Path, ...],
    read: ReadOptions,
    box: str | None,
    atol: float | None,
    exact: bool,
    timeout: float,
) -> Report:
    check_options(atol, exact, timeout)
    a, b = map(read.load, in_proof_order(proof, *models))
    region = parse_box(box, a.n_inputs)
    _check_claim(proof, region, atol)
    found = proof.judge(a, b, region, timeout)
    bound, by_solver = (None, False) if found is None else (found.bound, found.by_solver)
    if bound is not None and proof.box is None:
        bound = over_box(bound, region)
    if bound is None or (exact and bound > 0) or (atol is not None and bound > atol):
        how = f"{'exactly ' * exact}equivalent" if atol is None else f"within {atol:g}"
        message = (
            f"UNDECIDED: the proof does not show these networks to be {how}. "
            "Give the options that it was made with, or compare them afresh."
        )
        return Report(message, {"verdict": Verdict.UNDECIDED, "message": message}, Exit.UNDECIDED)
    message = describe_proof(a, b, bound, atol, region is not None, by_solver)
    data = {"verdict": Verdict.EQUIVALENT, "message": message, "exact": bound == 0, "bound": bound}
    return Report(f"{message}\nChecked the proof: {proof}.", {**data, "box": region})


def _check_claim(proof: Proof, box: Box | None, atol: float | None) -> None:
    """The user asks the question. A proof file must not win exit code 0 by asking an easier one."""
    if proof.box is None:
        is_covered, flags = True, ""
    else:
        ranges = [f"{low!r}:{high!r}" for low, high in np.transpose(proof.box).tolist()]
        flags = f" --box={ranges[0] if len(set(ranges)) == 1 else ','.join(ranges)}"
        is_covered = box is not None and (
            len(box.low) == len(ranges) and np.array_equal(proof.box.clip(np.array(box)), box)
        )
    if proof.atol is not None and (atol is None or not is_covered):
        raise InputError(
            f"This proof claims less than was asked. If its claim is enough, repeat it: "
            f"--atol {proof.atol!r}{flags}"
        )
