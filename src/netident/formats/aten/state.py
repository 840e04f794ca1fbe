"""Calling a user's module in evaluation mode, and leaving it as it was."""

import inspect
import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

_CONTAINERS = dict, OrderedDict, list
_ONLY_WARNS = "warn_if_padding_and_no_attention_mask"
"""A method of transformers' models that branches on the tokens, to no effect but a message."""


def unwrapped(module: Any) -> Any:
    """Without the wrappers that only compile a module or spread it over devices."""
    spreaders = torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel
    while "_orig_mod" in module._modules or isinstance(module, spreaders):
        module = module._modules["module" if isinstance(module, spreaders) else "_orig_mod"]
    return module


def named_parts(module: Any) -> list[tuple[str, Any]]:
    return [(own_name(name), part) for name, part in module.named_modules()]


def own_name(name: str) -> str:
    return ".".join(word for word in name.split(".") if word != "_orig_mod")


@contextmanager
def evaluating(module: Any, changed: dict[str, Any] | None = None) -> Iterator[None]:
    """Eager evaluation mode. Whatever the module then assigns to its attributes is undone.

    `eval()` is not called, since some modules merge their weights there.

    Args:
        changed: Gets the earlier value of each such attribute, under its name.
    """

    changed = {} if changed is None else changed
    with ExitStack() as undo:
        for name, part in named_parts(module):
            if isinstance(part, torch.jit.ScriptModule):
                undo.callback(setattr, part, "training", getattr(part, "training", False))
            else:
                own = vars(part)
                contents = {key: x.copy() for key, x in own.items() if type(x) in _CONTAINERS}
                undo.callback(
                    _restore, part, dict(own), contents, f"{name}." if name else "", changed
                )
                if hasattr(type(part), _ONLY_WARNS):
                    own[_ONLY_WARNS] = lambda *_: None
            part.training = False
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled, and the import is slow.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        # The fused encoder layer leaves zeros at padded positions, unlike the layer as written.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.jit.optimized_execution(False))
        undo.enter_context(torch.no_grad())
        yield


def _restore(
    part: Any,
    before: dict[str, Any],
    contents: dict[str, Any],
    prefix: str,
    changed: dict[str, Any],
) -> None:
    """Put back a module's attributes, and what its lists and dictionaries held."""

    def put_back(now: dict[str, Any], earlier: dict[str, Any], path: str) -> None:
        for key, new in now.items():
            if new is not (old := earlier.get(key)) and _is_state(f"{path}{key}", new, old):
                changed[f"{path}{key}"] = old
        now.clear()
        now.update(earlier)

    put_back(vars(part), before, prefix)
    for key, earlier in contents.items():
        if isinstance(earlier, list):
            if [*map(id, earlier)] != [*map(id, before[key])]:
                changed[f"{prefix}{key}"], before[key][:] = earlier, earlier
        elif earlier or before[key]:
            put_back(before[key], earlier, prefix if key == "_buffers" else f"{prefix}{key}.")


def _is_state(name: str, new: Any, old: Any) -> bool:
    is_plain = type(new) is type(old) and isinstance(new, int | float | str | torch.Size)
    is_ours = name.rpartition(".")[2] in ("training", _ONLY_WARNS) or "_hooks" in name
    return not (is_ours or isinstance(new, torch.dtype | torch.device) or (is_plain and new == old))


@contextmanager
def followed(module: Any, running: list[str]) -> Iterator[None]:
    """Keep the names of the running modules in a list, and take fused layers apart."""

    def enter(name: str, *_: Any) -> None:
        running.append(name)

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as undo:
        for name, part in named_parts(module):
            if isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
                continue
            undo.enter_context(part.register_forward_pre_hook(partial(enter, name), prepend=True))
            undo.enter_context(part.register_forward_hook(leave, always_call=True))
            if _is_bank_of_experts(part):
                part.forward = partial(_every_expert, part)
                undo.callback(delattr, part, "forward")
        if any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
            for backend in (torch.backends.mkldnn, torch.backends.cudnn):
                undo.callback(setattr, backend, "enabled", backend.enabled)
                backend.enabled = False
        yield


def _is_bank_of_experts(part: Any) -> bool:
    """Whether transformers vouches that this sums each token's chosen experts, with weights."""
    home = getattr(type(part).forward, "__globals__", {}).get("__name__")
    return home == "transformers.integrations.moe" and "forward" not in vars(part)


def _every_expert(part: Any, *arguments: Any, **keywords: Any) -> Any:
    """Send each token to all experts, with weight zero for those not chosen.

    The routing is then arithmetic and not control flow, so one run covers every expert.
    """
    forward = inspect.unwrap(type(part).forward)
    _, tokens, chosen, weights = inspect.signature(forward).bind(part, *arguments, **keywords).args
    shares = weights.new_zeros(len(weights), part.num_experts).scatter_add(1, chosen, weights)
    everyone = torch.arange(part.num_experts, device=chosen.device).expand(shares.shape)
    return forward(part, tokens, everyone, shares)
