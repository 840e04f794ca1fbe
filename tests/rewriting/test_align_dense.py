"""An aligned dense network goes back into its own format, with its BatchNorms."""

import numpy as np
import onnx
import pytest

import netident as ni
from netident.formats.keras.hdf5 import Contents
from tests.support.keras_files import layer, write_keras


def rows(n=6):
    return np.random.default_rng(5).normal(size=(200, n))


def keras_layers(seed, order, *, norm_first, activation="relu", is_residual=False):
    rng = np.random.default_rng(seed)

    def numbers(*shape):
        return rng.normal(size=shape).astype(np.float32)

    norm = [x[order] for x in (np.exp(numbers(16)), numbers(16), numbers(16), np.exp(numbers(16)))]
    middle = [
        ("BatchNormalization", {"weights": norm, "axis": -1, "epsilon": 1e-3}),
        ("Activation", {"activation": activation}),
    ][:: 1 if norm_first else -1]
    found = [layer("Dense", "d0", "x", weights=[numbers(6, 16)[:, order], numbers(16)[order]])]
    for number, (kind, config) in enumerate(middle):
        found.append(layer(kind, f"m{number}", found[-1]["name"], **config))
    if is_residual:
        weights = [numbers(16, 16)[order][:, order], numbers(16)[order]]
        found.append(layer("Dense", "d1", "m1", weights=weights, activation="relu"))
        found.append(layer("Add", "sum", "m1", "d1"))
    return [
        *found,
        layer("Dense", "d2", found[-1]["name"], weights=[numbers(16, 3)[order], numbers(3)]),
    ]


ORDER = np.random.default_rng(1).permutation(16)


@pytest.mark.parametrize("suffix", [".h5", ".keras"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_a_keras_file_comes_back_with_its_layers(suffix, norm_first, tmp_path, cli):
    a, b, c = (tmp_path / f"{x}{suffix}" for x in "abc")
    for path, order in ((a, np.arange(16)), (b, ORDER)):
        write_keras(path, [6], keras_layers(0, order, norm_first=norm_first), sequential=True)
    result = cli("align", a, b, "-o", c, "--json")
    assert result.code == 0, result
    assert ORDER[result.json["partners"][0]].tolist() == list(range(16))
    assert ni.compare(a, c, exact=True).verdict is ni.Verdict.EQUIVALENT
    assert np.array_equal(ni.load(c).layers[0].bias, ni.load(a).layers[0].bias)


def test_layers_that_a_residual_sum_ties_move_together(tmp_path):
    a, b = (
        write_keras(
            tmp_path / f"{x}.h5", [6], keras_layers(x, ORDER, norm_first=True, is_residual=True)
        )
        for x in (0, 1)
    )
    ni.align(a, b).save(c := tmp_path / "c.h5")
    assert np.allclose(ni.load(c)(rows()), ni.load(b)(rows()), atol=1e-3)
    ours, old, new = (Contents(x.read_bytes()).tensors for x in (a, b, c))
    before, after = (sum(((ours[k] - x[k]) ** 2).sum() for k in ours) for x in (old, new))
    assert after < before


def test_a_flipped_sigmoid_is_undone_in_the_graph_itself(tmp_path):
    rng = np.random.default_rng(0)
    W0, b0, W1, b1 = (rng.normal(size=x) for x in [(8, 6), 8, (3, 8), 3])
    a = ni.Network.from_layers([W0, W1], [b0, b1], "sigmoid")
    ni.save(
        ni.Network.from_layers([-W0, -W1], [-b0, b1 + W1.sum(1)], "sigmoid"), tmp_path / "b.onnx"
    )
    found = ni.align(a, tmp_path / "b.onnx")
    assert found.model.graph.node == onnx.load(tmp_path / "b.onnx").graph.node
    found.save(tmp_path / "c.onnx")
    assert np.allclose(ni.load(tmp_path / "c.onnx").layers[1].bias, b1)


def test_data_pairs_neurons_that_the_weights_would_not():
    """The last inputs are always zero, and their large weights say the opposite."""
    rng = np.random.default_rng(0)
    used, unused, W1 = (
        rng.normal(size=(16, 3)),
        30 * rng.normal(size=(16, 3)),
        rng.normal(size=(2, 16)),
    )
    a, b = (
        ni.Network.from_layers(
            [np.hstack([used[x], unused]), W1[:, x]], [np.zeros(16), [0, 0]], "tanh"
        )
        for x in (np.arange(16), ORDER)
    )
    assert (ni.align(a, b).partners[0] == np.arange(16)).mean() > 0.5
    found = ni.align(a, b, data=rows() * [1, 1, 1, 0, 0, 0])
    assert ORDER[found.partners[0]].tolist() == list(range(16))
    assert np.allclose(found.model(rows()), b(rows()))


def test_another_depth_still_gives_the_relation():
    rng = np.random.default_rng(0)
    W0, W1, W2 = (rng.normal(size=x) for x in [(64, 20), (3, 64), (3, 3)])
    a = ni.Network.from_layers([W0, W1], [np.zeros(64), np.zeros(3)], "relu")
    b = ni.Network.from_layers([W0, W1, W2], [np.zeros(64), np.zeros(3), np.zeros(3)], "relu")
    found = ni.align(a, b)
    assert (found.relation, found.model) == ("related", None)
    assert "same depth" in str(found)


def normalised(seed, width=16):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from tests.support.whole.zoo import randomised

    nn = torch.nn
    first = nn.Linear(6, width), nn.BatchNorm1d(width), nn.ReLU()
    second = nn.Linear(width, 12), nn.ReLU(), nn.BatchNorm1d(12)
    return randomised(nn.Sequential(*first, *second, nn.Linear(12, 3)).eval(), seed)


@pytest.mark.parametrize("width", [12, 16, 20])
def test_a_module_with_batch_norm_loads_again_and_is_the_network(width):
    a, b = normalised(0), normalised(1, width)
    found = ni.align(a, b)
    fresh = normalised(2, width)
    fresh.load_state_dict(found.model.state_dict())
    assert np.allclose(ni.from_torch(fresh)(rows()), ni.from_torch(b)(rows()), atol=1e-4)
    assert np.allclose(ni.from_torch(fresh).layers[0].bias, found.network.layers[0].bias, atol=1e-5)
    assert sorted(fresh[1].running_var.tolist()) == sorted(b[1].running_var.tolist())


def test_a_state_dict_with_batch_norm_loads_again(tmp_path, cli):
    torch = pytest.importorskip("torch")
    a, b, c = (tmp_path / f"{x}.pt" for x in "abc")
    torch.save(normalised(0).state_dict(), a)
    torch.save(normalised(1).state_dict(), b)
    result = cli("align", a, b, "-o", c, "--layers", "0+1,3,5+6", "--activation", "relu")
    assert result.code == 0, result
    fresh, x = normalised(2), torch.tensor(rows(), dtype=torch.float32)
    fresh.load_state_dict(torch.load(c))
    assert torch.allclose(fresh(x), normalised(1)(x), atol=1e-4)
    assert not torch.equal(fresh[0].weight, normalised(1)[0].weight)
    fresh.load_state_dict(ni.align(a, b, layers="0+1,3,5+6", activation="relu").model)


def test_a_layer_that_a_head_for_training_reads_keeps_its_order():
    torch = pytest.importorskip("torch")
    a, b = normalised(0), normalised(1)
    for module in (a, b):
        module[0].for_training = torch.nn.Linear(16, 2)
    found = ni.align(a, b)
    assert torch.equal(found.model[0].weight, b[0].weight)
    assert not torch.equal(found.model[3].weight, b[3].weight)
    assert "for_training" in str(found)


def with_batch_norm(activation, seed):
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    nn = torch.nn
    module = nn.Sequential(
        nn.Linear(6, 20), nn.BatchNorm1d(20), getattr(nn, activation)(), nn.Linear(20, 3)
    )
    module.requires_grad_(False)(example := torch.randn(9, 6))
    return module.eval(), example


def test_a_scale_on_a_batch_norm_is_undone():
    (a, example), (b, _) = with_batch_norm("ReLU", 0), with_batch_norm("ReLU", 0)
    b[1].weight *= 3
    b[3].weight /= 3
    assert np.allclose(ni.align(a, b, example=example).model[1].weight, 1)


def test_a_neuron_is_not_flipped_by_its_gain():
    (a, example), (b, _) = with_batch_norm("Tanh", 0), with_batch_norm("Tanh", 1)
    found = ni.align(a, b, example=example)
    assert (found.scales[0] < 0).any()
    assert (found.model[1].weight > 0).all()
