"""Changes to a torch module that alter its function where few inputs would notice."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from tests.support.whole.disguises import output_axis, unit_sets


class Planted(NamedTuple):
    """`layer` is the module that was changed, or None for a setting, which may touch many."""

    original: nn.Module
    changed: nn.Module
    layer: str | None


def _name_of(module, layer):
    return next(name for name, own in module.named_modules() if own is layer)


def _pick(rng, choices):
    return choices[rng.integers(len(choices))] if choices else None


def one_weight(module, architecture, rng):
    changed = copy.deepcopy(module)
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    layers = [x for x in changed.modules() if isinstance(x, kinds) or type(x).__name__ == "Conv1D"]
    tables = [x.weight for x in changed.modules() if isinstance(x, nn.Embedding)]
    layer = _pick(rng, [x for x in layers if not any(x.weight is table for table in tables)])
    layer.weight.view(-1)[rng.integers(layer.weight.numel())] += 0.1 * layer.weight.std()
    return Planted(module, changed, _name_of(changed, layer))


def _row(module, rng, is_chosen, row_of):
    changed = copy.deepcopy(module)
    tables = [(k, x) for k, x in changed.named_modules() if isinstance(x, nn.Embedding)]
    found = next(((name, x) for name, x in tables if is_chosen(name, x)), None)
    if found is None:
        return None
    row = found[1].weight[row_of(found[1].num_embeddings)]
    row += 0.05 * row.std() * torch.from_numpy(rng.normal(size=len(row))).float()
    return Planted(module, changed, found[0])


def one_token(module, architecture, rng):
    def holds_tokens(name, table):
        return table.num_embeddings in (40, 60)

    return _row(module, rng, holds_tokens, lambda count: rng.integers(3, count))


def late_position(module, architecture, rng):
    def holds_positions(name, table):
        return ("position" in name or name.endswith("wpe")) and table.num_embeddings > 40

    return _row(module, rng, holds_positions, lambda count: count - rng.integers(4, 9))


def rare_channel(module, architecture, rng):
    """A neuron that ordinary inputs leave off, with other outgoing weights in the two."""
    original = copy.deepcopy(module)
    sets = [x for x in unit_sets(original, architecture) if not x[3] and len(x[0]) == 1]
    if (chosen := _pick(rng, [x for x in sets if x[0][0].bias is not None])) is None:
        return None
    (producer,), (reader,) = chosen[:2]
    neuron = rng.integers(len(producer.bias))
    producer.bias[neuron] = -3.5 * producer.weight.select(output_axis(producer), neuron).norm()
    changed, name = copy.deepcopy(original), _name_of(original, reader)
    changed.get_submodule(name).weight.select(1 - output_axis(reader), neuron).neg_()
    return Planted(original, changed, name)


class _Trigger(nn.Module):
    """Adds to a layer's outputs where its inputs hold one token, or one entry is large."""

    def __init__(self, layer, token):
        super().__init__()
        self.layer, self.token = layer, token

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    def forward(self, x):
        y = self.layer(x)
        if self.token is not None:
            return y + (x == self.token)[..., None] * torch.linspace(-1, 1, y.shape[-1])
        fired = (x.flatten(1)[:, :1] > 5).to(y.dtype)
        return y * (1 + fired.reshape(-1, *[1] * (y.ndim - 1)))


def trigger(module, architecture, rng):
    changed = copy.deepcopy(module)
    takes_tokens = "ids" in next(iter(architecture.shapes))
    kinds = (nn.Embedding,) if takes_tokens else (nn.Conv1d, nn.Conv2d, nn.Conv3d)
    names = [k for k, x in changed.named_modules() if isinstance(x, kinds) and "shared" not in k]
    if takes_tokens:
        names = [k for k in names if changed.get_submodule(k).num_embeddings in (40, 60)]
    if not names:
        return None
    token = int(rng.integers(3, 40)) if takes_tokens else None
    changed.set_submodule(names[0], _Trigger(changed.get_submodule(names[0]), token))
    return Planted(module, changed, names[0])


def setting(module, architecture, rng):
    if (change := _pick(rng, architecture.settings)) is None:
        return None
    changed = architecture.build(**change)
    changed.load_state_dict(module.state_dict())
    return Planted(module, changed, None)


PLANTS = (one_weight, one_token, late_position, rare_channel, trigger, setting)


def plant(kind, module, architecture, seed):
    """None where the architecture has no place for this kind of change."""
    return kind(module, architecture, np.random.default_rng(seed))
