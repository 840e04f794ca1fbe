"""What the methods produce."""

from typing import NamedTuple

from netident.arrays import Floats
from netident.network import Network


class Candidate(NamedTuple):
    """A network in the search's coordinates.

    Attributes:
        separate: Whether each neuron was seen on its own, well above the error of measurement.
            Only then can the width be called minimal.
        error_bounds: For each hidden layer, a bound on the relative error of each neuron's incoming
            weights and bias; infinite where the answers leave them open. `identified` follows
            from it. Layers that are left out count as open.
        audited: Whether one ReLU layer is known to be right between nearly parallel neurons.
    """

    network: Network
    separate: bool = False
    error_bounds: tuple[Floats, ...] = ()
    audited: bool = False
