"""A rewritten module must also do in training what the original does."""

import copy

import pytest

import netident as ni
from netident.rewriting.editable import open_editable

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))
PATHS = {
    "a shared head": lambda net, h, g: net.head(g) + net.head(h),
    "returned features": lambda _, h, g: torch.cat([h, g], 1),
    "a skip": lambda net, h, g: net.head(g + h),
    "a tied decoder": lambda net, _, g: g @ net.first.weight,
    "a stated width": lambda net, _, g: net.head(g.view(-1, 8)),
    "a squashing": lambda net, _, g: net.head(g.tanh()),
}
NOISES = {
    "dropout": lambda g: functional.dropout(g, 0.5, True),
    "a drawn mask": lambda g: g * torch.empty_like(g).bernoulli_(0.9) / 0.9,
    "added noise": lambda g: g + torch.randn_like(g),
    "a batch's statistics": lambda g: functional.batch_norm(g, None, None, training=True),
}


class Net(nn.Module):
    def __init__(self, path, seed, norm):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.head = nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.path, self.norm = path, norm

    def forward(self, x):
        h = self.first(functional.layer_norm(x, [6]) if self.norm else x).relu()
        g = self.second(h).relu()
        return self.path(self, h, g) if self.training else self.head(g)


def assert_same_in_both_modes(a, b):
    for mode in (True, False):
        torch.testing.assert_close(a.train(mode)(X), b.train(mode)(X))


@pytest.mark.parametrize("norm", [False, True], ids=["dense", "whole"])
@pytest.mark.parametrize("name", PATHS)
def test_align_keeps_what_only_training_computes(name, norm):
    a, b = (Net(PATHS[name], seed, norm) for seed in (0, 1))
    assert_same_in_both_modes(b, ni.align(a, b, example=X).model)


def test_layers_that_training_ties_move_together():
    a = Net(PATHS["a shared head"], 0, norm=True)
    b, order = copy.deepcopy(a), torch.arange(8).roll(3)
    for layer in (b.first, b.second):
        layer.weight.data, layer.bias.data = layer.weight[order], layer.bias[order]
    for layer in (b.second, b.head):
        layer.weight.data = layer.weight[:, order]
    torch.testing.assert_close(ni.align(a, b, example=X).model.state_dict(), a.state_dict())


@pytest.mark.parametrize("name", PATHS)
def test_reduce_keeps_what_only_training_computes(name):
    net = Net(PATHS[name], 0, norm=True).requires_grad_(False)
    net.second.weight[:, 0] = net.head.weight[:, 1] = 0
    for layer, value in ((net.first, 1), (net.second, 2)):
        layer.weight[2], layer.bias[2] = 0, value
    assert_same_in_both_modes(net, ni.reduce(net, example=X).model)


@pytest.mark.parametrize("name", NOISES)
def test_noise_holds_no_channel_in_place(name):
    net = Net(lambda net, _, g: net.head(NOISES[name](g)), 0, norm=True)
    editable = open_editable(net, X)
    assert [(x.size, x.pinned) for x in editable.coupling.groups].count((8, None)) == 2
    assert not editable.training.notes


def test_a_path_that_cannot_be_followed_is_named_and_changes_nothing():
    def path(net, *_):
        net.head.weight.data = 2 * net.head.weight
        raise ValueError("targets are needed")

    a, b = (Net(path, seed, norm=True) for seed in (0, 1))
    before = copy.deepcopy(b.state_dict())
    assert "training cannot be followed: targets are needed" in str(ni.align(a, b, example=X))
    torch.testing.assert_close(b.state_dict(), before, rtol=0, atol=0)
