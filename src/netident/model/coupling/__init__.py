"""Which axes of which stored tensors move together, worked out from a program's primitives."""

from netident.model.coupling.blocks import Block, Group, Reader, Scaling
from netident.model.coupling.groups import Coupling, couple

__all__ = ["Block", "Coupling", "Group", "Reader", "Scaling", "couple"]
