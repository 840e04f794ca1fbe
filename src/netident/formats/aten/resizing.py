"""The attributes of a module that state sizes, after channels are taken out of its tensors."""

from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from itertools import combinations
from typing import Any, NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils import parametrize, prune

from netident.formats.aten.editing import edited_module
from netident.formats.aten.state import named_parts, unwrapped

_MOST_ATTRIBUTES = 3
"""That one cut changes, beside those of torch's own layers: as a head count and two widths."""


class Attribute(NamedTuple):
    """A whole number on a part of a module."""

    part: str
    name: str


def _masks(module: Any) -> Iterator[tuple[Any, str]]:
    for part in module.modules():
        for hook in part._forward_pre_hooks.values():
            if isinstance(hook, prune.BasePruningMethod):
                yield part, hook._tensor_name
        for name, steps in (
            part.parametrizations.items() if parametrize.is_parametrized(part) else ()
        ):
            if all(type(step).__module__.startswith("torch.ao.pruning") for step in steps):
                yield part, name


def with_masks_applied(module: Any) -> Any:
    """A copy in which pruning is permanent, or the module itself if it has no masks."""
    if next(_masks(module), None) is None:
        return module
    result = edited_module(module, {})
    for part, name in list(_masks(result)):
        if not parametrize.is_parametrized(part, name):
            prune.remove(part, name)
            continue
        # A copy shares its generated class with the original, and removing changes that class.
        kind = type(part)
        part.__class__ = type(kind.__name__, kind.__bases__, dict(vars(kind)))
        parametrize.remove_parametrizations(part, name)
    return result


def update_layers(module: Any, groups: Mapping[str, int]) -> None:
    """Make torch's own layers state the sizes that their tensors now have.

    Args:
        groups: For each convolution, by name, how many groups it has now.
    """
    for name, part in named_parts(unwrapped(module)):
        stored = dict((*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)))
        shape = next((stored[x].shape for x in ("weight", "running_mean") if x in stored), None)
        if isinstance(part, nn.RNNBase) and "weight_ih_l0" in stored:
            part.input_size = stored["weight_ih_l0"].shape[1]
        if not shape:
            continue
        if isinstance(part, nn.Linear):
            part.out_features, part.in_features = shape
        elif isinstance(part, _ConvNd):
            part.groups = groups.get(name, part.groups)
            sizes = shape[1] * part.groups, shape[0]
            part.in_channels, part.out_channels = sizes[:: -1 if part.transposed else 1]
        elif isinstance(part, _NormBase):
            part.num_features = shape[0]
        elif isinstance(part, nn.GroupNorm):
            part.num_groups = max(1, part.num_groups * shape[0] // part.num_channels)
            part.num_channels = shape[0]
        elif isinstance(part, nn.PReLU):
            part.num_parameters = shape[0]
        elif isinstance(part, nn.Embedding | nn.EmbeddingBag):
            part.embedding_dim = shape[1]
        elif type(part).__name__ == "Conv1D" and hasattr(part, "nf"):  # GPT-2's dense layer.
            part.nx, part.nf = shape


def likely_attributes(
    module: Any, tensors: Iterable[str], size: int
) -> Iterator[tuple[Attribute, ...]]:
    """Sets of attributes that may count a group of channels, the likeliest first.

    They are the multiples of its size on the user's own modules around these tensors. Counts of
    heads come first, since they should be right even where nothing reads them. After that the
    smallest sets do, so that no number changes that is a multiple only by chance.
    """
    parts, found = dict(named_parts(unwrapped(module))), {}
    for tensor in tensors:
        path = tensor.split(".")[:-1]
        for name in (".".join(path[:depth]) for depth in range(len(path), -1, -1)):
            if name in parts and not type(parts[name]).__module__.startswith("torch.nn."):
                for key, value in vars(parts[name]).items():
                    if type(value) is int and value > 0 and not value % size:
                        found[Attribute(name, key)] = value
    heads = tuple(x for x, n in found.items() if n == size and x.name.endswith(("heads", "head")))
    others = [x for x in found if x not in heads and x.name not in ("nx", "nf")]
    for number in range(_MOST_ATTRIBUTES + 1):
        for chosen in combinations(others, number):
            yield from dict.fromkeys([heads + chosen, chosen])


def scale_attributes(module: Any, attributes: Iterable[Attribute], share: Fraction) -> None:
    parts = dict(named_parts(unwrapped(module)))
    for part, name in attributes:
        setattr(parts[part], name, int(getattr(parts[part], name) * share))
