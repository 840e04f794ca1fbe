"""Networks and activations as PyTorch modules."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from netident.activations import Activation
from netident.activations.activation import Elementwise
from netident.errors import InputError
from netident.network import INPUT, Network

_NATIVE: dict[str, Callable[..., Any]] = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "softsign": nn.Softsign,
    "leaky_relu": lambda slope: nn.LeakyReLU(slope),
    "gelu_tanh": lambda: nn.GELU("tanh"),
    "softplus": lambda: nn.Softplus(threshold=40),  # The default of 20 is too early for float64.
    "clipped_relu": lambda cap=1.0: nn.Hardtanh(0.0, cap),
    "clipped_identity": lambda a: nn.Hardtanh(-a, a),
}


class _ThroughNumpy(torch.autograd.Function):
    """Applies the first of a function and its derivatives."""

    @staticmethod
    def forward(context: Any, x: Any, functions: tuple[Elementwise, ...]) -> Any:
        if not functions:
            raise InputError("This activation can be differentiated only twice.")
        context.save_for_backward(x)
        context.derivatives = functions[1:]
        values = functions[0](x.detach().to("cpu", torch.float64).numpy())
        return torch.as_tensor(values).to(x)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, None]:
        return gradient * _ThroughNumpy.apply(*context.saved_tensors, context.derivatives), None


class ActivationModule(nn.Module):
    """An activation that PyTorch lacks, evaluated by NumPy on the CPU."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Any) -> Any:
        if torch.overrides.has_torch_function_unary(x):
            return torch.overrides.handle_torch_function(catalogued, (x,), x, self.activation)
        return catalogued(x, self.activation)

    def extra_repr(self) -> str:
        return self.activation.spec


def catalogued(x: Any, activation: Activation) -> Any:
    functions = activation.value, activation.derivative, activation.second_derivative
    return _ThroughNumpy.apply(x, functions)


class GraphModule(nn.Module):
    """Layers that each read several earlier values, side by side."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.sources = [list(layer.weights) or [INPUT] for layer in network.layers]
        self.linears = nn.ModuleList(_linear(network, k) for k in range(len(network.layers)))
        self.activations = nn.ModuleList(activation_module(x.activation) for x in network.layers)
        self.head = _head(network)

    def forward(self, x: Any) -> Any:
        values = {INPUT: x}
        for index, sources in enumerate(self.sources):
            x = self.linears[index](torch.cat([values[source] for source in sources], -1))
            values[index] = x = self.activations[index](x)
        return self.head(x)


def activation_module(activation: Activation) -> Any:
    if activation.name in _NATIVE:
        return _NATIVE[activation.name](**dict(activation.parameters))
    return ActivationModule(activation)


def build_module(network: Network, dtype: Any) -> Any:
    if network.is_chain:
        steps: list[Any] = []
        for index, layer in enumerate(network.layers):
            steps += _linear(network, index), activation_module(layer.activation)
        steps.append(_head(network))
        module = nn.Sequential(*(step for step in steps if not isinstance(step, nn.Identity)))
    else:
        module = GraphModule(network)
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype or torch.float64
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"The dtype must be one of PyTorch's floating-point types, not {dtype!r}.")
    return module.to(dtype).eval()


def _linear(network: Network, index: int) -> Any:
    layer = network.layers[index]
    blocks = [torch.tensor(block) for block in layer.weights.values()]
    weights = torch.cat(blocks or [torch.zeros(layer.width, network.n_inputs).double()], 1)
    linear = nn.Linear(1, 1, device="meta")  # Draws no random numbers.
    linear.out_features, linear.in_features = weights.shape
    linear.weight, linear.bias = nn.Parameter(weights), nn.Parameter(torch.tensor(layer.bias))
    return linear


def _head(network: Network) -> Any:
    if network.head is None:
        return nn.Identity()
    return nn.Softmax(-1) if network.head == "softmax" else nn.LogSoftmax(-1)
