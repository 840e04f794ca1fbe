"""Whether a value only shifts whole rows of softmaxes, as the maximum that code takes off does."""

import numpy as np

from netident.model import Interpreter, Op, Program, kernels
from netident.model.program import VIEWS


def only_shifts_softmaxes(program: Program, start: int) -> bool:
    """If so it has no effect. No perturbation can show that, since a huge shift drowns the row."""
    nodes = program.nodes
    effects = {start: np.random.default_rng(0).uniform(1, 2, (1, *nodes[start].shape))}
    for index in range(start + 1, len(nodes)):
        node = nodes[index]
        if not (reached := [x for x in node.operands if x in effects]):
            continue
        fixed = [x for x in node.operands if not nodes[x].varies]
        if node.op is Op.SOFTMAX:
            if np.ptp(effects[reached[0]], axis=-1).any():
                return False
        elif node.op in VIEWS or node.op is Op.ADD:
            given = [effects.get(x, np.zeros((1, *nodes[x].shape))) for x in node.operands]
            effects[index] = kernels.apply(node, given)
        elif node.op is Op.MUL and fixed:
            factor = Interpreter(program).run({}, fixed)[fixed[0]]
            effects[index] = kernels.apply(node, [effects[reached[0]], factor])
        else:
            return False
    return effects.keys().isdisjoint([*program.outputs.values(), *(x.node for x in program.guards)])
