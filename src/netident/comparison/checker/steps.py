"""The claims that a proof is made of.

Layers are numbered through both networks: those of the first, then those of the second.
"""

from typing import Literal, NamedTuple, TypeAlias

from netident.arrays import Bools, Floats, Ints

Regime: TypeAlias = Literal["constant", "left", "right"]


class CloneStep(NamedTuple):
    """The preactivation of `neurons[i]` is `scales[i]` times that of `partners[i]`.

    The partners lie in `partner_layer`, which is `layer` or an earlier one. Where the activation
    is not homogeneous only the sign of a scale counts, and its identity supplies the rest.
    """

    layer: int
    neurons: Ints
    partner_layer: int
    partners: Ints
    scales: Floats

    def only(self, chosen: Bools | Ints) -> "CloneStep":
        return self._replace(
            neurons=self.neurons[chosen], partners=self.partners[chosen], scales=self.scales[chosen]
        )


class LinearStep(NamedTuple):
    """On all inputs, `neurons` are constant, or stay left or right of every breakpoint."""

    layer: int
    neurons: Ints
    regime: Regime

    def only(self, chosen: Bools | Ints) -> "LinearStep":
        return self._replace(neurons=self.neurons[chosen])


ProofStep: TypeAlias = CloneStep | LinearStep
