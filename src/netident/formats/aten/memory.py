"""What each tensor of a running module holds, as a value of the program being built."""

from dataclasses import dataclass
from enum import Flag, auto
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from netident.errors import InputError
from netident.formats.aten import views
from netident.formats.aten.views import Strides
from netident.formats.live.torch_arrays import as_array, as_tensor, type_name
from netident.model import Builder, Value, Weight
from netident.model.program import Kind


class UntraceableError(Exception):
    """The module runs, but what it does cannot be followed."""


class Origin(Flag):
    """What a value depends on, besides the code and the shapes of the inputs."""

    NONE = 0
    INPUT = auto()
    WEIGHT = auto()
    CHANCE = auto()


def is_plain(tensor: Any) -> bool:
    """Whether a tensor's numbers lie in memory of its own, at its strides."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_packed = tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided
    return not (is_wrapper or is_packed or tensor.is_meta)


def layout_of(tensor: Any) -> Strides:
    """A complex tensor counts as real, with a last axis for its two parts."""
    if not is_plain(tensor):
        raise UntraceableError("it uses sparse, quantised or wrapped tensors")
    shape, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    if tensor.is_complex():
        return Strides((*shape, 2), (*(2 * step for step in strides), 1), 2 * offset)
    return Strides(shape, strides, offset)


def kind_of(tensor: Any) -> Kind:
    is_real = tensor.is_floating_point() or tensor.is_complex()
    return "float" if is_real else "bool" if tensor.dtype == torch.bool else "int"


def numbers_of(tensor: Any) -> np.ndarray:
    return as_array(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)


@dataclass(frozen=True)
class StoredMemory:
    """A stretch of memory that was there before the call."""

    weight: Weight
    layout: Strides
    dtype: Any
    tensor: Any

    @property
    def is_real(self) -> bool:
        """Whole numbers, such as masks and positions, count as part of the code."""
        return bool(self.dtype.is_floating_point)


class StoredTensors:
    """A module's tensors as weights, found by the memory that they lie in."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.all: list[StoredMemory] = []
        self._by_storage: WeakKeyDictionary[Any, list[StoredMemory]] = WeakKeyDictionary()
        for name, tensor in named.items():
            if is_plain(tensor) and tensor.numel():
                self.find(tensor, name)

    def find(self, tensor: Any, name: str) -> StoredMemory:
        """The weight that a tensor is a view of. One that is new gets the name."""
        layout, dtype = layout_of(tensor), tensor.dtype.to_real()
        known = self._by_storage.setdefault(tensor.untyped_storage(), [])
        for stored in known:
            if stored.dtype == dtype and stored.layout.offset <= layout.offset:  # noqa: SIM102
                if layout.end <= stored.layout.end:
                    return stored
        if not layout.is_dense or tensor.is_conj():
            tensor = tensor.detach().conj() if tensor.is_conj() else tensor.detach()
            tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            layout = views.flat_layout(layout.end - layout.offset, layout.offset)
            tensor = tensor.as_strided(*layout)
        weight = Weight(name, layout.shape, cache(partial(numbers_of, tensor)))
        known.append(StoredMemory(weight, layout, dtype, tensor))
        self.all.append(known[-1])
        return known[-1]


@dataclass
class _Allocation:
    content: Value
    layout: Strides
    dtype: Any
    origin: Origin


class Memory:
    """The storages that one call has made, each with what was last written to it."""

    def __init__(self, builder: Builder, stored: StoredTensors, names: dict[int, str]) -> None:
        """
        Args:
            names: For tensors that are neither parameters nor buffers, by their `id`.
        """
        self._touched: set[Any] = set()
        self._b, self._stored, self._names = builder, stored, names
        self._blocks: WeakKeyDictionary[Any, _Allocation] = WeakKeyDictionary()

    def origin(self, tensor: Any) -> Origin:
        """Call this before taking a view, so that a tensor first met there is known whole."""
        if not layout_of(tensor).size:
            return Origin.NONE
        if (block := self._blocks.get(tensor.untyped_storage())) is not None:
            return block.origin
        return Origin.WEIGHT if self._find_stored(tensor).is_real else Origin.NONE

    def may_have_read(self, old: Any) -> bool:
        """Whether the call may have used the earlier value of an attribute."""
        if not isinstance(old, torch.Tensor) or not is_plain(old):
            return True
        return old.untyped_storage() in self._touched

    def read(self, tensor: Any) -> Value:
        b, layout = self._b, layout_of(tensor)
        if not layout.size:
            return b.as_kind(np.zeros(layout.shape), kind_of(tensor))
        if (block := self._blocks.get(tensor.untyped_storage())) is None:
            stored = self._find_stored(tensor)
            content = (
                b.weight(stored.weight) if stored.is_real else b.constant(stored.weight.read())
            )
            block = _Allocation(content, stored.layout, stored.dtype, Origin.NONE)
        if block.dtype != tensor.dtype.to_real():
            block = self._reinterpreted(block, tensor)
        x = views.view(b, block.content, block.layout, layout)
        x = x * np.array([1, -1]) if tensor.is_conj() else x
        return -x if tensor.is_neg() else x

    def check_writable(self, tensor: Any) -> None:
        if tensor.numel() and tensor.untyped_storage() not in self._blocks:
            raise InputError(
                f"it writes into {self._find_stored(tensor).weight.name}, which outlives the call. "
                "Compare a module that keeps no state."
            )

    def write(self, tensor: Any, value: Value, origin: Origin) -> None:
        b, layout, storage = self._b, layout_of(tensor), tensor.untyped_storage()
        if not layout.size:
            return
        dtype = tensor.dtype.to_real()
        whole = views.flat_layout(storage.nbytes() // dtype.itemsize)
        if tensor.is_conj() or tensor.is_neg():
            raise UntraceableError("it writes through a conjugate view")
        if layout.is_dense and layout.size == whole.size:
            self._blocks[storage] = _Allocation(value, layout, dtype, origin)
            return
        zeros = b.as_kind(b.broadcast(0, whole.shape), value.kind)
        old = self._blocks.get(storage, _Allocation(zeros, whole, dtype, Origin.NONE))
        if old.dtype != dtype or old.layout.size != whole.size:
            raise UntraceableError("it writes into memory of another type or size")
        content = views.overwrite(b, old.content, old.layout, layout, value)
        self._blocks[storage] = _Allocation(content, whole, dtype, old.origin | origin)

    def _find_stored(self, tensor: Any) -> StoredMemory:
        name = self._names.get(id(tensor), f"a tensor used in {self._b.name}")
        self._touched.add(tensor.untyped_storage())
        return self._stored.find(tensor, name)

    def _reinterpreted(self, block: _Allocation, tensor: Any) -> _Allocation:
        """The same bytes as numbers of another type."""
        old, new = block.dtype, tensor.dtype.to_real()
        flat = views.view(
            self._b, block.content, block.layout, views.flat_layout(block.layout.size)
        )
        layout = views.flat_layout(block.layout.size * old.itemsize // new.itemsize)
        bits = self._b.opaque(
            f"the bits of {type_name(old)} as {type_name(new)}",
            lambda x: as_array(as_tensor(x, old).view(new)),
            [flat],
            layout.shape,
            kind_of(tensor),
        )
        return _Allocation(bits, layout, new, block.origin)
