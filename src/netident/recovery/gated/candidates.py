"""From a block seen from far away to its biases, the scale of each gate, and the activation."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netident.activations import Activation, get_activation
from netident.arrays import Floats
from netident.network import INPUT, Layer
from netident.network.gated import GatedBlock
from netident.recovery.gated.far_block import FarBlock, find_far_block, sample_size
from netident.recovery.gated.regression import regress
from netident.recovery.lines import CurvedError
from netident.recovery.noisy.sites import wide_cells
from netident.recovery.search import Search, radii
from netident.recovery.shallow.neurons import Neurons

GATES = ("relu", "silu", "gelu", "gelu_tanh")

_CIRCLES = 3
"""Tried before the function is taken for something else."""
_SATURATED = 2.0**14
"""A radius at which gates down to a scale of 0.02 are saturated in a wide cell."""
_STEPS, _PATIENCE, _RESTARTS = 60, 3, 3
"""Limits on the fit of the scales: steps, steps without a gain, and new starts."""
_FEW_GATES = 64
"""With few gates the fit has more false minima, and further starts cost little."""
_NO_PRODUCT = "It grows like a product or a square, but is no gated block."
_NEAR_MISS = 1e4
"""Times the tolerance. Within this, the block is right and its digits are not."""
_BIAS_SIGMAS = 30
"""A term of first degree below this is the rounding of six far answers, and the block has no
biases."""
_CLEAR_GAIN = 0.9
"""A step that leaves more than this share of the misfit counts as idle."""
_BOLDER, _WARIER = 0.3, 10
"""Factors on the damping after a good step and a bad one, as in Levenberg-Marquardt."""
_HEADROOM = 10
"""A misfit this far below the tolerance passes at the worst point too, so no other gate is
tried."""


def gated_candidates(search: Search) -> Iterator[GatedBlock]:
    if not search.exact:
        search.reason = (
            "It grows like a gated block, and those can only be recovered from float64 answers. "
            "For a torch module, pass module.double()."
        )
        return
    distance = search.horizon
    far = replace(
        search,
        input_scale=search.input_scale * distance,
        output_scale=search.output_scale * distance**2,
        noise=search.noise_growth,
        noise_growth=0.0,
    )
    search.reason = _NO_PRODUCT
    # Two switches can all but coincide on one circle, and will not on the next.
    for _ in range(_CIRCLES):
        try:
            distant = find_far_block(far)
        except CurvedError:
            return
        if not len(distant.gates):
            return
        points = far.sample(8)
        if radii((far(points) - distant(points)).ravel()) > _NEAR_MISS * search.tolerance * radii(
            far(points).ravel()
        ):
            search.reason = "Its gates do not add up to one gated block: is it deeper?"
            continue
        search.reason = f"Its gates are not those of {search.activation or ', '.join(GATES)}."
        block, misfit = _Near(search, distant).closest()
        yield block
        if misfit > _NEAR_MISS * search.tolerance:
            return


class _Near:
    """What distance hides. A neuron is `g(rate * (gate + shift)) / rate * (up + lift)`."""

    def __init__(self, search: Search, distant: FarBlock) -> None:
        self.search, self.distant = search, distant
        self.shifts, self.lifts, self.skip = self._biases()
        count = 100 + sample_size(distant.outgoing, 2)
        scales = np.exp2(search.rng.uniform(-4, 4, (count, 1)))
        points = search.sample(count) * scales
        self.weights = 1 / (1 + scales**2)
        self.heights = points @ distant.gates.T + self.shifts
        self.ups = points @ distant.ups.T + self.lifts
        self.values = search(points) - (points @ self.skip.T if self.skip is not None else 0)

    def _biases(self) -> tuple[Floats, Floats, Floats | None]:
        """Along a ray that saturates every gate, the term of first degree is linear in them."""
        search, (gates, ups, outgoing) = self.search, self.distant
        planes = Neurons.through(0 * gates, gates, outgoing, np.zeros(len(gates)))
        rays = wide_cells(search, planes, sample_size(outgoing, 2), 1.0)
        heights, values = rays @ gates.T, rays @ ups.T
        radius = _SATURATED * np.exp2(np.ceil(np.log2(0.1 / np.abs(heights).min(axis=1)).clip(0)))
        steps = np.multiply.outer([1, 2, 4, -1, -2, -4], radius)[..., None]
        answers = search((steps * rays).reshape(-1, search.n_inputs)).reshape(2, 3, len(rays), -1)
        ahead, behind = np.tensordot([-2, 2.5, -0.5], answers, (0, 1)) / radius[:, None]
        # Adding the opposite ray takes out any skip connection.
        features = np.stack([np.sign(heights) * values, np.abs(heights)], axis=1)
        shifts, lifts = regress(features, outgoing, (ahead + behind)[..., None])[..., 0]
        blur = _BIAS_SIGMAS * search.noise_growth * radius.max()
        if radii((ahead + behind).ravel()) < blur:
            shifts, lifts = 0 * shifts, 0 * lifts
        linear = ahead - ((heights > 0) * (shifts * values + lifts * heights)) @ outgoing
        skip = search.identity
        residual = skip is not None and np.linalg.norm(linear - rays @ skip.T) < np.linalg.norm(
            linear
        )
        return shifts, lifts, skip if residual else None

    def _centred(self, columns: Floats) -> Floats:
        return (
            columns - np.average(columns, axis=0, weights=self.weights[:, 0] ** 2)
        ) * self.weights

    def _left(self, g: Activation, rates: Floats | float) -> Floats:
        return (
            self.values - (g.value(self.heights * rates) / rates * self.ups) @ self.distant.outgoing
        )

    def _misfit(self, g: Activation, rates: Floats | float) -> float:
        return float(radii(self._centred(self._left(g, rates)).ravel()))

    def _rates(self, g: Activation) -> tuple[Floats, float]:
        """Gauss-Newton from the best common rate. A gate's gap to ReLU falls as its rate grows."""
        if g.homogeneous:
            return np.ones(len(self.shifts)), self._misfit(g, 1.0)
        common = min(np.exp2(np.arange(-6.0, 7)), key=lambda rate: self._misfit(g, rate))
        rates, misfit = self._descend(g, np.full(len(self.shifts), common))
        few = len(rates) <= _FEW_GATES
        for _ in range(_RESTARTS * (4 if few else 1)):
            # A rate that has run away leaves no point in its bend, and so no way back.
            usual = np.median(rates)
            astray = np.abs(np.log(rates / usual)) > 2
            if misfit < self.search.tolerance or not (few or astray.any()):
                break
            jitter = np.exp(few * self.search.rng.normal(-0.3, 0.5, len(rates)))
            again = self._descend(g, np.where(astray, usual / 2, rates) * jitter)
            if again[1] < misfit:
                rates, misfit = again
            elif not few:
                break
        return rates, misfit

    def _descend(self, g: Activation, rates: Floats) -> tuple[Floats, float]:
        misfit, caution, idle = self._misfit(g, rates), 1.0, 0
        for _ in range(_STEPS):
            self.search.oracle.check_time()
            z = self.heights * rates
            slopes = self._centred((g.derivative(z) * z - g.value(z)) / rates * self.ups)
            left = self._centred(self._left(g, rates))
            damping = caution * misfit**2 * left.size / len(rates)
            step = regress(slopes[:, None], self.distant.outgoing, left[..., None], damping)
            # The gap goes with the square of the bend's width, so step in that.
            trial = rates / np.sqrt(np.clip(1 - 2 * step[0, :, 0], 0.4, 4))
            after = self._misfit(g, trial)
            idle, caution = (
                (idle + 1) * (after > _CLEAR_GAIN * misfit),
                caution * (_BOLDER if after < misfit else _WARIER),
            )
            if after < misfit:
                rates, misfit = trial, after
            if idle >= (1 if misfit < self.search.tolerance else _PATIENCE):
                break
        return rates, misfit

    def closest(self) -> tuple[GatedBlock, float]:
        """The block with the activation that fits best, and its misfit."""
        search, fits = self.search, []
        for g in [search.activation] if search.activation else map(get_activation, GATES):
            search.progress(f"Fitting the scales of {len(self.shifts)} gates of {g}")
            fits.append((*self._rates(g), g))
            if fits[-1][1] < search.tolerance / _HEADROOM:
                break
        rates, misfit, g = min(fits, key=lambda fit: fit[1])
        gates, ups, outgoing = self.distant
        constant = np.average(self._left(g, rates), axis=0, weights=self.weights[:, 0] ** 2)
        # Only the product of a neuron's up and down weights shows. They get equal lengths.
        share = np.sqrt(np.linalg.norm(outgoing, axis=1) / rates)
        down = {0: (outgoing / (rates * share)[:, None]).T}
        block = GatedBlock(
            Layer("gate", {INPUT: gates * rates[:, None]}, self.shifts * rates, g),
            Layer("up", {INPUT: ups * share[:, None]}, self.lifts * share),
            Layer("down", down if self.skip is None else {**down, INPUT: self.skip}, constant),
        )
        return block, misfit
