"""Git Re-Basin's weight matching (Ainsworth, Hayase and Srinivasa, 2023, algorithm 1).

It is told by hand which axes share a permutation, as the method is, and checks nothing. The
method has no notion of heads, so a transformer's stream and feed-forward neurons are permuted.
"""

import copy

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from benchmarks.independent_runs import ResNet


def _of_resnet(model):
    def normalised(name, outputs, inputs):
        norm = (f"{name}.1.{key}" for key in ("weight", "bias", "running_mean", "running_var"))
        return {f"{name}.0.weight": (outputs, inputs)} | dict.fromkeys(norm, (outputs,))

    axes, stream = normalised("stem", "stem", None), "stem"
    for number, block in enumerate(model.blocks):
        name, before = f"blocks.{number}", stream
        if not isinstance(block.shortcut, torch.nn.Identity):
            stream = f"{name} stream"
            axes |= normalised(f"{name}.shortcut", stream, before)
        axes |= normalised(f"{name}.first", name, before) | normalised(
            f"{name}.second", stream, name
        )
    return axes | {"head.weight": (None, stream)}


def _of_transformer(model):
    axes = {}
    for key, tensor in model.state_dict().items():
        layer = key.partition(".linear")[0]
        if key.endswith(("in_proj_weight", "head.weight", "positions")):
            axes[key] = None, "stream"
        elif ".linear1" in key:
            axes[key] = (layer, "stream")[: tensor.ndim]
        elif ".linear2" in key:
            axes[key] = ("stream", layer)[: tensor.ndim]
        elif not key.endswith(("in_proj_bias", "head.bias")):
            axes[key] = ("stream",)
    return axes


def weight_matching(a, b, seed=0):
    """B with its channels permuted. Stored statistics follow their channels, and are not scored."""
    axes = (_of_resnet if isinstance(b, ResNet) else _of_transformer)(b)
    ours, theirs = ({k: x.numpy() for k, x in model.state_dict().items()} for model in (a, b))
    uses = {}
    for key, names in axes.items():
        for axis, name in enumerate(names):
            if name is not None and "running" not in key:
                uses.setdefault(name, []).append((key, axis))
    orders = {name: np.arange(ours[own[0][0]].shape[own[0][1]]) for name, own in uses.items()}

    def permuted(key, except_axis=None):
        tensor = theirs[key]
        for axis, name in enumerate(axes[key]):
            if name is not None and axis != except_axis:
                tensor = tensor.take(orders[name], axis)
        return tensor

    rng, has_gained = np.random.default_rng(seed), True
    while has_gained:
        has_gained = False
        for name in rng.permutation(list(uses)):
            size, scores = len(orders[name]), 0
            for key, axis in uses[name]:
                x, y = (
                    np.moveaxis(z, axis, 0).reshape(size, -1)
                    for z in (ours[key], permuted(key, axis))
                )
                scores = scores + (x @ y.T).astype(np.float64)
            rows, order = linear_sum_assignment(scores, maximize=True)
            has_gained |= scores[rows, order].sum() > scores[rows, orders[name]].sum() + 1e-12
            orders[name] = order
    result = copy.deepcopy(b)
    result.load_state_dict({key: torch.tensor(permuted(key)) for key in axes}, strict=False)
    return result
