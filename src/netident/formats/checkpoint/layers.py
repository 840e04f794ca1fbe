"""Finding dense layers from the names and shapes of tensors."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeAlias

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A matrix is `fc1.weight` or `dense/kernel:0`, or else `W0`, `weights_1` or `coefs_0`.
_KIND_LAST = re.compile(r"(?:(.*)([./_]))?(weights?|kernel|w)(:\d+)?", re.IGNORECASE)
_KIND_FIRST = re.compile(
    r"(.*[./])?(weights?|kernel|coefs?|w)(_?\d+|_(?:in|out|hid)[a-z]*)", re.IGNORECASE
)
_BIAS_WORDS = ("bias", "biases", "b", "B", "intercepts", "intercept")
_INPUTS_FIRST = re.compile(r"kernel|coef|arr_|vars/")


@dataclass(frozen=True)
class DenseTensors:
    """The names of one layer's tensors.

    Attributes:
        transposed: Whether the matrix is stored as (inputs, outputs), as by GPT-2 and Keras.
    """

    name: str
    weight: str
    bias: str | None
    transposed: bool

    @property
    def tensors(self) -> tuple[str, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def sizes(self, shapes: Shapes) -> tuple[int, int]:
        """(inputs, outputs)."""
        rows, columns = shapes[self.weight]
        return (rows, columns) if self.transposed else (columns, rows)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", name))]


def common_module(a: str, b: str) -> str:
    """The start that two names share, up to and with a separator."""
    return max(
        (a[: x.end()] for x in re.finditer("[./]", a) if b.startswith(a[: x.end()])), default=""
    )


def find_layers(shapes: Shapes) -> dict[str, DenseTensors]:
    layers = {}
    for weight, shape in shapes.items():
        if len(shape) != 2:
            continue
        if match := _KIND_LAST.fullmatch(weight):
            name = match[1] or weight
            start, end = (match[1] or "") + (match[2] or ""), match[4] or ""
            biases = [start + word + end for word in _BIAS_WORDS]
        elif match := _KIND_FIRST.fullmatch(weight):
            name, biases = weight, [(match[1] or "") + word + match[3] for word in _BIAS_WORDS]
        elif match := re.fullmatch(
            r"(arr_|.*/vars/)(\d+)", weight
        ):  # Each bias follows its matrix.
            name = weight.partition("/vars/")[0]
            following = f"{match[1]}{int(match[2]) + 1}"
            biases = [following] if len(shapes.get(following, ())) == 1 else []
        else:
            continue
        bias = next((candidate for candidate in biases if candidate in shapes), None)
        # GPT-2 transposes these and always has biases. Its imitators without biases do not.
        like_gpt2 = bias is not None and name.endswith(("c_fc", "c_proj"))
        name = weight if name in layers else name
        layers[name] = DenseTensors(
            name, weight, bias, like_gpt2 or bool(_INPUTS_FIRST.search(weight))
        )
    return layers


def as_chain(layers: Sequence[DenseTensors], shapes: Shapes) -> tuple[DenseTensors, ...] | None:
    """The layers, if each feeds the next: as their names suggest, or else all transposed."""
    # With no bias to tell, PyTorch's layers in the wrong order would pass for transposed ones.
    certain = all(layer.bias is None and layer.weight.endswith(".weight") for layer in layers)
    for flip in (False,) if certain else (False, True):
        chain = tuple(replace(layer, transposed=layer.transposed != flip) for layer in layers)
        sizes = [layer.sizes(shapes) for layer in chain]
        biases_fit = all(
            layer.bias is None or shapes[layer.bias] in ((width,), (1, width), (width, 1))
            for layer, (_, width) in zip(chain, sizes, strict=True)
        )
        if biases_fit and all(a[1] == b[0] for a, b in pairwise(sizes)):
            return chain
    return None


def layout_of(layers: Sequence[DenseTensors], shapes: Shapes) -> str:
    sizes = [layer.sizes(shapes) for layer in layers]
    return "-".join(str(size) for size in (sizes[0][0], *(outputs for _, outputs in sizes)))
