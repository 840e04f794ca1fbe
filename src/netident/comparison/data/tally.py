"""What two models' outputs show, added up over batches of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.classes import ClassRule
from netident.comparison.data.predictions import ClassOutput
from netident.comparison.data.result import RowGap
from netident.formats.data import Rows, count_rows, take_rows

WORST_ROWS = 5
"""Each is kept with its inputs, and run again in float64 to measure the layers."""


def padded_entries(output: np.ndarray, padding: Bools | None) -> Bools | None:
    """Which entries stand at padding, if the output has a vector for each position."""
    if padding is None or output.ndim != 3 or output.shape[:2] != padding.shape:
        return None
    return np.broadcast_to(padding[..., None], output.shape)


class Kept(NamedTuple):
    """One of the worst rows. `severity` orders them."""

    severity: tuple[bool, float, float]
    summary: RowGap
    inputs: Rows


@dataclass
class Tally:
    """
    Attributes:
        gaps: By output, the largest of each row, batch by batch.
        unpadded: By output, the largest gap away from padding, if it has positions.
        sizes: By output, the largest finite magnitude in A.
        nan_rows: In A, and in B.
        beyond: Rows with a gap beyond `atol`.
        lone: Rows where only one model has a NaN, or else an infinity where that counts.
        unknown: Rows where both have a NaN in the same place, and the first of them.
        flips: Rows with a prediction that was asked about, and on which B disagrees.
        compared: The entries of all outputs that were not left out as padding.
    """

    atol: float | None
    rule: ClassRule | None
    classes: Sequence[ClassOutput]
    skips_padding: bool = False
    rows: int = 0
    unpadded: dict[str, float] = field(default_factory=dict)
    gaps: dict[str, list[Floats]] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    nan_rows: tuple[int, int] = (0, 0)
    beyond: int = 0
    lone: int = 0
    unknown: int = 0
    first_unknown: int | None = None
    flips: int = 0
    compared: int = 0
    failures: int = 0
    worst: list[Kept] = field(default_factory=list)

    @np.errstate(all="ignore")
    def add(self, inputs: Rows, a: Rows, b: Rows, padding: Bools | None) -> None:
        """Both models' outputs are under A's names, and in A's shapes."""
        length = count_rows(inputs)
        skipped = {}
        for name in a if self.skips_padding else ():
            if (where := padded_entries(a[name], padding)) is not None:
                a, b = ({**own, name: np.where(where, 0, own[name])} for own in (a, b))
                skipped[name] = where
        self.compared += sum(x.size for x in a.values()) - sum(map(np.sum, skipped.values()))
        gaps, lone = self._add_gaps(a, b, length, padding)
        beyond = np.zeros(length, bool) if self.atol is None else gaps > self.atol
        if self.rule is None:  # A class is well defined beside an infinity. A gap is not.
            lone |= np.isinf(gaps)
        leads, named = self._add_classes(a, b, length, skipped)
        flips = leads >= self.rule.least_lead if self.rule else np.zeros(length, bool)
        failing = beyond | lone | flips
        self.beyond += int(beyond.sum())
        self.lone += int(lone.sum())
        self.flips += int(flips.sum())
        self.failures += int(failing.sum())
        # Under a rule, the surer A was the worse. Nothing is worse than a NaN.
        first = np.where(lone, np.inf, np.where(flips, leads, -1.0))
        for k in np.lexsort((-gaps, -first, ~failing))[:WORST_ROWS].tolist():
            classes = None if named is None else (int(named[0][k]), int(named[1][k]))
            summary = RowGap(self.rows + k, float(gaps[k]), classes)
            severity = bool(failing[k]), float(first[k]), float(gaps[k])
            self.worst.append(Kept(severity, summary, take_rows(inputs, [k])))
        self.worst = sorted(self.worst, key=lambda x: x.severity, reverse=True)[:WORST_ROWS]
        self.rows += length

    def _add_gaps(
        self, a: Rows, b: Rows, length: int, padding: Bools | None
    ) -> tuple[Floats, Bools]:
        """Each row's largest gap, and whether only one model has a NaN in it."""
        largest, found = np.zeros(length), np.zeros((4, length), bool)
        for name in a:
            x, y = (own[name].reshape(length, -1).astype(np.float64) for own in (a, b))
            gaps = np.abs(x - y)
            if a[name].dtype.kind in "iu" and b[name].dtype.kind in "iu":
                # float64 cannot tell neighbours beyond 2^53 apart.
                gaps = np.maximum(gaps, (a[name] != b[name]).reshape(length, -1))
            if not np.isfinite(gaps).all():
                in_a, in_b = np.isnan(x), np.isnan(y)
                found |= np.any([in_a, in_b, in_a != in_b, in_a & in_b], axis=2)
                gaps = np.where(in_a != in_b, np.inf, np.where(np.isnan(gaps), 0.0, gaps))
            own = gaps.max(axis=1, initial=0.0)
            self.gaps.setdefault(name, []).append(own)
            if (where := padded_entries(a[name], padding)) is not None:
                kept = gaps.reshape(where.shape).max(axis=2, initial=0.0)[~where[..., 0]]
                self.unpadded[name] = float(kept.max(initial=self.unpadded.get(name, 0.0)))
            size = np.abs(x).max(initial=0.0, where=np.isfinite(x))
            self.sizes[name] = max(self.sizes.get(name, 0.0), float(size))
            largest = np.maximum(largest, own)
        counts = found.sum(axis=1).tolist()
        self.nan_rows = self.nan_rows[0] + counts[0], self.nan_rows[1] + counts[1]
        if counts[3] and not self.unknown:
            self.first_unknown = self.rows + int(found[3].argmax())
        self.unknown += counts[3]
        return largest, found[2]

    def _add_classes(
        self, a: Rows, b: Rows, length: int, skipped: Rows
    ) -> tuple[Floats, tuple[Ints, Ints] | None]:
        """By row: the largest lead of a class on which B disagrees, or -inf, and both classes."""
        rule, largest = self.rule or ClassRule(), np.full(length, -np.inf)
        shown, first = np.zeros((2, length), np.int64), None
        for output in self.classes:
            found = output.choices(a, b, rule, first[0] if first else None)
            counts: Bools = np.ones(len(found.ours), bool)
            if output.name in skipped:
                counts = ~output.columns(skipped)[:, 0]
            if output.kinds:
                first = first or (found.leads, counts)
            elif first:  # A label is as sure as the scores beside it, and stands where they do.
                counts = first[1]
            lost = output.add(found, counts, rule.least_lead, length)
            worst = np.arange(length), lost.argmax(axis=1)
            if self.rule or lost.shape[1] == 1:
                named = [x.reshape(length, -1)[worst] for x in (found.ours, found.theirs)]
                is_worst = (lost[worst] > largest) | (output is self.classes[0])
                shown = np.where(is_worst, named, shown)
            largest = np.maximum(largest, lost[worst])
        has_one = self.classes and self.classes[0].predictions == self.rows + length
        return largest, (shown[0], shown[1]) if has_one or (self.rule and self.classes) else None

    def gaps_by_output(self) -> Mapping[str, Floats]:
        return {name: np.concatenate(parts) for name, parts in self.gaps.items()}
