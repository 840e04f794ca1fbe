"""Exhaustive search for shallow ReLU networks that fit given values, on one or two inputs."""

from itertools import combinations, combinations_with_replacement, product

import numpy as np
from scipy.optimize import linprog


def dichotomies(points):
    """Every way in which a hyperplane splits the points, up to swapping its sides."""
    normals = np.ones((1, 1))
    if points.shape[1] == 2:
        chords = np.array([a - b for a, b in combinations(points, 2)])
        critical = np.unique(np.arctan2(chords[:, 0], -chords[:, 1]) % np.pi)
        angles = (critical + np.append(critical[1:], critical[0] + np.pi)) / 2
        normals = np.column_stack([np.cos(angles), np.sin(angles)])
    ranks = (normals @ points.T).argsort(axis=1).argsort(axis=1)
    sides = np.concatenate([ranks < count for count in range(len(points))])
    return np.unique(sides ^ sides[:, :1], axis=0)


def find_rival(network, points, width):
    """A function that fits `network` on `points` and differs elsewhere, or None.

    Rivals have `width` ReLU neurons and a free affine term. Once each neuron's sign and active
    points are chosen, those that fit form a polyhedron, whose extremes are tried.
    """
    values, affine = network(points)[:, 0], np.column_stack([points, np.ones(len(points))])
    patterns = np.array(list(combinations_with_replacement(dichotomies(points), width)))
    active = np.concatenate([patterns, np.ones_like(patterns[:, :1])], axis=1)
    systems = (active[..., None] * affine).swapaxes(1, 2).reshape(len(active), len(points), -1)
    bases = np.linalg.qr(systems)[0]
    misfits = np.abs(values - np.einsum("spk,sk->sp", bases, values @ bases)).max(axis=1)
    elsewhere = np.random.default_rng(0).normal(size=(200, affine.shape[1])) * 10
    elsewhere[:, -1] = 1
    size = affine.shape[1]

    for pattern, system in zip(patterns[misfits < 1e-9], systems[misfits < 1e-9], strict=True):
        if np.abs(system @ np.linalg.lstsq(system, values)[0] - values).max() > 1e-9:
            continue
        for signs in product((1, -1), repeat=width):
            walls = np.zeros((width, len(points), width + 1, size))
            for neuron, sign in enumerate(signs):
                walls[neuron, :, neuron] = sign * np.where(pattern[neuron], -1, 1)[:, None] * affine
            walls = walls.reshape(-1, system.shape[1])
            for aim in np.vstack([np.eye(system.shape[1]), -np.eye(system.shape[1])]):
                found = linprog(aim, walls, np.zeros(len(walls)), system, values, (-1e3, 1e3))
                if found.status != 0:
                    break
                *terms, linear = found.x.reshape(-1, size) @ elsewhere.T
                rival = linear + sum(
                    s * np.maximum(s * t, 0) for s, t in zip(signs, terms, strict=True)
                )
                if np.abs(rival - network(elsewhere[:, :-1])[:, 0]).max() > 1e-3:
                    return found.x
    return None
