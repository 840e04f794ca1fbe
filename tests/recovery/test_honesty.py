from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

import netident as ni
from netident.oracle import Oracle
from netident.recovery.check import Check
from netident.recovery.heads import possible_heads
from tests.support.deep import arrays, plain_search
from tests.support.networks import random_network
from tests.support.oracles import Recorder, black_box, relative_error

RELU = random_network((5, 6, 1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: np.sin(x[:, 0] + x[:, 1]), "periodic"),
        (lambda x: np.sin(x[:, 0]) + x[:, 1], "periodic"),
        (lambda x: RELU(x)[:, 0] + 1e-3 * np.sin(x[:, 0]), "periodic"),
        (lambda x: x[:, 0] * x[:, 1], "product"),
        (lambda x: np.linalg.norm(x, axis=1), "norm"),
        (lambda x: np.sin(1e9 * x[:, 0]), "rough"),
        (lambda x: np.sign(x[:, 0]), "Found no network"),
        (lambda x: x.argmax(axis=1), "labels"),
    ],
)
def test_other_functions_fail_with_a_cause(function, cause):
    result = ni.recover(function, 5)
    assert (result.success, result.minimal, result.status) == (False, False, ni.Status.NO_FIT)
    assert cause in result.message


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
def test_a_deeper_network_is_not_passed_off_as_one_layer(activation):
    result = ni.recover(random_network((5, 6, 6, 1), activation), 5, depth=1)
    assert not result.success
    assert "deeper" in result.message
    assert result.queries < 500


def test_a_wrong_activation_is_no_success():
    assert not ni.recover(random_network((5, 4, 1), "gelu"), 5, activation="relu").success


@pytest.mark.parametrize("distance", [6, 1e3, 1e7])
def test_a_neuron_that_ordinary_points_miss_is_found(distance):
    def function(x):
        return RELU(x)[:, 0] + np.maximum(x[:, 0] - distance, 0)

    result = ni.recover(function, 5)
    far = 3 * distance * np.random.default_rng(0).normal(size=(200, 5))
    assert result.success
    assert relative_error(result.network, function, far) < 1e-7


@pytest.mark.parametrize("activation", ["relu", "gelu", "tanh"])
@pytest.mark.parametrize("budget", [0, 10, 300, 600, 800])
def test_the_budget_is_never_exceeded(activation, budget):
    function = Recorder(random_network((40, 16, 1), activation))
    result = ni.recover(function, 40, max_queries=budget)
    assert result.queries == sum(map(len, function.batches)) <= budget
    assert result.status is ni.Status.BUDGET_SPENT
    assert "max_queries" in result.message


@pytest.mark.parametrize(("activation", "budget"), [("relu", 900), ("tanh", 1300)])
def test_a_spent_budget_returns_the_neurons_found(activation, budget):
    network = random_network((40, 16, 1), activation)
    found = ni.recover(network, 40, max_queries=budget).network
    ours, theirs = (x.layers[0].weights[-1] for x in (found, network))
    cosines = ours @ theirs.T / np.outer(*(np.linalg.norm(x, axis=1) for x in (ours, theirs)))
    assert 5 <= len(ours) < 16
    assert np.abs(cosines).max(axis=1).min() > 1 - 1e-9


def test_answers_that_do_not_repeat_are_refused():
    rng = np.random.default_rng(0)
    with pytest.raises(ni.OracleError, match="not deterministic"):
        ni.recover(lambda x: RELU(x) + rng.normal(size=(len(x), 1)) / 5, 5)


@pytest.mark.parametrize(
    "options",
    [
        *({"n_inputs": 0}, {"n_inputs": 2.5}, {"n_inputs": 10**9}, {"depth": 0}, {"rng": -1}),
        *({"box": (1, 0)}, {"max_queries": -1}, {"activation": "no"}, {"width": 3, "depth": 2}),
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ni.InputError):
        ni.recover(RELU, **{"n_inputs": 5, **options})


def test_a_deep_neuron_that_switches_on_one_far_input_in_10_000_is_not_missed():
    network = random_network((10, 8, 8, 8, 8, 1), rng=901)
    result = ni.recover(network, 10)
    far = 1e4 * np.random.default_rng(1).normal(size=(200_000, 10))
    assert result.success
    assert relative_error(result.network, network, far) < 1e-8


@pytest.mark.parametrize("seed", range(6))
def test_a_class_that_shows_only_far_from_all_known_boundaries_is_not_overlooked(seed):
    """Class 2 wins within about ten degrees of one direction, and only from a radius of 1,000."""
    first = [[1.0, 0], [0, 1], [0, -1], [-1, 0]]
    last = [[1.0, 0, 0, 0], [0, 0, 0, 0], [-1, -10, -10, 0]]
    plain = ni.Network.from_layers([first, last], [[0, 0, 0, -1e3], [0, 0.1, -1]], "relu")
    last[2][3] = 1.5
    logits = ni.Network.from_layers([first, last], [[0, 0, 0, -1e3], [0, 0.1, -1]], "relu")
    points = np.random.default_rng(seed).normal(size=(1000, 2))
    assert (plain(points) == logits(points)).all()
    assert not ni.recover(ni.Network(2, logits.layers, head="softmax"), 2, rng=seed).success


@pytest.mark.parametrize("seed", range(6))
def test_a_faint_neuron_far_behind_a_sigmoid_is_not_overlooked(seed):
    rng = np.random.default_rng(seed)
    first, bias, last = rng.normal(size=(8, 30)) / 5, rng.normal(size=8), rng.normal(size=(1, 8))
    bias[0], last[0] = -400, np.abs(last[0]) * [0.01, 1, -1, 1, -1, 1, -1, 1] / 3
    logits = ni.Network.from_layers([first, last], [bias, None], "relu")
    assert not ni.recover(lambda x: expit(logits(x)), 30).success


@pytest.mark.parametrize("seed", range(6))
def test_a_neuron_that_switches_only_where_a_softmax_saturates_is_not_overlooked(seed):
    rng = np.random.default_rng(seed)
    first, bias, last = rng.normal(size=(5, 4)), rng.normal(size=5), rng.normal(size=(3, 5))
    bias[0], last[:, 0] = 400 + 2600 * (seed % 2), 0.02 * last[:, 0]
    logits = ni.Network.from_layers([first, last], [bias, -last[:, 0] * bias[0]], "relu")
    truth = ni.Network(4, logits.layers, head="softmax")
    result = ni.recover(truth, 4)
    assert not result.success
    assert "saturate" in result.message
    assert ni.recover(truth, 4, box=(-1, 1)).success


@pytest.mark.parametrize("seed", range(4))
def test_a_saturated_float32_sigmoid_is_not_read_as_hundreds_of_kinks(seed):
    first, last = random_network((30, 4, 1), rng=seed).layers
    weights = [first.weights[-1], 30 * np.abs(last.weights[0]) * [1, -1, 1, -1]]
    logits = black_box(ni.Network.from_layers(weights, [first.bias / 10, None], "relu"), np.float32)
    result = ni.recover(lambda x: expit(logits(x).astype(np.float32)), 30, max_queries=100_000)
    assert result.status is not ni.Status.BUDGET_SPENT
    assert sum(result.network.widths) < 20


def test_nothing_is_identified_at_depth_when_the_box_holds_an_input_fixed():
    low = np.append(-np.ones(5), 1.0)
    result = ni.recover(random_network((6, 5, 4, 1)), 6, box=(low, np.ones(6)))
    assert result.success
    assert not any(marks.any() for marks in result.identified)


def test_rounding_that_varies_in_a_tiny_output_is_not_taken_for_dropout():
    def function(rows):
        return np.tile([1.0, 1e-12 + 2e-17 * (len(rows) == 4)], (len(rows), 1))

    assert ni.recover(function, 3, max_queries=2000).queries > 20


@pytest.mark.parametrize("seed", range(6))
def test_a_function_that_is_flat_nearly_everywhere_is_not_taken_for_a_constant(seed):
    # The second layer is on only where six inputs are all positive: at 1 far point in 100 or less.
    rows = np.vstack([np.eye(6), -np.eye(6)])
    reads = np.append(np.full(6, 0.1), np.full(6, -10.0))[None]
    truth = ni.Network.from_layers([rows, reads, np.ones((1, 1))], [None, [-1.0], [0.5]], "relu")
    result = ni.recover(truth, 6, rng=seed, max_queries=15_000)
    far = 100 * np.random.default_rng(0).normal(size=(5000, 6))
    assert not result.success or result.network(far) == pytest.approx(truth(far), abs=1e-4)


@pytest.mark.parametrize("seed", range(2))
def test_a_deeper_neuron_that_is_flat_in_the_box_is_not_identified(seed):
    """It is on near one corner only, where the two planes before it are off."""
    first = [[1.0, 0.2, 0.0], [0.1, 1.0, 0.0], [-1.0, -1.0, -1.0]], [0.0, 0.0, 4.0]
    second = [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [-0.5, -0.5, 1.0]], [1.0, 1.0, -6.3]
    weights, biases = zip(first, second, ([[1.0, -2.0, 3.0]], [0.0]), strict=True)
    truth = ni.Network.from_layers(weights, biases, "relu")
    result = ni.recover(truth, 3, box=(-1, 1), rng=seed)
    assert result.success
    assert result.network.widths == (3,)
    assert not result.identified[0].any()


@pytest.mark.parametrize("unit", [1e8, 1e13])
def test_a_float32_affine_function_of_huge_inputs_keeps_its_slopes(unit):
    slopes, inputs = np.float32([1.0, -2.0, 0.5]) / np.float32(unit), unit * np.eye(3)
    result = ni.recover(lambda x: np.float32(x) @ slopes + np.float32(1), 3)
    assert result.success
    assert result.network(inputs)[:, 0] == pytest.approx([2.0, -1.0, 1.5], abs=1e-4)
    assert "times inputs of size" in result.message


@pytest.mark.parametrize("layout", [(3, 4, 2), (4, 5, 4, 2)])
def test_a_float32_network_without_biases_is_right_on_small_inputs(layout):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=x) for x in zip(layout[1:], layout, strict=False)]
    truth = ni.Network.from_layers(weights, [np.zeros(x) for x in layout[1:]], "relu")
    result, inputs = (
        ni.recover(black_box(truth, np.float32), layout[0]),
        rng.normal(size=(99, layout[0])),
    )
    assert result.success
    assert 1e9 * result.network(inputs / 1e9) == pytest.approx(truth(inputs), abs=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("scale", [1e-13, 1e-20, 1e-30])
def test_tiny_answers_are_not_taken_for_a_sigmoid_or_tanh(scale, dtype):
    truth = random_network((5, 8, 2))
    result = ni.recover(lambda x: (scale * truth(x)).astype(dtype), 5)
    assert result.success
    assert relative_error(result.network, lambda x: scale * truth(x)) < 1e-4


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("shift", [-20, -40, -70])
def test_small_probabilities_keep_their_neurons(shift, dtype):
    result = ni.recover(lambda x: expit(RELU(x) + shift).astype(dtype), 5, box=(-1, 1))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 5))
    assert result.success
    assert result.network(points) == pytest.approx(expit(RELU(points) + shift), rel=1e-3, abs=0)


def test_the_error_beside_a_certain_class_is_that_of_the_others():
    logits = random_network((5, 6, 3))

    def probabilities(x):
        return softmax(logits(x) + np.array([18, 0, 0]), axis=1)

    result = ni.recover(lambda x: probabilities(x).astype(np.float32), 5, box=(-1, 1))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 5))
    assert result.success
    assert result.error < 1e-3
    assert result.network(points) == pytest.approx(probabilities(points), rel=1e-3, abs=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("n_inputs", [6, 24])
def test_a_deeper_neuron_that_bends_on_one_edge_of_the_box_is_followed_there(n_inputs, seed):
    """Both are on only within 0.01 of the middle of an edge, and the later is flat elsewhere."""
    rows = np.ones((2, n_inputs))
    rows[:, 0], rows[:, 6:] = [5.0, -5.0], 0.0
    first = rows, [-4.95, 20.0]
    second = [[1.0, 0.0], [-2.0, 1.0]], [0.0, -24.95]
    weights, biases = zip(first, second, ([[1.0, 3.0]], [0.0]), strict=True)
    truth = ni.Network.from_layers(weights, biases, "relu")
    edge = np.ones((41, n_inputs))
    edge[:, 0] = np.linspace(-0.02, 0.02, 41)
    result = ni.recover(truth, n_inputs, box=(-1, 1), rng=seed)
    assert result.success
    assert result.network(edge) == pytest.approx(truth(edge), abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_label_beside_common_ones_keeps_its_own_neurons(seed):
    common, rare = random_network((5, 4, 2), rng=seed), random_network((5, 3, 1), rng=seed + 9)

    def labels(x):
        return expit(np.hstack([common(x), rare(x) - 30]))

    result = ni.recover(labels, 5, box=(-1, 1))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 5))
    assert result.success
    assert result.network(points) == pytest.approx(labels(points), rel=1e-5, abs=0)


def test_the_check_refuses_a_rare_label_that_is_off_by_half():
    def network(bias):
        return ni.Network.from_layers([np.eye(2)], [[0.0, bias]], [])

    oracle, rng = Oracle(lambda x: expit(network(-30.0)(x)), 2), np.random.default_rng(0)
    search = replace(plain_search(oracle, rng), output_scale=np.ones(2), noise=1e-16)
    search.head = possible_heads(search(search.sample(16)), search.rounding)[0]
    assert Check(search, bounded=False).run(network(-30.0))
    assert not Check(search, bounded=False).run(network(-29.5))


@pytest.mark.parametrize("seed", range(3))
def test_noisy_outputs_do_not_loosen_a_precise_one(seed):
    truth = random_network((4, 8, 3), rng=seed)
    offsets = np.array([0, 3e4, -3e4])
    result = ni.recover(lambda x: np.float32(truth(x) + offsets), 4, box=(-1, 1))
    points = np.random.default_rng(0).uniform(-1, 1, (1000, 4))
    assert result.success
    assert result.network(points)[:, 0] == pytest.approx(truth(points)[:, 0], abs=2e-4)


def test_sigmoids_that_add_up_to_nearly_one_are_no_softmax():
    logits = np.random.default_rng(0).normal(size=(16, 3)) / 3 + [12, -15, -12]
    heads = possible_heads(np.float32(expit(logits)).astype(float), 2.0**-24)
    assert [x.name for x in heads] == ["sigmoid", "tanh"]


def test_the_check_tells_a_steep_gelu_from_a_kink():
    weights, biases = arrays(RELU)
    steep = [1e4 * weights[0], weights[1] / 1e4], [1e4 * biases[0], biases[1]]
    search = replace(plain_search(Oracle(RELU, 5), np.random.default_rng(0)), noise=1e-16)
    search(search.sample(1))
    assert Check(search, bounded=False).run(RELU)
    assert not Check(search, bounded=False).run(ni.Network.from_layers(*steep, "gelu"))


def test_a_misjudged_size_of_input_does_not_excuse_errors_at_size_one():
    weights, biases = arrays(RELU)
    search = replace(plain_search(Oracle(RELU, 5), np.random.default_rng(0)), noise=1e-16)
    search.input_scale, search.output_scale = np.full(5, 1e12), np.full(1, 1e12)
    search(search.sample(1))
    for shift in (0.0, 1e-3):
        scaled = [biases[0] / 1e12, (biases[1] + shift) / 1e12]
        candidate = ni.Network.from_layers(weights, scaled, "relu")
        assert Check(search, bounded=False).run(candidate) == (not shift)
