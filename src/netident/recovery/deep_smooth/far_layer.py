"""A first layer of tanh, measured one far edge at a time.

Across one far edge the outputs are an unknown analytic function of `t = tanh(rate * h + bias)`.
Any other rate makes them singular at `t = ±1`, so the rate is measured exactly. Any other bias
does not: it only mixes the function's even and odd parts. Where the later layers meet the neuron
in all sorts of states, those parts are unrelated, and the bias is the one that leaves them so.
"""

import numpy as np
from numpy.polynomial import chebyshev

from netident.activations import Activation, get_activation
from netident.arrays import Floats
from netident.fitting.chain import Chain
from netident.network import Network
from netident.recovery.search import Search, radii

_PILOT_PAIRS, _PILOT_NODES, _PILOT_STEPS = 8, 32, 5
"""Sites, Chebyshev nodes and Newton steps that give a rate ten digits."""
_PAIRS, _NODES = (64, 512), 16
"""Of opposite sites for each bias. A step is linear, so a rough one comes first."""
_LEAST_ORDERS = 5
"""Above the noise. Fewer do not tell even from odd parts."""
SATURATED = 19.0
"""tanh is 1 in float64 from here on."""
LONGEST_STEP = 0.3
"""In the bias, or as a share of the rate: Newton's method is trusted that far."""
_SMOOTH = 1e-8
"""Of the step's height: the most that the last orders may hold, if the edge is that of tanh."""
_DEPENDENT = 1e-6
"""A direction that the normals span this weakly is their error, and is not stretched."""
_ABOVE_NOISE = 10
"""Times the last orders, which hold only noise: an order that can be used."""
_SHARP_ORDER = 10
"""Where only the second layer's largest weights still show."""


class FarLayer:
    """Neurons `tanh(rate * normal @ x + bias)`.

    Attributes:
        smooth: Whether a rate has proved right.
        sharpness: Nearly in proportion to a neuron's largest outgoing weight.
    """

    def __init__(self, search: Search, normals: Floats) -> None:
        self.search, self.normals = search, normals
        # In these coordinates the normals are evenly spread, and so random sites differ most.
        _, strengths, axes = np.linalg.svd(normals, full_matrices=False)
        self.whitening = (axes / strengths[:, None])[strengths > _DEPENDENT * strengths[0]]
        self.rates, self.biases = np.transpose([self._rough(k) for k in range(len(normals))])
        self.sharpness = np.zeros(len(normals))
        self.smooth = np.zeros(len(normals), dtype=bool)

    def network(self, g: Activation) -> Network:
        """The layer, followed by zeros."""
        rates, biases = self.rates, self.biases.copy()
        matrices = [rates[:, None] * self.normals, np.zeros((self.search.n_outputs, len(rates)))]
        network = Network.from_layers(matrices, [biases, None], get_activation("tanh"))
        return Chain.of(network).rewritten([g]).network

    def _sites(self, k: int, count: int, reaches: Floats) -> Floats:
        """Points on hyperplane k, just far enough to be beyond `reaches` from all the others."""
        normal, others = self.normals[k], np.arange(len(self.normals)) != k
        points, across = (
            self.search.rng.standard_normal((2 * count, len(self.whitening))),
            self.whitening @ normal,
        )
        points = (points - np.outer(points @ across, across) / (across @ across)) @ self.whitening
        needed = reaches[others] / np.maximum(np.abs(points @ self.normals[others].T), 1e-300)
        # The nearer half, since the rounding of a far input shows in full on the edge.
        nearest = np.argsort(needed.max(axis=1))[:count]
        points = (points * needed.max(axis=1, keepdims=True))[nearest]
        return self.search.rng.permutation(points - np.outer(points @ normal, normal))

    def _rough(self, k: int) -> tuple[float, float]:
        """Rate and bias, from where the edge's tails have fallen to given shares of its height."""
        search, normal, length = self.search, self.normals[k], 2.0**14
        sites = self._sites(k, 4, np.full(len(self.normals), 4 * length))
        ends = np.array([search(sites + side * length * normal) for side in (-1, 1)])
        heights = radii(ends[1] - ends[0])
        best = heights.argmax()
        sides, shares = np.array([-1, 1, 1]), np.array([1e-3, 1e-3, 1e-5]) * heights[best]
        inner, outer = -sides * length, sides * length
        for _ in range(30):
            middle = (inner + outer) / 2
            left = radii(search(sites[best] + np.outer(middle, normal)) - ends[[0, 1, 1], best])
            inner, outer = np.where(left > shares, [middle, outer], [inner, middle])
        rate = np.log(100) / 2 / max(outer[2] - outer[1], 1e-3)
        return rate, -rate * (outer[0] + outer[1]) / 2

    def _profiles(self, k: int, sites: Floats, nodes: Floats) -> Floats:
        """Chebyshev coefficients in t, (2, sites, outputs, orders): at the sites and opposite."""
        moves = np.outer((np.arctanh(nodes) - self.biases[k]) / self.rates[k], self.normals[k])
        points = np.array([sites, -sites])[:, :, None] + moves
        values = self.search(points.reshape(-1, len(moves[0]))).reshape(*points.shape[:3], -1)
        return values.swapaxes(2, 3) @ interpolation(nodes)

    def _reaches(self, k: int) -> Floats:
        rates, biases = self.rates, self.biases
        return (SATURATED + np.abs(biases)) / rates + (4 + abs(biases[k])) / rates[k]

    def settle(self, k: int) -> None:
        """Newton's method on the rate, to empty the last orders, and roughly on the bias."""
        nodes, last = chebyshev.chebpts1(_PILOT_NODES), slice(3 * _PILOT_NODES // 4, None)
        sites = self._sites(k, _PILOT_PAIRS, 1.2 * self._reaches(k))
        to_orders = interpolation(nodes)
        for _ in range(_PILOT_STEPS):
            profiles = self._profiles(k, sites, nodes)
            slopes = _by_bias(profiles, nodes)
            by_rate = ((slopes * np.arctanh(nodes)) @ to_orders)[..., last]
            stretch = -np.vdot(by_rate, profiles[..., last]) / (np.vdot(by_rate, by_rate) + 1e-300)
            stretch, height = (
                np.clip(stretch, -LONGEST_STEP, LONGEST_STEP),
                np.abs(profiles[..., 1]).max(),
            )
            self.smooth[k] = np.abs(profiles[..., last]).max() < _SMOOTH * height
            # Only the first orders, since the others are still swamped by the rate's error.
            shift = _shift(profiles[..., 1:4], (slopes @ to_orders)[..., 1:4])
            self.rates[k] /= 1 + stretch
            self.biases[k] -= np.clip(shift, -LONGEST_STEP, LONGEST_STEP)
            self.biases[k] /= 1 + stretch
        self.sharpness[k] = radii(profiles[..., _SHARP_ORDER].ravel()) ** (1 / _SHARP_ORDER)

    def estimate_bias(self, k: int) -> None:
        for pairs in _PAIRS:
            self._shift_bias(k, pairs)

    def _shift_bias(self, k: int, pairs: int) -> None:
        nodes = chebyshev.chebpts1(_NODES)
        sites = self._sites(k, pairs, self._reaches(k))
        # With two inputs, or few neurons, all sites show the later layers in the same few states.
        if len(np.unique(sites @ np.delete(self.normals, k, axis=0).T > 0, axis=0)) < pairs / 2:
            return
        profiles = self._profiles(k, sites, nodes)
        sizes = radii(profiles.reshape(-1, _NODES).T)
        orders = slice(
            1, min(int(np.argmin(sizes[1:] > _ABOVE_NOISE * sizes[-2:].min())) + 1, _NODES - 3)
        )
        if orders.stop <= _LEAST_ORDERS:
            return
        to_orders = interpolation(nodes)
        pair = profiles[..., orders], (_by_bias(profiles, nodes) @ to_orders)[..., orders]
        self.biases[k] -= _shift(*pair)


def interpolation(nodes: Floats) -> Floats:
    """The matrix that takes values at the nodes to Chebyshev coefficients."""
    return np.asarray(np.linalg.inv(chebyshev.chebvander(nodes, len(nodes) - 1)).T, np.float64)


def _by_bias(profiles: Floats, nodes: Floats) -> Floats:
    """The derivative of the outputs by the preactivation, at the nodes."""
    slopes = chebyshev.chebder(profiles[..., : _NODES + 4], axis=-1)
    return slopes @ chebyshev.chebvander(nodes, slopes.shape[-1] - 1).T * (1 - nodes**2)


def _shift(profiles: Floats, slopes: Floats) -> float:
    """The shift that leaves the even and the odd orders least.

    It minimises the determinants of their two covariances.
    """
    profiles, slopes = (x.reshape(-1, x.shape[-1]) for x in (profiles, slopes))
    # A site where one later neuron bends sharply must not outvote all the others.
    weights = 1 / np.hypot(radii(profiles / (radii(profiles.T) + 1e-300)), 0.3)[:, None]
    pulls, stiffness = np.zeros((2, profiles.shape[1]))
    for parity in (slice(0, None, 2), slice(1, None, 2)):
        basis, triangle = np.linalg.qr(profiles[:, parity] * weights)
        moves = (
            slopes[:, parity] * weights @ np.linalg.inv(triangle + 1e-150 * np.eye(len(triangle)))
        )
        pulls[parity], stiffness[parity] = np.sum(basis * moves, axis=0), np.sum(moves**2, axis=0)
    return float(-pulls.sum() / (stiffness.sum() + 1e-300))
