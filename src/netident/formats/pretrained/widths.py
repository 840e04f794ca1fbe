"""Which widths a configuration can state, found by building the model on the meta device."""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import torch

from netident.formats.checkpoint.layers import Shapes
from netident.formats.pretrained.loading import confined

Key: TypeAlias = tuple[str | int, ...]
"""The way to a number through nested configurations and lists."""

_MAY_BE_A_WIDTH = re.compile(r"inner|intermediate|hidden|ffn|dim|heads")
"""A key that is None may stand for a default width, as GPT-2's `n_inner` does."""


class ConfiguredWidths:
    """
    Attributes:
        shapes: Of the module's tensors as it is.
    """

    def __init__(self, module: Any) -> None:
        self._kind, self._config = type(module), module.config
        self._settings: dict[str, Any] = module.config.to_dict()
        self.shapes = _shapes_of(module)

    def keys_for(self, sizes: Iterable[int]) -> dict[Key, tuple[int, set[tuple[str, int]]]]:
        """The numbers that may set these sizes: each one's value, and the axes that it changes."""
        sizes, found = sorted(set(sizes)), dict[Key, tuple[int, set[tuple[str, int]]]]()
        if self.shapes_with({}) != self.shapes:
            return {}
        for key, value in _numbers(self._settings, ()):
            if value is None:
                fitting = (n for n in sizes if self.shapes_with({key: n}) == self.shapes)
                value = next(fitting, 0)
            if value < 2 or not any(value % n == 0 or n % value == 0 for n in sizes):
                continue
            others = (self.shapes_with({key: n}) for n in (2 * value, value // 2, value - 1))
            probed = next(filter(None, others), None)
            if probed and probed.keys() == self.shapes.keys():
                axes = {
                    (name, axis)
                    for name, shape in probed.items()
                    for axis, (old, new) in enumerate(zip(self.shapes[name], shape, strict=False))
                    if old != new
                }
                found |= {key: (value, axes)} if axes else {}
        return found

    def shapes_with(self, changes: Mapping[Key, int]) -> Shapes | None:
        """None if the architecture refuses these numbers."""
        try:
            with confined(), torch.device("meta"):
                return _shapes_of(self._kind(self.config_with(changes)))
        except Exception:  # Each architecture validates its configuration in its own way.
            return None

    def config_with(self, changes: Mapping[Key, int]) -> Any:
        config = type(self._config).from_dict(self.changed(self._settings, changes))
        config._attn_implementation = self._config._attn_implementation
        return config

    def rebuilt(self, module: Any, changes: Mapping[Key, int]) -> Any:
        """The architecture with these numbers, holding the tensors of a module that fit it."""
        with confined(), torch.device("meta"):
            result = self._kind(self.config_with(changes))
        for new, old in zip(result.modules(), module.modules(), strict=True):
            new._parameters.update(old._parameters)
            new._buffers.update(old._buffers)
            vars(new).update({k: x for k, x in vars(old).items() if isinstance(x, torch.Tensor)})
        if hasattr(module, "generation_config"):
            result.generation_config = module.generation_config
        return result.eval()

    def update(self, config: Any, changes: Mapping[Key, int]) -> None:
        """Change a configuration in place, since each part of its module refers to it."""

        def assign(own: Any, old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
            for key, value in new.items():
                if value != old.get(key):
                    if hasattr(inner := getattr(own, key, None), "to_dict"):
                        assign(inner, old[key], value)
                    else:
                        setattr(own, key, value)

        assign(config, self._settings, self.changed(self._settings, changes))

    def changed(self, stored: Mapping[str, Any], changes: Mapping[Key, int]) -> dict[str, Any]:
        """A configuration as a file holds it, which may leave out defaults, with these numbers."""
        result = copy.deepcopy(dict(stored))
        for key, value in changes.items():
            own: Any = result
            full: Any = self._settings
            for step in key[:-1]:
                if isinstance(own, dict) and own.get(step) is None:
                    own[step] = copy.deepcopy(full[step])
                if isinstance(own[step], tuple):
                    own[step] = list(own[step])
                own, full = own[step], full[step]
            own[key[-1]] = value
            if key[-1] == "num_attention_heads" and (size := _head_size(full)):
                own["head_dim"] = own.get("head_dim") or size
        return result


def _head_size(settings: Mapping[str, Any]) -> int | None:
    """transformers derives it from the number of heads, unless the configuration states it."""
    if settings.get("head_dim") or not isinstance(settings.get("hidden_size"), int):
        return settings.get("head_dim")
    return settings["hidden_size"] // settings["num_attention_heads"]


def _numbers(settings: Any, key: Key) -> Iterator[tuple[Key, int | None]]:
    if isinstance(settings, Mapping | list | tuple):
        for step, item in (
            settings.items() if isinstance(settings, Mapping) else enumerate(settings)
        ):
            if not str(step).endswith(("_id", "_ids", "label2id", "id2label", "_tokens")):
                yield from _numbers(item, (*key, step))
    elif type(settings) is int or (settings is None and _MAY_BE_A_WIDTH.search(str(key[-1]))):
        yield key, settings


def _shapes_of(module: Any) -> Shapes:
    saved = module.state_dict(keep_vars=True)
    return {name: tuple(x.shape) for name, x in saved.items() if isinstance(x, torch.Tensor)}
