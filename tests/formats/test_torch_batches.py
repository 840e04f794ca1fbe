"""A module whose path depends on the size of the batch, or on the mode, is no single network."""

from types import SimpleNamespace

import numpy as np
import pytest

import netident as ni

torch = pytest.importorskip("torch")
LIMIT = 3000


class Doubling(torch.nn.Module):
    def __init__(self, when):
        super().__init__()
        self.when, self.config = when, SimpleNamespace(sizes={"special": 47})
        self.a, self.b = torch.nn.Linear(4, 6), torch.nn.Linear(6, 2)

    def forward(self, x):
        y = self.b(self.a(x.view(x.size(0), -1)).relu())
        return 2 * y if self.when(self, x) else y


def is_large(count):
    return count > 20_000


@pytest.mark.parametrize(
    ("when", "cause"),
    [
        (lambda _, x: len(x) > 64, "batch of 65"),
        (lambda _, x: x.shape[0] == 17, "batch of 17"),
        (lambda _, x: x.size(0) % 7 == 0, "batch of 7"),
        (lambda _, x: x.numel() >= 4000, "batch of 1,024"),
        (lambda _, x: len(x) >= LIMIT, "batch of 3,000"),
        (lambda _, x: is_large(len(x)), "batch of 20,001"),
        (lambda self, x: len(x) == self.config.sizes["special"], "batch of 47"),
        (lambda self, x: x.size(0) == len(self.config.sizes) * 7 * 11, "batch of 77"),
        (lambda _, x: len(x) == 1, "batch of 1,"),
        (lambda *_: torch.is_grad_enabled(), "gradients are on"),
        (lambda _, x: x.requires_grad, "gradients are on"),
        (lambda *_: torch.is_inference_mode_enabled(), "inference mode"),
    ],
)
def test_a_path_that_one_run_does_not_take_is_found(when, cause):
    with pytest.raises(ni.InputError, match=cause):
        ni.from_torch(Doubling(when))


class Chunked(torch.nn.Linear):
    def forward(self, x):
        return torch.cat([torch.nn.Linear.forward(self, part) for part in x.split(100)])


class Truncated(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y[500:] = 0
        return y


def test_chunks_that_are_treated_alike_are_one_network():
    module, x = Chunked(4, 2).double(), torch.randn(250, 4, dtype=torch.float64)
    network = ni.from_torch(module)
    np.testing.assert_allclose(network(x.numpy()), module(x).detach(), atol=1e-14)
    assert not network.scope


def test_a_slice_of_the_batch_is_found():
    with pytest.raises(ni.InputError, match="batch of 501"):
        ni.from_torch(Truncated(4, 2))


@pytest.mark.parametrize(
    "when",
    [
        lambda _, x: x.shape[0] > 10**9,
        lambda self, x: len(x) == len(self.config.sizes) * 7 * 11,
        lambda _, x: x.size(0) * 3 - 1 == 230,
    ],
)
def test_sizes_that_cannot_all_be_tried_are_named_as_left_out(when):
    (scope,) = ni.from_torch(Doubling(when)).scope
    assert "other sizes" in scope.left_out[0]


@pytest.mark.parametrize(
    "when", [lambda _, x: x.shape[1] != 4, lambda _, x: x.dim() > 2 or x.size(0) == 0]
)
def test_a_check_of_the_shape_leaves_nothing_out(when):
    assert not ni.from_torch(Doubling(when)).scope
