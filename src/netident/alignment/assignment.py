"""Searching for the order, signs and scales that bring one arrangement closest to another."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from netident.alignment.annealing import soft_scores
from netident.alignment.arrangement import Arrangement, inner_products, squared_distance
from netident.arrays import Bools, Floats, Ints
from netident.network import BIAS, INPUT

_OPPOSITE = 0.999
"""Only neurons this nearly opposite are flipped at the cost of a linear remainder."""
_MAX_SWEEPS = 100
"""A guard against a long tail of slight gains."""
_SCALE_SWEEPS = 4
"""Each layer's scales are solved exactly, and its neighbours' then move them only a little."""
_GAINS = 1e-150, 1e150
"""Within these, products with squared weights cannot overflow."""
_SOLVED_AT_ONCE = 32
"""Rows of an assignment that takes no longer than preparing it would."""
_RESTARTS, _RESTART_PAIRS = 16, 1 << 14
"""At most this many starts, and so many pairs of neurons in all, which take milliseconds."""
_LEAST_GAIN = 1e-13
"""Of the scores. Less is rounding, on which tied orders would swap for ever."""
_SETTLED = 2e-4
"""A change in the logarithm of a scale that is too small to change which neurons pair."""


@dataclass(frozen=True)
class Moves:
    """The symmetries in use, besides permutations."""

    flip: bool
    rescale: bool

    def flips(self, arrangement: Arrangement, layer: int) -> bool:
        return self.flip and arrangement.is_odd(layer)

    def rescales(self, arrangement: Arrangement, layer: int) -> bool:
        return self.rescale and arrangement.network.layers[layer].activation.homogeneous


def assign(scores: Floats) -> Ints:
    """The column for each row of a square matrix that maximises the total score."""
    if not scores.size:
        return np.arange(0)
    favourites = scores.argmax(axis=1)
    if np.bincount(favourites).max() == 1:
        return favourites
    from scipy.optimize import linear_sum_assignment

    if len(scores) > _SOLVED_AT_ONCE:  # It takes far longer where all rows prefer the same columns.
        scores = centred(scores.astype(np.float64))
    return linear_sum_assignment(scores, maximize=True)[1]


def finite(scores: Floats) -> Floats:
    """`np.nan_to_num` in place, without its five passes where there is nothing to replace."""
    return scores if np.isfinite(scores).all() else np.nan_to_num(scores, copy=False)


def centred(scores: Floats) -> Floats:
    """Without the constants in its rows and columns, which change no assignment."""
    weights = np.full(len(scores), 1 / len(scores), scores.dtype)
    scores = scores - weights @ scores
    scores -= (scores @ weights)[:, None]
    return scores


def match_forward(a: Arrangement, b: Arrangement, moves: Moves) -> Arrangement:
    """Match layer after layer by incoming weights alone, which settles a copy in one pass."""
    found, has_remainder = _sweep_forward(a, b, moves, remainders=moves.flip)
    if has_remainder:
        # Chance opposites must not add skips to a network that is about to be merged.
        plain, _ = _sweep_forward(a, b, moves, remainders=False)
        if squared_distance(a, plain) < 4 * squared_distance(a, found):
            return plain
    return found


def _sweep_forward(
    a: Arrangement, b: Arrangement, moves: Moves, *, remainders: bool
) -> tuple[Arrangement, bool]:
    b, has_remainder = b.copy(), False
    for layer in range(len(b.origins)):
        ours, theirs = _incoming_rows(a, b, layer)
        norms = [np.sqrt(np.einsum("ij,ij->i", rows, rows)) for rows in (ours, theirs)]
        divisors = [np.where(norm > 0, norm, 1.0) for norm in norms]
        if rescales := moves.rescales(b, layer):
            ours, theirs = ours / divisors[0][:, None], theirs / divisors[1][:, None]
        products = ours @ theirs.T
        may_flip: Bools | bool = moves.flips(b, layer)
        if remainders and not may_flip and b.reflections[layer] is not None:
            sizes = 1.0 if rescales else (norms[0][:, None] ** 2 + norms[1] ** 2) / 2
            may_flip = products < -_OPPOSITE * sizes
        scores = np.where(may_flip, np.abs(products), products) if np.any(may_flip) else products
        order = assign(scores)
        pairs = np.arange(len(order)), order
        flipped = scores[pairs] > products[pairs]
        has_remainder |= bool(flipped.any()) and not b.is_odd(layer)
        b.reorder(layer, order)
        b.flip(layer, flipped)
        if rescales:
            both = (norms[0] > 0) & (norms[1][order] > 0)
            b.rescale(layer, np.where(both, divisors[0] / divisors[1][order], 1.0))
    return b, has_remainder


def _incoming_rows(a: Arrangement, b: Arrangement, layer: int) -> tuple[Floats, Floats]:
    """Each arrangement's biases, and its weights on the values that both arrangements read."""
    sources = sorted(a.tensors[layer].keys() & b.tensors[layer].keys())
    shared = np.concatenate([a.present(s) & b.present(s) for s in sources])
    ours, theirs = (
        np.hstack([arrangement.tensors[layer][s] for s in sources]) for arrangement in (a, b)
    )
    return (ours, theirs) if shared.all() else (ours[:, shared], theirs[:, shared])


def _scores(a: Arrangement, b: Arrangement, layer: int) -> Floats:
    """Inner products of incoming and outgoing weights, for every pair of neurons."""
    scores = np.zeros((len(a.origins[layer]), len(b.origins[layer])))
    for source in a.tensors[layer].keys() & b.tensors[layer].keys():
        scores += a.tensors[layer][source] @ b.tensors[layer][source].T
    for reader in set(a.readers(layer)) & set(b.readers(layer)):
        scores += a.tensors[reader][layer].T @ b.tensors[reader][layer]
    return scores


def move_to_best(b: Arrangement, layer: int, scores: Floats, moves: Moves) -> bool:
    """Reorder and flip one layer to its best scores, and say whether that gained anything."""
    gains = np.abs(scores) if moves.flips(b, layer) else scores
    order = assign(gains)
    pairs = np.arange(len(order)), order
    if gains[pairs].sum() - scores.trace() <= _LEAST_GAIN * np.abs(gains[pairs]).sum():
        return False
    b.reorder(layer, order)
    b.flip(layer, gains[pairs] > scores[pairs])
    return True


def search(
    a: Arrangement, near: Arrangement, fresh: Arrangement, moves: Moves, deadline: float
) -> Arrangement:
    """The closest arrangement that descent reaches from several starts.

    Args:
        near, fresh: One network, in the best arrangement so far and as it came.
    """
    rng, starts = np.random.default_rng(0), [near, fresh]
    if len(a.origins) > 1 and time.time() < deadline:
        # Annealing beats a plain descent all but surely when there are many neurons. With few, it
        # takes restarts to be sure, and they cost little.
        pairs = sum(len(origins) ** 2 for origins in a.origins)
        restarts = min(_RESTARTS, _RESTART_PAIRS // (pairs + 1))
        starts = [near, _anneal(a, fresh, moves), *[fresh] * restarts]
        starts = starts if restarts else [min(starts, key=partial(squared_distance, a))]
    found = (_descend(a, start, moves, rng, deadline) for start in starts)
    return min(found, key=partial(squared_distance, a))


def _descend(
    a: Arrangement, b: Arrangement, moves: Moves, rng: np.random.Generator, deadline: float
) -> Arrangement:
    """Reassign one layer at a time, as weight matching does, until none can improve."""
    b, stale = b.copy(), set(range(len(b.origins)))
    for _ in range(_MAX_SWEEPS):
        for layer in rng.permutation(len(b.origins)).tolist():
            if time.time() > deadline:
                return b
            if layer in stale and move_to_best(b, layer, _scores(a, b, layer), moves):
                stale.update(b.tensors[layer], b.readers(layer))
            stale.discard(layer)
        if stale.isdisjoint(range(len(b.origins))):
            break
    return b


def _anneal(a: Arrangement, b: Arrangement, moves: Moves) -> Arrangement:
    """A start for descent that no layer's early guess has fixed."""
    scores, b = soft_scores(a, b, partial(moves.flips, b)), b.copy()
    for layer, own in scores.items():
        move_to_best(b, layer, own, moves)
    return b


def balance(arrangement: Arrangement, moves: Moves) -> Arrangement:
    """The rescaling of least norm, which is the same for every rescaled copy."""
    layers = [
        layer for layer in range(len(arrangement.origins)) if moves.rescales(arrangement, layer)
    ]
    if not layers:
        return arrangement
    squares = [{source: w * w for source, w in blocks.items()} for blocks in arrangement.tensors]
    # The squares of the factors. Sweeping over these leaves the matrices alone until the end.
    gains = {k: np.ones(len(arrangement.present(k))) for k in (BIAS, *range(INPUT, len(squares)))}
    # Overshooting carries a correction through a deep chain in far fewer sweeps.
    power = 1 / (1 + np.sin(np.pi / (len(layers) + 1)))
    for _ in range(_MAX_SWEEPS):
        largest_step = 0.0
        for layer in layers:
            incoming, outgoing = np.zeros((2, len(gains[layer])))
            for source, block in squares[layer].items():
                incoming += block @ (1 / gains[source])
            for reader in arrangement.readers(layer):
                outgoing += gains[reader] @ squares[reader][layer]
            live = (incoming > 0) & (outgoing > 0)
            ratios = np.log(outgoing[live]) - np.log(incoming[live])
            steps = power * (ratios - 2 * np.log(gains[layer][live]))
            gains[layer][live] = (gains[layer][live] * np.exp(steps.clip(-99, 99))).clip(*_GAINS)
            largest_step = max(largest_step, np.abs(steps).max(initial=0.0))
        if largest_step < _SETTLED:
            break
    arrangement = arrangement.copy()
    for layer in layers:
        arrangement.rescale(layer, np.sqrt(gains[layer]))
    return arrangement


def fit_scales(a: Arrangement, b: Arrangement, moves: Moves) -> Arrangement:
    """Rescale each neuron towards the least distance from its partner, by Newton's method."""
    b = b.copy()
    layers = [layer for layer in range(len(b.origins)) if moves.rescales(b, layer)]
    for layer in layers * _SCALE_SWEEPS:
        (own_in, own_out), (cross_in, cross_out) = (
            b.squared_norms(layer),
            inner_products(a, b, layer),
        )
        # Otherwise the best scale is zero or infinity, or the neuron has no partner.
        movable = ((own_in > 0) | (cross_out > 0)) & ((own_out > 0) | (cross_in > 0))
        movable &= a.present(layer)
        scale = np.ones(len(movable))
        for _ in range(6):
            grown, shrunk = own_in * scale**2, own_out / scale**2
            slope = grown - cross_in * scale - shrunk + cross_out / scale
            bend = 2 * (grown + shrunk) - cross_in * scale - cross_out / scale
            bend = np.maximum(bend, grown + shrunk)
            step = np.divide(-slope, bend, out=np.zeros_like(bend), where=movable & (bend > 0))
            scale *= np.exp(step.clip(-1, 1))
        b.rescale(layer, scale)
    return b
