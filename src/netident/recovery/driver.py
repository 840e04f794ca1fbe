"""`recover`: choose the methods that could apply, and accept only what passes the check."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from netident.activations import ActivationLike, get_activation
from netident.arrays import DEFAULT_SEED, Bools, Seed, generator
from netident.errors import InputError
from netident.files import PathLike
from netident.network import INPUT, Box, BoxLike, Layer, Network, as_box
from netident.network.gated import GatedBlock
from netident.network.outcome import Interrupted, Recovery, Status, checked_tolerance
from netident.oracle import BlackBox, BudgetSpent, Oracle, OutOfTime
from netident.oracle.log import open_log
from netident.parallel import Heartbeat, Progress, deadline_after, silent
from netident.recovery.candidate import Candidate
from netident.recovery.check import Check, Inconclusive
from netident.recovery.heads import PLAIN
from netident.recovery.identification import bounds_after_check, identified, identified_in_block
from netident.recovery.methods import (
    LABELS,
    MOSTLY_SATURATED,
    SATURATED,
    Method,
    costly_methods,
    direct_methods,
    late_obstacle,
    obstacle,
)
from netident.recovery.search import Search
from netident.recovery.shallow.audit import audit_network
from netident.recovery.shallow.layer import without_empty_layer
from netident.recovery.shallow.narrowing import plain_forms
from netident.recovery.strays import without_stray_biases, without_stray_inputs
from netident.recovery.survey import Survey, gives_labels, mostly_saturated, output_maps, survey

MAX_INPUTS = 100_000
"""One Jacobian then takes 10**10 numbers to ask for."""

_NEAR_MISS = 0.1
"""A failed candidate with a greater error than this is not worth a mention."""
_NOTABLE_NOISE = 1e-12
"""More than float64 rounding explains, and so worth a mention."""
_RESCALING_ERROR = 1e-12
"""An identity skip is set and not measured, so only the change of coordinates can blur it."""
_MOST_LAYERS = 64
"""Far beyond any method's reach, so a greater depth is a slip."""


def recover(
    function: BlackBox,
    n_inputs: int,
    *,
    activation: ActivationLike | None = None,
    depth: int | None = None,
    width: int | None = None,
    box: BoxLike | None = None,
    max_queries: int | None = None,
    timeout: float | None = None,
    tolerance: float | None = None,
    log: PathLike | None = None,
    executor: Executor | None = None,
    rng: Seed = DEFAULT_SEED,
    progress: Progress = silent,
) -> Recovery:
    """Find the network behind a function, from its values alone.

    Args:
        function: Maps (n, n_inputs) to (n,) or (n, outputs). A torch module or an onnxruntime
            session will do.
        activation: Of the hidden layers. Worked out when left out, as are `depth` and `width`.
        depth: The number of hidden layers.
        width: Of the one hidden layer. A result that is any wider is no success.
        box: `(low, high)`. No query leaves it, and success is claimed on it only. Without a
            box, queries have entries as large as 1e32.
        max_queries: Never exceeded. When it runs out, the result holds what was found.
        timeout: Seconds, after which the result likewise holds what was found.
        tolerance: Accept any network that matches to this share of the outputs' spread. By
            default the error must be as small as the precision of the answers allows.
        log: A file that keeps every answer, from which a later call resumes.
        executor: Evaluates the batches of queries side by side.
        progress: Is given a line at least every two seconds, at times from another thread.

    Raises:
        OracleError: If the function raises, returns NaN, changes shape or is not deterministic.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds what was found.
    """
    n_inputs = _count("n_inputs", n_inputs, 1, MAX_INPUTS)
    depth = None if depth is None else _count("depth", depth, 1, _MOST_LAYERS)
    if width is not None:
        width, depth = _count("width", width, 0, 1 << 30), depth or 1
        if depth != 1:
            raise InputError("A width can be given for one hidden layer only.")
    limits = None if box is None else as_box(box, n_inputs).check_searchable()
    given = None if activation is None else get_activation(activation)
    accepted, deadline = checked_tolerance(tolerance), deadline_after(timeout)
    with (
        open_log(log, n_inputs) as opened,
        Oracle(
            function,
            n_inputs,
            max_queries=max_queries,
            executor=executor,
            log=opened,
            deadline=deadline,
        ) as oracle,
        Heartbeat(progress, lambda: f"{oracle.queries:,} queries, ") as report,
    ):
        search = Search(
            oracle=oracle,
            rng=generator(rng),
            progress=report,
            centre=np.zeros(n_inputs) if limits is None else limits.centre,
            input_scale=np.ones(n_inputs) if limits is None else limits.radius,
            output_scale=np.ones(1),
            activation=given,
            depth=depth,
            width=width,
            box=None if limits is None else Box(-np.ones(n_inputs), np.ones(n_inputs)),
            limits=limits,
            accepted=accepted,
        )
        return _Run(search).finish()


def _count(name: str, value: int, least: int, most: int) -> int:
    try:
        if least <= operator.index(value) <= most:
            return int(value)
    except TypeError:
        pass
    raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


class _Run:
    def __init__(self, search: Search) -> None:
        self.start = self.search = search
        self.oracle = search.oracle
        self.closest: tuple[float, Network | GatedBlock] | None = None
        self.searches: list[Search] = []
        self.reason = self.reason_under_map = ""
        self.one_layer = self.saturated = False

    def finish(self) -> Recovery:
        try:
            for search, method in self._plan():
                self.search, before = search, self.closest
                if (result := self._try(method)) is not None:
                    return result
                # A later method knows more, unless it is only guessing at an output map, or at
                # a depth that the first look has ruled out.
                if not self.reason or (search.head is PLAIN and not self.one_layer):
                    self.reason = search.reason or self.reason
                if self.closest is not before:
                    self.reason_under_map = "" if search.head is PLAIN else search.reason
        except OutOfTime:
            return self._cut_short("Ran out of time", "Raise the timeout.")
        except BudgetSpent:
            advice = f"Raise max_queries above {self.oracle.max_queries:,}."
            return self._cut_short("Ran out of queries", advice)
        except np.linalg.LinAlgError as error:
            cause = f"The search broke down in linear algebra ({error}). Try another seed."
            return self._failure(Status.NO_FIT, cause)
        except KeyboardInterrupt:
            raise Interrupted(self._cut_short("Interrupted", "")) from None
        return self._failure(Status.NO_FIT, f"Found no network that matches. {self._cause()}")

    def _plan(self) -> Iterator[tuple[Search, Method]]:
        """Direct methods under every possible output map first, then the costly ones."""
        surveys = list[Survey]()
        heads, values = output_maps(self.start)
        if self.start.activation is None and gives_labels(self.start, values):
            self.reason = LABELS
            return
        self.saturated = mostly_saturated(self.start, values)
        for head in heads:
            findings = survey(replace(self.start, head=head))
            self.searches.append(findings.search)
            self.reason = self.reason or obstacle(findings)
            if surveys and _overruled(findings, surveys[0]):
                continue
            surveys.append(findings)
            yield from ((findings.search, method) for method in direct_methods(findings))
        self.one_layer = surveys[0].one_layer
        # Undoing a map that is not there would make a straight function look curved.
        straight = [x for x in surveys[:1] if x.search.head is PLAIN and not x.curved]
        for findings in straight or sorted(surveys, key=lambda x: x.curved):
            if cause := late_obstacle(findings):
                self.reason = cause if findings is surveys[0] else self.reason
                continue
            yield from ((findings.search, method) for method in costly_methods(findings))
            # Layers that were verified do not depend on the output map.
            if findings.search.verified is not None:
                return

    def _try(self, method: Method) -> Recovery | None:
        search = self.search
        check = Check(search, bounded=search.limits is not None)
        search.failure, search.reason = None, ""
        for found in self._candidates(method):
            network = found.network if isinstance(found, Candidate) else found
            search.progress(f"Checking {network.layout} on fresh points")
            try:
                if check.run(network) and self._right_in_wedges(found):
                    return self._success(found, check)
            except Inconclusive as reason:
                self.closest = check.error, search.restore(network)
                return self._failure(Status.NO_FIT, str(reason))
            if self.closest is None or check.error < self.closest[0]:
                self.closest = check.error, search.restore(network)
        return None

    def _right_in_wedges(self, found: Candidate | GatedBlock) -> bool:
        """The check's random points miss the wedges between a layer's nearly parallel neurons."""
        if not isinstance(found, Candidate) or found.audited or len(found.network.hidden) != 1:
            return True
        if not found.network.hidden[0].activation.homogeneous:
            return True
        search = self.search
        search.failures = audit_network(search, found.network)
        search.failure = next(iter(search.failures), None)
        return search.failure is None

    def _candidates(self, method: Method) -> Iterator[Candidate | GatedBlock]:
        """The method's own, and what it gave up on if that may be close enough for the caller."""
        search = self.search
        last = search.best
        for found in method(search):
            last = found.network if isinstance(found, Candidate) else last
            yield found
        if search.approximate and search.best is not None and search.best is not last:
            yield Candidate(search.best)

    def _simplest(self, candidate: Candidate, check: Check) -> Candidate:
        network, search = candidate.network, self.search
        if len(network.hidden) != 1 or list(network.output.weights) != [INPUT, 0]:
            return candidate
        forms = plain_forms(candidate, search, bounded=check.bounded)
        return next((x for x in forms if check.also_passes(x.network)), candidate)

    def _without_strays(self, candidate: Candidate, check: Check) -> Candidate:
        for tidy in () if check.bounded else (without_stray_biases, without_stray_inputs):
            tidier = tidy(candidate.network, self.search.tolerance)
            if tidier is not None and check.also_passes(tidier):
                candidate = candidate._replace(network=tidier)
        return candidate

    def _success(self, found: Candidate | GatedBlock, check: Check) -> Recovery:
        search = self.search
        network: Network | GatedBlock
        if isinstance(found, GatedBlock):
            network, minimal = search.restore(found), False
            marks = identified_in_block(search, found, check.error)
        else:
            candidate = self._simplest(found, check)
            simplified = candidate is not found
            candidate = self._without_strays(candidate, check)
            network = search.restore(without_empty_layer(candidate.network))
            bounds = bounds_after_check(search, candidate, check.error)
            marks = identified(search, candidate._replace(error_bounds=bounds))
            if search.head is PLAIN and any(x.head.name == "softmax" for x in self.searches):
                # The answers add up to one, so these neurons may only imitate a softmax.
                marks = tuple(np.zeros_like(x) for x in marks)
            simplified |= network.is_chain
            minimal = candidate.separate and simplified and len(network.hidden) < 2
            minimal &= not (check.bounded or search.approximate)
            # Noise lets a spare neuron through the check, but does not let it be identified.
            minimal &= search.exact or _total(marks) == sum(network.widths)
        if search.width is not None and sum(network.widths) > search.width:
            self.closest = check.error, network
            return self._failure(
                Status.NO_FIT,
                f"The narrowest match found has {sum(network.widths)} neurons, not {search.width}.",
            )
        return Recovery(
            status=Status.SUCCESS,
            message=" ".join(_account(network, marks, check, minimal=minimal)),
            network=network,
            queries=self.oracle.queries,
            error=check.error,
            identified=marks[: len(network.hidden)],
            minimal=minimal,
            tolerance=search.accepted if search.approximate else None,
            line=search.line,
        )

    def _cause(self) -> str:
        near = self.closest is not None and self.closest[0] < _NEAR_MISS
        # A near miss under an output map shows that the map is there.
        reason = self.reason_under_map if near and self.reason_under_map else self.reason
        confined = any(x.box is not None and x.limits is None for x in self.searches[:1])
        if self.saturated:
            reason = MOSTLY_SATURATED
        elif confined:
            reason = f"{reason} {SATURATED}"
        if self.closest is None or not near:
            return reason
        error, network = self.closest
        if error <= self.search.tolerance:
            reason = SATURATED if confined else reason
            return f"{reason} The closest, {network}, is wrong away from ordinary points."
        return (
            f"{reason} The closest, {network}, is off by {error:.1e} of the spread. "
            "Give a tolerance above that to accept such a match."
        )

    def _cut_short(self, what: str, advice: str) -> Recovery:
        if self.search.best is not None:
            self.closest = np.inf, self.search.restore(self.search.best)
        found = sum(self.closest[1].widths) if self.closest else 0
        message = f"{what} with {found} neurons found, and no check passed. {advice}"
        message += f" {MOSTLY_SATURATED}" if self.saturated else ""
        return self._failure(Status.BUDGET_SPENT, message)

    def _failure(self, status: Status, message: str) -> Recovery:
        if self.closest is None and self.search.best is not None:
            self.closest = np.inf, self.search.restore(self.search.best)
        shape = max(1, self.oracle.n_outputs), self.oracle.n_inputs
        zero = Network(shape[1], (Layer("fc1", {INPUT: np.zeros(shape)}, np.zeros(shape[0])),))
        error, network = self.closest or (np.inf, zero)
        marks = tuple(np.zeros(width, dtype=bool) for width in network.widths)
        for search in self.searches:
            if search.verified is not None:
                kept = identified(search, search.verified)
                if _total(kept) > _total(marks) or not sum(network.widths):
                    error, network, marks = np.inf, search.restore(search.verified.network), kept
        if _total(marks):
            message = f"{message} {_total(marks)} neurons are identified all the same"
            proviso = ", if the log's answers are still the function's"
            message += f"{proviso}." if self.oracle.resumed else "."
        return Recovery(
            status=status,
            message=" ".join(message.split()),
            network=network,
            queries=self.oracle.queries,
            error=error,
            identified=marks,
        )


def _total(marks: tuple[Bools, ...]) -> int:
    return sum(int(layer.sum()) for layer in marks)


def _account(
    network: Network | GatedBlock, marks: tuple[Bools, ...], check: Check, *, minimal: bool
) -> Iterator[str]:
    """What a success does and does not show."""
    search = check.search
    if search.approximate:
        yield (
            f"Matched to the tolerance {search.accepted:g}, and only to that: the function's own "
            "layout and weights may differ."
        )
    else:
        yield "Recovered."
    yield check.scope(network)
    if open_neurons := sum(network.widths) - _total(marks):
        verb = "is" if open_neurons == 1 else "are"
        yield f"{open_neurons} of its neurons {verb} not identified, and may have other weights."
    if count := check.only_to_rounding:
        yield f"Saturated outputs, {count} of {search.n_outputs}, match only to their rounding."
    if search.noise > _NOTABLE_NOISE:
        yield f"The answers carry noise of {search.noise:.0e} of their spread."
    skip = network.layers[-1].weights.get(INPUT) if network.hidden else None
    if (
        skip is not None
        and skip.shape == skip.T.shape
        and np.allclose(skip, np.eye(len(skip)), 0, _RESCALING_ERROR)
    ):
        yield "It is a residual block: its skip connection adds the input."
    elif isinstance(network, Network) and not network.is_chain:
        cause = "neurons that never switch in the box" if check.bounded else "a linear part"
        yield f"Its skip connection stands for {cause}."
    if search.width is not None and sum(network.widths) < search.width:
        yield f"Only {sum(network.widths)} of the {search.width} neurons show in the answers."
    if not search.activation and any(x.activation.name == "tanh" for x in network.hidden):
        yield "Sigmoid would do as well as tanh, with other weights."
    yield f"The width is {'' if minimal else 'not '}proved minimal."


def _overruled(findings: Survey, first: Survey) -> bool:
    """Whether a function only seems straight, since the likelier output map mostly saturates.

    Undoing that map has left a function that varies and is straight, so this one is curved.
    """
    undone = first.search.head.saturates and not first.curved and first.search.best is not None
    return undone and not findings.curved
