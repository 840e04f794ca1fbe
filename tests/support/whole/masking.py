"""Modules with redundant channels, made in the ways that people make them."""

import copy
import random

import torch
from torch import nn
from torch.nn.utils import prune

from tests.support.whole.disguises import _own_tensors, output_axis, unit_sets
from tests.support.whole.zoo import randomised


def _places(size, count, chosen):
    return torch.arange(size).reshape(count, -1)[chosen].ravel()


def unread(producers, readers, count, chosen):
    for layer in readers:
        axis = 1 - output_axis(layer)
        layer.weight.index_fill_(axis, _places(layer.weight.shape[axis], count, chosen), 0)


def zeroed_filters(producers, readers, count, chosen):
    """The biases and the norms' shifts stay, so the channels are constant and not zero."""
    for layer in (x for x in producers if x.weight.ndim > 1):
        axis = output_axis(layer)
        layer.weight.index_fill_(axis, _places(layer.weight.shape[axis], count, chosen), 0)


def pruned(producers, readers, count, chosen):
    for layer in (x for x in producers if x.weight.ndim > 1):
        axis = output_axis(layer)
        places = _places(layer.weight.shape[axis], count, chosen)
        prune.custom_from_mask(
            layer, "weight", torch.ones_like(layer.weight).index_fill(axis, places, 0)
        )


def duplicated(producers, readers, count, chosen):
    original = min(set(range(count)) - set(chosen.tolist()))
    for tensor, axis in (x for layer in producers for x in _own_tensors(layer)):
        order = torch.arange(count).index_fill(0, chosen, original)
        tensor.copy_(tensor.index_select(axis, _places(tensor.shape[axis], count, order)))


MASKS = {x.__name__: x for x in (unread, zeroed_filters, pruned, duplicated)}


def masked(module, architecture, how, seed=0, *, heads=True):
    """With half of each set of neurons or heads redundant, and how many those are in all."""
    module, rng, total = copy.deepcopy(module), torch.Generator().manual_seed(seed), 0
    for producers, readers, _, groups in unit_sets(module, architecture):
        if heads or not groups:
            count = groups or producers[0].weight.shape[output_axis(producers[0])]
            MASKS[how](
                producers, readers, count, torch.randperm(count, generator=rng)[: count // 2]
            )
            total += count // 2
    return module, total


class Bottleneck(nn.Module):
    def __init__(self, inputs, inner, outputs, stride):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(inputs, inner, 1, bias=False), nn.BatchNorm2d(inner)
        self.conv2 = nn.Conv2d(inner, inner, 3, stride, 1, bias=False)
        self.bn2, self.bn3 = nn.BatchNorm2d(inner), nn.BatchNorm2d(outputs)
        self.conv3, self.shortcut = nn.Conv2d(inner, outputs, 1, bias=False), nn.Identity()
        if inputs != outputs or stride > 1:
            projection = nn.Conv2d(inputs, outputs, 1, stride, bias=False)
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(outputs))

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        return (self.bn3(self.conv3(y)) + self.shortcut(x)).relu()


def resnet(width=8, depths=(1, 2), *, narrow=False, seed=0):
    """At width 64 and depths (3, 4, 6, 3) it is ResNet-50. `narrow` halves the inner channels."""
    stem = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU()
    layers, inputs = [*stem, nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            inner, stride = width << stage, 2 if stage and not block else 1
            layers.append(Bottleneck(inputs, inner >> narrow, 4 * inner, stride))
            inputs = 4 * inner
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000 if width == 64 else 10)
    return randomised(nn.Sequential(*layers, *head).eval(), seed)


def half_masked(network, *, shifts):
    """Network slimming: half of the inner BatchNorm scales are zero, and perhaps their shifts."""
    rng = torch.Generator().manual_seed(0)
    for block in (x for x in network.modules() if isinstance(x, Bottleneck)):
        for norm in (block.bn1, block.bn2):
            chosen = torch.randperm(norm.num_features, generator=rng)[: norm.num_features // 2]
            norm.weight[chosen] = 0
            norm.bias[chosen] *= shifts
    return network


def size(module):
    return sum(x.numel() for x in module.parameters())


class RandomGraph(nn.Module):
    """Convolutions with norms, sums, concatenations, gates and pools, wired by a seed."""

    def __init__(self, seed):
        super().__init__()
        rng, widths = random.Random(seed), [3]
        self.steps, self.wiring = nn.ModuleList(), []
        for _ in range(rng.randint(3, 5)):
            source, other = len(widths) - 1, rng.randrange(len(widths))
            join = rng.choice(["none", "add", "cat", "gate"]) if other else "none"
            width = widths[other] if join in ("add", "gate") else rng.choice([4, 6, 8])
            groups = rng.choice(
                [n for n in (1, 1, 2, width) if widths[source] % n == width % n == 0]
            )
            size = rng.choice([1, 3])
            self.steps.append(
                nn.Sequential(
                    nn.Conv2d(
                        widths[source],
                        width,
                        size,
                        padding="same",
                        groups=groups,
                        bias=rng.random() < 0.5,
                    ),
                    rng.choice([nn.Identity, nn.BatchNorm2d])(width),
                    rng.choice([nn.ReLU, nn.SiLU, nn.Tanh, nn.ReLU6, nn.ELU, nn.Sigmoid])(),
                    rng.choice([nn.Identity(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)]),
                )
            )
            self.wiring.append((join, other))
            widths.append(width + widths[other] * (join == "cat"))
        self.head = nn.Linear(4 * widths[-1], 3)
        randomised(self.eval(), seed)
        for convolution, norm, *_ in self.steps:
            self._mask(convolution, norm, rng)

    @staticmethod
    def _mask(convolution, norm, rng):
        weight, own = convolution.weight, [*_own_tensors(convolution), *_own_tensors(norm)]
        zeroed, copied, original, shifted = rng.sample(range(len(weight)), 4)
        for tensor, _ in own:
            tensor[copied] = tensor[original]
        weight[zeroed] = 0
        getattr(norm, "weight", weight)[shifted] = 0
        if weight.shape[1] > 3:
            weight[:, rng.randrange(weight.shape[1])] = 0

    def forward(self, x):
        values = [x]
        for step, (join, other) in zip(self.steps, self.wiring, strict=True):
            y, earlier = step(values[-1]), values[other]
            if join != "none":
                y = (
                    torch.cat([y, earlier], 1)
                    if join == "cat"
                    else y + earlier
                    if join == "add"
                    else y * earlier
                )
            values.append(y)
        return self.head(nn.functional.adaptive_avg_pool2d(values[-1], 2).flatten(1))
