"""Where two models first part, in their own names, and the likely cause."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from netident.comparison.whole import entries
from netident.comparison.whole.causes import likely_cause
from netident.comparison.whole.coverage import are_equal
from netident.comparison.whole.examining import Examination
from netident.comparison.whole.judging import OUTPUT, Lockstep, UnmatchedUnits
from netident.comparison.whole.passes import Pass, Site
from netident.comparison.whole.trials import Pair
from netident.display import listed, one_line
from netident.model import Op, Program, Weight


@dataclass(frozen=True)
class FirstDifference:
    """Where two whole models first part. A name is None where one model has nothing there.

    Attributes:
        a: The layer in A: the one that reads the likeliest tensor, or else the unit.
        unit_a: The nonlinear operation or the output of A at which the difference showed.
        weights_a: The tensors of A that may be to blame, the likeliest first.
        cause: The likely one, where a test shows it.
    """

    a: str | None
    b: str | None
    unit_a: str | None = None
    unit_b: str | None = None
    weights_a: tuple[str, ...] = ()
    weights_b: tuple[str, ...] = ()
    cause: str | None = None

    def __str__(self) -> str:
        places = [(self.a, "A"), (self.b, "B")]
        named = [f"{one_line(x) or 'the top level'} in {k}" for x, k in places if x is not None]
        text = f"First difference: {', '.join(named)}."
        if suspects := self.weights_b or self.weights_a:
            text += f" Check {listed(suspects, 4)}."
        return text if self.cause is None else f"{text}\nLikely cause: {one_line(self.cause)}."


def _stage(own: Pass, site: Site) -> list[Weight]:
    """The tensors that a site reads, other than through units, that no earlier site has read."""
    nodes = own.program.nodes

    def cone(starts: Sequence[int], seen: set[int]) -> set[int]:
        stack = list(starts)
        while stack:
            if (index := stack.pop()) not in seen:
                seen.add(index)
                stack.extend(() if index in own.sites else nodes[index].operands)
        return seen

    before = cone([x for k in own.sites if k < site.node for x in nodes[k].operands], set())
    read = cone([site.node] if site.kind == OUTPUT else nodes[site.node].operands, set())
    return [nodes[k].detail for k in sorted(read - before) if nodes[k].op is Op.WEIGHT]


def _reader(program: Program, weight: Weight) -> str:
    """The layer that owns a tensor: by its name, or else the first node that applies it."""
    owner, _, own = weight.name.rpartition(".")
    if owner and own.isidentifier():
        return owner
    tainted: set[int] = set()
    for index, node in enumerate(program.nodes):
        if node.detail is weight or not tainted.isdisjoint(node.operands):
            if node.varies:
                return node.name
            tainted.add(index)
    return weight.name


def _suspects(pair: Pair, own: Pass, site: Site | None, side: int) -> list[Weight]:
    if site is None:
        return []
    missing, stage = pair.copies.missing[side], _stage(own, site)
    nodes = own.program.nodes
    upstream = [
        nodes[k].detail for k in own.program.ancestors([site.node]) if nodes[k].op is Op.WEIGHT
    ]
    changed = [x for x in upstream if missing.get(x) and math.prod(x.shape) > 1]
    near = [x for x in changed if x in stage]
    # A changed scale passes through a ReLU or a norm, and shows one stage later.
    found = near or (changed[-4:] if len(changed) <= 4 else [])
    return sorted(found, key=lambda x: (missing[x] > 0.5, len(x.shape) < 2))


def _tensor_differences(run: Lockstep) -> Iterator[entries.OddRows | entries.Outliers]:
    yield from entries.odd_rows(run.passes)
    yield from entries.outliers(*map(entries.linear_maps, run.passes))


@np.errstate(all="ignore")
def explain(pair: Pair, finding: Examination) -> tuple[FirstDifference | None, list[int]]:
    """The first difference, and the rows of a token table that differ."""
    if finding.outcome is None or (finding.failure is None and finding.suspects is None):
        return None, []
    run, failure, found = finding.outcome.run, finding.failure, finding.suspects
    units: list[Site | None] = [None, None]
    if failure is not None:
        units[failure.side], units[1 - failure.side] = failure.site, failure.partner
    suspects = [_suspects(pair, run.passes[k], units[k], k) for k in (0, 1)]
    stages = [_stage(run.passes[k], x) if x else [] for k, x in enumerate(units)]
    if not any(suspects) and all(stages):  # The same numbers, in another order.
        suspects = [
            [x for x in stages[k] if not any(are_equal(x, y) for y in stages[1 - k])]
            for k in (0, 1)
        ]
    cause = finding.cause
    if cause is None and failure is not None:
        cause = likely_cause(pair, run, failure, stages)
    if cause is None and failure is not None and (any(suspects) or pair.is_coarse):
        found = next((x for x in _tensor_differences(run) if _is_before(x, failure)), None)
    names = [None if x is None else x.name for x in units]
    layers = [
        _reader(own.program, weights[0]) if weights and finding.cause is None else name
        for own, weights, name in zip(run.passes, suspects, names, strict=True)
    ]
    if cause is not None and not all(suspects):
        layers = names
    tokens: list[int] = []
    if found is not None:
        layers = [_reader(own.program, x) for own, x in zip(run.passes, found.weights, strict=True)]
        suspects = [[weight] for weight in found.weights]
        if isinstance(found, entries.OddRows):
            lowest = min(x.values.first for x in pair.domain.variables if x.values.role == "whole")
            tokens = (found.rows[:8] + int(lowest)).tolist()
            cause = f"a changed row for token {listed([*map(str, found.rows + int(lowest))], 5)}"
        else:
            cause = (
                f"{found.changed:,} of {found.of:,} entries of {found.weights[1].name} are changed"
            )
    elif cause is None and failure is not None and _has_no_partner(run, failure):
        count, kind = len(failure.rows), failure.site.kind.partition(" of ")[0]
        cause = f"{count} {kind} unit{'s' * (count > 1)} of {'AB'[failure.side]} with no partner"
        if len(failure.rows) < len(failure.site.size):
            cause += f" (channel {listed([*map(str, failure.rows)], 5)})"
    weights_a, weights_b = (tuple(x.name for x in own) for own in suspects)
    return FirstDifference(*layers, *names, weights_a, weights_b, cause), tokens  # type: ignore[call-arg,arg-type]


def _is_before(found: entries.OddRows | entries.Outliers, failure: UnmatchedUnits) -> bool:
    return found.nodes[failure.side] <= failure.site.node


def _has_no_partner(run: Lockstep, failure: UnmatchedUnits) -> bool:
    is_close = failure.site.mismatch <= run.allowed[failure.site]
    return failure.site.kind != OUTPUT and bool(np.all(is_close[failure.rows]))
