"""A torch module behind the protocol of whole models."""

import copy
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from netident.errors import InputError
from netident.formats.aten.memory import (
    Memory,
    StoredMemory,
    StoredTensors,
    UntraceableError,
    numbers_of,
)
from netident.formats.aten.settings import is_pretrained_kind, settings_of, thresholds_of
from netident.formats.aten.state import evaluating, followed, named_parts, own_name, unwrapped
from netident.formats.aten.tracing import Tracing
from netident.formats.examples import arrays_in, mapped
from netident.formats.live.torch_arrays import as_tensor, torch_type
from netident.formats.live.torch_batches import SIZES, OwnCode, call_name
from netident.model import (
    AS_GOOD_AS_INFINITE,
    Builder,
    InputPort,
    Program,
    Tensors,
    Weight,
    interpret,
)
from netident.model.program import kind_of
from netident.network.arithmetic import is_coarse
from netident.network.storage import PRECISIONS
from netident.scope import Scope

_ALWAYS_CHECKED = 1 << 22
"""Weights. Beyond them a check costs a noticeable part of the comparison, and so a program is
checked only if it has operators that no earlier one had."""
_DEEPEST_OUTPUT = 8
"""Objects can refer to each other in a cycle."""
_UNSEEN_IN_SCRIPTS = r"prim::(tolist|fork|SetAttr|CallMethod)|aten::(str|tensor_split)\(|\^\w+\("
_REORDERED = 16
"""Units of rounding between two runs, since a GPU may add in another order each time."""


class TorchModel:
    """A module, and how to call it.

    Args:
        call: The arguments, as a tuple or by keyword, with an `InputPort` for each tensor.
        in_order: Pass the arguments by position, and use their keywords only as names.
        scope: What loading the module left out.

    Attributes:
        surroundings: Makes a context that each call runs in.
    """

    def __init__(
        self,
        module: Any,
        call: Any,
        *,
        in_order: bool = False,
        name: str | None = None,
        scope: Sequence[Scope] = (),
    ) -> None:
        self.module, self.name = module, name or type(module).__name__
        self.inputs: list[InputPort] = list(arrays_in(call).values())
        self._call, self._in_order, self._scope = call, in_order, tuple(scope)
        registered = dict((*module.named_parameters(), *module.named_buffers()))
        if any(x.is_meta or torch.nn.parameter.is_lazy(x) for x in registered.values()):
            raise InputError(
                f"{self.name} has no weights yet: they are lazy, or on the meta device."
            )
        self._device = next((x.device for x in registered.values()), "cpu")
        self._stored = StoredTensors({own_name(name): x for name, x in registered.items()})
        self._checked: set[str] = set()
        self._state: set[str] = set()
        self._is_vetted = False
        self._first: tuple[object, Program] | None = None
        self.surroundings: Callable[[], AbstractContextManager[Any]] = nullcontext

    def with_module(
        self, module: Any, name: str, kind: "type[TorchModel] | None" = None
    ) -> "TorchModel":
        """An edited copy of the module, called in the same way."""
        build = kind or TorchModel
        model = build(unwrapped(module), self._call, in_order=self._in_order, name=name)
        model.surroundings = self.surroundings
        model._is_vetted, model._checked = self._is_vetted, set(self._checked)
        return model

    def with_call_of(self, other: "TorchModel") -> "TorchModel":
        """With other sizes and ranges for the same inputs. What was traced is not traced again."""
        model = copy.copy(self)
        model.inputs, model._call = other.inputs, other._call
        return model

    @property
    def stored(self) -> Sequence[StoredMemory]:
        return self._stored.all

    @property
    def weights(self) -> list[Weight]:
        # transformers keeps a spare copy of the rotary frequencies, which `settings` determine.
        real = (stored.weight for stored in self._stored.all if stored.is_real)
        return [weight for weight in real if not weight.name.endswith("original_inv_freq")]

    @cached_property
    def settings(self) -> Mapping[str, object]:
        return settings_of(self.module)

    @cached_property
    def thresholds(self) -> Mapping[str, int]:
        return thresholds_of(self.settings)

    @property
    def scope(self) -> tuple[Scope, ...]:
        """It grows when the module is seen to keep state."""
        later = tuple(f"later values of {name}" for name in sorted(self._state))
        return self._scope + ((Scope(self.name, "its next call", later),) if later else ())

    def run(self, inputs: Tensors) -> Tensors:
        if not self._is_vetted:  # Only tracing can stop a module before it overwrites its tensors.
            self.lower(inputs)
        return self._run(inputs)

    def hinted_batches(self, inputs: Tensors) -> list[int]:
        """The sizes that its code may treat apart. That of transformers treats none so."""
        if is_pretrained_kind(unwrapped(self.module)):
            return []
        code = OwnCode()
        with self._calling(inputs):
            arguments, keywords = self._arguments(inputs)
            with _Watching(code):
                self.module(*arguments, **keywords)
        return code.batch_sizes()

    def lower(self, inputs: Tensors) -> Program:
        """Each step of a verb starts from the same first input, so its program is kept."""
        key = [(k, np.shape(x), np.asarray(x, np.float64).tobytes()) for k, x in inputs.items()]
        if self._first is None:
            self._first = key, self._lower(inputs)
        return self._first[1] if self._first[0] == key else self._lower(inputs)

    def _lower(self, inputs: Tensors) -> Program:
        try:
            known = len(self._stored.all)
            program, outputs, operators = self._trace(inputs)
            if len(self._stored.all) > known:
                self._check_stored(inputs, known)
            size = sum(math.prod(weight.shape) for weight in program.weights)
            is_new = not self._is_vetted or not operators <= self._checked
            self._is_vetted = True
            if is_new or size <= _ALWAYS_CHECKED:
                _check(program, inputs, self._repeated(inputs, outputs) if is_new else outputs)
                self._checked |= operators
        except UntraceableError as error:
            self._is_vetted = True
            return self._as_one_operator(inputs, str(error))
        return program

    def _arguments(self, inputs: Tensors) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def tensor(_: Any, port: InputPort) -> Any:
            return as_tensor(inputs[port.name], torch_type(port.dtype), self._device)

        call = mapped(tensor, self._call)
        if isinstance(call, tuple):
            return call, {}
        return (tuple(call.values()), {}) if self._in_order else ((), call)

    @contextmanager
    def _calling(self, inputs: Tensors, changed: dict[str, Any] | None = None) -> Iterator[None]:
        try:
            with (
                self.surroundings(),
                warnings.catch_warnings(action="ignore"),
                evaluating(self.module, changed),
            ):
                yield
        except UntraceableError:
            raise
        except InputError as error:
            raise InputError(f"{self.name} cannot be compared: {error}") from error
        except Exception as error:
            shapes = ", ".join(f"{x.name} {list(np.shape(inputs[x.name]))}" for x in self.inputs)
            raise InputError(
                f"{self.name} raised {type(error).__name__} on the input {shapes}: {error}"
            ) from error

    def _run(self, inputs: Tensors) -> Tensors:
        with self._calling(inputs):
            arguments, keywords = self._arguments(inputs)
            outputs = _named_outputs(self.module(*arguments, **keywords))
            return {name: numbers_of(tensor).copy() for name, tensor in outputs.items()}

    def _trace(self, inputs: Tensors) -> tuple[Program, Tensors, set[str]]:
        """The program, what the module returned, and the operators that it ran."""
        if any(map(_scripts_unseen, self.module.modules())):
            raise UntraceableError("its TorchScript reads numbers unseen")
        builder, changed = Builder(inputs), dict[str, Any]()
        memory = Memory(builder, self._stored, self._attribute_names())
        tracing = Tracing(builder, memory)
        try:
            with self._calling(inputs, changed), followed(self.module, tracing.modules):
                arguments, keywords = self._arguments(inputs)
                tensors = arrays_in(arguments or keywords).values()
                for port, tensor in zip(self.inputs, tensors, strict=True):
                    tracing.add_input(port.name, tensor)
                outputs = _named_outputs(tracing.run(self.module, arguments, keywords))
                program = builder.finish({name: tracing.result(x) for name, x in outputs.items()})
        except InputError as error:
            if isinstance(error.__cause__, InputError):
                raise
            self._run(inputs)  # If this raises too, the fault lies with the module or the input.
            raise UntraceableError(
                f"following it raised {type(error.__cause__).__name__}"
            ) from error
        self._state.update(name for name, old in changed.items() if memory.may_have_read(old))
        return program, {name: numbers_of(x) for name, x in outputs.items()}, tracing.operators

    def _check_stored(self, inputs: Tensors, known: int) -> None:
        """A tensor that no operator made is taken for a weight. Then each call meets the same."""
        count = len(self._stored.all)
        self._trace(inputs)
        if len(self._stored.all) > count:
            del self._stored.all[known:]
            raise UntraceableError("it makes tensors in another thread or outside PyTorch")

    def _repeated(self, inputs: Tensors, traced: Tensors) -> Tensors:
        """The outputs of a plain run. Random numbers from outside PyTorch show up here."""
        plain = self._run(inputs)
        if not _are_same(plain, traced) and not _are_same(plain, self._run(inputs)):
            raise InputError(
                f"{self.name} cannot be compared: it gives other values on a second run. It may "
                "draw random numbers, or keep state outside the module."
            )
        if plain.keys() != traced.keys() or any(
            x.shape != traced[k].shape for k, x in plain.items()
        ):
            raise UntraceableError("it takes another path when it is followed")
        return plain

    def _attribute_names(self) -> dict[int, str]:
        return {
            id(item): f"{name}.{key}".lstrip(".")
            for name, part in named_parts(self.module)
            for key, item in vars(part).items()
            if isinstance(item, torch.Tensor)
        }

    def _as_one_operator(self, inputs: Tensors, reason: str) -> Program:
        """A module that cannot be followed can still be run. Its weights are operands, so that
        the effect of their rounding can be measured.
        """
        b, names = Builder(inputs), [port.name for port in self.inputs]
        stored = [
            each for each in self._stored.all if each.is_real and not each.tensor.is_complex()
        ]
        operands = [b.input(x.name, np.shape(inputs[x.name]), x.dtype) for x in self.inputs]
        operands += [b.weight(each.weight) for each in stored]

        def output(name: str, *arrays: np.ndarray) -> np.ndarray:
            with ExitStack() as undo:
                for each, array in zip(stored, arrays[len(names) :], strict=True):
                    undo.callback(setattr, each.tensor, "data", each.tensor.data)
                    each.tensor.data = as_tensor(array, each.dtype, each.tensor.device)
                return self._run(dict(zip(names, arrays, strict=False)))[name]

        results = {}
        for name, array in self._repeated(inputs, self._run(inputs)).items():
            label = f"{self.name} as a whole ({name}, object {id(self.module)}), since {reason}"
            function = partial(output, name)
            results[name] = b.opaque(label, function, operands, array.shape, kind_of(array.dtype))
        return b.finish(results)


class _Watching(TorchFunctionMode):
    def __init__(self, code: OwnCode) -> None:
        super().__init__()
        self._code = code

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = call_name(function), function(*args, **(kwargs or {}))
        if args and isinstance(args[0], torch.nn.Parameter):
            return result
        self._code.see_call(name)
        return self._code.watched(name, args[0].shape, result) if name in SIZES and args else result


def _scripts_unseen(part: Any) -> bool:
    """TorchScript branches through the dispatcher, but its calls out of it do not pass Python."""
    if not isinstance(part, torch.jit.ScriptModule) or not part._c._has_method("forward"):
        return False
    return re.search(_UNSEEN_IN_SCRIPTS, str(part.inlined_graph)) is not None


def _named_outputs(result: Any) -> dict[str, Any]:
    """Every number that a module returns, under the keys, fields and positions that lead to it."""

    def found(item: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(item, torch.Tensor | np.ndarray | np.generic | int | float):
            yield name or "output", torch.as_tensor(item)
        elif item is not None and not isinstance(item, torch.dtype | torch.device):
            if isinstance(item, tuple | list) and not hasattr(item, "_asdict"):
                parts: Any = {f"{k}" if name else f"output_{k}": x for k, x in enumerate(item)}
            elif isinstance(item, tuple | Mapping):
                parts = getattr(item, "_asdict", lambda: item)()
            elif hasattr(item, "__dict__") and depth < _DEEPEST_OUTPUT:
                parts = {k: x for k, x in vars(item).items() if not isinstance(x, str)}
            else:
                raise InputError(f"it returns a {type(item).__name__}, which holds no numbers.")
            for key, part in parts.items():
                yield from found(part, f"{name}.{key}" if name else str(key), depth + 1)

    if not (outputs := dict(found(result, "", 0))):
        raise InputError("it returns no tensor.")
    return outputs


def _are_same(first: Tensors, second: Tensors) -> bool:
    def is_same(x: np.ndarray, y: np.ndarray) -> bool:
        precision = PRECISIONS.get(x.dtype.name)
        x, y = (np.nan_to_num(z.astype(np.float64), posinf=0, neginf=0) for z in (x, y))
        allowed = 0 if precision is None else _REORDERED * precision.relative * np.linalg.norm(x)
        return x.shape == y.shape and bool(np.linalg.norm(x - y) <= allowed)

    return first.keys() == second.keys() and all(is_same(x, second[k]) for k, x in first.items())


def _check(program: Program, inputs: Tensors, outputs: Tensors) -> None:
    """Catch code that wrote to a tensor unseen, and rules that do not hold for this call."""
    # A deep model may lose half the digits of its arithmetic.
    allowed = 4 * math.sqrt(program.arithmetic.relative)
    for name, ours in interpret(program, inputs).items():
        theirs = outputs[name].astype(np.float64)
        if kind_of(outputs[name].dtype) != "float" and is_coarse(program.arithmetic):
            continue  # 16-bit rounding reorders close scores.
        real = np.isfinite(theirs) & (np.abs(theirs) < AS_GOOD_AS_INFINITE)
        if not np.linalg.norm(ours[real] - theirs[real]) <= allowed * np.linalg.norm(theirs[real]):
            raise UntraceableError(f"its operators do not account for {name}")
