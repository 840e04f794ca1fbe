"""Running two models on the same random inputs."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from netident.arrays import BATCH_ELEMENTS, row_batches
from netident.comparison.whole.domain import Domain, stacked
from netident.comparison.whole.ports import find_domain
from netident.comparison.whole.trials import seconds
from netident.errors import InputError
from netident.lineage.layers import LayerSite, find_layers
from netident.lineage.recording import Recording, UnitSampler
from netident.model import Interpreter, Model, Program, Tensors, Weight
from netident.model.dense import DenseModel
from netident.model.narrow import real_type
from netident.network import Network
from netident.parallel import Progress

SAMPLES = 512
"""Values kept of each unit. Unrelated units then correlate by 0.04, and the best of thousands
by 0.2."""
_ECHO = 0.2
"""Far above chance, and below what an autoencoder keeps of inputs unlike its data."""
_AFFORDABLE = 2.0
"""Estimated seconds. Within them a model runs on enough inputs even for a layer after pooling."""
_FOR_OUTPUTS = 64
"""Inputs that do for an output layer, which is traced but is no evidence."""


class Recordings(NamedTuple):
    """
    Attributes:
        is_autoencoder: Whether both have one hidden layer, and an output that follows the input.
        is_complete: False if the time limit left some layers out.
    """

    of_a: list[Recording]
    of_b: list[Recording]
    is_autoencoder: bool
    is_complete: bool = True


class TracedPair(NamedTuple):
    """Two models as programs for the inputs that both take.

    Attributes:
        types: What each is run in.
        networks: Those of the two that are dense.
    """

    domain: Domain
    programs: list[Program]
    types: list[type]
    networks: list[Network]

    @staticmethod
    def of(models: tuple[Model, Model], example: Tensors | None) -> "TracedPair":
        networks = [x.network for x in models if isinstance(x, DenseModel)]
        return TracedPair(*_domain(models, example), [*map(real_type, models)], networks)

    @property
    def size(self) -> int:
        return sum(math.prod(x.shape) for program in self.programs for x in program.weights)

    def with_copied_weights(self) -> "TracedPair":
        """It stays as it is, whatever then happens to the models or their files."""
        copies = {x: Weight.of(x.name, x.read().copy()) for y in self.programs for x in y.weights}
        return self._replace(programs=[x.with_weights(copies) for x in self.programs])


def record_both(
    pair: TracedPair, rng: np.random.Generator, deadline: float, progress: Progress
) -> Recordings:
    domain, programs, types, _ = pair
    sites = [find_layers(program) for program in programs]
    if not all(sites):
        return Recordings([], [], False)
    every = [*sites[0], *sites[1]]
    count = _input_count(programs, every)
    samples = {site.positions: -(-SAMPLES // count) for site in every}
    largest = max(map(_largest_tensor, programs, sites))
    batches = row_batches(count, largest, 2 * BATCH_ELEMENTS)
    seeds = rng.integers(1 << 31, size=len(batches)).tolist()
    found, is_autoencoder = [], True
    for side, program in enumerate(programs):
        recorder = UnitSampler(program, sites[side], types[side], samples)
        # A, B and the matching get a third of the time each. The first batch settles the depth.
        share = (deadline - time.time()) / (3 - side) / len(batches)
        for batch, seed in zip(batches, seeds, strict=True):
            progress(f"Running {'AB'[side]} on random inputs: {batch.start} of {count}")
            random = np.random.default_rng(seed)
            points = [domain.draw(domain.sizes, random) for _ in range(batch.start, batch.stop)]
            inputs = domain.feed(side, stacked(points))
            recorder.feed(inputs, seed, math.inf if batch.start else time.time() + share)
        found.append(recorder.recordings())
        is_autoencoder &= _is_autoencoder(program, sites[side], inputs)
    return Recordings(found[0], found[1], is_autoencoder, sum(map(len, found)) == len(every))


def _is_autoencoder(program: Program, sites: Sequence[LayerSite], inputs: Tensors) -> bool:
    """Whether an output follows an input, entry by entry, through the only hidden layer alone."""
    hidden = [site.node for site in sites if not site.is_output]
    if len(hidden) != 1:
        return False
    bypassing = set(program.inputs.values())
    for index, node in enumerate(program.nodes):
        if index != hidden[0] and not bypassing.isdisjoint(node.operands):
            bypassing.add(index)
    pairs = [
        (inputs[name], end)
        for name, start in program.inputs.items()
        for end in set(program.outputs.values()) - bypassing
        if program.nodes[start].shape == program.nodes[end].shape
    ]
    outputs = Interpreter(program).run(inputs, [end for _, end in pairs])
    with np.errstate(all="ignore"):
        return any(np.corrcoef(x.ravel(), outputs[end].ravel())[0, 1] > _ECHO for x, end in pairs)


def _domain(models: tuple[Model, Model], example: Tensors | None) -> tuple[Domain, list[Program]]:
    """An example may be a whole data set, of which a few rows give the shapes and the sizes."""
    if example:
        is_table = all(x.ndim == 2 and x.dtype.kind == "f" for x in example.values())
        kept = SAMPLES if is_table else 1
        with suppress(InputError):  # The first axis may be fixed, or no batch.
            return find_domain(*models, {k: x[:kept] if x.ndim else x for k, x in example.items()})[
                ::2
            ]
    return find_domain(*models, example)[::2]


def _input_count(programs: Sequence[Program], sites: Sequence[LayerSite]) -> int:
    positions = sorted(site.positions for site in sites)
    needed = -(-SAMPLES // positions[len(positions) // 2])
    wanted = max(
        min(-(-SAMPLES // x.positions), _FOR_OUTPUTS if x.is_output else SAMPLES) for x in sites
    )
    affordable = int(_AFFORDABLE / max(map(seconds, programs)))
    return max(needed, min(wanted, affordable))


def _largest_tensor(program: Program, sites: Sequence[LayerSite]) -> int:
    needed = (program.nodes[k] for k in program.ancestors(site.node for site in sites))
    return max(math.prod(node.shape) for node in needed if node.varies)
