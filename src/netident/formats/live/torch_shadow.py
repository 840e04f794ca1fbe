"""Following a module's run from inside PyTorch's dispatcher, in a float64 twin of its memory.

The module runs on real tensors, so everything that it asks about them has the true answer. Each
storage that depends on the input has a flat twin, which tensors address by their own strides.
Views, and writes through them, therefore need no rules of their own.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from netident.activations import Activation
from netident.formats.live.torch_batches import call_name
from netident.formats.live.torch_modules import catalogued

SHAPE_ONLY = {
    *("empty_like", "zeros_like", "ones_like", "full_like"),
    *("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full"),
}
_EXPORTS = {
    *("item", "__bool__", "__float__", "__int__", "tolist", "numpy", "__array__", "__dlpack__"),
    *("data_ptr", "storage", "untyped_storage", "apply_", "map_", "map2_"),
}
_NESTS = tuple, list, dict
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def exported_by(name: str, arguments: Any, keywords: Any) -> list[Any]:
    """The tensors whose numbers a call from Python reads, perhaps without the dispatcher."""
    given = (*arguments, *(keywords or {}).values())
    if name == "tensor_split":  # It reads a tensor of indices in C++.
        return [x for x in tensors_in((arguments[1:], keywords)) if not x.is_floating_point()]
    if name in _FROM_LISTS:
        return tensors_in([x for x in given if isinstance(x, list | tuple)])
    return tensors_in(given) if name in _EXPORTS else []


def tensors_in(tree: Any) -> list[Any]:
    """In tuples, lists and dictionaries. PyTorch's own walk would take a third of a trace."""
    if not isinstance(tree, _NESTS):
        return [tree] if isinstance(tree, torch.Tensor) else []
    found = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _NESTS):
            found += tensors_in(item)
        elif isinstance(item, torch.Tensor):
            found.append(item)
    return found


def address(tensor: Any) -> int:
    """What a tensor and its views have in common. Zero if it has no plain storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def written_by(operator: Any, arguments: Any, keywords: Any) -> list[Any]:
    """The tensors whose entries a call changes. Some calls change only a shape in place."""
    if not operator._schema.is_mutable or torch.Tag.inplace_view in operator.tags:
        return []
    formal = operator._schema.arguments
    given = dict(zip((x.name for x in formal), arguments, strict=False)) | keywords
    return tensors_in([given.get(x.name) for x in formal if x.alias_info and x.alias_info.is_write])


class ShadowMode(TorchDispatchMode):
    """Hands each operator that reads a computed value to `follow`."""

    def __init__(self) -> None:
        super().__init__()
        # Holding each tensor keeps its address from being given to another.
        self._twins: dict[int, tuple[Any, Any]] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes a second.

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        reads_input = any(map(self.is_computed, tensors_in((args, keywords))))
        if reads_input and operator.overloadpacket.__name__ not in SHAPE_ONLY:
            return self.follow(operator, args, keywords)
        return self.run_on_constants(operator, args, keywords)

    def run(self, module: Any, inputs: list[Any]) -> Any:
        with _ShadowedCalls(self), self:
            return module(*inputs)

    def follow(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run_on_constants(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        return operator(*arguments, **keywords)

    def twin_of_activation(self, x: Any, activation: Activation) -> Any:
        raise NotImplementedError

    def see_call(self, name: str, arguments: Any) -> None:
        """Is told of each call from Python, some of which never reach the dispatcher."""

    def see_result(self, name: str, arguments: Any, result: Any) -> Any:
        """What such a call gives back to the module."""
        return result

    def twin_of_constant(self, tensor: Any) -> Any:
        raise NotImplementedError

    def is_computed(self, tensor: Any) -> bool:
        return address(tensor) in self._twins

    def twin(self, tensor: Any) -> Any:
        if not self.is_computed(tensor):
            return self.twin_of_constant(tensor) if tensor.is_floating_point() else tensor.cpu()
        flat = self._twins[address(tensor)][1]
        return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def adopt(self, tensor: Any, *, keep: bool = False) -> None:
        """Give a tensor's storage a twin, which starts from its present entries if `keep`."""
        if self.is_computed(tensor) or not address(tensor):
            return
        size = tensor.untyped_storage().nbytes() // tensor.element_size()
        if keep:
            flat = self.twin_of_constant(tensor.as_strided([size], [1], 0))
        else:
            flat = torch.zeros(size, dtype=torch.float64, device="cpu")
        self._twins[address(tensor)] = tensor, flat

    def store(self, tensor: Any, twin: Any) -> None:
        if tensor.numel():
            self.adopt(tensor)
            self.twin(tensor).copy_(twin)


class _ShadowedCalls(TorchFunctionMode):
    def __init__(self, mode: ShadowMode) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not catalogued:
            name = call_name(function)
            self._mode.see_call(name, (args, kwargs))
            return self._mode.see_result(name, args, function(*args, **(kwargs or {})))
        with _disable_current_modes():  # It is one of our activations, and runs through NumPy.
            result = catalogued(*args)
            self._mode.store(result, self._mode.twin_of_activation(*args))
        return result


def is_view(result: Any, arguments: Any) -> bool:
    """Whether a call that wrote nothing only showed its arguments in another shape."""
    results, given = tensors_in(result), {address(x): x.dtype for x in tensors_in(arguments)}
    return bool(results) and all(given.get(address(x)) == x.dtype for x in results)
