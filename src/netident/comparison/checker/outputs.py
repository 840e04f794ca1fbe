"""Comparing the outputs, once a ledger has rewritten every layer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netident.arrays import Floats, Ints, row_batches
from netident.comparison.checker.forms import INEXACT, TYPICAL, WORST, Forms, combine, subtract
from netident.comparison.checker.ledger import CACHE_ELEMENTS, Entry, Ledger
from netident.comparison.checker.tolerance import FLOAT64_NOISE
from netident.network import INPUT, Network
from netident.network.intervals import TINY, head_lipschitz, magnitude

CONDITIONING = 4
"""How many times more than rounding the better network the leftovers may move an output."""

_MOST_CANCELLATION = 32
"""A network counts as at most this much worse conditioned than its merged form."""
_BOUND_ROUNDING = 1 + 2.0**-20
"""Bounds are sums of products of non-negative numbers, so their own rounding is relative."""
_ACTIVATED_BATCH = 256


class Finding(NamedTuple):
    """What the outputs came to.

    Attributes:
        bound: `|A(x) - B(x)| <= bound * max(1, |x|_inf)`, whether or not the forms agree.
        agree: Whether every coefficient of the outputs agrees to within the tolerance.
        stable: Whether the leftovers move no output much more than rounding would move it in the
            better-conditioned network.
        noise_only: Whether the leftovers are so small that float64 arithmetic may have made them.
        has_excused: As in the ledger.
        leftovers: Per output, the squared gap when signs are random.
        ceiling: The most that `stable` could allow it to be, however the networks are stored.
    """

    bound: float
    agree: bool
    stable: bool
    noise_only: bool = False
    has_excused: bool = False
    leftovers: Floats | float = 0.0
    ceiling: Floats | float = np.inf

    @property
    def holds(self) -> bool:
        return self.agree and self.stable and bool(np.isfinite(self.bound))


def conclude(ledger: Ledger) -> Finding:
    first, second = ledger.networks
    if first.head != second.head:
        return Finding(np.inf, agree=False, stable=False)
    count, relative = first.n_outputs, ledger.tolerance.relative
    agree, errors, noise = True, np.zeros((count, 3)), np.zeros(count)
    for rows, residual, ours, local_rows, merged_noise in _residuals(ledger):
        peers = ours, local_rows, np.ones(len(rows))
        accepted, errors[rows] = ledger.judge(residual, ours.typical[local_rows], peers)
        agree, noise[rows] = agree and bool(accepted.all()), merged_noise

    def allowing(own: Floats) -> Floats:
        return own + own[:1] if first.head else own

    def within(own: Floats) -> bool:
        return bool(((errors[:, TYPICAL] <= allowing(own)) | (errors[:, INEXACT] == 0)).all())

    stable, most = within(CONDITIONING**2 * noise), _MOST_CANCELLATION**2 * noise
    if agree and not stable:
        stored = relative**2 * np.minimum(typical_noise(first), typical_noise(second))
        stable = within(CONDITIONING**2 * stored.clip(noise, most))
    worst = np.where(errors[:, INEXACT] > 0, errors[:, WORST] + TINY, 0.0).max(initial=0.0)
    bound = np.inf if np.isnan(worst) else float(worst) * head_lipschitz(first) * _BOUND_ROUNDING
    noise_only = within((FLOAT64_NOISE / relative) ** 2 * noise)
    conditioning = errors[:, TYPICAL], allowing(CONDITIONING**2 * most)
    return Finding(bound, agree, stable, noise_only, ledger.has_excused, *conditioning)


def _residuals(ledger: Ledger) -> Iterator[tuple[Ints, Forms, Entry, Ints, Floats]]:
    """Batches of: outputs, the second network's forms less the first's, an entry and its rows
    that hold the first's, and the lesser noise of the two.
    """
    first = ledger.networks[0]
    ends = ledger.entries[len(first.layers) - 1], ledger.entries[-1]
    is_affine = all(entry.activation.is_identity for entry in ends)
    common = None
    for batch in row_batches(
        first.n_outputs, 1, first.n_outputs if is_affine else _ACTIVATED_BATCH
    ):
        outputs = np.arange(batch.start, batch.stop)
        ours, theirs = ends if is_affine else (_values(ledger, end, batch) for end in ends)
        for rows in row_batches(len(outputs), len(ours.forms.columns), CACHE_ELEMENTS):
            residual = subtract(theirs.forms.take(rows), ours.forms.take(rows))
            if first.head:
                # A softmax does not see what all its inputs have in common.
                common = common or residual.take(slice(0, 1))
                residual = subtract(residual, common)
                residual.errors[:, INEXACT] += common.coefficients.any()
            noise = np.minimum(ours.noise[rows], theirs.noise[rows])
            yield outputs[rows], residual, ours, np.arange(rows.start, rows.stop), noise


def _values(ledger: Ledger, entry: Entry, neurons: slice) -> Entry:
    """An entry whose forms are the values of some neurons of `entry`."""
    if entry.activation.is_identity:
        return ledger.enter(entry.forms.take(neurons), entry.activation)
    values, count = entry.values.take(neurons.start, neurons.stop), neurons.stop - neurons.start
    forms = combine({0: np.eye(count)}, np.zeros(count), {0: values}, ledger.atoms, 0.0)
    return ledger.enter(forms, entry.activation)


def typical_noise(network: Network) -> Floats:
    """The squared effect on each output of changing every weight by its own size, to first order
    and with random signs.
    """
    energies, noises = {INPUT: np.ones(network.n_inputs)}, {INPUT: np.zeros(network.n_inputs)}
    for index, layer in enumerate(network.layers):
        energy, inherited = np.square(layer.bias), np.zeros(layer.width)
        for source, block in layer.weights.items():
            squares = np.square(block)
            energy, inherited = (
                energy + squares @ energies[source],
                inherited + squares @ noises[source],
            )
        energies[index] = np.square(magnitude(layer.activation, np.sqrt(energy)))
        noises[index] = layer.activation.lipschitz**2 * (energy + inherited)
    return noises[len(network.hidden)]
