"""From two networks and a list of steps to a proved bound."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netident.activations import IDENTITY
from netident.comparison.checker.ledger import Ledger
from netident.comparison.checker.outputs import Finding, conclude
from netident.comparison.checker.rational import is_exact
from netident.comparison.checker.steps import Clones, Step
from netident.comparison.checker.tolerance import Tolerance
from netident.network import INPUT, Layer, Network


def replay(
    first: Network, second: Network, steps: Sequence[Step], tolerance: Tolerance
) -> Finding | None:
    """Check every step and then the outputs. None means that a step does not hold."""
    ledger = Ledger(first, second, tolerance)
    if not all(fits(step, ledger.layers) for step in steps):
        return None
    with np.errstate(all="ignore"):
        for index in range(len(ledger.layers)):
            ledger.open()
            if not all(ledger.apply(step).all() for step in steps if step.layer == index):
                return None
        return finish(ledger, steps)


def finish(ledger: Ledger, steps: Sequence[Step]) -> Finding:
    """The ledger's conclusion, with a bound of zero wherever exact arithmetic can show it."""
    finding = conclude(ledger)
    promising = finding.agree and (finding.noise_only or not finding.stable)
    if finding.bound > 0 and promising and is_exact(*ledger.networks, steps):
        return Finding(0.0, agree=True, stable=True)
    return finding


def fits(step: Step, layers: Sequence[Layer]) -> bool:
    """Whether a step names neurons that exist, each once."""

    def exist(layer: int, neurons: np.ndarray) -> bool:
        return 0 <= layer < len(layers) and bool(
            ((neurons >= 0) & (neurons < layers[layer].width)).all()
        )

    if not exist(step.layer, step.neurons) or len(set(step.neurons.tolist())) < len(step.neurons):
        return False
    return not isinstance(step, Clones) or (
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
    places = {INPUT: INPUT}
    for index, layer in enumerate(network.layers):
        weights = {places[source]: block for source, block in layer.weights.items()}
        clips = is_clip(layer) and layer.activation.breakpoints == tuple(
            tail.intercept for tail in layer.activation.tails
        )
        layers.append(
            Layer(layer.name, weights, layer.bias, IDENTITY if clips else layer.activation)
        )
        if clips:
            eye, ends = np.eye(layer.width), np.repeat(layer.activation.breakpoints, layer.width)
            layers.append(
                Layer(layer.name, {len(layers) - 1: np.vstack([eye, eye])}, -ends, "relu")
            )
            readout = {len(layers) - 1: np.hstack([eye, -eye])}
            layers.append(Layer(layer.name, readout, ends[: layer.width]))
        places[index] = len(layers) - 1
    return replace(network, layers=tuple(layers))
