"""`verify`: whether a deployed copy gives the expected outputs on its probes."""

import math
import os
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netident.answers import truth
from netident.arrays import Floats, real_array
from netident.display import listed
from netident.errors import InputError
from netident.files import PathLike
from netident.network import FLOAT32, Network
from netident.network.storage import FLOAT16
from netident.oracle import BlackBox, Oracle
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.probing.probe_set import Probes, load_probes
from netident.probing.reference import Schedule, evaluate
from netident.probing.standards import Standard, closest, list_standards
from netident.probing.thresholds import CLEAR_MISS, DROWNED
from netident.probing.tolerance import (
    Format,
    format_of_values,
    last_digit_rounding,
    named_precision,
    sample,
)
from netident.scope import Scope, merged, qualified

_REPORTS = 10
"""Lines of progress in a run."""
_BATCH_SECONDS = 0.2
"""A batch cannot be interrupted, so this is about how far a short timeout is passed."""
_SHUFFLED = 1e3
"""Tolerances. Sorted outputs are close anyway, so only a miss this large suggests their order."""
_NOT_EXACT = (
    "The match is not exact: the copy's weights were rounded or rearranged, or changed by about as "
    "little."
)


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    UNDECIDED = "undecided"


@dataclass(frozen=True, eq=False)
class WorstProbe:
    """The value that is furthest out, in tolerances. `index` and `output` count from 0."""

    index: int
    output: int
    point: Floats
    expected: float
    observed: float
    tolerance: float

    @property
    def deviation(self) -> float:
        return abs(self.observed - self.expected)

    def __str__(self) -> str:
        return (
            f"Worst: probe {self.index}, output {self.output} (from 0): expected "
            f"{self.expected!r}, got {self.observed!r}, off by {self.deviation:.1e} against a "
            f"tolerance of {self.tolerance:.1e}."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Verification:
    """The result of `verify`. As a `bool`, an undecided one raises `TypeError`.

    Attributes:
        precision: What the tolerance allows for, such as `float32`.
        checked: Probes that had all their outputs.
        outside: Probes that are off by more than their tolerance.
        scope: What was left out of, or assumed about, the probed model and the source.
        timed_out: Whether time ran out, so that only the first `checked` probes were run.
    """

    outcome: Outcome
    message: str
    guarantee: str
    worst: WorstProbe
    precision: str
    checked: int
    outside: int
    scope: tuple[Scope, ...] = ()
    timed_out: bool = False

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    def __bool__(self) -> bool:
        undecided = self.outcome is Outcome.UNDECIDED
        return truth(None if undecided else self.passed, "Test `result.passed`.")

    def __str__(self) -> str:
        shown = f"\nWhat a match shows: {self.guarantee}" if self.passed else ""
        return f"{self.message}\n{self.worst}{shown}"


def verify(
    probes: Probes | PathLike,
    source: Network | BlackBox | ArrayLike,
    *,
    precision: str | None = None,
    atol: float | None = None,
    timeout: float | None = None,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Verification:
    """Run `probes` against a copy of their network, or check outputs recorded from one.

    Args:
        source: A network, a function of input rows, or the (probes, outputs) recorded values.
        precision: The arithmetic of the copy: float64, float32, float16 or bfloat16. By default
            it is read off the outputs, or off a network's weights.
        atol: A fixed tolerance, in place of the one that follows from the precision.
        timeout: Seconds, after which the answers so far are judged. They can fail, but not pass.
    """
    if atol is not None and (precision is not None or not 0 <= atol < math.inf):
        raise InputError("Give either a precision or a finite atol of at least 0.")
    atol = atol and float(atol)
    if precision is not None:
        named_precision(precision)
    deadline = deadline_after(timeout)
    with Heartbeat(progress) as report:
        if isinstance(probes, str | os.PathLike):
            probes = load_probes(probes)
        result = _verify(probes, source, precision, atol, Schedule(executor, deadline, report))
    scope = merged(probes.scope, source.scope if isinstance(source, Network) else ())
    return replace(result, message=qualified(result.message, scope), scope=scope)


def _verify(
    probes: Probes, source: Any, precision: str | None, atol: float | None, schedule: Schedule
) -> Verification:
    probes.check_size()
    observed = _observe(probes, source, schedule)
    if _is_recorded(source) or len(observed) == probes.size:
        return _assess(probes, source, observed, precision, atol)
    first = probes.first(len(observed))
    result = _assess(first, source, observed, precision, atol)
    ran = f"Time ran out after {len(observed):,} of {probes.size:,} probes."
    # A few answers may not show how coarsely the copy prints, which all of them would.
    coarse = atol is None and not isinstance(source, Network) and _may_be_coarse(first, observed)
    if result.outcome is Outcome.FAILED and not coarse:
        return replace(result, message=f"{result.message} {ran}", timed_out=True)
    so_far = "Some are outside their tolerance" if result.outside else "None has failed"
    message = f"Undecided. {ran} {so_far}. Raise the timeout."
    return replace(result, outcome=Outcome.UNDECIDED, message=message, timed_out=True)


def _assess(
    probes: Probes, source: Any, observed: Floats, precision: str | None, atol: float | None
) -> Verification:
    reference = probes.reference
    recorded = len(observed)
    if recorded < probes.size:
        observed = np.pad(observed, [(0, probes.size - recorded), (0, 0)], constant_values=np.nan)
    if not np.isfinite(observed).any():
        raise InputError("The outputs hold no finite number.")

    if atol is None:
        standards = list_standards(probes, source, observed, precision)
    else:
        fixed = np.full_like(observed, atol)
        standards = iter([Standard("given", reference.outputs, fixed, given=True)])
    clear = CLEAR_MISS if atol is None else 1.0
    with np.errstate(all="ignore"):
        standard = closest(standards, observed, clear)
    if recorded < probes.size and standard.ratios(observed).max() > 1:
        raise InputError(
            f"There are {recorded:,} rows of outputs for {probes.size:,} probes, and they do not "
            "match the first probes. Record one row for each probe, in order."
        )
    result = _judge(probes, observed, standard, clear)
    if result.passed and isinstance(source, Network):
        result = _qualify(result, probes, source, atol, exact=not standard.inferred)
    return result


def _qualify(
    result: Verification, probes: Probes, source: Network, atol: float | None, *, exact: bool
) -> Verification:
    """A network was evaluated in float64, so say what its file's own types would change."""
    if any(FLOAT16 in (x.arithmetic.sums, *x.arithmetic.reads.values()) for x in source.layers):
        from netident.comparison.checker.overflow import outputs_with_overflow

        with np.errstate(all="ignore"):
            batches = (outputs_with_overflow(source, batch)[0] for batch in probes.batches())
            broken = sum(int((~np.isfinite(batch)).any(axis=1).sum()) for batch in batches)
        if broken:
            message = (
                f"Undecided. The weights match, but the file overflows float16 on {broken:,} of "
                f"{probes.size:,} probes. Build the probes with the box that the inputs lie in."
            )
            return replace(result, outcome=Outcome.UNDECIDED, message=message)
    notes = [] if exact else [_NOT_EXACT]
    if source.cast is not None:
        casts = f"the file's rounding of computed values to {source.cast.name}"
        if _casts_matter(probes, source, atol):
            message = (
                f"Undecided. The weights match, but {casts} may move the outputs too far. "
                "Run the file itself: with --runtime onnxruntime if it is ONNX, or as a function."
            )
            return replace(result, outcome=Outcome.UNDECIDED, message=message)
        notes.append(f"That takes {casts} as rounding.")
    return replace(result, message=" ".join([result.message, *notes]))


def _casts_matter(probes: Probes, source: Network, atol: float | None) -> bool:
    """Whether narrowing casts may pass `atol` on some probe, or else drown an output."""
    from netident.comparison.checker.sensitivity import RoundingEffect

    sensitivity, start = RoundingEffect(source, of_weights=False), 0
    sizes = np.abs(probes.reference.outputs).max(axis=0)
    for batch in probes.batches():
        gaps = np.abs(source(batch) - probes.reference.outputs[start : start + len(batch)])
        # The outputs take turns, so that the work does not grow with their number.
        turns, start = start + np.arange(max(len(batch), probes.n_outputs)), start + len(batch)
        rows, outputs = turns % len(batch), turns % probes.n_outputs
        with np.errstate(all="ignore"):
            moves = sensitivity.at(batch[rows], outputs)
        limits = DROWNED * sizes[outputs] if atol is None else atol - gaps[rows, outputs]
        if not (moves <= limits).all():
            return True
    return False


def _is_recorded(source: Any) -> bool:
    return isinstance(source, list | tuple) or hasattr(source, "__array__")


def _observe(probes: Probes, source: Any, schedule: Schedule) -> Floats:
    if isinstance(source, Network):
        source.require_unquantised("verify")
        if source.n_inputs != probes.n_inputs:
            raise InputError(
                f"The probes are for {probes.subject}, but the source is {source}: their inputs "
                "differ."
            )
        schedule.progress(f"Running {probes.size:,} probes")
        with np.errstate(all="ignore"):
            observed = evaluate(source, probes.geometry, schedule)
    elif isinstance(source, str | os.PathLike):
        raise InputError(f"Read {source} first: a model with load, a table with read_outputs.")
    elif _is_recorded(source):
        observed = _as_rows(source, probes.size)
    else:
        with Oracle(source, probes.n_inputs, executor=schedule.executor) as oracle:
            observed = _ask(oracle, probes, schedule)
    if observed.shape[1] != probes.n_outputs:
        raise InputError(
            f"The probes are for {probes.subject}, but the source gives {observed.shape[1]} "
            f"output(s) a probe, not {probes.n_outputs}."
        )
    return observed


def _ask(oracle: Oracle, probes: Probes, schedule: Schedule) -> Floats:
    """The answers, up to the deadline. Before one, batches grow only while they return quickly."""
    parts, most = [], probes.size if schedule.deadline == math.inf else 1
    for batch in probes.batches():
        while len(batch):
            rows, batch, done, start = batch[:most], batch[most:], oracle.queries, time.time()
            parts.append(oracle.ask(len(rows), rows.__getitem__))
            if oracle.queries * _REPORTS // probes.size > done * _REPORTS // probes.size:
                schedule.progress(f"Ran {oracle.queries:,} of {probes.size:,} probes")
            if (now := time.time()) > schedule.deadline:
                return np.vstack(parts)
            if len(rows) == most and now - start < max(
                _BATCH_SECONDS, (schedule.deadline - now) / 20
            ):
                most *= 2
    return np.vstack(parts)


def _as_rows(values: ArrayLike, size: int) -> Floats:
    rows = real_array(values, "Recorded outputs")
    if rows.ndim not in (1, 2) or not rows.size or len(rows) > size:
        raise InputError(
            f"Recorded outputs have one row for each of the {size:,} probes, but their shape is "
            f"{rows.shape}."
        )
    return rows.reshape(len(rows), -1)


def _judge(probes: Probes, observed: Floats, standard: Standard, clear: float) -> Verification:
    ratios, present = standard.ratios(observed), ~np.isnan(observed)
    place = np.unravel_index(np.where(present, ratios, -1).argmax(), ratios.shape)
    index, output = map(int, place)
    values = (float(x[place]) for x in (standard.expected, observed, standard.tolerance))
    worst = WorstProbe(index, output, probes.geometry.single(index).points()[0], *values)
    checked, outside = int(present.all(axis=1).sum()), int((ratios > 1).any(axis=1).sum())
    tolerance = f"the tolerance ({standard.name})"

    outcome = Outcome.UNDECIDED
    if standard.text.rounds and outside and _lost_in_print(observed, standard, ratios):
        message = (
            f"{outside:,} of {probes.size:,} probes are outside {tolerance}, but were printed to "
            "fewer digits than the rest. Record all with the same digits."
        )
    elif ratios[place] > clear and not standard.given and _formats_differ(probes, observed):
        message = (
            f"{outside:,} of {probes.size:,} probes are outside {tolerance}, but some outputs "
            "were recorded with fewer digits than others. Record all with the same digits."
        )
    elif ratios[place] > clear:
        outcome = Outcome.FAILED
        message = f"{outside:,} of {probes.size:,} probes are off by more than {tolerance}."
        message += _hint(probes, observed, standard)
    elif outside:
        message = (
            f"{outside:,} of {probes.size:,} probes are just outside {tolerance}. That may be a "
            "tiny change, or a runtime that rounds unusually badly."
        )
    elif checked < probes.size:
        message = f"Only {checked:,} of {probes.size:,} probes have finite outputs. Those match."
    elif (np.abs(observed - standard.expected) > standard.ceiling).any():
        message = (
            "The outputs differ, but the copy cancels such large terms that its own rounding could "
            "explain that. Compare the two models with netident compare."
        )
    elif len(coarse := standard.unresolved(observed)):
        options = "atol" if standard.text.rounds else "precision or atol"
        which = f" on output {listed(coarse.tolist())} (from 0)" * (probes.n_outputs > 1)
        message = (
            f"All probes match, but {tolerance} is too coarse for that to mean much{which}. "
            f"Record more digits, or accept it by giving {options}."
        )
    else:
        outcome, message = Outcome.PASSED, f"All {probes.size:,} probes match within {tolerance}."
    return Verification(
        outcome=outcome,
        message=f"{outcome.capitalize()}. {message}",
        guarantee=probes.guarantee,
        worst=worst,
        precision=standard.name,
        checked=checked,
        outside=outside,
    )


def _lost_in_print(observed: Floats, standard: Standard, ratios: Floats) -> bool:
    """Whether each value's own last digit explains it. Spreadsheets print to a fixed width."""
    outside = ratios > 1
    excess = (np.abs(observed - standard.expected) - standard.tolerance)[outside]
    pairs = zip(excess.tolist(), observed[outside].tolist(), strict=True)
    return bool(np.isfinite(excess).all()) and all(
        amount <= last_digit_rounding(value) for amount, value in pairs
    )


def _own_standards(probes: Probes, observed: Floats) -> Iterator[tuple[Standard, Floats]]:
    """Each output's values, and the standard for the format that they alone show."""
    for output in range(probes.n_outputs):
        expected, noise, values = (x[:, [output]] for x in (*probes.reference[:2], observed))
        form = format_of_values(sample(values))
        yield Standard("", expected, form.tolerance(noise, expected), True, form.text), values


def _formats_differ(probes: Probes, observed: Floats) -> bool:
    """Whether each output matches, on its own scale, in the format that it alone shows."""
    if probes.n_outputs == 1 or not np.isfinite(observed).all():
        return False
    return all(
        own.ratios(values).max() <= 1 and not len(own.unresolved(values))
        for own, values in _own_standards(probes, observed)
    )


def _may_be_coarse(probes: Probes, observed: Floats) -> bool:
    """Whether printing could explain these few answers, if each output has its own format."""
    whole = (observed == np.round(observed)).all()
    if whole and (np.abs(observed - probes.outputs) <= 0.5).all():
        return True
    return all(own.ratios(values).max() <= 1 for own, values in _own_standards(probes, observed))


def _hint(probes: Probes, observed: Floats, standard: Standard) -> str:
    """A harmless cause that would explain a failure, if there is one."""
    single = Format(FLOAT32).tolerance(probes.reference.noise, standard.expected)
    if standard._replace(tolerance=single).ratios(observed).max() <= 1:
        return " float32 arithmetic could explain that; if the copy uses it, set precision."
    mine, theirs = (np.sort(values, axis=None) for values in (standard.expected, observed))
    shuffled = np.abs(observed - standard.expected).max() > _SHUFFLED * standard.tolerance.max()
    if shuffled and (np.abs(mine - theirs) <= standard.tolerance.max()).all():
        return " The values look right but for their order, so check that of rows and columns."
    return ""
