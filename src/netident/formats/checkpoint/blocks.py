"""Finding feed-forward blocks from the names and shapes of tensors."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from netident.files import PathLike
from netident.formats.checkpoint.config import Config, configured_activation, read_config, words_of
from netident.formats.checkpoint.layers import (
    DenseTensors,
    Shapes,
    as_chain,
    find_layers,
    layout_of,
    natural_order,
)
from netident.formats.checkpoint.pruning import with_masks_applied
from netident.formats.checkpoint.tensors import Checkpoint, open_tensors
from netident.formats.checkpoint.unused import UnusedTensors
from netident.formats.failures import reading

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


@dataclass(frozen=True)
class Block:
    """Dense layers that follow one another. `load(path, layers=block.name)` reads them.

    Attributes:
        layout: Sizes from input to output, such as `512-2048-512`.
        activation: As a `config.json` beside the checkpoint gives it, for a transformer's
            feed-forward block. None wherever the configuration leaves it open.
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

    @property
    def is_gated(self) -> bool:
        return self.refusal == _GATED_REASON

    def __str__(self) -> str:
        notes = [self.layout, self.activation, self.refusal]
        return f"{self.name} ({', '.join(filter(None, notes))})"


def list_blocks(path: PathLike) -> list[Block]:
    """The feed-forward blocks of a checkpoint, found without reading any weights."""
    with open_tensors(path) as tensors, reading(Path(path)):
        return find_blocks(with_masks_applied(tensors))


def numbered_family(name: str) -> str:
    """What `mlp.0` and `mlp.2`, or `fc1` and `fc2`, have in common."""
    return re.sub(r"_?\d+$", "", name)


def find_blocks(tensors: Checkpoint) -> list[Block]:
    return blocks_of(tensors.shapes, read_config(tensors.path))


def blocks_of(shapes: Shapes, config: Config) -> list[Block]:
    free, unused = find_layers(shapes), UnusedTensors(shapes)
    vocabulary = {word for name in shapes for word in words_of(name)}
    blocks: dict[str, Block] = {}

    def add(prefix: str, layers: tuple[DenseTensors, ...], gated: bool) -> None:
        name = prefix.rstrip("./")
        name = name if name and name not in blocks else ",".join(layer.name for layer in layers)
        if gated:
            layout = layout_of([layers[0], layers[-1]], shapes)
            blocks[name] = Block(name, layers, layout, refusal=_GATED_REASON)
        else:
            refusal = unused.in_chain(layers) or unused.in_block(prefix, layers)
            returns = len(layers) == 2 and layers[0].sizes(shapes) == layers[1].sizes(shapes)[::-1]
            activation = configured_activation(config, name, vocabulary) if returns else None
            blocks[name] = Block(name, layers, layout_of(layers, shapes), activation, refusal)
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
