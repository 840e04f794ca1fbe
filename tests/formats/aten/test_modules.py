"""Calling a user's module: its inputs, its outputs, its state and its failures."""

import copy
import itertools
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

torch = pytest.importorskip("torch")
from torch import nn  # noqa: E402

from netident import InputError  # noqa: E402
from netident.formats.aten.ports import open_module  # noqa: E402
from netident.model import FreeAxis, Op, interpret  # noqa: E402

CALLS = itertools.count()
X = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)


def module_with(forward, **parts):
    module = type("Custom", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def lowered(module, x=X):
    model = open_module(module, example=x)
    inputs = {model.inputs[0].name: x}
    return model, model.lower(inputs), inputs


def labels(program):
    return [node.detail.label for node in program.nodes if node.op is Op.OPAQUE]


def test_a_training_module_is_evaluated_and_left_as_it_was():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
    before, random_state = copy.deepcopy(module), torch.get_rng_state()
    _, program, inputs = lowered(module)
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert all(torch.equal(x, before.state_dict()[k]) for k, x in module.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())
    expected = before.eval()(torch.tensor(X)).detach()
    np.testing.assert_allclose(interpret(program, inputs)["output"], expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_weights_are_referenced_under_their_names(dtype):
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4)).to(dtype)
    module[2].weight = module[0].weight
    model, program, _ = lowered(
        torch.compile(nn.DataParallel(module), backend="eager") if dtype.itemsize > 2 else module
    )
    assert [weight.name for weight in model.weights] == ["0.weight", "2.bias"]
    assert set(program.weights) == set(model.weights)
    assert model.weights[0].read().ctypes.data == module[0].weight.data_ptr()
    assert [node.name for node in program.nodes if node.op is Op.UNIT] == ["1"]
    assert program.arithmetic.relative == torch.finfo(dtype).eps / 2


def test_autocast_sets_the_precision_and_nothing_else():
    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            return self.layer(x).float()

    module = module_with(forward, layer=nn.Linear(4, 3))
    _, program, inputs = lowered(module)
    assert program.arithmetic.relative == 2.0**-8
    expected = module.layer(torch.tensor(X)).detach()
    np.testing.assert_allclose(interpret(program, inputs)["output"], expected, atol=1e-6)


def test_nested_inputs_and_outputs():
    @dataclass
    class Result:
        scores: object
        parts: object
        absent: object = None

    def forward(self, batch, scale, *, flip=False):
        x = batch["features"][0] * scale + batch["features"][1]
        return Result(-x if flip else x, namedtuple("Parts", "low high")(x.min(), [x.max(), 3]))

    example = {"batch": {"features": [X, X[:, :1]]}, "scale": 2.0, "flip": True}
    model = open_module(module_with(forward), example=example)
    assert [port.name for port in model.inputs] == ["batch.features.0", "batch.features.1"]
    outputs = model.run({"batch.features.0": X, "batch.features.1": X[:, 1:2]})
    assert list(outputs) == ["scores", "parts.low", "parts.high.0", "parts.high.1"]
    np.testing.assert_allclose(outputs["scores"], -(2 * X + X[:, 1:2]))


@pytest.mark.parametrize(
    ("module", "example", "free"),
    [
        (nn.Conv1d(5, 2, 2), np.ones((1, 5, 5)), [True, False, True]),
        (nn.Linear(5, 2), np.ones((1, 5, 5)), [True, True, False]),
        (nn.Linear(5, 2), np.ones(5), [False]),
        (nn.Conv2d(1, 2, 2), np.ones((1, 1, 5, 5)), [True, False, False, False]),
        (nn.Embedding(9, 2), np.full((1, 5), 3), [True, True]),
    ],
)
def test_batches_and_sequences_are_free(module, example, free):
    (port,) = open_module(module, example=example).inputs
    assert [isinstance(axis, FreeAxis) for axis in port.shape] == free
    assert port.values is None


def test_pixels_are_not_taken_for_a_mask():
    module = module_with(lambda _, x: x / 255)
    assert open_module(module, example=np.uint8([[3, 9]])).inputs[0].values == (0, 255)


def test_state_is_undone_and_limits_the_scope():
    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        return x * self.calls * len(self.seen)

    module = module_with(forward, calls=0, seen=[])
    model, _, inputs = lowered(module)
    np.testing.assert_array_equal(model.run(inputs)["output"], X)
    assert (module.calls, module.seen) == (0, [])
    assert model.scope[0].left_out == ("later values of calls", "later values of seen")


def test_a_module_is_stopped_before_it_overwrites_its_tensors():
    module = nn.Embedding(3, 4, max_norm=0.01)
    before = module.weight.clone()
    with pytest.raises(InputError, match="writes into weight"):
        lowered(module, np.array([[0, 2]]))
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x + torch.randn_like(x), "at random"),
        (lambda _, x: x if torch.rand(()) > 0.5 else -x, "at random"),
        (lambda _, x: nn.functional.dropout(x), "at random"),
        (lambda _, x: x + 1e-4 * next(CALLS), "second run"),
        (lambda _, x: x @ x, r"raised RuntimeError on the input x \[2, 4\]"),
        (lambda _, x: "cat", "returns a str"),
        (lambda _, x: None, "returns no tensor"),
    ],
)
def test_what_is_no_function_is_refused(forward, message):
    with pytest.raises(InputError, match=message):
        lowered(module_with(forward))


def test_an_unused_random_number_does_no_harm():
    assert not labels(lowered(module_with(lambda _, x: (torch.rand(()), x * 2)[1]))[1])


def writes_unseen(self, x):
    y = torch.zeros_like(x)
    y.numpy()[...] = 1
    return self.layer(x) + y


class Lists(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        numbers: list[float] = x[0].tolist()
        return self.layer(x) * numbers[0]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_and_exported_modules_are_followed():
    class Branches(nn.Module):
        def forward(self, x):
            return x.tanh() if bool(x.sum() > 0) else -x

    _, program, _ = lowered(torch.jit.script(Branches()))
    assert (labels(program), len(program.guards)) == ([], 1)
    exported = torch.export.export(nn.Linear(4, 2), (torch.tensor(X),)).module()
    assert not labels(lowered(exported)[1])


def uses_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(nn.functional.linear, x, *self.layer.parameters()).result()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("forward", [writes_unseen, uses_a_thread, None])
def test_a_module_that_cannot_be_followed_still_runs(forward):
    layer = nn.Linear(4, 4)
    module = module_with(forward, layer=layer) if forward else torch.jit.script(Lists(layer))
    model, program, inputs = lowered(module)
    assert "as a whole" in labels(program)[0]
    assert len(program.weights) == 2
    np.testing.assert_allclose(interpret(program, inputs)["output"], model.run(inputs)["output"])
