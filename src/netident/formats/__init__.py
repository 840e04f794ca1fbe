"""Networks from and to files and live objects. Reading never runs code from a file."""

from netident.formats.checkpoint.blocks import Block, list_blocks
from netident.formats.checkpoint.layers import DenseTensors
from netident.formats.checkpoint.tensors import Checkpoint, open_tensors
from netident.formats.dispatch import check_model_path, load, save
from netident.formats.live import from_sklearn, from_torch, to_torch, torch_activation
from netident.formats.nnet import CLIP_LAYER
from netident.formats.vnnlib import read_vnnlib

__all__ = [
    "CLIP_LAYER",
    "Block",
    "Checkpoint",
    "DenseTensors",
    "check_model_path",
    "from_sklearn",
    "from_torch",
    "list_blocks",
    "load",
    "open_tensors",
    "read_vnnlib",
    "save",
    "to_torch",
    "torch_activation",
]
