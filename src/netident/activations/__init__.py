"""Activations as data: values, derivatives, symmetries and shape."""

from netident.activations.activation import Activation, Line, Reflection, Rescaling
from netident.activations.catalogue import IDENTITY, NAMES, ActivationLike, get_activation

__all__ = [
    "IDENTITY",
    "NAMES",
    "Activation",
    "ActivationLike",
    "Line",
    "Reflection",
    "Rescaling",
    "get_activation",
]
