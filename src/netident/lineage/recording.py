"""Recording every unit's input while a model runs on random inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netident.lineage.layers import LayerSite
from netident.model import Interpreter, Op, Program, Tensors, Weight, kernels

_CONSTANT = 64
"""A unit that varies by fewer roundoffs of its own size than this shows only rounding."""


class Recording(NamedTuple):
    """
    Attributes:
        units: A row for each unit that varies, over the samples: centred, and of length one.
    """

    site: LayerSite
    units: np.ndarray


class UnitSampler(Interpreter):
    """Runs a program in one real type, and keeps some values of each layer's units.

    Args:
        samples: For each count of positions, how many to keep of each input.
    """

    def __init__(
        self, program: Program, sites: Sequence[LayerSite], dtype: type, samples: dict[int, int]
    ) -> None:
        super().__init__(program)
        self._sites, self._dtype, self._samples = {x.node: x for x in sites}, dtype, samples
        self._parts: dict[int, list[np.ndarray]] = {x.node: [] for x in sites}
        read = {node for site in sites for node in site.reads}
        self._ends = [site.node for site in sites if site.node not in read]
        self._seed = 0

    def feed(self, inputs: Tensors, seed: int) -> None:
        """Run on a stack of inputs. Two models fed one seed keep the same positions."""
        self._seed = seed
        self.run(inputs, self._ends)

    def recordings(self) -> list[Recording]:
        return [
            Recording(site, _standardised(np.hstack(self._parts.pop(node))))
            for node, site in self._sites.items()
        ]

    def widen(self, weight: Weight, block: np.ndarray) -> np.ndarray:
        return block.astype(
            self._dtype if block.dtype.kind not in "biu" else np.float64, copy=False
        )

    def times_matrix(self, left: np.ndarray, index: int, matrix: np.ndarray) -> np.ndarray:
        rows: np.ndarray = left.reshape(-1, len(matrix)).astype(self._dtype, copy=False)
        return (rows @ self.wide(index, matrix)).reshape(*left.shape[:-1], -1)

    def evaluate(self, index: int, operands: Sequence[np.ndarray]) -> np.ndarray:
        node = self.program.nodes[index]
        if node.op is Op.CONV:
            x, kernel = (self.wide(*pair) for pair in zip(node.operands, operands, strict=True))
            value = kernels.convolve(x.astype(self._dtype, copy=False), kernel, node.detail)
        else:
            value = super().evaluate(index, operands)
        if node.kind == "float" and index not in self.stored:
            value = value.astype(self._dtype, copy=False)
        if (site := self._sites.get(index)) is not None:
            self._parts[index].append(self._sampled(site, value))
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
