"""Deep networks of hard gates, such as MobileNetV3, and long products of any gates."""

import copy

import pytest

import netident as ni

pytest.importorskip("torch")

import torch
from torch import nn
from torch.nn import functional

SPELLINGS = {
    "hardswish": functional.hardswish,
    "hardsigmoid": lambda x: x * functional.hardsigmoid(x),
    "relu6": lambda x: x * (functional.relu6(x + 3) / 6),
}


class Gated(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.activation = nn.ModuleList(nn.Linear(8, 8) for _ in range(20)), activation

    def forward(self, x):
        for layer in self.layers:
            x = x + self.activation(layer(x))
        return x


def verdict(a, b):
    return ni.compare(a, b, example=torch.zeros(1, 8), timeout=0).verdict


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_deep_chain_of_gates_is_equivalent_however_it_is_spelled(name):
    assert verdict(Gated(functional.hardswish), Gated(SPELLINGS[name])) == "equivalent"


@pytest.mark.parametrize("place", [0, 10, 19])
def test_a_change_shows_behind_a_gate_that_is_all_but_always_shut(place):
    a = Gated(functional.hardswish).requires_grad_(False)
    a.layers[place].bias[0] = -1000
    b = copy.deepcopy(a)
    b.layers[place].weight[0, 0] += 0.1
    assert verdict(a, b) != "equivalent"


GATES = {
    "tanh": torch.tanh,
    "sigmoid": lambda x: torch.sigmoid(x - 3),
    "complement": lambda x: 1 - torch.sigmoid(3 - x),
    "hard sigmoid": lambda x: functional.hardsigmoid(x - 3),
    "softmax": lambda x: torch.stack([x - 3, -x], -1).softmax(-1)[..., 0],
}


class Product(nn.Module):
    """All its gates are shut for inputs of ordinary size, and open for a first input of 1,000."""

    def __init__(self, gate, count, weight):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.gates, self.gate = nn.Linear(8, 8), nn.Linear(8, count), gate
        self.weight = nn.Parameter(torch.tensor(weight))

    def forward(self, x):
        term = self.weight
        for each in self.gate((self.gates(x) / 4 + x[:, :1]) / 100).split(1, 1):
            term = term * each
        return self.first(x).tanh() + term


@pytest.mark.parametrize("count", [3, 5, 6, 12, 32])
@pytest.mark.parametrize("name", GATES)
def test_the_weight_of_a_long_product_of_gates_is_compared(name, count):
    a, same, other = (Product(GATES[name], count, weight) for weight in (1.0, 1.0, 1.5))
    x = 1000 * torch.eye(1, 8)
    assert (a(x) - other(x)).abs().min() > 0.4
    assert verdict(a, same) == "equivalent" != verdict(a, other)
