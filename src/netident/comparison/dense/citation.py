"""What the theory of an identifiable activation says about two networks."""

from dataclasses import replace

import numpy as np

from netident.network import INPUT, Layer, Network
from netident.structure.reducing.merging import merge_clones
from netident.structure.theory.theorems import IDENTIFIABLE_FAMILY, deep_theorem


def cite_theorem(a: Network, b: Network) -> list[str]:
    """A note, if a theorem proves that the networks differ somewhere as ideal functions."""
    if a.head or b.head or not any(layer.activation.identifiable for layer in a.layers + b.layers):
        return []
    merged = merge_clones(_difference(a, b))
    if merged.bound or deep_theorem(merged.network) != IDENTIFIABLE_FAMILY:
        return []
    return [
        "With their weights taken as exact, the ideal functions differ, even if no float shows "
        f"it: their clone-free forms are layered and not isomorphic ({IDENTIFIABLE_FAMILY})."
    ]


def _side_by_side(first: Network, second: Network) -> Network:
    """The network that computes `second - first`."""
    start, eye = len(first.layers), np.eye(first.n_outputs)
    moved = [
        Layer(
            layer.name,
            {s if s == INPUT else start + s: block for s, block in layer.weights.items()},
            layer.bias,
            layer.activation,
        )
        for layer in second.layers
    ]
    gap = Layer("gap", {start - 1: -eye, start + len(moved) - 1: eye}, np.zeros(len(eye)))
    return Network(first.n_inputs, (*first.layers, *moved, gap))


def _difference(a: Network, b: Network) -> Network:
    """`b - a`, with affine outputs written into the last layer, which keeps the rest layered."""
    joint = _side_by_side(a, b)
    blocks, bias = {}, joint.output.bias
    for index, signs in joint.output.weights.items():
        last = joint.layers[index]
        if not last.activation.is_identity:
            blocks[index] = signs
            continue
        bias = bias + signs @ last.bias
        # Only the input's block can come up twice, and rounding it changes no neuron's part.
        for source, block in last.weights.items():
            blocks[source] = blocks.get(source, 0.0) + signs @ block
    return replace(joint, layers=(*joint.hidden, Layer("gap", blocks, bias)))
