"""Activations as data: values, derivatives, symmetries and shape."""

from netident.activations.activation import Activation, Grid, Line, Reflection, Rescaling
from netident.activations.catalogue import get_activation
from netident.activations.definitions import IDENTITY, NAMES, ActivationLike
from netident.activations.quantisers import TIE_ROOM, dynamic_quantiser, quantiser

__all__ = [
    "IDENTITY",
    "NAMES",
    "TIE_ROOM",
    "Activation",
    "ActivationLike",
    "Grid",
    "Line",
    "Reflection",
    "Rescaling",
    "dynamic_quantiser",
    "get_activation",
    "quantiser",
]
