"""`compare`: a proof that two networks are the same function, or an input where they are not."""

import math
import time
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache

import numpy as np

from netident.alignment.dense import check_interfaces
from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.comparison.checker.lost_digits import with_lost_digits
from netident.comparison.checker.overflow import may_overflow
from netident.comparison.checker.replay import run_alike
from netident.comparison.checker.sensitivity import Allowance
from netident.comparison.checker.tolerance import Tolerance
from netident.comparison.classes import ClassRule
from netident.comparison.dense.on_box import BoxRun, Resources, quick_bound
from netident.comparison.dense.same_class import compare_classes
from netident.comparison.dense.wording import Wording, rounded_up
from netident.comparison.mapping.partial import match_partly
from netident.comparison.mapping.proving import is_nearly_proved, prove, prove_within
from netident.comparison.mapping.resemblance import pair_on_box
from netident.comparison.verdict import Comparison
from netident.comparison.witnesses.overflow import beyond, find_overflow
from netident.comparison.witnesses.runtimes import Runtimes
from netident.comparison.witnesses.search import WitnessSearch, try_fixed_inputs
from netident.comparison.witnesses.witness import WitnessChecker
from netident.errors import InputError
from netident.network import Box, BoxLike, Network, as_box
from netident.parallel import Progress, silent

DEFAULT_TIMEOUT = 30.0
"""Seconds. Bounding on a box can go on without end, and someone is waiting for an answer."""

_BEYOND_ANY_PROOF = 64
"""Times a witness's allowance: a proof's room is 8 times that, in a network 8 times as touchy."""
_FAR_FROM_ROUNDING = 256
"""Times the weights' tolerance, in the outputs. Rounding does that only where much cancels."""
_SAMPLES = 16
"""They only set a scale, which a factor of two would not change."""
_FINEST_LEVEL = 2.0**-34
"""Bounding in float64 cannot get much closer than this share of the outputs."""


def compare(
    a: Network,
    b: Network,
    *,
    box: BoxLike | None = None,
    atol: float | None = None,
    exact: bool = False,
    rule: ClassRule | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    runtimes: Runtimes = (None, None),
    progress: Progress = silent,
) -> Comparison:
    """Prove two networks equivalent, or find an input at which they differ.

    By default the question is about all inputs, and differences that come from rounding the
    weights, each tensor to its own precision, do not count.

    Args:
        box: Ask about these inputs only.
        atol: The gap that counts as a difference. Gaps grow with the input, so without `box` it
            is multiplied by `max(1, |x|_inf)`.
        exact: Take the stored weights as exact, so that any gap at all is a difference.
        rule: With `box`: ask whether B names A's class, and not how far the outputs are apart.
        timeout: Seconds for searching and bounding. Matching the weights always runs to its end.
        executor: Takes the branches of a box.
        runtimes: The networks' own files, in which to replay a witness that rounding could undo.
    """
    check_interfaces(a, b)
    check_options(atol, exact, timeout)
    check_rule(rule, box, atol, exact)
    for network in (a, b) if box is None else ():
        network.require_unquantised("match the neurons of")
    deadline, progress = time.monotonic() + timeout, _once_a_second(progress)
    resources = Resources(deadline, generator(rng), executor, runtimes, progress)
    box = None if box is None else as_box(box, a.n_inputs)
    if box is not None and (rule is not None or atol is not None):
        a, b = with_lost_digits(a, box), with_lost_digits(b, box)
    if box is not None and rule is not None:
        return compare_classes(a, b, box, rule, resources)
    atol = None if atol is None else float(atol)
    return _compare_outputs(
        Wording(a, b, box, atol, Tolerance.between(a, b, exact=exact)), exact, resources
    )


def _compare_outputs(wording: Wording, exact: bool, resources: Resources) -> Comparison:
    a, b, box, atol, rng = wording.a, wording.b, wording.box, wording.atol, resources.rng
    checker = WitnessChecker(
        a, b, wording.tolerance, box=box, atol=atol, runtimes=resources.runtimes
    )
    # Matching the weights of a coarse copy would take longer than bounding it, and fail.
    is_coarse = box is not None and atol is not None and _is_far_from_rounding(checker, box, rng)
    # Only bounding covers a coarse runtime, which a tolerance on a box must allow for.
    may_match = box is None or atol is None or run_alike(a, b)
    tries_weights = may_match and not is_coarse
    bound, proved = math.inf, prove(a, b, wording.tolerance, box) if tries_weights else None
    if proved is not None:
        bound = over_box(proved[1], box)
        if bound == 0 or (bound <= atol if atol is not None else not exact):
            return wording.equivalent(proved[0], sharpened(a, b, box, atol, bound))
        bound = bound if box is None or run_alike(a, b) else math.inf
    overflows = may_overflow(a, box), may_overflow(b, box)
    if any(overflows) and (overflow := find_overflow(a, b, box, resources.runtimes, beyond(atol))):
        return wording.overflowed(overflow)
    run = None
    if box is not None and not exact:
        goal = _rounding_level(checker, box, rng) if atol is None else atol
        run = BoxRun(pair_on_box(a, b, box, rng, atol=goal), a, b, resources)
        if checker.runs_files:  # A runtime may do what no bound has allowed for.
            try_fixed_inputs(checker, rng)
        if run.advance() and atol is not None and _stands(run, checker):
            return wording.equivalent(run.claim, run.bound)
    is_bounded = run is not None and run.bound < math.inf
    if atol is not None and may_match and not (checker.is_quantised or (is_coarse and is_bounded)):
        within = prove_within(a, b, atol / over_box(1.0, box), box)
        if within is not None:
            return wording.equivalent(within[0], min(atol, over_box(within[1], box)))

    mapping = cache(lambda: None if checker.is_quantised else match_partly(a, b, wording.tolerance))
    guide = None if is_coarse else mapping()
    leads = (guide.orphans or guide.near_clones) if guide else ()
    search = WitnessSearch(checker, leads, rng, resources.deadline, resources.progress)
    if run is None:
        search.run()
    else:
        if atol is None:  # Our own rounding may have put the goal above what is a difference.
            search.run(until=1)
        run.finish(search, lambda bound: f"The gap on the box is at most {rounded_up(bound)}")
        if _stands(run, checker):
            return wording.equivalent(run.claim, run.bound)
        bound = min(bound, run.bound)
    if checker.witness is None:
        try_fixed_inputs(checker, rng)
    if _might_have_a_proof(checker):
        checker.witness = None
    if box is not None and atol is None:  # The report offers it as a tolerance that will pass.
        bound = quick_bound(a, b, box, bound)
    if box is not None and checker.refutes(bound):
        bound = math.inf
    return wording.unproved(
        checker,
        mapping(),
        bound,
        weights_match=proved is not None if tries_weights else None,
        overflows=overflows,
    )


def _stands(run: BoxRun, checker: WitnessChecker) -> bool:
    return run.is_proved and checker.witness is None and not checker.refutes(run.bound)


def sharpened(a: Network, b: Network, box: Box | None, atol: float | None, bound: float) -> float:
    """With a box and no `atol`, the bound is what the user reads, so it is worth some work.

    Like the proof that it comes from, it is about exact arithmetic.
    """
    if box is None or atol is not None or bound == 0:
        return bound
    return quick_bound(_without_runtime(a), _without_runtime(b), box, bound)


def _without_runtime(network: Network) -> Network:
    if not network.runs_coarsely:
        return network
    layers = (replace(x, arithmetic=replace(x.arithmetic, runtime=None)) for x in network.layers)
    return replace(network, layers=tuple(layers))


def _might_have_a_proof(checker: WitnessChecker) -> bool:
    """A proof allows weights more room than a witness must beat. So that no replay can pass what
    was refuted, a narrow witness counts only where the checker would refuse every mapping.
    """
    witness, (a, b) = checker.witness, checker.networks
    if witness is None or checker.atol is not None or not checker.tolerance.stored:
        return False
    if checker.is_quantised or witness.gap > _BEYOND_ANY_PROOF * witness.allowance:
        return False
    with np.errstate(all="ignore"):
        if Allowance(a, b).is_exceeded():
            return False
    return is_nearly_proved(a, b, checker.tolerance)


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


def check_rule(rule: ClassRule | None, box: object, atol: float | None, exact: bool) -> None:
    if rule is None:
        return
    if box is None:
        raise InputError("--same-class needs the inputs that it is about: give --box or --data.")
    if atol is not None or exact:
        raise InputError(
            "On a box, --same-class is a question of its own. Leave out --atol and --exact."
        )


def _is_far_from_rounding(checker: WitnessChecker, box: Box, rng: np.random.Generator) -> bool:
    points = box.sample(_SAMPLES, rng)
    with np.errstate(all="ignore"):
        ours, theirs = (network(points) for network in checker.networks)
        level = _FAR_FROM_ROUNDING * checker.tolerance.relative * np.abs(ours).max()
        return bool(np.abs(ours - theirs).max() > level)


def _rounding_level(checker: WitnessChecker, box: Box, rng: np.random.Generator) -> float:
    """A gap that is rounding anywhere in the box, and small beside the outputs too."""
    points, network = box.sample(_SAMPLES, rng), checker.networks[0]
    with np.errstate(all="ignore"):
        outputs = np.abs(network(points))
        allowance = checker.allowances(points, outputs.argmax(axis=1)).min()
        level = min(allowance, checker.tolerance.relative * outputs.max())
        level = max(level, _FINEST_LEVEL * outputs.max())
    return float(level) if np.isfinite(level) else 0.0
