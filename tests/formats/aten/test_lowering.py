"""Programs are held to their modules in float64, at inputs other than those that were traced."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402
from torch.nn import functional as f  # noqa: E402

from netident.formats.aten.ports import open_module  # noqa: E402
from netident.model import Op, interpret  # noqa: E402


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def lowered(function, shape):
    module = Calls(function).double()
    for tensor in (*module.parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data.uniform_(0.2, 1, generator=torch.Generator().manual_seed(tensor.numel()))
    first, second = np.random.default_rng(0).normal(size=(2, *shape))
    model = open_module(module, example=first)
    return model, model.lower({"x": first}), {"x": second}


def check(function, shape):
    model, program, inputs = lowered(function, shape)
    labels = [node.detail.label for node in program.nodes if node.op is Op.OPAQUE]
    assert (labels, program.guards) == ([], ())
    found, expected = interpret(program, inputs), model.run(inputs)
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, rtol=1e-7, atol=1e-8, strict=False)
        assert found[name].shape == array.shape


def written(write):
    def function(x):
        y = x * 2
        seen = y.transpose(0, 1)
        write(y, x)
        return y, seen

    return function


def attend(**options):
    return lambda x: f.scaled_dot_product_attention(x, x[:, :2] * 2, x[:, 2:] + 1, **options)


def rotate(x):
    turns = torch.polar(torch.ones(3, dtype=x.dtype), torch.arange(3, dtype=x.dtype))
    return torch.view_as_real(torch.view_as_complex(x.reshape(2, 4, 5, 3, 2)) * turns)


ROWS, BAND = torch.tensor([3, 0, 2]), torch.ones(5, 5, dtype=torch.bool).triu(-1)
ON_IMAGES = {
    "conv": nn.Conv2d(4, 6, (2, 3), (2, 1), (1, 2), (1, 2), groups=2),
    "conv same": nn.Conv2d(4, 2, (2, 3), padding="same", padding_mode="circular"),
    "conv transposed": nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2, dilation=2),
    "weight norm": nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2)),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last).relu().flatten(1),
    "max pool": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated max pool": nn.MaxPool2d(2, 1, dilation=2),
    "average pool": nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive pools": lambda x: f.adaptive_avg_pool2d(x, (3, 4)) + f.adaptive_max_pool2d(x, (3, 4)),
    "pools in 3-D": lambda x: f.avg_pool3d(x, 2) + f.max_pool3d(x, 2),
    **{
        f"{mode} {corners}": nn.Upsample((7, 4), mode=mode, align_corners=corners)
        for mode in ("bilinear", "bicubic")
        for corners in (False, True)
    },
    **{x: nn.Upsample(scale_factor=1.7, mode=x) for x in ("nearest", "nearest-exact", "bilinear")},
    "antialias": lambda x: f.interpolate(x, (2, 3), mode="bicubic", antialias=True),
    "linear": lambda x: f.interpolate(x[0], 9, mode="linear"),
    "trilinear": lambda x: f.interpolate(x[None], (3, 7, 4), mode="trilinear"),
    "batch norm": nn.BatchNorm2d(4),
    "batch statistics": nn.BatchNorm2d(4, track_running_stats=False),
    "instance norm": nn.InstanceNorm2d(4, affine=True),
    "group norm": nn.GroupNorm(2, 4),
    "layer norm": nn.LayerNorm((5, 6)),
    "rms norm": nn.RMSNorm(6, 1e-3),
    "local response": nn.LocalResponseNorm(3),
    "normalize": lambda x: f.normalize(x) + f.normalize(x, 1, -1) + x.std(1, keepdim=True),
    "pads": lambda x: [f.pad(x, (1, 2, 2, -1), m) for m in ("constant", "reflect", "replicate")],
    "shuffles": lambda x: (f.pixel_shuffle(x, 2), f.channel_shuffle(x, 2), f.unfold(x, 2, 1, 1)),
    **{
        kind.__name__: kind()
        for kind in (
            *(nn.ReLU6, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.GLU),
            *(nn.Hardswish, nn.Hardsigmoid, nn.Hardshrink, nn.Softshrink, nn.Softplus, nn.RReLU),
            *(nn.Softsign, nn.LogSigmoid, nn.Tanhshrink, nn.LeakyReLU, nn.Dropout),
        )
    },
    "early softplus": nn.Softplus(2, 1),
    "in place": nn.Sequential(nn.Linear(6, 3), nn.ReLU(inplace=True), nn.SiLU(inplace=True)),
    "attention": attend(enable_gqa=True, is_causal=True),
    "masked attention": attend(enable_gqa=True, attn_mask=BAND, scale=0.3),
    "a query with no key": attend(enable_gqa=True, attn_mask=BAND.tril(-1)),
    "complex rotation": rotate,
    "arithmetic": lambda x: (1 - x) / (x.exp() + 2**x) + x.abs().sqrt() - x.pow(3) % 2,
    "rounding": lambda x: (x.floor(), x.ceil(), x.long(), torch.div(x, 0.3, rounding_mode="trunc")),
    "logic": lambda x: (~(x > 0) | (x <= -1) & (x != 2), (x > 2).any(1), x.sign()),
    "extremes": lambda x: (*x.max(1), x.amin((0, 2)), x.argmin(), torch.max(x, -x), x.max()),
    "sorting": lambda x: (*x.topk(2, 1), *x.sort(), x.cumsum(2), x.logsumexp(1)),
    "einsum": lambda x: torch.einsum("abcd,aecd->eb", x, x).tril(),
    "joins": lambda x: torch.stack([x.flip(1), x.roll(2, -1)], 2).repeat(1, 2, 1, 1, 1),
    "views": lambda x: (x[1, :, ::2, 1:5:3].T, x.diagonal(1, 2, 3), x.unfold(3, 3, 2)),
    "indices": lambda x: (x[:, ROWS], x[:, ROWS, :, ROWS], x[:, ROWS, ROWS], x[:, :, BAND[2]]),
    "computed indices": lambda x: (x.gather(1, x.argmax(1, True)), x[:, x[0, :, 0].argmax(0)]),
    "scatter": lambda x: x.scatter(1, x.topk(2, 1)[1], x + 1).scatter_add(3, x.argmin(3, True), x),
    "one hot": lambda x: f.one_hot(x.argmax(1), 4),
    "write a slice": written(lambda y, x: y[:, 1:3, ::2].mul_(x[:, :2, :3])),
    "write a diagonal": written(lambda y, x: y.diagonal(0, 2, 3).zero_()),
    "write rows": written(lambda y, x: y.__setitem__((slice(None), ROWS), x[:, 1:])),
    "write under a mask": written(lambda y, x: y.__setitem__(x > 0, 3)),
    "write through data": written(lambda y, x: y.data.relu_()),
    "write to out": written(lambda y, x: torch.add(x, 1, out=y)),
    "add rows": written(lambda y, x: y.index_add_(1, torch.tensor([1, 1, 0, 2]), x, alpha=2)),
    "fill a new tensor": lambda x: x.new_empty(3, *x.shape).copy_(x)[1:].fill_(x.sum()),
}


@pytest.mark.parametrize("name", ON_IMAGES)
def test_operators(name):
    check(ON_IMAGES[name], (2, 4, 5, 6))


@pytest.mark.parametrize(
    "layer",
    [
        nn.LSTM(4, 3, 2, bidirectional=True),
        nn.GRU(4, 3, batch_first=True),
        nn.TransformerEncoderLayer(4, 2, 6, batch_first=True),
        nn.Sequential(nn.Conv1d(5, 2, 2), nn.MaxPool1d(2), nn.ConvTranspose1d(2, 2, 2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_sequence_layers(layer):
    check(layer, (2, 5, 4))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_embeddings(mode):
    table = torch.arange(20.0).reshape(5, 4).sin().double()
    check(lambda x: f.embedding_bag(x.argmax(1), table, mode=mode), (2, 5, 3))


def test_inference_mode():
    with torch.inference_mode():
        check(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Conv1d(5, 2, 2)), (2, 5, 4))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: torch.fft.rfft(x).real, "fft_r2c"),
        (lambda x: x.clone().cumprod_(1), "cumprod"),
        (lambda x: f.max_pool2d(x, 2, return_indices=True), "max_pool2d"),
        (lambda x: x.to(torch.float8_e4m3fn).double(), "float8_e4m3fn"),
        (lambda x: x.float().view(torch.int32) > 0, "the bits of float32"),
        (lambda x: torch.fake_quantize_per_tensor_affine(x.float(), 0.1, 0, -9, 9), "fake_quant"),
    ],
)
def test_unknown_operators_stay_runnable(function, name):
    _, program, inputs = lowered(function, (2, 4, 6))
    (label,) = [node.detail.label for node in program.nodes if node.op is Op.OPAQUE]
    assert name in label
    assert "as a whole" not in label
    expected = function(torch.tensor(inputs["x"]))
    expected = expected[-1] if isinstance(expected, tuple) else expected
    np.testing.assert_allclose([*interpret(program, inputs).values()][-1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x + x.tolist()[0][0],
        lambda x: torch.from_numpy(np.tanh(x.numpy())),
        lambda x: torch.tensor([x[0, 0], x[1, 1]]),
        lambda x: x[x > 0].sum(),
        lambda x: x.masked_select(x > 0).sum(),
        lambda x: x * len(x.round().unique()),
        lambda x: x * len(x.relu().nonzero()),
        lambda x: x.tensor_split(x.argmax(1)[:1] + 1, 1)[0],
        lambda x: nn.utils.rnn.pack_padded_sequence(x, x.argmax(1) + 1, True, False).data,
        lambda x: x * torch.equal(x, x.relu()),
        lambda x: x * torch.allclose(x, x.relu()),
    ],
)
def test_values_that_steer_the_code_are_guarded(function):
    _, program, _ = lowered(function, (3, 4))
    assert program.guards
    assert not any("as a whole" in x.detail.label for x in program.nodes if x.op is Op.OPAQUE)


def random_view(x, rng):
    for _ in range(rng.integers(1, 5)):
        axis = int(rng.integers(x.ndim))
        match rng.integers(4):
            case 0:
                x = x.permute(rng.permutation(x.ndim).tolist())
            case 1:
                start, step = int(rng.integers(x.shape[axis])), int(rng.integers(1, 3))
                x = x[(slice(None),) * axis + (slice(start, None, step),)]
            case 2 if x.shape[axis] % 2 == 0:
                x = x.unflatten(axis, (2, -1))
            case _:
                x = x.unsqueeze(axis)
    return x


@given(st.integers(0, 10**6))
def test_any_view_sees_a_write_through_any_other(seed):
    def function(x):
        rng = np.random.default_rng(seed)
        y = x.permute(rng.permutation(3).tolist()) * 2
        seen = random_view(y, rng)
        random_view(y, rng).tanh_()
        random_view(y, rng).add_(1)
        return seen, y, seen.expand(2, *seen.shape)

    check(function, (4, 6, 5))
