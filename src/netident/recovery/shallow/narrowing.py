"""Folding a recovered layer's linear skip into the way its neurons face."""

import time
from collections.abc import Iterator

import numpy as np

from netident.activations import Activation, get_activation
from netident.arrays import Floats
from netident.network import INPUT
from netident.numerics.subset_sums import subset_sum
from netident.recovery.candidate import Candidate
from netident.recovery.search import Search
from netident.recovery.shallow.layer import one_layer
from netident.structure.theory.orientations import Flips
from netident.structure.theory.width import linear_gain, narrowest

_USUAL_SLOPES = (0.01, 0.1, 0.2, 0.3)
"""The defaults of torch and Keras, and common choices."""
_MAX_EXPLICIT = 1 << 22
"""Entries of the matrix of all neurons' linear terms: 32 MB."""
_SECONDS = 5.0
"""For a subset sum. Without a solution the layer only gets a few more neurons."""
_MEASURING_MARGIN = 100
"""On the tolerance: a linear term within this may be the errors of many neurons added up."""
_WEAK_DIRECTION = 0.03
"""Of the mean slope. Correcting along a weaker one would move the neurons more than their
errors."""
_LEAST_LEAK, _MOST_LEAK = 1e-6, 0.999
"""Outside these, a slope is a ReLU's or a linear function's, but for the errors of measurement."""


def plain_forms(candidate: Candidate, search: Search, *, bounded: bool) -> Iterator[Candidate]:
    """The same function with no skip but a residual block's, and the kinks in the same order.

    In a box, a skip that no orientation cancels stays: it is the neurons that never switch.
    """
    (network, separate, bounds, *_), given = candidate, search.activation
    # A skip that the check would not notice counts as none.
    tolerance = np.sqrt(search.n_outputs) * search.tolerance / 4
    (hidden, output), g = network.layers, network.layers[0].activation
    rows, outgoing, linear = hidden.weights[INPUT], output.weights[0], output.weights[INPUT]
    if np.linalg.norm(linear) <= tolerance and given in (None, g):
        yield Candidate(one_layer(rows, hidden.bias, g, outgoing, output.bias), separate, bounds)
    skip = search.identity
    if skip is not None and np.linalg.norm(linear - skip) <= tolerance and given in (None, g):
        yield Candidate(
            one_layer(rows, hidden.bias, g, outgoing, output.bias, skip), separate, bounds
        )
    if not linear_gain(g):
        return

    def rewritten(h: Activation) -> tuple[Floats, Floats, Floats]:
        """Outgoing weights, skip and constant once each ReLU is written with a leaky one."""
        slope = h.tails[0].slope - g.tails[0].slope
        if not slope:
            return outgoing, linear, output.bias
        scaled = outgoing / (1 - slope)
        return scaled, linear - slope * scaled @ rows, output.bias - slope * scaled @ hidden.bias

    def cancelled(h: Activation, kept: Floats | None) -> Candidate | None:
        scaled, remainder, constant = rewritten(h)
        remainder = remainder if kept is None else remainder - kept
        shifts = linear_gain(h) * scaled
        flipped = (
            Flips(rows, shifts, remainder, 4 * tolerance).cancel(time.monotonic() + _SECONDS).chosen
        )
        if flipped is None:
            return None
        signs = np.where(flipped, -1.0, 1.0)
        constant = constant + shifts[:, flipped] @ hidden.bias[flipped]
        turned, biases = rows * signs[:, None], hidden.bias * signs
        if not search.exact:
            left = remainder + shifts[:, flipped] @ rows[flipped]
            turned = turned + _spread_over(h, turned, biases, scaled, left)
        plain = one_layer(turned, biases, h, scaled, constant, kept)
        return Candidate(plain, separate, bounds)

    h = given or g
    skips = [None] if skip is None else [None, skip]
    for kept in skips if linear_gain(h) else []:
        if found := cancelled(h, kept):
            yield found
    for kept in skips if given is None and g.homogeneous else []:
        for slope in _leaks(rows, outgoing, linear if kept is None else linear - kept, tolerance):
            if found := cancelled(get_activation(f"leaky_relu({slope!r})"), kept):
                yield found
    scaled, remainder, constant = rewritten(h)
    if bounded or not linear_gain(h):
        yield Candidate(
            one_layer(rows, hidden.bias, h, scaled, constant, remainder), separate, bounds
        )
        return
    wide = narrowest(rows, hidden.bias, scaled, remainder, h, tolerance=tolerance)
    plain = one_layer(wide.weights, wide.biases, h, wide.outgoing, constant + wide.constant)
    # Extra neurons are needed only if no error of measurement could have made the remainder.
    lenient = narrowest(
        rows, hidden.bias, scaled, remainder, h, tolerance=_MEASURING_MARGIN * tolerance
    )
    needed = lenient.minimal and lenient.extra == wide.extra
    # Where a saturating output kept the search near, one distant neuron may do the work of two.
    needed &= search.box is None or not wide.extra
    bounds = tuple(np.append(layer, np.full(wide.extra, np.inf)) for layer in bounds)
    yield Candidate(plain, separate and needed, bounds)


def _spread_over(
    g: Activation, rows: Floats, biases: Floats, outgoing: Floats, linear: Floats
) -> Floats:
    """The least change of `rows` that adds `linear` to the layer's mean slope.

    A measured skip makes up for the errors of the neurons, so simply dropping it costs digits.
    """
    quartiles = np.outer(np.linalg.norm(rows, axis=1), [-1.15, -0.32, 0.32, 1.15])
    mean = outgoing * g.derivative(quartiles + biases[:, None]).mean(axis=1)
    return np.linalg.lstsq(mean, linear, rcond=_WEAK_DIRECTION)[0]


def _leaks(rows: Floats, outgoing: Floats, linear: Floats, tolerance: float) -> list[float]:
    """Slopes of a leaky ReLU that could account for the linear term, roundest first.

    The odd part of a leaky layer is a signed sum of its kinks, times (1 + slope) / (1 - slope).
    """
    odd = 2 * linear + outgoing @ rows
    flips = Flips(rows, outgoing, odd, tolerance)
    if not len(rows) or not odd.any():
        return []
    if (fit := flips.least_squares()) is not None:
        signs = -np.sign(fit[0])
    elif odd.size > 2 and odd.size * len(rows) <= _MAX_EXPLICIT:
        terms = (outgoing[:, None] * rows.T).reshape(odd.size, -1)
        across = np.linalg.qr(np.column_stack([odd.ravel(), terms]))[0][:, 1:].T @ terms
        deadline = time.monotonic() + _SECONDS
        chosen = subset_sum(across, across.sum(axis=1) / 2, tolerance, deadline).chosen
        if chosen is None:
            return list(_USUAL_SLOPES)
        signs = np.where(chosen, 1.0, -1.0)
    else:
        return list(_USUAL_SLOPES)
    signed = (outgoing * signs) @ rows
    ratio = abs(np.vdot(odd, signed)) / (np.vdot(signed, signed) + 1e-300)
    slope = float((ratio - 1) / (ratio + 1))
    return list(dict.fromkeys([round(slope, 3), slope])) if _LEAST_LEAK < slope < _MOST_LEAK else []
