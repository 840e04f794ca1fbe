"""Finding dense layers and feed-forward blocks from the names and shapes of tensors."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import TypeAlias

from netident.files import PathLike
from netident.formats.checkpoint.tensors import Tensors, open_tensors, read_json
from netident.formats.failures import reading

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# A matrix is `fc1.weight` or `dense/kernel:0`, or else `W0`, `weights_1` or `coefs_0`.
_KIND_LAST = re.compile(r"(?:(.*)([./_]))?(weights?|kernel|w)(:\d+)?", re.IGNORECASE)
_KIND_FIRST = re.compile(
    r"(.*[./])?(weights?|kernel|coefs?|w)(_?\d+|_(?:in|out|hid)[a-z]*)", re.IGNORECASE
)
_BIAS_WORDS = ("bias", "biases", "b", "B", "intercepts", "intercept")
_INPUTS_FIRST = re.compile(r"kernel|coef|arr_|vars/")

_GATED = (
    ("wi_0", "wi_1", "wo"),
    ("gate_proj", "up_proj", "down_proj"),
    ("gate_up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("w1", "w2", "c_proj"),
    ("w12", "w3"),
)
_PLAIN = (
    ("wi", "wo"),
    ("intermediate.dense", "output.dense"),
    ("intermediate_dense", "output_dense"),
    ("c_fc", "c_proj"),
    ("dense_h_to_4h", "dense_4h_to_h"),
    ("fc_in", "fc_out"),
    ("up_proj", "down_proj"),
)
_GATED_REASON = (
    "it is gated: it multiplies two computed values, which a network of dense layers cannot do"
)
_CONFIG_KEYS = (
    *("dense_act_fn", "feed_forward_proj", "hidden_activation", "hidden_act"),
    *("activation_function", "activation"),
)
_CONFIG_NAMES = {
    **{name: name for name in ("relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu")},
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_accurate"), "gelu_tanh"),
    "gelu_python": "gelu",
    "swish": "silu",
    "relu6": "clipped_relu(6)",
}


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


@dataclass(frozen=True)
class Block:
    """Dense layers that follow one another. `load(path, layers=block.name)` reads them.

    Attributes:
        layout: Sizes from input to output, such as `512-2048-512`.
        activation: As a `config.json` beside the checkpoint gives it, for a transformer's
            feed-forward block. Poolers and heads have activations of their own.
        refusal: Why the block cannot be loaded, if it cannot.
    """

    name: str
    layers: tuple[DenseTensors, ...]
    layout: str
    activation: str | None = None
    refusal: str | None = None

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(name for layer in self.layers for name in layer.tensors)

    def __str__(self) -> str:
        notes = [self.layout, self.activation, self.refusal]
        return f"{self.name} ({', '.join(filter(None, notes))})"


def list_blocks(path: PathLike) -> list[Block]:
    """The feed-forward blocks of a checkpoint, found without reading any weights."""
    with open_tensors(path) as tensors, reading(Path(path)):
        return find_blocks(tensors)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", name))]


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


def numbered_family(name: str) -> str:
    """What `mlp.0` and `mlp.2`, or `fc1` and `fc2`, have in common."""
    return re.sub(r"_?\d+$", "", name)


def find_blocks(tensors: Tensors) -> list[Block]:
    shapes, activation = tensors.shapes, configured_activation(tensors.path)
    free = find_layers(shapes)
    biases = {layer.bias for layer in free.values()}
    vectors = sorted(
        name for name, shape in shapes.items() if len(shape) == 1 and name not in biases
    )
    blocks: dict[str, Block] = {}

    def add(prefix: str, layers: tuple[DenseTensors, ...], gated: bool) -> None:
        name = prefix.rstrip("./")
        name = name if name and name not in blocks else ",".join(layer.name for layer in layers)
        if gated:
            layout = layout_of([layers[0], layers[-1]], shapes)
            blocks[name] = Block(name, layers, layout, refusal=_GATED_REASON)
        else:
            beside = vectors[
                bisect_left(vectors, prefix) : bisect_left(vectors, prefix + "\U0010ffff")
            ]
            refusal = _intruder(layers, beside, shapes)
            returns = len(layers) == 2 and layers[0].sizes(shapes) == layers[1].sizes(shapes)[::-1]
            layout, configured = layout_of(layers, shapes), activation if returns else None
            blocks[name] = Block(name, layers, layout, configured, refusal)
        for layer in layers:
            del free[layer.name]

    for ends in (*_GATED, *_PLAIN):
        for first in [name for name in free if f".{name}".endswith(f".{ends[0]}")]:
            prefix = first.removesuffix(ends[0])
            if all(prefix + end in free for end in ends):
                layers = tuple(free[prefix + end] for end in ends)
                if ends in _PLAIN and (chain := as_chain(layers, shapes)):
                    add(prefix, chain, gated=False)
                elif _is_gated(layers, shapes):
                    add(prefix, layers, gated=True)

    families = defaultdict(list)
    for name in sorted(free, key=natural_order):
        families[numbered_family(name)].append(free[name])
    for family, members in families.items():
        prefix = re.sub(r"[^./]*$", "", family)
        if len(members) > 1 and (chain := as_chain(members, shapes)):
            add(prefix, chain, gated=False)
        elif len(members) == 2 and _is_gated(members, shapes):
            add(prefix, tuple(members), gated=True)
    return [blocks[name] for name in sorted(blocks, key=natural_order)]


def _is_gated(layers: Sequence[DenseTensors], shapes: Shapes) -> bool:
    """Whether the last layer has half as many inputs as the ones before it have outputs."""
    *entries, last = (layer.sizes(shapes) for layer in layers)
    return len(set(entries)) == 1 and sum(width for _, width in entries) == 2 * last[0]


def _intruder(layers: Sequence[DenseTensors], vectors: Sequence[str], shapes: Shapes) -> str | None:
    """A vector with an entry per hidden neuron may belong to a step between the layers."""
    hidden = {layer.sizes(shapes)[1] for layer in layers[:-1]}
    name = next((name for name in vectors if shapes[name][0] in hidden), None)
    return name and f"{name} seems to act between its layers, as a normalisation would"


def configured_activation(checkpoint: Path) -> str | None:
    """The activation that a Hugging Face `config.json` beside the checkpoint names."""
    path = checkpoint.with_name("config.json")
    if not path.is_file():
        return None
    try:
        config = read_json(path)
    except (ValueError, RecursionError):  # It may belong to something else entirely.
        return None
    if not isinstance(config, dict) or "model_type" not in config:
        return None
    default = "relu" if config["model_type"] == "t5" else None
    name = next((config[key] for key in _CONFIG_KEYS if config.get(key)), default)
    return _CONFIG_NAMES.get(str(name))
