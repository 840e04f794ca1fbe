"""The feed-forward block of most language models: SwiGLU, GEGLU or ReGLU."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from netident.arrays import Floats, row_batches
from netident.errors import InputError
from netident.network.network import INPUT, Layer, Network


@dataclass(frozen=True, eq=False, repr=False)
class GatedBlock:
    """`down(gate(x) * up(x))`. It multiplies two computed values, so it is no `Network`.

    Attributes:
        gate: Reads `INPUT`, and has the block's activation.
        up: Reads `INPUT`, and is as wide as `gate`.
        down: Reads the products as source 0, and `INPUT` too if the block is residual.
    """

    gate: Layer
    up: Layer
    down: Layer

    def __post_init__(self) -> None:
        if list(self.gate.weights) != [INPUT] or 0 not in self.down.weights:
            raise InputError("A block's gate reads the input, and its down layer reads source 0.")
        # As the layers of a network, each has its shapes checked.
        Network(self.n_inputs, (self.gate, self.down))
        Network(self.n_inputs, (self.up, self.down))

    @property
    def n_inputs(self) -> int:
        return self.gate.weights[INPUT].shape[1]

    @property
    def n_outputs(self) -> int:
        return self.down.width

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.gate, self.up, self.down

    @property
    def hidden(self) -> tuple[Layer, ...]:
        """Its one layer of neurons, each of which has a row in `up` as well."""
        return (self.gate,)

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.gate.width,)

    @property
    def layout(self) -> str:
        return f"{self.n_inputs}-{self.gate.width}-{self.n_outputs}"

    @property
    def n_parameters(self) -> int:
        return sum(block.size for layer in self.layers for block in layer.tensors.values())

    def __call__(self, inputs: ArrayLike) -> Floats:
        """Map (n, n_inputs) to (n, n_outputs), or one input vector to one output vector."""
        if np.shape(inputs) == (self.n_inputs,):
            return self(np.asarray(inputs)[None])[0]
        rows = Network(self.n_inputs, (self.gate,)).check_rows(inputs)
        outputs = np.empty((len(rows), self.n_outputs))
        for batch in row_batches(len(rows), self.gate.width):
            values = {INPUT: rows[batch]}
            gate, up = (x.activation.value(x.preactivation(values)) for x in (self.gate, self.up))
            summed = self.down.preactivation({**values, 0: gate * up})
            outputs[batch] = self.down.activation.value(summed)
        return outputs

    def __repr__(self) -> str:
        skip = ", with a skip" if INPUT in self.down.weights else ""
        return f"{self.layout} (gated {self.gate.activation.spec}{skip})"
