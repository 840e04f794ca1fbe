"""What partners must share beyond their values at random points: degree, and epsilons."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netident.comparison.whole.judging import OUTPUT, Failure, Lockstep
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
    failure: Failure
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
    side = 1 - run.leader
    linked: dict[tuple[int, Site], list[Site]] = defaultdict(list)
    has_halves = any(x.precision == FLOAT16 for own in run.passes for x in own.program.weights)
    for site in run.sites[side]:
        for other_side, other, rows, _ in run.partners(side, site):
            rows = rows[site.mismatch[rows] <= run.allowed[site][rows]]
            if other_side == side or not len(rows):
                continue
            linked[side, site].append(other)
            linked[other_side, other].append(site)
            if (pair := offsets(run, side, site, other)) is None:
                continue
            scale, size = float(np.median(site.scale[rows])), float(site.size[rows].max())
            own, theirs = pair[side], scale * pair[1 - side]
            # Converters to float16 move an epsilon that it cannot hold to 0 or to about 1e-7.
            slack = _SAME_OFFSET * max(abs(own), abs(theirs)) + 4 * FLOAT16.absolute * has_halves
            slack += _NEGLIGIBLE * size * (pair[0] == pair[1])
            # A difference that the values would have shown is only another spelling.
            if slack < abs(own - theirs) < 10 * run.allowed[site][rows].max():
                reason = f"an epsilon, {pair[0]:.3g} in A against {pair[1]:.3g} in B"
                yield Objection(Failure(side, site, rows, other), reason)
    for (own_side, site), others in linked.items():
        degree = _degree(run, own_side, site)
        most = np.max([_degree(run, 1 - own_side, x) for x in others], axis=0, initial=0).tolist()
        if degree.formal > most[0] or degree.growth > most[1]:
            failure = Failure(own_side, site, np.arange(len(site.size)), others[0])
            yield Objection(failure, f"{'AB'[own_side]} has a term of a higher degree there")
