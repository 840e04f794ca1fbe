"""What partners must share beyond their values at random points: degree, and epsilons."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netident.comparison.whole.judging import OUTPUT, Lockstep, UnmatchedUnits
from netident.comparison.whole.outline import Degree, Outline
from netident.comparison.whole.passes import Site
from netident.model import Interpreter, Op
from netident.model.program import VIEWS
from netident.network.storage import FLOAT16

_SAME_OFFSET = 0.02
"""An epsilon may be stored in bfloat16. Those that people confuse differ by factors."""
_NEGLIGIBLE = 1e-9
"""Rescaling a norm's input and leaving so small an epsilon alone is taken as a symmetry."""


class Objection(NamedTuple):
    failure: UnmatchedUnits
    reason: str


def offset(outline: Outline, index: int) -> float:
    """The scalar that is added last to a value, such as a norm's epsilon."""
    nodes = outline.program.nodes
    node = nodes[index]
    fixed = [x for x in node.operands if not nodes[x].varies]
    if node.op in VIEWS:
        return offset(outline, node.operands[0])
    if node.op not in (Op.ADD, Op.MUL) or len(fixed) != 1:
        return 0.0
    numbers = Interpreter(outline.program).run({}, fixed)[fixed[0]]
    if np.ptp(numbers):
        return 0.0
    rest = offset(outline, next(x for x in node.operands if x not in fixed))
    return float(rest + numbers.flat[0] if node.op is Op.ADD else rest * numbers.flat[0])


def offsets(run: Lockstep, side: int, site: Site, other: Site) -> tuple[float, float] | None:
    """Of a singular unit and its partner, in the order of A and B."""
    found = []
    for k, own in sorted([(side, site), (1 - side, other)], key=lambda pair: pair[0]):
        outline = run.passes[k].setup.outline
        node = outline.program.nodes[own.node]
        if own.kind == OUTPUT or node.op is not Op.UNIT or not node.detail.is_singular:
            return None
        found.append(offset(outline, node.operands[0]))
    return found[0], found[1]


def _degree(run: Lockstep, side: int, site: Site) -> Degree:
    outline = run.passes[side].setup.outline
    read = [site.node] if site.kind == OUTPUT else outline.program.nodes[site.node].operands
    return max(outline.degrees[x] for x in read)


def objections(run: Lockstep) -> Iterator[Objection]:
    yield from _other_offsets(run)
    yield from _higher_degrees(run)


def _other_offsets(run: Lockstep) -> Iterator[Objection]:
    side = 1 - run.leader
    has_halves = any(x.precision == FLOAT16 for own in run.passes for x in own.program.weights)
    for site in run.sites[side]:
        for other_side, other, rows, _ in run.partners(side, site):
            rows = rows[site.mismatch[rows] <= run.allowed[site][rows]]
            if other_side == side or not len(rows) or not (pair := offsets(run, side, site, other)):
                continue
            scale, size = float(np.median(site.scale[rows])), float(site.size[rows].max())
            own, theirs = pair[side], scale * pair[1 - side]
            # Converters to float16 move an epsilon that it cannot hold to 0 or to about 1e-7.
            slack = _SAME_OFFSET * max(abs(own), abs(theirs)) + 4 * FLOAT16.absolute * has_halves
            slack += _NEGLIGIBLE * size * (pair[0] == pair[1])
            # A difference that the values would have shown is only another spelling.
            if slack < abs(own - theirs) < 10 * run.allowed[site][rows].max():
                reason = f"an epsilon, {pair[0]:.3g} in A against {pair[1]:.3g} in B"
                yield Objection(UnmatchedUnits(side, site, rows, other), reason)


def _higher_degrees(run: Lockstep) -> Iterator[Objection]:
    def meetings(side: int, site: Site) -> list[object]:
        """What it shares with sites of the other model: groups of free values, or an output."""
        return (
            [run.ends[side].index(site)] if site.kind == OUTPUT else [x.group for x in site.links]
        )

    met: dict[tuple[int, object], list[Site]] = defaultdict(list)
    for side, own in enumerate(run.sites):
        for site in own:
            for place in meetings(side, site):
                met[side, place].append(site)
    for side, own in enumerate(run.sites):
        for site in own:
            others = [x for place in meetings(side, site) for x in met[1 - side, place]]
            theirs = zip(*(_degree(run, 1 - side, x) for x in others), strict=True)
            if any(x > max(ys) for x, ys in zip(_degree(run, side, site), theirs, strict=False)):
                failure = UnmatchedUnits(side, site, np.arange(len(site.size)), others[0])
                yield Objection(failure, f"{'AB'[side]} has a term of a higher degree there")
