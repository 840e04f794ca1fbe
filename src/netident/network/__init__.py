"""The central type: an immutable graph of dense layers."""

from netident.network.box import Box, BoxLike, as_box
from netident.network.network import INPUT, Head, Layer, Network
from netident.network.rounding import BIAS
from netident.network.storage import FLOAT32, FLOAT64, Port, Precision, Signature

__all__ = [
    "BIAS",
    "FLOAT32",
    "FLOAT64",
    "INPUT",
    "Box",
    "BoxLike",
    "Head",
    "Layer",
    "Network",
    "Port",
    "Precision",
    "Signature",
    "as_box",
]
