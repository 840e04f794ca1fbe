"""`netident compare --replay`."""

from __future__ import annotations

import time
from concurrent.futures import Executor
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from netident.cli.options import parse_box
from netident.cli.report import Exit, Report, show_progress
from netident.comparison import Proof, Verdict
from netident.comparison.checker.lost_digits import with_lost_digits
from netident.comparison.checker.replay import run_alike
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.classes import ClassRule
from netident.comparison.dense.deciding import over_box, sharpened
from netident.comparison.dense.same_class import describe_agreement, least_lead
from netident.comparison.dense.wording import describe_proof
from netident.errors import InputError
from netident.network import Box, Network
from netident.routing.routes import ModelPair
from netident.scope import merged, qualified

if TYPE_CHECKING:
    from netident.comparison.whole import WholeProof


def load_proof(path: Path) -> Proof | WholeProof:
    try:
        return Proof.load(path)
    except InputError:  # Dense proofs need none of the code for whole models.
        from netident.comparison import whole

        return whole.load_proof(path)


class Asked(NamedTuple):
    """The question on the command line."""

    box: str | None
    atol: float | None
    exact: bool
    rule: ClassRule | None


def replay_proof(
    proof: Proof | WholeProof,
    pair: ModelPair,
    asked: Asked,
    timeout: float,
    device: str | None,
    executor: Executor | None,
) -> Report:
    if isinstance(proof, Proof):
        if pair.networks is None:
            raise InputError("This proof is for two dense networks, and these models are not.")
        return _replay_dense(proof, *pair.networks, asked, timeout, executor)
    if asked.box is not None or asked.atol is not None or pair.dense_only:
        raise InputError("A proof for whole models takes no --box, --atol, --layers or --until.")
    if asked.exact and not proof.exact:
        return _undecided("exactly equivalent")
    with show_progress() as progress:
        models = pair.models(progress)
        sensitivity = proof.check(*models, progress=progress, device=device)
    if sensitivity is None:
        return _undecided("equivalent")
    scope = pair.scope(models)
    message = qualified(
        f"EQUIVALENT up to rounding, on repeating {proof}.\n"
        f"It would have seen a relative change of {sensitivity:.1g}.",
        scope,
    )
    data = {"verdict": Verdict.EQUIVALENT, "message": message, "exact": False, "scope": scope}
    return Report(message, {**data, "sensitivity": sensitivity})


def _undecided(claim: str, is_late: bool = False) -> Report:
    advice = "Give the options that it was made with, or compare them afresh."
    if is_late:
        advice = "The time ran out: raise --timeout."
    message = f"UNDECIDED: the proof does not show these networks to be {claim}. {advice}"
    return Report(message, {"verdict": Verdict.UNDECIDED, "message": message}, Exit.UNDECIDED)


def _replay_dense(
    proof: Proof, a: Network, b: Network, asked: Asked, timeout: float, executor: Executor | None
) -> Report:
    region, atol, rule = parse_box(asked.box, a.n_inputs), asked.atol, asked.rule
    _check_claim(proof, region, asked)
    is_sharp = region is not None and (rule is not None or atol is not None)
    if region is not None and is_sharp:
        a, b = with_lost_digits(a, region), with_lost_digits(b, region)
    deadline = time.monotonic() + timeout
    bound = proof.check(a, b, box=region, timeout=timeout, executor=executor)
    if proof.box is None and is_sharp and not run_alike(a, b):
        bound = None
    is_late = bound is None and proof.box is not None and time.monotonic() > deadline
    data: dict[str, Any] = {"verdict": Verdict.EQUIVALENT, "box": region, "exact": False}
    if rule is not None:
        if bound is None or (proof.rule is None and bound > 0):
            return _undecided("equivalent in class", is_late)
        message = describe_agreement(a, b, rule)
        data |= least_lead(rule, bound)
    else:
        if bound is not None and proof.box is None:
            bound = sharpened(a, b, region, atol, over_box(bound, region))
        if bound is None or (asked.exact and bound > 0) or (atol is not None and bound > atol):
            claim = f"{'exactly ' * asked.exact}equivalent" if atol is None else f"within {atol:g}"
            return _undecided(claim, is_late)
        message = describe_proof(a, b, bound, atol, region is not None, Tolerance.between(a, b))
        data |= {"exact": bound == 0, "bound": bound}
    scope = merged(a.scope, b.scope)
    message = qualified(message, scope)
    return Report(
        f"{message}\nChecked the proof: {proof}.", {**data, "message": message, "scope": scope}
    )


def _check_claim(proof: Proof, box: Box | None, asked: Asked) -> None:
    """The user asks the question. A proof file must not win exit code 0 by asking an easier one."""
    if proof.rule is not None:
        is_covered, flags = (
            asked.rule is not None and proof.rule.covers(asked.rule),
            proof.rule.flags,
        )
    elif proof.atol is not None:
        is_covered, flags = asked.atol is not None, f"--atol {proof.atol!r}"
    else:
        return
    if proof.box is not None:
        ranges = [f"{low!r}:{high!r}" for low, high in np.transpose(proof.box).tolist()]
        flags += f" --box={ranges[0] if len(set(ranges)) == 1 else ','.join(ranges)}"
        is_covered &= box is not None and proof.box.holds(box)
    if not is_covered:
        raise InputError(
            f"This proof claims less than was asked. If its claim is enough, repeat it: {flags}"
        )
