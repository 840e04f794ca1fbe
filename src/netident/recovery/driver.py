"""`recover`: choose the methods that could apply, and accept only what passes the check."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from netident.activations import ActivationLike, get_activation
from netident.arrays import DEFAULT_SEED, Seed, generator
from netident.errors import InputError
from netident.files import PathLike
from netident.network import INPUT, Box, BoxLike, Layer, Network, as_box
from netident.network.outcome import Recovery, Status
from netident.oracle import BudgetSpent, Function, Oracle
from netident.oracle.log import open_log
from netident.parallel import Progress, silent
from netident.recovery.check import Check
from netident.recovery.heads import PLAIN
from netident.recovery.methods import Method, costly_methods, direct_methods, obstacle
from netident.recovery.search import Search
from netident.recovery.shallow.candidate import Candidate, without_empty_layer
from netident.recovery.shallow.narrowing import plain_forms
from netident.recovery.survey import output_maps, survey

MAX_INPUTS = 100_000


def recover(
    function: Function,
    n_inputs: int,
    *,
    activation: ActivationLike | None = None,
    depth: int | None = None,
    width: int | None = None,
    box: BoxLike | None = None,
    max_queries: int | None = None,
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
        log: A file that keeps every answer, from which a later call resumes.
        executor: Evaluates the batches of queries side by side.

    Raises:
        OracleError: If the function raises, returns NaN, changes shape or is not deterministic.
    """
    n_inputs = _count("n_inputs", n_inputs, 1, MAX_INPUTS)
    depth = None if depth is None else _count("depth", depth, 1, 64)
    if width is not None:
        width, depth = _count("width", width, 0, 1 << 30), depth or 1
        if depth != 1:
            raise InputError("A width can be given for one hidden layer only.")
    limits = None if box is None else as_box(box, n_inputs).check_searchable()
    given = None if activation is None else get_activation(activation)
    with (
        open_log(log, n_inputs) as opened,
        Oracle(
            function, n_inputs, max_queries=max_queries, executor=executor, log=opened
        ) as oracle,
    ):
        search = Search(
            oracle=oracle,
            rng=generator(rng),
            progress=progress,
            centre=np.zeros(n_inputs) if limits is None else limits.centre,
            input_scale=np.ones(n_inputs) if limits is None else limits.radius,
            output_scale=np.ones(1),
            activation=given,
            depth=depth,
            width=width,
            box=None if limits is None else Box(-np.ones(n_inputs), np.ones(n_inputs)),
            limits=limits,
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
        self.closest: tuple[float, Network] | None = None
        self.reason = ""

    def finish(self) -> Recovery:
        try:
            for search, method in self._plan():
                self.search = search
                if result := self._try(method):
                    return result
                # A later method knows more, unless it is only guessing at an output map.
                if search.head is PLAIN or not self.reason:
                    self.reason = search.reason or self.reason
        except BudgetSpent:
            if self.search.best is not None:
                self.closest = np.inf, self.search.restore(self.search.best)
            found = sum(self.closest[1].widths) if self.closest else 0
            return self._failure(
                Status.BUDGET_SPENT,
                f"Ran out of queries with {found} neurons found, and no check passed. "
                f"Raise max_queries above {self.oracle.max_queries:,}.",
            )
        return self._failure(Status.NO_FIT, f"Found no network that matches. {self.reason}".strip())

    def _plan(self) -> Iterator[tuple[Search, Method]]:
        """Direct methods under every possible output map first, then the costly ones."""
        surveys = []
        for head in output_maps(self.start):
            surveys.append(findings := survey(replace(self.start, head=head)))
            self.reason = self.reason or obstacle(findings)
            yield from ((findings.search, method) for method in direct_methods(findings))
        # Undoing a map that is not there would make a straight function look curved.
        straight = [x for x in surveys[:1] if x.search.head is PLAIN and not x.curved]
        for findings in straight or surveys:
            yield from ((findings.search, method) for method in costly_methods(findings))

    def _try(self, method: Method) -> Recovery | None:
        search = self.search
        check = Check(search, bounded=search.limits is not None)
        search.failure = None
        for candidate in method(search):
            search.progress(f"Checking {candidate.network.layout} on fresh points")
            if check.run(candidate.network):
                return self._success(self._simplest(candidate, check), check)
            if self.closest is None or check.error < self.closest[0]:
                self.closest = check.error, search.restore(candidate.network)
        return None

    def _simplest(self, candidate: Candidate, check: Check) -> Candidate:
        network, search = candidate.network, self.search
        if len(network.hidden) != 1 or list(network.output.weights) != [INPUT, 0]:
            return candidate
        # A skip that the check would not notice counts as none.
        tolerance = np.sqrt(search.n_outputs) * search.tolerance / 4
        forms = plain_forms(candidate, search.activation, tolerance, bounded=check.bounded)
        return next((x for x in forms if check.also_passes(x.network)), Candidate(network))

    def _success(self, candidate: Candidate, check: Check) -> Recovery:
        search = self.search
        network = search.restore(without_empty_layer(candidate.network))
        if search.width is not None and sum(network.widths) > search.width:
            self.closest = check.error, network
            return self._failure(
                Status.NO_FIT,
                f"The narrowest match found has {sum(network.widths)} neurons, not {search.width}.",
            )
        minimal = candidate.separate and not check.bounded
        return Recovery(
            status=Status.SUCCESS,
            message=" ".join(_account(network, check, minimal=minimal)),
            network=network,
            queries=self.oracle.queries,
            error=check.error,
            minimal=minimal,
            line=search.line,
        )

    def _failure(self, status: Status, message: str) -> Recovery:
        if self.closest is None and self.search.best is not None:
            self.closest = np.inf, self.search.restore(self.search.best)
        shape = max(1, self.oracle.n_outputs), self.oracle.n_inputs
        zero = Network(shape[1], (Layer("fc1", {INPUT: np.zeros(shape)}, np.zeros(shape[0])),))
        error, network = self.closest or (np.inf, zero)
        return Recovery(
            status=status,
            message=message,
            network=network,
            queries=self.oracle.queries,
            error=error,
        )


def _account(network: Network, check: Check, *, minimal: bool) -> Iterator[str]:
    """What a success does and does not show."""
    search = check.search
    yield f"Recovered. {check.scope(network)}"
    if search.noise > 1e-12:
        yield f"The answers carry noise of {search.noise:.0e} of their spread."
    if not network.is_chain:
        cause = "neurons that never switch in the box" if check.bounded else "a linear part"
        yield f"Its skip connection stands for {cause}."
    if search.width is not None and sum(network.widths) < search.width:
        yield f"Only {sum(network.widths)} of the {search.width} neurons show in the answers."
    if not search.activation and any(x.activation.name == "tanh" for x in network.hidden):
        yield "Sigmoid would do as well as tanh, with other weights."
    yield f"The width is {'' if minimal else 'not '}proved minimal."
