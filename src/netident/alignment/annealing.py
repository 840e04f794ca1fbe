"""Scoring pairs of neurons in all layers at once, by soft assignments that slowly harden.

Every neuron begins spread evenly over all partners, and the spread narrows sweep by sweep, so that
evidence from the inputs and from the outputs meets in the middle. The scores only choose a start
for descent, so the products are in single precision.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from netident.alignment.arrangement import Arrangement
from netident.arrays import Floats

SWEEPS = 8
"""Over all layers, forwards and backwards in turn. Each costs as much as one of descent."""
SHARPNESS = 1.5, 8.0
"""In units of the scores' own spread: a broad assignment at first, and a nearly hard one last."""
_SINKHORN_STEPS = 8
"""The shares only weigh evidence, so their sums need not be exact."""
FAINTEST = 2.0**-30
"""Smaller factors can give subnormal products, which are very slow."""


def soft_scores(a: Arrangement, b: Arrangement, flips: Callable[[int], bool]) -> dict[int, Floats]:
    """Per hidden layer, a score for each neuron of `a` with each of `b`.

    Args:
        flips: Whether a layer's neurons may change sign.
    """
    hidden = range(len(b.origins))
    scores = {layer: np.zeros((len(a.origins[layer]), len(b.origins[layer]))) for layer in hidden}
    links = defaultdict(list)
    for reader, (first, second) in enumerate(zip(a.tensors, b.tensors, strict=True)):
        for source in first.keys() & second.keys():
            ours, theirs = first[source], second[source]
            if reader in hidden and source in hidden:
                (ours, size), (theirs, other_size) = _shortened(ours), _shortened(theirs)
                links[source].append((reader, ours, theirs, size * other_size))
                links[reader].append((source, ours.T, theirs.T, size * other_size))
            elif reader in hidden:
                scores[reader] += ours @ theirs.T
            elif source in hidden:
                scores[source] += ours.T @ theirs

    # What each layer has heard from its neighbours, besides its own fixed scores.
    heard: dict[int, dict[int, Floats]] = {layer: {} for layer in hidden}
    visits = [0, *([*hidden[1:], *hidden[-2::-1]] * (SWEEPS // 2))]
    for step, sharpness in enumerate(np.geomspace(*SHARPNESS, len(visits) - 1).tolist()):
        layer, following = visits[step], visits[step + 1]
        total = sum(heard[layer].values(), scores[layer])
        shares = soft_assignment(total, sharpness, flips(layer))
        for neighbour, ours, theirs, size in links[layer]:
            # Those behind hear from this layer again before their next turn.
            if (neighbour > layer) == (following > layer):
                heard[neighbour][layer] = size * (ours @ shares @ theirs.T)
    return {layer: sum(heard[layer].values(), scores[layer]) for layer in hidden}


def _shortened(block: Floats) -> tuple[Floats, np.float64]:
    """The block in single precision and of size at most one, and the factor that restores it."""
    size = np.abs(block).max(initial=1e-300)
    scaled = block / size
    return (scaled * (np.abs(scaled) > FAINTEST)).astype(np.float32), size


def soft_assignment(scores: Floats, sharpness: float, flips: bool) -> Floats:
    """Sinkhorn's doubly stochastic stand-in for the best assignment, signed if flips count."""
    spread = (float(np.vdot(scores, scores)) / max(1, int(np.count_nonzero(scores)))) ** 0.5
    if not spread:
        return np.zeros(scores.shape, dtype=np.float32)
    logits = (scores * (sharpness / spread)).astype(np.float32)
    shares = np.abs(logits) if flips else logits.copy()
    shares -= shares.max(axis=1, keepdims=True)
    shares -= shares.max(axis=0)
    np.exp(shares.clip(min=float(np.log(FAINTEST)), out=shares), out=shares)
    columns = np.ones(len(shares), dtype=np.float32)
    for _ in range(_SINKHORN_STEPS):
        rows = 1 / (shares @ columns)
        columns = 1 / (rows @ shares)
    shares *= np.outer(rows, columns)
    return shares * np.tanh(logits) if flips else shares
