"""Reading a PyTorch module by calling it on stand-ins for tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import torch

from netident.arrays import DEFAULT_SEED, Floats
from netident.errors import InputError
from netident.formats.live.torch_functions import Functions
from netident.formats.tracing import Signal, Tracer
from netident.network import Network

_BATCH = 3
"""More than one sample, so that mixing them shows."""
_AGREEMENT = 1e-2
"""Loose, because the check is for a wrong path and must pass any rounding."""
_VIEWS = {
    *("view", "reshape", "flatten", "unflatten", "permute", "transpose", "t", "squeeze"),
    *("unsqueeze", "getitem", "split", "chunk", "detach"),
}
_SAME_TENSOR = {
    "contiguous",
    "float",
    "double",
    "dropout",
    "dropout1d",
    "dropout2d",
    "alpha_dropout",
}
_NEXT_STEP = "Pass the part before it, or export the model to ONNX."


def read_module(module: Any, input_shape: Any) -> Network:
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if input_shape is None:
        first = next((x for x in module.modules() if isinstance(x, torch.nn.Linear)), None)
        if first is None:
            raise InputError("Give input_shape, the shape of one sample.")
        input_shape = [first.in_features]
    shapes = input_shape if isinstance(input_shape[0], Sequence) else [input_shape]
    tracer = Tracer([[_BATCH, *shape] for shape in shapes], [[0]] * len(shapes))
    run = _Run(tracer, Functions(tracer))
    with _evaluating(module, run), torch.no_grad():
        try:
            result = module(*(_Symbol(signal, run) for signal in tracer.inputs))
        except InputError:
            raise
        except (ValueError, TypeError, RuntimeError, LookupError, AttributeError) as error:
            raise InputError(
                f"{run.where} cannot be followed on inputs of shape {list(map(tuple, shapes))}: "
                f"{error}. Give input_shape, or export the model to ONNX."
            ) from error
        outputs = _as_list(result)
        if not all(isinstance(output, _Symbol) for output in outputs):
            raise InputError("The module must return tensors that are made from its input.")
        network = tracer.finish([run.unwrap(output) for output in outputs])
        _check_against(module, shapes, network)
    return network


def _as_list(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _check_against(module: Any, shapes: Sequence[Sequence[int]], network: Network) -> None:
    """Python code can tell a symbol from a tensor, and take another path for it."""
    like = next(module.parameters(), torch.zeros(1))
    rng = np.random.default_rng(DEFAULT_SEED)
    inputs = [torch.as_tensor(rng.normal(size=(_BATCH, *shape))).to(like) for shape in shapes]

    def rows(tensors: Sequence[Any]) -> Floats:
        return np.hstack([x.reshape(_BATCH, -1).to("cpu", torch.float64).numpy() for x in tensors])

    ours = network(rows(inputs))
    theirs = rows(_as_list(module(*inputs)))
    allowed = max(_AGREEMENT, 32 * torch.finfo(like.dtype).eps) * max(1, np.abs(ours).max())
    if theirs.shape != ours.shape or np.abs(theirs - ours).max() > allowed:
        raise InputError(
            "The module gives other values on tensors than on netident's symbols. "
            "Export it to ONNX, and load that."
        )


@contextmanager
def _evaluating(module: Any, run: _Run) -> Iterator[None]:
    """Evaluation mode, and hooks that say which module is running. Both are undone afterwards."""

    def enter(name: str, *_: Any) -> None:
        run.modules.append(name)

    def leave(*_: Any) -> None:
        run.modules.pop()

    with ExitStack() as undo:
        for name, part in module.named_modules():
            undo.callback(setattr, part, "training", part.training)
            undo.enter_context(part.register_forward_pre_hook(partial(enter, name)))
            undo.enter_context(part.register_forward_hook(leave))
        module.eval()
        yield


@dataclass
class _Run:
    tracer: Tracer
    functions: Functions
    modules: list[str] = field(default_factory=lambda: [""])

    @property
    def where(self) -> str:
        return f'The module "{self.modules[-1]}"' if self.modules[-1] else "The model"

    def unwrap(self, item: Any) -> Any:
        if isinstance(item, _Symbol):
            if item.seen != len(item.writes):
                raise InputError("a tensor is changed in place while a view of it is still in use.")
            return item.signal
        if isinstance(item, torch.Tensor):
            item = item.detach().cpu()
            if item.dtype == torch.bfloat16:
                return self.tracer.stored(item.float().numpy().astype(ml_dtypes.bfloat16))
            return self.tracer.stored(item.numpy())
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self.unwrap, item))
        return item

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        in_place = keywords.pop("inplace", False) or name.endswith("_")
        name, first = name.removesuffix("_"), arguments[0] if arguments else None
        self.functions.name = self.modules[-1]
        try:
            if (function := self.functions.find(name)) is None:
                raise InputError("it is neither affine nor an activation that netident knows.")
            if in_place and not isinstance(first, _Symbol):
                raise InputError("it writes computed values into a constant tensor.")
            options = {key: self.unwrap(value) for key, value in keywords.items()}
            result = function(*self.unwrap(arguments), **options)
        except InputError as error:
            raise InputError(
                f"{self.where} calls {name}, which cannot be represented: {error} {_NEXT_STEP}"
            ) from error
        if isinstance(first, _Symbol) and name in _SAME_TENSOR:
            return first
        if isinstance(first, _Symbol) and in_place:
            first.writes.append(name)
            first.signal, first.seen = result, len(first.writes)
            return first
        writes = first.writes if isinstance(first, _Symbol) and name in _VIEWS else None
        if isinstance(result, list):
            return tuple(_Symbol(part, self, writes) for part in result)
        return _Symbol(result, self, writes)


def _operator(name: str, *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Symbol, *others: Any) -> Any:
        return self.run.call(name, *((*others, self) if reflected else (self, *others)))

    return method


class _Symbol:
    """Stands in for a tensor. Views of one tensor share the list of writes made to it."""

    def __init__(self, signal: Signal, run: _Run, writes: list[str] | None = None) -> None:
        self.signal, self.run = signal, run
        self.writes = [] if writes is None else writes
        self.seen = len(self.writes)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        given = (*arguments, *keywords.values())
        flat = [x for item in given for x in (item if isinstance(item, list | tuple) else [item])]
        run = next(item.run for item in flat if isinstance(item, _Symbol))
        return run.call(
            function.__name__.removeprefix("__").removesuffix("__"), *arguments, **keywords
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name == "T":
            return self.run.call("t", self)
        return partial(self.run.call, name, self)

    @property
    def shape(self) -> Any:
        return torch.Size(self.signal.shape)

    @property
    def ndim(self) -> int:
        return self.signal.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.signal.shape[0]

    def __bool__(self) -> bool:
        raise InputError(f"{self.run.where} branches on a computed value. {_NEXT_STEP}")

    __add__, __radd__, __iadd__ = _operator("add"), _operator("add"), _operator("add_")
    __sub__, __rsub__, __isub__ = (
        _operator("sub"),
        _operator("sub", reflected=True),
        _operator("sub_"),
    )
    __mul__, __rmul__, __imul__ = _operator("mul"), _operator("mul"), _operator("mul_")
    __truediv__, __itruediv__ = _operator("div"), _operator("div_")
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __neg__, __abs__, __getitem__ = _operator("neg"), _operator("abs"), _operator("getitem")
    # Left alone, these would compare identities, and a mask would silently be one truth value.
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__
