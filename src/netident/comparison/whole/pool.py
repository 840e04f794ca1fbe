"""The units seen so far in one trial, of either model, and the search for a partner among them."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from netident.arrays import Floats, Ints, row_batches
from netident.comparison.whole.sites import SKETCH, Symmetry, fit

_DIGEST = 24
"""Dimensions in which the nearest unit is sought. The whole sketch then has to agree."""
_PROBES = 12
"""Units of a site that are looked for everywhere, to learn where the others' partners are."""
_WINDOW = 1024
"""In a wide site, units are sorted by one coordinate, and a partner is sought this far away."""
_IN_MEMORY = 1 << 30
"""Bytes of free values. Further ones go to a scratch file."""


@dataclass(eq=False)
class Group:
    """Units of one site that were new, and so were given free values.

    Attributes:
        side: 0 or 1, the model that they belong to.
        rows: Which of the site's units they are.
        worst: For each model, the largest mismatch of a unit that took each value, or -1.
    """

    side: int
    node: int
    rows: Ints
    sketch: Floats
    digest: Floats
    values: Floats
    worst: Floats = field(init=False)

    def __post_init__(self) -> None:
        self.worst = np.full((2, len(self.rows)), -1.0)


class _Shelf:
    """The groups of one kind and length, with all their digests in one array."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self.starts = [0]
        self._digests = np.empty((0, 0))

    @property
    def digests(self) -> Floats:
        return self._digests[: self.starts[-1]]

    def add(self, group: Group) -> None:
        start, stop = self.starts[-1], self.starts[-1] + len(group.rows)
        if stop > len(self._digests):
            self._digests = np.resize(self._digests, (2 * stop, group.digest.shape[1]))
        self._digests[start:stop] = group.digest
        self.groups.append(group)
        self.starts.append(stop)


class Pool:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.shelves: dict[tuple[str, int], _Shelf] = defaultdict(_Shelf)
        self._held = 0
        self._projection = np.random.default_rng(seed).normal(size=(SKETCH, _DIGEST))

    def digest(self, sketch: Floats, symmetry: Symmetry) -> Floats:
        short = sketch
        if sketch.shape[1] > _DIGEST:
            short = sketch @ self._projection[: sketch.shape[1]]
        if symmetry.homogeneity is None:
            return short
        norms = np.linalg.norm(short, axis=1, keepdims=True)
        return short / np.where(norms > 0, norms, 1)

    def keep(self, values: Floats) -> Floats:
        self._held += values.nbytes
        if self._held <= _IN_MEMORY:
            return values
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.float64, "w+", shape=values.shape)
        mapped[:] = values
        return np.asarray(mapped)

    def partners(
        self, key: tuple[str, int], sketch: Floats, symmetry: Symmetry, limit: Floats
    ) -> Iterator[tuple[Group, Ints, Ints]]:
        """Rows of this sketch, with their nearest units in a group, if those are within `limit`."""
        if key not in self.shelves or not len(sketch):
            return
        shelf, digest = self.shelves[key], self.digest(sketch, symmetry)
        best, chosen = np.nextafter(limit, np.inf), np.full((2, len(sketch)), -1)

        def search(number: int, rows: Ints) -> bool:
            group = shelf.groups[number]
            found = nearest(digest[rows], group.digest, symmetry)
            mismatch = fit(sketch[rows], group.sketch[found], symmetry)[1]
            better = mismatch <= best[rows]
            best[rows[better]] = mismatch[better]
            chosen[0, rows[better]], chosen[1, rows[better]] = number, found[better]
            return bool(better.any())

        every, rng = np.arange(len(sketch)), np.random.default_rng(self.seed)
        doubtful, searched = every, set[int]()
        while len(doubtful):
            probes = rng.permutation(doubtful)[:_PROBES]
            found = nearest(digest[probes], shelf.digests, symmetry)
            numbers = set((np.searchsorted(shelf.starts, found, "right") - 1).tolist()) - searched
            hits = [number for number in sorted(numbers) if search(number, probes)]
            for number in hits:
                search(number, every)
            searched.update(hits)
            # One that fits far worse than the rest may have a better partner somewhere else.
            usual = np.median(best / np.maximum(limit, np.finfo(float).tiny)) * limit
            doubtful = every[((chosen[0] < 0) | (best > 16 * usual)) & bool(hits)]
        for number in np.unique(chosen[0][chosen[0] >= 0]):
            rows = np.flatnonzero(chosen[0] == number)
            yield shelf.groups[number], rows, chosen[1, rows]


def nearest(own: Floats, others: Floats, symmetry: Symmetry, *, earlier: bool = False) -> Ints:
    """For each row, the nearest of the others. With `earlier`, of those before it, or row 0."""
    found = np.zeros(len(own), dtype=np.intp)
    halves = np.einsum("ij,ij->i", others, others) / 2
    for rows, columns in _neighbourhoods(own, others, symmetry):
        scores = own[rows] @ others[columns].T
        if symmetry.reflection is not None:
            np.abs(scores, out=scores)
        scores -= halves[columns]
        if earlier:
            np.putmask(scores, columns >= rows[:, None], -np.inf)
        found[rows] = columns[scores.argmax(axis=1)]
    return np.where(found < np.arange(len(own)), found, 0) if earlier else found


def _neighbourhoods(own: Floats, others: Floats, symmetry: Symmetry) -> Iterator[tuple[Ints, Ints]]:
    """Blocks of rows, each with the others that can be near them. Time stays linear."""
    if len(others) <= 3 * _WINDOW or len(own) <= _WINDOW:
        rows, columns = np.arange(len(own)), np.arange(len(others))
        yield from ((rows[block], columns) for block in row_batches(len(own), len(others), 1 << 17))
        return
    keys = [x[:, 0] if symmetry.reflection is None else np.abs(x[:, 0]) for x in (own, others)]
    rows, columns = map(np.argsort, keys)
    places = np.searchsorted(keys[1][columns], keys[0][rows])
    for block in row_batches(len(own), 1, 128):
        start, stop = places[block][[0, -1]]
        yield rows[block], columns[max(0, start - _WINDOW) : stop + _WINDOW]


def first_clones(sketch: Floats, digest: Floats, symmetry: Symmetry, limit: Floats) -> Ints:
    """For each row, the first row that it is a clone of, which may be itself."""
    own = np.arange(len(sketch))
    found = nearest(digest, digest, symmetry, earlier=True)
    found = np.where(fit(sketch, sketch[found], symmetry)[1] <= limit, found, own)
    while (found != found[found]).any():
        found = found[found]
    return found
