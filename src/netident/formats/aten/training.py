"""The path that a module's own code takes in training, which may connect its layers otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from netident.formats.aten.editing import edited_module
from netident.formats.aten.model import TorchModel
from netident.model import Tensors

_LIBRARIES = "torch", "transformers"
"""Their layers differ in training by noise and statistics, which treat all channels alike."""
_DRAWS = {"rand", "rand_like", "randn", "randn_like", "normal_", "uniform_", "bernoulli_"}
_DRAWN = 0.75
"""Stands for every draw. It is not zero, and keeps what `rand > p` or `rand < 1 - p` may drop."""
_SWITCHES = {
    functional.batch_norm: "training",
    functional.rrelu: "training",
    functional.scaled_dot_product_attention: "dropout_p",
}
"""Each turns on noise or the statistics of a batch."""


def in_training(model: TorchModel) -> TorchModel | None:
    """A copy whose own code sees `self.training` set. None if it has no code of its own."""
    if not _own_parts(model.module):
        return None
    # Code for training may update what it likes, so it never gets the user's module.
    return model.with_module(edited_module(model.module, {}), model.name, _TrainingModel)


def _own_parts(module: Any) -> list[Any]:
    def is_own(part: Any) -> bool:
        homes = [x.__module__ for x in type(part).__mro__ if issubclass(x, torch.nn.Module)]
        if isinstance(part, torch.jit.ScriptModule):
            homes = [part._c._type().qualified_name().removeprefix("__torch__.")]
        is_foreign = all(home.partition(".")[0] in _LIBRARIES for home in homes)
        return not (is_foreign or isinstance(part, _NormBase))

    return list(filter(is_own, module.modules()))


class _TrainingModel(TorchModel):
    @contextmanager
    def _calling(self, inputs: Tensors, changed: dict[str, Any] | None = None) -> Iterator[None]:
        with super()._calling(inputs, changed), _WithoutChance():
            for part in _own_parts(self.module):
                part.training = True
            yield


class _WithoutChance(TorchFunctionMode):
    """Independent draws allow any order of the channels, and so does one number in their place."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, keywords = getattr(function, "__name__", ""), dict(kwargs or {})
        if "dropout" in name and args:
            return args[0]
        has_no_statistics = function is functional.batch_norm and args[1] is None
        if (switch := _SWITCHES.get(function)) in keywords and not has_no_statistics:
            keywords[switch] = type(keywords[switch])()
        if name in _DRAWS and name.endswith("_"):
            return args[0].copy_(torch.full_like(args[0], _DRAWN))
        result = function(*args, **keywords)
        return torch.full_like(result, _DRAWN) if name in _DRAWS else result
