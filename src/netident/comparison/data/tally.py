"""What two models' outputs show, added up over batches of rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.classes import ClassRule, OutputKind
from netident.comparison.data.result import RowGap
from netident.formats.data import Rows, count_rows, take_rows

WORST_ROWS = 5


def padded_entries(output: np.ndarray, padding: Bools | None) -> Bools | None:
    """Which entries stand at padding, if the output has a vector for each position."""
    if padding is None or output.ndim != 3 or output.shape[:2] != padding.shape:
        return None
    return np.broadcast_to(padding[..., None], output.shape)


class ClassOutput(NamedTuple):
    """The output that names a class.

    Attributes:
        axis: The one that runs over classes. Others, such as positions, each have a class.
        kinds: In A and in B. None for an output that is the class itself.
    """

    name: str
    axis: int
    kinds: tuple[OutputKind, OutputKind] | None

    def columns(self, outputs: Rows) -> Floats:
        x = outputs[self.name].astype(np.float64)
        if self.kinds is None or x.ndim == 1:
            return x.reshape(-1, 1)
        return np.moveaxis(x, self.axis, -1).reshape(-1, x.shape[self.axis])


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
        unknown: Rows where both have a NaN in the same place.
        asked: Predictions at which A is as sure as the rule demands.
        flips: Rows with such a prediction on which B disagrees.
        largest_lead: That of A's class, among all predictions on which B disagrees.
    """

    atol: float | None
    rule: ClassRule | None
    classes: ClassOutput | None
    skips_padding: bool = False
    rows: int = 0
    unpadded: dict[str, float] = field(default_factory=dict)
    gaps: dict[str, list[Floats]] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)
    nan_rows: tuple[int, int] = (0, 0)
    beyond: int = 0
    lone: int = 0
    unknown: int = 0
    predictions: int = 0
    agreeing: int = 0
    asked: int = 0
    flips: int = 0
    largest_lead: float = 0.0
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
                skipped[name] = where[..., 0].ravel()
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
        self.unknown += counts[3]
        return largest, found[2]

    def _add_classes(
        self, a: Rows, b: Rows, length: int, skipped: Mapping[str, Bools]
    ) -> tuple[Floats, tuple[Ints, Ints] | None]:
        """By row: the largest lead of a class on which B disagrees, or -inf, and both classes."""
        if self.classes is None:
            return np.full(length, -np.inf), None
        rule, kinds = self.rule or ClassRule(), self.classes.kinds
        x, y = self.classes.columns(a), self.classes.columns(b)
        if kinds is None:
            ours, theirs, leads = x[:, 0].astype(int), y[:, 0].astype(int), np.zeros(len(x))
        else:
            scores = rule.scores(x, kinds[0])
            ours, theirs = scores.argmax(axis=1), rule.classes(y, kinds[1])
            leads = np.nan_to_num(rule.lead(scores, ours), posinf=np.inf)
        counts = ~skipped.get(self.classes.name, np.zeros(len(x), bool))
        is_named = counts & ~(np.isnan(x).any(axis=1) | np.isnan(y).any(axis=1))
        self.predictions += int(counts.sum())
        self.agreeing += int((is_named & (ours == theirs)).sum())
        self.asked += int((is_named & (leads >= rule.least_lead)).sum())
        lost = np.where(is_named & (ours != theirs), leads, -np.inf).reshape(length, -1)
        self.largest_lead = max(self.largest_lead, float(lost.max()))
        worst = np.arange(length), lost.argmax(axis=1)
        shown = ours.reshape(length, -1)[worst], theirs.reshape(length, -1)[worst]
        return lost[worst], shown if self.rule or lost.shape[1] == 1 else None

    def gaps_by_output(self) -> Mapping[str, Floats]:
        return {name: np.concatenate(parts) for name, parts in self.gaps.items()}
