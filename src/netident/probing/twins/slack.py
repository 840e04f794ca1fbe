"""The moves of the weights that leave the outputs on some points unchanged, to first order."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property

import numpy as np

from netident.arrays import DEFAULT_SEED, Bools, Floats, Ints, row_batches
from netident.network import Network
from netident.network.derivatives import pull_back
from netident.network.parameters import split
from netident.probing.gauge import movable_parameters

MAX_UNKNOWNS = 3200
_MIN_UNKNOWNS = 800
_MAX_WORK = 2e11
_KEPT = 1 << 23
"""The most entries of the Jacobian that are held at once."""
_QR_WORK = 5e8
"""Systems this small are factored directly. Larger ones go through their faster Gram matrix."""
_QR_CUTOFF, _GRAM_CUTOFF = 1e-11, 1e-11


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
            gradients, _ = pull_back(network, points[batch], seed)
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
        return self.derivatives(network, *pull_back(network, points, seed))


class Slack:
    """The Jacobian of the outputs on `points`, factored to show its rank.

    Attributes:
        rank: Its numerical rank, with all columns scaled to one length.
        work: About how many operations the factoring and `basis` take.
    """

    def __init__(self, network: Network, points: Floats, unknowns: Unknowns) -> None:
        from scipy.linalg import lapack, qr

        self.network, self.points, self.unknowns = network, points, unknowns
        self.equations = len(points) * network.n_outputs
        self.work = max(self.equations, len(unknowns)) * len(unknowns) ** 2
        self._jacobian = None
        self._kept = list(self._compute()) if self.equations * len(unknowns) <= _KEPT else None
        if self.work <= _QR_WORK:
            jacobian = np.vstack([rows for _, rows in self._kept or self._compute()])
            self._lengths = _positive(np.linalg.norm(jacobian, axis=0))
            self._jacobian = jacobian / self._lengths
            self._triangle, self._order = qr(self._jacobian, mode="raw", pivoting=True)[1:]
            self.rank = int((np.abs(np.diag(self._triangle)) > _QR_CUTOFF).sum())
        else:
            gram = np.zeros((len(unknowns), len(unknowns)))
            for _, rows in self._kept or self._compute():
                gram += rows.T @ rows
            self._lengths = _positive(np.sqrt(np.diag(gram)))
            gram /= self._lengths
            gram /= self._lengths[:, None]
            self._triangle, order, rank, _ = lapack.dpstrf(gram.T, _GRAM_CUTOFF, overwrite_a=True)
            self._order, self.rank = order - 1, min(rank, self.equations)
        self.work += 4 * len(unknowns) * self.freedom**2

    def _compute(self) -> Iterator[tuple[slice, Floats]]:
        size, seeds = len(self.unknowns), np.eye(self.network.n_outputs)[:, None, :]
        for batch in row_batches(len(self.points), len(seeds) * size, _KEPT):
            rows = self.unknowns.gradients(self.network, self.points[batch], seeds)
            yield batch, rows.swapaxes(0, 1).reshape(-1, size)

    def reused_for(self, network: Network) -> Slack | None:
        """This factoring, if `network` has the very same Jacobian, as within one ReLU pattern."""
        reused = copy(self)
        reused.network = network
        pairs = zip(self._kept or [], reused._compute(), strict=False)
        same = self._kept and all(np.array_equal(old[1], new[1]) for old, new in pairs)
        return reused if same else None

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
        cutoff = _GRAM_CUTOFF if self._jacobian is None else _QR_CUTOFF**2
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

    @property
    def moving(self) -> Bools:
        """The unknowns that take part in such a move."""
        return np.abs(self._scaled_moves).max(axis=1, initial=0) > 1e-7

    def move_for(self, changes: Floats) -> Floats:
        """A short move of the unknowns that changes the (points, outputs) values by `changes`."""
        if self._jacobian is not None:
            return np.linalg.lstsq(self._jacobian, changes.ravel(), rcond=1e-14)[0] / self._lengths
        pulled = sum(changes[batch].ravel() @ rows for batch, rows in self._kept or self._compute())
        basic, move = self._order[: self.rank], np.zeros(len(self.unknowns))
        move[basic] = self._solve(self._solve((pulled / self._lengths)[basic], transposed=True))
        move /= self._lengths
        return move - self.basis @ (move @ self.basis)


def _positive(lengths: Floats) -> Floats:
    return np.where(lengths > 0, lengths, 1.0)
