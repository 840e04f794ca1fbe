"""Slow and plain answers in rational arithmetic, which share no code with the product."""

from fractions import Fraction
from itertools import combinations, product

import numpy as np
from flint import fmpq, fmpq_mat

from netident.network import INPUT

rational = np.vectorize(Fraction, otypes=[object])


def _activate(activation, z):
    if activation.is_identity:
        return z
    if activation.is_step:
        low, high = map(Fraction, activation.breakpoints)
        return np.minimum(np.maximum(z, low), high)
    return np.where(z > 0, z, Fraction(activation.tails[0].slope) * z)


def exact_outputs(network, points):
    """For piecewise-linear networks."""
    values = {INPUT: rational(points)}
    for index, layer in enumerate(network.layers):
        z = np.tile(rational(layer.bias), (len(points), 1))
        for source, block in layer.weights.items():
            z = z + values[source] @ rational(block).T
        values[index] = _activate(layer.activation, z)
    return values[len(network.hidden)]


def _rank(rows):
    return fmpq_mat([[fmpq(x.numerator, x.denominator) for x in row] for row in rows]).rank()


def exact_minimal_width(network):
    """By trying every orientation and every set of doubled kinks."""
    hidden, output = network.layers
    left = Fraction(hidden.activation.tails[0].slope)
    weights, outgoing = rational(hidden.weights[INPUT]), rational(output.weights[0])
    remainder, kinks = rational(np.zeros((network.n_outputs, network.n_inputs))), {}
    for a, b, v in zip(weights, rational(hidden.bias), outgoing.T, strict=True):
        if lead := next((x for x in a if x), 0):
            plane = (*(a / lead), b / lead)
            kinks[plane] = kinks.get(plane, 0) + abs(lead) * v
            if lead < 0:
                remainder = remainder + (1 + left) * np.outer(v, a)
    kinks = [(np.array(plane[:-1]), v) for plane, v in kinks.items() if v.any()]
    best = 2 * min(remainder.shape)
    for flips in product((0, 1), repeat=len(kinks)):
        terms = (t * (1 + left) * np.outer(v, a) for t, (a, v) in zip(flips, kinks, strict=True))
        rest = list(sum(terms, remainder))
        for size in range(best):
            for doubled in combinations([a for a, _ in kinks], size):
                own = _rank(doubled) if doubled else 0
                best = min(best, size + 2 * (_rank([*rest, *doubled]) - own))
    return len(kinks) + best


def fits_with(network, width, dictionary, rng):
    """Whether `width` of the neurons in `dictionary` can compute a scalar network's function."""
    points = 4 * rng.normal(size=(200, network.n_inputs))
    features = network.layers[0].activation(points @ dictionary[:, :-1].T + dictionary[:, -1])
    features, target = features - features.mean(axis=0), network(points)[:, 0]
    target = target - target.mean()
    for chosen in map(list, combinations(range(len(dictionary)), width)):
        fit = features[:, chosen] @ np.linalg.lstsq(features[:, chosen], target)[0]
        if np.abs(fit - target).max() < 1e-8:
            return True
    return False
