"""What branch and bound needs to know of a claim."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from netident.arrays import Floats, Ints
from netident.comparison.checker.box.cells import CellForms, highest
from netident.comparison.checker.identities import as_floats, relate
from netident.comparison.checker.steps import CloneStep
from netident.network import BIAS, Head, Layer, Network
from netident.network.arithmetic import (
    Arithmetic,
    ReadError,
    RuntimeRounding,
    head_floor,
    is_coarse,
)
from netident.network.relaxation.joint import JointNetwork, Partners, unrounded
from netident.network.relaxation.levels import QuantisedChain
from netident.network.relaxation.relaxed import LinearForms, RelaxedNetwork
from netident.network.rounding import FLOAT32_NOISE


class Objective(ABC):
    """In each method, `relaxed` has one box for each of the `cases`.

    Attributes:
        goal: The claim holds if no case is above this.
        reads_outputs: Whether its forms depend on the bounds of the last layers.
        chain: The second network again, if it can be bounded cell by cell.
    """

    joint: JointNetwork
    goal: float
    reads_outputs = False
    chain: QuantisedChain | None = None

    @abstractmethod
    def cases(self, root: RelaxedNetwork) -> Ints:
        """Those that can arise in the whole box."""

    @abstractmethod
    def forms(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> LinearForms:
        """Linear functions that are nowhere below their cases, for any multipliers from 0 up."""

    @abstractmethod
    def concluded(self, worst: float) -> float:
        """The bound to claim, when no case is above `worst`."""

    def cap(self, relaxed: RelaxedNetwork, cases: Ints) -> Floats:
        """Bounds that need no backward pass."""
        return np.full(len(cases), np.inf)

    def by_cells(self, relaxed: RelaxedNetwork, cases: Ints, multipliers: Floats) -> CellForms:
        forms, (ours, theirs) = self.forms(relaxed, cases, multipliers), self.joint.outputs
        rows = forms.on_values[theirs][:, 0]
        on_first = LinearForms({ours: forms.on_values[ours]}, {}, forms.constant)
        return CellForms(on_first, lambda outputs: highest(rows, *outputs))

    def first_multipliers(self, cases: Ints) -> list[Floats]:
        """Choices that are worth a try in any box."""
        return [np.zeros((len(cases), 0))]

    def ranges(self, relaxed: RelaxedNetwork, cases: Ints) -> Floats:
        """About how much the term of each multiplier varies."""
        return np.zeros((len(cases), 0))

    def gradient(self, values: Mapping[int, Floats], cases: Ints, multipliers: Floats) -> Floats:
        """Of the forms by their multipliers, at these values of the layers."""
        return multipliers


def join(
    first: Network,
    second: Network,
    steps: Sequence[CloneStep],
    extra: Mapping[int, Partners] | None = None,
) -> JointNetwork:
    """Each layer of the second network follows the layer that holds most of its partners.

    Args:
        steps: With the layers of each network numbered from zero.
    """
    partners = dict(extra or {})
    for step in sorted(steps, key=lambda step: len(step.neurons)):
        if step.layer < len(second.layers) and step.partner_layer < len(first.layers):
            found = _partners(second.layers[step.layer], first.layers[step.partner_layer], step)
            if found is not None:
                partners[len(first.layers) + step.layer] = found
    return JointNetwork((first, second), partners, as_run=True)


def _partners(layer: Layer, other: Layer, step: CloneStep) -> Partners | None:
    own, theirs = unrounded(layer.activation), unrounded(other.activation)
    neurons = np.arange(layer.width) % max(1, other.width)
    numbers, mismatch = np.zeros((5, layer.width)), (0.0, 0.0)
    for flipped in (False, True):
        identity = relate(own, theirs, flipped, FLOAT32_NOISE)
        part = step.only(step.scales < 0 if flipped else step.scales > 0)
        if identity is not None and len(part.neurons):
            sizes = np.abs(part.scales) if own.homogeneous else np.ones(len(part.neurons))
            numbers[:, part.neurons], neurons[part.neurons] = (
                as_floats(identity, sizes),
                part.partners,
            )
            mismatch = identity.mismatch
    if not numbers[0].any():
        return None
    named = dict(zip(("scale", "shift", "gain", "slope", "offset"), numbers, strict=True))
    return Partners(
        layer=step.partner_layer, width=other.width, neurons=neurons, mismatch=mismatch, **named
    )


def with_rounded_outputs(network: Network, head: Head | None) -> Network:
    """A runtime's rounding of values is charged to the layer that reads them, so in 16 bits a last
    activation or a head needs one more layer.
    """
    last, source, dtype = network.output, len(network.hidden), network.output.arithmetic.sums
    error = ReadError.of(dtype, last.activation)
    if dtype is None or not is_coarse(dtype) or not (error or head):
        return network
    share = np.full(last.width, dtype.relative * bool(head))
    by_size = {BIAS: share[:, None] * head_floor(last.width)}
    runtime = RuntimeRounding(share, by_size, {}, {source: error} if error else {})
    weights, arithmetic = {source: np.eye(last.width)}, Arithmetic(runtime=runtime)
    copy = Layer("rounded", weights, np.zeros(last.width), arithmetic=arithmetic)
    return replace(network, layers=(*network.layers, copy))


def with_readout(network: Network, matrix: Floats) -> Network:
    """The network without its head, and with one more affine layer."""
    readout = Layer("readout", {len(network.hidden): matrix}, np.zeros(len(matrix)))
    return Network(network.n_inputs, (*network.layers, readout))
