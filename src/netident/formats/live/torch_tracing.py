"""Turning the operators that a module runs into signals.

The twin of a computed tensor holds a serial number for each entry. An operator that only moves
entries is run on those numbers, and any other gets new ones for its result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from netident.activations import Activation
from netident.errors import InputError
from netident.formats.failures import NotDenseError
from netident.formats.live.torch_arrays import as_array, numpy_type
from netident.formats.live.torch_batches import SIZES, OwnCode
from netident.formats.live.torch_operators import MOVING, Operators
from netident.formats.live.torch_shadow import (
    ShadowMode,
    address,
    exported_by,
    is_view,
    tensors_in,
    written_by,
)
from netident.formats.live.torch_spellings import KnownOperand, Spellings
from netident.formats.tracing import NotAffineError, Signal, Traced, Tracer, operations
from netident.formats.tracing.signal import concatenate, rearrange

_UNKNOWN = "it is no affine step or activation that netident knows."
_BRANCHES = "the model branches on a computed value, or takes one out of PyTorch."
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_POSITIONS = {"index", "indices", "mask", "condition"}
"""The arguments of moving operators that say where entries go."""


class _RefusalError(NotDenseError, NotAffineError):
    """Names its module and operator. It stands for a value until that is found in a spelling."""


class DenseTracing(ShadowMode):
    """Follows one run of a module on `inputs`, which stand for those of the tracer.

    Attributes:
        modules: The names of the modules that are running, the innermost last.
        refusal: The first reason to give up, kept in case the module swallows the exception.
    """

    def __init__(self, tracer: Tracer, inputs: list[Any], code: OwnCode) -> None:
        super().__init__()
        self._code = code
        self.modules = [""]
        self.refusal: InputError | None = None
        self._tracer, self.operators = tracer, Operators(tracer)
        self._spellings = Spellings(tracer)
        self._scratch: set[int] = set()
        # Number 0 is the constant 0, which operators such as `tril` write of their own accord.
        self._values: list[Traced | _RefusalError] = [np.zeros(1)]
        self._starts = [0, 1]
        for tensor, signal in zip(inputs, tracer.inputs, strict=True):
            self.store(tensor, self._numbered(signal, signal.shape))

    @property
    def where(self) -> str:
        return f'The module "{self.modules[-1]}"' if self.modules[-1] else "The model"

    def read(self, tensor: Any) -> Traced:
        if not self.is_computed(tensor):
            return as_array(tensor)
        return self._finished(self.twin(tensor))

    def see_result(self, name: str, arguments: Any, result: Any) -> Any:
        is_size = name in SIZES and self.is_computed(arguments[0])
        return self._code.watched(name, arguments[0].shape, result) if is_size else result

    def see_call(self, name: str, arguments: Any) -> None:
        if any(map(self.is_computed, tensors_in(arguments))):
            self._code.see_call(name)
        if any(map(self.is_computed, exported_by(name, *arguments))):
            with self._calling(name.strip("_")):
                raise InputError(_BRANCHES)

    def run_on_constants(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.refusal = self.refusal or InputError(
                f"{self.where} calls {operator.overloadpacket.__name__}, which draws values at "
                "random even in evaluation mode. For F.dropout, pass training=self.training."
            )
            raise self.refusal
        result = operator(*arguments, **keywords)
        if operator is torch.ops.aten.lift_fresh.default or not is_view(result, arguments):
            self._scratch.update(map(address, tensors_in(result)))
        return result

    def follow(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__.removesuffix("_")
        name = name if operator.namespace == "aten" else f"{operator.namespace}::{name}"
        function = self.operators.find(name)
        if function is None and name not in MOVING:
            with self:  # In inference mode, `linear` and its like arrive whole.
                if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
                    return result
        with self._calling(name):
            targets = written_by(operator, arguments, keywords)
            for target in targets:
                self._prepare_write(target)
            if name in ("set", "resize", "resize_as"):
                raise InputError("it gives a tensor other memory.")
            result = operator(*arguments, **keywords)
            if not targets and is_view(result, arguments):
                return result
            if name in _COMPARISONS or not tensors_in(result):
                raise InputError(_BRANCHES)
            first = tensors_in(result)[0]
            if not first.is_floating_point() or first.element_size() < 2:
                raise InputError(f"it turns computed values into {first.dtype}.")
            if name in MOVING:
                numbers = self._move(operator, arguments, keywords)
            else:
                numbers = self._compute(name, function, arguments, keywords, first.shape)
            sources = filter(self.is_computed, tensors_in((arguments, keywords)))
            if any(source.dtype != first.dtype for source in sources):
                value = Signal.of(self._finished(numbers))
                cast = self._tracer.cast(value, numpy_type(first.dtype))
                numbers = self._numbered(cast, numbers.shape)
            self.store(first, numbers)
        return result

    def twin_of_constant(self, tensor: Any) -> Any:
        return self._numbered(as_array(tensor).copy(), tensor.shape)

    def twin_of_activation(self, x: Any, activation: Activation) -> Any:
        value = self._tracer.activate(self.read(x), activation, self.modules[-1])
        return self._numbered(value, x.shape)

    def _explained(self, name: str, error: InputError) -> _RefusalError:
        if isinstance(error, _RefusalError):
            return error
        return _RefusalError(
            f"{self.where} calls {name.removeprefix('native_')}, which cannot be represented: "
            f"{error}"
        )

    @contextmanager
    def _calling(self, name: str) -> Iterator[None]:
        self.operators.name = self.modules[-1]
        try:
            yield
        except InputError as error:
            self.refusal = self.refusal or self._explained(name, error)
            raise self.refusal from None

    def _prepare_write(self, tensor: Any) -> None:
        if not self.is_computed(tensor):
            if address(tensor) not in self._scratch:
                raise InputError("it writes computed values into a tensor that outlives the call.")
            self.adopt(tensor, keep=True)

    def _move(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        if operator is torch.ops.aten._to_copy.default:
            return self.twin(arguments[0])
        given = dict(zip((x.name for x in operator._schema.arguments), arguments, strict=False))
        if given.get("accumulate"):
            raise InputError("it adds entries up as it places them.")

        def entries(tensor: Any) -> Any:
            return self.twin(tensor) if self.is_computed(tensor) else self.twin_of_constant(tensor)

        def twin(key: str, item: Any) -> Any:
            if key == "value" and not isinstance(item, torch.Tensor):
                return self._numbered(np.array(float(item)), ()).item()
            return tree_map_only(torch.Tensor, self.twin if key in _POSITIONS else entries, item)

        twins = {key: twin(key, item) for key, item in keywords.items()}
        return operator(*(twin(key, item) for key, item in given.items()), **twins)

    def _compute(
        self,
        name: str,
        function: Callable[..., Traced] | None,
        arguments: Any,
        keywords: dict[str, Any],
        shape: Sequence[int],
    ) -> Any:
        keywords = {key: item for key, item in keywords.items() if key != "out"}
        step = self._spellings.add_step(name, map(self._operand, arguments), keywords)
        value: Traced | _RefusalError | None
        try:
            if function is None:
                raise NotAffineError(_UNKNOWN)
            given, options = tree_map_only(torch.Tensor, self.read, (arguments, keywords))
            value = function(*given, **options)
        except NotAffineError as error:
            if step is None:
                raise
            if (value := self._spellings.recognise(step, self.modules[-1])) is None:
                value = self._explained(name, error)
        numbers = self._numbered(value, shape)
        if step is not None:
            self._spellings.set_result(step, _key(numbers))
        return numbers

    def _operand(self, item: Any) -> KnownOperand | np.ndarray:
        if not isinstance(item, torch.Tensor):
            return np.array(item)
        if not self.is_computed(item):
            return as_array(item)
        numbers = self.twin(item)
        try:
            return KnownOperand(_key(numbers), self._finished(numbers))
        except _RefusalError:
            return KnownOperand(_key(numbers), None)

    def _numbered(self, value: Traced | _RefusalError, shape: Sequence[int]) -> Any:
        if not isinstance(value, _RefusalError):
            value = rearrange(value, lambda array: np.broadcast_to(array, shape).ravel())
        self._values.append(value)
        self._starts.append(self._starts[-1] + int(np.prod(shape)))
        return torch.from_numpy(np.arange(*self._starts[-2:], dtype=np.float64)).reshape(shape)

    def _finished(self, twin: Any) -> Traced:
        """The value whose entries have these numbers."""
        numbers = twin.numpy().astype(np.intp).ravel()
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        order = np.argsort(owners, kind="stable")
        parts = []
        for owner in np.unique(owners):
            if isinstance(value := self._values[owner], _RefusalError):
                raise value
            own = numbers[owners == owner] - self._starts[owner]
            parts.append(rearrange(value, itemgetter(own)))
        whole = parts[0] if len(parts) == 1 else concatenate(parts or [np.zeros(0)], 0)
        return operations.reshape(rearrange(whole, itemgetter(np.argsort(order))), twin.shape)


def _key(numbers: Any) -> str:
    """Equal for tensors with the same entries in the same places."""
    return f"{list(numbers.shape)} {blake2b(numbers.numpy().tobytes()).hexdigest()}"
