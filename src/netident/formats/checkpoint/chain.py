"""Building a network from named tensors, which say nothing of activations or of their order."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations
from typing import NamedTuple

import numpy as np

from netident.activations import IDENTITY, Activation, ActivationLike, get_activation
from netident.display import listed
from netident.errors import InputError
from netident.formats.checkpoint.blocks import Block, find_blocks
from netident.formats.checkpoint.config import QUICK_GELU
from netident.formats.checkpoint.layers import DenseTensors, as_chain, find_layers
from netident.formats.checkpoint.pruning import with_masks_applied
from netident.formats.checkpoint.tensors import Checkpoint
from netident.formats.checkpoint.unused import UnusedTensors, advice_on
from netident.formats.limits import MAX_WEIGHTS, check_size
from netident.formats.tracing import Signal, Tracer, operations
from netident.network import Network
from netident.parallel import Progress
from netident.scope import Scope

_MAX_REORDERED = 6
"""Layers. All their orders are tried, which is 720 here."""
BATCH_NORM_EPSILON = 1e-5
"""PyTorch's default, since a state dict does not store it. The scope names it as assumed."""
QUICK_GELU_GAIN = 1.702
"""CLIP's `x * sigmoid(1.702 * x)` is a stretched SiLU."""
_BATCH_NORM_KEYS = ("running_mean", "running_var", "weight", "bias", "num_batches_tracked")
_HEADS = ("softmax", "log_softmax")
_RESIDUAL = re.compile(r"(?<![a-z])(res|resid|residual|resnet|resblock|skip|shortcut)s?(?![a-z])")


class NotAChainError(InputError):
    """The file holds more than dense layers that follow one another."""


class AssumedChain(NamedTuple):
    """
    Attributes:
        stages: Each lists the steps that follow one another with no activation between them.
        dense: The steps that are dense layers. The others are BatchNorms.
        used: The names of their tensors.
    """

    stages: list[list[str]]
    dense: dict[str, DenseTensors]
    activations: list[Activation | str]
    head: str | None
    used: set[str]


def find_chain(
    tensors: Checkpoint,
    activation: ActivationLike | Sequence[ActivationLike] | None,
    layers: str | Sequence[str] | None,
) -> AssumedChain:
    found, blocks = find_layers(tensors.shapes), find_blocks(tensors)
    if layers is None:
        stages = _whole_file(tensors, found, blocks)
    else:
        stages = _select(tensors, found, blocks, layers)
    named = [found[step] for stage in stages for step in stage if step in found]
    chain = as_chain(named, tensors.shapes) if named else None
    if chain is None:
        shapes = [f"{layer.name} {list(tensors.shapes[layer.weight])}" for layer in named]
        raise InputError(
            f"these layers do not feed one another: {listed(shapes)}. "
            "Name them in order from input to output."
        )
    dense = {layer.name: layer for layer in chain}
    norms = [step for stage in stages for step in stage if step not in dense]
    used = {f"{norm}.{key}" for norm in norms for key in _BATCH_NORM_KEYS}
    if reason := UnusedTensors(tensors.shapes).in_chain(chain, used):
        raise InputError(f"this chain cannot be represented: {reason}.")
    used.update(name for layer in chain for name in layer.tensors)
    sizes = [layer.sizes(tensors.shapes) for layer in chain]
    check_size([sum(a * b for a, b in sizes)], MAX_WEIGHTS, "the network's weights")
    configured = (x.activation for x in blocks if [[y.name] for y in x.layers] == stages)
    activations, head = _activations(activation or next(configured, None), len(stages))
    return AssumedChain(stages, dense, activations, head, used)


def read_chain(
    tensors: Checkpoint,
    activation: ActivationLike | Sequence[ActivationLike] | None,
    layers: str | Sequence[str] | None,
    progress: Progress,
) -> Network:
    tensors = with_masks_applied(tensors)
    stages, dense, activations, head, used = find_chain(tensors, activation, layers)
    tracer = Tracer([[next(iter(dense.values())).sizes(tensors.shapes)[0]]])
    x = tracer.inputs[0]
    for stage, function in zip(stages, activations, strict=True):
        for step in stage:
            if step in dense:
                x = _apply_dense(x, dense[step], tensors)
            else:
                x = _apply_batch_norm(x, step, tensors)
        if isinstance(function, Activation):
            x = tracer.activate(x, function, stage[0])
        else:
            x = Signal.of(operations.stretched(tracer, x, "silu", QUICK_GELU_GAIN, stage[0]))
    if head is not None:
        x = tracer.softmax(x, [0], "softmax" if head == "softmax" else "log_softmax", head)
    network = tracer.finish([x])
    order = listed(["+".join(stage) for stage in stages], separator=" -> ")
    assumed = f"the chain {order}, {network}"
    if QUICK_GELU in activations:
        assumed += ", with quick GELU as a stretched SiLU"
    if any(layer.transposed for layer in dense.values()):
        assumed += ", stored as (inputs, outputs)"
    if any(step not in dense for stage in stages for step in stage):
        assumed += f", with an epsilon of {BATCH_NORM_EPSILON:g} in BatchNorm"
    left_out = tuple(name for name in tensors if name not in used)
    scope = Scope(str(tensors.path), order if left_out else None, left_out, assumed)
    network = replace(network, scope=(scope,))
    if len(stages) > 1:
        progress(
            f"{tensors.path} holds weights only, and is taken as the chain {order}, {network}. "
            "A skip, or any other step without weights, would not show in it."
        )
    return network


def is_more_than_a_chain(tensors: Checkpoint) -> bool:
    """Whether these are the weights of a model that cannot be read whole, for want of its graph."""
    if tensors.description is not None:
        return False
    tensors = with_masks_applied(tensors)
    found = find_layers(tensors.shapes)
    try:
        _whole_file(tensors, found, find_blocks(tensors))
    except InputError as error:
        has_weights = bool(found) or any("weight" in name or "kernel" in name for name in tensors)
        return has_weights and isinstance(error, NotAChainError)
    return False


def _weights(name: str, tensors: Checkpoint) -> np.ndarray:
    array = tensors[name]
    if array.dtype.itemsize == 1:
        raise InputError(
            f'"{name}" is quantised to {array.dtype}, and its scale is not known. '
            "Save the weights as floating-point numbers."
        )
    return array


def _apply_dense(x: Signal, layer: DenseTensors, tensors: Checkpoint) -> Signal:
    matrix = _weights(layer.weight, tensors)
    x = x.linear(matrix.T if layer.transposed else matrix, layer.name)
    return x if layer.bias is None else x + _weights(layer.bias, tensors).ravel()


def _apply_batch_norm(x: Signal, name: str, tensors: Checkpoint) -> Signal:
    defaults = {"running_mean": 0.0, "running_var": 1.0, "weight": 1.0, "bias": 0.0}
    mean, variance, gain, bias = (
        _weights(f"{name}.{key}", tensors) if f"{name}.{key}" in tensors else default
        for key, default in defaults.items()
    )
    if np.shape(variance) != x.shape:
        raise InputError(f'"{name}" does not normalise the {x.size} values that reach it.')
    return operations.normalise(x, mean, variance, BATCH_NORM_EPSILON, gain, bias)


def split_activations(
    given: ActivationLike | Sequence[ActivationLike],
) -> tuple[list[Activation | str], str | None]:
    """The activations, among which quick GELU stays a name, and the head."""
    if isinstance(given, str):
        given = re.split(r",(?![^()]*\))", given)
    items = [given] if isinstance(given, Activation) else list(given)
    head = str(items.pop()).strip() if items and str(items[-1]).strip() in _HEADS else None
    return [QUICK_GELU if str(x).strip() == QUICK_GELU else get_activation(x) for x in items], head


def _activations(
    given: ActivationLike | Sequence[ActivationLike] | None, count: int
) -> tuple[list[Activation | str], str | None]:
    """One for each of `count` layers, and the head."""
    if given is None and count > 1:
        raise InputError(
            "the file holds weights only, and nothing says which activation goes between them. "
            "Name it with --activation, for example --activation relu."
        )
    activations, head = split_activations(given or [])
    if len(activations) == 1:
        activations *= count - 1
    if len(activations) not in (count - 1, count):
        raise InputError(
            f"{len(activations)} activations do not fit {count} layers. Give one for all hidden "
            "layers, one for each, or one more for the output."
        )
    return [*activations, IDENTITY][:count], head


def _whole_file(
    tensors: Checkpoint, found: dict[str, DenseTensors], blocks: list[Block]
) -> list[list[str]]:
    """The layers in order, if they are all that the file holds and their order is plain."""
    used = {name for layer in found.values() for name in layer.tensors}
    others = [name for name in tensors if name not in used]
    if others or not found:
        reason = (
            f"it is not just a chain of dense layers: it holds {listed(others, 3) or 'nothing'}."
        )
        advice = f"{advice}." if (advice := advice_on(others)) else ""
        raise NotAChainError(f"{reason}{advice} {_menu(blocks, found)}")
    for block in blocks:
        _check_loadable(block)
    if sign := _sign_of_skips(found, blocks, tensors):
        raise NotAChainError(
            f"{sign}, which suggests skips, and a file of weights does not show them. Use "
            "netident.from_torch, or export the model to ONNX. If it is a plain chain, name its "
            f"layers in order with --layers, from: {listed(list(found), 40)}."
        )

    hints = [tuple(layer.name for layer in x.layers) for x in blocks if len(x.layers) == len(found)]
    hints += [tuple(found)] if tensors.ordered else []
    orders = {x for x in hints if as_chain([found[name] for name in x], tensors.shapes)}
    if len(orders) > 1:
        orders = {order for order in orders if _fits_as_named(order, found, tensors)}
    elif not orders and len(found) <= _MAX_REORDERED:
        orders = {order for order in permutations(found) if _fits_as_named(order, found, tensors)}
    if len(orders) != 1 and len(found) > 1:
        raise InputError(
            f"names and shapes leave the order of its layers open. {_menu(blocks, found)}"
        )
    return [[name] for name in min(orders, default=tuple(found))]


def _sign_of_skips(
    found: dict[str, DenseTensors], blocks: list[Block], tensors: Checkpoint
) -> str | None:
    named = [name for name in found if _RESIDUAL.search(name.lower())]
    # A block that makes up the whole file is what was asked for, whatever it was cut from.
    if named and not any(len(block.layers) == len(found) for block in blocks):
        return f'it has a layer named "{named[0]}"'
    repeated = [
        block.name
        for block in blocks
        if block.layers[0].sizes(tensors.shapes)[0] == block.layers[-1].sizes(tensors.shapes)[1]
    ]
    return f"its blocks {listed(repeated, 3)} keep their width" if len(repeated) > 1 else None


def _check_loadable(block: Block) -> None:
    if block.refusal:
        raise NotAChainError(f"the block {block.name} cannot be represented: {block.refusal}.")


def _fits_as_named(
    order: Sequence[str], found: dict[str, DenseTensors], tensors: Checkpoint
) -> bool:
    layers = tuple(found[name] for name in order)
    return as_chain(layers, tensors.shapes) == layers


def _select(
    tensors: Checkpoint,
    found: dict[str, DenseTensors],
    blocks: list[Block],
    layers: str | Sequence[str],
) -> list[list[str]]:
    names = [name.strip() for name in (layers.split(",") if isinstance(layers, str) else layers)]
    if len(names) == 1 and (block := _named_block(names[0], blocks, found)):
        _check_loadable(block)
        return [[layer.name] for layer in block.layers]
    for block in blocks:
        if (
            block.is_gated
            and {layer.name for layer in block.layers} & set(names)
            and len(names) > 1
        ):
            _check_loadable(block)
    by_weight = {layer.weight: layer.name for layer in found.values()}
    stages = [[by_weight.get(step, step) for step in name.split("+")] for name in names]
    for stage in stages:
        for step in stage:
            if step not in found and f"{step}.running_var" not in tensors:
                raise InputError(f'"{step}" is no block or layer here. {_menu(blocks, found)}')
        if not found.keys() & set(stage):
            raise InputError(
                f'join the BatchNorm "{stage[0]}" to the layer on its side of the activation, '
                "as in fc1+bn1,fc2 or fc1,bn1+fc2."
            )
    return stages


def _named_block(name: str, blocks: list[Block], found: dict[str, DenseTensors]) -> Block | None:
    """The block of this name, or the only one under it."""
    exact = [block for block in blocks if block.name == name.rstrip(".")]
    under = [block for block in blocks if block.name.startswith(f"{name.rstrip('.')}.")]
    return exact[0] if exact else under[0] if len(under) == 1 and name not in found else None


def _menu(blocks: list[Block], found: dict[str, DenseTensors]) -> str:
    if any(block.refusal is None for block in blocks) or len(blocks) > 1:
        return "Pick a block with --layers:\n  " + listed(list(map(str, blocks)), 200, "\n  ")
    if found:
        return f"Name layers in order with --layers, from: {listed(list(found), 40)}."
    return "No tensor is named like a layer's matrix, such as fc1.weight, dense/kernel or W0."
