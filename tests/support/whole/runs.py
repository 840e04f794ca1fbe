"""Small CNNs and transformers, trained on the digits and on a made-up language."""

from functools import cache

import numpy as np
import torch
from torch import nn

from tests.support.runs import table

WORDS, LENGTH = 40, 12


def cnn(widths=(16, 32)):
    first, second = widths
    return nn.Sequential(
        *(nn.Conv2d(1, first, 3), nn.ReLU(), nn.Conv2d(first, second, 3, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(4 * second, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


class Residual(nn.Sequential):
    def __init__(self, width):
        halves = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)) for _ in range(2)]
        super().__init__(*halves[0], nn.ReLU(), *halves[1])

    def forward(self, x):
        return torch.relu(x + super().forward(x))


def resnet(width=24, blocks=2):
    stem = nn.Conv2d(1, width, 4, 2), nn.BatchNorm2d(width), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
    return nn.Sequential(*stem, *(Residual(width) for _ in range(blocks)), *head)


class Transformer(nn.Module):
    def __init__(self, depth=2, width=24, inner=64):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, width), nn.Embedding(LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, inner, 0.0, "gelu", batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, WORDS)

    def forward(self, ids):
        x = self.words(ids) + self.places.weight[: ids.shape[1]]
        for block in self.blocks:
            x = block(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1]))
        return self.head(x)


@cache
def data_for(kind):
    if kind is not Transformer:
        X, y = table("digits")
        return torch.tensor(X, dtype=torch.float32).reshape(-1, 1, 8, 8), torch.tensor(y)
    # Each word follows from one of the two before it, by a table.
    rng = np.random.default_rng(0)
    following, text = rng.integers(WORDS, size=(2, WORDS)), rng.integers(WORDS, size=(2000, 13))
    for place in range(2, LENGTH + 1):
        back = rng.integers(2, size=len(text))
        text[:, place] = following[back, text[np.arange(len(text)), place - 1 - back]]
    return torch.tensor(text[:, :-1]), torch.tensor(text[:, 1:])


def example_for(kind):
    return data_for(kind)[0][:2]


def train(kind, seed, decay=0.0, steps=400, *, start=None, rows=slice(None), rate=1e-2):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        module = (kind() if start is None else start).train().requires_grad_()
        X, y = (x[rows] for x in data_for(kind))
        adam = torch.optim.Adam(module.parameters(), rate, weight_decay=decay, fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(adam, 1, 0, steps)
        for batch in torch.randint(len(X), (steps, 32)):
            adam.zero_grad()
            nn.functional.cross_entropy(
                module(X[batch]).flatten(0, -2), y[batch].ravel()
            ).backward()
            adam.step()
            schedule.step()
    return module.eval().requires_grad_(False)


def with_noise(module, level, seed=0):
    """In place: each matrix moved by this share of its own deviation."""
    rng = torch.Generator().manual_seed(seed)
    for tensor in (x.data for x in module.parameters() if x.ndim > 1):
        tensor += level * tensor.std() * torch.randn(tensor.shape, generator=rng)
    return module
