"""`netident compare`."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from netident import formats
from netident.arrays import DEFAULT_SEED
from netident.cli.cluster import Scheduler, connect
from netident.cli.options import BoxOption, DataOptions, Plot, ReadOptions, parse_box
from netident.cli.protection import Writes
from netident.cli.replay import Asked, load_proof, replay_proof
from netident.cli.report import Exit, Report, show_progress
from netident.cli.sources import open_models
from netident.cli.writing import Writer
from netident.comparison import Comparison, Verdict
from netident.comparison.classes import ClassRule
from netident.comparison.dense.deciding import DEFAULT_TIMEOUT, check_options, check_rule
from netident.comparison.weights import CheckpointComparison
from netident.errors import InputError
from netident.formats.examples import as_numpy, mapped, read_example, save_example
from netident.routing import group_files
from netident.routing.files import in_proof_order, tie_to_files
from netident.routing.routes import AnyComparison, ModelPair, check_question
from netident.routing.sides import Side
from netident.routing.summary import ComparisonSummary

_EXITS = {
    Verdict.EQUIVALENT: Exit.SUCCESS,
    Verdict.DIFFERENT: Exit.DIFFERENT,
    Verdict.UNDECIDED: Exit.UNDECIDED,
}


def run(
    *models: Path,
    example: Path | None = None,
    data: Path | None = None,
    box: BoxOption = None,
    atol: float | None = None,
    exact: Annotated[bool, Parameter(negative="")] = False,
    same_class: Annotated[bool, Parameter(negative="")] = False,
    margin: float | None = None,
    confidence: float | None = None,
    lowest: Annotated[bool, Parameter(negative="")] = False,
    timeout: float | None = None,
    proof: Annotated[Path | None, Writes.PROOF] = None,
    replay: Path | None = None,
    witness: Annotated[Path | None, Writes.WITNESS] = None,
    plot: Plot = None,
    seed: int = DEFAULT_SEED,
    device: str | None = None,
    scheduler: Scheduler = None,
    read: ReadOptions = ReadOptions(),
    rows: DataOptions = DataOptions(),
) -> Report:
    """Show that two models are the same function, or find an input where they differ.

    Weights without a graph are compared tensor by tensor. Three or more models are grouped by
    function.

    Args:
        models: Two or more: model files, Hugging Face folders, or torch modules as file.py:name.
        example: An input that gives shapes and types, as .npy, or by input name as .npz,
            .safetensors, .pt or .json. Files and folders need none.
        data: Ask about these inputs only: the rows of a .npz or .npy file, or of a table. Each
            model runs as it would be deployed.
        atol: The gap that counts as a difference. Without --box or --data, it is multiplied by
            max(1, largest input).
        exact: Take the stored weights as exact, so that rounding is a difference too.
        same_class: With --data or --box: ask whether the top class agrees.
        margin: Ask that only where A's best score leads the next by this much.
        confidence: Ask that only where A gives its class at least this probability.
        lowest: The class is the one with the lowest score.
        timeout: Seconds to search for, for each pair of models: by default 30. With --data there
            is no limit by default.
        proof: If the models are equivalent, save the proof to this file.
        replay: Check this saved proof against the two models, and search for nothing. Repeat
            the options that it was made with.
        witness: If the models differ, save the input that shows it to this .npz or .npy file.
        seed: For the search.
        device: For whole models: a torch device, such as cuda, for the large products.
    """
    if len(models) < 2:
        raise InputError("Name at least two model files to compare.")
    rule = ClassRule.of(same_class, margin, confidence, lowest)
    check_question(data, box, rule, rows.batch, rows.skip_padding or bool(rows.only))
    check_options(atol, exact, timeout or 0)
    check_rule(None if data else rule, box, atol, exact)
    if data is None:
        _refuse(
            {"ignore": rows.ignore, "decimal": rows.decimal, "header": rows.header},
            "without --data",
        )
    else:
        _refuse({"proof": proof, "replay": replay, "device": device}, "with --data")
    limit, timeout = timeout, DEFAULT_TIMEOUT if timeout is None else timeout
    outputs = {"proof": proof, "witness": witness, "plot": plot}
    options: dict[str, Any] = {"exact": exact, "timeout": timeout, "rng": seed, "device": device}
    given = None if example is None else read_example(example)
    sources = zip(open_models(models), models, strict=True)
    sides = [Side.of(source, read.load, str(path)) for source, path in sources]
    if len(sides) > 2:
        for_pairs = {"data": data, "box": box, "atol": atol, "replay": replay, **outputs}
        _refuse(for_pairs, "when more than two files are grouped")
        reader = formats.load if read == ReadOptions() else read.load
        with connect(scheduler) as executor, show_progress() as progress:
            groups = group_files(
                sides, example=given, read=reader, executor=executor, progress=progress, **options
            )
        found = {"verdict": groups.verdict, **asdict(groups)}
        return Report(str(groups), found, _EXITS[groups.verdict])

    paired = partial(
        ModelPair,
        example=given,
        dense_only=any(x is not None for x in (box, read.layers, read.until)),
        vouched=read.activation is not None,
    )
    if replay is not None:
        _refuse(outputs, "with --replay")
        saved = load_proof(replay)
        pair = paired(in_proof_order(saved, *sides))
        with connect(scheduler if box else None) as executor:
            return replay_proof(
                saved, pair, Asked(box, atol, exact, rule), timeout, device, executor
            )
    pair = paired((sides[0], sides[1]))
    if data is not None:
        asked: dict[str, Any] = {"atol": atol, "exact": exact, "rule": rule}
        asked |= {"batch": rows.batch, "skip_padding": rows.skip_padding, "only": rows.only or ()}
        with show_progress() as progress:
            on_rows = pair.compare_on_data(rows.of(data), timeout=limit, progress=progress, **asked)
        return _report(on_rows, pair, **outputs)
    region = None if pair.networks is None else parse_box(box, pair.networks[0].n_inputs)
    if pair.networks is None and pair.lacks_a_graph:
        _refuse({"atol": atol, **outputs}, "on weights without a graph. Pick a block with --layers")
    with (
        connect(None if pair.networks and not box else scheduler) as executor,
        show_progress() as progress,
    ):
        result = pair.compare(
            diff_timeout=limit,
            box=region,
            atol=atol,
            rule=rule,
            executor=executor,
            progress=progress,
            **options,
        )
    return _report(result, pair, **outputs)


def _refuse(options: Mapping[str, object], when: str) -> None:
    if given := [f"--{name}" for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} cannot be used {when}.")


def _report(
    result: AnyComparison,
    pair: ModelPair,
    proof: Path | None,
    witness: Path | None,
    plot: Path | None,
) -> Report:
    lines, files = [str(result)], Writer()
    if not isinstance(result, CheckpointComparison):
        if result.proof is not None and proof is not None:
            files.file(proof, tie_to_files(result.proof, *pair.sides).save)
        if result.witness is not None:
            files.file(witness, partial(save_example, result.witness))
        files.plot(plot, result)
    elif plot is not None:
        lines.append(f"Neither model was run, so {plot} was not written.")
    for name, path in (("proof", proof), ("witness", witness)):
        if path is not None and getattr(result, name, None) is None:
            lines.append(f"There is no {name}, so {path} was not written.")
    if isinstance(result, CheckpointComparison):
        return Report("\n".join(lines), result.as_dict(), _EXITS[result.verdict])
    if isinstance(result, Comparison):
        data = {
            **ComparisonSummary.of(result).as_dict(),
            "weight_difference": result.weight_difference,
        }
    else:
        data = {**result.as_dict(), "scope": result.scope}
    data |= {
        "witness": mapped(lambda _, array: _as_numbers(array), result.witness),
        "witness_file": witness if witness in files.written else None,
        "proof": proof if proof in files.written else None,
    }
    return files.report("\n".join(lines), data, _EXITS[result.verdict])


def _as_numbers(array: Any) -> Any:
    array = as_numpy(array)
    return array if array.dtype.kind in "biuf" else array.astype(float)
