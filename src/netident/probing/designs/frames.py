"""Full spark frames, and the universal design of Xia and Xu's Theorem 2.5."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import DEFAULT_SEED, Floats, Ints, Seed, generator
from netident.errors import InputError
from netident.numerics.exact import as_integers
from netident.probing.designs.design import LazyRows, Lines, Part

_MAX_VECTORS = 1 << 26
"""Products of two residues then stay well within int64, and the nodes within 512 MB."""
_LEAST_PRIME = 257
"""A small modulus would leave a short frame few directions to draw from."""


@dataclass(frozen=True, eq=False)
class Frame:
    """Vectors of which every `n_inputs` are a basis (Definition 6.1), computed when sliced.

    Entry (i, j) is `gains[j] * nodes[i]**j`, reduced modulo a prime and times `units[j]`. Each
    minor is a Vandermonde determinant, which is not zero modulo the prime, and so not zero.
    Unlike those of a real Vandermonde matrix, the entries are all of one size.
    """

    prime: int
    nodes: Ints
    gains: Ints
    units: Floats

    def __len__(self) -> int:
        return len(self.nodes)

    def __getitem__(self, rows: slice) -> Floats:
        nodes = self.nodes[rows]
        powers = np.ones((len(nodes), 1), dtype=np.int64)
        while powers.shape[1] < len(self.gains):
            doubling = powers[:, -1] * nodes % self.prime
            missing = powers[:, : len(self.gains) - powers.shape[1]]
            powers = np.hstack([powers, missing * doubling[:, None] % self.prime])
        # A factor for each vector keeps the first entries from all being the same.
        factors = nodes * nodes % (self.prime - 1) + 1
        residues = (powers * self.gains % self.prime * factors[:, None]) % self.prime
        return np.where(residues > self.prime // 2, residues - self.prime, residues) * self.units


def full_spark_frame(n_vectors: int, n_inputs: int, *, rng: Seed = DEFAULT_SEED) -> Frame:
    """Integer vectors of which every `n_inputs` are linearly independent."""
    if not (0 < n_vectors <= _MAX_VECTORS and n_inputs > 0):
        raise InputError(
            f"A frame has 1 to {_MAX_VECTORS:,} vectors of at least one entry, "
            f"not {n_vectors:,} of {n_inputs}."
        )
    rng = generator(rng)
    prime = _prime_above(n_vectors)
    nodes = rng.choice(prime - 1, n_vectors, replace=False) + 1
    return Frame(prime, nodes, rng.integers(1, prime, n_inputs), np.ones(n_inputs))


def _prime_above(number: int) -> int:
    candidates = count(max(number + 1, _LEAST_PRIME))
    return next(n for n in candidates if all(n % k for k in range(2, math.isqrt(n) + 1)))


def frame_size(n_separated: int, n_inputs: int) -> int:
    """The length of frame that Lemma 6.3 needs to separate any `n_separated` vectors."""
    return math.comb(n_separated, 2) * (n_inputs - 1) + 1


def separating_vector(vectors: ArrayLike, frame: LazyRows | None = None) -> Floats:
    """The first vector of a frame on which all `vectors` differ, exactly (Lemma 6.3).

    The default is a full spark frame that is long enough always to hold one.
    """
    rows = np.asarray(vectors, dtype=np.float64)
    if rows.ndim != 2 or not rows.size or not np.isfinite(rows).all():
        raise InputError("The vectors to separate must be the finite rows of a matrix.")
    if len(np.unique(rows + 0.0, axis=0)) < len(rows):
        raise InputError("Two of the vectors are equal, so no vector separates them.")
    needed = frame_size(*rows.shape)
    if frame is None:
        frame = full_spark_frame(min(needed, 1 << 20), rows.shape[1])
    integers = as_integers(rows)
    for index in range(len(frame)):
        candidate = np.asarray(frame[index : index + 1], dtype=np.float64)[0]
        if len(set(integers @ as_integers(candidate))) == len(rows):
            return candidate
    raise InputError(
        f"None of the frame's {len(frame):,} vectors separates these. "
        f"A full spark frame of {needed:,} always holds one."
    )


@dataclass(frozen=True, eq=False)
class Universal(Part):
    """`4**width` points on each line of a full spark frame. Nothing is built until it is read.

    Attributes:
        units: For each input, a power of two that bounds it.
    """

    width: int
    units: Floats
    seed: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return frame_size(4 * self.width, len(self.units)), 4**self.width, len(self.units)

    @property
    def exact(self) -> bool:
        """Whether float64 holds every point without rounding."""
        return self.shape[0] <= _MAX_VECTORS and 2 * self.width + self._frame_bits <= 53

    @cached_property
    def _frame_bits(self) -> int:
        return (_prime_above(self.shape[0]) // 2).bit_length()

    @cached_property
    def frame(self) -> Frame:
        return full_spark_frame(self.shape[0], self.n_inputs, rng=self.seed)

    def block(self, lines: slice, along: slice) -> Lines:
        if not self.exact:
            raise InputError(
                f"float64 cannot hold the universal design for {self.width} neurons. "
                "Use the random design."
            )
        per_line = self.shape[1]
        offsets = (2 * np.arange(along.start, along.stop, along.step) + 1 - per_line) / per_line
        directions = np.ldexp(self.frame[lines] * self.units, -self._frame_bits)
        return Lines(np.zeros((1, self.n_inputs)), directions, offsets[None])
