"""Points on one hyperplane and far from all the others, where its neuron acts alone."""

import numpy as np

from netident.arrays import Floats, Ints
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons, onto_planes

_ROUNDS = 8
"""Further ones widen the margins little."""
_WALL = 0.999
"""Keeps a point just inside a box."""
_DAMPING = 1e-3
"""Hyperplanes within about the root of this angle are pushed away together."""
_ON_PLANE = 1e-9
"""A point that the box lets reach its hyperplane gets this close."""
_SAFE_SHARE = 0.7
"""Of the way to the nearest hyperplane, whose weights are only roughly known."""


def damped_inverse(normals: Floats, damping: float) -> Floats:
    """From changes of the heights to the move that makes them, shaped like `normals`.

    Damped, since prising nearly parallel hyperplanes apart would take points far away.
    """
    if len(normals) < normals.shape[1]:
        return damped_inverse(normals.T, damping).T
    return normals @ np.linalg.inv(normals.T @ normals + damping * np.eye(normals.shape[1]))


def isolate(
    search: Search, normals: Floats, offsets: Floats, chosen: Ints
) -> tuple[Floats, Floats]:
    """For each chosen hyperplane, a point of about ordinary size, and its distance to the rest.

    Each round pushes away the hyperplanes that are too near, by least squares. With no more
    hyperplanes than inputs, one round puts them all at distance one.
    """
    count, size = normals.shape
    own, rows = normals[chosen], np.arange(len(chosen))
    inverse = damped_inverse(normals, _DAMPING)
    crowding = max(1.0, count / size)
    goal = 1.0 if count <= size else 0.5 / crowding

    def onto_own(points: Floats) -> tuple[Floats, Floats]:
        if search.box is None:
            return onto_planes(points, own, offsets[chosen], np.inf), np.zeros(len(own))
        points = onto_planes(points, own, offsets[chosen], _WALL)
        return points, np.abs(np.einsum("ij,ij->i", own, points) + offsets[chosen])

    points = search.sample(len(chosen)) * (0.3 if count <= size else 1.0)
    best, best_margins, best_scores = points.copy(), np.zeros(len(own)), np.full(len(own), -1.0)
    for _ in range(_ROUNDS):
        points, missed = onto_own(points)
        heights = points @ normals.T + offsets
        distances = np.abs(heights)
        distances[rows, chosen] = np.inf
        margins = np.where(missed < _ON_PLANE, distances.min(axis=1, initial=np.inf), 0.0)
        scores = np.minimum(margins, 1.0) / np.maximum(radii(points), 1.0)
        better = scores > best_scores
        best[better], best_margins[better] = points[better], margins[better]
        best_scores[better] = scores[better]
        points = points + crowding * (np.sign(heights) * np.maximum(goal - distances, 0)) @ inverse
    return best, best_margins


def widen(search: Search, neurons: Neurons, points: Floats, left: Ints, right: Ints) -> Floats:
    """Move each point away from its two nearest hyperplanes, without crossing any other."""
    heights, rows = neurons.heights(points), np.arange(len(points))
    away = sum(np.sign(heights[rows, side, None]) * neurons.normals[side] for side in (left, right))
    approach = -np.sign(heights) * (away @ neurons.normals.T)
    limits = np.divide(np.abs(heights), approach, np.full_like(heights, np.inf), where=approach > 0)
    moved = points + np.minimum(limits.min(axis=1) / 2, radii(points) / 4)[:, None] * away
    if search.box is None:
        return moved
    return np.where((np.abs(moved) < 1).all(axis=1, keepdims=True), moved, points)


def safe_steps(search: Search, neurons: Neurons, points: Floats) -> Floats:
    """From each point, a long step along each input that reaches no known hyperplane."""
    rates = np.abs(neurons.normals) + (3 * neurons.relative_errors[:, None] + 0.01) / np.sqrt(
        search.n_inputs
    )
    distances = np.maximum(np.abs(neurons.heights(points)), 1e-300)
    blur = 3 * np.outer(np.hypot(1, radii(points)), neurons.relative_errors)
    distances = np.maximum(distances - blur, distances / 3)
    steps = np.array(
        [_SAFE_SHARE / (rates / row[:, None]).max(axis=0, initial=1e-300) for row in distances]
    )
    longest = np.sqrt(search.n_inputs) * np.maximum(radii(points), 1.0)[:, None]
    return np.clip(steps, 1e-14 * longest, longest)
