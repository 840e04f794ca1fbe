"""Subset sums of vectors: which columns of a matrix add up to a target, within a tolerance?

The problem is NP-hard, so each method serves one kind of instance, and "none" is a separate
answer from "none found". A refutation holds by a margin far beyond the rounding of its search.
"""

import heapq
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats
from netident.numerics.float64 import UNIT, sum_error

_MAX_HALVES = 40
"""Terms for a complete meet in the middle, whose tables then hold a million sums each."""
_QUICK_HALVES = 32
"""With tables of 65,536 sums, it is cheap enough to come before the heuristics."""
_MAX_MEETINGS = 1 << 14
"""Candidates from the tables that are checked. With more, failing proves nothing."""
_MAX_FREE = 12
"""Choices that are enumerated, as one batch of 4,096."""
_MAX_LATTICE = 160
"""Terms. Lattice reduction grows steeply with them, and cannot be interrupted."""
_PROPAGATION_ROUNDS = 150
"""The iteration need not converge, and each round solves a linear system."""
_SURE_ROUNDING = 0.25
"""Choices are rounded at a half, so with half that much doubt no solution is missed."""


class SubsetSearch(NamedTuple):
    """The subset found, or else whether there is proved to be none."""

    chosen: Bools | None = None
    refuted: bool = False

    @property
    def settled(self) -> bool:
        return self.chosen is not None or self.refuted


@dataclass(frozen=True)
class _Problem:
    terms: Floats
    target: Floats
    tolerance: float
    deadline: float

    @property
    def margin(self) -> float:
        """Residuals computed to be above this are truly above the tolerance."""
        size = np.linalg.norm(self.terms, axis=0).sum() + np.linalg.norm(self.target)
        return self.tolerance + 4 * float(sum_error(size, sum(self.terms.shape)))

    def judge(self, candidates: Bools, *, complete: bool = False) -> SubsetSearch:
        """Take the best row of `candidates`; `complete` if no other subset can be a solution."""
        residuals = np.linalg.norm(candidates @ self.terms.T - self.target, axis=1)
        if residuals.min(initial=np.inf) <= self.tolerance:
            return SubsetSearch(candidates[residuals.argmin()])
        return SubsetSearch(refuted=complete and bool((residuals > self.margin).all()))


def subset_sum(
    terms: Floats, target: Floats, tolerance: float, deadline: float, *, thorough: bool = True
) -> SubsetSearch:
    """Find columns of `terms` (m, n) whose sum is within `tolerance` of `target` in length.

    Args:
        deadline: A `time.monotonic` time after which no slow method is started.
        thorough: Also try lattice reduction.
    """
    problem = _Problem(terms, target, tolerance, deadline)
    count = terms.shape[1]
    if count <= _MAX_FREE:
        return problem.judge(_all_subsets(count), complete=True)
    basis, sizes, equations = np.linalg.svd(terms, full_matrices=False)
    rank = int((sizes > problem.margin).sum())
    if not rank:
        return problem.judge(np.zeros((1, count), dtype=bool))
    # Orthonormal equations on signs s = 2 t - 1, and how far each may be off.
    equations, sizes = equations[:rank], sizes[:rank]
    values = basis[:, :rank].T @ (2 * target - terms.sum(axis=1)) / sizes
    noise = 2 * max(tolerance, UNIT * sizes[0]) / sizes

    def attempts() -> Iterator[SubsetSearch]:
        if count - rank <= _MAX_FREE:
            yield _enumerate_free(problem, rank)
        if count <= _QUICK_HALVES:
            yield _meet(problem)
        if rank == 1:
            yield problem.judge(_difference(equations[0], values[0]))
        elif 4 * rank > count:
            yield _propagate(problem, equations, values, noise)
        if time.monotonic() > deadline:
            return
        if thorough and rank > 1 and count <= _MAX_LATTICE:
            yield from _reduce_lattice(problem, equations, values, noise)
        if _QUICK_HALVES < count <= _MAX_HALVES:
            yield _meet(problem)
        yield _relax(problem)

    return next((outcome for outcome in attempts() if outcome.settled), SubsetSearch())


def _all_subsets(count: int) -> Bools:
    return _bits(np.arange(1 << count), count)


def _bits(numbers: np.ndarray, count: int) -> Bools:
    return (numbers[:, None] >> np.arange(count)) & 1 == 1


def _enumerate_free(problem: _Problem, rank: int) -> SubsetSearch:
    """Try every choice of the few terms outside a basis; each leaves one choice for the basis."""
    from scipy.linalg import qr

    order = qr(problem.terms, mode="r", pivoting=True)[1]
    basic, free = order[:rank], order[rank:]
    inverse = np.linalg.pinv(problem.terms[:, basic], rcond=0)
    candidates = np.zeros((1 << len(free), len(order)), dtype=bool)
    candidates[:, free] = _all_subsets(len(free))
    candidates[:, basic] = (problem.target - candidates @ problem.terms.T) @ inverse.T > 0.5
    doubt = np.linalg.norm(inverse, axis=1) * problem.margin
    doubt += np.abs(inverse @ problem.terms[:, basic] - np.eye(rank)).sum(axis=1)
    return problem.judge(candidates, complete=bool(doubt.max() < _SURE_ROUNDING))


def _half_sums(numbers: Floats) -> Floats:
    sums = np.zeros(1)
    for number in numbers:
        sums = np.concatenate([sums, sums + number])
    return sums


def _meetings(numbers: Floats, goal: float, window: float | None) -> tuple[Bools, bool]:
    """Subsets that sum to within `window` of `goal`, and whether these are all of them.

    Without a window, the closest one.
    """
    half = len(numbers) // 2
    left, wanted = _half_sums(numbers[:half]), goal - _half_sums(numbers[half:])
    left_order, right_order = np.argsort(left), np.argsort(wanted)
    left, wanted = left[left_order], wanted[right_order]
    if window is None:
        above = np.searchsorted(left, wanted).clip(1, len(left) - 1)
        window = 1.5 * np.abs(left[[above - 1, above]] - wanted).min()
    starts = np.searchsorted(left, wanted - window)
    counts = np.searchsorted(left, wanted + window, "right") - starts
    ends = np.cumsum(counts)
    picks = np.arange(min(ends[-1], _MAX_MEETINGS))
    rights = np.searchsorted(ends, picks, "right")
    lefts = starts[rights] + picks - (ends - counts)[rights]
    halves = _bits(left_order[lefts], half), _bits(right_order[rights], len(numbers) - half)
    return np.hstack(halves), bool(ends[-1] <= _MAX_MEETINGS)


def _meet(problem: _Problem) -> SubsetSearch:
    """Meet in the middle along one generic direction."""
    direction = np.random.default_rng(0).normal(size=len(problem.target))
    direction /= np.linalg.norm(direction)
    numbers, goal = direction @ problem.terms, float(direction @ problem.target)
    candidates, complete = _meetings(numbers, goal, problem.margin)
    return problem.judge(candidates, complete=complete)


def _difference(numbers: Floats, value: float) -> Bools:
    """One equation: shrink it by Karmarkar and Karp's differencing, then meet in the middle."""
    numbers = np.append(numbers, -value)
    heap = [(-abs(number), index) for index, number in enumerate(numbers)]
    heapq.heapify(heap)
    opposed = []
    while len(heap) > _QUICK_HALVES + 2:
        (larger, kept), (smaller, other) = heapq.heappop(heap), heapq.heappop(heap)
        opposed.append((other, kept))
        heapq.heappush(heap, (larger - smaller, kept))
    sizes = -np.array([size for size, _ in heap])
    found, _ = _meetings(sizes, sizes.sum() / 2, None)
    sides = np.zeros((len(found), len(numbers)), dtype=bool)
    sides[:, [index for _, index in heap]] = found
    for other, kept in reversed(opposed):
        sides[:, other] = ~sides[:, kept]
    signs = sides ^ (numbers < 0)
    return signs[:, :-1] == signs[:, -1:]


def _propagate(problem: _Problem, equations: Floats, values: Floats, noise: Floats) -> SubsetSearch:
    """Expectation propagation. It settles large terms first, so it needs few equations."""
    means, variances = np.zeros(equations.shape[1]), np.ones(equations.shape[1])
    floor = np.diag(noise**2 + 1e-12)
    for _ in range(_PROPAGATION_ROUNDS):
        solved = np.linalg.solve((equations * variances) @ equations.T + floor, equations)
        leverage = np.maximum(np.einsum("ij,ij->j", equations, solved), 1e-30)
        # What the other signs and the equations say of each sign.
        told = means + (values - equations @ means) @ solved / leverage
        doubt = np.maximum(1 / leverage - variances, 1e-12)
        if (
            outcome := problem.judge(told[None] > 0)
        ).settled or time.monotonic() > problem.deadline:
            return outcome
        belief = np.tanh(told / doubt)
        fresh = 1 / np.clip(1 / np.maximum(1 - belief**2, 1e-9) - 1 / doubt, 0.1, None)
        means += 0.3 * (belief + fresh * (belief - told) / doubt - means)
        variances += 0.3 * (fresh - variances)
    return SubsetSearch()


def _reduce_lattice(
    problem: _Problem, equations: Floats, values: Floats, noise: Floats
) -> Iterator[SubsetSearch]:
    """The signs are a short vector of a lattice (Coster et al.). Feed in digits until it shows."""
    from flint import fmpz_mat

    count = equations.shape[1]
    signs = np.vstack([2 * np.eye(count, count + 1), np.ones(count + 1)])
    rows = np.vstack([equations.T, -values[None]]).T
    digits = np.log2(np.sqrt(count) / noise).clip(0, 48)
    step = max(2.0, count / (2 * len(values)))
    for level in np.arange(3 * step, digits.max() + step, step):
        misses = (signs @ rows.T) * 2 ** np.minimum(level, digits)
        basis = np.rint(16 * np.hstack([signs, misses])).astype(np.int64)
        reduced = fmpz_mat(basis.tolist()).lll(delta=0.99)
        signs = np.array(reduced.tolist(), dtype=np.float64)[:, : count + 1] / 16
        yield problem.judge(signs[:, :-1] * signs[:, -1:] > 0)
        if time.monotonic() > problem.deadline:
            return


def _relax(problem: _Problem) -> SubsetSearch:
    """Least squares over the cube. Its residual may separate the target from every subset sum."""
    from scipy.optimize import lsq_linear

    unit = max(float(np.abs(problem.terms).max()), UNIT)
    shares = lsq_linear(problem.terms / unit, problem.target / unit, (0, 1), "bvls").x
    normal = problem.target - problem.terms @ shares
    clearance = normal @ problem.target - np.maximum(normal @ problem.terms, 0).sum()
    if clearance > problem.margin * np.linalg.norm(normal):
        return SubsetSearch(refuted=True)
    return problem.judge(shares[None] > 0.5)
