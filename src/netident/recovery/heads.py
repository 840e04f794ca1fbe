"""Seeing through a final softmax, sigmoid or tanh."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from netident.arrays import Bools, Floats
from netident.network import FLOAT32, Head, Layer, Network
from netident.network.network import apply_head
from netident.recovery.noise import decimal_step

_RANGE_ROUNDINGS = 100
"""For each output: what exp, a sum and a division lose, with a wide margin."""
_CERTAIN, _CLOSER = 100.0, 25.0
"""Times that margin: further from one, sigmoids do not make up the rest by chance. Nearer, a sum
has one large term and loses next to nothing, so the margin shrinks by the second factor."""
_UNKNOWN = 1e9
"""The noise of a logit whose probability has underflowed."""
_SATURATED = 70
"""Beyond about this logit, what is left of `1 - answer` is rounding alone."""
_STEP_SIGMAS = 12**0.5
"""A step of rounding, over the standard deviation of what it loses."""
_SMALL = 1e-3
"""A probability that has lost three digits if it was computed by subtracting from 1/2."""


@dataclass(frozen=True)
class OutputMap:
    """A map on the outputs that can be undone, except where it saturates.

    Attributes:
        undo: From answers to logits.
        noise: For logits, the noise that undoing has added to each.
        attach: Puts the map back on a network of the logits.
        slope: For answers, how fast each moves with its logit, if the map saturates.
        step: The last decimal place of the answers, if they are rounded to a few.
    """

    name: str
    undo: Callable[[Floats], Floats]
    noise: Callable[[Floats], Floats]
    attach: Callable[[Network], Network]
    slope: Callable[[Floats], Floats] | None = None
    step: float = 0.0

    @property
    def saturates(self) -> bool:
        return self.slope is not None


PLAIN = OutputMap("", lambda values: values, np.zeros_like, lambda network: network)


def _smallest(rounding: float) -> float:
    return float(np.finfo(np.float64 if rounding < FLOAT32.relative else np.float32).tiny)


def _logistic_slope(values: Floats) -> Floats:
    return np.maximum(values * (1 - values), 0)


def _softmax(head: Head, rounding: float, step: float) -> OutputMap:
    smallest = _smallest(rounding)

    def undo(values: Floats) -> Floats:
        logs = np.log(np.maximum(values, smallest)) if head == "softmax" else values
        return logs - logs.mean(axis=1, keepdims=True)

    def noise(logits: Floats) -> Floats:
        if head != "softmax":
            return np.zeros_like(logits)
        shares = apply_head(logits, "softmax")
        lost = step / _STEP_SIGMAS / np.maximum(shares, smallest + step / 2)
        return np.where(shares < np.e * smallest, _UNKNOWN, lost)

    slope = _logistic_slope if head == "softmax" else None
    return OutputMap(head, undo, noise, lambda network: replace(network, head=head), slope, step)


def is_whole_roundings(values: Floats, rounding: float) -> Bools:
    """Which answers could be what is left of a subtraction from 1/2, or from 1."""
    return (4 * values / rounding) % 1 == 0


def _sigmoid(values: Floats, rounding: float, step: float) -> OutputMap:
    """Small probabilities keep all their digits in torch, but not in onnxruntime."""
    fine = not (step or is_whole_roundings(values[values < _SMALL], rounding).all())
    smallest = _smallest(rounding)

    def undo(values: Floats) -> Floats:
        above = np.maximum(values, smallest if fine else np.exp(-_SATURATED))
        return np.log(above / np.maximum(1 - values, np.exp(-_SATURATED)))

    def noise(logits: Floats) -> Floats:
        if not fine:
            return _lost_to_rounding(logits, max(rounding, step))
        lost = _lost_to_rounding(np.maximum(logits, 0), rounding)
        return np.where(logits < np.log(smallest) + 1, _UNKNOWN, lost)

    return OutputMap("sigmoid", undo, noise, partial(_attach, "sigmoid"), _logistic_slope, step)


def _tanh(rounding: float, step: float) -> OutputMap:
    def undo(values: Floats) -> Floats:
        # Unlike the logarithm of a quotient, this keeps the digits of tiny answers.
        size = np.abs(values)
        ratio = 2 * size / np.maximum(1 - size, np.exp(-_SATURATED))
        return np.copysign(np.log1p(ratio), values) / 2

    return OutputMap(
        "tanh",
        undo,
        lambda logits: _lost_to_rounding(2 * logits, max(rounding, step / _STEP_SIGMAS)),
        partial(_attach, "tanh"),
        lambda values: np.maximum(1 - values**2, 0),
        step,
    )


def _lost_to_rounding(logits: Floats, rounding: float) -> Floats:
    return rounding * np.cosh(np.minimum(np.abs(logits), _SATURATED))


def _attach(name: str, network: Network) -> Network:
    last = network.output
    return replace(
        network, layers=(*network.hidden, Layer(last.name, last.weights, last.bias, name))
    )


def possible_heads(values: Floats, rounding: float) -> list[OutputMap]:
    """The maps whose range holds all of `values`, which are good to `rounding`."""
    step = decimal_step(values, rounding)
    slack = _RANGE_ROUNDINGS * rounding * values.shape[1]
    if not np.ptp(values, axis=0).any():
        return []
    if values.shape[1] > 1:
        # Sigmoids add up to about one as well, if one label is certain and the others excluded.
        certain = values.min(axis=0).max() > 1 - _CERTAIN * slack
        in_sum = step * values.shape[1] / 2
        excess = np.abs(values.sum(axis=1) - 1).max()
        if values.min() >= 0 and excess <= slack / (_CLOSER if certain else 1) + in_sum:
            sigmoids = [_sigmoid(values, rounding, step)] if certain else []
            return [_softmax("softmax", rounding, step), *sigmoids]
        if values.max() <= slack and np.abs(np.exp(values).sum(axis=1) - 1).max() <= slack + step:
            return [_softmax("log_softmax", rounding, step)]
    size = np.abs(values).max()
    if size > 1 + slack:
        return []
    positive = values.min() >= -slack * size
    return [*([_sigmoid(values, rounding, step)] if positive else []), _tanh(rounding, step)]
