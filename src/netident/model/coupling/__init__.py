"""Which axes of which stored tensors move together, worked out from a program's primitives."""

from netident.model.coupling.blocks import ChannelReader, Group, Scaling, TensorBlock
from netident.model.coupling.groups import Coupling, couple

__all__ = ["ChannelReader", "Coupling", "Group", "Scaling", "TensorBlock", "couple"]
