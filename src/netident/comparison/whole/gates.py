"""Bounded units that multiply other values. A long product of them is tiny at random points."""

import math
from collections import Counter
from collections.abc import Container, Iterator
from typing import NamedTuple

from netident.model import Node, Op, Program
from netident.model.program import VIEWS


def is_bounded(node: Node) -> bool:
    return (node.op is Op.SOFTMAX and not node.detail) or (
        node.op is Op.UNIT and node.detail.is_bounded
    )


class _Chain(NamedTuple):
    """
    Attributes:
        gates: How many a value was multiplied by since a unit last read it.
        latest: The last such product in the value.
        read: The last one that reached the value through a unit.
    """

    gates: int = 0
    latest: int = -1
    read: int = -1


def longest_product(program: Program, free: Container[int], hard: Container[int]) -> int:
    """The most gates in one term. The count starts again where a factor was computed from the
    other by a unit, as in every layer of SiLUs, since that unit compares the product so far.
    """
    nodes, chains = program.nodes, list[_Chain]()
    for index, node in enumerate(nodes):
        given = [chains[x] for x in node.operands if nodes[x].varies]
        chain = _Chain(*map(max, zip(_Chain(), *given, strict=True)))
        if index in free or index in hard:
            is_gate = index in hard or is_bounded(node)
            chain = _Chain(int(is_gate), read=max(chain.latest, chain.read))
        elif node.op in (Op.MUL, Op.MATMUL, Op.CONV) and len(given) == 2 and chain.gates:
            gates = sum(
                x.gates for x, other in (given, given[::-1]) if not 0 <= x.latest <= other.read
            )
            chain = _Chain(gates, index, chain.read)
        chains.append(chain)
    return max((chain.gates for chain in chains), default=0)


def hard_gates(program: Program) -> dict[int, list[int]]:
    """The clips from zero that multiply another value, as in hard-swish, each with its two ReLUs.

    Such a gate is as bounded as a sigmoid, although neither of its ReLUs is.
    """
    nodes = program.nodes
    readers = Counter([*(x for node in nodes for x in node.operands), *program.outputs.values()])

    def unscaled(index: int) -> Iterator[int]:
        """The node, and what it is a moved multiple of."""
        yield index
        moving = [x for x in nodes[index].operands if nodes[x].varies]
        if len(moving) == 1 and (nodes[index].op in VIEWS or nodes[index].op is Op.MUL):
            yield from unscaled(moving[0])

    products = (x for x in nodes if x.op is Op.MUL and all(nodes[k].varies for k in x.operands))
    factors = {[*unscaled(k)][-1] for product in products for k in product.operands}
    gates = {}
    for index in factors & program.clips.keys():
        (low, high), paths = program.clips[index], [[*unscaled(k)] for k in nodes[index].operands]
        is_two_sided = low == 0 and math.isfinite(high) and nodes[index].op is Op.ADD
        # A ReLU that is also read by itself has the size of its argument there.
        if is_two_sided and all(readers[k] == 1 for path in paths for k in path):
            gates[index] = [path[-1] for path in paths]
    return gates
