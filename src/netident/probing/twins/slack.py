"""The moves of the weights that leave the outputs on some points unchanged, to first order."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, Ints, row_batches
from netident.network import Network
from netident.network.derivatives import pull_back
from netident.network.parameters import split
from netident.oracle.counting import OutOfTime
from netident.probing.gauge import movable_parameters
from netident.probing.thresholds import RANK_CUTOFF

MAX_UNKNOWNS = 3200
"""Their Gram matrix is factored many times, at a cost in the cube of this."""
_MIN_UNKNOWNS = 800
"""With very many points the limit on work would leave too few to hold a free direction."""
_MAX_WORK = 2e11
"""Multiplications for one Gram matrix, which is a few seconds."""
_KEPT = 1 << 23
"""The most entries of the Jacobian that are held at once."""
_SMALL_BASIS = 500
"""A basis of this many free directions is cheap to form, whatever the rank."""
_QR_WORK = 5e8
"""Systems this small are factored directly. Larger ones go through their faster Gram matrix."""
_FEWEST_MIXTURES, _EQUATIONS_PER_UNKNOWN = 16, 16
"""Past both, a point's outputs enter the Jacobian as fewer random mixtures. That can only lower
its rank, so it never makes weights look determined."""
_STILL = 1e-7
"""Of a unit move. Rounding gives an unknown that cannot move up to about the root of a roundoff."""


class Unknowns:
    """The parameters that may move: all, or if those are too many, the least constrained.

    Attributes:
        indices: Their places in `flatten(network)`, in increasing order.
        left_out: Over all parameters, those that were left out for reasons of size.
        starved: For each layer, the neurons that affect fewer points than they have weights.
    """

    def __init__(self, network: Network, points: Floats, rng: np.random.Generator) -> None:
        self.n_parameters = network.n_parameters
        places = [rows.astype(np.intp) for rows in split(network, np.arange(self.n_parameters))]
        surplus = [np.full(len(rows), -rows.shape[1]) for rows in places]
        for batch in row_batches(len(points), network.n_inputs + sum(map(len, places))):
            seed = rng.normal(size=(len(points[batch]), network.n_outputs))
            gradients, _ = pull_back(network, points[batch], seed, to_input=False)
            for layer in gradients.keys() & range(len(places)):
                surplus[layer] += np.count_nonzero(gradients[layer], axis=0)
        self.starved: list[Bools] = [counts < 0 for counts in surplus]

        self.left_out: Bools = movable_parameters(network)
        movable = np.flatnonzero(self.left_out)
        ranks = np.concatenate([x.repeat(y.shape[1]) for x, y in zip(surplus, places, strict=True)])
        limit = int(np.sqrt(_MAX_WORK / (len(points) * network.n_outputs)))
        if (ranks[movable] < 0).sum() > MAX_UNKNOWNS:
            # Each starved neuron is free by itself, so one is enough for a twin.
            limit = max(x.shape[1] for x, y in zip(places, self.starved, strict=True) if y.any())
        limit = np.clip(limit, _MIN_UNKNOWNS, MAX_UNKNOWNS)
        self.indices: Ints = np.sort(movable[np.argsort(ranks[movable], kind="stable")[:limit]])
        self.left_out[self.indices] = False
        self._entries = [np.nonzero(np.isin(rows, self.indices)) for rows in places]

    def __len__(self) -> int:
        return len(self.indices)

    def embed(self, move: Floats) -> Floats:
        """A move of the unknowns as a move of all parameters."""
        full = np.zeros(self.n_parameters)
        full[self.indices] = move
        return full

    def derivatives(
        self, network: Network, gradients: Mapping[int, Floats], values: Mapping[int, Floats]
    ) -> Floats:
        """From the results of a reverse pass on n rows, (..., n, unknowns) derivatives."""
        lead = next(iter(gradients.values())).shape[:-1]
        result, start = np.zeros((*lead, len(self))), 0
        for index, (neurons, columns) in enumerate(self._entries):
            if index in gradients and len(neurons):
                sources = [values[source] for source in network.layers[index].weights]
                read = np.column_stack([*sources, np.ones(lead[-1])])
                part = result[..., start : start + len(neurons)]
                np.multiply(gradients[index].take(neurons, -1), read.take(columns, -1), out=part)
            start += len(neurons)
        return result

    def gradients(self, network: Network, points: Floats, seed: Floats) -> Floats:
        """The (..., points, unknowns) derivatives of `sum(seed * outputs)` at each point."""
        return self.derivatives(network, *pull_back(network, points, seed, to_input=False))


class Slack:
    """The Jacobian of the outputs on `points`, factored to show its rank.

    Attributes:
        rank: Its numerical rank, with all columns scaled to one length.
        work: About how many operations the factoring and `basis` take.

    Raises:
        OutOfTime: If the deadline passes while the Jacobian is computed.
    """

    def __init__(
        self, network: Network, points: Floats, unknowns: Unknowns, deadline: float = math.inf
    ) -> None:
        from scipy.linalg import lapack, qr

        self.network, self.points, self.unknowns = network, points, unknowns
        enough = max(_FEWEST_MIXTURES, -(-_EQUATIONS_PER_UNKNOWN * len(unknowns) // len(points)))
        self._per_point, self._deadline = min(network.n_outputs, enough), deadline
        self.equations = len(points) * self._per_point
        self.work = max(self.equations, len(unknowns)) * len(unknowns) ** 2
        self._jacobian = None
        held = self.equations * (len(unknowns) + network.n_outputs)
        self._kept = list(self._compute()) if held <= _KEPT else None
        if self.work <= _QR_WORK:
            jacobian = np.vstack([rows for *_, rows in self._kept or self._compute()])
            self._lengths = _positive(np.linalg.norm(jacobian, axis=0))
            self._jacobian = jacobian / self._lengths
            self._triangle, self._order = qr(self._jacobian, mode="raw", pivoting=True)[1:]
            self.rank = int((np.abs(np.diag(self._triangle)) > RANK_CUTOFF).sum())
        else:
            gram = np.zeros((len(unknowns), len(unknowns)))
            for *_, rows in self._kept or self._compute():
                gram += rows.T @ rows
            self._lengths = _positive(np.sqrt(np.diag(gram)))
            gram /= self._lengths
            gram /= self._lengths[:, None]
            self._triangle, order, rank, _ = lapack.dpstrf(gram.T, RANK_CUTOFF, overwrite_a=True)
            self._order, self.rank = order - 1, min(rank, self.equations)
        self.work += 4 * len(unknowns) * min(self.rank, self.freedom) ** 2

    def _compute(self) -> Iterator[tuple[slice, Floats, Floats]]:
        """For each batch of points: the mixtures of their outputs, and the Jacobian's rows."""
        size, n_outputs = len(self.unknowns), self.network.n_outputs
        row_size = self._per_point * (size + n_outputs + sum(self.network.widths))
        rng = np.random.default_rng(DEFAULT_SEED)
        for batch in row_batches(len(self.points), row_size, _KEPT):
            if time.time() > self._deadline:
                raise OutOfTime
            points = self.points[batch]
            if self.is_complete:
                seeds = np.eye(n_outputs)[:, None, :]
            else:
                seeds = rng.uniform(-1, 1, (self._per_point, len(points), n_outputs))
            rows = self.unknowns.gradients(self.network, points, seeds)
            yield batch, seeds, rows.swapaxes(0, 1).reshape(-1, size)

    def _mixed(self, changes: Floats, seeds: Floats) -> Floats:
        """Changes of some points' outputs, in the order of the Jacobian's rows."""
        if self.is_complete:
            return changes.ravel()
        return np.einsum("knp,np->nk", seeds, changes).ravel()

    def reused_for(self, network: Network) -> Slack | None:
        """This factoring, if `network` has the very same Jacobian, as within one ReLU pattern."""
        reused = copy(self)
        reused.network = network
        pairs = zip(self._kept or [], reused._compute(), strict=False)
        same = self._kept and all(np.array_equal(old[2], new[2]) for old, new in pairs)
        return reused if same else None

    @property
    def absorbs_any_change(self) -> bool:
        """Whether the unknowns can move every output on every point as they like."""
        return self.rank == len(self.points) * self.network.n_outputs

    @property
    def is_complete(self) -> bool:
        """Whether every output counted, so that what moves freely here does so in fact."""
        return self._per_point == self.network.n_outputs

    @property
    def freedom(self) -> int:
        return len(self.unknowns) - self.rank

    @property
    def is_rigid(self) -> bool:
        """Whether the least singular value is clearly above rounding, which pivots can miss."""
        if self.freedom:
            return False
        vector = np.random.default_rng(DEFAULT_SEED).normal(size=self.rank)
        for _ in range(8):
            vector = self._solve(self._solve(vector / np.linalg.norm(vector), transposed=True))
        cutoff = RANK_CUTOFF if self._jacobian is None else RANK_CUTOFF**2
        return bool(np.linalg.norm(vector) * cutoff < 1)

    def _solve(self, right: Floats, *, transposed: bool = False) -> Floats:
        from scipy.linalg import solve_triangular

        leading = self._triangle[: self.rank, : self.rank]
        return solve_triangular(leading, right, trans=int(transposed), check_finite=False)

    @cached_property
    def _scaled_moves(self) -> Floats:
        moves = np.zeros((len(self.unknowns), self.freedom))
        moves[self._order[: self.rank]] = -self._solve(self._triangle[: self.rank, self.rank :])
        moves[self._order[self.rank :]] = np.eye(self.freedom)
        return moves

    @cached_property
    def basis(self) -> Floats:
        """Orthonormal columns that span the moves which change no output."""
        return np.linalg.qr(self._scaled_moves / self._lengths[:, None])[0]

    @cached_property
    def _constraints(self) -> Floats:
        """Orthonormal columns that span the moves at right angles to those."""
        rows = np.empty((self.rank, len(self.unknowns)))
        rows[:, self._order] = np.triu(self._triangle[: self.rank])
        return np.linalg.qr((rows * self._lengths).T)[0]

    def free_part(self, moves: Floats) -> Floats:
        """Of each row, the part that changes no output, by the smaller of the two bases."""
        if self.freedom <= max(self.rank, _SMALL_BASIS):
            return moves @ self.basis @ self.basis.T
        # The second pass removes what rounding left of the first.
        for _ in range(2):
            moves = moves - moves @ self._constraints @ self._constraints.T
        return moves

    @property
    def moving(self) -> Bools:
        """The unknowns that take part in such a move."""
        return np.abs(self._scaled_moves).max(axis=1, initial=0) > _STILL

    def move_for(self, changes: Floats) -> Floats:
        """A short move of the unknowns that changes the (points, outputs) values by `changes`."""
        batches = self._kept or self._compute()
        if self._jacobian is not None:
            wanted = np.concatenate([self._mixed(changes[x], seeds) for x, seeds, _ in batches])
            return np.linalg.lstsq(self._jacobian, wanted, rcond=1e-14)[0] / self._lengths
        pulled = sum(self._mixed(changes[x], seeds) @ rows for x, seeds, rows in batches)
        basic, move = self._order[: self.rank], np.zeros(len(self.unknowns))
        move[basic] = self._solve(self._solve((pulled / self._lengths)[basic], transposed=True))
        move /= self._lengths
        return move - self.free_part(move)


def _positive(lengths: Floats) -> Floats:
    return np.where(lengths > 0, lengths, 1.0)
