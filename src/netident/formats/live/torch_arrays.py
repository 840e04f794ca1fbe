"""Tensors as NumPy arrays and back, in types that NumPy may only know through ml_dtypes."""

from typing import Any

import ml_dtypes
import numpy as np
import torch


def type_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def numpy_type(dtype: Any) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, type_name(dtype), type_name(dtype)))


def as_array(tensor: Any) -> np.ndarray:
    """In the tensor's own type, and in its own memory if that is the CPU's."""
    tensor = tensor.detach().to_dense().cpu()
    if tensor.is_floating_point() and hasattr(ml_dtypes, type_name(tensor.dtype)):
        bits = torch.int16 if tensor.element_size() == 2 else torch.uint8
        return tensor.view(bits).numpy().view(numpy_type(tensor.dtype))
    return tensor.numpy(force=True)


def as_tensor(array: Any, dtype: Any, device: Any = "cpu") -> Any:
    """A copy, with a contiguous layout."""
    array = np.asarray(array)
    if dtype.is_floating_point or array.dtype.kind not in "biuc":
        array = array.astype(np.float64)
        array = array if dtype.is_floating_point else np.rint(array)
    return torch.from_numpy(np.array(array, order="C")).to(device, dtype)


def torch_type(name: str) -> Any:
    return getattr(torch, name)
