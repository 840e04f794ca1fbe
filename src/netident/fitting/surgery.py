"""Changing a chain's widths: adding neurons, removing them, and turning kinks around."""

import itertools
from collections.abc import Sequence

import numpy as np

from netident.activations import Activation
from netident.arrays import Floats, Ints, with_ones
from netident.fitting.chain import Chain
from netident.network.derivatives import pull_back

_NEW_WEIGHTS = 0.7
"""The deviation of a new preactivation on standard inputs: it bends, but does not saturate."""
# Half the new neurons start out saturated, as a fit seldom drives one there by itself.
_NEW_BIASES = (0.5, 2.2)
_MOST_ENUMERATED = 14
"""Terms. Their 16,384 subsets take one matrix product."""


def empty_chain(n_inputs: int, n_outputs: int, activation: Activation, depth: int) -> Chain:
    sizes = (n_inputs, *[0] * depth, n_outputs)
    matrices = (np.zeros((width, fan_in + 1)) for fan_in, width in itertools.pairwise(sizes))
    return Chain(tuple(matrices), (activation,) * depth)


def grow(chain: Chain, counts: Sequence[int], strength: float, rng: np.random.Generator) -> Chain:
    """Add random neurons to each hidden layer, with outgoing weights of size `strength`."""
    for layer, count in enumerate(counts):
        incoming, outgoing = chain.matrices[layer : layer + 2]
        rows = rng.normal(0, _NEW_WEIGHTS / np.sqrt(incoming.shape[1]), (count, incoming.shape[1]))
        rows[:, -1] = rng.normal(0, np.resize(_NEW_BIASES, count))
        columns = rng.normal(0, strength, (len(outgoing), count))
        chain = chain.with_matrices(
            layer, np.r_[incoming, rows], np.c_[outgoing[:, :-1], columns, outgoing[:, -1]]
        )
    return chain


def prune(chain: Chain, inputs: Floats, allowance: float) -> Chain:
    """Remove each neuron that the rest of its layer can stand in for, as clones and dead ones are.

    Args:
        allowance: By how much one removal may raise the mean squared residual.
    """
    for layer in reversed(range(len(chain.widths))):
        values, importance = _layer_view(chain, layer, inputs)
        kept, outgoing = _eliminate(values, chain.matrices[layer + 1], importance, allowance)
        chain = chain.with_matrices(layer, chain.matrices[layer][kept], outgoing)
    return chain


def without_weakest(chain: Chain, layer: int, inputs: Floats, rank: int = 0) -> Chain:
    """Remove the neuron of `layer` that is missed least, or the one at `rank` in that order."""
    values, importance = _layer_view(chain, layer, inputs)
    inverse, outgoing = _inverse_gram(values), chain.matrices[layer + 1]
    neuron = np.argsort(_removal_costs(inverse, outgoing, importance)[:-1])[rank]
    return chain.with_matrices(
        layer, np.delete(chain.matrices[layer], neuron, 0), _substitute(outgoing, inverse, neuron)
    )


def reoriented(chain: Chain, layer: int, inputs: Floats, allowance: float) -> Chain:
    """Remove the neurons that only make up for others which face the wrong way.

    Turning a kink around changes it by a linear term, which a fit cancels with spare neurons.
    Here the next layer reads that term directly, the spare neurons go, and the kinks whose
    linear terms add up to it are turned around. The result is a proposal, to be fitted.
    """
    reflection = chain.activations[layer].reflection
    assert reflection
    values, importance = _layer_view(chain, layer, inputs)
    read = with_ones(chain.network.trace(inputs)[1][layer - 1])
    incoming, outgoing = chain.matrices[layer : layer + 2]
    bypass = np.zeros((len(outgoing), read.shape[1] - 1))
    kept, weights = _eliminate(
        np.c_[values[:, :-1], read],
        np.c_[outgoing[:, :-1], bypass, outgoing[:, -1]],
        importance,
        allowance,
        fixed=read.shape[1],
    )
    incoming, scales, linear = incoming[kept], weights[:, : len(kept)], weights[:, len(kept) :]
    terms = reflection.slope * np.einsum("kn,ni->nki", scales, incoming)
    turned = _closest_subset(terms[..., :-1].reshape(len(kept), -1), linear[:, :-1].ravel())
    bias = linear[:, -1] - turned @ terms[..., -1]
    return chain.with_matrices(layer, incoming * (1 - 2 * turned[:, None]), np.c_[scales, bias])


def _closest_subset(terms: Floats, total: Floats) -> Floats:
    """Zeros and ones that choose the rows of `terms` whose sum is nearest to `total`."""
    if len(terms) > _MOST_ENUMERATED:
        from scipy.optimize import lsq_linear

        return lsq_linear(terms.T, total, (0, 1), max_iter=100).x.round()
    subsets = (np.arange(1 << len(terms))[:, None] >> np.arange(len(terms))) % 2.0
    misses = ((subsets @ (terms @ terms.T) - 2 * terms @ total) * subsets).sum(axis=1)
    return subsets[misses.argmin()]


def _layer_view(chain: Chain, layer: int, inputs: Floats) -> tuple[Floats, Floats]:
    """A layer's values, and the mean squared effect on the outputs of each neuron after it."""
    network = chain.network
    if layer + 1 == len(chain.widths):
        return with_ones(network.trace(inputs)[1][layer]), np.ones(network.n_outputs)
    gradients, values = pull_back(network, inputs, np.eye(network.n_outputs)[:, None, :])
    return with_ones(values[layer]), (gradients[layer + 1] ** 2).sum(axis=0).mean(axis=0)


def _inverse_gram(values: Floats) -> Floats:
    gram = values.T @ values / len(values)
    return np.linalg.inv(gram + 1e-13 * np.diag(np.maximum(gram.diagonal(), 1)))


def _removal_costs(inverse: Floats, outgoing: Floats, importance: Floats) -> Floats:
    return importance @ outgoing**2 / np.abs(inverse.diagonal())


def _substitute(outgoing: Floats, inverse: Floats, neuron: int) -> Floats:
    """Hand one column's weights to the others, by its regression on them."""
    shares = inverse[neuron] / inverse[neuron, neuron]
    return np.delete(outgoing - np.outer(outgoing[:, neuron], shares), neuron, axis=1)


def _eliminate(
    values: Floats, outgoing: Floats, importance: Floats, allowance: float, fixed: int = 1
) -> tuple[Ints, Floats]:
    """Backward elimination among all but the last `fixed` columns, of which one must stay."""
    inverse, kept = _inverse_gram(values), np.arange(values.shape[1] - fixed)
    while len(kept) > 1:
        costs = _removal_costs(inverse, outgoing, importance)[:-fixed]
        neuron = int(costs.argmin())
        if not costs[neuron] <= allowance:
            break
        outgoing = _substitute(outgoing, inverse, neuron)
        inverse = np.delete(_substitute(inverse, inverse, neuron), neuron, axis=0)
        kept = np.delete(kept, neuron)
    return kept, outgoing
