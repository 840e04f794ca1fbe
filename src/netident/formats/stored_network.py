"""A dense network as a whole model over its file's own tensors, with no BatchNorm folded away."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from netident.activations import Activation, ActivationLike
from netident.formats.checkpoint import tensors as checkpoint
from netident.formats.checkpoint.chain import BATCH_NORM_EPSILON, QUICK_GELU_GAIN, find_chain
from netident.formats.checkpoint.pruning import with_masks_applied
from netident.model import Builder, Program, Tensors, Value, Weight, elementwise
from netident.model.dense import DenseModel
from netident.model.layers import batch_norm
from netident.network import Network

Activations: TypeAlias = ActivationLike | Sequence[ActivationLike] | None
Forward: TypeAlias = Callable[[Builder, Value, Callable[[str], Value]], Value]
"""From the rows of inputs, and a way to get a stored tensor by name, to the rows of outputs."""


class StoredNetwork(DenseModel):
    """It runs as the network that its file was read as."""

    def __init__(
        self, network: Network, name: str, tensors: Mapping[str, np.ndarray], wiring: Forward
    ) -> None:
        super().__init__(network, name)
        self._stored = {key: Weight.of(key, array) for key, array in tensors.items()}
        self.weights, self._wiring = list(self._stored.values()), wiring

    def lower(self, inputs: Tensors) -> Program:
        b = Builder()

        def stored(name: str) -> Value:
            b.name = name
            return b.weight(self._stored[name])

        rows = b.input("input", self.network.check_rows(inputs["input"]).shape, "float64")
        return b.finish({"output": self._wiring(b, rows, stored)})


def chain_wiring(
    tensors: checkpoint.Checkpoint, activation: Activations, layers: str | Sequence[str] | None
) -> Forward:
    """For a file of weights only. The options are those of `load`."""
    masked, keys = with_masks_applied(tensors), set(tensors)
    chain = find_chain(masked, activation, layers)

    def wiring(b: Builder, x: Value, stored: Callable[[str], Value]) -> Value:
        def of(key: str) -> Value:
            return stored(key) if key in keys else stored(f"{key}_orig") * stored(f"{key}_mask")

        for stage, function in zip(chain.stages, chain.activations, strict=True):
            for step in stage:
                if (layer := chain.dense.get(step)) is not None:
                    x = x @ b.transpose(of(layer.weight), (0, 1) if layer.transposed else (1, 0))
                    x = x if layer.bias is None else x + b.reshape(of(layer.bias), (-1,))
                    continue
                names = (f"{step}.{key}" for key in ("weight", "bias", "running_mean"))
                gain, shift, mean = (of(key) if key in masked else None for key in names)
                variance = of(f"{step}.running_var")
                x = batch_norm(b, x, gain, shift, mean or 0, variance, BATCH_NORM_EPSILON)
            if isinstance(function, Activation):
                x = elementwise.activate(b, x, function)
            else:
                x = x * elementwise.sigmoid(b, x * QUICK_GELU_GAIN)
        return x if chain.head is None else b.softmax(x, log=chain.head == "log_softmax")

    return wiring
