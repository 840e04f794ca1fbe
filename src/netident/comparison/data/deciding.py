"""`compare_on_data`: run two models on the user's rows, and judge those rows only."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from netident.arrays import Bools
from netident.comparison.classes import ClassRule
from netident.comparison.data import wording
from netident.comparison.data.attribution import attribute
from netident.comparison.data.predictions import NotProbabilitiesError, find_class_outputs
from netident.comparison.data.result import DataComparison, LayerError
from netident.comparison.data.running import Runner, is_real
from netident.comparison.data.tally import Tally, padded_entries
from netident.comparison.verdict import Verdict
from netident.comparison.whole.ports import pair_outputs
from netident.display import listed
from netident.errors import InputError, MismatchError
from netident.formats.data import Data, Rows, join_rows
from netident.model import Program
from netident.model.program import VIEWS
from netident.parallel import Progress, silent

_ATTRIBUTED_ENTRIES = 1 << 27
"""Held at once for the gradient: 1 GB. Fewer rows are used to stay below a quarter of it."""


def compare_on_data(
    a: Runner,
    b: Runner,
    data: Data,
    *,
    atol: float | None = None,
    rule: ClassRule | None = None,
    batch: int | None = None,
    skip_padding: bool = False,
    only: Sequence[str] = (),
    timeout: float = math.inf,
    progress: Progress = silent,
) -> DataComparison:
    """
    Args:
        batch: The rows of each call, for models that leave that open.
        skip_padding: Leave out the positions at which the attention mask is zero.
        only: The outputs to compare, if not all.
        timeout: Seconds, after which no further batch is started.
    """
    deadline, runners = time.monotonic() + timeout, (a, b)
    if any(x.moved and y.moved and x.source == y.source for x in a.feeds for y in b.feeds):
        raise InputError(
            f"Both models take their channels on another axis than {data.name} has them. "
            "Transpose the data."
        )
    if skip_padding and _padding(runners, data.first) is None:
        raise InputError("--skip-padding needs a model with the input attention_mask.")
    for runner in runners:
        runner.settle_calls(data, batch)
    whole_calls = math.lcm(*(x.rows_per_call or 1 for x in runners))
    size = whole_calls * max(1, min(x.affordable_rows for x in runners) // whole_calls)

    rows = next(data.batches(size))
    outputs = a(rows), b(rows)
    pairs, unpaired, remarks = pair_outputs(*_alike(*outputs))
    is_alone = len(pairs) == 1 and not unpaired
    if only:
        pairs, unpaired = _chosen(pairs, only), []
    first = _paired(pairs, *outputs)

    def add_rows(tally: Tally) -> bool:
        """Whether there was time for all."""
        last_shown = time.monotonic()
        tally.add(rows, *first, _padding(runners, rows))
        for later in islice(data.batches(size), 1, None):
            if time.monotonic() > deadline:
                return False
            if time.monotonic() > last_shown + 1:
                progress(f"Ran {tally.rows:,} rows")
                last_shown = time.monotonic()
            tally.add(later, *_paired(pairs, a(later), b(later)), _padding(runners, later))
        return True

    known_scores: set[tuple[str, int]] = set()
    while True:
        classes = find_class_outputs(runners, first, pairs, rule, known_scores)
        tally = Tally(atol, rule, classes, skip_padding)
        try:
            is_complete = add_rows(tally)
            break
        except NotProbabilitiesError as error:  # Otherwise the order of the rows would matter.
            known_scores.add(error.args[0])

    by_output = tally.gaps_by_output()
    gaps = np.max(list(by_output.values()), axis=0)
    output = max(by_output, key=lambda name: by_output[name].max())
    is_partial = bool(unpaired or (only and not is_alone) or (skip_padding and tally.unpadded))
    verdict, message = wording.judged(tally, float(gaps.max()), is_complete, is_partial, is_alone)
    if unpaired and verdict is Verdict.EQUIVALENT:
        verdict, message = Verdict.UNDECIDED, wording.on_unpaired(tally, [*pairs])
    if only and not is_alone:
        remarks.append(f"the comparison covers only {listed([*pairs])}")
    if unpaired:
        remarks.append(f"these outputs have no partner and were left out: {listed(unpaired)}")
    remarks += ["padded positions were left out"] * bool(skip_padding and tally.unpadded)
    remarks += wording.on_feeding(runners, data)
    result = DataComparison(
        verdict=verdict,
        message=wording.with_remarks(message, remarks),
        notes=(*wording.figures(tally), *wording.on_running(runners, data)),
        exact=is_complete and not gaps.any() and not tally.unknown and not is_partial,
        rows=tally.rows,
        gap=float(gaps.max()),
        typical_gap=float(np.median(gaps)),
        output=output,
        gaps=gaps,
        agreement=min((x.agreeing / x.predictions for x in classes if x.predictions), default=None),
        nan_rows=tally.nan_rows,
        failures=tally.failures,
        worst_rows=tuple(x.summary for x in tally.worst if x.summary.gap),
        witness=data.in_form(tally.worst[0].inputs) if verdict is Verdict.DIFFERENT else None,
    )
    if not is_complete or (name := _explained(tally, first[0])) is None:
        return result
    progress("Finding the layers that add the most error")
    try:
        layers = _layers(
            runners, [x.inputs for x in tally.worst], (name, pairs[name]), skip_padding
        )
    except InputError as error:
        return replace(result, notes=(*result.notes, f"The layers were not measured: {error}"))
    notes = wording.on_layers(runners, layers)
    return replace(result, layers=tuple(layers), notes=(*result.notes, *notes))


def _padding(runners: Sequence[Runner], rows: Rows) -> Bools | None:
    return next((x for runner in runners if (x := runner.padding(rows)) is not None), None)


def _alike(a: Rows, b: Rows) -> tuple[Rows, Rows]:
    """A network's flat output takes the shape of the other model's."""
    if len(a) == len(b) == 1:
        ((first, x),), ((second, y),) = a.items(), b.items()
        if x.size == y.size and min(x.ndim, y.ndim) <= 2:
            return {first: x}, {second: y.reshape(x.shape)}
    return a, b


def _paired(pairs: dict[str, str], a: Rows, b: Rows) -> tuple[Rows, Rows]:
    """Under A's names, and in A's shapes."""
    for first, second in pairs.items():
        if a[first].size != b[second].size:
            shapes = (list(x.shape[1:]) for x in (a[first], b[second]))
            raise MismatchError(
                "For a row, {} has shape {} in A and {} in B.".format(first, *shapes)
            )
    return {x: a[x] for x in pairs}, {x: b[y].reshape(a[x].shape) for x, y in pairs.items()}


def _chosen(pairs: dict[str, str], only: Sequence[str]) -> dict[str, str]:
    """Either model's name for an output will do."""
    partners = {theirs: ours for ours, theirs in pairs.items()} | {ours: ours for ours in pairs}
    if unknown := [name for name in only if name not in partners]:
        raise InputError(
            f"The models have no output {listed(unknown)} in common. They share {listed([*pairs])}."
        )
    return {partners[name]: pairs[partners[name]] for name in only}


def _explained(tally: Tally, outputs: Rows) -> str | None:
    """The output whose gap matters most. A label has no gradient, so scores stand in for it."""
    gaps = {name: x.max() for name, x in tally.gaps_by_output().items() if x.any()}
    scores = {x.name: x.flips for x in tally.classes if x.kinds}
    flips = scores if tally.rule else {}
    return max(
        (name for name in gaps if name in scores or is_real(outputs[name])),
        key=lambda name: (flips.get(name, -1), gaps[name]),
        default=None,
    )


def _layers(
    runners: tuple[Runner, Runner],
    worst: Sequence[Rows],
    names: tuple[str, str],
    skip_padding: bool,
) -> list[LayerError]:
    if runners[0].is_quantised and not runners[1].is_quantised:  # A staircase has no gradient.
        swapped = _layers(runners[::-1], worst, names[::-1], skip_padding)
        return [replace(x, a=x.b, b=x.a) for x in swapped]
    fixed = {x.fixed_rows for x in runners} - {None}
    if len(fixed) > 1:
        raise InputError("the models take batches of different sizes.")
    size = (fixed.pop() if fixed else None) or 1
    calls = list(worst) if size == 1 else [join_rows([worst[k % len(worst)] for k in range(size)])]
    a, b = (x.program_for(calls[0]) for x in runners)
    if (entries := max(map(_entries, (a, b)))) > _ATTRIBUTED_ENTRIES:
        raise InputError("one row takes over 1 GB there. Use shorter or smaller inputs.")
    # With guards, a program holds only for the input that it was made from.
    calls = calls[: 1 if a.guards or b.guards else max(1, _ATTRIBUTED_ENTRIES // 4 // entries)]

    def draws(runner: Runner) -> Rows:
        given = [runner.inputs(rows) for rows in calls]
        return {name: np.stack([x[name] for x in given]) for name in given[0]}

    first, second = (
        x.outputs[k if k in x.outputs else "output"] for x, k in zip((a, b), names, strict=True)
    )
    if math.prod(a.nodes[first].shape) != math.prod(b.nodes[second].shape):
        raise InputError("one model joins its outputs, and the other does not.")
    padding = _padding(runners, join_rows(calls)) if skip_padding else None
    shape = a.nodes[first].shape
    like = np.broadcast_to(False, (len(calls) * size, *shape[1:]))
    skipped = padded_entries(like, padding)
    return attribute((a, b), (draws(runners[0]), draws(runners[1])), (first, second), skipped)


def _entries(program: Program) -> int:
    return sum(
        math.prod(node.shape) for node in program.nodes if node.varies and node.op not in VIEWS
    )
