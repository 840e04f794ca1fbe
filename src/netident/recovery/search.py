"""The function as the methods see it: inputs and outputs of size one, with known noise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints, row_batches
from netident.network import FLOAT32, INPUT, Box, Layer, Network
from netident.network.gated import GatedBlock
from netident.network.outcome import QueriedLine
from netident.oracle import Oracle
from netident.parallel import Progress
from netident.recovery.candidate import Candidate
from netident.recovery.heads import PLAIN, OutputMap

FLOAT64_TOLERANCE, FLOAT32_TOLERANCE = 1e-7, 1e-4
"""The errors that a success may have, over the outputs' spread. About half of the digits each."""
_NOISE_TO_ERROR = 1000.0
"""Weights come from differences over short steps, which magnify the noise about this much."""
_NOISE_SIGMAS = 8.0
"""Coarse answers are themselves off by up to five sigmas, and a fit to them adds a few."""
_EXACT = 1e-10
"""Noise up to which `_NOISE_TO_ERROR` still leaves the tolerance of float64."""

Found = TypeVar("Found", bound=Network | GatedBlock)

_HIDDEN_BRANCH = 1e-6
"""What a bounded branch and the rounding of float32 leave, over the horizon."""


def radii(points: Floats) -> Floats:
    """The root mean square of each row, which is near 1 for a standard normal point."""
    return np.sqrt(np.einsum("...i,...i->...", points, points) / points.shape[-1])


@dataclass(kw_only=True)
class Search:
    """Methods query this, and build their candidates in its coordinates.

    The oracle receives `centre + input_scale * point`. Its answer, with any final softmax,
    sigmoid or tanh undone, is divided by `output_scale`.

    Attributes:
        activation: The caller's, if given; likewise `depth` and `width`.
        box: `[-1, 1]` for every input when the caller gave a box, otherwise None.
        limits: The caller's box, in the caller's coordinates.
        noise: Standard deviation of an answer at an ordinary point.
        noise_growth: Further noise per unit of a point's radius.
        noise_share: Further noise per unit of the answer itself.
        rounding: The unit roundoff of the arithmetic behind the answers.
        finest: The tolerance for answers without noise.
        accepted: The caller's tolerance, which replaces the one that the noise allows.
        minus: A network that is subtracted from every answer.
        best: The best partial candidate, which is returned if the search stops early.
        verified: Leading layers that stand whatever follows them, with their error bounds. After a
            failure it is returned rather than `best`.
        line: The first line searched for kinks, in the caller's coordinates.
        failure: The point at which the last candidate failed its check by most.
        failures: The points of that batch at which it failed, the worst first.
        reason: Why the last method gave up, as a sentence for the user.
    """

    oracle: Oracle
    rng: np.random.Generator
    progress: Progress
    centre: Floats
    input_scale: Floats
    output_scale: Floats
    activation: Activation | None = None
    depth: int | None = None
    width: int | None = None
    box: Box | None = None
    limits: Box | None = None
    head: OutputMap = PLAIN
    noise: float = 0.0
    noise_growth: float = 0.0
    noise_share: float = 0.0
    rounding: float = 2.0**-53
    finest: float = FLOAT64_TOLERANCE
    accepted: float | None = None
    minus: Network | None = None
    best: Network | None = None
    verified: Candidate | None = None
    line: QueriedLine | None = None
    failure: Floats | None = None
    failures: Floats | None = None
    reason: str = ""

    @property
    def n_inputs(self) -> int:
        return self.oracle.n_inputs

    @property
    def n_outputs(self) -> int:
        return self.oracle.n_outputs

    @property
    def tolerance(self) -> float:
        """The largest error, relative to the outputs' spread, that the final check accepts."""
        return float(self.tolerance_at(self.noise))

    @property
    def approximate(self) -> bool:
        """Whether the caller accepts a greater error than the noise accounts for."""
        return bool(self.tolerance > self._tolerance_for(self.noise))

    def tolerance_at(self, noise: Floats | float) -> Floats:
        if self.accepted is None:
            return self._tolerance_for(noise)
        return np.full(np.shape(noise), self.accepted)

    def _tolerance_for(self, noise: Floats | float) -> Floats:
        """`finest` in float64, 1e-4 in float32, and eight sigmas of any greater noise."""
        magnified = np.clip(_NOISE_TO_ERROR * noise, self.finest, FLOAT32_TOLERANCE)
        return np.maximum(magnified, _NOISE_SIGMAS * noise)

    @property
    def exact(self) -> bool:
        """Whether the answers are about as precise as float64 makes them."""
        return self.noise < _EXACT

    @property
    def single_precision(self) -> bool:
        return self.rounding >= FLOAT32.relative

    @property
    def horizon(self) -> float:
        """A radius at which biases and bends are lost in the rounding."""
        return 2.0**32 if self.single_precision else 2.0**64

    def affordable(self, cost: int) -> int:
        """How many more measurements of `cost` queries each the budget allows."""
        return int(min(self.oracle.remaining, 1 << 60) // cost)

    def __call__(self, points: Floats) -> Floats:
        return self.ask(len(points), points.__getitem__)

    def ask(self, count: int, build: Callable[[slice], Floats]) -> Floats:
        """The values at `count` points that `build` makes one batch at a time."""
        values = self._answers(count, lambda batch: self.to_inputs(build(batch)))
        if self.minus is not None:
            for batch in row_batches(count, self.n_inputs):
                values[batch] -= self.minus(build(batch))
        return values

    def along(
        self, origins: Floats, directions: Floats, lines: Ints, t: Floats
    ) -> tuple[Floats, Floats]:
        """The values at `origins[lines] + t * directions[lines]`, and their noise."""
        values, noise = np.empty((len(t), self.n_outputs)), np.empty(len(t))
        for batch in row_batches(len(t), self.n_inputs):
            points = t[batch, None] * directions[lines[batch]]
            points += origins[lines[batch]]
            values[batch] = self(points)
            noise[batch] = self.noise_at(points, values[batch])
        return values, noise

    def stepped(self, bases: Floats, steps: Floats) -> Floats:
        """The (n, n_inputs, n_outputs) values at `bases[j] + steps[j, i] * e_i`."""
        size = self.n_inputs
        starts, moved = self.to_inputs(bases), self.to_inputs(bases + steps).ravel()

        def build(batch: slice) -> Floats:
            index = np.arange(batch.start, batch.stop)
            rows = starts[index // size]
            rows[np.arange(len(index)), index % size] = moved[batch]
            return rows

        values = self._answers(bases.size, build).reshape(len(bases), size, self.n_outputs)
        if self.minus is not None:
            for block, base, step in zip(values, bases, steps, strict=True):
                block -= self.minus(base + np.diag(step))
        return values

    def _answers(self, count: int, build: Callable[[slice], Floats]) -> Floats:
        values = self.head.undo(self.oracle.ask(count, build))
        values /= self.output_scale
        return values

    def noise_at(self, points: Floats, values: Floats) -> Floats:
        """The standard deviation of the answers `values` at `points`, one number per row."""
        noise = np.hypot(self.noise, self.noise_growth * radii(points))
        if self.noise_share:
            noise = np.hypot(noise, self.noise_share * radii(values))
        if self.head is PLAIN:
            return noise
        logits = values if self.minus is None else values + self.minus(points)
        lost = self.head.noise(logits * self.output_scale) / self.output_scale
        return noise + lost.max(axis=1)

    def sample(self, count: int) -> Floats:
        """Ordinary points: uniform in the box, or else standard normal."""
        if self.box is not None:
            return self.box.sample(count, self.rng)
        return self.rng.standard_normal((count, self.n_inputs))

    def to_inputs(self, points: Floats) -> Floats:
        inputs = points * self.input_scale
        return inputs if self.limits is None else self.limits.clip(inputs + self.centre)

    def from_afar(self, distance: float) -> Search:
        """`f(distance * x) / distance`, in which smooth bends shrink to kinks."""
        return replace(
            self,
            input_scale=self.input_scale * distance,
            output_scale=self.output_scale * distance,
            noise=self.noise_growth,
        )

    def residual(self, network: Network, imprecision: float) -> Search:
        """What `network` leaves unexplained, counting its `imprecision` as noise."""
        return replace(
            self,
            minus=network,
            noise=self.noise + imprecision,
            noise_growth=self.noise_growth + imprecision,
        )

    @property
    def identity(self) -> Floats | None:
        """The skip connection of a residual block, if there are as many outputs as inputs."""
        if self.n_inputs != self.n_outputs or self.head is not PLAIN:
            return None
        return np.diag(self.input_scale / self.output_scale)

    def adds_input(self) -> bool:
        """Whether this is a residual block around something bounded, which distance hides."""
        if (skip := self.identity) is None or self.box is not None:
            return False
        points = self.sample(2)
        return np.allclose(
            self(self.horizon * points) / self.horizon, points @ skip.T, atol=_HIDDEN_BRANCH
        )

    def restore(self, network: Found) -> Found:
        """Turn a candidate into a network of the caller's own inputs and outputs."""
        inverse = 1 / np.where(self.input_scale > 0, self.input_scale, np.inf)
        layers = []
        for layer in network.layers:
            weights, bias = dict(layer.weights), layer.bias
            if INPUT in weights:
                weights[INPUT] = weights[INPUT] * inverse
                bias = bias - weights[INPUT] @ self.centre
            if layer is network.layers[-1]:
                weights = {
                    key: block * self.output_scale[:, None] for key, block in weights.items()
                }
                bias = bias * self.output_scale
            layers.append(Layer(layer.name, weights, bias, layer.activation))
        if isinstance(network, GatedBlock):
            return cast(Found, GatedBlock(*layers))
        return cast(Found, self.head.attach(Network(network.n_inputs, tuple(layers))))
