"""`netident compare --replay`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from netident.cli.options import parse_box
from netident.cli.report import Exit, Report, show_progress
from netident.comparison import Proof, Verdict
from netident.comparison.dense.deciding import over_box, sharpened
from netident.comparison.dense.wording import describe_proof
from netident.errors import InputError
from netident.network import Box, Network
from netident.routing.routes import ModelPair
from netident.scope import qualified

if TYPE_CHECKING:
    from netident.comparison.whole import WholeProof


def load_proof(path: Path) -> Proof | WholeProof:
    try:
        return Proof.load(path)
    except InputError:  # Dense proofs need none of the code for whole models.
        from netident.comparison import whole

        return whole.load_proof(path)


def replay_proof(
    proof: Proof | WholeProof,
    pair: ModelPair,
    box: str | None,
    atol: float | None,
    exact: bool,
    timeout: float,
    device: str | None,
) -> Report:
    if isinstance(proof, Proof):
        if pair.networks is None:
            raise InputError("This proof is for two dense networks, and these models are not.")
        return _replay_dense(proof, *pair.networks, box, atol, exact, timeout)
    if box is not None or atol is not None or pair.dense_only:
        raise InputError("A proof for whole models takes no --box, --atol, --layers or --until.")
    if exact and not proof.exact:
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


def _undecided(claim: str) -> Report:
    message = (
        f"UNDECIDED: the proof does not show these networks to be {claim}. "
        "Give the options that it was made with, or compare them afresh."
    )
    return Report(message, {"verdict": Verdict.UNDECIDED, "message": message}, Exit.UNDECIDED)


def _replay_dense(
    proof: Proof,
    a: Network,
    b: Network,
    box: str | None,
    atol: float | None,
    exact: bool,
    timeout: float,
) -> Report:
    region = parse_box(box, a.n_inputs)
    _check_claim(proof, region, atol)
    bound = proof.check(a, b, box=region, timeout=timeout)
    if bound is not None and proof.box is None:
        bound = sharpened(a, b, region, atol, over_box(bound, region))
    if bound is None or (exact and bound > 0) or (atol is not None and bound > atol):
        return _undecided(f"{'exactly ' * exact}equivalent" if atol is None else f"within {atol:g}")
    message = describe_proof(a, b, bound, atol, region is not None)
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
