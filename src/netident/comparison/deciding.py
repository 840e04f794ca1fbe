"""`compare`: a proof that two networks are the same function, or an input where they are not."""

import math
import time
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context
from functools import partial

import numpy as np

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.comparison.alignment import check_interfaces
from netident.comparison.checker.proof import Proof
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.citation import cite_theorem
from netident.comparison.hunting import ROUNDS, Hunt, glance
from netident.comparison.leftovers import Leftovers, explain, find_leftovers, pair_loosely
from netident.comparison.proving import prove, prove_within
from netident.comparison.resemblance import pair_on_box
from netident.comparison.verdict import Comparison, Verdict
from netident.comparison.witness import Referee
from netident.errors import InputError
from netident.network import Box, BoxLike, Network, as_box
from netident.parallel import Progress, silent

DEFAULT_TIMEOUT = 30.0

_GROWTH = " * max(1, |x|_inf)"
_WORTH_SUGGESTING = 1e-3
_FINEST_LEVEL = 2.0**-36
"""Bounding in float64 cannot get much closer than this share of the outputs."""


def compare(
    a: Network,
    b: Network,
    *,
    box: BoxLike | None = None,
    atol: float | None = None,
    exact: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
) -> Comparison:
    """Prove two networks equivalent, or find an input at which they differ.

    By default the question is about all inputs, and differences that come from rounding the
    weights to the coarser of the two precisions do not count.

    Args:
        box: Ask about these inputs only.
        atol: The gap that counts as a difference. Gaps grow with the input, so without `box` it
            is multiplied by `max(1, |x|_inf)`.
        exact: Take the stored weights as exact, so that any gap at all is a difference.
        timeout: Seconds for searching and bounding. Matching the weights always runs to its end.
    """
    check_interfaces(a, b)
    check_options(atol, exact, timeout)
    deadline, progress = time.monotonic() + timeout, _once_a_second(progress)
    box = None if box is None else as_box(box, a.n_inputs)
    question = _Question(a, b, box, atol, Tolerance.between(a, b, exact=exact))
    rng = generator(rng)
    referee = Referee(a, b, question.tolerance, box=box, atol=atol)

    bound = math.inf
    if (proved := prove(a, b, question.tolerance)) is not None:
        proof, finding = proved
        bound = over_box(finding.bound, box)
        if bound == 0 or (atol is not None and bound <= atol):
            return question.equivalent(proof, bound)
        if atol is None and not exact:
            # A weight that passed by being small beside its neighbours may yet matter somewhere.
            doubter = Referee(a, b, question.tolerance, box=box, generous=True)
            if finding.has_excused:
                glance(doubter, rng)
            if doubter.witness is None:
                return question.equivalent(proof, bound)
            referee.witness = doubter.witness
    if atol is not None and (within := prove_within(a, b, atol / over_box(1.0, box))):
        return question.equivalent(within[0], min(atol, over_box(within[1], box)))

    leftovers = find_leftovers(a, b, question.tolerance)
    hunt = Hunt(referee, leftovers.orphans or leftovers.near_clones, rng, deadline, progress)
    if box is None or exact:
        hunt.run()
    else:
        hunt.run(until=1)
        if referee.witness is None:
            goal = _rounding_level(referee, box, rng) if atol is None else atol
            claim = pair_on_box(a, b, box, goal, rng)
            bound = min(bound, _bound_on_box(claim, hunt, timeout))
            if bound <= goal and referee.witness is None:
                return question.equivalent(claim, bound)
    if referee.witness is None:
        glance(referee, rng)
    return question.unproved(referee, leftovers, bound, weights_match=proved is not None)


def over_box(bound: float, box: Box | None) -> float:
    """What a bound for all inputs, which grows with them, comes to on a box."""
    if box is None or bound == 0:
        return bound
    return math.nextafter(bound * float(np.abs(box).max(initial=1.0)), math.inf)


def _once_a_second(progress: Progress) -> Progress:
    last = time.monotonic()

    def report(line: str) -> None:
        nonlocal last
        if time.monotonic() >= last + 1:
            last = time.monotonic()
            progress(line)

    return report


def check_options(atol: float | None, exact: bool, timeout: float) -> None:
    if not 0 <= timeout < math.inf:
        raise InputError(f"The timeout is a finite number of seconds, not {timeout}.")
    if atol is None:
        return
    if not 0 <= atol < math.inf:
        raise InputError(f"atol must be finite and not negative, not {atol}.")
    if exact:
        raise InputError("exact allows no gap and atol allows one. Give only one of them.")


def _bound_on_box(claim: Proof, hunt: Hunt, timeout: float) -> float:
    """Tighten the bound until it is met or refuted, with a harder hunt if that takes a while."""
    referee, bound, goal = hunt.referee, math.inf, claim.atol or 0.0
    for bound, suspects in claim.rounds(*referee.networks, hunt.deadline):
        if bound <= goal:
            return bound
        hunt.progress(f"The gap on the box is at most {_rounded_up(bound)}")
        referee.consider(suspects)
        if referee.witness is None and time.monotonic() > hunt.deadline - 0.9 * timeout:
            hunt.run(until=ROUNDS - 1)
        if referee.witness is not None:
            return bound
    hunt.run()
    return bound


def _rounding_level(referee: Referee, box: Box, rng: np.random.Generator) -> float:
    """A gap that is rounding anywhere in the box, and small beside the outputs too."""
    points, network = box.sample(16, rng), referee.networks[0]
    with np.errstate(all="ignore"):
        outputs = np.abs(network(points))
        allowance = referee.allowances(points, outputs.argmax(axis=1)).min()
        level = min(allowance, referee.tolerance.relative * outputs.max())
        level = max(level, _FINEST_LEVEL * outputs.max())
    return float(level) if np.isfinite(level) else 0.0


def _rounded_up(bound: float) -> str:
    """A bound in two digits must still be a bound."""
    return f"{float(Context(2, ROUND_CEILING).create_decimal(repr(bound))):.2g}"


def describe_proof(a: Network, b: Network, bound: float, atol: float | None, on_box: bool) -> str:
    """The sentence for an EQUIVALENT verdict."""
    precision = Tolerance.between(a, b).name
    if bound == 0:
        folded = any("folded" in network.precision.name for network in (a, b))
        caveat = " as loaded, with affine steps folded in float64" if folded else ""
        return f"EQUIVALENT on all inputs, exactly{caveat}."
    gap = f"No output differs by more than {_rounded_up(bound)}"
    if not on_box:
        how = f"up to rounding ({precision})" if atol is None else f"to within {atol:g}{_GROWTH}"
        return f"EQUIVALENT on all inputs, {how}.\n{gap}{_GROWTH}."
    how = f"up to rounding ({precision})" if atol is None else f"to within {atol:g}"
    return f"EQUIVALENT on the box, {how}.\n{gap} there."


@dataclass(frozen=True)
class _Question:
    """What was asked, and the answers put into words."""

    a: Network
    b: Network
    box: Box | None
    atol: float | None
    tolerance: Tolerance

    def equivalent(self, proof: Proof, bound: float) -> Comparison:
        atol = self.atol if proof.box is None else proof.atol
        return Comparison(
            verdict=Verdict.EQUIVALENT,
            message=describe_proof(self.a, self.b, bound, atol, self.box is not None),
            notes=(f"Proof: {proof}.",),
            exact=bound == 0,
            bound=bound,
            proof=proof,
            box=self.box,
            networks=(self.a, self.b),
        )

    def _suggest_atol(self, leftovers: Leftovers, largest_gap: float) -> list[str]:
        is_near = self.box is None and largest_gap < _WORTH_SUGGESTING
        if is_near and (within := prove_within(self.a, self.b, _WORTH_SUGGESTING)):
            gap = _rounded_up(within[1])
            return [f"No output differs by more than {gap}{_GROWTH}, so --atol {gap} would pass."]
        if leftovers.is_loose:
            return ["To accept a gap of a given size on a range of inputs, use --atol and --box."]
        return []

    def unproved(
        self, referee: Referee, leftovers: Leftovers, bound: float, *, weights_match: bool
    ) -> Comparison:
        leftovers = pair_loosely(self.a, self.b, leftovers) or leftovers
        notes = explain(self.a, self.b, leftovers)
        if weights_match:
            notes = [f"The weights match up to rounding ({self.tolerance.name})."]
        if self.atol is None:
            notes += self._suggest_atol(leftovers, referee.largest_gap)
        notes += cite_theorem(self.a, self.b)
        result = partial(
            Comparison,
            bound=bound,
            box=self.box,
            orphans=leftovers.orphans,
            pairing=leftovers.steps,
            networks=(self.a, self.b),
        )
        limit = f"rounding ({self.tolerance.name})" if self.atol is None else f"{self.atol:g}"
        limit += _GROWTH if self.atol is not None and self.box is None else ""
        if (witness := referee.witness) is not None:
            size = abs(witness.values[0])
            digits = next((n for n in range(9, 17) if witness.gap > 10.0 ** (2 - n) * size), 17)
            ours, theirs = (f"{value:.{digits}g}" for value in witness.values)
            message = (
                f"DIFFERENT: at the witness, output {witness.output} is {ours} in A and {theirs} "
                f"in B.\nThe gap is {witness.gap:.3g}"
            )
            if self.atol is not None:
                message += f", which is over {limit}"
            elif witness.allowance:
                message += f", where {limit} accounts for {witness.allowance:.2g}"
            return result(
                verdict=Verdict.DIFFERENT,
                message=message + ".",
                notes=tuple(notes),
                witness=witness.point,
                output=witness.output,
                gap=witness.gap,
            )
        neurons = sum(self.a.widths + self.b.widths)
        alone = sum(o.layer < len((self.a, self.b)[o.side].hidden) for o in leftovers.orphans)
        notes.insert(0, f"Matched {neurons - alone} of the two networks' {neurons} hidden neurons.")
        if self.atol is None and self.tolerance.stored and referee.largest_gap:
            notes.append("To count any gap at all as a difference, use --exact.")
        message = (
            f"UNDECIDED: found no proof, and no gap that is beyond {limit}.\n"
            f"The largest gap found is {referee.largest_gap:.3g}"
        )
        growth = _GROWTH if self.box is None else ""
        message += growth
        if bound < math.inf:
            message += f", and none is over {_rounded_up(bound)}{growth or ' on the box'}"
        if self.box is None and self.atol is not None and weights_match:
            notes.append("The bound is much sharper on a given range of inputs: add --box.")
        return result(
            verdict=Verdict.UNDECIDED,
            message=message + ".",
            notes=tuple(notes),
            gap=referee.largest_gap,
        )
