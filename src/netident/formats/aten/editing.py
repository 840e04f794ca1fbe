"""A copy of a module with other numbers in some of its tensors."""

import copy
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from netident.errors import InputError
from netident.files import atomic_path
from netident.formats.aten.memory import is_plain, layout_of
from netident.formats.aten.model import TorchModel
from netident.formats.live.torch_arrays import numpy_type
from netident.model import Weight

SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def place_of(tensor: Any) -> Hashable:
    """Equal for tied tensors, under whatever names."""
    return tensor.device, tensor.untyped_storage().data_ptr(), layout_of(tensor), tensor.dtype


def _is_editable(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and is_plain(tensor) and tensor.is_floating_point()


def saved_weights(model: TorchModel) -> dict[Weight, Hashable]:
    """Those that `state_dict` holds, each with its place. Any other would be lost on saving."""
    saved = {place_of(x) for x in model.module.state_dict().values() if _is_editable(x)}
    places = {x.weight: place_of(x.tensor) for x in model.stored if _is_editable(x.tensor)}
    return {weight: place for weight, place in places.items() if place in saved}


def edited_module(module: Any, arrays: Mapping[Hashable, np.ndarray]) -> Any:
    """
    Args:
        arrays: By `place_of` the tensor to replace. The copy takes them over.
    """
    # Pruning and weight_norm keep a computed tensor, which `deepcopy` refuses and each call renews.
    computed = {
        id(x): x.detach().clone()
        for part in module.modules()
        for x in vars(part).values()
        if isinstance(x, torch.Tensor) and not x.is_leaf
    }
    # A parameter that gets new numbers below needs no copy of its old ones.
    replaced = {
        id(x): torch.nn.Parameter(x.data, x.requires_grad)
        for x in module.parameters()
        if type(x) is torch.nn.Parameter and _is_editable(x) and place_of(x) in arrays
    }
    try:
        result = copy.deepcopy(module, computed | replaced)
    except Exception as error:
        raise InputError(
            f"{type(module).__name__} cannot be copied ({error}), and netident never changes the "
            "module that it is given. Remove what copy.deepcopy fails on."
        ) from error
    made: dict[Hashable, Any] = {}
    for old, new in zip(_registered(module), _registered(result), strict=True):
        if _is_editable(old) and (place := place_of(old)) in arrays:
            if place not in made:
                array = np.require(arrays[place], numpy_type(old.dtype), ["C", "W"])
                bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
                made[place] = bits.view(old.dtype).to(old.device)
            new.grad, new.data = None, made[place]
    return result


def _registered(module: Any) -> list[Any]:
    named = module.named_parameters, module.named_buffers
    return [tensor for each in named for _, tensor in each(remove_duplicate=False)]


def save_state_dict(module: Any, path: Path) -> None:
    with atomic_path(path) as scratch:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import save_file

            # The format has no tied tensors, and `load_state_dict` wants every key.
            state = module.state_dict().items()
            copies = {k: x.clone(memory_format=torch.contiguous_format) for k, x in state}
            save_file(copies, scratch, {"format": "pt"})
        else:
            torch.save(module.state_dict(), scratch)
