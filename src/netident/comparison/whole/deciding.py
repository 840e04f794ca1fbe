"""`compare_whole`: a randomised test of two whole models, or an input at which they differ."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.comparison.dense.deciding import DEFAULT_TIMEOUT, check_options
from netident.comparison.verdict import Verdict
from netident.comparison.whole import aiming
from netident.comparison.whole.examining import Examination
from netident.comparison.whole.explaining import explain
from netident.comparison.whole.opening import Opening, conclude, open_pair
from netident.comparison.whole.proof import WholeProof
from netident.comparison.whole.referee import ModelWitness, WitnessJudge
from netident.comparison.whole.result import WholeComparison
from netident.comparison.whole.trials import ShapesDifferError, seconds
from netident.display import listed, one_line
from netident.errors import InputError
from netident.model import Model, Tensors
from netident.model.quantisation import is_quantiser
from netident.parallel import Progress, silent

_SAMPLES, _SAMPLES_FOR_ATOL = 150, 8
"""Random inputs for a witness, and for `atol` where the models match and all gaps are alike."""
_SAMPLING_SECONDS = 5.0
"""Estimated. Inputs that are not aimed seldom find what the first few did not."""
_ATOL_MARGIN = 10.0
"""Sampled gaps must stay this far below `atol`, since other inputs give larger ones."""
_PATIENCE = 12
"""Inputs that look promising and then prove to be rounding, before the search ends."""
_NEW_GAP = 1.5
"""Times the usual gap that proved to be rounding. Smaller ones are not worth another look."""


def compare_whole(
    a: Model,
    b: Model,
    *,
    example: Tensors | None = None,
    atol: float | None = None,
    exact: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
    device: str | None = None,
    batches: Collection[int] = (),
) -> WholeComparison:
    """Test whether two whole models are one function, up to the rounding of their weights.

    Args:
        example: An input, by name. It gives shapes, and the sizes of real values.
        atol: The gap that counts as a difference, in place of what rounding explains.
        exact: Take the stored weights as exact.
        timeout: Seconds for the search for a witness. The test always runs to its end.
        device: A torch device for the large products.
        batches: Further sizes of batch to try.
    """
    check_options(atol, exact, timeout)
    seed = int(generator(rng).integers(1 << 31))
    opening = open_pair((a, b), example, exact, seed, device, progress)
    opening.pair.batches = batches
    pair, finding = opening.pair, conclude(opening)
    referee, random = WitnessJudge(pair, atol), np.random.default_rng(seed)
    first, tokens = explain(pair, finding)
    referee.score(opening.native)
    witness = None
    if finding.misfit is None and (finding.reason is not None or atol is not None):
        progress("Searching for an input that shows a difference")
        points = _candidates(opening, finding, tokens, random)
        witness = referee.lone_failure(opening.point, may_overflow=False) or _search(
            referee, points, time.monotonic() + timeout
        )

    domain = pair.domain
    shapes = tuple(domain.shapes(sizes) for sizes in finding.sizes)
    unpaired = [
        f"{x.name} of {'AB'[x.ports[0] is None]}" for x in domain.variables if None in x.ports
    ]
    result = WholeComparison(
        verdict=Verdict.UNDECIDED,
        message=f"UNDECIDED: {one_line(finding.reason or '')}.{_scope(opening)}\n"
        f"No input was found whose gap is beyond {'rounding' if atol is None else 'atol'}; "
        f"the largest is {referee.largest_gap:.2g}.",
        notes=tuple(finding.notes),
        gap=referee.largest_gap,
        first_difference=first,
        profile=finding.profile,
        shapes=shapes,
        unpaired=(*unpaired, *opening.unpaired),
    )
    if witness is not None:
        return _different(result, opening, finding, witness, atol)
    if finding.misfit is not None:
        return _different_in_shape(result, opening, finding.misfit)
    if finding.reason is not None:
        return result
    if atol is not None and _ATOL_MARGIN * referee.largest_gap > atol:
        message = (
            f"UNDECIDED: the models match up to rounding, but that alone gives gaps of "
            f"{referee.largest_gap:.2g}, which other inputs may take beyond atol.{_scope(opening)}"
        )
        return replace(result, message=message)
    if atol is not None and _is_quantised(opening):
        message = (
            "UNDECIDED: the models match up to rounding, but they are quantised, and rounding can "
            f"put a value a whole step apart, which may be beyond atol.{_scope(opening)}"
        )
        return replace(result, message=message)
    values = {x.name: x.values for x in domain.variables}
    return replace(
        result,
        verdict=Verdict.EQUIVALENT,
        message=_equivalent_message(opening, finding, atol),
        notes=(*result.notes, *_limits(opening, referee)),
        proof=WholeProof(seed=seed, shapes=shapes, values=values, exact=exact),
        sensitivity=finding.sensitivity,
    )


def _candidates(
    opening: Opening, finding: Examination, tokens: Sequence[int], rng: np.random.Generator
) -> Iterator[Tensors]:
    pair, outcome = opening.pair, finding.outcome
    if known := finding.overflow or finding.parting:
        return iter([known])
    if outcome is None:
        ordinary = (pair.domain.draw(pair.domain.sizes, rng) for _ in range(_SAMPLES_FOR_ATOL))
        return chain([opening.point], ordinary)
    sizes = outcome.trial.sizes
    special = aiming.special_tokens(*(own.program for own in outcome.run.passes))[:24]
    samples = aiming.at_random(
        pair, [sizes, *sorted(finding.sizes, key=pair.domain.entries)[-1:]], rng
    )
    return chain(
        aiming.holding(pair, sizes, tokens, rng),
        [opening.point, outcome.trial.start or opening.point],
        islice(samples, 4),
        aiming.holding(pair, sizes, special, rng) if pair.domain.has("whole") else (),
        aiming.towards_units(pair, outcome, finding.failure, rng) if finding.failure else (),
        islice(
            samples, int(min(_SAMPLES, _SAMPLING_SECONDS / seconds(outcome.run.passes[0].program)))
        ),
    )


@np.errstate(all="ignore")
def _search(
    referee: WitnessJudge, points: Iterator[Tensors], deadline: float
) -> ModelWitness | None:
    rejected: list[float] = []
    for point in points:
        try:
            native = referee.native(point)
            has_failed = any(np.isnan(x).any() for own in native for x in own.values())
            if has_failed and (witness := referee.lone_failure(point, may_overflow=True)):
                return witness
            score = referee.score(native)
            is_new = len(rejected) < 2 or score > _NEW_GAP * np.median(rejected)
            if is_new and referee.is_promising(score, point):
                if (witness := referee.judge(point, native)) is not None:
                    return witness
                rejected.append(score)
        except InputError:
            pass  # A model may refuse an unusual input. That shows nothing about its function.
        if time.monotonic() > deadline or len(rejected) >= _PATIENCE:
            break
    return None


def _is_quantised(opening: Opening) -> bool:
    programs = (opening.pair.lower(side, opening.point) for side in (0, 1))
    return any(is_quantiser(node) for program in programs for node in program.nodes)


def _scope(opening: Opening) -> str:
    remarks = list(opening.pair.domain.remarks)
    if opening.unpaired:
        remarks.append(
            f"these outputs have no partner and were left out: {listed(opening.unpaired)}"
        )
    text = one_line("; ".join(remarks))
    return f" Note that {text}." if text else ""


def _different(
    result: WholeComparison,
    opening: Opening,
    finding: Examination,
    witness: ModelWitness,
    atol: float | None,
) -> WholeComparison:
    place = f"{one_line(witness.output)}[{', '.join(map(str, witness.place))}]".removesuffix("[]")
    limit = f"rounding accounts for {witness.allowed:.2g}" if atol is None else f"atol is {atol:g}"
    detail = f"The gap is {witness.gap:.3g}, where {limit}."
    if math.isinf(witness.gap):
        detail = f"Only {'AB'[math.isfinite(witness.values[1])]} gives a number there."
        if witness.point is finding.overflow:
            detail = f"Note that {finding.reason}."
    return replace(
        result,
        verdict=Verdict.DIFFERENT,
        message=f"DIFFERENT: at the witness, {place} is {witness.values[0]:.7g} in A and "
        f"{witness.values[1]:.7g} in B.{_scope(opening)}\n{detail}",
        witness=opening.pair.domain.feed(0, witness.point),
        output=witness.output,
        gap=witness.gap,
    )


def _different_in_shape(
    result: WholeComparison, opening: Opening, misfit: ShapesDifferError
) -> WholeComparison:
    """Only if both runtimes bear it out."""
    pair, names = opening.pair, (misfit.output, opening.pair.outputs[misfit.output])
    feeds = [pair.domain.feed(side, misfit.point) for side in (0, 1)]
    try:
        a, b = (np.shape(pair.models[side].run(feeds[side])[names[side]]) for side in (0, 1))
    except InputError:
        return result
    if math.prod(a) == math.prod(b):
        return result
    return replace(
        result,
        verdict=Verdict.DIFFERENT,
        message=f"DIFFERENT: at the witness, {one_line(misfit.output)} has shape {a} in A and "
        f"{b} in B.{_scope(opening)}",
        witness=feeds[0],
        output=misfit.output,
        gap=math.inf,
    )


def _equivalent_message(opening: Opening, finding: Examination, atol: float | None) -> str:
    pair, domain = opening.pair, opening.pair.domain
    inputs = []
    for x in (x for x in domain.variables if None not in x.ports):
        shapes = dict.fromkeys("×".join(map(str, x.shape_at(n))) or "scalar" for n in finding.sizes)
        span = f" from {x.values.first:.0f} to {x.values.second:.0f}" * (x.values.role == "whole")
        span += " with no empty row" * (x.values.role == "mask")
        inputs.append(f"{x.name}{span} at {', '.join(shapes)}")
    rounding = "with the weights taken as exact" if pair.exact else "up to rounding"
    sampled = (
        "" if atol is None else f" No bound is proved: atol held on {_SAMPLES_FOR_ATOL + 1} inputs."
    )
    steps = " They are quantised, so near a tie rounding can put a value a whole step apart."
    sampled += steps * _is_quantised(opening)
    return (
        f"EQUIVALENT {rounding}, by a randomised test of every unit.{sampled}{_scope(opening)}\n"
        f"It covers {listed(inputs, separator='; ')}. It does not cover inputs at which a model "
        "overflows or underflows its own types.\n"
        f"It would have seen a change of {finding.sensitivity:.1g} (relative) in the input of a "
        "typical unit of any layer."
    )


def _limits(opening: Opening, referee: WitnessJudge) -> Iterator[str]:
    pair, point = opening.pair, opening.point
    for side in (0, 1):
        if (arithmetic := pair.lower(side, point).arithmetic).name in ("float16", "bfloat16"):
            yield (
                f"{'AB'[side]} computes in {arithmetic.name}, which adds rounding of its own: on "
                f"an ordinary input the gap is {referee.largest_gap:.2g}."
            )
