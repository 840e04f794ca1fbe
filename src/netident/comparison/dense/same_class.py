"""`same_class` on a box: a proof that B names A's class, or an input where it does not."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from netident.arrays import Bools, Floats
from netident.comparison.checker.overflow import may_overflow
from netident.comparison.checker.replay import run_alike
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.classes import ClassRule
from netident.comparison.dense.on_box import BoxRun, Resources
from netident.comparison.dense.wording import Wording, on_arithmetic, on_overflow, rounded_up
from netident.comparison.mapping.proving import prove
from netident.comparison.mapping.resemblance import pair_on_box
from netident.comparison.scores import Scores, scores_of
from netident.comparison.verdict import Comparison, Verdict
from netident.comparison.witnesses.classes import ClassSearch, ClassWitness
from netident.comparison.witnesses.overflow import find_overflow
from netident.network import Box, Network
from netident.network.intervals import LIBRARY_ROUNDING
from netident.network.rounding import FLOAT32_NOISE

_FIRST_SAMPLES = 63
"""Tried even where a proof is at hand. They cost less than the first bound."""
_CERTAIN = 1 - 1e-12
"""Nearer to 1, a probability cannot be written so that it reads back as the same lead."""


def compare_classes(
    a: Network, b: Network, box: Box, rule: ClassRule, resources: Resources
) -> Comparison:
    models = scores_of(a, rule), scores_of(b, rule)
    result = partial(Comparison, box=box, networks=(a, b), rule=rule)
    overflows = may_overflow(a, box), may_overflow(b, box)
    if any(overflows) and (broken := _if_overflowing(models, box, rule, resources)) is not None:
        return broken
    search = ClassSearch(models, rule, box, resources.runtimes, resources.rng, resources.deadline)
    run = BoxRun(pair_on_box(a, b, box, resources.rng, rule=rule), a, b, resources)
    run.advance()
    if search.runs_files or str(rule):  # A runtime may do what no bound has allowed for.
        search.offer(np.vstack([box.centre, box.sample(_FIRST_SAMPLES, resources.rng)]))
    if not run.is_proved:
        search.run(until=1)
    if not run.is_proved and search.witness is None and _may_be_equal(a, b, box):
        # Only exact equality settles the inputs at which A is not sure at all.
        proved = prove(a, b, Tolerance.between(a, b, exact=True), box)
        if proved is not None and proved[1] == 0:
            exact = Wording(a, b, box, None, Tolerance.between(a, b)).equivalent(proved[0], 0.0)
            remarks = ("So the two name the same class everywhere.", *exact.notes)
            return replace(exact, notes=remarks, rule=rule, **least_lead(rule, -math.inf))
    run.finish(search, lambda bound: f"The classes agree {_beyond(rule, bound) or 'nowhere yet'}")
    is_refuted = search.witness is not None and search.witness.lead > run.bound
    bound = math.inf if is_refuted else run.bound
    least = least_lead(rule, bound)
    if run.is_proved and search.witness is None:
        return result(
            verdict=Verdict.EQUIVALENT,
            message=describe_agreement(a, b, rule),
            notes=(*_on_emptiness(search, rule), f"Proof: {run.claim}."),
            proof=run.claim,
            **least,
        )
    notes = [f"They agree {where}." for where in [_beyond(rule, bound)] if where]
    if (witness := search.witness) is not None:
        return result(
            verdict=Verdict.DIFFERENT,
            message=_describe_witness(witness, rule),
            notes=(*notes, *_on_boundaries(rule)),
            witness=witness.point,
            output=witness.classes[0] if a.n_outputs > 1 else 0,
            classes=witness.classes,
            pairing=run.claim.steps if not run.claim.swapped else (),
            **least,
        )
    notes += on_overflow(overflows, box)
    if search.is_unconfirmed:
        notes.append("In exact arithmetic they do differ at an input, but not once it is rounded.")
    if any(model.may_always_tie(rule, box) for model in models):
        notes.append("Rounded probabilities may tie however far apart the logits are.")
    where = f" {rule}" * bool(str(rule))
    return result(
        verdict=Verdict.UNDECIDED,
        message=f"UNDECIDED: found no proof, and no input{where} at which the classes differ.",
        notes=tuple(notes),
        pairing=run.claim.steps if not run.claim.swapped else (),
        **least,
    )


def _if_overflowing(
    models: tuple[Scores, Scores], box: Box, rule: ClassRule, resources: Resources
) -> Comparison | None:
    (a, b), (our_kind, their_kind) = (x.original for x in models), (x.kind for x in models)

    def fails(ours: Floats, theirs: Floats) -> Bools:
        differs = rule.classes(ours, our_kind) != rule.classes(theirs, their_kind)
        return (differs & rule.is_confident(ours, our_kind))[:, None] & (ours != theirs)

    if (overflow := find_overflow(a, b, box, resources.runtimes, fails)) is None:
        return None
    found = Wording(a, b, box, None, Tolerance.between(a, b)).overflowed(overflow)
    found = replace(found, rule=rule, **least_lead(rule, math.inf))
    if not np.isfinite(overflow.outputs).all():
        return found
    ours, theirs = (
        int(rule.classes(row[None], model.kind)[0])
        for row, model in zip(overflow.outputs, models, strict=True)
    )
    note = f"So A names class {ours} and B class {theirs}."
    return replace(found, classes=(ours, theirs), notes=(note,))


def _may_be_equal(a: Network, b: Network, box: Box) -> bool:
    if not run_alike(a, b):
        return False
    with np.errstate(all="ignore"):
        ours, theirs = a(box.centre), b(box.centre)
        return not np.abs(ours - theirs).max() > FLOAT32_NOISE * (1 + np.abs(ours).max())


def describe_agreement(a: Network, b: Network, rule: ClassRule) -> str:
    """The sentences for an EQUIVALENT verdict."""
    which = "lowest" if rule.lowest else "top"
    claim = (
        f"EQUIVALENT in class on the box: B has A's {which} class {str(rule) or 'at every input'}."
    )
    return "\n".join([claim, *on_arithmetic(a, b, is_sharp=True, on_box=True)])


def least_lead(rule: ClassRule, bound: float) -> dict[str, Any]:
    """The record's field for the least lead that was proved to be enough."""
    if rule.confidence is None:
        return {"margin": max(bound, 0.0)}
    return {"confidence": min(1.0, _probability(bound) * (1 + LIBRARY_ROUNDING))}


def _probability(lead: float) -> float:
    return float(np.exp(-np.logaddexp(0.0, -lead)))


def _beyond(rule: ClassRule, bound: float) -> str:
    """Where the classes were proved to agree, with a number that passes when it is asked for."""
    if rule.confidence is None:
        margin = rounded_up(math.nextafter(max(bound, 0.0), math.inf)) if bound < math.inf else ""
        return margin and f"where A's class leads by at least {margin} (--margin {margin})"
    if not _probability(bound) < _CERTAIN:
        return ""
    digits = 2 - math.floor(math.log10(_probability(-bound)) + 1e-9) - 1
    confidence = f"{math.floor(_probability(bound) * 10**digits + 1.001) / 10**digits:.{digits}f}"
    return f"{ClassRule(confidence=float(confidence))} (--confidence {confidence})"


def _describe_witness(witness: ClassWitness, rule: ClassRule) -> str:
    ours, theirs = witness.classes
    sureness = f"A's class leads by {witness.lead:.3g}"
    if rule.confidence is not None:
        sureness = f"A gives its class a probability of {_probability(witness.lead):.6g}"
    replay = f" Replayed {witness.replayed} in onnxruntime." * bool(witness.replayed)
    first = f"DIFFERENT: at the witness, A names class {ours} and B class {theirs}."
    return f"{first}\n{sureness} there.{replay}"


def _on_boundaries(rule: ClassRule) -> list[str]:
    if str(rule):
        return []
    return [
        "Two models nearly always disagree on a boundary. "
        "Use --margin or --confidence to ask only where A is sure."
    ]


def _on_emptiness(search: ClassSearch, rule: ClassRule) -> list[str]:
    """A claim about no input at all is true, and not what the user wanted to hear."""
    if not str(rule) or search.largest_lead >= rule.least_lead:
        return []
    return ["A was never that sure at the inputs tried, so the claim may cover little or nothing."]
