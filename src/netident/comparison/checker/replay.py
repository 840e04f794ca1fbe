"""From two networks and a list of steps to a proved bound."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netident.activations import IDENTITY
from netident.arrays import DEFAULT_SEED, generator
from netident.comparison.checker.outputs import OutputMatch, conclude
from netident.comparison.checker.rational import is_exact
from netident.comparison.checker.rewriter import Rewriter
from netident.comparison.checker.sensitivity import Allowance
from netident.comparison.checker.steps import CloneStep, ProofStep
from netident.comparison.checker.tolerance import Tolerance
from netident.network import BIAS, INPUT, Box, Layer, Network, as_box
from netident.network.arithmetic import Arithmetic
from netident.network.rounding import Rounding
from netident.network.storage import BFLOAT16

_SAMPLES = 32
"""An output that was lost is lost nearly everywhere, so few inputs show it."""
_LOST_SHARE = 2.0**-3
"""Thirty times bfloat16's rounding, which leaves room for terms that cancel in an output."""


def replay(
    first: Network, second: Network, steps: Sequence[ProofStep], tolerance: Tolerance
) -> OutputMatch | None:
    """Check every step and then the outputs. None means that a step does not hold."""
    rewriter = Rewriter(first, second, tolerance)
    if not all(fits(step, rewriter.layers) for step in steps):
        return None
    with np.errstate(all="ignore"):
        for index in range(len(rewriter.layers)):
            rewriter.open()
            if not all(rewriter.apply(step).all() for step in steps if step.layer == index):
                return None
        return finish(rewriter, steps)


def finish(rewriter: Rewriter, steps: Sequence[ProofStep]) -> OutputMatch:
    """The rewriter's conclusion, with a bound of zero wherever exact arithmetic can show it."""
    match = conclude(rewriter)
    promising = match.agree and (match.noise_only or not match.stable)
    promising &= not any(network.cast for network in rewriter.networks)
    if match.bound > 0 and promising and is_exact(*rewriter.networks, steps):
        return OutputMatch(0.0, agree=True, stable=True)
    return match


def is_refuted(match: OutputMatch, a: Network, b: Network) -> bool:
    """Whether some fixed inputs show a gap that a search for a witness would report.

    Weights that all match to their storage precision leave no such gap.
    """
    if match.bound == 0 or not match.is_strained:
        return False
    with np.errstate(all="ignore"):
        return Allowance(a, b).is_exceeded()


def loses_an_output(a: Network, b: Network, box: Box | None) -> bool:
    """Whether an absolute precision has cost some output a good share of its size, on the box or
    on inputs of size one. Weights alone cannot tell, since they do not show the inputs' units.
    """
    precisions = (own.precision for x in (a, b) for layer in x.roundings for own in layer.values())
    if all(each.absolute <= BFLOAT16.absolute for each in precisions):
        return False
    points = (box or as_box((-1, 1), a.n_inputs)).sample(_SAMPLES, generator(DEFAULT_SEED))
    with np.errstate(all="ignore"):
        ours, theirs = a(points), b(points)
        sizes = np.maximum(np.abs(ours), np.abs(theirs)).max(axis=0)
        return bool((np.abs(ours - theirs).max(axis=0) > _LOST_SHARE * sizes).any())


def are_identical(a: Network, b: Network) -> bool:
    """Whether the two are the same layers with the same numbers, and round nothing by a cast."""

    def form(network: Network) -> list[object]:
        layers = [(x.activation, list(x.weights)) for x in network.layers]
        return [network.head, network.head_grid, *layers]

    if form(a) != form(b) or a.cast or b.cast:
        return False
    ours, theirs = ([t for layer in x.layers for t in layer.tensors.values()] for x in (a, b))
    return all(map(np.array_equal, ours, theirs))


def run_alike(a: Network, b: Network) -> bool:
    """Whether a runtime leaves their functions about as far apart as they are, as float32 does."""
    if not (a.runs_coarsely or b.runs_coarsely):
        return True
    ours, theirs = (
        [(x.arithmetic.sums, x.arithmetic.runtime is None) for x in y.layers] for y in (a, b)
    )
    return ours == theirs and are_identical(a, b)


def fits(step: ProofStep, layers: Sequence[Layer]) -> bool:
    """Whether a step names neurons that exist, each once."""

    def exist(layer: int, neurons: np.ndarray) -> bool:
        return 0 <= layer < len(layers) and bool(
            ((neurons >= 0) & (neurons < layers[layer].width)).all()
        )

    if not exist(step.layer, step.neurons) or len(set(step.neurons.tolist())) < len(step.neurons):
        return False
    return not isinstance(step, CloneStep) or (
        step.partner_layer <= step.layer
        and step.neurons.shape == step.partners.shape == step.scales.shape
        and exist(step.partner_layer, step.partners)
        and bool(np.isfinite(step.scales).all())
    )


def is_clip(layer: Layer) -> bool:
    activation = layer.activation
    return activation.piecewise_linear and activation.is_step and len(activation.breakpoints) == 2


def unclip(network: Network) -> Network:
    """Write each clip as `low + relu(z - low) - relu(z - high)`, with no arithmetic on weights."""
    layers: list[Layer] = []
    places = {INPUT: INPUT, BIAS: BIAS}
    for index, layer in enumerate(network.layers):
        weights = {places[source]: block for source, block in layer.weights.items()}
        clips = is_clip(layer) and layer.activation.breakpoints == tuple(
            tail.intercept for tail in layer.activation.tails
        )
        activation, own = IDENTITY if clips else layer.activation, network.roundings[index]
        rounding = {places[key]: found for key, found in own.items()}
        errors = {places[key]: block for key, block in layer.arithmetic.cast_errors.items()}
        casts = Arithmetic(cast=layer.arithmetic.cast, cast_errors=errors)
        layers.append(Layer(layer.name, weights, layer.bias, activation, rounding, casts))
        if clips:
            eye, ends = np.eye(layer.width), np.repeat(layer.activation.breakpoints, layer.width)
            for block, bias, kind in (
                (np.vstack([eye, eye]), -ends, "relu"),
                (np.hstack([eye, -eye]), ends[: layer.width], "identity"),
            ):
                like_bias = dict.fromkeys((len(layers) - 1, BIAS), Rounding(own[BIAS].precision))
                layers.append(Layer(layer.name, {len(layers) - 1: block}, bias, kind, like_bias))
        places[index] = len(layers) - 1
    return replace(network, layers=tuple(layers))
