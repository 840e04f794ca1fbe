"""Tests for the usual mistakes in porting a model."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from netident.comparison.whole import sites
from netident.comparison.whole.activations import changed_activation
from netident.comparison.whole.coverage import are_equal
from netident.comparison.whole.examining import differing_settings
from netident.comparison.whole.judging import OUTPUT, Lockstep, UnmatchedUnits
from netident.comparison.whole.partners import offsets
from netident.comparison.whole.passes import Site
from netident.comparison.whole.pool import nearest
from netident.comparison.whole.trials import Pair
from netident.display import listed
from netident.model import Node, Op, Weight

_IGNORED_SETTINGS = ("name_or_path", "version", "dtype", "drop", "architectures", "training")


def likely_cause(
    pair: Pair, run: Lockstep, failure: UnmatchedUnits, stages: Sequence[Sequence[Weight]]
) -> str | None:
    """
    Args:
        stages: For each model, the tensors that the failing site is the first to read.
    """
    return next(_causes(pair, run, failure, stages), None)


def _causes(
    pair: Pair, run: Lockstep, failure: UnmatchedUnits, stages: Sequence[Sequence[Weight]]
) -> Iterator[str]:
    side, site, _, partner = failure
    if partner is not None:
        a, b = (partner, site) if side else (site, partner)
        found = offsets(run, side, site, partner)
        if found is not None and not math.isclose(*found, rel_tol=0.02):
            yield f"an epsilon, {found[0]:.3g} in A against {found[1]:.3g} in B"
        forms = [_form(run, k, x) for k, x in enumerate((a, b))]
        if forms[0] != forms[1] and OUTPUT not in forms:
            yield f"{forms[0]} in A against {forms[1]} in B"
        yield from _paddings(run, a, b)
    if activation := changed_activation([own.program for own in run.passes], side, site.node):
        yield activation
    yield from _rearrangements(run, failure, stages)
    changed = {
        key: values
        for key, values in differing_settings(pair).items()
        if not any(word in key for word in _IGNORED_SETTINGS)
    }
    is_copied = not any(
        pair.copies.missing[k].get(x) for k in (0, 1) for x in stages[k] if len(x.shape) > 1
    )
    if changed and is_copied:
        yield listed(
            [f"{key} is {x} in A and {y} in B" for key, (x, y) in changed.items()], 3, "; "
        )
    has_same_weights = all(any(are_equal(x, y) for y in stages[0]) for x in stages[1])
    yield from _shifts(run, failure, has_same_weights)
    has_images = any(x.values.role == "real" and len(x.shape) > 3 for x in pair.domain.variables)
    if partner is not None and has_same_weights and has_images:
        yield from _transposes(run, a, b)


def _shifts(run: Lockstep, failure: UnmatchedUnits, has_same_weights: bool) -> Iterator[str]:
    """Whether the failing units would match, but for a constant added to each."""
    _, site, rows, partner = failure
    if partner is None or partner.kind != site.kind or partner.length != site.length:
        return
    level = sites.sketch(np.ones((1, site.length)), run.seed)
    own, theirs = (
        x - (x @ level.T) * level / np.square(level).sum()
        for x in (site.sketch[rows], partner.sketch)
    )
    if site.kind == OUTPUT:
        theirs = theirs[rows]
    else:
        unit = [
            x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-300) for x in (own, theirs)
        ]
        theirs = theirs[nearest(unit[0], unit[1], site.symmetry)]
    if (
        site.length > 4
        and (sites.fit(own, theirs, site.symmetry)[1] <= run.allowed[site][rows]).all()
    ):
        if has_same_weights and site.kind == "relu":
            yield "a clip with other bounds or another slope, as with HardSigmoid's 0.2 and 1/6"
        else:
            yield "a bias or a shift: all but the constant term agrees"


def _transposes(run: Lockstep, a: Site, b: Site) -> Iterator[str]:
    counts = [
        sum(x.op is Op.TRANSPOSE and len(x.shape) > 3 for x in _nearby(run, k, own))
        for k, own in enumerate((a, b))
    ]
    if min(counts) == 0 < max(counts):
        yield (
            f"channels-last against channels-first: only {'AB'[counts[0] == 0]} reorders the "
            "axes of what the same weights read"
        )


def _form(run: Lockstep, side: int, site: Site) -> str:
    outline = run.passes[side].setup.outline
    if site.kind == "erf":
        return "the exact GELU (erf)"
    if site.kind != "tanh":
        return site.kind.partition(" of ")[0]
    stack, nodes = [outline.program.nodes[site.node].operands[0]], outline.program.nodes
    while stack and (node := nodes[stack.pop()]):
        moving = [x for x in node.operands if nodes[x].varies]
        if node.op is Op.MUL and len(moving) == 2:
            first, second = (nodes[x] for x in moving)
            if moving[1] in first.operands or moving[0] in second.operands:
                return "GELU's tanh form"
        elif node.op in (Op.ADD, Op.MUL):
            stack.extend(moving)
    return "tanh or a sigmoid"


def _nearby(run: Lockstep, side: int, site: Site) -> Iterator[Node]:
    """The nodes between a site and the units before it, the nearest first."""
    own, seen = run.passes[side], set()
    queue = [site.node] if site.kind == OUTPUT else list(own.program.nodes[site.node].operands)
    for index in queue:
        if index not in seen and index not in own.sites and own.program.nodes[index].varies:
            seen.add(index)
            queue.extend(own.program.nodes[index].operands)
            yield own.program.nodes[index]


def _paddings(run: Lockstep, a: Site, b: Site) -> Iterator[str]:
    pads = [
        [x.detail for x in _nearby(run, k, own) if x.op is Op.PAD] for k, own in enumerate((a, b))
    ]
    for first, second in zip(*pads, strict=False):
        widths = [[pair for pair in each[0] if any(pair)] for each in (first, second)]
        if first[1] != second[1]:
            yield f"padding with {first[1]:g} in A and with {second[1]:g} in B"
        elif widths[0] != widths[1]:
            yield f"padding of {widths[0]} in A against {widths[1]} in B"


def _rearrangements(
    run: Lockstep, failure: UnmatchedUnits, stages: Sequence[Sequence[Weight]]
) -> Iterator[str]:
    """The same numbers in another order, where nothing around them was reordered to suit."""
    for b in (x for x in stages[1] if len(x.shape) > 1):
        for a in (x for x in stages[0] if x.shape == b.shape):
            x, y = (each.read().astype(np.float32).reshape(len(each.read()), -1) for each in (a, b))
            if np.array_equal(x, y):
                continue
            if np.array_equal(x, y.T) and _is_transposed(run, 0, a) == _is_transposed(run, 1, b):
                yield f"{b.name} is transposed"
            for axis in (0, 1):
                order = _order(np.moveaxis(x, axis, 0), np.moveaxis(y, axis, 0))
                if order is not None and (cause := _named_order(order, failure, b)):
                    yield cause


def _is_transposed(run: Lockstep, side: int, weight: Weight) -> bool:
    own = run.passes[side]
    views = (own.program.nodes[k] for k, x in own.stored.items() if x is weight)
    return any(node.op is Op.TRANSPOSE for node in views)


def _order(x: np.ndarray, y: np.ndarray) -> np.ndarray | None:
    """For each row of `y`, the row of `x` that it is."""
    places = {row.tobytes(): k for k, row in enumerate(x)}
    order = [places.get(row.tobytes(), -1) for row in y]
    return np.array(order) if sorted(order) == list(range(len(x))) else None


def _named_order(order: np.ndarray, failure: UnmatchedUnits, weight: Weight) -> str | None:
    count, is_attention = len(order), failure.site.kind.startswith("softmax")
    divisors = [n for n in range(2, count + 1) if count % n == 0]

    def is_swap(*shape: int) -> bool:
        swapped = np.arange(count).reshape(shape).swapaxes(1, 2).ravel()
        return np.array_equal(order, swapped) or np.array_equal(order[swapped], np.arange(count))

    if is_attention and any(n % 2 == 0 and n > 2 and is_swap(-1, 2, n // 2) for n in divisors):
        return (
            f"rotary order: {weight.name} is interleaved in one model, and in halves in the other"
        )
    if is_attention:
        return f"the rows of {weight.name} are in another order, as when Q, K and V are interleaved"
    if any(is_swap(1, n, -1) for n in divisors[:-1]):
        return (
            f"{weight.name} is ordered channels-last in one model and channels-first in the other"
        )
    return None
