"""Every move that the coupled axes allow must leave the outputs alone, and few may be missed."""

from collections import Counter

import numpy as np
import pytest

from netident.rewriting.editable import open_editable

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch

from tests.support.whole.symmetries import random_edits
from tests.support.whole.zoo import ZOO, randomised

nn, F = torch.nn, torch.nn.functional


class Wired(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(inputs, outputs, groups=1):
    return nn.Conv2d(inputs, outputs, 3, padding=1, groups=groups)


def fused_attention(m, x):
    q, k, v = m.a(x).reshape(len(x), -1, 3, 2, 5).permute(2, 0, 3, 1, 4)
    return m.b(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def grouped_queries(m, x):
    q, k, v = (f(x).unflatten(-1, (-1, 5)).transpose(1, 2) for f in (m.q, m.k, m.v))
    mixed = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    return m.o(mixed.transpose(1, 2).flatten(2))


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs)


IMAGE, SEQUENCE = (2, 3, 7, 7), (2, 4, 6)
CASES = {
    "flatten": (
        lambda m, x: m.b(m.a(x).relu().flatten(1)),
        lambda: {"a": conv(3, 4), "b": linear(196, 2)},
        IMAGE,
        [(4,)],
    ),
    "channels last": (
        lambda m, x: m.b(m.a(x).relu()[:, :, ::2, ::2].permute(0, 2, 3, 1).flatten(1)),
        lambda: {"a": conv(3, 4), "b": linear(64, 2)},
        IMAGE,
        [(4,)],
    ),
    "concatenation": (
        lambda m, x: m.c(m.n(torch.cat([x, m.a(x), m.b(x).tanh()], 1)).relu()),
        lambda: {"a": conv(3, 4), "b": conv(3, 5), "n": nn.BatchNorm2d(12), "c": conv(12, 2)},
        IMAGE,
        [(4,), (5,)],
    ),
    "grouped": (
        lambda m, x: m.c(m.b(m.a(x).relu()).relu()),
        lambda: {"a": conv(3, 6), "b": conv(6, 8, 2), "c": conv(8, 2)},
        IMAGE,
        [(2,), (2, 3), (2, 4)],
    ),
    "depthwise": (
        lambda m, x: m.c(m.b(m.a(x).relu()).relu()),
        lambda: {"a": conv(3, 5), "b": conv(5, 10, 5), "c": conv(10, 2)},
        IMAGE,
        [(5,), (5, 2)],
    ),
    "padded shortcut": (
        lambda m, x: m.c(m.b(h := m.a(x).relu()) + F.pad(h, (0, 0, 0, 0, 2, 3))),
        lambda: {"a": conv(3, 4), "b": conv(4, 9), "c": conv(9, 2)},
        IMAGE,
        [(2,), (3,), (4,)],
    ),
    "pixel shuffle": (
        lambda m, x: m.b(F.pixel_shuffle(m.a(x), 2).relu()),
        lambda: {"a": conv(3, 12), "b": conv(3, 2)},
        IMAGE,
        [(3,)],
    ),
    "gate": (
        lambda m, x: m.b(F.glu(m.a(x))),
        lambda: {"a": linear(6, 14), "b": linear(7, 2)},
        SEQUENCE,
        [(7,)],
    ),
    "fused attention": (
        fused_attention,
        lambda: {"a": linear(6, 30), "b": linear(10, 2)},
        SEQUENCE,
        [(2,), (2, 5), (2, 5)],
    ),
    "torch's attention": (
        lambda m, x: m.a(x, x, x)[0],
        lambda: {"a": nn.MultiheadAttention(6, 2, batch_first=True)},
        SEQUENCE,
        [(2,), (2, 3), (2, 3)],
    ),
    "grouped queries": (
        grouped_queries,
        lambda: {"q": linear(6, 30), "k": linear(6, 10), "v": linear(6, 10), "o": linear(30, 2)},
        SEQUENCE,
        [(2,), (2, 3), (2, 5), (2, 5)],
    ),
    "softmax across heads": (
        lambda m, x: m.b(m.a(x).unflatten(-1, (3, 4)).softmax(-2).flatten(2)),
        lambda: {"a": linear(6, 12), "b": linear(12, 2)},
        SEQUENCE,
        [(4,), (4, 3)],
    ),
    "one layer twice": (
        lambda m, x: m.c(m.b(m.b(m.a(x).relu()).relu()).relu()),
        lambda: {"a": linear(6, 5), "b": linear(5, 5), "c": linear(5, 2)},
        SEQUENCE,
        [(5,)],
    ),
    "bilinear": (
        lambda m, x: m.b(((h := m.a(x))[..., None] * h[..., None, :]).flatten(2)),
        lambda: {"a": linear(6, 3), "b": linear(9, 2)},
        SEQUENCE,
        [(3,)],
    ),
    "weight norm": (
        lambda m, x: m.b(m.a(x).relu()),
        lambda: {"a": nn.utils.parametrizations.weight_norm(linear(6, 5)), "b": linear(5, 2)},
        SEQUENCE,
        [(5,)],
    ),
    "running sum": (
        lambda m, x: m.b(m.a(x).cumsum(-1)),
        lambda: {"a": linear(6, 5), "b": linear(5, 2)},
        SEQUENCE,
        [],
    ),
    "constants": (
        lambda m, x: m.b(m.a(x) + torch.arange(5.0)),
        lambda: {"a": linear(6, 5), "b": linear(5, 2)},
        SEQUENCE,
        [],
    ),
}


def opened(function, parts, shape):
    module = randomised(Wired(function, **parts).eval(), 0)
    return open_editable(module, torch.randn(shape, generator=torch.Generator().manual_seed(0)))


def assert_same_outputs(editable, edits):
    with editable.rewritten(edits).open() as model:
        found = model.run(editable.inputs)
    for name, expected in editable.model.run(editable.inputs).items():
        assert np.abs(found[name] - expected).max() < 1e-4 * np.abs(expected).max()


def free_shapes(editable):
    return sorted(group.shape for group in editable.coupling.groups if group.pinned is None)


@pytest.mark.parametrize("name", CASES)
def test_the_groups_are_those_of_the_wiring(name):
    function, parts, shape, expected = CASES[name]
    editable = opened(function, parts(), shape)
    assert free_shapes(editable) == expected
    assert_same_outputs(editable, random_edits(editable.coupling))


@pytest.mark.parametrize("name", ZOO)
def test_every_move_in_a_published_architecture_is_a_symmetry(name):
    editable = open_editable(ZOO[name].build(), ZOO[name].example())
    edits = random_edits(editable.coupling)
    assert any((array != weight.read()).any() for weight, array in edits.items())
    assert_same_outputs(editable, edits)


def test_a_llama_has_its_stream_its_heads_and_a_scale_for_each_rotary_pair():
    groups = open_editable(ZOO["llama"].build()).coupling.groups
    assert Counter((x.shape, x.pinned is None, bool(x.scalings)) for x in groups) == {
        ((32,), True, True): 1,
        ((48,), True, True): 2,
        ((2,), True, False): 2,
        ((2, 2), True, False): 2,
        ((2, 8), True, True): 2,
        ((2, 4), False, True): 2,
    }


@pytest.mark.parametrize("seed", range(60))
def test_random_runs_of_views_between_two_layers(seed):
    rng = np.random.default_rng(seed)

    def step(shape):
        axis = int(rng.integers(1, len(shape)))
        size = shape[axis]
        start, factor = int(rng.integers(size)), int(rng.choice([2, 3, 4]))
        options = [
            lambda h: h.flatten(1),
            lambda h: h.transpose(1, -1).contiguous(),
            lambda h: h.roll(start, axis),
            lambda h: h.flip(axis),
            lambda h: h.narrow(axis, start // 2, size - start // 2).relu(),
            lambda h: torch.cat([h, h.tanh()], axis),
            lambda h: h.repeat_interleave(2, axis),
            lambda h: h * h.sum(axis, keepdim=True),
            lambda h: h.softmax(axis),
            lambda h: h + h.select(axis, start).unsqueeze(axis),
        ]
        if size % factor == 0:
            options += [lambda h: h.unflatten(axis, (factor, -1))] * 5
            options += [lambda h: h.chunk(factor, axis)[0] * h.chunk(factor, axis)[-1]] * 2
        return options[rng.integers(len(options))]

    steps, sample = [], torch.zeros(2, 24)
    for _ in range(5):
        steps.append(step(sample.shape))
        sample = steps[-1](sample)

    def function(m, x):
        h = m.a(x)
        for each in steps:
            h = each(h)
        return m.b(h.flatten(1))

    editable = opened(function, {"a": linear(6, 24), "b": linear(sample[0].numel(), 3)}, (2, 6))
    assert_same_outputs(editable, random_edits(editable.coupling, seed))


def test_an_unknown_operator_is_named_and_its_axes_stay():
    parts = {"a": linear(6, 5), "b": linear(5, 7), "c": linear(7, 2)}
    editable = opened(lambda m, x: m.c(m.b(torch.special.i0(m.a(x))).relu()), parts, SEQUENCE)
    assert free_shapes(editable) == [(7,)]
    (note,) = editable.coupling.left_alone
    assert "a.weight" in note
    assert "i0" in note


def test_channels_that_an_unused_head_may_read_stay():
    parts = {"a": linear(6, 5), "b": linear(5, 7), "c": linear(7, 2), "for_training": linear(5, 3)}
    editable = opened(lambda m, x: m.c(m.b(m.a(x).relu()).relu()), parts, SEQUENCE)
    assert free_shapes(editable) == [(7,)]
    assert "for_training.weight" in editable.coupling.left_alone[0]


def test_the_statistics_of_a_batch_norm_are_never_rescaled():
    parts = {"a": conv(3, 4), "n": nn.BatchNorm2d(4), "b": conv(4, 2)}
    (group,) = opened(lambda m, x: m.b(m.n(m.a(x)).relu()), parts, IMAGE).coupling.groups
    (scaling,) = (x for x in group.scalings if not x.is_sign)
    powers = {power.block.weight.name: power.exponent for power in scaling.powers}
    assert powers == {"n.weight": 1, "n.bias": 1, "b.weight": -1}


def test_deleting_channels_cuts_every_tensor_that_holds_them():
    editable = opened(CASES["grouped"][0], CASES["grouped"][1](), IMAGE)
    group = next(x for x in editable.coupling.groups if x.shape == (2, 3))
    cut = editable.coupling.selected({group: np.array([[0, 2], [1, 2]])})
    found, module = {weight.name: x for weight, x in cut.items()}, editable.side.source
    assert np.array_equal(found["a.weight"], module.a.weight[[0, 2, 4, 5]])
    assert np.array_equal(found["b.weight"][:4], module.b.weight[:4, [0, 2]])
    assert np.array_equal(found["b.weight"][4:], module.b.weight[4:, [1, 2]])
