"""A classifier as a network that gives each class a score, whatever its outputs look like."""

import math
from dataclasses import dataclass

import numpy as np

from netident.activations import IDENTITY, TIE_ROOM, Activation, Grid
from netident.arrays import Floats, Ints
from netident.comparison.classes import ClassRule, OutputKind
from netident.errors import InputError
from netident.network import FLOAT32, Box, Layer, Network
from netident.network.arithmetic import is_coarse
from netident.network.intervals import activate
from netident.network.relaxation.tightening import linear_bounds

PROBABILITY_STEPS = 1.5 * TIE_ROOM
"""How far rounding can move a probability. onnxruntime's fused softmax may be a step too low."""
_SIGMOID_TIE = 4 * 3
"""Units of roundoff. Near 1/2 a sigmoid and a cast may cost three, and its slope is a quarter."""
_FLOAT32_TIE = 2.0**-19
"""A float32 runtime's sigmoid or tanh is off by a few units at 1, and equals its limit far out."""
_LEAST_EXPONENT = -87.0
"""Below this, `exp` leaves the normal numbers of float32."""
_COPY = 2.0**-20
"""A layer that only rounds the one before it has weights of 1, up to a few float32 roundings."""


@dataclass(frozen=True, eq=False)
class Scores:
    """
    Attributes:
        original: The classifier.
        network: Its logits, two or more. It has the original's layers, as far as they go.
        kind: What the original's outputs are.
        tie: Where the original rounds or saturates its outputs, scores closer than this may tie.
    """

    original: Network
    network: Network
    kind: OutputKind
    tie: float = 0.0

    def classes(self, rule: ClassRule, points: Floats) -> Ints:
        return rule.classes(self.original(points), self.kind)

    def may_always_tie(self, rule: ClassRule, box: Box) -> bool:
        """Whether no lead is enough to keep the outputs apart, as when two are rounded to zero."""
        is_float32 = self.original.output.arithmetic.sums == FLOAT32
        if self.tie == math.inf or not (
            rule.lowest and is_float32 and self.original.head == "softmax"
        ):
            return self.tie == math.inf
        bounds = linear_bounds(self.network, box)[-1]
        low, high = activate(self.network.output.activation, bounds)
        return not np.sort(low)[1] - high.max() - math.log(len(low)) > _LEAST_EXPONENT


def scores_of(network: Network, rule: ClassRule) -> Scores:
    if (binary := _before_sigmoid(network)) is not None:
        return binary
    last = _last_activation(network)
    if rule.confidence is not None and network.head is None and not last.is_identity:
        raise InputError(
            f"The outputs pass through {last}, so they give no probabilities "
            "of classes. Use --margin instead of --confidence."
        )
    kind: OutputKind = "probabilities" if network.head == "softmax" else "scores"
    if network.n_outputs == 1:
        if network.head is not None:
            raise InputError("A softmax over one output is constant, so it names no class.")
        return Scores(network, _against_zero(network.n_inputs, network.layers), kind)
    # In 16 bits the lowest probabilities may all be zero. The top ones' rounding is in the logits.
    tie = math.inf if kind == "probabilities" and rule.lowest and _coarsest(network.output) else 0.0
    if (grid := network.head_grid) is not None:
        # The top probability is at least 1 / n. The lowest ones all round to zero.
        is_usable = network.head == "softmax" and not rule.lowest
        tie = _tie(grid, network.n_outputs) if is_usable else math.inf
    elif network.head is None and network.output.arithmetic.sums == FLOAT32:
        is_smooth = not (
            network.output.activation.piecewise_linear or network.output.activation.grid
        )
        tie = _FLOAT32_TIE * is_smooth
    return Scores(network, Network(network.n_inputs, network.layers), kind, tie)


def _last_activation(network: Network) -> Activation:
    """Apart from layers that only round the one before them."""
    for index, layer in reversed(list(enumerate(network.layers))):
        block = layer.weights.get(index - 1)
        is_copy = block is not None and np.array_equal(
            np.abs(block - 1) < _COPY, np.eye(*block.shape)
        )
        if not layer.activation.is_quantiser:
            return layer.activation
        if not is_copy:
            break
    return IDENTITY


def _coarsest(*layers: Layer) -> float:
    """The unit roundoff of their types, or zero where those are all float32 or wider."""
    types = [dtype for x in layers for dtype in (x.arithmetic.sums, x.arithmetic.cast)]
    return max((dtype.relative for dtype in types if dtype and is_coarse(dtype)), default=0.0)


def _tie(grid: Grid, classes: int) -> float:
    """A lead in logits that puts the top probability over a step above the others."""
    share = classes * grid.step * PROBABILITY_STEPS
    has_room = grid.step * (grid.high - 2) > 0.5 and share < 1
    return -math.log1p(-share) if has_room else math.inf


def _before_sigmoid(network: Network) -> Scores | None:
    """One probability `p`, perhaps rounded, or the pair `(1 - p, p)` that scikit-learn gives."""
    *earlier, last = network.layers
    tie = 0.0
    if network.head is not None:
        return None
    if list(last.weights) == [len(earlier) - 1] and earlier and earlier[-1].width == 1:
        numbers = [*last.weights[len(earlier) - 1].ravel(), *last.bias]
        if last.activation.is_identity and numbers in ([-1, 1, 1, 0], [1, 0]):
            last = earlier.pop()
        elif last.activation.grid and last.width == 1 and np.allclose(numbers, [1, 0], _COPY, 0):
            # A probability must pass 1/2 by more than a step, which takes twice the lead of two.
            tie, last = _tie(last.activation.grid, 4), earlier.pop()
    if last.width != 1 or last.activation.name != "sigmoid":
        return None
    tie += _SIGMOID_TIE * _coarsest(last, network.output)
    logit = Layer(last.name, last.weights, last.bias, IDENTITY, last.rounding, last.arithmetic)
    return Scores(network, _against_zero(network.n_inputs, (*earlier, logit)), "probabilities", tie)


def _against_zero(n_inputs: int, layers: tuple[Layer, ...]) -> Network:
    pair = Layer("scores", {len(layers) - 1: np.array([[0.0], [1.0]])}, np.zeros(2))
    return Network(n_inputs, (*layers, pair))
