"""Small ResNets and transformers trained on scikit-learn's digits, and the loss between two."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

TRAINED = Path(tempfile.gettempdir(), "netident-independent-runs")
"""Runs are kept between cases, since training takes far longer than aligning."""
_TRAINING_ROWS = 1400


def digits():
    """Training inputs and labels, then held-out ones."""
    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(X))
    X = torch.tensor(X[order] / 8 - 0.6, dtype=torch.float32).reshape(-1, 1, 8, 8)
    y = torch.tensor(y[order])
    return X[:_TRAINING_ROWS], y[:_TRAINING_ROWS], X[_TRAINING_ROWS:], y[_TRAINING_ROWS:]


def _normalised(inputs, outputs, size, stride=1):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.first = _normalised(inputs, outputs, 3, stride)
        self.second = _normalised(outputs, outputs, 3)
        self.shortcut = _normalised(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    def __init__(self, width=16, depth=1):
        super().__init__()
        self.stem = _normalised(1, width, 3)
        stages = (width, width, 1), (width, 2 * width, 2), (2 * width, 4 * width, 2)
        sizes = [x for stage in stages for x in (stage, *[(stage[1], stage[1], 1)] * (depth - 1))]
        self.blocks = nn.Sequential(*(Residual(*x) for x in sizes))
        self.head = nn.Linear(4 * width, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x).relu()).mean((2, 3)))


class ResNet20(ResNet):
    def __init__(self):
        super().__init__(16, 3)


class WideResNet20(ResNet):
    """Four times as wide. Git Re-Basin's paper has ResNet-20 at up to 32 times."""

    def __init__(self):
        super().__init__(64, 3)


class Transformer(nn.Module):
    """Each row of the image is a token."""

    def __init__(self, width=48, depth=2):
        super().__init__()
        self.embedding = nn.Linear(8, width)
        self.positions = nn.Parameter(0.1 * torch.randn(8, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(depth))
        self.layers = nn.Sequential(*layers)
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        tokens = self.layers(self.embedding(x[:, 0]) + self.positions)
        return self.head(self.norm(tokens).mean(1))


def trained(kind, seed, epochs=8):
    torch.manual_seed(seed)
    model, path = kind(), TRAINED / f"{kind.__name__}-{seed}-{epochs}.pt"
    if not path.exists():
        X, y, _, _ = digits()
        optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        batches = [x for _ in range(epochs) for x in torch.randperm(len(X)).split(100)]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, len(batches))
        for rows in batches:
            optimiser.zero_grad()
            nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
        TRAINED.mkdir(exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model.eval()


@torch.no_grad()
def barrier(a, b, X, y):
    """The most by which the loss on the line from A to B exceeds the line between their losses."""
    between, shares, losses = copy.deepcopy(a), np.linspace(0, 1, 7), []
    for share in shares:
        pairs = zip(a.state_dict().items(), b.state_dict().values(), strict=True)
        between.load_state_dict({key: (1 - share) * x + share * z for (key, x), z in pairs})
        losses.append(nn.functional.cross_entropy(between(X), y).item())
    return float(np.max(losses - np.interp(shares, [0, 1], [losses[0], losses[-1]])))
