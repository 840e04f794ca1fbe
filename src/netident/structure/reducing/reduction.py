"""`reduce`: the smallest copy of a network that can be found, with a proved bound on its gap."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial

import numpy as np

from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.display import count
from netident.errors import InputError, NetidentError
from netident.network import Box, BoxLike, Network, Precision, as_box
from netident.network.conditioning import Conditioning
from netident.network.intervals import Interval, forward_error, value_bounds
from netident.parallel import Progress, silent
from netident.scope import qualified
from netident.structure.reducing.canonical import canonicalise
from netident.structure.reducing.draft import Draft
from netident.structure.reducing.gaps import CANCELLATION, allowance, bound, cast_bound, gap
from netident.structure.reducing.merging import simplify
from netident.structure.reducing.near import approximate
from netident.structure.reducing.remainders import collect_remainder
from netident.structure.reducing.stability import prove_bounds
from netident.structure.reducing.stable import remove_stable
from netident.structure.steps import CollectRemainder, FoldLinear, MergeClones, Step, are_exact
from netident.structure.theory.minimality import least_width
from netident.structure.theory.theorems import deep_theorem

DEFAULT_TIMEOUT = 10.0
"""Seconds. The searches are exponential at worst, and stopping them leaves a correct result."""

_SEARCH_SECONDS = 2.0
"""Kept for the subset-sum searches, when integer programs have used up the timeout."""
_MILD_SCALE = 2.0**10
"""Rescaling by less than this takes no usable network near the limits of float32."""
_CHECK_POINTS = 24
"""The bound is proved, so the check is for faults in the code, which show at any input."""
_LISTED_STEPS = 20


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction:
    """A smaller network, and how it was reached.

    Attributes:
        bound: Proved: no output moves by more than `bound * max(1, largest |input|)`, or on a
            box by more than `bound`. Zero when not even a float64 operation rounded.
        observed: The largest output difference met in a check on a few inputs, less the
            rounding of the check itself where that alone takes it past `bound`.
        least_neurons: Proved: no network of the same kind with fewer hidden neurons computes
            exactly the original's function, or exactly that of `network`. None if unknown.
        undecided: Neurons never seen to switch on the box, but not proved not to in time.
        held_back: Whether steps were left out because the result would round far worse.
        stored_parameters: Those that the original's file or module holds, if it was read from one.
            Its dense layers may have more, as a convolution's do, or fewer.
    """

    original: Network
    network: Network
    steps: tuple[Step, ...]
    bound: float
    observed: float
    least_neurons: int | None
    box: Box | None = None
    undecided: int = 0
    held_back: bool = False
    stored_parameters: int | None = None

    @property
    def model(self) -> Network:
        """The network, under the name that the result for a whole model has."""
        return self.network

    @property
    def original_parameters(self) -> int:
        return self.stored_parameters or self.original.n_parameters

    @property
    def parameters(self) -> int:
        return self.network.n_parameters

    @property
    def neurons(self) -> int:
        return sum(self.network.widths)

    @property
    def minimal(self) -> bool:
        """True only when proved."""
        return self.least_neurons == self.neurons

    def describe(self, most_steps: int | None = _LISTED_STEPS) -> str:
        before, after = self.original, self.network
        lines = [f"  {step}" for step in self.steps[:most_steps]]
        if len(lines) < len(self.steps):
            lines.append(f"  and {count(len(self.steps) - len(lines), 'more step')}")
        if self.steps:
            title = (
                f"{before.short_layout} -> {after.short_layout}: {sum(before.widths):,} -> "
                f"{count(self.neurons, 'hidden neuron')}, {self.original_parameters:,} -> "
                f"{count(after.n_parameters, 'parameter')}."
            )
        else:
            title = f"Found nothing to remove from {before}."
        if self.parameters > self.original_parameters < before.n_parameters:
            lines.append(
                f"As dense layers the original has {before.n_parameters:,} parameters, where it "
                f"stores {self.original_parameters:,}. So the result is larger than the original."
            )
        if self.network is not self.original or before.cast:
            lines.append(describe_bound(self.bound, self.observed, self.box))
        if before.cast:
            lines.append(
                f"The original rounds computed values to {before.cast.name}, and the result does "
                "not. The bound includes that; the check does not."
            )
        lines.append(self._minimality())
        if self.held_back:
            lines.append(
                "Some steps were left out: they are exact over the reals, but would cancel large "
                "terms or overflow in floating point."
            )
        if self.undecided:
            lines.append(
                f"{count(self.undecided, 'neuron')} never switched on the box, but stayed for "
                "want of a proof. A longer timeout or a smaller box may find one."
            )
        return qualified("\n".join([title, *lines]), before.scope)

    def _minimality(self) -> str:
        if self.minimal:
            return "The number of hidden neurons is proved minimal."
        if self.least_neurons is None:
            return "A smaller network may exist: no theorem settles this case."
        return f"The minimal width is between {self.least_neurons:,} and {self.neurons:,}."

    def __str__(self) -> str:
        return self.describe()

    __repr__ = __str__


def describe_bound(bound: float, observed: float, box: Box | None) -> str:
    if not bound:
        return f"The function is exactly the same{'' if box is None else ' on the box'}."
    scope = " * max(1, largest |input|)" if box is None else " on the box"
    # Printing three digits must not round a bound down.
    met = f"{observed:.2e}" if observed else "no gap beyond its own rounding"
    return f"Outputs move by at most {bound * 1.005:.2e}{scope}; a check met {met}."


def reduce(
    network: Network,
    *,
    exact: bool = False,
    box: BoxLike | None = None,
    atol: float | None = None,
    skips: bool = False,
    canonical: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    rng: Seed = DEFAULT_SEED,
    executor: Executor | None = None,
    progress: Progress = silent,
) -> Reduction:
    """Remove every neuron that can be shown to be redundant.

    Args:
        exact: Do not merge neurons that differ by the rounding of the stored weights.
        box: Keep the function only here, which frees the neurons that never switch.
        atol: With a box, also merge near-clones while the proved bound stays within this.
        skips: With a box, remove every always-on neuron, by adding skips past its layer.
        canonical: Give the neurons one order, sign and scale.
        timeout: Seconds for the subset-sum searches and integer programs together.
        executor: Runs the integer programs.
    """
    check_request(network, timeout)
    if atol is not None and (box is None or not 0 < atol < math.inf):
        raise InputError("atol must be a positive number, and needs a box on which it holds.")
    # A NumPy scalar would carry its own, perhaps narrow, type into the comparisons.
    atol, timeout = atol and float(atol), float(timeout)
    if skips and box is None:
        raise InputError("Skips replace the neurons that are always on in a box. Give a box.")
    rng, deadline = generator(rng), time.monotonic() + timeout
    box = None if box is None else as_box(box, network.n_inputs)
    with np.errstate(all="ignore"):
        bounds: list[Interval] = []
        ranges, undecided = None, 0
        if box is not None:
            bounds, undecided = prove_bounds(network, box, deadline, rng, executor, progress)
            ranges = value_bounds(network, box, bounds)
            deadline = max(deadline, time.monotonic() + min(timeout, _SEARCH_SECONDS))
        casts = cast_bound(network, ranges)
        if exact and network.cast is not None:
            raise InputError(
                f"The model rounds computed values to {network.cast.name}, and a reduced one "
                "would not, so none is exact. Do without exact."
            )
        if atol is not None and network.cast is not None and (atol := atol - casts) <= 0:
            raise InputError(
                f"The model rounds computed values to {network.cast.name}, and a reduced one "
                f"would not. That alone may move an output by {casts:.2e}. Raise atol above it."
            )
        shrink = partial(_shrink_within_rounding, network, bounds, ranges, skips, exact, atol)
        conditioning, draft = Conditioning(network, box), shrink(deadline, _any_draft)
        if held_back := not (_only_adds_weights(draft) or conditioning.accepts(draft.network())):
            deadline = max(deadline, time.monotonic() + min(timeout, _SEARCH_SECONDS))
            draft = shrink(deadline, lambda trial: conditioning.accepts(trial.network()))
        if atol is not None:
            if not bound(draft) <= atol:  # Among large weights, float64 rounding alone can do this.
                draft = Draft(network, None, ranges)
            approximate(draft, atol * (1 - 1e-6))
        if canonical:
            standard = Conditioning(draft.network(), box)
            canonicalise(draft)
            if not standard.accepts(draft.network()):
                raise InputError(
                    "The canonical form of this network would cancel large terms or overflow in "
                    "floating point. Do without it."
                )
        changed = bool(draft.steps) or canonical
        reduced, moved = (draft.network(), bound(draft)) if changed else (network, 0.0)
    if atol is not None and not moved <= atol:
        raise InputError(
            f"Rounding in the canonical form takes the bound to {moved:.2e}, above atol. "
            "Raise atol, or do without the canonical form."
        )
    # The theorem for deep networks assumes that nothing is left to remove.
    unsettled = box is not None or (held_back and len(reduced.hidden) > 1)
    least = _least_neurons(network, reduced, not moved, deadline, unsettled)
    return Reduction(
        original=network,
        network=reduced,
        steps=tuple(draft.steps),
        bound=moved + casts,
        observed=check_against(network, reduced, moved, box, rng) if changed else 0.0,
        least_neurons=least,
        box=box,
        undecided=undecided,
        held_back=held_back,
    )


def reduce_over_reals(network: Network, *, timeout: float) -> Reduction:
    """The exact reduction, for questions of theory: floating point may be unable to run it."""
    deadline = time.monotonic() + timeout
    with np.errstate(all="ignore"):
        draft = _shrink_within_rounding(network, [], None, False, True, None, deadline, _any_draft)
        reduced, moved = (draft.network(), bound(draft)) if draft.steps else (network, 0.0)
    return Reduction(
        original=network,
        network=reduced,
        steps=tuple(draft.steps),
        bound=moved,
        observed=check_against(network, reduced, moved, None, generator(DEFAULT_SEED)),
        least_neurons=_least_neurons(network, reduced, not moved, deadline, False),
    )


def check_request(network: Network, timeout: float) -> None:
    if not isinstance(network, Network):
        raise InputError(
            f"Expected a Network, not a {type(network).__name__}. Use netident.load for a file, "
            "and netident.from_torch or netident.from_sklearn for a live model."
        )
    network.require_unquantised("inspect or reduce")
    check_timeout(timeout)


def check_timeout(timeout: float) -> None:
    if not timeout >= 0:
        raise InputError(f"The timeout is a number of seconds, zero or more, not {timeout}.")


def _any_draft(_: Draft) -> bool:
    return True


def _only_adds_weights(draft: Draft) -> bool:
    """Whether all steps were of the kinds that bring no larger terms in, which needs no test."""
    ratios = [step.scale for step in draft.steps if isinstance(step, MergeClones)]
    scales = np.abs(np.concatenate([ratios, *(layer.stretch for layer in draft.layers)]))
    return bool(((scales > 1 / _MILD_SCALE) & (scales < _MILD_SCALE)).all()) and not any(
        isinstance(step, CollectRemainder | FoldLinear)
        or (isinstance(step, MergeClones) and step.scale < 0)
        for step in draft.steps
    )


def _shrink_within_rounding(
    network: Network,
    bounds: list[Interval],
    ranges: Mapping[int, Interval] | None,
    skips: bool,
    exact: bool,
    atol: float | None,
    deadline: float,
    usable: Callable[[Draft], bool],
) -> Draft:
    shrink = partial(_shrink, network, bounds, ranges, skips, deadline, usable)
    draft = shrink(None if exact else network.precision)
    if draft.precision is not None and not _is_within_rounding(draft, atol):
        draft = shrink(None)
    return draft


def _shrink(
    network: Network,
    bounds: list[Interval],
    ranges: Mapping[int, Interval] | None,
    skips: bool,
    deadline: float,
    usable: Callable[[Draft], bool],
    precision: Precision | None,
) -> Draft:
    draft = Draft(network, precision, ranges)

    def attempt(rewrite: Callable[[Draft], None]) -> bool:
        trial = draft.copy()
        rewrite(trial)
        if kept := usable(trial):
            draft.adopt(trial)
        return kept

    for index, interval in enumerate(bounds[:-1]):
        remove = partial(remove_stable, index=index, bounds=interval, add_skips=skips)
        if not attempt(remove):
            attempt(partial(remove, linear=False))
    settled = -1
    # Every round but the last makes the network narrower.
    while settled < len(draft.steps):
        if not attempt(simplify):
            attempt(partial(simplify, symmetries=False))
        settled = len(draft.steps)
        for index in draft.hidden:
            collect_remainder(draft, index, deadline, usable)
    return draft


def _is_within_rounding(draft: Draft, atol: float | None) -> bool:
    """Whether all rounded steps together move each output no more than rounding could."""
    if are_exact(draft.steps):
        return True
    if atol is not None:
        return bound(draft) <= atol
    before = allowance(draft.start)
    return bool((gap(draft) <= np.minimum(before, CANCELLATION * allowance(draft))).all())


def _least_neurons(
    original: Network, reduced: Network, lossless: bool, deadline: float, unsettled: bool
) -> int | None:
    """After rounding the two are different functions, so the bound must hold for both."""
    neurons = sum(reduced.widths)
    if not neurons:
        return 0
    if unsettled:
        return None
    if len(reduced.hidden) > 1:
        return neurons if lossless and deep_theorem(reduced) else None
    subjects = [reduced] if lossless else [reduced, original]
    floors = [least_width(x, deadline, enough=neurons) for x in subjects]
    known = [floor for floor in floors if floor is not None]
    return min(neurons, *known) if len(known) == len(floors) else None


def check_against(
    original: Network, copy: Network, bound: float, box: Box | None, rng: np.random.Generator
) -> float:
    """Run both networks, and raise if they differ by more than `bound`.

    Returns the largest gap, in the units of `bound`. The bound is about real numbers, so the
    rounding of the two runs is taken off any gap that it carries past the bound.
    """
    if box is None:
        scales = np.geomspace(0.03, 100, _CHECK_POINTS)[:, None]
        points = scales * rng.normal(size=(_CHECK_POINTS, original.n_inputs))
        units = np.abs(points).max(axis=1, keepdims=True, initial=1.0)
    else:
        points, units = box.sample(_CHECK_POINTS, rng), np.ones((1, 1))
        points[::2] = np.where(points[::2] > box.centre, box.high, box.low)
    with np.errstate(all="ignore"):
        gaps, limits = np.abs(original(points) - copy(points)), bound * units
        if (beyond := gaps > limits).any():
            rounding = forward_error(original, points) + forward_error(copy, points)
            gaps = np.where(beyond, np.maximum(gaps - rounding, 0.0), gaps)
    if (gaps > limits).any():
        raise NetidentError(
            f"The reduced network is {np.nanmax(gaps):.3g} from the original, beyond its proved "
            "bound. This is a fault in netident, and nothing was written."
        )
    return min(float(np.nanmax(gaps / units, initial=0.0)), bound)  # Dividing may round up.
