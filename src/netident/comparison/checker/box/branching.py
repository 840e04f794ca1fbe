"""Branch and bound: always work on the branches whose bounds are worst."""

import heapq
import itertools
import math
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from netident.arrays import BLOCK_ELEMENTS, Floats
from netident.comparison.checker.box.branches import Branch, Effort, bound_branches
from netident.comparison.checker.box.objective import Objective
from netident.network import Box, Network
from netident.parallel import Job

MAX_WORK = 1 << 37
"""Neurons times weights. Bounding the whole box once then takes about a minute."""
_MAX_OPEN_NUMBERS = 1 << 27
"""Held by the open branches, which is 1 GB."""
_MOST_IN_A_BATCH, _WORK_OF_A_BATCH = 128, 1 << 28
"""About a tenth of a second. Larger batches would spend time on branches that are not the worst."""
_BATCHES_IN_FLIGHT = 32
"""Enough to keep the cores of a large machine busy between two looks at the worst bounds."""


class BoxBound(NamedTuple):
    """How far branch and bound has come.

    Attributes:
        bound: Proved for every case in the whole box.
        suspects: Inputs at which the relaxations of the open branches peak.
        branches: Bounded so far.
        cell_work: Done so far on the cells of a quantised network. One unit takes about a second.
    """

    bound: float
    suspects: Floats
    branches: int
    cell_work: float


def work_of(*networks: Network) -> int:
    """About the multiplications that bounding every neuron once takes."""
    neurons = sum(layer.width for network in networks for layer in network.layers)
    return max(1, neurons * sum(network.n_parameters for network in networks))


def branch_and_bound(
    objective: Objective, box: Box, executor: Executor | None = None
) -> Generator[BoxBound, None, None]:
    """Ever tighter bounds, until one meets the goal or the open branches fill their memory.

    Without an executor, the same question takes the same course each time.
    """
    joint, order = objective.joint, itertools.count()
    sizes = dict.fromkeys(Effort, _WORK_OF_A_BATCH // joint.work)
    sizes[Effort.INTERVALS] = BLOCK_ELEMENTS // joint.size
    sizes = {effort: min(max(size, 1), _MOST_IN_A_BATCH) for effort, size in sizes.items()}
    capacity = _MAX_OPEN_NUMBERS // (joint.size + 2 * joint.n_neurons)
    heap = [(-math.inf, next(order), Branch.root(joint, box))]
    settled, stuck, count, cell_work = -math.inf, False, 0, 0.0
    with closing(Job(partial(bound_branches, objective), executor)) as job:
        while 0 < len(heap) <= capacity and not stuck:
            taken, room = [], 1.0 if executor is None else _BATCHES_IN_FLIGHT
            while heap and room > 0.5 / _MOST_IN_A_BATCH:
                taken.append(heapq.heappop(heap)[2])
                room -= 1 / sizes[taken[-1].effort]
            suspects, count = [], count + len(taken)
            for result in job.map(_batches(taken, sizes)):
                settled, cell_work = max(settled, result.settled), cell_work + result.cell_work
                suspects.append(result.suspects)
                for branch in result.children:
                    heapq.heappush(heap, (-branch.bound, next(order), branch))
            bound = max(settled, -heap[0][0]) if heap else settled
            stuck = settled > objective.goal and bound == settled
            yield BoxBound(objective.concluded(bound), np.vstack(suspects), count, cell_work)


def _batches(branches: list[Branch], sizes: Mapping[Effort, int]) -> Iterator[list[Branch]]:
    for effort, size in sizes.items():
        group = [branch for branch in branches if branch.effort is effort]
        yield from (group[start : start + size] for start in range(0, len(group), size))
