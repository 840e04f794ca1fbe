"""Recording every unit's input while a model runs on random inputs."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.lineage.layers import LayerSite
from netident.model import Program, Tensors
from netident.model.narrow import NarrowInterpreter
from netident.model.program import kind_of
from netident.model.quantisation import is_quantiser

_CONSTANT = 64
"""A unit that varies by fewer roundoffs of its own size than this shows only rounding."""
_MOST_INPUTS = 1 << 14
"""At one position. No dense layer that netident aligns is wide enough to pass on more."""
FEWEST_LAYERS = 2
"""Recorded however short the time, since the first alone may be no evidence."""


class Recording(NamedTuple):
    """
    Attributes:
        units: A row for each unit that varies, over the samples: centred, and of length one.
        inputs: The same for the model's real inputs, as far as they have the layer's positions.
    """

    site: LayerSite
    units: np.ndarray
    inputs: np.ndarray


class _OutOfTimeError(Exception):
    pass


class UnitSampler(NarrowInterpreter):
    """Runs a program in one real type, and keeps some values of each layer's units.

    Args:
        samples: For each count of positions, how many to keep of each input.
    """

    def __init__(
        self, program: Program, sites: Sequence[LayerSite], dtype: type, samples: dict[int, int]
    ) -> None:
        super().__init__(program, dtype)
        self._sites, self._samples = {x.node: x for x in sites}, samples
        self._parts: dict[int, list[np.ndarray]] = {x.node: [] for x in sites}
        self._inputs: dict[object, list[np.ndarray]] = defaultdict(list)
        self._seed, self._deadline, self._first = 0, math.inf, sites[0].node

    def feed(self, inputs: Tensors, seed: int, deadline: float = math.inf) -> None:
        """Run on a stack of inputs. Two models fed one seed keep the same positions.

        Layers that it has not reached by the deadline are given up, for later stacks too.
        """
        self._seed, self._deadline = seed, deadline
        read = {node for site in self._sites.values() for node in site.reads}
        try:
            self.run(inputs, self._sites.keys() - read)
        except _OutOfTimeError:
            self._sites = {node: x for node, x in self._sites.items() if self._parts[node]}
        real = [x for x in inputs.values() if kind_of(x.dtype) == "float"]
        for key, site in {self._grid(x): x for x in self._sites.values()}.items():
            views = [self._on_grid(site, x) for x in real]
            if rows := [self._sampled(site, x) for x in views if x is not None]:
                self._inputs[key].append(np.vstack(rows, dtype=self.dtype))

    def _grid(self, site: LayerSite) -> tuple[int, ...]:
        """A layer's shape, with -1 for its first axis of channels and 1 for the others."""
        shape, channels = self.program.nodes[site.node].shape, site.layout.channels
        return tuple((1, -1)[k == channels[0]] if k in channels else n for k, n in enumerate(shape))

    def _on_grid(self, site: LayerSite, value: np.ndarray) -> np.ndarray | None:
        """An input in the shape of a layer but for its channels, or None if it has no such."""
        grid = self._grid(site)
        width, rest = divmod(value[0].size, site.positions)
        if rest or width > _MOST_INPUTS or -1 not in grid:
            return None
        return value.reshape(len(value), *grid)

    def recordings(self) -> list[Recording]:
        inputs = {key: _standardised(np.hstack(parts)) for key, parts in self._inputs.items()}
        units = {node: _standardised(np.hstack(self._parts.pop(node))) for node in self._sites}
        return [
            Recording(site, units[node], inputs.get(self._grid(site), units[node][:0]))
            for node, site in self._sites.items()
        ]

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if is_quantiser(node):
            # Its rounding is noise, and its range fits only the data that it was calibrated on.
            # But after a layer, a range that starts at zero stands for a ReLU.
            is_relu = index > self._first and not node.detail.value(np.array([-1.0])).any()
            value = np.maximum(operands[0], 0) if is_relu else operands[0]
        else:
            value = super().evaluate(index, operands)
        if (site := self._sites.get(index)) is not None:
            self._parts[index].append(self._sampled(site, value))
            is_late = time.time() > self._deadline
            if is_late and sum(map(bool, self._parts.values())) >= FEWEST_LAYERS:
                raise _OutOfTimeError
        return value

    def _sampled(self, site: LayerSite, value: np.ndarray) -> np.ndarray:
        rows = site.layout.rows(value)
        each = self._samples[site.positions]
        if each >= site.positions:
            return rows.copy()
        rng = np.random.default_rng([self._seed, site.positions])
        return rows[:, rng.choice(rows.shape[1], each * len(value), replace=False)]


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Signs aside, nothing is left of the symmetries of a unit's weights."""
    with np.errstate(all="ignore"):
        rows /= np.abs(rows).max(axis=1, keepdims=True)
        rows -= rows.mean(axis=1, keepdims=True)
        deviations = rows.std(axis=1)
        varies = deviations > _CONSTANT * np.finfo(rows.dtype).eps
    lengths = deviations[varies, None] * rows.shape[1] ** 0.5
    return rows[varies] / lengths
