"""`from_torch` on the ways in which people write `forward`, with the module as the reference."""

import itertools
import math
import warnings
from functools import reduce

import numpy as np
import pytest

from netident.comparison import Verdict, compare
from netident.errors import InputError
from netident.formats import from_torch

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class After(nn.Module):
    """A function of a dense layer's 12 outputs."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.fc, self.norm = function, nn.Linear(4, 12), nn.LayerNorm(12)
        self.register_buffer("kept", torch.zeros(12))

    def forward(self, x):
        return self.function(self.fc(x))


def assert_matches(module, shape=(4,), atol=1e-12):
    network = from_torch(module, input_shape=shape)
    rows = np.random.default_rng(1).normal(size=(50, *shape)) * 3
    with torch.no_grad():
        expected = module.double().eval()(torch.tensor(rows)).reshape(50, -1)
    np.testing.assert_allclose(network(rows.reshape(50, -1)), expected, atol=atol)
    return network


def write_through_a_view(h):
    h[:, :2].relu_()
    h.t()[5] += h[:, 0]
    return h


def fill_a_new_tensor(h):
    out = h.new_full((len(h), 5), 7.0)
    out[:, 1:3] = h[:, 4:6].tanh()
    out[:, 4] *= 2
    return out


def gelu_by_tanh(h):
    return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h.pow(3))))


MASK = torch.arange(12) % 3 == 0
READABLE = {
    "attributes": lambda h: h * (1.001 if h.is_cuda or h.is_sparse or h.is_meta else 1),
    "is_tensor": lambda h: h + 9 * torch.is_tensor(h),
    "to": lambda h: h.to(h.device).to(h.dtype).type_as(h).cpu().relu(),
    "clamp_min": lambda h: h.clamp_min(0.5) + h.clamp_max(-1) + torch.clamp(h, min=0),
    "maximum": lambda h: torch.maximum(h[:, :6], h[:, 6:]) - torch.min(h[:, :6], h[:, 6:]),
    "view": write_through_a_view,
    "scratch": fill_a_new_tensor,
    "index": lambda h: h[:, [3, 3, 0]].flip(1).roll(1, 1).repeat(1, 2),
    "where": lambda h: torch.where(MASK, h, 2 - h.relu()).masked_fill(MASK.roll(1), 3),
    "whole numbers": lambda h: torch.cat([h, torch.full((len(h), 2), 5)], 1),
    "pad": lambda h: functional.pad(functional.pad(h, (1, 2), value=3), (2, 0), "reflect"),
    "einsum": lambda h: torch.einsum("bij,jk->bik", h.view(-1, 3, 4), torch.eye(4).to(h) + 1),
    "left product": lambda h: torch.arange(6.0).view(2, 3).to(h) @ h.view(-1, 3, 4),
    "log_sigmoid": functional.logsigmoid,
    "log of softmax": lambda h: h.softmax(1).log(),
    "inference mode": torch.inference_mode()(lambda h: functional.softsign(h.reshape(-1, 2, 6))),
}


@pytest.mark.parametrize("name", READABLE)
def test_forward_is_followed(name):
    assert_matches(After(READABLE[name]))


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        (lambda h: h * torch.sigmoid(h), "silu"),
        (lambda h: (h + 1).sigmoid() * 2, "sigmoid"),
        (lambda h: torch.sigmoid(1.702 * h).mul_(h), "silu"),
        (lambda h: h * 0.5 * (1 + torch.erf(h / math.sqrt(2))), "gelu"),
        (gelu_by_tanh, "gelu_tanh"),
    ],
)
def test_spelled_out_activations(function, activation):
    assert assert_matches(After(function)).layers[0].activation.name == activation


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (nn.AvgPool1d(3, 2, 1), (2, 7)),
        (nn.AvgPool1d(2), (7,)),
        (nn.AvgPool2d(2), (4, 5)),
        (nn.AvgPool3d(2, 1), (1, 3, 3, 3)),
        (nn.AvgPool3d([2]), (4, 4, 4)),
        (nn.AdaptiveAvgPool1d(3), (2, 7)),
        (nn.AdaptiveAvgPool2d(1), (2, 3, 3)),
        (nn.AdaptiveAvgPool2d((3, 2)), (2, 5, 5)),
        (nn.Upsample(scale_factor=2), (1, 2, 3)),
        (nn.Conv2d(2, 2, 3, padding="same", padding_mode="circular", groups=2), (2, 3, 4)),
        *(
            (nn.AvgPool2d((3, 2), 2, 1, ceil, padding), (2, 6, 5))
            for ceil, padding in itertools.product([False, True], repeat=2)
        ),
    ],
    ids=str,
)
def test_pooling_and_resampling(pool, shape):
    assert_matches(pool, shape)


def test_pruned_and_reparametrised_layers():
    from torch.nn.utils import parametrizations, prune

    module = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 2)).double()
    prune.l1_unstructured(module[0], "weight", 0.5)
    parametrizations.weight_norm(module[2])
    parametrizations.spectral_norm(module[3])
    assert_matches(module)


def swallow_the_refusal(h):
    try:
        return h * (2 if h[0, 0] > 1e6 else 1)
    except ValueError:
        return h


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: h * h.roll(1, 1), "multiplies two computed values"),
        (lambda h: h * torch.sigmoid(h.flip(1)), "multiplies two computed values"),
        (lambda h: (h * torch.sigmoid(h + 1e-9)).relu(), "multiplies two computed values"),
        (lambda h: h.erf().sum(1), "calls erf"),
        (lambda h: h - h.mean(0), "mixes the samples"),
        (lambda h: h.flip(0), "mixes the samples"),
        (functional.dropout, "at random"),
        (lambda h: h + 1e-9 * torch.randn(12), "at random"),
        (lambda h: h * (h == 0), "calls eq"),
        (lambda h: h if h[0, 0] else -h, "branches"),
        (lambda h: h if h[0, 0].item() < 1e6 else -h, "branches"),
        (lambda h: h if h.tolist()[0][0] < 1e6 else -h, "branches"),
        (lambda h: h if np.asarray(h).max() < 1e6 else -h, "branches"),
        (lambda h: h if torch.tensor([h[0, 0]]) < 1e6 else -h, "branches"),
        (lambda h: h if torch.Tensor([h[0, 0]]) < 1e6 else -h, "branches"),
        (lambda h: -h if torch.equal(h, -h) else h, "branches"),
        (lambda h: h * len(h.nonzero()), "calls nonzero"),
        (swallow_the_refusal, "branches"),
        (lambda h: h.long().float(), "into torch.int64"),
        (lambda h: h.view(torch.int32).view(torch.float32), "into torch.int32"),
        (lambda h: h * (1 + 1e-9 * len(h)), "other values"),
        (lambda h: h + 1e-9 * np.random.default_rng().uniform(1, 9), "other values"),
        (lambda h: h + 1e-3 * torch.overrides.has_torch_function_unary(h), "other values"),
        (lambda h: h @ torch.ones(3, 3), "Give input_shape"),
    ],
)
def test_what_cannot_be_followed_is_refused(function, message):
    with warnings.catch_warnings(action="ignore"), pytest.raises(InputError, match=message):
        from_torch(After(function))


def test_a_refusal_names_the_module_and_leaves_it_unchanged():
    module = After(lambda h: module.norm(h))
    with pytest.raises(InputError, match='module "norm" calls layer_norm'):
        from_torch(module)
    module.function = lambda h: h + module.kept.add_(h[0])
    with pytest.raises(InputError, match="outlives the call"):
        from_torch(module)
    assert not module.kept.any()


def test_a_counter_shows_through_coarse_arithmetic():
    calls = itertools.count()
    with pytest.raises(InputError, match="keep state"):
        from_torch(After(lambda h: h + 1e-7 * next(calls)).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(4))
def test_rounding_never_fails_the_check(dtype, seed):
    torch.manual_seed(seed)
    steps = [nn.Linear(6, 40), nn.BatchNorm1d(40), nn.Softplus(), nn.Linear(40, 40), nn.GELU()]
    module = nn.Sequential(*steps, nn.Linear(40, 3))
    with torch.no_grad():
        module[1].running_mean += 50
        module[0].bias += 50
        module[3].weight *= 10.0 ** (seed + 1)
    assert from_torch(module.to(dtype)).layout == "6-40-40-3"


@pytest.mark.parametrize(
    "narrow",
    [lambda h: h.bfloat16().float(), lambda h: torch.empty_like(h).half().copy_(h).to(h)],
)
def test_a_narrowing_cast_is_rounding(narrow):
    plain, cast = (from_torch(After(f)) for f in (torch.relu, lambda h: narrow(h).relu()))
    assert compare(plain, cast, exact=True, timeout=1).verdict is not Verdict.EQUIVALENT
    assert not compare(plain, cast).exact


def test_autocast_and_inference_mode():
    module = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.ReLU(), nn.Linear(5, 2))
    plain = from_torch(module)
    with torch.inference_mode():
        assert compare(plain, from_torch(module)).exact
    with torch.autocast("cpu", torch.bfloat16):
        assert from_torch(module).precision.name.startswith("bfloat16")


def test_a_float16_module_overflows_where_its_type_does():
    module = nn.Sequential(nn.Linear(1, 4), nn.ReLU(), nn.Linear(4, 1)).half()
    half, full = from_torch(module), from_torch(module.float())
    assert compare(half, full, box=(0, 2e5), atol=1e3).verdict is not Verdict.EQUIVALENT


def test_the_switch_in_softplus_is_named_where_the_type_can_show_it():
    assert from_torch(After(functional.softplus)).scope == ()
    assert "beyond 20" in from_torch(After(functional.softplus).double()).scope[0].left_out[0]


STEPS = [
    *(READABLE[name] for name in ("clamp_min", "view", "where", "log_sigmoid")),
    lambda h: h * h.sigmoid(),
    lambda h: h.view(-1, 3, 4).transpose(1, 2).flatten(1),
    lambda h: h.view(-1, 3, 4).permute(2, 0, 1).tanh().permute(1, 2, 0).reshape(-1, 12),
    lambda h: torch.stack(h.chunk(2, 1)[::-1], 2).flatten(1),
    lambda h: h.clone().sub_(h.mean(1, keepdim=True), alpha=0.3).abs_(),
    lambda h: functional.prelu(h, torch.linspace(-1, 1, 12).to(h)),
    lambda h: functional.avg_pool1d(h[:, None], 3, 1, 1)[:, 0] + h,
    lambda h: h.view(-1, 3, 4).tril().flatten(1) + h[:, :1].expand(-1, 12),
]


@pytest.mark.parametrize("seed", range(20))
def test_random_programs(seed):
    chosen = np.random.default_rng(seed).choice(STEPS, 6)
    assert_matches(After(lambda h: reduce(lambda x, step: step(x), chosen, h)).double(), atol=1e-8)


def test_a_compiled_module_is_read_as_it_was_written():
    module = After(torch.tanh)
    with warnings.catch_warnings(action="ignore"):
        assert compare(from_torch(torch.compile(module, backend="eager")), from_torch(module)).exact


def test_a_path_for_a_lone_sample_is_seen():
    class Lone(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + (len(x) == 1)

    with pytest.raises(InputError, match="size of the batch"):
        from_torch(Lone(3, 2))
