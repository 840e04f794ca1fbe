"""The units seen so far in one trial, of either model, and the search for a partner among them."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.whole import sites
from netident.comparison.whole.sites import SKETCH, UnitSymmetry, fit
from netident.numerics.nearest import nearest_rows

_DIGEST = 24
"""Dimensions in which the nearest unit is sought. The whole sketch then has to agree."""
_PROBES = 12
"""Units of a site that are looked for everywhere, to learn where the others' partners are."""
_WINDOW = 1024
"""In a wide site, units are sorted by one coordinate, and a partner is sought this far away."""
_WORTH_SORTING, _MOST_UNWINDOWED = 512, 8192
"""Between these widths a site is sorted, and partners are first sought within `_USUAL_GAP`."""
_USUAL_GAP = 1e-4
"""Between the digests of partners in float32, with room to spare."""
_OUT_OF_ORDER = 4.0
"""A partner elsewhere must be this much nearer than one in the site that comes next. One huge
activation makes successive norms alike, and noise would otherwise choose between them."""
_TIED = 1e-6
"""Its square is a few thousand roundings of float64, which is all that an inner product keeps."""
_IN_MEMORY = 1 << 30
"""Bytes of free values. Further ones go to a scratch file."""


class Limits(NamedTuple):
    """How far apart two units may be, as a share of the whole argument and of its varying part."""

    whole: float
    varying: float


@dataclass(eq=False)
class FreshUnits:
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
    number: int = field(init=False)
    worst: Floats = field(init=False)

    def __post_init__(self) -> None:
        self.worst = np.full((2, len(self.rows)), -1.0)


class _Bucket:
    """The groups of one kind and length, with all their digests in one array.

    Attributes:
        expected: The group after the one in which the other model last found partners.
    """

    def __init__(self) -> None:
        self.groups: list[FreshUnits] = []
        self.starts, self.expected = [0], 0
        self._digests = np.empty((0, 0))

    @property
    def digests(self) -> Floats:
        return self._digests[: self.starts[-1]]

    def add(self, group: FreshUnits) -> None:
        start, stop = self.starts[-1], self.starts[-1] + len(group.rows)
        if stop > len(self._digests):
            self._digests = np.resize(self._digests, (2 * stop, group.digest.shape[1]))
        self._digests[start:stop] = group.digest
        group.number = len(self.groups)
        self.groups.append(group)
        self.starts.append(stop)


class Pool:
    def __init__(self, seed: int, *, is_exact: bool) -> None:
        """
        Args:
            is_exact: Whether units that differ by a rounding of float32 are different units.
        """
        self.seed, self._is_exact = seed, is_exact
        self.buckets: dict[tuple[str, int], _Bucket] = defaultdict(_Bucket)
        self._held = 0
        self._projection = np.random.default_rng(seed).normal(size=(SKETCH, _DIGEST))
        self._projection /= np.sqrt(_DIGEST)

    def digest(self, sketch: Floats, length: int, symmetry: UnitSymmetry) -> Floats:
        """Short vectors that are near each other, up to sign, where units can be partners."""
        # Units with a large bias all point the same way, so the rest of each is scaled apart.
        level = sites.sketch(np.ones((1, length)), self.seed)[0]
        level /= np.linalg.norm(level)
        means = sketch @ level
        rest = self._shortened(sketch - means[:, None] * level)
        norms = np.maximum(np.linalg.norm(rest, axis=1), 1e-14 * np.abs(means))
        norms[norms == 0] = 1
        digest = np.column_stack([rest / norms[:, None], np.arcsinh(means / norms)])
        return digest if symmetry.homogeneity is not None else digest * norms[:, None] ** 0.1

    def _shortened(self, x: Floats) -> Floats:
        return x if x.shape[1] <= _DIGEST else x @ self._projection[: x.shape[1]]

    def keep(self, values: Floats) -> Floats:
        self._held += values.nbytes
        if self._held <= _IN_MEMORY:
            return values
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.float64, "w+", shape=values.shape)
        mapped[:] = values
        return np.asarray(mapped)

    def partners(
        self, key: tuple[str, int], sketch: Floats, symmetry: UnitSymmetry, limits: Limits
    ) -> Iterator[tuple[FreshUnits, Ints, Ints]]:
        """Rows of this sketch, with their nearest units in a group, if those are near enough."""
        if key not in self.buckets or not len(sketch):
            return
        bucket, digest = self.buckets[key], self.digest(sketch, key[1], symmetry)
        best, chosen = np.full(len(sketch), np.inf), np.full((2, len(sketch)), -1)

        def search(number: int, rows: Ints) -> bool:
            group = bucket.groups[number]
            found = nearest(digest[rows], group.digest, symmetry)
            if self._is_exact:
                found = _untied(digest[rows], group.digest, found)
            own, theirs = (sketch[rows], digest[rows]), (group.sketch[found], group.digest[found])
            distance = _distance(own, theirs, symmetry, limits)
            distance *= 1 if number == bucket.expected else _OUT_OF_ORDER
            better = distance < best[rows]
            best[rows[better]] = distance[better]
            chosen[0, rows[better]], chosen[1, rows[better]] = number, found[better]
            return bool(better.any())

        every, rng = np.arange(len(sketch)), np.random.default_rng(self.seed)
        doubtful, searched = every, set[int]()
        while len(doubtful):
            probes = rng.permutation(doubtful)[:_PROBES]
            found = nearest(digest[probes], bucket.digests, symmetry)
            numbers = set((np.searchsorted(bucket.starts, found, "right") - 1).tolist())
            numbers = (numbers | {min(bucket.expected, len(bucket.groups) - 1)}) - searched
            hits = [number for number in sorted(numbers) if search(number, probes)]
            for number in hits:
                search(number, every)
            searched.update(hits)
            # One that fits far worse than the rest may have a better partner somewhere else.
            doubtful = every[((chosen[0] < 0) | (best > 16 * np.median(best))) & bool(hits)]
        for number in np.unique(chosen[0][chosen[0] >= 0]):
            rows = np.flatnonzero(chosen[0] == number)
            yield bucket.groups[number], rows, chosen[1, rows]


def nearest(
    own: Floats,
    others: Floats,
    symmetry: UnitSymmetry,
    *,
    earlier: bool = False,
    reach: Floats | None = None,
) -> Ints:
    """For each row, the nearest of the others. With `earlier`, of those before it, or itself.

    Args:
        reach: For each row, a distance beyond which any other will do.
    """
    flips = symmetry.reflection is not None
    among: Literal["earlier", "all"] = "earlier" if earlier else "all"
    search = partial(nearest_rows, others=others, flips=flips, among=among)
    if len(own) < _WORTH_SORTING or len(others) > _MOST_UNWINDOWED or (earlier and reach is None):
        return search(own, window=_WINDOW)
    if reach is not None:
        return search(own, reach=reach)
    found = search(own, reach=np.full(len(own), _USUAL_GAP))
    signs = np.copysign(1, np.einsum("ij,ij->i", own, others[found]))[:, None] if flips else 1
    far = ~(np.linalg.norm(own - signs * others[found], axis=1) <= _USUAL_GAP)
    if far.any():
        found[far] = search(own[far], window=_WINDOW)
    return found


def _untied(own: Floats, others: Floats, found: Ints) -> Ints:
    """Inner products cannot rank distances under `_TIED`, so there the differences are formed."""
    own = np.copysign(1, np.einsum("ij,ij->i", own, others[found]))[:, None] * own
    nearness = np.abs(own - others[found]).max(axis=1)
    for row in np.flatnonzero((nearness > _TIED**2) & (nearness < _TIED)):
        found[row] = np.abs(others - own[row]).max(axis=1).argmin()
    return found


def _distance(
    own: tuple[Floats, Floats],
    theirs: tuple[Floats, Floats],
    symmetry: UnitSymmetry,
    limits: Limits,
) -> Floats:
    """Between the digests of pairs of units, or infinity if they are not within the limits."""
    scale, mismatch = fit(own[0], theirs[0], symmetry)
    distance = np.linalg.norm(own[1] - np.copysign(1, scale)[:, None] * theirs[1], axis=1)
    is_near = mismatch <= limits.whole * np.abs(own[0]).max(axis=1)
    is_near &= ~(distance > limits.varying * np.linalg.norm(own[1], axis=1))
    return np.where(is_near, distance, np.inf)


def first_clones(sketch: Floats, digest: Floats, symmetry: UnitSymmetry, limits: Limits) -> Ints:
    """For each row, the first row that it is a clone of, which may be itself."""
    reach = limits.varying * np.linalg.norm(digest, axis=1)
    found = nearest(digest, digest, symmetry, earlier=True, reach=reach)
    distance = _distance((sketch, digest), (sketch[found], digest[found]), symmetry, limits)
    found = np.where(np.isfinite(distance), found, np.arange(len(sketch)))
    while (found != found[found]).any():
        found = found[found]
    return found
