"""Building a program while a module runs on real tensors."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from netident.errors import InputError
from netident.formats.aten import layers, movement, pointwise  # noqa: F401  They fill RULES.
from netident.formats.aten.call import RULES, AtenCall, name_of, results_of
from netident.formats.aten.memory import Memory, Origin, kind_of, layout_of, numbers_of
from netident.formats.live.torch_modules import catalogued
from netident.formats.live.torch_shadow import SHAPE_ONLY, exported_by, tensors_in, written_by
from netident.model import Builder, Operand, Value, elementwise

_UNINITIALISED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
_ON_PARTS = {"clone", "_to_copy", "copy", "add", "sub", "neg"}
"""These act on complex numbers as they do on pairs of real ones."""
_MOST_CLASSES = 2048
"""For a one-hot code that is looked up in an identity matrix, which then takes 32 MB."""


class Tracing(TorchDispatchMode):
    """Lowers each operator as it is dispatched.

    Attributes:
        modules: The names of the modules that are running, the innermost last.
        operators: The names of those met.
        failure: The first reason to give up, kept in case the module swallows the exception.
    """

    def __init__(self, builder: Builder, memory: Memory) -> None:
        super().__init__()
        self.b, self.memory = builder, memory
        self.modules: list[str] = []
        self.operators: set[str] = set()
        self.failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports the compiler, which takes a second.

    def add_input(self, name: str, tensor: Any) -> None:
        self.memory.write(tensor, self.b.input(name, tensor.shape, tensor.dtype), Origin.INPUT)

    def run(self, module: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        with _PythonCalls(self), self:
            result = module(*arguments, **keywords)
        if self.failure is not None:
            raise self.failure
        return result

    def result(self, tensor: Any) -> Value:
        """The value of a tensor that leaves PyTorch, as an output or to steer the code."""
        if Origin.CHANCE in self.memory.origin(tensor):
            raise InputError("it draws values at random, even in evaluation mode.")
        return self.memory.read(tensor)

    def guard(self, tensors: Sequence[Any]) -> None:
        for tensor in tensors:
            self.b.guard(self.result(tensor), numbers_of(tensor).copy())

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = kwargs or {}, name_of(operator)
        if name not in RULES:
            with self:  # In inference mode, `linear` and its like arrive whole.
                if (returned := operator.decompose(*args, **keywords)) is not NotImplemented:
                    return returned
        self.b.name = self.modules[-1] if self.modules else ""
        with torch._C.DisableTorchFunction():
            try:
                origin = self._prepare(operator, name, args, keywords)
            except Exception as error:
                self.failure = self.failure or error
                raise
            returned = operator(*args, **keywords)
            results = results_of(operator, args, keywords, returned)
            try:
                self._follow(AtenCall(self.b, operator, args, keywords, results), returned, origin)
            except Exception as error:
                self.failure = self.failure or error
                raise
        return returned

    def _prepare(self, operator: Any, name: str, arguments: Any, keywords: Any) -> Origin:
        """What the results will depend on. Refuses a call that would change the module."""
        if name in SHAPE_ONLY or name == "lift_fresh":
            return Origin.NONE
        written = written_by(operator, arguments, keywords)
        if name.endswith("batch_norm") and arguments[5]:  # Its schema does not own up to these.
            written += tensors_in(arguments[3:5])
        for target in written:
            self.memory.check_writable(target)
        origin = reduce(
            or_, map(self.memory.origin, tensors_in((arguments, keywords))), Origin.NONE
        )
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return origin
        given = dict(zip((x.name for x in operator._schema.arguments), arguments, strict=False))
        given = {x.name: x.default_value for x in operator._schema.arguments} | given | keywords
        switches = [given[key] for key in ("dropout_p", "train", "training") if key in given]
        return origin if switches and not any(switches) else origin | Origin.CHANCE

    def _follow(self, call: AtenCall, returned: Any, origin: Origin) -> None:
        operator, given = call.operator, tensors_in((call.arguments, call.keywords))
        if not call.results:
            if returned is not None and torch.Tag.data_dependent_output in operator.tags:
                self._guard_number(call, given, returned)
            return
        if call.name != "lift_fresh" and not written_by(operator, call.arguments, call.keywords):
            storages = {id(x.untyped_storage()) for x in given}
            if all(id(x.untyped_storage()) in storages for x in call.results):
                return  # A view, which is read from its strides.
        if call.name in ("set", "resize"):
            return
        self.operators.add(call.name)
        is_whole = all(kind_of(x) != "float" for x in call.results)
        has_operands = bool(given) and call.name not in (*SHAPE_ONLY, "lift_fresh")
        # Rounding decides a table of buckets or positions, so it is taken as PyTorch made it.
        if not has_operands or (is_whole and origin is Origin.NONE):
            values = [self._literal(call, x) for x in call.results]
        else:
            values = self._lowered(call, given)
        for tensor, value in zip(call.results, values, strict=True):
            self.memory.write(tensor, value, origin)

    def _guard_number(self, call: AtenCall, given: list[Any], returned: Any) -> None:
        if call.name == "equal" and given[0].shape == given[1].shape:
            same = elementwise.equal(self.b, *map(self.result, given))
            self.b.guard(elementwise.all_of(self.b, same), returned)
        else:
            self.guard(given)

    def _literal(self, call: AtenCall, tensor: Any) -> Value:
        numbers = numbers_of(tensor)
        if call.name in _UNINITIALISED or not numbers.size:
            return self.b.broadcast(np.zeros((), numbers.dtype), numbers.shape)
        first = numbers.flat[0]
        return self.b.broadcast(
            first if (numbers == first).all() else numbers.copy(), numbers.shape
        )

    def _lowered(self, call: AtenCall, given: list[Any]) -> list[Value]:
        keywords = {
            key: self._read(x)
            for key, x in call.keywords.items()
            if not _is_out(call.operator, key)
        }
        arguments = self._read(call.arguments)
        try:
            found = self._by_rule(call, given, arguments, keywords)
            parts = list(found) if isinstance(found, list | tuple) else [found]
            fitted = [self._fitted(x, y) for x, y in zip(parts, call.results, strict=False)]
        except (NotImplementedError, TypeError, ValueError, IndexError) as error:
            if isinstance(error, InputError):
                raise
            fitted = []  # This form of the call has no rule.
            if torch.Tag.dynamic_output_shape in call.operator.tags:
                self.guard(given)
        if len(fitted) == len(call.results):
            return fitted
        operands = [self.memory.read(x) for x in given]
        return fitted + [call.opaque(operands, k) for k in range(len(fitted), len(call.results))]

    def _read(self, item: Any) -> Any:
        if isinstance(item, tuple | list):
            return [self._read(x) for x in item]
        return self.memory.read(item) if isinstance(item, torch.Tensor) else item

    def _by_rule(self, call: AtenCall, given: list[Any], arguments: Any, keywords: Any) -> Any:
        result = call.results[0]
        is_complex = [x.is_complex() for x in (result, *given)]
        if any(is_complex):
            if call.name == "polar":
                return pointwise.polar(self.b, *arguments)
            only_tensors = all(is_complex) and len(given) == len(arguments)
            if only_tensors and call.name == "mul":
                return pointwise.complex_product(self.b, *arguments)
            if not (only_tensors and call.name in _ON_PARTS):
                raise NotImplementedError
        is_quantised = result.is_floating_point() and result.element_size() == 1
        if call.name not in RULES or is_quantised:
            raise NotImplementedError
        return RULES[call.name](call, *arguments, **keywords)

    def _fitted(self, found: Operand, tensor: Any) -> Value:
        """In the type and shape of the tensor that holds it."""
        b, shape = self.b, layout_of(tensor).shape
        x = elementwise.cast(b, found, tensor.dtype.to_real())
        if x.shape != shape and (x := b.broadcast(x, shape)).shape != shape:
            raise ValueError(f"the shape {x.shape} is not {shape}")
        return x


def _is_out(operator: Any, key: str) -> bool:
    return any(x.name == key and x.is_out for x in operator._schema.arguments)


class _PythonCalls(TorchFunctionMode):
    """Sees the calls that never reach the dispatcher, or that reach it in a worse form."""

    def __init__(self, tracing: Tracing) -> None:
        super().__init__()
        self._tracing = tracing

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracing, keywords = self._tracing, kwargs or {}
        if function is catalogued:  # One of our activations, which runs through NumPy.
            with _disable_current_modes():
                result, (x, activation) = catalogued(*args), args
                value = elementwise.activate(tracing.b, tracing.memory.read(x), activation)
                tracing.memory.write(result, value, tracing.memory.origin(x))
            return result
        if function is torch.nn.functional.one_hot:  # It would branch on the range of its input.
            with _disable_current_modes():
                classes = function(*args, **keywords).shape[-1]
            if args and classes <= _MOST_CLASSES and classes in (*args[1:], *keywords.values()):
                return torch.eye(classes, dtype=torch.int64, device=args[0].device)[args[0]]
        if exported := exported_by(getattr(function, "__name__", ""), args, keywords):
            with _disable_current_modes():
                tracing.guard(exported)
        return function(*args, **keywords)
