"""Judging a would-be twin: does it agree on the points, and where does it differ most?"""

import math
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats
from netident.network import Box, Network
from netident.network.ascent import ascend, gap_heights
from netident.network.intervals import forward_error
from netident.numerics.float64 import UNIT
from netident.probing.designs.design import Design, Lines
from netident.probing.designs.region import input_layer
from netident.probing.reference import evaluate_noisily
from netident.probing.thresholds import CONTRAST, DEVIATIONS, OVER_ROUNDING

_SAMPLES, _AIMED, _CLIMBERS = 256, 128, 16
"""The search runs for every candidate. A poor one only understates a gap, which is measured."""
_CLIMB_STEPS = (2.0, 2.0, *(0.5**k for k in range(10)))
"""In radii of the box: first right across it, since gaps tend to peak at corners."""


class TwinCandidate(NamedTuple):
    """A network, and how far it is from the original at `witness`."""

    network: Network
    witness: Floats
    gap: float


@dataclass(frozen=True, eq=False)
class Task:
    """A network, the points on which a twin must agree with it, and where to look for a gap."""

    network: Network
    points: Floats
    box: Box
    rng: np.random.Generator
    deadline: float = math.inf

    @property
    def out_of_time(self) -> bool:
        return time.time() > self.deadline

    @cached_property
    def outputs(self) -> Floats:
        return self.network(self.points)

    @cached_property
    def tolerance(self) -> Floats:
        """For each output, what counts as agreement: the rounding of two float64 evaluations."""
        _, noise = evaluate_noisily(self.network, Design(Lines.of_points(self.points)))
        return 2 * DEVIATIONS * UNIT * noise.max(axis=0) + 1e-300

    def misfit(self, other: Network) -> float:
        """The largest difference on the points, in tolerances."""
        ratios = np.abs(other(self.points) - self.outputs) / self.tolerance
        return float(np.nan_to_num(ratios, nan=np.inf).max())

    def is_twin(self, candidate: TwinCandidate) -> bool:
        witness = candidate.witness[None]
        gaps = np.abs(candidate.network(witness) - self.network(witness))
        clear = gaps > CONTRAST * self.tolerance
        if not clear.any() or self.misfit(candidate.network) > 1:
            return False
        pair = self.network, candidate.network
        rounding = sum(forward_error(network, witness) for network in pair)
        if (clear & (gaps > OVER_ROUNDING * rounding)).any():
            return True
        # That bound multiplies up over the layers of a deep network. These let errors cancel.
        from netident.network.relaxation.points import enclosures

        for a, b in zip(*(enclosures(network, witness) for network in pair), strict=False):
            proved = np.maximum(a.low - b.high, b.low - a.high)
            if (clear & (proved > gaps * (1 - 1 / OVER_ROUNDING))).any():
                return True
        return False

    def trial_inputs(self, network: Network) -> Floats:
        """Places where gaps tend to peak: corners of the box, and the first layer's kinks."""
        box, inside = self.box, self.box.sample(_SAMPLES, self.rng)
        weights, biases = input_layer(network)
        aimed = self.rng.permutation(np.flatnonzero(weights.any(axis=1)))[:_AIMED]
        weights, biases, starts = weights[aimed], biases[aimed], inside[: len(aimed)]
        steps = weights * box.radius**2
        distances = ((starts * weights).sum(axis=1) + biases) / (steps * weights).sum(axis=1)
        on_kinks = starts - np.nan_to_num(distances[:, None] * steps)
        nudges = 1e-9 * np.sign(weights) * box.radius
        signs = np.sign(np.vstack([inside - box.centre, weights, -weights]))
        corners = box.centre + signs * box.radius
        return box.clip(np.vstack([inside, corners, on_kinks + nudges, on_kinks - nudges]))

    def widest_gap(self, other: Network, *hints: Floats) -> TwinCandidate:
        """Climb the difference between the networks from the best trial inputs and `hints`."""
        points = np.vstack([*hints, self.trial_inputs(self.network), self.trial_inputs(other)])
        points = points[np.argsort(-self._gaps(other, points))[:_CLIMBERS]]
        points, gaps = ascend(gap_heights(other, self.network), points, self.box, _CLIMB_STEPS)
        witness = points[gaps.argmax()]
        return TwinCandidate(other, witness, float(self._gaps(other, witness[None])[0]))

    def _gaps(self, other: Network, points: Floats) -> Floats:
        gaps = np.abs(other(points) - self.network(points)).max(axis=1)
        return np.where(np.isfinite(gaps), gaps, 0.0)
