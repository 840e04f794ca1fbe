"""Choosing between peeling, which needs exact answers from far away, and fitting near by."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.activations import Activation, get_activation
from netident.arrays import Floats
from netident.fitting import grow_fit_prune
from netident.fitting.chain import Chain, base_of
from netident.fitting.restarts import COMMON_ACTIVATIONS
from netident.network import INPUT, Layer, Network
from netident.recovery.candidate import Candidate
from netident.recovery.deep_smooth.lone_layer import measure_lone_layer
from netident.recovery.deep_smooth.normals import find_normals
from netident.recovery.deep_smooth.peeling import peeled_candidates
from netident.recovery.deep_smooth.span import MAX_RANK, input_span
from netident.recovery.deep_smooth.students import SHORT_ROUNDS, Students
from netident.recovery.search import Search, radii

_WIDEST_FITTED = 200
"""After a wider first layer only a few neurons can be fitted, and a failure takes minutes."""
_FEWEST_INPUTS_TO_TRY = 9
"""With fewer, corners span so little of a wide layer that such a table is seldom worth it."""
_FEW_INPUTS = 32
"""Up to here, finding the span of the gradients costs more than it saves."""
_ROWS_PER_INPUT = 150
"""A few rows for each weight of a layer of some thirty neurons."""
_SPOT_CHECKS, _MOST_REFITTED = 30, 2_000
"""Points that show whether a fit is needed, and the parameters that it can take in seconds."""
# Between these errors a peeled network is nearly right, and worth a fit.
_SHARP, _NEAR = 1e-10, 1e-3

_FAR, _BOUNDED = 2.0**30, 2.0**15
"""At the first radius, steps stay far below the second number and kinks grow far above it."""


def deep_smooth_candidates(search: Search) -> Iterator[Candidate]:
    """Networks that match the rows they were tried on. The work is bounded."""
    if (skip := search.identity) is not None and search.adds_input():
        yield from map(Candidate, _residual_candidates(search, skip))
        return
    activations = _possible_activations(search)
    first = activations[0]
    exact_and_free = search.box is None and search.exact
    peelable = exact_and_free and first.is_step and np.isfinite(first.reach) and search.depth != 1
    if peelable and (rough := find_normals(search)) is not None:
        tanh = base_of(first).name == "tanh"
        if (
            len(rough) > _WIDEST_FITTED
            and search.n_inputs < _FEWEST_INPUTS_TO_TRY
            and tanh
            and not search.depth
        ):
            measure_lone_layer(search, first)
            search.reason = (
                f"Its first layer has over {_WIDEST_FITTED} neurons, so only that layer was "
                "measured, and the outputs are left at zero. Its biases are estimates that the "
                "later layers can distort, so no neuron counts as identified. Give the depth to "
                "try fitting the later layers, if those are narrow."
            )
            return
        for network in peeled_candidates(search, rough, base_of(first)):
            network = Chain.of(network).rewritten([first] * len(network.hidden)).network
            search.best = _settled(search, network)
            yield Candidate(search.best, separate=search.best is network)
    yield from map(Candidate, _fitted_candidates(search, activations))


def _residual_candidates(search: Search, skip: Floats) -> Iterator[Network]:
    """Far away the input drowns the branch beside it, so that is fitted near the origin."""

    def with_skip(network: Network) -> Network:
        output = network.output
        joined = Layer(output.name, {**output.weights, INPUT: skip}, output.bias)
        return replace(network, layers=(*network.hidden, joined))

    branch = replace(search, minus=Network.from_layers([skip], None, []), best=None)
    try:
        yield from map(with_skip, _fitted_candidates(branch, _possible_activations(branch)))
    finally:
        search.best = with_skip(branch.best) if branch.best and branch.best.hidden else search.best
        search.reason = branch.reason


def _possible_activations(search: Search) -> list[Activation]:
    if search.activation:
        return [search.activation]
    smooth = [g for g in map(get_activation, COMMON_ACTIVATIONS) if not g.piecewise_linear]
    if search.box is not None:
        return smooth
    points = search.sample(4)
    bounded = radii(search(_FAR * points)).max() < _BOUNDED
    return [g for g in smooth if g.is_step == bounded]


def _settled(search: Search, network: Network) -> Network:
    """Spare neurons can cancel on every corner and not between. Ordinary points expose them."""
    points = search.sample(_SPOT_CHECKS)
    error = np.abs(network(points) - search(points)).max()
    if not _SHARP < error < _NEAR or network.n_parameters > _MOST_REFITTED:
        return network
    count = 2 * network.n_parameters // search.n_outputs + _SPOT_CHECKS
    points = _spread_out(search, np.eye(search.n_inputs), count)
    g = network.hidden[0].activation
    return grow_fit_prune(
        points,
        search(points),
        g,
        start=network,
        effort=2,
        rng=search.rng,
        deadline=search.oracle.deadline,
    )


def _fitted_candidates(search: Search, activations: list[Activation]) -> Iterator[Network]:
    span = input_span(search) if search.n_inputs > _FEW_INPUTS else None
    if span is None and search.n_inputs > MAX_RANK:
        search.reason = f"It depends on more than {MAX_RANK // 2} directions, too many to fit."
        return
    basis = np.eye(search.n_inputs) if span is None else span

    def draw(count: int) -> tuple[Floats, Floats]:
        points = _spread_out(search, basis, count)
        return points @ basis.T, search(points)

    # Exact answers from far away have ruled out one layer, unless its methods left a candidate.
    shallow = search.best is not None and len(search.best.widths) == 1
    depths = (2, 3) if search.box is None and search.exact and not shallow else (1, 2, 3)
    first_rows = int(_ROWS_PER_INPUT * (len(basis) + 2) / min(search.n_outputs, 9) ** 0.5)
    students = Students(search, draw, first_rows, SHORT_ROUNDS)
    known = search.best
    start = (
        _composed(known, basis.T) if known and known.is_chain and all(known.widths or [0]) else None
    )
    try:
        for student in students.matches(
            activations, (search.depth,) if search.depth else depths, start
        ):
            search.best = _composed(student, basis)
            yield search.best
    finally:
        if students.best:
            search.best = _composed(students.closest[1], basis)
    error = students.closest[0]
    search.reason = f"Fitting got no closer than {error:.0e} of the spread, with {search.best}."
    if search.limits is not None:
        search.reason += " Gated blocks and large smooth networks need a run without a box."


def _spread_out(search: Search, basis: Floats, count: int) -> Floats:
    """Points within the span at several scales: bends tell neurons apart best beyond the usual."""
    scales = 2.0 ** search.rng.uniform(-1, 1.3, (count, 1))
    points = scales * search.rng.standard_normal((count, len(basis))) @ basis
    return points if search.box is None else search.box.clip(points)


def _composed(network: Network, basis: Floats) -> Network:
    """`network(basis @ x)`."""
    chain = Chain.of(network)
    first = chain.matrices[0]
    return chain.with_matrices(0, np.c_[first[:, :-1] @ basis, first[:, -1]]).network
