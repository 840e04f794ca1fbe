import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from netident.errors import InputError
from netident.formats import save
from netident.network import INPUT, Network
from netident.network.parameters import flatten, unflatten
from netident.probing import Outcome, load_probes, probes, read_outputs, verify
from tests.support.networks import random_network

NETWORK = random_network((12, 8, 2), rng=4)
PROBES = probes(NETWORK)


def run_in(dtype, network, points):
    """A forward pass that adds one term at a time, which rounds worse than a library's."""
    values = points.astype(dtype)
    for layer in network.layers:
        terms = values[:, None, :] * next(iter(layer.weights.values())).astype(dtype)
        total = np.cumsum(terms, axis=2, dtype=dtype)[..., -1] + layer.bias.astype(dtype)
        values = layer.activation.value(total).astype(dtype)
    return values


def changed(network, index, size):
    weights = flatten(network)
    weights[index] *= 1 + size
    return unflatten(network, weights)


def printed(values, style):
    return np.array([[float(style % x if style else str(x)) for x in row] for row in values])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("layout", "activation"),
    [
        ((1, 1, 1), "relu"),
        ((40, 20, 1), "relu"),
        ((3, 100, 2), "leaky_relu"),
        ((6, 10, 10, 10, 1), "relu"),
        ((8, 10, 3), "sigmoid"),
        ((5, 8, 8, 2), "gelu"),
    ],
)
def test_honest_copies_pass(layout, activation, dtype):
    network = random_network(layout, activation, 7)
    result = verify(probes(network), lambda x: run_in(dtype, network, x).astype(np.float64))
    assert result.passed
    assert result.precision == dtype.__name__


def test_terms_sorted_by_sign_pass():
    hidden, output = random_network((2, 600, 1)).layers
    weights = [hidden.weights[INPUT], np.sort(output.weights[0])]
    network = Network.from_layers(weights, [hidden.bias, None], "relu")
    assert verify(probes(network), lambda x: run_in(np.float32, network, x))


@pytest.mark.parametrize("head", [None, "softmax", "log_softmax"])
@pytest.mark.parametrize("activation", ["relu", "tanh", "sigmoid"])
def test_onnxruntime_passes(activation, head, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    network = replace(random_network((20, 16, 3), activation), head=head)
    save(network, tmp_path / "copy.onnx", dtype="float32")
    assert verify(probes(network), runtime.InferenceSession(tmp_path / "copy.onnx"))


@pytest.mark.parametrize("style", ["", "%.18e", "%.15g", "%.12f", "%.9g", "%.8g", "%.6g", "%.6f"])
def test_float32_values_pass_as_text(style):
    assert verify(PROBES, printed(run_in(np.float32, NETWORK, PROBES.points), style))
    wrong = run_in(np.float32, changed(NETWORK, 3, 0.01), PROBES.points)
    assert verify(PROBES, printed(wrong, style)).outcome is Outcome.FAILED


def test_numbers_printed_to_a_fixed_width_do_not_fail():
    cut = [
        [float(f"{x:.9f}" if abs(x) > 0.02 else f"{x:.5e}") for x in row] for row in PROBES.outputs
    ]
    assert verify(PROBES, cut).outcome is Outcome.UNDECIDED


def test_float32_weights_pass_in_float64_arithmetic():
    copy = unflatten(NETWORK, flatten(NETWORK).astype(np.float32))
    assert verify(PROBES, copy).precision == "float64 on float32 weights"
    assert verify(PROBES, lambda x: copy(x))
    assert verify(PROBES, copy, precision="float64").outcome is Outcome.FAILED


def test_an_equal_network_that_cancels_large_terms_passes():
    hidden, output = NETWORK.layers
    twice = [0, 0, *range(8)]
    outgoing = np.hstack([[[1e4, -1e4]] * 2, output.weights[0]])
    order = [0, *range(2, 10), 1]
    weights = [hidden.weights[INPUT][twice][order], outgoing[:, order]]
    assert verify(
        PROBES, Network.from_layers(weights, [hidden.bias[twice][order], output.bias], "relu")
    )


def test_a_changed_network_cannot_buy_tolerance_with_large_terms():
    hidden, output = unflatten(NETWORK, flatten(NETWORK).astype(np.float32)).layers
    twice = [0, 0, *range(8)]
    outgoing = np.hstack([[[4096, -4096]] * 2, np.float32(1.001 * output.weights[0])])
    copy = Network.from_layers(
        [hidden.weights[INPUT][twice], outgoing], [hidden.bias[twice], output.bias], "relu"
    )
    result = verify(PROBES, copy)
    assert (result.outcome, "cancels" in result.message) == (Outcome.UNDECIDED, True)


def test_a_network_that_passes_only_by_rounding_is_called_inexact():
    single = unflatten(NETWORK, flatten(NETWORK).astype(np.float32))
    weights = flatten(single).astype(np.float32)
    weights[3] = np.nextafter(weights[3], np.inf)
    result = verify(probes(single), unflatten(single, weights))
    assert (result.passed, "not exact" in result.message) == (True, True)
    assert "not exact" not in verify(probes(single), single).message


def test_a_thousand_tiny_changes_are_all_caught():
    network, rng = random_network((24, 16, 1), rng=11), np.random.default_rng(0)
    result = probes(network)
    for index in rng.integers(network.n_parameters, size=1000):
        copy = changed(network, index, rng.choice([-1e-6, 1e-6]))
        assert verify(result, copy).outcome is Outcome.FAILED


@pytest.mark.parametrize(("layout", "activation"), [((4, 5, 2), "tanh"), ((4, 6, 6, 1), "relu")])
def test_tiny_changes_show_in_outputs_alone(layout, activation):
    network = random_network(layout, activation, 1)
    result = probes(network)
    for index in range(0, network.n_parameters, 2):
        outputs = changed(network, index, 1e-6)(result.points)
        assert verify(result, outputs).outcome is Outcome.FAILED


def test_the_smallest_term_of_a_wide_layer_is_caught():
    network = random_network((784, 128, 1), rng=2)
    terms = np.abs(network.layers[0].weights[INPUT] * network.output.weights[0].T)
    neuron, column = np.unravel_index(terms.argmin(), terms.shape)
    copy = changed(network, neuron * 785 + column, 1e-6)
    assert verify(probes(network), copy).outcome is Outcome.FAILED


def test_short_exact_outputs_do_not_loosen_the_tolerance():
    network = Network.from_layers([[[1, 1], [1, -1]], [[1, 1]]], None, "relu")
    result = probes(network)
    for index in (0, 4, 6):
        outputs = changed(network, index, 1e-6)(result.points)
        assert verify(result, outputs).outcome is Outcome.FAILED


def test_the_worst_probe_is_named():
    outputs = PROBES.outputs.copy()
    outputs[77, 1] += 1e-3
    result = verify(PROBES, outputs)
    assert not result
    assert (result.worst.index, result.worst.output, result.outside) == (77, 1, 1)
    np.testing.assert_array_equal(result.worst.point, PROBES.points[77])
    assert verify(PROBES, outputs, atol=2e-3)
    assert verify(PROBES, outputs, atol=9e-4).outcome is Outcome.FAILED


def test_what_shows_too_little_is_undecided():
    holed, near = PROBES.outputs.copy(), PROBES.outputs.copy()
    holed[5] = np.nan
    near[5] += 2 * 8 * 2.0**-53 * PROBES.reference.noise[5]
    for outputs in (holed, near, PROBES.outputs[:100], PROBES.outputs.round()):
        assert verify(PROBES, outputs).outcome is Outcome.UNDECIDED
    assert verify(PROBES, np.zeros_like(holed)).outcome is Outcome.FAILED


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (PROBES.outputs[1:], {}, "one row for each probe"),
        (np.tile(PROBES.outputs, (2, 1)), {}, "shape"),
        (PROBES.outputs[:, 0], {}, "1 output"),
        (PROBES.outputs * np.nan, {}, "no finite"),
        (random_network((3, 2, 2)), {}, "inputs differ"),
        (NETWORK, {"atol": np.nan}, "finite atol"),
        (NETWORK, {"precision": "int8"}, "one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_sources_are_refused(source, options, message):
    with pytest.raises(InputError, match=message):
        verify(PROBES, source, **options)


@pytest.mark.parametrize(
    ("layout", "activation", "design"),
    [
        ((3, 4, 2), "relu", "lines"),
        ((3, 4, 2), "relu", "compact"),
        ((3, 2, 1), "relu", "paper"),
        ((3, 4, 4, 1), "relu", "boundaries"),
        ((3, 4, 1), "tanh", "random"),
        ((2, 2, 1), "tanh", "universal"),
    ],
)
def test_files_give_back_every_bit(layout, activation, design, tmp_path):
    network = random_network(layout, activation)
    built = probes(network, design=design)
    built.save(tmp_path / "a.probes")
    loaded = load_probes(tmp_path / "a.probes")
    assert (str(loaded), loaded.strength) == (str(built), built.strength)
    np.testing.assert_array_equal(loaded.points, built.points)
    assert verify(tmp_path / "a.probes", network)
    loaded.export_points(tmp_path / "x.npy")
    loaded.export_points(tmp_path / "x.csv")
    loaded.export_outputs(tmp_path / "y.csv")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), built.points)
    exported = np.loadtxt(tmp_path / "x.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(exported, built.points)
    np.testing.assert_array_equal(read_outputs(tmp_path / "y.csv", loaded), built.outputs)


def test_cloud_points_follow_the_documented_stream():
    (clouds,) = probes(random_network((3, 2, 1), "tanh")).geometry.parts
    shares = np.random.Generator(np.random.PCG64(clouds.seed)).random((clouds.count, 3))
    low, high = clouds.lows[: clouds.count], clouds.highs[: clouds.count]
    points = clouds.block(slice(5, clouds.count), slice(1)).points()
    np.testing.assert_array_equal(points, (low + (high - low) * shares)[5:])


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "a.probes"
    PROBES.save(path)
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    header = json.loads(members["header.json"])

    def rewritten(**changes):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, changes.get(name.partition(".")[0], data))
        return path

    with pytest.raises(InputError, match="version 3"):
        load_probes(rewritten(header=json.dumps(header | {"version": 3})))
    for changes in [
        {"header": "[]"},
        {"header": json.dumps(header | {"parts": []})},
        {"header": json.dumps(header | {"rival_width": np.inf})},
        {"outputs": members["outputs.npy"][:-8]},
        {"outputs": members["outputs.npy"].replace(b"}", b"(", 1)},
        {"offsets_1": members["offsets_0.npy"]},
    ]:
        with pytest.raises(InputError, match="damaged"):
            load_probes(rewritten(**changes))
    misplaced = whole[:-3] + b"\x7f" + whole[-2:]
    for data in (b"", whole[:-100], whole[:2000] + b"x" + whole[2001:], misplaced):
        path.write_bytes(data)
        with pytest.raises(InputError, match="damaged"):
            load_probes(path)


def test_named_columns_may_come_in_any_order(tmp_path):
    rows = np.column_stack([PROBES.outputs[:, ::-1], np.ones(len(PROBES))])
    np.savetxt(tmp_path / "t.csv", rows, delimiter=",", header="Y1,y0,latency", comments="")
    assert verify(PROBES, read_outputs(tmp_path / "t.csv", PROBES))
    assert "but for their order" in verify(PROBES, rows[:, :2]).message


def test_tables_may_hold_inputs_and_row_numbers(tmp_path):
    path, numbers = tmp_path / "t.csv", np.arange(len(PROBES))[:, None]
    for before in ([], [numbers], [PROBES.points], [numbers + 1, PROBES.points]):
        np.savetxt(path, np.hstack([*before, PROBES.outputs]), "%.7g", ",")
        assert verify(PROBES, read_outputs(path, PROBES))
    np.savetxt(path, np.hstack([PROBES.points, PROBES.outputs])[::-1], "%.7g", ",")
    with pytest.raises(InputError, match="not those of probe 0"):
        read_outputs(path, PROBES)
    np.savetxt(path, np.hstack([PROBES.outputs, numbers]), delimiter=",")
    with pytest.raises(InputError, match="--columns"):
        read_outputs(path, PROBES)
    assert verify(PROBES, read_outputs(path, PROBES, columns=["1:2"]))


def with_output_scales(*scales):
    hidden, output = NETWORK.layers
    weights = [hidden.weights[INPUT], output.weights[0] * np.c_[list(scales)]]
    return probes(Network.from_layers(weights, [hidden.bias, None], "relu"), box=(-3, 3))


@pytest.mark.parametrize("precision", [None, "float32", "float64"])
def test_a_large_output_does_not_cover_for_a_dead_one(precision):
    built = with_output_scales(1e4, 0.02)
    result = verify(built, printed(built.outputs * [1, 0], "%.0f"), precision=precision)
    assert (result.outcome, "output 1" in result.message) == (Outcome.UNDECIDED, True)
    assert verify(built, built.outputs * [1, 0], precision=precision).outcome is Outcome.FAILED
    assert verify(built, printed(built.outputs, "%.7f"), precision=precision)


def test_outputs_that_are_zero_or_tiny_pass_when_they_match():
    built = with_output_scales(1, 0)
    assert verify(built, printed(built.outputs, "%.6f"))
    hidden, output = NETWORK.layers
    weights, biases = [hidden.weights[INPUT], output.weights[0] / 10], [hidden.bias, [0, -40]]
    built = probes(Network.from_layers(weights, biases, "relu", head="softmax"), box=(-3, 3))
    assert verify(built, built.outputs.astype(np.float32))
    assert not verify(built, (built.outputs * [1, 0]).astype(np.float32)).passed


def test_outputs_in_different_formats_do_not_fail():
    outputs = np.hstack([PROBES.outputs[:, :1], printed(PROBES.outputs[:, 1:], "%.3f")])
    assert verify(PROBES, outputs).outcome is Outcome.UNDECIDED
    outputs[9, 1] += 0.1
    assert verify(PROBES, outputs).outcome is Outcome.FAILED


@pytest.mark.parametrize("style", ["", "%.6f"])
def test_an_overflow_is_a_failure(style):
    outputs = printed(PROBES.outputs, style)
    outputs[5, 1] = np.inf
    assert verify(PROBES, outputs).outcome is Outcome.FAILED


@pytest.mark.parametrize(
    ("layout", "activation"),
    [((30, 9, 3, 9, 30), "relu"), ((30, 6, 30), "relu"), ((30, 6, 30), "tanh")],
)
def test_the_default_design_can_be_verified(layout, activation, monkeypatch):
    monkeypatch.setattr("netident.probing.building.MAX_OUTPUTS", 12_000)
    network = random_network(layout, activation)
    built = probes(network)
    assert (built.design, built.strength) == ("boundaries", "local")
    assert built.outputs.size <= 12_000
    assert verify(built, network)
    for index in range(0, network.n_parameters, 7):
        assert verify(built, changed(network, index, 1e-4)).outcome is Outcome.FAILED
