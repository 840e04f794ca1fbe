"""Networks from and to objects in memory. PyTorch is imported only when it is used."""

from collections.abc import Sequence
from typing import Any

from netident.activations import ActivationLike, get_activation
from netident.errors import import_extra
from netident.formats.live.scikit import from_sklearn
from netident.network import Network

__all__ = ["from_sklearn", "from_torch", "to_torch", "torch_activation"]


def from_torch(
    module: Any, *, input_shape: Sequence[int] | Sequence[Sequence[int]] | None = None
) -> Network:
    """The network that a `torch.nn.Module` computes in evaluation mode.

    Its own `forward` is run, and followed through the operators that PyTorch dispatches. It may
    use skips and functional calls, but not branch on a computed value.

    Args:
        input_shape: Of one sample, without the batch axis; or one such shape per argument of
            `forward`. By default, a vector that fits the first `Linear`.
    """
    import_extra("torch", "torch")
    from netident.formats.live.torch_reader import read_module

    return read_module(module, input_shape)


def to_torch(network: Network, *, dtype: Any = None) -> Any:
    """A trainable `torch.nn.Module` on rows, with a copy of the weights in float64 or `dtype`.

    A chain becomes a plain `Sequential`.
    """
    network.require_unquantised("make a torch module of")
    import_extra("torch", "torch")
    from netident.formats.live.torch_modules import build_module

    return build_module(network, dtype)


def torch_activation(activation: ActivationLike) -> Any:
    """Any activation as a `torch.nn.Module` that can be differentiated twice."""
    import_extra("torch", "torch")
    from netident.formats.live.torch_modules import activation_module

    return activation_module(get_activation(activation))
