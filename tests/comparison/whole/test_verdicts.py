"""Each way in which random points could miss a difference, on models that need no torch."""

import numpy as np
import pytest

from netident.comparison import Verdict
from netident.comparison.whole import compare_whole
from netident.model import InputPort, elementwise, layers
from tests.support.programs import (
    BATCH,
    PLACES,
    Written,
    changed,
    encoder,
    encoder_tensors,
    linear,
    mlp,
    mlp_tensors,
    moved,
    tensors_of,
)
from tests.support.verdicts import assert_different, assert_equivalent, assert_not_equivalent

SEEDS = pytest.mark.parametrize("seed", range(3))


def first_input(b, x):
    return b.slice(x, 1, 0, 1)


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
def test_a_changed_token_is_in_the_witness(seed):
    tensors = encoder_tensors(seed)
    copy = changed(tensors, "words.weight", (77, 3), 0.02)
    found = assert_different(encoder(tensors), encoder(copy), rng=seed)
    assert 77 in found.witness["ids"]
    assert "token 77" in found.first_difference.cause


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


def test_a_pole_with_a_tiny_weight_is_not_taken_for_a_norm():
    def model(size):
        def extra(b, x):
            return first_input(b, x) * b.power(b.slice(x, 1, 1, 2), -1) * size

        return mlp(mlp_tensors(), extra=extra)

    assert_not_equivalent(model(1e-20), model(2e-20))


def test_a_tiny_weight_on_an_exponential_shows_through_a_softmax():
    def model(size):
        def extra(b, x):
            return first_input(b, b.softmax(x + b.unit("exp", x) * size))

        return mlp(mlp_tensors(), extra=extra)

    assert_equivalent(model(1e-20), model(1e-20))
    assert_not_equivalent(model(1e-20), model(2e-20))


def test_a_faint_product_of_two_inputs_is_compared_where_it_is_large():
    def model(size):
        return mlp(mlp_tensors(), extra=lambda b, x: first_input(b, x * x) * size)

    assert_not_equivalent(model(1e-11), model(2e-11))


FAINT = {
    "maximum": lambda b, x: b.max(x, 1, True),
    "shares": lambda b, x: first_input(b, b.softmax(x) * x),
    "attention": lambda b, x: b.sum(
        b.softmax(b.reshape(x, (-1, 1, 6))) @ b.reshape(x, (-1, 6, 1)), 1
    ),
}


@pytest.mark.parametrize("name", FAINT)
def test_a_faint_unit_without_a_partner_counts_beside_terms_of_its_degree(name):
    def gated(b, x):
        return first_input(b, b.unit("tanh", x) * x)

    faint = mlp(mlp_tensors(), extra=lambda b, x: gated(b, x) + FAINT[name](b, x) * 1e-14)
    assert_not_equivalent(mlp(mlp_tensors(), extra=gated), faint)


def test_a_maximum_that_shifts_part_of_a_softmax_row_counts():
    def model(shifts):
        return mlp(mlp_tensors(), lambda b, x: b.softmax(x + shifts(b, x)))

    uneven = model(lambda b, x: b.max(x, 1, True) * (1e-14 * np.arange(x.shape[1])))
    assert_not_equivalent(model(lambda b, x: 0.0), uneven)


def test_a_softmax_whose_runtime_overflows_is_not_equivalent():
    def model(softmax):
        written = Written(
            lambda b, w, x: {"y": b.softmax(x)}, {}, [InputPort("x", (BATCH, 6), "float32")]
        )
        written.run = lambda inputs: {"y": softmax(inputs["x"])}
        return written

    def naive(x):
        return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)

    def stable(x):
        return naive(x - x.max(axis=1, keepdims=True))

    assert "finite only in B" in assert_not_equivalent(model(stable), model(naive)).message
    assert_equivalent(model(naive), model(naive))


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


def test_padding_on_the_left_is_tried():
    def model(uses_first):
        def forward(b, w, x, mask):
            kept = mask if uses_first else b.pad(b.slice(mask, 1, 1, None), [(1, 0)], 1)
            return {"y": b.sum(b.unit("tanh", x @ w["w"]) * b.reshape(kept, (*kept.shape, 1)), 1)}

        ports = [InputPort("x", (BATCH, 5, 3), "float32"), InputPort("mask", (BATCH, 5), "int64")]
        return Written(forward, tensors_of({"w": (3, 4)}, 0), ports)

    assert_equivalent(model(True), model(True))
    assert not assert_different(model(True), model(False)).witness["mask"][:, 0].all()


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


def test_a_number_in_one_graph_that_may_cut_the_batch_is_passed():
    def model(most):
        def forward(b, w, x):
            return {"y": b.unit("tanh", x + b.sum(b.slice(x, 0, 0, most), 0))}

        settings = {f"possible window {most}": most} if most else {}
        return Written(forward, {}, [InputPort("x", (BATCH, 3), "float32")], settings=settings)

    assert len(assert_different(model(None), model(500)).witness["x"]) > 500
