"""Faults that people have made in porting models, each with its original and its corrected twin.

Every model is `before`, then the step that is ported, then `after`, so that a report can be held
to the right layer.
"""

import copy
from collections import OrderedDict
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

from tests.support.whole.zoo import randomised

WIDTH, HEADS, CHANNELS = 16, 4, 6


class Port(NamedTuple):
    original: nn.Module
    faulty: nn.Module
    corrected: nn.Module
    example: torch.Tensor


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _around(seed, shape, *steps, width=None):
    """The steps between the same first and last layers. Images have four axes."""
    is_image = len(shape) == 4
    before = nn.Conv2d(3, CHANNELS, 3, padding=1) if is_image else nn.Linear(shape[-1], WIDTH)
    mixer = nn.Conv2d if is_image and width is None else lambda i, o, _: nn.Linear(i, o)
    inner = width or (CHANNELS if is_image else WIDTH)
    after = nn.Sequential(mixer(inner, 8, 1), nn.Tanh(), mixer(8, 3, 1))
    before, after = randomised(nn.Sequential(before, nn.Tanh()), seed), randomised(after, seed + 1)
    models = (
        nn.Sequential(OrderedDict(before=before, ported=step, after=after)).eval() for step in steps
    )
    return Port(*map(copy.deepcopy, models), torch.randn(shape, generator=torch.manual_seed(seed)))


SEQUENCE, IMAGE = (1, 6, 5), (1, 3, 8, 8)


class Attention(nn.Module):
    def __init__(self, *, interleaved=False, by_head=False):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.interleaved, self.by_head = interleaved, by_head

    def rotate(self, x):
        half = x.shape[-1] // 2
        angles = torch.arange(x.shape[-2])[:, None] * 100.0 ** (-torch.arange(half) / half)
        a, b = (x[..., 0::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        return torch.cat(
            [a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()], -1
        )

    def forward(self, x):
        parts = self.qkv(x).unflatten(-1, (HEADS, 3, -1) if self.by_head else (3, HEADS, -1))
        q, k, v = (part.transpose(1, 2) for part in parts.unbind(-2 if self.by_head else -3))
        mixed = functional.scaled_dot_product_attention(self.rotate(q), self.rotate(k), v)
        return self.out(mixed.transpose(1, 2).flatten(2))


def _with_rows(source, rows, **options):
    port = Attention(**options).requires_grad_(False)
    port.load_state_dict(source.state_dict())
    port.qkv.weight.copy_(source.qkv.weight[rows])
    port.qkv.bias.copy_(source.qkv.bias[rows])
    return port


def rotary_order(seed):
    source, rows = randomised(Attention(interleaved=True), seed), torch.arange(3 * WIDTH)
    halves = rows[: 2 * WIDTH].view(2 * HEADS, -1, 2).transpose(1, 2).flatten()
    corrected = _with_rows(source, torch.cat([halves, rows[2 * WIDTH :]]))
    return _around(seed, SEQUENCE, source, _with_rows(source, rows), corrected)


def fused_layout(seed):
    source, rows = randomised(Attention(), seed), torch.arange(3 * WIDTH)
    by_head = rows.view(3, HEADS, -1).transpose(0, 1).flatten()
    ports = (_with_rows(source, order, by_head=True) for order in (rows, by_head))
    return _around(seed, SEQUENCE, source, *ports)


def norm_epsilon(seed):
    def step(eps):
        return randomised(nn.Sequential(Apply(lambda x: x / 20), nn.LayerNorm(WIDTH, eps)), seed)

    return _around(seed, SEQUENCE, step(1e-6), step(1e-5), step(1e-6))


def gelu_form(seed):
    def spelled_out(x):
        return x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))

    def step(activation):
        return randomised(nn.Sequential(nn.Linear(WIDTH, WIDTH), activation), seed)

    return _around(seed, SEQUENCE, step(nn.GELU("tanh")), step(nn.GELU()), step(Apply(spelled_out)))


def _normed_convolution(seed, eps=1e-5):
    layers = nn.Conv2d(CHANNELS, CHANNELS, 3), nn.BatchNorm2d(CHANNELS, eps), nn.ReLU()
    return randomised(nn.Sequential(*layers), seed)


def unscaled_bias(seed):
    convolution, norm, _ = source = _normed_convolution(seed)
    gain = norm.weight / (norm.running_var + norm.eps).sqrt()

    def folded(bias):
        port = copy.deepcopy(convolution)
        port.weight.mul_(gain[:, None, None, None])
        port.bias.copy_(bias - gain * norm.running_mean + norm.bias)
        return nn.Sequential(port, nn.ReLU())

    return _around(seed, IMAGE, source, folded(convolution.bias), folded(gain * convolution.bias))


def batch_norm_epsilon(seed):
    return _around(seed, IMAGE, *(_normed_convolution(seed, eps) for eps in (1e-3, 1e-5, 1e-3)))


def hard_sigmoid_slope(seed):
    ports = (Apply(lambda x, slope=slope: (slope * x + 0.5).clamp(0, 1)) for slope in (0.2, 1 / 6))
    return _around(seed, IMAGE, nn.Hardsigmoid(), *ports)


def pad_into_pool(seed):
    source = nn.Sequential(nn.ZeroPad2d(1), nn.MaxPool2d(3, 2))
    corrected = Apply(lambda x: functional.max_pool2d(functional.pad(x, (1, 1, 1, 1)), 3, 2))
    return _around(seed, IMAGE, source, nn.MaxPool2d(3, 2, 1), corrected)


def channels_last_flatten(seed):
    dense = randomised(nn.Linear(CHANNELS * 64, WIDTH), seed)
    moved = copy.deepcopy(dense)
    moved.weight.copy_(dense.weight.view(WIDTH, 64, CHANNELS).transpose(1, 2).flatten(1))
    source = nn.Sequential(Apply(lambda x: x.permute(0, 2, 3, 1)), nn.Flatten(), dense, nn.ReLU())
    ports = (nn.Sequential(nn.Flatten(), layer, nn.ReLU()) for layer in (dense, moved))
    return _around(seed, IMAGE, source, *ports, width=WIDTH)


def same_padding(seed):
    convolution = randomised(nn.Conv2d(CHANNELS, CHANNELS, 3, 2), seed)
    wider = Apply(lambda x: functional.pad(x, (2, 1, 2, 1))[..., 2:, 2:])
    pads = nn.ZeroPad2d((0, 1, 0, 1)), nn.ZeroPad2d(1), wider
    return _around(seed, IMAGE, *(nn.Sequential(pad, convolution, nn.ReLU()) for pad in pads))


def _two_convolutions(seed):
    last = randomised(nn.Conv2d(CHANNELS, CHANNELS, 1), seed + 2)
    return nn.Sequential(*_normed_convolution(seed), last, nn.ReLU())


def _with_channels(source, kept, *, statistics=True):
    convolution, norm, _, last, _ = port = copy.deepcopy(source)
    tensors = [convolution.weight, convolution.bias, norm.weight, norm.bias]
    for tensor in tensors + [norm.running_mean, norm.running_var] * statistics:
        tensor.data = tensor.data[kept]
    last.weight.data = last.weight.data[:, kept]
    return port


def pruned_shift(seed):
    convolution, norm, _, last, _ = source = _two_convolutions(seed)
    convolution.weight[0], convolution.bias[0], norm.running_mean[0], norm.bias[0] = 0, 0, 0, 0.5
    faulty, corrected = (_with_channels(source, slice(1, None)) for _ in range(2))
    corrected[3].bias += 0.5 * last.weight[:, 0, 0, 0]
    return _around(seed, IMAGE, source, faulty, corrected)


def permuted_without_statistics(seed):
    source, order = _two_convolutions(seed), torch.arange(CHANNELS).roll(1)
    ports = (_with_channels(source, order, statistics=moved) for moved in (False, True))
    return _around(seed, IMAGE, source, *ports)


def renamed_norms(seed):
    class Block(nn.Module):
        def __init__(self, names):
            super().__init__()
            self.names, self.dense = names, nn.Linear(WIDTH, WIDTH)
            for name in names:
                self.add_module(name, nn.RMSNorm(WIDTH, 1e-6))

        def forward(self, x):
            first, second = map(self.get_submodule, self.names)
            return second(x + self.dense(first(x)).relu())

    source = randomised(Block(("ln1", "ln2")), seed)
    faulty, corrected = (Block(("input_norm", "post_norm")).requires_grad_(False) for _ in range(2))
    faulty.load_state_dict(source.state_dict(), strict=False)
    values = source.state_dict().values()
    corrected.load_state_dict(dict(zip(corrected.state_dict(), values, strict=True)))
    return _around(seed, SEQUENCE, source, faulty, corrected)


PORTS = (
    rotary_order,
    fused_layout,
    norm_epsilon,
    gelu_form,
    unscaled_bias,
    hard_sigmoid_slope,
    pad_into_pool,
    channels_last_flatten,
    same_padding,
    pruned_shift,
    batch_norm_epsilon,
    permuted_without_statistics,
    renamed_norms,
)
