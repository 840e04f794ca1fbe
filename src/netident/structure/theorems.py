"""The activations that each published theorem is about."""

from netident.activations import Activation, get_activation

_TANH = get_activation("tanh")
_CLIP = get_activation("clipped_relu")
_SMOOTH_RAMPS = {get_activation(name) for name in ("softplus", "silu", "gelu")}


def _base(activation: Activation) -> Activation:
    return activation if activation.rescaling is None else activation.rescaling.base


def is_relu_like(activation: Activation) -> bool:
    """ReLU, with any slope on its left but 1."""
    return activation.homogeneous and activation.piecewise_linear and not activation.is_identity


def is_tanh_like(activation: Activation) -> bool:
    return _base(activation) == _TANH


def is_clip(activation: Activation) -> bool:
    return _base(activation) == _CLIP


def has_independent_kinks(activation: Activation) -> bool:
    """Whether neurons that are not clones are linearly independent, even beside affine terms."""
    return is_relu_like(activation) or activation in _SMOOTH_RAMPS
