"""The first layer's weights, once the layers after it are known.

Where all but a few of its neurons are saturated, the outputs can be solved for the
preactivations of those few, which are linear in the input.
"""

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints
from netident.network import Network
from netident.network.derivatives import jacobian
from netident.recovery.deep_smooth.normals import find_edges, unit_rows
from netident.recovery.search import Search

_SITES = 200
"""Tried on the known layers, at no cost in queries."""
_SATURATION = 12.0
"""Times the activation's reach, since the rough lengths of the rows can be far too large."""
_EDGE_SHARE = 0.1
"""Of a step's height: a stretch this short is nearly straight, and gives a first scale."""
_NEWTON_STEPS = 5
"""Each doubles the digits, from about one."""
_DEPENDENT = 1e-6
"""Prising apart rows that are closer than this would send a site out of all bounds."""
_ON_EDGE, _IN_SATURATION = 0.3, 5
"""How far a step may move a preactivation: of the group that is read, and of any other neuron."""


def saturated(g: Activation, heights: Floats) -> Floats:
    return np.where(heights > 0, g.tails[1].intercept, g.tails[0].intercept)


class FirstLayer:
    """Completes `rest`, which reads the values of neurons with roughly known directions."""

    def __init__(self, search: Search, rough: Floats, rest: Network, g: Activation) -> None:
        self.search, self.rough, self.rest, self.g = search, rough, rest, g
        self.middle = g.reflection.pivot / 2 if g.reflection else 0.0

    def measure(self) -> tuple[Floats, Floats] | None:
        """The weights and the biases; None if the steps are not as `rest` says they should be."""
        estimate = self._scale_and_place()
        if estimate is None:
            return None
        width, size = self.rough.shape
        together = max(1, min(self.search.n_outputs, size) // 2)
        groups = np.array_split(np.arange(width), -(-width // together))
        read = np.vstack([self._read(*estimate, group) for group in groups])
        return (read[:, :-1], read[:, -1]) if np.isfinite(read).all() else None

    def _scale_and_place(self) -> tuple[Floats, Floats] | None:
        """Cross each step along its normal, and match its edge with the one that `rest` gives."""
        normals, g = unit_rows(self.rough), self.g
        length = _SATURATION * g.reach / np.linalg.norm(self.rough, axis=1).min()
        bases = (
            2 * length * np.array([self._site(normals, np.array([k])) for k in range(len(normals))])
        )
        edges = find_edges(self.search, bases, length * normals, _EDGE_SHARE)
        if not (edges.high > edges.low).all():
            return None
        grid = self.middle + np.linspace(-1, 1, 4001) * min(g.reach, 8)
        curves = []
        for neuron, corner in enumerate(saturated(g, bases @ normals.T)):
            values = np.tile(corner, (len(grid), 1))
            values[:, neuron] = g.value(grid)
            curves.append(self.rest(values))
        shares = np.maximum.accumulate(edges.share_of(np.array(curves)), axis=1)
        ends = np.array([np.interp(*pair, grid) for pair in zip(edges.shares, shares, strict=True)])
        rates = np.diff(ends)[:, 0] / (length * (edges.high - edges.low))
        if not (rates > 0).all():
            return None
        return rates[:, None] * normals, ends[:, 0] - rates * length * edges.low

    def _site(self, rows: Floats, group: Ints) -> Floats:
        """A point where `rows` give zero in `group` and at least one in size elsewhere.

        Of many, it is the one that best combines being near with outputs that tell the
        group's neurons apart, from the bottom of their steps to the top.
        """
        signs = self.search.rng.choice([-1.0, 1.0], (_SITES, len(rows)))
        signs[:, group] = 0
        points = signs @ np.linalg.pinv(rows, rcond=_DEPENDENT).T
        points -= points @ rows[group].T @ np.linalg.pinv(rows[group]).T
        heights = points @ rows.T
        margins = np.delete(np.abs(heights), group, axis=1).min(axis=1)
        corners, slopes = saturated(self.g, heights), []
        for level in self.g(self.middle + self.g.reach * np.array([-1.0, 0.0, 1.0])):
            corners[:, group] = level
            slopes.append(jacobian(self.rest, corners)[..., group])
        agreement = np.einsum("knpg,npg->kng", np.array(slopes), slopes[1]).min(axis=(0, 2))
        clarity = np.linalg.svd(slopes[1], compute_uv=False)[:, -1]
        merit = np.where(agreement > 0, 1, 1e-3) * clarity * margins
        best = np.argmax(merit / np.maximum(np.linalg.norm(points, axis=1), 1e-300))
        return points[best] / margins[best]

    def _read(self, weights: Floats, biases: Floats, group: Ints) -> Floats:
        """The exact (weights, bias) rows of a group, from a step along each input."""
        search, g = self.search, self.g
        centring = np.linalg.pinv(weights[group]) @ (self.middle - biases[group])
        clearance = g.reach + 2 + np.abs(weights @ centring + biases).max()
        site = 1.3 * clearance * self._site(weights, group)
        base = site + centring
        # Each step stays on the group's edges, and brings no other neuron out of saturation.
        pace = np.maximum(
            np.abs(weights[group]).max(axis=0) / _ON_EDGE,
            np.abs(weights).max(axis=0) / _IN_SATURATION,
        )
        steps = (base + 1 / np.maximum(pace, 1e-3 * pace.max())) - base
        points = np.vstack([base, base + site, base + np.diag(steps)])
        values = np.vstack([search(points[:2]), search.stepped(base[None], steps[None])[0]])

        z = points @ weights[group].T + biases[group]
        corners = np.tile(saturated(g, weights @ base + biases), (len(points), 1))
        for _ in range(_NEWTON_STEPS):
            corners[:, group] = g.value(z)
            slopes = jacobian(self.rest, corners)[..., group] * g.derivative(z)[:, None]
            change = np.linalg.pinv(slopes) @ (values - self.rest(corners))[..., None]
            z += np.clip(change[..., 0], -1, 1)
        rows = ((z[2:] - z[0]) / steps[:, None]).T
        # Going back by `site` as far as the second point goes out avoids multiplying the
        # weights' error by that distance.
        return np.c_[rows, 2 * z[0] - z[1] - rows @ centring]
