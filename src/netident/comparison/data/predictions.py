"""Which outputs name a class, along which axis, and how often two models name the same one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netident.arrays import Bools, Floats, Ints
from netident.comparison.classes import ClassRule, OutputKind
from netident.comparison.data.running import Runner, is_real
from netident.errors import InputError
from netident.formats.data import Rows
from netident.model import Node, Op
from netident.model.axes import channel_axes
from netident.model.program import UNITS, VIEWS, Shape
from netident.model.quantisation import is_quantiser

_CLASS_WORDS = ("logit", "prob", "score")
_IMAGE_RANK = 4
"""Rows, channels, height and width."""
_PROBABILITY_ERROR = 0.05
"""8-bit probabilities miss a sum of 1 by a few steps of 1/256, and one may round to above 1."""


class NotProbabilitiesError(Exception):
    """An output looked like probabilities on the first rows, and later ones show that it is not.

    Its argument is the output's name and the side, 0 for A.
    """


class Choices(NamedTuple):
    """For each prediction: both models' classes, A's lead, and whether neither has a NaN."""

    ours: Ints
    theirs: Ints
    leads: Floats
    is_named: Bools


@dataclass
class ClassOutput:
    """An output that names classes, and the counts over the rows so far.

    Attributes:
        shape: Of its first rows.
        axis: The one that runs over classes. Others, such as positions, each have a class.
            None if every entry has its own.
        kinds: In A and in B. None for a label, which is the class itself.
        asked: Predictions at which A is as sure as the rule demands.
        flips: Rows with such a prediction on which B disagrees.
        largest_lead: That of A's class, among all predictions on which B disagrees.
    """

    name: str
    shape: Shape
    axis: int | None = None
    kinds: tuple[OutputKind, OutputKind] | None = None
    predictions: int = 0
    agreeing: int = 0
    asked: int = 0
    flips: int = 0
    largest_lead: float = 0.0

    @property
    def width(self) -> int:
        """The numbers behind one prediction."""
        return 1 if self.axis is None else self.shape[self.axis]

    def columns(self, outputs: Rows) -> np.ndarray:
        if self.axis is None:
            return outputs[self.name].reshape(-1, 1)
        x = np.moveaxis(outputs[self.name], self.axis, -1)
        return x.reshape(-1, x.shape[-1])

    def choices(self, a: Rows, b: Rows, rule: ClassRule, leads: Floats | None) -> Choices:
        """
        Args:
            leads: For a label, those of the scores beside it, if there are any.
        """
        x, y = self.columns(a), self.columns(b)
        if self.kinds is None:
            leads = np.zeros(len(x)) if leads is None else leads
            return Choices(x[:, 0], y[:, 0], leads, np.ones(len(x), bool))
        x, y = x.astype(np.float64), y.astype(np.float64)
        for side, values in enumerate((x, y)):
            if self.kinds[side] == "probabilities" and not _may_be_probabilities(values):
                raise NotProbabilitiesError((self.name, side))
        scores = rule.scores(x, self.kinds[0])
        ours = scores.argmax(axis=1)
        leads = rule.lead(scores, ours)
        if rule.confidence and not rule.lowest and self.kinds[0] == "probabilities":
            # As A gives it. Behind one sigmoid for each class, they do not add up to 1.
            own = scores.max(axis=1).clip(max=0)
            leads = own - np.log1p(-np.exp(own))
        is_named = ~(np.isnan(x).any(axis=1) | np.isnan(y).any(axis=1))
        theirs = rule.classes(y, self.kinds[1])
        return Choices(ours, theirs, np.nan_to_num(leads, posinf=np.inf), is_named)

    def add(self, found: Choices, counts: Bools, least_lead: float, rows: int) -> Floats:
        """By row and position: the lead of A's class where B disagrees, and else -inf."""
        is_named, agrees = counts & found.is_named, found.ours == found.theirs
        lost = np.where(is_named & ~agrees, found.leads, -np.inf).reshape(rows, -1)
        self.predictions += int(counts.sum())
        self.agreeing += int((is_named & agrees).sum())
        self.asked += int((is_named & (found.leads >= least_lead)).sum())
        self.flips += int((lost >= least_lead).any(axis=1).sum())
        self.largest_lead = max(self.largest_lead, float(lost.max()))
        return lost


def find_class_outputs(
    runners: Sequence[Runner],
    outputs: tuple[Rows, Rows],
    pairs: Mapping[str, str],
    rule: ClassRule | None,
    known_scores: Collection[tuple[str, int]],
) -> list[ClassOutput]:
    """Those that are called logits or the like, or else all scores. Then the labels beside them.

    Args:
        outputs: On the first rows, under A's names.
        known_scores: The outputs and sides that are known not to be probabilities.
    """
    a = {name: x for name, x in outputs[0].items() if x.size}
    scored = [name for name, x in a.items() if _holds_scores(name, x)]
    found = []
    for name in [*filter(_is_called_scores, scored)] or scored:
        names, shape = (name, pairs[name]), a[name].shape
        own = ClassOutput(name, shape, _class_axis(runners, names, shape), ("scores", "scores"))
        ours, theirs = (
            "scores"
            if (name, side) in known_scores
            else _kind(runners[side], names[side], own.columns(outputs[side]).astype(np.float64))
            for side in (0, 1)
        )
        own.kinds = ours, theirs
        # Unless the user says otherwise, one number is a regression.
        if rule is not None or own.width > 1 or ours == "probabilities":
            found.append(own)
    labels = [ClassOutput(name, x.shape) for name, x in a.items() if name not in scored]
    if found:  # Whole numbers of another size, such as lengths or indices, are no classes.
        size = len(found[0].columns(a))
        return found + [x for x in labels if a[x.name].size == size]
    if labels and rule is not None and rule != ClassRule():
        raise InputError(
            f"--margin, --confidence and --lowest need scores. {labels[0].name} is a label."
        )
    return labels


def _is_called_scores(name: str) -> bool:
    return any(word in name.lower() for word in _CLASS_WORDS)


def _holds_scores(name: str, x: np.ndarray) -> bool:
    """A quantised model may leave its scores as small integers. A map of those is a mask."""
    is_small = x.dtype.kind in "iu" and x.itemsize <= 2 and math.prod(x.shape[1:]) > 1
    is_flat = sum(n > 1 for n in x.shape[1:]) == 1
    return is_real(x) or (is_small and (is_flat or _is_called_scores(name)))


def _class_axis(runners: Sequence[Runner], names: Sequence[str], shape: Shape) -> int | None:
    """That of the last layer's channels, wherever the model has moved it."""
    if len(shape) < 3:
        return -1 if len(shape) == 2 else None
    for runner, name in zip(runners, names, strict=True):
        if runner.program is None or (index := runner.program.outputs.get(name)) is None:
            continue
        own = runner.program.nodes[index].shape
        if shape[1:] in (own, own[1:]):
            added = len(shape) - len(own)  # An output with no axis for rows was given one.
            if axes := {k + added for k in channel_axes(runner.program)[index]} - {0}:
                return max(axes)
            steps = {x.op for x in _head(runner, name) or ()}
            if Op.CONV in steps and Op.SOFTMAX not in steps:  # One channel, as in a mask.
                return None
    is_image = len(shape) >= _IMAGE_RANK and math.prod(shape[1:-1]) > 1
    return 1 if is_image and not shape[-1] == 1 < shape[-2] else -1


def _may_be_probabilities(values: Floats) -> bool:
    return not (np.isfinite(values) & ((values < 0) | (values > 1 + _PROBABILITY_ERROR))).any()


def _kind(runner: Runner, name: str, values: Floats) -> OutputKind:
    """
    Args:
        values: Of some rows, with one column for each class.
    """
    if not _may_be_probabilities(values):
        return "scores"
    sums = values[np.isfinite(values).all(axis=1)].sum(axis=1)
    head = _head(runner, name)
    if values.shape[1] == 1:  # Read as a score, such a number would name class 1 on every row.
        is_share = head is None or any(x.op in UNITS and not is_quantiser(x) for x in head)
    else:
        is_share = bool((np.abs(sums - 1) < _PROBABILITY_ERROR).all())
    return "probabilities" if is_share or any(map(_makes_shares, head or ())) else "scores"


def _makes_shares(node: Node) -> bool:
    """A sigmoid is lowered to tanh."""
    return node.op is Op.SOFTMAX or (node.op is Op.UNIT and node.detail.name == "tanh")


def _is_range(nodes: Sequence[Node], node: Node) -> bool:
    """Dynamic quantisation scales a product by the range of its input, which leads around it."""
    while node.op in VIEWS or (node.op is Op.UNIT and node.detail.name == "relu"):
        node = nodes[node.operands[0]]
    return node.op is Op.MAX


def _head(runner: Runner, name: str) -> list[Node] | None:
    """What comes after the last weight matrix. None if the model cannot be followed."""
    if runner.program is None:
        return None
    nodes, outputs = runner.program.nodes, runner.program.outputs
    found, seen, waiting = [], set[int](), [outputs[name if name in outputs else "output"]]
    while waiting:
        if _is_range(nodes, node := nodes[waiting.pop()]):
            continue
        found.append(node)
        if node.op not in (Op.MATMUL, Op.CONV):
            waiting += [k for k in node.operands if nodes[k].varies and k not in seen]
            seen.update(node.operands)
    return found
