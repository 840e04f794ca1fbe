"""Seeing through a final softmax, sigmoid or tanh."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from netident.arrays import Floats
from netident.network import FLOAT32, Head, Layer, Network
from netident.network.network import apply_head

_RANGE_ROUNDINGS = 100
"""For each output: what exp, a sum and a division lose, with a wide margin."""
_UNKNOWN = 1e9
"""The noise of a logit whose probability has underflowed."""
_SATURATED = 70
"""`undo` clips at 1e-30, which is about the exponential of minus this."""


@dataclass(frozen=True)
class OutputMap:
    """A map on the outputs that can be undone, except where it saturates.

    Attributes:
        undo: From answers to logits.
        noise: For logits, the noise that undoing has added to each.
        attach: Puts the map back on a network of the logits.
    """

    name: str
    undo: Callable[[Floats], Floats]
    noise: Callable[[Floats], Floats]
    attach: Callable[[Network], Network]

    @property
    def saturates(self) -> bool:
        return self.name not in ("", "log_softmax")


PLAIN = OutputMap("", lambda values: values, np.zeros_like, lambda network: network)


def _softmax(head: Head, rounding: float) -> OutputMap:
    smallest = np.finfo(np.float64 if rounding < FLOAT32.relative else np.float32).tiny

    def undo(values: Floats) -> Floats:
        logs = np.log(np.maximum(values, smallest)) if head == "softmax" else values
        return logs - logs.mean(axis=1, keepdims=True)

    def noise(logits: Floats) -> Floats:
        underflows = apply_head(logits, "log_softmax") < np.log(smallest) + 1
        return np.where(underflows & (head == "softmax"), _UNKNOWN, 0.0)

    return OutputMap(head, undo, noise, lambda network: replace(network, head=head))


def _squashing(name: str, low: float, gain: float, rounding: float) -> OutputMap:
    """`low + (1 - low) * logistic(gain * logit)`."""

    def undo(values: Floats) -> Floats:
        above, below = np.maximum(values - low, 1e-30), np.maximum(1 - values, 1e-30)
        return np.log(above / below) / gain

    def noise(logits: Floats) -> Floats:
        return rounding * np.cosh(np.minimum(np.abs(gain * logits), _SATURATED))

    def attach(network: Network) -> Network:
        last = network.output
        output = Layer(last.name, last.weights, last.bias, name)
        return replace(network, layers=(*network.hidden, output))

    return OutputMap(name, undo, noise, attach)


def possible_heads(values: Floats, rounding: float) -> list[OutputMap]:
    """The maps whose range holds all of `values`, which are good to `rounding`."""
    slack = _RANGE_ROUNDINGS * rounding * values.shape[1]
    if not np.ptp(values, axis=0).any():
        return []
    if values.shape[1] > 1:
        if values.min() >= 0 and np.abs(values.sum(axis=1) - 1).max() <= slack:
            return [_softmax("softmax", rounding)]
        if values.max() <= slack and np.abs(np.exp(values).sum(axis=1) - 1).max() <= slack:
            return [_softmax("log_softmax", rounding)]
    return [
        _squashing(name, low, gain, rounding)
        for name, low, gain in (("sigmoid", 0.0, 1.0), ("tanh", -1.0, 2.0))
        if low - slack <= values.min() and values.max() <= 1 + slack
    ]
