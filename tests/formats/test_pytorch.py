"""Live modules, both ONNX exporters and state dicts, with PyTorch as the reference."""

import argparse
import warnings
from dataclasses import replace

import numpy as np
import pytest

from netident.activations import NAMES
from netident.errors import InputError
from netident.formats import from_torch, load, open_tensors, to_torch, torch_activation
from tests.support.networks import random_graph, random_network
from tests.support.onnx_models import assert_matches_runtime, sample_rows

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(self.parts, *inputs)


def trained(module):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise.abs() + 0.5 if "var" in name else 0.4 * noise)
    return module.eval()


def every_activation():
    activations = [
        *(nn.ReLU(inplace=True), nn.LeakyReLU(0.1), nn.ELU(0.5), nn.GELU(), nn.GELU("tanh")),
        *(nn.SiLU(), nn.Softplus(), nn.Softplus(beta=3), nn.Tanh(), nn.Sigmoid(), nn.ReLU6()),
        *(nn.Hardtanh(), nn.SELU(), nn.CELU(2), nn.PReLU(4), nn.Softsign(), nn.Hardsigmoid()),
    ]
    branches = {str(k): nn.Sequential(nn.Linear(4, 4), x) for k, x in enumerate(activations)}
    return Custom(lambda parts, x: torch.cat([part(x) for part in parts.values()], 1), **branches)


def with_skips():
    def forward(parts, x):
        hidden = parts.norm(parts.conv(x.view(x.size(0), 1, 2, 2))).relu().flatten(1)
        hidden = functional.dropout(torch.tanh(parts.fc(hidden)), training=False)
        left, right = (hidden + 2 * x - 1).chunk(2, dim=1)
        return functional.log_softmax(parts.out(torch.cat([right, left.relu(), x[:, :1]], 1)), 1)

    parts = {"conv": nn.Conv2d(1, 2, 2, padding=1), "norm": nn.BatchNorm2d(2)}
    return Custom(forward, **parts, fc=nn.Linear(18, 4), out=nn.Linear(5, 3))


def outputs(module, rows):
    with torch.no_grad():
        return module(torch.tensor(rows).to(next(module.parameters()))).double().numpy()


@pytest.mark.parametrize("build", [every_activation, with_skips])
def test_from_torch_matches_the_module(build):
    module = trained(build()).double().train()
    network = from_torch(module, input_shape=[4])
    assert all(part.training and not part._forward_hooks for part in module.modules())
    rows = sample_rows(network)
    np.testing.assert_allclose(network(rows), outputs(module.eval(), rows), atol=1e-7)


@pytest.mark.parametrize("build", [every_activation, with_skips])
@pytest.mark.parametrize(("dynamo", "opset"), [(False, 11), (False, 20), (True, 18)])
def test_both_exporters_are_read(build, dynamo, opset, tmp_path):
    pytest.importorskip("onnxscript")
    module, path = trained(build()), tmp_path / "model.onnx"
    if opset == 11 and build is every_activation:
        del module.parts["13"]  # CELU needs opset 12.
    free = {} if dynamo else {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module, (torch.zeros(3, 4),), path, dynamo=dynamo, opset_version=opset, **free
        )
    network, live = load(path), from_torch(module, input_shape=[4])
    rows = sample_rows(network)
    np.testing.assert_allclose(network(rows), outputs(module, rows), atol=1e-5)
    assert {x.activation.name for x in network.layers} <= {x.activation.name for x in live.layers}
    if not dynamo:
        assert_matches_runtime(network, path)


def test_layers_keep_their_names_and_precision():
    module = nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.GELU(), nn.Linear(4, 2)).bfloat16()
    network = from_torch(module)
    assert [layer.name for layer in network.layers] == ["0", "3"]
    assert (str(network), network.precision.name) == ("3-4-2 (gelu)", "bfloat16")


@pytest.mark.parametrize("spec", [*NAMES[:-1], "identifiable(tanh, epsilon=0.1)"])
def test_to_torch_and_back(spec):
    graph = replace(random_graph((3, 4, 4, 2), spec, skip_chance=1), head="softmax")
    for network in (graph, random_network((3, 4, 2), spec)):
        module, rows = to_torch(network), sample_rows(network)
        np.testing.assert_allclose(outputs(module, rows), network(rows), atol=1e-14)
        back = from_torch(module)
        assert str(back) == str(network)
        assert (back(rows) == network(rows)).all()


def test_an_activation_that_pytorch_lacks_has_two_derivatives():
    x = torch.linspace(-2, 2, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(torch_activation("isru(2)"), x)
    assert torch.autograd.gradgradcheck(torch_activation("isru(2)"), x)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_state_dicts_are_read_without_their_code(zipped, protocol, dtype, tmp_path):
    module = trained(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))).to(dtype)
    module[0].weight = nn.Parameter(torch.arange(24).to(dtype).reshape(6, 4)[2:5].T / 16)
    optimiser = torch.optim.SGD(module.parameters(), momentum=0.9).state_dict()
    optimiser["state"] = {0: {"momentum_buffer": torch.ones(4, 3)}}
    extras = {"optimizer": optimiser, "args": argparse.Namespace(lr=0.1), "loss": np.float64(1)}
    path = tmp_path / "model.pt"
    torch.save(
        {"state_dict": module.state_dict(), **extras},
        path,
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    network = load(path, activation="tanh")
    rows = sample_rows(network)
    assert network.precision.name == str(dtype).removeprefix("torch.")
    np.testing.assert_allclose(network(rows), outputs(module.double(), rows), atol=1e-14)


def test_a_pickled_call_is_never_made(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return (tmp_path / "made").mkdir, ()

    view = torch.arange(12.0).reshape(3, 4)[1:, ::2]
    torch.save({"weight": view, "hook": MakesFolder()}, tmp_path / "model.pt")
    with open_tensors(tmp_path / "model.pt") as tensors:
        assert (tensors["weight"] == view.numpy()).all()
    assert not (tmp_path / "made").exists()


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(nn.Sequential(nn.Linear(2, 2)), tmp_path / "model.pt")
    with pytest.raises(InputError, match=r"Save model.state_dict\(\)"):
        load(tmp_path / "model.pt")


def test_batch_norm_goes_where_the_caller_says(tmp_path):
    module = trained(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)))
    torch.save(module.state_dict(), tmp_path / "model.pth")
    for layers, message in [(None, "where each BatchNorm goes"), ("0,3", "between its layers")]:
        with pytest.raises(InputError, match=message):
            load(tmp_path / "model.pth", activation="relu", layers=layers)
    network = load(tmp_path / "model.pth", activation="relu", layers="0+1,3")
    rows = sample_rows(network)
    np.testing.assert_allclose(network(rows), outputs(module, rows), atol=1e-5)
