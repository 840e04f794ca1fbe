"""Matching by what the channels do on the user's data."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np

from netident.alignment.correlation import Correlations
from netident.alignment.whole import scales
from netident.alignment.whole.assigning import PairScores, arrange_by, best_order
from netident.alignment.whole.descent import best_products
from netident.alignment.whole.matching import Matching
from netident.model import Op, Program, Tensors, Weight
from netident.model.coupling import Coupling, Group
from netident.model.interpreter import one_draw
from netident.model.narrow import NarrowInterpreter


def watched_nodes(program: Program, coupling: Coupling) -> Iterator[tuple[Group, int]]:
    """What the next layer reads of each innermost group. Norms read the same thing again."""
    parents = {parent for group in coupling.groups if not group.pinned for parent in group.parents}
    for group in (x for x in coupling.groups if x not in parents and x.pinned is None):
        readers = [x for x in group.readers if program.nodes[x.node].op in (Op.MATMUL, Op.CONV)]
        operands = (k for reader in readers or group.readers for k in reader.operands)
        for node in dict.fromkeys(k for k in operands if program.nodes[k].varies):
            own = [x for x in coupling.blocks_of(node) if group in x.groups]
            movable = {x for block in own for x in block.groups if x and x.pinned is None}
            if own and movable <= {group, *group.parents}:
                yield group, node


def match_activations(
    matching: Matching,
    program: Program,
    partners: Mapping[Weight, Weight],
    batches: Iterable[Tensors],
    dtype: type,
) -> None:
    """Pair the channels whose values correlate most."""
    coupling = matching.coupling
    watched = {key: Correlations() for key in watched_nodes(program, coupling)}
    # A's tensors run in B's program, so that the nodes of the two correspond.
    runners = [NarrowInterpreter(x, dtype) for x in (program.with_weights(partners), program)]
    for batch in batches:
        values = [x.run(one_draw(batch), (node for _, node in watched)) for x in runners]
        for (group, node), sums in watched.items():
            sums.add(*(coupling.rows(node, own[node], group).astype(np.float64) for own in values))
    totals: dict[Group, np.ndarray] = {}
    for (group, _), sums in watched.items():
        totals[group] = sums.matrix + totals.get(group, 0)
    arrange_by(
        matching,
        {
            group: PairScores(np.zeros_like(x), x) if matching.free_signs[group] else PairScores(x)
            for group, x in totals.items()
        },
    )
    # What no tensor shows by itself, such as the queries that share a key, goes by its weights.
    placed = {x for group in totals for x in (group, *group.parents)}
    for group in (x for x in coupling.groups if x not in placed):
        scorer = partial(best_products, matching)
        if group.pinned is None and (order := best_order(matching, group, scorer)) is not None:
            matching.reorder(group, order)
        if (flip := matching.free_signs[group]) is not None:
            scales.fit(matching, flip)
