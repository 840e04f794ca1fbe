"""A `Network` as a whole model, so that it can be compared with one that is not dense."""

from collections.abc import Mapping

import numpy as np

from netident.activations import Activation
from netident.model.builder import Builder
from netident.model.elementwise import activate
from netident.model.program import Program
from netident.model.protocol import FreeAxis, InputPort, Tensors
from netident.model.quantisation import dynamic_levels, on_grid
from netident.model.recorder import Value
from netident.model.weights import Weight
from netident.network import Network
from netident.network.network import INPUT
from netident.network.own_types import own_types, run_in_own_types
from netident.network.rounding import BIAS


class DenseModel:
    """Takes `input` of shape (batch, n_inputs), and gives `output`.

    Args:
        deployed: Whether it runs in the types of its file, if that names any.
    """

    def __init__(
        self, network: Network, name: str = "the network", *, deployed: bool = False
    ) -> None:
        self.network, self.name = network, name
        self._types = own_types(network) if deployed else []
        types = " and ".join(x.name for x in self._types) or "float64"
        self.remarks_on_running = (f"was run by netident in {types}, not in a runtime of its own",)
        self.inputs = [InputPort("input", (FreeAxis("batch"), network.n_inputs), "float64")]
        self.settings: Mapping[str, object] = {}
        self.thresholds: Mapping[str, int] = {}
        self._tensors = [
            {
                source: Weight.of(
                    f"{layer.name}.{'bias' if source == BIAS else 'weight'}",
                    tensor,
                    roundings[source].precision,
                )
                for source, tensor in layer.tensors.items()
            }
            for layer, roundings in zip(network.layers, network.roundings, strict=True)
        ]
        self.weights = [weight for layer in self._tensors for weight in layer.values()]

    def lower(self, inputs: Tensors) -> Program:
        b = Builder()
        rows = self.network.check_rows(inputs["input"])
        values = {INPUT: b.input("input", rows.shape, "float64")}
        for index, layer in enumerate(self.network.layers):
            b.name, stored = layer.name, self._tensors[index]
            total = b.broadcast(b.reshape(b.weight(stored[BIAS]), (1, -1)), (len(rows), 1))
            for source in layer.weights:
                total = total + values[source] @ b.transpose(b.weight(stored[source]), (1, 0))
            values[index] = output = _activated(b, total, layer.activation)
        if self.network.head is not None:
            output = b.softmax(output, log=self.network.head == "log_softmax")
        if self.network.head_grid is not None:
            output = on_grid(b, output, self.network.head_grid)
        return b.finish({"output": output})

    def run(self, inputs: Tensors) -> Tensors:
        rows = np.asarray(inputs["input"], dtype=np.float64)
        return {
            "output": run_in_own_types(self.network, rows) if self._types else self.network(rows)
        }


def _activated(b: Builder, x: Value, activation: Activation) -> Value:
    if activation.dynamic_steps:
        levels, step, zero = dynamic_levels(b, x, activation.dynamic_steps, axis=1)
        return (levels - zero) * step
    return activate(b, x, activation) if activation.grid is None else on_grid(b, x, activation.grid)
