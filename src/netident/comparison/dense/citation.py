"""What the theory of an identifiable activation says about two networks."""

from dataclasses import replace

from netident.comparison.checker.boxes import side_by_side
from netident.network import Layer, Network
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


def _difference(a: Network, b: Network) -> Network:
    """`b - a`, with affine outputs written into the last layer, which keeps the rest layered."""
    joint = side_by_side(a, b)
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
