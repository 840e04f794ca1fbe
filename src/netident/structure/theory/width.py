"""The narrowest layer of ReLU-like neurons with given kinks and a given linear remainder.

Each of the n kinks needs a neuron, whose only freedom is the way it faces. A second neuron on
kink `k` adds any linear term along its normal; a pair of neurons elsewhere adds any term of rank
one. So the least width is n plus the least `doubled + 2 * pairs` over all orientations, which
for one output is 0, 1 or 2.
"""

import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from netident.activations import Activation
from netident.arrays import Bools, Floats, Ints
from netident.errors import InputError
from netident.numerics.error_free import exact_matrix
from netident.numerics.float64 import UNIT
from netident.numerics.subset_sums import SubsetSearch
from netident.structure.clones import Symmetry, find_clones
from netident.structure.theory.orientations import Flips
from netident.structure.theory.theorems import has_independent_kinks

_MAX_WORK = 3e9
"""Rough operations that the search by levels may spend, so that its answer repeats."""
_ATTEMPT_OVERHEAD = 2e6
"""What the calls of one attempt cost whatever its size, in the same units."""
_MAX_ENUMERATED = 1 << 20
"""Entries of all the remainders that are tried at once: 8 MB."""
_WORST_CONDITION = 1e6
"""Normals worse than this leave float64 under ten digits, and are ranked exactly instead."""
_GUESSED_RANKS = (1, 2, 4)
"""Each pair of neurons supplies one rank. A guess only ever finds a narrower layer."""
_MAX_ORIENTED = 12
"""Kinks whose orientations are all tried. The count doubles with each."""


class Plan(NamedTuple):
    """Which kinks to flip, which to give a second neuron, and how many pairs to add."""

    flipped: Bools
    doubled: Ints
    pairs: int

    @property
    def extra(self) -> int:
        return len(self.doubled) + 2 * self.pairs


@dataclass(frozen=True, eq=False)
class Narrowest:
    """The layer `outgoing @ g(weights @ x + biases) + constant`. Its first n neurons are the kinks.

    Attributes:
        carriers: Shape (doubled + pairs, d): the normals of the doubled kinks, then the pairs'.
        carried: Shape (p, doubled + pairs). `carried @ carriers` is what the flips leave.
        residual: The part of that remainder which was dropped as within the tolerance.
        fewest_extra: Proved: no layer with fewer extra neurons comes within the tolerance.
        minimal: Proved: no narrower layer with this activation computes the same function.
    """

    weights: Floats
    biases: Floats
    outgoing: Floats
    constant: Floats
    plan: Plan
    carriers: Floats
    carried: Floats
    residual: Floats
    fewest_extra: int
    minimal: bool

    @property
    def flipped(self) -> Bools:
        return self.plan.flipped

    @property
    def extra(self) -> int:
        return self.plan.extra


def narrowest(
    normals: Floats,
    offsets: Floats,
    outgoing: Floats,
    remainder: Floats,
    activation: Activation,
    *,
    tolerance: float,
    seconds: float = 2.0,
) -> Narrowest:
    """Write `outgoing @ g(normals @ x + offsets) + remainder @ x` with the fewest neurons found.

    Args:
        normals: Shape (n, d), with `offsets` (n,), `outgoing` (p, n) and `remainder` (p, d).
        tolerance: A remainder of this Frobenius norm counts as zero.
        seconds: After this long, start no further search.
    """
    gain = linear_gain(activation)
    if not gain:
        raise InputError(f"Pairs of {activation} neurons cannot make a linear term.")
    flips = Flips(normals, gain * outgoing, remainder, tolerance)
    plan, fewest = search(flips, time.monotonic() + seconds)
    signs = np.where(plan.flipped, -1.0, 1.0)
    weights, biases = signs[:, None] * normals, signs * offsets
    left = flips.left_by(plan.flipped)
    carried, carriers = factorise(left, weights[plan.doubled], plan.pairs)

    # gain * z = g(z) - g(-z). A doubled kink has its g(z) already.
    doubled, pairs = np.split(carried / gain, [len(plan.doubled)], axis=1)
    kinks, fresh = outgoing.copy(), carriers[len(plan.doubled) :]
    kinks[:, plan.doubled] += doubled
    constant = outgoing[:, plan.flipped] @ offsets[plan.flipped] - doubled @ biases[plan.doubled]
    minimal = plan.extra == fewest and _are_distinct(normals, offsets, outgoing, activation)
    return Narrowest(
        weights=np.vstack([weights, -weights[plan.doubled], fresh, -fresh]),
        biases=np.concatenate([biases, -biases[plan.doubled], np.zeros(2 * plan.pairs)]),
        outgoing=np.hstack([kinks, -doubled, pairs, -pairs]),
        constant=gain * constant,
        plan=plan,
        carriers=carriers,
        carried=carried,
        residual=left - carried @ carriers,
        fewest_extra=fewest,
        minimal=minimal,
    )


def linear_gain(activation: Activation) -> float:
    """The `c` in `g(z) - g(-z) = c * z`, or zero where no such identity holds."""
    reflection = activation.reflection
    if reflection is None or reflection.sign < 0 or reflection.offset or reflection.pivot:
        return 0.0
    return -reflection.slope


def _are_distinct(
    normals: Floats, offsets: Floats, outgoing: Floats, activation: Activation
) -> bool:
    real = normals.any(axis=1).all() and outgoing.any(axis=0).all()
    clones = find_clones(np.column_stack([normals, offsets]), Symmetry.of(activation))
    return bool(real) and not len(clones.copies) and has_independent_kinks(activation)


def factorise(matrix: Floats, given: Floats, count: int) -> tuple[Floats, Floats]:
    """`matrix` as coefficients times rows: the rows `given`, then `count` of its own.

    Using its own rows, and not singular vectors, keeps simple weights simple.
    """
    if not len(given) + count:
        return matrix[:, :0], given
    own = _leading_rows(matrix - (matrix @ (basis := _basis(given)).T) @ basis, count)
    rows = np.vstack([given, matrix[own]])
    lengths = np.linalg.norm(rows, axis=1)
    lengths[lengths == 0] = 1
    inverse = np.linalg.pinv(rows / lengths[:, None]) / lengths
    coefficients = matrix @ inverse
    coefficients += (matrix - coefficients @ rows) @ inverse
    coefficients[own] = np.eye(len(rows))[len(given) :]
    return coefficients, rows


def _unit(rows: Floats) -> Floats:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 2.0**-1000)


def _basis(rows: Floats) -> Floats:
    return np.linalg.qr(_unit(rows).T)[0].T


def _leading_rows(matrix: Floats, count: int | None = None) -> Ints:
    """`count` rows that are far from dependent; by default as many as there are."""
    from scipy.linalg import qr

    if not matrix.size or count == 0:
        return np.zeros(0, dtype=np.intp)
    triangle, order = qr(matrix.T, mode="r", pivoting=True)
    steps = np.abs(np.diag(triangle))
    return order[: count or int((steps * _WORST_CONDITION > steps[0]).sum())].astype(np.intp)


def _ranks(matrices: Floats, tolerance: float) -> Ints:
    """The least rank within `tolerance`, in the Frobenius norm."""
    squares = np.linalg.svd(matrices, compute_uv=False)[..., ::-1] ** 2
    return (np.sqrt(np.cumsum(squares, axis=-1)) > tolerance).sum(axis=-1)


def search(
    flips: Flips,
    deadline: float,
    accept: Callable[[Plan], bool] = lambda _: True,
    *,
    below: int = sys.maxsize,
) -> tuple[Plan, int]:
    """The best plan found, and a proved lower bound on the extra neurons of any plan.

    Args:
        accept: A further test that a plan must pass, such as one in exact arithmetic.
        below: Only plans with fewer extra neurons than this are of interest.
    """
    nothing = np.zeros(0, dtype=np.intp)
    always = Plan(np.zeros(len(flips.normals), dtype=bool), nothing, min(flips.remainder.shape))
    outcome = flips.cancel(deadline)
    if outcome.chosen is not None and accept(plan := Plan(outcome.chosen, nothing, 0)):
        return plan, 0
    if below <= 1:
        return always, int(outcome.refuted)
    plans = sorted(_guesses(flips), key=lambda plan: (plan.extra, plan.flipped.sum()))
    best = next((plan for plan in plans if plan.extra < always.extra and accept(plan)), always)
    fewest = max(int(outcome.refuted), _unreachable(flips))
    count = len(flips.normals)
    work = _ATTEMPT_OVERHEAD + count**2 * (count + sum(flips.remainder.shape))
    attempts = _MAX_WORK // (work + 8e3 * count**2 * (count > flips.remainder.size > 1))
    for level in range(max(fewest, 1), min(best.extra, below)):
        refuted = True
        for pairs in range(level // 2 + 1):
            for doubled in map(np.array, combinations(range(count), level - 2 * pairs)):
                attempts -= 1
                if attempts < 0 or time.monotonic() > deadline:
                    return best, fewest
                doubled = doubled.astype(np.intp)
                outcome = _attempt(flips, doubled, pairs, deadline)
                if outcome.chosen is not None and accept(
                    plan := Plan(outcome.chosen, doubled, pairs)
                ):
                    return plan, fewest
                refuted &= outcome.refuted
        fewest += refuted and fewest == level
    return best, min(fewest, best.extra)


def _guesses(flips: Flips) -> Iterator[Plan]:
    """Plans for likely orientations: the present one, and those that leave least."""
    flipped = np.zeros(len(flips.normals), dtype=bool)
    yield from _covers(flips, flipped)
    # What is left after one guess shows which directions to leave out of the next.
    for rank in (0, *_GUESSED_RANKS):
        directions = np.linalg.svd(flips.left_by(flipped), full_matrices=False)[2][:rank]
        if rank >= min(flips.remainder.shape) or not (
            fit := flips.modulo(directions).least_squares()
        ):
            return
        previous, flipped = flipped, fit[0] > 0.5
        if (flipped != previous).any():
            yield from _covers(flips, flipped)
        elif rank:
            return


def _covers(flips: Flips, flipped: Bools) -> Iterator[Plan]:
    """Ways to carry what these flips leave: by pairs alone, or with likely kinks doubled."""
    left, normals = flips.left_by(flipped), _unit(flips.normals)
    rank = int(_ranks(left, flips.tolerance))
    yield Plan(flipped, np.zeros(0, dtype=np.intp), rank)
    if not rank or not len(normals):
        return
    _, sizes, directions = np.linalg.svd(left, full_matrices=False)
    distances = np.linalg.norm(
        normals - (normals @ directions[:rank].T) @ directions[:rank], axis=1
    )
    inside = np.flatnonzero(distances <= 8 * flips.margin / sizes[rank - 1])
    spanning = _leading_rows(normals)
    shares = np.linalg.norm(np.linalg.lstsq(normals[spanning].T, left.T)[0], axis=1)
    for doubled in (inside[_leading_rows(normals[inside])], spanning[shares > flips.margin]):
        rest = flips.modulo(_basis(normals[doubled])).left_by(flipped)
        yield Plan(flipped, doubled, int(_ranks(rest, flips.tolerance)))


def _unreachable(flips: Flips) -> int:
    """Extra neurons for the part of the remainder that lies outside the span of every flip.

    Only pairs can read a direction outside the normals' span. Any extra neuron can write one
    outside the span of the outgoing weights.
    """
    bounds = [0]
    sides = ((2, flips.normals, flips.remainder), (1, flips.shifts.T, flips.remainder.T))
    for cost, rows, remainder in sides:
        if len(rows) < rows.shape[1] and (condition := _condition(rows)) < _WORST_CONDITION:
            basis = _basis(rows)
            outside = remainder - (remainder @ basis.T) @ basis
            bounds.append(cost * int(_ranks(outside, _blurred(flips, condition))))
    return max(bounds)


def _condition(rows: Floats) -> float:
    if len(rows) > rows.shape[1]:
        return np.inf
    smallest = np.linalg.svd(_unit(rows), compute_uv=False).min(initial=1.0)
    return float(np.sqrt(len(rows)) / max(smallest, UNIT))


def _blurred(flips: Flips, condition: float) -> float:
    """The margin, widened by the error of projecting along rows of this condition number."""
    return flips.margin + condition * (flips.margin - flips.tolerance)


def _attempt(flips: Flips, doubled: Ints, pairs: int, deadline: float) -> SubsetSearch:
    """Find flips after which these doubled kinks and this many pairs are enough."""
    condition = _condition(flips.normals[doubled])
    if condition > _WORST_CONDITION:
        # Dependent normals do no more than a subset of them, which an earlier level tried.
        return SubsetSearch(refuted=exact_matrix(flips.normals[doubled]).rank() < len(doubled))
    margin = _blurred(flips, condition)
    free = np.setdiff1d(np.arange(len(flips.normals)), doubled)
    rest = flips.modulo(_basis(flips.normals[doubled]))
    rest = Flips(rest.normals[free], rest.shifts[:, free], rest.remainder, margin)
    if pairs:
        outcome = _enumerate(rest, pairs, flips.tolerance)
    else:
        outcome = rest.cancel(deadline, thorough=False)
    if outcome.chosen is None:
        return outcome
    if _ranks(rest.left_by(outcome.chosen), flips.tolerance) > pairs:
        return SubsetSearch()
    flipped = np.zeros(len(flips.normals), dtype=bool)
    flipped[free] = outcome.chosen
    return SubsetSearch(flipped)


def _enumerate(flips: Flips, rank: int, tolerance: float) -> SubsetSearch:
    """Try every orientation for a remainder of at most this rank."""
    count = len(flips.normals)
    if count > _MAX_ORIENTED or flips.remainder.size << count > _MAX_ENUMERATED:
        return SubsetSearch()
    choices = np.array(list(product((False, True), repeat=count)), dtype=bool)
    left = flips.remainder + (choices[:, None, :] * flips.shifts) @ flips.normals
    possible = np.flatnonzero(_ranks(left, flips.margin) <= rank)
    if not len(possible):
        return SubsetSearch(refuted=True)
    return SubsetSearch(choices[possible[_ranks(left[possible], tolerance).argmin()]])
