"""The activation under which every clone-free layered network is identifiable."""

from netident.activations.identifiable.construction import (
    IdentifiableActivation,
    identifiable_activation,
    identifiable_from_spec,
)
from netident.activations.identifiable.exact_numbers import PI, Exact, ExactLike, exact, sqrt
from netident.activations.identifiable.shifts import Shifts, UnsharedPoint

__all__ = [
    "PI",
    "Exact",
    "ExactLike",
    "IdentifiableActivation",
    "Shifts",
    "UnsharedPoint",
    "exact",
    "identifiable_activation",
    "identifiable_from_spec",
    "sqrt",
]
