"""The verdict on some rows of data, and their figures, in words."""

import math
import shlex
from collections.abc import Iterator, Sequence

import numpy as np

from netident.comparison.data.predictions import ClassOutput
from netident.comparison.data.result import LayerError
from netident.comparison.data.running import Runner
from netident.comparison.data.tally import Tally
from netident.comparison.dense.wording import rounded_up
from netident.comparison.verdict import Verdict
from netident.display import count, listed, one_line
from netident.formats.data import Data

_SHOWN_OUTPUTS = 4


def judged(
    tally: Tally, gap: float, is_complete: bool, is_partial: bool, is_alone: bool
) -> tuple[Verdict, str]:
    """
    Args:
        is_partial: Whether some outputs or positions were left out.
        is_alone: Whether each model has just one output, which then needs no name.
    """
    rows, rule = count(tally.rows, "row"), tally.rule
    condition = f" {rule}" if rule and str(rule) else ""
    if tally.failures:
        flipped = _top_class([x for x in tally.classes if x.flips], tally, is_alone)
        causes = {
            "only one model gives NaN or infinity": tally.lone,
            f"the gap is beyond {tally.atol or 0:g}": tally.beyond,
            f"{flipped} differs{condition}": tally.flips,
        }
        found = "; ".join(f"{what} on {n:,} of {rows}" for what, n in causes.items() if n)
        rest = "" if is_complete else " Time ran out before the others."
        return Verdict.DIFFERENT, f"DIFFERENT on the given rows: {found}.{rest}"
    if not is_complete:
        reason = f"time ran out after {rows}, and none of them fails. Raise --timeout"
    elif tally.unknown:
        reason = f"both models give NaN on {tally.unknown:,} of {rows}"
        reason += f", first on row {tally.first_unknown}, counted from 0"
    elif not tally.compared:
        reason = "the outputs are empty, or all padding"
    elif not gap:
        return _passed(rows, f"all outputs {'that were compared ' * is_partial}are identical")
    elif rule is None and tally.atol is None:
        reason = (
            f"the largest gap on {rows} is {gap:.3g}. To pass or fail, add --atol or --same-class"
        )
    elif rule is not None and not any(x.asked for x in tally.classes):
        reason = f"none of the {rows} has a prediction{condition}"
    else:
        claims = [] if tally.atol is None else [f"no gap is beyond {tally.atol:g}"]
        if rule is not None:
            claims.append(f"{_top_class(tally.classes, tally, is_alone)} agrees{condition}")
        return _passed(rows, ", and ".join(claims))
    return Verdict.UNDECIDED, f"UNDECIDED on the given rows: {reason}."


def on_unpaired(tally: Tally, paired: Sequence[str]) -> str:
    flags = one_line(" ".join(f"--only {shlex.quote(name)}" for name in paired))
    return (
        "UNDECIDED on the given rows: the models do not have the same outputs. Those that both "
        f"have pass on all {count(tally.rows, 'row')}; to ask about just those, add {flags}."
    )


def _top_class(outputs: Sequence[ClassOutput], tally: Tally, is_alone: bool) -> str:
    text = f"the {'lowest' if tally.rule and tally.rule.lowest else 'top'} class"
    if is_alone:
        return text + "".join(map(_reading, outputs))
    return f"{text} of {one_line(listed([x.name + _reading(x) for x in outputs]))}"


def _reading(output: ClassOutput) -> str:
    """How the class was read, where that is not plain."""
    if output.kinds is None:
        return ""
    if output.axis is None or output.width == 1:
        ours, theirs = (0.5 if kind == "probabilities" else 0 for kind in output.kinds)
        return (
            f" (above {ours} or not)" if ours == theirs else f" (above {ours} in A, {theirs} in B)"
        )
    return f" (along axis {output.axis})" * (
        output.axis % len(output.shape) < len(output.shape) - 1
    )


def _passed(rows: str, claim: str) -> tuple[Verdict, str]:
    return Verdict.EQUIVALENT, f"EQUIVALENT on the given {rows} only: {claim}."


def with_remarks(message: str, remarks: Sequence[str]) -> str:
    note = f" Note that {one_line('; '.join(remarks))}." if remarks else ""
    return message + note


def on_feeding(runners: Sequence[Runner], data: Data) -> Iterator[str]:
    """What was assumed or left out between the data and the models."""
    sources = [feed.source for runner in runners for feed in runner.feeds]
    unused = [name for name in data.first if all(x.array != name for x in sources)]
    if data.columns and all(x.columns is not None for x in sources):
        taken = {k for x in sources for k in x.columns or ()}
        unused = [name for k, name in enumerate(data.columns) if k not in taken]
    if unused:
        yield f"neither model takes {listed(unused)} from the data"
    if data.text_columns:
        yield f"there are no numbers in {listed(data.text_columns)}, which was left out"
    yield from _on_pairing(runners)
    for label, runner in zip("AB", runners, strict=True):
        for feed in (x for x in runner.feeds if x.moved):
            yield f"the channels of {feed.port.name} were moved to where {label} takes them"
        if runner.mixes_rows and runner.rows_per_call:
            calls = count(runner.rows_per_call, "row")
            advice = " (see --batch)" * (runner.fixed_rows is None)
            yield f"{label} depends on its batch, and was run on {calls} at a time{advice}"


def _on_pairing(runners: Sequence[Runner]) -> Iterator[str]:
    """Which inputs got the same numbers, where their names do not show it."""
    ours, theirs = (
        {(x.source.array, x.source.columns): x.port.name for x in runner.feeds}
        for runner in runners
    )
    if not ours.keys() & theirs.keys() and len(ours) == len(theirs):
        arrays = (listed([array for array, _ in own]) for own in (ours, theirs))
        yield "A took {} from the data, and B {}".format(*arrays)
    elif len(renamed := [x for x in ours if theirs.get(x, ours[x]) != ours[x]]) > 1:
        yield from (f"{theirs[x]} of B got the same numbers as {ours[x]} of A" for x in renamed)


def figures(tally: Tally) -> Iterator[str]:
    by_output = sorted(tally.gaps_by_output().items(), key=lambda item: -item[1].max())
    for name, gaps in by_output[:_SHOWN_OUTPUTS]:
        yield (
            f"Gap in {one_line(name)}: at most {rounded_up(gaps.max())}, and "
            f"{np.median(gaps):.3g} on a typical row. "
            f"Its values reach {tally.sizes[name]:.3g} in A."
        )
        if (unpadded := tally.unpadded.get(name, math.inf)) < gaps.max():
            yield (
                f"That is at padding. Elsewhere the gap is at most {rounded_up(unpadded)}; "
                "--skip-padding asks about those positions only."
            )
    if rest := by_output[_SHOWN_OUTPUTS:]:
        yield f"Gap in {count(len(rest), 'other output')}: at most {rounded_up(rest[0][1].max())}."
    counted = (x for x in tally.classes if x.predictions)
    for output in sorted(counted, key=lambda x: x.agreeing / x.predictions)[:_SHOWN_OUTPUTS]:
        yield _agreement(tally, output)
    if any(tally.nan_rows):
        yield "NaN: on {} in A, and {:,} in B.".format(
            count(tally.nan_rows[0], "row"), tally.nan_rows[1]
        )
    else:
        yield "Neither model gives NaN."


def _agreement(tally: Tally, output: ClassOutput) -> str:
    rule, total = tally.rule, output.predictions
    unit = "row" if total == tally.rows else "position"
    # Rounded down, so that one disagreement among many does not read as 100%.
    share = 1000 * output.agreeing // total / 10
    subject = _top_class([output], tally, is_alone=False).removeprefix("the")
    text = f"The{subject} agrees on {output.agreeing:,} of {count(total, unit)} ({share:g}%)."
    if output.largest_lead > 0 and not (rule and rule.confidence):
        text += f" Where it does not, A's leads by at most {rounded_up(output.largest_lead)}."
    elif output.largest_lead > 0:
        chance = 1 / (1 + math.exp(-output.largest_lead))
        text += f" Where it does not, A's has a probability of at most {rounded_up(chance)}."
    if rule is not None and str(rule):
        text += f" A is as sure as was asked on {count(output.asked, unit)}."
    return text


def on_running(runners: Sequence[Runner], data: Data) -> Iterator[str]:
    is_in_order = any(feed.source.columns is None for feed in runners[0].feeds)
    if is_in_order and not all(name.isdecimal() for name in data.columns):
        yield f"The columns were taken in the file's order: {listed(data.columns)}."
    for label, runner in zip("AB", runners, strict=True):
        for remark in getattr(runner.model, "remarks_on_running", ()):
            yield f"{label} {remark}."


def on_layers(runners: Sequence[Runner], layers: Sequence[LayerError]) -> Iterator[str]:
    for label, runner in zip("AB", runners, strict=True):
        if runner.program and (name := runner.program.arithmetic.name).endswith("float16"):
            yield f"{label} computes in {name}. That is in the gaps, but not in the layers' errors."
    if not layers:
        yield "No layer differs in exact arithmetic: the gap comes from how the two are run."
