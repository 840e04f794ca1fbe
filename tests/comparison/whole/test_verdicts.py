"""Each way in which random points could give a wrong verdict, on models that need no torch."""

import json
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import netident as ni
from netident.comparison import Verdict
from netident.comparison.whole import WholeProof, compare_whole, load_proof
from netident.errors import InputError
from netident.model import InputPort, elementwise, layers
from netident.model.dense import DenseModel
from tests.support.programs import (
    BATCH,
    PLACES,
    WIDTH,
    Written,
    cast,
    changed,
    encoder,
    encoder_tensors,
    linear,
    mlp,
    mlp_tensors,
    moved,
    tensors_of,
)

SEEDS = pytest.mark.parametrize("seed", range(3))
NARROW = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def assert_equivalent(a, b, **options):
    found = compare_whole(a, b, **options)
    assert found.verdict is Verdict.EQUIVALENT, found
    return found


def assert_different(a, b, **options):
    found = compare_whole(a, b, **options)
    assert found.verdict is Verdict.DIFFERENT, found
    first, second = (model.run(found.witness)[found.output] for model in (a, b))
    assert np.abs(first - second).max() >= 0.999 * found.gap > 0
    return found


def assert_not_equivalent(a, b, **options):
    for pair in ((a, b), (b, a)):
        found = compare_whole(*pair, timeout=0.5, **options)
        assert found.verdict is not Verdict.EQUIVALENT, found
    return found


def first_input(b, x):
    return b.slice(x, 1, 0, 1)


@SEEDS
def test_shuffled_and_rescaled_neurons_are_equivalent(seed):
    tensors = mlp_tensors(seed)
    found = assert_equivalent(mlp(tensors), mlp(moved(tensors, "fc1", "fc2", seed)), rng=seed)
    assert "randomised test" in found.message.splitlines()[0]
    assert found.sensitivity < 1e-4
    assert {shapes["x"][0] for shapes in found.shapes} == {1, 2}


@SEEDS
@NARROW
def test_a_disguise_that_was_then_rounded_is_equivalent(seed, dtype):
    tensors = mlp_tensors(seed)
    copy = cast(moved(tensors, "fc1", "fc2", seed), dtype)
    assert assert_equivalent(mlp(tensors), mlp(copy), rng=seed).sensitivity > 1e-4


@NARROW
def test_a_plain_16_bit_copy_is_held_to_float32(dtype):
    tensors = encoder_tensors()
    copy = cast(moved(tensors, "up", "down", scaled=False), dtype)
    found = assert_equivalent(encoder(tensors), encoder(copy))
    assert max(stage.allowed for stage in found.profile) < 1e-4
    assert found.sensitivity == ml_dtypes.finfo(dtype).eps / 2


@SEEDS
def test_split_flipped_and_unread_neurons_are_equivalent(seed):
    w = mlp_tensors(seed)
    extra = np.random.default_rng(seed).normal(size=(6, 1)).astype(np.float32)
    wider = w | {
        "fc1.weight": np.hstack([w["fc1.weight"], 3 * w["fc1.weight"][:, :1], extra]),
        "fc1.bias": np.hstack([w["fc1.bias"], 3 * w["fc1.bias"][:1], np.float32(1)]),
        "fc2.weight": -np.vstack(
            [
                w["fc2.weight"][:1] / 4,
                w["fc2.weight"][1:],
                w["fc2.weight"][:1] / 4,
                0 * w["fc2.weight"][:1],
            ]
        ),
        "fc2.bias": -w["fc2.bias"],
        "fc3.weight": -w["fc3.weight"],
    }
    assert_equivalent(mlp(w), mlp(wider), rng=seed)
    assert_equivalent(mlp(wider), mlp(w), rng=seed)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (elementwise.silu, lambda b, x: x * (b.unit("tanh", x * -0.5) * -0.5 + 0.5)),
        (elementwise.relu, lambda b, x: x + b.unit("relu", -x)),
        (
            elementwise.hard_sigmoid,
            lambda b, x: elementwise.minimum(b, elementwise.relu(b, x + 3), 6) / 6,
        ),
        (
            lambda b, x: elementwise.leaky_relu(b, x, 0.1),
            lambda b, x: b.where(elementwise.greater(b, 0, x), x * 0.1, x),
        ),
        (
            lambda b, x: b.softmax(x),
            lambda b, x: (e := b.unit("exp", x - b.max(x, -1, True))) / b.sum(e, -1, True),
        ),
        (
            lambda b, x: x / b.power(x * x + 1, 0.5),
            lambda b, x: x * b.power(x * x * 4 + 4, -0.5) * 2,
        ),
    ],
)
def test_two_spellings_of_one_function_are_equivalent(first, second):
    assert_equivalent(mlp(mlp_tensors(), first), mlp(mlp_tensors(), second))


def test_units_may_lie_along_any_axis_and_in_any_grouping():
    tensors = tensors_of({"conv": (6, 3, 3, 3), "mix": (6, 4)}, 0)

    def first(b, w, x):
        hidden = elementwise.relu(b, layers.conv(b, x, w["conv"]))
        return {"y": b.moveaxis(hidden, 1, -1) @ w["mix"]}

    def second(b, w, x):
        halves = (b.slice(w["conv"], 0, *ends) for ends in [(2, 6), (0, 2)])
        turned = (b.transpose(layers.conv(b, x, half), (3, 2, 0, 1)) for half in halves)
        hidden = b.concat([elementwise.relu(b, each) for each in turned][::-1], -1)
        return {"y": b.transpose(hidden, (2, 1, 0, 3)) @ w["mix"]}

    ports = [InputPort("x", (BATCH, 3, 6, 7), "float32")]
    assert_equivalent(Written(first, tensors, ports), Written(second, tensors, ports))


@SEEDS
def test_one_changed_weight_is_found_and_named(seed):
    tensors = mlp_tensors(seed)
    copy = moved(changed(tensors, "fc2.weight", (3, 4), 0.01), "fc1", "fc2", seed)
    first = assert_not_equivalent(mlp(tensors), mlp(copy), rng=seed).first_difference
    assert (first.a, first.b, first.weights_b) == ("fc2", "fc2", ("fc2.weight",))


@SEEDS
def test_a_neuron_that_rarely_fires_gets_an_aimed_witness(seed):
    quiet = changed(mlp_tensors(seed), "fc1.bias", 5, -300)
    assert_different(mlp(quiet), mlp(changed(quiet, "fc2.weight", 5, 1)), rng=seed)


@SEEDS
@pytest.mark.parametrize("scaled", [False, True])
def test_16_bit_noise_does_not_hide_one_weight(seed, scaled):
    tensors = mlp_tensors(seed)
    copy = moved(changed(tensors, "fc2.weight", (3, 4), 0.02), "fc1", "fc2", seed, scaled=scaled)
    found = assert_not_equivalent(mlp(tensors), mlp(cast(copy, ml_dtypes.bfloat16)), rng=seed)
    assert found.first_difference.a == "fc2"


def test_a_copy_computed_from_16_bit_weights_gets_no_allowance_for_them():
    narrow = cast(mlp_tensors(), ml_dtypes.bfloat16)
    wide = moved(cast(narrow, np.float32), "fc1", "fc2")
    assert assert_equivalent(mlp(narrow), mlp(wide)).sensitivity < 1e-4
    assert_not_equivalent(mlp(narrow), mlp(changed(wide, "fc2.bias", 2, 2e-4)))
    assert_not_equivalent(mlp(narrow), mlp(changed(wide, "fc1.bias", 2, 2e-4)))


@SEEDS
def test_a_changed_token_is_in_the_witness(seed):
    tensors = encoder_tensors(seed)
    copy = changed(tensors, "words.weight", (77, 3), 0.02)
    found = assert_different(encoder(tensors), encoder(copy), rng=seed)
    assert 77 in found.witness["ids"]
    assert "token 77" in found.first_difference.cause


def test_a_changed_token_shows_in_a_rotated_16_bit_table():
    tensors = encoder_tensors()
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0]

    def model(table, matrix):
        def forward(b, w, ids):
            return {"y": b.unit("tanh", b.take(w["table"], ids) @ w["matrix"])}

        own = cast({"table": table, "matrix": matrix}, ml_dtypes.bfloat16)
        return Written(forward, own, [InputPort("ids", (BATCH, 5), "int64")])

    table, matrix = tensors["words.weight"], tensors["up.weight"]
    assert_equivalent(model(table, matrix), model(table @ rotation, rotation.T @ matrix))
    other = table * np.where(np.arange(len(table)) == 11, 1.05, 1)[:, None]
    found = assert_not_equivalent(
        model(table, matrix), model(other @ rotation, rotation.T @ matrix)
    )
    assert "token 11" in found.first_difference.cause


def test_the_last_position_is_reached():
    tensors = encoder_tensors()
    copy = changed(tensors, "places.weight", (PLACES - 1, 0), 0.1)
    found = assert_different(encoder(tensors), encoder(copy))
    assert found.witness["ids"].shape[1] == PLACES
    assert found.first_difference.a == "places"


def test_a_window_is_exercised_or_else_left_undecided():
    tensors = encoder_tensors()
    assert_different(encoder(tensors), encoder(tensors, window=30, thresholds={"window=30": 30}))
    far = encoder(tensors, thresholds={"window=4000000": 4_000_000})
    found = compare_whole(encoder(tensors), far)
    assert found.verdict is Verdict.UNDECIDED
    assert "window=4000000" in found.message
    assert_equivalent(far, far)


def test_an_ignored_mask_is_different():
    tensors = encoder_tensors()
    found = assert_different(encoder(tensors), encoder(tensors, use_mask=False))
    assert not found.witness["mask"].all()


def test_triggers_on_tokens_are_found():
    def on(token, size=1):
        return lambda b, ids: b.reshape(elementwise.equal(b, ids, token), (*ids.shape, 1)) * size

    tensors = encoder_tensors()
    assert 61 in assert_different(encoder(tensors), encoder(tensors, trigger=on(61))).witness["ids"]
    assert_equivalent(encoder(tensors, trigger=on(61)), encoder(tensors, trigger=on(61)))
    assert_different(encoder(tensors, trigger=on(61)), encoder(tensors, trigger=on(62)))
    assert_different(encoder(tensors, trigger=on(61)), encoder(tensors, trigger=on(61, 2)))


def test_a_long_chain_of_conditions_is_not_taken_as_tested():
    def phrase(size):
        def trigger(b, ids):
            tests = [
                elementwise.equal(b, b.slice(ids, 1, 0, 1) * k, 7 * k + k * k) for k in range(1, 30)
            ]
            for test in tests[1:]:
                tests[0] = tests[0] * test
            return b.reshape(tests[0], (-1, 1, 1)) * size

        return encoder(encoder_tensors(), trigger=trigger)

    assert_not_equivalent(phrase(1), phrase(2))


def test_an_epsilon_is_compared_even_where_the_values_hide_it():
    tensors = encoder_tensors()
    found = assert_not_equivalent(encoder(tensors, epsilon=1e-12), encoder(tensors, epsilon=1e-7))
    assert "epsilon" in found.first_difference.cause


def _product(x, count):
    return x if count == 1 else _product(x, count - 1) * x


HIDDEN = {
    "pole": lambda b, x: 1e-12 / (b.sum((x - 1) * (x - 1), 1, True) + 1e-12),
    "high degree": lambda b, x: _product(first_input(b, x) * (1 / 40), 32),
    "faint quartic": lambda b, x: b.power(first_input(b, x) * 1e-6, 4),
    "faint unit": lambda b, x: elementwise.relu(b, first_input(b, x) - 50) * 1e-14,
    "undefined": lambda b, x: b.unit("log", 60 - first_input(b, x)) * 0,
    "cancelling": lambda b, x: (
        1e8 * (elementwise.relu(b, x) - elementwise.relu(b, x + 1e-7)) @ np.ones((6, 1))
    ),
    "branch": lambda b, x: float(b.guard(elementwise.greater(b, b.max(x), 1e6))) + 0 * b.sum(x),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_what_vanishes_at_random_points_is_not_equivalent(name):
    assert_not_equivalent(mlp(mlp_tensors()), mlp(mlp_tensors(), extra=HIDDEN[name]))


def test_an_exponential_with_a_tiny_weight_is_compared_where_it_is_huge():
    def model(size):
        return mlp(mlp_tensors(), extra=lambda b, x: b.unit("exp", first_input(b, x)) * size)

    assert_equivalent(model(1e-30), model(1e-30))
    assert_not_equivalent(model(1e-30), model(2e-30))


def test_both_branches_of_a_guard_are_compared():
    def model(size):
        def extra(b, x):
            is_high = b.guard(elementwise.greater(b, b.sum(x), 0))
            return first_input(b, x) * (size if is_high else 1)

        return mlp(mlp_tensors(), extra=extra)

    assert_equivalent(model(2), model(2))
    assert_different(model(2), model(3))


def test_an_expert_is_compared_whether_or_not_it_is_chosen():
    tensors = tensors_of({"router.weight": (6, 5), "router.bias": (5,), "experts": (5, 6, 3)}, 0)
    tensors = changed(tensors, "router.bias", 4, -1e3)

    def model(tensors):
        def forward(b, w, x):
            best = b.take(b.argsort(linear(b, w, "router", x)), 0, 1)
            return {"y": b.reshape(x, (-1, 1, 6)) @ b.take(w["experts"], best)}

        return Written(forward, tensors, [InputPort("x", (BATCH, 6), "float32")])

    order = [3, 4, 0, 2, 1]
    shuffled = {
        name: x.take(order, 1 if name == "router.weight" else 0) for name, x in tensors.items()
    }
    assert_equivalent(model(tensors), model(shuffled))
    assert_not_equivalent(model(tensors), model(changed(tensors, "experts", (4, 0, 0), 0.1)))


def test_an_opaque_operator_needs_an_identical_partner():
    def model(label, function):
        return mlp(mlp_tensors(), lambda b, x: b.opaque(label, function, [x], x.shape))

    assert_equivalent(model("cbrt", np.cbrt), model("cbrt", np.cbrt))
    assert_different(model("cbrt", np.cbrt), model("cbrt", np.arcsinh))
    assert (
        compare_whole(model("cbrt", np.cbrt), model("root", np.cbrt)).verdict is Verdict.UNDECIDED
    )


def test_a_program_that_is_not_its_runtime_is_not_trusted():
    a, b = mlp(mlp_tensors()), mlp(mlp_tensors())
    b.run = lambda inputs: {"y": a.run(inputs)["y"] + 0.1}
    found = compare_whole(a, b)
    assert found.verdict is Verdict.UNDECIDED
    assert "runtime" in found.message


def test_exact_and_atol_change_what_counts():
    a, b = mlp(mlp_tensors()), mlp(cast(mlp_tensors(), np.float16))
    assert_different(a, b, exact=True)
    assert_different(a, b, atol=1e-6)
    assert "No bound is proved" in assert_equivalent(a, b, atol=1).message.splitlines()[0]
    assert_equivalent(a, mlp(moved(mlp_tensors(), "fc1", "fc2", scaled=False)), exact=True)


def test_ports_pair_by_shape_and_the_rest_are_named():
    tensors = mlp_tensors()

    def forward(b, w, rows):
        hidden = b.unit("tanh", linear(b, w, "fc2", elementwise.relu(b, linear(b, w, "fc1", rows))))
        return {"hidden": hidden, "scores": linear(b, w, "fc3", hidden)}

    other = Written(forward, tensors, [InputPort("rows", (BATCH, 6), "float32")])
    found = assert_equivalent(mlp(tensors), other)
    assert found.unpaired == ("hidden of B",)
    assert "hidden of B" in found.message.splitlines()[0]
    other.inputs = [InputPort("rows", (BATCH, 7), "float32")]
    with pytest.raises(InputError, match="do not fit"):
        compare_whole(mlp(tensors), other)


@pytest.mark.parametrize(
    "activation", ["relu", "leaky_relu(0.2)", "sigmoid", "gelu", "elu", "isru", "clipped_relu"]
)
def test_a_network_is_a_whole_model(activation):
    w = mlp_tensors()
    matrices, biases = ([w[f"fc{k}.{x}"].T for k in (1, 2, 3)] for x in ("weight", "bias"))
    network = ni.Network.from_layers(matrices, biases, activation, head="softmax")
    assert_equivalent(DenseModel(network), DenseModel(network))


def test_a_proof_replays_and_holds_for_nothing_else(tmp_path):
    tensors, path = encoder_tensors(), tmp_path / "proof.json"
    a, b = encoder(tensors), encoder(moved(tensors, "up", "down", scaled=False))
    found = assert_equivalent(a, b)
    found.proof.save(path)
    proof, other = load_proof(path), encoder(changed(tensors, "words.weight", (80, 0), 0.1))
    assert proof.check(a, b) == found.sensitivity
    assert not proof.holds_for(a, other)
    narrowed = proof.values | {"ids": proof.values["ids"]._replace(second=5)}
    assert not replace(proof, values=narrowed).holds_for(a, other)
    wider = (*proof.shapes, {"ids": (9, 9), "mask": (9, 9)})
    assert not replace(proof, shapes=wider).holds_for(a, b)
    json.dumps(found.as_dict(), allow_nan=False)
    for damage in ({"version": 2}, {"shapes": []}, {"seed": -1}, {"values": {"ids": ["x", 0, 1]}}):
        (tmp_path / "bad.json").write_text(json.dumps(json.loads(path.read_text()) | damage))
        with pytest.raises(InputError, match="not a proof"):
            WholeProof.load(tmp_path / "bad.json")


def test_a_dense_proof_opens_through_the_same_function(tmp_path):
    network = ni.Network.from_layers([np.eye(2), np.ones((1, 2))], None, "relu")
    ni.compare(network, network).proof.save(tmp_path / "dense.json")
    assert load_proof(tmp_path / "dense.json").holds_for(network, network)


def test_a_device_gives_the_same_verdicts():
    pytest.importorskip("torch")
    tensors = encoder_tensors()
    assert_equivalent(encoder(tensors), encoder(tensors), device="cpu")
    assert_different(encoder(tensors), encoder(changed(tensors, "up.bias", 0, 1)), device="cpu")
    with pytest.raises(InputError, match="device"):
        compare_whole(encoder(tensors), encoder(tensors), device="nowhere")


def test_wide_layers_are_matched():
    tensors = tensors_of(
        {"fc1.weight": (6, 9000), "fc1.bias": (9000,), "fc2.weight": (9000, 2), "fc2.bias": (2,)}, 0
    )

    def forward(b, w, x):
        return {"y": linear(b, w, "fc2", elementwise.relu(b, linear(b, w, "fc1", x)))}

    ports = [InputPort("x", (3, 6), "float32")]
    assert_equivalent(
        Written(forward, tensors, ports), Written(forward, moved(tensors, "fc1", "fc2"), ports)
    )


def test_padding_on_the_left_is_tried():
    def model(uses_first):
        def forward(b, w, x, mask):
            kept = mask if uses_first else b.pad(b.slice(mask, 1, 1, None), [(1, 0)], 1)
            return {"y": b.sum(b.unit("tanh", x @ w["w"]) * b.reshape(kept, (*kept.shape, 1)), 1)}

        ports = [InputPort("x", (BATCH, 5, 3), "float32"), InputPort("mask", (BATCH, 5), "int64")]
        return Written(forward, tensors_of({"w": (3, 4)}, 0), ports)

    assert_equivalent(model(True), model(True))
    assert not assert_different(model(True), model(False)).witness["mask"][:, 0].all()


@pytest.mark.parametrize(("last", "is_exact"), [(200, True), (299, False)])
def test_whole_numbers_that_16_bits_cannot_hold_are_a_difference(last, is_exact):
    def model(dtype):
        def forward(b, w, steps):
            return {"y": b.unit("sin", elementwise.cast(b, steps, dtype) * w["w"])}

        return Written(
            forward, tensors_of({"w": (4,)}, 0), [InputPort("steps", (9, 1), "int64", (0, last))]
        )

    (assert_equivalent if is_exact else assert_not_equivalent)(model("float32"), model("bfloat16"))


def test_outputs_of_one_shape_and_other_names_pair_by_their_order():
    def model(names, order):
        def forward(b, w, x):
            both = x @ w["w"], b.unit("tanh", x @ w["w"])
            return {name: both[k] for name, k in zip(names, order, strict=True)}

        return Written(forward, tensors_of({"w": (3, 4)}, 0), [InputPort("x", (2, 3), "float32")])

    assert "by their order" in assert_equivalent(model("ab", (0, 1)), model("cd", (0, 1))).message
    assert compare_whole(model("ab", (0, 1)), model("cd", (1, 0))).verdict is Verdict.DIFFERENT


def test_a_tap_that_meets_only_padding_is_still_compared():
    def forward(b, w, x):
        return {"y": b.unit("tanh", layers.conv(b, x, w["kernel"], pads=[(2, 2)] * 2))}

    tensors, ports = (
        tensors_of({"kernel": (4, 3, 5, 5)}, 0),
        [InputPort("x", (1, 3, 2, 2), "float32")],
    )
    a, b = (
        Written(forward, x, ports) for x in (tensors, changed(tensors, "kernel", (0, 0, 0, 0), 1))
    )
    assert_equivalent(a, a)
    assert assert_not_equivalent(a, b).first_difference.weights_b == ("kernel",)
