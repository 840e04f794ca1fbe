"""Following the advice of a message has to work."""

import re
import shlex

import numpy as np
import pytest

import netident as ni
from tests.support.disguises import shuffle
from tests.support.keras_files import layer, write_keras
from tests.support.networks import random_network
from tests.support.onnx_models import save_graph, write_model

PORTS = "(float[N, 4] x) => (float[N, 4] y)"


def refusal(path):
    with pytest.raises(ni.InputError) as caught:
        ni.load(path)
    return str(caught.value)


def advised_until(message):
    found = re.search(r"(--until.*?)\.(?: A model|$)", message)
    return found and shlex.split(found[1])


@pytest.mark.parametrize(
    "rest",
    [
        "y = Exp(h)",
        "e = Cos(h) y = Mul(e, h)",
        "y = LayerNormalization(h, g)",
        "m = ReduceMean <axes = [0]> (h) y = Sub(h, m)",
    ],
)
def test_a_refused_node_names_a_tensor_that_can_be_read(rest, cli, tmp_path):
    body = f"z = MatMul(x, w) h = Relu(z) {rest}"
    path = write_model(tmp_path / "m.onnx", PORTS, body, w=(4, 4), g=(4,))
    assert cli("convert", path, "-o", tmp_path / "m.npz", *advised_until(refusal(path))).code == 0
    assert ni.load(tmp_path / "m.npz").layout == "4-4"
    assert "compare" in refusal(path)
    assert cli("compare", path, path).code == 0


@pytest.mark.parametrize("start", ["h = Exp(x)", "f = Flatten(x) h = Exp(f)"])
def test_with_no_layer_before_a_refused_node_there_is_nothing_to_cut(start, tmp_path):
    path = write_model(tmp_path / "m.onnx", PORTS, f"{start} y = MatMul(h, w)", w=(4, 4))
    assert "--until" not in refusal(path)


@pytest.mark.parametrize("name", ["a b; $(c)", "-h"])
def test_an_advised_name_stays_one_word(name, cli, tmp_path):
    from onnx.helper import make_node

    nodes = [make_node("MatMul", ["x", "w"], [name]), make_node("Exp", [name], ["y"])]
    path = tmp_path / "m.onnx"
    save_graph(path, nodes, 4, w=np.eye(4, dtype=np.float32))
    assert cli("convert", path, "-o", tmp_path / "m.npz", *advised_until(refusal(path))).code == 0


def test_a_keras_layer_is_named_only_if_one_comes_first(tmp_path):
    dense = layer("Dense", "dense", "x", weights=[np.eye(4), np.zeros(4)], units=4)
    late = write_keras(
        tmp_path / "a.keras", [4], [dense, layer("LayerNormalization", "n", "dense")]
    )
    assert ni.load(late, until=advised_until(refusal(late))[1]).n_outputs == 4
    early = write_keras(tmp_path / "b.keras", [4], [layer("LayerNormalization", "n", "x")])
    assert "--until" not in refusal(early)


def test_a_module_that_is_no_dense_network_is_sent_to_the_verbs_that_take_it():
    nn = pytest.importorskip("torch").nn
    module = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    with pytest.raises(ni.InputError, match="whole to compare") as caught:
        ni.from_torch(module)
    assert "ONNX" not in str(caught.value)
    result = ni.compare(module, module, example=np.ones((1, 4), np.float32))
    assert result.verdict is ni.Verdict.EQUIVALENT


@pytest.mark.parametrize(
    "pair", [("relu", "tanh"), ("gelu", "gelu_tanh"), ("tanh", "sigmoid"), ("elu", "elu(1.001)")]
)
def test_a_changed_activation_is_not_called_changed_weights(pair):
    a, b = (random_network((4, 8, 6, 2), activation) for activation in pair)
    ours, theirs = map(ni.get_activation, pair)
    sentence = f"The activation of fc1, fc2 is {ours} in A and {theirs} in B."
    assert ni.compare(a, shuffle(b)).notes[0] == f"{sentence} The weights match."
    assert "weights differ" not in str(ni.compare(a, b))
    assert ni.compare(a, random_network((4, 8, 6, 2), pair[1], rng=1)).notes[0] == sentence


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("ReLU", "LeakyReLU", "relu in A against leaky_relu"),
        ("SiLU", "Sigmoid", "silu in A against sigmoid"),
        ("ReLU6", "ReLU", "clipped_relu(6) in A against relu"),
        ("ReLU", "ELU", "relu in A against elu"),
    ],
)
def test_a_changed_activation_of_a_whole_model_is_named(first, second, names):
    torch = pytest.importorskip("torch")
    nn = torch.nn

    def model(kind):
        torch.manual_seed(0)
        middle = nn.GroupNorm(2, 4), getattr(nn, kind)(), nn.Conv2d(4, 4, 3), nn.Tanh()
        return nn.Sequential(nn.Conv2d(3, 4, 3), *middle, nn.Conv2d(4, 2, 1))

    result = ni.compare(model(first), model(second), example=torch.randn(1, 3, 8, 8))
    assert names in result.first_difference.cause


def test_recorded_outputs_are_not_to_be_deleted(cli, tmp_path):
    probes, path, table = ni.probes(random_network((2, 3, 1))), tmp_path / "p", tmp_path / "y.csv"
    probes.save(path)
    runs = []
    for cell in (np.nan, np.inf):
        outputs = probes.outputs.copy()
        outputs[5] = cell
        np.savetxt(table, outputs)
        runs.append(cli("verify", path, table))
    assert "Correct them.\n  line 6" in runs[0].err
    assert runs[1].code == 1
