"""How far apart two tensors are, and in what way."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from netident.comparison.weights.pairing import TensorPair
from netident.display import listed, one_line

_CHUNK = 2**16
"""Entries that are widened to float64 at a time, which then stay in the cache."""
_FEW_ROWS = 8
"""Changed rows are named if they fit in one line of the report."""
_SAME_NORM = 1e-9
"""Sums of the same squares in another order agree far better than this."""


@dataclass(frozen=True, kw_only=True)
class Change:
    """A tensor of A, and the one of B that stands for it.

    Attributes:
        kind: `cast` if the narrower one is the other, rounded; `reordered` if they hold the same
            values in other places; `shape` if their entries cannot be set side by side.
        relative: The norm of the difference over the larger of the two norms.
        largest: The largest difference of an entry, which lies at `index` in A.
        entries: How many entries differ.
        rows: The rows of A that differ, if they are few.
    """

    a: str
    b: str
    kind: Literal["equal", "cast", "changed", "reordered", "shape"]
    shapes: tuple[tuple[int, ...], tuple[int, ...]]
    dtypes: tuple[str, str]
    transposed: bool = False
    relative: float = 0.0
    largest: float = 0.0
    index: tuple[int, ...] = ()
    entries: int = 0
    rows: tuple[int, ...] = ()

    def __str__(self) -> str:
        name = one_line(self.a if self.a == self.b else f"{self.a} -> {self.b}")
        if self.kind == "shape":
            return f"   shape  {name}: {list(self.shapes[0])} and {list(self.shapes[1])}"
        facts = ["transposed"] * self.transposed
        if self.dtypes[0] != self.dtypes[1]:
            facts.append(" to ".join(self.dtypes))
        if self.kind == "reordered":
            facts.append("the same values in another order")
        else:
            facts.append(f"{self.entries:,} of {math.prod(self.shapes[0]):,} entries")
            if self.rows:
                facts.append(f"in row{'s' * (len(self.rows) > 1)} {listed([*map(str, self.rows)])}")
            facts.append(f"at most {self.largest:.2g} at {list(self.index)}")
        return f"{self.relative:8.2g}  {name}: {', '.join(facts)}"


def measure(pair: TensorPair, ours: np.ndarray, theirs: np.ndarray) -> Change:
    change = Change(
        a=pair.a,
        b=pair.b,
        kind="equal",
        shapes=(ours.shape, theirs.shape),
        dtypes=(ours.dtype.name, theirs.dtype.name),
        transposed=pair.transposed,
    )
    if pair.transposed or ours.shape != theirs.shape == ours.shape[::-1]:
        theirs, change = theirs.T, replace(change, transposed=True)
    if ours.shape != theirs.shape:
        return replace(change, kind="shape", relative=math.inf)
    with np.errstate(all="ignore"):
        there = _casts_to(ours, theirs)
        back = there if ours.dtype == theirs.dtype else _casts_to(theirs, ours)
        if there and back:
            return change
        change, same_norm = _sized(replace(change, kind="changed"), ours, theirs)
        if there or back:
            return replace(change, kind="cast")
        is_square = ours.ndim == 2 and ours.shape == ours.shape[::-1]
        if same_norm and is_square and np.array_equal(ours, theirs.T):
            return replace(change, kind="reordered", transposed=not change.transposed)
        if same_norm and np.array_equal(np.sort(ours, axis=None), np.sort(theirs, axis=None)):
            return replace(change, kind="reordered")
    return change


def _chunks(*arrays: np.ndarray) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Runs of rows, each with the number of its first."""
    arrays = tuple(map(np.atleast_1d, arrays))
    step = max(1, _CHUNK // max(1, math.prod(arrays[0].shape[1:])))
    for start in range(0, len(arrays[0]) if arrays[0].size else 0, step):
        yield start, [array[start : start + step] for array in arrays]


def _casts_to(source: np.ndarray, target: np.ndarray) -> bool:
    if np.iscomplexobj(source) != np.iscomplexobj(target):
        return False
    return all(
        x.astype(y.dtype, copy=False).tobytes() == y.tobytes()
        for _, (x, y) in _chunks(source, target)
    )


def _sized(change: Change, ours: np.ndarray, theirs: np.ndarray) -> tuple[Change, bool]:
    """The change with its figures, and whether the two tensors have the same norm."""
    squares, largest, index, entries = np.zeros(3), 0.0, (0,) * ours.ndim, 0
    rows: list[int] = []
    for start, parts in _chunks(ours, theirs):
        x, y = (part.astype(complex if np.iscomplexobj(part) else float) for part in parts)
        gaps = np.abs(x - y)
        sums = np.array([np.vdot(z, z).real for z in (x, y, gaps)])
        if not np.isfinite(sums).all():  # Masks hold infinities, which are no change if in both.
            is_same = (x == y) | (np.isnan(x) & np.isnan(y))
            gaps = np.where(is_same, 0, np.nan_to_num(gaps, nan=np.inf, posinf=np.inf))
            sums = np.array([np.square(np.abs(z)).sum(where=np.isfinite(z)) for z in (x, y, gaps)])
        squares, differs = squares + sums, gaps > 0
        entries += int(np.count_nonzero(differs))
        rows += (start + np.flatnonzero(differs.reshape(len(x), -1).any(axis=1))).tolist()
        del rows[_FEW_ROWS + 1 :]
        if gaps.max() > largest:
            first, *rest = map(int, np.unravel_index(gaps.argmax(), gaps.shape))
            largest, index = float(gaps.max()), (start + first, *rest)[: ours.ndim]
    relative = float(np.sqrt(squares[2] / squares[:2].max())) if squares[2] else 0.0
    are_few = ours.ndim > 1 and len(rows) <= min(_FEW_ROWS, len(ours) - 1)
    sized = replace(
        change,
        relative=relative if math.isfinite(largest + relative) else math.inf,
        largest=largest,
        index=index,
        entries=entries,
        rows=tuple(rows) if are_few else (),
    )
    return sized, bool(abs(squares[0] - squares[1]) <= _SAME_NORM * squares[0])
