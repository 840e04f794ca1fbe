"""How to call a module: from an example, from the other model's inputs, or from what it is."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from netident.display import listed
from netident.errors import InputError
from netident.formats.aten.model import TorchModel
from netident.formats.aten.settings import is_pretrained_kind
from netident.formats.aten.state import unwrapped
from netident.formats.examples import Place, arrays_in, as_numpy, mapped
from netident.formats.live.torch_arrays import type_name
from netident.formats.pretrained.inputs import fixed_arguments, known_ports
from netident.model import FreeAxis, InputPort, Op
from netident.model.program import kind_of
from netident.scope import Scope

_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


def open_module(
    module: Any,
    *,
    example: Any = None,
    like: Sequence[InputPort] = (),
    name: str | None = None,
    scope: Sequence[Scope] = (),
) -> TorchModel:
    """A module as a whole model.

    Args:
        like: The other model's inputs, which serve where there is no example.
    """
    module = unwrapped(module)
    name = name or type(module).__name__
    known = known_ports(module) if is_pretrained_kind(module) else {}
    signature = _ForwardParameters(module, name)

    def model_with(call: Any) -> TorchModel:
        if is_pretrained_kind(module) and isinstance(call, dict):
            return TorchModel(module, fixed_arguments(module) | call, name=name, scope=scope)
        # Hooks and exported modules tell a keyword from a position.
        in_order = not isinstance(example, Mapping) or not example.keys() <= set(signature.names)
        in_order = in_order and list(call) == signature.names[: len(call)]
        return TorchModel(module, call, in_order=in_order, name=name, scope=scope)

    if example is None:
        call = _without_example(signature, known, like)
        return model_with(mapped(lambda place, x: signature.port(place, x), call))
    given = signature.arranged(example)
    if not (isinstance(example, Mapping) or known):
        signature.pair_in_order(list(arrays_in(given)), [port.name for port in like])
    arrays = {signature.name_at(place): as_numpy(x) for place, x in arrays_in(given).items()}
    ports = {key: _port_for(key, x, known.get(key)) for key, x in arrays.items()}

    def model_of(ports: Mapping[str, InputPort]) -> TorchModel:
        def port(place: Place, _: Any) -> InputPort:
            return signature.port(place, ports[signature.name_at(place)])

        return model_with(mapped(port, given))

    if ports.keys() <= known.keys():
        return model_of(ports)
    model = model_of(ports)
    ports = _with_ranges(model, ports, arrays)
    return model.with_call_of(model_of(_with_free_axes(model.run, ports, arrays, known)))


class _ForwardParameters:
    """The parameters of a module's `forward`."""

    def __init__(self, module: Any, name: str) -> None:
        self.module, self.name = module, name
        self._borrowed: dict[Place, str] = {}
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except (TypeError, ValueError):  # TorchScript has none.
            parameters = []
        named = [x for x in parameters if x.kind in _BY_KEYWORD]
        self.names = [x.name for x in named]
        self.required = [x.name for x in named if x.default is x.empty]
        self._is_open = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self._is_positional = not parameters or any(
            x.kind in (x.VAR_POSITIONAL, x.POSITIONAL_ONLY) for x in parameters
        )
        weights = (x for x in module.parameters() if x.is_floating_point() and x.element_size() > 1)
        self._real = next((type_name(x.dtype) for x in weights), None)

    def arranged(self, example: Any) -> Any:
        """By keyword wherever possible, and otherwise as a tuple."""
        if isinstance(example, Mapping):
            if example.keys() <= set(self.names) or (self._is_open and not self._misfits(example)):
                return dict(example)
            if len(example) > 1 and (len(self.required) > 1 or is_pretrained_kind(self.module)):
                raise InputError(
                    f"The example has {listed([*map(str, example)])}, but {self.name} takes "
                    f"{listed(self.names)}. Give a tuple, to pass them in order."
                )
            # One input under another name, or a module that takes the dictionary itself.
            example = tuple(example.values()) if len(example) == 1 else (example,)
        elif not isinstance(example, tuple) or hasattr(example, "_fields"):
            example = (example,)
        if self._is_positional or len(example) > len(self.names):
            return example
        return dict(zip(self.names, example, strict=False))

    def _misfits(self, example: Mapping[str, Any]) -> bool:
        """transformers' models take any keyword, and would ignore a misspelt input."""
        unknown = {place[0] for place in arrays_in(example)} - set(self.names)
        is_ignored = bool(unknown) and is_pretrained_kind(self.module)
        return is_ignored or not set(self.required) <= example.keys()

    def pair_in_order(self, places: Sequence[Place], theirs: Sequence[str]) -> None:
        """A tuple reaches both models in its own order, whatever their names for its items."""
        own = [*map(self.name_at, places)]
        if len(own) == len(theirs) and any(
            x != y and x in theirs for x, y in zip(own, theirs, strict=True)
        ):
            self._borrowed = dict(zip(places, theirs, strict=True))

    def name_at(self, place: Place) -> str:
        if place in self._borrowed:
            return self._borrowed[place]
        first = place[0] if isinstance(place[0], str) else f"input_{place[0]}"
        return ".".join(map(str, (first, *place[1:])))

    def port(self, place: Place, port: InputPort) -> InputPort:
        """Under the module's own name for it, and with real numbers in the module's own type."""
        is_real = "float" in port.dtype
        dtype = (self._real or port.dtype) if is_real else port.dtype
        return replace(port, name=self.name_at(place), dtype=dtype)


def _without_example(
    signature: _ForwardParameters, known: Mapping[str, InputPort], like: Sequence[InputPort]
) -> Any:
    theirs = {port.name: port for port in like}
    if known:
        taken = {key: port for key, port in theirs.items() if key in signature.names}
        # A mask that the other model lacks stays an input, so that the verdict names it.
        return {key: _sized_like(known.get(key) or taken[key], like) for key in (*known, *taken)}
    if theirs and theirs.keys() <= set(signature.names):
        return theirs
    if like:
        return signature.arranged(tuple(like))
    first = next((x for x in signature.module.modules() if [*x.parameters(recurse=False)]), None)
    if isinstance(first, torch.nn.Linear) and len(signature.required) == 1:
        return signature.arranged(InputPort("", (FreeAxis("batch"), first.in_features), "float32"))
    raise InputError(
        f"Nothing says what inputs {signature.name} takes. Give one as example=, or on the "
        "command line as --example FILE."
    )


def _sized_like(port: InputPort, like: Sequence[InputPort]) -> InputPort:
    """A configuration only suggests a size of image. An export has settled on one."""
    for other in like if port.name == "pixel_values" else ():
        is_fixed = all(isinstance(size, int) for size in other.shape[2:])
        if is_fixed and len(other.shape) == len(port.shape) and other.shape[1] == port.shape[1]:
            return replace(port, shape=(*port.shape[:2], *other.shape[2:]))
    return port


def _port_for(name: str, array: np.ndarray, known: InputPort | None) -> InputPort:
    if known is None or len(known.shape) != array.ndim:
        return InputPort(name, array.shape, array.dtype.name)
    shape = tuple(
        replace(axis, usual=size) if isinstance(axis, FreeAxis) else size
        for axis, size in zip(known.shape, array.shape, strict=True)
    )
    return replace(known, shape=shape)


def _with_ranges(
    model: TorchModel, ports: Mapping[str, InputPort], arrays: Mapping[str, np.ndarray]
) -> dict[str, InputPort]:
    """Whole numbers that index no table would count as a mask, though they be pixels or steps."""
    program = model.lower(arrays)
    indices = set(program.ancestors(x.operands[1] for x in program.nodes if x.op is Op.LOOKUP))

    def ranged(port: InputPort, array: np.ndarray) -> InputPort:
        is_index = program.inputs[port.name] in indices
        if kind_of(array.dtype) != "int" or port.values or is_index or np.isin(array, (0, 1)).all():
            return port
        if array.itemsize == 1:
            return replace(port, values=(np.iinfo(array.dtype).min, np.iinfo(array.dtype).max))
        return replace(port, values=(min(0, int(array.min())), max(1, int(array.max()))))

    return {name: ranged(port, arrays[name]) for name, port in ports.items()}


def _with_free_axes(
    run: Callable[[Mapping[str, np.ndarray]], Any],
    ports: Mapping[str, InputPort],
    arrays: Mapping[str, np.ndarray],
    known: Mapping[str, InputPort],
) -> dict[str, InputPort]:
    """Try the axes that could be a batch or a sequence at another size. Images keep theirs."""
    free = {name: list(port.shape) for name, port in ports.items()}
    groups: dict[tuple[str, int], list[tuple[str, int]]] = {}
    for name, array in arrays.items():
        is_sequence = array.ndim == 3 or (array.ndim == 2 and kind_of(array.dtype) != "float")
        for axis, size in enumerate(array.shape[: None if is_sequence else 1]):
            groups.setdefault(("length" if axis else "batch", size), []).append((name, axis))

    def takes(axes: list[tuple[str, int]], size: int) -> bool:
        resized = dict(arrays)
        for name, axis in axes:
            resized[name] = resized[name].take(np.arange(size), axis, mode="wrap")
        try:
            run(resized)
        except InputError:
            return False
        return True

    for (role, size), axes in groups.items():
        # Equal sizes may be chance, as with a sequence that is as long as it is wide.
        by_position = [[x for x in axes if x[1] == k] for k in sorted({k for _, k in axes})]
        options = [axes, *by_position] if len(by_position) > 1 else [axes]
        found = next((x for x in options if takes(x, size - 1 if size > 2 else size + 1)), [])
        most = [getattr(free[name][axis], "most", None) for name, axis in found if name in known]
        for name, axis in found:
            free[name][axis] = FreeAxis(
                f"{role} {size}", size, min(filter(None, most), default=None)
            )
    return {name: replace(port, shape=tuple(free[name])) for name, port in ports.items()}
