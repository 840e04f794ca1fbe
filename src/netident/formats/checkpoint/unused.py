"""Tensors beside dense layers that would change what those compute, and that we do not read."""

import math
import re
from bisect import bisect_left
from collections.abc import Sequence, Set
from itertools import pairwise

from netident.display import listed
from netident.formats.checkpoint.layers import DenseTensors, Shapes, common_module, find_layers

_ATTENTION = re.compile(r"attn|attention", re.IGNORECASE)
_ADAPTER = re.compile(r"lora|adapter|ia3", re.IGNORECASE)
_SLOPE = re.compile(r"(weight|alpha|slope|beta)(:\d+)?$|prelu|act", re.IGNORECASE)
_REPARAMETRISED = re.compile(r"weight_[guv]$|parametrizations\.")


def advice_on(names: Sequence[str]) -> str:
    """How to get a file without these tensors, where their names tell."""
    if any(map(_REPARAMETRISED.search, names)):
        return " Remove the weight norm, spectral norm or parametrization before saving"
    if any(map(_ADAPTER.search, names)):
        return " Merge the adapter into the weights before saving"
    if any(name.endswith(".running_var") for name in names):
        return " Say where each BatchNorm goes, as in --layers fc1+bn1,fc2"
    return ""


class UnusedTensors:
    """Each check gives the reason to refuse, or None."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes, self._names = shapes, sorted(shapes)
        self._dense = {name for layer in find_layers(shapes).values() for name in layer.tensors}

    def in_chain(self, layers: Sequence[DenseTensors], steps: Set[str] = frozenset()) -> str | None:
        """Whether anything belongs to one of these layers, or seems to act between two of them.

        Args:
            steps: The tensors that are read besides those of the layers.
        """
        used = {*steps, *(name for layer in layers for name in layer.tensors)}
        for layer in layers:
            if names := [name for name in self._of_layer(layer) if name not in used]:
                return _reason(f"{layer.name} also holds {listed(names, 3)}", names)
        for first, second in pairwise(layers):
            if names := [name for name in self._between(first, second) if name not in used]:
                return _reason(f"{listed(names, 3)} may act between its layers", names)
        return None

    def in_block(self, prefix: str, layers: Sequence[DenseTensors]) -> str | None:
        """Whether the module at `prefix` holds more than these layers.

        BERT and others keep them in one module with the attention and the norms around them.
        """
        used = {name for layer in layers for name in layer.tensors}
        names = [name for name in self.under(prefix) if name not in used] if prefix else []
        rest = [name for name in names if not _ATTENTION.search(name.removeprefix(prefix))]
        if len(rest) < len(names):
            stream = layers[0].sizes(self._shapes)[:1]
            rest = [name for name in rest if self._shapes[name] != stream]
        return _reason(f"it also holds {listed(rest, 3)}", rest) if rest else None

    def under(self, prefix: str) -> list[str]:
        start, stop = (bisect_left(self._names, prefix + end) for end in ("", "\U0010ffff"))
        return self._names[start:stop]

    def _of_layer(self, layer: DenseTensors) -> list[str]:
        separator = layer.weight[len(layer.name) :][:1]
        if separator == "_":  # `fc_weight` is no parent of `fc_2_weight`.
            return [name for name in self.under(f"{layer.name}_") if name not in self._dense]
        # An adapter library moves the layer that it wraps one level down.
        return self.under(layer.name.removesuffix(".base_layer") + separator) if separator else []

    def _between(self, first: DenseTensors, second: DenseTensors) -> list[str]:
        prefix = common_module(first.name, second.name)
        ends = [layer.name.removeprefix(prefix) for layer in (first, second)]
        if all(map(str.isdecimal, ends)):  # A Sequential gives the order of its steps.
            low, high = sorted(map(int, ends))
            places = {x: re.split("[./]", x.removeprefix(prefix))[0] for x in self.under(prefix)}
            return [
                x for x, place in places.items() if place.isdecimal() and low < int(place) < high
            ]
        width = first.sizes(self._shapes)[1]
        return [name for name in self.under(prefix) if self._acts_on(name, prefix, width)]

    def _acts_on(self, name: str, prefix: str, width: int) -> bool:
        """Whether a tensor has the shape of a step from `width` values to as many."""
        own = name.removeprefix(prefix)
        if _ATTENTION.search(own):
            return False
        if _ADAPTER.search(own):
            return width in self._shapes[name]
        if name in self._dense:  # The caller chose among the dense layers.
            return False
        shape = self._shapes.get(re.sub(r"bias$", "weight", name), self._shapes[name])
        if math.prod(shape) == 1:
            return _SLOPE.search(own) is not None
        return math.prod(shape) == width in shape or shape[:2] in ((width, 1), (width, width))


def _reason(finding: str, names: Sequence[str]) -> str:
    return f"{finding}, which would be left out.{advice_on(names)}".removesuffix(".")
