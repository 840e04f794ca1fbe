"""Gradient ascent on inputs, within a box. It finds good points and proves nothing."""

import math
import time
from collections.abc import Callable, Iterable
from typing import TypeAlias

import numpy as np

from netident.arrays import Floats, Ints
from netident.network.box import Box
from netident.network.derivatives import backpropagate, pull_back
from netident.network.network import INPUT, Network

Heights: TypeAlias = Callable[[Floats, Ints], tuple[Floats, Floats]]
"""Given points, and the number of the start that each came from: their heights and gradients."""


def ascend(
    heights: Heights,
    starts: Floats,
    box: Box,
    strides: Iterable[float],
    *,
    enough: Floats | float = math.inf,
    momentum: float = 0.5,
    project: Callable[[Floats, Ints], Floats] | None = None,
    deadline: float = math.inf,
) -> tuple[Floats, Floats]:
    """The highest point on each start's path along the gradient's signs, and its height.

    Args:
        strides: In radii of the box. A stride of 2 goes to a corner, where affine functions peak.
        enough: A path ends once it is higher than this, which may differ from start to start.
        momentum: The share of the last heading that is kept, to follow a ridge.
        project: Moves the points onto a constraint after each step.
        deadline: On the clock of `time.monotonic`. The starts are always measured.
    """
    best, record = starts.copy(), np.full(len(starts), -np.inf)
    points, paths, heading = starts, np.arange(len(starts)), np.zeros_like(starts)
    enough = np.broadcast_to(enough, len(starts))
    with np.errstate(all="ignore"):
        for stride in (*strides, None):
            found, gradients = heights(points, paths)
            higher = found > record[paths]
            best[paths[higher]], record[paths[higher]] = points[higher], found[higher]
            lengths = np.abs(gradients * box.radius).sum(axis=1, keepdims=True)
            heading = momentum * heading + np.nan_to_num(gradients / lengths)
            going = heading.any(axis=1) & ~(found > enough[paths])
            if stride is None or not going.any() or time.monotonic() > deadline:
                break
            paths, heading = paths[going], heading[going]
            points = box.clip(points[going] + stride * box.radius * np.sign(heading))
            points = points if project is None else project(points, paths)
    return best, record


def gap_heights(a: Network, b: Network) -> Heights:
    """The largest difference between two networks' outputs."""

    def heights(points: Floats, _: Ints) -> tuple[Floats, Floats]:
        gaps = np.nan_to_num(a(points) - b(points), posinf=0.0, neginf=0.0)
        largest = np.arange(len(gaps)), np.abs(gaps).argmax(axis=1)
        seed = np.zeros_like(gaps)
        seed[largest] = np.sign(gaps[largest])
        ours, theirs = (pull_back(network, points, seed)[0][INPUT] for network in (a, b))
        return np.abs(gaps[largest]), ours - theirs

    return heights


def neuron_heights(network: Network, neurons: Ints, signs: Floats) -> Heights:
    """For each start, its sign times the preactivation of its neuron in the last layer."""

    def heights(points: Floats, paths: Ints) -> tuple[Floats, Floats]:
        preactivations, _ = network.trace(points)
        places = np.arange(len(points)), neurons[paths]
        seed = np.zeros((len(points), network.n_outputs))
        seed[places] = signs[paths]
        gradients = backpropagate(network, preactivations, len(network.hidden), seed)
        return signs[paths] * preactivations[-1][places], gradients[INPUT]

    return heights
