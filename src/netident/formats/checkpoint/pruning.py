"""Tensors that `torch.nn.utils.prune` stores as an original and a mask."""

from functools import partial

import numpy as np

from netident.formats.checkpoint.lazy_tensor import LazyTensor
from netident.formats.checkpoint.tensors import Checkpoint


def with_masks_applied(tensors: Checkpoint) -> Checkpoint:
    """Each `x_orig` and `x_mask` become the `x` that PyTorch would compute from them."""
    entries, masks = {}, set()
    for key, entry in tensors.entries.items():
        name = key.removesuffix("_orig")
        mask = f"{name}_mask"
        if name not in tensors and tensors.shapes.get(mask) == entry.shape:
            entries[name] = LazyTensor(entry.shape, partial(_product, tensors, key, mask))
            masks.add(mask)
        else:
            entries[key] = entry
    kept = {name: entry for name, entry in entries.items() if name not in masks}
    return Checkpoint(tensors.path, kept, ordered=tensors.ordered) if masks else tensors


def _product(tensors: Checkpoint, original: str, mask: str) -> np.ndarray:
    values = tensors[original]
    return values * tensors[mask].astype(values.dtype)
